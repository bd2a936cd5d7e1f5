"""Estimates of when to trust an explanation, which need no query: confidence and novelty.

An input's distance is what the main directions of the training inputs leave unexplained of its
mean hidden state. Short inputs have noisier means, so the trend with length is taken out.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.privacy import FEWEST_INPUTS

_N_DIRECTIONS = 16
_TINY = 1e-6


def fit_confidence(inputs: Tensor, passed: Tensor) -> Tensor:
    """Return the weights, and last the intercept, of a logistic regression of the verdicts."""
    from sklearn.linear_model import LogisticRegression  # Only a fit should pay for this import.

    spread, mean = torch.std_mean(inputs.double(), dim=0, correction=0)
    spread = spread.where(spread > 1e-6, 1)
    # An average example that passes and one that fails keep the estimate away from 0 and 1.
    standardized = F.pad((inputs - mean) / spread, (0, 0, 0, 2))
    fitted = LogisticRegression().fit(standardized.numpy(), [*passed.tolist(), False, True])
    weights = torch.from_numpy(fitted.coef_[0]) / spread
    return torch.cat([weights, torch.from_numpy(fitted.intercept_) - weights @ mean]).float()


def confidence(weights: Tensor, inputs: Tensor) -> Tensor:
    """Return each explanation's estimated probability of passing, from ``Claim.predictors``."""
    return (inputs @ weights[:-1] + weights[-1]).sigmoid()


class MeanStates(NamedTuple):
    """Some examples' ``(N, H)`` mean hidden states, and their ``(N,)`` numbers of features."""

    means: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, states: Tensor, valid: Tensor) -> "MeanStates":
        """Average ``(B, d, H)`` states. An example without features gets NaN."""
        lengths = valid.sum(dim=1, keepdim=True)
        means = (valid / lengths).to(states)[:, None] @ states
        return cls(means[:, 0].float().cpu(), lengths[:, 0].float().cpu())


class Novelty(NamedTuple):
    """What the hidden states of a fit's inputs are like. The fields' names are saved.

    Attributes:
        moments: ``(2, H)``: the mean and the standard deviation of the training inputs' means.
        directions: ``(n, H)``: their main directions, once they are standardized.
        trend: The slope of the log-distance over the log-length, and the greatest length.
        levels: The held-out inputs' rising distances, each the mean of five or more of them.
    """

    moments: Tensor
    directions: Tensor
    trend: Tensor
    levels: Tensor

    @classmethod
    def fit(cls, train: MeanStates, held_out: MeanStates) -> "Novelty":
        """Learn the directions from ``train``, and the usual distances from ``held_out``."""
        # The directions fit their own inputs too well, so the trend comes from the other half.
        known, others = train.means[::2], MeanStates(train.means[1::2], train.lengths[1::2])
        spread, mean = torch.std_mean(known, dim=0)
        moments = torch.stack([mean, spread.clamp(min=_TINY)])
        count = min(_N_DIRECTIONS, min(known.shape) // 4)
        directions = torch.linalg.svd((known - mean) / moments[1], full_matrices=False).Vh
        plain = cls(moments, directions[:count], torch.tensor([0.0, 1]), torch.empty(0))
        covariance = torch.stack([others.lengths.log(), plain.distances(others)]).cov()
        slope = covariance[0, 1] / (covariance[0, 0] + _TINY)
        level = plain._replace(trend=torch.stack([slope, train.lengths.max()]))
        rising = level.distances(held_out).sort().values
        groups = rising.tensor_split(len(rising) // FEWEST_INPUTS)
        return level._replace(levels=torch.stack([x.mean() for x in groups]))

    def shares(self, states: MeanStates) -> Tensor:
        """Return the share of held-out inputs whose distance is below each example's."""
        middles = (np.arange(len(self.levels)) + 0.5) / len(self.levels)
        distances = self.distances(states).numpy()
        return torch.from_numpy(np.interp(distances, self.levels.numpy(), middles, 0, 1)).float()

    def distances(self, states: MeanStates) -> Tensor:
        """Return the logarithm of each example's distance, without the trend."""
        standardized = (states.means - self.moments[0]) / self.moments[1]
        rest = standardized - standardized @ self.directions.T @ self.directions
        expected = self.trend[0] * states.lengths.minimum(self.trend[1]).log()
        return rest.square().mean(dim=1).clamp(min=_TINY).log() - expected


class Calibration(NamedTuple):
    """Either part is missing if the fit had too few inputs for it.

    Attributes:
        confidence: The weights that ``report.confidence`` fitted.
        novelty: What the inputs' hidden states were like, if the explainer reads any.
    """

    confidence: Tensor | None = None
    novelty: Novelty | None = None

    def save(self) -> dict[str, Tensor]:
        """Return the parts that are set, as named tensors."""
        tensors = {} if self.novelty is None else self.novelty._asdict()
        return tensors if self.confidence is None else tensors | {"confidence": self.confidence}

    @classmethod
    def load(cls, tensors: Mapping[str, Tensor]) -> "Calibration":
        """Rebuild what :meth:`save` returned."""
        novelty = {name: x for name, x in tensors.items() if name != "confidence"}
        return cls(tensors.get("confidence"), Novelty(**novelty) if novelty else None)
