"""Run the papers' experiments. Each row and seed is recorded as soon as it is measured."""

import argparse
import warnings
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from benchmarks import seeds
from benchmarks.papers import fidelity, measures, references
from benchmarks.papers.problems import Problem
from benchmarks.papers.settings import SETTINGS
from captum_amortized import FaithfulnessWarning


@cache
def load(title: str, split: str) -> tuple[Problem, float]:
    """Return a setting's problem, and its classifier's accuracy on a split."""
    problem = SETTINGS[title].problem()
    inputs, labels = problem.splits[split]
    return problem, round(float((problem.predict(inputs) == labels).float().mean()), 4)


def measure(title: str, name: str, split: str, seed: int) -> dict[str, Any]:
    """Count the inputs whose predicted class stays the same under each way of masking.

    ``"sampled"`` is the post-hoc accuracy's count among the first ``N_SAMPLED`` inputs, which are
    the only ones that the slow reference methods explain.
    """
    setting, (problem, accuracy) = SETTINGS[title], load(title, split)
    inputs, row, further = problem.splits[split][0], setting.rows.get(name), {}
    if row.mean_fill if row else name.endswith("mean fill"):
        problem = replace(problem, baselines=problem.splits["train"][0].mean(dim=0, keepdim=True))
    if row is None:
        torch.manual_seed(seed)
        inputs = inputs[: measures.N_SAMPLED] if name in references.SLOW else inputs
        entry = references.ENTRIES[name.partition(",")[0]](problem, inputs, setting.k)
    else:
        explainer = row.fit(problem, setting.k, seed)
        entry, further = explainer.attribute(inputs), {"examples": explainer.report.n_trained}
        if name in fidelity.PUBLISHED.get(title, ()):
            further |= fidelity.measure(problem, explainer, inputs, entry, seed)
    agreements = partial(measures.agreements, problem, inputs, entry, seed=seed)
    found = agreements(setting.k, packed=setting.packed)
    result = {"n": len(inputs), **{way: int(agrees.sum()) for way, agrees in found.items()}}
    result["sampled"] = int(found["selected"][: measures.N_SAMPLED].sum())
    if name == "AIM" and setting.curve:
        result["curve"] = {k: int(agreements(k)["selected"].sum()) for k in setting.curve}
    return result | further | {"classifier": accuracy}


def main() -> None:
    """Measure the requested rows. The reference methods are measured with the first seed only."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rows", nargs="+", help="names as in settings.py; all by default")
    seeds.add_options(parser)
    options = parser.parse_args()
    known = {name for title in options.settings for name in SETTINGS[title].names}
    if unknown := sorted(set(options.rows or ()) - known):
        parser.error(f"no row is named {unknown[0]!r}; choose from {sorted(known)}")
    once = argparse.Namespace(seeds=options.seeds[:1], again=options.again)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FaithfulnessWarning)
    warnings.filterwarnings("ignore", "Input Tensor")
    for title in options.settings:
        for name in SETTINGS[title].names:
            if name in (options.rows or [name]):
                run = partial(measure, title, name, options.split)
                asked = options if name in SETTINGS[title].rows else once
                seeds.measure_missing(f"{title}_{options.split}", name, run, asked)


if __name__ == "__main__":
    main()
