"""Build the README's table: each kind of model, beside removing one feature at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.formatting import markdown
from benchmarks.measuring import read_rows

_OURS, _ABLATION = "FastAblation", "FeatureAblation"
_FALL = "Fall without the top words ↑"
_AREAS = "Deletion ↓, insertion ↑"
_TEXT_MODELS = {
    "intents": "[Encoder with a head](docs/models.md#a-sentence-encoder-with-a-head)",
    "zero_shot": "[Zero-shot classifier](docs/models.md#zero-shot-classification)",
    "reranker": "[Reranker](docs/models.md#rerankers-and-similarities)",
    "similarity": "[Sentence similarity](docs/models.md#rerankers-and-similarities)",
    "entities": "[Entity tagger](docs/models.md#entities)",
    "answers": "[Question answerer](docs/models.md#answers)",
}


def _line(
    model: str, measure: str, rows: Sequence[dict], keys: Sequence[str], fit_seconds: float
) -> list[str]:
    """Return a line from FastAblation's row and the slow method's."""
    means = (", ".join(f"{np.mean(row[key]):.2f}" for key in keys) for row in rows)
    return [model, measure, *means, f"{rows[0]['time_in_p']:.2f}", f"{fit_seconds / 60:.0f}"]


def _of_file(model: str, measure: str, name: str, slow: str, *keys: str) -> list[str]:
    rows = read_rows(name)
    return _line(model, measure, [rows[_OURS], rows[slow]], keys, rows[_OURS]["fit"]["seconds"])


def _lines() -> Iterator[list[str]]:
    yield _of_file(
        "[Text classifier](docs/text.md)", _FALL, "sst2_test", _ABLATION, "mean_comprehensiveness"
    )
    rows = read_rows("text_models")
    for task, model in _TEXT_MODELS.items():
        ours = rows[f"{task}/{_OURS}"] | rows[f"{task}/Time"]
        both = [ours, rows[f"{task}/{_ABLATION}"]]
        yield _line(model, _FALL, both, ["comprehensiveness"], ours["fit_seconds"])
    rows = read_rows("language_smollm2_xquad_test")
    yield _line(
        "[Language model](docs/language_models.md)",
        "Fall without the top sentence ↑, LDS ↑",
        [rows[_OURS], rows["Leave one out"]],
        ["drop", "lds"],
        read_rows("language_smollm2_fit")[_OURS]["seconds"],
    )
    areas = ("deletion", "insertion")
    yield _of_file(
        "[Image classifier](docs/images.md)", _AREAS, "vit", "Occlusion, 64 pixels", *areas
    )
    yield _of_file("[Forest on a table](docs/tables.md)", _AREAS, "forest", _ABLATION, *areas)


def _table() -> str:
    header = ["Model", "Measure", _OURS, "One removal at a time", "Time (predictions)"]
    return markdown([*header, "Fit (minutes)"], _lines())


TABLES = {"overview": _table}
