"""A wrapper's keyword that is given to an explainer gets an error that names the wrapper."""

import inspect

import pytest

from captum_amortized import FastAblation
from tests.helpers import EXPORTED, linear


@pytest.mark.parametrize("method", EXPORTED)
@pytest.mark.parametrize(
    ("keyword", "wrapper"),
    [
        ("max_length", "TextClassifier"),
        ("removal", "TableModel"),
        ("patch_size", "ImageClassifier"),
        ("class_names", "TextFunction"),
    ],
)
def test_the_error_names_the_wrapper(method, keyword, wrapper):
    with pytest.raises(TypeError, match=wrapper):
        method(linear, **{keyword: "sentence"})


def test_the_error_shows_the_call_to_make(cue_model):
    with pytest.raises(TypeError, match=r"FastAblation\(TextClassifier\(model, .*granularity="):
        FastAblation(cue_model[0], tokenizer=cue_model[1], granularity="sentence")


def test_other_keywords_and_the_signature_are_untouched():
    with pytest.raises(TypeError, match="takes no 'colour'"):
        FastAblation(linear, colour=1)
    assert list(inspect.signature(FastAblation).parameters)[:2] == ["forward_func", "k"]
