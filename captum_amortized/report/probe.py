"""Telling the class from a selection's positions, without seeing what stands there."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.report.significance import critical_z

_MOST_EXAMPLES = 2000
_RIDGE = 1.0
_CONFIDENCE = 0.999
#: A smaller lead of the probe means little: one class's evidence may truly lie in one place.
SMALLEST_GAIN = 0.1


class MaskProbeResult(NamedTuple):
    """What the positions of the top features give away.

    Attributes:
        accuracy: How often they tell the class. Lower is better.
        majority: The share of the commonest class, which guessing reaches.
        is_flagged: Whether the first is ten points above the second, and above what the inputs'
            lengths tell, and that beyond chance at 0.1%.
    """

    accuracy: float
    majority: float
    is_flagged: bool


def probe_masks(top: Tensor, valid: Tensor, classes: Tensor) -> MaskProbeResult:
    """Ridge regression from ``(N, d)`` masks to classes, with each example left out in turn."""
    rows = torch.randperm(len(top), generator=torch.Generator().manual_seed(0))[:_MOST_EXAMPLES]
    top, valid, classes = (x.cpu()[rows] for x in (top, valid, classes))
    # Less what a random mask would have, which is a sign of the example's length.
    share = top.sum(dim=1, keepdim=True) / valid.sum(dim=1, keepdim=True).clamp(min=1)
    excess = top.double() - share * valid
    ends = valid.cumsum(dim=1).argmax(dim=1, keepdim=True)
    from_the_end = excess.gather(1, (ends - torch.arange(top.shape[1])) % top.shape[1])
    positions = F.normalize(torch.cat([excess, from_the_end], dim=1), dim=1)

    wanted = F.one_hot(classes).double()
    accuracy = _left_out_accuracy(positions @ positions.T, wanted)
    majority, lengths = float(wanted.mean(dim=0).max()), valid.sum(dim=1).double().log1p()
    by_length = _left_out_accuracy((-(lengths - lengths[:, None]).abs()).exp(), wanted)
    floor = max(majority, by_length)
    chance = critical_z(_CONFIDENCE) * (floor * (1 - floor) / len(rows)) ** 0.5
    return MaskProbeResult(accuracy, majority, accuracy - floor > max(chance, SMALLEST_GAIN))


def _left_out_accuracy(kernel: Tensor, wanted: Tensor) -> float:
    inverse = torch.linalg.inv(kernel + 1 + _RIDGE * torch.eye(len(kernel)))
    left_out = wanted - inverse @ wanted / inverse.diagonal()[:, None]
    return float((left_out.argmax(dim=1) == wanted.argmax(dim=1)).double().mean())
