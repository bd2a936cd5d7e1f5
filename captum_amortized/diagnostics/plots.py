"""The plots of comparisons and summaries. Users' text is never parsed as mathematics."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from captum_amortized.files.access import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS, _DASHES = "osD^vP*", ("-", "--", ":")
_N_COLOURS = 10
_PANELS_PER_ROW = 4
_LONGEST_TICK = 28


def curves(
    shares: Sequence[float], by_method: Mapping[str, tuple[Tensor, Tensor]], *, regression: bool
) -> "tuple[Axes, Axes]":
    """Plot deletion and insertion curves side by side, with a line for each method."""
    left, right = _subplots(1, 2, figsize=(10, 3.8), sharey=True)
    for side, (ax, verb) in enumerate(((left, "removed"), (right, "kept"))):
        lines = [
            ax.plot([100 * x for x in shares], pair[side], _DASHES[i // _N_COLOURS % 3])[0]
            for i, pair in enumerate(by_method.values())
        ]
        ax.set_xlabel(f"top features {verb} (%)")
    left.set_title("Deletion" + ": lower is better" * (not regression))
    right.set_title("Insertion" + ": higher is better" * (not regression))
    left.set_ylabel("output" if regression else "probability of the target")
    _legend(right, lines, list(by_method))
    return left, right


def quality_against_cost(
    points: Mapping[str, tuple[float, tuple[float, float, float]]], label: str, ax: "Axes | None"
) -> "Axes":
    """Plot a point with its confidence interval for each method whose cost is known."""
    if ax is None:
        [ax] = _subplots(1, 1, figsize=(7.5, 4))
    marks = {}
    for i, (name, (cost, (mean, low, high))) in enumerate(points.items()):
        if not math.isnan(cost):
            colour = f"C{i % _N_COLOURS}"
            ax.vlines(cost, low, high, colour)
            [marks[name]] = ax.plot(cost, mean, _MARKERS[i % len(_MARKERS)], color=colour)
    ax.set(xscale="log", xlabel="time per input, in predictions")
    ax.set_ylabel(printable(label), parse_math=False)
    _legend(ax, list(marks.values()), list(marks))
    return ax


def bars(panels: Sequence[tuple[str, Mapping[str, float]]], label: str) -> "list[Axes]":
    """Plot a panel of horizontal bars for each title and its values, with the first bar on top."""
    columns = min(len(panels), _PANELS_PER_ROW)
    rows, longest = -(-len(panels) // columns), max(len(values) for _, values in panels)
    axes = _subplots(rows, columns, figsize=(3.4 * columns, rows * (1.1 + 0.25 * longest)))
    for ax, (title, values) in zip(axes, panels, strict=False):
        ticks = [x if len(x) <= _LONGEST_TICK else f"{x[: _LONGEST_TICK - 1]}…" for x in values]
        ax.barh(range(len(values)), list(values.values()))
        ax.set_yticks(range(len(values)), list(map(printable, ticks)), parse_math=False)
        ax.set(xlabel=label, ylim=(max(longest, 1) - 0.4, -0.6))
        ax.set_title(printable(title), parse_math=False, fontsize="medium")
    for spare in axes[len(panels) :]:
        spare.remove()
    return axes[: len(panels)]


def _subplots(rows: int, columns: int, **keywords: Any) -> "list[Axes]":
    from matplotlib import pyplot  # Imported late, since it is slow and chooses a backend.

    _, grid = pyplot.subplots(rows, columns, squeeze=False, layout="constrained", **keywords)
    for ax in grid.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return list(grid.flat)


def _legend(ax: "Axes", handles: Sequence[Any], names: Sequence[str]) -> None:
    blanks = [" "] * len(names)  # A label that starts with an underscore would be left out.
    legend = ax.legend(handles, blanks, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=printable(name), parse_math=False)
