"""A function of strings, or a scikit-learn text pipeline."""

import hashlib
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import Any, Self

import numpy as np
import torch
from cachetools import FIFOCache
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs, format_args, format_feature_mask
from captum_amortized.core.containers import chunks
from captum_amortized.core.estimator import Estimator, is_estimator
from captum_amortized.core.features import Features, Tensors, number_groups
from captum_amortized.core.model import Rows, Sample, Saved, Wrapper, setting
from captum_amortized.core.modules import Stamp, calling
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.reference import OwnCall
from captum_amortized.core.scope import QueryLog, current_scope
from captum_amortized.errors import OutputError, check_count
from captum_amortized.files.packing import digest
from captum_amortized.text.encoding import DELETED, Text, TextBatch
from captum_amortized.text.model import TextLayout, TextModel
from captum_amortized.text.spans import WORD_RULE, Splitter
from captum_amortized.text.strings import (
    StringEncoder,
    StringFeatures,
    decode_texts,
    holds_strings,
    strings_without,
)

# Rows are padded to the longest, so these limits keep one long document from filling the memory.
_LONGEST_TRAINING_TEXT = 6000
_CHARACTERS_PER_CHUNK = 2**23
_UNSAVED = ("class_names", "batch_size")

_MOST_BYTES = 2**28
# What a dictionary entry, its key and an array take beside the scores themselves.
_ENTRY_BYTES = 300


class TextFunction(Wrapper):
    """A function from a list of strings to their scores, or a scikit-learn text pipeline.

    A feature is removed by cutting it out of the string. The function may be a paid service, so
    its answers are remembered, and no shortened string is sent twice. Each call sends its whole
    texts anew. If one then gets another answer, or if a torch module or an estimator that the
    function refers to has been trained, all the remembered answers are dropped.

    Args:
        function: Takes a list of strings, and returns one score or one row of scores for each, as
            a list, an array or a tensor. Or anything with ``predict_proba``, ``decision_function``
            or ``predict``, of which the first is used.
        class_names: A name for each score in a row. The default is an estimator's ``classes_``.
        batch_size: The most strings in one call of the function. By default there is no limit.
        granularity: ``"word"``, ``"sentence"``, or a function from a text to its features'
            ``(start, end)`` character spans. Text outside all spans is never removed.
        tokenizer: The fast tokenizer of a Hugging Face encoder, if the explainer is to read one as
            its ``backbone``. The function never sees its tokens.

    Example:
        >>> from captum_amortized import FastAblation, TextFunction
        >>> def spam_score(texts):
        ...     return [0.9 if "free" in text else 0.1 for text in texts]
        >>> words = ["lunch", "free", "today", "call", "now", "team"]
        >>> texts = [f"{a} {b} {c}" for a in words for b in words for c in words]
        >>> model = TextFunction(spam_score, class_names=["spam"], batch_size=16)
        >>> explainer = FastAblation(model).fit(texts, epochs=20, show_progress=False)
        >>> [explanation] = explainer.explain(["call now, free today"])
        >>> explanation.label, explanation.top(1)[0][0]
        ('spam', 'free')
    """

    _explained: "FunctionModel"
    granularity: str | Splitter = setting("granularity", "What a feature is.")
    class_names: tuple[str, ...] | None = setting("class_names", "A name for each score.")
    batch_size: int | None = setting("batch_size", "The most strings in one call.")

    def __init__(
        self,
        function: Any,
        *,
        class_names: Sequence[str] | None = None,
        batch_size: int | None = None,
        granularity: str | Splitter = "word",
        tokenizer: Any = None,
    ) -> None:
        given = {"class_names": class_names, "batch_size": batch_size, "granularity": granularity}
        super().__init__(FunctionModel, function, tokenizer, **given)

    @property
    def function(self) -> Any:
        """The user's function or estimator."""
        return self._explained.source

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of the explainer's backbone, if it has one."""
        return self._explained.info.tokenizer

    def encode(self, texts: Iterable[str]) -> TextBatch:
        """Split texts into features, as tensors for ``attribute``, Captum and the metrics."""
        return self._explained.batch_of(texts).to(torch.device("cpu"))

    def __call__(self, inputs: Tensor, *additional_forward_args: Tensor) -> Tensor:
        """Return the function's scores for encoded texts.

        Args:
            inputs: ``batch.input_ids``. Wherever an id has been replaced, by any baseline, its
                feature is cut out of the string.
            *additional_forward_args: ``batch.additional_forward_args``, which hold the texts.
        """
        _, ids, spans, text_bytes = _checked_arguments((inputs,), additional_forward_args)
        return self._explained.score(inputs != ids, spans, text_bytes).to(inputs.device)


class FunctionModel(TextModel):
    """A function of strings. It shows nothing of its inside, so the explainer reads token ids."""

    kind = "text_function"
    wrapper = TextFunction
    _layout = TextLayout(1)

    def __init__(
        self,
        function: Any,
        tokenizer: Any = None,
        *,
        class_names: Sequence[str] | None = None,
        batch_size: int | None = None,
        granularity: str | Splitter = "word",
        word_rule: int = WORD_RULE,
    ) -> None:
        if isinstance(class_names, str):
            raise TypeError(f"class_names must be a list of names; got {class_names!r}.")
        self._names = None if class_names is None else tuple(map(str, class_names))
        self._batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._estimator, self._answers = Estimator(function), AnswerCache()
        facts = {
            "name": self._estimator.name,
            "wrapped": function,
            "watched": (self._answers,),
            "output_kind": self._estimator.output_kind,
            "tokenizer": tokenizer,
            "freezes_backbone": True,
        }
        settings = {"class_names": self._names, "batch_size": self._batch_size}
        super().__init__(function, facts, granularity=granularity, word_rule=word_rule, **settings)
        self._encoder = StringEncoder(granularity, tokenizer, word_rule)

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        is_function = callable(model) or is_estimator(model)
        return is_function and (tokenizer is not None or holds_strings(sample))

    def rows(self, inputs: Any, args: CaptumArgs, size: int | None = None) -> Iterator[Rows]:
        parts = super().rows(inputs, args, size)
        return parts if size is None else chain.from_iterable(map(_split_if_long, parts))

    def bind(self, *arguments: Any, is_training: bool = False, **_: Any) -> tuple[Self, Rows]:
        bound, rows = super().bind(*arguments)
        return bound, Rows.of([x[:_LONGEST_TRAINING_TEXT] for x in rows]) if is_training else rows

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        assert isinstance(features, StringFeatures)
        return self.score(features.remove(keep)[0] == DELETED, features.spans, features.text_bytes)

    def decide(self, features: Features) -> np.ndarray | None:
        assert isinstance(features, StringFeatures)
        if not self._estimator.has_decisions:
            return None
        texts = strings_without(features.inputs[0] == DELETED, features.spans, features.text_bytes)
        with calling(self.modules), torch.no_grad():
            parts = list(map(self._estimator.decide, chunks(texts, self._batch_size or len(texts))))
        known = [part for part in parts if part is not None]
        return np.concatenate(known) if len(known) == len(parts) else None

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterable[OwnCall]:
        if sample is not None:
            self._estimator.check_scores(sample[1], self.decide(sample[0]))
        return ()

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        outputs = self._estimator.describe_outputs(raw, kind)
        is_whole = raw.min() >= 0 and raw.max() > 1 and (raw == raw.round()).all()
        if kind is None and outputs.is_single and is_whole:
            raise ValueError(
                "The function returns one whole number for each string, which looks like a class "
                "index. Return a score for each class, as predict_proba does. If the number is a "
                "quantity or a logit, pass output='regression' or output='logits'."
            )
        return replace(outputs, names=self._names or outputs.names)

    def from_captum(self, inputs: Tensors, args: CaptumArgs) -> Features:
        forward_args, _ = format_args(args.additional_forward_args, len(inputs[0]))
        attention, ids, spans, text_bytes = _checked_arguments(inputs, forward_args)
        if not torch.equal(inputs[0], ids):
            raise ValueError(
                "These ids are not those of the texts in additional_forward_args. A TextFunction "
                "reads strings, so change the strings, and encode them again."
            )
        mask = spans[..., 1].long()  # Each feature has its own end, and other tokens have 0.
        own = StringFeatures.of(ids, number_groups(mask, mask > 0), attention, spans, text_bytes)
        if args.feature_mask is None:
            return own
        [given] = format_feature_mask(args.feature_mask, (ids,), len(ids))
        groups = number_groups(given.expand_as(ids), mask > 0)
        grouped = StringFeatures.of(ids, groups, attention, spans, text_bytes)
        if self._is_bound and not torch.equal(groups, own.groups[0]):
            raise ValueError(
                "This explainer was fitted on other features than feature_mask holds. Pass the "
                "batch.feature_mask of the TextFunction that it was fitted with, or leave it out."
            )
        return grouped

    def to_captum(
        self, features: Features, *, continuous: bool, deleting: bool
    ) -> tuple[Tensors, Tensors, tuple[Any, ...]]:
        assert isinstance(features, StringFeatures)
        if continuous or not deleting:
            raise ValueError(
                "A function of strings has no gradients. Use a method that removes features, such "
                "as FeatureAblation or Lime."
            )
        args = (features.args[0], features.inputs[0], features.spans, features.text_bytes)
        return features.inputs, features.baselines, args

    def save(self) -> Saved:
        settings = {name: x for name, x in super().save().settings.items() if name not in _UNSAVED}
        return Saved(settings | {"vocabulary": _vocabulary_digest(self.info.tokenizer)}, {})

    @classmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> Self:
        settings = dict(saved.settings)
        vocabulary = settings.pop("vocabulary")
        loaded = super().load(model, tokenizer, Saved(settings, {}))
        if _vocabulary_digest(loaded.info.tokenizer) != vocabulary:
            raise ValueError(
                "This explainer was fitted with a tokenizer. Pass the same one as tokenizer=."
                if vocabulary
                else "This explainer was fitted without a tokenizer, and takes none."
            )
        return loaded

    def score(self, removed: Tensor, spans: Tensor, text_bytes: Tensor) -> Tensor:
        """Return the scores of texts without their ``(B, L)`` removed tokens, and keep them."""
        texts, scope = strings_without(removed, spans, text_bytes), current_scope()
        call, log = scope.memo.setdefault("call", object()), scope.log
        self._answers.clear_if_changed(Stamp.of(self.source))
        known: dict[str, np.ndarray | None] = {}
        # Whole texts go first, since their answers show whether the remembered ones still hold.
        for group, origin in ((compress(texts, ~removed.any(dim=1)), call), (texts, None)):
            known |= {x: self._answers.get(x, log, origin) for x in group if x not in known}
            unseen = [text for text, scores in known.items() if scores is None]
            for batch in chunks(unseen, self._batch_size or len(texts)):
                answers = self._send(batch)
                problems = _find_problems(batch, answers, scope.outputs)
                for text, scores in zip(batch, answers, strict=True):
                    if text not in problems:
                        known[text] = row = np.array(scores)  # A view would keep the batch alive.
                        self._answers.put(text, row, log, call)
                if problems:
                    raise OutputError(next(iter(problems.values())))
        return torch.from_numpy(np.array([known[text] for text in texts]))

    def _send(self, texts: list[str]) -> np.ndarray:
        """Call the function once, and return its scores in a checked shape."""
        try:
            with calling(self.modules), torch.no_grad():
                returned = self._estimator(list(texts))
        except Exception as error:
            error.add_note(_describe_call(texts))
            if isinstance(error, TypeError | AttributeError) and self._answers.any_scores() is None:
                error.add_note(
                    "To explain texts, pass a function that takes a list of strings, or a Hugging "
                    "Face model with tokenizer=... If the function takes token ids, pass "
                    "TextClassifier(function, tokenizer)."
                )
            raise
        return self._as_scores(returned, len(texts))

    def _as_scores(self, returned: Any, count: int) -> np.ndarray:
        expected = (
            "The function must return one number, or one row of numbers, for each string. Given "
            f"{count} string{'s' * (count > 1)}, it returned"
        )
        if isinstance(returned, Tensor):
            returned = returned.detach().cpu().double()
        try:
            scores = self._estimator.to_scores(returned)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{expected} {returned!r:.80}.") from error
        if count == 1 and len(scores) > 1 and scores.ndim == 1:
            scores = scores[None]  # The function ends in squeeze().
        if len(scores) != count or scores.ndim > 2 or not scores.size:
            raise ValueError(f"{expected} the shape {np.shape(returned)}.")
        if (earlier := self._answers.any_scores()) is not None and earlier.shape != scores[0].shape:
            raise ValueError(
                f"The function must always return as many scores. It returned {scores[0].size} for "
                f"each string, after returning {earlier.size}."
            )
        if self._names is not None and len(self._names) != scores[0].size:
            raise ValueError(
                f"class_names has {len(self._names)} names, and the function returns "
                f"{scores[0].size} for each string. Give one name for each score."
            )
        return scores

    def _tokenize(self, texts: Sequence[Text]) -> tuple[TextBatch, Features]:
        batch = self._encoder.encode(texts)
        return batch, StringFeatures.of(
            batch.input_ids,
            batch.feature_mask - 1,
            batch.attention_mask,
            batch.spans,
            batch.text_bytes,
        )

    def _cut(self, features: Features, rows: Tensor, starts: Tensor, sizes: Tensor) -> Features:
        assert isinstance(features, StringFeatures)
        texts, parts = decode_texts(features.text_bytes), []
        for row, start, size in zip(rows.tolist(), starts.tolist(), sizes.tolist(), strict=True):
            groups = features.groups[0][row]
            spans = features.spans[row, (groups >= start) & (groups < start + size)]
            is_whole = size == features.valid[row].sum()
            parts.append(texts[row] if is_whole else texts[row][spans[0, 0] : spans[-1, 1]])
        return self._tokenize(parts)[1]


def _checked_arguments(inputs: Tensors, args: tuple[Any, ...]) -> Tensors:
    """Return a ``StringBatch``'s additional arguments, or raise if these are not such."""
    is_batch = len(inputs) == 1 and len(args) == 4 and all(isinstance(x, Tensor) for x in args)
    if not is_batch or inputs[0].shape != args[1].shape or inputs[0].is_floating_point():
        raise ValueError(
            "A TextFunction reads batch.input_ids, with additional_forward_args="
            "batch.additional_forward_args, where batch is what its encode() returns. It has no "
            "embeddings or gradients. For plain strings, call explain()."
        )
    return args


def _find_problems(
    texts: list[str], scores: np.ndarray, outputs: OutputSpace | None
) -> dict[str, str]:
    """Return an error message for each text whose scores cannot be used."""

    def problem_with(rows: np.ndarray) -> str | None:
        if np.isnan(rows).any() or np.isposinf(rows).any():
            return "Scores must not be NaN or infinite."
        try:
            if outputs is not None:
                outputs.to_logits(torch.tensor(rows))
        except ValueError as error:
            return str(error)
        return None

    if problem_with(scores) is None:
        return {}
    return {
        text: f"The function returned {row.tolist()!r:.80} for {text!r:.80}. {problem}"
        for text, row in zip(texts, scores, strict=True)
        if (problem := problem_with(row[None]))
    }


def _describe_call(texts: list[str]) -> str:
    note = f"The function was given a list of {len(texts)}, starting with {texts[0]!r:.80}."
    if "" in texts:
        note += " One string was empty, as every text is when all its features are removed."
    return note


def _split_if_long(rows: Rows) -> Iterator[Rows]:
    size = max(_CHARACTERS_PER_CHUNK // max(1, *map(len, rows)), 1)
    return map(rows.take, torch.arange(len(rows)).split(size))


def _vocabulary_digest(tokenizer: Any) -> str | None:
    return None if tokenizer is None else digest(json.dumps(tokenizer.get_vocab(), sort_keys=True))


class AnswerCache:
    """Scores by the hash of their string. When it is full, the oldest are dropped.

    It holds no text, threads may share it, and a pickled copy starts empty.
    """

    def __init__(self) -> None:
        self._scores: FIFOCache[str, tuple[np.ndarray, object]] = FIFOCache(_MOST_BYTES, _size_of)
        self._lock = threading.Lock()
        self._stamp, self._n_changes = Stamp(), 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def clear_if_changed(self, stamp: Stamp) -> None:
        """Drop the answers if the model behind the function has another stamp than before."""
        with self._lock:
            if stamp != self._stamp:
                self._scores.clear()
                self._stamp = stamp

    def count_changes(self) -> int:
        """Return how often an answer has contradicted an earlier one. All are then dropped."""
        return self._n_changes

    def get(self, text: str, log: QueryLog | None, call: object = None) -> np.ndarray | None:
        """Return the scores for ``text`` from the log or from memory, there of any or one call."""
        key = _key(text)
        with self._lock:
            scores, origin = self._scores.get(key, (None, None))
        if scores is not None and call in (None, origin):
            return scores
        logged = None if log is None else log.get(key)
        return None if logged is None else np.array(logged, dtype=np.float64)

    def put(self, text: str, scores: np.ndarray, log: QueryLog | None, call: object) -> None:
        """Keep the scores for ``text``, in the fit's log too if there is one."""
        key = _key(text)
        with self._lock:
            if key in self._scores and not np.allclose(self._scores[key][0], scores, 1e-3, 1e-5):
                self._scores.clear()
                self._n_changes += 1
            self._scores[key] = scores, call
        if log is not None:
            log.put(key, scores.tolist())

    def any_scores(self) -> np.ndarray | None:
        """Return one of the answers, or ``None`` if there are none yet."""
        with self._lock:
            return next((scores for scores, _ in self._scores.values()), None)


def _key(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _size_of(entry: tuple[np.ndarray, object]) -> int:
    return entry[0].nbytes + _ENTRY_BYTES
