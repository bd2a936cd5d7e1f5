"""FastSHAP: Jethani et al., "FastSHAP: Real-Time Shapley Value Estimation", ICLR 2022."""

from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import shapley_masks
from captum_amortized.training import Batch, MaskQueries, Phase, Recipe


class FastSHAP(AmortizedAttribution):
    """Shapley values for every class, from one pass of a network.

    The network minimises the weighted least squares that KernelShap solves anew for each input.
    A coalition's value is the model's own output, in log-odds, with the other features removed;
    no surrogate stands in for it. An input's scores sum to the log-odds of the whole input less
    those of the empty one.

    The arguments are those of :class:`AmortizedAttribution`.
    """

    score_kind = "additive"
    is_class_specific = True

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {"explainer": factory.scorer(self.outputs.n_classes, use_output=True)}

    def recipe(self) -> Recipe:
        return Recipe(
            phases=[Phase(self._loss, trains=("explainer",))],
            queries=MaskQueries(lambda batch, n: shapley_masks(batch.valid, n)),
            validation_loss=self._loss,
        )

    def score(self, batch: Batch) -> Tensor:
        values: Tensor = self.networks["explainer"](batch) * self.outputs.scale
        if self.outputs.is_exclusive and self.outputs.n_classes == 2:
            values = values - values.flip(2)  # What speaks for one class speaks against the other.
        # Additive efficient normalisation: share out evenly what the values fail to add up to.
        gap = self._gain(batch.outputs[:, None], batch) - values.sum(dim=1, keepdim=True)
        shares = batch.valid / batch.valid.sum(dim=1, keepdim=True).clamp(min=1)
        return values + shares[..., None] * gap

    def _gain(self, logits: Tensor, batch: Batch) -> Tensor:
        """v(S) - v({}) for ``(B, m, C)`` logits."""
        return self.outputs.log_odds(logits) - self.outputs.log_odds(batch.empty_outputs)[:, None]

    def _loss(self, batch: Batch) -> Tensor:
        """The mean of (v(S) - v({}) - sum of the values in S)^2, with S from the Shapley kernel."""
        explained = batch.masks.float() @ self.score(batch)
        residuals = self._gain(batch.masked_outputs, batch) - explained
        return (residuals / self.outputs.scale).square().mean()
