"""ERASER Movies: how well the rationales of self-explaining classifiers match people's."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks import data
from benchmarks.measuring import record
from captum_amortized import A2R, RNP, FaithfulnessWarning, HardKuma, ThreePlayer, metrics

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SHARE = 0.2


def _on_glove(method: Callable[..., Any], **keywords: Any) -> Any:
    return method(None, vectors=data.glove(), k=SHARE, **{"window": 40, "width": 50} | keywords)


def _on_minilm(method: Callable[..., Any], **keywords: Any) -> Any:
    encoder, tokenizer = AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER)
    return method(
        None, backbone=encoder, tokenizer=tokenizer, k=SHARE, window=128, width=50, **keywords
    )


ROWS = {
    "RNP": partial(_on_glove, RNP, continuity=0.3),
    "HardKuma": partial(_on_glove, HardKuma, transitions=0.2),
    "ThreePlayer": partial(_on_glove, ThreePlayer, continuity=0.3),
    "A2R": partial(_on_glove, A2R, span=5),
    "A2R, MiniLM": partial(_on_minilm, A2R, span=5),
}
#: Chosen on the validation split.
SCHEDULES = {
    "RNP": {"epochs": 8, "learning_rate": 3e-3},
    "HardKuma": {"epochs": 8, "learning_rate": 3e-3},
    "ThreePlayer": {"epochs": 8, "learning_rate": 3e-3},
    "A2R": {"epochs": 5, "learning_rate": 3e-3},
    "A2R, MiniLM": {"epochs": 5, "learning_rate": 2e-3},
}


def reviews(split: str) -> tuple[list[str], Any]:
    """A split's texts, with a space between the annotated tokens, and its table."""
    table = data.table("eraser_movies", split)
    return [" ".join(tokens) for tokens in table["tokens"]], table


def token_scores(explanation: Any) -> np.ndarray:
    """For each annotated token, the highest score of any feature that overlaps it."""
    by_character = np.zeros(len(explanation.text) + 1)
    for (start, end), score in zip(explanation.offsets, explanation.scores, strict=True):
        by_character[start:end] = score
    ends = np.cumsum([len(token) + 1 for token in explanation.text.split(" ")])
    return np.maximum.reduceat(by_character, np.r_[0, ends[:-1]])


def plausibility(scores: list[np.ndarray], annotations: list[np.ndarray]) -> dict[str, Any]:
    """ERASER's figures for the top tokens, whose number is rounded down."""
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
    """Train on the reviews' labels. No rationale is seen."""
    texts, training = reviews("train")
    few, their = (x[:8] for x in reviews("validation"))  # The report is not what is published.
    return explainer.fit(
        texts,
        labels=training["label"],
        validation=few,
        validation_labels=their["label"],
        **options,
    )


def measure(explainer: Any, split: str) -> dict[str, Any]:
    """A fitted classifier's accuracy on a split, and the match of its rationales."""
    unseen, table = reviews(split)
    explanations = explainer.explain(unseen)
    accuracy = float(np.mean([x.target for x in explanations] == table["label"]))
    row = {"accuracy": round(accuracy, 4)}
    return row | plausibility(list(map(token_scores, explanations)), list(table["rationale"]))


def main() -> None:
    """Measure the rows asked for, and keep the others as they were."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=["Random", *ROWS], default=["Random", *ROWS])
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FaithfulnessWarning)
    for name in options.rows:
        if name == "Random":
            marked, rng = list(reviews(options.split)[1]["rationale"]), np.random.default_rng(0)
            measured = plausibility([rng.random(len(x)) for x in marked], marked)
        else:
            fitted = fit(ROWS[name](), show_progress=False, **SCHEDULES[name])
            measured = measure(fitted, options.split)
        record(f"movies_{options.split}", name, measured)


if __name__ == "__main__":
    main()
