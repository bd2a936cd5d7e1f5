"""INVASE: Yoon et al., "Instance-wise Variable Selection using Neural Networks", ICLR 2019."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.errors import check_count, check_number
from captum_amortized.methods.policy import mean_of_others
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.interface import masked_mean
from captum_amortized.sampling import bernoulli_masks, bounded, log_probability
from captum_amortized.training import Batch, Phase, Recipe


class INVASE(AmortizedAttribution):
    """As many features as each input needs, chosen by an actor and judged by a critic.

    The actor keeps each feature with a probability of its own. It is rewarded when a critic
    predicts the model's output from those features as well as a baseline does from all of them.
    Actor and critic train together, so they can hide the prediction in the mask; :class:`REALX`
    cannot.

    Scores are those probabilities, and the paper selects the ones above one half. ``target``
    cannot change them. The paper's original is ``n_draws=1``.

    Args:
        forward_func: As for :class:`AmortizedAttribution`.
        tokenizer: Likewise.
        backbone: Likewise.
        output: Likewise.
        sparsity: The paper's lambda: the cost of keeping all of an example's features.
        n_draws: Masks for each example and update. With several, each is judged against the
            others, which leaves the gradient's mean as it is and lowers its noise.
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
        sparsity: float = 0.1,
        n_draws: int = 4,
    ) -> None:
        super().__init__(forward_func, tokenizer=tokenizer, backbone=backbone, output=output)
        self.sparsity = check_number("sparsity", sparsity)
        self.n_draws = check_count("n_draws", n_draws)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {"actor": factory.scorer()} | {name: factory.predictor() for name in self._judges}

    def recipe(self) -> Recipe:
        return Recipe(
            [Phase(self._judges_loss, self._judges), Phase(self._actors_loss, trains=("actor",))]
        )

    def score(self, batch: Batch) -> Tensor:
        return self._logits(batch).sigmoid()

    @property
    def _judges(self) -> tuple[str, ...]:
        return ("critic", "baseline") if self.n_draws == 1 else ("critic",)

    def _logits(self, batch: Batch) -> Tensor:
        return bounded(self.networks["actor"](batch)[..., 0])

    def _error(self, judge: str, batch: Batch, keep: Tensor) -> Tensor:
        return self.outputs.loss(self.networks[judge](batch, keep), batch.outputs)

    def _judges_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            keep = bernoulli_masks(self._logits(batch), batch.valid)
        loss = self._error("critic", batch, keep).mean()
        if self.n_draws == 1:
            loss = loss + self._error("baseline", batch, batch.valid).mean()
        return loss

    def _actors_loss(self, batch: Batch) -> Tensor:
        """The policy gradient, -(baseline's loss - critic's) log P(s), plus lambda mean(pi)."""
        logits, n = self._logits(batch), self.n_draws
        with torch.no_grad():
            masks = torch.stack([bernoulli_masks(logits, batch.valid) for _ in range(n)])
            errors = torch.stack([self._error("critic", batch, keep) for keep in masks])
            expected = (
                self._error("baseline", batch, batch.valid) if n == 1 else mean_of_others(errors)
            )
        policy = -((expected - errors) * log_probability(masks, logits, batch.valid)).mean()
        return policy + self.sparsity * masked_mean(logits.sigmoid()[..., None], batch.valid).mean()
