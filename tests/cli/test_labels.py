"""The cells of ``--label-column`` are read as the model's classes, or refused."""

import click
import pytest

from captum_amortized.cli.output import BadInput
from captum_amortized.cli.rows import read_labels
from captum_amortized.core.outputs import OutputSpace

pytestmark = pytest.mark.quick

SENTIMENT, STARS, TOPICS = ("bad", "very_good"), ("1 star", "2 stars"), ("art", "law", "a, b")


def read(cells, classes, label_map=(), kind="logits"):
    placed = [(f"Line {i}", cell) for i, cell in enumerate(cells, start=1)]
    with click.Context(click.Command("explain")):
        return read_labels(placed, label_map, OutputSpace(kind, (len(classes),), classes))


@pytest.mark.parametrize(
    ("cells", "classes", "label_map", "expected"),
    [
        (["bad", " BAD ", "Very good"], SENTIMENT, [], ["bad", "bad", "very_good"]),
        (["1", 1, 1.0, "0.0"], SENTIMENT, [], ["very_good"] * 3 + ["bad"]),
        (["", " ", None, float("nan")], SENTIMENT, [], [None] * 4),
        (["Neg", -1, True], SENTIMENT, ["neg=bad", "-1=", "true=1"], ["bad", None, "very_good"]),
        ([1, "2.0"], ("1", "2", "3"), [], ["1", "2"]),
        ([1], STARS, ["1=1 star"], ["1 star"]),
        ([1], ("LABEL_0", "LABEL_1"), [], ["LABEL_1"]),
        (["it", "IT"], ("IT", "it"), [], ["it", "IT"]),
    ],
)
def test_one_class_for_each_text(cells, classes, label_map, expected):
    assert read(cells, classes, label_map) == [x and (x,) for x in expected]


def test_the_user_is_told_how_numbers_were_read(capsys):
    read([1, 0], SENTIMENT)
    assert "0 is bad, 1 is very_good" in capsys.readouterr().err


def test_any_number_of_classes_for_a_multi_label_model():
    both = ["law; Art", ["art", "law"], "['art', 'law']", [1, 1, 0], "[1, 1, 0]", "[1 1 0]", "0|1"]
    assert read(both, TOPICS, kind="multilabel") == [("art", "law")] * len(both)
    assert read(["a, b", "", [], None], TOPICS, kind="multilabel") == [("a, b",), (), (), None]


@pytest.mark.parametrize(
    ("cell", "classes"),
    [
        ("pos", SENTIMENT),
        (2, SENTIMENT),
        (-1, SENTIMENT),
        ("0.5", SENTIMENT),
        (1, STARS),
        (0, ("1", "2")),
        ("It", ("IT", "it")),
    ],
)
def test_a_label_is_never_guessed(cell, classes):
    with pytest.raises(BadInput, match=f"Line 2 has the label {cell!r}.*--label-map"):
        read([classes[0], cell], classes)


def test_a_regression_has_no_mistakes():
    with pytest.raises(click.UsageError, match="predicts classes"):
        read([1.5], ("price",), kind="regression")
