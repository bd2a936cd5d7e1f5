"""Checking and normalizing Captum's ``inputs``, ``baselines``, ``target`` and other arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.features import Tensors
from captum_amortized.core.outputs import OutputSpace

TensorOrTuple = Tensor | Tensors
Baselines = float | Tensor | tuple[float | Tensor, ...] | None

OneTarget = int | str | tuple[int, ...]
Target = OneTarget | Sequence[OneTarget] | Tensor | None


Inputs = TypeVar("Inputs", Tensor, tuple[Tensor, ...])


@dataclass(frozen=True)
class CaptumArgs:
    """The Captum arguments that go with some inputs, as the user gave them."""

    baselines: Baselines = None
    feature_mask: TensorOrTuple | None = None
    additional_forward_args: object = None

    def for_other_rows(self, size: int, name: str = "validation") -> "CaptumArgs":
        """Return the arguments that other inputs share with these ``size`` inputs.

        Baselines and groups are left out, since a bound model knows them. ``name`` is the keyword
        that holds the other inputs.
        """
        args, per_row = format_args(self.additional_forward_args, size)
        if any(per_row):
            raise ValueError(
                f"{name} cannot share additional_forward_args that hold one row per input. Fit "
                "with the training inputs' own, and then pass the others' to evaluate or compare."
            )
        return CaptumArgs(additional_forward_args=args or None)


def format_inputs(inputs: object, name: str = "inputs") -> Tensors:
    """Return a tuple of detached, finite tensors that share a non-empty batch dimension."""
    tensors = inputs if isinstance(inputs, tuple) else (inputs,)
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(
            f"{name} must be a tensor or a tuple of tensors; got {type(inputs).__name__}. "
            "For texts, call explain(), or use the encode() of a TextClassifier or TextFunction."
        )
    shapes = [tuple(x.shape) for x in tensors]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"{name} must share a leading batch dimension; got shapes {shapes}.")
    if any(x.numel() == 0 for x in tensors):
        raise ValueError(f"{name} is empty: got shapes {shapes}.")
    for tensor in tensors:
        check_finite(name, tensor)
    return tuple(x.detach() for x in tensors)


def check_finite(name: str, tensor: Tensor) -> None:
    """Raise, naming the first such row, if ``tensor`` holds NaN or infinity."""
    if tensor.is_floating_point() and not (finite := tensor.isfinite()).all():
        row = int((~finite.reshape(len(tensor), -1)).any(dim=1).nonzero()[0])
        place = f", first in row {row}" if len(tensor) > 1 else ""
        raise ValueError(f"Found NaN or infinite values in {name}{place}.")


def format_args(args: object, size: int) -> tuple[tuple[Any, ...], tuple[bool, ...]]:
    """Return the additional arguments as a tuple, and which of them hold one row per example."""
    values = () if args is None else args if isinstance(args, tuple) else (args,)
    values = tuple(x.detach() if isinstance(x, Tensor) else x for x in values)
    return values, tuple(isinstance(x, Tensor) and x.shape[:1] == (size,) for x in values)


def format_baselines(baselines: Baselines, inputs: Tensors, size: int) -> Tensors:
    """Return one baseline per input, of that input's dtype, with one row or ``size``."""
    if baselines is None:
        if not all(x.is_floating_point() or x.dtype == torch.bool for x in inputs):
            raise ValueError(
                "Integer inputs need explicit baselines, because 0 is a real id or category. "
                "Pass baselines=<the value that stands for 'absent'>, one per input tensor."
            )
        baselines = 0
    formatted = []
    for value, x in zip(_one_per_input("baselines", baselines, inputs), inputs, strict=True):
        if not isinstance(value, Real | Tensor):
            raise TypeError(f"baselines must be numbers or tensors; got {type(value).__name__}.")
        exact = (
            value.detach()
            if isinstance(value, Tensor)
            else torch.tensor(float(value), dtype=torch.float64)
        )
        exact = _broadcast("baselines", exact, x, size)
        check_finite("baselines", exact)
        cast = exact.to(x.dtype)
        if not x.is_floating_point() and not torch.equal(cast.to(exact.dtype), exact):
            raise ValueError(f"baselines for an input of {x.dtype} must be values of that type.")
        formatted.append(cast.to(x.device))
    return tuple(formatted)


def format_feature_mask(mask: TensorOrTuple, inputs: Tensors, size: int) -> Tensors:
    """Return one tensor of group ids per input, with one row or ``size``.

    A mask with fewer rows is repeated row by row where that fills the batch, because
    ``sensitivity_max`` repeats the inputs in that way and leaves the mask as it is.
    """
    formatted = []
    masks = mask if isinstance(mask, tuple) else (mask,)
    for ids, x in zip(_one_per_input("feature_mask", masks, inputs), inputs, strict=True):
        if not isinstance(ids, Tensor) or ids.is_floating_point():
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise TypeError(f"feature_mask must hold tensors of integer group ids; got {found}.")
        if ids.dim() == x.dim() and 1 < len(ids) < size and size % len(ids) == 0:
            ids = ids.repeat_interleave(size // len(ids), dim=0)
        formatted.append(_broadcast("feature_mask", ids.to(x.device, torch.long), x, size))
    return tuple(formatted)


def _one_per_input(name: str, value: object, inputs: Tensors) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,) * len(inputs)
    if len(values) != len(inputs):
        raise ValueError(
            f"{name} needs one entry for each of the {len(inputs)} input tensors; "
            f"got {len(values)}."
        )
    return values


def _broadcast(name: str, value: Tensor, x: Tensor, size: int) -> Tensor:
    rows = size if value.dim() == x.dim() and len(value) != 1 else 1
    try:
        return value.expand(rows, *x.shape[1:])
    except RuntimeError:
        raise ValueError(
            f"{name} of shape {tuple(value.shape)} cannot be broadcast to inputs of shape "
            f"{(size, *x.shape[1:])}."
        ) from None


def listed_targets(target: object) -> list[object] | None:
    """Return a per-example target as a list, or ``None`` if all examples share one target."""
    if isinstance(target, Tensor | np.ndarray):
        if target.ndim > 1 and np.prod(target.shape) != 1:
            raise ValueError(
                f"A target tensor must have one dimension; got shape {tuple(target.shape)}."
            )
        entries: list[object] = target.reshape(-1).tolist()
        return None if len(entries) == 1 else entries
    if isinstance(target, Sequence) and not isinstance(target, str | tuple):
        return target if isinstance(target, list) else list(target)
    return target.tolist() if hasattr(target, "iloc") and hasattr(target, "tolist") else None


def resolve_target(
    target: object, size: int, outputs: OutputSpace, name: str = "target"
) -> Tensor | None:
    """Return the class to explain for each example, or ``None`` for the predicted class."""
    if target is None:
        return None
    entries = listed_targets(target)
    if entries is None:
        shared = target.item() if isinstance(target, Tensor | np.ndarray) else target
        return torch.full((size,), _class_index(shared, outputs, name))
    if len(entries) != size:
        raise ValueError(f"{name} has {len(entries)} entries for {size} examples.")
    return torch.tensor([_class_index(entry, outputs, name) for entry in entries], dtype=torch.long)


def _class_index(target: object, outputs: OutputSpace, name: str) -> int:
    if isinstance(target, str):
        if target not in outputs.labels:
            advice = " An answer to explain goes into Prompt(context, question, answer)."
            raise ValueError(
                f"{name} {target!r} is not among the labels {outputs.labels!r:.300}."
                + advice * (outputs.labels == ("log-probability",))
            )
        return outputs.labels.index(target)
    indices = target if isinstance(target, tuple) else (target,)
    if not all(isinstance(i, Integral) and not isinstance(i, bool) for i in indices):
        raise TypeError(
            f"{name} must be an integer, a label's name or a tuple of indices, or a list or tensor "
            f"with one per example; got {target!r}."
        )
    shape = outputs.shape or (1,)
    if len(indices) != len(shape) or not all(
        -n <= i < n for i, n in zip(indices, shape, strict=True)
    ):
        if outputs.is_single:
            raise ValueError(
                f"{name}={target!r} is impossible: this model has a single output. As in Captum, "
                "target=0 explains that output, which is the positive class. Use None for the "
                f"predicted class, or a name from {outputs.labels}."
            )
        raise ValueError(f"{name}={target!r} does not index one output of shape {shape}.")
    return 1 if outputs.is_single else int(np.ravel_multi_index(indices, shape, mode="wrap"))


def in_shape_of(scores: Tensor, x: Tensor) -> Tensor:
    """Repeat token scores along an embedding dimension, and match a float64 input's precision."""
    scores = scores.reshape(*scores.shape, *[1] * (x.dim() - scores.dim())).expand(x.shape)
    return scores.to(torch.promote_types(scores.dtype, x.dtype)).contiguous()
