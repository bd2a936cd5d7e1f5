"""Agreement with people's rationales, as ERASER defines it (DeYoung et al., 2020)."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_amortized.errors import check_choice, check_number
from captum_amortized.metrics.interface import direction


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
        rationales: For each document, 0 or 1 for each token. Lengths may differ by document.
        annotations: The marked tokens, likewise.
        average: ``"macro"`` is the mean over documents of each of the three figures, where an
            empty side scores 0. ``"micro"`` pools all tokens.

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

    A selected span is a hit if its intersection over union with some marked span reaches
    ``threshold``. The other arguments are those of :func:`token_f1`, but ``"macro"`` here gives the
    F1 of mean precision and mean recall, each over the documents that have spans on its side.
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
        annotations: As for :func:`token_f1`. A document with no marked token gets NaN.
    """
    areas = []
    for found, wanted in _documents(scores, annotations, "scores"):
        if not wanted.any():
            areas.append(np.nan)
            continue
        _, levels = np.unique(-found, return_inverse=True)
        hits, selected = np.bincount(levels, wanted).cumsum(), np.bincount(levels).cumsum()
        precision, recall = np.r_[1, hits / selected], np.r_[0, hits / wanted.sum()]
        areas.append((np.diff(recall) * (precision[1:] + precision[:-1]) / 2).sum())
    return torch.tensor(areas, dtype=torch.float32)


def _documents(
    found: Iterable[Any], annotations: Iterable[Any], name: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    ours, theirs = ([_numbers(row) for row in side] for side in (found, annotations))
    if len(ours) != len(theirs) or not ours:
        raise ValueError(f"There are {len(ours)} {name} for {len(theirs)} annotations.")
    for row, (first, second) in enumerate(zip(ours, theirs, strict=True)):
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
    """The starts of the runs, above their ends."""
    return np.flatnonzero(np.diff(np.r_[False, marks, False])).reshape(-1, 2).T


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.asarray(part / np.where(whole > 0, whole, 1))


def _f1(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    return _ratio(2 * precision * recall, precision + recall)
