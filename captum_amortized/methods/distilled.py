"""Any Captum method, amortized: Covert et al., "Stochastic Amortization", NeurIPS 2024."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from captum.attr import ShapleyValueSampling
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.networks import NetworkFactory
from captum_amortized.training import Batch, Distillation, Phase, Recipe
from captum_amortized.training.teachers import CaptumMethod, Teacher, check_teacher


class Distilled(AmortizedAttribution):
    """Approximates the scores of a Captum method, the teacher, for the cost of one prediction.

    A network is fitted to the teacher's scores by least squares. The teacher may be cheap and
    noisy, because the noise averages out over the examples and the network learns the teacher's
    expected scores. Scores are in the teacher's units.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        teacher: A Captum class, such as ``Lime`` or ``IntegratedGradients``, or a function from a
            forward function to an instance. Both explain the target's log-odds. You can also pass
            an instance that you built on the same model, which explains whatever its own forward
            function returns. The teacher is not saved.
        teacher_options: Keywords for the teacher's ``attribute``. By default the teacher takes few
            samples or steps, so that the budget covers many examples.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "additive"
    is_class_specific = True
    unsaved_keywords = ("teacher", "teacher_options")

    def __init__(
        self,
        forward_func: Any,
        *,
        teacher: CaptumMethod = ShapleyValueSampling,
        teacher_options: Mapping[str, Any] | None = None,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        check_teacher("teacher", teacher, teacher_options)
        self.teacher, self.teacher_options = teacher, teacher_options

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        explainer = factory.scorer(self.outputs.n_classes)
        explainer.register_buffer("unit", torch.ones(()))
        return {"explainer": explainer}

    def recipe(self) -> Recipe:
        teacher = Teacher("teacher", self.teacher, self.teacher_options)
        return Recipe(
            phases=[Phase(self._loss, trains=("explainer",))],
            distillation=Distillation(teacher, every_class=True, review=self._set_unit),
            validation_loss=self._loss,
        )

    def score(self, batch: Batch) -> Tensor:
        scores: Tensor = self.networks["explainer"](batch)
        return scores * self._unit * self.outputs.scale(scores)

    @property
    def _unit(self) -> Tensor:
        return self.networks["explainer"].get_buffer("unit")

    def _scales(self, classes: Tensor) -> Tensor:
        scales = torch.tensor(self.outputs.scales, device=classes.device)
        return scales.expand(self.outputs.n_classes)[classes]

    def _set_unit(self, scores: Tensor, classes: Tensor) -> None:
        """Set one scale for all scores. A scale per example would bias the learned mean."""
        scaled = (scores / self._scales(classes)).cpu().double()
        self._unit.fill_(float(scaled.square().mean().sqrt()))

    def _loss(self, batch: Batch) -> Tensor:
        """Return the mean squared error over features, for the classes the teacher explained."""
        found = (
            self.score(batch).transpose(1, 2).take_along_dim(batch.teacher_classes[..., None], 1)
        )
        units = self._unit * self._scales(batch.teacher_classes)[..., None]
        errors = ((found - batch.teacher_scores) / units).square().mean(dim=1)
        return errors[batch.valid].mean()
