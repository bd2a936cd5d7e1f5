"""Measure a benchmark's rows that have no recorded result, or rewrite the docs from the results."""

import argparse
import os
import warnings
from collections.abc import Sequence

import torch

from benchmarks import (
    checks,
    citations,
    cost,
    language,
    overview,
    readouts,
    results,
    shapley,
    tables,
    tensors,
    text_functions,
    text_models,
    texts,
    unfitted,
)
from benchmarks.papers import accuracy, claims, rationales, shortcuts, stability, words
from benchmarks.results import Run
from benchmarks.timing import in_fresh_process
from captum_amortized import FaithfulnessWarning

_MODULES = (
    *(texts, text_functions, text_models, language, tensors, cost, shapley, readouts),
    *(checks, unfitted, citations, accuracy, words, shortcuts, rationales, stability),
)
BENCHMARKS = {name: x for module in _MODULES for name, x in module.BENCHMARKS.items()}
TABLES = {name: x for module in (*_MODULES, claims, overview) for name, x in module.TABLES.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.name == "tables":
        return tables.rewrite_pages(TABLES)
    if options.name == "plot":
        return overview.draw_plot()
    if options.name is None and not options.list:
        parser.error("give a benchmark's name, or --list")
    chosen = {
        name: benchmark
        for name, benchmark in BENCHMARKS.items()
        if options.name in (None, "all", name, name.partition("/")[0])
    }
    if not chosen:
        parser.error(f"no benchmark is named {options.name!r}; --list shows the names")
    if options.list:
        return print("\n".join(f"{name}: {'; '.join(x.rows)}" for name, x in chosen.items()))
    known = {row for x in chosen.values() for row in x.rows}
    if unknown := sorted(set(options.rows or ()) - known):
        parser.error(f"{options.name} has no row {unknown[0]!r}; choose from {sorted(known)}")
    if untuned := [name for name, x in chosen.items() if options.split not in x.splits]:
        parser.error(f"{untuned[0]} has no {options.split} split")
    for name, benchmark in chosen.items():
        asked = benchmark.runs(options.rows or known, options.seeds, options.split)
        runs = [run for run in asked if options.again or not results.is_recorded(name, run)]
        if kept := len(asked) - len(runs):
            print(f"{name}: {kept} recorded, which only --again measures again", flush=True)
        if runs:
            os.environ["OMP_NUM_THREADS"] = str(benchmark.threads)
            in_fresh_process(_measure, name, runs)
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "name",
        nargs="?",
        help="a benchmark such as texts/sst2, a group such as texts, or all; "
        "tables rewrites the docs' tables, and plot the README's plot",
    )
    parser.add_argument("--list", action="store_true", help="list the benchmarks and their rows")
    parser.add_argument("--rows", nargs="+", help="the rows to measure; by default all")
    parser.add_argument("--again", action="store_true", help="replace recorded results")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="for seeded rows")
    parser.add_argument("--split", choices=results.BOTH_SPLITS, default="test")
    return parser


def _measure(name: str, runs: list[Run]) -> None:
    """Record each result at once, so that a stopped benchmark can resume."""
    torch.set_num_threads(BENCHMARKS[name].threads)
    warnings.simplefilter("ignore", FaithfulnessWarning)  # The rows measure that themselves.
    for run in runs:
        results.record(name, run, BENCHMARKS[name].measure(run))
