"""Any function of tensors as an explained model."""

import base64
import copy
import io
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from math import prod
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs, format_args, format_baselines, format_inputs
from captum_amortized.core.containers import (
    TensorSource,
    check_loader_args,
    count_inputs,
    is_stream,
    open_tensors,
    read_in_turn,
    stream_sources,
)
from captum_amortized.core.features import (
    Features,
    Tensors,
    feature_names,
    is_id_sequence,
    layout_of,
    steps_first,
    take_args,
    take_rows,
)
from captum_amortized.core.layers import call_sorted, capturing
from captum_amortized.core.model import (
    VALUE_GATES,
    Costs,
    Encoded,
    ExplainedModel,
    Layers,
    ModelInfo,
    Rows,
    Saved,
    Wrapper,
)
from captum_amortized.core.modules import (
    call_in_batches,
    calling,
    modules_behind,
    name_of,
    rows_per_call,
    runnable,
    transformer_in,
    weights_device,
)
from captum_amortized.core.privacy import distinct_examples, invented_rows
from captum_amortized.models.tensor.spec import (
    TensorSpec,
    group_elements,
    reads_channels_first,
    series_lengths,
    tensor_features,
)
from captum_amortized.models.tensor.states import is_convolved, states_per_feature

# Budgets are counted in tokens. A plain model's cost is estimated from its input's size: a vision
# transformer's token holds this many numbers, and a small network reads ids cheaply.
_NUMBERS_PER_TOKEN = 768
_IDS_PER_TOKEN = 16
_NUMBERS_PER_CHUNK = 2**24
_N_PROBES = 8
_HIDDEN_TRANSFORMER = (
    "forward_func wraps a Hugging Face model, whose hidden states are out of reach this way, so "
    "the explainer must learn from scratch. Pass TextClassifier(model, tokenizer) or "
    "ImageClassifier(model) instead: it fits faster and explains better."
)

_MOST_CELLS, _MOST_STEPS = 64, 512
_LARGEST_PICTURE, _LARGEST_LOSSLESS = 448, 64


@dataclass(frozen=True)
class _Source:
    """The source of a tensor model's ``Rows``: the inputs and the checked Captum arguments."""

    tensors: TensorSource
    baselines: Tensors
    groups: Tensors
    args: tuple[Any, ...]
    row_args: tuple[bool, ...]

    def __len__(self) -> int:
        return self.tensors.size


class TensorModel(ExplainedModel):
    """A torch module or function that takes tensors of fixed shapes.

    A feature is an element or a ``feature_mask`` group, and is removed by its baseline.
    Subclasses supply default baselines and groups, and read other containers.
    """

    kind = "tensor"

    def __init__(
        self, model: Any, tokenizer: Any = None, info: ModelInfo | None = None, **settings: Any
    ) -> None:
        if tokenizer is not None:
            raise ValueError(f"A {type(model).__name__} takes no tokenizer.")
        modules = modules_behind((model := runnable(model)) if info is None else info.wrapped)
        self._has_transformer = any(transformer_in(module) is not None for module in modules)
        root = modules[0] if len(set(modules)) == 1 else None
        advice = _HIDDEN_TRANSFORMER if self._has_transformer else None
        info = info or ModelInfo(
            name=name_of(model), wrapped=model, root=root, advice=advice, gate_level=VALUE_GATES
        )
        super().__init__(model, replace(info, modules=modules), **settings)
        self._rows_per_call = rows_per_call(modules)
        self._spec: TensorSpec | None = None

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        return callable(runnable(model))

    def bind(
        self,
        inputs: Any,
        args: CaptumArgs,
        feature_names: Sequence[str] | None = None,
        *,
        is_training: bool = False,
        start: Saved | None = None,
    ) -> tuple[Self, Rows]:
        source = self._open(inputs, args)
        first = source.read(torch.tensor([0]))
        baselines, groups = self._given_or_default(first, args, source.size)
        if feature_names is None and args.feature_mask is None:
            feature_names = self._default_names(source, groups)
        spec = TensorSpec.learn(first, baselines, groups, feature_names, source.column_names)
        earlier = {} if start is None else start.settings["bound"]
        channels_first = earlier.get("channels_first", self._is_channels_first(first))
        bound = self._with_spec(replace(spec, channels_first=channels_first))
        return bound, bound._rows(source, args)

    def rows(self, inputs: Any, args: CaptumArgs, size: int | None = None) -> Iterator[Rows]:
        if size is None:
            return iter([self._rows(self._open(inputs, args), args)])
        size = max(min(size, _NUMBERS_PER_CHUNK // sum(map(prod, self.spec.shapes))), 1)
        check_loader_args(inputs, args)
        if is_stream(inputs):
            sources = read_in_turn(self._stream_sources(inputs, size), self._check_inputs)
            return (self._rows(source, args) for source in sources)
        rows = self.all_rows(inputs, args)
        return map(rows.take, torch.arange(len(rows)).split(size))

    def encode(self, rows: Rows) -> Encoded:
        source, indices = rows.source, rows.indices
        features = self._features(
            source.tensors.read(indices, self._check_inputs),
            tuple(take_rows(x, indices) for x in source.baselines),
            tuple(take_rows(x, indices) for x in source.groups),
            take_args(source.args, source.row_args, indices),
        )
        features = replace(features, row_args=source.row_args)
        names, valid = feature_names(features), features.valid.cpu()
        return Encoded(
            features,
            describe=lambda row: {"features": tuple(compress(names, valid[row].tolist()))},
            draw=HeatMap(features, self._to_colours),
        )

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        call = partial(call_in_batches, self._call, self._rows_per_call)
        return call_sorted(call, (*features.remove(keep), *features.args))

    def _call(self, *arguments: Any) -> Tensor:
        """Call the model, and check that it returns one row for each example."""
        size = len(arguments[0])
        try:
            with calling(self.modules):
                result = self._forward(*arguments)
        except (AttributeError, LookupError, TypeError) as error:
            if self.modules or self._spec is None or self._spec.columns is None:
                raise
            raise TypeError(
                f"The model failed on the frame's values as a tensor ({error}). If it reads data "
                "frames, pass TableModel(model, frame)."
            ) from error
        if not isinstance(result, Tensor):
            raise TypeError(
                f"The model must return one tensor; got {type(result).__name__}. Wrap it in a "
                "function that picks the logits, or, for Hugging Face text models, pass "
                "tokenizer=. For a function of arrays or frames, pass TableModel(model, data)."
            )
        if size == 1 and result.shape[:1] != (1,):
            result = result[None]  # The model ends in squeeze().
        if result.shape[:1] != (size,):
            raise ValueError(
                f"The model must return one row per example; for {size} examples it "
                f"returned shape {tuple(result.shape)}."
            )
        return result

    def save(self) -> Saved:
        bound, tensors = self.spec.save()
        return Saved(super().save().settings | {"bound": bound}, tensors)

    @classmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> Self:
        if not (isinstance(model, Wrapper) or cls.accepts(model, tokenizer, None)):
            raise ValueError(f"This explainer reads {cls.kind}s, and the model does not.")
        spec = TensorSpec.load(Saved(saved.settings["bound"], saved.tensors))
        return super().load(model, tokenizer, saved)._with_spec(spec)

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        root, names = self.info.root, list(map(str, layers))
        assert root is not None

        def call(*arguments: Any) -> Tensors:
            with capturing(root, names) as states:
                raw = self._call(*arguments)
            return raw, *states

        inputs = (x.clone() for x in features.inputs)  # The model may change them in place.
        batched = partial(call_in_batches, call, self._rows_per_call)
        raw, *states = call_sorted(batched, (*inputs, *features.args))
        channels_first = self._is_channels_first(features.inputs)
        convolved = [is_convolved(root, x, channels_first=channels_first) for x in names]
        return raw, states_per_feature(features, states, convolved)

    def from_captum(self, inputs: Tensors, args: CaptumArgs) -> Features:
        resolve = self._given_or_default if self._spec is None else self._spec.resolve
        baselines, groups = resolve(inputs, args, len(inputs[0]))
        return self._features(inputs, baselines, groups, args.additional_forward_args)

    def costs(self, features: Features) -> Costs:
        numbers = sum(x[0].numel() for x in features.inputs)
        per_token = _NUMBERS_PER_TOKEN
        if is_id_sequence(features.inputs):
            per_token = 1 if self._has_transformer else _IDS_PER_TOKEN
        return Costs(torch.full((len(features),), max(numbers // per_token, 1)))

    def probes(self, sample: Features) -> Saved | None:
        if not all(isinstance(x, Tensor | bool | int | float | str | None) for x in sample.args):
            return None
        sample = distinct_examples(sample, are_cells=True)
        tensors = {f"inputs.{i}": invented_rows(x, _N_PROBES) for i, x in enumerate(sample.inputs)}
        pairs = zip(sample.args, sample.row_args, strict=True)
        args = [invented_rows(x, _N_PROBES) if per_row else x for x, per_row in pairs]
        tensors |= {f"args.{i}": x for i, x in enumerate(args) if isinstance(x, Tensor)}
        return Saved({"args": [None if isinstance(x, Tensor) else x for x in args]}, tensors)

    def encode_probes(self, probes: Saved) -> Features:
        dtype = self.dtype if weights_device(self.modules) else None
        tensors = {
            k: x.to(dtype) if x.is_floating_point() else x for k, x in probes.tensors.items()
        }
        inputs = tuple(tensors[f"inputs.{i}"] for i in range(len(self.spec.shapes)))
        args = tuple(tensors.get(f"args.{i}", x) for i, x in enumerate(probes.settings["args"]))
        # If every example had its own baseline, a probe serves as its own: it is only read whole.
        given = CaptumArgs(self.spec.baselines or inputs)
        baselines, groups = self._given_or_default(inputs, given, len(inputs[0]))
        return self._features(inputs, baselines, groups, args)

    @property
    def spec(self) -> TensorSpec:
        """The description of the inputs that ``bind`` learned or ``load`` restored."""
        assert self._spec is not None, "bind or load comes first"
        return self._spec

    def _with_spec(self, spec: TensorSpec) -> Self:
        bound = copy.copy(self)
        bound._spec = spec
        if spec.channels_first:
            bound.info = replace(self.info, layout="channels_first")
        return bound

    def _is_channels_first(self, inputs: Tensors) -> bool:
        if self._spec is not None:
            return self._spec.channels_first
        is_series = layout_of(inputs) == "series"
        return is_series and reads_channels_first(self.modules, inputs[0].shape[1:])

    def _features(
        self, inputs: Tensors, baselines: Tensors, groups: Tensors, args: object
    ) -> Features:
        channels_first = self._is_channels_first(inputs)
        features = tensor_features(inputs, baselines, groups, args, channels_first=channels_first)
        if self._spec is None:
            return features
        return replace(
            features, names=self._spec.names, skips_baselines=self._spec.zero_at_baseline
        )

    def _check_inputs(self, inputs: Tensors) -> None:
        self.spec.check_inputs(format_inputs(inputs))

    def _rows(self, source: TensorSource, args: CaptumArgs) -> Rows:
        self.spec.check_columns(source.column_names)
        baselines, groups = self.spec.resolve(source.read(torch.tensor([0])), args, source.size)
        forward_args, row_args = format_args(args.additional_forward_args, source.size)
        return Rows.of(_Source(source, baselines, groups, forward_args, row_args))

    def _given_or_default(
        self, inputs: Tensors, args: CaptumArgs, size: int
    ) -> tuple[Tensors, Tensors]:
        """Return the baselines and groups for ``size`` inputs, whatever those of a fit were."""
        args = self._with_defaults(inputs, args)
        baselines = format_baselines(args.baselines, inputs, size)
        return baselines, group_elements(args.feature_mask, inputs, size)

    # What the image and table kinds override.

    @property
    def _forward(self) -> Any:
        """The function from input tensors to outputs."""
        return self.source

    def _with_defaults(self, inputs: Tensors, args: CaptumArgs) -> CaptumArgs:
        """Fill in the model's own baselines and groups, where the user gave none."""
        return args

    def _open(self, inputs: Any, args: CaptumArgs) -> TensorSource:
        """Open a container of inputs for loading by row."""
        forward_args, _ = format_args(args.additional_forward_args, 0)
        return open_tensors(inputs, count_inputs(self._forward, len(forward_args)), self.dtype)

    def _stream_sources(self, stream: Any, size: int) -> Iterator[TensorSource]:
        """Read a stream of inputs in batches of about ``size``."""
        return stream_sources(stream, len(self.spec.shapes), self.dtype, size)

    def _default_names(self, source: TensorSource, groups: Tensors) -> Sequence[str] | None:
        """Return the names of the default features, if they have any."""
        return source.column_names

    def _to_colours(self, image: Tensor) -> Tensor:
        """Undo any normalization of an image, for display."""
        return image


class HeatMap:
    """Maps a row and its ``(d,)`` scores to ``heat_map`` and ``picture``, for images and series."""

    def __init__(self, features: Features, as_seen: Callable[[Tensor], Tensor]) -> None:
        self._features, self._as_seen = features, as_seen
        self._layout = layout_of(features.inputs)
        self._lengths = series_lengths(features)

    def __call__(self, row: int, scores: Tensor) -> dict[str, Any]:
        groups = steps_first(self._features, self._features.groups[0])
        groups = groups[min(row, len(groups) - 1)]
        if self._layout == "series":
            steps = groups[: None if self._lengths is None else int(self._lengths[row])]
            return {"heat_map": _cells(scores[steps.cpu()].T, _MOST_CELLS, _MOST_STEPS)}
        if self._layout != "image":
            return {}
        rows, columns = (_block(groups, dim) for dim in (1, 2))
        plane = scores[groups[:, ::rows, ::columns].cpu()].double().mean(dim=0)
        return {
            "heat_map": _cells(plane, _MOST_CELLS, _MOST_CELLS),
            "picture": _picture(self._as_seen(self._features.inputs[0][row].cpu().float())),
        }


def _picture(image: Tensor) -> str:
    """Return a ``(channels, height, width)`` image as a data URL, rescaled to fit 0 to 1."""
    image = image[:3] if len(image) in (3, 4) else image.mean(dim=0, keepdim=True)
    low, high = min(float(image.min()), 0), max(float(image.max()), 1)
    levels = ((image - low) * (255 / (high - low))).round().byte()
    shown = Image.fromarray(levels.movedim(0, 2).squeeze(2).contiguous().numpy())
    shown.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
    kind = "png" if max(shown.size) <= _LARGEST_LOSSLESS else "jpeg"
    shown.save(file := io.BytesIO(), kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _block(groups: Tensor, dim: int) -> int:
    """Return the largest block size along ``dim`` such that no block spans two features."""
    is_edge = (groups.diff(dim=dim) != 0).movedim(dim, 0).flatten(1).any(dim=1)
    return math.gcd(groups.shape[dim], *(is_edge.nonzero()[:, 0] + 1).tolist())


def _cells(plane: Tensor, *most: int) -> tuple[tuple[float, ...], ...]:
    height, width = map(min, plane.shape, most)
    if (height, width) != plane.shape:
        plane = F.adaptive_avg_pool2d(plane[None], (height, width))[0]
    return tuple(map(tuple, plane.tolist()))
