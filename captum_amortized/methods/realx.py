"""REAL-X: Jethani et al., "Have We Learned to Explain?", AISTATS 2021."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.errors import check_number
from captum_amortized.methods.losses import pretraining_phases
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.interface import masked_mean
from captum_amortized.sampling import bernoulli_masks, bounded, log_probability, rebar_masks
from captum_amortized.training import Batch, Recipe


class REALX(AmortizedAttribution):
    """Selects as many features as each input needs, against a predictor trained on random masks.

    The predictor learns the model's output from masks that keep each feature with probability one
    half, and is then frozen, so the selector cannot encode the prediction in the mask's pattern.
    The selector learns, by REBAR gradients, to keep the predictor accurate with few features.

    Scores are the probabilities of keeping each feature, and the paper selects the ones above one
    half. They do not depend on ``target``. The defaults are the paper's objective.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        sparsity: The paper's lambda: the cost of keeping all of an example's features.
        temperature: The temperature of REBAR's relaxed masks.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "selection"
    is_class_specific = False

    def __init__(
        self,
        forward_func: Any,
        *,
        sparsity: float = 0.3,
        temperature: float = 0.1,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        self.sparsity = check_number("sparsity", sparsity)
        self.temperature = check_number("temperature", temperature, positive=True)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {"explainer": factory.scorer(), "approximator": factory.predictor()}

    def recipe(self) -> Recipe:
        return Recipe(pretraining_phases(self._predictors_loss, self._selectors_loss))

    def score(self, batch: Batch) -> Tensor:
        return self._logits(batch).sigmoid()

    def _logits(self, batch: Batch) -> Tensor:
        return bounded(self.networks["explainer"](batch)[..., 0])

    def _error(self, batch: Batch, keep: Tensor) -> Tensor:
        return self.outputs.loss(self.networks["approximator"](batch, keep), batch.outputs)

    def _predictors_loss(self, batch: Batch) -> Tensor:
        fair = torch.zeros_like(batch.valid, dtype=torch.float)
        return self._error(batch, bernoulli_masks(fair, batch.valid)).mean()

    def _selectors_loss(self, batch: Batch) -> Tensor:
        """Return a loss whose gradient is REBAR's, for the predictor's loss + lambda mean(pi)."""
        logits = self._logits(batch)
        masks = rebar_masks(logits, batch.valid, self.temperature)
        hard, relaxed, conditional = (self._error(batch, keep) for keep in masks)
        policy = (hard - conditional).detach() * log_probability(masks[0], logits, batch.valid)
        kept = masked_mean(logits.sigmoid()[..., None], batch.valid)
        return (policy + relaxed - conditional).mean() + self.sparsity * kept.mean()
