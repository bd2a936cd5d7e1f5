"""The class names in ``summarize``'s labels are checked against the model's."""

import json

import numpy as np
import pandas as pd
import pytest

from captum_amortized import Explanation, summarize

pytestmark = pytest.mark.filterwarnings("error")

REFUSAL = "has the label .* the model's classes are"
DEFAULT = ("LABEL_0", "LABEL_1")
SENTIMENT = ("neg", "pos")
TOPICS = ("art", "food", "law", "sport", "tech", "travel")


def predictions(classes, *indices):
    """An explanation for each predicted class index, from a model with these class names."""
    return [
        Explanation(
            features=("word",),
            scores=(1.0,),
            target=index,
            label=classes[index],
            predicted_label=classes[index],
            probabilities=tuple(float(i == index) for i in range(len(classes))),
        )
        for index in indices
    ]


def mistakes(explanations, labels):
    return {name: x.n_inputs for name, x in summarize(explanations, labels).mistakes.items()}


@pytest.mark.parametrize(
    ("classes", "predicted", "labels", "model_names"),
    [
        pytest.param(DEFAULT, (0, 1), ["neg", "pos"], DEFAULT, id="no name matches"),
        pytest.param(DEFAULT, (1, 1), ["pos", "pos"], DEFAULT, id="one class, default names"),
        pytest.param(SENTIMENT, (1, 1), ["bad", "good"], ["pos"], id="one class is predicted"),
        pytest.param(SENTIMENT, (0, 1), ["neg", "positive"], SENTIMENT, id="some names match"),
        pytest.param(("0", "1"), (0, 1), ["neg", "pos"], ("0", "1"), id="a model without names"),
    ],
)
def test_names_that_are_not_the_models_are_refused(classes, predicted, labels, model_names):
    with pytest.raises(ValueError, match=REFUSAL) as caught:
        summarize(predictions(classes, *predicted), labels)
    row = next(i for i, label in enumerate(labels) if label not in classes)
    assert f"Row {row} has the label {labels[row]!r}" in str(caught.value)
    assert all(repr(name) in str(caught.value) for name in model_names)


@pytest.mark.parametrize("container", [iter, np.array, pd.Series, pd.Categorical])
def test_streams_dicts_and_files_are_checked(container, tmp_path):
    explanations, path = predictions(DEFAULT, 0, 1), tmp_path / "stored.jsonl"
    path.write_text("\n".join(json.dumps(x.to_dict()) for x in explanations))
    for source in (iter(explanations), (x.to_dict() for x in explanations), path):
        with pytest.raises(ValueError, match=r"'neg'.*'LABEL_0', 'LABEL_1'"):
            summarize(source, container(["neg", "pos"]))
    assert mistakes(path, container(["LABEL_1", "LABEL_1"])) == {"LABEL_0": 1}


def test_a_long_stream_is_refused_before_its_end():
    stream, labels = iter(predictions(DEFAULT, 0, 1) * 2000), iter(SENTIMENT * 10_000)
    with pytest.raises(ValueError, match=REFUSAL):
        summarize(stream, labels)
    assert len(list(stream)) >= 3000
    assert list(labels), "an endless stream of labels would have filled the memory"


@pytest.mark.parametrize(
    ("classes", "predicted", "labels", "expected"),
    [
        pytest.param(SENTIMENT, (1, 1), ["neg", "pos"], {"pos": 1}, id="never predicted"),
        pytest.param(TOPICS, (0, 0, 0), ["art", "law", "tech"], {"art": 2}, id="several of those"),
        pytest.param(DEFAULT, (1, 1), ["LABEL_0"] * 2, {"LABEL_1": 2}, id="all wrong"),
        pytest.param(("0", "1"), (0, 1), ["1", "1"], {"0": 1}, id="digits that are the names"),
        pytest.param(("a", "A"), (0, 1), ["A", "A"], {"a": 1}, id="names that differ by case"),
        pytest.param(("-1", "1"), (1, 1), ["-1", "1"], {"1": 1}, id="names that differ by sign"),
        pytest.param(SENTIMENT, (0, 1, 1), ["neg", "pos ", " neg"], {"pos": 1}, id="stray spaces"),
        pytest.param(SENTIMENT, (0, 1, 1), ["NEG", "POS", "Neg"], {"pos": 1}, id="case"),
        pytest.param(TOPICS, (0, 1), ["Art", "art"], {"food": 1}, id="case, many classes"),
        pytest.param(DEFAULT, (0, 1), ["0", "0"], {"LABEL_1": 1}, id="digits"),
        pytest.param(TOPICS, (0, 1), ["0", "4"], {"food": 1}, id="digits, many classes"),
        pytest.param(SENTIMENT, (0, 1), [1, "pos"], {"neg": 1}, id="names and indices"),
        pytest.param(("1", "2"), (0, 1), [0, 0], {"2": 1}, id="indices of numbered classes"),
        pytest.param(
            SENTIMENT, (1,) * 1500 + (0,), ["neg"] * 1501, {"pos": 1500}, id="predicted late"
        ),
    ],
)
def test_the_models_own_names_are_accepted_silently(classes, predicted, labels, expected):
    assert mistakes(predictions(classes, *predicted), labels) == expected


def test_a_single_output_has_two_class_names():
    fields = {"label": "LABEL_0", "predicted_label": "LABEL_0", "probabilities": (0.9,)}
    explanations = [Explanation(features=("word",), scores=(1.0,), **fields)] * 2
    assert mistakes(explanations, ["LABEL_0", "not LABEL_0"]) == {"LABEL_0": 1}
    with pytest.raises(ValueError, match=REFUSAL):
        summarize(explanations, ["neg", "pos"])


@pytest.mark.parametrize(
    ("classes", "predicted", "labels", "expected"),
    [
        pytest.param(SENTIMENT, (1, 1), ["neg", "neg"], {"pos": 2}, id="only false positives"),
        pytest.param(TOPICS, (0, 4), ["art", "science"], {"tech": 1}, id="one class renamed"),
        pytest.param(
            SENTIMENT, (0, 1, 1), ["neg", "neutral", "pos"], {"pos": 1}, id="a class that it lacks"
        ),
    ],
)
def test_a_name_that_may_be_an_unpredicted_class_is_a_mistake(classes, predicted, labels, expected):
    assert mistakes(predictions(classes, *predicted), labels) == expected


def test_integers_are_names_if_all_of_them_are():
    explanations = predictions(("1", "2", "3"), 0, 1)
    assert mistakes(explanations, [1, 2]) == mistakes(explanations, ["1", "2"]) == {}
    assert mistakes(explanations, [0, 2]) == {"2": 1}


def test_the_error_stays_short_for_many_names():
    with pytest.raises(ValueError, match=REFUSAL) as caught:
        summarize(predictions(DEFAULT, 0) * 500, [f"class {i}" for i in range(500)])
    assert len(str(caught.value)) < 1000
