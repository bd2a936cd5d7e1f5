"""The losses of rationales and of stable attention, on numbers that can be worked out by hand."""

import itertools
from math import exp, log
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from captum_amortized import A2R, RNP, SEAT, HardKuma, ThreePlayer, VanillaAttention, sampling
from captum_amortized.methods import seat
from captum_amortized.methods.a2r import span_scores
from captum_amortized.methods.hardkuma import Multipliers
from captum_amortized.methods.losses import (
    EPSILONS,
    adversarial_loss,
    along_directions,
    worst_within,
)
from captum_amortized.text.features import batch_features
from captum_amortized.training import Batch
from tests.helpers import linear, own_fit, quick_fit, rows, with_fixed_networks
from tests.helpers.losses import P, cross_entropy, tripled, two_features


def sigmoid(x):
    return 1 / (1 + exp(-x))


def entropy(p):
    return -p * log(p) - (1 - p) * log(1 - p)


def by_mask(_batch, keep):
    """Log-odds of 2 for the first feature, and of -1 for the second."""
    return keep.float() @ torch.tensor([[0.0, 2.0], [0.0, -1.0]])


def test_a2r():
    explainer = A2R(tripled, k=0.5, consistency=3, exploration=0)
    [loss] = with_fixed_networks(
        explainer, generator=[[log(3)], [0.0]], predictor=by_mask, soft_head=lambda x: x
    )
    explainer.networks["predictor"].reader.attend = by_mask
    hard, soft = 2, 0.75 * 2 - 0.25
    p, q = sigmoid(hard), sigmoid(soft)
    divergence = entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2
    expected = cross_entropy(P, hard) + cross_entropy(P, soft) + 3 * divergence
    assert loss(two_features()).item() == approx(expected)


def test_the_top_span_scores_are_the_best_spans():
    weights = torch.tensor([[0.0, 6, 0, 0, 4, 4, 0, 7], [0, 0, 9, 5, 5, 5, 5, 5], [3] * 8])
    valid = torch.arange(8) < torch.tensor([[8], [3], [1]])
    assert span_scores(weights, valid, 2).tolist() == [
        [3, 3, 3, 2, 4, 4, 3.5, 3.5],
        [0, 4.5, 4.5, 0, 0, 0, 0, 0],
        [1.5, 0, 0, 0, 0, 0, 0, 0],
    ]


def mean_gradient(explainer, players, n=20000):
    logits = torch.tensor([0.5, -0.3], requires_grad=True)
    fixed = dict.fromkeys(players, by_mask)
    [loss] = with_fixed_networks(
        explainer, generator=lambda _: logits.expand(n, 2)[..., None], **fixed
    )
    batch = SimpleNamespace(
        valid=torch.ones(n, 2, dtype=torch.bool), outputs=torch.tensor([[0.0, 3.0]]).expand(n, 2)
    )
    return logits, torch.autograd.grad(loss(batch), logits)[0].tolist()


@pytest.mark.parametrize("n_draws", [1, 2])
@pytest.mark.parametrize("method", [RNP, ThreePlayer])
def test_the_policy_gradient_is_that_of_the_expected_cost(method, n_draws):
    explainer = method(tripled, k=0.5, sparsity=0.7, continuity=0.4, exploration=0, n_draws=n_draws)
    logits, found = mean_gradient(explainer, method._players)
    p = (logits / (1 + logits.abs() / 10)).sigmoid()
    expected = 0.7 * (p.mean() - 0.5).abs()
    for a, b in itertools.product((0, 1), repeat=2):
        selected, left = cross_entropy(P, 2 * a - b), cross_entropy(P, 2 * (1 - a) - (1 - b))
        cost = selected + (max(selected - left + 0.5, 0) if method is ThreePlayer else 0)
        chance = (p[0] if a else 1 - p[0]) * (p[1] if b else 1 - p[1])
        expected = expected + chance * (cost + 0.4 * abs(a - b) / 2)
    assert found == approx(torch.autograd.grad(expected, logits)[0].tolist(), abs=0.02)


def test_rnp_draws_a_single_feature_with_exploration():
    logits, found = mean_gradient(RNP(tripled, k=1, exploration=0.2), ["predictor"])
    chances = 0.8 * (logits / (1 + logits.abs() / 10)).softmax(dim=0) + 0.1
    expected = chances @ torch.tensor([cross_entropy(P, 2), cross_entropy(P, -1)])
    assert found == approx(torch.autograd.grad(expected, logits)[0].tolist(), abs=0.01)


def test_kumaraswamy_gates_follow_their_distribution():
    a, b = (torch.full((50000,), x) for x in (0.5, 0.8))
    gates = sampling.kumaraswamy_masks(a, b, torch.tensor(True))
    for gate in (0, 0.5, 0.9999):
        below = 1 - (1 - ((gate + 0.1) / 1.2) ** 0.5) ** 0.8
        assert (gates <= gate).float().mean().item() == approx(below, abs=0.01)
    assert sampling.kumaraswamy_nonzero(a, b)[0].item() == approx((1 - 12**-0.5) ** 0.8)


def test_hardkuma():
    one = log(exp(0.98) - 1)  # Both shapes are then 1, and a gate is open 11 times in 12.
    explainer = HardKuma(tripled, k=1, transitions=0.05, multiplier_rate=0, per_example=False)
    [loss] = with_fixed_networks(explainer, generator=[[one, one]] * 2, predictor=[0.0, 1.0])
    explainer.networks["multipliers"].values = torch.tensor([2.0, 4.0, 3.0])
    expected = cross_entropy(P, 1) + 2 * (11 / 12 - 0.5) + 3 * (11 / 144 - 0.05)
    assert loss(two_features()).item() == approx(expected)


def test_hardkuma_holds_each_example_to_k():
    """The gates are open 11 times in 12 and once in 12, so the batch's mean is exactly k."""
    shapes = torch.tensor([[1.0, 1.0], [1.0, log(1 / 12, 11 / 12)]])
    raw = (shapes - 0.02).expm1().log()[:, None].expand(2, 2, 2)
    batch = SimpleNamespace(
        valid=torch.ones(2, 2, dtype=torch.bool), outputs=torch.tensor([[0.0, 3.0]] * 2)
    )
    excess, shortfall = (11 / 12 - 0.5) / 2 - 0.05, 0.5 * log(6) / 2 - 0.05
    for per_example, penalty in [(False, 0), (True, 2 * excess + 4 * shortfall)]:
        explainer = HardKuma(tripled, k=1, multiplier_rate=0, per_example=per_example)
        [loss] = with_fixed_networks(explainer, generator=lambda _: raw, predictor=[0.0, 1.0])
        explainer.networks["multipliers"].values = torch.tensor([2.0, 4.0, 3.0])
        assert loss(batch).item() == approx(cross_entropy(P, 1) + penalty, abs=1e-5)


@pytest.mark.parametrize(("k", "share"), [(0.05, 0.05), (0.2, 0.2), (3, 0.6)])
def test_hardkumas_gates_start_at_k(k, share):
    explainer = quick_fit(HardKuma(linear, k=k), rows(30), epochs=1, learning_rate=1e-9)
    assert explainer.attribute(rows(20)).mean().item() == approx(share, rel=0.25)


def test_hardkuma_opens_gates_that_have_all_but_closed():
    shapes = torch.tensor([[[-9.0, 8.0]] * 2], requires_grad=True)
    [loss] = with_fixed_networks(
        HardKuma(tripled, k=1), generator=lambda _: shapes, predictor=[0.0, 1.0]
    )
    loss(two_features()).backward()
    assert (shapes.grad[..., 1] > 1e-5).all()


def test_multipliers_rise_with_a_broken_constraint_and_fall_with_a_kept_one():
    multipliers = Multipliers(2, rate=1.0)
    multipliers(torch.tensor([0.4, -0.2]))
    assert multipliers.values.tolist() == approx([0.1 * exp(0.2), 0.1 * exp(-0.1)])


def test_the_top_k_surrogate():
    first, second = torch.tensor([[0.5, 0.3, 0.1, 0.1]]), torch.tensor([[0.4, 0.1, 0.45, 0.05]])
    found = seat.top_k_loss(first, second, torch.ones(1, 4, dtype=torch.bool), 2)
    assert found.item() == approx(((0.1 + 0.2) + (0.35 + 0.1)) / 4)


def test_projected_ascent_reaches_each_examples_own_corner():
    slopes, radius = (
        torch.tensor([[1.0, -2, 3], [-1, 1, 1]]),
        torch.tensor([0.5, 0.5, 0]).expand(2, 3),
    )
    found = worst_within(radius, 10, lambda delta: (delta * slopes).sum(dim=1))
    assert found.flatten().tolist() == approx([0.5, -0.5, 0, -0.5, 0.5, 0])


def test_seat_is_equation_6():
    keywords = {"consistency": 0, "sharpening": 1, "stability": 2, "overlap": 3, "radius": 0.1}
    explainer = quick_fit(SEAT(tripled, k=1, supervision=0, **keywords), rows(30, 2), epochs=1)
    vanilla, stable = explainer.networks["vanilla"], explainer.networks["stable"]
    vanilla.forward = lambda _: (torch.tensor([[0.4, 0.6]]), torch.tensor([[0.0, 3.0]]))
    stable.encoder.embed = lambda _: torch.tensor([[[log(3)], [0.0]]])
    stable.score = lambda states: states[..., 0]
    stable.decode = lambda batch, _, weights: by_mask(batch, weights)
    rest = cross_entropy(P, 1.25) + 3 * 0.35
    found = {
        round(explainer.recipe().then().phases[0].loss(two_features()).item(), 4) for _ in range(20)
    }
    # The search ends in one of two corners, where the log-odds have moved by 0.3.
    corners = (abs(sigmoid(1.25 + shift) - sigmoid(1.25)) for shift in (0.3, -0.3))
    assert sorted(found) == approx(sorted(rest + 2 * x for x in corners), abs=1e-4)


def test_seats_d2_as_a_cross_entropy():
    explainer = SEAT(tripled, k=1, radius=0.1, divergence="cross_entropy")
    stable = quick_fit(explainer, rows(30, 2), epochs=1).networks["stable"]
    stable.decode = lambda batch, _, weights: by_mask(batch, weights)
    weights, logits = torch.tensor([[0.75, 0.25]]), torch.tensor([[0.0, 1.25]])
    found = explainer._instability(two_features(), None, weights, logits).item()
    assert found in [approx(cross_entropy(sigmoid(1.25), 1.25 + x)) for x in (0.3, -0.3)]


def test_the_iat_step_mixes_the_directions_by_their_slopes():
    directions = torch.tensor([[[[1.0, 0, 0], [0, 1, 0]]]])
    step = along_directions(torch.tensor([[[3.0, -4, 100]]]), directions)
    assert step.flatten().tolist() == approx([0.6, -0.8, 0])


@pytest.mark.parametrize("kind", EPSILONS)
def test_a_small_adversarial_step_raises_the_loss_as_the_gradient_says(kind):
    explainer = own_fit(VanillaAttention(None, adversarial=kind, width=8), epochs=3)
    classifier = explainer.networks["vanilla"].double()
    features = batch_features(explainer.forward_func.encode(["a lovely film and plot"]))
    batch = Batch(features, explainer._fitted().runner, ())
    classifier.encoder.tokens.register_forward_hook(lambda *call: call[2].double())
    classifier.encoder.tokens.neighbours = lambda _: rows(1, 5, 10, 64).double()
    if kind.startswith("word"):
        start = classifier.encoder.embed(batch)
        clean, unit = classifier(batch, start)[1][0, 0], start.std(correction=0).item()
    else:
        states = classifier.encoder(batch)
        start, unit = classifier.score(states), 1
        clean = classifier.decode(batch, states, start.softmax(dim=1))[0, 0]
    steepest = 1e-5 * unit * torch.autograd.grad(clean, start)[0].norm().item()
    _, _, perturbed = adversarial_loss(kind, 1e-5, classifier, batch, lambda x: x[:, 0])
    gain = (perturbed - clean).item()
    if kind == "attention-iat":  # By the paper's formula, with a direction for each score.
        slope = torch.autograd.grad(classifier.decode(batch, states, start.softmax(1))[0, 0], start)
        directions = torch.nn.functional.normalize(start.T - start, dim=1)
        weights = slope[0].T * directions
        step = (weights / weights.norm() * directions).sum(dim=1)
        assert gain == approx(1e-5 * (slope[0][0] @ step).item(), rel=0.01)
    elif kind.endswith("-at"):
        assert gain == approx(steepest, rel=0.01)
    else:
        assert 0 < (abs(gain) if kind.endswith("rp") else gain) != approx(steepest, rel=0.01)
