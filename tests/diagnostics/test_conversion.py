"""Explanations as data frames, and as objects that shap's own plots draw."""

import json
from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import shap
import torch

from captum_amortized import Explanation, TextFunction, explain, to_frame, to_shap
from tests.helpers.pages import Page

WORDS = {"warm": 2.0, "funny": 1.0, "dull": -4.0, "superb": 30.0}
TEXTS = ["A warm, funny film.", "dull <b>"]


def logits(texts):
    odds = [0.5 + sum(x for word, x in WORDS.items() if word in text) for text in texts]
    return [[0.0, x] for x in odds]


def explained(texts, **keywords):
    model = TextFunction(logits, class_names=["bad", "good"])
    return explain(model, texts, "good", output="logits", **keywords)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def drawn(plot, values):
    plt.close("all")
    plot(values, show=False)
    return " ".join(x.get_text() for ax in plt.gcf().axes for x in ax.get_yticklabels())


def test_a_frame_has_a_row_for_each_feature(tmp_path):
    found = explained(TEXTS)
    frame = to_frame(found)
    assert frame["input"].tolist() == [0] * 6 + [1] * 4
    assert [TEXTS[x.input][x.start : x.end] for x in frame.itertuples()] == list(frame["feature"])
    assert frame["score"].tolist() == pytest.approx(
        [WORDS.get(x, 0) for x in frame["feature"]], abs=0.02
    )
    assert set(frame["predicted_label"]) == {"good", "bad"}
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(x.to_dict()) for x in found))
    assert to_frame(tmp_path / "a.jsonl").equals(frame)
    assert to_frame(found[0]).equals(frame[:6])
    assert list(to_frame([])) == ["input", "position", "feature", "score", "label"]


@pytest.mark.parametrize(
    "texts",
    [TEXTS, TEXTS[:1], ["warm film", "dull film"], ["warm film"] * 2, ["superb", "dull", "warm"]],
)
def test_shap_draws_texts_from_their_base_values(texts):
    values = to_shap(explained(texts))
    assert values.base_values == pytest.approx([0.5] * len(texts), abs=0.02)
    assert ["".join(x) for x in values.data] == texts
    assert "b" not in Page(shap.plots.text(values, display=False).replace("<b>[", "")).tags
    word = "superb" if "superb" in texts else "warm"
    assert word in Page(shap.plots.text(values[0], display=False)).text
    assert word in drawn(shap.plots.bar, values)
    assert word in drawn(shap.plots.bar, values[0])
    assert word in drawn(shap.plots.waterfall, values[0])


def test_shap_draws_rows_of_a_table():
    x = torch.tensor([[1.0, 2, 3], [0, 1, -1], [2, 2, 2]])
    found = explain(lambda x: 7 + x.sum(dim=1), x, output="regression", feature_names=list("abc"))
    values = to_shap(replace(x, values=("31", "Oslo", "2.5")) for x in found)
    assert values.base_values == pytest.approx([7] * 3, abs=1e-3)
    assert values[:, "b"].values == pytest.approx(x[:, 1], abs=1e-3)
    assert "Oslo = b" in drawn(shap.plots.waterfall, values[0])
    assert "c" in drawn(shap.plots.bar, values)
    assert "c" in drawn(shap.plots.waterfall, to_shap(found[0]))


@pytest.mark.parametrize(
    ("fields", "base"),
    [
        ({"probabilities": (0.8,)}, 1.386 - 1),
        ({"probabilities": (0.8, 0.9)}, 1.386 - 1),
        ({"probabilities": (0.8, 0.1, 0.1), "against": "c", "classes": tuple("abc")}, 2.079 - 1),
        ({"probabilities": (0.8, 0.2), "score_kind": "selection"}, 0),
        ({"probability": None}, 0),
    ],
    ids=["one output", "multi-label", "contrast", "selection", "no prediction"],
)
def test_a_base_value_is_the_output_less_the_scores(fields, base):
    one = Explanation(**{"features": ("x",), "scores": (1.0,), "probability": 0.8} | fields)
    assert to_shap(one).base_values == pytest.approx(base, abs=1e-3)


def test_a_saturated_output_and_an_empty_text():
    [found] = explain(lambda x: x.sum(dim=1), torch.tensor([[20.0, 10]]), output="logits")
    assert to_shap(found).base_values == pytest.approx(0, abs=0.01)
    assert "warm" in shap.plots.text(to_shap(explained(["warm film", ""])), display=False)
