"""What the tests and the docstrings' examples share."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The models here are so small that threads only get in each other's way."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    """Every test draws the same numbers each time."""
    torch.manual_seed(0)
