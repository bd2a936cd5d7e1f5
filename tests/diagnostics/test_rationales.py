"""Comparing variants, classifiers that explain themselves, and rationales that people marked."""

from functools import partial

import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation, Lime
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

from captum_amortized import L2X, RNP, VanillaAttention, explain
from captum_amortized import compare as loud_compare
from captum_amortized import testing as problems
from tests.helpers import linear, rows

compare = partial(loud_compare, show_progress=False)
pytestmark = pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
TEXTS, CUES = problems.planted_texts(12, seed=1)
SPANS = [[(x.index(cue), x.index(cue) + len(cue))] for x, cue in zip(TEXTS, CUES, strict=True)]


def test_variants_are_named_by_what_differs():
    short = {"epochs": 1, "max_queries": 200}
    entries = [(L2X, {"k": 1, **short}), (L2X, {"k": 3, **short}), Lime, (Lime, {"n_samples": 9})]
    found = compare(linear, rows(4), entries, training=rows(60), metrics=[], queries=12)
    assert found.methods == ("L2X(k=1)", "L2X(k=3)", "Lime", "Lime(n_samples=9)")


def test_marks_give_token_f1_and_auprc():
    scores = torch.tensor([[5.0, 4, 3, 2, 1], [5, 4, 3, 2, 1]])
    marks = [[1, 1, 0, 0, 0], [0, 1, 1, 1, 0]]
    labels = [int(linear(rows(2)).argmax(dim=1)[0]), int(linear(rows(2)).argmin(dim=1)[1])]
    found = compare(linear, rows(2), [scores], rationales=marks, labels=labels, k=2)
    assert found.values("Given", "token_f1")[0] == pytest.approx([1, 0.4])
    # Precision rises from 0 through 1/2 and 2/3 to 3/4, in three equal steps of recall.
    area = (1 / 4 + 7 / 12 + 17 / 24) / 3
    assert found.values("Given", "auprc")[0] == pytest.approx([1, area])
    assert found.values("Given", "accuracy")[0].tolist() == [1, 0]
    assert "token F1 ↑" in repr(found)


def test_classifiers_are_measured_on_their_own_predictions(cue_model):
    training, cues = problems.planted_texts(300, seed=0)
    fit = {"labels": [problems.CUES[x] for x in cues], "epochs": 10, "learning_rate": 0.01}
    keywords = {"training": training, "rationales": SPANS, "k": 1}
    keywords["labels"] = [problems.CUES[x] for x in CUES]
    alone = compare(None, TEXTS, [(VanillaAttention, {"width": 16, **fit})], **keywords)
    assert alone.interval("VanillaAttention", "accuracy").mean == 1

    entries = [FeatureAblation, (RNP(None, width=16), fit), "random"]
    found = compare(cue_model[0], TEXTS, entries, tokenizer=cue_model[1], **keywords)
    assert found.interval("FeatureAblation", "token_f1").mean == 1
    assert found.interval("RNP", "token_f1", less="Random").low > 0
    assert [x.text for x in found.explanations("RNP")] == TEXTS


@pytest.mark.parametrize(
    ("model", "rationales", "message"),
    [
        (linear, [[1, 0, 0, 0, 0]], "1 rationales for 2 inputs"),
        (linear, [[1, 0, 0, 0, 0], [0] * 5], "Rationale 1 must mark at least one"),
        (linear, [[1, 0], [1, 0]], "Rationale 0 .* 5 features"),
        (None, None, "Only classifiers that explain themselves"),
    ],
)
def test_bad_rationales_and_a_missing_model_are_named(model, rationales, message):
    with pytest.raises(ValueError, match=message):
        compare(model, rows(2), ["random"], rationales=rationales)


def test_a_pairs_spans_name_their_text(cue_model):
    pair, keywords = [("the film", "an awful plot")], {"tokenizer": cue_model[1], "k": 1}
    found = explain(cue_model[0], pair, tokenizer=cue_model[1])
    compared = compare(cue_model[0], pair, [found], rationales=[[(1, 3, 8)]], **keywords)
    assert compared.interval("Given", "token_f1").mean == 1
    with pytest.raises(ValueError, match="for a pair of texts"):
        compare(cue_model[0], pair, [found], rationales=[[(3, 8)]], **keywords)


def test_accuracy_follows_the_models_own_threshold():
    x = np.random.default_rng(0).normal(size=(60, 2))
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.9).fit(x, x[:, 0] > 0)
    found = compare(model, x, ["random"], labels=(x[:, 0] > 0).astype(int), metrics=())
    assert found.interval("Random", "accuracy").mean == model.score(x, x[:, 0] > 0) < 0.9


def test_an_instance_and_a_class_are_named_by_what_differs():
    entries = [(L2X(linear), {"epochs": 1}), (L2X, {"k": 3, "epochs": 1})]
    found = compare(linear, rows(4), entries, training=rows(40), metrics=(), queries=30)
    assert found.methods == ("L2X(k=0.2)", "L2X(k=3)")
