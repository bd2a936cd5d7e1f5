"""Surrogates that predict the model's output from sums over the kept features.

*Terms* are shaped ``(B, 1 + R, d, 2H)``, and hold what is added to each of ``H`` heads' total and
to its weight. Row 0 is added if feature ``i`` is kept, and row ``r`` if ``i + r`` is kept as well.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.batch import TokenStates

_WIDTH = 32
_LARGEST_LOG_WEIGHT = 8.0
# The weight of the empty input in each weighted mean. An untrained feature weighs about 1.
_EMPTY_WEIGHT = 2.0
_KEY_WIDTH = 16
# Each attention head starts out looking at this offset, and less by this much per step from it.
_FIRST_LOOKS = ((-1, 1.0), (1, 1.0), (0, 0.1))
# Adam moves every weight equally fast, so a few important ones are stored at a smaller scale.
_FASTER = 4.0
# A small fit does best if context and saturation start out mild, and grow only with the evidence.
_SHIFT_SCALE, _FIRST_LIMIT, _FIRST_SLOPE = 0.3, 1.4, 0.2

_N_CHANNELS = 8
_TYPICAL_LOG_PROBABILITY = 4.0
# A few of several hundred heads matter, so their weights must move faster than the others.
_MIX_SCALE = 7.0
_TINY = 1e-3


def single_terms(outputs: Tensor) -> Tensor:
    """Turn ``(..., 2H)`` values and log-weights into weighted values and weights."""
    values, log_weights = outputs.chunk(2, dim=-1)
    weights = log_weights.clamp(max=_LARGEST_LOG_WEIGHT).exp()
    return torch.cat([weights * values, weights], dim=-1)


def sums(terms: Tensor, keep: Tensor) -> Tensor:
    """Return the ``(B, m, 2H)`` sums of the terms, for ``(B, m, d)`` masks between 0 and 1."""
    keep = keep.float()
    total = keep @ terms[:, 0]
    for r in range(1, terms.shape[1]):
        total = total + (keep[..., :-r] * keep[..., r:]) @ terms[:, r, :-r]
    return total


def changes(terms: Tensor, keep: Tensor) -> Tensor:
    """Return ``(B, d, 2H)``: the sums with each feature minus without it, given the others."""
    found, keep = terms[:, 0].clone(), keep[..., None].float()
    for r in range(1, terms.shape[1]):
        found[:, :-r].addcmul_(terms[:, r, :-r], keep[:, r:])
        found[:, r:].addcmul_(terms[:, r, :-r], keep[:, :-r])
    return found


class Pooling(nn.Module):
    """Maps the sums of the kept features' terms to a vector of ``width`` numbers."""

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        self.width = n_heads + _WIDTH
        self.empty = nn.Parameter(torch.zeros(n_heads))
        self.bend = nn.Linear(2 * n_heads, _WIDTH)

    def forward(self, sums: Tensor) -> Tensor:
        totals, weights = sums.chunk(2, dim=-1)
        weights = weights + _EMPTY_WEIGHT
        means = (totals + self.empty) / weights
        bent = F.gelu(self.bend(torch.cat([means, weights.log() / 3], dim=-1)))
        return torch.cat([means, bent], dim=-1)

    def project(self, sums: Tensor, slopes: Tensor) -> Tensor:
        """Return ``(B, m)`` products of ``self(sums)`` with ``(B, width)`` slopes.

        The subsets are the last dimension here, since a CPU is slow on rows of a few heads.
        """
        totals, weights = sums.mT.chunk(2, dim=1)
        weights = weights + _EMPTY_WEIGHT
        means = (totals + self.empty[:, None]) / weights
        bend = self.bend.weight.expand(len(sums), -1, -1)
        inputs = torch.cat([means, weights.log() / 3], dim=1)
        bent = F.gelu(torch.baddbmm(self.bend.bias[:, None], bend, inputs))
        direct, indirect = slopes[:, None].split([len(self.empty), _WIDTH], dim=2)
        return torch.baddbmm(direct @ means, indirect, bent)[:, 0]


class Context(nn.Module):
    """Lets a feature count differently once its neighbours are gone, as "bad" does without "not".

    Each attention head picks a feature's context among the ``radius`` features to either side, and
    has other terms for it without that context. The terms move from the one to the other as the
    context is removed, which makes the sums exactly quadratic in the mask.

    Attributes:
        in_width: How many numbers the explainer must give each feature.
    """

    def __init__(self, n_heads: int, radius: int) -> None:
        super().__init__()
        n_looks, self.radius = len(_FIRST_LOOKS), radius
        self.widths = [2 * n_heads, n_looks * 2 * n_heads, n_looks * 2 * _KEY_WIDTH]
        self.in_width = sum(self.widths)
        offsets = torch.arange(-radius, radius + 1)
        bias = torch.stack([-slope * (offsets - at).abs() for at, slope in _FIRST_LOOKS])
        self.offset_bias = nn.Parameter(bias / _FASTER)

    def forward(self, outputs: Tensor, valid: Tensor) -> Tensor:
        """Return the terms, from the explainer's ``(B, d, in_width)`` outputs."""
        own, shifts, keys = outputs.split(self.widths, dim=2)
        whole = single_terms(own) * valid[..., None]
        shifts = _SHIFT_SCALE * shifts.unflatten(2, (len(_FIRST_LOOKS), -1))
        alone = single_terms(own[:, :, None] + shifts)
        # lost[b, i, R + r] is added to feature i's terms when feature i + r is removed.
        lost = self._attention(keys, valid).mT @ (alone - whole[:, :, None]) / len(_FIRST_LOOKS)
        rows, radius = [whole + lost.sum(dim=2)], self.radius
        for r in range(1, min(radius + 1, valid.shape[1])):
            both = lost[:, :-r, radius + r] + lost[:, r:, radius - r]
            rows.append(F.pad(-both, (0, 0, 0, r)))
        return torch.stack(rows, dim=1)

    def _attention(self, outputs: Tensor, valid: Tensor) -> Tensor:
        """Return ``(B, d, heads, 2R + 1)`` weights over each feature's existing neighbours."""
        radius, size = self.radius, 2 * self.radius + 1
        queries, keys = outputs.unflatten(2, (len(_FIRST_LOOKS), -1)).chunk(2, dim=3)
        keys = F.pad(keys, (0, 0, 0, 0, radius, radius))
        matches = [(queries * keys[:, i : i + valid.shape[1]]).sum(dim=3) for i in range(size)]
        logits: Tensor = torch.stack(matches, dim=3) / _KEY_WIDTH**0.5 + _FASTER * self.offset_bias
        exists: Tensor = F.pad(valid, (radius, radius)).unfold(1, size, 1) & valid[..., None]
        exists[..., radius] = False
        return logits.masked_fill(~exists[:, :, None], -1e4).softmax(dim=3) * exists[:, :, None]


class Saturation(nn.Module):
    """A learned S-curve for each class: a fine-tuned model's log-odds level off at both ends."""

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.log_limits = nn.Parameter(torch.zeros(n_classes, 2))
        self.slope = nn.Parameter(torch.tensor(_FIRST_SLOPE))

    def forward(self, values: Tensor, classes: Tensor) -> Tensor:
        """Bend ``values``, which are in units of typical log-odds of the given classes."""
        log_limits: Tensor = self.log_limits
        if len(log_limits) == 2:  # The log-odds of two classes are each other's negative.
            log_limits = (log_limits + log_limits.flip(0, 1)) / 2
        lower, upper = (_FIRST_LIMIT * (_FASTER * log_limits[classes]).exp()).unbind(dim=-1)
        return values.tanh() * torch.where(values > 0, upper, lower) + self.slope.abs() * values


class TokenSurrogate(nn.Module):
    """Interpolates each token's log-probability between those with no feature and with all.

    The links from a token to a feature, such as each head's attention, are mixed into a few
    channels. A perceptron reads the share of each channel that a subset keeps. Its result is
    corrected to be exact at both ends, where the model's answers are known. With ``has_gradient``,
    a signed sum of the links is added, which starts out as the gate gradient.
    """

    def __init__(self, state_width: int, *, has_gradient: bool = False) -> None:
        super().__init__()
        n_links = TokenStates.n_links(state_width)
        self.mix = nn.Parameter(torch.randn(n_links, _N_CHANNELS) / _MIX_SCALE)
        self.kept = nn.Linear(2 * _N_CHANNELS, _WIDTH)
        self.token = nn.Linear(_N_CHANNELS + 2, _WIDTH)
        self.head = nn.Sequential(nn.GELU(), nn.Linear(_WIDTH, 2))
        first = F.pad(torch.tensor([1.0, -1.0]), (n_links - 2, 0))
        self.slopes = nn.Parameter(first) if has_gradient else None

    def forward(self, states: TokenStates) -> Callable[[Tensor], Tensor]:
        """Return a function from ``(B, T or 1, m, d)`` masks to ``(B, T, m)`` log-probabilities."""
        amounts = (states.links @ (_MIX_SCALE * self.mix).softmax(dim=0)).transpose(1, 2)
        totals = amounts.sum(dim=2, keepdim=True).clamp(min=_TINY**3)
        shares, whole, empty = amounts / totals, states.whole[..., None], states.empty[..., None]
        known = torch.stack([whole, empty], dim=3) / _TYPICAL_LOG_PROBABILITY
        token = self.token(torch.cat([(totals + _TINY).log() / 4, known], dim=3))

        def estimate(kept: Tensor) -> Tensor:
            hidden = token + self.kept(torch.cat([kept, (kept + _TINY).log() / 2], dim=3))
            part, offset = self.head(hidden).unbind(dim=3)
            result: Tensor = part * (whole - empty) + offset
            return result

        low, high = estimate(torch.zeros_like(totals)), estimate(torch.ones_like(totals))
        slopes = None if self.slopes is None else _balanced(states.links, self.slopes)

        def value(keep: Tensor) -> Tensor:
            kept = keep.float() @ shares
            line = torch.lerp(empty - low, whole - high, kept.mean(dim=3))
            line = line if slopes is None else line + (keep.float() @ slopes)[..., 0]
            return (estimate(kept) + line) * states.present[..., None]

        return value


def _balanced(links: Tensor, weights: Tensor) -> Tensor:
    """Return ``(B, T, d, 1)`` slopes that sum to zero, so that both ends stay exact."""
    slopes, positive = links @ weights, links[..., -2]
    shares = positive / positive.sum(dim=1, keepdim=True).clamp(min=_TINY**3)
    balanced: Tensor = slopes - shares * slopes.sum(dim=1, keepdim=True)
    return balanced.mT[..., None]
