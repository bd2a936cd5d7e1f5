"""Calling Hugging Face classifiers, exported graphs, and users' own functions of token ids."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.layers import capturing, hookable_copy
from captum_amortized.core.model import Layers
from captum_amortized.core.modules import (
    call_in_batches,
    calling,
    example_inputs,
    fixed_size,
    hooked,
    is_hugging_face,
    modules_behind,
    name_of,
    spread_layers,
    transformer_in,
)
from captum_amortized.text.runner import Inputs, Result, TokenRunner

#: The end of every message that refuses a model.
SUPPORTED = (
    "The manual's page 'Supported models' lists what can be explained. For anything else, pass a "
    "function from a list of strings to their scores."
)

_NAMES = ("input_ids", "attention_mask", "token_type_ids")

#: The tokenizer's fields, each with the names that a parameter for it may have.
_FIELDS = {
    "input_ids": ("input_ids", "ids", "token_ids"),
    "attention_mask": ("attention_mask", "attention_masks", "attn_mask", "input_mask", "mask"),
    "token_type_ids": ("token_type_ids", "token_types", "type_ids", "segment_ids"),
}
_FIELD_OF = {name: field for field, names in _FIELDS.items() for name in names}
#: A first parameter with one of these names gets a dict of all the fields.
_DICTIONARIES = ("batch", "encoded", "encoding", "encodings", "features")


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
        model, inputs, embeddings = self._with_gates(model, inputs, embeddings)
        names = [layer for layer in layers if isinstance(layer, str)]
        options = {"return_dict": True, "output_hidden_states": len(layers) > len(names)}
        if "use_cache" in self._parameters:
            options["use_cache"] = False
        replacing = replacing_output(self.embedding, embeddings)
        with replacing, capturing(model, names) as named, calling([model]):
            result = self._reading(model, layers)(**inputs | options)
        states = result.get("encoder_hidden_states") or result.get("hidden_states")
        chosen = named or [states[layer] for layer in layers]
        if any(x.dim() != 3 for x in chosen):
            raise ValueError(f"Each of the layers {layers} must give a vector for every token.")
        width, start = ids.shape[1], self._n_prompt_tokens
        return self._result(result, inputs, [per_token(x, width, start) for x in chosen])

    def _reading(self, model: nn.Module, layers: Layers) -> Callable[..., Any]:
        """Return what to call for the states of ``layers``."""
        return hookable_copy(model) if any(isinstance(x, int) for x in layers) else model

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
    config = model.config.get_text_config()
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if limit is None or limit <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):  # These stretch the positions.
        trained = rope.get("original_max_position_embeddings", limit)
        limit = max(limit, int(trained * (rope.get("factor") or 1)))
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


class GraphRunner(TokenRunner):
    """Runs a graph that takes ids, then perhaps an attention mask and token types."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._n_rows, self._length = fixed_size(model, 0), fixed_size(model, 1)
        self._keywords: dict[str, Any] = {}
        if isinstance(model, torch.jit.ScriptModule):
            names = [x.name for x in model.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
        else:  # An exported model wants its arguments in the form that it was exported with.
            positional, keywords = model._in_spec.unflatten(example_inputs(model))
            names = [x.name for x in model.graph.find_nodes(op="placeholder")][: len(positional)]
            self._keywords = {name: None if name in _NAMES else x for name, x in keywords.items()}
        self._positional = [x if x in _NAMES else y for x, y in zip(names, _NAMES, strict=False)]

    @property
    def embedding(self) -> nn.Module:
        raise TypeError(
            "A scripted or exported model does not expose its embeddings. Use the original model, "
            "or a method that removes features."
        )

    def facts(self) -> dict[str, Any]:
        return {}

    def position_limit(self) -> int | None:
        return self._length

    def _call(self, inputs: Inputs, embeddings: Tensor | None, layers: Layers) -> Result:
        if embeddings is not None:
            raise TypeError("A scripted or exported model reads token ids, and no embeddings.")
        ids = inputs["input_ids"]
        extra = (0, (self._length or ids.shape[1]) - ids.shape[1])
        padded = {name: F.pad(inputs.get(name, torch.zeros_like(ids)), extra) for name in _NAMES}
        padded["input_ids"] = F.pad(ids, extra, value=self.pad_id)

        def call(rows: Tensor) -> Tensor:
            named = {k: padded[k][rows] if k in padded else x for k, x in self._keywords.items()}
            with calling([self.model]):
                result = self.model(*(padded[name][rows] for name in self._positional), **named)
            if isinstance(result, Mapping):
                result = result["logits"]
            logits: Tensor = result if isinstance(result, Tensor) else result[0]
            if logits.dim() != 2:
                raise TypeError("The model does not give one row of logits per text.")
            return logits

        return call_in_batches(call, self._n_rows, torch.arange(len(ids))), []


def takes_token_ids(function: object) -> bool:
    """Whether ``function`` has a parameter that is named after one of the tokenizer's fields."""
    try:
        return callable(function) and bool(_FIELDS.keys() & inspect.signature(function).parameters)
    except (TypeError, ValueError):  # A compiled function may have no signature.
        return False


class FunctionModule(nn.Module):
    """A function as a module, whose submodules are those that the function refers to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.training = function, False
        self.referred = nn.ModuleList(dict.fromkeys(modules_behind(function)))

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


class CallableRunner(TokenRunner):
    """Runs a module with those of the tokenizer's fields that it takes, and nothing else.

    The module calls any Hugging Face encoder inside it in its own way, so that encoder's hidden
    states are read with hooks.
    """

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        self.inner = inner = transformer_in(model)
        config = None if inner is None else inner.config.get_text_config()
        super().__init__(model, tokenizer, getattr(config, "pad_token_id", None))
        function = model.function if isinstance(model, FunctionModule) else model.forward
        self._name = name_of(function if isinstance(model, FunctionModule) else model)
        self._parameters = list(inspect.signature(function).parameters.values())
        self._n_ids: int = getattr(tokenizer, "vocab_size", 0)
        self._arguments({name: torch.empty(0) for name in _FIELDS})  # Refuse it early if need be.
        if config is not None:
            self.hidden_layers = spread_layers(config.num_hidden_layers)

    @property
    def embedding(self) -> nn.Module:
        if self.inner is not None:
            return input_embedding(self.inner)
        tables = (x for x in self.model.modules() if isinstance(x, nn.Embedding))
        if (table := next((x for x in tables if x.num_embeddings >= self._n_ids), None)) is None:
            raise TypeError(
                f"{self._name} has no nn.Embedding for the tokenizer's vocabulary. Use a method "
                "that removes features."
            )
        return table

    def position_limit(self) -> int | None:
        return None if self.inner is None else position_limit(self.inner)

    def _call(self, inputs: Inputs, embeddings: Tensor | None, layers: Layers) -> Result:
        size, width = inputs["input_ids"].shape
        model, inputs, embeddings = self._with_gates(self.model, inputs, embeddings)
        positional, keywords = self._arguments(inputs)
        names = [layer for layer in layers if isinstance(layer, str)]
        with ExitStack() as stack:
            if embeddings is not None:
                stack.enter_context(replacing_output(self.embedding, embeddings))
            named = stack.enter_context(capturing(self.model, names))
            wants_states = len(layers) > len(names)
            states = stack.enter_context(_hidden_states(self.inner)) if wants_states else []
            with calling([model]):
                result = model(*positional, **keywords)
        if wants_states and not states:
            raise ValueError(
                f"{self._name} does not call the layers of its {name_of(self.inner)}, so there are "
                "no hidden states to read. Pass backbone='embeddings' or 'scratch'."
            )
        chosen = named or [states[min(int(layer), len(states) - 1)] for layer in layers]
        if any(x.dim() != 3 or len(x) != size for x in chosen):
            raise ValueError(f"Each of the layers {layers} must give a vector for every token.")
        return self._outputs(result, size), [per_token(x, width) for x in chosen]

    def _arguments(self, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
        """Match the fields with the parameters by name. An unknown first one gets the ids."""
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        left = dict(inputs)
        for index, parameter in enumerate(self._parameters):
            is_required = parameter.default is parameter.empty
            field = _FIELD_OF.get(parameter.name, None if index else "input_ids")
            if parameter.kind is parameter.VAR_KEYWORD:
                keywords |= left
            elif index == 0 and parameter.name in _DICTIONARIES:
                return [left], {}
            elif field in left or (field == "token_type_ids" and is_required):
                value = left.pop(field, torch.zeros_like(inputs["input_ids"]))
                if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                    positional.append(value)
                else:
                    keywords[parameter.name] = value
            elif is_required and parameter.kind is not parameter.VAR_POSITIONAL:
                raise TypeError(
                    f"{self._name} needs an argument {parameter.name!r}, which is none of the "
                    f"tokenizer's fields: {', '.join(_FIELDS)}. Pass a function that takes some of "
                    "those, and calls it."
                )
        return positional, keywords

    def _outputs(self, result: Any, size: int) -> Tensor:
        """Return the ``(B, C)`` outputs in a tensor, a tuple or an object with ``logits``."""
        found: Any = result.get("logits") if isinstance(result, Mapping) else result
        found = getattr(found, "logits", found)
        if isinstance(found, tuple | list):  # A loss may come first, as None or as a number.
            found = next((x for x in found if isinstance(x, Tensor) and x.dim()), None)
        is_tensor = isinstance(found, Tensor) and found.dim() <= 2
        # A model that ends in squeeze() drops the axis of a single row.
        if is_tensor and (found.shape[:1] == (size,) or (size == 1 and found.dim() < 2)):
            outputs: Tensor = found.reshape(size, -1)
            return outputs
        shown = tuple(found.shape) if isinstance(found, Tensor) else f"a {type(result).__name__}"
        raise TypeError(
            f"{self._name} must return a tensor with one row of outputs for each text. Given "
            f"{size} text{'s' * (size > 1)}, it returned {shown}."
        )


@contextmanager
def _hidden_states(model: Any) -> Iterator[list[Tensor]]:
    """Yield a list that, after the block, holds what ``output_hidden_states`` would have given."""
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    count = model.config.get_text_config().num_hidden_layers
    lists = [x for x in encoder.modules() if isinstance(x, nn.ModuleList) and len(x)]
    # ALBERT has a shorter list, whose layers it calls repeatedly.
    blocks = next((x for x in lists if len(x) == count), lists[0])
    first: list[Any] = []
    outputs: list[Any] = []
    last: list[Any] = []
    states: list[Tensor] = []
    with ExitStack() as hooks:
        hooks.enter_context(hooked(blocks[0], first.append, inputs=True))
        hooks.enter_context(hooked(encoder, last.append))
        for block in dict.fromkeys(blocks):
            hooks.enter_context(hooked(block, outputs.append))
        yield states
    if outputs:
        # The encoder may normalize its last layer's output.
        found = [first[0], *outputs[:count][:-1], (last or outputs[:count][-1:])[0]]
        states += [x if isinstance(x, Tensor) else x[0] for x in found]
