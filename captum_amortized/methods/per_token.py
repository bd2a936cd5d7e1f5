"""FastAblation for an output that is a sum over tokens, such as an answer's log-probability.

Every query then gives a target for each token, and every token gets scores of its own.
"""

import numpy as np
import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.core.per_token import TokenEstimates, TokenStates
from captum_amortized.core.ranking import top_features
from captum_amortized.core.surrogate import ValueFunction
from captum_amortized.networks import NetworkFactory
from captum_amortized.training import Batch, MaskQueries, Phase, Recipe

_N_HALVES = 16
_MOST_ESTIMATES = 2**18
# Errors beyond this many nats count less and less, or a few tokens would drown the small effects.
_SMALL_ERROR = 0.3


class PerTokenSurrogate:
    """The four hooks of ``method``, which holds all the state."""

    def __init__(self, method: AmortizedAttribution) -> None:
        self._method = method

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {"tokens": factory.token_surrogate()}

    def recipe(self) -> Recipe:
        return Recipe(
            phases=[Phase(self._loss, trains=("tokens",))],
            queries=MaskQueries(draw_masks, per_example=6),
            validation_loss=self._loss,
            learning_rate=1e-2,
            effort=2.0,
            windows=True,
        )

    def score(self, batch: Batch) -> Tensor:
        """Return the mean of two estimated effects: given all other features, and random halves.

        The scores of the single tokens are left in ``batch.token_estimates``.
        """
        value, valid = self._value(batch), batch.valid
        width, device = valid.shape[1], valid.device
        # A feature's draws do not depend on the width, so padding does not change its score.
        draws = np.random.default_rng(0).random((width, _N_HALVES // 2))
        halves = torch.from_numpy(draws < 0.5).T.to(device)
        # Row 0 leaves a subset as it is, and each further row switches one feature.
        switches = torch.eye(width + 1, dtype=torch.bool, device=device)[:, 1:]
        parts = switches.split(max(_MOST_ESTIMATES // batch.states[:, 0, :, 0].numel(), 1))

        def effects(kept: Tensor) -> Tensor:
            values = torch.cat([value((kept ^ part)[None, None]) for part in parts], dim=2)
            return (values[..., :1] - values[..., 1:]) * torch.where(kept, 1, -1)

        given_half = sum(map(effects, torch.cat([halves, ~halves]))) / _N_HALVES
        given_all = effects(torch.ones_like(halves[0]))
        batch.token_estimates = TokenEstimates((given_all + given_half) / 2, value)
        return batch.token_estimates.scores.sum(dim=1)

    def surrogate(self, batch: Batch) -> ValueFunction:
        """Return a function from masks to the sum of the tokens' estimates."""
        value = self._value(batch)
        return lambda keep: value(keep[:, None]).sum(dim=1)

    def _value(self, batch: Batch) -> ValueFunction:
        """Return a function from masks to each token's estimated log-probability."""
        states = TokenStates.of(batch.states, batch.valid)
        value: ValueFunction = self._method.networks["tokens"](states)
        return value

    def _loss(self, batch: Batch) -> Tensor:
        """Return the Cauchy loss of each token's log-probability, over the batch's queries."""
        predicted = self._value(batch)(batch.masks[:, None])
        errors = predicted - batch.masked_tokens.mT[:, : predicted.shape[1]]
        return _SMALL_ERROR * (errors / _SMALL_ERROR).square().log1p().mean()


def draw_masks(batch: Batch, n: int) -> Tensor:
    """Draw complementary pairs of subsets. Halves are the most common, but every size occurs."""
    valid = batch.valid[:, None].expand(-1, (n + 1) // 2, -1)
    shares = torch.rand(*valid.shape[:2], 2, device=valid.device).mean(dim=2)
    counts = 1 + (shares * (valid.sum(dim=2) - 1)).floor()
    kept = top_features(torch.rand(valid.shape, device=valid.device), valid, counts)
    return torch.stack([kept, valid & ~kept], dim=2).flatten(1, 2)[:, :n]
