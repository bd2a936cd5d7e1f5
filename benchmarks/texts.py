"""Compare FastAblation with the reference methods on sentences, reviews, news and pairs."""

import argparse
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.measuring import record
from benchmarks.protocol import in_fresh_process, timed_beside_p, timed_fit
from benchmarks.reference_methods import measure_reference
from benchmarks.text_tables import DEFAULT
from benchmarks.text_tasks import TASKS, Task
from captum_amortized import FastAblation

#: Each of FastAblation's rows, with its ``refine``.
OURS = {DEFAULT: 0, **{f"{DEFAULT}, refine={n}": n for n in (1, 16)}}


def _folder(task: Task) -> Path:
    return data.CACHE / f"explainer-{task.name}"


def fit(task_name: str) -> None:
    """Fit FastAblation with its default settings, and save it with the cost of the fit."""
    task = TASKS[task_name]
    os.environ["ONEDNN_MAX_CPU_ISA"] = task.instructions  # oneDNN reads it at its first call.
    explainer = FastAblation(task.given)
    cost = timed_fit(explainer, task.training(), task.texts)
    explainer.save_pretrained(_folder(task))
    _folder(task).with_suffix(".json").write_text(json.dumps(cost))


def measure_ours(name: str, task: Task) -> dict[str, Any]:
    """Return a row of the saved explainer: its time in P, its fit's cost, and its metrics."""
    explainer = FastAblation.from_pretrained(_folder(task), task.given)
    explain = partial(explainer.explain, refine=OURS[name])
    explanations, row = timed_beside_p(explain, task.given, task.texts)
    for index, target in enumerate(task.targets):
        if explanations[index].target != target:  # Rounding can change a narrow decision.
            [explanations[index]] = explain([task.texts[index]], target)
    cost = json.loads(_folder(task).with_suffix(".json").read_text())
    return row | {"fit": cost} | task.measure(explanations)


def main() -> None:
    """Measure the requested rows. Other recorded rows stay unchanged."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rows", nargs="+", help="the methods to run; by default all of a task's")
    parser.add_argument("--keep-fit", action="store_true", help="use the last run's explainer")
    options = parser.parse_args()
    known = {*OURS, *(name for task in options.tasks for name in TASKS[task].references)}
    if unknown := set(options.rows or ()) - known:
        parser.error(f"these tasks have no row {unknown.pop()!r}; choose from {sorted(known)}")
    for task in (TASKS[name] for name in options.tasks):
        rows = [x for x in (*task.references, *OURS) if x in (options.rows or known)]
        if OURS.keys() & rows and not options.keep_fit:
            in_fresh_process(fit, task.name)
        for name in rows:
            record(
                task.name, name, (measure_ours if name in OURS else measure_reference)(name, task)
            )


if __name__ == "__main__":
    main()
