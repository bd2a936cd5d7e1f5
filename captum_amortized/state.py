"""All that a fit produces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor, nn

from captum_amortized.features.core import Features
from captum_amortized.inference import Scored, Targets, score_features
from captum_amortized.models.batch import Batch
from captum_amortized.models.oracle import Oracle
from captum_amortized.networks.blueprint import Blueprint
from captum_amortized.report.report import Report
from captum_amortized.schemas.interface import Saved, Schema


@dataclass(frozen=True)
class Fingerprint:
    """A model's logits on synthetic probes, and whether it ran in half precision."""

    probes: Saved
    logits: Tensor
    half: bool


@dataclass
class FittedState:
    """A fitted explainer, apart from its method's settings."""

    schema: Schema
    oracle: Oracle
    blueprint: Blueprint
    fingerprint: Fingerprint | None
    networks: nn.ModuleDict = field(default_factory=nn.ModuleDict)
    report: Report | None = None

    def score(
        self,
        hook: Callable[[Batch], Tensor],
        features: Features,
        targets: Targets,
        *,
        predict: bool = False,
    ) -> Scored:
        """Run a method's ``score`` hook, with the networks on the model's device."""
        device = self.oracle.model.device_for(features)
        if any(p.device != device for p in islice(self.networks.parameters(), 1)):
            self.networks.to(device)
        return score_features(
            hook, features, targets, self.oracle, self.blueprint.layers, predict=predict
        )

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Fill the networks with weights that were trained elsewhere."""
        try:
            self.networks.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(
                f"The saved weights do not fit this explainer's networks, so its method, settings "
                f"or backbone must differ. {error}"
            ) from None
