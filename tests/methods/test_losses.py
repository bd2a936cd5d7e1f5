"""Each loss against its paper's formula, on numbers small enough to work out by hand."""

import itertools
from math import e, log
from types import SimpleNamespace

import pytest
import torch
from captum.attr import InputXGradient
from pytest import approx

from captum_amortized import AIM, INVASE, L2X, MEED, REALX, VIBI, CXPlain, Distilled, FastSHAP
from captum_amortized.methods import meed
from captum_amortized.methods.cxplain import bootstrap_counts
from captum_amortized.methods.losses import mask_neutral_loss
from captum_amortized.training import OutputSpace
from tests.helpers import with_fixed_networks
from tests.helpers.losses import P, cross_entropy, tripled, two_features

pytestmark = pytest.mark.quick


def test_fastshap():
    [loss] = with_fixed_networks(FastSHAP(tripled), explainer=[[0.0, 1.0], [0.0, 0.5]])
    # Normalised from a sum of 1.5 to 2.5, the values are 1.5 and 1. The gains are 0.5 and 1.5.
    assert loss(two_features()).item() == approx((1**2 + 0.5**2) / 2 + 0.1 * 1**2)


def test_aim():
    [loss] = with_fixed_networks(
        AIM(tripled, alpha=2, beta=0.1, hard_labels=True, intercept=False),
        explainer=[[3.0, 4.0], [1.0, 0.0]],
        selector=[[0.3], [-1.0]],
        approximator=[0.0, 2.0],
    )
    imitation = (cross_entropy(1, 1) + cross_entropy(1, -1)) / 2
    assert loss(two_features()).item() == approx(imitation + 2 * cross_entropy(1, 2) + 0.1 * 6)


def test_l2x():
    [loss] = with_fixed_networks(
        L2X(tripled, k=1, debias=None), explainer=[[0.0], [1.0]], approximator=[1.0, 0.0]
    )
    assert loss(two_features()).item() == approx(cross_entropy(P, -1))


def test_vibi():
    [loss] = with_fixed_networks(
        VIBI(tripled, k=1, beta=0.5, debias=None),
        explainer=[[0], [log(3)]],
        approximator=[1.0, 0.0],
    )
    divergence = 0.25 * log(0.25 / 0.5) + 0.75 * log(0.75 / 0.5)
    assert loss(two_features()).item() == approx(cross_entropy(1, -1) + 0.5 * divergence)


def test_mask_neutral_weights_train_the_approximator_and_not_the_selector():
    guess = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]).log().requires_grad_()
    from_mask = torch.tensor([[0.8, 0.1, 0.1], [0.5, 0.4, 0.1]]).log().requires_grad_()
    wanted, shares = torch.tensor([[1.0, 0, 0], [0, 0, 1]]), torch.tensor([0.4, 0.3, 0.3])
    mask = torch.zeros(2, 3, requires_grad=True)
    loss = mask_neutral_loss(guess.add, mask, wanted, lambda *_: (from_mask, shares))
    # The weights are 0.4 / 0.8 and 0.3 / 0.1.
    imitation = -(0.5 * log(0.5) + 3 * log(0.8)) / 3.5
    assert loss.item() == approx(imitation - (log(0.8) + log(0.1)) / 2)
    loss.backward()
    assert from_mask.grad[0].tolist() == approx([-0.1, 0.05, 0.05]), "the weights are constants"
    assert guess.grad[:, 0].tolist() == approx([-0.5 * 0.5 / 3.5, 0.1 * 3 / 3.5])
    assert mask.grad[:, 0].tolist() == approx([-0.5 / 2, 0.1 / 2])


def test_pretraining_shows_the_approximator_only_random_selections():
    seen = []

    def approximator(_batch, keep):
        seen.append(keep[0, 0].item())
        return torch.zeros(1, 2)

    explainer = L2X(tripled, k=1, debias="pretraining")
    losses = with_fixed_networks(explainer, explainer=[[50.0], [0.0]], approximator=approximator)
    for loss in losses:
        for _ in range(300):
            loss(two_features())
    assert (sum(seen[:300]) / 300, sum(seen[300:]) / 300) == approx((0.5, 1), abs=0.07)
    first, second = explainer.recipe().phases
    assert (first.trains, second.trains) == (("approximator",), ("explainer",))
    assert first.span[1] == second.span[0]


def meed_losses(**keywords):
    """The approximator says log-odds 2 from feature 0; the adversary says 1 from feature 1."""
    networks = {"approximator": lambda _, keep: keep[:, :1] * torch.tensor([0.0, 2.0])}
    if keywords.get("adversary", True):
        networks["adversary"] = lambda _, keep: keep[:, 1:] * torch.tensor([0.0, 1.0])
    explainer = MEED(tripled, k=1, adversary_weight=0.5, **keywords)
    losses = with_fixed_networks(explainer, explainer=[[80.0], [0.0]], **networks)
    return [loss(two_features()).item() for loss in losses]


def test_meed_with_cross_entropy():
    selected = cross_entropy(P, 2)
    expected = [selected + 0.5 * cross_entropy(P, 1), selected + 0.5 * cross_entropy(1 - P, 1)]
    assert meed_losses() == approx(expected)
    assert meed_losses(adversary=None) == approx([selected, selected])


def test_meed_with_wasserstein(monkeypatch):
    monkeypatch.setattr(meed, "_N_DIRECTIONS", 100_000)
    # On a circle, the mean length of a projection is 2 / pi of the vector's.
    distance = (P - e / (1 + e)) * 2**0.5 * 2 / torch.pi
    expected = [cross_entropy(P, 2) + 0.5 * sign * distance for sign in (1, -1)]
    assert meed_losses(adversary="wasserstein") == approx(expected, abs=1e-3)


def test_sliced_wasserstein_compares_sorted_samples():
    first, second = torch.tensor([[0.0], [3.0], [1.0]]), torch.tensor([[5.0], [0.0], [2.0]])
    assert meed.sliced_wasserstein(first, second).item() == approx((0 + 1 + 2) / 3)


def test_the_flipped_target_sums_to_one_for_any_number_of_classes():
    flipped = OutputSpace("logits", (3,)).opposite(torch.tensor([0.7, 0.2, 0.1]).log())
    assert flipped.softmax(dim=0).tolist() == approx([0.15, 0.4, 0.45])
    assert OutputSpace("multilabel", (2,)).opposite(torch.tensor([2.0, -1])).tolist() == [-2, 1]
    assert OutputSpace("regression", (), centers=(10,)).opposite(torch.tensor([13.0])).item() == 7


@pytest.mark.parametrize(("progress", "m"), [(0.0, 0), (0.1, 2), (1.0, 20)])
def test_meeds_prior_fades_by_equations_12_and_13(progress, m):
    explainer = MEED(tripled, k=1, adversary=None, prior=InputXGradient, prior_weight=2)
    _, loss = with_fixed_networks(explainer, explainer=[[0], [log(4)]], approximator=[0.0, 0.0])
    batch = two_features(progress=progress, teacher_scores=torch.tensor([[[-3.0, 1.0]]]))
    z, r = (0.2, 0.8), (1.51, 0.51)
    fused = [(z_j**m * r_j) ** (1 / (m + 1)) for z_j, r_j in zip(z, r, strict=True)]
    gap = abs(fused[0] / sum(fused) - z[0])
    assert loss(batch).item() == approx(log(2) + 2 * gap / (m + 1))


@pytest.mark.parametrize(
    ("labels", "ablated", "rises"),
    [
        (None, (1, 2), [cross_entropy(1, x) - cross_entropy(1, 3) for x in (1, 2)]),
        (torch.tensor([0]), (4, 2), [1, 0]),
        (None, (4, 5), [1, 1]),
    ],
    ids=["predictions", "labels", "no harm"],
)
def test_cxplain(labels, ablated, rises):
    explainer = CXPlain(tripled)
    [loss] = with_fixed_networks(explainer, explainer=[[0], [log(3)]])
    ablated_outputs = torch.tensor([[[0.0, x] for x in ablated]])
    batch = two_features(labels=labels, ablated_outputs=ablated_outputs)
    batch.teacher_scores = explainer.recipe().distillation.teach(batch, None)[:, None]
    omega = [rise / sum(rises) for rise in rises]
    assert batch.teacher_scores.flatten().tolist() == approx(omega)
    divergence = sum(w * log(w / q) for w, q in zip(omega, (0.25, 0.75), strict=True) if w)
    assert loss(batch).item() == approx(divergence)


def test_cxplains_networks_each_weigh_an_example_by_their_own_bootstrap_count():
    counts = bootstrap_counts(torch.arange(3000), 2).double()
    assert counts.mean(dim=1).tolist() == approx([1, 1], abs=0.06)
    assert (counts == 0).double().mean().item() == approx(1 / e, abs=0.03)
    assert abs(counts.corrcoef()[0, 1]) < 0.06
    [loss] = with_fixed_networks(
        CXPlain(tripled, n_models=2), explainer=[[0], [log(3)]], explainer_1=[[0.0], [0.0]]
    )
    for row in range(6):
        batch = two_features(rows=torch.tensor([row]), teacher_scores=torch.tensor([[[1.0, 0.0]]]))
        assert loss(batch).item() == approx((counts[0, row] * log(4) + counts[1, row] * log(2)) / 2)


def test_distilled():
    explainer = Distilled(tripled)
    [loss] = with_fixed_networks(explainer, explainer=[[9.0, 1.0], [9.0, -1.0]])
    explainer.recipe().distillation.review(torch.tensor([2.0, -2.0]), torch.tensor([0, 1]))
    batch = two_features(
        teacher_scores=torch.tensor([[[3.0, 2.0]]]), teacher_classes=torch.tensor([[1]])
    )
    assert loss(batch).item() == approx(((1 - 1.5) ** 2 + (-1 - 1) ** 2) / 2)


@pytest.mark.parametrize(
    ("method", "keywords", "selector", "predictors"),
    [
        (INVASE, {"n_draws": 1}, "actor", ("critic", "baseline")),
        (INVASE, {"n_draws": 3}, "actor", ("critic",)),
        (REALX, {}, "explainer", ("approximator",)),
    ],
)
def test_policy_gradients_are_unbiased(method, keywords, selector, predictors):
    """Against the exact gradient of E[loss] + lambda mean(pi), summed over all four masks."""
    n, raw = 60_000, torch.tensor([0.5, -1.0], requires_grad=True)

    def predict(_batch, keep):
        return (keep.float() @ torch.tensor([2.0, -1.0]))[:, None] * torch.tensor([0.0, 1.0])

    _, loss = with_fixed_networks(
        method(tripled, sparsity=0.7, **keywords),
        **{selector: lambda _: raw.expand(n, 2)[..., None]} | dict.fromkeys(predictors, predict),
    )
    one = two_features()
    many = SimpleNamespace(valid=one.valid.expand(n, 2), outputs=one.outputs.expand(n, 2))
    [estimate] = torch.autograd.grad(loss(many), raw)

    pi = (raw / (1 + raw.abs() / 10)).sigmoid()
    expected = 0.7 * pi.mean() + sum(
        (pi[0] if a else 1 - pi[0]) * (pi[1] if b else 1 - pi[1]) * cross_entropy(P, 2 * a - b)
        for a, b in itertools.product((0, 1), repeat=2)
    )
    assert estimate.tolist() == approx(torch.autograd.grad(expected, raw)[0].tolist(), abs=0.01)


def test_invases_critic_learns_from_masks_of_every_size_unless_it_trains_with_the_actor():
    def sizes(**keywords):
        seen = []

        def critic(_batch, keep):
            seen.append(keep.sum().item())
            return torch.zeros(1, 2)

        explainer = INVASE(tripled, **keywords)
        loss, _ = with_fixed_networks(explainer, actor=[[900.0], [900.0]], critic=critic)
        for _ in range(600):
            loss(two_features())
        return [seen.count(n) / 600 for n in range(3)], explainer.recipe().phases[0].span

    assert sizes() == (approx([1 / 3] * 3, abs=0.07), (0, 0.5))
    assert sizes(debias=None) == (approx([0, 0, 1], abs=0.01), (0, 1))


def test_realxs_predictor_learns_from_fair_coins_alone():
    loss, _ = with_fixed_networks(
        REALX(tripled),
        explainer=[[50.0], [50.0]],
        approximator=lambda _, keep: keep[:, :1] * torch.tensor([0.0, 2.0]),
    )
    mean = sum(loss(two_features()).item() for _ in range(500)) / 500
    assert mean == approx((cross_entropy(P, 2) + log(2)) / 2, abs=0.03)
