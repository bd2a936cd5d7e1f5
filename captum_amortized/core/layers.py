"""Hooks on the user's model, to capture its inner layers or to sort its packed sequences.

When a model is first asked for hidden states or attention weights, transformers adds forward hooks
to its layers and never removes them. They are closures, so the model can no longer be pickled.
"""

import difflib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from captum_amortized.core.modules import hooked, modules_below

_CAPTURING = "transformers.utils.output_capturing"

T = TypeVar("T")

_NOT_ON_THE_CPU = "'lengths' argument should be a 1D CPU"
_WRONG_DEVICE = (_NOT_ON_THE_CPU, "same device", "MPS device")


def find_layer(root: nn.Module, name: str) -> nn.Module:
    """Return the submodule that ``named_modules`` calls ``name``, or raise with suggestions."""
    layers: dict[str, nn.Module] = dict(root.named_modules(remove_duplicate=False))
    if name and name in layers:
        return layers[name]
    endings = [known for known in layers if known.endswith(f".{name}")]
    close = endings or difflib.get_close_matches(name, layers) or list(root._modules)
    raise ValueError(
        f"backbone must be 'hidden', 'embeddings', 'scratch', a torch module, or the names of "
        f"layers; the model has no layer {name!r}. Some of its layers are {close[:8]}."
    )


@contextmanager
def capturing(root: nn.Module, names: Sequence[str]) -> Iterator[list[Tensor]]:
    """Yield a list that, after the block, holds each named layer's first output, batch first."""
    seen: dict[str, Any] = {}
    outputs: list[Tensor] = []

    def keep(name: str, output: Any) -> None:
        seen.setdefault(name, output)

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(hooked(root.get_submodule(name), partial(keep, name)))
        yield outputs
    outputs += [_as_tensor(seen.get(name), name, root.get_submodule(name)) for name in names]


def _as_tensor(output: Any, name: str, layer: nn.Module) -> Tensor:
    while isinstance(output, tuple | list | dict) and not isinstance(output, PackedSequence):
        output = next(iter(output.values() if isinstance(output, dict) else output), None)
    if isinstance(output, PackedSequence):
        return pad_packed_sequence(output, batch_first=True)[0]
    if not isinstance(output, Tensor):
        raise ValueError(f"The layer {name!r} gives no tensor in a prediction. Name another.")
    flags = (part.batch_first for part in layer.modules() if hasattr(part, "batch_first"))
    return output.transpose(0, 1) if output.dim() == 3 and not next(flags, True) else output


def hookable_copy(module: nn.Module) -> nn.Module:
    """Return a copy for one call, which shares the weights and keeps any new hooks to itself.

    Removing the hooks after the call instead would break another thread's call that needs them.
    """
    if isinstance(module, torch.jit.ScriptModule):
        return module
    copied = object.__new__(type(module))
    vars(copied).update(
        vars(module),
        _modules={k: x if x is None else hookable_copy(x) for k, x in module._modules.items()},
        _forward_hooks=module._forward_hooks.copy(),
        _forward_hooks_with_kwargs=module._forward_hooks_with_kwargs.copy(),
        _compiled_call_impl=None,  # It would call the original.
    )
    for name in vars(module).keys() & {"forward", "_old_forward"}:  # As accelerate sets them.
        vars(copied)[name] = _rebound(vars(module)[name], module, copied)
    if recorders := getattr(type(module), "_can_record_outputs", None):
        _register(module, recorders)
    return copied


def remove_capture_hooks(roots: Iterable[nn.Module]) -> None:
    """Remove the hooks that earlier calls left. transformers adds them again when it needs them."""
    for module in modules_below(roots):
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__module__", None) == _CAPTURING:
                del module._forward_hooks[key]


def _rebound(function: Any, module: nn.Module, copied: nn.Module) -> Any:
    """Return a method or partial of ``module`` as the same one of ``copied``."""
    if isinstance(function, MethodType) and function.__self__ is module:
        return MethodType(function.__func__, copied)
    if isinstance(function, partial) and function.args and function.args[0] is module:
        return partial(function.func, copied, *function.args[1:], **function.keywords)
    return function


def _register(model: nn.Module, recorders: Any) -> None:
    """Tell transformers which layers to capture. Only a constructor does so, not unpickling."""
    registry = getattr(sys.modules.get(_CAPTURING), "_CAN_RECORD_REGISTRY", {})
    registry.setdefault(str(type(model)), recorders)


def call_sorted(function: Callable[..., T], arguments: Sequence[Any]) -> T:
    """Return ``function(*arguments)``, calling it again with sorted rows if it demands those.

    By default ``pack_padded_sequence`` refuses rows that are not in order of decreasing length,
    and queries come in any order. The result, a tensor or a tuple of them, is in the given order.
    """
    try:
        return _call_with_cpu_lengths(function, arguments)
    except RuntimeError as error:
        size = len(arguments[0])
        per_row = [x for x in arguments if _has_rows(x, size)]
        lengths = _refused_lengths(error, per_row)
        if lengths is None or not _has_rows(lengths, size):
            raise
    order = lengths.cpu().argsort(descending=True, stable=True)

    def reordered(x: Any, rows: Tensor) -> Any:
        if isinstance(x, tuple):
            return tuple(reordered(part, rows) for part in x)
        return x[rows] if _has_rows(x, size) else x

    in_order = _call_with_cpu_lengths(function, reordered(tuple(arguments), order))
    result: T = reordered(in_order, order.argsort())
    return result


def _call_with_cpu_lengths(function: Callable[..., T], arguments: Sequence[Any]) -> T:
    """Return ``function(*arguments)``, with the lengths moved to the CPU if it demands that.

    All of a model's arguments are moved to its device, but ``pack_padded_sequence`` accepts lengths
    only on the CPU. Other models need their lengths on the device, and other integer arguments
    look just like lengths. So the arguments to move back are found by trying, the fewest first.
    """
    try:
        return function(*arguments)
    except RuntimeError as error:
        if _NOT_ON_THE_CPU not in str(error):
            raise
        candidates = [i for i, x in enumerate(arguments) if _may_be_lengths(x)]
        for moved in (c for n in range(len(candidates)) for c in combinations(candidates, n + 1)):
            try:
                return function(*(x.cpu() if i in moved else x for i, x in enumerate(arguments)))
            except RuntimeError as other:
                if not any(words in str(other) for words in _WRONG_DEVICE):
                    raise
        raise


def _may_be_lengths(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() == 1 and not x.is_floating_point()


def _has_rows(x: object, size: int) -> bool:
    return isinstance(x, Tensor) and x.shape[:1] == (size,)


def _refused_lengths(error: RuntimeError, tensors: list[Tensor]) -> Tensor | None:
    """Return the lengths that ``error`` calls unsorted. The model may have computed them itself."""
    if "must be sorted in decreasing order" not in str(error):
        return None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is pack_padded_sequence.__code__:
            return torch.as_tensor(frame.f_locals["lengths"])
    # A scripted model leaves no frames.
    return next(filter(_may_be_lengths, tensors), None)
