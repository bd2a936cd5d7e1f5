"""AIM: Vo et al., "An Additive Instance-wise Approach to Multi-class Model Interpretation"."""

from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.errors import check_choice, check_number
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import relaxed_bernoulli, uniform_masks
from captum_amortized.training import Batch, MaskQueries, Phase, Recipe

_ROUNDS = 2


class AIM(AmortizedAttribution):
    """A local linear classifier for each input, with a weight for every feature and class.

    The explainer gives the weights W, so that softmax(W'z) imitates the model on the input
    masked by z. A selector learns which masks to query the model with. An approximator must
    predict the model's output from the selected features, which makes the selector choose useful
    ones. No ``k`` is needed, and one pass explains all classes. Scores are the slopes of the linear
    classifier's log-odds at the whole input.

    For the paper's objective, pass ``random_share=0, hard_labels=True, intercept=False``.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        alpha: The weight of the approximator's loss.
        beta: The weight of the group norm of W.
        temperature: The temperature of the selector's relaxed masks.
        random_share: The share of the masks that is random rather than the selector's.
        hard_labels: Whether to imitate the model's decisions rather than its probabilities.
        intercept: Whether the linear classifier starts from the model's output on the empty
            input, so that the weights need not represent the model's bias.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "additive"
    is_class_specific = True

    def __init__(
        self,
        forward_func: Any,
        *,
        alpha: float = 0.1,
        beta: float = 1e-3,
        temperature: float = 0.2,
        random_share: float = 0.9,
        hard_labels: bool = False,
        intercept: bool = True,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        check_choice("hard_labels", hard_labels, (True, False))
        check_choice("intercept", intercept, (True, False))
        self.alpha = check_number("alpha", alpha)
        self.beta = check_number("beta", beta)
        self.temperature = check_number("temperature", temperature, positive=True)
        self.random_share = check_number("random_share", random_share, maximum=1)
        self.hard_labels, self.intercept = hard_labels, intercept

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {
            "explainer": factory.scorer(self.outputs.n_classes),
            "selector": factory.scorer(light=True),
            "approximator": factory.predictor(),
        }

    def recipe(self) -> Recipe:
        return Recipe(
            phases=[Phase(self._loss, trains=("explainer", "selector", "approximator"))],
            queries=MaskQueries(self._draw_masks, per_example=4, rounds=_ROUNDS),
            validation_loss=lambda batch: self._imitation(
                batch, self._weights(batch), batch.masks.float()
            ),
        )

    def score(self, batch: Batch) -> Tensor:
        weights = self._weights(batch)
        if not self.outputs.is_exclusive:
            return weights * self.outputs.scale(weights)
        # The slope of a class's log-odds is its weight minus the other classes' weights, averaged
        # by their probabilities.
        logits = weights.sum(dim=1, keepdim=True)
        is_top = F.one_hot(logits.argmax(dim=2), logits.shape[2]).bool()
        p, runners_up = logits.softmax(dim=2), logits.masked_fill(is_top, -torch.inf).softmax(dim=2)
        others = (weights @ p.mT - weights * p) / (1 - p).clamp(min=0.5)
        return weights - torch.where(is_top, weights @ runners_up.mT, others)

    def _weights(self, batch: Batch) -> Tensor:
        weights: Tensor = self.networks["explainer"](batch)
        return weights

    def _selector_logits(self, batch: Batch) -> Tensor:
        logits: Tensor = self.networks["selector"](batch)
        return logits[..., 0]

    def _draw_masks(self, batch: Batch, n: int) -> Tensor:
        """Draw boolean masks, since a black box cannot be queried with relaxed ones."""
        keep = self._selector_logits(batch).sigmoid()
        selected = torch.rand_like(keep[:, None].expand(-1, n, -1)) < keep[:, None]
        # Random masks come in complementary pairs, so a pair is replaced as a whole.
        is_random = torch.rand(len(batch), (n + 1) // 2, 1, device=keep.device) < self.random_share
        is_random = is_random.repeat_interleave(2, dim=1)[:, :n]
        return torch.where(is_random, uniform_masks(batch.valid, n), selected)

    def _imitation(self, batch: Batch, weights: Tensor, masks: Tensor) -> Tensor:
        """Return L1 (Eq. 1): the linear classifier's loss against the model on masked inputs."""
        logits = masks @ weights * self.outputs.scale(weights)
        if self.intercept:
            logits = logits + batch.empty_outputs[:, None]
        return self.outputs.loss(logits, batch.masked_outputs, hard=self.hard_labels).mean()

    def _loss(self, batch: Batch) -> Tensor:
        """Return Eq. 5: L1 + alpha L2 + beta ||W||_2,1."""
        weights, logits = self._weights(batch), self._selector_logits(batch)
        # The cached masks are boolean, so L1 reaches the selector by a straight-through gradient.
        keep = logits.sigmoid()[:, None]
        imitation = self._imitation(batch, weights, batch.masks + (keep - keep.detach()))
        # L2 (Eq. 4): the approximator predicts the model's output from a new relaxed selection.
        predicted = self.networks["approximator"](
            batch, relaxed_bernoulli(logits, batch.valid, self.temperature)
        )
        information = self.outputs.loss(predicted, batch.outputs, hard=self.hard_labels).mean()
        group_norm: Tensor = weights.norm(dim=2).sum(dim=1).mean()
        return imitation + self.alpha * information + self.beta * group_norm
