"""When to trust an explanation: the rule that verifies it, and estimates that need no query.

An input's distance is what the main directions of the training inputs leave unexplained of its
mean hidden state. Short inputs have noisier means, so the trend with length is taken out.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.batch import Scored
from captum_amortized.core.features import count_for, top_features, top_share
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.privacy import FEWEST_INPUTS

# An output without probabilities must change by this many of its standard deviations.
_SMALLEST_CHANGE = 0.1

_N_DIRECTIONS = 16
_TINY = 1e-6


def target_log_odds(outputs: OutputSpace, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the ``(N,)`` log-odds of the targets, or their values, on the CPU."""
    return outputs.log_odds(logits.cpu()).gather(1, targets.cpu()[:, None])[:, 0]


def margins(
    outputs: OutputSpace, targets: Tensor, before: Tensor, removed: Tensor, kept: Tensor
) -> Tensor:
    """Return ``(N, 2)``: by how much the top features are necessary, and are sufficient.

    They are necessary if removing them halves the target's probability, and sufficient if they
    alone keep half of it. An output without probabilities must change noticeably without them, and
    at most half as much with them alone.

    Args:
        outputs: What the model's outputs mean.
        targets: The ``(N,)`` explained classes.
        before: The targets' log-odds for the whole inputs.
        removed: Their log-odds without the top features.
        kept: Their log-odds with only the top features.
    """
    if outputs.is_regression:
        scales = before.new_tensor(outputs.scales)[targets.cpu()]
        without, alone = (outputs.importance(before - x) / scales for x in (removed, kept))
        return torch.stack([without - _SMALLEST_CHANGE, without / 2 - alone], dim=1)
    half = F.logsigmoid(before) - (2 - before.sigmoid()).log()  # The log-odds of p / 2.
    return torch.stack([half - removed, kept - half], dim=1)


def passes(found: Tensor) -> Tensor:
    """Return whether both ``margins`` of each example are met."""
    return (found >= 0).all(dim=1)


def predictors(outputs: OutputSpace, scored: Scored, valid: Tensor, k: int | float) -> Tensor:
    """Return ``(N, F)`` numbers that tell good explanations of the leading class from bad ones.

    They are the prediction, the number of features, and what the explainer expects of the top
    features: their margins under its surrogate, or else their share of the positive scores.
    """
    assert scored.logits is not None
    logits, valid = scored.logits.cpu(), valid.cpu()
    targets, ranked = outputs.leading(logits), outputs.importance(scored.scores.cpu())
    top = top_features(ranked, valid, count_for(k, valid))
    if scored.surrogate is None:
        expected = top_share(ranked, top)[:, None]
    else:
        removed, kept = scored.surrogate(torch.stack([~top, top], dim=1)).T
        found = margins(outputs, targets, target_log_odds(outputs, logits, targets), removed, kept)
        expected = torch.cat([found, found.amin(dim=1, keepdim=True)], dim=1)
    prediction = target_log_odds(outputs, outputs.standardized(logits), targets)
    return torch.column_stack([prediction, valid.sum(dim=1), expected]).asinh()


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
    """Return each explanation's estimated probability of passing, from its ``predictors``."""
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
