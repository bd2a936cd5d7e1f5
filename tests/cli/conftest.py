import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from captum_amortized import testing as problems
from tests.helpers.commands import run


@pytest.fixture(scope="session")
def home(tmp_path_factory, cue_texts):
    """A folder with a model, a file of reviews and an explainer that the command has fitted."""
    home = tmp_path_factory.mktemp("home")
    for part in problems.cue_classifier():
        part.save_pretrained(home / "model")
    pd.DataFrame({"Review": cue_texts}).to_csv(home / "reviews.csv", index_label="id")
    fit = ["fit", home / "reviews.csv", "--model", home / "model", "-o", home / "explainer"]
    assert "comprehensiveness" in run(*fit, "--max-queries", 3000, "--epochs", 6).stdout
    return home


@pytest.fixture
def saved(home):
    return ["--model", home / "model", "--explainer", home / "explainer"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "google-chrome", "chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
