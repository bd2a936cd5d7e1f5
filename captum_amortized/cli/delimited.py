"""Reading CSV and TSV files: their layout, their header and their text column.

The delimiter is the one that splits the header into names, one of which is the text column's.
Libraries that guess it from all rows are misled by the commas within texts.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice
from statistics import median_high
from typing import Literal, NamedTuple

from captum_amortized.files.access import LONGEST_TEXT
from captum_amortized.files.cells import columns_named, is_beside_texts, is_text_name, normalized

# Chinese, Japanese and Thai have no spaces between words, so each character counts as a word.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]")
_FLAGS = frozenset(("true", "false", "yes", "no"))
_MISSING = frozenset(("", "-", "n/a", "na", "nan", "null", "none"))
_SAMPLE_ROWS = 1000
_WORDS_IN_A_PHRASE = 3

_DELIMITERS = ",;\t|"
# A control character stands in as the delimiter of a single column, whose commas need no quotes.
_NO_DELIMITER = "\x1f"
# Excel reads the delimiter from a first line such as "sep=;".
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.I)
_MAX_TITLE_ROWS, _HEADER_ROWS = 20, 100
_MAX_WORDS_IN_NAME = 2


class NameMatch(IntEnum):
    """How strongly a column's name suggests that it holds the texts."""

    NONE = 0
    #: A name such as "review" or "comments".
    LIKELY = 1
    #: The name that the user gave, or "text" if they gave none.
    EXACT = 2


def match_name(name: str, text_column: str | None) -> NameMatch:
    """Compare a column's name with the user's ``--text-column``, or else with the usual names."""
    if normalized(name) == normalized(text_column or "text"):
        return NameMatch.EXACT
    is_likely = text_column is None and is_text_name(name)
    return NameMatch.LIKELY if is_likely else NameMatch.NONE


def is_common_name(name: str) -> bool:
    """Whether tables often have a column of this name beside their texts, such as "id"."""
    return is_beside_texts(name) or normalized(name) == "title"


def is_number(cell: str) -> bool:
    """Whether a cell has digits and no word, as "1,234", "1.2k" and "2024-03-01" do."""
    return any(map(str.isdigit, cell)) and not _count_words(cell)


def find_column(names: Sequence[str], asked: str, flag: str, file_name: str) -> int:
    """Return the index of the column that the user named with the option ``flag``."""
    if len(found := columns_named(names, asked)) == 1:
        return names.index(found[0])
    count = "several columns" if found else "no column"
    raise ValueError(f"{flag}: {file_name} has {count} named {asked!r}. It has {_listed(names)}.")


def choose_text_column(
    names: Sequence[str], rows: Iterable[Sequence[object]], file_name: str
) -> int:
    """Return the index of the one column whose name and first cells both suggest texts.

    The name alone is not enough: "comments" may be a count, and "content" a category.
    """
    if len(names) == 1:
        return 0
    sample = list(islice(rows, _SAMPLE_ROWS))
    n_words = [_typical_words(row[i] for row in sample) for i in range(len(names))]
    has_phrases = any(n is not None and n >= _WORDS_IN_A_PHRASE for n in n_words)
    matches, reason = [match_name(name, None) for name in names], ""
    for i, match in enumerate(matches):
        if match == NameMatch.EXACT:
            is_refuted = n_words[i] == 0 and any(n is not None and n > 1 for n in n_words)
        else:
            is_refuted = n_words[i] == 0 or (n_words[i] == 1 and has_phrases)
        if match and is_refuted:
            matches[i] = NameMatch.NONE
            kind = "single words" if n_words[i] else "numbers or other values"
            reason = f" The column {names[i]!r} holds mostly {kind}."
    best = [i for i, match in enumerate(matches) if match == max(matches)]
    if len(best) == 1:
        return best[0]
    raise ValueError(
        f"It is unclear which column of {file_name} holds the texts: "
        f"{_listed([names[i] for i in best])}.{reason} Name it with --text-column."
    )


def _typical_words(cells: Iterable[object]) -> int | None:
    """Return the median number of words in a column's filled cells, or ``None`` if it is empty."""
    counts = []
    for cell in cells:
        if not isinstance(cell, str):
            counts += [] if cell is None else [0]
        elif (value := cell.strip().lower()) not in _MISSING:
            # A cell of emoji has no word, and still counts as a text.
            counts.append(0 if value in _FLAGS or is_number(value) else _count_words(value) or 1)
    return median_high(counts) if counts else None


def _count_words(cell: str) -> int:
    """Count the words at a cell's start. Something with a digit in it is no word."""
    parts = _UNSPACED_LETTER.sub(" a ", cell[:200]).split()
    return sum(any(map(str.isalpha, x)) and not any(map(str.isdigit, x)) for x in parts)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:30]) or "none"


class Row(NamedTuple):
    """One row's cells, with the numbers of its first and last lines, counted from 1."""

    cells: list[str]
    first_line: int
    last_line: int

    @property
    def n_filled(self) -> int:
        """How many cells are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


@dataclass(frozen=True)
class Layout:
    """Where a file's table begins, and how its lines are split into cells.

    Attributes:
        names: The columns' names. In a file without a header, their numbers from 1.
        n_skipped: How many lines come before the first row of data.
        is_spaced: Whether a space follows each delimiter.
        quoting: Whether quotation marks enclose cells, or are ordinary characters.
        keeps_blank_rows: Whether a blank row stands for an empty text. That is how spreadsheets
            write an empty cell in a table of one column.
    """

    delimiter: str
    names: tuple[str, ...] = ()
    n_skipped: int = 0
    is_spaced: bool = False
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
    keeps_blank_rows: bool = False

    def rows(self, lines: Iterable[str], name: str) -> Iterator[tuple[str, list[str]]]:
        """Yield each row's place for error messages, and exactly one cell for each column."""
        width, last_line = len(self.names), self.n_skipped
        n_blank = 0  # Blank rows wait for a later row, because those that end a file are no data.
        try:
            for row in self.split(lines, strict=True):
                place, last_line = f"Line {row.first_line} of {name}", row.last_line
                if any(cell.strip() for cell in row.cells[width:]):
                    raise ValueError(
                        f"{place} has {len(row.cells)} cells for {width} columns. A text that "
                        f"contains {self.delimiter!r} needs quotes around it."
                    )
                if not row.n_filled and not len(row.cells) == width == 1:
                    n_blank += self.keeps_blank_rows
                    continue
                for line in range(row.first_line - n_blank, row.first_line):
                    yield f"Line {line} of {name}", [""] * width
                n_blank = 0
                yield place, [*row.cells, *[""] * width][:width]
        except csv.Error as error:
            cause = f"is not valid CSV ({error}). Check its quotes"
            if "field limit" in str(error):
                cause = f"has a cell beyond the limit of {LONGEST_TEXT:,} characters for one text"
            raise ValueError(f"Line {last_line + 1} of {name} {cause}.") from None

    def split(self, lines: Iterable[str], *, strict: bool) -> Iterator[Row]:
        """Yield every row as it is written. With ``strict``, bad quoting raises ``csv.Error``."""
        csv.field_size_limit(LONGEST_TEXT)
        reader = csv.reader(
            islice(lines, self.n_skipped, None),
            delimiter=self.delimiter,
            quoting=self.quoting,
            skipinitialspace=self.is_spaced,
            strict=strict,
        )
        last_line = self.n_skipped
        for cells in reader:
            first_line, last_line = last_line + 1, self.n_skipped + reader.line_num
            yield Row(cells, first_line, last_line)


@dataclass(frozen=True)
class _Candidate:
    """A row that may be the header, and the filled rows around it, split by one delimiter."""

    delimiter: str
    above: list[Row]
    row: Row
    below: list[Row]
    text_column: str | None

    @property
    def match(self) -> NameMatch:
        """How well its best cell matches the name of the text column."""
        return max(match_name(cell, self.text_column) for cell in self.row.cells)

    @property
    def is_regular(self) -> bool:
        """Whether most rows below have as many cells as this one."""
        n_equal = sum(len(row.cells) == len(self.row.cells) for row in self.below)
        return 2 * n_equal > len(self.below)

    @property
    def heads_a_table(self) -> bool:
        """Whether it has several names, and the rows below fit them."""
        return self.row.n_filled > 1 and self.is_regular

    @property
    def has_signs_of_data(self) -> bool:
        """Whether there are tabs, a name such as "id", or a column of numbers."""
        if self.delimiter == "\t" or any(map(is_common_name, self.row.cells)):
            return True
        columns = zip(*(row.cells for row in self.below), strict=False)
        return any(all(map(is_number, cells)) for cells in columns)

    @property
    def is_prose(self) -> bool:
        """Whether spaces follow the delimiters as in sentences, and nothing suggests data."""
        rows = [row for row in (self.row, *self.below) if len(row.cells) > 1]
        if not rows or self.has_signs_of_data:
            return False
        return _is_spaced(self.row) or 2 * sum(map(_is_spaced, rows)) >= len(rows)

    def rank(self) -> tuple[int, ...]:
        """Return a key that is highest for the most likely header."""
        width = len(self.row.cells)
        return self.match, self.row.n_filled > 1, self.is_regular, -len(self.above), width

    def follows_a_title(self) -> bool:
        """Whether the rows above are a title. If they are a header and data, this row is data."""
        cells = self.row.cells
        if len(cells) > 1 and not self.is_regular:
            return False
        if not self.match and any(map(is_number, cells)):
            return False
        if all(map(self._is_title, self.above)):
            return True
        is_set_apart = len(self.above) == 1 and self.row.first_line > self.above[0].last_line + 1
        if any(match_name(cell, self.text_column) for row in self.above for cell in row.cells):
            return is_set_apart and len(cells) == 1 and self.match == NameMatch.EXACT
        is_commented = all(row.cells[0].startswith("#") for row in self.above)
        return self.text_column is not None or is_set_apart or (is_commented and self.match > 0)

    def is_a_sentence(self) -> bool:
        """Whether the row is a text that begins with a word such as "Content", and a comma."""
        has_clauses = _is_spaced(self.row) and _has_long_cell(self.row)
        return has_clauses and self.is_prose and self.text_column is None

    def layout(self) -> Layout:
        """Return the layout of the table that has this row as its header."""
        names = tuple(cell.strip() for cell in self.row.cells)
        return Layout(self.delimiter, names, self.row.last_line, _is_spaced(self.row))

    def _is_title(self, row: Row) -> bool:
        """Whether a row above has fewer cells than this one, or is a sentence with commas."""
        if row.n_filled < self.row.n_filled:
            # pandas writes a header whose first name, that of the index, is empty.
            return bool(self.match or row.cells[0].strip())
        is_sentence = _is_spaced(row) and (_has_long_cell(row) or self.match > 0)
        return is_sentence and not _is_spaced(self.row)


def is_table(lines: Iterable[str]) -> bool:
    """Whether a file of unknown format is clearly a table with a text column, and not sentences."""
    headers = (x for x in _candidates(lines, None) if x.match and x.heads_a_table)
    return any(x.has_signs_of_data or not (x.is_prose or _has_long_cell(x.row)) for x in headers)


def find_layout(
    lines: Iterable[str], name: str, text_column: str | None, *, has_header: bool
) -> Layout:
    """Return the layout of a CSV or TSV file, whose ``lines`` are iterated several times."""
    candidates = list(_candidates(lines, text_column))
    if not candidates:
        return Layout(_NO_DELIMITER, (text_column or "text",))
    layout = _with_header(candidates, name) if has_header else _without_header(candidates, lines)
    if len(layout.names) == 1:
        layout = replace(layout, delimiter="\t" if name.lower().endswith(".tsv") else _NO_DELIMITER)
    if layout.delimiter == "\t":
        layout = _with_quoting(layout, lines)
    has_one_column = not any(layout.names[1:])
    return replace(layout, keeps_blank_rows=has_one_column and not _is_double_spaced(lines))


def _candidates(lines: Iterable[str], text_column: str | None) -> Iterator[_Candidate]:
    """Yield, for each delimiter, the first row and each row that has only a title above it."""
    declared = _declared_delimiter(lines)
    for delimiter in declared or _DELIMITERS:
        rows: list[Row] = []
        every_row = Layout(delimiter, n_skipped=int(bool(declared))).split(lines, strict=False)
        with suppress(csv.Error):  # Reading the rows raises it again, with the line's number.
            rows += islice((row for row in every_row if row.n_filled), _HEADER_ROWS)
        for i, row in enumerate(rows[:_MAX_TITLE_ROWS]):
            candidate = _Candidate(delimiter, rows[:i], row, rows[i + 1 :], text_column)
            if not i or candidate.follows_a_title():
                yield candidate


def _with_header(candidates: list[_Candidate], name: str) -> Layout:
    candidates = [x for x in candidates if not x.is_a_sentence()] or candidates
    # One word above a table of several columns is its title, even if that word is "Reviews".
    if tables := [x for x in candidates if x.heads_a_table and not _is_spaced(x.row)]:
        candidates = tables + [x for x in candidates if x.match == NameMatch.EXACT]
    best = max(candidates, key=_Candidate.rank)
    if len(best.row.cells) == 1 and not best.match and best.text_column is None:
        raise ValueError(
            f"It is unclear whether {best.row.cells[0].strip()!r:.60} in {name} is a header or a "
            "text. Name the column with --text-column, or pass --no-header."
        )
    return best.layout()


def _without_header(candidates: list[_Candidate], lines: Iterable[str]) -> Layout:
    first_rows = [x for x in candidates if not x.above]
    split = (x for x in first_rows if len(x.row.cells) > 1)
    fitting = [x for x in split if x.is_regular or (x.text_column and not x.below)]
    best = max(fitting or first_rows, key=lambda x: (not x.is_prose, len(x.row.cells)))
    is_one_column = not fitting or (best.is_prose and best.text_column is None)
    width = 1 if is_one_column else len(best.row.cells)
    names = tuple(str(number) for number in range(1, width + 1))
    return Layout(best.delimiter, names, n_skipped=int(bool(_declared_delimiter(lines))))


def _with_quoting(layout: Layout, lines: Iterable[str]) -> Layout:
    """Turn quoting off if only that makes each line one row. Many programs write TSV unquoted."""
    try:
        n_rows = sum(1 for _ in layout.rows(lines, ""))
    except ValueError:
        n_rows = None
    data = islice(lines, layout.n_skipped, None)
    widths = [line.count("\t") + 1 for line in data if line.strip()]
    is_unquoted = n_rows != len(widths) and set(widths) == {len(layout.names)}
    return replace(layout, quoting=csv.QUOTE_NONE) if is_unquoted else layout


def _is_double_spaced(lines: Iterable[str]) -> bool:
    """Whether a blank line follows every line, as when a script on Windows doubles line ends."""
    start = list(islice(lines, 2 * _HEADER_ROWS))
    return len(start) % 2 == 0 and all(line == "\n" for line in start[1::2])


def _declared_delimiter(lines: Iterable[str]) -> str:
    found = _DECLARATION.fullmatch(next(iter(lines), ""))
    return found[1] if found else ""


def _has_long_cell(row: Row) -> bool:
    """Whether some cell has more words than a column's name usually has."""
    return any(len(cell.split()) > _MAX_WORDS_IN_NAME for cell in row.cells)


def _is_spaced(row: Row) -> bool:
    return len(row.cells) > 1 and all(cell.startswith(" ") for cell in row.cells[1:])
