"""Random masks over features. No mask keeps a position where ``valid`` is false.

Samplers draw from torch's global generator, which ``fit`` seeds and afterwards restores.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import count_for, top_features

__all__ = [
    "bernoulli_masks",
    "bounded",
    "categorical_masks",
    "expected_shares",
    "explored",
    "kumaraswamy_masks",
    "kumaraswamy_nonzero",
    "log_probability",
    "log_shares",
    "rebar_masks",
    "relaxed_bernoulli",
    "relaxed_k_hot",
    "shapley_masks",
    "uniform_masks",
]

_TINY = 1e-6
_LARGEST_K_HOT = 2**22
_LARGEST_LOGIT = 10.0
# Stands for log(0). Its exponential is zero, and multiplying it by zero does not give NaN.
_LOG_OF_NOTHING = -1e4
# A Kumaraswamy draw is stretched this far beyond 0 and 1, and then clipped.
_STRETCH = 0.1
_KUMARASWAMY_MARGIN = 1e-3


def log_shares(logits: Tensor, valid: Tensor) -> Tensor:
    """Return the log-softmax over each example's features. Padding gets a finite low value."""
    log_p = logits.masked_fill(~valid, torch.finfo(logits.dtype).min).log_softmax(dim=-1)
    return log_p.masked_fill(~valid, _LOG_OF_NOTHING)


def bounded(logits: Tensor) -> Tensor:
    """Squash logits, keeping their order, so that no probability rounds to 0 or 1."""
    return logits / (1 + logits.abs() / _LARGEST_LOGIT)


def relaxed_k_hot(logits: Tensor, valid: Tensor, k: int | float, temperature: float) -> Tensor:
    """Select ``k`` features differentiably, as the maximum of ``k`` Gumbel-softmax draws.

    Args:
        logits: ``(B, d)`` unnormalised log-probabilities of selecting each feature.
        valid: ``(B, d)``, true where the example has that feature.
        k: A count of features, or a share of each example's.
        temperature: Lower values give masks nearer to 0 and 1, and noisier gradients.

    Returns:
        A ``(B, d)`` mask between 0 and 1.
    """
    counts = count_for(k, valid)
    n_draws = max(int(counts.max()), 1)
    scaled = logits.masked_fill(~valid, 0) / temperature
    with torch.no_grad():  # The draws are k times the size of the logits, so they have no graph.
        noisy = _open_uniform(logits[:, None].expand(-1, n_draws, -1)).log_().neg_().log_()
        start = scaled.masked_fill(~valid, torch.finfo(scaled.dtype).min)
        draws = noisy.div_(-temperature).add_(start[:, None]).softmax(dim=-1)
        wanted = torch.arange(n_draws, device=logits.device) < counts[:, None]
        largest, winners = draws.mul_(wanted[..., None]).max(dim=1)
    # A softmax's logarithm moves as its own logit, less the mean move under that softmax.
    moves = scaled - scaled.detach()
    mean_moves = (draws @ moves[..., None])[..., 0]
    return largest * (moves - mean_moves.gather(1, winners)).exp()


def check_k_hot(k: int | float, n_features: int) -> None:
    """Raise if ``k`` selects all of ``n_features``, or if the draws would take too much memory."""
    count = int(count_for(k, torch.ones(n_features, dtype=torch.bool)))
    if count >= n_features:
        raise ValueError(f"k={k} selects every feature, as no input has more than {n_features}.")
    if count * n_features > _LARGEST_K_HOT:
        raise ValueError(
            f"Choosing {count:,} of {n_features:,} features takes too much memory. Lower k, or "
            "group the features into larger ones, such as patches, with feature_mask."
        )


def relaxed_bernoulli(logits: Tensor, valid: Tensor, temperature: float) -> Tensor:
    """Draw differentiable masks. Each entry exceeds one half with probability sigmoid(logit)."""
    return ((logits + _open_uniform(logits).logit()) / temperature).sigmoid() * valid


def bernoulli_masks(logits: Tensor, valid: Tensor) -> Tensor:
    """Draw boolean masks. Each entry is true with probability sigmoid(logit), independently."""
    return (torch.rand_like(logits) < logits.sigmoid()) & valid


def log_probability(masks: Tensor, logits: Tensor, valid: Tensor) -> Tensor:
    """Return the log-probability with which :func:`bernoulli_masks` draws each of ``masks``."""
    return (F.logsigmoid(torch.where(masks, logits, -logits)) * valid).sum(dim=-1)


def expected_shares(probabilities: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the expected numbers of selected features and of span boundaries, per feature.

    Features are selected independently. A boundary lies between two neighbours of which exactly
    one is selected.
    """
    left, right = probabilities[:, :-1], probabilities[:, 1:]
    edges = (left * (1 - right) + right * (1 - left)) * (valid[:, :-1] & valid[:, 1:])
    available = valid.sum(dim=1).clamp(min=1)
    return (probabilities * valid).sum(dim=1) / available, edges.sum(dim=1) / available


def explored(shares: Tensor, valid: Tensor, exploration: float) -> Tensor:
    """Mix a distribution over features with the uniform one, which has weight ``exploration``."""
    return shares.lerp(valid / valid.sum(dim=1, keepdim=True).clamp(min=1), exploration)


def categorical_masks(shares: Tensor, valid: Tensor, exploration: float) -> Tensor:
    """Draw masks that keep one feature of each example, with :func:`explored` probabilities."""
    keys = explored(shares, valid, exploration) / -_open_uniform(shares).log()
    return top_features(keys, valid, valid.any(dim=1).long())


def kumaraswamy_masks(a: Tensor, b: Tensor, valid: Tensor) -> Tensor:
    """Draw differentiable gates that can be exactly 0 or 1 (Bastings et al., 2019)."""
    uniform = torch.rand_like(a).clamp(_KUMARASWAMY_MARGIN, 1 - _KUMARASWAMY_MARGIN)
    draws = (1 - (1 - uniform) ** (1 / b)).clamp(min=_TINY) ** (1 / a)
    return (draws * (1 + 2 * _STRETCH) - _STRETCH).clamp(0, 1) * valid


def kumaraswamy_nonzero(a: Tensor, b: Tensor) -> Tensor:
    """Return the probability that a gate from :func:`kumaraswamy_masks` is not 0."""
    return (1 - torch.full_like(a, _STRETCH / (1 + 2 * _STRETCH)) ** a) ** b


def kumaraswamy_shapes(nonzero: float, smallest_a: float) -> tuple[float, float]:
    """Invert :func:`kumaraswamy_nonzero`, with ``b`` as near to 1 as ``smallest_a`` allows."""
    zero_below = _STRETCH / (1 + 2 * _STRETCH)
    a = max(math.log(1 - nonzero, zero_below), smallest_a)
    return a, math.log(nonzero, 1 - zero_below**a)


def rebar_masks(logits: Tensor, valid: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Draw the three masks of the REBAR gradient estimator (Tucker et al., 2017).

    Returns:
        A boolean mask, the relaxed mask that was rounded to give it, and a second relaxed mask
        drawn on the condition that it rounds to the same boolean mask.
    """
    noisy = logits + _open_uniform(logits).logit()
    hard = noisy > 0
    signs = torch.where(hard, 1.0, -1.0)
    again = signs * F.softplus(_open_uniform(logits).logit() + F.softplus(signs * logits))
    relaxed, conditional = ((x / temperature).sigmoid() * valid for x in (noisy, again))
    return hard & valid, relaxed, conditional


def shapley_masks(valid: Tensor, n: int) -> Tensor:
    """Draw ``(B, n, d)`` subsets from the Shapley kernel, each followed by its complement.

    A size ``s`` from 1 to ``d - 1`` has a probability proportional to ``1 / (s (d - s))``, and all
    subsets of one size are equally likely.
    """
    available = valid.sum(dim=1, keepdim=True)
    sizes = torch.arange(1, max(valid.shape[1], 2), device=valid.device)
    weights = (sizes < available.clamp(min=2)) / (sizes * (available - sizes)).clamp(min=1)
    return _paired_subsets(valid, sizes[weights.multinomial((n + 1) // 2, replacement=True)], n)


def uniform_masks(valid: Tensor, n: int) -> Tensor:
    """Draw ``(B, n, d)`` subsets of uniform size from 1 to ``d - 1``, in complementary pairs."""
    largest = (valid.sum(dim=1, keepdim=True) - 1).clamp(min=1)
    shares = torch.rand(len(valid), (n + 1) // 2, device=valid.device)
    return _paired_subsets(valid, (shares * largest).long() + 1, n)


def _paired_subsets(valid: Tensor, sizes: Tensor, n: int) -> Tensor:
    valid = valid[:, None].expand(-1, sizes.shape[1], -1)
    subsets = top_features(torch.rand(valid.shape, device=valid.device), valid, sizes)
    return torch.stack([subsets, ~subsets & valid], dim=2).flatten(1, 2)[:, :n]


def _open_uniform(like: Tensor) -> Tensor:
    return torch.rand(like.shape, device=like.device).clamp_(_TINY, 1 - _TINY)
