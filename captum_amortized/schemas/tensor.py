"""The schema of plain tensors: their shapes, baselines, groups and names."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import compress
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from captum_amortized.features.arguments import format_args, format_baselines, format_inputs
from captum_amortized.features.core import Features, Tensors, take_args, take_rows
from captum_amortized.features.sources import (
    TensorRows,
    is_stream,
    iter_tensor_batches,
    open_tensors,
)
from captum_amortized.features.tensors import group_elements, layout_of, tensor_features
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.schemas.drawing import Drawing
from captum_amortized.schemas.interface import Chunk, Context, Corpus, Saved, Schema

_N_PROBES = 8
_NUMBERS_PER_CHUNK = 2**24


@dataclass(frozen=True)
class TensorSchema(Schema):
    """Tensors of fixed shapes.

    Attributes:
        model: The explained model.
        shapes: Each input's shape, without the batch dimension.
        floating: Whether each input holds floats.
        baselines: One row for each input, or ``None`` if every example brings its own.
        groups: Likewise.
        names: The features' names, if they have any.
        columns: The columns of the data frame that the explainer was fitted on, if it was.
    """

    kind: ClassVar[str] = "tensor"

    model: ExplainedModel
    shapes: tuple[tuple[int, ...], ...]
    floating: tuple[bool, ...]
    baselines: Tensors | None
    groups: Tensors | None
    names: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None

    @classmethod
    def learn(
        cls, model: ExplainedModel, inputs: object, context: Context, names: Sequence[str] | None
    ) -> tuple["TensorSchema", Corpus]:
        """The schema of the inputs given to ``fit``, and those inputs."""
        rows = cls._open(model, inputs, context)
        first = rows.load(torch.tensor([0]))
        given, mask = model.with_defaults(first, context.baselines, context.feature_mask)
        baselines = format_baselines(given, first, rows.size)
        groups = group_elements(mask, first, rows.size)
        if names is None and context.feature_mask is None:
            names = cls._default_names(rows, groups)
        shared_groups = _shared_row(groups)
        schema = cls(
            model,
            tuple(tuple(x.shape[1:]) for x in first),
            tuple(x.is_floating_point() for x in first),
            _shared_row(baselines),
            shared_groups,
            None if names is None else _checked_names(names, shared_groups),
            rows.column_names,
        )
        return schema, schema._corpus(rows, context)

    @classmethod
    def load(cls, model: ExplainedModel, saved: Saved) -> "TensorSchema":
        """The inverse of ``save``."""
        settings, tensors = saved
        shapes = tuple(map(tuple, settings["shapes"]))
        baselines, groups = (
            tuple(tensors[f"{name}.{i}"] for i in range(len(shapes)))
            if f"{name}.0" in tensors
            else None
            for name in ("baselines", "groups")
        )
        names, columns = (settings[key] and tuple(settings[key]) for key in ("names", "columns"))
        return cls(model, shapes, tuple(settings["floating"]), baselines, groups, names, columns)

    def save(self) -> Saved:
        settings = {key: getattr(self, key) for key in ("shapes", "floating", "names", "columns")}
        tensors = {
            f"{name}.{i}": x
            for name in ("baselines", "groups")
            for i, x in enumerate(getattr(self, name) or ())
        }
        return {"kind": self.kind, **settings}, tensors

    def features(self, inputs: Tensors, context: Context) -> Features:
        baselines, groups = self._resolve(inputs, context, len(inputs[0]))
        return tensor_features(inputs, baselines, groups, context.additional_forward_args)

    def corpus(self, inputs: object, context: Context) -> Corpus:
        return self._corpus(self._open(self.model, inputs, context), context)

    def portions(self, inputs: object, context: Context, size: int) -> Iterator[Corpus]:
        size = max(min(size, _NUMBERS_PER_CHUNK // sum(map(prod, self.shapes))), 1)
        if isinstance(inputs, DataLoader) and _has_rows(context, inputs):
            raise ValueError(
                "A DataLoader may give its inputs in any order, so they cannot be matched with "
                "baselines, a feature_mask or additional_forward_args that hold one row per input. "
                "Pass its dataset instead."
            )
        if is_stream(inputs):
            batches = self._batches(inputs, size)
            return (self._prepared(self.features(format_inputs(x), context)) for x in batches)
        corpus = self.corpus(inputs, context)
        return map(corpus.take, torch.arange(corpus.size).split(size))

    def invent_probes(self, sample: Features) -> Saved | None:
        if not all(isinstance(x, Tensor | bool | int | float | str | None) for x in sample.args):
            return None
        tensors = {f"inputs.{i}": _shuffled_elements(x) for i, x in enumerate(sample.inputs)}
        args = take_args(sample.args, sample.row_args, torch.arange(_N_PROBES) % len(sample))
        tensors |= {f"args.{i}": x for i, x in enumerate(args) if isinstance(x, Tensor)}
        return {"args": [None if isinstance(x, Tensor) else x for x in args]}, tensors

    def probe_features(self, probes: Saved) -> Features:
        settings, saved = probes
        dtype = self.model.dtype if self.model.has_weights else None
        tensors = {k: x.to(dtype) if x.is_floating_point() else x for k, x in saved.items()}
        inputs = tuple(tensors[f"inputs.{i}"] for i in range(len(self.shapes)))
        args = tuple(tensors.get(f"args.{i}", x) for i, x in enumerate(settings["args"]))
        return self.model.features(inputs, inputs, args, None)

    @classmethod
    def _open(cls, model: ExplainedModel, inputs: Any, context: Context) -> TensorRows:
        args, _ = format_args(context.additional_forward_args, 0)
        return open_tensors(inputs, model.n_inputs(len(args)), model.dtype)

    @classmethod
    def _default_names(cls, rows: TensorRows, groups: Tensors) -> Sequence[str] | None:
        return rows.column_names

    def _batches(self, stream: Any, size: int) -> Iterator[Tensors]:
        return iter_tensor_batches(stream, len(self.shapes), self.model.dtype, size)

    def _as_seen(self, image: Tensor) -> Tensor:
        return image

    def _corpus(self, rows: TensorRows, context: Context) -> Corpus:
        if None not in (rows.column_names, self.columns) and rows.column_names != self.columns:
            raise ValueError(
                f"This explainer was fitted on the columns {self.columns}, in that order; "
                f"got {rows.column_names}."
            )
        baselines, groups = self._resolve(rows.load(torch.tensor([0])), context, rows.size)
        args, row_args = format_args(context.additional_forward_args, rows.size)

        def load(chosen: Tensor) -> Chunk:
            features = tensor_features(
                rows.load(chosen),
                tuple(take_rows(x, chosen) for x in baselines),
                tuple(take_rows(x, chosen) for x in groups),
                take_args(args, row_args, chosen),
            )
            return self._chunk(replace(features, row_args=row_args))

        return Corpus(rows.size, load)

    def _prepared(self, features: Features) -> Corpus:
        return Corpus(len(features), lambda rows: self._chunk(features.take(rows)))

    def _resolve(self, inputs: Tensors, context: Context, size: int) -> tuple[Tensors, Tensors]:
        """Check inputs and context against the fit, and return the baselines and the groups."""
        shapes = tuple(tuple(x.shape[1:]) for x in inputs)
        if shapes != self.shapes:
            raise ValueError(
                f"This explainer was fitted on examples of shape {_listed(self.shapes)}; got "
                f"{_listed(shapes)}. The first dimension of each input must be the batch."
            )
        if tuple(x.is_floating_point() for x in inputs) != self.floating:
            kinds = ["floats" if floating else "integers" for floating in self.floating]
            raise TypeError(
                f"This explainer was fitted on {_listed(kinds)}; "
                f"got {_listed([x.dtype for x in inputs])}. Ids are never rounded: NoiseTunnel and "
                "the default perturbation of sensitivity_max add noise to them, so give "
                "sensitivity_max a perturb_func that returns ids, or explain their embeddings."
            )
        baselines = groups = None
        if context.baselines is not None:
            baselines = format_baselines(context.baselines, inputs, size)
        if context.feature_mask is not None:
            groups = group_elements(context.feature_mask, inputs, size)
        fitted = self.baselines and tuple(
            b.to(x) for b, x in zip(self.baselines, inputs, strict=True)
        )
        return (
            _as_fitted("baselines", baselines, fitted),
            _as_fitted(
                "feature_mask",
                groups,
                self.groups and tuple(g.to(inputs[0].device) for g in self.groups),
            ),
        )

    def _chunk(self, features: Features) -> Chunk:
        names, valid = self.names or _numbered(features), features.valid.cpu()

        def describe(row: int) -> dict[str, Any]:
            return {"features": tuple(compress(names, valid[row].tolist()))}

        draw = Drawing(features, self._as_seen)
        return Chunk(features, describe, torch.zeros(len(features), dtype=torch.bool), draw)


def _numbered(features: Features) -> tuple[str, ...]:
    groups, count = features.groups[0], features.valid.shape[1]
    if layout_of(features.inputs) == "series" and groups.numel() == count:
        places = (divmod(i, groups.shape[2]) for i in groups.flatten().argsort().tolist())
        return tuple(f"step {step}, channel {channel}" for step, channel in places)
    return tuple(f"feature {i}" for i in range(count))


def _has_rows(context: Context, loader: DataLoader[Any]) -> bool:
    size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
    parts = (x for v in vars(context).values() for x in (v if isinstance(v, tuple) else (v,)))
    return size > 1 and any(isinstance(x, Tensor) and x.dim() > 0 and len(x) == size for x in parts)


def _listed(items: Sequence[object]) -> str:
    return " and ".join(map(str, items))


def _shared_row(tensors: Tensors) -> Tensors | None:
    alike = all((x == x[:1]).all() for x in tensors)
    return tuple(x[:1].cpu().clone() for x in tensors) if alike else None


def _checked_names(names: Sequence[str], groups: Tensors | None) -> tuple[str, ...]:
    if groups is None:
        raise ValueError("feature_names needs a feature_mask that is the same for every example.")
    count = max(int(x.max()) for x in groups) + 1
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"feature_names must list the {count} features; got {names!r:.200}.")
    return tuple(map(str, names))


def _as_fitted(name: str, given: Tensors | None, fitted: Tensors | None) -> Tensors:
    if fitted is None:
        if given is None:
            raise ValueError(f"At fit each example had its own {name}, so pass {name} here too.")
        return given
    if given is not None and not all((a == b).all() for a, b in zip(given, fitted, strict=True)):
        raise ValueError(
            f"This explainer has learned the {name} that it was fitted with, and cannot answer for "
            f"another. Leave out the {name} keyword, or fit again with the new value."
        )
    return fitted


def _shuffled_elements(x: Tensor) -> Tensor:
    """Rows that no example had, in which every element holds a value that it can really take."""
    return x.gather(0, torch.randint(len(x), (_N_PROBES, *x.shape[1:])).to(x.device))
