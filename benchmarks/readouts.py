"""Measure FastAblation's read-outs, confidence and novelty against the model's real answers.

The SST-2 rows use the last fit of the benchmark ``texts/sst2``.
"""

import inspect
import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks import data
from benchmarks.classifiers import load_classifier, timed_beside_p
from benchmarks.papers.problems import patch_cnn, trained
from benchmarks.results import Benchmark, read_rows
from benchmarks.shapley import exact_shapley
from benchmarks.tables import mean, table
from benchmarks.tensors import adult_forest
from benchmarks.texts import SST2, last_fit
from captum_amortized import AmortizedAttribution, FastAblation, FastSHAP
from captum_amortized.models.registry import with_model

_N_TESTED, _N_HALVES, _N_VERIFIED, _LARGE_EFFECT, _SHORT = 100, 16, 400, 2.0, 10
# Model-written.
_GERMAN = (
    "Der Film war leider viel zu lang und ziemlich langweilig.",
    "Die Darsteller überzeugen, doch das Drehbuch bleibt blass.",
    "Selten hat mich eine Komödie so zum Lachen gebracht.",
    "Nach einer Stunde wollte ich nur noch nach Hause.",
    "Ein leiser, kluger Film über das Älterwerden.",
    "Die Musik ist das Beste an diesem Abend.",
    "Wer das Buch kennt, wird enttäuscht sein.",
    "Großartige Bilder trösten über manche Länge hinweg.",
)


@dataclass
class Truth:
    """The real log-odds of an explainer's model, optionally from a faster copy of that."""

    explainer: AmortizedAttribution
    copy: Any = None

    def __call__(self, row: Any, target: int, keep: Tensor) -> Tensor:
        """Return the target's log-odds for ``(m, d)`` masks of the one input in ``row``."""
        runner = self.explainer._fitted().runner.for_call()
        if self.copy is not None:
            runner.model = with_model(runner.model, self.copy)
        features = runner.model.encode(runner.model.all_rows(row)).features
        logits = runner.predict(features, keep, torch.zeros(len(keep), dtype=torch.long))
        return runner.outputs.log_odds(logits)[:, target]


def _correlation(first: list[float], second: list[float]) -> float:
    return round(float(np.corrcoef(first, second)[0, 1]), 3)


def removals(truth: Truth, inputs: Any) -> dict[str, float]:
    """Compare the ablation read-out with real single removals, and ``what_if`` with real halves."""
    explainer, generator = truth.explainer, torch.Generator().manual_seed(0)
    found = explainer.explain(inputs, readout="ablation")
    halves = [torch.rand(_N_HALVES, len(x.scores), generator=generator) < 0.5 for x in found]
    real, agreements = [], []
    for i, estimates in enumerate(explainer.what_if(inputs, halves)):
        ask, size = partial(truth, inputs[i : i + 1], found[i].target), len(found[i].scores)
        values = ask(~torch.eye(size + 1, dtype=torch.bool)[:, 1:])
        real += (values[0] - values[1:]).tolist()
        agreements.append(spearmanr(estimates, ask(halves[i])).statistic)
    ours = [score for x in found for score in x.scores]
    signs = [a * b > 0 for a, b in zip(ours, real, strict=True) if abs(b) > _LARGE_EFFECT]
    return {
        "default_correlation": _correlation(
            [s for x in explainer.explain(inputs) for s in x.scores], real
        ),
        "ablation_correlation": _correlation(ours, real),
        "right_sign": round(float(np.mean(signs)), 3),
        "n_large": len(signs),
        "what_if": round(float(np.nanmean(agreements)), 3),
    }


def measure(truth: Truth, inputs: Any, n_exact: int, short: Any = None) -> dict[str, Any]:
    """Return one model's row. Exact Shapley values are for the first of ``short`` or ``inputs``."""
    explainer, short = truth.explainer, (inputs if short is None else short)[:n_exact]
    exact = []
    for i, x in enumerate(explainer.explain(short)):
        exact += exact_shapley(partial(truth, short[i : i + 1], x.target), len(x.scores)).tolist()
    ours = [s for x in explainer.explain(short, readout="shapley") for s in x.scores]
    checked = explainer.explain(inputs[:_N_VERIFIED], verify=True)
    passed, chances = [x.check.passed for x in checked], [x.confidence for x in checked]
    return removals(truth, inputs[:_N_TESTED]) | {
        "shapley_correlation": _correlation(ours, exact),
        "n_exact": n_exact,
        "passed": round(float(np.mean(passed)), 3),
        "mean_confidence": round(float(np.mean(chances)), 3),
        "auroc": round(float(roc_auc_score(passed, chances)), 3),
        "exact": [round(x, 3) for x in exact],
    }


def _sentences() -> tuple[list[str], list[str]]:
    """Return the test sentences in a fixed random order, and those of at most ten features."""
    texts = random.Random(0).sample(data.sst2("test"), len(data.sst2("test")))
    sizes = load_classifier().encode(texts).feature_mask.amax(dim=1).tolist()
    return texts, [text for text, size in zip(texts, sizes, strict=True) if size <= _SHORT]


def _sst2() -> dict[str, Any]:
    (texts, short), copy = _sentences(), SST2.bulk
    return measure(Truth(last_fit("SST-2"), copy.model), texts, 30, short)


def _sst2_fastshap() -> dict[str, Any]:
    """Return FastSHAP's estimates for the short sentences, after its own default fit."""
    explainer = FastSHAP(load_classifier()).fit(data.sst2("train"))
    found = explainer.explain(_sentences()[1][:30])
    return {"scores": [round(s, 3) for x in found for s in x.scores]}


def _sst2_times() -> dict[str, float]:
    explainer, texts = last_fit("SST-2"), _sentences()[0][:_N_TESTED]
    sizes = {x.text: len(x.scores) for x in explainer.explain(texts)}

    def what_if(part: list[str]) -> list:
        return explainer.what_if(part, [torch.rand(_N_HALVES, sizes[x]) < 0.5 for x in part])

    calls = {
        '`readout="ablation"`': partial(explainer.explain, readout="ablation"),
        '`readout="shapley"`': partial(explainer.explain, readout="shapley"),
        "`interactions=2`": partial(explainer.explain, interactions=2),
        f"`what_if`, {_N_HALVES} subsets": what_if,
        "`verify=True`": partial(explainer.explain, verify=True),
    }
    timed = {name: timed_beside_p(x, explainer.forward_func, texts) for name, x in calls.items()}
    return {name: times["time_in_p"] for name, (_, times) in timed.items()}


def _sst2_novelty() -> dict[str, Any]:
    """Return how novel each kind of text is, and how its explanations do."""
    lines = (line.strip() for line in inspect.getsource(random).splitlines())
    kinds = {
        "SST-2 test sentences": _sentences()[0][:_N_TESTED],
        "German reviews, model-written": list(_GERMAN),
        "Lines of Python's `random` module": [x for x in lines if " = " in x and "(" in x][:40],
    }
    explainer, found = last_fit("SST-2"), {}
    for name, texts in kinds.items():
        explanations = explainer.explain(texts, verify=True)
        errors = [abs(x.check.expected - x.check.measured) for x in explanations]
        found[name] = {
            "n": len(texts),
            "novelty": [round(x.novelty, 3) for x in explanations],
            "error": round(float(np.mean(errors)), 3),
        }
    return found


def _adult() -> dict[str, Any]:
    training, tested = (data.table("adult", x).drop(columns="label") for x in ("train", "test"))
    return measure(Truth(FastAblation(adult_forest()).fit(training)), tested, 10)


def _digits() -> dict[str, Any]:
    (pixels, labels), (tested, _) = data.images("mnist", "train"), data.images("mnist", "test")
    pixels, tested = (torch.tensor(x).view(-1, 1, 28, 28) / 255 for x in (pixels, tested))
    labels = torch.tensor(labels).long()
    model = trained("mnist-readouts", partial(patch_cnn, 10), pixels, labels, 1, 1e-3)
    patches = 3 * (torch.arange(28) // 7)[:, None] + torch.arange(28) * 3 // 28
    explainer = FastAblation(model).fit(pixels, feature_mask=patches[None, None])
    return measure(Truth(explainer), tested, 10)


_ROWS = {
    "sst2": _sst2,
    "sst2_fastshap": _sst2_fastshap,
    "sst2_times": _sst2_times,
    "sst2_novelty": _sst2_novelty,
    "adult": _adult,
    "digits": _digits,
}
_TITLES = {"sst2": "DistilBERT, SST-2", "adult": "Forest, Adult", "digits": "CNN, MNIST"}


def _table(measures: dict[str, str]) -> str:
    rows = read_rows("readouts")
    columns = {title: lambda key, x=x: f"{rows[x][key]:.2f}" for x, title in _TITLES.items()}
    return table("", {title: key for key, title in measures.items()}, columns)


def _quality_table() -> str:
    rows = read_rows("readouts")
    built = _table(
        {
            "ablation_correlation": '`"ablation"`: correlation with real single removals',
            "default_correlation": "The same for the default score",
            "right_sign": '`"ablation"`: share of effects above 2 with the right sign',
            "shapley_correlation": '`"shapley"`: correlation with exact values',
            "what_if": "`what_if`: rank agreement on random halves",
        }
    )
    peer = _correlation(rows["sst2_fastshap"]["scores"], rows["sst2"]["exact"])
    times = "; ".join(f"{name} {time:.2f}" for name, time in rows["sst2_times"].items())
    return (
        f"{built}\nOn the same sentences, FastSHAP's default fit correlates {peer:.2f} with the "
        f"exact values.\n\nTimes on SST-2, in predictions: {times}.\n"
    )


def _novelty_table() -> str:
    columns = {
        "Count": "{n}",
        "Mean novelty": mean("novelty"),
        "Share above 0.95": lambda row: f"{np.mean(np.greater(row['novelty'], 0.95)):.0%}",
        "Error in probability": "{error:.2f}",
    }
    return table("Inputs", read_rows("readouts")["sst2_novelty"], columns)


_CONFIDENCE = {
    "passed": "Share of explanations that pass",
    "mean_confidence": "Mean confidence",
    "auroc": "AUROC of the confidence",
}
BENCHMARKS = {"readouts": Benchmark(_ROWS, lambda run: _ROWS[run.row]())}
TABLES = {
    "readouts": _quality_table,
    "confidence": partial(_table, _CONFIDENCE),
    "unusual-inputs": _novelty_table,
}
