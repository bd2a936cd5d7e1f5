import copy
import os
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch

from captum_amortized import FastSHAP, TextClassifier
from captum_amortized import testing as problems
from tests.helpers import linear, quick_fit, rows

pytest.register_assert_rewrite("tests.helpers.kind_checks")

# Property tests try the same examples on every run, and never fail for being slow.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    """Give a test the same random numbers, whichever tests ran before it in its process."""
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("CAPTUM_AMORTIZED_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public data sets: set CAPTUM_AMORTIZED_DATA to their folder")
    return Path(folder)


@pytest.fixture
def cue_model():
    """A trained tiny BERT and its tokenizer, which a test may change."""
    return copy.deepcopy(problems.cue_classifier())


@pytest.fixture(scope="session")
def cue_texts():
    return problems.planted_texts(300, seed=0)[0]


@pytest.fixture(scope="session")
def text_explainer(cue_texts):
    classifier = TextClassifier(*copy.deepcopy(problems.cue_classifier()))
    return FastSHAP(classifier).fit(cue_texts, epochs=15, max_queries=4000, show_progress=False)


@pytest.fixture(scope="session")
def table_explainer():
    return quick_fit(FastSHAP(linear), rows(400), epochs=30, max_queries=None)
