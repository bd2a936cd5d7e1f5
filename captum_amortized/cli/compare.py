"""The command that compares saved explainers with Captum's methods."""

import random
from pathlib import Path
from typing import Any

import click
from click import Choice, FloatRange, IntRange
from markupsafe import Markup

from captum_amortized.cli.options import (
    ModelChoice,
    load_explainer,
    option,
    tell,
    with_model,
    with_output,
    with_task,
    with_texts,
)
from captum_amortized.cli.output import json_line, write
from captum_amortized.cli.records import Records

# The name of each baseline's class in captum.attr. Random scores need no class.
_BASELINES = {
    "Random": "",
    "InputXGradient": "InputXGradient",
    "IntegratedGradients": "LayerIntegratedGradients",
    "FeatureAblation": "FeatureAblation",
    "KernelShap": "KernelShap",
    "Lime": "Lime",
}


@click.command()
@with_model()
@with_output
@with_texts
@with_task
@option(
    "--explainer saved",
    "A saved explainer's folder or Hub id. May be repeated.",
    "ID",
    multiple=True,
)
@option(
    "--against",
    f"A method to compare with: one of {', '.join(_BASELINES)}. May be repeated.",
    Choice(list(_BASELINES), case_sensitive=False),
    multiple=True,
    default=["Random", "IntegratedGradients", "Lime"],
    metavar="NAME",
)
@option("--sample", "How many texts to draw at random from FILE.", IntRange(1), default=50)
@option(
    "--top",
    "The fraction of top features that the metrics keep or remove.",
    FloatRange(0, 1, min_open=True),
    default=0.2,
)
@option("--queries", "How many samples or steps Captum's methods take per text.", IntRange(1))
@option("--seed", "The seed for drawing the texts, and for the methods.", IntRange(0), default=0)
def compare(
    records: Records,
    model: ModelChoice,
    saved: tuple[str, ...],
    against: tuple[str, ...],
    sample: int,
    top: float,
    queries: int | None,
    seed: int,
    output: Path | None,
    to: str,
    quiet: bool,
) -> None:
    """Compare explainers with Captum's methods in quality and cost, on texts from FILE.

    For a fair result, the explainers should have been fitted on other texts.
    """
    from captum import attr

    from captum_amortized import diagnostics
    from captum_amortized.display import page

    entries: dict[str, Any] = {source: model.explainer(source) for source in saved[:1]}
    load = model.language_model if records.has_prompts else model.classifier
    classifier = entries[saved[0]].forward_func if saved else load()
    entries |= {source: load_explainer(source, classifier) for source in saved[1:]}
    entries = {f"{x.get_name()} ({source})": x for source, x in entries.items()}
    drawn = set(random.Random(seed).sample(range(records.size), min(sample, records.size)))
    found = diagnostics.compare(
        classifier,
        [record.text for row, record in enumerate(records) if row in drawn],
        entries | {x: getattr(attr, _BASELINES[x], "random") for x in against},
        k=top,
        queries=queries,
        seeds=[seed],
        show_progress=not quiet,
    )
    if to == "html":
        tables = Markup(found._repr_html_())
        write(page.document("page.html", f"Explanations of {model.name}", body=tables), output)
    elif to == "jsonl":
        write(map(json_line, found.to_frame().reset_index().to_dict("records")), output)
    else:
        write([f"{found}\n"], output)
    if output is not None:
        tell(f"Wrote {output}.")
