"""Prompts and answers as token ids, with the context's tokens grouped into features."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from captum_amortized.errors import UnreadError, check_choice
from captum_amortized.models.generation.features import (
    NO_TOKEN,
    Answered,
    Context,
    Prompt,
    PromptBatch,
)
from captum_amortized.models.generation.template import Stretch, Template
from captum_amortized.text.encoding import DELETED, GRANULARITIES, Backend
from captum_amortized.text.spans import (
    END_OF_THOUGHT,
    START_OF_THOUGHT,
    Span,
    Splitter,
    find_spans,
    group_tokens,
    thought_end,
)

# An answer is tokenized after this many characters of its prompt, which decide its first token.
_LEAD = 16
# A long text is first counted in blocks, each of whose cuts may add a few tokens.
_CHARACTERS_PER_TOKEN, _BLOCK, _TOKENS_PER_CUT = 4, 16_384, 32


class _Tokens(NamedTuple):
    """One prompt: its text, three lists with an entry per token, and its features' spans."""

    text: str
    ids: list[int]
    baselines: list[int]
    groups: list[int]
    spans: list[Span]
    context: Context

    def sections(self) -> list[int]:
        """Return the number of each feature's document, message or paragraph."""
        starts = [start for start, _ in self.context.sections]
        return [bisect_right(starts, start) for start, _ in self.spans] or [0]


class PromptEncoder:
    """Tokenizes prompts as the user's own call would, on a copy of the tokenizer's backend.

    Args:
        tokenizer: A fast tokenizer.
        template: The text around the context.
        granularity: What a feature is.
        limit: The model's number of positions, if it has a limit.
        end_ids: The tokens that end an answer.
        start: The ids that a decoder reads before an answer; none if that continues the prompt.
        rule: The version of the rules for features and answers. See ``WORD_RULE``.
        reads_thought: Whether a thought's sentences are features, and no part of the answer.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: Template,
        granularity: str | Splitter,
        limit: int | None,
        end_ids: Sequence[int],
        start: Sequence[int],
        rule: int,
        reads_thought: bool = False,
    ) -> None:
        if not callable(granularity):
            check_choice("granularity", granularity, (*GRANULARITIES, "document"))
        self.template, self.granularity, self.rule = template, granularity, rule
        self._tokenizer, self._limit, self._reads_thought = tokenizer, limit, reads_thought
        self._end_ids, self._is_causal, self._start = tuple(end_ids), not start, tuple(start)
        self._backend = Backend(tokenizer, None if self._is_exact else False)
        added = self._backend.tokenizer.get_added_tokens_decoder().values()
        self._markers = tuple(x.content for x in added if x.special)

    @property
    def _is_exact(self) -> bool:
        """Whether prompts and answers are exactly the model's own, as they are from rule 3 on."""
        return self.rule >= 3

    def encode(self, prompts: Sequence[Prompt], label_length: int | None = None) -> PromptBatch:
        """Return the prompts' tensors, padded on the right. Raise if one is too long.

        With a ``label_length``, that many positions are left for a label, and there are no answers.
        """
        is_label = label_length is not None
        are_generated = tuple(isinstance(x, Answered) for x in prompts)
        are_cut = tuple(isinstance(x, Answered) and x.is_cut for x in prompts)
        thoughts = list(map(self._thought, prompts))
        pairs = list(zip(prompts, thoughts, strict=True))
        rows = [self._tokenize(x, "" if is_label else _given_answer(x), y) for x, y in pairs]
        prompts = [replace(x, answer=x.answer[len(y) :]) if x.answer and y else x for x, y in pairs]
        answers = [] if is_label else list(map(self._answer, prompts, (x.text for x in rows)))
        for i, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            self.room(prompt, len(row.ids), label_length or len(answers[i][0]))
        return PromptBatch(
            input_ids=_padded([row.ids for row in rows], 0),
            baselines=_padded([row.baselines for row in rows], 0),
            feature_mask=_padded([row.groups for row in rows], -1) + 1,
            attention_mask=_padded([[1] * len(row.ids) for row in rows], 0),
            token_type_ids=None,
            texts=tuple(row.context.text for row in rows),
            offsets=tuple(tuple(row.spans) for row in rows),
            segments=tuple((0,) * len(row.spans) for row in rows),
            truncated=are_cut,
            questions=tuple(prompt.question for prompt in prompts),
            answers=tuple(prompt.answer or "" for prompt in prompts[: len(answers)]),
            answer_ids=_padded([ids for ids, _ in answers], NO_TOKEN) if answers else None,
            answer_offsets=tuple(tuple(offsets) for _, offsets in answers),
            are_generated=are_generated,
            origins=tuple(tuple(map(row.context.origin, row.spans)) for row in rows),
            sections=_padded([row.sections() for row in rows], 0),
        )

    def without_template(self) -> "PromptEncoder":
        """Return an encoder whose prompts are their contexts alone."""
        encoder = copy.copy(self)
        encoder.template = Template("{context}", is_chat=False, adds_special=True)
        return encoder

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """Return the ids that the model reads before it answers."""
        return self._tokenize(prompt, None).ids

    def check(self, prompt: Prompt, label_length: int | None) -> Prompt:
        """Return a prompt that suits the template and fits the model, or raise.

        A text that is far too long is refused without being tokenized whole.
        """
        prompt = self.template.with_reply(prompt, self._tokenizer)
        answer = _given_answer(prompt) if label_length is None else ""
        text, _ = self.template.render(prompt, self._tokenizer, answer)
        whole = text + (prompt.answer or "")
        if self._limit is None or len(whole.encode()) + _TOKENS_PER_CUT <= self._limit:
            return prompt
        is_long, count = len(whole) > _CHARACTERS_PER_TOKEN * self._limit, 0
        for start in range(0, len(whole) * is_long, _BLOCK):
            count += len(self._backend.plain(whole[start : start + _BLOCK])) - _TOKENS_PER_CUT
            if count > self._limit * (1 if self._is_causal else 2):
                raise self._too_long(prompt, f"over {self._limit:,} tokens")
        needed = label_length or (1 if answer is None else len(self._answer(prompt, text)[0]))
        self.room(prompt, len(self._encoding(text)), needed)
        return prompt

    def label_ids(self, label: str) -> tuple[int, ...]:
        """Return the ids of a label, as an answer to any prompt."""
        example = Prompt("Text.", "Question?" * self.template.has_question, label)
        return tuple(self._answer(example, self._tokenize(example, "").text)[0])

    def room(self, prompt: Prompt, n_tokens: int, n_answer: int = 1) -> int | None:
        """Return the longest answer that fits after ``n_tokens``. Raise if ``n_answer`` do not."""
        if self._limit is None:
            return None
        room = self._limit - n_tokens * self._is_causal
        if n_tokens > self._limit or n_answer > room:
            needs = f"{n_tokens:,} tokens and needs {n_answer:,} for its answer"
            raise self._too_long(prompt, needs)
        return room

    def _too_long(self, prompt: Prompt, size: str) -> UnreadError:
        return UnreadError(
            f"The prompt about {Context(prompt).text[:40]!r} has {size}, but the model is limited "
            f"to {self._limit:,} positions. Shorten the context: nothing is cut for you."
        )

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of an answer's ids."""
        return str(self._backend.tokenizer.decode(list(ids), skip_special_tokens=True)).strip()

    def spelling(self, token_id: int) -> str:
        """Return a token's text without its case or any space, to find it in other places."""
        return self.decode([token_id]).lower()

    def _encoding(self, text: str) -> Any:
        template, bos = self.template, self._tokenizer.bos_token
        adds_special = template.adds_special
        if adds_special is None:
            adds_special = not (self._is_exact and bos and text.startswith(bos))
        is_added = adds_special and not template.is_chat
        return self._backend.tokenizer.encode(text.rstrip(" "), add_special_tokens=is_added)

    def _thought(self, prompt: Prompt) -> str:
        """Return the start of the answer that becomes features, if any."""
        answer = prompt.answer or ""
        is_apart = self._reads_thought and answer[thought_end(answer) :]
        return answer[: thought_end(answer)] if is_apart else ""

    def _tokenize(self, prompt: Prompt, answer: str | None, thought: str = "") -> _Tokens:
        """Tokenize a prompt as it stands before that answer, or before the model writes one."""
        text, stretches = self.template.render(
            prompt, self._tokenizer, answer if self._is_exact else None
        )
        words = END_OF_THOUGHT.split(START_OF_THOUGHT.split(thought, maxsplit=1)[-1])[0].strip()
        context = Context(prompt, words)
        if words:
            start = len(text) + thought.rindex(words)
            stretches.append(Stretch.verbatim(words, start, context.starts[-1]))
        encoding = self._encoding(text := text + thought)
        ids, offsets = encoding.ids, np.array(encoding.offsets).reshape(-1, 2)
        baselines, owners, found = list(ids), dict[int, Span](), dict[Span, None]()
        for stretch in stretches:
            first, end = stretch.read[0], stretch.read[-1]
            inside = np.flatnonzero(
                offsets[:, 0].clip(first) < offsets[:, 1].clip(None, end)
            ).tolist()
            removed = dict.fromkeys(inside, DELETED)
            for i in {*inside[:1], *inside[-1:]}:
                # A token like ".\n" holds some of the template, which must stay when the rest goes.
                a, b = offsets[i]
                if outside := text[a:first].rstrip(" ") + text[end:b]:
                    rest = self._backend.plain(outside).ids
                    removed[i] = rest[0] if len(rest) == 1 else ids[i]
            own = np.interp(offsets[inside], stretch.read, stretch.shown).round().astype(int)
            groups, spans = self._features(context, stretch.span, own)
            found |= dict.fromkeys(spans)
            for i, group in zip(inside, groups, strict=True):
                if group >= 0:
                    baselines[i], owners[i] = removed[i], spans[group]
        numbers = {span: i for i, span in enumerate(sorted(found))}
        groups = [numbers[owners[i]] if i in owners else -1 for i in range(len(ids))]
        if not ids or (not self._is_exact and all(x == DELETED for x in baselines)):
            bos = self.lone_id()
            ids, baselines, groups = [bos, *ids], [bos, *baselines], [-1, *groups]
        return _Tokens(text, ids, baselines, groups, list(numbers), context)

    def _features(
        self, context: Context, part: Span, tokens: np.ndarray
    ) -> tuple[list[int], list[Span]]:
        """Return each of a part's tokens' feature, and the features' spans in the context."""
        start, end = part
        text, own = context.text[start:end], list(map(tuple, (tokens - start).tolist()))
        if self.granularity == "document":
            first, last = (bisect_left(context.sections, (x,)) for x in (start, end + 1))
            found = [(a - start, b - start) for a, b in context.sections[first:last]]
        else:
            found = find_spans(text, own, self.granularity, self.rule)
        owners, spans = group_tokens(text, own, [(a, b) for a, b in found if a < b])
        if self.granularity == "document" and self._is_exact and len(spans) < len(found):
            # An empty document keeps its place, so that features are numbered as documents are.
            ends = [b for _, b in found]
            places = [bisect_right(ends, first) for first, _ in spans]
            owners, spans = [x if x < 0 else places[x] for x in owners], found
        return owners, [(a + start, b + start) for a, b in spans]

    def _answer(self, prompt: Prompt, before: str) -> tuple[list[int], list[Span]]:
        """Return an answer's ids and their spans. An empty answer is the token that ends it."""
        answer = prompt.answer or ""
        if isinstance(prompt, Answered) and self.decode(prompt.answer_ids) == answer:
            ids = list(prompt.answer_ids)
        elif not answer.strip():
            ids = [self._end_id()]
        elif self._is_causal:
            lead = before.rstrip(" ")
            is_turn = self.template.is_chat or (self._is_exact and lead.endswith(self._markers))
            needs_space = not (is_turn or lead[-1:].isspace() or answer[0].isspace())
            return self._continuation(
                lead[-_LEAD:], before[len(lead) :] or " " * needs_space, answer
            )
        else:
            return self._translation(answer)
        # A token that ends within a character adds nothing yet.
        stream = DecodeStream(skip_special_tokens=True)
        pieces = [stream.step(self._backend.tokenizer, token) or "" for token in ids]
        indent = len("".join(pieces)) - len("".join(pieces).lstrip())
        ends = (min(max(x - indent, 0), len(answer)) for x in accumulate(map(len, pieces[:-1])))
        return ids, list(pairwise([0, *ends, len(answer)]))

    def _translation(self, answer: str) -> tuple[list[int], list[Span]]:
        """Tokenize a decoder's own text. A forced first token replaces the tokenizer's."""
        encoding = self._backend.tokenizer.encode(answer)
        first, end = 0, len(encoding) - (encoding.ids[-1] in self._end_ids)
        if self._is_exact:
            words = [i for i, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
            first, end = words[0] * (len(self._start) > 1), words[-1] + 1
        return encoding.ids[first:end], encoding.offsets[first:end]

    def _continuation(self, lead: str, gap: str, answer: str) -> tuple[list[int], list[Span]]:
        encode = self._backend.plain
        known, joint = encode(lead).ids, encode(lead + gap + answer)
        if joint.ids[: len(known)] != known:
            lead, known, joint = "", [], encode(gap + answer)
        shift, offsets = len(lead + gap), joint.offsets[len(known) :]
        return joint.ids[len(known) :], [(max(a - shift, 0), max(b - shift, 0)) for a, b in offsets]

    def lone_id(self) -> int:
        """Return the token that stands for an empty prompt, from which no model can predict."""
        bos = self._tokenizer.bos_token_id
        return self._end_id() if bos is None else int(bos)

    def _end_id(self) -> int:
        if not self._end_ids:
            raise ValueError("An empty text needs an end-of-sequence token; this model has none.")
        own = self._tokenizer.eos_token_id
        return int(own if own in self._end_ids else self._end_ids[0])


def _padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


def _given_answer(prompt: Prompt) -> str | None:
    """Return the answer, unless the model wrote it or is to write it, or it is empty."""
    return None if isinstance(prompt, Answered) else prompt.answer or None
