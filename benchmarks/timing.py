"""Measure time and memory.

A method and the plain prediction are timed in turns, which cancels changes in the machine's speed.
"""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any


def cpu_timed(function: Callable, *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    """Return a call's result and its CPU time, which other jobs on the machine affect little."""
    started = time.process_time()
    return function(*arguments, **keywords), time.process_time() - started


def wall_seconds(function: Callable, *arguments: Any, **keywords: Any) -> float:
    """Return how many seconds one call takes."""
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def beside_p(explain: Callable, predict: Callable, parts: Sequence) -> tuple[list, dict]:
    """Return what ``explain`` gives for all the parts' inputs, and P and its total time in P."""
    found, own, plain = [], 0.0, 0.0
    for part in parts:
        plain += cpu_timed(predict, part)[1]
        results, spent = cpu_timed(explain, part)
        found, own = [*found, *results], own + spent
    return found, {"p_ms": round(1000 * plain / len(found), 2), "time_in_p": round(own / plain, 3)}


def median_time_in_p(explain: Callable, predict: Callable, parts: Iterable) -> float:
    """Return the median over the parts of the ratio of the two times, for very short calls."""
    ratios = (cpu_timed(explain, x)[1] / cpu_timed(predict, x)[1] for x in parts)
    return round(statistics.median(ratios), 3)


def peak_gb() -> float:
    """Return this process's peak memory so far, in GB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` in a new process, where earlier memory use and caches cannot affect it."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
