"""What a fit starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from captum_amortized.features.core import Features
from captum_amortized.models.batch import Batch
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.lexicon import Lexicon
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.networks.blueprint import BackboneChoice, Blueprint
from captum_amortized.schemas.interface import Corpus, Saved, Schema, checksum
from captum_amortized.state import FittedState
from captum_amortized.team import Team
from captum_amortized.training.randomness import reseed
from captum_amortized.training.recipe import Recipe


class Method(Protocol):
    """What a fit needs from an explainer."""

    backbone: BackboneChoice
    output: str | None
    _state: FittedState | None

    @property
    def report_k(self) -> int | float: ...

    def get_name(self) -> str: ...

    def recipe(self) -> Recipe: ...

    def score(self, batch: Batch) -> Tensor: ...

    def _adopt(self, state: FittedState) -> None: ...


@dataclass(frozen=True)
class Start:
    """An earlier explainer to start from."""

    blueprint: Blueprint
    outputs: OutputSpace
    weights: Mapping[str, Tensor]
    lexicon: Lexicon | None
    schema: Saved

    @classmethod
    def of(cls, state: FittedState) -> "Start":
        """A fitted state as it now stands."""
        weights, schema = state.networks.state_dict(), state.schema.save()
        return cls(state.blueprint, state.oracle.outputs, weights, state.lexicon, schema)


@dataclass(frozen=True)
class Material:
    """What the user gave ``fit`` to work with."""

    model: ExplainedModel
    schema: Schema
    corpus: Corpus
    labels: Tensor | None
    validation: Corpus | None
    validation_labels: Tensor | None
    start: Start | None

    def check_alike(self, team: Team) -> None:
        """Raise unless every process has the same features, and the same way of removing them."""
        settings, tensors = self.schema.save()
        if team.size > 1 and not team.agree((settings, checksum(*tensors.values()))):
            raise ValueError(
                "With distributed=True every process must have the same features and removal, "
                "but their shapes, baselines, feature_mask or TextClassifier differ."
            )


def build_networks(
    method: Method, state: FittedState, start: Start | None, inputs: Features, team: Team
) -> None:
    """Give ``method`` networks for ``inputs`` on the model's device, with the weights of ``start``.

    All the processes get the same networks, and from here on draw different random numbers.
    """
    state.blueprint = Blueprint.merged(team.gather(state.blueprint.with_statistics(inputs)))
    if start is not None:
        _inherit(state, start)
    method._adopt(state)
    state.networks.to(state.oracle.model.device_for(inputs))
    if start is not None:
        state.load_weights(start.weights)
    team.copy_from_leader(state.networks.state_dict().values())
    if team.size > 1:
        reseed(int(torch.randint(2**31, ())) + team.rank)


def _inherit(state: FittedState, start: Start) -> None:
    """Read inputs and scale outputs as the earlier explainer did, so that its weights apply."""
    for name in ("backbone", "layout", "layers", "shapes", "embedding_width", "backbone_width"):
        if (ours := getattr(state.blueprint, name)) != (theirs := getattr(start.blueprint, name)):
            raise ValueError(f"init_from has {name}={theirs!r}, and this fit has {name}={ours!r}.")
    ours, theirs = state.oracle.outputs, start.outputs
    if (ours.n_classes, ours.is_regression) != (theirs.n_classes, theirs.is_regression):
        raise ValueError(f"init_from explains {theirs.describe()}, not {ours.describe()}.")
    state.blueprint = replace(
        state.blueprint,
        statistics=start.blueprint.statistics,
        n_features=start.blueprint.n_features,
    )
    state.oracle.outputs = replace(ours, centers=theirs.centers, scales=theirs.scales)
