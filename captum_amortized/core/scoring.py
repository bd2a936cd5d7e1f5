"""Scoring examples with a method's networks, for the cost of at most one prediction each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from captum_amortized.core.batch import Batch, Targets
from captum_amortized.core.features import Features
from captum_amortized.core.model import ExplainedModel, Layers
from captum_amortized.core.modules import count_weights
from captum_amortized.core.per_token import TokenResult
from captum_amortized.core.runner import QueryRunner, batch_budget, cut_batches
from captum_amortized.core.surrogate import Surrogate

T = TypeVar("T")

# A small model takes large batches, for which the explainer's vectors would overflow a CPU's cache.
_FEATURES_PER_CPU_BATCH = 2**14
# A text model with fewer weights spends much of a usual batch's time on the call itself.
_MOST_SMALL_WEIGHTS, _SMALL_MODEL_FACTOR = 1_000_000, 4
# A further call of a larger model takes about as long as this many tokens.
_TOKENS_PER_CALL = 48


@dataclass(frozen=True)
class Scored:
    """The ``(N, d)`` scores of some examples, and their ``(N, C)`` logits if the model was run."""

    scores: Tensor
    logits: Tensor | None
    #: The ``(N,)`` classes that the model predicts, if those were the targets.
    predicted: Tensor | None = None
    #: The method's estimate of the model on subsets of the features, if it was asked for.
    surrogate: Surrogate | None = None
    #: The ``(N,)`` chances of passing verification, with NaN where they are unknown.
    confidence: Tensor | None = None
    #: For an output that is a sum over written tokens, each example's values for those.
    tokens: Sequence[TokenResult] | None = None

    def classes(self, targets: Tensor | None) -> Tensor:
        """Return the explained classes: the given ``targets``, or else the predicted ones."""
        if targets is not None:
            return targets
        assert self.predicted is not None
        return self.predicted


def target_scores(score: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """Call a method's ``score``, check its shape, and return the targets' ``(B, d)`` scores."""
    scores = score(batch)
    if scores.shape[:2] != batch.valid.shape or scores.dim() > 3:
        raise ValueError(
            f"score() must return a tensor shaped {tuple(batch.valid.shape)}, with a further "
            f"dimension for classes if it is class-specific; got {tuple(scores.shape)}."
        )
    if scores.dim() == 3:
        scores = scores.take_along_dim(batch.targets[:, None, None], dim=2)[..., 0]
    return scores.masked_fill(~batch.valid, 0)


@torch.no_grad()
def score_features(
    score: Callable[[Batch], Tensor],
    features: Features,
    targets: Targets | None,
    runner: QueryRunner,
    layers: Layers,
    *,
    predict: bool = False,
    observe: Callable[[Batch, Tensor], None] | None = None,
) -> Scored:
    """Score examples in batches of similar length, for ``targets`` or the predicted classes.

    ``predict`` also returns the model's logits. ``observe`` is called with each scored batch for
    which those are known, and with its rows.
    """
    scores = torch.zeros(features.valid.shape, device=features.device)
    classes = torch.zeros(len(features), dtype=torch.long, device=features.device)

    def score_batch(batch: Batch, rows: Tensor) -> Tensor | None:
        if targets is None:
            batch.wanted = partial(runner.predicted, batch.features)
        else:
            batch.wanted = targets if callable(targets) else targets[rows]
        found = target_scores(score, batch)
        scores[rows, : found.shape[1]] = found.to(scores)
        if not (predict or batch.was_predicted):
            return None
        if targets is None:
            classes[rows] = batch.targets.to(features.device)
        logits = batch.outputs.to(features.device)
        if observe is not None:
            observe(batch, rows)
        return logits

    results, order = _map_batches(score_batch, features, runner, layers)
    logits = [x for x in results if x is not None]
    if len(logits) < len(results):
        return Scored(scores, None)
    return Scored(scores, torch.cat(logits)[order], classes if targets is None else None)


@torch.no_grad()
def predict_features(
    predict: Callable[[Batch], Tensor], features: Features, runner: QueryRunner, layers: Layers
) -> Tensor:
    """Return a method's own ``(N, C)`` logits, computed in batches of similar length."""
    logits, order = _map_batches(lambda batch, _: predict(batch), features, runner, layers)
    return torch.cat(logits).to(features.device)[order]


def _map_batches(
    call: Callable[[Batch, Tensor], T], features: Features, runner: QueryRunner, layers: Layers
) -> tuple[list[T], Tensor]:
    """Call ``call`` on each batch and its rows, within the model's batch limit.

    Returns:
        The results, and the indices that put their concatenated rows back in the inputs' order.
    """
    model, results = runner.model, []
    device, costs = model.device_for(features), model.costs(features)

    def call_on(rows: Tensor, part: Tensor) -> T:
        return call(Batch(features.take(rows[part]).to(device), runner, layers), rows[part])

    for rows in (batches := _batches(model, features, costs, device)):
        results += model.batch_limit.map(partial(call_on, rows), len(rows), int(costs[rows[0]]))
    return results, torch.cat(batches).argsort()


def _batches(
    model: ExplainedModel, features: Features, costs: Tensor, device: torch.device
) -> list[Tensor]:
    """Return batches of rows whose size suits both the model and the explainer."""
    budget = batch_budget(device)
    if device.type != "cpu" or len(costs) == 1:
        return cut_batches(costs, budget)
    if model.info.has_fixed_shapes:
        return cut_batches(
            costs, budget, max(_FEATURES_PER_CPU_BATCH // features.valid.shape[1], 1)
        )
    n_weights = count_weights(model.modules)
    if 0 < n_weights < _MOST_SMALL_WEIGHTS:
        return cut_batches(costs, budget * _SMALL_MODEL_FACTOR)
    batches = cut_batches(costs, budget)
    if not n_weights or model.info.shares_prefixes:  # Neither pads the batch that it is given.
        return batches
    return [part for rows in batches for part in _with_less_padding(rows, costs)]


def _with_less_padding(rows: Tensor, costs: Tensor) -> list[Tensor]:
    """Divide rows of falling cost wherever that saves more padding than a further call costs."""
    savings = (costs[rows[0]] - costs[rows]) * torch.arange(len(rows), 0, -1)
    if savings.max() <= _TOKENS_PER_CALL:
        return [rows]
    parts = rows.tensor_split([int(savings.argmax())])
    return [x for part in parts for x in _with_less_padding(part, costs)]
