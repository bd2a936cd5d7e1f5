"""Measure the AIM paper's metrics of the top words, such as purity, brevity and log-odds."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from benchmarks import data
from benchmarks.papers import peers
from benchmarks.papers.accuracy import compared
from benchmarks.papers.problems import PAD, Problem
from benchmarks.papers.settings import L2X_ORIGINAL, SETTINGS, VIBI_ORIGINAL, Row
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_rows
from benchmarks.tables import table
from captum_amortized import AIM, Explanation, diagnostics, metrics

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
N_TEXTS = 300
SELECTORS = {
    "imdb-gru": {"L2X": Row(L2X_ORIGINAL, 24_000, 2), "VIBI": Row(VIBI_ORIGINAL, 24_000, 2)},
    "ag-news": {"L2X": Row(L2X_ORIGINAL, 34_000, 2), "VIBI": Row(VIBI_ORIGINAL, 34_000, 2)},
}
#: AIM with this package's objective, which learns more about the classes that lose.
SOFT_AIM = "AIM, with soft labels and half of its masks random"
_SOFT_AIM = Row(lambda problem, _k: AIM(problem.model, beta=1e-4, random_share=0.5), 120_000, 4)
ROWS = ("AIM", "L2X", "VIBI", "Lime", "Word list", "Random")
_METRICS = {
    "positive": metrics.positive_delta_log_odds,
    "negative": metrics.negative_delta_log_odds,
    "faithfulness": metrics.post_hoc_accuracy,
}
_WORD_COLUMNS = {
    "purity": ("Stop words (%) ↓", 100),
    "brevity": ("Synonym groups ↓", 1),
    "faulty_brevity": ("Synonym groups, as in the paper's code", 1),
    "iou": ("Overlap with similar texts (%) ↑", 100),
    "positive": ("Log-odds drop, top words removed ↑", 1),
    "negative": ("Log-odds drop, top words only ↓", 1),
    "faithfulness": ("Post-hoc accuracy (%) ↑", 100),
}
#: Table 2 of the AIM paper, in the order of ``_WORD_COLUMNS``.
_PUBLISHED_WORDS = {
    "imdb-gru": {
        "AIM": (8.2, None, 2.5, 6.1, 7.5, -0.2, 99.6),
        "L2X": (12.9, None, 2.5, 4.5, 2.9, 2.6, 84.8),
        "VIBI": (30.9, None, 3.9, 0.6, 0.1, 8.5, 56.8),
        "Lime": (36.6, None, 7.7, 1.4, 2.3, 5.7, 79.0),
    },
    "ag-news": {
        "AIM": (3.8, None, 3.4, 6.5, 7.1, -1.1, 97.9),
        "L2X": (6.6, None, 3.9, 6.0, 4.4, 0.3, 90.1),
        "VIBI": (21.2, None, 4.1, 1.7, 0.0, 3.9, 66.6),
        "Lime": (29.2, None, 8.8, 3.5, 1.4, 0.6, 86.6),
    },
}
#: Table 5 of the AIM paper: the faithfulness for each class, and the pairwise IoU.
_PUBLISHED_CLASSES = {
    "imdb-gru": {"AIM": (98.1, 99.0, 0.4), "Lime": (50.0, 50.5, 15.7)},
    "ag-news": {"AIM": (73.9, 79.1, 54.6, 84.7, 9.2), "Lime": (22.9, 26.5, 25.0, 26.7, 51.1)},
}


@torch.no_grad()
def sentence_vectors(texts: list[str]) -> Tensor:
    """Embed each text as the sum of the encoder's last hidden states over its first 128 tokens."""
    encoder, tokenizer = AutoModel.from_pretrained(ENCODER), AutoTokenizer.from_pretrained(ENCODER)
    encode = partial(tokenizer, truncation=True, max_length=128, return_tensors="pt")
    return torch.cat([encoder(**encode(text)).last_hidden_state.sum(dim=1) for text in texts])


def brevity_as_in_papers_code(explanations: list[Explanation], k: int) -> Tensor:
    """Compute brevity with the bug of the paper's code: all words in WordNet share one synonym."""
    from nltk.corpus import wordnet

    return diagnostics.brevity(
        explanations, k=k, synonyms=lambda x: [""] * bool(wordnet.synsets(x))
    )


@cache
def _load(title: str, split: str) -> tuple[Problem, Tensor, list[tuple[str, ...]], Tensor]:
    """Return a problem, and its first texts as ids, as words and as vectors."""
    problem = SETTINGS[title].problem()
    ids = problem.splits[split][0][:N_TEXTS]
    words = [tuple(problem.words[i] for i in row if i != PAD) for row in ids.tolist()]
    return problem, ids, words, sentence_vectors([" ".join(row) for row in words])


def measure(title: str, run: Run) -> dict[str, Any]:
    """Return a method's mean metrics, plus per-class ones if its scores depend on the class."""
    (problem, ids, words, vectors), k = _load(title, run.split), SETTINGS[title].k
    fit = (SETTINGS[title].rows | SELECTORS[title] | {SOFT_AIM: _SOFT_AIM}).get(run.row)
    entry = fit.fit(problem, k, run.seed) if fit else peers.ENTRIES[run.row](problem, ids, k)
    found = compared(problem, ids, {"": entry}, metrics=_METRICS, k=k)
    texts = [replace(x, features=y) for x, y in zip(found.explanations(""), words, strict=True)]
    stop = data.stopwords()
    values = {name: torch.tensor(found.values("", name)) for name in _METRICS} | {
        "purity": diagnostics.purity(texts, k=k, stopwords=stop),
        "brevity": diagnostics.brevity(texts, k=k),
        "faulty_brevity": brevity_as_in_papers_code(texts, k),
        "iou": diagnostics.neighbour_iou(texts, k=k, vectors=vectors, stopwords=stop),
    }
    row = {name: round(float(x.nanmean()), 4) for name, x in values.items()}
    if not getattr(entry, "is_class_specific", True):
        return row
    each = partial(compared, problem, ids, {"": entry}, metrics=())
    classes = range(len(texts[0].probabilities))
    scores = {c: each(target=c, seeds=[c]).attributions("") for c in classes}
    faithfulness, iou = diagnostics.class_specificity(
        problem.model, ids, scores, k=k, baselines=PAD
    )
    per_class = [round(x, 4) for x in faithfulness.mean(dim=0).tolist()]
    return row | {"per_class": per_class, "pairwise_iou": round(float(iou.mean()), 4)}


def _with_published(headings: list[str], ours: list[float], published: tuple | None) -> dict:
    cells = zip(headings, ours, published or [None] * len(ours), strict=True)
    return {heading: f"{x:.1f}" + ("" if y is None else f" ({y})") for heading, x, y in cells}


def _words_table(title: str) -> str:
    headings, lines = [heading for heading, _ in _WORD_COLUMNS.values()], {}
    for name, row in read_rows(f"words/{title}").items():
        ours = [unit * row[key] for key, (_, unit) in _WORD_COLUMNS.items()]
        lines[name] = _with_published(headings, ours, _PUBLISHED_WORDS[title].get(name))
    return table("Method", lines)


def _classes_table(title: str) -> str:
    rows, lines = read_rows(f"words/{title}"), {}
    headings = [f"Faithfulness, class {c} ↑" for c in range(len(rows["AIM"]["per_class"]))]
    headings.append("Overlap between classes ↓")
    for name, row in rows.items():
        if "per_class" in row:
            ours = [100 * x for x in (*row["per_class"], row["pairwise_iou"])]
            lines[name] = _with_published(headings, ours, _PUBLISHED_CLASSES[title].get(name))
    return table("Method", lines)


BENCHMARKS = {
    f"words/{title}": Benchmark(
        rows, partial(measure, title), ("AIM", "L2X", "VIBI", SOFT_AIM), BOTH_SPLITS
    )
    for title, rows in {"imdb-gru": ROWS, "ag-news": (*ROWS, SOFT_AIM)}.items()
}
TABLES = {f"words-{title}": partial(_words_table, title) for title in SELECTORS}
TABLES |= {f"classes-{title}": partial(_classes_table, title) for title in SELECTORS}
