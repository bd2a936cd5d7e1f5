"""Build Markdown tables, and write them between ``<!-- table: NAME -->`` and ``<!-- end -->``."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.results import read_machine, read_rows

ROOT = Path(__file__).parent.parent
DEFAULT = "FastAblation"

#: How a column shows a row: a function of the row, or a format string of its keys.
Cell = Callable[[Any], object] | str
Tables = Mapping[str, Callable[[], str]]

_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(corner: str, rows: Mapping | Iterable[tuple], *groups: Mapping[str, Cell]) -> str:
    """Return a table with a line for each row, its name on the left and its cells on the right.

    Args:
        corner: The heading of the names.
        rows: Each row under its name, or pairs of the two.
        groups: Each column's cell under its heading. Different groups may repeat a heading.
            Without any, each row holds its finished cells under their headings.
    """
    rows = list(rows.items() if isinstance(rows, Mapping) else rows)
    groups = groups or ({heading: itemgetter(heading) for heading in rows[0][1]},)
    headings, cells = zip(*(column for group in groups for column in group.items()), strict=True)
    lines = [[corner, *headings], ["---", *["--:"] * len(cells)]]
    for name, row in rows:
        lines.append([name, *(x(row) if callable(x) else x.format_map(row) for x in cells)])
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def ours_in_bold(rows: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rows, with the names of the default method's in bold."""
    return {f"**{name}**" if name.startswith(DEFAULT) else name: row for name, row in rows.items()}


def mean(key: str, style: str = "z.2f", scale: float = 1) -> Cell:
    """Return the cell of the mean of ``row[key]``, which may be a single number."""
    return lambda row: f"{scale * np.mean(row[key]):{style}}" if key in row else ""


def interval(key: str) -> Cell:
    """Return the cell of the mean of ``row[key]``, with its interval."""
    return lambda row: with_interval(row[key])


def difference(key: str, reference: dict, style: str = "+z.2f") -> Cell:
    """Return the cell of the paired difference from the row ``reference``, with its interval."""

    def cell(row: dict) -> str:
        if row is reference or key not in row:
            return ""
        return with_interval(np.subtract(row[key], reference[key]), style)

    return cell


def time_in_p(row: dict) -> str:
    """Format a row's time. A control that runs no code has the integer 0."""
    if (time := row.get("time_in_p")) is None:
        return "not timed"
    return f"{time:.2f}" if isinstance(time, float) and time < 10 else f"{time:.0f}"


def measured_with(name: str) -> str:
    """Return the line under a benchmark's table: its machine, and P if that is recorded."""
    p = read_rows(name).get(DEFAULT, {}).get("p_ms")
    return f"\n{f'P was {p:.3g} ms,' if p else 'Measured'} with {read_machine(name)}.\n"


def mean_with_interval(values: Sequence[float]) -> list[float]:
    """Return the mean and its 95% bootstrap interval. Equally long lists use the same resamples."""
    array = np.asarray(values)
    resamples = np.random.default_rng(0).integers(len(array), size=(5000, len(array)))
    return [
        float(array.mean()),
        *np.percentile(array[resamples].mean(axis=1), [2.5, 97.5]).tolist(),
    ]


def with_interval(values: Sequence[float], style: str = ".2f") -> str:
    """Format the mean of ``values``, with its 95% bootstrap interval in parentheses."""
    mean, low, high = mean_with_interval(values)
    return f"{mean:{style}} ({low:{style}} to {high:{style}})"


def with_range(values: Iterable[float], style: str = ".1f") -> str:
    """Format the mean over seeds, with the lowest and highest in brackets if there are several."""
    listed = list(values)
    mean = f"{statistics.mean(listed):{style}}"
    return mean if len(listed) == 1 else f"{mean} [{min(listed):{style}}, {max(listed):{style}}]"


def pages() -> list[Path]:
    """Return the pages that have a generated table."""
    every = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return [page for page in every if _BLOCK.search(page.read_text(encoding="utf-8"))]


def refreshed(text: str, tables: Tables) -> str:
    """Return a page's text with its tables built from the recorded results."""
    return _BLOCK.sub(lambda found: f"{found[1]}\n{tables[found[2]]()}\n{found[3]}", text)


def rewrite_pages(tables: Tables) -> None:
    """Refresh the tables of every page."""
    for page in pages():
        page.write_text(refreshed(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
