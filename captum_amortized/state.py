"""All that a fit produces."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor, nn

from captum_amortized.features.core import Features
from captum_amortized.inference import Scored, predict_features, score_features
from captum_amortized.models.batch import Batch, Targets
from captum_amortized.models.fingerprint import is_half_precision
from captum_amortized.models.lexicon import Lexicon
from captum_amortized.models.oracle import Oracle
from captum_amortized.networks.blueprint import Blueprint
from captum_amortized.report.report import Report
from captum_amortized.schemas.interface import Saved, Schema

_MOVING = threading.Lock()


@dataclass(frozen=True)
class Fingerprint:
    """A model's logits on synthetic probes, and whether it ran in half precision."""

    probes: Saved
    logits: Tensor
    half: bool

    @classmethod
    def take(cls, schema: Schema, oracle: Oracle, sample: Features) -> "Fingerprint | None":
        """Run the model on probes like ``sample``, if such can be saved."""
        if (probes := schema.invent_probes(sample)) is None:
            return None
        logits = oracle.predict(schema.probe_features(probes))
        return cls(probes, logits, is_half_precision(oracle.model.dtype))


@dataclass
class FittedState:
    """A fitted explainer, apart from its method's settings.

    It has a ``lexicon`` if it was given no model, and is a classifier itself. ``error`` is what
    cut its fit short, until ``fit`` has dealt with that.
    """

    schema: Schema
    oracle: Oracle
    blueprint: Blueprint
    fingerprint: Fingerprint | None
    networks: nn.ModuleDict = field(default_factory=nn.ModuleDict)
    report: Report | None = None
    lexicon: Lexicon | None = None
    error: BaseException | None = None

    def score(
        self,
        hook: Callable[[Batch], Tensor],
        features: Features,
        targets: Targets,
        *,
        predict: bool = False,
    ) -> Scored:
        """Run a method's ``score`` hook, with the networks on the model's device."""
        self._follow_model(features)
        return score_features(
            hook, features, targets, self.oracle, self.blueprint.layers, predict=predict
        )

    def predict(self, hook: Callable[[Batch], Tensor], features: Features) -> Tensor:
        """Likewise for a hook that gives the method's own logits."""
        self._follow_model(features)
        return predict_features(hook, features, self.oracle, self.blueprint.layers)

    def _follow_model(self, features: Features) -> None:
        device = self.oracle.model.device_for(features)
        with _MOVING:
            if any(p.device != device for p in islice(self.networks.parameters(), 1)):
                self.networks.to(device)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Fill the networks with weights that were trained elsewhere."""
        try:
            self.networks.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(
                f"The saved weights do not fit this explainer's networks, so its method, settings "
                f"or backbone must differ. {error}"
            ) from None
