"""The result of ``compare``: means with confidence intervals, as tables and plots."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.features import describe_k
from captum_amortized.diagnostics import plots
from captum_amortized.diagnostics.evaluation_set import EvaluationSet, Run
from captum_amortized.display.explanation import Explanation
from captum_amortized.display.layout import Cells, text_table
from captum_amortized.display.markup import fragment
from captum_amortized.errors import check_choice
from captum_amortized.files.access import printable
from captum_amortized.metrics.faithfulness import TENTHS, deletion_curve, insertion_curve

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

_N_RESAMPLES = 2000
_DRAWS_AT_ONCE = 2**22
_COSTS = ("calls/input", "ms/input", "time in predictions", "fit calls", "fit seconds")
_ARROWS = {True: " ↑", False: " ↓", None: ""}
_HEADINGS = {
    "post_hoc_accuracy": "post-hoc accuracy",
    "mean_comprehensiveness": "comprehensiveness, 5-50%",
    "mean_sufficiency": "sufficiency, 5-50%",
    "lds": "LDS",
    "token_f1": "token F1",
    "auprc": "AUPRC",
}


class Interval(NamedTuple):
    """A mean, and the ends of its 95% bootstrap interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class MethodResult:
    """One method's runs, what each explained, and each metric's ``(seeds, N)`` values."""

    runs: list[Run]
    data: list[EvaluationSet]
    values: dict[str, np.ndarray]


class Comparison:
    """The result of :func:`compare`. Print it, or display it in a notebook.

    The intervals come from a bootstrap over the inputs and over each method's seeds. All methods
    are resampled on the same inputs, so their differences are paired.

    Attributes:
        methods: The methods' names.
        metrics: The metrics' names.
        reference: The method that the others are compared with.
    """

    def __init__(
        self,
        results: dict[str, MethodResult],
        directions: dict[str, bool | None],
        k: int | float,
        reference: str,
    ) -> None:
        self._results, self._directions, self._k = results, directions, k
        self._data = results[reference].data[0]
        self.methods, self.metrics, self.reference = tuple(results), tuple(directions), reference
        self._curves: dict[str, tuple[Tensor, Tensor]] = {}
        self._means = {
            (method, metric): _resampled_means(values, index)
            for index, (method, result) in enumerate(results.items(), start=1)
            for metric, values in result.values.items()
        }

    def values(self, method: str, metric: str) -> np.ndarray:
        """Return a metric's ``(seeds, inputs)`` values. A deterministic method has one row."""
        check_choice("metric", metric, self.metrics)
        return self._result(method).values[metric]

    def interval(self, method: str, metric: str, *, less: str | None = None) -> Interval:
        """Return a method's mean or, with ``less``, its paired difference from that method."""
        mean, means = self.values(method, metric).mean(), self._means[method, metric]
        if less is not None:
            mean, means = mean - self.values(less, metric).mean(), means - self._means[less, metric]
        return Interval(float(mean), *np.percentile(means, [2.5, 97.5]).tolist())

    def cost(self, method: str) -> dict[str, float]:
        """Return a method's costs, averaged over the seeds. An unknown cost is NaN.

        ``queries``, ``seconds`` and ``predictions`` are per input. ``predictions`` is the time as a
        multiple of the time for one batched prediction. A query with a backward pass counts once.
        ``fit_queries`` and ``fit_seconds`` are totals for one fit.
        """
        runs, size = self._result(method).runs, len(self._data.features)
        names = ("queries", "seconds", "fit_queries", "fit_seconds")
        queries, seconds, *fit = (float(np.mean([getattr(r, x) for r in runs])) for x in names)
        per_input = {"queries": queries / size, "seconds": seconds / size}
        fits = dict(zip(names[2:], fit, strict=True))
        return per_input | {"predictions": seconds / self._result(method).data[0].seconds} | fits

    def attributions(self, method: str) -> Tensor | tuple[Tensor, ...]:
        """Return the first seed's scores in the inputs' shapes, repeated over each group."""
        result = self._result(method)
        return result.data[0].attributions(result.runs[0].scores)

    def explanations(self, method: str) -> list[Explanation]:
        """Return the first seed's scores as explanations, to display or to :func:`summarize`."""
        run = (result := self._result(method)).runs[0]
        return result.data[0].explanations(run.scores, run.score_kind)

    def curves(self, method: str) -> tuple[Tensor, Tensor]:
        """Return the mean deletion and insertion curves at 0, 10, ... 100% of the features.

        They are computed on first use, which takes about twenty queries per input and seed.
        """
        if method not in self._curves:
            result = self._result(method)
            pairs = list(zip(result.data, result.runs, strict=True))
            deletion, insertion = (
                torch.cat([x.measure(curve, run.scores) for x, run in pairs]).mean(dim=0).cpu()
                for curve in (deletion_curve, insertion_curve)
            )
            self._curves[method] = deletion, insertion
        return self._curves[method]

    def to_frame(self) -> "pandas.DataFrame":
        """Return a row per method: means, intervals, differences from the reference, and costs."""
        import pandas

        rows: list[dict[str, Any]] = [{} for _ in self.methods]
        for row, method in zip(rows, self.methods, strict=True):
            for metric in self.metrics:
                for name, less in ((metric, None), (f"{metric}_difference", self.reference)):
                    keys = (name, f"{name}_low", f"{name}_high")
                    row.update(zip(keys, self.interval(method, metric, less=less), strict=True))
            row.update(self.cost(method), seeds=len(self._results[method].runs))
        return pandas.DataFrame(rows, index=pandas.Index(self.methods, name="method"))

    def plot_curves(self) -> "tuple[Axes, Axes]":
        """Draw every method's deletion and insertion curve."""
        curves = {method: self.curves(method) for method in self.methods}
        return plots.curves(TENTHS, curves, regression=self._data.runner.outputs.is_regression)

    def plot_cost(self, metric: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
        """Plot a metric (by default the first) against each method's time per input, if known."""
        metric = next(iter(self.metrics), "") if metric is None else metric
        points = {x: (self.cost(x)["predictions"], self.interval(x, metric)) for x in self.methods}
        return plots.quality_against_cost(points, self._heading(metric), ax)

    def __repr__(self) -> str:
        title, cells, notes = self._table()
        columns = [x for x in zip(*cells, strict=True) if any(x[1:])]  # Some costs are unknown.
        lines = min(map(text_table, (list(zip(*columns, strict=True)), columns)), key=_width)
        return "\n".join([title, "", *lines, "", *map(printable, notes)])

    def _repr_html_(self) -> str:
        title, cells, notes = self._table()
        return str(fragment("wide_table", " ".join([f"{title}.", *notes]), cells))

    def _result(self, method: str) -> MethodResult:
        check_choice("method", method, self.methods)
        return self._results[method]

    def _heading(self, metric: str) -> str:
        return _HEADINGS.get(metric, metric.replace("_", " ")) + _ARROWS[self._directions[metric]]

    def _table(self) -> tuple[str, Cells, list[str]]:
        """Return the title, a header and a row for each method, and the notes."""
        seeds = max(len(result.runs) for result in self._results.values())
        title = f"{len(self._data.features):,} inputs, {describe_k(self._k)}"
        title += f", {seeds} seeds" * (seeds > 1)
        rows = [
            [method, *(self._cell(method, x) for x in self.metrics), *self._costs(method)]
            for method in self.methods
        ]
        notes = ["± is half of a 95% interval."] * bool(self.metrics)
        if notes and len(rows) > 1:
            notes.append(f"* marks a clear difference from {self.reference}, on the same inputs.")
        return title, [["", *map(self._heading, self.metrics), *_COSTS], *rows], notes

    def _cell(self, method: str, metric: str) -> str:
        """Format a mean, with enough decimals to give the largest one two digits."""
        largest = max(abs(self.values(x, metric).mean()) for x in self.methods)
        style = f"z.{1 - math.floor(math.log10(largest)) if 1e-6 < largest < 0.1 else 2}f"
        mean, low, high = self.interval(method, metric)
        _, least, most = self.interval(method, metric, less=self.reference)
        return f"{'*' * (least > 0 or most < 0)}{mean:{style}} ±{(high - low) / 2:{style}}"

    def _costs(self, method: str) -> Iterator[str]:
        cost = self.cost(method)
        per_input = (cost["queries"], 1000 * cost["seconds"], cost["predictions"])
        fit = (cost["fit_queries"] or math.nan, cost["fit_seconds"] or math.nan)
        return map(_rounded, (*per_input, *fit))


def _width(lines: list[str]) -> int:
    return max(map(len, lines))


def _rounded(value: float) -> str:
    if math.isnan(value):
        return ""
    if 0 < value < 0.01:
        return "<0.01"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _resampled_means(values: np.ndarray, stream: int) -> np.ndarray:
    """Return bootstrap means. Every call draws the same inputs; ``stream`` picks the seeds."""
    (n_seeds, size), inputs = values.shape, np.random.default_rng(0)
    step = max(_DRAWS_AT_ONCE // size, 1)
    counts = (min(step, _N_RESAMPLES - start) for start in range(0, _N_RESAMPLES, step))
    means = np.hstack([values[:, inputs.integers(size, size=(n, size))].mean(2) for n in counts])
    seeds = np.random.default_rng(stream).integers(n_seeds, size=means.shape)
    return np.asarray(np.take_along_axis(means, seeds, axis=0).mean(axis=0))
