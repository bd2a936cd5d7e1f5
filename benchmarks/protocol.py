"""Measurements that the text benchmarks share: P, faithfulness, and the cost of a fit."""

import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from multiprocessing import get_context
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.measuring import cpu_timed
from captum_amortized import AmortizedAttribution, TextClassifier, compare
from captum_amortized.core.precision import BFLOAT16, faster_paths

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

_BATCH_SIZE, _BATCHES_PER_PART = 32, 2


def has_bfloat16() -> bool:
    """Return whether the processor has bfloat16. After this call, oneDNN's limits are fixed."""
    return BFLOAT16 in faster_paths(torch.device("cpu"))


def load_classifier(
    name: Any = SENTIMENT_MODEL, max_length: int | None = None, dtype: torch.dtype = torch.float32
) -> TextClassifier:
    """Load a classifier and warm it up. Its weights are frozen, to speed up gradient methods."""
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name)
    classifier = TextClassifier(model.requires_grad_(False), tokenizer, max_length=max_length)
    predict_plainly(classifier, ["A first call is slower than the others."])
    return classifier


def length_batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield rows by rising length, 32 at a time, or fewer long ones, which is faster on a CPU."""
    rows = sorted(range(len(lengths)), key=lengths.__getitem__)
    while rows:
        size = min(max(2048 // lengths[rows[0]], 1), _BATCH_SIZE)
        yield rows[:size]
        del rows[:size]


def text_batches(classifier: TextClassifier, texts: list[Any]) -> list[list[int]]:
    """Return the rows of each batch in which ``predict_plainly`` takes these texts."""
    return list(length_batches(classifier.encode(texts).attention_mask.sum(dim=1).tolist()))


@torch.inference_mode()
def predict_plainly(classifier: TextClassifier, texts: Sequence[Any]) -> None:
    """Tokenize and predict with transformers alone, in batches sorted by length. This defines P."""
    tokenizer = classifier.tokenizer
    encoded = tokenizer(list(texts), truncation=True, max_length=classifier.max_length)
    for rows in length_batches([len(ids) for ids in encoded["input_ids"]]):
        batch = {name: [values[row] for row in rows] for name, values in encoded.items()}
        classifier.model(**tokenizer.pad(batch, return_tensors="pt"))


def p_seconds(classifier: TextClassifier, texts: list[Any]) -> float:
    """Return P on these texts, in seconds of CPU time."""
    return cpu_timed(partial(predict_plainly, classifier, texts))[1] / len(texts)


def timed_beside_p(
    explain: Callable[..., list], classifier: TextClassifier, texts: list[Any], *columns: list
) -> tuple[list, dict[str, float]]:
    """Return ``explain(texts, *columns)``, and P and its CPU time in P.

    The method and the plain prediction alternate on parts of the texts, which cancels changes in
    the machine's speed. A first call of the method is not timed.
    """
    columns, found, own, plain = (texts, *columns), {}, 0.0, 0.0
    explain(*(x[:1] for x in columns))
    batches = text_batches(classifier, texts)
    for start in range(0, len(batches), _BATCHES_PER_PART):
        rows = list(chain(*batches[start : start + _BATCHES_PER_PART]))
        part = [[x[row] for row in rows] for x in columns]
        plain += p_seconds(classifier, part[0]) * len(rows)
        results, spent = cpu_timed(partial(explain, *part))
        found, own = found | dict(zip(rows, results, strict=True)), own + spent
    times = {"p_ms": round(1000 * plain / len(texts), 2), "time_in_p": round(own / plain, 3)}
    return [found[row] for row in range(len(texts))], times


def spread_over_lengths(texts: list[Any], count: int) -> list[Any]:
    """Return ``count`` texts, evenly spaced by length, on which to time a slow method."""
    ordered = sorted(texts, key=lambda text: len("".join(text)))
    return [ordered[int((i + 0.5) * len(texts) / count)] for i in range(count)]


def faithfulness(
    classifier: TextClassifier, texts: list[Any], entry: Any, chosen: Any = None, **keywords: Any
) -> dict[str, list]:
    """Return the values for each text, for ``compare``'s metrics unless others are given."""
    found = compare(classifier, texts, {"": entry}, metrics=chosen, show_progress=False, **keywords)
    return {name: found.values("", name)[0].round(3).tolist() for name in found.metrics}


def timed_fit(explainer: AmortizedAttribution, training: list[Any], texts: list[Any]) -> dict:
    """Fit with default settings, and return the cost. P is measured on ``texts``, twice."""
    before = p_seconds(explainer.forward_func, texts)
    spent, peak = cpu_timed(partial(explainer.fit, training))[1], peak_gb()
    p = (before + p_seconds(explainer.forward_func, texts)) / 2
    return {
        "seconds": round(spent),
        "time_in_p": round(spent / p),
        "queries": explainer.report.queries,
        "precision": explainer.report.precision,
        "sentences": explainer.report.n_trained,
        "peak_gb": peak,
    }


def peak_gb() -> float:
    """Return this process's peak memory so far, in GB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` in a new process, where earlier memory use and caches cannot affect it."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
