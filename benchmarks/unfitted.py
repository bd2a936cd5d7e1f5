"""Measure ``explain``, which needs no fit, on the inputs of the other benchmarks."""

from functools import partial
from typing import Any

import numpy as np
import torch
from captum.attr import FeatureAblation, IntegratedGradients
from transformers import pipeline

from benchmarks import data, language, language_peers, tensors, text_models, texts
from benchmarks.classifiers import faithfulness, timed_beside_p
from benchmarks.passages import prompts
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_rows
from benchmarks.tables import DEFAULT, difference, mean, table, time_in_p
from benchmarks.timing import beside_p, cpu_timed
from captum_amortized import ImageClassifier, Prompt, compare, explain

#: Each row's ``queries``.
ROWS = {
    "explain, queries=0": 0,
    "explain, queries=3": 3,
    "explain, queries=16": 16,
    "explain": None,
}
GRADIENT, FEW, SOME, USUAL = ROWS

_TEXTS = {"sst2": "SST-2", "imdb": "IMDB", "snli": "SNLI"}
_OTHERS = ("zero-shot", "entities", "answers")
_PEERS = {"FeatureAblation": FeatureAblation, "IntegratedGradients": IntegratedGradients}
_N_TIMED = 3
# For a language model: how many prompts are scored, and how many distractor paragraphs each has.
_PROMPTS = {"xquad": (30, 1), "xquad-long": (6, 7)}


def _explainer(model: Any, row: str) -> Any:
    return partial(explain, model, queries=ROWS[row], show_progress=False)


def measure_texts(task: texts.Task, run: Run) -> dict[str, Any]:
    """Score the texts of a task. The default gets as many as Lime did."""
    chosen = task.texts[: task.peers["Lime"] if run.row == USUAL else None]
    score, targets = _explainer(task.given, run.row), task.targets[: len(chosen)]
    explanations, row = timed_beside_p(score, task.given, chosen, targets)
    return row | task.measure(explanations)


def measure_other(name: str, run: Run) -> dict[str, Any]:
    """Score another kind of text model. A peer is only timed, since its scores are recorded."""
    task = text_models.TASKS[name][0]()
    task.predict(task.tested[:1])  # A first call is slower.
    if run.row in _PEERS:
        timed = task.tested[:_N_TIMED]
        found = compare(task.model, timed, [_PEERS[run.row]], metrics=(), show_progress=False)
        seconds = found.cost(run.row)["seconds"] * len(timed)
        return {"time_in_p": round(seconds / cpu_timed(task.predict, timed)[1], 1)}
    parts = [task.tested[i : i + 10] for i in range(0, len(task.tested), 10)]
    explanations, row = beside_p(_explainer(task.model, run.row), task.predict, parts)
    return row | faithfulness(task.model, task.tested, explanations, metrics=text_models.MEAN)


def measure_images(run: Run) -> dict[str, Any]:
    """Score the pictures of the benchmark ``images/vit``, in float32."""
    task = tensors.VIT
    given = pipeline("image-classification", task.model)
    model = ImageClassifier(given, removal=task.removal).requires_grad_(False)
    pictures = np.random.default_rng(0).permutation(data.imagenette("test"))[: task.n_tested]
    model((pixels := model.encode(pictures))[:1])  # A first call is slower.
    parts = pixels.split(tensors.BATCH_SIZE)
    explanations, row = beside_p(_explainer(model, run.row), torch.no_grad()(model), parts)
    scores = torch.tensor([x.scores for x in explanations])[:, model.feature_mask(pixels)[0]]
    areas = {x: area(model, pixels, scores.expand_as(pixels)) for x, area in tensors.AREAS.items()}
    return row | {name: [round(x, 3) for x in values.tolist()] for name, values in areas.items()}


def measure_answers(count: int, n_others: int, run: Run) -> dict[str, Any]:
    """Score the sentences behind a language model's answers."""
    plain = language.load(language.SMOLLM)
    remembering = language.Remembering(plain.model, plain.tokenizer)
    answered = remembering.answer(prompts("xquad", run.split, count, n_others))

    def score(part: list[Prompt]) -> list[torch.Tensor]:
        if run.row == "Lasso":
            return language_peers.lasso(plain, part)
        return [torch.tensor(x.scores) for x in _explainer(plain, run.row)(part)]

    score([Prompt("A first call is slow. It loads.", "Why?", "Loading.")])
    parts = [answered] if run.row == "Lasso" else [answered[i : i + 6] for i in range(0, count, 6)]
    scores, row = beside_p(score, partial(language.predict_plainly, plain), parts)
    return row | language.quality(remembering, answered, scores)


BENCHMARKS = {
    **{
        f"no-fit/{name}": Benchmark([GRADIENT, FEW, USUAL], partial(measure_texts, texts.TASKS[x]))
        for name, x in _TEXTS.items()
    },
    **{
        f"no-fit/{x}": Benchmark([GRADIENT, SOME, "FeatureAblation"], partial(measure_other, x))
        for x in _OTHERS
    },
    "no-fit/vit": Benchmark([GRADIENT, SOME], measure_images),
    **{
        f"no-fit/{name}": Benchmark(
            [GRADIENT, USUAL if name == "xquad" else "Lasso"],
            partial(measure_answers, *sizes),
            splits=BOTH_SPLITS,
        )
        for name, sizes in _PROMPTS.items()
    },
}


def _ours(name: str) -> dict[str, dict]:
    return {x: row for x, row in read_rows(f"no-fit/{name}").items() if x in ROWS}


def _compared(corner: str, rows: dict[str, dict], reference: str, keys: dict[str, str]) -> str:
    """Build a table on the inputs that all rows have, with differences from ``reference``."""
    size = min(len(row[key]) for row in rows.values() for key in keys)
    cut = {x: row | {key: row[key][:size] for key in keys} for x, row in rows.items()}
    columns = (
        {title: mean(key), f"Difference from {reference}": difference(key, cut[reference])}
        for key, title in keys.items()
    )
    named = {f"**{x}**" if x in ROWS else x: row for x, row in cut.items()}
    return table(f"{corner}, {size} inputs", named, *columns, {"Time (P)": time_in_p})


def _texts_table(name: str) -> str:
    peers, ours = read_rows(f"texts/{name}"), _ours(name)
    lime = "Lime, 1,000 samples" if name == "imdb" else "Lime"
    cheap = {x: (peers | ours)[x] for x in ("AttnLRP", "CP-LRP", DEFAULT, GRADIENT, FEW)}
    slow = {lime: peers[lime], USUAL: ours[USUAL]}
    return "\n".join(
        _compared(_TEXTS[name], rows, reference, texts.MEASURES)
        for rows, reference in ((cheap, "AttnLRP"), (slow, lime))
    )


def _others_table() -> str:
    def line(name: str) -> dict[str, Any]:
        peers, own = read_rows(f"text-models/{name}"), read_rows(f"no-fit/{name}")
        values = {
            x: row["comprehensiveness"] for x, row in (peers | _ours(name)).items() if x != "Time"
        }
        return values | {
            "ours": own[SOME]["time_in_p"],
            "theirs": own["FeatureAblation"]["time_in_p"],
        }

    def lead(peer: str, row: dict) -> str:
        return difference("x", {"x": row[peer]}, "+z.3f")({"x": row[SOME]})

    columns = {
        DEFAULT: mean(DEFAULT, ".3f"),
        GRADIENT: mean(GRADIENT, ".3f"),
        f"**{SOME}**": mean(SOME, ".3f"),
        **{f"Difference from {x}": partial(lead, x) for x in (*_PEERS, DEFAULT)},
        "Time (P)": "{ours:.0f}",
        "FeatureAblation's time (P)": "{theirs:.0f}",
    }
    return table(
        "Comprehensiveness ↑", {text_models.TASKS[x][1]: line(x) for x in _OTHERS}, columns
    )


def _images_table() -> str:
    areas = {"deletion": "Deletion area ↓", "insertion": "Insertion area ↑"}
    peers, occlusion = read_rows("images/vit"), "Occlusion, 64 pixels"
    rows = {x: peers[x] for x in (occlusion, DEFAULT)} | _ours("vit")
    return _compared("ViT", rows, occlusion, areas)


def _answers_table() -> str:
    peers, keys = read_rows("language/xquad"), {"lds": "LDS ↑", "drop": "Top sentence's drop ↑"}
    short = {x: peers[x] for x in ("Lasso", "Leave one out", DEFAULT)} | _ours("xquad")
    both = (("One distractor", short), ("Seven distractors", read_rows("no-fit/xquad-long")))
    return "\n".join(_compared(corner, rows, "Lasso", keys) for corner, rows in both)


TABLES = {
    **{f"no-fit-{name}": partial(_texts_table, name) for name in _TEXTS},
    "no-fit-others": _others_table,
    "no-fit-vit": _images_table,
    "no-fit-answers": _answers_table,
}
