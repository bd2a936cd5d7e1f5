"""``Features``: inputs grouped into features, how networks lay them out, and their top ``k``."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import compress
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]

# Codes in an encoded table. No real cell has these values, and float32 holds them exactly.
#: A cell without a value.
MISSING = -(2.0**100)
#: A second kind of missing cell, for columns that tell ``None`` from NaN.
OTHER_MISSING = 1.5 * MISSING
#: An infinite cell. Its negative stands for minus infinity.
INFINITE = 2.0**101
#: A cell that is to be filled from background rows.
REMOVED = 2.0**100

#: A count, a share, or several.
Ks = int | float | Iterable[int | float]


@dataclass(frozen=True)
class Features:
    """A batch of ``B`` inputs whose elements are grouped into at most ``d`` features each.

    Attributes:
        inputs: The model's input tensors.
        baselines: For each input, what a removed element becomes. One row, or ``B``.
        groups: For each input, every element's feature index, or -1 where the element belongs
            to no feature and is never removed. One row, or ``B``.
        valid: ``(B, d)``, true where the example has that feature.
        args: The model's additional arguments.
        row_args: For each argument, whether it holds one row per example.
        names: The features' names, if all examples have the same.
        skips_baselines: Whether a feature that equals its baseline cannot be removed.
    """

    inputs: Tensors
    baselines: Tensors
    groups: Tensors
    valid: Tensor
    args: tuple[Any, ...] = ()
    row_args: tuple[bool, ...] = ()
    names: tuple[str, ...] | None = None
    skips_baselines: bool = False

    def __len__(self) -> int:
        return len(self.valid)

    @property
    def device(self) -> torch.device:
        return self.valid.device

    @property
    def n_output_tokens(self) -> int:
        """For how many tokens that the model writes each feature has states."""
        return 1

    def sections(self) -> Tensor | None:
        """Return the ``(B, d)`` number of each feature's document, if the inputs have documents."""
        return None

    def cache_key(self) -> dict[str, Any]:
        """Return what identifies these examples in a checkpoint.

        The names and their order are part of the checkpoint format. A subclass with further fields
        adds them after these.
        """
        return {
            "inputs": self.inputs,
            "baselines": self.baselines,
            "groups": self.groups,
            "valid": self.valid,
            "args": self.args,
            "row_args": self.row_args,
        }

    def split_key(self) -> Tensors:
        """Return tensors with ``B`` rows. Examples that are equal in all are held out together."""
        return (*self.inputs, *compress(self.args, self.row_args))

    def take(self, rows: Tensor) -> "Features":
        """Copy the given examples, in the given order."""
        return replace(
            self,
            inputs=tuple(x[rows] for x in self.inputs),
            baselines=tuple(take_rows(x, rows) for x in self.baselines),
            groups=tuple(take_rows(x, rows) for x in self.groups),
            valid=self.valid[rows],
            args=take_args(self.args, self.row_args, rows),
        )

    def to(self, device: torch.device) -> "Features":
        """Move every tensor to ``device``."""
        if device == self.device:
            return self
        return replace(
            self,
            inputs=tuple(x.to(device) for x in self.inputs),
            baselines=tuple(x.to(device) for x in self.baselines),
            groups=tuple(x.to(device) for x in self.groups),
            valid=self.valid.to(device),
            args=tuple(x.to(device) if isinstance(x, Tensor) else x for x in self.args),
        )

    def spread(self, values: Tensor, fill: float = 0) -> Tensors:
        """Give each element its feature's value, and ``fill`` to elements outside all features."""
        table = torch.cat([values.new_full((len(self), 1), fill), values], dim=1)
        return tuple(
            table.gather(1, (groups.reshape(len(groups), -1) + 1).expand(len(self), -1)).view(
                x.shape
            )
            for x, groups in zip(self.inputs, self.groups, strict=True)
        )

    def pool(self, values: Tensors, *, mean: bool = True) -> Tensor:
        """Reduce per-element vectors, shaped ``(*input.shape, H)``, to ``(B, d, H)``."""
        return pool_groups(values, self.groups, self.valid.shape[1], mean=mean)

    def differ_from(self, others: Tensors) -> Tensor:
        """Return ``(B, d)``: true where any element of a feature differs from ``others``."""
        pairs = zip(self.inputs, others, strict=True)
        return self.pool(tuple((x != y).float()[..., None] for x, y in pairs))[..., 0] > 0

    def removable(self) -> Tensor:
        """Return ``(B, d)``: true where removal changes the input, and so can have an effect."""
        return self.valid & self.differ_from(self.baselines) if self.skips_baselines else self.valid

    def empty_keys(self) -> Sequence[Hashable] | None:
        """Return keys that are equal for examples that look alike with every feature removed.

        Such examples share one query. ``None`` means that each example needs its own.
        """
        if (
            self.args
            or any(len(x) > 1 for x in self.baselines)
            or any((x < 0).any() for x in self.groups)
        ):
            return None
        return [tuple(x.float().cpu().numpy().tobytes() for x in self.baselines)] * len(self)

    def remove(self, keep: Tensor | None) -> Tensors:
        """Return the inputs, with the baseline in place of each feature that is not kept."""
        if keep is None:
            return self.inputs
        if keep.is_floating_point():  # Gates move each feature part of the way.
            if not all(x.is_floating_point() for x in self.inputs):
                raise TypeError("its inputs are not all floats")
            parts = zip(self.baselines, self.inputs, self.spread(keep, fill=1), strict=True)
            return tuple(start + (x - start) * gate.to(x) for start, x, gate in parts)
        kept = self.spread(keep | ~self.valid, fill=True)
        return tuple(map(torch.where, kept, self.inputs, self.baselines))


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Index a tensor that holds one row per example, or a single row for all of them."""
    return tensor if len(tensor) == 1 else tensor[rows]


def take_args(args: tuple[Any, ...], row_args: tuple[bool, ...], rows: Tensor) -> tuple[Any, ...]:
    """Index those additional arguments that hold one row per example."""
    return tuple(x[rows] if per_row else x for x, per_row in zip(args, row_args, strict=True))


def pool_groups(values: Tensors, groups: Tensors, width: int, *, mean: bool = True) -> Tensor:
    """Sum or average per-element vectors into ``width`` features, dropping group -1."""
    size, depth = len(values[0]), values[0].shape[-1]
    if len(groups) == len(groups[0]) == 1 and _is_one_each(groups[0], width):
        return values[0].reshape(size, width, depth)
    totals = values[0].new_zeros(size * (width + 1), depth)
    counts = values[0].new_zeros(size * (width + 1))
    first_slots = torch.arange(size, device=totals.device)[:, None] * (width + 1) + 1
    for value, group in zip(values, groups, strict=True):
        slots = (first_slots + group.reshape(len(group), -1)).flatten()
        totals.index_add_(0, slots, value.reshape(-1, depth))
        counts.index_add_(0, slots, counts.new_ones(len(slots)))
    if mean:
        totals = totals / counts.clamp(min=1)[:, None]
    return totals.view(size, width + 1, depth)[:, 1:]


def _is_one_each(groups: Tensor, width: int) -> bool:
    return groups.numel() == width and torch.equal(
        groups.flatten(), torch.arange(width, device=groups.device)
    )


def number_groups(ids: Tensor, member: Tensor) -> Tensor:
    """Renumber each row's group ids as 0, 1, ... in increasing order; -1 where not ``member``."""
    ordered, order = ids.masked_fill(~member, torch.iinfo(torch.long).max).sort(dim=1)
    ranks = (ordered.diff(dim=1, prepend=ordered[:, :1]) != 0).cumsum(dim=1)
    return torch.empty_like(ranks).scatter(1, order, ranks).masked_fill(~member, -1)


def present_features(counts: Tensor) -> Tensor:
    """Return the ``valid`` mask for examples with ``counts`` features, at least one column wide."""
    return torch.arange(max(int(counts.max()), 1), device=counts.device) < counts[:, None]


@dataclass(frozen=True)
class PaddedIds(Features):
    """Sequences of ids, in which the baseline id is padding and not a feature."""

    def take(self, rows: Tensor) -> Features:
        """Copy the given examples, and drop trailing features that none of them has."""
        part = super().take(rows)
        width = int(part.valid.any(dim=0).cumsum(dim=0).argmax()) + 1
        groups = part.groups[0].masked_fill(part.groups[0] >= width, -1)
        return replace(part, groups=(groups,), valid=part.valid[:, :width])


@dataclass(frozen=True)
class ChannelsFirst(Features):
    """Series shaped ``(B, channels, steps)``, as ``Conv1d`` reads them."""


@dataclass(frozen=True)
class TableRows(Features):
    """Encoded rows of a table.

    Attributes:
        is_coded: Which columns hold codes of categories.
        constants: One row that holds, where a removed cell always gets the same value, that value.
    """

    is_coded: tuple[bool, ...] = ()
    constants: Tensor | None = None

    def removable(self) -> Tensor:
        baselines = self.baselines[0]
        if self.constants is not None:
            baselines = self.constants.to(baselines).where(baselines == REMOVED, baselines)
        return Features.removable(replace(self, baselines=(baselines,)))

    def empty_keys(self) -> Sequence[Hashable] | None:
        return Features.empty_keys(replace(self, args=()))  # The argument holds only rare values.


def coarse_cells(features: Features) -> Tensor:
    """Return a table's cells without the fractions that tell its rare categories apart."""
    cells = features.inputs[0].double()
    if not (isinstance(features, TableRows) and any(features.is_coded)):
        return cells
    return cells.floor().where(torch.tensor(features.is_coded, device=cells.device), cells)


def steps_first(features: Features, x: Tensor) -> Tensor:
    """Swap dimensions 1 and 2 of ``x`` if ``features`` are channels-first series."""
    return x.transpose(1, 2) if isinstance(features, ChannelsFirst) else x


def is_special(cells: Tensor) -> Tensor:
    """Return where encoded cells are missing or infinite."""
    cells = cells.to(torch.promote_types(cells.dtype, torch.float32))
    return (cells == MISSING) | (cells == OTHER_MISSING) | (cells.abs() == INFINITE)


def is_id_sequence(inputs: Tensors) -> bool:
    """Whether the inputs are a single ``(B, L)`` integer tensor, which is read as token ids."""
    x = inputs[0]
    return len(inputs) == 1 and x.dim() == 2 and not x.is_floating_point() and x.dtype != torch.bool


def layout_of(inputs: Tensors) -> str:
    """Return ``"ids"``, ``"image"``, ``"series"`` or ``"table"``, judging by the inputs' shapes."""
    first = inputs[0]
    if is_id_sequence(inputs):
        return "ids"
    if len(inputs) > 1 or not first.is_floating_point():
        return "table"
    if first.dim() == 4:
        # Convolutions expect channels first, so a channels-last image is read as a table.
        return "image" if first.shape[1] <= max(first.shape[3], 4) else "table"
    return "series" if first.dim() == 3 else "table"


def feature_names(features: Features) -> tuple[str, ...]:
    """Return the names of tensors' features: by default by step and channel, or by number."""
    if features.names is not None:
        return features.names
    groups, count = features.groups[0], features.valid.shape[1]
    if layout_of(features.inputs) == "series" and groups.numel() == count:
        groups = steps_first(features, groups)
        places = (divmod(i, groups.shape[2]) for i in groups.flatten().argsort().tolist())
        return tuple(f"step {step}, channel {channel}" for step, channel in places)
    return tuple(f"feature {i}" for i in range(count))


def check_k(k: object, *, allow_zero: bool = False) -> int | float:
    """Return ``k`` as a plain int (a count) or float (a share), or raise."""
    if isinstance(k, Real) and not isinstance(k, bool):
        value = int(k) if isinstance(k, Integral) else float(k)
        if (value > 0 or (allow_zero and value == 0)) and (isinstance(value, int) or value <= 1):
            return value
    lowest = "0 or more" if allow_zero else "above 0"
    raise ValueError(
        f"k must be {lowest}: an int is a count of features, and a float of at most 1.0 is a "
        f"share of each example's features; got {k!r}."
    )


def check_ks(ks: Ks) -> list[int | float]:
    """Return a checked list of one or more values of ``k``, each of which may be 0."""
    listed = ks.tolist() if hasattr(ks, "tolist") else ks
    values = list(listed) if isinstance(listed, Iterable) else [listed]
    if not values:
        raise ValueError("k must hold at least one count or share.")
    return [check_k(k, allow_zero=True) for k in values]


def count_for(k: int | float, valid: Tensor) -> Tensor:
    """Return how many features ``k`` means for each example. A share is rounded up."""
    available = valid.sum(dim=-1)
    if isinstance(k, int):
        return available.clamp(max=k)
    # As a fraction, because 0.2 * 15 is a little over 3 in floating point.
    share = Fraction(k).limit_denominator(10**9)
    return -(-share.numerator * available // share.denominator)


def top_features(scores: Tensor, valid: Tensor, counts: Tensor) -> Tensor:
    """Mark each example's ``counts`` highest-scoring features.

    Ties go to the earlier feature, and a fractional count is rounded up.
    """
    order = scores.masked_fill(~valid, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    # Only existing features are counted, since one that scores -inf ties with the missing ones.
    ranks = valid.expand_as(order).gather(-1, order).cumsum(dim=-1) - 1
    return (torch.empty_like(ranks).scatter(-1, order, ranks) < counts[..., None]) & valid


def top_share(scores: Tensor, top: Tensor) -> Tensor:
    """Return the share of each example's positive scores that its ``top`` features hold."""
    positive = scores.clamp(min=0)
    return (positive * top).sum(dim=1) / positive.sum(dim=1).clamp(min=1e-12)


def random_features(valid: Tensor, k: int | float) -> Tensor:
    """Mark ``k`` of each example's features at random."""
    return top_features(torch.rand(valid.shape, device=valid.device), valid, count_for(k, valid))


def describe_k(k: int | float) -> str:
    """Return a phrase such as "top 3 features", for reports."""
    return (
        f"top {k} feature{'s' * (k != 1)}"
        if isinstance(k, int)
        else f"top {k * 100:g}% of features"
    )
