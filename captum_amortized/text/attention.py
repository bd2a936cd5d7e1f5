"""Reading a model's attention and gating it, through transformers' attention interface.

The interface is chosen by the config, so the model is called through a copy that shares its
weights and has a config of its own.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.layers import hookable_copy
from captum_amortized.core.modules import modules_below, transformer_in

_NAME = "captum_amortized"
_EAGER = "eager_attention_forward"
_ROWS_AT_ONCE = 256
#: A gate of 0 counts as this, which hides a token but keeps its position.
SMALLEST_GATE = 1e-30

#: The ways of reading attention, as ``Shortcuts`` numbers them. The last reads none.
INTERFACE, ALL_AT_ONCE, UNREAD = range(3)


class _Layer(NamedTuple):
    """The arguments of one layer's call of the attention interface."""

    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]

    def attend(self, rows: slice, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the outputs and weights of some queries, from the architecture's own function.

        That function knows of any capped scores or attention sinks. ``bias`` joins the mask.
        """
        module, query, key, value, mask, options = self
        if options.get("position_bias") is not None:
            options = options | {"position_bias": options["position_bias"][:, :, rows]}
        is_causal = options.get("is_causal")
        if mask is not None:
            mask = mask[:, :, rows]
        elif getattr(module, "is_causal", True) if is_causal is None else is_causal:
            places = torch.arange(key.shape[2], device=key.device)
            mask = (places <= places[-query.shape[2] :, None][rows])[None, None]
        if mask is not None and mask.dtype == torch.bool:
            mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        if bias is not None:
            mask = bias.to(query) if mask is None else mask + bias.to(query)
        function = getattr(sys.modules[type(module).__module__], _EAGER)
        outputs, weights = function(module, query[:, :, rows], key, value, mask, **options)
        return outputs, weights


def best_reader(model: Any) -> int:
    """Return the first way of reading that a model offers. A few old ones lack the interface."""
    layers = {type(x) for x in model.modules() if hasattr(x, "is_causal")}
    has_eager = all(hasattr(sys.modules.get(x.__module__), _EAGER) for x in layers)
    has_interface = layers and has_eager and model._can_set_attn_implementation()
    return INTERFACE if has_interface else ALL_AT_ONCE


def call_reading(
    model: nn.Module,
    inputs: dict[str, Any],
    reader: int,
    n_rows: int,
    reduce: Callable[[Tensor], Tensor],
    record: Callable[[Tensor], object],
    field: str = "attentions",
) -> Any:
    """Call a model, and pass ``reduce`` of each layer's last rows of weights to ``record``.

    Through the interface, only a few rows of weights are held at once, so memory stays linear.

    Args:
        model: The model, or a module around it.
        inputs: Its keywords.
        reader: The way of reading.
        n_rows: How many of the last queries to read.
        reduce: Maps ``(B, heads, rows, L)`` weights to a smaller tensor with the same rows.
        record: Receives those, joined for each layer.
        field: The name of the weights among the model's outputs.
    """
    if reader == UNREAD:
        return (hookable_copy(model) if inputs.get("output_hidden_states") else model)(**inputs)
    if reader == INTERFACE:
        inner = transformer_in(model)
        allows_sdpa = inner._supports_sdpa and inner.config._attn_implementation != "eager"
        attend = partial(_attend_reading, n_rows, reduce, record, allows_sdpa)
        return _attending_copy(model, attend)(**inputs)
    outputs = _with_attention(model, "eager")[0](**inputs, output_attentions=True)
    for weights in outputs.get(field) or ():
        record(reduce(weights[:, :, -n_rows:]))
    return outputs


def gated(
    model: nn.Module,
    gates: Tensor,
    *,
    skips_causal: bool = False,
    seen: list[tuple[Tensor, Tensor]] | None = None,
) -> nn.Module:
    """Return a copy of the model in which the logarithms of gates are added to attention logits.

    The gates are ``(B, 1 or queries, keys)``. They belong to the last keys, so that a class token
    or an adapter's virtual tokens stay as they are. ``skips_causal`` spares a decoder's own tokens.
    ``seen`` gets each gated layer's attention weights, and the logarithms for each of its heads.
    """
    bias = gates.clamp(min=SMALLEST_GATE).log()[:, None]

    def attend(layer: _Layer) -> Tensor:
        if skips_causal and layer.module.is_causal:
            return layer.attend(slice(None))[0]
        own = F.pad(bias, (layer.key.shape[2] - bias.shape[3], 0))
        own = own if seen is None else own.expand(-1, layer.query.shape[1], -1, -1)
        outputs, weights = layer.attend(slice(None), own)
        if seen is not None:
            seen.append((weights.detach(), own))
        return outputs

    return _attending_copy(model, attend)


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


def _attend_reading(
    n_rows: int,
    reduce: Callable[[Tensor], Tensor],
    record: Callable[[Tensor], object],
    allows_sdpa: bool,
    layer: _Layer,
) -> Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    module, query, key, value, mask, options = layer

    def parts(start: int, end: int) -> Iterator[tuple[Tensor, Tensor]]:
        edges = [*range(start, end, _ROWS_AT_ONCE), end]
        return (layer.attend(slice(*rows)) for rows in pairwise(edges))

    n_unread = max(query.shape[2] - n_rows, 0)
    read = [(outputs, reduce(weights)) for outputs, weights in parts(n_unread, query.shape[2])]
    record(torch.cat([reduced for _, reduced in read], dim=2))
    if n_unread and allows_sdpa and options.get("softcap") is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]
    return torch.cat([outputs for outputs, _ in chain(parts(0, n_unread), read)], dim=1)
