"""The command that explains a file's texts."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import Choice, IntRange

from captum_amortized import __version__
from captum_amortized.cli.options import (
    ModelChoice,
    option,
    tell,
    with_model,
    with_output,
    with_task,
    with_texts,
)
from captum_amortized.cli.output import (
    BadInput,
    encoded,
    failing_as,
    is_replaceable,
    json_line,
    recording_warnings,
    wants_colour,
    write,
)
from captum_amortized.cli.records import ALL, Records
from captum_amortized.files.access import move_over
from captum_amortized.files.cells import Truth
from captum_amortized.progress import progress_bar

if TYPE_CHECKING:
    from captum_amortized.base import AmortizedAttribution

Options = dict[str, Any]


@click.command()
@with_model()
@with_output
@with_texts
@with_task
@option(
    "--explainer saved", "A saved explainer's folder or Hub id. Without one, no fit is used.", "ID"
)
@option(
    "--keep",
    f"A column to copy to the output, or '{ALL}' for all. May be repeated.",
    "NAME",
    multiple=True,
)
@option(
    "--target", "The class to explain, by name or number. By default, the predicted class.", "LABEL"
)
@option(
    "--refine",
    "Improve the scores with up to this many further model calls per text.",
    IntRange(0),
    default=0,
)
@option(
    "--queries",
    "The same. With no explainer, by default 64, or 8 for a language model.",
    IntRange(0),
)
@option("--windows", "Explain long texts in windows, instead of truncating them.")
@option(
    "--readout",
    "Score each word by the effect of removing it alone, or by its Shapley value.",
    Choice(["ablation", "shapley"]),
)
@option(
    "--interactions",
    "Also find each text's N strongest pairs of words.",
    IntRange(0),
    default=0,
    metavar="N",
)
@option("--verify", "Check each explanation, and each cited source, with two further model calls.")
@option("--label-column", "The column of true classes, to find the mistakes.", "NAME")
@option(
    "--label-map",
    "The class that a label stands for; with nothing after =, no label. May be repeated.",
    "LABEL=CLASS",
    multiple=True,
)
@option(
    "--word words",
    "A word or phrase whose effect on each class the HTML page shows. May be repeated.",
    "WORD",
    multiple=True,
)
@option(
    "--evaluate n_evaluated",
    "On how many of the texts the HTML page measures the explanations, at five calls each.",
    IntRange(0),
    default=200,
    metavar="N",
)
def explain(
    records: Records,
    model: ModelChoice,
    saved: str | None,
    output: Path | None,
    to: str,
    quiet: bool,
    label_column: str | None,
    label_map: tuple[str, ...],
    words: tuple[str, ...],
    n_evaluated: int,
    queries: int | None,
    **options: Any,
) -> None:
    """Explain every text in FILE. Use - for standard input.

    If a run with --output is stopped, repeat the same command to resume it.
    """
    options["refine"] = (options["refine"] or None) if queries is None else queries
    _check_usage(options, words, to, is_fitted=saved is not None)
    cells = label_cells(records, label_column, label_map)

    from captum_amortized.cli.audit import Audit
    from captum_amortized.cli.rows import (
        WithoutFit,
        as_text,
        class_name,
        partial_output,
        per_entity,
        read_labels,
    )

    explainer: Any = model.explainer(saved) if saved else WithoutFit(model.wrapped(records))
    colour = wants_colour(output)
    if options["refine"] is None:
        del options["refine"]
    options["target"] = class_name(options["target"], explainer.outputs.labels, "--target")
    _check_method(explainer, options, words)
    records = per_entity(records, explainer.forward_func, has_labels=cells is not None)
    truths = None if cells is None else read_labels(cells, label_map, explainer.outputs)
    if not is_replaceable(output) and to != "html":
        quiet |= output is None and sys.stdout.isatty()
        rows = _explained(explainer, records, truths, 0, options, to, quiet=quiet)
        write(map(json_line, rows) if to == "jsonl" else as_text(rows, colour=colour), output)
        return

    # A page reads the rows several times, so they go to a file even if the page goes to a pipe.
    scratch = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    path = output if output and is_replaceable(output) else Path(scratch, "output")
    fit = (explainer.networks.state_dict(), explainer.report.to_dict()) if saved else vars(model)
    signature = (__version__, records.signature(), fit, sorted(options.items()), truths, to)
    with partial_output(path, signature) as done, recording_warnings() as warnings:
        if done.size:
            tell(f"Going on after the {done.size:,} texts that are already in {done.path}.")
        rows = _explained(explainer, records, truths, done.size, options, to, quiet=quiet)
        done.extend(encoded(json_line(row)) for row in rows)
        if to == "jsonl":
            path.touch()  # The result gets an ordinary file's permissions.
            move_over(done.path, path.resolve())
        elif to == "html":
            if all("error" in row for row in done):
                raise BadInput(f"Every row of {records.name} was skipped, so there is no page.")
            audit = Audit(done, records, explainer, options, words, n_evaluated, warnings)
            write(audit.to_html(Path(records.name).name, model.name), output)
        else:
            write(as_text(done, colour=colour), output)
    if output is not None:
        tell(f"Wrote {output}.")


def _check_usage(options: Options, words: Sequence[str], to: str, *, is_fitted: bool) -> None:
    """Refuse, before the model is loaded, options that do not go together."""
    if options["windows"] and options["interactions"]:
        raise click.UsageError("--windows cannot be combined with --interactions.")
    if options["interactions"] and options["refine"] == 0 and not is_fitted:
        raise click.UsageError("--interactions needs an --explainer, or --queries above 0.")
    if words and to != "html":
        raise click.UsageError("--word adds a table to the HTML page, so it needs that output.")
    if not all(map(str.strip, words)):
        raise click.BadParameter("it is empty.", param_hint="--word")


def _check_method(
    explainer: "AmortizedAttribution", options: Options, words: Sequence[str]
) -> None:
    """Refuse, before any text is explained, options that this explainer cannot follow."""
    if words and explainer.score_kind != "additive":
        raise click.UsageError(
            f"--word needs signed scores, and {explainer.get_name()} has none. Use FastAblation."
        )
    if (options["readout"] or options["interactions"]) and not explainer.has_surrogate:
        raise click.UsageError(
            f"{explainer.get_name()} offers no --readout or --interactions. Use FastAblation."
        )


def _explained(
    explainer: "AmortizedAttribution",
    records: Records,
    truths: Sequence[Truth] | None,
    start: int,
    options: Options,
    to: str,
    *,
    quiet: bool,
) -> Iterator[dict[str, Any]]:
    """Yield the output's rows, from the one with index ``start``. A skipped one has an "error"."""
    from captum_amortized.cli.rows import Result, is_mistake
    from captum_amortized.models.registry import wrap_model

    check = wrap_model(explainer.forward_func).checked
    inputs, originals = tee(records.with_refusals(check, start))
    texts = (x.text for x, refusal in inputs if not refusal)
    found = explainer.iter_explain(texts, **options)
    shown = progress_bar(
        originals, desc="Explaining", total=records.size, initial=start, unit="text", disable=quiet
    )
    n_truncated, advice = 0, "" if options["windows"] else " --windows explains them whole."
    for row, (record, refusal) in enumerate(shown, start):
        if refusal:
            yield {"error": refusal} | ({"columns": record.columns} if record.columns else {})
            continue
        explanation, truth = next(found), truths[row] if truths else None
        n_truncated += explanation.truncated
        advice *= explanation.focus is None and explanation.answer is None
        is_wrong = is_mistake(explanation, truth, explainer.outputs)
        yield Result(explanation, record.columns, truth, is_wrong).to_row(for_display=to != "jsonl")
    if n_truncated:
        tell(f"Truncated to fit the model: {n_truncated:,} texts.{advice}")


def label_cells(
    records: Records, column: str | None, label_map: Sequence[str]
) -> list[tuple[str, object]] | None:
    """Check the options for labels, and return the cells of their column if there is one."""
    if not all("=" in pair for pair in label_map):
        raise click.BadParameter("write LABEL=CLASS, as in pos=LABEL_1.", param_hint="--label-map")
    if column is None:
        if label_map:
            raise click.UsageError("--label-map needs --label-column.")
        return None
    with failing_as(BadInput):
        return records.cells(column, "--label-column")
