"""What the methods that learn by policy gradients share."""

from torch import Tensor


def mean_of_others(costs: Tensor) -> Tensor:
    """For each of ``(n, B)`` draws, the mean cost of the others: a baseline without bias."""
    return (costs.sum(dim=0) - costs) / (len(costs) - 1)
