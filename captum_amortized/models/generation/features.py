"""Prompts: as users give them, and as features for Captum's methods and the explainer.

Attention shows which feature an answer was copied from. Shared words also show which others could
take its place.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from captum.attr import InterpretableInput
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.features import Features, Tensors, number_groups, present_features
from captum_amortized.files.prompts import (
    SHAPES,
    THOUGHT,
    Chat,
    Document,
    Origin,
    PromptCells,
    check_prompt,
    checked_context,
    content_parts,
    field_columns,
    is_chat,
    prompt_cells,
)
from captum_amortized.text.encoding import DELETED, TextBatch
from captum_amortized.text.features import TextFeatures, text_features
from captum_amortized.text.spans import Span

BETWEEN_PARTS = "\n\n"

#: The padding of ``answer_ids``.
NO_TOKEN = -1
# Only a context's first and last tokens can hold some of the template too.
_MOST_REPLACED = 2

_LONGEST_MATCH = 3


@dataclass(frozen=True)
class Prompt:
    """A question about a context, for a :class:`LanguageModel`.

    Attributes:
        context: A text, or a list of documents. Only its parts are ever removed. A document is a
            string, a :class:`Document`, or a dict or an object with ``text`` or ``page_content``.
        question: What the model is asked.
        answer: The answer to explain. ``None`` lets the model answer.
        chat: The messages, if the prompt was read from a chat.
    """

    context: str | Sequence[Any]
    question: str = ""
    answer: str | None = None
    chat: Chat | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "context", checked_context(self.context))
        check_prompt(self.question, self.answer)

    def __repr__(self) -> str:
        chat = "" if self.chat is None else f", chat={self.chat}"
        fields = f"context={self.context!r}, question={self.question!r}, answer={self.answer!r}"
        return f"{type(self).__name__}({fields}{chat})"


@dataclass(frozen=True, repr=False)
class Answered(Prompt):
    """A prompt with the model's own answer. Tokenizing its text again might give other ids.

    Attributes:
        answer_ids: The ids that the model wrote.
        is_cut: Whether the model ran out of positions before it finished.
    """

    answer_ids: tuple[int, ...] = ()
    is_cut: bool = False


class Part(NamedTuple):
    """A document, or a stretch of a message from its character ``start``, that has features."""

    text: str
    message: int | None = None
    role: str | None = None
    document: Document | None = None
    start: int = 0


class Context:
    """The parts of a prompt that have features, as one text with a blank line between them.

    Attributes:
        starts: Where each part starts in that text.
    """

    def __init__(self, prompt: Prompt, thought: str = "") -> None:
        given = prompt.context
        documents = (x if isinstance(x, Document) else Document(x) for x in given)
        parts = (
            [Part(given)]
            if isinstance(given, str)
            else [Part(x.text, document=x) for x in documents]
        )
        if prompt.chat is not None:
            parts = _chat_parts(prompt.chat, parts)
        self.parts = parts + [Part(thought, role=THOUGHT)] * bool(thought)
        self.text = BETWEEN_PARTS.join(part.text for part in self.parts)
        self.starts = [0, *accumulate(len(part.text + BETWEEN_PARTS) for part in self.parts)][:-1]

    @cached_property
    def sections(self) -> list[Span]:
        """Return the spans of the documents and messages. A lone text's are its paragraphs."""
        spans = []
        for part, start in zip(self.parts, self.starts, strict=True):
            is_lone = part == Part(part.text)
            for text in part.text.split(BETWEEN_PARTS) if is_lone else [part.text]:
                end = start + len(text.rstrip())
                spans += [(end - len(text.strip()), end)] * bool(text.strip() or not is_lone)
                start += len(text + BETWEEN_PARTS)
        return spans

    def origin(self, span: Span) -> Origin:
        """Return where a span of the text stands in its document or message."""
        place = bisect_right(self.starts, span[0]) - 1
        part = self.parts[place]
        shift = part.start - self.starts[place]
        return Origin(part.message, part.role, part.document, span[0] + shift, span[1] + shift)


def _chat_parts(chat: Chat, documents: list[Part]) -> list[Part]:
    """Return all that the messages say beside the question, with the documents before that."""
    asked, first, last = chat.question()
    parts = [] if asked is not None else list(documents)
    for i, message in enumerate(chat.messages):
        text = "\n".join(content_parts(message))
        parts += documents * (i == asked)
        for start, end in ((0, first), (last, len(text))) if i == asked else ((0, len(text)),):
            if own := text[start:end].strip():
                parts.append(Part(own, i, message["role"], None, text.index(own, start)))
    return parts


def as_prompt(item: object) -> Prompt:
    """Return one of the user's inputs as a prompt."""
    if isinstance(item, Prompt):
        return item
    item = item.tolist() if isinstance(item, np.ndarray) else item
    columns = field_columns(item) if isinstance(item, Mapping) else {}
    if isinstance(item, str | PromptCells):
        cells = PromptCells(item, "", None) if isinstance(item, str) else item
    elif is_chat(item):
        cells = prompt_cells(messages=item)
    elif isinstance(item, tuple | list) and len(item) in (2, 3):
        cells = prompt_cells(*item)
    elif isinstance(item, Mapping) and is_chat([item]):
        raise TypeError("This input is a single message. Pass a list of chats, as in [messages].")
    elif isinstance(item, Mapping) and (
        columns.keys() & {"context", "messages"} or is_chat(item.get(columns.get("question")))
    ):
        cells = prompt_cells(**{name: item[key] for name, key in columns.items()})
    elif isinstance(item, InterpretableInput):
        raise TypeError(
            "In place of Captum's input, pass a Prompt(text, answer=target). For a "
            "template's values as features, give LanguageModel their spans as granularity."
        )
    else:
        raise TypeError(
            "An input must be a Prompt, a list of messages, a (context, question) pair, a string, "
            f"or a record: {SHAPES}. Got {item!r:.60}."
        )
    return Prompt(*cells[:3], chat=cells.chat)


@dataclass(frozen=True)
class PromptBatch(TextBatch):
    """Encoded prompts. ``texts`` are their contexts, and the template's tokens have no feature.

    Attributes:
        questions: The questions.
        answers: The answers. A prompted classifier has none.
        answer_ids: Their ``(B, T)`` token ids, padded with -1.
        answer_offsets: For each answer, its tokens' character spans.
        are_generated: For each answer, whether the model wrote it here.
        origins: For each prompt, where its features stand.
        sections: ``(B, d)``: the number of each feature's document, message or paragraph.
    """

    questions: tuple[str, ...]
    answers: tuple[str, ...]
    answer_ids: Tensor | None
    answer_offsets: tuple[tuple[Span, ...], ...]
    are_generated: tuple[bool, ...]
    origins: tuple[tuple[Origin, ...], ...]
    sections: Tensor

    @property
    def additional_forward_args(self) -> tuple[Tensor | None, ...]:
        """The arguments of ``LanguageModel.forward`` that follow its inputs."""
        return self.attention_mask, self.answer_ids

    def describe(self, row: int) -> dict[str, Any]:
        fields = super().describe(row) | {"question": self.questions[row] or None}
        fields["origins"] = self.origins[row]
        if self.answers:
            fields["is_generated"] = self.are_generated[row] or None
            fields |= {"answer": self.answers[row], "answer_offsets": self.answer_offsets[row]}
        return fields

    def to_features(self) -> TextFeatures:
        """Return the prompts' features."""
        parts = self.baselines, self.feature_mask - 1, self.attention_mask, self.answer_ids
        valid = present_features(torch.tensor([len(spans) for spans in self.offsets]))
        found = replace(_prompt_features(self.input_ids, *parts), valid=valid)
        return replace(found, places=self.sections) if isinstance(found, AnswerFeatures) else found


@dataclass(frozen=True)
class AnswerFeatures(TextFeatures):
    """Prompts with a fourth argument: their answers' ids, whose width no ``take`` changes."""

    places: Tensor | None = None

    def sections(self) -> Tensor | None:
        return None if self.places is None else self.places[:, : self.valid.shape[1]]

    @property
    def n_output_tokens(self) -> int:
        return int(self.args[3].shape[1])

    def take(self, rows: Tensor) -> Features:
        prompts = TextFeatures.take(replace(self, args=self.args[:3]), rows)
        own: dict[str, Any] = {"places": None if self.places is None else self.places[rows.cpu()]}
        return replace(prompts, args=(*prompts.args, self.args[3][rows]), **own)

    def split_key(self) -> Tensors:
        """Return the contexts alone, so that all questions about one are held out together."""
        is_outside = self.groups[0] < 0
        order = is_outside.byte().argsort(dim=1, stable=True)
        return (self.inputs[0].masked_fill(is_outside, DELETED).gather(1, order),)


def _prompt_features(
    ids: Tensor, baselines: Tensor, groups: Tensor, attention: Tensor, answer_ids: Tensor | None
) -> TextFeatures:
    text = text_features(ids, baselines, groups, (attention, None, None))
    if answer_ids is None:
        return text
    args: dict[str, Any] = {"args": (*text.args, answer_ids), "row_args": (*text.row_args, True)}
    return AnswerFeatures(**vars(text) | args)


def captum_prompts(inputs: Tensors, args: CaptumArgs, *, only_deletion: bool) -> TextFeatures:
    """Return the features that the tensors of a ``PromptBatch`` describe."""
    ids, extra = inputs[0], args.additional_forward_args
    mask, baselines = (
        x[0] if isinstance(x, tuple) else x for x in (args.feature_mask, args.baselines)
    )
    if (
        len(inputs) > 1
        or ids.is_floating_point()
        or not (isinstance(mask, Tensor) and mask.shape == ids.shape)
        or not (isinstance(extra, tuple) and len(extra) == 2)
    ):
        raise ValueError(
            "A language model needs the input_ids, feature_mask and additional_forward_args of "
            "batch = LanguageModel.encode(prompts), since ids do not show where the context is."
        )
    attention, answer_ids = extra
    is_feature = (mask > 0) & attention.bool()
    if baselines is None:
        baselines = DELETED
    baselines = torch.as_tensor(baselines).to(ids).expand_as(ids).where(is_feature, ids)
    if only_deletion and ((baselines != DELETED) & is_feature).sum(dim=1).max() > _MOST_REPLACED:
        raise ValueError("This explainer deletes features. Pass batch.baselines, or no baselines.")
    return _prompt_features(ids, baselines, number_groups(mask, is_feature), attention, answer_ids)


def overlaps(
    prompt: Tensor, groups: Tensor, answer: Tensor, spelling: Callable[[int], str]
) -> Tensor:
    """Return ``(d, T, 5)`` amounts between 0 and 1, for each feature and answer token.

    The first three are the feature's share of the context's occurrences of the token: alone, after
    the same token, and after the same two. The fourth is its share of the words that the rest of
    the prompt has too, and the last its share of the tokens.
    """
    distinct, places = torch.cat([prompt, answer]).unique(return_inverse=True)
    numbers: dict[str, int] = {}
    words = torch.tensor([numbers.setdefault(spelling(x), len(numbers)) for x in distinct.tolist()])
    read, written = words[places].split([len(prompt), len(answer)])
    is_feature = groups >= 0
    context, owners = read[is_feature], groups[is_feature]

    matches = [context[:, None] == written]
    for _ in range(_LONGEST_MATCH - 1):
        matches.append(matches[0] & F.pad(matches[-1], (1, 0, 1, 0))[:-1, :-1])
    # A word that is common in the context says little about any one feature.
    asked = torch.isin(context, read[~is_feature]) / context.bincount()[context]
    amounts = chain(matches, (asked[:, None], torch.ones_like(asked)[:, None]))
    empty = torch.zeros(max(int(groups.max()) + 1, 1), len(answer))
    sums = [empty[:, : x.shape[1]].index_add(0, owners, x.float()) for x in amounts]
    return torch.stack([(x / x.sum(dim=0).clamp(min=1)).expand_as(empty) for x in sums], dim=2)
