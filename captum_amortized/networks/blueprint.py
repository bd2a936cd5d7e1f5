"""What the networks must know about the inputs, measured once and saved with the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from captum_amortized.features.core import Features
from captum_amortized.features.tensors import is_id_sequence
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.oracle import Oracle
from captum_amortized.networks.custom import measure_width
from captum_amortized.networks.statistics import column_codes, moments

BACKBONES = ("hidden", "embeddings", "scratch")


@dataclass(frozen=True)
class Blueprint:
    """The facts from which a ``NetworkFactory`` builds the same networks every time.

    Attributes:
        backbone: One of ``BACKBONES``, or ``"custom"``.
        layout: How inputs are read without hidden states: ``"embeddings"``, ``"ids"``,
            ``"table"``, ``"series"`` or ``"image"``.
        layers: The model's layers whose states the ``"hidden"`` backbone reads.
        shapes: Each input's shape without the batch; empty where lengths vary.
        n_features: The most features that a training example had.
        embedding_width: The length of the model's input embeddings, where they are read.
        backbone_width: The length of the hidden states, or of a custom backbone's vectors.
        statistics: Means, deviations and vocabularies of the training inputs.
    """

    backbone: str
    layout: str
    layers: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    embedding_width: int
    backbone_width: int
    n_features: int = 0
    statistics: dict[str, Tensor] = field(default_factory=dict)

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


def choose_backbone(model: ExplainedModel, backbone: object) -> str | nn.Module:
    """Check the ``backbone`` keyword against what the model offers, and fill in its default."""
    if backbone is None:
        return "hidden" if model.n_layers else "scratch"
    if isinstance(backbone, nn.Module):
        return backbone
    if not isinstance(backbone, str) or backbone not in BACKBONES:
        raise ValueError(
            f"backbone must be one of {BACKBONES} or a torch module; got {backbone!r}."
        )
    if backbone != "scratch" and not model.n_layers:
        raise ValueError(
            f"backbone={backbone!r} reads the inside of a Hugging Face model, which needs "
            "tokenizer=..., a pipeline or a TextClassifier. Use 'scratch' for other models."
        )
    return backbone


def draw_blueprint(oracle: Oracle, backbone: str | nn.Module, features: Features) -> Blueprint:
    """Measure the networks' sizes on a sample. The ``"hidden"`` backbone takes one query."""
    model = oracle.model
    few = features.take(torch.arange(min(len(features), 2))).to(model.device_for(features))
    name = backbone if isinstance(backbone, str) else "custom"
    layout = "embeddings" if model.n_layers and name != "scratch" else _layout(features)
    layers = _spread_layers(model.n_layers) if name == "hidden" else ()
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
        backbone_width=backbone_width
        if isinstance(backbone, str)
        else measure_width(backbone, few),
    )


def _spread_layers(n_layers: int) -> tuple[int, ...]:
    """The embeddings, and four layers from half way up to the top."""
    return tuple(sorted({0, *(max(round(n_layers * sixths / 6), 1) for sixths in (3, 4, 5, 6))}))


def _layout(features: Features) -> str:
    first = features.inputs[0]
    if is_id_sequence(features.inputs):
        return "ids"
    if len(features.inputs) > 1 or not first.is_floating_point():
        return "table"
    if first.dim() == 4:
        # A channels-last image has more "channels" than columns, and is no image to a convolution.
        return "image" if first.shape[1] <= max(first.shape[3], 4) else "table"
    return "series" if first.dim() == 3 else "table"


def _statistics(layout: str, features: Features) -> dict[str, Tensor]:
    first = features.inputs[0]
    if layout == "embeddings":
        return {}
    if layout == "ids":
        return {"ids.0": first.long().unique().cpu()}
    if layout != "table":
        return {"moments.0": moments(first, (0, 1) if layout == "series" else (0, 2, 3))}
    return dict(
        (f"moments.{i}", moments(x, (0,)))
        if x.is_floating_point()
        else (f"ids.{i}", column_codes(x).unique().cpu())
        for i, x in enumerate(features.inputs)
    )
