"""RNP: Lei, Barzilay and Jaakkola, "Rationalizing Neural Predictions", EMNLP 2016."""

import copy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from captum_amortized.core.features import count_for, random_features
from captum_amortized.errors import check_choice, check_count, check_number
from captum_amortized.methods.losses import mean_of_others, pretraining_phases
from captum_amortized.networks import NetworkFactory, Scorer
from captum_amortized.sampling import (
    bernoulli_masks,
    bounded,
    categorical_masks,
    expected_shares,
    explored,
    log_probability,
    log_shares,
)
from captum_amortized.self_explaining import SelfExplaining
from captum_amortized.training import Batch, Phase, Recipe

# The share of a fit for which an introspective generator's classifier trains.
_CLASSIFIER_SHARE = 0.5


class RNP(SelfExplaining):
    """A generator samples a rationale, and a predictor reads only that rationale.

    The generator learns by policy gradients. The predictor can adapt to a poor rationale, which the
    generator then keeps; :class:`A2R` avoids this. With ``k=1`` the generator draws exactly one
    feature, and otherwise it draws each feature independently. With a Hugging Face backbone and
    ``finetune=True`` this is BERT-RNP.

    Scores are the probabilities of being drawn, and ``explanation.top(k)`` is the rationale.

    Args:
        forward_func: The model to imitate and explain, or ``None`` to learn from labels.
        sparsity: The weight of the penalty for drawing more or fewer features than ``k``.
        continuity: The weight of the penalty on span boundaries. Raise it to select whole phrases.
        exploration: The weight of the uniform distribution that is mixed into the generator's.
        n_draws: The number of rationales per example and update. With several, each one's baseline
            is the mean cost of the others, which adds no bias. The paper uses one.
        **keywords: The keywords of :class:`SelfExplaining`.
    """

    _players: tuple[str, ...] = ("predictor",)

    def __init__(
        self,
        forward_func: Any,
        *,
        sparsity: float = 1.0,
        continuity: float = 0.0,
        exploration: float = 0.2,
        n_draws: int = 2,
        **keywords: Any,
    ) -> None:
        super().__init__(forward_func, **keywords)
        self.sparsity = check_number("sparsity", sparsity)
        self.continuity = check_number("continuity", continuity)
        self.exploration = check_number("exploration", exploration, maximum=1)
        self.n_draws = check_count("n_draws", n_draws)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        players = {name: factory.rationale_predictor(self._options) for name in self._players}
        return {"generator": factory.generator(1, self._options), **players}

    def recipe(self) -> Recipe:
        if self._is_pretrained:
            phases = pretraining_phases(self._random_loss, self._loss, self._players, "generator")
            return self._recipe(phases)
        return self._recipe(
            [Phase(self._loss, ("generator", *self._players), lagging=("generator",))]
        )

    def rank(self, batch: Batch) -> Tensor:
        return self._probabilities(batch)

    def _share(self, batch: Batch) -> Tensor:
        """Return ``k`` as a ``(B, 1)`` share of the features, strictly between 0 and 1."""
        available = batch.valid.sum(dim=1).clamp(min=1)
        return (count_for(self.k, batch.valid) / available).clamp(1e-3, 0.99)[:, None]

    def _logits(self, batch: Batch) -> Tensor:
        return bounded(self.networks["generator"](batch)[..., 0])

    def _probabilities(self, batch: Batch) -> Tensor:
        logits = self._logits(batch)
        if self._draws_one:
            return log_shares(logits, batch.valid).exp()
        return (logits + self._share(batch).logit()).sigmoid() * batch.valid

    def _draw(self, batch: Batch, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a rationale, and return it with its log-probability."""
        if self._draws_one:
            keep = categorical_masks(probabilities, batch.valid, self.exploration)
            mixed = explored(probabilities, batch.valid, self.exploration)
            return keep, (mixed * keep).sum(dim=1).log()
        logits = probabilities.lerp(self._share(batch), self.exploration).logit(1e-6)
        keep = bernoulli_masks(logits, batch.valid)
        return keep, log_probability(keep, logits, batch.valid)

    def _error(self, player: str, batch: Batch, keep: Tensor) -> Tensor:
        return self.outputs.loss(self.networks[player](batch, keep), batch.outputs)

    def _loss_and_cost(self, batch: Batch, keep: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each example, the predictors' loss and the generator's cost."""
        error = self._error("predictor", batch, keep)
        return error, error

    def _random_loss(self, batch: Batch) -> Tensor:
        return self._loss_and_cost(batch, random_features(batch.valid, self.k))[0].mean()

    def _loss(self, batch: Batch) -> Tensor:
        """Return the sum of the predictors' loss, the policy loss and the expected penalties."""
        probabilities, n = self._probabilities(batch), self.n_draws
        draws = [self._draw(batch, probabilities) for _ in range(n)]
        results = [self._loss_and_cost(batch, keep) for keep, _ in draws]
        errors, costs = (torch.stack(part) for part in zip(*results, strict=True))
        advantages = costs if n == 1 else costs - mean_of_others(costs)
        policy = advantages.detach() * torch.stack([log_p for _, log_p in draws])
        loss = (errors + policy).mean()
        if self._draws_one:
            return loss
        drawn, edges = expected_shares(probabilities, batch.valid)
        distance = (drawn - self._share(batch)[:, 0]).abs()
        return loss + (self.sparsity * distance + self.continuity * edges).mean()


class ThreePlayer(RNP):
    """:class:`RNP` with a third network, which predicts from the features outside the rationale.

    The generator is penalised when that complement predictor's loss comes within ``margin`` of the
    main predictor's, so it learns to include all the evidence.

    Args:
        forward_func: The model to imitate and explain, or ``None`` to learn from labels.
        complement: The weight of that penalty.
        margin: By how much the complement predictor's loss should exceed the main predictor's.
        introspective: Whether the generator reads a prediction of the class, so that it can select
            the evidence for that class. Without a model, a classifier is trained to give it.
        **keywords: The keywords of :class:`RNP`.
    """

    _players = ("predictor", "complement")

    def __init__(
        self,
        forward_func: Any,
        *,
        complement: float = 1.0,
        margin: float = 0.5,
        introspective: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(forward_func, **keywords)
        check_choice("introspective", introspective, (True, False))
        self.complement = check_number("complement", complement)
        self.margin = check_number("margin", margin)
        self.introspective = introspective

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        networks = super().build_networks(factory)
        if self.introspective:
            backbone = cast(Scorer, networks["generator"]).backbone
            networks["generator"] = Scorer(backbone, 1, self.outputs, use_output=True)
        if self._has_classifier:
            networks["classifier"] = factory.rationale_predictor(self._options)
        return networks

    def recipe(self) -> Recipe:
        recipe = super().recipe()
        if not self._has_classifier:
            return recipe
        classifying = Phase(self._classifier_loss, ("classifier",), span=(0, _CLASSIFIER_SHARE))
        return replace(recipe, phases=[classifying, *recipe.phases])

    @property
    def _has_classifier(self) -> bool:
        return self.introspective and self._has_no_model

    def _logits(self, batch: Batch) -> Tensor:
        if self._has_classifier:  # ``batch.outputs`` holds the labels, which it must not read.
            batch = copy.copy(batch)
            with torch.no_grad():
                batch.outputs = self.networks["classifier"](batch, batch.valid)
        return super()._logits(batch)

    def _classifier_loss(self, batch: Batch) -> Tensor:
        return self._error("classifier", batch, batch.valid).mean()

    def _loss_and_cost(self, batch: Batch, keep: Tensor) -> tuple[Tensor, Tensor]:
        """Return L_p + L_c, and the generator's cost, L_p + lambda max(L_p - L_c + h, 0)."""
        selected = self._error("predictor", batch, keep)
        left = self._error("complement", batch, ~keep & batch.valid)
        return selected + left, selected + self.complement * (selected - left + self.margin).relu()
