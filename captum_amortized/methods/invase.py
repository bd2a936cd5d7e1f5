"""INVASE: Yoon et al., "Instance-wise Variable Selection using Neural Networks", ICLR 2019."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.errors import check_choice, check_count, check_number
from captum_amortized.methods.losses import mean_of_others, pretraining_phases
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.interface import masked_mean
from captum_amortized.sampling import bernoulli_masks, bounded, log_probability
from captum_amortized.training import Batch, Phase, Recipe


class INVASE(AmortizedAttribution):
    """Selects as many features as each input needs, with an actor and a critic.

    The actor keeps each feature with its own probability. It is rewarded when the critic predicts
    the model's output from the kept features as well as a baseline network does from all of them.

    Scores are the actor's probabilities, and the paper selects the features above one half. They do
    not depend on ``target``. For the paper's objective, pass ``n_draws=1, debias=None``.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        sparsity: The paper's lambda: the cost of keeping all of an example's features.
        n_draws: The number of masks per example and update. With several, each mask's baseline is
            the mean loss of the others, which lowers the gradient's variance without bias.
        debias: ``"pretraining"`` trains the critic first, on random masks of every size, and then
            freezes it. With ``None`` actor and critic train together, so the actor can encode the
            prediction in the mask's pattern.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "selection"
    is_class_specific = False

    def __init__(
        self,
        forward_func: Any,
        *,
        sparsity: float = 0.1,
        n_draws: int = 4,
        debias: str | None = "pretraining",
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        check_choice("debias", debias, (None, "pretraining"))
        self.debias = debias
        self.sparsity = check_number("sparsity", sparsity)
        self.n_draws = check_count("n_draws", n_draws)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return {"actor": factory.scorer()} | {
            name: factory.predictor() for name in self._predictors
        }

    def recipe(self) -> Recipe:
        predictors = self._predictors
        if self.debias:
            return Recipe(
                pretraining_phases(self._random_loss, self._actors_loss, predictors, "actor")
            )
        return Recipe([Phase(self._joint_loss, predictors), Phase(self._actors_loss, ("actor",))])

    def score(self, batch: Batch) -> Tensor:
        return self._logits(batch).sigmoid()

    @property
    def _predictors(self) -> tuple[str, ...]:
        return ("critic", "baseline") if self.n_draws == 1 else ("critic",)

    def _logits(self, batch: Batch) -> Tensor:
        return bounded(self.networks["actor"](batch)[..., 0])

    def _error(self, predictor: str, batch: Batch, keep: Tensor) -> Tensor:
        return self.outputs.loss(self.networks[predictor](batch, keep), batch.outputs)

    def _random_loss(self, batch: Batch) -> Tensor:
        draws = torch.rand_like(batch.valid, dtype=torch.float)
        return self._predictors_loss(batch, (draws < torch.rand_like(draws[:, :1])) & batch.valid)

    def _joint_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            keep = bernoulli_masks(self._logits(batch), batch.valid)
        return self._predictors_loss(batch, keep)

    def _predictors_loss(self, batch: Batch, keep: Tensor) -> Tensor:
        loss = self._error("critic", batch, keep).mean()
        if self.n_draws == 1:
            loss = loss + self._error("baseline", batch, batch.valid).mean()
        return loss

    def _actors_loss(self, batch: Batch) -> Tensor:
        """Return the policy loss, -(baseline's loss - critic's) log P(s), plus lambda mean(pi)."""
        logits, n = self._logits(batch), self.n_draws
        with torch.no_grad():
            masks = torch.stack([bernoulli_masks(logits, batch.valid) for _ in range(n)])
            errors = torch.stack([self._error("critic", batch, keep) for keep in masks])
            expected = (
                self._error("baseline", batch, batch.valid) if n == 1 else mean_of_others(errors)
            )
        policy = -((expected - errors) * log_probability(masks, logits, batch.valid)).mean()
        return policy + self.sparsity * masked_mean(logits.sigmoid()[..., None], batch.valid).mean()
