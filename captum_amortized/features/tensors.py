"""Features of plain tensors: elements, or the groups of a ``feature_mask``."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from captum_amortized.features.arguments import TensorOrTuple, format_args, format_feature_mask
from captum_amortized.features.core import Features, Tensors, number_groups, present_features


def group_elements(mask: TensorOrTuple | None, inputs: Tensors, size: int) -> Tensors:
    """Each element's feature index. An id used in two tensors is one feature, as in Captum."""
    sizes = [math.prod(x.shape[1:]) for x in inputs]
    if mask is None:
        flat = torch.arange(sum(sizes), device=inputs[0].device)[None]
    else:
        masks = format_feature_mask(mask, inputs, size)
        rows = max(map(len, masks))
        ids = torch.cat([m.reshape(len(m), -1).expand(rows, -1) for m in masks], dim=1)
        flat = number_groups(ids, torch.ones_like(ids, dtype=torch.bool))
    return tuple(
        part.reshape(len(flat), *x.shape[1:])
        for part, x in zip(flat.split(sizes, dim=1), inputs, strict=True)
    )


def is_id_sequence(inputs: Tensors) -> bool:
    """Whether the inputs are a lone ``(B, L)`` integer tensor, which is read as token ids."""
    x = inputs[0]
    return len(inputs) == 1 and x.dim() == 2 and not x.is_floating_point() and x.dtype != torch.bool


@dataclass(frozen=True)
class PaddedIds(Features):
    """Sequences of ids, in which the baseline id is padding and no feature."""

    def take(self, rows: Tensor) -> Features:
        """Copy the given examples, without the last features that none of them has."""
        part = super().take(rows)
        width = int(part.valid.any(dim=0).cumsum(dim=0).argmax()) + 1
        groups = part.groups[0].masked_fill(part.groups[0] >= width, -1)
        return replace(part, groups=(groups,), valid=part.valid[:, :width])


def tensor_features(inputs: Tensors, baselines: Tensors, groups: Tensors, args: object) -> Features:
    """Assemble checked parts."""
    size = len(inputs[0])
    highest = [g.reshape(len(g), -1).amax(dim=1).expand(size) for g in groups]
    valid = present_features(torch.stack(highest).amax(dim=0) + 1)
    if is_id_sequence(inputs):
        filled = (inputs[0] != baselines[0]).long()
        counts = torch.zeros_like(valid).long().scatter_add(1, groups[0].expand(size, -1), filled)
        return PaddedIds(inputs, baselines, groups, counts > 0, *format_args(args, size))
    return Features(inputs, baselines, groups, valid, *format_args(args, size))
