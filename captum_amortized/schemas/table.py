"""The schema of a ``TableModel``'s rows, with which its columns and its removal are saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any, cast

import torch

from captum_amortized.features.columns import Column, is_plain
from captum_amortized.features.core import Features, Tensors
from captum_amortized.features.sources import TensorRows, chunks, is_frame
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.table_model import TableModel
from captum_amortized.schemas.interface import Chunk, Context, Saved
from captum_amortized.schemas.tensor import TensorSchema


@dataclass(frozen=True)
class TableSchema(TensorSchema):
    """Frames and arrays are encoded by the model. Tensors are taken to be encoded already."""

    kind = "table"

    def save(self) -> Saved:
        settings, tensors = super().save()
        table = _table(self.model)
        described = {"columns": [x.save() for x in table._columns], "named": table._has_names}
        return settings | {"table": described}, tensors | {"background": table._background}

    @classmethod
    def _open(cls, model: ExplainedModel, inputs: Any, context: Context) -> TensorRows:
        table = _table(model)
        rows = inputs.double() if isinstance(inputs, torch.Tensor) else table.encode(inputs)
        opened = super()._open(model, rows, context)
        names = tuple(str(column.name) for column in table._columns) if table._has_names else None
        return TensorRows(opened.size, opened.load, names)

    def _batches(self, stream: Any, size: int) -> Iterator[Tensors]:
        """A stream holds rows, or whole frames, as ``read_csv(chunksize=...)`` gives them."""
        for are_frames, items in groupby(stream, is_frame):
            for part in items if are_frames else chunks(items, size):
                yield (_table(self.model).encode(part),)

    def _chunk(self, features: Features) -> Chunk:
        chunk, groups = super()._chunk(features), features.groups[0]
        if not torch.equal(groups.cpu(), torch.arange(groups.shape[1])[None]):
            return chunk
        cells = cache(partial(_shown, _table(self.model), features))
        return Chunk(
            features, lambda row: chunk.describe(row) | {"values": cells()[row]}, chunk.truncated
        )


def restore_table(model: Any, saved: Saved, *, with_removal: bool = True) -> TableModel:
    """``model`` with the saved columns and removal. A ``TableModel`` must have those already."""
    described, background = saved[0]["table"], saved[1]["background"]
    if not isinstance(model, TableModel):
        if not all(map(is_plain, described["columns"])):
            raise ValueError(
                "This explainer's table has labels or categories that cannot be saved, such as "
                "intervals. Pass TableModel(model, data) as the model, with the data of the fit."
            )
        columns = [Column(**x) for x in described["columns"]]
        return TableModel._assembled(model, columns, described["named"], background)
    if len(model._columns) != len(described["columns"]):
        raise ValueError(_OTHER_TABLE.format("columns"))
    for column, theirs in zip(model._columns, described["columns"], strict=True):
        _catch_up(column, theirs)
    if with_removal and not torch.equal(model._background, background):
        raise ValueError(_OTHER_TABLE.format("values for removed cells"))
    return model


_OTHER_TABLE = (
    "The explainer was fitted with other {} than this TableModel has. Make that from the same "
    "data, or pass the model itself."
)


def _catch_up(column: Column, theirs: dict[str, Any]) -> None:
    """Either may have met more categories since they were alike."""
    ours = column.save()
    known, saved = ours["categories"] or [], theirs["categories"] or []
    later = saved[len(known) :]
    is_alike = ours | {"categories": known[: len(saved)]} == theirs | {
        "categories": saved[: len(known)]
    }
    if not is_alike or not is_plain({"name": "", "categories": later}):
        raise ValueError(_OTHER_TABLE.format(f"values in the column {column.name!r}"))
    if column.categories is not None:
        column.categories += later


def _table(model: ExplainedModel) -> TableModel:
    return cast(TableModel, model.forward_func)


def _shown(table: TableModel, features: Features) -> list[tuple[str, ...]]:
    frame = table.decode(features.inputs[0])
    columns = (zip(cells.tolist(), cells.isna(), strict=True) for _, cells in frame.items())
    texts = (
        ["missing" if gap else f"{x:.6g}" if isinstance(x, float) else str(x) for x, gap in column]
        for column in columns
    )
    return list(zip(*texts, strict=True))
