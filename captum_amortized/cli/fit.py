"""The command that fits an explainer."""

import re
import tempfile
import warnings
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import Choice, FloatRange, IntRange
from click.core import ParameterSource

import captum_amortized
from captum_amortized.cli.options import (
    CLASSIFYING,
    GENERATING,
    MIN_QUERIES,
    ModelChoice,
    check_can_write_in,
    option,
    tell,
    with_model,
    with_task,
    with_texts,
)
from captum_amortized.cli.output import (
    INTERRUPTED,
    BadModel,
    Failure,
    failing_as,
    for_command,
    write,
)
from captum_amortized.cli.records import Records
from captum_amortized.errors import FaithfulnessWarning

if TYPE_CHECKING:
    from captum_amortized.base import AmortizedAttribution

# Read from the list of exports, since importing the methods would import torch.
_EXPORTS = (files("captum_amortized") / "__init__.pyi").read_text(encoding="utf-8")
_METHODS = sorted(re.findall(r"from \.methods\.\w+ import (\w+)", _EXPORTS))
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@with_model()
@with_texts
@with_task
@option("--output --explainer -o", "The folder to save the explainer in.", _FOLDER, required=True)
@option(
    "--method",
    f"The method to fit: one of {', '.join(_METHODS)}.",
    Choice(_METHODS, case_sensitive=False),
    default="FastAblation",
    metavar="NAME",
)
@option(
    "--granularity",
    "The unit of text that gets a score. For a context, the default is sentences.",
    Choice(["word", "token", "sentence", "document"]),
    default="word",
)
@option("--template", "A language model's prompt, with {context} and {question}.", "TEXT")
@option("--max-new-tokens", "The longest answer that the model may write.", IntRange(1))
@option(
    "--removal",
    "How a unit is removed from the text when the model is queried.",
    Choice(["delete", "mask", "pad"]),
    default="delete",
)
@option("--max-length", "Truncate each text to this many tokens.", IntRange(1))
@option("--max-queries", "The most model calls that the fit may make.", IntRange(MIN_QUERIES))
@option(
    "--max-seconds",
    "The time that the fit may take. The same seed may then give another fit.",
    FloatRange(0, min_open=True),
)
@option(
    "--precision",
    "With auto, training queries may use bfloat16 if it is faster and agrees with the model.",
    Choice(["auto", "model"]),
    default="auto",
)
@option("--epochs", "The most training passes over the model's outputs.", IntRange(1))
@option("--seed", "The same seed gives the same fit.", IntRange(0), default=0)
@option(
    "--checkpoint-dir",
    "A folder for checkpoints. Repeat the command to resume a stopped fit.",
    _FOLDER,
)
@option("--init-from", "The folder or Hub id of a saved explainer to continue training.", "ID")
def fit(
    records: Records, model: ModelChoice, output: Path, method: str, quiet: bool, **options: Any
) -> None:
    """Fit an explainer on the texts in FILE, save it, and print its report.

    The texts need no labels. Ctrl-C during training saves the best explainer so far.
    """
    check_can_write_in(output, "--output")
    if options["checkpoint_dir"] is not None:
        check_can_write_in(options["checkpoint_dir"], "--checkpoint-dir")
    from captum_amortized.models.registry import wrap_model
    from captum_amortized.persistence.folder import check_writable
    from captum_amortized.persistence.saved import SavedExplainer

    settings = {name: options.pop(name) for name in ("granularity", *CLASSIFYING, *GENERATING)}
    if click.get_current_context().get_parameter_source("granularity") is ParameterSource.DEFAULT:
        del settings["granularity"]  # Each kind of model has its own default.
    if options["init_from"] is not None:
        with failing_as(BadModel):
            SavedExplainer(options["init_from"])
    explainer = getattr(captum_amortized, method)(model.wrapped(records, **settings))
    has_earlier = bool(check_writable(output))
    warnings.simplefilter("ignore", FaithfulnessWarning)  # The printed report lists them.
    check = wrap_model(explainer.forward_func).checked
    texts = [record.text for record, refusal in records.with_refusals(check) if not refusal]
    try:
        explainer.fit(texts, show_progress=not quiet, **options)
    except Exception as error:
        if hasattr(error, "explainer"):  # Training got far enough to leave usable weights.
            _save(explainer, output, has_earlier=has_earlier)
        raise
    _save(explainer, output, has_earlier=has_earlier)
    write([f"{for_command(explainer.report)}\n"], None)
    if explainer.report.unfinished:
        click.get_current_context().exit(INTERRUPTED)


def _save(explainer: "AmortizedAttribution", folder: Path, *, has_earlier: bool) -> None:
    """Save the explainer. An unfinished one goes into a subfolder if it would replace another."""
    is_unfinished = explainer.report.unfinished
    folder = folder / "unfinished" if is_unfinished and has_earlier else folder
    try:
        explainer.save_pretrained(folder)
    except OSError as error:  # The disk filled up or went away during the fit.
        spare = tempfile.mkdtemp(prefix="captum-amortized-")
        explainer.save_pretrained(spare)
        raise Failure(f"Cannot save in {folder}: {error}. Saved in {spare} instead.") from error
    tell(f"Saved the {'unfinished ' if is_unfinished else ''}explainer in {folder}.")
