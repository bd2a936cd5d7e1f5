"""Rewrite the tables in the README and the docs from the recorded results.

Each table is written between ``<!-- table: NAME -->`` and ``<!-- end -->``.
"""

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    fit_time,
    headline_tables,
    html_page,
    overview,
    rationale_tables,
    readouts,
    text_models,
    text_tables,
)
from benchmarks.language import tables as language
from benchmarks.papers import tables as papers

ROOT = Path(__file__).parent.parent

_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


TABLES: dict[str, Callable[[], str]] = {
    **text_tables.TABLES,
    **headline_tables.TABLES,
    **papers.TABLES,
    **fit_time.TABLES,
    **html_page.TABLES,
    **rationale_tables.TABLES,
    **readouts.TABLES,
    **text_models.TABLES,
    **language.TABLES,
    **overview.TABLES,
}


def pages() -> list[Path]:
    """Return the path of every page that may contain a generated table."""
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def refreshed(text: str) -> str:
    """Return a page's text with its tables regenerated from the recorded results."""
    return _BLOCK.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", text)


def main() -> None:
    """Rewrite the pages."""
    for page in pages():
        page.write_text(refreshed(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
