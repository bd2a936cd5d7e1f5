"""Results as lines of JSON, terminal text or a page, in a file or on standard output."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from captum_amortized.files.writing import replace_files

# JSON allows these in a string, but many programs would take them for the end of the line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def json_line(values: Mapping[str, Any]) -> str:
    """Strict JSON: NaN becomes null, and what JSON lacks, such as a date, becomes text."""
    line = json.dumps(_finite(values), ensure_ascii=False, default=str)
    return line.translate(_LINE_BREAKS) + "\n"


def encoded(text: str) -> bytes:
    """UTF-8, with half of a character spelled out."""
    return text.encode(errors="backslashreplace")


def wants_colour(output: Path | None = None) -> bool:
    """Whether text goes to a terminal, by the conventions of NO_COLOR and FORCE_COLOR."""
    if os.environ.get("NO_COLOR") or output is not None:
        return False
    return bool(os.environ.get("FORCE_COLOR")) or sys.stdout.isatty()


def is_replaceable(output: Path | None) -> bool:
    """Whether ``output`` is an ordinary file or will be one, unlike a pipe or a device."""
    return output is not None and (output.is_file() or not output.exists())


def write(parts: Iterable[str], output: Path | None) -> None:
    """Replace a file once all the parts are there, or pass them on as they come."""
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
