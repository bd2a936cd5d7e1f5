"""Calling a Hugging Face sequence classifier, and reading its hidden states."""

import copy
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized.core.capture_hooks import hookable_copy
from captum_amortized.core.huggingface import is_hugging_face, spread_layers, transformer_in
from captum_amortized.core.layers import capturing
from captum_amortized.core.model import Layers
from captum_amortized.core.modules import calling, hooked
from captum_amortized.text.runner import Inputs, Result, TokenRunner

#: The end of every message that refuses a model.
SUPPORTED = (
    "The manual's page 'Supported models' lists what can be explained. For anything else, pass a "
    "function from a list of strings to their scores."
)


class HuggingFaceRunner(TokenRunner):
    """Runs a Hugging Face sequence classifier, which may be wrapped by PEFT.

    Attributes:
        config: The config of the text model inside any wrapper.
    """

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        inner = transformer_in(model)
        if inner is None:
            raise TypeError(f"model must be a Hugging Face model; got {type(model).__name__}.")
        self.inner, self.config = inner, inner.config.get_text_config()
        pad_id = getattr(self.config, "pad_token_id", None)
        super().__init__(model, tokenizer, pad_id)
        self.hidden_layers = spread_layers(self.config.num_hidden_layers)
        self._parameters = set(inspect.signature(self.inner.forward).parameters)
        adapter = getattr(model, "active_peft_config", None)
        self._n_prompt_tokens: int = getattr(adapter, "num_virtual_tokens", None) or 0
        # A decoder finds each row's last token through config.pad_token_id, so it needs one.
        self._lacks_pad = pad_id is None

    @property
    def embedding(self) -> nn.Module:
        return input_embedding(self.inner)

    def position_limit(self) -> int | None:
        limit = position_limit(self.inner)
        return limit and limit - self._n_prompt_tokens

    def _group_keys(self, inputs: Inputs) -> Tensor | None:
        if not self.config.is_encoder_decoder:
            return None
        is_end: Tensor = inputs["input_ids"] == self.config.eos_token_id
        return is_end.sum(dim=1)  # BART needs the same number of end tokens in every row.

    def _call(self, inputs: Inputs, embeddings: Tensor | None, layers: Layers) -> Result:
        model, ids = self.model, inputs["input_ids"]
        if self._lacks_pad:
            attended = inputs["attention_mask"].bool()
            used = set(ids[attended].unique().tolist())
            pad_id = next(i for i in (self.pad_id, *range(len(used) + 1)) if i not in used)
            model = _with_pad_id(model, pad_id)
            inputs = inputs | {"input_ids": ids.masked_fill(~attended, pad_id)}
        names = [layer for layer in layers if isinstance(layer, str)]
        options = {"return_dict": True, "output_hidden_states": len(layers) > len(names)}
        if "use_cache" in self._parameters:
            options["use_cache"] = False
        replacing = replacing_output(self.embedding, embeddings)
        with replacing, capturing(model, names) as named, calling([model]):
            result = self._forward(model, inputs | options, layers)
        states = result.get("encoder_hidden_states") or result.get("hidden_states")
        chosen = named or [states[layer] for layer in layers]
        if any(x.dim() != 3 for x in chosen):
            raise ValueError(f"Each of the layers {layers} must give a vector for every token.")
        width, start = ids.shape[1], self._n_prompt_tokens
        return self._result(result, inputs, [per_token(x, width, start) for x in chosen])

    def _forward(self, model: nn.Module, arguments: dict[str, Any], layers: Layers) -> Any:
        """Return what the model returns."""
        return (hookable_copy(model) if arguments["output_hidden_states"] else model)(**arguments)

    def _result(self, returned: Any, inputs: Inputs, states: list[Tensor]) -> Result:
        """Return the logits in what the model returned, and the states."""
        logits = returned.get("logits")
        if logits is None or logits.dim() != 2:
            raise TypeError(
                f"{type(self.inner).__name__} is not supported as a classifier, since it does not "
                f"give one row of logits per text. {SUPPORTED}"
            )
        return logits, states


def per_token(states: Tensor, width: int, n_prompt_tokens: int = 0) -> Tensor:
    """Return one vector for each of the input's ``width`` tokens.

    Prompt tuning adds positions in front, Longformer pads behind, and Funnel pools neighbours.
    """
    length = states.shape[1]
    if length < width:
        return states[:, torch.arange(width, device=states.device) * length // width]
    start = min(n_prompt_tokens, length - width)
    return states[:, start : start + width]


def input_embedding(model: Any) -> nn.Module:
    """Return the module that embeds the input ids. BART's shared one is never called itself."""
    reader = model.get_encoder() if model.config.get_text_config().is_encoder_decoder else model
    module: nn.Module = reader.get_input_embeddings()
    return module


def position_limit(model: Any) -> int | None:
    """Return the most tokens that a Hugging Face model has positions for."""
    limit: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or limit <= 0:
        return None
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa counts from the pad id plus one.
    return int(limit - (0 if reserved is None else reserved + 1))


def _with_pad_id(module: nn.Module, pad_id: int) -> nn.Module:
    """Return a copy of ``module`` that shares its weights, and has ``pad_id`` in its config."""
    twin: Any = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, _compiled_call_impl=None)  # It would call the original.
    if is_hugging_face(module):
        twin.__dict__["config"] = copy.copy(module.config)
        twin.config.pad_token_id = pad_id
    else:
        twin.__dict__["_modules"] = {
            name: _with_pad_id(child, pad_id) for name, child in module.named_children()
        }
    copied: nn.Module = twin
    return copied


def replacing_output(module: nn.Module, value: Tensor | None) -> AbstractContextManager[object]:
    """Make the first call of ``module`` in this thread return ``value``.

    Passing ``inputs_embeds`` would be simpler, but decoders then pool the wrong position,
    RoBERTa numbers its positions differently and BART refuses.
    """
    if value is None:
        return nullcontext()
    pending = [value]
    return hooked(module, lambda output: pending.pop().to(output.dtype) if pending else None)
