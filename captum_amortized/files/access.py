"""Reading text files within limits on their size, and replacing files atomically."""

import codecs
import json
import os
import shutil
import unicodedata
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from chardetng_py import EncodingDetector

#: The most characters in one text.
LONGEST_TEXT = 10_000_000
#: The most characters in one line of a file. JSON may escape one character as twelve.
LONGEST_LINE = 200_000_000
#: The most levels of lists and objects in a JSON document.
DEEPEST_JSON = 100

# By these names chardetng means the extended encodings that Windows writes, and Python does not.
_PYTHON_NAMES = {"Shift_JIS": "cp932", "EUC-KR": "cp949", "Big5": "cp950", "GBK": "gb18030"}
_BLOCK_SIZE = 2**16

_OWNER_ONLY = 0o600


def check_text(text: str, place: str) -> str:
    """Return ``text``, or raise an error that names ``place`` if it is too long or not Unicode."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(
            f"{place} has {len(text):,} characters, and the limit for one text is {LONGEST_TEXT:,}."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{place} is not valid Unicode: {error.reason}.") from None
    return text


def bounded_lines(file: IO[str], name: object) -> Iterator[str]:
    """Yield a file's lines. Raise at a line that is too long, without reading the rest of it."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), start=1):
        if len(line) > LONGEST_LINE:
            raise ValueError(
                f"Line {number} of {name} is longer than the limit of {LONGEST_LINE:,} characters."
            )
        yield line


def parse_json(document: str | bytes, place: object) -> Any:
    """Return the value of a JSON document. Errors name ``place``."""
    too_deep = ValueError(f"{place} nests deeper than the limit of {DEEPEST_JSON} levels of JSON.")
    try:
        value = json.loads(document)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(DEEPEST_JSON):
        inner = (x.values() if isinstance(x, dict) else x for x in filter(_is_nested, level))
        if not (level := [x for items in inner for x in items if _is_nested(x)]):
            return value
    raise too_deep


def _is_nested(value: object) -> bool:
    return isinstance(value, dict | list)


def detect_encoding(path: Path) -> str:
    """Return Python's name for the file's most likely encoding, reading one block at a time.

    The standard library recognizes byte-order marks, UTF-16 and UTF-32. chardetng, which is
    Firefox's detector, tells UTF-8 and the code pages apart.
    """
    with path.open("rb") as file:
        if (encoding := json.detect_encoding(file.peek(4))) != "utf-8":
            return encoding
        detector = EncodingDetector()
        for block in iter(partial(file.read, _BLOCK_SIZE), b""):
            detector.feed(block, last=False)
    detector.feed(b"", last=True)
    name = detector.guess(tld=None, allow_utf8=True)
    return codecs.lookup(_PYTHON_NAMES.get(name, name)).name


@dataclass(frozen=True)
class TextFile:
    """A file's lines. Each iteration reads them again from the start, so none stay in memory.

    Attributes:
        path: The file.
        name: What error messages call the file.
        encoding: Python's name for its encoding.
        advice: What to tell the user if the file cannot be decoded.
    """

    path: Path
    name: str
    encoding: str
    advice: str

    def __iter__(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding) as file:
                # Concatenated files have byte-order marks at the start of later lines too.
                yield from (line.removeprefix("\ufeff") for line in bounded_lines(file, self.name))
        except UnicodeError as error:
            message = f"{self.name} is not valid {self.encoding}: {error}. {self.advice}"
            raise ValueError(message) from None


def first_filled_line(lines: Iterable[str]) -> str:
    """Return the first line that is not blank, stripped, or ``""`` if there is none."""
    return next((line.strip() for line in lines if line.strip()), "")


def is_one_value(lines: Iterable[str]) -> bool:
    """Whether JSON is one array or one object of several lines, and not a value on each line."""
    first, *second = [*islice(filter(None, map(str.strip, lines)), 2)] or [""]
    has_lists = first.endswith("]") and "".join(second).startswith("[")
    return first == "{" or (first.startswith("[") and not has_lists)


def json_items(lines: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    """Yield each item of JSON Lines, or of one JSON value that is read whole, after its place."""
    if is_one_value(lines):
        whole = parse_json("".join(lines), name)
        for number, item in enumerate(whole if isinstance(whole, list) else [whole], start=1):
            yield f"Item {number} of {name}", item
        return
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield (place := f"Line {number} of {name}"), parse_json(line, place)


def replace_files(
    contents: Mapping[Path, bytes | Iterable[bytes]], *, private: bool = False
) -> None:
    """Write every file under a temporary name, and then rename them in order.

    A full disk therefore changes nothing, and a killed process leaves each file either old or new.
    """
    temporaries = {
        path: path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp") for path in contents
    }
    try:
        for path, data in contents.items():
            try:
                temporaries[path].touch(_OWNER_ONLY if private else 0o666, exist_ok=False)
                with temporaries[path].open("wb") as file:
                    file.writelines([data] if isinstance(data, bytes) else data)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error
        for path, temporary in temporaries.items():
            move_over(temporary, path)
    finally:
        for temporary in temporaries.values():
            temporary.unlink(missing_ok=True)


def move_over(temporary: Path, path: Path) -> None:
    """Rename ``temporary`` to ``path``, keeping the permissions of any file that it replaces."""
    with suppress(OSError):
        shutil.copymode(path, temporary)
    temporary.replace(path)


def make_private(path: Path) -> None:
    """Create a file if it is missing, and let only its owner read it."""
    path.touch(_OWNER_ONLY)
    with suppress(OSError):  # Some file systems have no permissions.
        path.chmod(_OWNER_ONLY)


def printable(text: str) -> str:
    """Replace control characters with spaces, since a terminal would obey them."""
    return "".join(" " if unicodedata.category(char) == "Cc" else char for char in text)
