"""Random numbers that repeat, and leave the user's own sequences undisturbed."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, then restore them. Some Captum methods draw from NumPy's."""
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=_gpus()):
        reseed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)


def reseed(seed: int) -> None:
    """Seed the global generators for good. This belongs inside a ``seeded`` block."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    if _gpus():
        torch.cuda.manual_seed_all(seed)


def random_state() -> bytes:
    """A value that changes whenever a global generator is drawn from."""
    states = (torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus()))
    return pickle.dumps([np.random.get_state(), *(state.numpy() for state in states)])


def _gpus() -> list[int]:
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
