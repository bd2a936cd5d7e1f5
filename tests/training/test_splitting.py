"""Copies of an input stay on one side of every split."""

from itertools import combinations

import pandas
import pytest
import torch

from captum_amortized import RNP, FastAblation, FastSHAP, self_explaining
from captum_amortized.training import fitting
from tests.helpers import labelled_texts, linear, quick_fit, rows
from tests.helpers.plain_models import MODELS

pytestmark = pytest.mark.quick


@pytest.fixture
def splits(monkeypatch):
    """Receives the training, validation and test inputs of a fit, each as a list of tuples."""
    found = []

    def recording(split):
        def record(*arguments):
            parts = split(*arguments)
            found[:] = [[without_padding(x) for x in part.features.inputs[0]] for part in parts]
            return parts

        return record

    for module in (fitting, self_explaining):
        monkeypatch.setattr(module, "_split", recording(module._split))
    return found


def without_padding(row):
    return tuple(row[row != 0].tolist())


def shared(splits):
    return set().union(*(set(a) & set(b) for a, b in combinations(splits, 2)))


def repeated(inputs):
    if isinstance(inputs, pandas.DataFrame):
        return pandas.concat([inputs] * 5)
    return inputs.repeat(5, 1) if torch.is_tensor(inputs) else list(inputs) * 5


@pytest.mark.parametrize("make", MODELS)
def test_no_input_is_in_two_splits(make, splits):
    model, inputs = make()
    quick_fit(FastAblation(model), repeated(inputs), epochs=1, max_queries=1500)
    assert all(splits)
    assert not shared(splits)


def test_a_classifier_without_a_model_keeps_copies_together(splits):
    texts, labels = labelled_texts(40)
    quick_fit(RNP(None, width=8), texts * 5, labels=labels * 5, epochs=1, max_queries=None)
    assert [len(part) for part in splits] == [160, 20, 20]
    assert not shared(splits)


@pytest.mark.parametrize("counts", [(30, 30, 30), (85, 1, 1, 1, 1, 1), (1, 1, 1), (2, 1, 1)])
def test_few_distinct_inputs_still_fill_every_split(counts, splits):
    inputs = rows(len(counts)).repeat_interleave(torch.tensor(counts), dim=0)
    quick_fit(FastSHAP(linear), inputs, epochs=1, max_queries=2000)
    assert [len(set(part)) for part in splits] == [len(counts) - 2, 1, 1]
    assert not shared(splits)


def test_inputs_that_are_all_equal_can_still_be_fitted():
    explainer = quick_fit(FastSHAP(linear, output="logits"), torch.ones(20, 5), epochs=1)
    assert explainer.report.n_examples == 2
