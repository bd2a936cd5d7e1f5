"""FastAblation's defaults beyond SST-2: long reviews, four classes and pairs of sentences."""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from benchmarks import data
from benchmarks.measuring import record, seconds
from benchmarks.peers import measure_peer
from benchmarks.protocol import (
    SENTIMENT_MODEL,
    faithfulness,
    fit_cost,
    in_fresh_process,
    load_classifier,
    time_beside_p,
)
from benchmarks.topics import topic_model
from captum_amortized import FastAblation, TextClassifier, metrics

OURS = "FastAblation"
_METRICS = {
    "comprehensiveness": metrics.comprehensiveness,
    "comprehensiveness_5": partial(metrics.comprehensiveness, k=0.05),
}
_N_REVIEWS, _N_STORIES, _N_PAIRS = 50, 500, 100
_SHARE_MISMATCHED = 1 / 3


@dataclass(frozen=True)
class Task:
    """A model, the texts to fit on, and those to score at each limit on their tokens."""

    model: Callable[[], Any]
    training: Callable[[], list]
    tested: Callable[[TextClassifier], list]
    peers: tuple[str, ...]
    n_timed: int
    limits: tuple[int, ...] = (512,)


def reviews(split: str) -> list[str]:
    """IMDB's reviews (Maas et al., 2011)."""
    return list(data.table("imdb", split)["text"])


def _long_reviews(classifier: TextClassifier) -> list[str]:
    """Random test reviews that fill more than half of the limit."""
    texts = reviews("test")
    random.Random(0).shuffle(texts)
    lengths = (len(classifier.tokenizer(text, verbose=False)["input_ids"]) for text in texts)
    long = (text for text, n in zip(texts, lengths, strict=True) if n > classifier.max_length // 2)
    return list(islice(long, _N_REVIEWS))


def _stories(split: str) -> list[str]:
    return list(data.table("ag_news", split)["text"])


def _pairs() -> list[tuple[str, str]]:
    """News stories as premises, with their own headlines or another's as hypotheses."""
    rng, pairs = random.Random(0), data.headlines()
    rng.shuffle(pairs)
    return [
        (
            story,
            pairs[i - 1][1] if i and i != _N_PAIRS and rng.random() < _SHARE_MISMATCHED else own,
        )
        for i, (story, own) in enumerate(pairs)
    ]


_GRADIENTS_AND_ABLATION = ("Random", "LayerIntegratedGradients", "FeatureAblation")
TASKS = {
    "imdb": Task(
        lambda: SENTIMENT_MODEL,
        partial(reviews, "train"),
        _long_reviews,
        ("Random", "LayerIntegratedGradients", "KernelShap", "Lime"),
        n_timed=1,
        limits=(256, 512),
    ),
    "ag_news": Task(
        topic_model,
        partial(_stories, "train"),
        lambda _: random.Random(0).sample(_stories("test"), _N_STORIES),
        _GRADIENTS_AND_ABLATION,
        n_timed=50,
    ),
    "nli": Task(
        lambda: "cross-encoder/nli-MiniLM2-L6-H768",
        lambda: _pairs()[_N_PAIRS:],
        lambda _: _pairs()[:_N_PAIRS],
        _GRADIENTS_AND_ABLATION,
        n_timed=5,
    ),
}


def measure(task_name: str, name: str) -> dict[int, dict[str, Any]]:
    """A method's row at each of a task's limits. One fit, at the highest, serves them all."""
    task, rows = TASKS[task_name], {}
    if name == OURS:
        whole = load_classifier(task.model(), max(task.limits))
        explainer = FastAblation(whole).fit(task.training())
        fit = fit_cost(explainer, task.tested(whole))
    for limit in task.limits:
        classifier = load_classifier(task.model(), limit)
        texts = task.tested(classifier)
        if name != OURS:
            rows[limit] = measure_peer(name, classifier, texts, task.n_timed, chosen=_METRICS)
            continue
        row = time_beside_p(classifier, texts, partial(_time_each, explainer, classifier, texts))
        rows[limit] = row | {"fit": fit} | faithfulness(classifier, texts, explainer, _METRICS)
    return rows


def _time_each(explainer: FastAblation, classifier: TextClassifier, texts: list) -> float:
    """The time of ``explain`` for as much of each text as ``classifier`` reads."""
    batch = classifier.encode(texts)
    ends = zip(texts, batch.offsets, batch.truncated, strict=True)
    read = [text[: offsets[-1][1]] if is_cut else text for text, offsets, is_cut in ends]
    return seconds(partial(explainer.explain, read)) / len(texts)


def main() -> None:
    """Measure the rows asked for, and keep the others as they were."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", nargs="+", help="the methods to run; by default all of a task's")
    options = parser.parse_args()
    for task in options.tasks:
        for name in options.rows or (*TASKS[task].peers, OURS):
            for limit, row in in_fresh_process(measure, task, name).items():
                record(f"{task}_{limit}" if len(TASKS[task].limits) > 1 else task, name, row)


if __name__ == "__main__":
    main()
