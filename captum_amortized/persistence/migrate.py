"""Converting a save of an earlier format. Nothing else knows about those formats.

What changes an old explainer's scores, and cannot be absorbed by its weights, becomes an ordinary
setting: ``word_rule``, ``zero_at_baseline``, ``convert``, ``evidence``, ``is_plain`` and
``matched``.
"""

from typing import Any

import torch
from torch import Tensor

FORMAT_VERSION = 3

_N_LEVELS = 40
_TENSOR_KINDS = ("tensor", "image", "table")
_TEXT_KINDS = (
    "text",
    "entity",
    "answer",
    "zero_shot",
    "text_similarity",
    "text_function",
    "prompt",
)
_SPEC = ("shapes", "floating", "names", "columns", "channels_first", "zero_at_baseline")
# The keywords that give the training which a method had in its first version.
_FIRST_FORMS: dict[str, dict[str, Any]] = {
    "INVASE": {"debias": None},
    "HardKuma": {"per_example": False},
}


def migrate(settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Bring the contents of a folder to the current format, in place.

    Format 2 only added entries to format 1, so one step serves both.
    """
    if settings["format_version"] == FORMAT_VERSION:
        return
    settings |= {"lost_keywords": [], "lexicon": None} | settings
    settings["report"]["precision"] = settings.get("fit_precision", "model")
    is_first = settings.get("method_version", 1) == 1
    settings["blueprint"] |= {"is_private": False, "is_plain": is_first}
    if is_first and settings["built_in"]:
        settings["keywords"] |= _FIRST_FORMS.get(settings["method"], {})
    if (known := settings["fingerprint"]) is not None:
        settings["fingerprint"] = {"quantized": False, "matched": False} | known
    _migrate_model(settings["schema"])
    tensors.pop("calibration/confidence", None)  # It foretold another check.
    if (usual := tensors.pop("calibration/usual", None)) is not None:  # A mean and a deviation.
        normal = torch.special.ndtri((torch.arange(_N_LEVELS) + 0.5) / _N_LEVELS)
        tensors["calibration/levels"] = usual[0] + usual[1] * normal
    for name, moments in list(tensors.items()):
        if name.startswith("statistics/moments."):
            bounds = torch.stack([moments[0] - 10 * moments[1], moments[0] + 10 * moments[1]])
            tensors.setdefault(name.replace("moments", "range"), bounds)


def _migrate_model(schema: dict[str, Any]) -> None:
    kind = schema["kind"]
    schema.pop("format_version", None)
    if kind in _TEXT_KINDS:
        schema |= {"bound": {}, "word_rule": 2}
    if kind in _TENSOR_KINDS:
        schema["bound"] = {name: schema.pop(name, False) for name in _SPEC}
    if kind == "text":
        schema |= {"options": {}, "head": None, "fixed": None} | schema
        schema["word_rule"] = schema["options"].pop("word_rule", 1)
    if kind == "image":
        schema |= {"head": {}, "removal": "zero", "evidence": 1} | schema
    if kind == "table":
        table, pandas = schema["table"], {"name": "pandas", "layout": None, "schema": None}
        schema["convert"] = table.pop("convert", False)
        table |= {"format": pandas, "has_rare": True} | table
        for column in table["columns"]:
            column["partial"] = False
