"""The model's answer to a single explanation, and the confidence that comes without it."""

import pytest
import torch
from sklearn.metrics import roc_auc_score

from captum_amortized import L2X, FastAblation, FastSHAP, explain
from tests.helpers import Counting, quick_fit, rows


def total(x):
    return 3 * x.sum(dim=1, keepdim=True)


def claiming(scores, model=total, output="logits"):
    explainer = quick_fit(FastSHAP(model, output=output), rows(40), epochs=1)
    explainer.score = lambda batch: torch.tensor([scores]).float().expand(len(batch), -1)
    return explainer


def checked(row, scores=None, **keywords):
    explainer = claiming([3 * x for x in row] if scores is None else scores, **keywords)
    return explainer.explain(torch.tensor([row]).float(), verify=True)[0].check


def test_a_check_holds_the_models_own_answers():
    model, x = Counting(total), torch.tensor([[0.1, 2, -0.5, 0, 0]])
    explainer = claiming([0.3, 6.5, -1.5, 0, 0], model)
    model.examples = 0
    check = explainer.explain(x, verify=True)[0].check
    assert model.examples == 3
    assert (check.features, check.expects_change, check.passed) == ((1,), True, True)
    expected = torch.tensor([4.8, 4.8 - 6.5, -1.2, 6]).sigmoid()
    assert [check.before, check.expected, check.measured, check.kept] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("row", "named", "expects_change"),
    [
        ([1, 0.9, 0.8, -1.2, -1.3], (0,), True),
        ([1, 0.9, 0.8, -1.2, 0], (0, 1), True),
        ([0.8, 0.9, 1, -0.1, 0], (0, 1, 2), True),
        ([1, 0.9, 0.8, 0.7, 0.6], (0, 1, 2), False),
        ([3, 0.1, 0.1, 0.1, 0.1], (0,), False),
    ],
)
def test_true_scores_name_the_fewest_features_and_pass(row, named, expects_change):
    check = checked(row)
    assert (check.features, check.expects_change, check.passed) == (named, expects_change, True)


@pytest.mark.parametrize(
    ("row", "scores", "expects_change"),
    [
        ([2, 0.1, -0.5, 0, 0], [0.3, 6, -1.5, 0, 0], True),
        ([3, 0.1, 0.1, 0.1, 0.1], [0.3, 9, 0.3, 0.3, 0.3], False),
        ([2, 0.1, -1.5, 0, 0], [0.5, 0.1, 0, 0, 0], False),
    ],
    ids=["the wrong feature", "no few, and the wrong one", "no few, but one does"],
)
def test_the_model_refutes_a_wrong_claim(row, scores, expects_change):
    check = checked(row, scores)
    assert (check.expects_change, check.passed) == (expects_change, False)


@pytest.mark.parametrize(("score", "rest"), [(6.3, 0.05), (5.7, -0.05)])
def test_a_near_miss_across_the_threshold_passes(score, rest):
    assert checked([2, rest, 0, 0, 0], [score, 0, 0, 0, 0]).passed


def test_right_scores_pass_where_several_features_saturate_the_model():
    def model(x):
        return (
            9 * x[:, :3].amax(dim=1, keepdim=True).clamp(0, 1)
            - x[:, 3:].sum(dim=1, keepdim=True) / 99
        )

    check = checked([1, 1, 1, -1, -1], [0.4, 0.3, 0, 0, 0], model=model)
    assert (check.features, check.expects_change, check.passed) == ((0, 1), False, True)
    assert not checked([1, 1, 1, -1, -1], [0, 0, 0, 0.4, 0.3], model=model).passed


def test_a_sum_of_scores_aims_beyond_the_threshold_and_a_surrogate_does_not():
    row = [1, 0.9, -0.95, 0, 0]
    assert checked(row).features == (0, 1)
    [exact] = explain(total, torch.tensor([row]), output="logits", verify=True)
    assert exact.check.features == (0,)


def test_a_class_that_lost_must_halve():
    explainer, x = claiming([0.3, 0.6, -3, 0, 0]), torch.tensor([[0.1, 0.2, -1, 0, 0]])
    check = explainer.explain(x, target="positive", verify=True)[0].check
    assert check.measured < check.before / 2 < torch.tensor(-2.7).sigmoid()
    assert (check.features, check.passed) == ((0, 1), True)


def test_a_claim_does_not_depend_on_the_other_inputs():
    x = rows(4, 200).abs() / 20
    x[0] = torch.tensor([0.1] * 20 + [-0.95] + [0] * 179)  # Eleven of the twenty cancel the rest.
    for inputs in (x, x[:1]):
        found = explain(total, inputs, queries=0, output="logits", verify=True)
        assert len(found[0].check.features) == 11


@pytest.mark.parametrize(
    ("base", "removed", "expects_change"),
    [([1, 0, 0, 0], 3, False), ([0.6, 1, 0, 0], 0.5, True)],
    ids=["below a half and still first", "second, though hardly lower"],
)
def test_among_several_classes_the_prediction_is_the_likeliest(base, removed, expects_change):
    def model(x):
        return torch.tensor([base]) + x.sum(dim=1, keepdim=True) * torch.eye(4)[0]

    [found] = explain(model, torch.tensor([[removed, 0.0]]), output="logits", verify=True)
    assert (found.check.expects_change, found.check.passed) == (expects_change, True)


def test_a_confident_model_gets_no_wider_tolerance():
    assert not checked([6.6, 0.7, 0, 0, 0], [23, 0, 0, 0, 0]).passed  # It falls only to 89%.


@pytest.mark.parametrize(("row", "passed"), [([0, 0, 0, 0, 0], True), ([1, 0, 0, 0, 0], False)])
def test_scores_that_name_nothing_claim_that_nothing_counts(row, passed):
    check = checked(row, [0] * 5)
    assert (check.features, check.passed) == ((), passed)


@pytest.mark.parametrize(
    ("output", "row", "scores", "named", "passed"),
    [
        ("regression", [-5, 1, 0, 0, 0], None, (0,), True),
        ("regression", [-1, 1, 0.1, 0, 0], None, (0, 1), True),
        ("regression", [-5, 1, 0, 0, 0], [3, -15, 0, 0, 0], (1,), False),
        ("regression", [-5, 1, 0, 0, 0], [15, -3, 0, 0, 0], (0,), False),
        ("regression", [-5, 1, 0, 0, 0], [-1500, 300, 0, 0, 0], (0,), False),
        ("score", [3, 1, 0, 0, 0], [0.15, 0.03, 0, 0, 0], (0,), False),
        ("score", [-5, 1, 0, 0, 0], None, (1,), True),
        ("score", [3, 0.1, 0, 0, 0], [0.3, 9, 0, 0, 0], (1,), False),
    ],
)
def test_a_value_must_move_as_expected(output, row, scores, named, passed):
    check = checked(row, scores, output=output)
    assert check.before == pytest.approx(3 * sum(row))
    assert (check.features, check.expects_change, check.passed) == (named, None, passed)


@pytest.mark.parametrize(("selected", "passed"), [(0, True), (1, False)])
def test_a_selector_claims_that_its_features_matter_most(selected, passed):
    explainer = quick_fit(L2X(total, k=1, output="logits"), rows(40), epochs=1)
    explainer.score = lambda batch: torch.eye(5)[[selected]]
    check = explainer.explain(torch.tensor([[2, 0.3, 0.3, 0, 0]]), verify=True)[0].check
    assert (check.features, check.expected, check.passed) == ((selected,), None, passed)


def tangled(x):
    return 3 * x[:, :1] + 4 * (3 * x[:, 1:2] * x[:, 2:3]).sin()


@pytest.fixture(scope="module")
def fitted():
    explainer = FastAblation(total, output="logits")
    return quick_fit(explainer, rows(2000), epochs=10, max_queries=10_000)


def test_confidence_predicts_the_verdict_and_is_calibrated():
    explainer = FastAblation(tangled, output="logits")
    quick_fit(explainer, rows(2000), epochs=4, max_queries=10_000)
    found = explainer.explain(rows(600, seed=1), verify=True)
    passed = torch.tensor([x.check.passed for x in found]).float()
    chances = torch.tensor([x.confidence for x in found])
    assert roc_auc_score(passed, chances) > 0.65
    assert (chances.mean() - passed.mean()).abs() < 0.08


def test_a_good_fit_passes_and_knows_it(fitted):
    found = fitted.explain(rows(200, seed=1), verify=True)
    assert sum(x.check.passed for x in found) > 170
    assert sum(x.confidence for x in found) > 170


def test_confidence_is_saved_and_is_only_for_the_predicted_class(fitted, tmp_path):
    x = torch.tensor([[2.0, 0, 0, 0, 1], [-2.0, 0, 0, 0, 1]])
    fitted.save_pretrained(tmp_path)
    first, second = FastAblation.from_pretrained(tmp_path, total).explain(
        x, "positive", verify=True
    )
    assert first.confidence == pytest.approx(fitted.explain(x)[0].confidence)
    assert second.confidence is None


def test_a_method_that_always_fails_has_low_confidence_once_enough_inputs_show_it():
    explainer = L2X(lambda x: 9 + x.abs().clamp(max=0.01).sum(dim=1, keepdim=True), output="logits")
    quick_fit(explainer, rows(400), epochs=1)
    assert explainer.report.n_examples < 20
    assert all(x.confidence is None for x in explainer.explain(rows(9, seed=1)))
    quick_fit(explainer, rows(400), epochs=1, max_queries=3000)
    assert all(0 < x.confidence < 0.1 for x in explainer.explain(rows(9, seed=1)))
