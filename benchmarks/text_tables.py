"""Build the tables of the three measures on texts, for the README and the docs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.formatting import markdown, with_interval
from benchmarks.measuring import read_results, read_rows

DEFAULT = "FastAblation"
MEASURES = {
    "mean_comprehensiveness": "Comprehensiveness ↑",
    "mean_sufficiency": "Sufficiency ↓",
    "lds": "LDS ↑",
}

_TASKS = {"sst2_test": "SST-2", "imdb_256": "IMDB", "ag_news": "AG News", "snli": "SNLI"}
_FITS = {"sst2_test": "SST-2", "sst2_no_bfloat16": "SST-2, without bfloat16"} | _TASKS
_ONE_BACKWARD = ("InputXGradient", "AttnLRP", "CP-LRP")
_WITH_DIFFERENCES = [cell for title in MEASURES.values() for cell in (title, "Difference")]


def is_ours(name: str) -> bool:
    """Return whether a row is one of this package's methods."""
    return name.startswith(DEFAULT)


def complete_rows(task: str) -> dict[str, dict]:
    """Return the rows that were scored on all of a task's texts, the reference methods first."""
    rows = read_rows(task)
    complete = [item for item in rows.items() if _size(item[1]) == _size(rows[DEFAULT])]
    return dict(sorted(complete, key=lambda item: (is_ours(item[0]), item[1]["time_in_p"])))


def _size(row: dict) -> int:
    return len(row["lds"])


def _label(name: str) -> str:
    return f"**{name}**" if is_ours(name) else name


def _mean(values: list[float]) -> str:
    return f"{np.mean(values):z.2f}"


def _time(row: dict) -> str:
    return f"{row['time_in_p']:.{2 if 0 < row['time_in_p'] < 10 else 0}f}"


def _difference(row: dict, other: dict, measure: str, size: int) -> str:
    if row is other:
        return ""
    return with_interval(np.subtract(row[measure][:size], other[measure][:size]), "+z.2f")


def _cells(row: dict, default: dict, size: int) -> list[str]:
    """Return each measure's mean on the first ``size`` texts, and its difference from default."""
    pairs = ((_mean(row[x][:size]), _difference(row, default, x, size)) for x in MEASURES)
    return [cell for pair in pairs for cell in pair]


def _task(task: str) -> str:
    rows = complete_rows(task)
    machine = f"P was {rows[DEFAULT]['p_ms']:.3g} ms, with {read_results(task)['machine']}."
    size = _size(default := rows[DEFAULT])
    table = markdown(
        [f"Method, on {size} texts", *_WITH_DIFFERENCES, "Time (P)"],
        ([_label(x), *_cells(row, default, size), _time(row)] for x, row in rows.items()),
    )
    return f"{table}\n{machine}\n"


def _slow(task: str) -> str:
    """Build the table of the methods that were scored on only the first texts."""
    complete = complete_rows(task)
    rows = {name: row for name, row in read_rows(task).items() if name not in complete}
    size, default = min(map(_size, rows.values())), complete[DEFAULT]
    return markdown(
        [f"Method, on {size} texts", *_WITH_DIFFERENCES],
        (
            [_label(x), *_cells(row, default, size)]
            for x, row in (rows | {DEFAULT: default}).items()
        ),
    )


def _against_lime() -> str:
    rows = complete_rows("sst2_test")
    return markdown(
        ["Difference from Lime", *MEASURES.values()],
        (
            [name, *(_difference(row, rows["Lime"], x, _size(row)) for x in MEASURES)]
            for name, row in rows.items()
            if is_ours(name) and name != DEFAULT
        ),
    )


def _headline() -> str:
    rows = complete_rows("sst2_test")
    best = max(_ONE_BACKWARD, key=lambda name: np.mean(rows[name]["mean_comprehensiveness"]))
    return markdown(
        ["Method", *MEASURES.values(), "Time per text", "Time of the fit"],
        (
            [
                _label(name),
                *(_mean(row[x]) for x in MEASURES),
                _time(row),
                f"{round(row['fit']['time_in_p'], -2):,}" if "fit" in row else "",
            ]
            for name, row in rows.items()
            if name == best or name not in _ONE_BACKWARD
        ),
    )


def _fits() -> str:
    rows = {title: row for x, title in _FITS.items() if (row := read_rows(x).get(DEFAULT))}
    return markdown(
        [
            "Task",
            "Training texts",
            "Queries",
            "Time (P)",
            "CPU seconds",
            "Peak memory (GB)",
            "Comprehensiveness ↑",
        ],
        (
            [
                title,
                *(
                    f"{row['fit'][key]:,}"
                    for key in ("sentences", "queries", "time_in_p", "seconds")
                ),
                f"{row['fit']['peak_gb']:.1f}",
                _mean(row["comprehensiveness"]),
            ]
            for title, row in rows.items()
        ),
    )


def _methods() -> str:
    rows = read_rows("sst2_methods_test")
    ranked = sorted(rows.items(), key=lambda item: -np.mean(item[1]["mean_comprehensiveness"]))
    return markdown(
        ["Method", *_WITH_DIFFERENCES],
        ([name, *_cells(row, rows[DEFAULT], _size(row))] for name, row in ranked),
    )


def _default_budgets() -> str:
    keys = ("comprehensiveness", *MEASURES)
    return markdown(
        ["Method", "Queries", "Comprehensiveness, top 20% ↑", *MEASURES.values()],
        (
            [name, f"{row['queries']:,}", *(_mean(row[x]) for x in keys)]
            for name, row in read_rows("sst2_defaults_test").items()
        ),
    )


TABLES: dict[str, Callable[[], str]] = {
    **{task: partial(_task, task) for task in _TASKS},
    **{f"{task}-slow": partial(_slow, task) for task in _TASKS},
    "sst2-against-lime": _against_lime,
    "sst2-headline": _headline,
    "sst2-choice": _methods,
    "sst2-default-budgets": _default_budgets,
    "text-fits": _fits,
}
