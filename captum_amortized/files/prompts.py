"""Prompts, documents and chats as users keep them, for Python and for the command."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple

from captum_amortized.files.access import check_text
from captum_amortized.files.cells import columns_named, is_missing, listed_strings, spelled

#: The names that each part of a prompt may have in a record. The second ones are those of ragas.
FIELDS = {
    "context": ("context", "retrieved_contexts", "contexts", "documents"),
    "question": ("question", "user_input"),
    "answer": ("answer", "response"),
    "messages": ("messages", "conversation", "conversations"),
    "tools": ("tools",),
}
#: The role of the features in a reasoning model's thought.
THOUGHT = "thought"
#: The shapes that are read, for error messages.
SHAPES = (
    'a chat, as in {"messages": [{"role": "user", "content": "..."}]}, or a question about '
    'documents, as in {"context": ["..."], "question": "...", "answer": "..."}'
)

_TEXT_KEYS, _ID_KEYS = ("page_content", "text", "content"), ("id", "id_", "doc_id", "source")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# The roles of ShareGPT, LangChain and ragas.
_ROLES = {"human": "user", "gpt": "assistant", "ai": "assistant"}
_RECORDS = re.compile(r"""\s*\[\s*\{\s*["']""")


@dataclass(frozen=True)
class Document:
    """A retrieved document, whose name its citations carry.

    Attributes:
        text: What the model reads.
        id: Its key in your index, as a string.
        title: Its name for readers. Only a chat template with a place for documents reads it.
    """

    text: str
    id: str | None = None
    title: str | None = None

    def __post_init__(self) -> None:
        _check_string("A document's text", self.text)
        for name, value in (("id", self.id), ("title", self.title)):
            known = (
                None if is_missing(value) else check_text(spelled(value), f"A document's {name}")
            )
            object.__setattr__(self, name, known)


@dataclass(frozen=True)
class Origin:
    """Where one feature of a prompt stands.

    Attributes:
        message: The index of its message, in a chat.
        role: That message's role, or ``"thought"`` for a reasoning model's thought.
        document: Its document, if it is in one.
        start: Its first character in that message, thought, document or context. A message's parts
            count as joined by line breaks.
        end: The end of its characters.
    """

    message: int | None
    role: str | None
    document: Document | None
    start: int
    end: int


@dataclass(frozen=True)
class Chat:
    """Messages in transformers' format, and any tools.

    Attributes:
        reply: A last assistant message with a thought or a tool call, until the model's chat
            template has written it out as the answer.
    """

    messages: tuple[dict[str, Any], ...] = field(hash=False)
    tools: tuple[Any, ...] = field(default=(), hash=False)
    reply: dict[str, Any] | None = field(default=None, hash=False)

    def question(self) -> tuple[int | None, int, int]:
        """Return the last user message, and the characters of the question in it.

        Documents are often pasted in before or after a question, so it is one line: the latest of
        the first and the last three that has a question mark, or else the last.
        """
        texts = {
            i: "\n".join(content_parts(x))
            for i, x in enumerate(self.messages)
            if x["role"] == "user"
        }
        asked = [i for i, text in texts.items() if not text.startswith("<tool_response>")]
        if not asked:
            return None, 0, 0
        lines = list(re.finditer(r"\S(?:.*\S)?", texts[asked[-1]]))
        marked = [x for x in (*lines[:1], *lines[-3:]) if re.search("[?\uff1f\u061f]", x[0])]
        start, end = (marked or lines)[-1].span() if lines else (0, 0)
        return asked[-1], start, end


class PromptCells(NamedTuple):
    """The fields of a ``Prompt``."""

    context: str | tuple[str | Document, ...]
    question: str
    answer: str | None
    chat: Chat | None = None


def content_parts(message: Mapping[str, Any]) -> list[str]:
    """Return the texts of a checked message."""
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def is_chat(value: object) -> bool:
    """Whether ``value`` is a list that starts with a message."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and any(
        keys <= first.keys() for keys in ({"role"}, {"from", "value"}, {"type", "content"})
    )


def field_columns(names: Iterable[Any]) -> dict[str, Any]:
    """Return the column of each of ``FIELDS`` that is among ``names``, in any spelling."""
    names, found = list(names), dict[str, Any]()
    for name, spellings in FIELDS.items():
        columns = next(filter(None, (columns_named(names, x) for x in spellings)), [])
        if len(columns) > 1:
            raise ValueError(f"The columns {columns} differ only in spelling. Keep one.")
        found |= {name: columns[0]} if columns else {}
    return found


def prompt_cells(
    context: Any = None,
    question: Any = "",
    answer: Any = None,
    messages: Any = None,
    tools: Any = None,
) -> PromptCells:
    """Read a row of a table as a prompt. An answer may be missing, or a number."""
    listed, asked, messages, tools = map(unpacked, (context, question, messages, tools))
    with suppress(TypeError):  # A cell's records that hold no text are themselves the text.
        context = checked_context(listed) if isinstance(context, str) else listed
    answer = answer.item() if getattr(answer, "ndim", None) == 0 else answer
    answer = spelled(answer) if isinstance(answer, Number) and not is_missing(answer) else answer
    answer = None if is_missing(answer) else answer
    messages = asked if is_chat(asked) else messages  # ragas keeps a chat as the user's input.
    if not _is_blank(messages):
        documents = [] if _is_blank(context) else [context] if isinstance(context, str) else context
        return _chat_cells(messages, checked_context(documents), answer or None, tools)
    context, question = ("" if is_missing(x) else x for x in (context, question))
    if isinstance(context, list | tuple):
        context = ["" if is_missing(x) else x for x in context]
    check_prompt(question, answer)
    return PromptCells(checked_context(context), question, answer)


def checked_context(context: Any) -> str | tuple[str | Document, ...]:
    """Return a text or a tuple of documents, or raise."""
    if isinstance(context, str):
        return check_text(context, "A prompt's context")
    context = context.tolist() if hasattr(context, "tolist") else context
    return tuple(map(_document, context if isinstance(context, list | tuple) else [context]))


def check_prompt(question: Any, answer: Any) -> None:
    """Raise unless the question and any answer are texts."""
    _check_string("A prompt's question", question)
    _check_string("A prompt's answer", "" if answer is None else answer)


def _check_string(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string; got {value!r:.60}.")
    return check_text(value, name)


def _is_blank(cell: object) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell)


def unpacked(cell: Any) -> Any:
    """Return the list that an array holds, or that JSON or Python wrote into a cell."""
    if not isinstance(cell, str):
        return cell.tolist() if hasattr(cell, "tolist") else cell
    for parse in (json.loads, ast.literal_eval) if _RECORDS.match(cell) else ():
        with suppress(ValueError, SyntaxError, RecursionError):
            return parse(cell)
    return cell if (strings := listed_strings(cell)) is None else strings


def _document(item: Any) -> str | Document:
    """Read a string, or a dict or an object with a text, as LangChain and LlamaIndex give them."""
    if isinstance(item, str | Document):
        return item if isinstance(item, Document) else check_text(item, "A prompt's context")

    def first(owners: Sequence[Any], keys: Sequence[str]) -> Any:
        values = (
            x.get(key) if isinstance(x, Mapping) else getattr(x, key, None)
            for key in keys
            for x in owners
        )
        return next((x for x in values if not (is_missing(x) or callable(x))), None)

    if not isinstance(text := first([item], _TEXT_KEYS), str):
        raise TypeError(
            "A prompt's context must be a string or a list of documents, each a string or "
            f"something with a 'text' or 'page_content'; got {item!r:.60}."
        )
    owners = [item, first([item], ["metadata", "meta"])]
    return Document(text, first(owners, _ID_KEYS), first(owners, ["title"]))


def _chat_cells(messages: Any, documents: Any, answer: Any, tools: Any) -> PromptCells:
    """A last assistant message is the answer, unless another is given."""
    if not is_chat(messages):
        raise TypeError(f"A chat must be a list of messages with roles; got {messages!r:.60}.")
    checked, reply = [_message(x, f"Message {i}") for i, x in enumerate(messages)], None
    if checked[-1]["role"] == "assistant":
        last = checked.pop()
        reply = last if answer is None else None
        answer = "\n".join(content_parts(last)) if answer is None else answer
    if not checked:
        raise ValueError("A chat needs a message before the assistant's answer.")
    chat = Chat(tuple(checked), () if _is_blank(tools) else tuple(_plain(tools)), reply)
    message, start, end = chat.question()
    question = "" if message is None else "\n".join(content_parts(checked[message]))[start:end]
    check_prompt(question, answer)
    return PromptCells(documents, question, answer, chat)


def _message(given: Any, name: str) -> dict[str, Any]:
    if not is_chat([given]):
        raise TypeError(f"{name} must be a dict with a 'role' and a 'content'; got {given!r:.60}.")
    message = _plain(given)
    role = message.pop("role", None) or message.pop("from", None) or message.pop("type", None)
    role, content = _check_string(f"{name}'s role", role), message.pop("value", "")
    content = message.get("content", message.get("refusal", content))
    is_data = isinstance(content, list) and role == "tool" and not all(map(_is_part, content))
    if is_data or isinstance(content, dict | Number):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content = [{"type": "text", "text": _part_text(x, name)} for x in content]
    else:
        _check_string(f"{name}'s content", content)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_tool_call, calls))
    return dict(message, role=_ROLES.get(role, role), content=content)


def _tool_call(call: Any) -> Any:
    """LangChain and ragas give a name and ``args``, and OpenAI writes the arguments as JSON."""
    with suppress(TypeError, KeyError, ValueError):
        if "args" in call:
            function = {"name": call.pop("name"), "arguments": call.pop("args")}
            return call | {"type": "function", "function": function}
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return call


def _is_part(part: object) -> bool:
    return isinstance(part, dict) and "type" in part and "text" in part


def _part_text(part: Any, name: str) -> str:
    if isinstance(part, dict):
        if (kind := part.get("type", "text")) not in _TEXT_PARTS:
            raise ValueError(f"{name} has a part of type {kind!r}, and only text can be explained.")
        part = part.get("text", part.get("refusal"))
    return _check_string(f"A part of {name.lower()}", part)


def _plain(value: Any) -> Any:
    """Copy nested values, without the missing ones that a table gives to absent keys."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        is_data = "role" not in value and "type" not in value  # A null argument means something.
        return {key: _plain(x) for key, x in value.items() if is_data or not is_missing(x)}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
