"""The model's answer to a single explanation, and the confidence that comes without it."""

import pytest
import torch
from sklearn.metrics import roc_auc_score

from captum_amortized import L2X, FastAblation, FastSHAP
from tests.helpers import Counting, quick_fit, rows


def total(x):
    return 3 * x.sum(dim=1, keepdim=True)


def with_true_scores(model, **keywords):
    explainer = quick_fit(FastSHAP(model, **keywords), rows(40), epochs=1)
    explainer.score = lambda batch: batch.features.inputs[0]
    return explainer


@pytest.mark.parametrize(
    ("row", "passed"),
    [([0.1, 2, -0.5, 0, 0], True), ([0.9, 1, 0.9, 0, 0], False)],
    ids=["one cause", "redundant causes"],
)
def test_a_check_holds_the_models_own_answers(row, passed):
    model, x = Counting(total), torch.tensor([row])
    explainer = with_true_scores(model, output="logits")
    model.examples = 0
    [found] = explainer.explain(x, verify=True)
    assert model.examples == 3
    check, logits = found.check, 3 * torch.tensor([sum(row), sum(row) - row[1], row[1]])
    assert (check.features, check.expected, check.passed) == ((1,), None, passed)
    assert [check.before, check.measured, check.kept] == pytest.approx(logits.sigmoid(), abs=1e-6)


def test_features_that_are_necessary_but_not_sufficient_fail():
    explainer = with_true_scores(lambda x: 8 * x[:, :1] * x[:, 1:2] - 4, output="logits")
    [found] = explainer.explain(torch.tensor([[1.1, 1, 0, 0, 0]]), verify=True)
    assert found.check.measured < 0.02
    assert not found.check.passed


@pytest.mark.parametrize(
    ("output", "row", "passed"),
    [
        ("regression", [-3, 1, 0, 0, 0], True),
        ("regression", [-3, 2, 0, 0, 0], False),
        ("regression", [0.01, 0, 0, 0, 0], False),
        ("score", [-3, 1, 0, 0, 0], True),
        ("score", [-3, -1, -2, -2, -2], False),
    ],
)
def test_a_value_must_move_twice_as_far_without_the_top_as_with_it(output, row, passed):
    [found] = with_true_scores(total, output=output).explain(torch.tensor([row]) * 1.0, verify=True)
    assert found.check.before == pytest.approx(3 * sum(row))
    assert found.check.passed == passed


@pytest.fixture(scope="module")
def fitted():
    explainer = FastAblation(total, output="logits")
    return quick_fit(explainer, rows(2000), epochs=10, max_queries=10_000)


def test_confidence_predicts_the_verdict_and_is_calibrated(fitted):
    found = fitted.explain(rows(600, seed=1), verify=True)
    passed = torch.tensor([x.check.passed for x in found]).float()
    chances = torch.tensor([x.confidence for x in found])
    assert roc_auc_score(passed, chances) > 0.9
    assert (chances.mean() - passed.mean()).abs() < 0.06
    assert sum(abs(x.check.expected - x.check.measured) for x in found) / len(found) < 0.1


def test_confidence_is_saved_and_is_only_for_the_predicted_class(fitted, tmp_path):
    x = torch.tensor([[2.0, 0, 0, 0, 1], [-2.0, 0, 0, 0, 1]])
    fitted.save_pretrained(tmp_path)
    first, second = FastAblation.from_pretrained(tmp_path, total).explain(
        x, "positive", verify=True
    )
    assert first.confidence == pytest.approx(fitted.explain(x)[0].confidence)
    assert second.confidence is None


def test_a_method_that_always_fails_has_low_confidence_once_enough_inputs_show_it():
    explainer = L2X(lambda x: 9 + x[:, :1] / 9, output="logits")
    quick_fit(explainer, rows(400), epochs=1)
    assert explainer.report.n_examples < 20
    assert all(x.confidence is None for x in explainer.explain(rows(9, seed=1)))
    quick_fit(explainer, rows(400), epochs=1, max_queries=3000)
    assert all(0 < x.confidence < 0.1 for x in explainer.explain(rows(9, seed=1)))
