"""The MEED paper's other metrics: FS-A, FU-A and, on images, SEN."""

import torch
from captum.metrics import sensitivity_max
from torch import Tensor

from benchmarks.papers.measures import N_SAMPLED
from benchmarks.papers.problems import Problem
from captum_amortized import AmortizedAttribution, diagnostics

KEYS = ("fs_a", "fu_a", "sen")
#: Tables 1, 3 and 4 of the paper: FS-A, FU-A and SEN, in per cent.
PUBLISHED = {
    "imdb": {"L2X": (89.1, 83.8, None), "VIBI": (90.1, 82.6, None), "MEED": (98.7, 81.8, None)},
    "mnist": {"L2X": (98.5, 99.7, 6.9), "VIBI": (99.3, 99.7, 6.4), "MEED": (99.8, 99.7, 6.1)},
    "fashion": {"L2X": (89.9, 96.0, 1.8), "VIBI": (91.9, 94.4, 17.4), "MEED": (99.8, 99.7, 0.7)},
}
_METRICS = {
    "fs_a": diagnostics.approximator_accuracy,
    "fu_a": diagnostics.unselected_approximator_accuracy,
}


def measure(
    problem: Problem,
    explainer: AmortizedAttribution,
    inputs: Tensor,
    scores: Tensor,
    seed: int,
) -> dict[str, float]:
    """Return a fitted selector's mean metrics on ``inputs``, to which it gave ``scores``."""
    arguments = (problem.model, inputs, scores)
    keywords = {"k": explainer.report_k, "baselines": problem.baselines, "seed": seed}
    found = {key: metric(*arguments, **keywords) for key, metric in _METRICS.items()}
    if not problem.is_text:
        torch.manual_seed(seed)
        found["sen"] = sensitivity_max(
            explainer.attribute,
            inputs[:N_SAMPLED],
            perturb_radius=0.2,
            n_perturb_samples=50,
            max_examples_per_batch=N_SAMPLED,
        )
    return {key: round(float(values.float().mean()), 4) for key, values in found.items()}
