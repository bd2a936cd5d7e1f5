"""What a benchmark is, and the store of its results.

The benchmark ``NAME`` has the file ``results/NAME.json``, which holds a description of the machine,
and each row's result for each seed.
"""

import json
import os
import platform
from collections.abc import Callable, Collection, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

FOLDER = Path(__file__).parent / "results"
BOTH_SPLITS = ("test", "validation")


class Run(NamedTuple):
    """One measurement of one row."""

    row: str
    seed: int = 0
    split: str = "test"


class Benchmark(NamedTuple):
    """Rows that can each be measured alone.

    Attributes:
        rows: Their names.
        measure: Returns a run's result, as JSON values.
        seeded: The rows that are measured with several seeds. The others have only the seed 0.
        splits: The splits that it can measure. Only the test split's results are published.
        threads: How many threads torch may use.
    """

    rows: Collection[str]
    measure: Callable[[Run], Any]
    seeded: Collection[str] = ()
    splits: Collection[str] = ("test",)
    threads: int = 1

    def runs(self, rows: Collection[str], seeds: Sequence[int], split: str) -> list[Run]:
        """Return the runs of those of ``rows`` that this benchmark has."""
        own = (row for row in self.rows if row in rows)
        return [Run(x, seed, split) for x in own for seed in (seeds if x in self.seeded else [0])]


def read_runs(name: str) -> dict[str, list[Any]]:
    """Return each recorded row's results, one for each seed."""
    return {row: list(seeds.values()) for row, seeds in _load(name)["rows"].items()}


def read_rows(name: str) -> dict[str, Any]:
    """Return each recorded row's result for its first seed."""
    return {row: runs[0] for row, runs in read_runs(name).items()}


def read_machine(name: str) -> str:
    """Return the description of the machine that last recorded a row."""
    return _load(name)["machine"]


def is_recorded(name: str, run: Run) -> bool:
    """Return whether a run has a result."""
    return str(run.seed) in _load(name, run.split)["rows"].get(run.row, ())


def record(name: str, run: Run, result: Any) -> None:
    """Add or replace a run's result, and print it. The file has one line for each row."""
    rows, path = _load(name, run.split)["rows"], _path(name, run.split)
    rows[run.row] = dict(sorted((rows.get(run.row, {}) | {str(run.seed): result}).items()))
    lines = ",\n".join(f" {json.dumps(row)}: {json.dumps(seeds)}" for row, seeds in rows.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(_machine())}, "rows": {{\n{lines}\n}}}}\n')
    print(f"{name}, {run.row}, seed {run.seed}: {json.dumps(result)[:300]}", flush=True)


def _path(name: str, split: str) -> Path:
    return FOLDER / (f"{name}.json" if split == "test" else f"{name}.{split}.json")


def _load(name: str, split: str = "test") -> dict[str, Any]:
    path = _path(name, split)
    return json.loads(path.read_text()) if path.exists() else {"rows": {}}


def _machine() -> str:
    """Describe this machine's hardware and library versions, to record with the results."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "captum"))
    processor = names[0] if names else platform.processor()
    threads = "1 thread" if (n := torch.get_num_threads()) == 1 else f"{n} threads"
    return f"{threads} on {os.cpu_count()} cores of {processor}; {versions}"
