"""Texts with a focus, the span whose prediction is explained: encoding and running them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from numbers import Integral
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.model import Layers
from captum_amortized.core.reference import Shortcuts
from captum_amortized.errors import UnreadError
from captum_amortized.text.attention import UNREAD, best_reader, call_reading
from captum_amortized.text.callables import HuggingFaceRunner, per_token
from captum_amortized.text.encoding import (
    Text,
    TextBatch,
    TextEncoder,
    Tokens,
    pad_rows,
    text_parts,
)
from captum_amortized.text.features import FocusedFeatures, best_matches, feature_means, per_feature
from captum_amortized.text.model import TextLayout
from captum_amortized.text.runner import Inputs, Result

# A character is at most this many bytes, and so tokens.
_MOST_BYTES = 4

# The distances, in tokens, over which a word's nearness to the span fades.
_RANGES = (1.0, 4.0, 16.0)
# A word's effect is first estimated as its share of the span's attention times these log-odds.
_TOTAL_EFFECT = 12.0
_LEAST_RELATIVE_ATTENTION = 0.01
#: Nearness on each side, likeness to the span by logits and by states, matching tokens, attention.
N_EVIDENCE = 2 * len(_RANGES) + 2 + 2 + 3 + 2


@dataclass(frozen=True)
class Entity:
    """A span of a text, whose prediction is to be explained by the words around it.

    Attributes:
        text: The text or, for an answer, the pair of a question and its context.
        start: The index of the span's first character, in the text or in the context.
        end: The index after its last character.
        window: If a tagger reads the text in overlapping windows, the one that it found the span
            in. By default the model is asked.

    Example:
        >>> from captum_amortized import Entity
        >>> Entity("She flew to Jordan.", 12, 18).phrase
        'Jordan'
    """

    text: Text
    start: int
    end: int
    window: int | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        vars(self)["text"] = TextLayout().read(self.text)
        edges, length = (self.start, self.end), len(text_parts(self.text)[-1])
        if (
            not all(isinstance(x, Integral) for x in edges)
            or not 0 <= self.start < self.end <= length
        ):
            raise ValueError(
                f"An Entity needs whole numbers with 0 <= start < end <= {length}, the length of "
                f"its text; got start={self.start!r} and end={self.end!r}."
            )
        vars(self).update(start=int(self.start), end=int(self.end))

    @property
    def phrase(self) -> str:
        """The span's characters."""
        return text_parts(self.text)[-1][self.start : self.end]

    def _moved(self, start: int, end: int, window: int | None) -> "Entity":
        """Return another span of the same text, which need not be checked again."""
        moved = copy.copy(self)
        vars(moved).update(start=start, end=end, window=window)
        return moved


#: An input of a span model. A bare text leaves the span to the model.
Row = Entity | Text


def text_of(row: Row) -> Text:
    """Return a row's text or pair of texts."""
    return row.text if isinstance(row, Entity) else row


class Token(NamedTuple):
    """A token of a text, or of the second text of a pair.

    Attributes:
        position: Its place among all the tokens that the model reads.
        start: Its first character.
        end: The character after its last.
        continues: Whether it continues the word of the token before it.
    """

    position: int
    start: int
    end: int
    continues: bool


@dataclass(frozen=True)
class FocusedBatch(TextBatch):
    """A ``TextBatch`` of entities or answers.

    Attributes:
        focus: ``(B, L)``: 0 outside the span, and inside it each token's word, counted from 1.
    """

    focus: Tensor

    @property
    def additional_forward_args(self) -> tuple[Tensor | None, ...]:
        """The arguments of the wrapper's ``forward`` that follow its inputs."""
        return *super().additional_forward_args, self.focus


class SpanEncoder(TextEncoder):
    """Encodes entities and answers. Their own tokens belong to no feature."""

    stride: int | None = None

    @property
    def can_rebuild(self) -> bool:
        return False

    def overlap_by(self, stride: int) -> None:
        """Read a long text in windows that share ``stride`` tokens, as the pipeline does."""
        if self.max_length is not None:
            if stride >= self.room(is_pair=False):
                raise ValueError(f"{stride=} must be less than a window's tokens.")
            self._backend.tokenizer.enable_truncation(
                self.max_length, stride=stride, direction=self._side
            )
            self.stride = stride

    def may_have_windows(self, text: Text) -> bool:
        """Whether a text could be read in more than one window."""
        return self.stride is not None and len(text) > self.room(is_pair=False) // _MOST_BYTES

    def windows(self, text: Text) -> list[Tokens]:
        """Return the tokens of each pass of the model over a text."""
        if self.stride is None:
            return self.tokenize([text])
        first = self._backend.tokenizer.encode(text)
        found = [self._tokens(x, [(0, len(text))]) for x in (first, *first.overflowing)]
        if len(found) == 1:
            return found
        located = ([x.offsets[i] for i, own in enumerate(x.owners) if own == 0] for x in found)
        pairs = zip(found, located, strict=True)
        return [x._replace(kept=[(spans[0][0], spans[-1][1])], is_cut=False) for x, spans in pairs]

    def encode_spans(self, rows: Sequence[Row]) -> FocusedBatch:
        """Encode entities. A bare text, in which the model found no span, gets no features."""
        texts, windows = list(map(text_of, rows)), cache(self.windows)
        masks, grouped, read = [], [], []
        for row, text in zip(rows, texts, strict=True):
            number = (row.window or 0) if isinstance(row, Entity) and self.stride is not None else 0
            read.append(own := windows(text)[number])
            words = self._focus(row, self.candidates(text, own))
            masks.append([words.get(position, 0) for position in range(len(own.ids))])
            grouped.append(self.group(text, own, words or range(len(own.ids))))
        batch = self.batch(texts, read, grouped)
        return FocusedBatch(**vars(batch), focus=pad_rows(masks, 0))

    def candidates(self, text: Text, read: Tokens) -> list[Token]:
        """Return the tokens among which a span may lie. Words are those of the tagging pipeline."""
        *others, last = text_parts(text)
        backend, found = self._backend.tokenizer, []
        prefix = getattr(backend.model, "continuing_subword_prefix", None)
        for position, (start, end) in enumerate(read.offsets):
            if read.owners[position] == len(others) and last[start:end].strip():
                continues = start > 0 and " " not in last[start - 1 : start + 1]
                if prefix:
                    continues = backend.id_to_token(read.ids[position]).startswith(prefix)
                found.append(Token(position, start, end, continues))
        return found

    def _focus(self, row: Row, tokens: list[Token]) -> dict[int, int]:
        """Return the word number of each token position inside an entity."""
        if not isinstance(row, Entity):
            return {}
        inside = [x for x in tokens if x.start < row.end and x.end > row.start]
        if not inside:
            raise UnreadError(
                f"The model reads no token of the span {row.phrase!r:.60}, at character "
                f"{row.start:,}. If it lies beyond max_length={self.max_length}, pass only the "
                "passage around it, or give a TokenClassifier a stride."
            )
        numbers = accumulate(x is inside[0] or not x.continues for x in inside)
        return {x.position: int(number) for x, number in zip(inside, numbers, strict=True)}


class TokenOutputRunner(HuggingFaceRunner):
    """Returns the tokens' ``(B, L, C)`` logits as the first of the states.

    In that way they too are put back at the tokens' original positions. The logits of a whole text
    are their mean, which serves to compare the ways of batching. Hidden states are followed by the
    ``(B, L, L)`` mean attention, whose columns count only the tokens that the model read.
    """

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._readers, self._best_reader = Shortcuts(UNREAD, self.config), best_reader(self.inner)

    def _reading(self, model: nn.Module, layers: Layers) -> Callable[..., Any]:
        return partial(self._with_attention, model) if layers else model

    def _with_attention(self, model: nn.Module, **arguments: Any) -> Any:
        ids, side = arguments["input_ids"], "encoder_" * self.config.is_encoder_decoder
        field = f"{side}attentions"

        def read(reader: int, _rows: list[int]) -> dict[str, Any]:
            attention, n_rows = _MeanAttention(ids, self._n_prompt_tokens), ids.shape[1]
            reduce = partial(torch.mean, dim=1, keepdim=True)
            found = call_reading(model, arguments, reader, n_rows, reduce, attention.add, field)
            return {**found, "mean_attention": attention.mean}

        def logits(returned: dict[str, Any]) -> list[Tensor]:
            return [self._result(returned, arguments, [])[0]]

        # Without padding a model gets no mask, and decides by itself what each token may see.
        is_padded = not arguments["attention_mask"].all()
        return self._readers.check(
            is_padded, read, logits, [ids.shape[1]], half=self.is_half, fastest=self._best_reader
        )

    def _result(self, returned: Any, inputs: Inputs, states: list[Tensor]) -> Result:
        logits = returned.get("logits")
        if "start_logits" in returned:
            logits = torch.stack([returned["start_logits"], returned["end_logits"]], dim=2)
        attended = inputs["attention_mask"][..., None]
        logits = per_token(logits, attended.shape[1], self._n_prompt_tokens)
        read = [*states, returned["mean_attention"]] if states else []
        return (logits * attended).sum(dim=1) / attended.sum(dim=1), [logits, *read]


class _MeanAttention:
    """The running mean of the layers' attention. It is zero for a model without any."""

    def __init__(self, ids: Tensor, n_prompt_tokens: int) -> None:
        self.mean = torch.zeros(*ids.shape, ids.shape[1], device=ids.device)
        self._start, self._count = n_prompt_tokens, 0

    def add(self, weights: Tensor) -> None:
        """Take a layer's weights, unless they are in a form of its own, as Longformer's are."""
        own = weights[:, 0, :, self._start :]
        if own.shape == self.mean.shape:
            self._count += 1
            self.mean.lerp_(own.detach().to(self.mean), 1 / self._count)


def focused_states(
    features: FocusedFeatures,
    states: list[Tensor],
    likeness: Tensor,
    embeddings: Tensor,
    is_text: Tensor,
) -> Tensor:
    """Return ``(B, d, H)``: each word's states, the span's state, and evidence.

    Args:
        features: The texts.
        states: The ``(B, L, H)`` states of some layers.
        likeness: ``(B, L, 2)`` numbers from each token's own logits.
        embeddings: The ``(B, L, E)`` input embeddings.
        is_text: ``(B, L)``, false at special tokens and padding.
    """
    inside = features.focus > 0
    weights = F.normalize(inside.float(), p=1, dim=1)[:, None]
    middle, last = states[len(states) // 2].float(), states[-1].float()
    cosines = [F.cosine_similarity(x, weights @ x, dim=2)[..., None] for x in (middle, last)]
    matches = _matches(embeddings, is_text, inside)
    evidence = torch.cat([_nearness(inside), likeness, *cosines, matches], dim=2)
    span = F.layer_norm(weights @ middle, middle.shape[2:]).expand(-1, features.valid.shape[1], -1)
    return torch.cat(
        [per_feature(features, states), span, 2 * feature_means(features, evidence)], 2
    )


def attended(features: FocusedFeatures, attention: Tensor) -> Tensor:
    """Return the last two numbers of evidence, from the tokens' ``(B, L, L)`` attention.

    One is the logarithm of a word's attention from the span, relative to that of the mean word.
    The other is the first estimate of the word's effect.
    """
    from_span = (features.focus[:, None] > 0).float() @ attention
    shares = F.normalize(features.pool((from_span.mT,), mean=False), p=1, dim=1)
    relative = shares * features.valid.sum(dim=1).view(-1, 1, 1)
    return torch.cat([(relative + _LEAST_RELATIVE_ATTENTION).log(), _TOTAL_EFFECT * shares], dim=2)


def _nearness(inside: Tensor) -> Tensor:
    """Return each token's nearness to the span at several ranges, before it and then after it."""
    is_before = inside.cumsum(dim=1) == 0
    is_after = inside.flip(1).cumsum(dim=1).flip(1) == 0
    gaps = is_before.flip(1).cumsum(dim=1).flip(1) - 1, is_after.cumsum(dim=1) - 1
    sides = zip((is_before, is_after), gaps, strict=True)
    return torch.stack([side * (-gap / x).exp() for side, gap in sides for x in _RANGES], dim=2)


def _matches(embeddings: Tensor, is_text: Tensor, inside: Tensor) -> Tensor:
    """Return if a token is in a question, and its best matches in the span and across the pair."""
    runs = (~is_text).cumsum(dim=1)
    is_beside = runs == (runs * inside).amax(dim=1, keepdim=True)
    context, question = is_text & is_beside, is_text & ~is_beside
    in_span, in_context, in_question = best_matches(embeddings, inside, context, question)
    across = in_context.where(question[..., None], in_question)
    return torch.cat([question[..., None].float(), in_span, across.clamp(min=0)], dim=2)
