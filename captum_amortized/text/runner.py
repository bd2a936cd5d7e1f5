"""Running a classifier of token ids so that no row depends on its batch."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.compiled import is_quantized
from captum_amortized.core.model import Layers
from captum_amortized.core.tolerance import is_half_precision, values_differ
from captum_amortized.errors import warn
from captum_amortized.text.encoding import DELETED, TextBatch
from captum_amortized.text.options import TokenOptions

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
# A checkpoint records an index into this list.
_BATCHINGS = (
    ("all", False),
    ("same length", False),
    ("same length", True),
    ("single", False),
    ("single", True),
)
#: The way of batching that gives each text its own call.
SINGLY = len(_BATCHINGS) - 1
_ROUNDING = 2e-4
_NEVER_TOO_SHORT = 12
_SHAPE_ERROR = re.compile("shape|must match|Kernel size|out of bounds")


class TokenRunner(ABC):
    """Runs a model on ids in which some tokens are deleted.

    Some models read their padding, and a quantized one is affected by the other rows. The first
    call therefore tries the ways of batching, and keeps the fastest that matches single texts.

    Attributes:
        model: The user's model.
        pad_id: The id that fills the rows of a batch.
        options: How the user's pipeline pads.
        trial: The encoded ``TRIAL_TEXTS``.
        batching: The index of the chosen way of batching, or ``None`` before the first call.
        inner: The transformers model inside ``model``, if there is one.
        hidden_layers: The hidden states that an explainer reads by default.
    """

    options: TokenOptions
    trial: TextBatch
    inner: Any = None
    hidden_layers: Layers = ()

    def __init__(self, model: nn.Module, tokenizer: Any, pad_id: int | None = None) -> None:
        self.model = model
        self.batching: int | None = None
        edge_ids = [getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos")]
        pad_ids = [pad_id, getattr(tokenizer, "pad_token_id", None), *reversed(edge_ids), 0]
        self.pad_id: int = next(i for i in pad_ids if i is not None)
        self._lone_id: int = next(i for i in [*edge_ids, self.pad_id] if i is not None)

    @property
    @abstractmethod
    def embedding(self) -> nn.Module:
        """The module that embeds the input ids."""

    @abstractmethod
    def position_limit(self) -> int | None:
        """Return the most tokens that the model can read, if that is known."""

    @abstractmethod
    def _call(self, inputs: Inputs, embeddings: Tensor | None, layers: Layers) -> Result:
        """Call the model once. ``embeddings`` replace those of the ids."""

    def facts(self) -> dict[str, Any]:
        """Return the fields of ``ModelInfo`` that say what can be read inside the model."""
        facts = {"root": self.model, "hidden_layers": self.hidden_layers}
        with suppress(TypeError):
            facts |= {"embedding": self.embedding, "offers_embeddings": self.inner is not None}
        return facts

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
        batching: int | None = None,
    ) -> Result:
        """Return the logits, and the states of ``layers`` at the tokens' original positions.

        Without ``trim``, the model sees tensors of the caller's shape where it can, as Captum's
        layer methods expect. ``batching`` overrides the chosen way of batching.
        """
        batching = self.choose_batching(ids.device) if batching is None else batching
        present = attention.bool() & (ids != DELETED)
        if batching and not trim and _has_captum_hooks(self.model):
            if batching > 1 or not present.all():
                warn(
                    "This model's outputs depend on padding or on the batch, but Captum's layer "
                    "methods need one padded call. Pass one text at a time, with removal='mask'."
                )
            batching = 0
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
        if types is not None:
            inputs["token_type_ids"] = types[rows, order] * attended
        embeddings = None if embeddings is None else embeddings[rows, order]

        logits, states = self._call_in_groups(inputs, embeddings, layers, batching)
        if not states or torch.equal(present, attended):
            return logits, states
        source = packed_positions(present)
        return logits, [layer[rows, source] for layer in states]

    def choose_batching(self, device: torch.device | None) -> int:
        """Return the way of batching, which is found by trying if it is not known yet."""
        if self.batching is None:
            with torch.no_grad(), torch.random.fork_rng([]):
                self.batching = self._fastest_exact_batching(device)
        return self.batching

    def batch_more_carefully(self) -> bool:
        """Move to the next way of batching, or return ``False`` if there is none."""
        if self.batching is None or self.batching == SINGLY:
            return False
        self.batching += 1
        return True

    def _fastest_exact_batching(self, device: torch.device | None) -> int:
        if is_quantized([self.model]):  # Two rows may share their scale by chance, so do not try.
            return SINGLY
        parts = (self.trial.input_ids, self.trial.attention_mask, self.trial.token_type_ids)
        ids, attention, types = (None if x is None else x.to(device) for x in parts)
        assert ids is not None
        assert attention is not None
        own = self(ids, attention, types, None, trim=True, batching=SINGLY)[0]
        half = is_half_precision(own.dtype) or torch.get_float32_matmul_precision() != "highest"
        for batching in range(SINGLY):
            try:
                found = self(ids, attention, types, None, trim=True, batching=batching)[0]
            except ValueError:  # A decoder without a pad token refuses any batch.
                continue
            if not values_differ(own, found, half=half, tolerance=_ROUNDING):
                return batching
        return SINGLY

    def _call_in_groups(
        self, inputs: Inputs, embeddings: Tensor | None, layers: Layers, batching: int
    ) -> Result:
        """Call the model once for each group of rows that it can read together."""
        (sharing, pads), lengths = _BATCHINGS[batching], inputs["attention_mask"].sum(dim=1)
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
