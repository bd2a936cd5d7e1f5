"""CSV and TSV files as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from captum_amortized.cli.columns import strength
from captum_amortized.files.limits import LONGEST_TEXT

#: A call that reads a file's lines from its start.
Lines = Callable[[], Iterable[str]]

_DELIMITERS = ",;\t|"
# What a file of one column is split at: its texts need no quotes around a comma.
_NO_DELIMITER = "\x1f"
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.I)
_MOST_TITLE_ROWS, _SAMPLE_ROWS = 20, 100


@dataclass(frozen=True)
class Layout:
    """Where a file's table begins, and how its rows are split.

    Attributes:
        names: The columns' names; in a file without a header, their numbers from 1.
        n_skipped: How many lines come before the first row.
    """

    delimiter: str
    names: tuple[str, ...] = ()
    n_skipped: int = 0
    is_spaced: bool = False
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL

    def rows(self, lines: Lines, name: str) -> Iterator[tuple[str, list[str]]]:
        """Each row with its place. Blank ones are no rows, though one with an empty text is."""
        width, last = len(self.names), self.n_skipped
        reader = self._split(lines, strict=True)
        try:
            for end, cells in reader:
                place, last = f"Line {last + 1} of {name}", end
                if any(cell.strip() for cell in cells[width:]):
                    raise ValueError(
                        f"{place} has {len(cells)} cells for {width} columns. A text with a "
                        f"{self.delimiter!r} in it needs quotes around it."
                    )
                if not _is_blank(cells) or len(cells) == width == 1:
                    yield place, [*cells, *[""] * width][:width]
        except csv.Error as error:
            cause = f"is not valid CSV ({error}). Check its quotes"
            if "field limit" in str(error):
                cause = f"has a cell beyond the limit of {LONGEST_TEXT:,} characters for one text"
            raise ValueError(f"Line {last + 1} of {name} {cause}.") from None

    def _split(self, lines: Lines, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """Each row with the number of its last line."""
        csv.field_size_limit(LONGEST_TEXT)
        reader = csv.reader(
            islice(lines(), self.n_skipped, None),
            delimiter=self.delimiter,
            quoting=self.quoting,
            skipinitialspace=self.is_spaced,
            strict=strict,
        )
        return ((self.n_skipped + reader.line_num, cells) for cells in reader)


@dataclass(frozen=True, order=True)
class _Evidence:
    """How much a row looks like the header, with the weightiest sign first."""

    strength: int
    has_several_names: bool
    is_regular: bool
    earliness: int
    width: int


def is_table(lines: Lines) -> bool:
    """Whether a file of unknown format plainly has several columns, one of them for texts."""
    found = _candidates(lines, None)
    return any(x.strength and x.has_several_names and x.is_regular for x, _ in found)


def find_layout(lines: Lines, name: str, column: str | None, *, has_header: bool) -> Layout:
    """The layout in which some row near the top is most like a header with that column."""
    candidates = list(_candidates(lines, column))
    if not candidates:
        return Layout(_NO_DELIMITER, (column or "text",))
    if has_header:
        evidence, layout = max(_without_titles(candidates), key=lambda pair: pair[0])
        if evidence.width == 1 and not evidence.strength and column is None:
            raise ValueError(
                f"It is unclear whether {layout.names[0]!r:.60} in {name} is a header or a text. "
                "Name the column with --text-column, or pass --no-header."
            )
    else:
        first = (pair for pair in candidates if pair[0].earliness == 0)
        evidence, layout = max(first, key=lambda pair: (pair[0].is_regular, pair[0].width))
        numbers = range(1, (evidence.width if evidence.is_regular else 1) + 1)
        is_declared = _DECLARATION.fullmatch(next(iter(lines()))) is not None
        layout = Layout(layout.delimiter, tuple(map(str, numbers)), int(is_declared))
    if len(layout.names) == 1:
        layout = replace(layout, delimiter="\t" if name.lower().endswith(".tsv") else _NO_DELIMITER)
    return _with_quoting(layout, lines) if layout.delimiter == "\t" else layout


def _candidates(lines: Lines, column: str | None) -> Iterator[tuple[_Evidence, Layout]]:
    declared = _DECLARATION.fullmatch(next(iter(lines()), ""))
    for delimiter in declared[1] if declared else _DELIMITERS:
        rows = _sample(Layout(delimiter, n_skipped=int(bool(declared))), lines)
        for i, (end, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
            widths = [len(below) for _, below in rows[i + 1 :]]
            is_regular = 2 * widths.count(len(cells)) > len(widths)
            # Further down, a cell or a word between a text's commas must not pass for a name.
            is_credible = not i or (
                (is_regular or len(cells) == 1) and _follows_titles(rows[: i + 1], column)
            )
            evidence = _Evidence(
                max(strength(cell, column) for cell in cells) * is_credible,
                _n_filled(cells) > 1 and is_credible,
                is_regular,
                -i,
                len(cells),
            )
            names = tuple(x.strip() for x in cells)
            yield evidence, Layout(delimiter, names, end, _is_spaced(cells))


def _follows_titles(rows: list[tuple[int, list[str]]], column: str | None) -> bool:
    """Whether the last row is set off from those above, and they are no header and data."""
    *above, (end, cells) = rows
    is_widest = all(
        _n_filled(x) < _n_filled(cells) or (_is_spaced(x) and not _is_spaced(cells))
        for _, x in above
    )
    has_header = any(strength(name, column) for _, x in above for name in x)
    is_apart = len(above) == 1 and end > above[0][0] + 1 and not has_header
    is_asked = column is not None and not has_header
    return is_widest or is_apart or is_asked


def _without_titles(candidates: list[tuple[_Evidence, Layout]]) -> list[tuple[_Evidence, Layout]]:
    """One word above a table of several columns is its title, even if it is "Reviews"."""
    tables = [
        (evidence, layout)
        for evidence, layout in candidates
        if evidence.has_several_names and evidence.is_regular and not layout.is_spaced
    ]
    return tables + [x for x in candidates if x[0].strength == 2] if tables else candidates


def _n_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _sample(layout: Layout, lines: Lines) -> list[tuple[int, list[str]]]:
    filled = (row for row in layout._split(lines, strict=False) if not _is_blank(row[1]))
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):  # It is raised again when the file is read in earnest.
        rows += islice(filled, _SAMPLE_ROWS)
    return rows


def _with_quoting(layout: Layout, lines: Lines) -> Layout:
    """Many programs write TSV without quoting, so that a text may begin with a quotation mark."""
    bare = replace(layout, quoting=csv.QUOTE_NONE)
    try:
        n_rows = sum(1 for _ in layout.rows(lines, ""))
    except ValueError:
        n_rows = None
    widths = [
        line.count("\t") + 1 for line in islice(lines(), layout.n_skipped, None) if line.strip()
    ]
    return bare if n_rows != len(widths) and set(widths) == {len(layout.names)} else layout


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)
