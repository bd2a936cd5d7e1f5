"""Measure post-hoc accuracy in each of ``SETTINGS``, and the MEED paper's FS-A, FU-A and SEN."""

import warnings
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from captum.metrics import sensitivity_max
from torch import Tensor

from benchmarks.papers import peers
from benchmarks.papers.problems import PAD, Problem
from benchmarks.papers.settings import SETTINGS
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_runs
from benchmarks.tables import table, with_range
from captum_amortized import AmortizedAttribution, compare, diagnostics, metrics
from captum_amortized.diagnostics import Comparison
from captum_amortized.training import Batch

N_SAMPLED = 100
DATA = {"imdb": "IMDB", "yelp": "Yelp", "mnist": "MNIST", "fashion": "Fashion-MNIST"}
FIDELITY = {"fs_a": "FS-A ↑", "fu_a": "FU-A ↓", "sen": "SEN ↓"}
_ON_LOGITS = {"sen_logits": "SEN on logits ↓", "sen_last": "The same, one perturbation ↓"}
#: Tables 1, 3 and 4 of the MEED paper: FS-A, FU-A and SEN, in per cent.
PUBLISHED_FIDELITY = {
    "imdb": {"L2X": (89.1, 83.8, None), "VIBI": (90.1, 82.6, None), "MEED": (98.7, 81.8, None)},
    "mnist": {"L2X": (98.5, 99.7, 6.9), "VIBI": (99.3, 99.7, 6.4), "MEED": (99.8, 99.7, 6.1)},
    "fashion": {"L2X": (89.9, 96.0, 1.8), "VIBI": (91.9, 94.4, 17.4), "MEED": (99.8, 99.7, 0.7)},
}

_METRICS = {
    "fs_a": diagnostics.approximator_accuracy,
    "fu_a": diagnostics.unselected_approximator_accuracy,
}
_Z = 1.96
_TEXT_DATA = {"imdb-gru": "IMDB", "hatexplain": "HateXplain", "ag-news": "AG News"}


@torch.no_grad()
def packed_accuracy(model: Any, ids: Tensor, scores: Tensor, *, k: int, **_: object) -> Tensor:
    """Compute post-hoc accuracy as AIM's code does, moving the top words to the front by score."""
    order = scores.masked_fill(ids == PAD, -torch.inf).argsort(dim=1, descending=True, stable=True)
    packed = ids.gather(1, order).masked_fill(torch.arange(ids.shape[1]) >= k, PAD)
    before, after = (
        torch.cat([model(x).argmax(dim=1) for x in y.split(64)]) for y in (ids, packed)
    )
    return (before == after).float()


def compared(problem: Problem, inputs: Tensor, entries: Any, **keywords: Any) -> Comparison:
    """Call ``compare`` with the problem's model, training rows, baselines and features."""
    return compare(
        problem.model,
        inputs,
        entries,
        training=problem.splits["train"][0][: peers.N_TRAINING],
        baselines=problem.baselines,
        feature_mask=problem.feature_mask,
        show_progress=False,
        **keywords,
    )


def agreements(
    problem: Problem, inputs: Tensor, entry: Any, k: int, *, seed: int, packed: bool = False
) -> dict:
    """Return, per input, whether the class stays the same with only the top features or without."""
    chosen = {"selected": metrics.post_hoc_accuracy, "unselected": metrics.unselected_accuracy}
    chosen |= {"packed": packed_accuracy} if packed else {}
    found = compared(problem, inputs, {"": entry}, metrics=chosen, k=k, seeds=[seed])
    return {name: found.values("", name)[0] for name in chosen}


@torch.no_grad()
def selector_logits(
    explainer: AmortizedAttribution, images: Any, additional_forward_args: Any
) -> Tensor:
    """Return a selector's logits, with the prediction held at that of the unperturbed images."""
    [images], [outputs] = (
        x if isinstance(x, tuple) else (x,) for x in (images, additional_forward_args)
    )
    selector, logits = explainer.networks["explainer"], []

    def hold(_: object, arguments: tuple[Batch]) -> None:
        arguments[0].outputs = outputs[sum(map(len, logits)) :][: len(arguments[0])]

    with (
        selector.register_forward_pre_hook(hold),
        selector.register_forward_hook(lambda _, __, result: logits.append(result)),
    ):
        explainer.attribute(images)
    return torch.cat(logits).view_as(images)


def fixed_share(scores: Tensor, classes: Tensor, k: int) -> float:
    """Return the share of the top pixels that are among the ``k`` commonest in their class."""
    top = torch.zeros_like(scores.flatten(1)).scatter(1, scores.flatten(1).topk(k).indices, 1)
    commonest = sum(top[classes == c].sum(dim=0).topk(k).values.sum() for c in classes.unique())
    return round(float(commonest / top.sum()), 4)


def fidelity(
    problem: Problem, explainer: AmortizedAttribution, inputs: Tensor, scores: Tensor, seed: int
) -> dict[str, float]:
    """Return a fitted selector's FS-A, FU-A and, on images, SEN. It gave ``inputs`` the scores."""
    arguments = (problem.model, inputs, scores)
    keywords = {"k": explainer.report_k, "baselines": problem.baselines, "seed": seed}
    found = {key: metric(*arguments, **keywords) for key, metric in _METRICS.items()}
    if not problem.is_text:
        torch.manual_seed(seed)
        images, logits = inputs[:N_SAMPLED], partial(selector_logits, explainer)
        sensitivity = partial(sensitivity_max, perturb_radius=0.2, max_examples_per_batch=N_SAMPLED)
        found["sen"] = sensitivity(explainer.attribute, images, n_perturb_samples=50)
        for key, count in {"sen_logits": 50, "sen_last": 1}.items():
            held = {"additional_forward_args": problem.model(images)}
            found[key] = sensitivity(logits, images, n_perturb_samples=count, **held)
    return {key: round(float(values.float().mean()), 4) for key, values in found.items()}


@cache
def load(title: str, split: str) -> tuple[Problem, float]:
    """Return a setting's problem, and its classifier's accuracy on a split."""
    problem = SETTINGS[title].problem()
    inputs, labels = problem.splits[split]
    return problem, round(float((problem.predict(inputs) == labels).float().mean()), 4)


def measure(title: str, run: Run) -> dict[str, Any]:
    """Count the inputs whose predicted class stays the same under each way of masking.

    ``"sampled"`` is the post-hoc accuracy's count among the first ``N_SAMPLED`` inputs, which are
    the only ones that the slow peers explain.
    """
    warnings.filterwarnings("ignore", "Input Tensor")
    name, seed, split = run
    setting, (problem, accuracy) = SETTINGS[title], load(title, split)
    inputs, row, further = problem.splits[split][0], setting.rows.get(name), {}
    if row.mean_fill if row else name.endswith("mean fill"):
        problem = replace(problem, baselines=problem.splits["train"][0].mean(dim=0, keepdim=True))
    if row is None:
        torch.manual_seed(seed)
        inputs = inputs[:N_SAMPLED] if name in peers.SLOW else inputs
        entry = peers.ENTRIES[name.partition(",")[0]](problem, inputs, setting.k)
    else:
        explainer = row.fit(problem, setting.k, seed)
        entry, further = explainer.attribute(inputs), {"examples": explainer.report.n_trained}
        if setting.fixed_pixels:
            further["fixed"] = fixed_share(entry, problem.predict(inputs), setting.k)
            further["warned"] = any("positions alone" in x for x in explainer.report.warnings)
        if name in PUBLISHED_FIDELITY.get(title, ()):
            further |= fidelity(problem, explainer, inputs, entry, seed)
    agreeing = partial(agreements, problem, inputs, entry, seed=seed)
    found = agreeing(setting.k, packed=setting.packed)
    result = {"n": len(inputs), **{way: int(agrees.sum()) for way, agrees in found.items()}}
    result["sampled"] = int(found["selected"][:N_SAMPLED].sum())
    if name == "AIM" and setting.curve:
        result["curve"] = {k: int(agreeing(k)["selected"].sum()) for k in setting.curve}
    return result | further | {"classifier": accuracy}


BENCHMARKS = {
    f"accuracy/{title}": Benchmark(x.names, partial(measure, title), x.rows, BOTH_SPLITS)
    for title, x in SETTINGS.items()
}


def _per_cent(count: int, n: int) -> str:
    """Format a percentage with a 95% Wilson interval. A bootstrap's would have no width at 100%."""
    middle = (count + _Z**2 / 2) / (n + _Z**2)
    margin = _Z * (count * (n - count) / n + _Z**2 / 4) ** 0.5 / (n + _Z**2)
    return f"{100 * count / n:.1f} ({100 * (middle - margin):.1f} to {100 * (middle + margin):.1f})"


def _share(runs: list[dict], way: str) -> str:
    """Format a percentage: with its range over several seeds, or its interval for a single one."""
    if len(runs) == 1:
        return _per_cent(runs[0][way], runs[0]["n"])
    return with_range(100 * run[way] / run["n"] for run in runs)


def _setting_table(title: str) -> str:
    setting, rows = SETTINGS[title], read_runs(f"accuracy/{title}")
    ways = {"selected": ""}
    if setting.packed:
        ways = {"selected": ", words in place", "packed": ", words moved to the front"}

    def line(name: str, runs: list[dict]) -> tuple[str, dict]:
        fit, fixed = setting.rows.get(name), [100 * x["fixed"] for x in runs if "fixed" in x]
        unselected = np.mean([100 * x["unselected"] / x["n"] for x in runs])
        return f"**{name}{', mean fill' * fit.mean_fill}**" if fit else name, {
            **{f"Post-hoc accuracy{words} ↑": _share(runs, way) for way, words in ways.items()},
            "Published": setting.published.get(name, ""),
            f"On the first {N_SAMPLED} ↑": f"{np.mean([x['sampled'] for x in runs]):.0f}",
            "Unselected accuracy ↓": f"{unselected:.1f}",
            **(
                {"Fixed pixels": f"{np.mean(fixed):.0f}" if fixed else ""}
                if setting.fixed_pixels
                else {}
            ),
            "Examples; epochs": f"{runs[0]['examples']:,}; {fit.epochs}" if fit else "",
            "Seeds": len(runs),
            "Classifier": with_range({100 * x["classifier"] for x in runs}),
        }

    lines = dict(line(name, rows[name]) for name in setting.names if name in rows)
    missing = [name for name in setting.names if name not in rows]
    return table("Method", lines) + f"\nNot measured: {'; '.join(missing)}.\n" * bool(missing)


def _fidelity_table() -> str:
    lines = {}
    for title, methods in PUBLISHED_FIDELITY.items():
        for name, published in methods.items():
            runs = read_runs(f"accuracy/{title}")[name]
            lines[f"{name} on {DATA[title]}"] = {
                heading: f"{with_range(100 * run[key] for run in runs)} ({x})" if x else ""
                for (key, heading), x in zip(FIDELITY.items(), published, strict=True)
            }
            lines[f"{name} on {DATA[title]}"] |= {
                heading: f"{100 * runs[0][key]:.1f}" if key in runs[0] else ""
                for key, heading in _ON_LOGITS.items()
            } | {"Seeds": len(runs)}
    return table("Method", lines)


def _curves_table() -> str:
    def cell(k: int, runs: list[dict]) -> str:
        return with_range(100 * run["curve"][str(k)] / run["n"] for run in runs)

    rows = {name: read_runs(f"accuracy/{title}")["AIM"] for title, name in _TEXT_DATA.items()}
    columns = {f"k = {k}": partial(cell, k) for k in SETTINGS["imdb-gru"].curve}
    return table("Data", rows, columns, {"Seeds": len})


TABLES = {title: partial(_setting_table, title) for title in SETTINGS}
TABLES |= {"fidelity": _fidelity_table, "aim-curves": _curves_table}
