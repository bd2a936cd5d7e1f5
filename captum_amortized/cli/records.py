"""The texts of a file, each with the other cells of its row that are to be kept."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from captum_amortized.cli.columns import find_column, find_text_column
from captum_amortized.cli.formats import ABSENT, Source
from captum_amortized.features.encoding import Text
from captum_amortized.files.limits import check_text

#: Stands for all the columns that hold no text.
ALL = "*"


class Record(NamedTuple):
    """One row."""

    text: Text
    columns: dict[str, Any]


class Records:
    """A file's rows, which are all checked at once, and read again whenever they are needed.

    Attributes:
        name: What to call the file.
        size: How many rows it has.
        description: How it is read.
    """

    def __init__(self, source: Source, pair_column: str | None, keep: Sequence[str]) -> None:
        self._source, self._table, self.name = source, source.open(), source.name
        names = self._table.names
        self._parts = [find_text_column(names, source.text_column, self.name)]
        if pair_column is not None:
            self._parts.append(find_column(names, pair_column, "--pair-column", self.name))
        kept = [find_column(names, x, "--keep", self.name) for x in keep if x != ALL]
        if ALL in keep:
            kept += [i for i in range(len(names)) if i not in self._parts]
        self._kept = {i: _unique_name(names, i) for i in kept}
        self.size = sum(1 for _ in self)
        if not self.size:
            raise ValueError(f"{self.name} holds no texts.")
        chosen = " and ".join(repr(names[i]) for i in self._parts)
        self.description = self._table.description + f", column {chosen}" * (len(names) > 1)

    def __iter__(self) -> Iterator[Record]:
        for place, cells in self._table.rows():
            first, *second = (self._text(cells[i], i, place) for i in self._parts)
            kept = {
                name: None if cells[i] is ABSENT else cells[i] for i, name in self._kept.items()
            }
            yield Record((first, second[0]) if second else first, kept)

    def signature(self) -> object:
        """Plain values that differ wherever the rows might."""
        with self._source.path.open("rb") as file:
            contents = hashlib.file_digest(file, "sha256").hexdigest()
        return contents, self.size, self.description, self._parts, self._kept

    def _text(self, cell: object, column: int, place: str) -> str:
        name = self._table.names[column]
        if cell is ABSENT:
            raise ValueError(f"{place} has no {name!r}.")
        if not isinstance(cell, str | None):
            raise ValueError(f"{place} must have a text as its {name!r}; got {cell!r:.60}.")
        return check_text(cell or "", place)


@contextmanager
def rereadable(source: Source) -> Iterator[Source]:
    """The same, with standard input (``-``) or a pipe copied to a file that lasts for the block."""
    is_standard = str(source.path) == "-"
    if not is_standard and not source.path.is_fifo():
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "input").with_suffix(source.path.suffix)
        with copy.open("wb") as file:
            if is_standard:
                shutil.copyfileobj(sys.stdin.buffer, file)
            else:
                with source.path.open("rb") as pipe:
                    shutil.copyfileobj(pipe, file)
        yield replace(source, path=copy, name="standard input" if is_standard else source.name)


def _unique_name(names: Sequence[str], column: int) -> str:
    name = names[column]
    return name if name and names.count(name) == 1 else f"{name} (column {column + 1})".lstrip()
