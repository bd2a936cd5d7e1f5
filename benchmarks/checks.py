"""Measure how often Lime's explanations pass ``verify``, and the same scores in a random order."""

from functools import partial
from typing import Any

import torch

from benchmarks.results import Benchmark, Run, read_rows
from benchmarks.tables import mean, table
from benchmarks.texts import SLOW, TASKS
from captum_amortized.core.batch import Scored
from captum_amortized.core.runner import QueryRunner
from captum_amortized.explaining.verification import verify
from captum_amortized.models.registry import wrap_model

N_TEXTS = {"SST-2": 40, "IMDB": 15}
_N_SHUFFLES = 5


def measure(run: Run) -> dict[str, Any]:
    """Return the verdicts and claims for each text, and the verdicts for its shuffled scores."""
    task, count = TASKS[run.row], N_TEXTS[run.row]
    texts, targets = task.texts[:count], task.targets[:count]
    runner, generator = QueryRunner(wrap_model(task.given)), torch.Generator().manual_seed(0)
    runner.declare_outputs(None)
    found, checks = SLOW["Lime, 1,000 samples"].run(task.bulk, texts, targets), []
    for text, target, lime in zip(texts, targets, found, strict=True):
        features = runner.encode(runner.model.all_rows([text])).features
        scores, rows = torch.tensor(lime["scores"]), torch.zeros(1 + _N_SHUFFLES, dtype=torch.long)
        orders = [torch.randperm(len(scores), generator=generator) for _ in range(_N_SHUFFLES)]
        variants = torch.stack([scores, *(scores[order] for order in orders)])
        scored = Scored(variants, runner.predict(features)[rows])
        checks.append(verify(runner, features.take(rows), scored, rows + target, None))
    return {
        "passed": [int(own.passed) for own, *_ in checks],
        "shuffled": [sum(x.passed for x in others) / len(others) for _, *others in checks],
        "expects_change": [int(bool(own.expects_change)) for own, *_ in checks],
        "named": [len(own.features) for own, *_ in checks],
    }


def _table() -> str:
    share = partial(mean, style=".0%")
    columns = {
        "Texts": lambda row: len(row["passed"]),
        "Lime passes ↑": share("passed"),
        "Shuffled, it passes ↓": share("shuffled"),
        "Claims a change": share("expects_change"),
        "Words named": mean("named", ".1f"),
    }
    return table("Data", read_rows("checks"), columns)


BENCHMARKS = {"checks": Benchmark(N_TEXTS, measure)}
TABLES = {"checks": _table}
