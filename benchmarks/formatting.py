"""Markdown tables, and the figures in them."""

from collections.abc import Iterable, Sequence

from benchmarks.measuring import mean_with_interval


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table whose first column is set left, and whose others are set right."""
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def with_interval(values: Sequence[float], style: str = ".2f") -> str:
    """A mean with its 95% bootstrap interval."""
    mean, low, high = mean_with_interval(values)
    return f"{mean:{style}} ({low:{style}} to {high:{style}})"
