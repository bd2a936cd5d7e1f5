"""Measure how well rationales match the evidence that people marked in ERASER Movies."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks import data, seeds
from captum_amortized import A2R, RNP, FaithfulnessWarning, HardKuma, ThreePlayer, metrics

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google/bert_uncased_L-2_H-128_A-2"
SHARE = 0.2


def _on_glove(method: Callable[..., Any], **keywords: Any) -> Any:
    return method(None, vectors=data.glove(), k=SHARE, **{"window": 40, "width": 50} | keywords)


def _on_encoder(name: str, method: Callable[..., Any], **keywords: Any) -> Any:
    encoder, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    return method(
        None, backbone=encoder, tokenizer=tokenizer, k=SHARE, window=128, width=50, **keywords
    )


ROWS = {
    "RNP": partial(_on_glove, RNP, continuity=0.3),
    "HardKuma": partial(_on_glove, HardKuma, transitions=0.2),
    "ThreePlayer": partial(_on_glove, ThreePlayer, continuity=0.3, complement=0.3),
    "A2R": partial(_on_glove, A2R, span=5),
    "A2R, MiniLM": partial(_on_encoder, ENCODER, A2R, span=5),
    "BERT-RNP": partial(_on_encoder, BERT, RNP, finetune=True, continuity=0.3),
}
#: Chosen on the validation split, except for BERT-RNP's, which has not been tuned.
SCHEDULES = {
    "RNP": {"epochs": 8, "learning_rate": 3e-3},
    "HardKuma": {"epochs": 6, "learning_rate": 3e-3, "batch_size": 64},
    "ThreePlayer": {"epochs": 8, "learning_rate": 3e-3},
    "A2R": {"epochs": 5, "learning_rate": 3e-3},
    "A2R, MiniLM": {"epochs": 5, "learning_rate": 2e-3},
    "BERT-RNP": {"epochs": 4},
}


def reviews(split: str) -> tuple[list[str], Any]:
    """Return a split's texts, made by joining its tokens with spaces, and its table."""
    table = data.table("eraser_movies", split)
    return [" ".join(tokens) for tokens in table["tokens"]], table


def token_scores(explanation: Any) -> np.ndarray:
    """Return, for each of the data set's tokens, the top score of the features that overlap it."""
    by_character = np.zeros(len(explanation.text) + 1)
    for (start, end), score in zip(explanation.offsets, explanation.scores, strict=True):
        by_character[start:end] = score
    ends = np.cumsum([len(token) + 1 for token in explanation.text.split(" ")])
    return np.maximum.reduceat(by_character, np.r_[0, ends[:-1]])


def plausibility(scores: list[np.ndarray], annotations: list[np.ndarray]) -> dict[str, Any]:
    """Compute ERASER's metrics for the top ``SHARE`` of each text's tokens, rounded down."""
    chosen = [np.argsort(np.argsort(-x, kind="stable")) < int(SHARE * len(x)) for x in scores]
    tokens = metrics.token_f1(chosen, annotations)
    each = (metrics.token_f1([x], [y]).f1 for x, y in zip(chosen, annotations, strict=True))
    return {
        "precision": round(tokens.precision, 4),
        "recall": round(tokens.recall, 4),
        "iou_f1": round(metrics.iou_f1(chosen, annotations).f1, 4),
        "auprc": round(float(metrics.auprc(scores, annotations).nanmean()), 4),
        "f1": [round(x, 3) for x in each],
    }


def fit(explainer: Any, **options: Any) -> Any:
    """Train on the reviews' labels, without using the marked evidence."""
    texts, training = reviews("train")
    # The benchmark does not use the fit's report, so a few validation reviews are enough.
    validation_texts, validation = (x[:8] for x in reviews("validation"))
    return explainer.fit(
        texts,
        labels=training["label"],
        validation=validation_texts,
        validation_labels=validation["label"],
        **options,
    )


def measure(explainer: Any, split: str) -> dict[str, Any]:
    """Return a fitted classifier's accuracy on a split, and its rationales' ERASER metrics."""
    unseen, table = reviews(split)
    explanations = explainer.explain(unseen)
    accuracy = float(np.mean([x.target for x in explanations] == table["label"]))
    row = {"accuracy": round(accuracy, 4)}
    return row | plausibility(list(map(token_scores, explanations)), list(table["rationale"]))


def measure_row(name: str, split: str, seed: int) -> dict[str, Any]:
    """Train and measure the row ``name``."""
    if name == "Random":
        marked, rng = list(reviews(split)[1]["rationale"]), np.random.default_rng(seed)
        return plausibility([rng.random(len(x)) for x in marked], marked)
    return measure(fit(ROWS[name](), seed=seed, show_progress=False, **SCHEDULES[name]), split)


def main() -> None:
    """Measure the requested rows. Other recorded rows stay unchanged."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=["Random", *ROWS], default=["Random", *ROWS])
    seeds.add_options(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FaithfulnessWarning)
    for name in options.rows:
        run = partial(measure_row, name, options.split)
        seeds.measure_missing(f"movies_{options.split}", name, run, options)


if __name__ == "__main__":
    main()
