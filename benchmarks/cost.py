"""Measure the time and memory of fits and explanations, and the speed of the HTML page."""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from benchmarks import data
from benchmarks.classifiers import (
    faithfulness,
    load_classifier,
    sentences,
    topic_model,
    train,
)
from benchmarks.results import Benchmark, Run, read_machine, read_rows
from benchmarks.tables import (
    difference,
    interval,
    mean,
    measured_with,
    ours_in_bold,
    table,
)
from benchmarks.texts import MEASURES, SST2, TASKS, last_fit
from benchmarks.timing import cpu_timed, in_fresh_process, median_time_in_p, peak_gb, wall_seconds
from captum_amortized import FastAblation, TextClassifier, explain, metrics

_SERVED = {"DistilBERT": "SST-2", "Two-layer BERT": "AG News"}
_N_ALONE = 100
_MAX_SECONDS = 60
_TIMED_FIT = f"FastAblation, max_seconds={_MAX_SECONDS}"
_RETRAINING = {
    "original": "Original model, default budget",
    "init_from": "Retrained model, a third of the queries, with `init_from`",
    "third": "Retrained model, a third of the queries, from scratch",
    "whole": "Retrained model, default budget, from scratch",
}
_N_TESTED, _N_RETRAINED = 1000, 6400
_SHARED_QUERIES, _N_SHARED_TEXTS = 2000, 500
_N_TEXTS, _N_REPEATS = 20_000, 5


def _comprehensiveness(explainer: FastAblation, texts: list[str], **keywords: Any) -> dict:
    chosen = [metrics.comprehensiveness]
    return faithfulness(explainer.forward_func, texts, explainer, metrics=chosen, **keywords)


def _run(*arguments: object) -> str:
    """Run a Python module as a user does, and return what it prints."""
    return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], text=True)


@torch.inference_mode()
def _predict_alone(classifier: TextClassifier, text: str) -> None:
    classifier.model(**classifier.tokenizer(text, return_tensors="pt"))


def measure_explain(run: Run) -> dict[str, float]:
    """Time one request, with a task's last default fit and without a fit."""
    task, explainer = TASKS[_SERVED[run.row]], last_fit(_SERVED[run.row])
    unfitted = partial(explain, task.given, queries=0, show_progress=False)
    predict, texts = partial(_predict_alone, task.given), task.texts[:_N_ALONE]
    return {
        "p_ms": round(1000 * statistics.median(cpu_timed(predict, x)[1] for x in texts), 1),
        "fitted": median_time_in_p(explainer.explain, predict, texts),
        "unfitted": median_time_in_p(unfitted, predict, texts),
    }


def measure_timed_fit(run: Run) -> dict[str, Any]:
    """Measure a fit with ``max_seconds``, which needs two idle cores."""
    explainer = FastAblation(load_classifier())
    seconds = wall_seconds(explainer.fit, data.sst2("train"), max_seconds=_MAX_SECONDS)
    return {
        "seconds": round(seconds, 1),
        "queries": explainer.report.queries,
        "precision": explainer.report.precision,
    } | SST2.measure(explainer.explain(SST2.texts, SST2.targets))


def _fit_on_news(classifier: TextClassifier, **options: Any) -> FastAblation:
    return FastAblation(classifier).fit(data.table("ag_news", "train")["text"], **options)


@cache
def _original_fit() -> FastAblation:
    return _fit_on_news(load_classifier(topic_model()))


@cache
def _retrained() -> TextClassifier:
    classifier, frame = load_classifier(topic_model()), data.table("ag_news", "train")
    torch.manual_seed(0)
    train(classifier.model, classifier.tokenizer, frame.sample(_N_RETRAINED, random_state=0))
    return classifier


def measure_retraining(run: Run) -> dict[str, Any]:
    """Measure what ``init_from`` saves after the AG News classifier is trained further."""
    explainer = old = _original_fit()
    if run.row != "original":
        limit = None if run.row == "whole" else old.report.queries // 3
        start = old if run.row == "init_from" else None
        explainer = _fit_on_news(_retrained(), init_from=start, max_queries=limit, seed=1)
    tested = random.Random(1).sample(list(data.table("ag_news", "test")["text"]), _N_TESTED)
    return _comprehensiveness(explainer, tested) | {"queries": explainer.report.queries}


def _fit_for_streams(folder: Path) -> None:
    _fit_on_news(load_classifier(topic_model()), max_queries=2000).save_pretrained(folder)


def _peak_of_stream(count: int) -> dict[str, float]:
    """Measure ``iter_explain`` on a generator of news stories."""
    in_fresh_process(_fit_for_streams, folder := data.CACHE / "streamed-explainer")
    explainer = FastAblation.from_pretrained(folder, load_classifier(topic_model()))
    texts = islice(cycle(data.table("ag_news", "test")["text"]), count)
    assert sum(1 for _ in explainer.iter_explain(texts)) == count
    return {"peak_gb": peak_gb()}


def _peak_of_fit(max_queries: int) -> dict[str, float]:
    """Measure ``fit`` when it is given all of IMDB's training reviews."""
    explainer = FastAblation(load_classifier(topic_model()))
    explainer.fit(list(data.table("imdb", "train")["text"]), max_queries=max_queries)
    return {"peak_gb": peak_gb()}


_PEAKS = {
    **{f"iter_explain, {n:,} texts": partial(_peak_of_stream, n) for n in (5000, 50_000)},
    **{f"fit, {n:,} queries": partial(_peak_of_fit, n) for n in (20_000, 200_000)},
}


def _work() -> None:
    explainer = FastAblation(load_classifier())
    explainer.fit(data.sst2("train"), max_queries=_SHARED_QUERIES, distributed=True)
    seconds = wall_seconds(explainer.explain, data.sst2("test")[:_N_SHARED_TEXTS], distributed=True)
    row = {"fit_seconds": round(explainer.report.seconds, 1), "explain_seconds": round(seconds, 1)}
    if os.environ["RANK"] == "0":
        found = _comprehensiveness(explainer, sentences("test"))
        print(json.dumps(row | {name: round(statistics.mean(x), 3) for name, x in found.items()}))


def measure_processes(run: Run) -> dict[str, float]:
    """Time a fit and explanations on SST-2 under ``torchrun``, with one thread in each process."""
    launch = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {run.row} --no-python".split()
    worker = [sys.executable, "-c", f"import {__name__} as x; x._work()"]
    return json.loads(_run("torch.distributed.run", *launch, *worker).splitlines()[-1])


def _write_page(page: Path) -> None:
    """Explain labelled news stories with the command."""
    with tempfile.TemporaryDirectory() as folder:
        others, stories, saved = (f"{folder}/{x}" for x in ("a.csv", "news.csv", "explainer"))
        data.table("ag_news", "test")[["text"]].to_csv(others, index=False)
        data.table("ag_news", "train")[:_N_TEXTS].to_csv(stories, index=False)
        model = ["--model", topic_model()]
        _run("captum_amortized", "fit", others, *model, "-o", saved, "--max-queries", 5000)
        flags = ["--explainer", saved, "--label-column", "label", "--word", "china"]
        _run("captum_amortized", "explain", stories, *model, *flags, "-o", page)


def measure_page(_: Run) -> dict[str, float | str]:
    """Return the page's size, and the CPU time of each change in ``chromium``, from the PATH."""
    from playwright.sync_api import sync_playwright

    _write_page(page := data.CACHE / "ag_news.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        opening, filtering = [], []
        for _ in range(_N_REPEATS):
            tab = browser.new_page()
            tab.goto(page.resolve().as_uri())
            opening.append(_cpu_seconds(tab))
            tab.fill("input", "oil prices")
            filtering.append(_cpu_seconds(tab) - opening[-1])
            tab.close()
        return {
            "megabytes": round(page.stat().st_size / 1e6, 1),
            "opening": round(statistics.median(opening), 2),
            "filtering": round(statistics.median(filtering), 2),
            "chromium": browser.version,
        }


def _cpu_seconds(tab: Any) -> float:
    """Wait until the tab is drawn, and return the CPU time of its process so far."""
    tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    session = tab.context.new_cdp_session(tab)
    session.send("Performance.enable")
    metrics = session.send("Performance.getMetrics")["metrics"]
    return next(x["value"] for x in metrics if x["name"] == "ProcessTime")


BENCHMARKS = {
    "cost/explain": Benchmark(_SERVED, measure_explain),
    "cost/timed-fit": Benchmark([_TIMED_FIT], measure_timed_fit, threads=2),
    "cost/retraining": Benchmark(_RETRAINING, measure_retraining),
    "cost/memory": Benchmark(_PEAKS, lambda run: in_fresh_process(_PEAKS[run.row])),
    "cost/processes": Benchmark(["1", "2"], measure_processes),
    "cost/html-page": Benchmark([f"{_N_TEXTS:,} AG News stories"], measure_page),
}


def _timed_fit_table() -> str:
    [row] = (rows := read_rows("cost/timed-fit")).values()
    peer, gradient = read_rows("texts/sst2")["AttnLRP"], "explain, queries=0"
    rows = {"AttnLRP": peer, gradient: read_rows("no-fit/sst2")[gradient]} | ours_in_bold(rows)
    columns = (
        {title: mean(key), "Difference from AttnLRP": difference(key, peer)}
        for key, title in MEASURES.items()
    )
    cost = "The fit took {seconds:.0f} seconds and {queries:,} queries.\n".format(**row)
    return table("Method", rows, *columns) + measured_with("cost/timed-fit") + cost


def _request_table() -> str:
    columns = {
        "One prediction (ms)": "{p_ms}",
        "FastAblation (predictions)": "{fitted:.2f}",
        "`explain(queries=0)` (predictions)": "{unfitted:.1f}",
    }
    return table("Model", read_rows("cost/explain"), columns)


def _processes_table() -> str:
    columns = {
        "Fit (s)": "{fit_seconds:.0f}",
        f"Explaining {_N_SHARED_TEXTS:,} texts (s)": "{explain_seconds:.0f}",
        "Comprehensiveness ↑": "{comprehensiveness:.2f}",
    }
    return table("Processes", read_rows("cost/processes"), columns) + measured_with(
        "cost/processes"
    )


def _retraining_table() -> str:
    rows = {_RETRAINING[name]: row for name, row in read_rows("cost/retraining").items()}
    columns = {"Queries": "{queries:,}", "Comprehensiveness ↑": interval("comprehensiveness")}
    return table("Fit", rows, columns)


def _memory_table() -> str:
    built = table("Job", read_rows("cost/memory"), {"Peak memory (GB)": "{peak_gb}"})
    return built + measured_with("cost/memory")


def _page_table() -> str:
    [row] = (rows := read_rows("cost/html-page")).values()
    times = {"Opening (CPU s)": "{opening}", "Filtering by a phrase (CPU s)": "{filtering}"}
    built = table("Texts", rows, {"Size (MB)": "{megabytes}"}, times)
    machine = read_machine("cost/html-page").partition(" on ")[2].partition(";")[0]
    return f"{built}\nMedians of {_N_REPEATS} runs of Chromium {row['chromium']} on {machine}.\n"


TABLES = {
    "fit-time": _timed_fit_table,
    "one-request": _request_table,
    "processes": _processes_table,
    "retraining": _retraining_table,
    "scale": _memory_table,
    "html-page": _page_table,
}
