"""Build the table of each kind of model, and the README's plot of quality against cost."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.language import SMOLLM
from benchmarks.results import read_rows
from benchmarks.tables import DEFAULT, ROOT, mean_with_interval, table
from benchmarks.texts import MEASURES, complete_rows

_ABLATION = "FeatureAblation"
_FALL = "Fall without the top words ↑"
_AREAS = "Deletion ↓, insertion ↑", ["deletion", "insertion"]
_TEXT_MODELS = {
    "intents": "[Encoder with a head](models.md#a-sentence-encoder-with-a-head)",
    "zero-shot": "[Zero-shot classifier](models.md#zero-shot-classification)",
    "reranker": "[Reranker](models.md#rerankers-and-similarities)",
    "similarity": "[Sentence similarity](models.md#rerankers-and-similarities)",
    "entities": "[Entity tagger](models.md#entities)",
    "answers": "[Question answerer](models.md#answers)",
}
_OUR_COLOUR, _REFERENCE_COLOUR = "#0b62a4", "#6b6b6b"
_LEFT_OUT = ("Random", "InputXGradient")
# Offsets in points, for labels that would overlap at the default place right of their marker.
_OFFSETS = {
    "CP-LRP": (-44, -13),
    "AttnLRP": (-50, -3),
    "explain, queries=0": (3, -13),
    "explain": (-42, 0),
    DEFAULT: (-62, 11),
}


def _line(name: str, slow: str, measure: str, keys: Sequence[str]) -> dict:
    """Return FastAblation's row of a benchmark, with its means and those of the row ``slow``."""
    rows = read_rows(name)
    ours, theirs = (
        ", ".join(f"{np.mean(rows[x][key]):.2f}" for key in keys) for x in (DEFAULT, slow)
    )
    cost = rows[DEFAULT].get("fit", {}) | rows.get("Time", {})
    return cost | rows[DEFAULT] | {"measure": measure, "ours": ours, "slow": theirs}


def _lines() -> Iterator[tuple[str, dict]]:
    line = _line("texts/sst2", _ABLATION, _FALL, ["mean_comprehensiveness"])
    yield "[Text classifier](text.md)", line
    for task, title in _TEXT_MODELS.items():
        line = _line(f"text-models/{task}", _ABLATION, _FALL, ["comprehensiveness"])
        yield title, line | {"seconds": line["fit_seconds"]}
    measure = "Fall without the top sentence ↑, LDS ↑"
    line = _line("language/xquad", "Leave one out", measure, ["drop", "lds"])
    fit = read_rows("language/fit")[f"{SMOLLM}, {DEFAULT}"]
    yield "[Language model](language_models.md)", line | fit
    yield "[Image classifier](images.md)", _line("images/vit", "Occlusion, 64 pixels", *_AREAS)
    yield "[Forest on a table](tables.md)", _line("tabular/forest", _ABLATION, *_AREAS)


def _table() -> str:
    columns = {
        "Measure": "{measure}",
        DEFAULT: "{ours}",
        "One removal at a time": "{slow}",
        "Time (predictions)": "{time_in_p:.2f}",
        "Fit (minutes)": lambda row: f"{row['seconds'] / 60:.0f}",
    }
    return table("Model", _lines(), columns)


TABLES = {"overview": _table}


def draw_plot() -> None:
    """Plot comprehensiveness and LDS on SST-2 against the time per explanation."""
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    rows = {name: row for name, row in complete_rows("texts/sst2").items() if name not in _LEFT_OUT}
    ours = {DEFAULT: rows[DEFAULT]} | read_rows("no-fit/sst2")
    for ax, measure in zip(axes, ("mean_comprehensiveness", "lds"), strict=True):
        for name, row in (rows | ours).items():
            colour, cost = _OUR_COLOUR if name in ours else _REFERENCE_COLOUR, row["time_in_p"]
            mean, low, high = mean_with_interval(row[measure])
            ax.vlines(cost, low, high, colour, alpha=0.3)
            ax.plot(cost, mean, "o", color=colour)
            place = {"xytext": _OFFSETS.get(name, (7, 0)), "textcoords": "offset points"}
            label = name.removeprefix("explain, ")
            ax.annotate(label, (cost, mean), color=colour, va="center", **place)
        ax.set(xscale="log", xlim=(0.17, 300), xlabel="time per explanation, in predictions")
        ax.set_title(MEASURES[measure], loc="left")
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle("DistilBERT on SST-2: this package (blue) and per-input methods (grey)")
    figure.savefig(ROOT / "docs" / "images" / "quality_against_cost.png", dpi=120)
