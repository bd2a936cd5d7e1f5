"""Reading a model's attention weights, through transformers' attention interface.

The interface is chosen by the config, so the model is called through a copy that shares its
weights and has a config of its own.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captum_amortized.core.capture_hooks import hookable_copy
from captum_amortized.core.modules import modules_below

_NAME = "captum_amortized"
_EAGER = "eager_attention_forward"
_ROWS_AT_ONCE = 256


class _Layer(NamedTuple):
    """The arguments of one layer's call of the attention interface."""

    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]

    def attend(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Return the outputs and weights of some queries, from the architecture's own function.

        That function knows of any capped scores or attention sinks.
        """
        module, query, key, value, mask, options = self
        if mask is not None:
            mask = mask[:, :, rows]
        elif getattr(module, "is_causal", True):
            places = torch.arange(key.shape[2], device=key.device)
            mask = (places <= places[-query.shape[2] :, None][rows])[None, None]
        if mask is not None and mask.dtype == torch.bool:
            mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        function = getattr(sys.modules[type(module).__module__], _EAGER)
        outputs, weights = function(module, query[:, :, rows], key, value, mask, **options)
        return outputs, weights

    def attend_in_parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield ``attend`` for all queries, a few at a time."""
        for start in range(0, self.query.shape[2], _ROWS_AT_ONCE):
            yield self.attend(slice(start, start + _ROWS_AT_ONCE))


def can_record(model: Any) -> bool:
    """Whether the model uses the attention interface. A few old architectures do not."""
    layers = {type(x) for x in model.modules() if hasattr(x, "is_causal")}
    has_eager = all(hasattr(sys.modules.get(x.__module__), _EAGER) for x in layers)
    return bool(layers) and has_eager and model._can_set_attn_implementation()


def recording_copy(model: Any, n_rows: int, record: Callable[[Tensor], object]) -> nn.Module:
    """Return a model that passes on each layer's ``(B, heads, n_rows, L)`` last rows of weights.

    The weights of the other rows are never held, so memory stays linear in the length.
    """
    allows_sdpa = model._supports_sdpa and model.config._attn_implementation != "eager"
    return _attending_copy(model, partial(_record_last_rows, n_rows, record, allows_sdpa))


def averaging_copy(model: Any, record: Callable[[Tensor], object]) -> nn.Module:
    """Return a model that passes on each layer's ``(B, L, L)`` weights, averaged over its heads."""
    return _attending_copy(model, partial(_record_mean, record))


def eager_copy(model: nn.Module) -> nn.Module:
    """Return a model that gives its attention weights for ``output_attentions=True``."""
    return _with_attention(model, "eager")[0]


def _with_attention(model: nn.Module, name: str) -> tuple[nn.Module, list[Any]]:
    """Return a copy of the model with another attention function, and its new configs."""
    twin = hookable_copy(model)
    owners: list[Any] = [x for x in modules_below([twin]) if "config" in vars(x)]
    configs = copy.deepcopy({id(x.config): x.config for x in owners})
    for module in owners:
        vars(module)["config"] = configs[id(module.config)]
    for config in configs.values():
        config._attn_implementation = name
    return twin, list(configs.values())


def _attending_copy(model: nn.Module, attend: Callable[..., Tensor]) -> nn.Module:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    twin, configs = _with_attention(model, _NAME)
    for config in configs:
        vars(config)[_NAME] = attend
    return twin


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Hand a layer's attention to the function in its config."""
    layer = _Layer(module, query, key, value, attention_mask, options)
    return vars(module.config)[_NAME](layer), None


def _record_last_rows(
    n_rows: int, record: Callable[[Tensor], object], allows_sdpa: bool, layer: _Layer
) -> Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    record(layer.attend(slice(-n_rows, None))[1])
    module, query, key, value, mask, options = layer
    if allows_sdpa and options.get("softcap") is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    return torch.cat([outputs for outputs, _ in layer.attend_in_parts()], dim=1)


def _record_mean(record: Callable[[Tensor], object], layer: _Layer) -> Tensor:
    parts = ((outputs, weights.mean(dim=1)) for outputs, weights in layer.attend_in_parts())
    outputs, means = (torch.cat(x, dim=1) for x in zip(*parts, strict=True))
    record(means)
    return outputs
