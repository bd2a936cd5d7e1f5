"""Telling a gain from chance, with one-sided tests in the normal approximation."""

from statistics import NormalDist

from torch import Tensor


def critical_z(confidence: float) -> float:
    """How many standard errors above zero an estimate must lie."""
    return NormalDist().inv_cdf(confidence)


def is_clear_gain(gains: Tensor, confidence: float) -> bool:
    """Whether the mean of paired differences is above zero. Fewer than two never show that."""
    if len(gains) < 2:
        return False
    return bool(gains.mean() > critical_z(confidence) * gains.std() / len(gains) ** 0.5)
