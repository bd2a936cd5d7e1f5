"""What the networks must know about the inputs, measured once and saved with the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from captum_amortized.features.core import Features
from captum_amortized.features.tensors import layout_of
from captum_amortized.models.interface import ExplainedModel, Layers
from captum_amortized.models.layers import find_layer
from captum_amortized.models.oracle import Oracle
from captum_amortized.networks.custom import measure_width
from captum_amortized.networks.statistics import cell_statistics, column_codes, moments

BACKBONES = ("hidden", "embeddings", "scratch")

#: One of those, the user's own module, or the names of the model's layers.
BackboneChoice = str | nn.Module | tuple[str, ...]


@dataclass(frozen=True)
class Blueprint:
    """The facts from which a ``NetworkFactory`` builds the same networks every time.

    Attributes:
        backbone: One of ``BACKBONES``, or ``"custom"``.
        layout: How inputs are read without hidden states: ``"embeddings"``, ``"ids"``,
            ``"table"``, ``"frame"``, ``"series"`` or ``"image"``.
        layers: The model's layers whose states the ``"hidden"`` backbone reads.
        shapes: Each input's shape without the batch; empty where lengths vary.
        n_features: The most features that a training example had.
        embedding_width: The length of the model's input embeddings, where they are read.
        backbone_width: The length of the hidden states, or of a custom backbone's vectors.
        statistics: Means, deviations and vocabularies of the training inputs.
    """

    backbone: str
    layout: str
    layers: Layers
    shapes: tuple[tuple[int, ...], ...]
    embedding_width: int
    backbone_width: int
    n_features: int = 0
    statistics: dict[str, Tensor] = field(default_factory=dict)

    @property
    def reads_the_model(self) -> bool:
        """Whether the networks are only a head on what the model has computed."""
        return self.layout == "embeddings" or (self.layout == "image" and bool(self.layers))

    def with_statistics(self, features: Features) -> "Blueprint":
        """Complete the blueprint from all the training inputs."""
        n_features = int(features.valid.sum(dim=1).max())
        return replace(self, n_features=n_features, statistics=_statistics(self.layout, features))

    @staticmethod
    def merged(parts: "Sequence[Blueprint]") -> "Blueprint":
        """One for all the parts' inputs. It knows all their ids, and scales as the first does."""
        first = parts[0]
        ids = {
            name: torch.cat([part.statistics[name] for part in parts]).unique()
            for name in first.statistics
            if name.startswith("ids.")
        }
        n_features = max(part.n_features for part in parts)
        return replace(first, n_features=n_features, statistics=first.statistics | ids)


def choose_backbone(model: ExplainedModel, backbone: object) -> BackboneChoice:
    """Check the ``backbone`` keyword against what the model offers, and fill in its default."""
    if backbone is None:
        return "hidden" if model.hidden_layers else "scratch"
    if isinstance(backbone, nn.Module):
        return backbone
    if backbone not in BACKBONES:
        return _layer_names(model, backbone)
    if backbone == "hidden" and not model.hidden_layers:
        raise ValueError(
            "backbone='hidden' reads the inside of a Hugging Face model, which needs "
            "tokenizer=..., a pipeline or a TextClassifier. For a torch module, name its layers, "
            "as in backbone=['layer3', 'layer4']. Use 'scratch' for other models."
        )
    if backbone == "embeddings" and not model.offers_embeddings:
        raise ValueError(
            "backbone='embeddings' reads the inside of a Hugging Face text model, which needs "
            "tokenizer=..., a pipeline or a TextClassifier. Use 'scratch' for other models."
        )
    return str(backbone)


def reads_states(backbone: BackboneChoice) -> bool:
    """Whether the explainer reads what the model computes of the whole input."""
    return backbone == "hidden" or isinstance(backbone, tuple)


def draw_blueprint(oracle: Oracle, backbone: BackboneChoice, features: Features) -> Blueprint:
    """Measure the networks' sizes on a sample. A backbone that reads states takes one query."""
    model = oracle.model
    few = features.take(torch.arange(min(len(features), 2))).to(model.device_for(features))
    name, layers = "custom" if isinstance(backbone, nn.Module) else str(backbone), Layers()
    if reads_states(backbone):
        name, layers = "hidden", backbone if isinstance(backbone, tuple) else model.hidden_layers
    layout = model.layout or layout_of(features.inputs)
    layout = "embeddings" if model.offers_embeddings and name != "scratch" else layout
    with torch.no_grad():
        embedding_width = model.embed(few).shape[2] if layout == "embeddings" else 0
        backbone_width = (
            oracle.read(few.take(torch.tensor([0])), layers)[1].shape[2] if layers else 0
        )
    return Blueprint(
        backbone=name,
        layout=layout,
        layers=layers,
        shapes=() if model.embedding else tuple(tuple(x.shape[1:]) for x in features.inputs),
        embedding_width=embedding_width,
        backbone_width=measure_width(backbone, few)
        if isinstance(backbone, nn.Module)
        else backbone_width,
    )


def _layer_names(model: ExplainedModel, backbone: object) -> tuple[str, ...]:
    names = tuple(backbone) if isinstance(backbone, list | tuple) else (backbone,)
    if not names or not all(isinstance(name, str) for name in names) or model.root is None:
        raise ValueError(
            f"backbone must be one of {BACKBONES}, a torch module, or the names of layers of a "
            f"model that is a torch module; got {backbone!r:.80}."
        )
    for name in names:
        find_layer(model.root, name)
    return names


def _statistics(layout: str, features: Features) -> dict[str, Tensor]:
    first = features.inputs[0]
    if layout == "embeddings":
        return {}
    if layout == "ids":
        return {"ids.0": first.long().unique().cpu()}
    if layout == "frame":
        return cell_statistics(first)
    if layout != "table":
        return {"moments.0": moments(first, (0, 1) if layout == "series" else (0, 2, 3))}
    return dict(
        (f"moments.{i}", moments(x, (0,)))
        if x.is_floating_point()
        else (f"ids.{i}", column_codes(x).unique().cpu())
        for i, x in enumerate(features.inputs)
    )
