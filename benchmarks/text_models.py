"""Measure the default explainer on each kind of text model that is not a stock classifier."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import transformers as hf
from captum.attr import FeatureAblation, IntegratedGradients
from sklearn.linear_model import LogisticRegression

from benchmarks import data, passages
from benchmarks.classifiers import faithfulness, has_bfloat16, predict_plainly
from benchmarks.results import Benchmark, Run, read_rows
from benchmarks.tables import (
    DEFAULT,
    interval,
    mean,
    measured_with,
    ours_in_bold,
    table,
    with_interval,
)
from benchmarks.timing import cpu_timed, median_time_in_p, wall_seconds
from captum_amortized import (
    FastAblation,
    QuestionAnswerer,
    TextClassifier,
    TextSimilarity,
    TokenClassifier,
    ZeroShotClassifier,
    compare,
    explain,
    metrics,
)

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
METHODS = ("Random", "IntegratedGradients", "FeatureAblation", DEFAULT)
N_TESTED = 50

_TOPICS = ["world news", "sports", "business", "science and technology"]
_EXAMPLES_PER_INTENT = 16
_FIT_SECONDS = 285
_N_ROUTED, _N_RANKED = 600, 150
_TIMED_SECONDS, _BATCH_SIZES = 5, (8, 32)
MEAN = {"comprehensiveness": partial(metrics.aopc_comprehensiveness, k=(0.05, 0.1, 0.2, 0.5))}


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
        with torch.autocast("cpu", enabled=has_bfloat16()):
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


#: The function that loads each task and its title, the cheapest first.
TASKS = {
    "intents": (cache(intents), "Encoder with a head, Banking77"),
    "entities": (cache(entities), "Entities, Universal NER"),
    "reranker": (cache(reranker), "Reranker, Natural Questions"),
    "similarity": (cache(similarity), "Similarity, Natural Questions"),
    "zero-shot": (cache(zero_shot), "Zero-shot, AG News"),
    "answers": (cache(answers), "Answers, XQuAD"),
}


def measure(load: Callable[[], Task], run: Run) -> dict[str, Any]:
    """Return a method's comprehensiveness on each input and any fit's cost; or the times."""
    task, row = load(), {}
    if run.row == "Time":
        return measure_time(task)
    if run.row == DEFAULT:
        entry, row = _fit_and_explain(task)
    elif run.row == "IntegratedGradients":
        # Its fifty steps run in bfloat16 where the processor has it. Its time is not reported.
        with torch.autocast("cpu", enabled=has_bfloat16()):
            model = task.differentiable or task.model
            found = compare(model, task.tested, {"": IntegratedGradients}, metrics=())
        entry = found.explanations("")
    else:
        entry = "random" if run.row == "Random" else FeatureAblation
    return row | faithfulness(task.model, task.tested, entry, metrics=MEAN)


def _fit_and_explain(task: Task) -> tuple[list, dict[str, Any]]:
    explainer, training = FastAblation(task.model), task.training()
    fit_seconds = wall_seconds(explainer.fit, training, max_seconds=_FIT_SECONDS)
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
    ordered = sorted(task.tested, key=lambda x: len("".join(getattr(x, "text", x))))

    def predict(size: int, inputs: list) -> None:
        for start in range(0, len(inputs), size):
            task.predict(inputs[start : start + size])

    seconds, size = min((cpu_timed(predict, size, ordered)[1], size) for size in _BATCH_SIZES)
    repeats = [ordered] * math.ceil(_TIMED_SECONDS / seconds)
    return {
        "p_ms": round(1000 * seconds / len(ordered), 1),
        "time_in_p": median_time_in_p(explainer.explain, partial(predict, size), repeats),
    }


def measure_rivals(run: Run) -> dict[str, Any]:
    """Correlate each text's scores with its single removals, for three kinds of class."""
    task, frame = TASKS["intents"][0](), data.table("banking77", "test")
    frame = frame.sort_values("text").sample(_N_ROUTED, random_state=0)
    texts, truths = list(frame["text"]), list(map(int, frame["label"]))
    unfitted = partial(explain, task.differentiable, show_progress=False)
    if run.row == DEFAULT:
        scored = FastAblation(task.model).fit(task.training(), show_progress=False).explain
    else:
        scored = partial(unfitted, queries=0)
    ranked = [np.argsort(x.probabilities)[::-1].tolist() for x in scored(texts)]
    wrong = [i for i, truth in enumerate(truths) if ranked[i][0] != truth]
    asked = {
        "predicted": {i: ranked[i][0] for i in range(_N_RANKED)},
        "runner_up": {i: ranked[i][1] for i in range(_N_RANKED)},
        "true": {i: truths[i] for i in wrong},
    }

    def correlations(classes: dict[int, int]) -> list[float]:
        arguments = [texts[i] for i in classes], list(classes.values())
        found = scored(*arguments)
        real = compare(
            task.model, arguments[0], [FeatureAblation], target=arguments[1], metrics=()
        ).explanations("FeatureAblation")
        pairs = zip(found, real, strict=True)
        return [round(np.corrcoef(x.scores, y.scores)[0, 1], 3) for x, y in pairs]

    return {name: correlations(classes) for name, classes in asked.items()}


def _table() -> str:
    def line(name: str) -> dict[str, Any]:
        rows = read_rows(f"text-models/{name}")
        values = {method: np.array(rows[method]["comprehensiveness"]) for method in METHODS}
        return values | rows[DEFAULT] | rows["Time"]

    def ours_minus(peer: str, row: dict) -> str:
        return with_interval(row[DEFAULT] - row[peer], "+.3f")

    means = {x.replace("Gradients", " gradients"): mean(x, ".3f") for x in METHODS}
    columns = {
        "Share of FeatureAblation's": lambda x: (
            f"{x[DEFAULT].sum() / x['FeatureAblation'].sum():.0%}"
        ),
        "Difference from FeatureAblation": partial(ours_minus, "FeatureAblation"),
        "Difference from integrated gradients": partial(ours_minus, "IntegratedGradients"),
        "Time (P)": "{time_in_p:.2f}",
        "Fit": "{fit_seconds} s, {queries:,} queries",
    }
    lines = {title: line(name) for name, (_, title) in TASKS.items()}
    return table("Model", lines, means, columns) + measured_with("text-models/answers")


def _rivals_table() -> str:
    titles = {
        "predicted": "Predicted class",
        "runner_up": "Runner-up",
        "true": "True class of a mistake",
    }
    columns = {title: interval(key) for key, title in titles.items()}
    return table("Correlation ↑", ours_in_bold(read_rows("rivals")), columns)


BENCHMARKS = {
    f"text-models/{name}": Benchmark([*METHODS, "Time"], partial(measure, load))
    for name, (load, _) in TASKS.items()
} | {"rivals": Benchmark(["explain, queries=0", DEFAULT], measure_rivals)}
TABLES = {"text-models": _table, "rivals": _rivals_table}
