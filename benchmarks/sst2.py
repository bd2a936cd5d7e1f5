"""Compare this package's methods with each other on SST-2, with the same small query budget.

The fits share the model's answers, so their times are not measured.
"""

import argparse
from dataclasses import replace
from functools import partial

from captum.attr import Lime

import captum_amortized
from benchmarks.measuring import record
from benchmarks.text_tasks import TASKS, sentences

_NAMES = (
    *("L2X", "VIBI", "MEED", "INVASE", "REALX", "CXPlain", "RNP", "ThreePlayer", "HardKuma"),
    *("A2R", "SEAT", "AIM", "FastSHAP", "FastAblation"),
)
METHODS = {name: getattr(captum_amortized, name) for name in _NAMES} | {
    "Distilled Lime": partial(captum_amortized.Distilled, teacher=Lime)
}
_MAX_QUERIES, _N_SENTENCES = 1000, 100


def main() -> None:
    """Measure the requested rows. Other recorded rows stay unchanged."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--default-budget", action="store_true", help="use default max_queries")
    options = parser.parse_args()
    limit, results = (None, "defaults") if options.default_budget else (_MAX_QUERIES, "methods")
    task = replace(TASKS["sst2_test"], sample=lambda: sentences(options.split)[:_N_SENTENCES])
    training = task.training()[:limit]
    for name in options.rows:
        explainer = METHODS[name](task.remembering).fit(training, max_queries=limit)
        row = {"queries": explainer.report.queries} | task.measure(explainer.explain(task.texts))
        record(f"sst2_{results}_{options.split}", name, row)


if __name__ == "__main__":
    main()
