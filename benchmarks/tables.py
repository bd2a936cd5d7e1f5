"""Rewrite the tables in the README and the docs from the recorded results.

A table stands between ``<!-- table: NAME -->`` and ``<!-- end -->``.
"""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import rationale_tables
from benchmarks.formatting import markdown, with_interval
from benchmarks.measuring import read_results, read_rows
from benchmarks.papers import tables as papers

ROOT = Path(__file__).parent.parent

_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SST2_REFERENCE = "KernelShap"


def _title(name: str, row: dict) -> str:
    return f"**{name}**" if "fit" in row else name


def _cost(row: dict) -> str:
    return f"{row['time_in_p']:.{2 if row['time_in_p'] < 10 else 0}f}"


def _sst2_headline() -> str:
    return markdown(
        ["Method", "Comprehensiveness ↑", "Post-hoc accuracy ↑", "Time, in predictions"],
        (
            [
                _title(name, row),
                f"{np.mean(row['comprehensiveness']):.2f}",
                f"{np.mean(row['post_hoc_accuracy']):.3f}",
                _cost(row),
            ]
            for name, row in read_rows("sst2_test").items()
        ),
    )


def _sst2() -> str:
    rows = read_rows("sst2_test")
    reference = np.array(rows[_SST2_REFERENCE]["comprehensiveness"])
    header = ["Method", "Comprehensiveness ↑", f"Less {_SST2_REFERENCE}'s", "Post-hoc accuracy ↑"]
    table = markdown(
        [*header, "Unselected ↓", "Sufficiency ↓", "Time (P)"],
        (
            [
                _title(name, row),
                with_interval(row["comprehensiveness"]),
                with_interval(row["comprehensiveness"] - reference, "+.2f")
                if name != _SST2_REFERENCE
                else "",
                with_interval(row["post_hoc_accuracy"]),
                f"{np.mean(row['unselected_accuracy']):.2f}",
                f"{np.mean(row['sufficiency']):.2f}",
                _cost(row),
            ]
            for name, row in rows.items()
        ),
    )
    p = np.median([row["p_ms"] for row in rows.values()])
    return f"{table}\nP was {p:.0f} ms, with {read_results('sst2_test')['machine']}.\n"


def _sst2_fits() -> str:
    return markdown(
        ["Method", "Sentences", "Queries", "Fit (P)", "Fit (s)", "Peak memory (GB)"],
        (
            [
                name,
                *(f"{fit[key]:,}" for key in ("sentences", "queries", "time_in_p", "seconds")),
                f"{fit['peak_gb']:.1f}",
            ]
            for name, row in read_rows("sst2_test").items()
            if (fit := row.get("fit"))
        ),
    )


def _shapley() -> str:
    return markdown(
        ["Model", "Correlation ↑", "Relative error ↓", "Queries", "Fit (s)"],
        (
            [
                name,
                *(f"{row[key]:.3f}" for key in ("correlation", "relative_error")),
                *(f"{row[key]:,}" for key in ("queries", "seconds")),
            ]
            for name, row in read_rows("shapley").items()
        ),
    )


TABLES: dict[str, Callable[[], str]] = {
    "sst2-headline": _sst2_headline,
    "sst2": _sst2,
    "sst2-fits": _sst2_fits,
    "shapley": _shapley,
    **papers.TABLES,
    **rationale_tables.TABLES,
}


def pages() -> list[Path]:
    """Every page that may hold a table."""
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def refreshed(text: str) -> str:
    """A page with its tables as the results now stand."""
    return _BLOCK.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", text)


def main() -> None:
    """Rewrite the pages."""
    for page in pages():
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
