"""Texts as token ids, grouped into features."""

import copy
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from captum_amortized.errors import check_choice
from captum_amortized.text.spans import (
    WORD_RULE,
    Span,
    Splitter,
    find_spans,
    group_tokens,
    needed_spans,
)

_PASSED_ON = (
    "add_special_tokens",
    "split_special_tokens",
    "return_token_type_ids",
    "pad_to_multiple_of",
    "padding_side",
)

Text = str | tuple[str, str]

#: One text's feature mask, and its features' offsets and segments.
Grouped = tuple[list[int], tuple[Span, ...], tuple[int, ...]]

GRANULARITIES = ("word", "token", "sentence")

#: The baseline id that stands for "delete this token". No vocabulary has it.
DELETED = -1


@dataclass(frozen=True)
class TokenOptions:
    """How texts become tokens. The last five are the tokenizer's keywords of the same names.

    Attributes:
        truncation: Which text of a pair is cut, as in the tokenizer's keyword.
        pad_to: The length to which every text is padded, if any.
    """

    truncation: str = "longest_first"
    pad_to: int | None = None
    add_special_tokens: bool = True
    split_special_tokens: bool | None = None
    return_token_type_ids: bool | None = None
    pad_to_multiple_of: int | None = None
    padding_side: str | None = None

    @classmethod
    def of_pipeline(cls, pipeline: Any, tokenizer: Any) -> tuple["TokenOptions", int | None]:
        """Return a pipeline's options, and the length at which it truncates if it sets one."""
        given = {name: getattr(x, "value", x) for name, x in pipeline._preprocess_params.items()}
        length, padding = given.get("max_length"), given.get("padding", False)
        truncation = given.get("truncation")
        if truncation is None:  # As in transformers, max_length alone switches truncation on.
            truncation = padding is False
        options = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
        if truncation in ("only_first", "only_second"):
            options["truncation"] = truncation
        if padding == "max_length":
            options["pad_to"] = length or tokenizer.model_max_length
        if padding in (False, "do_not_pad"):
            options.pop("pad_to_multiple_of", None)
        side = options.pop("padding_side", tokenizer.padding_side)
        pads = "pad_to" in options or "pad_to_multiple_of" in options
        limit = None if truncation in (False, "do_not_truncate") else length
        return cls(**options, padding_side=side if pads else None), limit

    def padding(self, length: int) -> tuple[int, int]:
        """Return how many pad tokens go before and after a text of ``length`` tokens."""
        total = max(length, self.pad_to or 0)
        total += -total % (self.pad_to_multiple_of or 1)
        return (total - length, 0) if self.padding_side == "left" else (0, total - length)


@dataclass(frozen=True)
class TextBatch:
    """Encoded texts, right-padded, with the arguments that Captum's methods need.

    Attributes:
        input_ids: ``(B, L)`` token ids.
        baselines: What each token becomes when it is removed. Special tokens and padding keep
            their ids. For deletion this is a sentinel that only ``TextClassifier`` understands.
        feature_mask: Each token's feature, counted from 1. Special tokens and padding have 0.
        attention_mask: 1 for tokens and 0 for padding.
        token_type_ids: The tokenizer's token types, or ``None`` if it gives the model none.
        texts: The texts themselves.
        offsets: For each text, its features' ``(start, end)`` character spans.
        segments: For each text, which sentence of a pair (0 or 1) each of those spans indexes.
        truncated: For each text, whether it was cut to fit the model.
    """

    input_ids: Tensor
    baselines: Tensor
    feature_mask: Tensor
    attention_mask: Tensor
    token_type_ids: Tensor | None
    texts: tuple[Text, ...]
    offsets: tuple[tuple[Span, ...], ...]
    segments: tuple[tuple[int, ...], ...]
    truncated: tuple[bool, ...]

    @property
    def additional_forward_args(self) -> tuple[Tensor | None, ...]:
        """The arguments of ``TextClassifier.forward`` that follow its inputs."""
        return self.attention_mask, self.token_type_ids, self.input_ids

    def features(self, row: int) -> tuple[str, ...]:
        """Return the features of one text, as slices of it."""
        parts = text_parts(self.texts[row])
        located = zip(self.segments[row], self.offsets[row], strict=True)
        return tuple(parts[segment][start:end] for segment, (start, end) in located)

    def to(self, device: torch.device | None) -> Self:
        """Return the batch with its tensors on ``device``."""
        moved: dict[str, Any] = {
            k: x.to(device) for k, x in vars(self).items() if isinstance(x, Tensor)
        }
        return replace(self, **moved)

    def describe(self, row: int) -> dict[str, Any]:
        """Return the fields of an ``Explanation`` that describe one text."""
        return {
            "features": self.features(row),
            "text": self.texts[row],
            "offsets": self.offsets[row],
            "segments": self.segments[row],
            "truncated": self.truncated[row],
        }


def text_parts(text: Text) -> tuple[str, ...]:
    """Return the one or two strings of a text."""
    return (text,) if isinstance(text, str) else text


class Backend:
    """A copy of a fast tokenizer's backend, which neither pads nor truncates until it is told to.

    Calling a Hugging Face tokenizer itself would overwrite the user's settings for those.
    """

    tokenizer: Any

    def __init__(self, tokenizer: Any, splits_special: bool | None = None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                "tokenizer must be a fast Hugging Face tokenizer, which knows character offsets; "
                f"got {type(tokenizer).__name__}. Load it with AutoTokenizer.from_pretrained()."
            )
        splits = tokenizer.split_special_tokens if splits_special is None else splits_special
        self.__setstate__((copy.deepcopy(tokenizer.backend_tokenizer), splits))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def plain(self, *parts: str) -> Any:
        """Return the encoding of a text without special tokens."""
        return self.tokenizer.encode(*parts, add_special_tokens=False)

    def __getstate__(self) -> tuple[Any, bool]:
        """Add the one setting that a backend leaves out of its own pickle."""
        return self.tokenizer, self.tokenizer.encode_special_tokens

    def __setstate__(self, state: tuple[Any, bool]) -> None:
        self.tokenizer, self.tokenizer.encode_special_tokens = state


class Tokens(NamedTuple):
    """One text or pair as the model reads it.

    Attributes:
        ids: The token ids.
        types: Their token types.
        owners: The text (0 or 1) that each token comes from, or ``None`` if it was added.
        offsets: Each token's characters in that text.
        kept: The span of each text that was tokenized.
        is_cut: Whether the model reads only part of it.
    """

    ids: list[int]
    types: list[int]
    owners: list[int | None]
    offsets: list[Span]
    kept: list[Span]
    is_cut: bool


class TextEncoder:
    """Tokenizes texts, groups the tokens into features, and sets what a removed token becomes.

    Attributes:
        fixed: The text of a pair (0 or 1) that has no features, if any.
        rule: The version of the rule for features. See ``WORD_RULE``.
        prompt: What the model reads before each text. It has no features.
    """

    def __init__(
        self,
        tokenizer: Any,
        granularity: str | Splitter,
        removal: str,
        max_length: int | None,
        pad_id: int,
        options: TokenOptions | None = None,
        fixed: int | None = None,
        rule: int = WORD_RULE,
        prompt: str = "",
    ) -> None:
        if fixed is not None and (type(fixed) is not int or fixed not in (0, 1)):
            raise ValueError(f"fixed must be 0 or 1, for a text of each pair; got {fixed!r}.")
        if not callable(granularity):
            check_choice("granularity", granularity, GRANULARITIES)
        check_choice("removal", removal, ("delete", "mask", "pad"))
        self.pad_id, self.options = pad_id, options or TokenOptions()
        self._backend = Backend(tokenizer, self.options.split_special_tokens)
        replacement = DELETED if removal == "delete" else getattr(tokenizer, f"{removal}_token_id")
        if replacement is None:
            raise ValueError(
                f"removal={removal!r} needs a {removal} token, and this tokenizer has none. "
                "Use removal='delete'."
            )
        self.granularity, self.removal, self.max_length = granularity, removal, max_length
        self.replacement: int = replacement
        self.rule, self.prompt = rule, prompt
        self.fixed, types = fixed, self.options.return_token_type_ids
        self._has_types = (
            "token_type_ids" in tokenizer.model_input_names if types is None else types
        )
        self._drops_spaces = (
            self._backend.tokenizer.encode("#a").ids == self._backend.tokenizer.encode("# a").ids
        )
        pair = self._backend.tokenizer.encode("a", "a")
        added = [i for i, flag in zip(pair.ids, pair.special_tokens_mask, strict=True) if flag]
        #: The ids of separators and padding. Unknown and mask tokens count as text.
        self.structural_ids = {*added, tokenizer.pad_token_id} - {None}
        # Ids cannot show whether a separator was typed or added, so a typed one is no feature.
        self._never_features: set[int] = set()
        if self.rule > 1:
            if tokenizer.unk_token_id != tokenizer.eos_token_id:
                self.structural_ids -= {tokenizer.unk_token_id}  # It may double as the pad token.
            self._never_features = self.structural_ids
        self._side = tokenizer.truncation_side
        if max_length is not None:
            if max_length <= len(added) * self.options.add_special_tokens:
                raise ValueError(f"max_length={max_length} leaves no room beside special tokens.")
            self._backend.tokenizer.enable_truncation(
                max_length, strategy=self.options.truncation, direction=self._side
            )

    def encode(self, texts: Sequence[Text]) -> TextBatch:
        """Tokenize checked texts, and group their tokens into features."""
        tokens = self.tokenize(texts)
        return self.batch(texts, tokens, map(self.group, texts, tokens))

    @property
    def can_rebuild(self) -> bool:
        """Whether token ids alone show which tokens belong to features."""
        return self.fixed is None

    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]:
        """Return the tokens that the model reads of each text."""
        kept = list(map(self._needed_spans, texts))
        sliced = (
            _sliced(text, spans, self.prompt) for text, spans in zip(texts, kept, strict=True)
        )
        encodings = self._backend.tokenizer.encode_batch(
            list(sliced), add_special_tokens=self.options.add_special_tokens
        )
        return list(map(self._tokens, encodings, kept))

    def _tokens(self, encoding: Any, kept: list[Span]) -> Tokens:
        owners, offsets, skipped = encoding.sequence_ids, encoding.offsets, len(self.prompt)
        if skipped:
            owners = [
                x if end > skipped else None for x, (_, end) in zip(owners, offsets, strict=True)
            ]
            offsets = [(max(start - skipped, 0), end - skipped) for start, end in offsets]
        if any(start for start, _ in kept):
            shifts = (kept[owner or 0][0] for owner in owners)
            offsets = [
                (a + shift, b + shift) for (a, b), shift in zip(offsets, shifts, strict=True)
            ]
        return Tokens(
            encoding.ids, encoding.type_ids, owners, offsets, kept, bool(encoding.overflowing)
        )

    def batch(
        self,
        texts: Sequence[Text],
        tokens: Sequence[Tokens],
        grouped: Iterable[Grouped],
    ) -> TextBatch:
        """Pad tokenized and grouped texts into one batch."""
        groups, offsets, segments = zip(*grouped, strict=True)
        ids = pad_rows([x.ids for x in tokens], self.pad_id)
        feature_mask = pad_rows(groups, 0)
        return TextBatch(
            input_ids=ids,
            baselines=ids.masked_fill(feature_mask > 0, self.replacement),
            feature_mask=feature_mask,
            attention_mask=pad_rows([[1] * len(x.ids) for x in tokens], 0),
            token_type_ids=pad_rows([x.types for x in tokens], 0) if self._has_types else None,
            texts=tuple(texts),
            offsets=offsets,
            segments=segments,
            truncated=tuple(x.is_cut for x in tokens),
        )

    def token_spans(self, text: str) -> list[Span]:
        """Return the span of every token of ``text``, including those that truncation drops."""
        # The tokenizer raises if it may not cut the text that is too long.
        parts = ("", text) if self.options.truncation == "only_second" else (text,)
        first = self._backend.plain(*parts)
        return sorted(span for part in (first, *first.overflowing) for span in part.offsets)

    def room(self, *, is_pair: bool) -> int:
        """Return how many tokens the model reads beside its special ones."""
        assert self.max_length is not None
        n_special = self._backend.tokenizer.num_special_tokens_to_add(is_pair)
        n_added = n_special * self.options.add_special_tokens + len(
            self._backend.plain(self.prompt)
        )
        return int(self.max_length - n_added)

    def rebuild(
        self, ids: Sequence[int], granularity: str, *, guess: bool = True
    ) -> list[int] | None:
        """Return one unpadded row's feature mask, or ``None`` if no text gives those ids.

        WordPiece ids do not tell "#great" from "# great". With ``guess``, they are taken for links.
        """
        if min(ids, default=0) < 0 or not self.can_rebuild:
            return None
        rule, links = self.rule, ""
        if rule > 1 and self._drops_spaces:
            links = "spaced" if guess else "split"
        mask: list[int] = []
        for structural, run in groupby(ids, key=self.structural_ids.__contains__):
            piece = list(run)
            if structural:
                mask += [0] * len(piece)
                continue
            text = self._backend.tokenizer.decode(piece, skip_special_tokens=False)
            encoding = self._backend.plain(text)
            if encoding.ids != piece:
                return None
            tokens = encoding.offsets
            groups, _ = group_tokens(
                text, tokens, find_spans(text, tokens, granularity, rule, links)
            )
            before = max(mask, default=0)
            mask += [before + group + 1 if group >= 0 else 0 for group in groups]
        return mask

    def is_ambiguous(self, ids: Sequence[int]) -> bool:
        """Whether ``rebuild`` has to guess where the features of these ids are."""
        if self.granularity != "word" or not self._drops_spaces:
            return False
        return self.rebuild(ids, "word") != self.rebuild(ids, "word", guess=False)

    def _needed_spans(self, text: Text) -> list[Span]:
        parts = text_parts(text)
        if self.max_length is None:
            return [(0, len(part)) for part in parts]
        return needed_spans(parts, self.token_spans, self.max_length, keep_end=self._side == "left")

    def group(self, text: Text, read: Tokens, spared: Container[int] = ()) -> Grouped:
        """Group a text's tokens into features. Those at ``spared`` positions join none."""
        ids, _, owners, token_spans, kept, _ = read
        mask, never, rule = [0] * len(owners), self._never_features, self.rule
        offsets: list[Span] = []
        segments: list[int] = []
        for segment, (part, (start, end)) in enumerate(zip(text_parts(text), kept, strict=True)):
            if segment == self.fixed and not isinstance(text, str):
                continue
            positions = [i for i, owner in enumerate(owners) if owner == segment]
            tokens = [token_spans[i] for i in positions]
            if callable(self.granularity):  # The user's function sees the whole text.
                found = find_spans(part, tokens, self.granularity, rule)
            else:
                within = _shifted(tokens, -start)
                found = find_spans(part[start:end], within, self.granularity, rule)
                found = _shifted(found, start)
            pairs = zip(positions, tokens, strict=True)
            # White space next to a separator stays on its own side, as in ``rebuild``.
            for is_fixed, run in groupby(pairs, lambda x: ids[x[0]] in never or x[0] in spared):
                if not is_fixed:
                    places, run_tokens = zip(*run, strict=True)
                    groups, spans = group_tokens(part, run_tokens, found)
                    for position, group in zip(places, groups, strict=True):
                        mask[position] = len(offsets) + group + 1 if group >= 0 else 0
                    offsets += spans
                    segments += [segment] * len(spans)
        return mask, tuple(offsets), tuple(segments)


def _sliced(text: Text, spans: list[Span], prompt: str) -> Text:
    first, *second = (x[a:b] for x, (a, b) in zip(text_parts(text), spans, strict=True))
    return (prompt + first, second[0]) if second else prompt + first


def _shifted(spans: list[Span], shift: int) -> list[Span]:
    return [(start + shift, end + shift) for start, end in spans] if shift else spans


def pad_rows(rows: Sequence[list[int]], value: int) -> Tensor:
    """Stack lists of integers into one tensor, padded on the right with ``value``."""
    width = max(1, *map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])
