"""A folder of JSON settings, safetensors weights and a card, which is replaced all at once.

The weights' file is named after its contents, and the settings name that file. Replacing the
settings is therefore the one step at which a new save takes over from an old one.
"""

import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

FORMAT_VERSION = 1
SETTINGS_FILE = "explainer.json"

_FORMAT = "captum_amortized"
_CARD_FILE = "README.md"
_CARD_MARK = f"library_name: {_FORMAT}\n"
_WEIGHTS_FILE = re.compile(r"explainer-([0-9a-f]{16})\.safetensors")


def write_folder(
    folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor], card: str
) -> None:
    """Save into ``folder``, touching no file that an earlier save did not write."""
    copies = {name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}
    weights = safetensors.torch.save(copies)
    weights_name = f"explainer-{_digest(weights)}.safetensors"
    header = {"format": _FORMAT, "format_version": FORMAT_VERSION, "weights": weights_name}
    document = json.dumps(header | settings, indent=2) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    earlier = _read_settings(folder).get("weights") if (folder / SETTINGS_FILE).exists() else None
    _replace(folder / weights_name, weights)
    try:
        _replace(folder / SETTINGS_FILE, document.encode())
    except OSError:
        if earlier != weights_name:
            (folder / weights_name).unlink()
        raise
    if earlier != weights_name and _WEIGHTS_FILE.fullmatch(str(earlier)):
        (folder / str(earlier)).unlink(missing_ok=True)
    card_path = folder / _CARD_FILE
    if not card_path.exists() or _CARD_MARK.encode() in card_path.read_bytes():
        _replace(card_path, f"---\n{_CARD_MARK}---\n\n{card}".encode())


def read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings and the tensors of an intact save in a format that this version knows."""
    if not (folder / SETTINGS_FILE).is_file():
        raise FileNotFoundError(f"{folder} is not a saved explainer: it has no {SETTINGS_FILE}.")
    settings = _read_settings(folder)
    version = settings.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} was saved in format version {version}, which is newer than this "
            f"captum_amortized can read ({FORMAT_VERSION}). Upgrade the package."
        )
    named = _WEIGHTS_FILE.fullmatch(str(settings.get("weights")))
    if version != FORMAT_VERSION or named is None:
        raise ValueError(
            f"{folder / SETTINGS_FILE} is damaged: it names no valid format or weights."
        )
    path = folder / named[0]
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; {SETTINGS_FILE} names it as the weights.")
    if _digest(weights := path.read_bytes()) != named[1]:
        raise ValueError(f"{path} is damaged: its contents do not match the checksum in its name.")
    return settings, safetensors.torch.load(weights)


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS_FILE
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict) or settings.get("format") != _FORMAT:
        raise ValueError(f"{path} was not written by captum_amortized.")
    return settings


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
