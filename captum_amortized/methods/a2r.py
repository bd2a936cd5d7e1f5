"""A2R: Yu et al., "Understanding Interlocking Dynamics of Cooperative Rationalization", 2021."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.errors import check_count, check_number
from captum_amortized.methods.losses import between, pretraining_phases
from captum_amortized.metrics.agreement import jensen_shannon
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import categorical_masks, log_shares
from captum_amortized.self_explaining import SelfExplaining
from captum_amortized.training import Batch, Phase, Recipe


class A2R(SelfExplaining):
    """Selects a rationale with a soft attention, which avoids interlocking with the predictor.

    Interlocking means that a predictor adapts to a poor rationale, after which the generator has
    no reason to change it. Here the generator gives attention weights. One predictor reads the
    whole input under those weights, and its gradient trains the generator. A second predictor reads
    only the top ``k`` features, the rationale, and makes the prediction. A Jensen-Shannon term
    keeps the two predictions close.

    Scores are the attention weights, or with ``span`` the mean weight of a feature's best span.
    ``explanation.top(k)`` is the rationale. The objective is the paper's.

    Args:
        forward_func: The model to imitate and explain, or ``None`` to learn from labels.
        consistency: The paper's lambda: the weight of the Jensen-Shannon term.
        span: The rationale consists of spans of this many consecutive features. The last span may
            be shorter.
        exploration: The share of examples for which the rationale is random in training.
        **keywords: The keywords of :class:`SelfExplaining`. ``k`` is the sparsity level.
    """

    def __init__(
        self,
        forward_func: Any,
        *,
        consistency: float = 1.0,
        span: int = 1,
        exploration: float = 0.2,
        **keywords: Any,
    ) -> None:
        super().__init__(forward_func, **keywords)
        self.consistency = check_number("consistency", consistency)
        self.span = check_count("span", span)
        self.exploration = check_number("exploration", exploration, maximum=1)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        predictor = factory.rationale_predictor(self._options)
        return {
            "generator": factory.generator(1, self._options),
            "predictor": predictor,
            "soft_head": predictor.new_head(),
        }

    def recipe(self) -> Recipe:
        predictors = ("predictor", "soft_head")
        if self._is_pretrained:
            phases = pretraining_phases(self._random_loss, self._loss, predictors, "generator")
            return self._recipe(phases)
        return self._recipe([Phase(self._loss, ("generator", *predictors))])

    def rank(self, batch: Batch) -> Tensor:
        return span_scores(self._attention(batch), batch.valid, self.span)

    def _attention(self, batch: Batch) -> Tensor:
        return log_shares(self.networks["generator"](batch)[..., 0], batch.valid).exp()

    def _draw(self, batch: Batch, attention: Tensor) -> Tensor:
        """Draw a rationale (Section 4.1): sample one feature if ``k`` is 1, else take the top."""
        if self._draws_one:
            return categorical_masks(attention, batch.valid, self.exploration)
        exploring = torch.rand_like(attention[:, :1]) < self.exploration
        weights = torch.where(exploring, torch.rand_like(attention) * batch.valid, attention)
        return self._top(batch, span_scores(weights, batch.valid, self.span))

    def _loss(self, batch: Batch) -> Tensor:
        return self._loss_under(batch, self._attention(batch))

    def _random_loss(self, batch: Batch) -> Tensor:
        return self._loss_under(batch, self._random_attention(batch))

    def _loss_under(self, batch: Batch, attention: Tensor) -> Tensor:
        """Return Equations 11 and 12 as one loss. No gradient passes through the rationale."""
        predictor: Any = self.networks["predictor"]
        hard = predictor(batch, self._draw(batch, attention.detach()))
        summary = predictor.reader.attend(batch, attention)
        soft = self.outputs.unstandardized(self.networks["soft_head"](summary))
        errors = self.outputs.loss(hard, batch.outputs) + self.outputs.loss(soft, batch.outputs)
        return (
            errors + self.consistency * between(jensen_shannon, self.outputs, hard, soft)
        ).mean()


def span_scores(weights: Tensor, valid: Tensor, span: int) -> Tensor:
    """Score each feature by the highest mean weight of a span of length ``span`` around it."""
    if span == 1:
        return weights
    means = F.avg_pool1d(F.pad(weights * valid, (0, span - 1))[:, None], span, 1)
    # Ignore spans that run past the end, unless the whole input is shorter than one span.
    starts = torch.arange(valid.shape[1], device=valid.device)
    last = (valid.cumsum(dim=1).argmax(dim=1, keepdim=True) + 1 - span).clamp(min=0)
    means = means * (starts <= last)[:, None]
    return F.max_pool1d(F.pad(means, (span - 1, 0)), span, 1)[:, 0] * valid
