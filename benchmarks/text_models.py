"""Measure the default explainer on each kind of text model that is not a stock classifier."""

import argparse
import random
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers as hf
from captum.attr import FeatureAblation, IntegratedGradients
from sklearn.linear_model import LogisticRegression

from benchmarks import data, passages
from benchmarks.formatting import markdown, with_interval
from benchmarks.measuring import read_results, read_rows, record, seconds
from benchmarks.protocol import has_bfloat16, predict_plainly
from captum_amortized import (
    FastAblation,
    QuestionAnswerer,
    TextClassifier,
    TextSimilarity,
    TokenClassifier,
    ZeroShotClassifier,
    compare,
)
from captum_amortized.core.containers import chunks
from captum_amortized.core.precision import AS_GIVEN, BFLOAT16, ONEDNN, faster_paths, numeric_path
from captum_amortized.metrics import aopc_comprehensiveness
from captum_amortized.metrics.curves import FOUR_SHARES

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
METHODS = ("Random", "FeatureAblation", "IntegratedGradients", "FastAblation")
ROWS = (*METHODS, "Time")
N_TESTED = 50

_RESULTS = "text_models"
_TOPICS = ["world news", "sports", "business", "science and technology"]
_EXAMPLES_PER_INTENT = 16
_FIT_SECONDS = 285
_TIMED_SECONDS, _BATCH_SIZES = 5, (8, 32)


@dataclass(frozen=True)
class Task:
    """A wrapped model and its inputs.

    Attributes:
        model: The wrapper.
        training: Returns the inputs for the fit.
        tested: The inputs that every method explains.
        predict: Predicts a batch of inputs without this package. It defines P.
        differentiable: The same model for integrated gradients, if ``model`` has no gradients.
    """

    model: Any
    training: Callable[[], list]
    tested: list
    predict: Callable[[list], object]
    differentiable: Any = None


def _drawn(inputs: Any, count: int = N_TESTED) -> list:
    return random.Random(0).sample(sorted(inputs), count)


def _loaded(auto_class: Any, name: str) -> tuple[Any, Any]:
    model = auto_class.from_pretrained(name).requires_grad_(False)
    return model, hf.AutoTokenizer.from_pretrained(name)


def _encoder() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(ENCODER, device="cpu").requires_grad_(False)


def _of_questions(model: Any, name: str, predict: Callable[[list], object]) -> Task:
    training = partial(passages.questions, name, "train")
    return Task(model, training, _drawn(passages.questions(name, "test")), predict)


def intents() -> Task:
    """MiniLM and logistic regression, trained on a few examples of each of 77 intents."""
    encoder, train = _encoder(), data.table("banking77", "train").sort_values("text")
    few = train.groupby("label").sample(_EXAMPLES_PER_INTENT, random_state=0)
    head = LogisticRegression(C=100, max_iter=1000)
    head.fit(encoder.encode(list(few["text"])), few["label"])
    linear = torch.nn.Linear(*head.coef_.shape[::-1]).requires_grad_(False)
    linear.load_state_dict(
        {"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)}
    )
    return Task(
        TextClassifier(encoder, head=head),
        train["text"].tolist,
        _drawn(data.table("banking77", "test")["text"]),
        lambda texts: head.predict_proba(encoder.encode(texts)),
        differentiable=TextClassifier(encoder, head=linear),
    )


def entities() -> Task:
    """BERT, asked about one random entity of each test sentence that has any other word."""
    model = TokenClassifier(*_loaded(hf.AutoModelForTokenClassification, "dslim/bert-base-NER"))
    found = model.entities(_drawn(set(passages.web_sentences("test")), 4 * N_TESTED))
    random.Random(0).shuffle(found)
    by_text = {x.text: x for x in found if x.phrase != x.text.strip()}

    def training() -> list:
        with _fastest(BFLOAT16):
            return model.entities(passages.web_sentences("train"))

    def predict(inputs: list) -> None:
        predict_plainly(model, [x.text for x in inputs])

    return Task(model, training, list(by_text.values())[:N_TESTED], predict)


def reranker() -> Task:
    """A cross-encoder's relevance of a gold passage, with the question fixed."""
    parts = _loaded(hf.AutoModelForSequenceClassification, "cross-encoder/ms-marco-MiniLM-L6-v2")
    model = TextClassifier(*parts, fixed=0)
    return _of_questions(model, "natural_questions", partial(predict_plainly, model))


def similarity() -> Task:
    """MiniLM's cosine between a fixed question and its gold passage."""
    encoder = _encoder()

    def predict(pairs: list) -> object:
        sides = zip(*pairs, strict=True)
        return encoder.similarity_pairwise(*(encoder.encode(list(x)) for x in sides))

    return _of_questions(TextSimilarity(encoder, fixed=0), "natural_questions", predict)


def zero_shot() -> Task:
    """An NLI model with the four topics of AG News as labels."""
    parts = _loaded(hf.AutoModelForSequenceClassification, "cross-encoder/nli-MiniLM2-L6-H768")
    model = ZeroShotClassifier(*parts, labels=_TOPICS)
    hypotheses = list(map(model.hypothesis_template.format, _TOPICS))
    return Task(
        model,
        lambda: sorted(data.table("ag_news", "train")["text"]),
        _drawn(data.table("ag_news", "test")["text"]),
        lambda texts: predict_plainly(model, [(x, y) for x in texts for y in hypotheses]),
    )


def answers() -> Task:
    """DistilBERT's own answer, which ``explain`` finds in the same pass."""
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model = QuestionAnswerer(*_loaded(hf.AutoModelForQuestionAnswering, name))
    return _of_questions(model, "xquad", partial(predict_plainly, model))


#: Each task with its name in the table, the cheapest first.
TASKS = {
    intents: "Encoder with a head, Banking77",
    entities: "Entities, Universal NER",
    reranker: "Reranker, Natural Questions",
    similarity: "Similarity, Natural Questions",
    zero_shot: "Zero-shot, AG News",
    answers: "Answers, XQuAD",
}


def measure(task: Task, method: str) -> dict[str, Any]:
    """Return a method's comprehensiveness on each input and any fit's cost; or the times."""
    if method == "Time":
        return measure_time(task)
    row: dict[str, Any] = {}
    if method == "FastAblation":
        entry, row = _fit_and_explain(task)
    elif method == "IntegratedGradients":
        # Its fifty steps run in bfloat16 where the processor has it. Its time is not reported.
        with torch.autocast("cpu", enabled=has_bfloat16()):
            model = task.differentiable or task.model
            entry = compare(model, task.tested, {"": IntegratedGradients}, metrics=()).explanations(
                ""
            )
    else:
        entry = "random" if method == "Random" else FeatureAblation
    metric = {"mean": partial(aopc_comprehensiveness, k=FOUR_SHARES)}
    with _fastest(ONEDNN):  # It is float32 too.
        found = compare(task.model, task.tested, {"": entry}, metrics=metric)
    return row | {"comprehensiveness": found.values("", "mean")[0].astype(float).round(4).tolist()}


def _fit_and_explain(task: Task) -> tuple[list, dict[str, Any]]:
    explainer, training = FastAblation(task.model), task.training()
    fit_seconds = seconds(partial(explainer.fit, training, max_seconds=_FIT_SECONDS))
    return explainer.explain(task.tested), {
        "fit_seconds": round(fit_seconds),
        "queries": explainer.report.queries,
        "precision": explainer.report.precision,
    }


def measure_time(task: Task) -> dict[str, float]:
    """Return P and the time of ``explain``, which does not depend on how long the fit was.

    So few inputs leave much padding in large batches, so P is that of the faster batch size.
    """
    explainer = FastAblation(task.model).fit(task.tested, max_queries=100, epochs=1)
    inputs = sorted(task.tested, key=lambda x: len("".join(getattr(x, "text", x))))

    def plain_seconds(size: int) -> float:
        return sum(_cpu_seconds(task.predict, part) for part in chunks(inputs, size))

    size, plain, ratios = min(_BATCH_SIZES, key=plain_seconds), [], []
    while sum(plain) < _TIMED_SECONDS:  # The two alternate, since the machine's speed varies.
        plain.append(plain_seconds(size))
        ratios.append(_cpu_seconds(explainer.explain, task.tested) / plain[-1])
    return {
        "p_ms": round(1000 * statistics.median(plain) / len(inputs), 1),
        "time_in_p": round(statistics.median(ratios), 2),
    }


def _cpu_seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    return timeit.timeit(
        partial(function, *arguments, **keywords), timer=time.process_time, number=1
    )


def _fastest(path: str) -> Any:
    return numeric_path(path if path in faster_paths(torch.device("cpu")) else AS_GIVEN)


def _table() -> str:
    recorded, lines = read_rows(_RESULTS), []
    for make, label in TASKS.items():
        *rows, timed = (recorded.get(f"{make.__name__}/{name}") for name in ROWS)
        if not (timed and all(rows)):
            continue
        chance, ablation, gradients, ours = (np.array(x["comprehensiveness"]) for x in rows)
        lines.append(
            [
                label,
                *(f"{x.mean():.3f}" for x in (chance, gradients, ablation, ours)),
                f"{ours.mean() / ablation.mean():.0%}",
                with_interval(ours - ablation, "+.3f"),
                with_interval(ours - gradients, "+.3f"),
                f"{timed['time_in_p']:.2f}",
                f"{rows[-1]['fit_seconds']} s, {rows[-1]['queries']:,} queries",
            ]
        )
    header = ["Model", "Random", "Integrated gradients", "FeatureAblation", "FastAblation"]
    header += ["Share of FeatureAblation's", "Difference from FeatureAblation"]
    header += ["Difference from integrated gradients", "Time (P)", "Fit"]
    return f"{markdown(header, lines)}\nMeasured with {read_results(_RESULTS)['machine']}.\n"


TABLES = {"text-models": _table}


def main() -> None:
    """Measure the requested rows. Other recorded rows stay unchanged."""
    tasks = {make.__name__: make for make in TASKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.tasks:
        task = tasks[name]()
        for method in options.rows:
            record(_RESULTS, f"{name}/{method}", measure(task, method))


if __name__ == "__main__":
    main()
