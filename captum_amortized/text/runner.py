"""Running a classifier of token ids so that no row depends on its batch."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.model import ATTENTION_GATES, VALUE_GATES, Layers
from captum_amortized.core.modules import is_quantized, weights_dtype
from captum_amortized.core.precision import AS_GIVEN, is_half_precision, numeric_path
from captum_amortized.core.reference import Shortcuts
from captum_amortized.core.scope import current_scope
from captum_amortized.errors import warn
from captum_amortized.text.attention import INTERFACE, best_reader, gated
from captum_amortized.text.encoding import DELETED, TextBatch, TokenOptions

#: The model's keyword arguments, each of shape ``(B, L)``.
Inputs = dict[str, Tensor]
#: The logits, and the ``(B, L, H)`` states of some layers.
Result = tuple[Tensor, list[Tensor]]

#: The ways of batching are tried on texts of equal, odd, even and much greater length.
TRIAL_TEXTS = (
    "it is good",
    "it is bad",
    "it is not bad",
    "The plot was slow, and yet the cast made it a warm and funny film.",
)

# Which rows share a call, and whether a pipeline's own padding is added. The fastest comes first.
_BATCHINGS = (
    ("all", False),
    ("same length", False),
    ("same length", True),
    ("single", False),
    ("single", True),
)
#: The way of batching that gives each text its own call.
SINGLY = len(_BATCHINGS) - 1
_NEVER_TOO_SHORT = 12
_SHAPE_ERROR = re.compile("shape|must match|Kernel size|out of bounds")


class TokenRunner(ABC):
    """Runs a model on ids in which some tokens are deleted.

    Some models read their padding, and a quantized one is affected by the other rows. A way of
    batching is therefore a shortcut, which must match the calls on single texts.

    Attributes:
        pad_id: The id that fills the rows of a batch.
        options: How the user's pipeline pads.
        trial: The encoded ``TRIAL_TEXTS``.
        shortcuts: Which ways of batching have matched.
        inner: The transformers model inside ``model``, if there is one.
        hidden_layers: The hidden states that an explainer reads by default.
    """

    options: TokenOptions
    trial: TextBatch
    shortcuts: Shortcuts
    inner: Any = None
    hidden_layers: Layers = ()

    def __init__(self, model: nn.Module, tokenizer: Any, pad_id: int | None = None) -> None:
        self.model, self._is_quantized = model, is_quantized([model])
        # Gates act only beside some token that has none.
        self._has_special_tokens = getattr(tokenizer, "num_special_tokens_to_add", int)() > 0
        edge_ids = [getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos")]
        pad_ids = [pad_id, getattr(tokenizer, "pad_token_id", None), *reversed(edge_ids), 0]
        self.pad_id: int = next(i for i in pad_ids if i is not None)
        self._lone_id: int = next(i for i in [*edge_ids, self.pad_id] if i is not None)

    @property
    @abstractmethod
    def embedding(self) -> nn.Module:
        """The module that embeds the input ids."""

    def position_limit(self) -> int | None:
        """Return the most tokens that the model can read, if that is known."""
        return None

    def _call(self, inputs: Inputs, embeddings: Tensor | None, layers: Layers) -> Result:
        """Call the model once. ``embeddings`` replace those of the ids."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """Return the fields of ``ModelInfo`` that say what can be read inside the model."""
        facts = {"root": self.model, "hidden_layers": self.hidden_layers}
        with suppress(TypeError):
            facts |= {"embedding": self.embedding, "offers_embeddings": self.inner is not None}
            facts["gate_level"] = ATTENTION_GATES if self._gates_attention else VALUE_GATES
        return facts

    @cached_property
    def _gates_attention(self) -> bool:
        """Whether the model has the attention interface, and is no function, which has no copy."""
        is_module = self.inner is not None and not hasattr(self.model, "function")
        return is_module and self._has_special_tokens and best_reader(self.inner) == INTERFACE

    def _with_gates(
        self, model: nn.Module, inputs: Inputs, embeddings: Tensor | None
    ) -> tuple[nn.Module, Inputs, Tensor | None]:
        """Apply any gates in the attention mask: to the attention, or else to the embeddings."""
        if not (gates := inputs["attention_mask"]).is_floating_point():
            return model, inputs, embeddings
        plain = inputs | {"attention_mask": gates.bool().long()}
        if not self._gates_attention:
            own = self.embedding(inputs["input_ids"]) if embeddings is None else embeddings
            return model, plain, own * gates[..., None].to(own)
        # Mean pooling reads the gates in the mask, but a decoder may count positions by it.
        is_decoder = any(getattr(x, "is_causal", False) for x in self.inner.modules())
        return gated(model, gates[:, None]), plain if is_decoder else inputs, embeddings

    def _group_keys(self, inputs: Inputs) -> Tensor | None:
        """Return a number for each row, if only rows with equal numbers can share a call."""
        return None

    def __call__(
        self,
        ids: Tensor,
        attention: Tensor,
        types: Tensor | None,
        embeddings: Tensor | None,
        *,
        layers: Layers = (),
        trim: bool = False,
    ) -> Result:
        """Return the logits, and the states of ``layers`` at the tokens' original positions.

        Without ``trim``, the model sees tensors of the caller's shape where it can, as Captum's
        layer methods expect. An ``attention`` of floats holds the tokens' gates.
        """
        present = attention.bool() & (ids != DELETED)
        batching = self._fastest_batching(ids.device)
        if batching and not trim and _has_captum_hooks(self.model):
            if batching > 1 or not present.all():
                warn(
                    "This model's outputs depend on padding or on the batch, but Captum's layer "
                    "methods need one padded call. Pass one text at a time, with removal='mask'."
                )
            batching = 0
        tensors = (ids, attention * present, types, embeddings)
        lengths, half = present.sum(dim=1).tolist(), self.is_half
        known = self.shortcuts.known((), lengths, half=half) if len(ids) > 1 else batching
        is_captums = torch.is_grad_enabled() or (not trim and _has_captum_hooks(self.model))
        if known is not None or is_captums:
            way = batching if is_captums or known is None else known
            return self._call_packed(tensors, layers, way, trim=trim)

        def run(way: int, rows: list[int]) -> Result:
            taken = [x if x is None or len(rows) == len(x) else x[rows] for x in tensors]
            return self._call_packed(taken, layers, way, trim=trim or way == SINGLY)

        return self.shortcuts.check((), run, itemgetter(0), lengths, half=half, fastest=batching)

    @property
    def is_half(self) -> bool:
        """Whether the model now computes in less than float32."""
        return is_half_precision(weights_dtype([self.model]))

    def _call_packed(
        self, tensors: Sequence[Any], layers: Layers, batching: int, *, trim: bool
    ) -> Result:
        """Close the gaps that deleted tokens leave, call the model, and put its states back."""
        ids, attention, types, embeddings = tensors
        present = attention.bool()
        lengths = present.sum(dim=1, keepdim=True)
        width = max(int(lengths.max()), 1) if trim else ids.shape[1]
        order = (~present).byte().argsort(dim=1, stable=True)[:, :width]
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        attended = torch.arange(width, device=ids.device) < lengths.clamp(min=1)
        # A tokenizer that adds no special tokens can leave a row empty, which no model reads.
        packed = ids[rows, order].masked_fill(lengths == 0, self._lone_id)
        inputs = {
            "input_ids": packed.masked_fill(~attended, self.pad_id),
            "attention_mask": attended.long(),
        }
        if attention.is_floating_point():
            inputs["attention_mask"] = (
                attention[rows, order].masked_fill(lengths == 0, 1) * attended
            )
        if types is not None:
            inputs["token_type_ids"] = types[rows, order] * attended
        embeddings = None if embeddings is None else embeddings[rows, order]

        logits, states = self._call_in_groups(inputs, embeddings, layers, batching)
        if not states or torch.equal(present, attended):
            return logits, states
        source = packed_positions(present)
        return logits, [layer[rows, source] for layer in states]

    def _fastest_batching(self, device: torch.device) -> int:
        size = min(current_scope().max_examples, len(TRIAL_TEXTS))

        def trial(way: int) -> Tensor:
            parts = self.trial.input_ids, self.trial.attention_mask, self.trial.token_type_ids, None
            batches = (
                [x if x is None else x[rows].to(device) for x in parts]
                for rows in torch.arange(len(TRIAL_TEXTS)).split(size)
            )
            with numeric_path(AS_GIVEN):
                return torch.cat([self._call_packed(x, (), way, trim=True)[0] for x in batches])

        if self._is_quantized:  # Two rows may share their scale by chance, so do not try.
            return SINGLY
        return self.shortcuts.choose(("trial", size > 1), trial, half=self.is_half)

    def _call_in_groups(
        self, inputs: Inputs, embeddings: Tensor | None, layers: Layers, batching: int
    ) -> Result:
        """Call the model once for each group of rows that it can read together."""
        (sharing, pads), lengths = _BATCHINGS[batching], inputs["attention_mask"].bool().sum(dim=1)
        keys, full_width = self._group_keys(inputs), inputs["input_ids"].shape[1]
        if keys is None and sharing == "all":
            return self._call(inputs, embeddings, layers)
        keys = torch.zeros_like(lengths) if keys is None else keys
        if sharing == "same length":
            keys = keys * (full_width + 1) + lengths
        elif sharing == "single":
            keys = torch.arange(len(keys), device=keys.device)
        groups = [(keys == key).nonzero()[:, 0] for key in keys.unique()]
        logits, states = [], []
        for rows in groups:
            width = full_width if sharing == "all" else int(lengths[rows[0]])
            part = {name: x[rows, :width] for name, x in inputs.items()}
            own = None if embeddings is None else embeddings[rows, :width]
            padding = self.options.padding(width) if pads else (0, 0)
            result = self._call_padded(part, own, layers, *padding)
            logits.append(result[0])
            states.append(result[1])
        back = torch.cat(groups).argsort()
        joined = (cat_padded(x, full_width) for x in zip(*states, strict=True))
        return torch.cat(logits)[back], [x[back] for x in joined]

    def _call_padded(
        self, inputs: Inputs, embeddings: Tensor | None, layers: Layers, before: int, after: int
    ) -> Result:
        """Call the model with pad tokens at each side, and more if the text is too short for it."""
        width = inputs["input_ids"].shape[1]
        padded = {name: F.pad(x, (before, after)) for name, x in inputs.items()}
        padded["input_ids"] = F.pad(inputs["input_ids"], (before, after), value=self.pad_id)
        own = embeddings
        if embeddings is not None and before + after:
            filled = self.embedding(padded["input_ids"]).to(embeddings)
            own = filled.slice_scatter(embeddings, dim=1, start=before, end=before + width)
        try:
            logits, states = self._call(padded, own, layers)
        except RuntimeError as error:
            # A model that pools its tokens, like Funnel, fails on the few that removal may leave.
            if before + width + after >= _NEVER_TOO_SHORT or not _SHAPE_ERROR.search(str(error)):
                raise
            return self._call_padded(inputs, embeddings, layers, before, after + 1)
        return logits, [x[:, before : before + width] for x in states]


def packed_positions(present: Tensor) -> Tensor:
    """Return each token's position among the ``present`` ones."""
    return (present.cumsum(dim=1) - 1).clamp(min=0)


def cat_padded(parts: Sequence[Tensor], length: int) -> Tensor:
    """Join ``(B, L, H)`` tensors, padded to ``length`` tokens and to the largest ``H``."""
    width = max(x.shape[2] for x in parts)
    return torch.cat([F.pad(x, (0, width - x.shape[2], 0, length - x.shape[1])) for x in parts])


def _has_captum_hooks(model: nn.Module) -> bool:
    tables = (x for m in model.modules() for x in (m._forward_hooks, m._forward_pre_hooks))
    owners = (str(getattr(hook, "__module__", "")) for x in tables for hook in x.values())
    return any(owner.startswith("captum.") for owner in owners)
