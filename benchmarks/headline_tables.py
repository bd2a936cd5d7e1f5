"""The tables of quality, cost and scale, in the README and on the page of benchmarks."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from benchmarks.formatting import markdown, with_interval
from benchmarks.measuring import read_results, read_rows

BEST = "FastAblation"
HEADLINE = (
    *("Random", "LayerIntegratedGradients", "FeatureAblation", "shap", "KernelShap", "Lime"),
    *("FastSHAP", BEST, f"{BEST}, refine=16"),
)

_SST2_REFERENCE = "Lime"


def sst2_rows() -> dict[str, dict]:
    """SST-2's rows, each with its time."""
    times = {name: {"time_in_p": row["batched"]} for name, row in read_rows("cost").items()}
    return {name: row | times.get(name, {}) for name, row in read_rows("sst2_test").items()}


def is_ours(name: str, row: dict) -> bool:
    """Whether a row is one of this package's methods."""
    return "fit" in row or name.startswith(BEST)


def _title(name: str, row: dict) -> str:
    return f"**{name}**" if is_ours(name, row) else name


def _cost(row: dict) -> str:
    return f"{row['time_in_p']:.{2 if row['time_in_p'] < 10 else 0}f}"


def _less(row: dict, reference: dict, metric: str = "comprehensiveness") -> str:
    difference = np.subtract(row[metric], reference[metric])
    return "" if row is reference else with_interval(difference, "+.2f")


def _noted(table: str, name: str, rows: Iterable[dict] = ()) -> str:
    times = [row["p_ms"] for row in rows if "p_ms" in row]
    start = f"P was {np.median(times):.3g} ms, with" if times else "Measured with"
    return f"{table}\n{start} {read_results(name)['machine']}.\n"


def _sst2_headline() -> str:
    rows = sst2_rows()
    return markdown(
        ["Method", "Comprehensiveness ↑", "Post-hoc accuracy ↑", "Time, in predictions"],
        (
            [
                _title(name, row := rows[name]),
                f"{np.mean(row['comprehensiveness']):.2f}",
                f"{np.mean(row['post_hoc_accuracy']):.3f}",
                _cost(row),
            ]
            for name in HEADLINE
        ),
    )


def _sst2_choice() -> str:
    ours = {name: row for name, row in sst2_rows().items() if "fit" in row}
    ranked = sorted(ours.items(), key=lambda item: -np.mean(item[1]["comprehensiveness"]))
    return markdown(
        ["Method", "Comprehensiveness ↑", "Post-hoc accuracy ↑", "Fit, in predictions"],
        (
            [
                name,
                *(f"{np.mean(row[x]):.2f}" for x in ("comprehensiveness", "post_hoc_accuracy")),
                f"{round(row['fit']['time_in_p'], -3):,}",
            ]
            for name, row in ranked
        ),
    )


def _sst2() -> str:
    rows = sst2_rows()
    header = ["Method", "Comprehensiveness ↑", f"Less {_SST2_REFERENCE}'s", "Post-hoc accuracy ↑"]
    table = markdown(
        [*header, "Unselected ↓", "Sufficiency ↓", "Time (P)"],
        (
            [
                _title(name, row),
                with_interval(row["comprehensiveness"]),
                _less(row, rows[_SST2_REFERENCE]),
                with_interval(row["post_hoc_accuracy"]),
                f"{np.mean(row['unselected_accuracy']):.2f}",
                f"{np.mean(row['sufficiency']):z.2f}",
                _cost(row),
            ]
            for name, row in rows.items()
        ),
    )
    return _noted(table, "sst2_test")


def _fits(fits: dict[str, dict], title: str) -> str:
    return markdown(
        [title, "Texts", "Queries", "Fit (P)", "Fit (s)", "Peak memory (GB)"],
        (
            [
                name,
                *(f"{fit[key]:,}" for key in ("sentences", "queries", "time_in_p", "seconds")),
                f"{fit['peak_gb']:.1f}",
            ]
            for name, fit in fits.items()
        ),
    )


def _sst2_fits() -> str:
    return _fits({name: row["fit"] for name, row in sst2_rows().items() if "fit" in row}, "Method")


def _text_fits() -> str:
    tasks = {"IMDB": "imdb_512", "AG News": "ag_news", "Pairs": "nli"}
    return _fits({title: read_rows(name)[BEST]["fit"] for title, name in tasks.items()}, "Task")


def _task(name: str) -> str:
    """Each difference is from the peer that is best in that column."""
    rows = read_rows(name)
    peers = [row for title, row in rows.items() if title != BEST]
    cells = {title: [_title(title, row)] for title, row in rows.items()}
    for metric in ("comprehensiveness", "comprehensiveness_5"):
        best = peers[np.argmax([np.mean(row[metric]) for row in peers])]
        for title, row in rows.items():
            cells[title] += [f"{np.mean(row[metric]):z.2f}", _less(row, best, metric)]
    order = sorted(rows, key=lambda title: np.mean(rows[title]["comprehensiveness"]))
    table = markdown(
        [
            "Method",
            "Top 20% ↑",
            "Less the best peer's",
            "Top 5% ↑",
            "Less the best peer's",
            "Time (P)",
        ],
        ([*cells[title], _cost(rows[title])] for title in order),
    )
    return _noted(table, name, [rows[BEST]])


def _areas(name: str) -> str:
    rows = read_rows(name)
    header = ["Method", "Deletion ↓", f"Less {BEST}'s", "Insertion ↑", f"Less {BEST}'s", "Time (P)"]
    cells = {title: [_title(title, row)] for title, row in rows.items()}
    for title, row in rows.items():
        for area in ("deletion", "insertion"):
            cells[title] += [f"{np.mean(row[area]):.2f}", _less(row, rows[BEST], area)]
    table = markdown(header, ([*cells[title], _cost(row)] for title, row in rows.items()))
    fit = "The fit took {queries:,} queries and {seconds} seconds.".format(**rows[BEST]["fit"])
    return f"{_noted(table, name, [rows[BEST]])}{fit}\n"


def _retraining() -> str:
    rows = read_rows("retraining").items()
    return markdown(
        ["Explainer", "Queries", "Comprehensiveness ↑"],
        ([name, f"{x['queries']:,}", with_interval(x["comprehensiveness"])] for name, x in rows),
    )


def _explain_costs() -> str:
    table = markdown(
        ["Method", "One sentence alone", "Six words alone", "In batches (P)"],
        (
            [name, *(f"{row[key]:.2f}" for key in ("alone", "shortest", "batched"))]
            for name, row in read_rows("cost").items()
            if name.partition(",")[0] in (BEST, "FastSHAP", "AIM")
        ),
    )
    return _noted(table, "cost")


def _budgets() -> str:
    peers = sst2_rows()
    table = markdown(
        [
            "`max_queries`",
            "Fit (P)",
            "Fit (s)",
            "Comprehensiveness ↑",
            "Less integrated gradients'",
            "Less KernelShap's",
        ],
        (
            [
                f"{int(name):,}",
                *(f"{row['fit'][key]:,}" for key in ("time_in_p", "seconds")),
                f"{np.mean(row['comprehensiveness']):.2f}",
                *(_less(row, peers[peer]) for peer in ("LayerIntegratedGradients", "KernelShap")),
            ]
            for name, row in read_rows("budgets_test").items()
        ),
    )
    return _noted(table, "budgets_test")


def _shapley() -> str:
    table = markdown(
        [
            "Model",
            "FastSHAP's error ↓",
            "KernelShap's at 200, 800 and 3,200 samples",
            "Samples to match ↑",
            "Queries",
            "Fit (s)",
        ],
        (
            [
                name,
                f"{row['relative_error']:.3f}",
                ", ".join(f"{error:.3f}" for error in row["kernel_shap_errors"]),
                *(f"{row[key]:,}" for key in ("samples", "queries", "seconds")),
            ]
            for name, row in read_rows("shapley").items()
        ),
    )
    return _noted(table, "shapley")


def _plain(name: str, header: list[str]) -> str:
    rows = ([title, *row.values()] for title, row in read_rows(name).items())
    return _noted(markdown(header, rows), name)


TABLES: dict[str, Callable[[], str]] = {
    "sst2-headline": _sst2_headline,
    "sst2-choice": _sst2_choice,
    "sst2": _sst2,
    "sst2-fits": _sst2_fits,
    **{name: partial(_task, name) for name in ("imdb_256", "imdb_512", "ag_news", "nli")},
    **{name: partial(_areas, name) for name in ("imagenette", "forest", "vowels")},
    "retraining": _retraining,
    "text-fits": _text_fits,
    "cost": _explain_costs,
    "budgets": _budgets,
    "shapley": _shapley,
    "scale": partial(_plain, "scale", ["Job", "Time (s)", "Peak memory (GB)"]),
    "processes": partial(
        _plain, "processes", ["Processes", "Fit (s)", "Explain (s)", "Comprehensiveness ↑"]
    ),
}
