"""The text benchmarks' rows, with a tiny model that reads one cue in a pair of texts."""

import copy

import numpy as np
import pytest

from benchmarks import data, texts
from captum_amortized import TextClassifier
from captum_amortized import testing as problems


@pytest.mark.parametrize("name", ["CP-LRP", "FeatureAblation"])
def test_a_method_that_finds_the_cue_beats_random(name, cue_model, tmp_path, monkeypatch):
    def load(*_):
        return TextClassifier(copy.deepcopy(cue_model[0]), cue_model[1])

    monkeypatch.setattr(data, "CACHE", tmp_path)
    monkeypatch.setattr(texts, "load_classifier", load)
    pairs = [(text, "the story") for text in problems.planted_texts(8, seed=1)[0]]
    counts = {"Random": 8, name: 6}
    task = texts.Task("", str, list, lambda: pairs, counts, 2, allows_bfloat16=False)
    found, chance = (
        texts.measure_peer(x, task)["mean_comprehensiveness"] for x in (name, "Random")
    )
    assert (len(found), len(chance)) == (6, 8)
    assert np.mean(found) > np.mean(chance) + 0.1
