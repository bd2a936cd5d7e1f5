"""Statistics of the training inputs that hold nothing of any one of them.

A save may be shared, so it holds no id or cell that fewer than five distinct inputs have.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import Features, is_special

FEWEST_INPUTS = 5

_MOST_SORTED = 2**22


def distinct_rows(tensors: Sequence[Tensor], *, are_cells: bool) -> Tensor:
    """Return the rows that count as distinct inputs, which leaves out copies.

    Rows of cells that hold most combinations of their columns' values all count: with so few
    possible rows, different inputs are bound to be equal.
    """
    first = {key: row for row, key in reversed(list(enumerate(row_keys(tensors))))}
    rows = torch.tensor(sorted(first.values()))
    if are_cells and 1 < len(rows) < len(tensors[0]):
        columns = (column for x in tensors for column in x[rows].reshape(len(rows), -1).T)
        combinations = accumulate((len(column.unique()) for column in columns), mul)
        if all(count < 2 * len(rows) for count in combinations):
            return torch.arange(len(tensors[0]))
    return rows


def distinct_examples(features: Features, *, are_cells: bool) -> Features:
    """Return the examples to take statistics of. Too few rows of cells give their baselines."""
    rows = distinct_rows(features.split_key(), are_cells=are_cells)
    features = features if len(rows) == len(features) else features.take(rows)
    if are_cells and len(rows) < FEWEST_INPUTS:
        return replace(features, inputs=features.remove(torch.zeros_like(features.valid)))
    return features


def row_keys(tensors: Sequence[Tensor]) -> list[bytes]:
    """Return a digest of each row of the tensors."""
    hashes = [hashlib.blake2b(digest_size=16) for _ in range(len(tensors[0]))]
    for tensor in tensors:
        rows = tensor.detach().cpu().reshape(len(tensor), -1)
        rows = rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for found, row in zip(hashes, rows.numpy(), strict=True):
            found.update(row)
    return [found.digest() for found in hashes]


def shared_ids(ids: Tensor) -> Tensor:
    """Return, in order, the values that enough of the distinct rows of ``ids`` have."""
    ordered = ids.reshape(len(ids), -1).long().cpu().sort(dim=1).values
    is_first = F.pad(ordered.diff(dim=1) != 0, (1, 0), value=True)
    values, counts = ordered[is_first].unique(return_counts=True)
    found: Tensor = values[counts >= FEWEST_INPUTS]
    return found


def invented_rows(x: Tensor, count: int) -> Tensor:
    """Return rows like the distinct rows of ``x``, in which no element is that of a few rows.

    Each element is the mean of five neighbouring values of its column. Whole numbers may be ids or
    codes, so they become a value that many rows share, if there is one.
    """
    values = x[: max(_MOST_SORTED // x[0].numel(), 4 * FEWEST_INPUTS)].cpu().double()
    ordered, size = values.sort(dim=0).values, min(FEWEST_INPUTS, len(values))
    starts = torch.randint(len(values) - size + 1, (count, *x.shape[1:]))
    windows = torch.stack([ordered.gather(0, starts + i) for i in range(size)])
    means = windows.mean(dim=0)
    if x.is_floating_point():
        is_shared = ordered[size - 1 :] == ordered[: len(ordered) - size + 1]
        shared = ordered.gather(0, is_shared.byte().argmax(dim=0, keepdim=True))
        wholes = shared.where(is_shared.any(dim=0), means.round())
        means = wholes.where((values == values.round()).all(dim=0), means)
        for end in windows[0], windows[-1]:  # A missing or infinite cell is no one's own.
            means = end.where(is_special(end), means)
    elif len(shared := shared_ids(values).double()):
        below = torch.searchsorted(shared, means, right=True) - 1
        means = shared[below].where(below >= 0, means)
    return windows[0].where(windows[0] == windows[-1], means).to(x)
