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
from benchmarks.measuring import machine, read_results, seconds, write_results
from benchmarks.peers import PEERS, cached_explanations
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
    compare,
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
METRICS = (
    metrics.post_hoc_accuracy,
    metrics.sufficiency,
    metrics.comprehensiveness,
    metrics.unselected_accuracy,
)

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
    classifier: TextClassifier, texts: list[str], time_each: Callable[[], float], rounds: int = 1
) -> dict[str, float]:
    """A method's seconds per text, taking turns with the measurement of P."""
    plain = partial(predict_plainly, classifier, texts)
    p_times, times = [seconds(plain) / len(texts)], []
    for _ in range(rounds):
        times.append(time_each())
        p_times.append(seconds(plain) / len(texts))
    p, own = statistics.median(p_times), statistics.median(times)
    return {"p_ms": round(1000 * p, 2), "time_in_p": round(own / p, 3)}


def faithfulness(classifier: TextClassifier, texts: list[str], entry: Any) -> dict[str, list]:
    """Each metric for each text, at the top 20% of its words."""
    found = _compared(classifier, texts, entry, METRICS)
    return {name: found.values("", name)[0].round(3).tolist() for name in found.metrics}


def _compared(classifier: TextClassifier, texts: list[str], entry: Any, chosen: Any = ()) -> Any:
    training = data.sst2("train")[:_N_FOR_WORD_LIST]
    return compare(classifier, texts, {"": entry}, training=training, metrics=chosen)


def measure_row(name: str, split: str) -> dict[str, Any]:
    """One method's quality and cost."""
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).requires_grad_(False)
    classifier = TextClassifier(model, AutoTokenizer.from_pretrained(MODEL))
    texts = random.Random(0).sample(data.sst2(split), N_SENTENCES)
    predict_plainly(classifier, texts[:_BATCH_SIZE])
    if name not in OURS:
        is_slow = name not in ("Random", WORD_LIST, "InputXGradient")
        step, entry = _SLOW_PEERS_TIMED_ON_EVERY if is_slow else 1, PEERS.get(name, "word list")
        timed = partial(_compared, classifier, sorted(texts, key=len)[step // 2 :: step], entry)
        row = time_beside_p(classifier, texts, lambda: timed().cost("")["seconds"])
        entry = cached_explanations(name, classifier, texts) if name in PEERS else entry
        return row | faithfulness(classifier, texts, entry)

    explainer = OURS[name](classifier).fit(data.sst2("train"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    explain = partial(explainer.explain, texts)
    row = time_beside_p(classifier, texts, lambda: seconds(explain) / len(texts), _TIMING_ROUNDS)
    report = explainer.report
    fit = {
        "seconds": round(report.seconds),
        "time_in_p": round(1000 * report.seconds / row["p_ms"]),
        "queries": report.queries,
        "sentences": report.n_trained,
        "peak_gb": round(peak / 1e9, 2),
    }
    return row | {"fit": fit} | faithfulness(classifier, texts, explain())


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
