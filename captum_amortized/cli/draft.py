"""The results of a run so far, from which the same run goes on after it was stopped."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from captum_amortized.files.packing import digest


class Draft:
    """A file of JSON lines that only grows.

    Attributes:
        path: The file.
        size: How many whole lines it had when it was opened. What followed them is dropped.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.size, end = path, 0, 0
        with path.open("a+b") as file:
            file.seek(0)
            with suppress(ValueError):
                for line in file:
                    if not line.endswith(b"\n") or not isinstance(json.loads(line), dict):
                        break
                    self.size, end = self.size + 1, end + len(line)
            file.truncate(end)

    def extend(self, lines: Iterable[bytes]) -> None:
        """Add lines as they come."""
        with self.path.open("ab") as file:
            for line in lines:
                file.write(line)
                file.flush()
            os.fsync(file.fileno())


@contextmanager
def drafting(output: Path, signature: object) -> Iterator[Draft]:
    """The draft of ``output`` for the run with that signature, removed if the block ends well."""
    path = output.with_name(f"{output.name}.{digest(signature)[:12]}.partial")
    lock = filelock.FileLock(path.with_suffix(".lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OSError(f"Another run is writing {output}.") from None
    try:
        yield Draft(path)
        path.unlink(missing_ok=True)
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
