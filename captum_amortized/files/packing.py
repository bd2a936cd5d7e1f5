"""Serializing and hashing tensors, plain values and dataclasses, without pickle."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python
from torch import Tensor

_CHECKSUM_SIZE = 32
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

T = TypeVar("T")


def pack(value: Any) -> bytes:
    """Return ``value`` as a checksum, a line of JSON and safetensors. Tuples become lists."""
    tensors: dict[str, Tensor] = {}

    def plain(item: Any) -> Any:
        if isinstance(item, Tensor):
            tensors[name := str(len(tensors))] = item.detach().cpu().contiguous().clone()
            return {"tensor": name}
        if isinstance(item, Mapping):
            return {"items": [[key, plain(x)] for key, x in item.items()]}
        return [plain(x) for x in item] if isinstance(item, list | tuple) else item

    body = json.dumps(plain(value)).encode() + b"\n" + safetensors.torch.save(tensors)
    return hashlib.sha256(body).digest() + body


def unpack(data: bytes, place: object) -> Any:
    """Return the value that ``pack`` was given, on the CPU. ``place`` names the file in errors."""
    checksum, body = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
    if hashlib.sha256(body).digest() != checksum:
        raise ValueError(f"{place} is damaged. Delete it, and its work will be done again.")
    document, _, rest = body.partition(b"\n")
    tensors = safetensors.torch.load(rest)
    return json.loads(
        document, object_hook=lambda x: tensors[x["tensor"]] if "tensor" in x else dict(x["items"])
    )


def digest(*values: object) -> str:
    """Return a hash that is the same in every run. Objects of unknown types count by their repr."""
    found = hashlib.sha256()
    for part in _parts(values):
        found.update(part)
    return found.hexdigest()[:32]


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield (
            value.detach()
            .cpu()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    elif isinstance(value, np.ndarray):
        yield from _parts(value.tolist()) if value.dtype.hasobject else [value.tobytes()]
    elif isinstance(value, Mapping | list | tuple):
        yield f"[{len(value)}".encode()
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _parts(item)
    else:
        yield _ADDRESS.sub("", f"{value!r},").encode(errors="backslashreplace")


def to_json(value: object) -> Any:
    """Return JSON values. Something that JSON lacks, such as a function, becomes ``None``."""
    return to_jsonable_python(value, fallback=lambda _: None)


def from_json(kind: type[T], values: object) -> T:
    """Rebuild and check a dataclass. An instance of it is returned as it is."""
    built: T = _adapter(kind).validate_python(values)  # type: ignore[arg-type]
    return built


_adapter = cache(TypeAdapter[Any])
