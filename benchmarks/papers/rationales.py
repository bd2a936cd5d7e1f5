"""Repeat the A2R paper's two experiments.

``movies`` measures how well rationales match the evidence that people marked in ERASER Movies.
``interlocking`` measures how often a generator gets stuck on a second-best first sentence.
"""

import itertools
import random
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks import data
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_runs
from benchmarks.tables import table, with_interval, with_range
from captum_amortized import A2R, RNP, HardKuma, ThreePlayer, metrics
from captum_amortized.training import Batch, Phase, Recipe

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google/bert_uncased_L-2_H-128_A-2"
SHARE = 0.2
PUBLISHED_F1 = {"A2R": 34.9, "BERT-RNP": 32.2, "ThreePlayer": 28.0, "HardKuma": 27.0, "RNP": 24.1}


def _on_glove(method: Callable[..., Any], **keywords: Any) -> Any:
    return method(None, vectors=data.glove(), k=SHARE, **{"window": 40, "width": 50} | keywords)


def _on_encoder(name: str, method: Callable[..., Any], **keywords: Any) -> Any:
    encoder, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    return method(
        None, backbone=encoder, tokenizer=tokenizer, k=SHARE, window=128, width=50, **keywords
    )


#: Each row's classifier and its schedule. All but those with BERT were tuned on validation data.
CLASSIFIERS = {
    "RNP": (partial(_on_glove, RNP, continuity=0.3), {"epochs": 8, "learning_rate": 3e-3}),
    "HardKuma": (
        partial(_on_glove, HardKuma, transitions=0.2),
        {"epochs": 6, "learning_rate": 3e-3, "batch_size": 64},
    ),
    "ThreePlayer": (
        partial(_on_glove, ThreePlayer, continuity=0.3, complement=0.3),
        {"epochs": 3, "learning_rate": 3e-3, "passage": 40, "batch_size": 256},
    ),
    "ThreePlayer, on whole reviews": (
        partial(_on_glove, ThreePlayer, continuity=0.3, complement=0.3),
        {"epochs": 8, "learning_rate": 3e-3},
    ),
    "A2R": (partial(_on_glove, A2R, span=5), {"epochs": 5, "learning_rate": 3e-3}),
    "A2R, MiniLM": (
        partial(_on_encoder, ENCODER, A2R, span=5),
        {"epochs": 5, "learning_rate": 2e-3},
    ),
    "BERT-RNP": (partial(_on_encoder, BERT, RNP, finetune=True, continuity=0.3), {"epochs": 4}),
    "A2R, the same BERT": (
        partial(_on_encoder, BERT, A2R, finetune=True, span=5),
        {"epochs": 2, "batch_size": 8},
    ),
}
MOVIES = ["Random", *CLASSIFIERS]


def reviews(split: str) -> tuple[list[str], Any]:
    """Return a split's texts, made by joining its tokens with spaces, and its table."""
    frame = data.table("eraser_movies", split)
    return [" ".join(tokens) for tokens in frame["tokens"]], frame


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


def _fit_on_reviews(explainer: Any, passage: int | None = None, **options: Any) -> Any:
    """Train on the reviews' labels, without using the marked evidence.

    With ``passage``, the reviews are cut into passages of that many tokens, each with its review's
    label.
    """
    texts, training = reviews("train")
    labels = list(training["label"])
    if passage:
        parts = [np.array_split(x, -(-len(x) // passage)) for x in training["tokens"]]
        texts = [" ".join(tokens) for review in parts for tokens in review]
        labels = np.repeat(labels, list(map(len, parts)))
    # The benchmark does not use the fit's report, so a few validation reviews are enough.
    validation_texts, validation = (x[:8] for x in reviews("validation"))
    return explainer.fit(
        texts,
        labels=labels,
        validation=validation_texts,
        validation_labels=validation["label"],
        **options,
    )


def measure_movies(run: Run) -> dict[str, Any]:
    """Return a classifier's accuracy, and its rationales' ERASER metrics."""
    unseen, frame = reviews(run.split)
    marked, rng = list(frame["rationale"]), np.random.default_rng(run.seed)
    if run.row == "Random":
        return plausibility([rng.random(len(x)) for x in marked], marked)
    build, schedule = CLASSIFIERS[run.row]
    found = _fit_on_reviews(build(), seed=run.seed, show_progress=False, **schedule).explain(unseen)
    accuracy = round(float(np.mean([x.target for x in found] == frame["label"])), 4)
    return {"accuracy": accuracy} | plausibility(list(map(token_scores, found)), marked)


METHODS = {"RNP": RNP, "A2R": A2R}
#: Two ways to bias the generator towards the first sentence. "skew" lists the epochs for which the
#: predictor is pretrained on it. "planted" lists how often a token in it matches the label.
BIASES = {"skew": (0, 20), "planted": (0.65, 0.75, 0.85)}
#: A2R's other consistency weights, which are tried on the skewed predictor.
CONSISTENCIES = (0.001, 0.1, 10)
#: Each row's method, kind of bias, strength and further keywords.
INTERLOCKING = {
    f"{kind} {strength} {name}": (name, kind, strength, {})
    for kind, strengths in BIASES.items()
    for name in METHODS
    for strength in strengths
} | {f"consistency {x} A2R": ("A2R", "skew", 20, {"consistency": x}) for x in CONSISTENCIES}

_N_TRAINING, _N_NEWS, _NEWS_WORDS = 4000, 3, 10
_TOKENS = (",", ";")
_N_UNSEEN = 1000
_WORLD, _SPORTS, _BUSINESS = 0, 1, 2

#: Texts, their labels, and the position in each of the sentence that gives the label.
Documents = tuple[list[str], list[int], list[int]]

_frame = cache(data.table)


def _one_sentence(text: str, most_words: int | None = None) -> str:
    return " ".join(re.sub(r"[.!?]", " ", text).split()[:most_words])


def topic_documents(split: str, seed: int) -> Documents:
    """Build texts whose label is the topic of one news sentence: sports or business.

    A review sentence always comes first, and its sentiment matches the label. Sentiment is harder
    to learn than the topic, so it is the worse rationale. A sentence of world news fills up.
    """
    rng, reviews = random.Random(seed), _frame("sst2", split)
    news = _frame("ag_news", "test" if split == "test" else "train")
    news = {"train": news[:-5000], "validation": news[-5000:], "test": news}[split]
    stories = {topic: list(part["text"]) for topic, part in news.groupby("label")}
    reviews = reviews[: _N_TRAINING if split == "train" else _N_UNSEEN]
    texts, places = [], []
    for review, label in zip(reviews["text"], reviews["label"], strict=True):
        lines = [review, _one_sentence(rng.choice(stories[_WORLD]), _NEWS_WORDS)]
        places.append(rng.randint(1, len(lines)))
        story = rng.choice(stories[_BUSINESS if label else _SPORTS])
        lines.insert(places[-1], _one_sentence(story, _NEWS_WORDS))
        texts.append("\n".join(map(_one_sentence, lines)))
    return texts, list(reviews["label"]), places


def review_documents(planted: float, split: str, seed: int) -> Documents:
    """Build texts whose label is the sentiment of one review sentence, among three of news.

    News always comes first, with a token that matches the label with probability ``planted``.
    """
    rng, reviews = random.Random(seed), _frame("sst2", split)[:_N_TRAINING]
    news = list(_frame("ag_news", "train" if split == "train" else "test")["text"])
    texts, places = [], []
    for review, label in zip(reviews["text"], reviews["label"], strict=True):
        lines = [_one_sentence(x, _NEWS_WORDS) for x in rng.sample(news, _N_NEWS)]
        places.append(rng.randint(1, _N_NEWS))
        lines.insert(places[-1], _one_sentence(review))
        lines[0] = f"{_TOKENS[label if rng.random() < planted else 1 - label]} {lines[0]}"
        texts.append("\n".join(lines))
    return texts, list(reviews["label"]), places


def predictor_only(method: type) -> type:
    """Return a subclass of ``method`` whose fit trains only the predictor, on whole inputs."""

    class PredictorOnly(method):
        def recipe(self) -> Recipe:
            falling_loss = itertools.count(0, -1)  # Makes early stopping keep the last weights.
            return replace(
                super().recipe(),
                phases=[Phase(self._predictor_loss, ("predictor",))],
                validation_loss=lambda _: torch.tensor(next(falling_loss) - 0.0),
            )

        def _predictor_loss(self, batch: Batch) -> torch.Tensor:
            guess = self.networks["predictor"](batch, batch.valid)
            return self.outputs.loss(guess, batch.outputs).mean()

    return PredictorOnly


@cache
def _vectors(split: str) -> dict[str, np.ndarray]:
    """Return GloVe vectors for only the words in the data, which makes each fit start faster."""
    parts = (("sst2", "train"), ("sst2", split), ("ag_news", "train"), ("ag_news", "test"))
    text = " ".join(" ".join(_frame(*part)["text"]) for part in parts)
    words = set(re.findall(r"\w+|\S", text))
    return {word: vector for word, vector in data.glove().items() if word in words}


def measure_interlocking(run: Run) -> dict[str, float]:
    """Return how often the first sentence and the right one are selected, and the accuracy."""
    warnings.filterwarnings("ignore", "These texts have about one feature")
    (name, kind, strength, keywords), seed, split = INTERLOCKING[run.row], run.seed, run.split
    documents = topic_documents if kind == "skew" else partial(review_documents, strength)
    texts, labels, _ = documents("train", seed)
    keywords = {
        "k": 1,
        "granularity": "sentence",
        "vectors": _vectors(split),
        "width": 64,
        "window": 12 if kind == "skew" else None,
    } | keywords

    def fit(method: type, inputs: list[str], **options: Any) -> Any:
        explainer = method(None, **keywords)
        return explainer.fit(inputs, labels=labels, seed=seed, show_progress=False, **options)

    start = None
    if kind == "skew" and strength:
        start = fit(
            predictor_only(METHODS[name]),
            [x.partition("\n")[0] for x in texts],
            epochs=strength,
            batch_size=64,
            learning_rate=1e-2,
        )
    texts_unseen, truth, places = documents(split, seed)
    explanations = fit(METHODS[name], texts, epochs=5, init_from=start).explain(texts_unseen)
    picked = np.array([np.argmax(x.scores) for x in explanations])
    right = np.array([x.target for x in explanations]) == truth
    shares = {"first": picked == 0, "right": picked == places, "accuracy": right}
    return {key: round(float(x.mean()), 3) for key, x in shares.items()}


BENCHMARKS = {
    "rationales/movies": Benchmark(MOVIES, measure_movies, MOVIES, BOTH_SPLITS),
    "rationales/interlocking": Benchmark(
        INTERLOCKING, measure_interlocking, INTERLOCKING, BOTH_SPLITS
    ),
}

_BIASES = {
    "skew": "Predictor pretrained for {} epochs",
    "consistency": "Pretrained for 20 epochs, consistency {}",
    "planted": "Token matches {:.0%} of labels",
}
_SHARES = {
    "first": "Selects the first sentence ↓",
    "right": "Selects the right one ↑",
    "accuracy": "Accuracy",
}


def _movies_table() -> str:
    shown = {"precision": "Precision", "recall": "Recall", "iou_f1": "Span F1", "auprc": "AUPRC"}
    shown["accuracy"] = "Accuracy"

    def line(name: str, runs: list[dict]) -> dict:
        f1 = 100 * np.array([run["f1"] for run in runs])
        means = {key: f"{100 * np.mean([run[key] for run in runs]):.1f}" for key in runs[0]}
        return {
            "Token F1 ↑": with_range(f1.mean(axis=1)) if runs[1:] else with_interval(f1[0], ".1f"),
            "Published": PUBLISHED_F1.get(name, ""),
            **{f"{title} ↑": means.get(key, "") for key, title in shown.items()},
            "Seeds": len(runs),
        }

    rows = read_runs("rationales/movies")
    ranked = sorted(rows, key=lambda name: np.mean([run["f1"] for run in rows[name]]))
    return table("Method", {name: line(name, rows[name]) for name in ranked})


def _interlocking_table() -> str:
    def by_strength(name: str) -> tuple[int, float]:
        kind, strength, _ = name.split()
        return list(_BIASES).index(kind), float(strength)

    rows, lines = read_runs("rationales/interlocking"), []
    for name in sorted(rows, key=by_strength):
        (kind, strength, method), runs = name.split(), rows[name]
        bias = _BIASES[kind].format(float(strength) if kind == "planted" else strength)
        shares = {
            x: with_range((100 * run[key] for run in runs), ".0f") for key, x in _SHARES.items()
        }
        lines.append((bias, {"Method": method} | shares | {"Seeds": len(runs)}))
    return table("Bias", lines)


TABLES = {"movies": _movies_table, "interlocking": _interlocking_table}
