"""The options that several commands share, each group of which arrives as one argument."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from captum_amortized.cli.failures import BadInput, failing_as
from captum_amortized.cli.formats import FORMATS, Source
from captum_amortized.cli.loading import ModelChoice
from captum_amortized.cli.records import Records, rereadable
from captum_amortized.display.tables import printable

Command = Callable[..., None]

#: The type of an option that names a file to write.
OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


def tell(message: str) -> None:
    """Say something on standard error, unless the command is to be quiet."""
    if not click.get_current_context().params.get("quiet"):
        click.echo(printable(message), err=True)


def with_texts(command: Command) -> Command:
    """Give a command ``records``: the rows of its file."""

    @functools.wraps(command)
    def reading(
        file: Path,
        file_format: str | None,
        encoding: str | None,
        text_column: str | None,
        pair_column: str | None,
        no_header: bool,
        keep: tuple[str, ...] = (),
        **others: Any,
    ) -> None:
        output = others.get("output")
        if output is not None and output.exists() and file.exists() and output.samefile(file):
            raise click.UsageError("--output would overwrite the input.")
        source = Source(file, str(file), file_format, encoding, text_column, not no_header)
        with failing_as(BadInput):
            source = click.get_current_context().with_resource(rereadable(source))
            records = Records(source, pair_column, keep)
        tell(f"Read {records.size:,} texts from {records.name} ({records.description}).")
        command(records=records, **others)

    return _decorated(
        reading,
        click.argument("file", type=click.Path(allow_dash=True, readable=False, path_type=Path)),
        click.option("--text-column", metavar="NAME", help="The column that holds the texts."),
        click.option("--pair-column", metavar="NAME", help="That of each pair's second text."),
        click.option("--no-header", is_flag=True, help="The columns are named 1, 2 and so on."),
        click.option(
            "--format",
            "file_format",
            type=click.Choice(FORMATS),
            help="How to read FILE, if its name and contents mislead.",
        ),
        click.option(
            "--encoding", metavar="NAME", callback=_encoding, help="Likewise, such as cp1251."
        ),
    )


def with_model(default: str | None = None) -> Callable[[Command], Command]:
    """Give a command ``model``, a ``ModelChoice``, and ``quiet``."""
    presence: dict[str, Any] = {"default": default} if default else {"required": True}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def choosing(model: str, device: str, trust_remote_code: bool, **others: Any) -> None:
            command(model=ModelChoice(model, device, trust_remote_code), **others)

        return _decorated(
            choosing,
            click.option(
                "--model", metavar="ID", help="A classifier's Hub id or folder.", **presence
            ),
            click.option("--device", default="cpu", show_default=True, help="Such as cuda."),
            click.option(
                "--trust-remote-code", is_flag=True, help="Run code that comes with the model."
            ),
            click.option("--quiet", "-q", is_flag=True, help="Show no progress."),
        )

    return decorate


def check_folder_of(output: Path) -> None:
    """Refuse, before any work is done, a file that could not be written."""
    if not output.parent.is_dir():
        raise click.BadParameter(f"there is no folder {output.parent}", param_hint="--output")


def _output_format(output: Path | None, given: str | None) -> str:
    """``"text"``, ``"jsonl"`` or ``"html"``: the one given, or the one in the file's name."""
    if output is None or str(output) == "-":
        return given or "text"
    check_folder_of(output)
    known = {".jsonl": "jsonl", ".ndjson": "jsonl", ".html": "html", ".htm": "html", ".txt": "text"}
    if found := given or known.get(output.suffix.lower()):
        return found
    raise click.UsageError("--output must end in .jsonl, .html or .txt, or come with --to.")


def with_output(command: Command) -> Command:
    """Give a command ``output``, which is ``None`` for standard output, and its format ``to``."""

    @functools.wraps(command)
    def checking(output: Path | None, to: str | None, **others: Any) -> None:
        to = _output_format(output, to)
        command(output=None if str(output) == "-" else output, to=to, **others)

    return _decorated(
        checking,
        click.option("--output", "-o", type=OUTPUT_FILE, help="A .jsonl, .html or .txt file."),
        click.option(
            "--to",
            type=click.Choice(["text", "jsonl", "html"]),
            help="What to write, to standard output or whatever the file's name.",
        ),
    )


def _decorated(command: Command, *decorators: Callable[[Command], Command]) -> Command:
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


def _encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    try:
        "a".encode(name or "ascii")
    except (LookupError, UnicodeError):
        raise click.BadParameter(f"{name!r} is no known encoding.") from None
    return name
