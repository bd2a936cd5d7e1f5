"""What token classifiers and question answerers share, as modules that Captum's methods call."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from captum_amortized.core.batch_limit import BatchLimit
from captum_amortized.core.containers import NO_INPUTS
from captum_amortized.core.huggingface import has_head, is_stock_model
from captum_amortized.core.model import Layers
from captum_amortized.core.modules import name_of, weights_device
from captum_amortized.core.runner import batch_budget, cut_batches
from captum_amortized.models.span.inputs import (
    Entity,
    FocusedBatch,
    Row,
    SpanEncoder,
    Token,
    iter_rows,
    text_of,
)
from captum_amortized.models.span.runner import TokenOutputRunner
from captum_amortized.text.captum_arguments import split_inputs
from captum_amortized.text.encoding import DELETED, Text
from captum_amortized.text.huggingface import SUPPORTED
from captum_amortized.text.options import TokenOptions
from captum_amortized.text.runner import Result
from captum_amortized.text.spans import Span, Splitter
from captum_amortized.text.token_model import token_keys
from captum_amortized.text.wrapper import Arguments, TokenWrapper, model_and_tokenizer

#: For the key of a text's tokens: their logits, their states at each layer, and the mean attention.
Passes = dict[bytes, list[Tensor]]

NEEDS_FOCUS = (
    "Token ids do not show which span is meant. Pass "
    "additional_forward_args=batch.additional_forward_args, from the wrapper's encode()."
)


class SpanWrapper(TokenWrapper, ABC):
    """A model with outputs for every token, which is asked about one span of each text."""

    _encoder_type = SpanEncoder
    _encoder: SpanEncoder
    #: The end of the names of the transformers classes, and the names of their pipelines' tasks.
    _head_name: ClassVar[str]
    _tasks: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        granularity: str | Splitter,
        removal: str,
        max_length: int | None,
        fixed: int | None = None,
    ) -> None:
        super().__init__()
        self.model, self.tokenizer = model_and_tokenizer(model, tokenizer, self._tasks)
        if not (has_head(self.model, self._head_name) and is_stock_model(self.model)):
            raise TypeError(
                f"{type(self).__name__} needs a transformers model For{self._head_name}, and "
                f"{name_of(self.model)} is not supported. {SUPPORTED}"
            )
        self._runner = TokenOutputRunner(self.model, self.tokenizer)
        self._set_encoder(
            granularity, removal, self._length_limit(max_length), TokenOptions(), fixed
        )

    def encode(self, texts: Iterable[Row]) -> FocusedBatch:
        """Tokenize entities or answers, on the model's device.

        For a bare text or pair, the model is called to find its likeliest span.
        """
        if not (rows := list(iter_rows(texts))):
            raise ValueError(NO_INPUTS)
        bare = [row for row in rows if not isinstance(row, Entity)]
        self._checked(list(map(text_of, rows)))
        chosen = dict(zip(bare, self._likeliest(bare, BatchLimit()), strict=True))
        focused = [row if isinstance(row, Entity) else chosen[row] for row in rows]
        return self._encoder.encode_spans(focused, weights_device([self]))

    def forward(
        self,
        inputs: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        input_ids: Tensor | None = None,
        focus: Tensor | None = None,
    ) -> Tensor:
        """Return the ``(B, C)`` outputs for each row's span.

        ``inputs`` are token ids or embeddings. The rest are ``batch.additional_forward_args``.
        """
        if focus is None or focus.shape != inputs.shape[:2]:
            raise ValueError(NEEDS_FOCUS)
        pad_id = self._encoder.pad_id
        ids, *args = split_inputs(pad_id, inputs, attention_mask, token_type_ids, input_ids)
        assert ids is not None
        return self._run(ids, (*args, focus), trim=False)[0]

    @abstractmethod
    def _span_outputs(self, logits: Tensor, present: Tensor, focus: Tensor) -> Tensor:
        """Return ``(B, C)`` outputs from the ``(B, L, T)`` logits of the ``present`` tokens."""

    @abstractmethod
    def _best_span(self, logits: Tensor, tokens: list[Token]) -> Span:
        """Return the likeliest span among some tokens, from one text's ``(L, T)`` logits."""

    @abstractmethod
    def _token_evidence(self, logits: Tensor, present: Tensor, outputs: Tensor) -> Tensor:
        """Return ``(B, L, 2)`` numbers that say how much each token is like the span."""

    def _run(
        self,
        ids: Tensor,
        args: Arguments,
        layers: Layers = (),
        *,
        trim: bool = True,
        singly: bool = False,
    ) -> Result:
        *own, focus = args
        logits, *states = self._run_tokens(ids, own, layers, trim=trim, singly=singly)
        return self._span_outputs(logits, own[0].bool() & (ids != DELETED), focus), states[:-1]

    def _run_tokens(
        self, ids: Tensor, args: Arguments, layers: Layers = (), **options: bool
    ) -> list[Tensor]:
        """Return the tokens' logits and, if there are ``layers``, their states and attention."""
        return super()._run(ids, args, layers, **options)[1]

    def _likeliest(
        self, texts: Sequence[Text], limit: BatchLimit, passes: Passes | None = None
    ) -> list[Row]:
        """Return each text's likeliest span, or the text itself if it has no tokens."""
        return [
            Entity(text, *self._best_span(logits, tokens)) if tokens else text
            for text, (logits, tokens) in zip(texts, self._read(texts, limit, passes), strict=True)
        ]

    @torch.no_grad()
    def _read(
        self, texts: Sequence[Text], limit: BatchLimit, passes: Passes | None = None
    ) -> list[tuple[Tensor, list[Token]]]:
        """Return each text's logits and tokens. ``passes`` receives its hidden states as well."""
        if not texts:
            return []
        batch, tokens = self._encoder.tokens(texts)
        device = weights_device([self]) or batch.input_ids.device
        lengths = batch.attention_mask.sum(dim=1).clamp(min=1)
        layers = () if passes is None else self._runner.hidden_layers
        logits: dict[int, Tensor] = {}

        def read(rows: Tensor, part: Tensor) -> None:
            rows, width = rows[part], int(lengths[rows[part]].max())
            tensors = batch.input_ids, batch.attention_mask, batch.token_type_ids
            ids, attention, types = (
                x if x is None else x[rows, :width].to(device) for x in tensors
            )
            assert ids is not None
            assert attention is not None
            found = self._run_tokens(ids, (attention, types, None), layers)
            for i, key in enumerate(token_keys(ids, attention, types)):
                own = [x[i, : lengths[rows[i]]] for x in found]
                logits[int(rows[i])] = own[0].float().cpu()
                if passes is not None:
                    passes[key] = own

        for rows in cut_batches(lengths, batch_budget(device)):
            limit.map(partial(read, rows), len(rows), int(lengths[rows[0]]))
        return [(logits[row], tokens[row]) for row in range(len(texts))]
