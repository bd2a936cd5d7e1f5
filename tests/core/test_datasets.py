"""Hugging Face data sets as inputs give what their plain columns give."""

import datasets
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from captum_amortized import FastAblation, TableModel, explain
from tests.helpers import linear, quick_fit, rows

TEXTS = ["a lovely film", "the plot was awful", "dreary story"]
REVIEWS = datasets.Dataset.from_dict({"idx": [7, 8, 9], "sentence": TEXTS, "label": [1, 0, 0]})


@pytest.mark.parametrize("form", [None, "torch", "numpy", "pandas", "arrow"])
def test_texts_beside_labels_and_token_ids(text_explainer, cue_model, form):
    tokenized = REVIEWS.map(lambda row: cue_model[1](row["sentence"]))
    assert text_explainer.explain(tokenized.with_format(form)) == text_explainer.explain(TEXTS)


def test_a_function_of_strings():
    found = explain(lambda texts: [0.2 + 0.7 * ("awful" in x) for x in texts], REVIEWS.select([1]))
    assert found[0].top(1)[0][0] == "awful"


@pytest.mark.parametrize("form", [None, "torch"])
def test_tensors(form):
    x = rows(40)
    data = datasets.Dataset.from_dict({"x": x.tolist(), "label": [0] * 40}).with_format(form)
    ours, plain = (quick_fit(FastAblation(linear), given, epochs=1) for given in (data, x))
    assert torch.equal(ours.attribute(x), plain.attribute(x))
    assert ours.explain(data) == plain.explain(x)
    with pytest.raises(ValueError, match=r"\['x', 'label', 'y'\]. Choose one"):
        explain(linear, data.add_column("y", [1.0] * 40))


def test_a_table():
    frame = pd.DataFrame(rows(40, 2).double().numpy(), columns=["age", "debt"])
    model, data = (
        LogisticRegression().fit(frame, frame["age"] > 0),
        datasets.Dataset.from_pandas(frame),
    )
    ours = explain(TableModel(model, data), data.select([5, 2]))
    assert ours == explain(TableModel(model, frame), frame.iloc[[5, 2]])


@pytest.mark.parametrize("inputs", [datasets.DatasetDict(train=REVIEWS), REVIEWS[:2]])
def test_several_splits_or_a_slice_get_advice(text_explainer, inputs):
    with pytest.raises(TypeError, match=r"one split, and choose its rows with select"):
        text_explainer.explain(inputs)


def test_a_transform_is_applied(text_explainer):
    quieter = REVIEWS.with_transform(lambda x: {"text": [y[2:] for y in x["sentence"]]})
    assert text_explainer.explain(quieter)[0].text == "lovely film"
    data = datasets.Dataset.from_dict({"x": rows(3).tolist()})
    scaled = data.with_transform(lambda batch: {"x": 2 * torch.tensor(batch["x"])})
    assert explain(linear, scaled) == explain(linear, 2 * rows(3))


def test_a_column_of_labels_is_a_target(text_explainer):
    assert [x.target for x in text_explainer.explain(REVIEWS, REVIEWS["label"])] == [1, 0, 0]
