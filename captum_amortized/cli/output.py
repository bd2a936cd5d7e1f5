"""Writing a command's results, and showing expected errors as a message and an exit code."""

import errno
import json
import math
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from captum_amortized.errors import FaithfulnessWarning
from captum_amortized.files.access import printable, replace_files

if TYPE_CHECKING:
    from captum_amortized.report.report import Report

INTERRUPTED = 130

# JSON allows these in a string, but many programs would take them for the end of the line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


# The library's advice names Python's calls and keywords. These say the same for the command.
_COMMAND_TERMS = {
    r" Call evaluate\(inputs\) to do that\.| a lower learning_rate,": "",
    r"debias='pretraining' if the method has it, or ": "",
    r"explain\(model, inputs\)": "the explain command",
    r"\bwindows=True": "--windows",
    r"\b(granularity|removal)='(\w+)'": r"--\1 \2",
    r"(?<![\w'\"/-])(max|init)_(queries|seconds|length|from)=": r"--\1-\2 ",
    r"(?<![\w'\"/-])(max|init)_(queries|seconds|length|from)\b": r"--\1-\2",
}


def with_flags(message: str) -> str:
    """Return the library's message, with advice that names the command's flags."""
    for pattern, replacement in _COMMAND_TERMS.items():
        message = re.sub(pattern, replacement, message)
    return message


def for_command(report: "Report") -> "Report":
    """Return a report whose warnings name flags."""
    return replace(report, warnings=tuple(map(with_flags, report.warnings)))


class Failure(click.ClickException):
    """The work failed, or its result could not be written."""

    def format_message(self) -> str:
        return printable(self.message)


class BadInput(Failure):
    """The texts cannot be read."""

    exit_code = 3


class BadModel(Failure):
    """The model or the explainer cannot be loaded, or the model fails."""

    exit_code = 4


@contextmanager
def failing_as(failure: type[Failure]) -> Iterator[None]:
    """Raise expected errors as ``failure``, and those from the model as ``BadModel``."""
    try:
        yield
    except Exception as error:
        if _was_raised_by_model(error):
            raise BadModel(f"The model failed: {type(error).__name__}: {error}") from error
        is_expected = isinstance(error, OSError | ValueError | TypeError | FloatingPointError)
        # When a pipe's reader has gone, click exits without a message.
        if not is_expected or getattr(error, "errno", None) == errno.EPIPE:
            raise
        raise failure(str(error) if failure is BadInput else with_flags(str(error))) from error


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the distinct warnings for the user, which are still shown."""
    messages: list[str] = []

    def show(message: object, category: type[Warning], *_: object, **__: object) -> None:
        text = with_flags(str(message))
        if category in (UserWarning, FaithfulnessWarning) and text not in messages:
            messages.append(text)
        _show_warning(message)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield messages


class Commands(click.Group):
    """A group of commands that show warnings and errors without tracebacks."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(), failing_as(Failure):
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(INTERRUPTED)


def _was_raised_by_model(error: Exception) -> bool:
    if not hasattr(error, "__notes__"):  # The library marks such errors with a note.
        return False
    from captum_amortized.core.modules import is_the_models

    return is_the_models(error)


def _show_warning(message: object, *_: object, **__: object) -> None:
    click.echo(f"Warning: {printable(with_flags(str(message)))}", err=True)


def json_line(values: Mapping[str, Any]) -> str:
    """Return one line of strict JSON. NaN becomes null, and values such as dates become strings."""
    line = json.dumps(_finite(values), ensure_ascii=False, default=str)
    return line.translate(_LINE_BREAKS) + "\n"


def encoded(text: str) -> bytes:
    """Return the text as UTF-8, with any lone surrogate as a backslash escape."""
    return text.encode(errors="backslashreplace")


def wants_colour(output: Path | None = None) -> bool:
    """Whether to colour the text: on a terminal, unless NO_COLOR or FORCE_COLOR says otherwise."""
    if os.environ.get("NO_COLOR") or output is not None:
        return False
    return bool(os.environ.get("FORCE_COLOR")) or sys.stdout.isatty()


def is_replaceable(output: Path | None) -> bool:
    """Whether ``output`` is an ordinary file or will be one, unlike a pipe or a device."""
    return output is not None and (output.is_file() or not output.exists())


def write(parts: Iterable[str], output: Path | None) -> None:
    """Write the parts. An ordinary file is replaced at the end; a pipe gets each part at once."""
    if output is not None and is_replaceable(output):
        replace_files({output.resolve(): map(encoded, parts)})
        return
    with click.open_file(output or "-", "wb") as file:
        for part in parts:
            file.write(encoded(part))
            file.flush()


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
