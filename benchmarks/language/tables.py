"""The tables of the page on language models."""

import numpy as np

from benchmarks.formatting import markdown, with_interval
from benchmarks.measuring import read_rows

_NAMES = {
    "Mean attention": "Mean attention",
    "Shared words": "Words shared with the answer",
    "Linear map": "A linear map on heads (AT2)",
    "Leave one out": "Leaving each sentence out",
    "LLMAttribution": "The same with Captum's `LLMAttribution`",
    "Lasso": "32 deletions and a Lasso (ContextCite)",
    "FastAblation": "**FastAblation**",
    "FastAblation, refine=4": "FastAblation, `refine=4`",
}
_MODELS = {"smollm2": "SmolLM2-135M", "flan_t5": "Flan-T5-base"}
_SETTINGS = {
    "smollm2_natural_questions": "Natural Questions",
    "smollm2_hotpotqa": "HotpotQA",
    "flan_t5_xquad": "XQuAD, Flan-T5",
}


def quality(name: str) -> str:
    """Return each recorded method's LDS, its top sentence's drop, and its time."""
    rows = read_rows(name)
    ours, best = np.array(rows["FastAblation"]["lds"]), np.mean(rows["Leave one out"]["drop"])

    def cells(key: str) -> list[str]:
        row = rows[key]
        time = f"{row['time_in_p']:.{1 + (row['time_in_p'] < 2)}f}" if "time_in_p" in row else ""
        if "lds" not in row:
            return [_NAMES[key], time, "", "", ""]
        difference = "" if key == "FastAblation" else with_interval(row["lds"] - ours, "+z.2f")
        drop = f"{np.mean(row['drop']):.1f} ({np.mean(row['drop']) / best:.0%})"
        return [_NAMES[key], time, f"{np.mean(row['lds']):.2f}", difference, drop]

    header = ["Method", "Time (P)", "LDS", "Difference from FastAblation", "Top sentence's drop"]
    return markdown(header, (cells(key) for key in _NAMES if key in rows))


def elsewhere() -> str:
    """Return the LDS of each method, and the top sentence's drop, in the other settings."""
    methods = ("Mean attention", "Shared words", "Linear map", "Leave one out", "FastAblation")
    columns = [read_rows(f"language_{name}_test") for name in _SETTINGS]
    ours = [rows["FastAblation"] for rows in columns]

    def cell(row: dict | None) -> str:
        return f"{np.mean(row['lds']):.2f} ({np.mean(row['drop']):.1f})" if row else ""

    lines = [
        ["Prompts", *(len(x["lds"]) for x in ours)],
        ["Sentences; tokens", *(f"{x['sentences']:.0f}; {x['tokens']:,}" for x in ours)],
        *([_NAMES[key], *(cell(rows.get(key)) for rows in columns)] for key in methods),
    ]
    return markdown(["LDS (top sentence's drop)", *_SETTINGS.values()], lines)


def fit() -> str:
    """Return the cost of each fit."""
    rows = {x: read_rows(f"language_{name}_fit")["FastAblation"] for name, x in _MODELS.items()}
    return markdown(
        ["Fit", "Training prompts", "Queries", "Minutes on one core"],
        (
            [x, y["prompts"], f"{y['queries']:,}", f"{y['seconds'] / 60:.0f}"]
            for x, y in rows.items()
        ),
    )


def memory() -> str:
    """Return the memory that one explanation takes."""
    rows = read_rows("language_smollm2_memory").items()
    return markdown(
        ["Tokens of context", "Sentences", "Added peak memory (GB)"],
        ([f"{int(length):,}", x["sentences"], f"{x['gb']:.2f}"] for length, x in rows),
    )


TABLES = {
    "language_xquad": lambda: quality("language_smollm2_xquad_test"),
    "language_elsewhere": elsewhere,
    "language_fit": fit,
    "language_memory": memory,
}
