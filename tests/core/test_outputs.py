"""Every kind of model output, from inference to the scores' units."""

import math

import pytest
import torch
from torch.testing import assert_close

from captum_amortized import FastSHAP
from captum_amortized.metrics import comprehensiveness
from captum_amortized.training import OutputSpace
from tests.helpers import METHODS, linear, quick_fit, rows
from tests.helpers.families import TEXTS, own_logits, tiny

X = rows(6, seed=1)


@pytest.mark.parametrize(
    ("link", "said"),
    [
        (lambda y: y, "logits of 3 classes"),
        (lambda y: y.softmax(dim=1), "probabilities of 3 classes"),
        (lambda y: y.log_softmax(dim=1), "log-probabilities of 3 classes"),
    ],
)
def test_scores_are_log_odds_whatever_the_model_returns(link, said):
    explainer = quick_fit(FastSHAP(lambda x: link(linear(x))), rows(100))
    assert explainer.report.output == said
    logits = linear(X)
    gain = logits[:, 0] - logits[:, 1:].logsumexp(dim=1) + math.log(2)
    assert_close(explainer.attribute(X, target=0).sum(dim=1), gain, atol=1e-4, rtol=1e-4)


def test_log_odds_of_a_confident_class_stay_exact():
    space = OutputSpace("logits", (3,))
    found = space.log_odds(torch.tensor([[60.0, 0.0, 0.0]]))
    assert found[0].tolist() == pytest.approx([60 - math.log(2), -60, -60])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: linear(x)[:, 0],
        lambda x: linear(x)[:, :1],
        lambda x: linear(x)[:, :1].squeeze(),
        lambda x: linear(x)[:, 0].sigmoid(),
    ],
)
def test_a_single_output_is_a_binary_classifier(model):
    explainer = quick_fit(FastSHAP(model), rows(100))
    logit = linear(X)[:, 0]
    assert (logit > 0).any()
    assert (logit < 0).any()
    close = {"atol": 1e-3, "rtol": 1e-3}
    assert_close(explainer.attribute(X, target=0).sum(dim=1), logit, **close)
    assert_close(explainer.attribute(X, target="negative").sum(dim=1), -logit, **close)
    assert_close(explainer.attribute(X).sum(dim=1), logit.abs(), **close)
    for explanation, value in zip(explainer.explain(X), logit.sigmoid().tolist(), strict=True):
        assert explanation.probabilities == pytest.approx((value,), abs=1e-5)
        assert explanation.label == ("positive" if value > 0.5 else "negative")
    with pytest.raises(ValueError, match="single output.*target=0 explains that output"):
        explainer.attribute(X, target=1)


def test_a_multi_label_head_goes_through_sigmoids():
    model, tokenizer = tiny("bert", num_labels=3, problem_type="multi_label_classification")
    model.classifier.bias.data = torch.tensor([3.0, 3.0, -3.0])
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), TEXTS * 3)
    [explanation] = explainer.explain(["no"])
    expected = own_logits(model, tokenizer, ["no"])[0].sigmoid()
    assert explanation.probabilities == pytest.approx(expected.tolist(), abs=1e-4)


def test_multi_label_probabilities_are_recognised():
    explainer = quick_fit(FastSHAP(lambda x: linear(x).sigmoid()), rows(100))
    assert explainer.report.output == "probabilities of 3 independent labels"
    assert_close(explainer.attribute(X, target=2).sum(dim=1), linear(X)[:, 2], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("space", "hard", "expected"),
    [
        # The guess is (1/4, 3/4) as classes and (1/2, 3/4) as labels; the model says (4/5, 1/5)
        # as classes and (2/3, 1/3) as labels.
        (OutputSpace("logits", (2,)), False, 0.8 * math.log(4) + 0.2 * math.log(4 / 3)),
        (OutputSpace("logits", (2,)), True, math.log(4)),
        (OutputSpace("multilabel", (2,)), True, (math.log(2) + math.log(4)) / 2),
        (
            OutputSpace("multilabel", (2,)),
            False,
            (math.log(2) + math.log(4 / 3) / 3 + 2 * math.log(4) / 3) / 2,
        ),
        (
            OutputSpace("regression", (2,), scales=(2, 2)),
            False,
            (math.log(2) ** 2 + math.log(6) ** 2) / 8,
        ),
    ],
)
def test_losses(space, hard, expected):
    guess, reference = torch.tensor([[1.0, 3.0]]).log(), torch.tensor([[2.0, 0.5]]).log()
    assert space.loss(guess, reference, hard=hard).item() == pytest.approx(expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("output", ["regression", "multilabel"])
def test_every_method_learns_other_kinds_of_output(method, output):
    scale, shift = (1e4, 3e5) if output == "regression" else (1, 0)
    explainer = method(lambda x: linear(x) * scale + shift, output=output)
    size, epochs, queries = (300, 10, 5000) if method.score_kind == "additive" else (600, 15, None)
    explainer.fit(rows(size), epochs=epochs, max_queries=queries, show_progress=False)
    report = explainer.report
    assert report.comprehensiveness > 1.5 * report.random.comprehensiveness
    assert (report.post_hoc_accuracy is None) == (output == "regression")


def test_a_regression_head_has_a_value_and_no_probabilities():
    model, tokenizer = tiny("bert", num_labels=1, problem_type="regression")
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), TEXTS * 3)
    [explanation] = explainer.explain(["no"])
    expected = model.eval()(**tokenizer("no", return_tensors="pt")).logits.item()
    assert explanation.value == pytest.approx(expected, abs=1e-4)
    assert explanation.probabilities is None
    assert "accuracy" not in str(explainer.report)


def test_several_regression_outputs_need_a_target():
    explainer = quick_fit(FastSHAP(linear, output="regression"), rows(100))
    with pytest.raises(ValueError, match="target must say which output"):
        explainer.attribute(X)


def test_outputs_that_contradict_the_declared_kind_are_refused():
    with pytest.raises(ValueError, match="taken to be probabilities of 3 classes"):
        quick_fit(FastSHAP(linear, output="probabilities"), rows(100))


def test_an_ambiguous_single_output_is_announced():
    x = torch.tensor([[0.5, 0.3]])
    with pytest.warns(UserWarning, match="assumed to be a probability"):
        assert comprehensiveness(lambda x: x.sum(dim=1), x, x, k=1).item() == pytest.approx(0.5)


@pytest.mark.parametrize(("output", "drop"), [("score", -5.0), ("regression", 5.0)])
def test_a_score_falls_with_its_sign_and_a_regression_changes_either_way(output, drop):
    x = torch.tensor([[2.0, -5.0]])
    found = comprehensiveness(lambda x: x.sum(dim=1), x, x.abs(), k=1, output=output)
    assert found.tolist() == [drop]


def test_a_score_ranks_what_raises_it_first():
    outputs = OutputSpace.infer(torch.tensor([0.2, 0.4]), "score")
    assert (outputs.describe(), outputs.labels) == ("a score", ("score",))
    assert outputs.importance(torch.tensor([1.0, -3.0])).tolist() == [1.0, -3.0]
    assert outputs.to_logits(torch.tensor([0.25])).tolist() == [[0.25]]
