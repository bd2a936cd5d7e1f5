"""The SST-2 protocol: this package's explainers beside Captum's, on DistilBERT.

Each row runs in a fresh process, which measures P for itself and has its own peak memory.
"""

import argparse
import random
import resource
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from captum.attr import Lime
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import data
from benchmarks.measuring import machine, read_results, seconds, unselected_accuracy, write_results
from benchmarks.peers import PEERS, cached_scores
from benchmarks.word_list import fit_word_list
from captum_amortized import (
    A2R,
    AIM,
    INVASE,
    L2X,
    MEED,
    REALX,
    RNP,
    SEAT,
    VIBI,
    CXPlain,
    Distilled,
    FastSHAP,
    HardKuma,
    TextClassifier,
    ThreePlayer,
    metrics,
)

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OURS = {
    **{method.__name__: method for method in (L2X, VIBI, MEED, INVASE, REALX, CXPlain)},
    **{method.__name__: method for method in (RNP, ThreePlayer, HardKuma, A2R, SEAT)},
    "Distilled Lime": partial(Distilled, teacher=Lime),
    "AIM": AIM,
    "FastSHAP": FastSHAP,
}
WORD_LIST = "Word list"
ROWS = ["Random", WORD_LIST, *list(PEERS)[1:], *OURS]
N_SENTENCES = 200
METRICS = (metrics.post_hoc_accuracy, metrics.sufficiency, metrics.comprehensiveness)

_BATCH_SIZE = 32
_TIMING_ROUNDS = 5
_N_FOR_WORD_LIST = 3000
_SLOW_PEERS_TIMED_ON_EVERY = 10


@torch.inference_mode()
def predict_plainly(classifier: TextClassifier, texts: list[str]) -> None:
    """What P measures: transformers alone, tokenizing included, in batches sorted by length."""
    tokenizer = classifier.tokenizer
    encoded = sorted(tokenizer(texts)["input_ids"], key=len)
    for start in range(0, len(encoded), _BATCH_SIZE):
        batch = {"input_ids": encoded[start : start + _BATCH_SIZE]}
        classifier.model(**tokenizer.pad(batch, return_tensors="pt"))


def time_beside_p(
    classifier: TextClassifier, texts: list[str], call: Callable[[], object], n: int, rounds: int
) -> dict[str, float]:
    """The time per text of a call on ``n`` texts, taking turns with the measurement of P."""
    plain = partial(predict_plainly, classifier, texts)
    p_times, times = [seconds(plain) / len(texts)], []
    for _ in range(rounds):
        times.append(seconds(call) / n)
        p_times.append(seconds(plain) / len(texts))
    p, own = statistics.median(p_times), statistics.median(times)
    return {"p_ms": round(1000 * p, 2), "time_in_p": round(own / p, 3)}


def faithfulness(
    classifier: TextClassifier, texts: list[str], scores: list[Any]
) -> dict[str, list[float]]:
    """Each metric for each text, at the top 20% of its words."""
    batch = classifier.encode(texts)
    rows = zip(scores, batch.feature_mask, strict=True)
    attributions = torch.stack([torch.tensor([0.0, *words])[groups] for words, groups in rows])
    context = {
        "baselines": batch.baselines,
        "feature_mask": batch.feature_mask,
        "additional_forward_args": batch.additional_forward_args,
    }
    values = (
        metric(classifier, batch.input_ids, attributions, k=0.2, **context) for metric in METRICS
    )
    results = {metric.__name__: found for metric, found in zip(METRICS, values, strict=True)}
    results["unselected_accuracy"] = unselected_accuracy(
        classifier, batch.input_ids, attributions, k=0.2, **context
    )
    return {name: [round(x, 3) for x in found.tolist()] for name, found in results.items()}


def measure_row(name: str, split: str) -> dict[str, Any]:
    """One method's quality and cost."""
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).requires_grad_(False)
    classifier = TextClassifier(model, AutoTokenizer.from_pretrained(MODEL))
    texts = random.Random(0).sample(data.sst2(split), N_SENTENCES)
    predict_plainly(classifier, texts[:_BATCH_SIZE])
    if name == WORD_LIST:
        rank = fit_word_list(classifier, data.sst2("train")[:_N_FOR_WORD_LIST])
        row = time_beside_p(classifier, texts, partial(rank, texts), len(texts), 1)
        return row | faithfulness(classifier, texts, rank(texts))
    if name in PEERS:
        scores = cached_scores(name, classifier, texts)
        step = 1 if name in ("Random", "InputXGradient") else _SLOW_PEERS_TIMED_ON_EVERY
        timed = sorted(texts, key=len)[step // 2 :: step]
        row = time_beside_p(
            classifier, texts, partial(PEERS[name], classifier, timed), len(timed), 1
        )
        return row | faithfulness(classifier, texts, scores)

    explainer = OURS[name](classifier).fit(data.sst2("train"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    row = time_beside_p(
        classifier, texts, partial(explainer.explain, texts), len(texts), _TIMING_ROUNDS
    )
    report = explainer.report
    fit = {
        "seconds": round(report.seconds),
        "time_in_p": round(1000 * report.seconds / row["p_ms"]),
        "queries": report.queries,
        "sentences": report.n_trained,
        "peak_gb": round(peak / 1e9, 2),
    }
    scores = [explanation.scores for explanation in explainer.explain(texts)]
    return row | {"fit": fit} | faithfulness(classifier, texts, scores)


def main() -> None:
    """Measure the rows asked for, and keep the others as they were."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    name = f"sst2_{options.split}"
    for row in options.rows:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            measured = process.submit(measure_row, row, options.split).result()
        results = read_results(name) | {"machine": machine(), row: measured}
        write_results(name, {key: results[key] for key in ("machine", *ROWS) if key in results})
        means = (f"{m.__name__} {statistics.mean(measured[m.__name__]):.3f}" for m in METRICS)
        print(f"{row}: {', '.join(means)}, {measured['time_in_p']} P", flush=True)


if __name__ == "__main__":
    main()
