"""Compare FastAblation with its peers on sentences, reviews, news and pairs.

On SST-2, also compare this package's methods with each other.
"""

import json
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from captum.attr import FeatureAblation, IntegratedGradients, KernelShap, Lime
from tqdm.auto import tqdm
from transformers import AutoTokenizer

import captum_amortized
from benchmarks import data
from benchmarks.caching import Cache, digest, model_key, remember_answers
from benchmarks.classifiers import (
    SENTIMENT_MODEL,
    faithfulness,
    has_bfloat16,
    load_classifier,
    predict_plainly,
    sentences,
    text_batches,
    timed_beside_p,
    topic_model,
)
from benchmarks.lrp import relevance
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_rows
from benchmarks.tables import (
    DEFAULT,
    Cell,
    difference,
    mean,
    measured_with,
    ours_in_bold,
    table,
    time_in_p,
)
from benchmarks.timing import cpu_timed, in_fresh_process, peak_gb
from captum_amortized import Explanation, FastAblation, TextClassifier, compare

MEASURES = {
    "mean_comprehensiveness": "Comprehensiveness ↑",
    "mean_sufficiency": "Sufficiency ↓",
    "lds": "LDS ↑",
}

_REVIEW_TOKENS = 256


@dataclass
class Task:
    """A model, the texts to fit on, and the texts to score.

    Attributes:
        name: Its name in the group ``texts``.
        model: Returns the model's name or folder.
        training: Returns the texts to fit on.
        sample: Returns the texts to score, in random order. A slow method gets only the first ones.
        peers: How many texts each peer is scored on.
        n_timed: On how many texts a slow method is timed.
        dtype: The precision in which the model is given to every method, and P is measured. On a
            processor without bfloat16, it is float32.
        allows_bfloat16: Whether ``bulk_dtype`` is bfloat16 where the processor has it.
        max_length: The most tokens to read.
    """

    name: str
    model: Callable[[], Any]
    training: Callable[[], list]
    sample: Callable[[], list]
    peers: dict[str, int]
    n_timed: int
    dtype: torch.dtype = torch.float32
    allows_bfloat16: bool = True
    max_length: int | None = None

    @property
    def bulk_dtype(self) -> torch.dtype:
        """The precision of the measures' queries, and of slow methods' untimed ones."""
        return torch.bfloat16 if self.allows_bfloat16 and has_bfloat16() else torch.float32

    @cached_property
    def texts(self) -> list[Any]:
        """The texts to score."""
        return self.sample()

    @cached_property
    def given(self) -> TextClassifier:
        """The classifier as a user would load it."""
        is_native = self.dtype == torch.float32 or has_bfloat16()
        dtype = self.dtype if is_native else torch.float32
        return load_classifier(self.model(), self.max_length, dtype)

    @cached_property
    def bulk(self) -> TextClassifier:
        """The classifier in ``bulk_dtype``."""
        if self.bulk_dtype == self.dtype:
            return self.given
        return load_classifier(self.model(), self.max_length, self.bulk_dtype)

    @cached_property
    def remembering(self) -> TextClassifier:
        """The classifier in ``bulk_dtype``, which answers a repeated query from the cache."""
        own = load_classifier(self.model(), self.max_length, self.bulk_dtype)
        return TextClassifier(remember_answers(own.model), own.tokenizer, max_length=own.max_length)

    @cached_property
    def random(self) -> list[Explanation]:
        """Random explanations. Their targets are the classes that every method explains."""
        found = compare(self.remembering, self.texts, ["random"], metrics=(), show_progress=False)
        return found.explanations("Random")

    @property
    def targets(self) -> list[int]:
        """The predicted classes."""
        return [x.target for x in self.random]

    def p_near(self, text: Any) -> float:
        """Measure P, in seconds of CPU time, on the batch that holds one of the texts."""
        row = self.texts.index(text)
        rows = next(x for x in text_batches(self.given, self.texts) if row in x)
        return _p_seconds(self.given, [self.texts[i] for i in rows])

    def measure(self, explanations: list[Explanation]) -> dict[str, list]:
        """Return ``compare``'s default metrics for explanations of the first texts."""
        return faithfulness(self.remembering, self.texts[: len(explanations)], explanations)

    @property
    def folder(self) -> Path:
        """Where the last default fit is saved."""
        return data.CACHE / f"explainer-{self.name}"


def _p_seconds(classifier: TextClassifier, texts: list[Any]) -> float:
    return cpu_timed(predict_plainly, classifier, texts)[1] / len(texts)


def _column(name: str, split: str) -> list[str]:
    return list(data.table(name, split)["text"])


def _long_reviews() -> list[str]:
    """Return random test reviews that fill half of the limit or more, cut where the model stops."""
    tokenizer, texts = AutoTokenizer.from_pretrained(SENTIMENT_MODEL), _column("imdb", "test")
    random.Random(0).shuffle(texts)
    options = {"truncation": True, "max_length": _REVIEW_TOKENS, "return_offsets_mapping": True}
    spans = ((text, tokenizer(text, **options)["offset_mapping"]) for text in texts)
    return list(islice((x[: s[-2][1]] for x, s in spans if len(s) > _REVIEW_TOKENS // 2), 40))


_CHEAP = ("Random", "InputXGradient", "AttnLRP", "CP-LRP")
_INTEGRATED = ("Integrated gradients, pad", "Integrated gradients, mask")
_ALL = (*_CHEAP, "Integrated gradients, mask", "FeatureAblation", "Lime")
SST2 = Task(
    "sst2",
    lambda: SENTIMENT_MODEL,
    partial(data.sst2, "train"),
    partial(sentences, "test"),
    dict.fromkeys((*_CHEAP, "FeatureAblation", "Lime"), 200)
    | dict.fromkeys((*_INTEGRATED, "KernelShap"), 50),
    n_timed=4,
)
#: Each task under its title.
TASKS = {
    "SST-2": SST2,
    "IMDB": Task(
        "imdb",
        lambda: SENTIMENT_MODEL,
        partial(_column, "imdb", "train"),
        _long_reviews,
        dict.fromkeys(_CHEAP, 40) | dict.fromkeys(("Lime", "Lime, 1,000 samples"), 20),
        n_timed=4,
        dtype=torch.bfloat16,
        max_length=_REVIEW_TOKENS,
    ),
    "AG News": Task(
        "ag-news",
        topic_model,
        partial(_column, "ag_news", "train"),
        lambda: random.Random(0).sample(_column("ag_news", "test"), 100),
        dict.fromkeys(_ALL, 100),
        n_timed=10,
        allows_bfloat16=False,
    ),
    "SNLI": Task(
        "snli",
        lambda: "cross-encoder/nli-MiniLM2-L6-H768",
        partial(data.snli, "train"),
        lambda: random.Random(0).sample(data.snli("test"), 50),
        dict.fromkeys(_ALL, 50),
        n_timed=2,
    ),
}


@dataclass(frozen=True)
class Slow:
    """A method that queries the model many times for each text.

    Attributes:
        method: A Captum class.
        keywords: Its settings.
        removal: What stands for a removed word, and so the baseline of a gradient method.
    """

    method: type
    keywords: dict[str, Any] = field(default_factory=dict)
    removal: str = "delete"

    def run(
        self,
        classifier: TextClassifier,
        texts: list[Any],
        targets: list[int],
        measure_p: Callable[[Any], float] | None = None,
    ) -> list[dict]:
        """Return each text's scores and CPU seconds, from the cache if they are there.

        With ``measure_p``, P is also measured just before and after each text.
        """
        model = (model_key(classifier.model), classifier.max_length, classifier.granularity)
        cached = Cache(self.method.__name__, self.keywords, self.removal, model, version("captum"))
        own = TextClassifier(
            classifier.model,
            classifier.tokenizer,
            classifier.granularity,
            self.removal,
            classifier.max_length,
        )
        keys = list(map(digest, texts, targets))
        for key, text, target in zip(tqdm(keys, leave=False), texts, targets, strict=True):
            if measure_p and "p" not in cached.get(key, ()):
                before, found = measure_p(text), self._explain(own, text, target)
                cached.add({key: found | {"p": (before + measure_p(text)) / 2}})
            elif key not in cached:
                cached.add({key: self._explain(own, text, target)})
        return [cached[key] for key in keys]

    def _explain(self, classifier: TextClassifier, text: Any, target: int) -> dict[str, Any]:
        seed = zlib.crc32("".join(text).encode())
        options = {"metrics": (), "target": target, "seeds": [seed], "show_progress": False}
        run = partial(compare, classifier, [text], **options)
        overhead = cpu_timed(run, ["random"])[1]  # The time of compare's own queries.
        found, seconds = cpu_timed(run, {"": (self.method, self.keywords)})
        return {"scores": found.explanations("")[0].scores, "seconds": seconds - overhead}


SLOW = {
    "Integrated gradients, pad": Slow(IntegratedGradients, {"n_steps": 50}, "pad"),
    "Integrated gradients, mask": Slow(IntegratedGradients, {"n_steps": 50}, "mask"),
    "FeatureAblation": Slow(FeatureAblation),
    "KernelShap": Slow(KernelShap, {"n_samples": 200}),
    "Lime": Slow(Lime, {"n_samples": 200}),
    "Lime, 1,000 samples": Slow(Lime, {"n_samples": 1000}),
}
#: The methods of one backward pass, each with its rules of LRP.
ONE_BACKWARD = {"InputXGradient": None, "AttnLRP": "AttnLRP", "CP-LRP": "CP-LRP"}


def measure_peer(name: str, task: Task) -> dict[str, Any]:
    """Return a peer's row: its time in P, and its metrics for each text."""
    blanks = task.random[: task.peers[name]]
    texts, targets = task.texts[: len(blanks)], task.targets[: len(blanks)]
    if name == "Random":
        return {"time_in_p": 0} | task.measure(blanks)
    if name in ONE_BACKWARD:
        explain = partial(relevance, task.given, rules=ONE_BACKWARD[name])
        scores, row = timed_beside_p(explain, task.given, texts, targets)
    else:
        timed = _spread_over_lengths(texts, task.n_timed)
        runs = SLOW[name].run(
            task.given, timed, [targets[texts.index(x)] for x in timed], task.p_near
        )
        seconds, p = (sum(run[key] for run in runs) for key in ("seconds", "p"))
        row = {"time_in_p": round(seconds / p, 1)}
        scores = [x["scores"] for x in SLOW[name].run(task.bulk, texts, targets)]
    explanations = [replace(x, scores=tuple(s)) for x, s in zip(blanks, scores, strict=True)]
    return row | task.measure(explanations)


def _spread_over_lengths(texts: list[Any], count: int) -> list[Any]:
    """Return ``count`` texts, evenly spaced by length, on which to time a slow method."""
    ordered = sorted(texts, key=lambda text: len("".join(text)))
    return [ordered[int((i + 0.5) * len(texts) / count)] for i in range(count)]


def _fit(title: str) -> None:
    """Fit FastAblation with its default settings, and save it with the cost of the fit."""
    task = TASKS[title]
    explainer, before = FastAblation(task.given), _p_seconds(task.given, task.texts)
    spent, peak = cpu_timed(explainer.fit, task.training())[1], peak_gb()
    cost = {
        "seconds": round(spent),
        "time_in_p": round(2 * spent / (before + _p_seconds(task.given, task.texts))),
        "queries": explainer.report.queries,
        "precision": explainer.report.precision,
        "sentences": explainer.report.n_trained,
        "peak_gb": peak,
    }
    explainer.save_pretrained(task.folder)
    task.folder.with_suffix(".json").write_text(json.dumps(cost))


def last_fit(title: str) -> FastAblation:
    """Load a task's last default fit. If there is none, fit first."""
    if not TASKS[title].folder.exists():
        in_fresh_process(_fit, title)
    return FastAblation.from_pretrained(TASKS[title].folder, TASKS[title].given)


def _measure(title: str, run: Run) -> dict[str, Any]:
    """Return any row of a task. FastAblation's row fits anew."""
    task = TASKS[title]
    if run.row != DEFAULT:
        return measure_peer(run.row, task)
    in_fresh_process(_fit, title)
    explain = last_fit(title).explain
    explanations, row = timed_beside_p(explain, task.given, task.texts)
    for index, target in enumerate(task.targets):
        if explanations[index].target != target:  # Rounding can change a narrow decision.
            [explanations[index]] = explain([task.texts[index]], target)
    cost = json.loads(task.folder.with_suffix(".json").read_text())
    return row | {"fit": cost} | task.measure(explanations)


_NAMES = (
    *("L2X", "VIBI", "MEED", "INVASE", "REALX", "CXPlain", "RNP", "ThreePlayer", "HardKuma"),
    *("A2R", "SEAT", "AIM", "FastSHAP", "FastAblation"),
)
METHODS = {name: getattr(captum_amortized, name) for name in _NAMES} | {
    "Distilled Lime": partial(captum_amortized.Distilled, teacher=Lime)
}
THROUGH_MODEL = {
    f"{name} through the model": partial(METHODS[name], through_model=True)
    for name in ("L2X", "VIBI", "MEED")
}
METHODS |= THROUGH_MODEL
_MAX_QUERIES, _N_SENTENCES = 1000, 100


@cache
def _first_sentences(split: str) -> Task:
    return replace(SST2, sample=lambda: sentences(split)[:_N_SENTENCES])


def _measure_method(limit: int | None, run: Run) -> dict[str, Any]:
    """Fit one of ``METHODS``. The fits share the model's answers, so they are not timed."""
    task = _first_sentences(run.split)
    model = task.bulk if run.row in (DEFAULT, *THROUGH_MODEL) else task.remembering  # No gradients.
    explainer = METHODS[run.row](model).fit(task.training()[:limit], max_queries=limit)
    return {"queries": explainer.report.queries} | task.measure(explainer.explain(task.texts))


BENCHMARKS = {
    f"texts/{task.name}": Benchmark([*task.peers, DEFAULT], partial(_measure, title))
    for title, task in TASKS.items()
} | {
    f"methods/{name}-budget": Benchmark(rows, partial(_measure_method, limit), splits=BOTH_SPLITS)
    for name, rows, limit in [("small", METHODS, _MAX_QUERIES), ("default", ["HardKuma"], None)]
}

_MEANS = {title: mean(key) for key, title in MEASURES.items()}


def complete_rows(name: str) -> dict[str, dict]:
    """Return the rows that were scored on all of a task's texts, the peers first."""
    rows = read_rows(name)
    complete = [item for item in rows.items() if len(item[1]["lds"]) == len(rows[DEFAULT]["lds"])]
    return dict(sorted(complete, key=lambda item: (item[0] == DEFAULT, item[1]["time_in_p"])))


def _with_differences(default: dict) -> list[dict[str, Cell]]:
    return [{title: mean(x), "Difference": difference(x, default)} for x, title in MEASURES.items()]


def _measures_table(rows: dict[str, dict], *further: dict[str, Cell]) -> str:
    corner = f"Method, on {len(rows[DEFAULT]['lds'])} texts"
    return table(corner, ours_in_bold(rows), *_with_differences(rows[DEFAULT]), *further)


def _task_table(name: str) -> str:
    return _measures_table(complete_rows(name), {"Time (P)": time_in_p}) + measured_with(name)


def _slow_table(name: str) -> str:
    """Build the table of the methods that were scored on only the first texts."""
    complete = complete_rows(name)
    rows = {method: row for method, row in read_rows(name).items() if method not in complete}
    rows[DEFAULT] = complete[DEFAULT]
    size = min(len(row["lds"]) for row in rows.values())
    return _measures_table(
        {x: {key: row[key][:size] for key in MEASURES} for x, row in rows.items()}
    )


def _headline_table() -> str:
    rows = complete_rows("texts/sst2")
    best = max(ONE_BACKWARD, key=lambda name: np.mean(rows[name]["mean_comprehensiveness"]))
    shown = {name: row for name, row in rows.items() if name == best or name not in ONE_BACKWARD}
    shown = ours_in_bold(shown) | {f"**{x}**": row for x, row in read_rows("no-fit/sst2").items()}
    times = {
        "Time per text": time_in_p,
        "Time of the fit": lambda x: f"{round(x['fit']['time_in_p'], -2):,}" if "fit" in x else "",
    }
    return table("Method", shown, _MEANS, times)


def _fits_table() -> str:
    rows = {title: read_rows(f"texts/{task.name}")[DEFAULT] for title, task in TASKS.items()}
    columns = {
        "Training texts": "{fit[sentences]:,}",
        "Queries": "{fit[queries]:,}",
        "Time (P)": "{fit[time_in_p]:,}",
        "CPU seconds": "{fit[seconds]:,}",
        "Peak memory (GB)": "{fit[peak_gb]:.1f}",
        "Comprehensiveness ↑": mean("comprehensiveness"),
    }
    return table("Task", rows, columns)


def _methods_table() -> str:
    rows = read_rows("methods/small-budget")
    ranked = sorted(rows.items(), key=lambda item: -np.mean(item[1]["mean_comprehensiveness"]))
    return table("Method", ranked, *_with_differences(rows[DEFAULT]))


def _default_budget_table() -> str:
    columns = {"Queries": "{queries:,}", "Comprehensiveness, top 20% ↑": mean("comprehensiveness")}
    return table("Method", read_rows("methods/default-budget"), columns, _MEANS)


TABLES = {
    "sst2_test": partial(_task_table, "texts/sst2"),
    "imdb_256": partial(_task_table, "texts/imdb"),
    "ag_news": partial(_task_table, "texts/ag-news"),
    "snli": partial(_task_table, "texts/snli"),
    "sst2_test-slow": partial(_slow_table, "texts/sst2"),
    "imdb_256-slow": partial(_slow_table, "texts/imdb"),
    "sst2-headline": _headline_table,
    "sst2-choice": _methods_table,
    "sst2-default-budgets": _default_budget_table,
    "text-fits": _fits_table,
}
