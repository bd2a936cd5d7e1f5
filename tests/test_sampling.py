import pytest
import torch

from captum_amortized import sampling

pytestmark = pytest.mark.quick

VALID = torch.tensor([[1, 1, 1, 1, 1, 0], [1, 0, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]]).bool()


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [(sampling.shapley_masks, [0.3, 0.2, 0.2, 0.3]), (sampling.uniform_masks, [0.25] * 4)],
)
def test_hard_masks(sampler, expected):
    masks = sampler(VALID, 8000)
    assert torch.equal(masks[:, ::2] ^ masks[:, 1::2], VALID[:, None].expand(-1, 4000, -1))
    assert not (masks & ~VALID[:, None]).any()
    sizes = masks[0].sum(dim=1).bincount(minlength=6) / 8000
    assert sizes.tolist() == pytest.approx([0, *expected, 0], abs=0.02)
    assert masks[0, ::2, :5].float().mean(dim=0).tolist() == pytest.approx([0.5] * 5, abs=0.03)
    assert (masks[1].sum(dim=1) == 1).all()
    assert sampler(VALID, 3).shape == (3, 3, 6)


def test_k_hot_follows_the_softmax_of_its_logits():
    logits = torch.tensor([0.5, 0.3, 0.2, 9.0]).log().expand(8000, 4)
    valid = torch.tensor([True, True, True, False]).expand(8000, 4)
    once, twice = (sampling.relaxed_k_hot(logits, valid, k, 0.01).mean(dim=0) for k in (1, 2))
    assert once.tolist() == pytest.approx([0.5, 0.3, 0.2, 0], abs=0.02)
    assert twice.tolist() == pytest.approx([0.75, 0.51, 0.36, 0], abs=0.02)


def test_k_hot_gives_each_row_its_own_share():
    valid = torch.arange(1000) < torch.tensor([[1000], [500]])
    masks = sampling.relaxed_k_hot(torch.zeros(2, 1000), valid, 0.004, 0.001)
    assert masks.sum(dim=1).tolist() == pytest.approx([4, 2], abs=0.01)


@pytest.mark.parametrize("temperature", [0.1, 0.5, 2])
def test_a_relaxed_selection_has_the_value_and_gradient_of_its_definition(temperature):
    torch.manual_seed(0)
    logits, weights = torch.randn(2, 9, requires_grad=True), torch.randn(2, 9)
    valid = torch.arange(9) < torch.tensor([[9], [6]])
    torch.manual_seed(1)
    found = sampling.relaxed_k_hot(logits, valid, 1 / 3, temperature)
    torch.manual_seed(1)
    noisy = logits[:, None] - (-torch.rand(2, 3, 9).log()).log()
    draws = (noisy / temperature).masked_fill(~valid[:, None], -torch.inf).softmax(dim=2)
    expected = torch.stack([draws[0].amax(dim=0), draws[1, :2].amax(dim=0)])
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad((x * weights).sum(), logits) for x in (found, expected))
    torch.testing.assert_close(*gradients)


def test_bernoulli_has_the_odds_of_its_logits_and_a_real_temperature():
    logits = torch.tensor([0.2, 0.9]).logit().expand(8000, 2)
    cold, warm = (sampling.relaxed_bernoulli(logits, logits < 99, t) for t in (0.05, 2.0))
    assert (cold > 0.5).float().mean(dim=0).tolist() == pytest.approx([0.2, 0.9], abs=0.02)
    assert (cold - cold.round()).abs().mean() < 0.02 < (warm - warm.round()).abs().mean()
