"""FastAblation's surrogate for a classifier or a regression: weighted means of the kept features.

It extends the softmax-weighted surrogate of Leemann et al., "Attention Mechanisms Don't Learn
Additive Models", TMLR 2025, to several heads and to pairs of neighbours, and amortizes it.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.core.ranking import count_for, top_features
from captum_amortized.core.surrogate import ValueFunction
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.pooling import (
    Context,
    Pooling,
    Saturation,
    changes,
    single_terms,
    sums,
)
from captum_amortized.training import Batch, MaskQueries, Phase, Recipe

_FEWEST_HEADS, _MOST_HEADS = 8, 32
# A transformer's states already say much about each word, so far fewer queries are needed.
_EFFORT, _EFFORT_WITH_WORD_STATES = 2.5, 1.3
_TYPICAL_LOG_ODDS = 6.0
# A classifier's errors beyond this share of typical log-odds count linearly.
_LARGE_ERROR = 0.3
# The effects are computed again after removing the top features, up to these multiples of k.
_PATH = (0.25, 0.625, 1.0)
# The effects with every other feature half kept count as much as this many stages of the path.
_HALF_KEPT_WEIGHT = 3.0
# A query removes between these multiples of k top features, ranked with this much relative noise.
_REMOVED, _EXPLORATION = (0.5, 1.75), 0.7
_OPTIONAL_NETWORKS = ("context", "saturation", "first_estimate")

#: Maps the ``(B, m, 2H)`` sums of terms to the targets' ``(B, m)`` log-odds.
_Head = Callable[[Tensor], Tensor]


class PooledSurrogate:
    """The four hooks of ``method``, which holds all the state.

    Version 1 has no context or saturation, is not trained on the empty input, uses squared errors,
    always makes the full effort, and leaves the half-kept effects out of its score.
    """

    def __init__(self, method: AmortizedAttribution) -> None:
        self._method, self._is_version_1 = method, method._version == 1

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        outputs, n_classes = self._method.outputs, self._method.outputs.n_classes
        n_heads = min(max(2 * n_classes, _FEWEST_HEADS), _MOST_HEADS)
        networks: dict[str, nn.Module] = {}
        n_scores = 2 * n_heads
        if factory.context_radius and not self._is_version_1:
            networks["context"] = context = Context(n_heads, factory.context_radius)
            n_scores = context.in_width
            if outputs.is_exclusive and not self._has_many_classes:
                networks["saturation"] = Saturation(n_classes)
        if factory.reads_first_estimate:
            networks["first_estimate"] = nn.ParameterList([torch.ones(())])
        scorer = factory.scorer if self._is_version_1 else factory.sized_scorer
        explainer, pooling = scorer(n_scores), Pooling(n_heads)
        # With many classes there is too little data for each, so an extra row of the readout is
        # shared: it applies to whichever class is predicted.
        is_shared = self._has_many_classes and explainer.prediction is not None
        readout = nn.Linear(pooling.width, n_classes + is_shared, bias=False)
        if is_shared:
            nn.init.zeros_(readout.weight[:-1])
        return {"explainer": explainer, "pooling": pooling, "readout": readout} | networks

    def recipe(self) -> Recipe:
        state = self._method._state  # A fit first asks for the recipe before there are networks.
        optional = (x for x in _OPTIONAL_NETWORKS if state and x in state.networks)
        return Recipe(
            phases=[Phase(self._loss, trains=("explainer", "pooling", "readout", *optional))],
            queries=MaskQueries(self._draw_masks, per_example=4, rounds=3),
            validation_loss=self._loss,
            effort=_EFFORT_WITH_WORD_STATES if self._reads_word_states else _EFFORT,
            windows=True,
        )

    def score(self, batch: Batch) -> Tensor:
        terms, head, valid = self._shared_terms(batch), self._head(batch), batch.valid
        terms = terms.mT.contiguous().mT  # Features lie side by side in memory, as ``head`` likes.
        effects = partial(_effects, terms, head)
        # Redundant features have no effect while the others are kept. A small share of each
        # feature's effect on the empty input decides which of them to remove first.
        share = 1 / valid.sum(dim=1, keepdim=True).clamp(min=1)
        total: Tensor = effects(valid).addcmul(share, effects(torch.zeros_like(valid)))
        weight = share + 1 + len(_PATH)
        if not self._is_version_1:
            total = total + _HALF_KEPT_WEIGHT * _half_kept_effects(terms, head, valid)
            weight = weight + _HALF_KEPT_WEIGHT
        counts, first = count_for(self._method.report_k, valid), self._first_for_targets(batch)
        total = total + (weight - len(_PATH)) * first
        for multiple in _PATH:
            top = top_features(self._method.outputs.importance(total), valid, multiple * counts)
            total = total + effects(valid ^ top) + first
        return total / weight

    def surrogate(self, batch: Batch) -> ValueFunction:
        terms, head = self._shared_terms(batch), self._head(batch)
        centers = torch.zeros_like(batch.outputs) + self._method.outputs.center(batch.outputs)
        center = centers.gather(1, batch.targets[:, None])
        first = self._first_for_targets(batch)[:, None]
        return lambda keep: head(sums(terms, keep)) + center - (first * ~keep).sum(dim=2)

    @property
    def _reads_word_states(self) -> bool:
        is_text = self._method._given_model.info.granularity is not None
        return is_text and self._method.backbone == "hidden" and not self._is_version_1

    @property
    def _has_many_classes(self) -> bool:
        outputs = self._method.outputs
        return outputs.is_exclusive and 2 * outputs.n_classes > _MOST_HEADS

    def _first_estimates(self, batch: Batch) -> Tensor:
        """Return ``(B, d, C)`` additive effects, to which the pooled terms add only corrections.

        A fit on a few hundred inputs cannot learn as much from hidden states alone.
        """
        gain: Tensor = self._method.networks["first_estimate"].get_parameter("0")
        is_highest = F.one_hot(batch.outputs.argmax(dim=1), self._method.outputs.n_classes)
        return (gain * batch.states[..., -1] * batch.valid)[..., None] * is_highest[:, None]

    def _first_for_targets(self, batch: Batch) -> Tensor:
        """Return the targets' ``(B, d)`` first estimates, or a zero if the model gives none."""
        if "first_estimate" not in self._method.networks:
            return torch.zeros(1, 1, device=batch.valid.device)
        targets = batch.targets.view(-1, 1, 1)
        return self._first_estimates(batch).take_along_dim(targets, dim=2)[..., 0]

    def _shared_terms(self, batch: Batch) -> Tensor:
        return batch.shared(self._method.networks, self._terms)

    def _terms(self, batch: Batch) -> Tensor:
        networks = self._method.networks
        outputs = networks["explainer"](batch)
        if "context" in networks:
            terms: Tensor = networks["context"](outputs, batch.valid)
            return terms
        return (single_terms(outputs) * batch.valid[..., None])[:, None]

    def _slopes(self) -> Tensor:
        """Return the ``(C, F)`` linear map from a pooled vector to log-odds or to values."""
        outputs, slopes = (
            self._method.outputs,
            self._method.networks["readout"].get_parameter("weight"),
        )
        if outputs.is_regression:
            return (slopes.T * outputs.scale(slopes)).T
        if outputs.is_exclusive and outputs.n_classes == 2:
            # The log-odds of two classes are each other's negative.
            return _TYPICAL_LOG_ODDS * (slopes - slopes.flip(0))
        return _TYPICAL_LOG_ODDS * slopes

    def _saturated(self, log_odds: Tensor, classes: Tensor) -> Tensor:
        if "saturation" not in (networks := self._method.networks):
            return log_odds
        bent: Tensor = networks["saturation"](log_odds / _TYPICAL_LOG_ODDS, classes)
        return _TYPICAL_LOG_ODDS * bent

    def _head(self, batch: Batch) -> _Head:
        slopes, pooling, targets = self._slopes(), self._method.networks["pooling"], batch.targets
        own = slopes[targets]
        if len(slopes) > self._method.outputs.n_classes:
            own = own + (targets == batch.outputs.argmax(dim=1))[:, None] * slopes[-1]
        assert isinstance(pooling, Pooling)
        return lambda x: self._saturated(pooling.project(x, own), targets[:, None])

    def _draw_masks(self, batch: Batch, n: int) -> Tensor:
        """Draw complementary random halves in the first round, and later remove top features."""
        method, valid = self._method, batch.valid[:, None].expand(-1, n, -1)
        if not batch.masks.shape[1]:
            half = torch.rand(valid.shape, device=valid.device) < 0.5
            return torch.stack([half, ~half], dim=2).flatten(1, 2)[:, :n] & valid
        scores = method.outputs.importance(method.score(batch) * batch.valid)[:, None]
        typical = scores.norm(dim=2, keepdim=True) * valid.sum(dim=2, keepdim=True).rsqrt()
        noisy = scores + _EXPLORATION * typical * torch.randn(valid.shape, device=valid.device)
        multiples = torch.empty(valid.shape[:2], device=valid.device).uniform_(*_REMOVED)
        counts = (multiples * count_for(method.report_k, valid)).round()
        return valid & ~top_features(noisy, valid, counts)

    def _loss(self, batch: Batch) -> Tensor:
        """Return the error in log-odds, for the whole input, its masked queries and no input."""
        outputs, n_classes = self._method.outputs, self._method.outputs.n_classes
        masks = torch.cat([batch.valid[:, None], batch.masks], dim=1)
        logits = torch.cat([batch.outputs[:, None], batch.masked_outputs], dim=1)
        # A focus stays when all else is removed, so that input is no common point of reference.
        has_focus = self._method._given_model.info.has_focus
        if not (self._is_version_1 or has_focus):
            masks = F.pad(masks, (0, 0, 0, 1))
            logits = torch.cat([logits, batch.empty_outputs[:, None]], dim=1)
        pooled: Tensor = self._method.networks["pooling"](sums(self._terms(batch), masks))
        predicted = pooled @ self._slopes().T + outputs.center(logits)
        if predicted.shape[2] > n_classes:
            is_predicted = F.one_hot(logits[:, :1].argmax(dim=2), n_classes)
            predicted = predicted[..., :-1] + is_predicted * predicted[..., -1:]
        classes = torch.arange(n_classes, device=logits.device)
        errors = self._saturated(predicted, classes) - outputs.log_odds(logits)
        if "first_estimate" in self._method.networks:
            errors = errors - (~masks).float() @ self._first_estimates(batch)
        if self._has_many_classes or has_focus:  # Scores need only the changes, which are easier.
            errors = errors - errors.mean(dim=1, keepdim=True)
        if outputs.is_regression:
            return (errors / outputs.scale(errors)).square().mean()
        # Among many classes, those that are likely with or without the mask matter most.
        likely = outputs.probabilities(logits)
        shares = likely + likely[:, :1] + 1 / n_classes
        errors = errors / _TYPICAL_LOG_ODDS
        losses = errors.square()
        if not self._is_version_1:
            losses = losses - (errors.abs() - _LARGE_ERROR).relu().square()  # Huber's loss.
        return ((shares * losses).sum(dim=2) / shares.sum(dim=2)).mean()


def _effects(terms: Tensor, head: _Head, kept: Tensor) -> Tensor:
    """Return the log-odds with each feature minus without it, given the ``kept`` others."""
    total, signs = sums(terms, kept[:, None]), torch.where(kept, 1.0, -1.0)
    switched = total.addcmul(signs[..., None], changes(terms, kept), value=-1)
    log_odds = head(torch.cat([total.mT, switched.mT], dim=2).mT)
    return signs * (log_odds[:, :1] - log_odds[:, 1:])


def _half_kept_effects(terms: Tensor, head: _Head, valid: Tensor) -> Tensor:
    """Return each feature's effect on the mean sums of a random half of the others."""
    total, steps = sums(terms, valid[:, None] / 2), changes(terms, valid / 2) / 2
    return head(total + steps) - head(total - steps)
