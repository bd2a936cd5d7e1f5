"""Strings as tensors, and back to strings with some spans cut out.

Captum's methods slice and repeat only tensors, so each text travels as its UTF-8 bytes beside its
token ids. Nothing about a text is kept anywhere else.
"""

import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from captum_amortized.core.containers import is_frame, is_hub_dataset, iter_items
from captum_amortized.core.features import Features, present_features
from captum_amortized.errors import check_choice
from captum_amortized.text.encoding import DELETED, Text, TextBatch, TextEncoder
from captum_amortized.text.features import TextFeatures
from captum_amortized.text.model import TextLayout
from captum_amortized.text.spans import WORD_RULE, Span, Splitter, find_spans, word_spans

_BYTE_PADDING = 0xFF  # It never occurs in UTF-8.
_LARGEST_ID = 2**31 - 1
_ITEMS_LOOKED_AT = 32


@dataclass(frozen=True)
class StringBatch(TextBatch):
    """A ``TextBatch`` from which the strings can be rebuilt.

    Attributes:
        spans: ``(B, L, 2)``: the start and end characters of each token's feature.
        text_bytes: ``(B, N)``: each text in UTF-8, padded on the right.
    """

    spans: Tensor
    text_bytes: Tensor

    @property
    def additional_forward_args(self) -> tuple[Tensor | None, ...]:
        """The arguments of a ``TextFunction`` call that follow its inputs."""
        return self.attention_mask, self.input_ids, self.spans, self.text_bytes


@dataclass(frozen=True)
class StringFeatures(TextFeatures):
    """``TextFeatures`` whose last two ``args`` are a ``StringBatch``'s spans and bytes."""

    @classmethod
    def of(cls, ids: Tensor, groups: Tensor, attention: Tensor, *text: Tensor) -> "StringFeatures":
        """Build them from ids, each token's feature index, the spans and the bytes."""
        valid = present_features(groups.amax(dim=1) + 1)
        args, baselines = (attention, None, None, *text), ids.masked_fill(groups >= 0, DELETED)
        return cls((ids,), (baselines,), (groups,), valid, args, tuple(x is not None for x in args))

    @property
    def spans(self) -> Tensor:
        """``(B, L, 2)``: the start and end characters of each token's feature."""
        return cast(Tensor, self.args[3])

    @property
    def text_bytes(self) -> Tensor:
        """``(B, N)``: each text in UTF-8, padded on the right."""
        return cast(Tensor, self.args[4])

    def take(self, rows: Tensor) -> Features:
        """Copy the given examples, without the padding that none of them needs."""
        tokens = TextFeatures.take(replace(self, args=self.args[:4]), rows)
        text_bytes = self.text_bytes[rows]
        length = int((text_bytes != _BYTE_PADDING).any(dim=0).sum())
        return replace(tokens, args=(*tokens.args, text_bytes[:, :length].clone()))

    def empty_keys(self) -> Sequence[Hashable]:
        return strings_without(self.groups[0] >= 0, self.spans, self.text_bytes)


class StringEncoder:
    """Splits strings into features, and gives each token an id for the explainer to learn from.

    Without a tokenizer, the tokens are words, and an id is a hash of the word in lower case. The
    explainer's vocabulary is then the set of ids that many of its training texts have.
    """

    def __init__(self, granularity: str | Splitter, tokenizer: Any, rule: int = WORD_RULE) -> None:
        if not callable(granularity):
            check_choice("granularity", granularity, ("word", "sentence"))
        self.granularity, self.rule = granularity, rule
        self._encoder = None
        if tokenizer is not None:
            pad_id = getattr(tokenizer, "pad_token_id", None) or 0
            self._encoder = TextEncoder(tokenizer, granularity, "delete", None, pad_id, rule=rule)

    def encode(self, texts: Sequence[Text]) -> StringBatch:
        """Tokenize checked texts, and group their tokens into features."""
        strings = [_single_string(text) for text in texts]
        batch = self._encoder.encode(strings) if self._encoder else self._encode_words(strings)
        # Entry 0 is for tokens outside all features, like entry 0 of the feature mask.
        offsets = _pad([np.array([(0, 0), *spans], dtype=np.int32) for spans in batch.offsets])
        encoded = [np.frombuffer(text.encode(), dtype=np.uint8) for text in strings]
        return StringBatch(
            **vars(batch),
            spans=offsets[torch.arange(len(strings))[:, None], batch.feature_mask],
            text_bytes=_pad(encoded, _BYTE_PADDING),
        )

    def _split(self, text: str) -> tuple[list[Span], list[tuple[int, str]]]:
        """Return the features' spans, and each of their words with its feature, counted from 1."""
        spans = [
            (a, b)
            for a, b in find_spans(text, (), self.granularity, self.rule)
            if text[a:b].strip()
        ]
        parts = [text[start:end] for start, end in spans]
        if self.granularity == "word":
            return spans, list(enumerate(parts, start=1))
        return spans, [
            (number, part[start:end])
            for number, part in enumerate(parts, start=1)
            for start, end in word_spans(part)
        ]

    def _encode_words(self, texts: Sequence[str]) -> TextBatch:
        ids, masks, offsets = [], [], []
        for text in texts:
            spans, words = self._split(text)
            # An empty text gets one token of padding, since no network reads an empty batch.
            ids.append(np.array([_word_id(word) for _, word in words] or [0]))
            masks.append(np.array([number for number, _ in words] or [0]))
            offsets.append(tuple(spans))
        input_ids, feature_mask = _pad(ids), _pad(masks)
        return TextBatch(
            input_ids=input_ids,
            baselines=input_ids.masked_fill(feature_mask > 0, DELETED),
            feature_mask=feature_mask,
            attention_mask=input_ids > 0,
            token_type_ids=None,
            texts=tuple(texts),
            offsets=tuple(offsets),
            segments=tuple((0,) * len(spans) for spans in offsets),
            truncated=(False,) * len(texts),
        )


def holds_strings(sample: Any) -> bool:
    """Whether the inputs are plain strings. Rows of strings, as in a data frame, are a table."""
    if isinstance(sample, DataLoader):  # Reading the loader could use up its stream.
        return not isinstance(sample.dataset, IterableDataset) and holds_strings(sample.dataset)
    is_nested = isinstance(sample, list) and any(isinstance(x, list) for x in sample[:1])
    if is_nested or is_frame(sample) or getattr(sample, "ndim", 1) != 1:
        return False
    # Texts that start with a missing value should get the error for texts, which names the row.
    is_listed = isinstance(sample, list) or hasattr(sample, "ndim")
    if is_listed and any(isinstance(x, str) for x in islice(sample, _ITEMS_LOOKED_AT)):
        return True
    try:
        first = next(iter_items(sample), None)
        is_row = isinstance(first, Mapping) and not is_hub_dataset(sample)
        return not is_row and isinstance(TextLayout().read(first), str)
    except (TypeError, ValueError):
        return False


def decode_texts(text_bytes: Tensor) -> list[str]:
    """Return the strings that a ``StringBatch``'s ``text_bytes`` hold."""
    padding = bytes([_BYTE_PADDING])
    return [row.tobytes().rstrip(padding).decode() for row in text_bytes.cpu().numpy()]


def strings_without(removed: Tensor, spans: Tensor, text_bytes: Tensor) -> list[str]:
    """Return each text without the features of its ``(B, L)`` removed tokens."""
    rows = zip(decode_texts(text_bytes), spans.cpu().numpy(), removed.cpu().numpy(), strict=True)
    return [cut_spans(text, places[is_removed].tolist()) for text, places, is_removed in rows]


def cut_spans(text: str, spans: Iterable[Sequence[int]]) -> str:
    """Cut spans out of a text, in order, and close each gap as a writer would.

    One run of white space stays between the neighbours, by preference a line break. A space is
    added only where two separate words would otherwise merge. Repeated spans are cut once.

    Example:
        >>> cut_spans("It is not bad,really", [(6, 9), (13, 14)])
        'It is bad really'
    """
    edges = [0]
    for start, end in spans:
        if edges[-1] <= start < end:
            edges += [start, end]
    if len(edges) == 1:
        return text
    edges.append(len(text))
    result, gap, kept_until = "", "", 0
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        piece = text[start:end]
        kept, before = piece.strip(), piece[: len(piece) - len(piece.lstrip())]
        gap = before if not gap or ("\n" in before and "\n" not in gap) else gap
        if kept:
            separator = gap or " " * _would_merge(result[-1:], text[kept_until:start], kept[0])
            result += separator + kept if result else kept
            gap, kept_until = piece[len(piece.rstrip()) :], end
    return result


def _would_merge(left: str, cut: str, right: str) -> bool:
    """Whether two characters that ``cut`` had separated would now read as one word."""
    is_one_word = left.isalnum() and right.isalnum() and len(word_spans(left + right)) == 1
    return is_one_word and not cut.isalnum()


def _single_string(text: Text) -> str:
    if not isinstance(text, str):
        raise TypeError(
            f"A function of strings reads one string per input; got the pair {text!r:.60}. Join "
            "each pair, or pass only the text to explain."
        )
    return text


def _word_id(word: str) -> int:
    """Return a positive id that is the same in every process. Zero is padding."""
    return zlib.crc32(word.lower().encode()) % _LARGEST_ID + 1


def _pad(rows: Sequence[np.ndarray], value: int = 0) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)
