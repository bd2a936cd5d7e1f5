"""What a fit fixes about tensor inputs: their shapes, baselines, groups and names."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from captum_amortized.core.arguments import (
    CaptumArgs,
    TensorOrTuple,
    format_args,
    format_baselines,
    format_feature_mask,
)
from captum_amortized.core.features import (
    ChannelsFirst,
    Features,
    PaddedIds,
    Tensors,
    is_id_sequence,
    layout_of,
    number_groups,
    present_features,
    steps_first,
)
from captum_amortized.core.model import Saved
from captum_amortized.core.modules import is_graph
from captum_amortized.files.packing import to_json

_LENGTH_TYPES = (torch.int16, torch.int32, torch.int64)


def reads_channels_first(roots: Sequence[nn.Module], shape: Sequence[int]) -> bool:
    """Whether a model reads series of this ``shape`` as ``(channels, steps)``.

    The first layer whose input width is one of the two sizes decides. A linear layer may act on
    steps as well as on channels, so it never decides for channels first.
    """
    for channels, columns in (widths for root in roots for widths in _input_widths(root)):
        if shape[1] in (channels, columns):
            return False
        if channels == shape[0]:
            return True
    return False


def _input_widths(root: nn.Module) -> Iterator[tuple[int | None, int | None]]:
    """Yield each layer's input width as a convolution or recurrent layer, and as a linear one."""
    for layer in root.modules():
        channels = getattr(layer, "in_channels", None) or getattr(layer, "input_size", None)
        columns = getattr(layer, "in_features", None)
        if is_graph(root) and channels is None:  # Tracing and exporting keep only the weights.
            weight = getattr(layer, "weight", getattr(layer, "weight_ih_l0", None))
            if isinstance(weight, Tensor) and weight.dim() == 3:
                channels = weight.shape[1]
            elif isinstance(weight, Tensor) and weight.dim() == 2:
                columns = weight.shape[1]
        yield channels, columns


def series_lengths(features: Features) -> Tensor | None:
    """Return the additional argument that holds the series' lengths, if there is one.

    It has one integer for each series, and all steps beyond those lengths hold the same value.
    """
    if layout_of(features.inputs) != "series":
        return None
    x = steps_first(features, features.inputs[0])
    for arg in features.args:
        if isinstance(arg, Tensor) and arg.shape == (len(x),) and arg.dtype in _LENGTH_TYPES:
            lengths = arg.to(x.device)
            padding = x[torch.arange(x.shape[1], device=x.device) >= lengths[:, None]].flatten()
            if ((lengths >= 1) & (lengths <= x.shape[1])).all() and (padding == padding[:1]).all():
                return lengths
    return None


def group_elements(mask: TensorOrTuple | None, inputs: Tensors, size: int) -> Tensors:
    """Return each element's feature index. As in Captum, an id in two tensors is one feature."""
    sizes = [math.prod(x.shape[1:]) for x in inputs]
    if mask is None:
        flat = torch.arange(sum(sizes), device=inputs[0].device)[None]
    else:
        masks = format_feature_mask(mask, inputs, size)
        rows = max(map(len, masks))
        ids = torch.cat([m.reshape(len(m), -1).expand(rows, -1) for m in masks], dim=1)
        flat = number_groups(ids, torch.ones_like(ids, dtype=torch.bool))
    return tuple(
        part.reshape(len(flat), *x.shape[1:])
        for part, x in zip(flat.split(sizes, dim=1), inputs, strict=True)
    )


def tensor_features(
    inputs: Tensors, baselines: Tensors, groups: Tensors, args: object, *, channels_first: bool
) -> Features:
    """Build ``Features`` from checked tensors. Padding in ids or series is not a feature."""
    size = len(inputs[0])
    highest = [g.reshape(len(g), -1).amax(dim=1).expand(size) for g in groups]
    valid = present_features(torch.stack(highest).amax(dim=0) + 1)
    args, row_args = format_args(args, size)
    if is_id_sequence(inputs):
        valid = _with_any(inputs[0] != baselines[0], groups[0], valid)
        return PaddedIds(inputs, baselines, groups, valid, args, row_args)
    kind = ChannelsFirst if channels_first else Features
    features = kind(inputs, baselines, groups, valid, args, row_args)
    if (lengths := series_lengths(features)) is None:
        return features
    shape = steps_first(features, inputs[0]).shape
    is_inside = (torch.arange(shape[1], device=valid.device) < lengths[:, None])[..., None]
    is_inside = steps_first(features, is_inside.expand(shape))
    return replace(features, valid=_with_any(is_inside, groups[0], valid))


def _with_any(is_filled: Tensor, groups: Tensor, valid: Tensor) -> Tensor:
    """Return a mask of the features that have at least one element outside the padding."""
    slots = groups.expand(is_filled.shape).flatten(1)
    return torch.zeros_like(valid).long().scatter_add(1, slots, is_filled.flatten(1).long()) > 0


@dataclass(frozen=True)
class TensorSpec:
    """The tensors that an explainer was fitted on. Later inputs must match them.

    Attributes:
        shapes: Each input's shape, without the batch dimension.
        floating: Whether each input holds floats.
        baselines: One row for each input, or ``None`` if every example has its own baselines.
        groups: One row for each input, or ``None`` if every example has its own feature mask.
        names: The features' names, if they have any.
        columns: The names of the training data frame's columns, if there was one.
        channels_first: Whether the input is a series shaped ``(channels, steps)``.
        zero_at_baseline: Whether a feature that equals its baseline has an additive score of 0.
    """

    shapes: tuple[tuple[int, ...], ...]
    floating: tuple[bool, ...]
    baselines: Tensors | None
    groups: Tensors | None
    names: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    channels_first: bool = False
    zero_at_baseline: bool = True

    @classmethod
    def learn(
        cls,
        inputs: Tensors,
        baselines: Tensors,
        groups: Tensors,
        names: Sequence[str] | None,
        columns: tuple[str, ...] | None,
    ) -> "TensorSpec":
        """Describe the training data from some of its ``inputs``, and all baselines and groups."""
        shared_groups = _shared_row(groups)
        return cls(
            tuple(tuple(x.shape[1:]) for x in inputs),
            tuple(x.is_floating_point() for x in inputs),
            _shared_row(baselines),
            shared_groups,
            None if names is None else _checked_names(names, shared_groups),
            columns,
        )

    def save(self) -> Saved:
        """Return the spec as JSON values and tensors."""
        settings = {
            name: x for name, x in vars(self).items() if name not in ("baselines", "groups")
        }
        tensors = {f"baselines.{i}": x for i, x in enumerate(self.baselines or ())}
        return Saved(
            to_json(settings), tensors | {f"groups.{i}": x for i, x in enumerate(self.groups or ())}
        )

    @classmethod
    def load(cls, saved: Saved) -> "TensorSpec":
        """Rebuild the spec that ``save`` returned."""
        settings, tensors = saved
        shapes = tuple(map(tuple, settings["shapes"]))
        baselines, groups = (
            tuple(tensors[f"{name}.{i}"] for i in range(len(shapes)))
            if f"{name}.0" in tensors
            else None
            for name in ("baselines", "groups")
        )
        names, columns = (settings[key] and tuple(settings[key]) for key in ("names", "columns"))
        flags = (settings[key] for key in ("channels_first", "zero_at_baseline"))
        return cls(shapes, tuple(settings["floating"]), baselines, groups, names, columns, *flags)

    def check_columns(self, columns: tuple[str, ...] | None) -> None:
        """Raise if a data frame's columns are not those of the fit, in the same order."""
        if None not in (columns, self.columns) and columns != self.columns:
            raise ValueError(
                f"This explainer was fitted on the columns {self.columns}, in that order; "
                f"got {columns}."
            )

    def resolve(self, inputs: Tensors, args: CaptumArgs, size: int) -> tuple[Tensors, Tensors]:
        """Return the baselines and groups for ``size`` inputs. Raise if any differ from the fit."""
        self.check_inputs(inputs)
        baselines = groups = None
        if args.baselines is not None:
            baselines = format_baselines(args.baselines, inputs, size)
        if args.feature_mask is not None:
            groups = group_elements(args.feature_mask, inputs, size)
        fitted_baselines = self.baselines and tuple(
            baseline.to(x) for baseline, x in zip(self.baselines, inputs, strict=True)
        )
        fitted_groups = self.groups and tuple(x.to(inputs[0].device) for x in self.groups)
        return (
            _as_fitted("baselines", baselines, fitted_baselines),
            _as_fitted("feature_mask", groups, fitted_groups),
        )

    def check_inputs(self, inputs: Tensors) -> None:
        """Raise if the inputs have other shapes than at the fit, or floats in place of integers."""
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
