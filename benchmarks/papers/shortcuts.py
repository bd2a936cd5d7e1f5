"""Measure how much attention a selector gives to constant tokens that the model ignores.

The selector is given the model's prediction for a whole review. It chooses among the review's first
five words and four constant tokens that are added to every input.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.papers.problems import PAD
from benchmarks.papers.settings import SETTINGS
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_runs
from benchmarks.tables import table, with_range
from captum_amortized import L2X

N_CONSTANT, N_CHOICES = 4, 9
REMEDIES = {"none": None, "pretraining": "pretraining", "weighting": "weighting"}

Extended = tuple[Tensor, Tensor]

_SCHEDULE = {"epochs": 6, "batch_size": 128, "learning_rate": 4e-3, "show_progress": False}


class CachedModel:
    """Runs the IMDB model without the constant tokens. Outputs are cached for the later fits."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self._known = model, {}

    def __call__(self, ids: Tensor) -> Tensor:
        reviews = ids[:, N_CONSTANT:]
        keys = [hash(review.numpy().tobytes()) for review in reviews]
        if new := [row for row, key in enumerate(keys) if key not in self._known]:
            self._known |= zip((keys[row] for row in new), self.model(reviews[new]), strict=True)
        return torch.stack([self._known[key] for key in keys])


@cache
def _experiment(split: str) -> tuple[CachedModel, Extended, Extended]:
    """Return the model, and the ids and baselines for training and for measuring.

    Only positions that differ from their baseline are features, so the baselines limit the
    selector to the first ``N_CHOICES`` positions.
    """
    problem = SETTINGS["imdb"].problem()

    def extended(reviews: Tensor) -> Extended:
        constants = torch.arange(N_CONSTANT) + problem.model.embedding.num_embeddings
        ids = torch.cat([constants.expand(len(reviews), -1), reviews], dim=1)
        return ids, ids.index_fill(1, torch.arange(N_CHOICES), PAD)

    training, unseen = problem.splits["train"][0][:12_000], problem.splits[split][0][:1000]
    return CachedModel(problem.model), extended(training), extended(unseen)


def measure(run: Run) -> list[list[float]]:
    """Return the attention on each constant token, for each predicted class."""
    model, (ids, baselines), unseen = _experiment(run.split)
    explainer = L2X(model, k=1, temperature=1, use_output=True, debias=REMEDIES[run.row])
    explainer.fit(ids, baselines=baselines, seed=run.seed, **_SCHEDULE)
    attention, classes = explainer.attribute(*unseen)[:, :N_CONSTANT], model(unseen[0]).argmax(1)
    return [[round(x, 3) for x in attention[classes == c].mean(dim=0).tolist()] for c in (0, 1)]


def _table() -> str:
    lines = []
    for remedy, runs in read_runs("shortcuts").items():
        for label, shares in zip(
            ("negative", "positive"), 100 * np.swapaxes(runs, 0, 1), strict=True
        ):
            first = {token: f"{x:.0f}" for token, x in zip("ABCD", shares[0], strict=True)}
            total = {"Total": with_range(shares.sum(axis=1), ".0f"), "Seeds": len(runs)}
            lines.append((remedy, {"Predicted class": label} | first | total))
    return table("Remedy", lines)


BENCHMARKS = {"shortcuts": Benchmark(REMEDIES, measure, REMEDIES, BOTH_SPLITS)}
TABLES = {"shortcuts": _table}
