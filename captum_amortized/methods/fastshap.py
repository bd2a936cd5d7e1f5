"""FastSHAP: Jethani et al., "FastSHAP: Real-Time Shapley Value Estimation", ICLR 2022."""

from typing import Any, Unpack

from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.errors import check_number
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import shapley_masks
from captum_amortized.training import Batch, MaskQueries, Phase, Recipe


class FastSHAP(AmortizedAttribution):
    """Estimates Shapley values for every class, in one pass of a network.

    The network minimises the weighted least squares that KernelShap solves anew for each input.
    A coalition's value is the model's own output, in log-odds, with the other features removed.
    No surrogate model is used. An input's scores sum to the log-odds of the whole input minus
    those of the empty one.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        efficiency_penalty: The weight of the squared amount by which the network's values miss
            that sum before they are normalised. Shapley values minimise the loss at any weight.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.

    Example:
        >>> import torch
        >>> from captum_amortized import FastSHAP
        >>> def model(x):  # The two factors of a product share its effect equally.
        ...     return 4 * x[:, 0] * x[:, 1] + x[:, 2]
        >>> explainer = FastSHAP(model, output="regression")
        >>> explainer = explainer.fit(torch.rand(1000, 3) + 0.5, epochs=5, show_progress=False)
        >>> explainer.attribute(torch.ones(1, 3)).round()
        tensor([[2., 2., 1.]])
    """

    score_kind = "additive"
    is_class_specific = True

    def __init__(
        self,
        forward_func: Any,
        *,
        efficiency_penalty: float = 0.1,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        self.efficiency_penalty = check_number("efficiency_penalty", efficiency_penalty)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {"explainer": factory.scorer(self.outputs.n_classes, use_output=True)}

    def recipe(self) -> Recipe:
        return Recipe(
            phases=[Phase(self._loss, trains=("explainer",))],
            queries=MaskQueries(lambda batch, n: shapley_masks(batch.valid, n), per_example=4),
            validation_loss=lambda batch: self._kernel_error(
                batch, self._values_and_gap(batch, batch.valid)[0]
            ),
        )

    def score(self, batch: Batch) -> Tensor:
        return self._values_and_gap(batch, batch.removable)[0]

    def _values_and_gap(self, batch: Batch, players: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values after additive efficient normalisation, and the gap that it closed."""
        values: Tensor = self.networks["explainer"](batch) * players[..., None]
        values = values * self.outputs.scale(values)
        if self.outputs.is_exclusive and self.outputs.n_classes == 2:
            values = values - values.flip(2)  # The two classes' values are each other's negative.
        gap = self._gain(batch, batch.outputs[:, None]) - values.sum(dim=1, keepdim=True)
        shares = players / players.sum(dim=1, keepdim=True).clamp(min=1)
        return values + shares[..., None] * gap, gap

    def _gain(self, batch: Batch, logits: Tensor) -> Tensor:
        """Return v(S) - v({}) for ``(B, m, C)`` logits."""
        return self.outputs.log_odds(logits) - self.outputs.log_odds(batch.empty_outputs)[:, None]

    def _kernel_error(self, batch: Batch, values: Tensor) -> Tensor:
        """Return the mean of (v(S) - v({}) - sum of the values in S)^2 over the queried S."""
        residuals = self._gain(batch, batch.masked_outputs) - batch.masks.float() @ values
        return (residuals / self.outputs.scale(residuals)).square().mean()

    def _loss(self, batch: Batch) -> Tensor:
        values, gap = self._values_and_gap(batch, batch.valid)
        inefficiency = (gap / self.outputs.scale(gap)).square().mean()
        return self._kernel_error(batch, values) + self.efficiency_penalty * inefficiency
