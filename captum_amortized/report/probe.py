"""A probe that predicts the class from the selected positions, without seeing their contents."""

from statistics import NormalDist
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_EXAMPLES = 2000
_RIDGE = 1.0
_CONFIDENCE = 0.999
#: A smaller gain in accuracy is ignored, since a class's evidence may really favour some positions.
SMALLEST_GAIN = 0.1


def critical_z(confidence: float) -> float:
    """Return how many standard errors above zero an estimate must be to count as significant."""
    return NormalDist().inv_cdf(confidence)


def is_clear_gain(gains: Tensor, confidence: float) -> bool:
    """Return whether two or more paired differences have a mean significantly above zero."""
    if len(gains) < 2:
        return False
    return bool(gains.mean() > critical_z(confidence) * gains.std() / len(gains) ** 0.5)


class MaskProbeResult(NamedTuple):
    """How much the positions of the top features reveal about the class.

    Attributes:
        accuracy: How often a probe predicts the class from the positions alone. Lower is better.
        majority: The share of the most common class, which is the accuracy of guessing.
        is_flagged: Whether ``accuracy`` exceeds both ``majority`` and the accuracy from input
            lengths alone by ten percentage points, and significantly at the 0.1% level.
    """

    accuracy: float
    majority: float
    is_flagged: bool


def probe_masks(top: Tensor, valid: Tensor, classes: Tensor) -> MaskProbeResult:
    """Predict classes from ``(N, d)`` masks by ridge regression, with leave-one-out validation."""
    rows = torch.randperm(len(top), generator=torch.Generator().manual_seed(0))[:_MOST_EXAMPLES]
    top, valid, classes = (x.cpu()[rows] for x in (top, valid, classes))
    # Subtract a random mask's expected value, which would reveal the example's length.
    share = top.sum(dim=1, keepdim=True) / valid.sum(dim=1, keepdim=True).clamp(min=1)
    excess = top.double() - share * valid
    ends = valid.cumsum(dim=1).argmax(dim=1, keepdim=True)
    from_the_end = excess.gather(1, (ends - torch.arange(top.shape[1])) % top.shape[1])
    positions = F.normalize(torch.cat([excess, from_the_end], dim=1), dim=1)

    one_hot = F.one_hot(classes).double()
    accuracy = _leave_one_out_accuracy(positions @ positions.T, one_hot)
    majority, lengths = float(one_hot.mean(dim=0).max()), valid.sum(dim=1).double().log1p()
    by_length = _leave_one_out_accuracy((-(lengths - lengths[:, None]).abs()).exp(), one_hot)
    baseline = max(majority, by_length)
    margin = critical_z(_CONFIDENCE) * (baseline * (1 - baseline) / len(rows)) ** 0.5
    return MaskProbeResult(accuracy, majority, accuracy - baseline > max(margin, SMALLEST_GAIN))


def _leave_one_out_accuracy(kernel: Tensor, one_hot: Tensor) -> float:
    inverse = torch.linalg.inv(kernel + 1 + _RIDGE * torch.eye(len(kernel)))
    left_out = one_hot - inverse @ one_hot / inverse.diagonal()[:, None]
    return float((left_out.argmax(dim=1) == one_hot.argmax(dim=1)).double().mean())
