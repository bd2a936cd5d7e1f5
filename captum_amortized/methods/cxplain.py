"""CXPlain: Schwab and Karlen, "Causal Explanations for Model Interpretation under Uncertainty"."""

import copy
from collections.abc import Iterator
from typing import Any, Self, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.core.arguments import Inputs
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_count, check_number
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import log_shares
from captum_amortized.training import Batch, Distillation, Phase, Recipe


class CXPlain(AmortizedAttribution):
    """Scores each feature by how much the model's loss rises when that feature alone is removed.

    The loss is measured against the ``labels`` given to ``fit``, as in the paper, or without labels
    against the model's own prediction. Every training example costs one query per feature, so
    group the features if there are many.

    Scores sum to one. They do not depend on ``target``.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        n_models: The number of explainer networks. If there are several, each trains on its own
            bootstrap sample of the same queries. Scores are their mean, and their spread gives
            :meth:`attribute_interval` and :meth:`explain_interval`.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "selection"
    is_class_specific = False
    #: In the copy that computes one end of an interval, that end's quantile.
    _quantile: float | None = None

    def __init__(
        self,
        forward_func: Any,
        *,
        n_models: int = 1,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        self.n_models = check_count("n_models", n_models)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {name: factory.scorer() for name in self._members}

    def recipe(self) -> Recipe:
        return Recipe(
            phases=[Phase(self._loss, trains=self._members)],
            distillation=Distillation(lambda batch, _classes: self._loss_shares(batch)),
            validation_loss=lambda batch: self._divergences(batch).mean(),
        )

    def score(self, batch: Batch) -> Tensor:
        scores = self._log_scores(batch).exp()
        return scores.mean(0) if self._quantile is None else scores.quantile(self._quantile, 0)

    def attribute_interval(
        self, inputs: Inputs, *, confidence: float = 0.9, **keywords: Any
    ) -> tuple[Inputs, Inputs]:
        """Return the low and high ends of each score's interval. Its width is the uncertainty.

        Args:
            inputs: As for :meth:`attribute`.
            confidence: The central share of the networks' scores that the interval spans.
            **keywords: The other arguments of :meth:`attribute`, except ``refine``.
        """
        low, high = self._ends(confidence, keywords)
        return low.attribute(inputs, **keywords), high.attribute(inputs, **keywords)

    def explain_interval(
        self, inputs: Any, *, confidence: float = 0.9, **keywords: Any
    ) -> list[tuple[Explanation, Explanation]]:
        """Return :meth:`attribute_interval` as two explanations of each input: low, then high."""
        ends = self._ends(confidence, keywords)
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs  # They are read twice.
        return list(zip(*(end.explain(inputs, **keywords) for end in ends), strict=True))

    def _ends(self, confidence: float, keywords: dict[str, Any]) -> tuple[Self, Self]:
        confidence = check_number("confidence", confidence, positive=True, maximum=1)
        if self.n_models == 1:
            raise ValueError("An interval needs an ensemble, as in CXPlain(model, n_models=10).")
        if keywords.get("refine"):
            raise ValueError("refine reorders the scores, which would then bound no interval.")
        low, high = copy.copy(self), copy.copy(self)
        low._quantile, high._quantile = (1 - confidence) / 2, (1 + confidence) / 2
        return low, high

    @property
    def _members(self) -> tuple[str, ...]:
        return ("explainer", *(f"explainer_{i}" for i in range(1, self.n_models)))

    def _log_scores(self, batch: Batch) -> Tensor:
        """Return each network's ``(B, d)`` scores in logs."""
        logits = torch.stack([self.networks[name](batch)[..., 0] for name in self._members])
        return log_shares(logits, batch.valid)

    def _loss_shares(self, batch: Batch) -> Tensor:
        """Return Omega: the rises in loss as shares of their sum, or equal shares if none rises."""
        outputs = self.outputs
        truth = batch.outputs if batch.labels is None else outputs.from_labels(batch.labels)
        # A confident model's losses are too small for single precision.
        logits = torch.cat([batch.outputs[:, None], batch.ablated_outputs], dim=1).cpu().double()
        losses = outputs.loss(logits, truth[:, None].cpu().double().expand_as(logits), hard=True)
        rises = (losses[:, 1:] - losses[:, :1]).clamp(min=torch.finfo(losses.dtype).tiny)
        rises = rises * batch.valid.cpu()
        return (rises / rises.sum(dim=1, keepdim=True)).float().to(batch.valid.device)

    def _divergences(self, batch: Batch) -> Tensor:
        """Return the causal loss, KL(Omega || scores), for each network and example."""
        omega = batch.teacher_scores[:, 0]
        return (omega.xlogy(omega) - omega * self._log_scores(batch)).sum(dim=2)

    def _loss(self, batch: Batch) -> Tensor:
        divergences = self._divergences(batch)
        if self.n_models == 1:
            return divergences.mean()
        return (divergences * bootstrap_counts(batch.rows, self.n_models).to(divergences)).mean()


def bootstrap_counts(rows: Tensor, n_samples: int) -> Tensor:
    """Return how often each of ``n_samples`` bootstrap samples holds each of ``(B,)`` examples.

    This is the Poisson bootstrap. An example's counts depend on its index alone, so they are the
    same in every epoch.
    """
    counts = [np.random.default_rng(row).poisson(size=n_samples) for row in rows.tolist()]
    return torch.from_numpy(np.stack(counts, axis=1))
