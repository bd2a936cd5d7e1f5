"""MEED: Liang et al., "Adversarial Infidelity Learning for Model Interpretation", KDD 2020."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.core.features import check_k
from captum_amortized.errors import check_choice, check_number
from captum_amortized.methods.losses import GATED_EFFORT, predict_from
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import check_k_hot, log_shares, relaxed_k_hot
from captum_amortized.training import Batch, Distillation, Phase, Recipe
from captum_amortized.training.teachers import CaptumMethod, Teacher, check_teacher

_N_DIRECTIONS = 128
# Over a whole fit of any length, the prior's weight decays as it does over the paper's 20 epochs.
_PAPERS_EPOCHS = 20
# The weight of a feature that the prior scores 0, as a share of the prior's mean score.
_PRIOR_FLOOR = 0.01


class MEED(AmortizedAttribution):
    """Selects ``k`` features from which the prediction follows, and without which it does not.

    As in :class:`L2X`, an approximator predicts the model's output from the selected features.
    An adversary tries the same from the unselected ones, and the explainer learns to defeat it.

    Scores are selection probabilities, which sum to one. They do not depend on ``target``.
    For the paper's objective, pass ``adversary_weight=1, prior=captum.attr.InputXGradient``.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        k: How many features to select: a count, or a share of each example's.
        temperature: The temperature of the Gumbel-softmax draws. Lower values give harder masks.
        use_output: Whether the explainer sees the model's prediction.
        adversary: The adversary's loss, ``"cross_entropy"`` or ``"wasserstein"``. With ``None``
            there is no adversary.
        adversary_weight: The weight of the adversary's loss.
        prior: A Captum method whose absolute scores guide the selections, less and less as training
            goes on. It takes the same forms as :class:`Distilled`'s teacher, and is not saved.
        prior_options: Keywords for the prior's ``attribute``.
        prior_weight: The weight of a decaying loss that pulls the explainer towards the prior.
        through_model: Whether the frozen model, through its gates, takes the place of the
            approximator and the adversary. This is not in the paper. It needs a differentiable
            model, and each step of training queries it.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "selection"
    is_class_specific = False
    unsaved_keywords = ("prior", "prior_options")

    def __init__(
        self,
        forward_func: Any,
        *,
        k: int | float = 0.2,
        temperature: float = 0.5,
        use_output: bool = True,
        adversary: str | None = "cross_entropy",
        adversary_weight: float = 0.5,
        prior: CaptumMethod | None = None,
        prior_options: Mapping[str, Any] | None = None,
        prior_weight: float = 0.0,
        through_model: bool = False,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        check_choice("use_output", use_output, (True, False))
        check_choice("adversary", adversary, ("cross_entropy", "wasserstein", None))
        if prior is not None:
            check_teacher("prior", prior, prior_options)
        check_choice("through_model", through_model, (True, False))
        self.k, self.through_model = check_k(k), through_model
        self.temperature = check_number("temperature", temperature, positive=True)
        self.adversary_weight = check_number("adversary_weight", adversary_weight)
        self.prior_weight = check_number("prior_weight", prior_weight)
        self.use_output, self.adversary = use_output, adversary
        self.prior, self.prior_options = prior, prior_options

    @property
    def report_k(self) -> int | float:
        return self.k

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        check_k_hot(self.k, factory.n_features)
        explainer = factory.scorer(use_output=self.use_output)
        names = () if self.through_model else self._predictors
        return {"explainer": explainer} | {name: factory.predictor() for name in names}

    def recipe(self) -> Recipe:
        distillation = None
        if self.prior is not None:
            distillation = Distillation(Teacher("prior", self.prior, self.prior_options))
        if self.through_model:
            return Recipe(
                [Phase(self._explainers_loss, trains=("explainer",))],
                distillation=distillation,
                effort=GATED_EFFORT,
                gated_queries=len(self._predictors),
            )
        phases = [
            Phase(self._approximators_loss, trains=self._predictors),
            Phase(self._explainers_loss, trains=("explainer",), lagging=("explainer",)),
        ]
        return Recipe(phases, distillation=distillation)

    def score(self, batch: Batch) -> Tensor:
        return self._log_z(batch).exp()

    @property
    def _predictors(self) -> tuple[str, ...]:
        return ("approximator", "adversary") if self.adversary else ("approximator",)

    def _log_z(self, batch: Batch) -> Tensor:
        return log_shares(self.networks["explainer"](batch)[..., 0], batch.valid)

    def _with_prior(self, batch: Batch, log_z: Tensor) -> Tensor:
        """Return Eq. 12: the geometric mean of explainer (weight m) and prior (weight 1)."""
        if self.prior is None:
            return log_z
        sizes = batch.teacher_scores[:, 0].abs()
        mean = sizes.sum(dim=1, keepdim=True) / batch.valid.sum(dim=1, keepdim=True)
        log_r = (sizes / mean.clamp(min=torch.finfo().tiny) + _PRIOR_FLOOR).log()
        m = _PAPERS_EPOCHS * batch.progress
        return log_shares(torch.lerp(log_z, log_r, 1 / (m + 1)), batch.valid)

    def _approximators_loss(self, batch: Batch) -> Tensor:
        """Return Eq. 7: L_s + L_u."""
        with torch.no_grad():
            guided = self._with_prior(batch, self._log_z(batch))
        return self._selection_loss(batch, guided, for_explainer=False)

    def _explainers_loss(self, batch: Batch) -> Tensor:
        """Return Eq. 8, L_s - L_u, with the warm start's L_e of Eq. 13."""
        log_z = self._log_z(batch)
        guided = self._with_prior(batch, log_z)
        gaps = (guided.detach().exp() - log_z.exp()).abs().sum(dim=1) / batch.valid.sum(dim=1)
        warm_start = gaps.mean() / (_PAPERS_EPOCHS * batch.progress + 1)
        loss = self._selection_loss(batch, guided, for_explainer=True)
        return loss + self.prior_weight * warm_start

    def _selection_loss(self, batch: Batch, log_z: Tensor, *, for_explainer: bool) -> Tensor:
        outputs, wanted = self.outputs, batch.outputs
        selection = relaxed_k_hot(log_z, batch.valid, self.k, self.temperature)
        predict = partial(predict_from, batch, self.networks)
        selected = outputs.loss(predict("approximator", selection), wanted).mean()
        if self.adversary is None:
            return selected
        predicted = predict("adversary", (1 - selection) * batch.valid)
        if self.adversary == "wasserstein":
            points = (outputs.standardized(outputs.probabilities(x)) for x in (predicted, wanted))
            unselected = sliced_wasserstein(*points) * (-1 if for_explainer else 1)
        else:
            # Appendix B.1: a negated cross-entropy is unbounded, so the target is flipped instead.
            target = outputs.opposite(wanted) if for_explainer else wanted
            unselected = outputs.loss(predicted, target).mean()
        return selected + self.adversary_weight * unselected


def sliced_wasserstein(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean distance between two ``(B, C)`` samples sorted along random directions."""
    directions = F.normalize(torch.randn(first.shape[1], _N_DIRECTIONS).to(first), dim=0)
    first, second = ((x @ directions).sort(dim=0).values for x in (first, second))
    return (first - second).abs().mean()
