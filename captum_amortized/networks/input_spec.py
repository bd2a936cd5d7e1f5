"""What the networks must know about the inputs, and which networks read each layout of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from pydantic import ConfigDict, with_config
from torch import Tensor, nn

from captum_amortized.core.batch import GRADIENTS
from captum_amortized.core.features import Features, coarse_cells, is_special, layout_of
from captum_amortized.core.layers import find_layer
from captum_amortized.core.model import ExplainedModel, Layers
from captum_amortized.core.privacy import distinct_examples, shared_ids
from captum_amortized.core.runner import QueryRunner
from captum_amortized.errors import NoGradientError
from captum_amortized.networks import images, sequences, tables
from captum_amortized.networks.encoders import measure_width
from captum_amortized.networks.interface import (
    Backbone,
    SelectionReader,
    cell_statistics,
    column_codes,
    moments,
)
from captum_amortized.networks.sequences import LinkBackbone, StateBackbone

BACKBONES = ("hidden", "embeddings", "scratch")
#: A name from ``BACKBONES``, the user's own module, or the names of the model's layers.
BackboneChoice = str | nn.Module | tuple[str, ...]

# A value is far if it is outside the range by more than its width, and by this many deviations.
_DEVIATIONS = 10

# This decides the width of saved networks.
_FEWEST_FOR_NARROW_SERIES = 100


def choose_backbone(model: ExplainedModel, backbone: object) -> BackboneChoice:
    """Check the ``backbone`` keyword against what the model offers, and fill in its default."""
    if backbone is None:
        return "hidden" if model.info.hidden_layers else "scratch"
    if model.info.has_focus and (isinstance(backbone, nn.Module) or backbone in BACKBONES[1:]):
        raise ValueError(
            f"{model.info.name} needs backbone='hidden'. No other backbone sees which entity or "
            "answer is being explained."
        )
    if isinstance(backbone, nn.Module):
        return backbone
    if backbone not in BACKBONES:
        return _layer_names(model, backbone)
    if backbone == "hidden" and not model.info.hidden_layers:
        raise ValueError(
            "backbone='hidden' reads the hidden states of a Hugging Face model, which needs "
            "tokenizer=..., a pipeline or a TextClassifier. For a torch module, name its layers, "
            "as in backbone=['layer3', 'layer4']. Use 'scratch' for other models."
        )
    if backbone == "embeddings" and not model.info.offers_embeddings:
        raise ValueError(
            "backbone='embeddings' reads the embeddings of a Hugging Face text model, which needs "
            "tokenizer=..., a pipeline or a TextClassifier. Use 'scratch' for other models."
        )
    return str(backbone)


def reads_states(backbone: BackboneChoice) -> bool:
    """Return whether this backbone reads the model's hidden states."""
    return backbone == "hidden" or isinstance(backbone, tuple)


def _layer_names(model: ExplainedModel, backbone: object) -> tuple[str, ...]:
    names = tuple(backbone) if isinstance(backbone, list | tuple) else (backbone,)
    if not names or not all(isinstance(name, str) for name in names) or model.info.root is None:
        raise ValueError(
            f"backbone must be one of {BACKBONES}, a torch module, or the names of layers of a "
            f"model that is a torch module; got {backbone!r:.80}."
        )
    for name in names:
        find_layer(model.info.root, name)
    return names


@with_config(ConfigDict(arbitrary_types_allowed=True))
@dataclass(frozen=True)
class InputSpec:
    """The sizes and statistics that a ``NetworkFactory`` needs to rebuild the same networks.

    Attributes:
        backbone: One of ``BACKBONES``, or ``"custom"``.
        layout: How inputs are read without hidden states: ``"embeddings"``, ``"ids"``,
            ``"table"``, ``"frame"``, ``"series"``, ``"channels_first"``, ``"image"`` or
            ``"per_token"``.
        layers: The model's layers whose states the ``"hidden"`` backbone reads.
        shapes: Each input's shape without the batch; empty where lengths vary.
        n_features: The largest number of features in a training example.
        embedding_width: The length of the model's input embeddings; 0 if they are not read.
        backbone_width: The length of the hidden states, or of a custom backbone's vectors.
        statistics: Means, standard deviations and vocabularies of the training inputs.
        is_private: Whether those leave out what only a few inputs have.
        is_plain: Whether FastAblation has its earliest form: one of full width, with no context and
            no half-kept effects in its scores.
        is_taught: Whether the fit had the scores of a teacher, such as gate gradients.
        is_sized: Whether backbones may be narrower than usual. The method decides; it is not saved.
    """

    backbone: str
    layout: str
    layers: Layers
    shapes: tuple[tuple[int, ...], ...]
    embedding_width: int
    backbone_width: int
    n_features: int = 0
    statistics: dict[str, Tensor] = field(default_factory=dict)
    is_private: bool = True
    is_plain: bool = False
    is_taught: bool = False
    is_sized: bool = False

    @property
    def reads_the_model(self) -> bool:
        """Whether the networks are only a head on the model's embeddings or hidden states."""
        reads_states = self.layout in ("image", "per_token") and bool(self.layers)
        return reads_states or self.layout == "embeddings"

    @property
    def state_width(self) -> int:
        """The length of the hidden states that a fit caches for each feature; 0 if none."""
        return self.backbone_width if self.layers else 0

    @staticmethod
    def merged(parts: "Sequence[InputSpec]") -> "InputSpec":
        """Combine several specs into one, with the ids of all and the scaling of the first."""
        first = parts[0]
        ids = {
            name: torch.cat([part.statistics[name] for part in parts]).unique()
            for name in first.statistics
            if name.startswith("ids.")
        }
        n_features = max(part.n_features for part in parts)
        return replace(first, n_features=n_features, statistics=first.statistics | ids)


def measure_inputs(
    runner: QueryRunner, backbone: BackboneChoice, features: Features, earlier: Layers = ()
) -> InputSpec:
    """Measure the networks' sizes on a sample. Measuring hidden states costs one query.

    ``earlier`` are the layers of an explainer to start from, which may be fewer than the default.
    """
    model = runner.model
    few = features.take(torch.arange(min(len(features), 2))).to(model.device_for(features))
    name, layers = "custom" if isinstance(backbone, nn.Module) else str(backbone), Layers()
    if reads_states(backbone):
        name = "hidden"
        layers = backbone if isinstance(backbone, tuple) else model.info.hidden_layers
        layers = earlier if earlier and backbone == "hidden" and {*earlier} < {*layers} else layers
    layout = model.info.layout or layout_of(features.inputs)
    layout = "embeddings" if model.info.offers_embeddings and name != "scratch" else layout
    with torch.no_grad():
        embedding_width = model.embed(few).shape[2] if layout == "embeddings" else 0
        first = few.take(torch.tensor([0]))
        try:
            backbone_width = runner.read(first, layers)[1].shape[-1] if layers else 0
        except NoGradientError:
            layers = tuple(x for x in layers if x != GRADIENTS)
            backbone_width = runner.read(first, layers)[1].shape[-1]
    if isinstance(backbone, nn.Module):
        backbone_width = measure_width(backbone, model, few)
    shapes = tuple(tuple(x.shape[1:]) for x in features.inputs)
    return InputSpec(
        backbone=name,
        layout=layout,
        layers=layers,
        shapes=shapes if model.info.has_fixed_shapes else (),
        embedding_width=embedding_width,
        backbone_width=backbone_width,
    )


def measure_ranges(features: Features, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return bounds on the values of each input that has moments, in the same shape.

    They lie a power of two of deviations from the mean, since an extreme is one input's own.
    """
    ranges = {}
    for i, x in enumerate(features.inputs):
        if (moments := statistics.get(f"moments.{i}")) is not None:
            mean, deviation = moments.to(x.device)
            dims = [dim for dim, size in enumerate(mean.shape) if size == 1]
            values = (torch.where(is_special(x), mean, x.float()) - mean) / deviation
            ends = torch.stack([values.amin(dims, True), values.amax(dims, True)])
            rounded = ends.sign() * ends.abs().log2().ceil().exp2()
            ranges[f"range.{i}"] = (mean + deviation * rounded).cpu()
    return ranges


def ranges_in(statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the statistics that ``measure_ranges`` added."""
    return {name: x for name, x in statistics.items() if name.startswith("range.")}


def far_features(features: Features, statistics: Mapping[str, Tensor]) -> Tensor:
    """Return ``(B, d)``: true where a feature has a value far outside the training range."""
    nearest = list(features.inputs)
    for i, x in enumerate(features.inputs):
        if (moments := statistics.get(f"moments.{i}")) is not None:
            low, high = statistics[f"range.{i}"]
            margin = (_DEVIATIONS * moments[1]).maximum(high - low)
            low, high = (low - margin).to(x.device), (high + margin).to(x.device)
            is_far = (x.float() < low) | (x.float() > high)
            if is_far.any():
                nearest[i] = x.masked_fill(is_far & ~is_special(x), torch.nan)
    if all(x is y for x, y in zip(features.inputs, nearest, strict=True)):
        return torch.zeros_like(features.valid)
    return features.differ_from(tuple(nearest)) & features.valid


class Layout(NamedTuple):
    """How to build the networks for one layout.

    Attributes:
        statistics: Measures the training inputs, for scaling them and for vocabularies.
        backbone: Builds a backbone that reads the inputs themselves.
        reader: Builds a network that reads only the features that a mask keeps.
        state_backbone: Builds a backbone that reads the model's hidden states. Its second argument
            is ``ModelInfo.n_evidence``.
        has_tokens: Whether the inputs are sequences of tokens.
    """

    statistics: Callable[[Features], dict[str, Tensor]]
    backbone: Callable[[InputSpec], Backbone]
    reader: Callable[[InputSpec], SelectionReader]
    state_backbone: Callable[[InputSpec, int], Backbone]
    has_tokens: bool = False


def with_statistics(spec: InputSpec, features: Features) -> InputSpec:
    """Return ``spec`` with the statistics and the number of features of all training inputs."""
    n_features = int(features.valid.sum(dim=1).max())
    features = distinct_examples(features, are_cells=bool(spec.shapes))
    statistics = LAYOUTS[spec.layout].statistics(features)
    statistics |= measure_ranges(features, statistics)
    return replace(spec, n_features=n_features, statistics=statistics)


def _column_statistics(features: Features) -> dict[str, Tensor]:
    return dict(
        (f"moments.{i}", moments(x, (0,)))
        if x.is_floating_point()
        else (f"ids.{i}", shared_ids(column_codes(x)))
        for i, x in enumerate(features.inputs)
    )


def _embeddings(spec: InputSpec) -> sequences.FrozenVectors:
    return sequences.FrozenVectors(spec.embedding_width, contextual=False)


def _learned_ids(spec: InputSpec) -> sequences.LearnedVectors:
    length = spec.shapes[0][0] if spec.shapes else None
    return sequences.LearnedVectors(spec.statistics["ids.0"], length)


def _transposed(spec: InputSpec) -> tuple[tuple[int, ...], Tensor]:
    """Return the shape and the moments of channels-first series, with the steps first."""
    return spec.shapes[0][::-1], spec.statistics["moments.0"].mT


def _series(spec: InputSpec, shape: tuple[int, ...], scales: Tensor) -> Backbone:
    is_long = spec.is_sized and spec.n_features >= _FEWEST_FOR_NARROW_SERIES
    return sequences.SeriesBackbone(shape, scales, narrow=is_long)


def _token_states(spec: InputSpec, n_evidence: int) -> Backbone:
    states = sequences.FrozenVectors(spec.backbone_width, contextual=True, n_evidence=n_evidence)
    return sequences.SequenceBackbone(states)


def _states_and_inputs(spec: InputSpec, n_evidence: int) -> Backbone:
    return StateBackbone(spec.backbone_width, LAYOUTS[spec.layout].backbone(spec), n_evidence)


def _states_and_places(spec: InputSpec, n_evidence: int) -> Backbone:
    return StateBackbone(spec.backbone_width, images.Places(), n_evidence)


#: The keys are saved with an explainer.
LAYOUTS: dict[str, Layout] = {
    "embeddings": Layout(
        statistics=lambda _features: {},
        backbone=lambda spec: sequences.SequenceBackbone(_embeddings(spec)),
        reader=lambda spec: sequences.SequenceReader(_embeddings(spec)),
        state_backbone=_token_states,
        has_tokens=True,
    ),
    "ids": Layout(
        statistics=lambda features: {"ids.0": shared_ids(features.inputs[0])},
        backbone=lambda spec: sequences.SequenceBackbone(_learned_ids(spec)),
        reader=lambda spec: sequences.SequenceReader(_learned_ids(spec)),
        state_backbone=_states_and_inputs,
        has_tokens=True,
    ),
    "per_token": Layout(
        statistics=lambda features: {"ids.0": shared_ids(features.inputs[0])},
        backbone=lambda spec: sequences.SequenceBackbone(_learned_ids(spec)),
        reader=lambda spec: sequences.SequenceReader(_learned_ids(spec)),
        state_backbone=lambda spec, _n_evidence: LinkBackbone(spec.backbone_width),
        has_tokens=True,
    ),
    "table": Layout(
        statistics=_column_statistics,
        backbone=lambda spec: tables.TableBackbone(tables.Columns(spec.shapes, spec.statistics)),
        reader=lambda spec: tables.TableReader(tables.Columns(spec.shapes, spec.statistics)),
        state_backbone=_states_and_inputs,
    ),
    "frame": Layout(
        statistics=lambda features: cell_statistics(coarse_cells(features)),
        backbone=lambda spec: tables.TableBackbone(tables.Cells(spec.statistics)),
        reader=lambda spec: tables.TableReader(tables.Cells(spec.statistics)),
        state_backbone=_states_and_inputs,
    ),
    "series": Layout(
        statistics=lambda features: {"moments.0": moments(features.inputs[0], (0, 1))},
        backbone=lambda spec: _series(spec, spec.shapes[0], spec.statistics["moments.0"]),
        reader=lambda spec: sequences.SeriesReader(spec.shapes[0], spec.statistics["moments.0"]),
        state_backbone=_states_and_inputs,
    ),
    "channels_first": Layout(
        statistics=lambda features: {"moments.0": moments(features.inputs[0], (0, 2))},
        backbone=lambda spec: _series(spec, *_transposed(spec)),
        reader=lambda spec: sequences.SeriesReader(*_transposed(spec)),
        state_backbone=_states_and_inputs,
    ),
    "image": Layout(
        statistics=lambda features: {"moments.0": moments(features.inputs[0], (0, 2, 3))},
        backbone=lambda spec: images.ImageBackbone(spec.shapes[0], spec.statistics["moments.0"]),
        reader=lambda spec: images.ImageReader(spec.shapes[0], spec.statistics["moments.0"]),
        state_backbone=_states_and_places,
    ),
}
