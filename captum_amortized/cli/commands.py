"""The entry point, and the command that shows the package on sample reviews."""

import os
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from click import FloatRange, IntRange

from captum_amortized import __version__
from captum_amortized.cli.compare import compare
from captum_amortized.cli.explain import explain
from captum_amortized.cli.fit import fit
from captum_amortized.cli.options import (
    MIN_QUERIES,
    OUTPUT_FILE,
    ModelChoice,
    check_output_file,
    option,
    tell,
    with_model,
)
from captum_amortized.cli.output import Commands, for_command, wants_colour, write
from captum_amortized.demo import MODEL, NEW_SENTENCES, reviews
from captum_amortized.errors import FaithfulnessWarning


@click.command()
@with_model(MODEL)
@option("--output -o", "The HTML page to write.", OUTPUT_FILE, default="demo.html")
@option(
    "--max-queries",
    "The most model calls that the fit may make.",
    IntRange(MIN_QUERIES),
    default=7000,
)
@option(
    "--max-seconds", "The time that the fit may take.", FloatRange(0, min_open=True), default=50
)
def demo(
    model: ModelChoice, output: Path, max_queries: int, max_seconds: float, quiet: bool
) -> None:
    """Explain sentences with a sentiment model: at once, and then with a fitted explainer."""
    check_output_file(output)
    from captum_amortized import FastAblation, explain
    from captum_amortized.display.check import legend
    from captum_amortized.display.page import Article, document, explanation_ansi

    def show(heading: str, call: Callable[..., Any], texts: Sequence[str]) -> Any:
        started = time.perf_counter()
        found = call(texts, verify=True)
        milliseconds = 1000 * (time.perf_counter() - started) / len(found)
        shown = (explanation_ansi(x, colour=wants_colour()) for x in found)
        lines = (
            f"\n{heading}, explained and checked in {milliseconds:,.0f} ms each:\n",
            *shown,
            "",
        )
        write((f"{line}\n" for line in lines), None)
        return found

    classifier, texts = model.classifier(), reviews()
    tell(f"The model runs on the device {model.find_device()}; --device chooses another.")
    show("With no fit", partial(explain, classifier, show_progress=False), NEW_SENTENCES[:3])
    tell(f"Fitting FastAblation to {model.name} on {len(texts)} model-written reviews.")
    explainer = FastAblation(classifier)
    with warnings.catch_warnings(action="ignore", category=FaithfulnessWarning):  # See the report.
        explainer.fit(
            texts, max_queries=max_queries, max_seconds=max_seconds, show_progress=not quiet
        )
    explanations = show("After the fit", explainer.explain, NEW_SENTENCES)
    report = for_command(explainer.report)
    write([f"{report}\n"], None)
    parts = document(
        "demo.html",
        "Explanations for the cost of one prediction",
        model=model.name,
        legend=legend(explanations[0]),
        articles=[Article.of(number, x) for number, x in enumerate(explanations, start=1)],
        report=report,
    )
    write(parts, output)
    tell(f"Wrote {output.resolve()}.")


@click.group(
    cls=Commands,
    commands=[demo, fit, explain, compare],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Explain a Hugging Face text classifier for the cost of one prediction.

    Exit codes: 1 the work failed, 2 wrong usage, 3 unreadable input, 4 an unusable model or
    explainer, 130 interrupted.
    """
    # By default, torch's idle threads spin. If another job holds a core, they then keep the working
    # threads from running. OpenMP reads this when torch is imported, which comes later.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
