"""What token classifiers and question answerers share: one span of each text is explained."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs, format_args
from captum_amortized.core.containers import chunks
from captum_amortized.core.features import Features, Tensors
from captum_amortized.core.model import Encoded, Layers, Rows, Saved
from captum_amortized.core.modules import (
    has_head,
    is_bare_transformer,
    is_pipeline,
    is_stock_model,
    name_of,
    weights_device,
)
from captum_amortized.core.runner import batch_budget, cut_batches
from captum_amortized.core.scope import current_scope
from captum_amortized.models.span.focus import (
    N_EVIDENCE,
    Entity,
    Row,
    SpanEncoder,
    Token,
    TokenOutputRunner,
    attended,
    focused_states,
    text_of,
)
from captum_amortized.text.attention import SMALLEST_GATE
from captum_amortized.text.callables import SUPPORTED
from captum_amortized.text.encoding import DELETED, Text, TextBatch, text_parts
from captum_amortized.text.features import (
    FocusedFeatures,
    TextFeatures,
    batch_features,
    split_inputs,
    token_keys,
)
from captum_amortized.text.runner import cat_padded, packed_positions
from captum_amortized.text.spans import Span, Splitter
from captum_amortized.text.token_model import (
    Arguments,
    TokenModel,
    TokenWrapper,
    model_and_tokenizer,
)

#: For the key of a text's tokens: their logits, their states at each layer, and the mean attention.
Passes = dict[bytes, list[Tensor]]
#: One pass's ``(L, T)`` logits, and the tokens among which a span may lie.
Read = tuple[Tensor, list[Token]]

_NEEDS_FOCUS = (
    "Token ids do not show which span is meant. Pass "
    "additional_forward_args=batch.additional_forward_args, from the wrapper's encode()."
)
# The hidden states of so many characters take about 150 MB for a model of BERT's size.
_CHARACTERS_PER_CHUNK = 40_000
_TEXTS_PER_RECORD = 256

_MOST_ANSWER_TOKENS = 30
_LEAST_MISS = 1e-12
# Log-probabilities are scaled by this, and cut off at three times as much.
_TYPICAL_LOG_PROBABILITY = 5.0


class SpanModel(TokenModel):
    """A model with outputs for every token, which is asked about one span: the row's focus."""

    _encoder_type = SpanEncoder
    _encoder: SpanEncoder
    #: The end of the names of the transformers classes, and the names of their pipelines' tasks.
    _head_name: ClassVar[str]
    _tasks: ClassVar[tuple[str, ...]]

    def __init__(self, model: Any, tokenizer: Any, **settings: Any) -> None:
        module, tokenizer = model_and_tokenizer(model, tokenizer, self._tasks)
        if not (has_head(module, self._head_name) and is_stock_model(module)):
            raise TypeError(
                f"{name_of(self.wrapper)} needs a transformers model For{self._head_name}, and "
                f"{name_of(module)} is not supported. {SUPPORTED}"
            )
        facts = {"has_focus": True, "n_evidence": N_EVIDENCE, "has_first_estimate": True}
        super().__init__(model, tokenizer, TokenOutputRunner(module, tokenizer), facts, **settings)

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        if is_pipeline(model):
            return model.task in cls._tasks
        return is_bare_transformer(model) and has_head(model, cls._head_name)

    def checked(self, item: Any) -> Any:
        is_suited = isinstance(item, Entity) and isinstance(item.text, str) != self._reads_pairs
        return item if is_suited else super().checked(text_of(item))

    def rows(self, inputs: Any, args: CaptumArgs, size: int | None = None) -> Iterator[Rows]:
        parts = super().rows(inputs, args, size)
        return parts if size is None else chain.from_iterable(map(_in_chunks, parts))

    def encode(self, rows: Rows) -> Encoded:
        encoded = super().encode(rows)
        spans = [(x.start, x.end) if isinstance(x, Entity) else None for x in rows]
        return replace(encoded, describe=lambda row: encoded.describe(row) | {"focus": spans[row]})

    def call(self, inputs: Tensor, *args: Tensor | None) -> Tensor:
        if (focus := args[3]) is None or focus.shape != inputs.shape[:2]:
            raise ValueError(_NEEDS_FOCUS)
        ids, *own = split_inputs(self._encoder.pad_id, inputs, *args[:3])
        assert ids is not None
        [logits] = self._run(ids, own, trim=False)[1]
        return self._span_outputs(logits, cast(Tensor, own[0]).bool() & (ids != DELETED), focus)

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        assert isinstance(features, FocusedFeatures)
        ids, (*args, focus) = self._with_only(features, keep)
        [logits] = self._run_distinct(ids, args, ())
        return self._span_outputs(logits, args[0] * (ids != DELETED), focus)

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        assert isinstance(features, FocusedFeatures)
        [ids], (*args, focus) = features.inputs, features.args
        logits, *states, attention = self._run_distinct(ids, args, layers)
        present = args[0].bool() & (ids != DELETED)
        outputs = self._span_outputs(logits, present, focus)
        likeness = self._token_evidence(logits, present, outputs)
        embeddings = self.embedding(ids.clamp(min=0))
        is_text = present & ~torch.isin(ids, ids.new_tensor(sorted(self._encoder.structural_ids)))
        read = focused_states(features, states, likeness, embeddings, is_text)
        attention = attention.take_along_dim(packed_positions(present)[:, None], dim=2)
        return outputs, torch.cat([read, attended(features, attention)], dim=2)

    def from_captum(self, inputs: Tensors, args: CaptumArgs) -> Features:
        given, _ = format_args(args.additional_forward_args, len(inputs[0]))
        if len(given) != 4 or getattr(given[3], "shape", None) != inputs[0].shape[:2]:
            raise ValueError(_NEEDS_FOCUS)
        features = super().from_captum(inputs, replace(args, additional_forward_args=given[:3]))
        assert isinstance(features, TextFeatures)
        if ((given[3] > 0) & (features.groups[0] >= 0)).any():
            raise ValueError(
                "The span's own tokens are never removed. Pass batch.feature_mask and "
                "batch.baselines, from the wrapper's encode()."
            )
        return FocusedFeatures.of(features, given[3])

    def encode_probes(self, probes: Saved) -> Features:
        """The focus of each probe is its first word, which costs no query to find."""
        texts = probes.settings["texts"]
        return self._tokenize([Entity(x, 0, len(text_parts(x)[-1].split()[0])) for x in texts])[1]

    @abstractmethod
    def _span_outputs(self, logits: Tensor, present: Tensor, focus: Tensor) -> Tensor:
        """Return ``(B, C)`` outputs from the ``(B, L, T)`` logits and the tokens' gates."""

    @abstractmethod
    def _best_span(self, logits: Tensor, tokens: list[Token]) -> Span:
        """Return the likeliest span among some tokens, from one text's ``(L, T)`` logits."""

    @abstractmethod
    def _token_evidence(self, logits: Tensor, present: Tensor, outputs: Tensor) -> Tensor:
        """Return ``(B, L, 2)`` numbers that say how much each token is like the span."""

    def _tokenize(self, texts: Sequence[Row]) -> tuple[TextBatch, Features]:
        batch = self._encoder.encode_spans(texts)
        return batch, FocusedFeatures.of(batch_features(batch), batch.focus)

    def _lacks_focus(self, row: Row) -> bool:
        if not isinstance(row, Entity):
            return True
        return row.window is None and self._encoder.may_have_windows(row.text)

    def _with_focus(self, rows: list[Row]) -> list[Row]:
        """Outside a fit, the passes that find the spans are kept for explaining them."""
        scope, found = current_scope(), list[Row]()
        is_kept = scope.log is None and _size(rows[:-1]) <= _CHARACTERS_PER_CHUNK
        passes: dict[Any, Any] = {}
        scope.memo["passes"] = passes

        def ask(part: list[Row]) -> list[Any]:
            texts = list(dict.fromkeys(map(text_of, part)))
            read = self._read(texts, passes if is_kept else None)
            choosers = dict(zip(texts, map(self._chooser, texts, read), strict=True))
            chosen = (choosers[text_of(row)](row) for row in part)
            return [[x.start, x.end, x.window] if isinstance(x, Entity) else None for x in chosen]

        for part in chunks(rows, _TEXTS_PER_RECORD):
            spans = scope.recall(("focus", part), partial(ask, part))
            found += [
                Entity(text_of(x), *span) if span else x
                for x, span in zip(part, spans, strict=True)
            ]
        return found

    def _chooser(self, text: Text, windows: list[Read]) -> Callable[[Row], Row]:
        """Return a function that completes the rows of one text. One without tokens stays bare."""
        logits, tokens = windows[0]
        best = Entity(text, *self._best_span(logits, tokens), window=0) if tokens else text
        return lambda _row: best

    @torch.no_grad()
    def _read(self, texts: Sequence[Text], passes: Passes | None = None) -> list[list[Read]]:
        """Return each window of each text. ``passes`` receives the states of unsplit texts."""
        if not texts:
            return []
        encoder = self._encoder
        windows = list(map(encoder.windows, texts))
        flat = list(chain.from_iterable(windows))
        is_whole = [len(own) == 1 for own in windows for _ in own]
        batch = encoder.batch((), flat, (([0] * len(x.ids), (), ()) for x in flat))
        device = weights_device(self.modules) or batch.input_ids.device
        lengths = batch.attention_mask.sum(dim=1).clamp(min=1)
        layers = () if passes is None else self._runner.hidden_layers
        logits: dict[int, Tensor] = {}

        def read(rows: Tensor) -> None:
            width = int(lengths[rows].max())
            tensors = batch.input_ids, batch.attention_mask, batch.token_type_ids
            ids, attention, types = (
                x if x is None else x[rows, :width].to(device) for x in tensors
            )
            assert ids is not None
            assert attention is not None
            found = self._run(ids, (attention, types, None), layers)[1]
            for i, key in enumerate(token_keys(ids, attention, types)):
                own = [x[i, : lengths[rows[i]]] for x in found]
                logits[int(rows[i])] = own[0].float().cpu()
                if passes is not None and is_whole[rows[i]]:
                    passes[key] = own

        for rows in cut_batches(lengths, batch_budget(device)):
            current_scope().map(read, rows, int(lengths[rows[0]]))
        in_order = map(logits.__getitem__, range(len(flat)))
        return [
            [(next(in_order), encoder.candidates(text, x)) for x in own]
            for text, own in zip(texts, windows, strict=True)
        ]

    def _run_distinct(self, ids: Tensor, args: Arguments, layers: Layers) -> list[Tensor]:
        """Return the tokens' logits and states. Rows with the same tokens share one pass."""
        attention, types, embeddings = args
        if embeddings is not None or torch.is_grad_enabled():
            return self._run(ids, args, layers)[1]
        keys, present = token_keys(ids, attention, types), attention.bool() & (ids != DELETED)
        is_kept = layers == self.info.hidden_layers
        memo = current_scope().memo
        known = memo.get("passes", {}) | memo.get("latest passes", {}) if is_kept else {}
        passes = {x: known[x] for x in keys if x in known}
        if new := {key: row for row, key in enumerate(keys) if key not in passes}:
            rows = list(new.values())
            taken = [None if x is None else x[rows] for x in args]
            found = self._run(ids[rows], taken, layers)[1]
            if len(rows) == len(keys) and not is_kept:
                return found
            passes |= {x: [y[i, present[new[x]]] for y in found] for i, x in enumerate(new)}
        if is_kept:  # A text's entities follow each other, so the next batch may need these.
            memo["latest passes"] = passes
        # Each pass holds only the present tokens, which go back to this row's positions.
        parts = zip(*map(passes.__getitem__, keys), strict=True)
        packed = (cat_padded([x[None] for x in part], ids.shape[1]) for part in parts)
        return [x.take_along_dim(packed_positions(present)[..., None], dim=1) for x in packed]


def _size(rows: Iterable[Row]) -> int:
    """Return the characters in the rows that name no span."""
    return sum(len(part) for x in rows if not isinstance(x, Entity) for part in text_parts(x))


def _in_chunks(rows: Rows) -> Iterator[Rows]:
    """Yield the rows in parts whose bare texts' hidden states fit in memory."""
    chunk, total = list[Row](), 0
    for row in rows:
        chunk.append(row)
        if (total := total + _size([row])) > _CHARACTERS_PER_CHUNK:
            yield Rows.of(chunk)
            chunk, total = [], 0
    if chunk:
        yield Rows.of(chunk)


class QuestionAnswerer(TokenWrapper):
    """A Hugging Face extractive question answerer, which returns one answer's log-odds.

    Its inputs are ``(question, context)`` pairs, for which the model's own answer is explained.
    ``Entity((question, context), start, end)`` names another span of the context. The features are
    the words of the question, and those of the context outside the answer.

    An answer's probability is that of its first token as the start, times that of its last token as
    the end, each among all tokens. The model's own answer is the likeliest of up to 30 tokens.

    Args:
        model: A model from ``AutoModelForQuestionAnswering``.
        tokenizer: The model's fast tokenizer.
        granularity: What a feature is, as in :class:`TextClassifier`.
        removal: How a feature is removed, as in :class:`TextClassifier`.
        max_length: The most tokens to read of one pair. The default is the model's limit.
        fixed: The text that has no features: 0 for the question, or 1 for the context.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        granularity: str | Splitter = "word",
        removal: str = "delete",
        max_length: int | None = None,
        *,
        fixed: int | None = None,
    ) -> None:
        rule = {"granularity": granularity, "removal": removal, "max_length": max_length}
        super().__init__(AnswerModel, model, tokenizer, **rule, fixed=fixed)

    def answers(self, pairs: Iterable[Text]) -> list[Entity]:
        """Return the model's answer to each ``(question, context)`` pair."""
        answers = list(self._explained.choose_focus(self._explained.all_rows(pairs))[0])
        if empty := [row for row, found in enumerate(answers) if not isinstance(found, Entity)]:
            raise ValueError(f"The context of input {empty[0]} is empty, so it holds no answer.")
        return answers


class AnswerModel(SpanModel):
    """An extractive question answerer."""

    kind = "answer"
    wrapper = QuestionAnswerer
    _head_name, _tasks = "QuestionAnswering", ("question-answering",)
    _reads_pairs = True

    def __init__(self, model: Any, tokenizer: Any = None, **rule: Any) -> None:
        super().__init__(model, tokenizer, **rule)
        self.info = replace(self.info, output_kind="score", output_names=("log-odds",))

    def _best_span(self, logits: Tensor, tokens: list[Token]) -> Span:
        starts, ends = logits[[x.position for x in tokens]].T
        allowed = torch.ones(len(tokens), len(tokens), dtype=torch.bool)
        allowed = allowed.triu().tril(_MOST_ANSWER_TOKENS - 1)
        best = (starts[:, None] + ends).where(allowed, -torch.inf).argmax()
        first, last = divmod(int(best), len(tokens))
        return tokens[first].start, tokens[last].end

    def _span_outputs(self, logits: Tensor, present: Tensor, focus: Tensor) -> Tensor:
        inside = (focus > 0).byte()
        edges = torch.stack(
            [inside.argmax(dim=1), inside.shape[1] - 1 - inside.flip(1).argmax(dim=1)]
        )
        # Probabilities near 1 need float64, which some devices lack.
        scores = _log_probabilities(logits.cpu().double(), present.cpu())
        log_p = scores.gather(1, edges.T[:, None].cpu()).sum(dim=2)
        log_p = log_p.where((focus > 0).any(dim=1, keepdim=True).cpu(), math.log(_LEAST_MISS))
        return (log_p - (-log_p.expm1()).clamp(min=_LEAST_MISS).log()).float().to(logits.device)

    def _token_evidence(self, logits: Tensor, present: Tensor, outputs: Tensor) -> Tensor:
        """Return how likely each token is as a start and as an end, which marks rival answers."""
        return (_log_probabilities(logits.float(), present) / _TYPICAL_LOG_PROBABILITY).clamp(
            min=-3
        ) + 2


def _log_probabilities(logits: Tensor, present: Tensor) -> Tensor:
    gates, lowest = present[..., None].to(logits), torch.finfo(logits.dtype).min
    gated = logits + gates.clamp(min=SMALLEST_GATE).log()
    return gated.masked_fill(gates == 0, lowest).log_softmax(dim=1)
