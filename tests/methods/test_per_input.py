"""FI, INFD and MAPLE against closed forms, and inside ``compare``."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from captum.metrics import infidelity
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from captum_amortized import FI, INFD, MAPLE, NotFittedError, TableModel, compare
from captum_amortized import testing as problems
from captum_amortized.methods.maple import LocalLinearModel
from tests.helpers import WEIGHTS, Counting, linear, rows

SLOPES = torch.tensor([1.0, -0.5, 0.0])
COVARIANCE = torch.tensor([[2.0, 1.0, 0.5], [1.0, 1.0, 0.0], [0.5, 0.0, 1.0]])


def log_linear(x):
    return x.reshape(len(x), -1, 3).sum(dim=1) @ SLOPES - 8


@pytest.mark.parametrize("n_tokens", [1, 2])
@pytest.mark.parametrize("covariance", [None, COVARIANCE, torch.stack([torch.eye(3), COVARIANCE])])
def test_fi_of_an_exponential_is_a_lognormal_mean(covariance, n_tokens):
    x, matrix = rows(2, n_tokens, 3), torch.eye(3) if covariance is None else COVARIANCE
    mean = (log_linear(x) + n_tokens * 0.15 * SLOPES @ matrix @ SLOPES / 2).exp()
    expected = mean[:, None, None] * (matrix @ SLOPES * SLOPES).expand_as(x)
    found = FI(log_linear, "log_probabilities").attribute(
        x, 0, covariance=covariance, n_samples=20_000, internal_batch_size=7000
    )
    assert_close(found, expected, rtol=0.02, atol=1e-8)


def test_fi_explains_the_predicted_classs_probability_however_it_is_given():
    x = rows(4)
    p, top = linear(x).softmax(dim=1), linear(x).argmax(dim=1)
    expected = p.amax(dim=1, keepdim=True) * (WEIGHTS.T[top] - p @ WEIGHTS.T).square()
    for model in (linear, lambda x: linear(x).softmax(dim=1)):
        assert_close(FI(model).attribute(x, variance=0, n_samples=2), expected)
    compared = compare(linear, x, [(FI, {"variance": 0})], metrics=(), show_progress=False)
    assert_close(compared.attributions("FI"), expected)


def test_infd_of_a_linear_model_is_its_weights():
    def model(first, second, factor):
        return linear(torch.cat([first, second.flatten(1)], dim=1)) * factor

    inputs, factors = (rows(2, 1), rows(2, 2, 2)), torch.tensor([[1.0], [3.0]])
    weights = WEIGHTS.T[[2, 0]] * factors
    for multiply in (False, True):
        first, second = INFD(model, multiply).attribute(inputs, (0.5, 0.5), [2, 0], factors)
        assert second.shape == (2, 2, 2)
        moved = torch.cat([x.flatten(1) for x in inputs], dim=1) - 0.5
        expected = weights * moved if multiply else weights
        assert_close(torch.cat([first, second.flatten(1)], dim=1), expected, atol=1e-4, rtol=0)


def test_infd_of_a_square_is_the_ratio_of_gaussian_moments():
    """With I ~ N(x, s^2), f(x) - f(x - I) = 2 x I - I^2, and the weight is E[I drop] / E[I^2]."""
    x, s = 1.0, 0.5
    expected = 2 * x - (x**3 + 3 * x * s**2) / (x**2 + s**2)
    found = INFD(torch.square, False).attribute(torch.tensor([[x]]), stdevs=s, n_samples=50_000)
    assert found.item() == pytest.approx(expected, abs=0.01)


def test_no_nearby_attribution_has_less_infidelity_than_infd():
    def model(x):
        return linear(x).tanh()[:, 0]

    x, noise = rows(1), 0.2 * rows(20_000, seed=1)
    measure = partial(infidelity, model, lambda x: (x - noise, noise), x, n_perturb_samples=20_000)
    best = INFD(model, multiply_by_inputs=False).attribute(x, n_samples=20_000)
    assert all(measure(best + 0.05 * step) > measure(best) for step in rows(10, seed=2))


def test_infd_with_few_samples_gives_the_shortest_weights():
    found = INFD(linear, False).attribute(x := rows(1), target=0, n_samples=1, stdevs=1e-6)
    assert_close(found, x * linear(x)[0, 0] / x.square().sum(), atol=1e-4, rtol=0)


def test_infd_removes_every_square():
    def model(x):
        return x.flatten(1).sum(dim=1).square()

    x, masks = rows(2, 2, 3, 4), []
    for side, top, left in itertools.product((1, 2, 3), range(3), range(4)):
        if top + side <= 3 and left + side <= 4:
            masks.append(torch.zeros(2, 3, 4))
            masks[-1][:, top : top + side, left : left + side] = 1
    masks = torch.stack(masks)
    drops = torch.stack([model(image[None]) - model(image * (1 - masks)) for image in x], dim=1)
    expected = np.linalg.lstsq(masks.flatten(1).numpy(), drops.numpy(), rcond=1e-5)[0]
    found = INFD(model).attribute(x, perturbation="squares")
    assert_close(found.flatten(1), torch.tensor(expected.T), atol=1e-3, rtol=0)


def test_maple_of_a_linear_model_is_its_weights():
    model, x = Counting(linear), rows(3, seed=1)
    maple = MAPLE(model, n_trees=20).fit(rows(300))
    assert_close(
        maple.attribute(x, 0.5, [2, 0, 1]), (x - 0.5) * WEIGHTS.T[[2, 0, 1]], atol=1e-3, rtol=0
    )
    assert model.examples == 303


def test_maple_is_local():
    maple = MAPLE(lambda x: 3 * x.abs(), False, n_trees=30).fit(rows(1000, 1))
    found = maple.attribute(torch.tensor([[-1.5], [1.5]]))
    assert found.flatten().tolist() == pytest.approx([-3, 3], abs=0.05)


def test_maple_is_a_ridge_regression_on_the_columns_that_validate_best():
    x = rows(100, 6).double().numpy()
    y = 3 * x[:, 4] + np.sin(2 * x[:, 1]) + rows(100, 1, seed=1).numpy()[:, 0]
    forest = RandomForestRegressor(10, max_features=0.5, min_samples_leaf=5, random_state=0)
    local = LocalLinearModel(forest, x, y, alpha=0.3)
    gains = np.zeros(6)
    for tree, drawn in zip(forest.estimators_, forest.estimators_samples_, strict=True):
        column, values = tree.tree_.feature[0], y[20:][drawn]
        left = x[20:][drawn, column] <= tree.tree_.threshold[0]
        within = sum(side.sum() * values[side].var() for side in (left, ~left))
        gains[column] += len(values) * values.var() - within
    order = np.argsort(-gains, kind="stable")

    def ridge(point, count):
        same = (tree.apply(x[20:]) == tree.apply(point[None]) for tree in forest.estimators_)
        weights = sum(leaf / leaf.sum() for leaf in same)
        return Ridge(0.3).fit(x[20:, order[:count]], y[20:], weights)

    errors = [
        sum((ridge(x[i], n).predict(x[[i]][:, order[:n]])[0] - y[i]) ** 2 for i in range(20))
        for n in range(1, 7)
    ]
    count, expected = np.argmin(errors) + 1, np.zeros(6)
    assert count < 6
    expected[order[:count]] = ridge(x[0], count).coef_
    assert local.coefficients(x[:1])[0] == pytest.approx(expected)


def test_compare_takes_all_three_and_counts_their_queries():
    x, deciding = problems.planted_table(12, seed=1)
    training, unfitted = problems.planted_table(200, seed=0)[0], partial(MAPLE, n_trees=10)
    model = problems.SwitchedColumns()
    entries = [FI, INFD, unfitted]
    found = compare(model, x, entries, training=training, queries=20, show_progress=False)
    for name in ("INFD", "MAPLE"):
        assert found.attributions(name).argmax(dim=1).tolist() == deciding.tolist()
    assert found.attributions("FI").ne(0).any(dim=0).nonzero().flatten().tolist() == [1, 4]
    assert [found.cost(name)["queries"] for name in ("FI", "INFD", "MAPLE")] == [21, 21, 1]
    assert found.cost("MAPLE")["fit_queries"] == 200
    assert model.training


def test_compare_takes_a_fitted_maple_and_a_data_frame():
    fitted, x = MAPLE(linear, n_trees=10).fit(rows(200)), rows(4, seed=1)
    found = compare(linear, x, [fitted], target=0, show_progress=False)
    assert_close(found.attributions("MAPLE"), x * WEIGHTS[:, 0], atol=1e-3, rtol=0)
    frame = pd.DataFrame(rows(200, 2).numpy(), columns=["a", "b"])
    model = TableModel(lambda table: 2 * table["b"], frame)
    options = {"training": frame, "output": "regression", "show_progress": False}
    found = compare(model, frame[:4], [partial(MAPLE, n_trees=10)], **options)
    expected = list(2 * (frame["b"][:4] - frame["b"].mean()))
    assert [x.scores[1] for x in found.explanations("MAPLE")] == pytest.approx(expected, abs=0.01)


def test_compare_runs_fi_and_infd_on_a_texts_embeddings(cue_model):
    (model, tokenizer), texts = cue_model, ["the film was dreary", "a lovely plot"]
    options = {"tokenizer": tokenizer, "training": texts, "show_progress": False}
    entries = [(FI, {"variance": 0, "n_samples": 1}), (INFD, {"stdevs": 0.01})]
    found = compare(model, texts, entries, **options)
    assert [x.top(1)[0][0] for x in found.explanations("INFD")] == ["dreary", "lovely"]
    vectors = model.get_input_embeddings()(tokenizer(texts[1], return_tensors="pt").input_ids)
    p = model(inputs_embeds=vectors).logits.softmax(dim=1).max()
    expected = torch.autograd.grad(p, vectors)[0][0, 1:-1].square().sum(dim=1) / p
    assert found.explanations("FI")[1].scores == pytest.approx(expected.tolist(), rel=0.01)
    with pytest.raises(ValueError, match="MAPLE needs inputs of floats"):
        compare(model, texts, [MAPLE], **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FI(linear).attribute(torch.ones(1, 5).long()), TypeError, "their embeddings"),
        (lambda: FI(linear, "regression").attribute(rows(1)), ValueError, "a probability"),
        (lambda: FI(lambda x: linear(x).detach()).attribute(rows(1)), ValueError, "gradients"),
        (lambda: FI(linear).attribute(rows(1), covariance=torch.eye(4)), ValueError, r"\[5\]"),
        (lambda: FI(linear).attribute(rows(1), covariance=-torch.eye(5)), ValueError, "definite"),
        (lambda: INFD(linear).attribute(rows(1), target=3), ValueError, "does not index"),
        (lambda: INFD(torch.sum).attribute(rows(2)), ValueError, "a row for each"),
        (lambda: INFD(torch.log).attribute(-torch.ones(1, 1)), ValueError, "not finite"),
        (lambda: INFD(linear).attribute(rows(1), perturbation="squares"), ValueError, "images"),
        (lambda: INFD(linear).attribute(rows(1), n_samples=10**9), ValueError, "too much memory"),
        (lambda: MAPLE(linear).attribute(rows(1)), NotFittedError, "Call fit"),
        (lambda: MAPLE(linear).fit(rows(3)), ValueError, "at least 10"),
        (lambda: compare(linear, rows(3), [MAPLE]), ValueError, "pass training="),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_maple_refuses_what_it_was_not_fitted_for():
    maple = MAPLE(linear, n_trees=2).fit(rows(30), targets=[1])
    with pytest.raises(ValueError, match="Output 2 was not among the targets"):
        maple.attribute(rows(1), target=2)
    with pytest.raises(ValueError, match=r"examples of \[\(5,\)\]; got \[\(4,\)\]"):
        maple.attribute(rows(1, 4))
