"""HardKuma: Bastings, Aziz and Titov, on differentiable binary variables, ACL 2019."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.features import count_for, random_features
from captum_amortized.errors import check_choice, check_number
from captum_amortized.methods.losses import pretraining_phases
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import (
    expected_shares,
    kumaraswamy_masks,
    kumaraswamy_nonzero,
    kumaraswamy_shapes,
)
from captum_amortized.self_explaining import SelfExplaining
from captum_amortized.training import Batch, Phase, Recipe

_FIRST_MULTIPLIER, _SMALLEST_MULTIPLIER, _LARGEST_MULTIPLIER = 0.1, 1e-4, 5.0
_SMALLEST_SHAPE, _LARGEST_SHAPE = 0.02, 100.0
_TINY = 1e-30
# How far, on average, examples may stray from their own ``k``, as a share of it. Without such
# room the constraint is never met, and its multiplier only grows.
_SLACK = 0.1


class Multipliers(nn.Module):
    """Lagrange multipliers, each of which grows while its constraint is violated."""

    values: Tensor
    average: Tensor

    def __init__(self, count: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("values", torch.full((count,), _FIRST_MULTIPLIER))
        self.register_buffer("average", torch.zeros(count))

    def forward(self, violations: Tensor) -> Tensor:
        """Update the multipliers from the violations' moving average, and return the penalty."""
        self.average = (self.average + violations.detach()) / 2
        stepped = self.values * (self.rate * self.average).exp()
        self.values = stepped.clamp(_SMALLEST_MULTIPLIER, _LARGEST_MULTIPLIER)
        return (self.values * violations.relu()).sum()


class HardKuma(SelfExplaining):
    """Selects a rationale with differentiable gates that are often exactly 0 or 1.

    Each gate is a stretched and clipped Kumaraswamy variable. Lagrange multipliers hold the share
    of open gates to ``k``, and limit the share of span boundaries to ``transitions``.

    Scores are the probabilities of being open, and ``explanation.top(k)`` is the rationale.

    Args:
        forward_func: The model to imitate and explain, or ``None`` to learn from labels.
        transitions: The most span boundaries per feature. Lower it to select whole phrases.
        multiplier_rate: The step size of the Lagrange multipliers.
        per_example: Whether each example is held to ``k``. The paper holds only a batch's mean to
            it, so the generator can signal the class by how much it selects.
        **keywords: The keywords of :class:`SelfExplaining`.
    """

    def __init__(
        self,
        forward_func: Any,
        *,
        transitions: float = 1.0,
        multiplier_rate: float = 0.2,
        per_example: bool = True,
        **keywords: Any,
    ) -> None:
        super().__init__(forward_func, **keywords)
        check_choice("per_example", per_example, (True, False))
        self.per_example = per_example
        self.transitions = check_number("transitions", transitions, maximum=1)
        self.multiplier_rate = check_number("multiplier_rate", multiplier_rate)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        generator = factory.generator(2, self._options)
        # The gates start open as often as ``k`` asks.
        share = self.k / factory.n_features if isinstance(self.k, int) else self.k
        shapes = torch.tensor(kumaraswamy_shapes(min(share, 0.9), 2 * _SMALLEST_SHAPE))
        generator.head.bias.data = (shapes - _SMALLEST_SHAPE).expm1().log()
        return {
            "generator": generator,
            "predictor": factory.rationale_predictor(self._options),
            "multipliers": Multipliers(3, self.multiplier_rate),
        }

    def recipe(self) -> Recipe:
        if self._is_pretrained:
            phases = pretraining_phases(self._random_loss, self._loss, ("predictor",), "generator")
            return self._recipe(phases)
        return self._recipe([Phase(self._loss, ("generator", "predictor"), lagging=("generator",))])

    def rank(self, batch: Batch) -> Tensor:
        return kumaraswamy_nonzero(*self._shapes(batch)) * batch.valid

    def _shapes(self, batch: Batch) -> tuple[Tensor, Tensor]:
        shapes = F.softplus(self.networks["generator"](batch)) + _SMALLEST_SHAPE
        a, b = shapes.clamp(max=_LARGEST_SHAPE).unbind(dim=2)
        return a, b

    def _random_loss(self, batch: Batch) -> Tensor:
        predicted = self.networks["predictor"](batch, random_features(batch.valid, self.k))
        return self.outputs.loss(predicted, batch.outputs).mean()

    def _loss(self, batch: Batch) -> Tensor:
        """Return the predictor's loss plus the Lagrangian of the L0 and fused-lasso norms."""
        a, b = self._shapes(batch)
        predicted = self.networks["predictor"](batch, kumaraswamy_masks(a, b, batch.valid))
        opened, edges = expected_shares(kumaraswamy_nonzero(a, b), batch.valid)
        wanted, slack = count_for(self.k, batch.valid) / batch.valid.sum(dim=1), _SLACK
        if not self.per_example:
            opened, wanted, slack = opened.mean(), wanted.mean(), 0
        # Too few open gates are penalised too, in logs, since closed gates have almost no gradient.
        gaps = (opened - wanted, wanted * (wanted / (opened + _TINY)).log())
        sizes = [(x.relu() - slack * wanted).mean() if slack else x for x in gaps]
        violations = torch.stack([*sizes, edges.mean() - self.transitions])
        penalty: Tensor = self.networks["multipliers"](violations)
        return self.outputs.loss(predicted, batch.outputs).mean() + penalty
