"""The precision in which the explained model computes, and which differences are only rounding.

The explainer's networks and losses need float32. Autocast would also keep its first casts of
their weights for the whole fit, so that no update would take effect.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from captum_amortized.core.outputs import OutputSpace

_Settings = tuple[tuple[str, torch.dtype], ...]

_DEVICE_TYPES = tuple(filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu")))
_SUSPENDED: ContextVar[_Settings] = ContextVar("suspended_autocast", default=())

#: The path on which the model runs exactly as the user gave it.
AS_GIVEN = "model"
BFLOAT16, ONEDNN = "bfloat16", "onednn"

_CURRENT: ContextVar[tuple[str, str]] = ContextVar("numeric_path", default=(AS_GIVEN, "cpu"))

# Relative to the size of the logits. Half precision keeps under three digits at every layer.
_TOLERANCE = 0.01
_HALF_PRECISION_TOLERANCE = 0.06
# Quantizing DistilBERT for SST-2 to 8 bits moves its logits on the probes by a tenth.
_QUANTIZED_TOLERANCE = 0.25


@contextmanager
def autocast_suspended() -> Iterator[None]:
    """Switch off the user's autocast, except inside ``autocast_resumed``."""
    with ExitStack() as stack:
        if active := _active():
            stack.callback(_SUSPENDED.reset, _SUSPENDED.set(active))
        for device_type, _ in active:
            stack.enter_context(torch.autocast(device_type, enabled=False, cache_enabled=False))
        yield


@contextmanager
def autocast_resumed() -> Iterator[None]:
    """Switch a suspended autocast on again, for a call of the model."""
    with ExitStack() as stack:
        for device_type, dtype in _SUSPENDED.get():
            stack.enter_context(torch.autocast(device_type, dtype))
        yield


def is_autocasting() -> bool:
    """Return whether a call of the model would now run under autocast."""
    return bool(_SUSPENDED.get() or _active())


def _active() -> _Settings:
    enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
    return tuple((name, torch.get_autocast_dtype(name)) for name in enabled)


def faster_paths(device: torch.device) -> list[str]:
    """Return the paths that ``device`` supports, the most promising first."""
    if device.type == "cuda":
        return [BFLOAT16] if torch.cuda.is_bf16_supported(including_emulation=False) else []
    if device.type != "cpu":
        return [BFLOAT16] if torch.amp.is_autocast_available(device.type) else []
    if not (torch._C._has_mkldnn and torch.backends.mkldnn.enabled):
        return []
    return [BFLOAT16, ONEDNN] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [ONEDNN]


@contextmanager
def numeric_path(path: str, device_type: str = "cpu") -> Iterator[None]:
    """Make this thread's calls of the explained model use ``path``."""
    token = _CURRENT.set((path, device_type))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current_path() -> str:
    """Return the path of the innermost ``numeric_path``."""
    return _CURRENT.get()[0]


def path_applied() -> AbstractContextManager[object]:
    """Apply the current path to one call of the model."""
    path, device_type = _CURRENT.get()
    if path == AS_GIVEN or (path == ONEDNN and torch.is_grad_enabled()):
        return nullcontext()
    if path == ONEDNN:
        return _OneDNNLinear()
    # A cache of the cast weights would take half of the model's memory, and is no faster.
    return torch.autocast(device_type, torch.bfloat16, cache_enabled=False)


class _OneDNNLinear(TorchFunctionMode):
    """Sends float32 linear layers to oneDNN. On some CPUs, torch's default is far slower."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and len(args) == 3 and _suits_onednn(*args):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    learned = [weight] if bias is None else [weight, bias]
    return (
        all(map(_is_plain_float32, [x, *learned]))
        and all(tensor.is_contiguous() for tensor in learned)
        and (x.dim() > 1 and weight.dim() == 2 and x.numel() > 0)
        and (bias is None or bias.shape == weight.shape[:1])
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def _is_plain_float32(x: Tensor) -> bool:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_cpu and x.dtype == torch.float32


def is_half_precision(dtype: torch.dtype) -> bool:
    """Return whether a model of this ``dtype`` now computes in less than float32."""
    return dtype.itemsize < 4 or is_autocasting() or current_path() == BFLOAT16


def logits_differ(
    first: Tensor, second: Tensor, outputs: OutputSpace, *, half: bool, quantized: bool = False
) -> bool:
    """Whether two sets of logits are further apart than rounding would put them.

    ``half`` says that either came from half precision, and ``quantized`` that only one of the
    models was quantized.
    """
    first, second = outputs.standardized(first.cpu()), outputs.standardized(second.cpu())
    if outputs.is_exclusive:
        first, second = (x - x.mean(dim=1, keepdim=True) for x in (first, second))
    tolerance = _QUANTIZED_TOLERANCE if quantized else _TOLERANCE
    return values_differ(first, second, half=half, tolerance=tolerance)


def values_differ(
    first: Tensor, second: Tensor, *, half: bool, tolerance: float = _TOLERANCE, size: float = 0.0
) -> bool:
    """Whether two sets of raw outputs are further apart than a share of their norm, or ``size``."""
    first, second = first.cpu().double(), second.cpu().double()
    tolerance = max(tolerance, _HALF_PRECISION_TOLERANCE * half)
    gaps = (first - second).where(first != second, 0)  # Both may be infinite.
    return not gaps.norm() <= tolerance * first.nan_to_num(0, 0, 0).norm().clamp(min=size) + 1e-6
