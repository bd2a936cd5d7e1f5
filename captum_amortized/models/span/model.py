"""A ``TokenClassifier`` or a ``QuestionAnswerer`` as an explained model."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs, format_args
from captum_amortized.core.containers import NO_INPUTS, chunks
from captum_amortized.core.features import Features, Tensors
from captum_amortized.core.huggingface import has_head, is_bare_transformer, is_pipeline
from captum_amortized.core.model import Layers, Saved
from captum_amortized.core.modules import calling, name_of
from captum_amortized.core.pipeline import describe_cause, private_copy
from captum_amortized.core.query_log import QueryLog
from captum_amortized.core.reference import N_CHECKED
from captum_amortized.core.rows import Encoded, Rows, Window
from captum_amortized.core.tolerance import is_half_precision, values_differ
from captum_amortized.models.span.answers import QuestionAnswerer
from captum_amortized.models.span.entities import TokenClassifier
from captum_amortized.models.span.inputs import Entity, Row, iter_rows, text_of
from captum_amortized.models.span.states import N_EVIDENCE, attended, focused_states
from captum_amortized.models.span.wrapper import NEEDS_FOCUS, Passes, SpanWrapper
from captum_amortized.text.encoding import DELETED, TextBatch, text_parts
from captum_amortized.text.features import FocusedFeatures, TextFeatures, batch_features
from captum_amortized.text.runner import cat_padded, packed_positions
from captum_amortized.text.token_model import TokenModel, token_keys
from captum_amortized.text.wrapper import Arguments

# The hidden states of so many characters take about 150 MB for a model of BERT's size.
_CHARACTERS_PER_CHUNK = 40_000
_TEXTS_PER_RECORD = 256
_WORDS = re.compile(r"( ?\S+)( \S+)*")


class _Chunk(list[Row]):
    """Rows that are explained at once, so that the pass which finds their spans can be kept."""


class SpanModel(TokenModel):
    """A model that is asked about one span of each text. That span is the row's focus."""

    forward_func: SpanWrapper

    def __init__(self, wrapper: SpanWrapper, **facts: Any) -> None:
        facts |= wrapper._runner.facts()
        facts |= {"has_focus": True, "n_evidence": N_EVIDENCE, "has_first_estimate": True}
        super().__init__(
            wrapper, name=name_of(wrapper._runner.inner), wrapped=wrapper.model, **facts
        )
        self._log: QueryLog | None = None
        self._passes: Passes = {}

    def rows(self, inputs: Any, args: CaptumArgs, size: int | None = None) -> Iterator[Rows]:
        self._refuse_arguments(args)
        if size is not None:
            return (x for part in chunks(iter_rows(inputs), size) for x in self._in_chunks(part))
        if not (rows := list(iter_rows(inputs))):
            raise ValueError(NO_INPUTS)
        self.forward_func._checked(list(map(text_of, rows)))
        return iter([Rows.of(rows)])

    def lacks_focus(self, row: Any) -> bool:
        return not isinstance(row, Entity)

    def choose_focus(self, rows: Rows) -> Rows:
        if isinstance(rows.source, _Chunk):
            self._passes = {}
            return Rows.of(self.forward_func._likeliest(list(rows), self.batch_limit, self._passes))
        return Rows.of([x for part in chunks(rows, _TEXTS_PER_RECORD) for x in self._recall(part)])

    def with_log(self, log: QueryLog) -> Self:
        model = copy.copy(self)
        model._log = log
        return model

    def encode(self, rows: Rows) -> Encoded:
        encoded = super().encode(rows)
        spans = [(x.start, x.end) if isinstance(x, Entity) else None for x in rows]
        return replace(encoded, describe=lambda row: encoded.describe(row) | {"focus": spans[row]})

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        assert isinstance(features, FocusedFeatures)
        [ids] = features.remove(keep)
        *args, focus = self.forward_func._arguments(features, ids)
        [logits] = self._run_distinct(ids, args, ())
        return self.forward_func._span_outputs(logits, args[0].bool() & (ids != DELETED), focus)

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        assert isinstance(features, FocusedFeatures)
        wrapper, [ids], (*args, focus) = self.forward_func, features.inputs, features.args
        logits, *states, attention = self._run_distinct(ids, args, layers)
        present = args[0].bool() & (ids != DELETED)
        outputs = wrapper._span_outputs(logits, present, focus)
        likeness = wrapper._token_evidence(logits, present, outputs)
        embeddings = wrapper._embedding(ids.clamp(min=0))
        is_text = present & ~torch.isin(ids, ids.new_tensor(sorted(self._encoder.structural_ids)))
        read = focused_states(features, states, likeness, embeddings, is_text)
        attention = attention.take_along_dim(packed_positions(present)[:, None], dim=2)
        return outputs, torch.cat([read, attended(features, attention)], dim=2)

    def from_captum(self, inputs: Tensors, args: CaptumArgs) -> Features:
        given, _ = format_args(args.additional_forward_args, len(inputs[0]))
        if len(given) != 4 or getattr(given[3], "shape", None) != inputs[0].shape[:2]:
            raise ValueError(NEEDS_FOCUS)
        features = super().from_captum(inputs, replace(args, additional_forward_args=given[:3]))
        assert isinstance(features, TextFeatures)
        if ((given[3] > 0) & (features.groups[0] >= 0)).any():
            raise ValueError(
                "The span's own tokens are never removed. Pass batch.feature_mask and "
                "batch.baselines, from the wrapper's encode()."
            )
        return FocusedFeatures.of(features, given[3])

    def windows(self, text: Any) -> list[Window]:
        raise ValueError(
            "windows=True is not supported for entities and answers. Cut a text that is too long "
            "for the model into passages, and explain those."
        )

    def encode_probes(self, probes: Saved) -> Features:
        """The focus of each probe is its first word, which costs no query to find."""
        texts = probes.settings["texts"]
        return self._tokenize([Entity(x, 0, len(text_parts(x)[-1].split()[0])) for x in texts])[1]

    @classmethod
    def _recognises(cls, model: Any) -> bool:
        if is_pipeline(model):
            return model.task in cls.wrapper._tasks
        return is_bare_transformer(model) and has_head(model, cls.wrapper._head_name)

    def _tokenize(self, texts: Sequence[Row]) -> tuple[TextBatch, Features]:
        batch = self.forward_func._encoder.encode_spans(texts)
        return batch, FocusedFeatures.of(batch_features(batch), batch.focus)

    def _in_chunks(self, rows: list[Row]) -> Iterator[Rows]:
        """Yield the rows in parts whose bare texts' hidden states fit in memory."""
        self.forward_func._checked(list(map(text_of, rows)))
        chunk, total = _Chunk(), 0
        for row in rows:
            chunk.append(row)
            total += 0 if isinstance(row, Entity) else sum(map(len, text_parts(row)))
            if total > _CHARACTERS_PER_CHUNK:
                yield Rows.of(chunk)
                chunk, total = _Chunk(), 0
        if chunk:
            yield Rows.of(chunk)

    def _recall(self, texts: list[Any]) -> list[Row]:
        """Return each text's likeliest span, from the checkpoint if it is there."""

        def ask() -> list[Any]:
            found = self.forward_func._likeliest(texts, self.batch_limit)
            return [[x.start, x.end] if isinstance(x, Entity) else None for x in found]

        spans = ask() if self._log is None else self._log.recall(("focus", texts), ask)
        return [Entity(x, *span) if span else x for x, span in zip(texts, spans, strict=True)]

    def _run_distinct(self, ids: Tensor, args: Arguments, layers: Layers) -> list[Tensor]:
        """Return the tokens' logits and states. Rows with the same tokens share one pass."""
        attention, types, embeddings = args
        if embeddings is not None or torch.is_grad_enabled():
            return self.forward_func._run_tokens(ids, args, layers)
        keys, present = token_keys(ids, attention, types), attention.bool() & (ids != DELETED)
        is_kept = layers == self.info.hidden_layers
        passes = {x: self._passes.pop(x) for x in set(keys) if is_kept and x in self._passes}
        if new := {key: row for row, key in enumerate(keys) if key not in passes}:
            rows = list(new.values())
            taken = [None if x is None else x[rows] for x in args]
            found = self.forward_func._run_tokens(ids[rows], taken, layers)
            if len(rows) == len(keys):
                return found
            passes |= {x: [y[i, present[new[x]]] for y in found] for i, x in enumerate(new)}
        # Each pass holds only the present tokens, which go back to this row's positions.
        parts = zip(*map(passes.__getitem__, keys), strict=True)
        packed = (cat_padded([x[None] for x in part], ids.shape[1]) for part in parts)
        return [x.take_along_dim(packed_positions(present)[..., None], dim=1) for x in packed]


class EntityModel(SpanModel):
    """A token classifier."""

    kind = "entity"
    wrapper = TokenClassifier
    forward_func: TokenClassifier

    def __init__(self, classifier: TokenClassifier) -> None:
        super().__init__(classifier, output_kind="multilabel", output_names=classifier.labels)

    @torch.no_grad()
    def find_mismatch(self, features: Features, raw: Tensor, rows: Rows | None) -> str | None:
        """Compare the score of the first entity that the pipeline finds in each of a few texts."""
        classifier, pipeline = self.forward_func, self.forward_func._pipeline
        if pipeline is None or classifier.tokenizer is not pipeline.tokenizer:
            return None
        texts = self._probe_texts() if rows is None else list(map(text_of, islice(rows, N_CHECKED)))
        twin, strategy = private_copy(pipeline), classifier.aggregation_strategy
        for text in map(str, texts[:N_CHECKED]):
            if self._encoder.encode([text]).truncated[0]:
                continue
            with calling([classifier.model]):
                answers = twin(text, aggregation_strategy=strategy)
            # The pipeline also counts tokens of white space, which belong to no span here.
            plain = (x for x in answers if _WORDS.fullmatch(text[x["start"] : x["end"]]))
            if not (own := next(plain, None)):
                continue
            batch = classifier.encode([Entity(text, own["start"], own["end"])])
            scores = classifier(batch.input_ids, *batch.additional_forward_args)[0].sigmoid()
            label, score = classifier.labels[scores.argmax()], scores.max()
            own_label, half = (
                own.get("entity_group") or own["entity"],
                is_half_precision(self.dtype),
            )
            if values_differ(torch.tensor(own["score"]), score, half=half) or not (
                half or label.endswith(own_label)
            ):
                return (
                    f"For {own['word']!r:.40} the pipeline gives {own_label!r} with a score of "
                    f"{own['score']:.4f}, and the prediction to be explained is {label!r} with "
                    f"{score:.4f}. {describe_cause(pipeline)}"
                )
        return None


class AnswerModel(SpanModel):
    """An extractive question answerer."""

    kind = "answer"
    wrapper = QuestionAnswerer

    def __init__(self, answerer: QuestionAnswerer) -> None:
        super().__init__(answerer, output_kind="score", output_names=("log-odds",))
