"""The papers' settings and the shortcut demonstration, as tables."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.formatting import markdown
from benchmarks.measuring import read_results
from benchmarks.papers.measures import N_SAMPLED
from benchmarks.papers.settings import SETTINGS

_Z = 1.96


def _per_cent(count: int, n: int) -> str:
    """With Wilson's 95% interval, which unlike a bootstrap's has a width at 100%."""
    middle = (count + _Z**2 / 2) / (n + _Z**2)
    reach = _Z * (count * (n - count) / n + _Z**2 / 4) ** 0.5 / (n + _Z**2)
    return f"{100 * count / n:.1f} ({100 * (middle - reach):.1f} to {100 * (middle + reach):.1f})"


def _setting(title: str) -> str:
    setting, rows = SETTINGS[title], read_results(f"{title}_test")
    accuracy, _ = rows.pop("model")["accuracy"], rows.pop("machine")

    def cells(name: str, row: dict) -> list[object]:
        is_filled = name in setting.rows and setting.rows[name].mean_fill
        label = f"{name}, mean fill" if is_filled else name
        return [
            f"**{label}**" if "seconds" in row else label,
            _per_cent(row["selected"], row["n"]),
            *([_per_cent(row["packed"], row["n"])] if setting.packed else []),
            setting.published.get(name, ""),
            row["sampled"],
            f"{100 * row['unselected'] / row['n']:.1f}",
            f"{row['examples']:,}" if "examples" in row else "",
            row.get("seconds", ""),
        ]

    header = ["Method", *(["In place ↑", "Packed ↑"] if setting.packed else ["Selected ↑"])]
    header += ["Paper", f"First {N_SAMPLED} ↑", "Unselected ↓", "Examples", "Fit (s)"]
    table = markdown(header, (cells(name, row) for name, row in rows.items()))
    return f"{table}\nThe model's own test accuracy is {100 * accuracy:.1f}%.\n"


def _curves() -> str:
    rows = {title: read_results(f"{title}_test")["AIM"] for title, x in SETTINGS.items() if x.curve}
    return markdown(
        ["Setting", *(f"k = {k}" for k in next(iter(rows.values()))["curve"])],
        (
            [title, *(f"{100 * count / row['n']:.1f}" for count in row["curve"].values())]
            for title, row in rows.items()
        ),
    )


def _shortcuts() -> str:
    results = read_results("shortcuts_test")
    del results["machine"]
    return markdown(
        ["Remedy", "Predicted class", *"ABCD", "All four", "All four, over three seeds"],
        (
            [
                remedy,
                label,
                *(f"{x:.0f}" for x in shares[0]),
                f"{shares[0].sum():.0f}",
                f"{shares.sum(axis=1).min():.0f} to {shares.sum(axis=1).max():.0f}",
            ]
            for remedy, seeds in results.items()
            for label, shares in zip(
                ("negative", "positive"), 100 * np.swapaxes(seeds, 0, 1), strict=True
            )
        ),
    )


TABLES: dict[str, Callable[[], str]] = {
    **{title: partial(_setting, title) for title in SETTINGS},
    "aim-curves": _curves,
    "shortcuts": _shortcuts,
}
