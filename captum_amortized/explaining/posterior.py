"""A Gaussian process over the sets of features that can be removed from one input.

It describes how far the model's answers differ from a first estimate. That difference is a sum of
the removed features' weights, plus a part that no single feature explains.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The deviations of the weights: each one's own, that in proportion to the first estimate, and one
# that they all share. They are relative, and were chosen on SST-2's validation split.
_OWN, _OWN_PER_SCORE, _PROPORTIONAL, _SHARED = 1.0, 0.7, 2.0, 0.5
# The deviation of what all removals of several features share, in the same unit.
_CONSTANT = 10.0
# With no first estimate, the weights must explain everything, and are this much larger.
_WITHOUT_PRIOR = 5.0
# How large the unexplained part may be beside the weights' sum over a half, with log-priors.
_NOISES = ((0.003, -10.0), (0.5, -6.0), (1.5, -2.0), (3.0, 0.0))
# Half of that part is shared by sets that differ in few features: by about this share of them.
_REACH = 0.25
_TINY = 1e-12


class Posterior:
    """The posterior for each of ``N`` inputs, on the CPU and in double precision.

    Args:
        prior: ``(N, d)``: the first scores, scaled to a root mean square of one.
        valid: ``(N, d)``, true for the features that can be removed.
        removed: ``(N, n, d)``: the sets that were removed. An empty set is padding, not a query.
        surprises: ``(N, n)``: the drop that each set caused, minus the drop that was expected.

    Attributes:
        weights: ``(N, d)``: the mean of each feature's weight, in the unit of ``surprises``.
    """

    def __init__(self, prior: Tensor, valid: Tensor, removed: Tensor, surprises: Tensor) -> None:
        # Removing nothing is an answer too, and no surprise.
        self._sets, y = F.pad(removed, (0, 0, 1, 0)).double(), F.pad(surprises, (1, 0)).double()
        self._is_known = F.pad(removed.any(dim=2), (1, 0), value=True)[:, None]
        self._size = valid.sum(dim=1).clamp(min=1).view(-1, 1, 1)
        free = torch.where(prior.any(dim=1, keepdim=True), 1, _WITHOUT_PRIOR) * valid
        self._own = (_OWN * free + _OWN_PER_SCORE * prior.abs() * valid).double()[:, None]
        self._joint = torch.stack([_PROPORTIONAL * prior, _SHARED * free], dim=1).double()
        self._constant = _CONSTANT * prior.any(dim=1).view(-1, 1, 1)
        self._weighted = self._sets * self._own.square() + self._sets @ self._joint.mT @ self._joint

        noises, log_priors = torch.tensor(_NOISES, dtype=torch.double).T
        padding = torch.diag_embed(~self._is_known[:, 0])
        kernels = self._kernel(self._sets, noises.view(-1, 1, 1, 1)) * self._is_known.mT + padding
        factors = torch.linalg.cholesky(kernels)
        solved = torch.cholesky_solve(y[..., None], factors)
        # The common scale of all deviations is estimated too, so only their ratios are assumed.
        counts = (self._is_known.sum(dim=(1, 2)) - 1).clamp(min=1)
        variances = (solved[..., 0] * y).sum(dim=2).clamp(min=_TINY) / counts
        likelihoods = -counts / 2 * variances.log() - factors.diagonal(0, 2, 3).log().sum(dim=2)
        best = (likelihoods + log_priors[:, None]).argmax(dim=0), torch.arange(len(y))
        self._noise = noises[best[0], None, None]
        self._solved = solved[best]
        self._factor = factors[best]
        self._scale = variances[best].sqrt().view(-1, 1, 1)
        self.weights: Tensor = (self._solved.mT @ self._weighted)[:, 0]

    def mean(self, removed: Tensor) -> Tensor:
        """Return the surprises to expect of ``(N, m, d)`` sets. They are exact for known ones."""
        return (self._kernel(removed.double(), self._noise) @ self._solved)[..., 0]

    def deviations(self, count: int, seed: int) -> Tensor:
        """Return ``(N, count, d)`` draws of the weights' errors, by Matheron's rule."""
        _, n, d = self._sets.shape
        drawn = self._own * normal(count, d, seed, 0) + normal(count, 2, seed, 1) @ self._joint
        noise = self._noise * self._size.sqrt() / 2 * normal(count, n, seed, 2)
        simulated = (drawn @ self._sets.mT + noise) * self._is_known
        explained = torch.cholesky_solve(simulated.mT, self._factor).mT @ self._weighted
        return self._scale * (drawn - explained)

    def _kernel(self, sets: Tensor, noise: Tensor) -> Tensor:
        """Return the covariances of ``(N, m, d)`` sets with the known ones."""
        distances = sets @ (1 - self._sets).mT + (1 - sets) @ self._sets.mT
        unexplained = ((-distances / (_REACH * self._size)).exp() + (distances == 0)) / 2
        are_several = (sets.sum(dim=2, keepdim=True) > 1) & (self._sets.sum(dim=2) > 1)[:, None]
        unexplained = self._size / 4 * unexplained + self._constant**2 * are_several
        return (sets @ self._weighted.mT + noise.square() * unexplained) * self._is_known


def normal(count: int, width: int, *seeds: int) -> Tensor:
    """Return normal draws whose first columns do not depend on ``width``, and so on padding."""
    return torch.from_numpy(np.random.default_rng(seeds).standard_normal((width, count))).T
