"""Agreement of an explanation with another, or with the tokens that people marked."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.features import check_k, count_for, top_features
from captum_amortized.errors import check_choice, check_number
from captum_amortized.metrics.removal import direction

_TINY = 1e-10


@direction(higher_is_better=False)
def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    """The Jensen-Shannon divergence in nats, from 0 to ln 2. Lower is more alike.

    Args:
        first: Distributions along the last dimension, such as attention weights.
        second: The distributions to compare with, in the same shape.
    """
    _check_shapes(first, second)
    log_mean = ((first + second) / 2 + _TINY).log()
    halves = (p * ((p + _TINY).log() - log_mean) for p in (first, second))
    return (next(halves) + next(halves)).sum(dim=-1).clamp(min=0) / 2


@direction(higher_is_better=False)
def total_variation(first: Tensor, second: Tensor) -> Tensor:
    """Half the sum of absolute differences between distributions, from 0 to 1. Lower is closer."""
    _check_shapes(first, second)
    return (first - second).abs().sum(dim=-1) / 2


@direction(higher_is_better=True)
def top_k_overlap(
    first: Tensor, second: Tensor, *, k: int | float = 0.2, valid: Tensor | None = None
) -> Tensor:
    """The share of the top ``k`` features that two rankings have in common. Higher is more alike.

    Args:
        first: ``(B, d)`` scores, one for each feature. Ties go to the earlier feature.
        second: The scores to compare with, in the same shape.
        k: A count, or a share of each example's features.
        valid: ``(B, d)``, false for padding. An example without features gets 1.

    Example:
        >>> import torch
        >>> from captum_amortized.metrics import top_k_overlap
        >>> top_k_overlap(torch.tensor([[3.0, 2, 1]]), torch.tensor([[3.0, 1, 2]]), k=2)
        tensor([0.5000])
    """
    valid = torch.ones_like(first, dtype=torch.bool) if valid is None else valid.bool()
    _check_shapes(first, second, valid)
    counts = count_for(check_k(k), valid)
    shared = top_features(first, valid, counts) & top_features(second, valid, counts)
    return torch.where(counts > 0, shared.sum(dim=-1) / counts, 1.0)


def _check_shapes(*tensors: Tensor) -> None:
    if len(shapes := {tuple(x.shape) for x in tensors}) > 1:
        raise ValueError(f"The tensors must have the same shape; got {sorted(shapes)}.")


class Match(NamedTuple):
    """Precision, recall and F1, from 0 to 1. Higher is better."""

    precision: float
    recall: float
    f1: float


@direction(higher_is_better=True)
def token_f1(
    rationales: Iterable[Any], annotations: Iterable[Any], *, average: str = "macro"
) -> Match:
    """How well the selected tokens match the marked ones.

    Args:
        rationales: For each document, 1 for each selected token and 0 for each other one.
            Documents may differ in length.
        annotations: For each document, 1 for each marked token and 0 for each other one.
        average: ``"macro"`` averages precision, recall and F1 over the documents; a document with
            no selected or no marked token scores 0. ``"micro"`` pools all tokens.

    Example:
        >>> from captum_amortized.metrics import token_f1
        >>> found = token_f1([[1, 1, 0, 0]], [[1, 0, 0, 0]])
        >>> found.precision, found.recall
        (0.5, 1.0)
    """
    check_choice("average", average, ("macro", "micro"))
    pairs = _documents(rationales, annotations, "rationales")
    counts = np.array([[(_marks(a) & b).sum(), _marks(a).sum(), b.sum()] for a, b in pairs])
    hits, selected, marked = (counts.sum(axis=0, keepdims=True) if average == "micro" else counts).T
    precision, recall = _ratio(hits, selected), _ratio(hits, marked)
    return Match(*(float(x.mean()) for x in (precision, recall, _f1(precision, recall))))


@direction(higher_is_better=True)
def iou_f1(
    rationales: Iterable[Any],
    annotations: Iterable[Any],
    *,
    threshold: float = 0.5,
    average: str = "macro",
) -> Match:
    """How well the selected spans match the marked ones. A span is an unbroken run of tokens.

    Args:
        rationales: For each document, 1 for each selected token and 0 for each other one.
        annotations: For each document, 1 for each marked token and 0 for each other one.
        threshold: A selected span counts as correct if its intersection over union with some
            marked span is at least this.
        average: ``"macro"`` averages precision over the documents that have selected spans, and
            recall over those that have marked spans, and returns the F1 of those two means.
            ``"micro"`` pools all spans.
    """
    check_choice("average", average, ("macro", "micro"))
    threshold = check_number("threshold", threshold, positive=True, maximum=1)
    rows = []
    for found, wanted in _documents(rationales, annotations, "rationales"):
        (starts, ends), (gold_starts, gold_ends) = _spans(_marks(found))[..., None], _spans(wanted)
        shared = np.minimum(ends, gold_ends) - np.maximum(starts, gold_starts)
        covered = np.maximum(ends, gold_ends) - np.minimum(starts, gold_starts)
        rows.append([(shared / covered >= threshold).any(axis=1).sum(), *shared.shape])
    counts = np.array(rows)
    hits, *totals = (counts.sum(axis=0, keepdims=True) if average == "micro" else counts).T
    precision, recall = (_ratio(_ratio(hits, n).sum(), (n > 0).sum()) for n in totals)
    return Match(float(precision), float(recall), float(_f1(precision, recall)))


@direction(higher_is_better=True)
def auprc(scores: Iterable[Any], annotations: Iterable[Any]) -> Tensor:
    """The trapezoidal area under each document's precision-recall curve. Higher is better.

    Args:
        scores: For each document, a score for each token, without padding.
        annotations: For each document, 1 for each marked token and 0 for each other one. A
            document with no marked token gets NaN.
    """
    from sklearn.metrics import auc, precision_recall_curve  # Slow to import.

    areas = []
    for found, wanted in _documents(scores, annotations, "scores"):
        if not wanted.any():
            areas.append(np.nan)
            continue
        # scikit-learn refuses infinite scores. Their ranks give the same curve.
        _, ranks = np.unique(found, return_inverse=True)
        precision, recall, _ = precision_recall_curve(wanted, ranks)
        areas.append(auc(recall, precision))
    return torch.tensor(areas, dtype=torch.float32)


def _documents(
    found: Iterable[Any], annotations: Iterable[Any], name: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each document's values and annotations, after checking that their lengths match."""
    values, marks = ([_numbers(row) for row in side] for side in (found, annotations))
    if len(values) != len(marks) or not values:
        raise ValueError(f"There are {len(values)} {name} for {len(marks)} annotations.")
    for row, (first, second) in enumerate(zip(values, marks, strict=True)):
        if first.shape != second.shape or first.ndim != 1 or np.isnan(first).any():
            raise ValueError(
                f"Document {row} must have one number for each token, and no NaN; its {name} have "
                f"shape {first.shape}, and its annotations {second.shape}."
            )
        yield first, _marks(second)


def _numbers(row: Any) -> np.ndarray:
    return np.asarray(row.detach().cpu().double() if isinstance(row, Tensor) else row, dtype=float)


def _marks(values: np.ndarray) -> np.ndarray:
    if not np.isin(values, (0, 1)).all():
        raise ValueError("Rationales and annotations must be 0 or 1. For scores, use auprc.")
    return values.astype(bool)


def _spans(marks: np.ndarray) -> np.ndarray:
    """Return the runs of marked tokens as a (2, spans) array: the starts, then the ends."""
    return np.flatnonzero(np.diff(np.r_[False, marks, False])).reshape(-1, 2).T


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.asarray(part / np.where(whole > 0, whole, 1))


def _f1(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    return _ratio(2 * precision * recall, precision + recall)
