"""The texts of an input file, each with the other columns that the user asked to keep."""

import hashlib
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from captum_amortized.cli.delimited import choose_text_column, find_column, find_layout, is_table
from captum_amortized.errors import UnreadError, warn
from captum_amortized.files.access import (
    TextFile,
    check_text,
    detect_encoding,
    first_filled_line,
    is_one_value,
    json_items,
    parse_json,
)
from captum_amortized.files.cells import normalized
from captum_amortized.files.prompts import (
    FIELDS,
    SHAPES,
    PromptCells,
    field_columns,
    is_chat,
    prompt_cells,
    unpacked,
)

FORMATS = ("text", "csv", "tsv", "jsonl", "parquet")

_SUFFIXES = {f".{name}": name for name in FORMATS[1:]} | {".ndjson": "jsonl", ".json": "jsonl"}
# The first bytes of Parquet files, and of zip (which includes .xlsx), gzip and .xls files.
_PARQUET_SIGNATURE = b"PAR1"
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
_ENCODING_ADVICE = "Name the encoding with --encoding."
_PARQUET_BATCH_SIZE = 1024
_NESTED = f" For a language model, each row must be {SHAPES}."

#: The cell for a key that a JSON object does not have. A key whose value is null gives ``None``.
ABSENT = object()

#: The value of ``--keep`` that means every column except those of the texts.
ALL = "*"


@dataclass(frozen=True)
class Table:
    """An opened file.

    Attributes:
        rows: A function that reads the rows from the start, each with its place for error messages.
        description: The format and the encoding, to show to the user.
    """

    names: Sequence[str]
    rows: Callable[[], Iterator[tuple[str, Sequence[Any]]]]
    description: str


@dataclass(frozen=True)
class Source:
    """An input file, its name in messages, and the options that the user gave for reading it."""

    path: Path
    name: str
    file_format: str | None = None
    encoding: str | None = None
    text_column: str | None = None
    has_header: bool = True

    def open(self) -> Table:
        """Find the file's format, encoding and columns."""
        with self.path.open("rb") as file:
            start = file.read(1024)
        if start.startswith(_ARCHIVE_SIGNATURES):
            raise ValueError(
                f"{self.name} is a workbook or an archive. Save it as CSV, or unpack it."
            )
        file_format = self.file_format or _SUFFIXES.get(self.path.suffix.lower())
        if file_format == "parquet" or (
            file_format is None and start.startswith(_PARQUET_SIGNATURE)
        ):
            return _parquet(self.path, self.name)

        encoding = self.encoding or detect_encoding(self.path)
        lines = TextFile(self.path, self.name, encoding, _ENCODING_ADVICE)
        is_guess = self.encoding is None and not encoding.startswith("utf")
        if is_guess and b"\0\0" in start:  # Even an image can be decoded in some code page.
            raise ValueError(f"{self.name} looks like binary data, not text.")
        about = f"{encoding} by a guess that --encoding overrides" if is_guess else encoding
        file_format = file_format or self._guess_format(lines)
        if file_format == "text":
            return Table(["text"], partial(_text_rows, lines), f"lines, {about}")
        if file_format == "jsonl":
            return _json(lines, self.name, f"JSON, {about}")
        layout = find_layout(lines, self.name, self.text_column, has_header=self.has_header)
        first = f" from line {layout.n_skipped + 1}" if layout.n_skipped > 1 else ""
        rows = partial(layout.rows, lines, self.name)
        return Table(layout.names, rows, f"a table{first}, {about}")

    def _guess_format(self, lines: Iterable[str]) -> str:
        document = "".join(lines) if is_one_value(lines) else first_filled_line(lines)
        with suppress(ValueError):
            if isinstance(parse_json(document, self.name), dict | list):
                return "jsonl"
        has_table_option = self.text_column is not None or not self.has_header
        return "csv" if has_table_option or is_table(lines) else "text"


def _text_rows(file: TextFile) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(file, start=1):
        yield f"Line {number} of {file.name}", [line.removesuffix("\n")]


def _json(lines: Iterable[str], name: str, description: str) -> Table:
    """Open JSON Lines or a JSON array. Each item is an object, a chat, or the text as a string."""

    def objects() -> Iterator[tuple[str, dict[str, Any]]]:
        for place, item in json_items(lines, name):
            yield (
                place,
                item if isinstance(item, dict) else {"messages" if is_chat(item) else "text": item},
            )

    def rows() -> Iterator[tuple[str, Sequence[Any]]]:
        for place, item in objects():
            respelled = {first[normalized(key)]: x for key, x in item.items() if key not in names}
            yield place, [item.get(key, respelled.get(key, ABSENT)) for key in names]

    # A later line's "Answer" is an earlier line's "answer", unless one line has both.
    first: dict[str, str] = {}
    found: dict[str, None] = {}
    for _, item in objects():
        found |= {key: None for key in item if first.setdefault(normalized(key), key) in item}
    names = list(found) or ["text"]
    return Table(names, rows, description)


def _parquet(path: Path, name: str) -> Table:
    import pyarrow
    from pyarrow.parquet import ParquetFile, read_schema

    def unreadable(error: Exception) -> ValueError:
        return ValueError(f"{name} cannot be read as Parquet: {error}")

    def rows() -> Iterator[tuple[str, Sequence[Any]]]:
        try:
            with ParquetFile(path) as file:
                batches = (x.columns for x in file.iter_batches(_PARQUET_BATCH_SIZE))
                cells = (
                    row for x in batches for row in zip(*(c.to_pylist() for c in x), strict=True)
                )
                yield from ((f"Row {n} of {name}", row) for n, row in enumerate(cells, start=1))
        except (pyarrow.ArrowException, OSError) as error:
            raise unreadable(error) from None

    try:
        return Table(read_schema(path).names, rows, "Parquet")
    except (pyarrow.ArrowException, OSError) as error:
        raise unreadable(error) from None


class PromptColumns(NamedTuple):
    """The names given with ``--question-column`` and ``--answer-column``."""

    question: str | None = None
    answer: str | None = None

    def find(self, table: Table, text_column: str | None, file_name: str) -> dict[str, int] | None:
        """Return the column of each part of a prompt, if the file has prompts.

        It has if a flag says so, if it has chats, or if it has contexts and questions but no text.
        """
        names = table.names
        known = {part: names.index(x) for part, x in field_columns(dict.fromkeys(names)).items()}
        asked = [known[part] for part in ("messages", "question") if part in known]
        has_chats = any(is_chat(unpacked(row[i])) for i in asked for _, row in table.rows())
        has_questions = {"context", "question"} <= known.keys() and "text" not in map(
            normalized, names
        )
        if self == (None, None) and not (text_column is None and (has_chats or has_questions)):
            return None
        flags = {
            "context": "--text-column",
            "question": "--question-column",
            "answer": "--answer-column",
        }
        found = known if has_chats else {x: known[x] for x in flags if x in known}
        for (part, flag), name in zip(flags.items(), (text_column, *self), strict=True):
            if name or not (has_chats or part in found or part == "answer"):
                found[part] = find_column(names, name or part, flag, file_name)
        return {x: found[x] for x in FIELDS if x in found and (x, self.answer) != ("answer", "")}


class Record(NamedTuple):
    """One row: its text, pair or prompt; the kept cells by their columns' names; and its place."""

    text: str | tuple[str, str] | PromptCells
    columns: dict[str, Any]
    place: str


class Records:
    """A file's rows. The constructor checks all of them, and each iteration reads them again.

    Attributes:
        name: What messages call the file.
        description: Its format, encoding and text column, to show to the user.
        has_prompts: Whether the rows are questions about contexts, for a language model.
    """

    def __init__(
        self,
        source: Source,
        pair_column: str | None,
        keep: Sequence[str],
        prompts: PromptColumns | None = None,
    ) -> None:
        self._source, self._table, self.name = source, source.open(), source.name
        names = self._table.names
        found = (
            None if prompts is None else prompts.find(self._table, source.text_column, self.name)
        )
        self.has_prompts = found is not None
        self._parts, self._rewrites = found or {}, prompts is not None and prompts.answer == ""
        self._text_columns = list(self._parts.values()) or [self._find_text_column()]
        if pair_column is not None:
            self._text_columns.append(find_column(names, pair_column, "--pair-column", self.name))
        kept = [find_column(names, x, "--keep", self.name) for x in keep if x != ALL]
        if ALL in keep:
            kept += [i for i in range(len(names)) if i not in self._text_columns]
        self._kept = {i: _unique_name(names, i) for i in kept}
        # pandas writes 1999 as "1999.0" in a column of whole numbers that has gaps.
        answers = {
            re.sub(r"^-?\d+\.0$", ".0", str(x[i]))[:3]
            for part, i in self._parts.items()
            if part == "answer"
            for _, x in self._table.rows()
        }
        self._suffix = ".0" if answers == {"", ".0"} else ""
        self.size = sum(1 for _ in self)
        if not self.size:
            raise ValueError(f"{self.name} holds no texts.")
        chosen = " and ".join(repr(names[i]) for i in self._text_columns)
        self.description = self._table.description
        if len(names) > 1:
            self.description += f", column {chosen}"

    def __iter__(self) -> Iterator[Record]:
        for place, cells in self._table.rows():
            kept = {
                name: None if cells[i] is ABSENT else cells[i] for i, name in self._kept.items()
            }
            if self.has_prompts:
                yield Record(self._prompt(cells, place), kept, place)
                continue
            first, *second = (self._text(cells[i], i, place) for i in self._text_columns)
            yield Record((first, second[0]) if second else first, kept, place)

    def cells(self, name: str, flag: str) -> list[tuple[str, object]]:
        """Return the cells of the column that the option ``flag`` names, each after its place."""
        column = find_column(self._table.names, name, flag, self.name)
        found = ((place, cells[column]) for place, cells in self._table.rows())
        return [(place, None if cell is ABSENT else cell) for place, cell in found]

    def with_refusals(
        self, check: Callable[[Any], object], start: int = 0
    ) -> Iterator[tuple[Record, str | None]]:
        """Yield the rows from ``start``, each with the reason if it is too long for the model."""
        for record in islice(self, start, None):
            try:
                check(record.text)
            except UnreadError as error:
                warn(f"{record.place} was skipped. {error}")
                yield record, str(error)
            except ValueError as error:
                raise ValueError(f"{record.place}: {error}") from error
            else:
                yield record, None

    def place_in_pair(self, name: str, flag: str) -> int:
        """Return which text of each pair (0 or 1) is in the column that ``flag`` names."""
        column = find_column(self._table.names, name, flag, self.name)
        if len(self._text_columns) < 2 or column not in self._text_columns:
            raise ValueError(f"{flag} must name one of --text-column and --pair-column; give both.")
        return self._text_columns.index(column)

    def signature(self) -> object:
        """Return values that change whenever the file or the way of reading it does."""
        with self._source.path.open("rb") as file:
            contents = hashlib.file_digest(file, "sha256").hexdigest()
        return contents, self.size, self.description, self._text_columns, self._kept

    def _find_text_column(self) -> int:
        names, asked = self._table.names, self._source.text_column
        if asked is not None:
            return find_column(names, asked, "--text-column", self.name)
        rows = ([None if x is ABSENT else x for x in cells] for _, cells in self._table.rows())
        try:
            return choose_text_column(names, rows, self.name)
        except ValueError as error:
            is_nested = any(isinstance(x, dict | list) for x in next(self._table.rows())[1])
            raise ValueError(f"{error}{_NESTED * is_nested}") from None

    def _prompt(self, cells: Sequence[object], place: str) -> PromptCells:
        """Return a row's prompt. An empty answer is a missing one."""
        given = {part: cells[i] for part, i in self._parts.items() if cells[i] is not ABSENT}
        try:
            found = prompt_cells(**given)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{place}: {error}") from None
        if found.chat is None and not ("context" in given and found.question):
            part = "question" if "context" in given else "context"
            column = self._parts.get("messages", self._parts.get(part, self._text_columns[0]))
            raise ValueError(f"{place} has no {self._table.names[column]!r}.")
        if found.chat is not None and self._rewrites:
            return found._replace(answer=None, chat=replace(found.chat, reply=None))
        return found._replace(answer=(found.answer or "").removesuffix(self._suffix) or None)

    def _text(self, cell: object, column: int, place: str) -> str:
        name = self._table.names[column]
        if cell is ABSENT:
            raise ValueError(f"{place} has no {name!r}.")
        if not isinstance(cell, str | None):
            advice = _NESTED * isinstance(cell, dict | list)
            raise ValueError(f"{place} must have a text as its {name!r}; got {cell!r:.60}.{advice}")
        return check_text(cell or "", place)


@contextmanager
def rereadable(source: Source) -> Iterator[Source]:
    """Yield a source that can be read many times, by copying standard input or a pipe to a file."""
    is_stdin = str(source.path) == "-"
    if not is_stdin and not source.path.is_fifo():
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input").with_suffix(source.path.suffix)
        with copy.open("wb") as file:
            if is_stdin:
                shutil.copyfileobj(sys.stdin.buffer, file)
            else:
                with source.path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, file)
        yield replace(source, path=copy, name="standard input" if is_stdin else source.name)


def _unique_name(names: Sequence[str], column: int) -> str:
    """Return the column's name, with its number added if the name is empty or repeated."""
    name = names[column]
    return name if name and names.count(name) == 1 else f"{name} (column {column + 1})".lstrip()
