"""FastAblation: the effects of removing features, predicted in place of being measured.

Its model of an input extends the softmax-weighted surrogate of Leemann et al., "Attention
Mechanisms Don't Learn Additive Models", TMLR 2025, to several heads, and amortizes it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.features.ranking import check_k, count_for, top_features
from captum_amortized.networks import NetworkFactory
from captum_amortized.training import Batch, MaskQueries, Phase, Recipe

_FEWEST_HEADS, _MOST_HEADS, _WIDTH = 8, 32, 32
_LARGEST_LOG_WEIGHT = 8.0
# What is left of an input when all its features are gone weighs as much as two of them at first.
_EMPTY_WEIGHT = 2.0
_TYPICAL_LOG_ODDS = 6.0
# The multiples of k at which the effects are taken, as ever more of the top features are removed.
_PATH = (0.25, 0.5, 0.75, 1.0, 1.5)


class _Pooling(nn.Module):
    """From the sums of the kept features' terms to a number for each output."""

    def __init__(self, n_heads: int, n_outputs: int) -> None:
        super().__init__()
        self.empty = nn.Parameter(torch.zeros(n_heads))
        self.direct = nn.Linear(n_heads, n_outputs)
        self.bent = nn.Sequential(
            nn.Linear(2 * n_heads, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, n_outputs, bias=False)
        )

    def forward(self, sums: Tensor) -> Tensor:
        totals, weights = sums.chunk(2, dim=-1)
        weights = weights.clamp(min=0) + _EMPTY_WEIGHT
        means = (totals + self.empty) / weights
        result: Tensor = self.direct(means) + self.bent(torch.cat([means, weights.log() / 3], -1))
        return result


class FastAblation(AmortizedAttribution):
    """The features whose removal changes the prediction most, from one pass of a network.

    The network gives each feature some values and weights. Their weighted means over any subset
    predict the model's log-odds for that subset, so removals can be tried without the model. A
    score is the predicted effect of its feature, averaged while the top ones are taken away in
    turn. That finds features which only matter once stronger ones are gone.

    Args:
        forward_func: As for :class:`AmortizedAttribution`.
        tokenizer: Likewise.
        backbone: Likewise. Except with ``"hidden"``, a given target needs no model call.
        output: Likewise.
        k: The count or share of top features that matters most. Queries and the path of removals
            are placed around it; every feature is scored all the same.
    """

    score_kind = "additive"
    is_class_specific = True

    def __init__(
        self,
        forward_func: Any,
        *,
        tokenizer: Any = None,
        backbone: str | nn.Module | None = None,
        output: str | None = None,
        k: int | float = 0.2,
    ) -> None:
        super().__init__(forward_func, tokenizer=tokenizer, backbone=backbone, output=output)
        self.k = check_k(k)

    @property
    def report_k(self) -> int | float:
        return self.k

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        n_classes = self.outputs.n_classes
        n_heads = min(max(2 * n_classes, _FEWEST_HEADS), _MOST_HEADS)
        return {"explainer": factory.scorer(2 * n_heads), "pooling": _Pooling(n_heads, n_classes)}

    def recipe(self) -> Recipe:
        return Recipe(
            phases=[Phase(self._loss, trains=("explainer", "pooling"))],
            queries=MaskQueries(self._draw_masks, per_example=4, rounds=3),
            validation_loss=self._loss,
            effort=3,
            windows=True,
        )

    def score(self, batch: Batch) -> Tensor:
        terms, valid = self._terms(batch), batch.valid
        targets, counts = batch.targets[:, None, None], count_for(self.k, valid)
        total = self._effects(terms, valid, targets)
        for multiple in _PATH:
            removed = top_features(self._ranked(total), valid, (multiple * counts).ceil())
            total = total + self._effects(terms, valid & ~removed, targets)
        return total / (1 + len(_PATH))

    def _terms(self, batch: Batch) -> Tensor:
        """``(B, d, 2H)``: what each feature adds to each head's total, and to its weight."""
        values, log_weights = self.networks["explainer"](batch).chunk(2, dim=2)
        weights = log_weights.clamp(max=_LARGEST_LOG_WEIGHT).exp() * batch.valid[..., None]
        return torch.cat([weights * values, weights], dim=2)

    def _log_odds(self, sums: Tensor) -> Tensor:
        found: Tensor = self.networks["pooling"](sums)
        if self.outputs.is_regression:
            return self.outputs.unstandardized(found)
        if self.outputs.is_exclusive and self.outputs.n_classes == 2:
            found = found - found.flip(-1)  # What speaks for one class speaks against the other.
        return _TYPICAL_LOG_ODDS * found

    def _effects(self, terms: Tensor, kept: Tensor, targets: Tensor) -> Tensor:
        """``(B, d)``: the log-odds with each feature less those without it, beside ``kept``."""
        sums, signs = kept[:, None].float() @ terms, torch.where(kept, 1.0, -1.0)
        subsets = torch.cat([sums, sums - signs[..., None] * terms], dim=1)
        log_odds = self._log_odds(subsets).take_along_dim(targets, dim=2)[..., 0]
        return signs * (log_odds[:, :1] - log_odds[:, 1:])

    def _ranked(self, scores: Tensor) -> Tensor:
        return scores.abs() if self.outputs.is_regression else scores

    def _draw_masks(self, batch: Batch, n: int) -> Tensor:
        """At first random halves. Later, all but roughly the top features, and half of those."""
        valid = batch.valid[:, None].expand(-1, (n + 1) // 2, -1)
        half = (torch.rand(valid.shape, device=valid.device) < 0.5) & valid
        if not batch.masks.shape[1]:
            return torch.stack([half, valid & ~half], dim=2).flatten(1, 2)[:, :n]
        scores = self._ranked(self.score(batch) * batch.valid)[:, None]
        typical = scores.norm(dim=2, keepdim=True) * valid.sum(dim=2, keepdim=True).rsqrt()
        noisy = scores + typical * torch.randn(valid.shape, device=valid.device)
        multiples = 0.5 + 1.25 * torch.rand(valid.shape[:2], device=valid.device)
        rest = valid & ~top_features(noisy, valid, (multiples * count_for(self.k, valid)).round())
        return torch.stack([rest, rest & half], dim=2).flatten(1, 2)[:, :n]

    def _loss(self, batch: Batch) -> Tensor:
        """The squared error in log-odds, for the whole input and for its masked queries."""
        masks = torch.cat([batch.valid[:, None], batch.masks], dim=1)
        logits = torch.cat([batch.outputs[:, None], batch.masked_outputs], dim=1)
        errors = self._log_odds(masks.float() @ self._terms(batch)) - self.outputs.log_odds(logits)
        if self.outputs.is_regression:
            return (errors / self.outputs.scale(errors)).square().mean()
        # Among many classes, those that are likely with or without the mask matter most.
        likely = self.outputs.probabilities(logits)
        shares = likely + likely[:, :1] + 1 / self.outputs.n_classes
        squares = (errors / _TYPICAL_LOG_ODDS).square()
        return ((shares * squares).sum(dim=2) / shares.sum(dim=2)).mean()
