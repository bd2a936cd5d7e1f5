"""Build the tables of the AIM, MEED and shortcuts papers' experiments."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.formatting import markdown
from benchmarks.measuring import read_rows
from benchmarks.papers import claims, fidelity
from benchmarks.papers.measures import N_SAMPLED
from benchmarks.papers.settings import SETTINGS
from benchmarks.seeds import read_runs, with_range

_Z = 1.96
_TEXT_DATA = {"imdb-gru": "IMDB", "hatexplain": "HateXplain", "ag-news": "AG News"}
_WORD_COLUMNS = {
    "purity": ("Stop words (%) ↓", 100),
    "brevity": ("Synonym groups ↓", 1),
    "faulty_brevity": ("Synonym groups, as in the paper's code", 1),
    "iou": ("Overlap with similar texts (%) ↑", 100),
    "positive": ("Log-odds drop, top words removed ↑", 1),
    "negative": ("Log-odds drop, top words only ↓", 1),
    "faithfulness": ("Post-hoc accuracy (%) ↑", 100),
}
#: Table 2 of the AIM paper, in the order of ``_WORD_COLUMNS``.
_PUBLISHED_WORDS = {
    "imdb-gru": {
        "AIM": (8.2, None, 2.5, 6.1, 7.5, -0.2, 99.6),
        "L2X": (12.9, None, 2.5, 4.5, 2.9, 2.6, 84.8),
        "VIBI": (30.9, None, 3.9, 0.6, 0.1, 8.5, 56.8),
        "Lime": (36.6, None, 7.7, 1.4, 2.3, 5.7, 79.0),
    },
    "ag-news": {
        "AIM": (3.8, None, 3.4, 6.5, 7.1, -1.1, 97.9),
        "L2X": (6.6, None, 3.9, 6.0, 4.4, 0.3, 90.1),
        "VIBI": (21.2, None, 4.1, 1.7, 0.0, 3.9, 66.6),
        "Lime": (29.2, None, 8.8, 3.5, 1.4, 0.6, 86.6),
    },
}
#: Table 5 of the AIM paper: the faithfulness for each class, and the pairwise IoU.
_PUBLISHED_CLASSES = {
    "imdb-gru": {"AIM": (98.1, 99.0, 0.4), "Lime": (50.0, 50.5, 15.7)},
    "ag-news": {"AIM": (73.9, 79.1, 54.6, 84.7, 9.2), "Lime": (22.9, 26.5, 25.0, 26.7, 51.1)},
}


def _per_cent(count: int, n: int) -> str:
    """Format a percentage with a 95% Wilson interval. A bootstrap's would have no width at 100%."""
    middle = (count + _Z**2 / 2) / (n + _Z**2)
    margin = _Z * (count * (n - count) / n + _Z**2 / 4) ** 0.5 / (n + _Z**2)
    return f"{100 * count / n:.1f} ({100 * (middle - margin):.1f} to {100 * (middle + margin):.1f})"


def _share(runs: list[dict], way: str) -> str:
    """Format a percentage: with its range over several seeds, or its interval for a single one."""
    if len(runs) == 1:
        return _per_cent(runs[0][way], runs[0]["n"])
    return with_range(100 * run[way] / run["n"] for run in runs)


def _setting(title: str) -> str:
    setting, rows = SETTINGS[title], read_runs(f"{title}_test")
    ways = {"selected": ""}
    if setting.packed:
        ways = {"selected": ", words in place", "packed": ", words moved to the front"}

    def cells(name: str, runs: list[dict]) -> list[object]:
        fit = setting.rows.get(name)
        return [
            f"**{name}{', mean fill' * fit.mean_fill}**" if fit else name,
            *(_share(runs, way) for way in ways),
            setting.published.get(name, ""),
            f"{np.mean([run['sampled'] for run in runs]):.0f}",
            f"{np.mean([100 * run['unselected'] / run['n'] for run in runs]):.1f}",
            f"{runs[0]['examples']:,}; {fit.epochs}" if fit else "",
            len(runs),
            with_range({100 * run["classifier"] for run in runs}),
        ]

    header = ["Method", *(f"Post-hoc accuracy{way} ↑" for way in ways.values()), "Published"]
    header += [f"On the first {N_SAMPLED} ↑", "Unselected accuracy ↓"]
    header += ["Examples; epochs", "Seeds", "Classifier"]
    table = markdown(header, (cells(name, rows[name]) for name in setting.names if name in rows))
    missing = [name for name in setting.names if name not in rows]
    return table + f"\nNot measured: {'; '.join(missing)}.\n" * bool(missing)


def _fidelity() -> str:
    def cell(runs: list[dict], key: str, published: float | None) -> str:
        ours = with_range(100 * run[key] for run in runs) if runs and published else "-"
        return f"{ours} ({published})" if published else ""

    lines = []
    for title, methods in fidelity.PUBLISHED.items():
        rows = read_runs(f"{title}_test")
        for name, published in methods.items():
            runs = rows.get(name, [])
            figures = map(partial(cell, runs), fidelity.KEYS, published)
            lines.append([f"{name} on {claims.DATA[title]}", *figures, len(runs)])
    return markdown(["Method", "FS-A ↑", "FU-A ↓", "SEN ↓", "Seeds"], lines)


def _curves() -> str:
    rows = {title: read_runs(f"{title}_test")["AIM"] for title, x in SETTINGS.items() if x.curve}
    ks = list(next(iter(rows.values()))[0]["curve"])
    return markdown(
        ["Data", *(f"k = {k}" for k in ks), "Seeds"],
        (
            [
                _TEXT_DATA[title],
                *(with_range(100 * run["curve"][k] / run["n"] for run in runs) for k in ks),
                len(runs),
            ]
            for title, runs in rows.items()
        ),
    )


def _with_published(name: str, ours: list[float], published: tuple | None) -> list[str]:
    pairs = zip(ours, published or [None] * len(ours), strict=True)
    return [name, *(f"{x:.1f}" + ("" if y is None else f" ({y})") for x, y in pairs)]


def _words(title: str) -> str:
    return markdown(
        ["Method", *(heading for heading, _ in _WORD_COLUMNS.values())],
        (
            _with_published(
                name,
                [unit * row[key] for key, (_, unit) in _WORD_COLUMNS.items()],
                _PUBLISHED_WORDS[title].get(name),
            )
            for name, row in read_rows(f"words_{title}_test").items()
        ),
    )


def _classes(title: str) -> str:
    rows = {
        name: [100 * x for x in (*row["per_class"], row["pairwise_iou"])]
        for name, row in read_rows(f"words_{title}_test").items()
        if "per_class" in row
    }
    classes = range(len(rows["AIM"]) - 1)
    return markdown(
        ["Method", *(f"Faithfulness, class {c} ↑" for c in classes), "Overlap between classes ↓"],
        (
            _with_published(name, row, _PUBLISHED_CLASSES[title].get(name))
            for name, row in rows.items()
        ),
    )


def _shortcuts() -> str:
    return markdown(
        ["Remedy", "Predicted class", *"ABCD", "Total", "Seeds"],
        (
            [
                remedy,
                label,
                *(f"{x:.0f}" for x in shares[0]),
                with_range(shares.sum(axis=1), ".0f"),
                len(runs),
            ]
            for remedy, runs in read_runs("shortcuts_test").items()
            for label, shares in zip(
                ("negative", "positive"), 100 * np.swapaxes(runs, 0, 1), strict=True
            )
        ),
    )


TABLES: dict[str, Callable[[], str]] = {
    **{title: partial(_setting, title) for title in SETTINGS},
    "claims": claims.table,
    "fidelity": _fidelity,
    "aim-curves": _curves,
    **{f"words-{title}": partial(_words, title) for title in _PUBLISHED_WORDS},
    **{f"classes-{title}": partial(_classes, title) for title in _PUBLISHED_CLASSES},
    "shortcuts": _shortcuts,
}
