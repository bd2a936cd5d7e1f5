"""Turning scores, predictions and a surrogate's read-outs into the fields of explanations.

A read-out takes a value function and the ``(B, d)`` mask of its features. No example's result
depends on the other examples, or on the padding.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import comb
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.batch import (
    Batch,
    Scored,
    Surrogate,
    TokenResult,
    TokenStates,
    ValueFunction,
)
from captum_amortized.core.features import Features
from captum_amortized.core.model import Encoded, Window
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import QueryRunner
from captum_amortized.display.explanation import Explanation

#: Two features' indices in rising order, and their interaction.
Interaction = tuple[tuple[int, int], float]

MOST_ENUMERATED = 8
# Each random order of the features is also taken in reverse.
_ORDERS = 16
# Interactions are sought among this many of the strongest features, and between all neighbours.
_MOST_PAIRED = 24
_MAX_ELEMENTS = 2**22

_TINY = 1e-9


def explanations_of(
    encoded: Encoded,
    scored: Scored,
    targets: Tensor,
    runner: QueryRunner,
    score_kind: str,
    columns: Mapping[str, Sequence[Any]] | None = None,
) -> Iterator[Explanation]:
    """Yield an explanation for each input. ``columns`` holds further fields, by name and row."""
    logits = None if scored.logits is None else scored.logits.cpu()
    scores, valid = scored.scores.cpu(), encoded.features.valid.cpu()
    outputs, predicted = runner.outputs, scored.predicted
    if predicted is None and logits is not None and not outputs.is_regression:
        predicted = runner.predicted(encoded.features, logits)
    tokens = scored.tokens
    if tokens is None and runner.model.info.is_per_token:
        tokens = measured_tokens(runner, encoded.features)
    for row, fields in enumerate(prediction_fields(outputs, logits, targets, predicted)):
        own = tuple(scores[row, valid[row]].tolist())
        fields |= encoded.describe(row) | encoded.draw(row, scores[row])
        if tokens is not None:
            count = len(fields["answer_offsets"])
            fields |= token_fields(tokens[row], count, scores[row, valid[row]])
        fields |= {name: column[row] for name, column in (columns or {}).items()}
        fields.setdefault("granularity", runner.model.info.granularity)
        yield Explanation(scores=own, score_kind=score_kind, **fields)


def prediction_fields(
    outputs: OutputSpace, logits: Tensor | None, targets: Tensor, predicted: Tensor | None
) -> Iterator[dict[str, Any]]:
    """Yield each example's fields that name the target and, if it is known, the prediction."""
    labels = outputs.labels
    rows = None if logits is None else outputs.probabilities(logits.double()).tolist()
    for row, target in enumerate(targets.tolist()):
        fields = {
            "target": 0 if outputs.is_single else target,
            "label": labels[target],
            "classes": labels,
        }
        if outputs.against is not None:
            fields["against"] = labels[outputs.against]
        if outputs.kind == "score":
            fields["is_score"] = True
        if logits is None or rows is None:
            yield fields
        elif outputs.is_regression:
            yield fields | {"value": rows[row][target]}
        else:
            assert predicted is not None
            yield fields | {
                "probability": rows[row][target],
                "predicted_label": labels[int(predicted[row])],
                "probabilities": tuple(rows[row][1:] if outputs.is_single else rows[row]),
            }


def listed_interactions(surrogate: Surrogate, valid: Tensor, count: int) -> list[list[Interaction]]:
    """Return each example's strongest pairs, numbered as its explanation lists the features."""
    numbers, found = (valid.cumsum(dim=1) - 1).tolist(), {}
    for rows, pairs in surrogate.map(partial(interactions, count=count)):
        for row, own in zip(rows.tolist(), pairs, strict=True):
            found[row] = [((numbers[row][i], numbers[row][j]), effect) for (i, j), effect in own]
    return [found[row] for row in range(len(valid))]


def ablation(value: ValueFunction, valid: Tensor) -> Tensor:
    """Return ``(B, d)``: the value of all features, minus the value without each one."""
    positions = torch.arange(valid.shape[1], device=valid.device)
    without = _values(value, valid, positions, lambda removed: positions != removed[:, None])
    return (value(valid[:, None]) - without) * valid


def shapley(value: ValueFunction, valid: Tensor) -> Tensor:
    """Return ``(B, d)`` Shapley values, which sum to the value of all features minus that of none.

    They are exact for up to eight features, and otherwise a mean over 32 fixed orders.
    """
    is_small = valid.sum(dim=1, keepdim=True) <= MOST_ENUMERATED
    exact = _enumerated(value, valid) if is_small.any() else 0.0
    sampled = 0.0 if is_small.all() else _sampled(value, valid)
    return torch.where(is_small, exact, sampled) * valid


def interactions(value: ValueFunction, valid: Tensor, count: int) -> list[list[Interaction]]:
    """Return each example's ``count`` strongest interactions, with all other features kept.

    An interaction is the effect of removing one feature while the other is kept, minus its effect
    once the other is gone.
    """
    positions = torch.arange(valid.shape[1], device=valid.device)
    effects = ablation(value, valid)
    # A feature that another can replace has no effect on the whole input, but has one alone.
    alone = _values(value, valid, positions, lambda kept: positions == kept[:, None])
    alone = alone - value(torch.zeros_like(valid[:, None]))
    first, second = _candidate_pairs(effects.abs() + alone.abs(), valid)

    def without(pairs: Tensor) -> Tensor:
        return (positions != first[:, pairs, None]) & (positions != second[:, pairs, None])

    if not first.shape[1]:
        return [[] for _ in valid]
    joint = value(valid[:, None]) - _values(value, valid, torch.arange(first.shape[1]), without)
    found = effects.gather(1, first) + effects.gather(1, second) - joint
    exists = valid.gather(1, first) & valid.gather(1, second)
    strongest = []
    for row, own in enumerate(exists):
        pairs = zip(first[row, own].tolist(), second[row, own].tolist(), strict=True)
        distinct = dict(zip(pairs, found[row, own].tolist(), strict=True))
        strongest.append(sorted(distinct.items(), key=lambda x: -abs(x[1]))[:count])
    return strongest


def _candidate_pairs(strengths: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower and the higher ``(B, n)`` indices of the pairs to try. Some may repeat."""
    order = strengths.masked_fill(~valid, -1).argsort(dim=1, descending=True, stable=True)
    strongest = order[:, :_MOST_PAIRED].sort(dim=1).values
    lower, higher = torch.triu_indices(strongest.shape[1], strongest.shape[1], offset=1)
    positions = torch.arange(valid.shape[1], device=valid.device).expand_as(valid)
    return (
        torch.cat([strongest[:, lower], positions[:, :-1]], dim=1),
        torch.cat([strongest[:, higher], positions[:, 1:]], dim=1),
    )


def _enumerated(value: ValueFunction, valid: Tensor) -> Tensor:
    """Return the Shapley values of each example's first eight features, from all their subsets.

    Missing features take part too, since a feature with no effect changes no other's value.
    """
    n = min(valid.shape[1], MOST_ENUMERATED)
    subsets = (torch.arange(2**n)[:, None] >> torch.arange(n) & 1).bool().to(valid.device)
    places = (valid.cumsum(dim=1) - 1).clamp(0, n - 1)
    values = _values(value, valid, subsets, lambda part: part[:, places].transpose(0, 1))
    weights = F.pad(values.new_tensor([1 / (n * comb(n - 1, size)) for size in range(n)]), (0, 1))
    sizes = subsets.sum(dim=1, keepdim=True)
    coefficients = torch.where(subsets, weights[sizes - 1], -weights[sizes])
    found: Tensor = (values - values[:, :1]) @ coefficients
    return found.gather(1, places)


def _sampled(value: ValueFunction, valid: Tensor) -> Tensor:
    """Return the mean change in value when each feature is added, over fixed random orders."""
    width = valid.shape[1]
    # A feature's draws do not depend on the width, so padding does not reorder the real features.
    draws = torch.from_numpy(np.random.default_rng(0).random((width, _ORDERS))).T
    ranks = torch.cat([draws, -draws]).argsort(dim=1).argsort(dim=1).to(valid.device)
    orders, sizes = torch.arange(len(ranks)), torch.arange(width + 1)
    steps = torch.cartesian_prod(orders, sizes).to(valid.device)
    values = _values(value, valid, steps, lambda part: ranks[part[:, 0]] < part[:, 1:])
    gains: Tensor = values.unflatten(1, (len(ranks), width + 1)).diff(dim=2)
    return gains.take_along_dim(ranks[None], dim=2).mean(dim=1)


def _values(
    value: ValueFunction, valid: Tensor, items: Tensor, masks_of: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the ``(B, m)`` values of one mask per item, building few masks at a time."""
    parts = items.split(max(_MAX_ELEMENTS // valid.numel(), 1))
    return torch.cat([value(masks_of(part) & valid[:, None]) for part in parts], dim=1)


def token_results(batch: Batch, readout: str | None) -> list[TokenResult]:
    """Return each example's values for its own tokens and features, once it has been scored."""
    _, whole, empty, present = TokenStates.of(batch.states, batch.valid)
    scores = None if batch.token_estimates is None else _read_out(batch, readout)
    return [
        TokenResult(
            None if scores is None else scores[row, own][:, valid].cpu(),
            whole[row, own].cpu(),
            empty[row, own].cpu(),
        )
        for row, (own, valid) in enumerate(zip(present, batch.valid, strict=True))
    ]


def measured_tokens(
    runner: QueryRunner, features: Features, scores: Tensor | None = None
) -> list[TokenResult]:
    """Query each token's term with all features and with none, and add any ``(N, T, d)`` scores."""
    valid = features.valid
    whole, empty = (runner.terms(features, x, None).cpu() for x in (valid, valid & False))
    own = [None if scores is None else scores[i][:, x].cpu() for i, x in enumerate(valid)]
    return list(map(TokenResult, own, whole, empty))


def token_fields(result: TokenResult, count: int, totals: Tensor) -> dict[str, Any]:
    """Return the fields of ``count`` tokens, whose scores add up to the features' ``totals``.

    Refinement changes the totals. Each token shares in that change by the size of its score.
    """
    fields = {
        "token_log_probabilities": tuple(result.whole[:count].tolist()),
        "token_gains": tuple((result.whole - result.empty)[:count].tolist()),
    }
    if result.scores is None:
        return fields
    scores = result.scores[:count]
    sizes, change = scores.abs() + _TINY, totals.cpu() - scores.sum(dim=0)
    scores = scores + change * sizes / sizes.sum(dim=0)
    return fields | {"token_scores": tuple(map(tuple, scores.tolist()))}


def _read_out(batch: Batch, readout: str | None) -> Tensor:
    """Return ``(B, T, d)`` scores. A read-out treats each token as an example of its own."""
    assert batch.token_estimates is not None
    scores, surrogate = batch.token_estimates
    if readout is None:
        return scores

    def value(keep: Tensor) -> Tensor:
        return surrogate(keep.unflatten(0, scores.shape[:2])).flatten(0, 1)

    compute = ablation if readout == "ablation" else shapley
    return compute(value, batch.valid.repeat_interleave(scores.shape[1], dim=0)).view_as(scores)


def join_windows(parts: list[Explanation], windows: list[Window]) -> tuple[Explanation, list[int]]:
    """Put each window's features at their offsets in the whole text, and list their new indices.

    The shorter text of a pair is in every window. Its scores are summed if they are additive, and
    otherwise averaged.
    """
    scores_at: defaultdict[tuple[int, tuple[int, int], str], list[float]] = defaultdict(list)
    order = []
    for part, window in zip(parts, windows, strict=True):
        located = zip(part.segments or (), part.offsets or (), part.features, strict=True)
        for (segment, (start, end), feature), score in zip(located, part.scores, strict=True):
            shift = window.start if segment == window.segment else 0
            order.append((segment, (start + shift, end + shift), feature))
            scores_at[order[-1]].append(score)
    places, combine = sorted(scores_at), sum if parts[0].score_kind == "additive" else fmean
    indices = {place: index for index, place in enumerate(places)}
    joined = replace(
        parts[0],
        segments=tuple(segment for segment, _, _ in places),
        offsets=tuple(span for _, span, _ in places),
        features=tuple(feature for _, _, feature in places),
        scores=tuple(combine(scores_at[place]) for place in places),
        truncated=any(part.truncated for part in parts),
    )
    return joined, [indices[place] for place in order]
