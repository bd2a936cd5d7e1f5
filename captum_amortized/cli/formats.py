"""A file of any format as rows of named cells."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from captum_amortized.cli.delimited import Lines, find_layout, is_table
from captum_amortized.files.encoding import detect_encoding
from captum_amortized.files.limits import bounded_lines, parse_json

FORMATS = ("text", "csv", "tsv", "jsonl", "parquet")

_SUFFIXES = {f".{name}": name for name in FORMATS[1:]} | {".ndjson": "jsonl", ".json": "jsonl"}
_PARQUET_MARK = b"PAR1"
_PACKED_MARKS = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
_ADVICE = "Name the encoding with --encoding."
_ROWS_AT_ONCE = 1024

#: The cell of a key that a line of JSON lacks.
ABSENT = object()


@dataclass(frozen=True)
class Table:
    """Columns' names, a call that reads each row with its place, and how they are read."""

    names: Sequence[str]
    rows: Callable[[], Iterator[tuple[str, Sequence[Any]]]]
    description: str


@dataclass(frozen=True)
class Source:
    """A file, what to call it, and what the user has said about it."""

    path: Path
    name: str
    file_format: str | None = None
    encoding: str | None = None
    text_column: str | None = None
    has_header: bool = True

    def open(self) -> Table:
        """Find the format, the encoding and the columns."""
        with self.path.open("rb") as file:
            mark = file.read(len(_PARQUET_MARK))
        if mark.startswith(_PACKED_MARKS):
            raise ValueError(
                f"{self.name} is a workbook or an archive. Save it as CSV, or unpack it."
            )
        kind = self.file_format or _SUFFIXES.get(self.path.suffix.lower())
        if kind == "parquet" or (kind is None and mark == _PARQUET_MARK):
            return _parquet(self.path, self.name)
        encoding = self.encoding or detect_encoding(self.path, _ADVICE, self.name)
        lines = partial(self._lines, encoding)
        kind = kind or self._guess(lines)
        if kind == "text":
            return Table(["text"], partial(_text_rows, lines, self.name), f"lines, {encoding}")
        if kind == "jsonl":
            return _json(lines, self.name, f"JSON, {encoding}")
        layout = find_layout(lines, self.name, self.text_column, has_header=self.has_header)
        start = f" from line {layout.n_skipped + 1}" * (layout.n_skipped > 1)
        rows = partial(layout.rows, lines, self.name)
        return Table(layout.names, rows, f"a table{start}, {encoding}")

    def _lines(self, encoding: str) -> Iterator[str]:
        try:
            with self.path.open(encoding=encoding) as file:
                yield from (line.removeprefix("\ufeff") for line in bounded_lines(file, self.name))
        except UnicodeError as error:
            raise ValueError(f"{self.name} is not valid {encoding}: {error}. {_ADVICE}") from None

    def _guess(self, lines: Lines) -> str:
        first = _first_filled(lines)
        document = "".join(lines()) if first.startswith("[") else first
        with suppress(ValueError):
            if isinstance(parse_json(document, self.name), dict | list):
                return "jsonl"
        is_implied = self.text_column is not None or not self.has_header
        return "csv" if is_implied or is_table(lines) else "text"


def _first_filled(lines: Lines) -> str:
    return next((line.strip() for line in lines() if line.strip()), "")


def _text_rows(lines: Lines, name: str) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(lines(), start=1):
        yield f"Line {number} of {name}", [line.removesuffix("\n")]


def _json(lines: Lines, name: str, description: str) -> Table:
    """JSON Lines, or one array. Each item is an object or a text."""
    is_array = _first_filled(lines).startswith("[")
    array = cache(lambda: parse_json("".join(lines()), name))

    def items() -> Iterator[tuple[str, dict[str, Any]]]:
        found = (
            ((f"Item {number} of {name}", x) for number, x in enumerate(array(), start=1))
            if is_array
            else ((at, parse_json(x, at)) for at, (x,) in _text_rows(lines, name) if x.strip())
        )
        return ((at, x if isinstance(x, dict) else {"text": x}) for at, x in found)

    names = list(dict.fromkeys(key for _, item in items() for key in item)) or ["text"]
    return Table(
        names,
        lambda: ((at, [x.get(key, ABSENT) for key in names]) for at, x in items()),
        description,
    )


def _parquet(path: Path, name: str) -> Table:
    import pyarrow
    from pyarrow.parquet import ParquetFile, read_schema

    def unreadable(error: Exception) -> ValueError:
        return ValueError(f"{name} cannot be read as Parquet: {error}")

    def rows() -> Iterator[tuple[str, Sequence[Any]]]:
        try:
            with ParquetFile(path) as file:
                batches = (x.columns for x in file.iter_batches(_ROWS_AT_ONCE))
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
