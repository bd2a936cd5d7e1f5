"""Compare FastAblation with per-input methods on Imagenette, for a ViT and for ResNet-50."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import pipeline

from benchmarks import data
from benchmarks.areas import AREAS
from benchmarks.measuring import read_rows, record
from benchmarks.vision_peers import BATCH_SIZE, PEERS
from captum_amortized import FastAblation, ImageClassifier

OURS = "FastAblation"


class Task(NamedTuple):
    """A model with its settings, and the peers that are left out for it."""

    model: str
    dtype: torch.dtype
    removal: str
    n_tested: int
    max_queries: int
    skipped: tuple[str, ...]


TASKS = {
    "vit": Task(
        "google/vit-base-patch16-224",
        torch.bfloat16,
        "drop",
        20,
        1500,
        ("Random", "IntegratedGradients", "Occlusion, 32 pixels"),
    ),
    "imagenette": Task(
        "microsoft/resnet-50", torch.float32, "zero", 50, 1500, ("Attention rollout",)
    ),
}


def load(task: Task) -> ImageClassifier:
    """Load the model and its image processor. Frozen weights speed up gradient methods."""
    given = pipeline("image-classification", task.model, dtype=task.dtype)
    return ImageClassifier(given, removal=task.removal).requires_grad_(False)


def tested(count: int) -> np.ndarray:
    """Return the fixed random sample of Imagenette's test images that every method is scored on."""
    return np.random.default_rng(0).permutation(data.imagenette("test"))[:count]


def _timed(
    classifier: ImageClassifier, score: Callable[[Tensor], Tensor], pictures: np.ndarray
) -> tuple[Tensor, dict[str, float]]:
    """Return the scores, P and the method's CPU time in P. Both include the image processor."""
    scores, own, plain = [], 0.0, 0.0
    for part in np.array_split(pictures, -(-len(pictures) // BATCH_SIZE)):
        started = time.process_time()
        with torch.inference_mode():
            classifier.model(**classifier.processor(list(part), return_tensors="pt"))
        middle = time.process_time()
        scores.append(score(classifier.encode(part)))
        own, plain = own + time.process_time() - middle, plain + middle - started
    times = {"p_ms": round(1000 * plain / len(pictures), 1), "time_in_p": round(own / plain, 2)}
    return torch.cat(scores), times


def measure(classifier: ImageClassifier, task: Task, name: str, n_timed: int | None) -> dict:
    """Measure one method's areas and time; or only its time, on ``n_timed`` images."""
    torch.manual_seed(0)
    row: dict[str, Any] = {}
    if name == OURS:
        started, training = time.process_time(), data.imagenette("train")
        explainer = FastAblation(classifier).fit(training, max_queries=task.max_queries)
        seconds = round(time.process_time() - started)
        row["fit"] = {"seconds": seconds, "queries": explainer.report.queries}
    score = explainer.attribute if name == OURS else partial(PEERS[name], classifier)
    pictures = tested(n_timed or task.n_tested)
    scores, times = _timed(classifier, score, pictures)
    if n_timed is None:
        pixels = classifier.encode(pictures)
        for title, area in AREAS.items():
            row[title] = [round(x, 3) for x in area(classifier, pixels, scores).tolist()]
    return row | times


def main() -> None:
    """Measure the requested rows. Other recorded rows stay unchanged."""
    parser, names = argparse.ArgumentParser(description=__doc__), [*PEERS, OURS]
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--time-on", type=int, help="Only time the rows, on this many images.")
    options = parser.parse_args()
    for title in options.tasks:
        classifier = load(task := TASKS[title])
        with torch.no_grad():
            classifier(classifier.encode(tested(BATCH_SIZE)))  # A first call is slower.
        for name in (x for x in options.rows if x not in task.skipped):
            row = measure(classifier, task, name, options.time_on)
            record(title, name, read_rows(title).get(name, {}) | row)


if __name__ == "__main__":
    main()
