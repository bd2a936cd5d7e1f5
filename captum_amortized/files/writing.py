"""Files that are replaced whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path


def replace_files(contents: Mapping[Path, bytes | Iterable[bytes]]) -> None:
    """Write every file beside its place, and only then move each there, in order.

    A full disk therefore changes nothing, and a kill leaves each file either old or new.
    """
    drafts = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp") for path in contents}
    try:
        for path, data in contents.items():
            try:
                with drafts[path].open("xb") as file:
                    file.writelines([data] if isinstance(data, bytes) else data)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from error
        for path, draft in drafts.items():
            move_over(draft, path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def move_over(draft: Path, path: Path) -> None:
    """Put a file in the place of another, with that one's permissions."""
    with suppress(OSError):
        shutil.copymode(path, draft)
    draft.replace(path)
