"""REAL-X: Jethani et al., "Have We Learned to Explain?", AISTATS 2021."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.errors import check_number
from captum_amortized.methods.shortcuts import pretraining_phases
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.interface import masked_mean
from captum_amortized.sampling import bernoulli_masks, bounded, log_probability, rebar_masks
from captum_amortized.training import Batch, Recipe


class REALX(AmortizedAttribution):
    """As many features as each input needs, judged by a predictor that knows no code.

    The predictor learns the model's output from masks of fair coin flips, and is then frozen.
    The selector learns to satisfy it with few features, by REBAR gradients.

    Scores are the probabilities of keeping each feature, and the paper selects the ones above one
    half. ``target`` cannot change them. The defaults are the paper's objective.

    Args:
        forward_func: As for :class:`AmortizedAttribution`.
        tokenizer: Likewise.
        backbone: Likewise.
        output: Likewise.
        sparsity: The paper's lambda: the cost of keeping all of an example's features.
        temperature: Of REBAR's relaxed masks.
    """

    score_kind = "selection"
    is_class_specific = False

    def __init__(
        self,
        forward_func: Any,
        *,
        tokenizer: Any = None,
        backbone: str | Sequence[str] | nn.Module | None = None,
        output: str | None = None,
        sparsity: float = 0.3,
        temperature: float = 0.1,
    ) -> None:
        super().__init__(forward_func, tokenizer=tokenizer, backbone=backbone, output=output)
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
        """Its gradient is REBAR's estimate for the predictor's expected loss + lambda mean(pi)."""
        logits = self._logits(batch)
        masks = rebar_masks(logits, batch.valid, self.temperature)
        hard, relaxed, conditional = (self._error(batch, keep) for keep in masks)
        policy = (hard - conditional).detach() * log_probability(masks[0], logits, batch.valid)
        kept = masked_mean(logits.sigmoid()[..., None], batch.valid)
        return (policy + relaxed - conditional).mean() + self.sparsity * kept.mean()
