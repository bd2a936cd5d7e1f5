"""Fit FastSHAP to a sentiment model, then show what it says about new sentences."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from captum_amortized import FastSHAP
from captum_amortized.demo.page import render_page
from captum_amortized.display.markup import explanation_ansi

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MAX_QUERIES = 7000
NEW_SENTENCES = (
    "A warm, funny film with a wonderful cast.",
    "The plot is predictable and the jokes never land.",
    "It starts slowly, but the last half hour is magnificent.",
    "Beautiful to look at, yet hopelessly dull.",
    "I wasn't bored for a single minute.",
    "The soup arrived cold and the waiter was rude about it.",
    "Sturdy, quiet and easy to clean, even if the manual is confusing.",
    "Two talented actors are wasted on a lazy script.",
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the demo."""
    parser = argparse.ArgumentParser(prog="python -m captum_amortized.demo", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Hub id or a folder")
    parser.add_argument("--output", type=Path, default=Path("demo.html"), help="the page to write")
    parser.add_argument("--max-queries", type=int, default=MAX_QUERIES, help="the fit's budget")
    options = parser.parse_args(arguments)
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")

    from transformers import pipeline

    try:
        classifier = pipeline("text-classification", options.model)
    except OSError as error:
        sys.exit(f"Cannot load the model {options.model!r}: {error}")
    texts = files(__package__).joinpath("reviews.txt").read_text(encoding="utf-8").splitlines()
    print(f"Fitting FastSHAP to {options.model} on {len(texts)} model-written reviews.", flush=True)
    explainer = FastSHAP(classifier).fit(texts, max_queries=options.max_queries)

    started = time.perf_counter()
    explanations = explainer.explain(NEW_SENTENCES)
    milliseconds = 1000 * (time.perf_counter() - started) / len(explanations)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"\nNew sentences, predicted and explained in {milliseconds:.0f} ms each:\n")
    for explanation in explanations:
        print(explanation_ansi(explanation, colour=colour))
    print(f"\n{explainer.report}")

    page = render_page(options.model, explanations, explainer.report)
    options.output.write_text(page, encoding="utf-8")
    print(f"\nWrote {options.output.resolve()}")


if __name__ == "__main__":
    main()
