"""Writing a prompt or a chat as the text that the model reads, and finding its features there."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import jinja2

from captum_amortized.files.prompts import Chat, content_parts
from captum_amortized.models.generation.features import BETWEEN_PARTS, Context, Part, Prompt
from captum_amortized.text.spans import END_OF_THOUGHT, START_OF_THOUGHT, Span

_CONTEXT, _QUESTION = "{context}", "{question}"
_DEFAULT = f"Context: {_CONTEXT}\n\nQuestion: {_QUESTION}"
# Private-use characters, which no template holds.
_MARKER, _ANSWER = "\ue000context\ue001", "\ue000answer\ue001"
_NONCHARACTERS = tuple(map(chr, range(0xFDD0, 0xFDF0)))
# Chat templates look for these tags in a message, so no mark may touch them.
_TAG = rf"{START_OF_THOUGHT.pattern}|{END_OF_THOUGHT.pattern}|</?tool_\w+>|/(?:no_)?think\b"
_WORD = re.compile(rf"{_TAG}|((?:(?!{_TAG})\S)+)")
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


class Stretch(NamedTuple):
    """A part of the context as the model reads it, which may be escaped or spaced differently.

    Attributes:
        read: Rising places in the model's text, from the stretch's start to its end.
        shown: The same places in the context.
        span: The whole part's characters in the context.
    """

    read: Sequence[int]
    shown: Sequence[int]
    span: Span

    @classmethod
    def verbatim(cls, text: str, read: int, shown: int) -> "Stretch":
        """Return the stretch of a text that is copied. White space around it is the template's."""
        ends = len(text) - len(text.lstrip()), len(text.rstrip())
        return cls([read + x for x in ends], [shown + x for x in ends], (shown, shown + len(text)))


@dataclass(frozen=True)
class Template:
    """How a prompt becomes the text that the model reads.

    Attributes:
        text: The user's turn, with ``{context}`` and optionally ``{question}`` in it.
        is_chat: Whether that turn goes through the tokenizer's chat template.
        system: The system message, unless a chat has its own.
        options: A pipeline's keywords for the chat template, such as its tools.
        adds_special: Outside a chat, whether the tokenizer adds its special tokens. ``None`` adds
            them unless the text starts with its own.
    """

    text: str
    is_chat: bool
    system: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    adds_special: bool | None = None

    @classmethod
    def checked(
        cls, text: str | None, chat: bool | None, system: str | None, tokenizer: Any
    ) -> "Template":
        """Check the user's keywords, and fill in their defaults."""
        has_chat = bool(getattr(tokenizer, "chat_template", None))
        if chat and not has_chat:
            raise ValueError("chat=True needs a tokenizer with a chat template; this one has none.")
        is_chat = has_chat if chat is None else bool(chat)
        if system is not None and not is_chat:
            raise ValueError("system needs a chat template. Put its text in template instead.")
        if text is None:
            text = _DEFAULT if is_chat else f"{_DEFAULT}\nAnswer:"
        if not isinstance(text, str) or text.count(_CONTEXT) != 1:
            raise ValueError(f"template must hold {_CONTEXT} exactly once; got {text!r:.80}.")
        return cls(text, is_chat, system)

    @property
    def has_question(self) -> bool:
        """Whether the template has a place for a question."""
        return _QUESTION in self.text

    def render(
        self, prompt: Prompt, tokenizer: Any, answer: str | None = None
    ) -> tuple[str, list[Stretch]]:
        """Return the model's text, and where the prompt's context stands in it.

        In a chat, a given ``answer`` follows whatever the template puts before the words of a
        finished turn, such as an empty thought. Spaces at the end belong to its first token.
        """
        is_finished = answer is not None and not END_OF_THOUGHT.search(answer)
        if prompt.chat is not None:
            return self._render_chat(prompt, tokenizer, is_finished)
        context, question = Context(prompt).text, prompt.question
        if question and not self.has_question:
            raise ValueError(f"The template has no {_QUESTION} for {question!r:.60}.")
        if self.has_question and not question:
            raise ValueError(
                f"The prompt about {context!r:.40} has no question. Pass Prompt(context, "
                f"question), or a template without {_QUESTION}."
            )
        before, after = self._around(question)
        if not self.is_chat:
            text = (before + context + after).rstrip(" ")
            return text, [Stretch.verbatim(context, len(before), 0)]
        text, marked = (
            self._in_chat([_user(before + x + after)], tokenizer, is_finished)
            for x in (context, _MARKER)
        )
        # A chat template may trim the turn, and so the context's outer white space.
        earliest = marked.find(_MARKER)
        start = text.find(context.strip(), earliest) if context.strip() else earliest
        if earliest < 0 or start < 0:
            raise ValueError(
                "The tokenizer's chat template rewrites the context. Pass chat=False, and a "
                "template that holds the whole chat."
            )
        return text, [Stretch.verbatim(context, start - len(context) + len(context.lstrip()), 0)]

    def with_reply(self, prompt: Prompt, tokenizer: Any) -> Prompt:
        """Return a chat with its last thought and tool calls in its answer, as the model writes."""
        if prompt.chat is None or (reply := prompt.chat.reply) is None:
            return prompt
        prompt, answer = replace(prompt, chat=replace(prompt.chat, reply=None)), prompt.answer or ""
        thought = next(filter(None, map(reply.get, _THOUGHT_KEYS)), "")
        if not (thought or reply.get("tool_calls") or END_OF_THOUGHT.search(answer)):
            return prompt
        messages, options = self._conversation(prompt, tokenizer)
        asked = self._in_chat(messages, tokenizer, False, **options)
        plain, whole = (
            self._applied([*messages, x], tokenizer, **options)
            for x in (_assistant(_ANSWER), reply | {"content": answer})
        )
        written = whole.removesuffix(plain.rpartition(_ANSWER)[2])[len(asked) :]
        if whole.startswith(asked) and (END_OF_THOUGHT.search(written) or "tool_calls" in reply):
            answer = written
        elif (opened := START_OF_THOUGHT.match(answer)) and asked.rstrip().endswith(opened[0]):
            answer = answer[opened.end() :].lstrip()
        if not answer.strip() and reply.get("tool_calls"):
            raise ValueError(
                "The chat ends with a tool call, which the tokenizer's chat template cannot write. "
                "End it with the assistant's answer."
            )
        return replace(prompt, answer=answer)

    def for_pipeline(self, prompt: Prompt) -> str | list[dict[str, Any]]:
        """Return the text or the messages with which the user would call a pipeline."""
        turn = Context(prompt).text.join(self._around(prompt.question))
        return self._with_system([_user(turn)]) if self.is_chat else turn.rstrip(" ")

    def _render_chat(
        self, prompt: Prompt, tokenizer: Any, is_finished: bool
    ) -> tuple[str, list[Stretch]]:
        """A template may move, escape or drop text, so a second rendering has each word marked."""
        messages, options = self._conversation(prompt, tokenizer)
        text, context = self._in_chat(messages, tokenizer, is_finished, **options), Context(prompt)
        marks = _Marks(context, text)
        messages, options = self._conversation(prompt, tokenizer, marks)
        unmarked, words = marks.find(self._in_chat(messages, tokenizer, is_finished, **options))
        if unmarked != text:
            raise ValueError(
                "The tokenizer's chat template rewrites these messages, so their sentences cannot "
                "be found in its text. Pass a Prompt with the documents and the question instead."
            )
        return text, list(_stretches(words, context))

    def _conversation(
        self, prompt: Prompt, tokenizer: Any, marks: "_Marks | None" = None
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return a chat's messages and keywords for ``apply_chat_template``."""
        if not self.is_chat:
            raise ValueError(
                "A list of messages needs a tokenizer with a chat template, and no chat=False. "
                "For this model, pass Prompt(context, question)."
            )
        chat, context = prompt.chat or Chat(()), Context(prompt)
        options: dict[str, Any] = {"tools": list(chat.tools)} if chat.tools else {}
        documents = [
            {
                "title": x.document.title or x.document.id or "",
                "text": marks.of(i) if marks else x.text,
            }
            for i, x in enumerate(context.parts)
            if x.document is not None
        ]
        texts = [content_parts(message) for message in chat.messages]
        texts = [marks.message(i, x) if marks else x for i, x in enumerate(texts)]
        if documents and self._shows(
            tokenizer, [_user("?")], documents=[{"title": "", "text": _MARKER}]
        ):
            options["documents"] = documents
        elif documents:  # They then stand in the user's turn, as a Prompt's do.
            if (asked := chat.question()[0]) is None:
                raise ValueError("A chat with documents needs a user's message to hold them.")
            form = self if self.has_question else replace(self, text=_DEFAULT)
            joined = BETWEEN_PARTS.join(x["text"] for x in documents)
            texts[asked] = [joined.join(form._around("\n".join(texts[asked])))]
        has_parts = [isinstance(message["content"], list) for message in chat.messages]
        reads_parts = any(has_parts) and self._reads_parts(tokenizer)
        contents = (
            [{"type": "text", "text": x} for x in own]
            if is_list and reads_parts
            else "\n".join(own)
            for own, is_list in zip(texts, has_parts, strict=True)
        )
        messages = [x | {"content": y} for x, y in zip(chat.messages, contents, strict=True)]
        for message in (x for x in messages if x["role"] == "developer"):
            if not self._shows(tokenizer, [message | {"content": _MARKER}, _user("?")]):
                message["role"] = "system"
        return messages, options

    def _shows(self, tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> bool:
        """Whether the chat template writes the marker that these arguments hold."""
        try:
            return _MARKER in self._applied(messages, tokenizer, **options)
        except ValueError:
            return False

    def _reads_parts(self, tokenizer: Any) -> bool:
        """Whether the chat template takes a list as a content. Most fail, or print the list."""
        try:
            text = self._applied([_user([{"type": "text", "text": _MARKER}])], tokenizer)
        except ValueError:
            return False
        return text == self._applied([_user(_MARKER)], tokenizer)

    def _around(self, question: str) -> list[str]:
        return [x.replace(_QUESTION, question) for x in self.text.split(_CONTEXT)]

    def _with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        is_wanted = self.system is not None and messages[0]["role"] not in ("system", "developer")
        return [{"role": "system", "content": self.system}] * is_wanted + messages

    def _in_chat(
        self, messages: list[dict[str, Any]], tokenizer: Any, is_finished: bool, **options: Any
    ) -> str:
        asked = self._applied(messages, tokenizer, add_generation_prompt=True, **options)
        if not is_finished:
            return asked
        whole = self._applied([*messages, _assistant(_ANSWER)], tokenizer, **options)
        # Some templates write the system message only into a last turn of the user's.
        starts = asked.rstrip(), self._applied(messages, tokenizer, **options).rstrip()
        return (
            whole.rpartition(_ANSWER)[0] if _ANSWER in whole and whole.startswith(starts) else asked
        )

    def _applied(self, messages: list[dict[str, Any]], tokenizer: Any, **options: Any) -> str:
        options = {"tokenize": False, **self.options, **options}
        try:
            return str(tokenizer.apply_chat_template(self._with_system(messages), **options))
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"The tokenizer's chat template refuses this chat: {error}") from error


class _Marks:
    """Encloses each word of a context in characters that ``text`` lacks, with the word's place."""

    def __init__(self, context: Context, text: str) -> None:
        self._context = context
        self._open, self._middle, self._close, *_ = (x for x in _NONCHARACTERS if x not in text)
        self._parts: dict[int | None, list[tuple[Part, int]]] = {}
        for part, start in zip(context.parts, context.starts, strict=True):
            self._parts.setdefault(part.message, []).append((part, start))

    def of(self, index: int) -> str:
        """Return one part of the context, marked."""
        start, text = self._context.starts[index], self._context.parts[index].text
        return _WORD.sub(lambda word: self._marked(word, start), text)

    def message(self, index: int, texts: list[str]) -> list[str]:
        """Return a message's texts, with the words marked that are in the context."""
        found, done = [], 0

        def marked(word: re.Match[str]) -> str:
            for part, start in self._parts.get(index, ()):
                if 0 <= done + word.start() - part.start < len(part.text):
                    return self._marked(word, start + done - part.start)
            return word[0]

        for text in texts:
            found.append(_WORD.sub(marked, text))
            done += len(text) + 1
        return found

    def find(self, marked: str) -> tuple[str, list[tuple[Span, Span]]]:
        """Return a text without its marks, and each word's span in it and in the context."""
        pattern = re.compile(f"{self._open}(\\d+),(\\d+){self._middle}(.*?){self._close}", re.S)
        words, n_removed = [], 0
        for word in pattern.finditer(marked):
            start = word.start() - n_removed
            words.append(((start, start + len(word[3])), (int(word[1]), int(word[2]))))
            n_removed += len(word[0]) - len(word[3])
        return pattern.sub(r"\3", marked), words

    def _marked(self, word: re.Match[str], shift: int) -> str:
        place = f"{word.start() + shift},{word.end() + shift}"
        return f"{self._open}{place}{self._middle}{word[0]}{self._close}" if word[1] else word[0]


def _stretches(words: list[tuple[Span, Span]], context: Context) -> Iterator[Stretch]:
    """Join the words of each part. A part that the template repeats has several stretches."""
    pairs = zip(words, [((0, 0), (0, 0)), *words], strict=False)
    keys, n_repeats = [], 0
    for (_, shown), (_, earlier) in pairs:
        n_repeats += shown[0] < earlier[1]
        keys.append((n_repeats, bisect_right(context.starts, shown[0]) - 1))
    for (_, index), run in groupby(zip(keys, words, strict=True), key=lambda x: x[0]):
        read, places = zip(*(word for _, word in run), strict=True)
        start = context.starts[index]
        span = start, start + len(context.parts[index].text)
        yield Stretch([x for own in read for x in own], [x for own in places for x in own], span)


def _user(content: object) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _assistant(content: str) -> dict[str, Any]:
    return {"role": "assistant", "content": content}
