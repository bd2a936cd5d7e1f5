"""A saved explainer's folder: JSON settings, safetensors weights and a model card.

The weights' file is named after its checksum, and the settings name that file. Replacing the
settings therefore switches from the old save to the new one in a single step. The weights also
hold a checksum of the settings, so a change to either file is detected.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from captum_amortized.files.access import parse_json, replace_files
from captum_amortized.persistence.migrate import FORMAT_VERSION

SETTINGS_FILE = "explainer.json"

_FORMAT = "captum_amortized"
_CARD_FILE = "README.md"
_LOCK_FILE = ".explainer.lock"
_WEIGHTS_FILE = re.compile(r"explainer-([0-9a-f]{16})\.safetensors")
_WEIGHTS_PATTERN = "explainer-*.safetensors"
_CHECKSUM_KEY = "checksum/settings"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def write_folder(
    folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor], card: str
) -> None:
    """Save into ``folder``, touching no file that an earlier save did not write."""
    header = {"format": _FORMAT, "format_version": FORMAT_VERSION}
    copies = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    weights = safetensors.torch.save(copies | {_CHECKSUM_KEY: _checksum(header | settings)})
    weights_name = f"explainer-{_digest(weights)}.safetensors"
    document = json.dumps(header | {"weights": weights_name} | settings, indent=2) + "\n"
    contents = {folder / weights_name: weights, folder / SETTINGS_FILE: document.encode()}

    with _locked(folder):
        earlier = check_writable(folder)
        card_path = folder / _CARD_FILE
        if not card_path.exists() or _is_signed(card_path.read_bytes()):
            text = f"---\nlibrary_name: {_FORMAT}\n---\n\n{card}"
            contents[card_path] = _signed(text.encode(errors="backslashreplace"))
        replace_files(contents)
        if earlier != weights_name and _WEIGHTS_FILE.fullmatch(earlier):
            (folder / earlier).unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Create the folder, and make other threads and processes wait before they save into it."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK_FILE):
        try:
            yield
        finally:
            # A waiting save notices the deletion. On Windows, filelock deletes the file itself.
            with suppress(OSError):
                (folder / _LOCK_FILE).unlink()


def check_writable(folder: Path) -> str:
    """Create the folder, and return the name of an earlier save's weights, or ``""``.

    Raise if the folder has a settings file that this package did not write.
    """
    folder.mkdir(parents=True, exist_ok=True)
    return str(_read_settings(folder).get("weights")) if (folder / SETTINGS_FILE).exists() else ""


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """Return a local folder. An ``owner/name`` that is not a path is downloaded from the Hub."""
    folder = Path(source)
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)) or folder.parent.exists():
        if revision is not None:
            raise ValueError(
                f"revision={revision!r} applies to an owner/name on the Hugging Face Hub, but "
                f"{source} is a local path."
            )
        return folder
    from huggingface_hub import snapshot_download

    patterns = [SETTINGS_FILE, _WEIGHTS_PATTERN]
    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source} is no folder, and could not be fetched from the Hugging Face Hub: {error}"
        ) from error


def read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings and tensors of a save. Raise if it is damaged or too new.

    Reading takes no lock, because the folder may be read-only. If another save deletes the
    weights after the settings were read, that newer save is read instead.
    """
    path = folder / SETTINGS_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a saved explainer: it has no {SETTINGS_FILE}.")
    while True:
        before = path.stat()
        try:
            return _read_once(folder)
        except FileNotFoundError:
            after = path.stat()
            if (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns):
                raise


def _read_once(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    settings = _read_settings(folder)
    version = settings.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} was saved in format version {version}, which is newer than this "
            f"captum_amortized can read ({FORMAT_VERSION}). Upgrade the package."
        )
    named = _WEIGHTS_FILE.fullmatch(str(settings.get("weights")))
    if version not in range(1, FORMAT_VERSION + 1) or named is None:
        raise ValueError(
            f"{folder / SETTINGS_FILE} is damaged: it names no valid format or weights."
        )
    path = folder / named[0]
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; {SETTINGS_FILE} names it as the weights.")
    if _digest(weights := path.read_bytes()) != named[1]:
        raise ValueError(f"{path} is damaged: its contents do not match the checksum in its name.")
    try:
        tensors = safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} holds no safetensors: {error}") from None
    if (
        _CHECKSUM_KEY not in tensors
        or tensors[_CHECKSUM_KEY].tolist() != _checksum(settings).tolist()
    ):
        raise ValueError(
            f"{folder / SETTINGS_FILE} is damaged or was edited: it does not match the checksum "
            f"in {path.name}."
        )
    return settings, tensors


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS_FILE
    settings = parse_json(path.read_bytes(), path)
    if not isinstance(settings, dict) or settings.get("format") != _FORMAT:
        raise ValueError(f"{path} was not written by captum_amortized.")
    return settings


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _signed(card: bytes) -> bytes:
    """Append the card's checksum, from which a later save can tell whether it was edited."""
    return card + f"\n<!-- {_digest(card)} -->\n".encode()


def _is_signed(card: bytes) -> bool:
    return card == _signed(card.rpartition(b"\n<!-- ")[0])


def _checksum(settings: dict[str, Any]) -> Tensor:
    """Return a checksum of the settings' values, which ignores indentation and line ends."""
    values = {key: x for key, x in json.loads(json.dumps(settings)).items() if key != "weights"}
    checksum = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()
    return torch.tensor(list(checksum), dtype=torch.uint8)
