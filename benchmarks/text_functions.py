"""Measure the default explainer on scikit-learn text pipelines, beside the ``lime`` package."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from captum.attr import FeatureAblation
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

from benchmarks import data
from benchmarks.classifiers import faithfulness
from benchmarks.results import Benchmark, Run, read_rows
from benchmarks.tables import (
    DEFAULT,
    difference,
    interval,
    mean,
    measured_with,
    ours_in_bold,
    table,
)
from benchmarks.timing import cpu_timed
from captum_amortized import Explanation, FastAblation, TextFunction, compare

#: For each data set, how many test texts are explained.
TASKS = {"banking77": 200, "imdb": 100}
_FLOOR = 1e-7


class CountingPipeline:
    """A pipeline's ``predict_proba``, with a count of the strings that it has been given."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.n_strings = pipeline, 0

    def __call__(self, texts: list[str]) -> np.ndarray:
        self.n_strings += len(texts)
        return self.pipeline.predict_proba(texts)


def captum_explanations(
    method: Any, model: CountingPipeline, texts: list[str]
) -> list[Explanation]:
    """Explain the texts with one of Captum's methods, or with a control."""
    found = compare(TextFunction(model), texts, [method], metrics=[], show_progress=False)
    return found.explanations(found.methods[0])


def lime_explanations(model: CountingPipeline, texts: list[str]) -> list[Explanation]:
    """Explain the predicted class's log-odds with ``lime``, on the words that the others rank.

    It has its default 5,000 samples and bag-of-words removal, and weighs every word.
    """
    from lime.lime_text import LimeTextExplainer

    def words(text: str) -> list[str]:
        return list(TextFunction(model).encode([text]).features(0))

    def log_odds(strings: list[str]) -> np.ndarray:
        probabilities = model(strings).clip(_FLOOR, 1 - _FLOOR)
        return np.log(probabilities / (1 - probabilities))

    lime = LimeTextExplainer(split_expression=words, feature_selection="none", random_state=0)
    explanations = []
    for text, target in zip(texts, model(texts).argmax(axis=1).tolist(), strict=True):
        weights = dict(lime.explain_instance(text, log_odds, labels=[target]).as_list(target))
        features = tuple(words(text))
        scores = tuple(float(weights.get(word, 0)) for word in features)
        explanations.append(Explanation(features=features, scores=scores))
    return explanations


PEERS = {
    "Random": partial(captum_explanations, "random"),
    "FeatureAblation": partial(captum_explanations, FeatureAblation),
    "lime": lime_explanations,
}


def with_cost(model: CountingPipeline, call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """Return a call's result, with its processor time and the strings that it sent."""
    before, (result, seconds) = model.n_strings, cpu_timed(call)
    return result, {"seconds": seconds, "strings": model.n_strings - before}


def measure(task: str, run: Run) -> dict[str, Any]:
    """Train the task's pipeline, explain its test texts with one method, and score the result."""
    train = data.table(task, "train").sort_values("text")
    texts = random.Random(0).sample(sorted(data.table(task, "test")["text"]), TASKS[task])
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10, max_iter=1000))
    model, row = CountingPipeline(pipeline.fit(train["text"], train["label"])), {}
    if run.row == DEFAULT:
        fit = partial(FastAblation(model).fit, train["text"], show_progress=False)
        explainer, row["fit"] = with_cost(model, fit)
    explain = explainer.explain if run.row == DEFAULT else partial(PEERS[run.row], model)
    explanations, cost = with_cost(model, partial(explain, texts))
    found = faithfulness(pipeline, texts, explanations)
    row |= {metric: found[metric] for metric in ("comprehensiveness", "sufficiency")}
    return row | {key: total / len(texts) for key, total in cost.items()}


def _table(name: str) -> str:
    rows = read_rows(name)
    ours, ablation = rows[DEFAULT], rows["FeatureAblation"]
    columns = {
        "Comprehensiveness ↑": interval("comprehensiveness"),
        "Difference from FeatureAblation": difference("comprehensiveness", ablation, "+.2f"),
        "Sufficiency ↓": mean("sufficiency"),
        "Strings sent per text": "{strings:,.0f}",
        "Time per text (ms)": mean("seconds", ",.1f", 1000),
    }
    share = np.mean(ours["comprehensiveness"]) / np.mean(ablation["comprehensiveness"])
    summary = (
        f"\n{DEFAULT} reaches {share:.0%} of FeatureAblation's comprehensiveness, after a fit that "
        f"sent {ours['fit']['strings']:,} strings and took {ours['fit']['seconds']:.0f} s."
    )
    return table("Method", ours_in_bold(rows), columns) + summary + measured_with(name)


BENCHMARKS = {f"tfidf/{x}": Benchmark([*PEERS, DEFAULT], partial(measure, x)) for x in TASKS}
TABLES = {f"tfidf_{x}": partial(_table, f"tfidf/{x}") for x in TASKS}
