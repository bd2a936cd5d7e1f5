"""A table's columns and its rule of removal, apart from any model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from importlib import import_module
from typing import Any

import numpy as np
import pandas
import pyarrow as pa
import scipy.sparse
import torch
from torch import Tensor

from captum_amortized.core.containers import NO_INPUTS, is_frame, is_hub_dataset, iter_items
from captum_amortized.core.estimator import Estimator
from captum_amortized.core.features import REMOVED
from captum_amortized.core.privacy import FEWEST_INPUTS, distinct_rows
from captum_amortized.errors import check_choice
from captum_amortized.models.table.columns import (
    Column,
    NewValues,
    decode_numbers,
    encode_numbers,
    from_text,
    holds_exactly,
    is_loadable,
    to_text,
)

_MOST_BACKGROUND_ROWS = 1000
_MOST_DENSE_CELLS = 2**25
# Fewer rows than this have no common values. They count as a setting, as background rows do.
_FEWEST_ROWS = 10
_OTHER_TABLE = (
    "The explainer was fitted with other {} than this TableModel has. Make that from the same "
    "data, or pass the model itself."
)


@dataclass(frozen=True)
class TableFormat:
    """The type of table that the user gave, and that the model therefore gets.

    Attributes:
        name: ``"pandas"``, which includes arrays and lists; ``"polars"``; ``"arrow"``; or
            ``"sparse_matrix"`` or ``"sparse_array"``, for SciPy's two kinds.
        layout: For a sparse table, its storage format, such as ``"csr"``.
        schema: For polars and Arrow, the columns' types with their metadata.
    """

    name: str = "pandas"
    layout: str | None = None
    schema: pa.Schema | None = None

    @classmethod
    def of(cls, rows: Any) -> "TableFormat":
        """Return the format of ``rows``."""
        if scipy.sparse.issparse(rows):
            is_matrix = isinstance(rows, scipy.sparse.spmatrix)
            return cls("sparse_matrix" if is_matrix else "sparse_array", rows.format)
        if (table := _as_arrow(rows)) is not None:
            return cls(
                "polars" if _is_polars(rows) else "arrow", schema=table.schema.remove_metadata()
            )
        return cls()

    def from_frame(self, frame: pandas.DataFrame) -> Any:
        """Convert decoded rows to a pandas, polars or Arrow table."""
        if self.schema is None:
            return frame
        arrays = [pa.chunked_array(cells) for _, cells in frame.items()]
        # A new value may not fit a column's type, and is then handed over in a wider one.
        fields = (x.with_type(y.type) for x, y in zip(self.schema, arrays, strict=True))
        table = pa.Table.from_arrays(arrays, schema=pa.schema(fields))
        return import_module("polars").from_arrow(table) if self.name == "polars" else table

    def from_array(self, array: np.ndarray) -> Any:
        """Convert decoded rows to a sparse table, if that is the format."""
        if self.layout is None:
            return array
        kind = scipy.sparse.csr_matrix if self.name == "sparse_matrix" else scipy.sparse.csr_array
        return kind(array).asformat(self.layout)

    def save(self) -> dict[str, Any]:
        """Return JSON values."""
        schema = None if self.schema is None else to_text(pa.Table.from_batches([], self.schema))
        return {"name": self.name, "layout": self.layout, "schema": schema}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "TableFormat":
        """Rebuild the format that ``save`` returned."""
        schema = saved["schema"] and from_text(saved["schema"]).schema
        return cls(saved["name"], saved["layout"], schema)


def is_table(value: Any) -> bool:
    """Whether ``value`` is a whole table, rather than one row of a stream."""
    return (
        is_frame(value)
        or is_hub_dataset(value)
        or scipy.sparse.issparse(value)
        or isinstance(value, pa.Table | pa.RecordBatch)
    )


def has_labels(rows: Any) -> bool:
    """Whether the rows' cells are found by name."""
    if scipy.sparse.issparse(rows):
        return False
    first = rows[0] if isinstance(rows, list) and rows else rows
    return is_table(rows) or hasattr(first, "keys")


def as_frame(rows: Any) -> pandas.DataFrame:
    """Convert a table, an array, a list of rows, or a single row with labels to a pandas frame."""
    rows = rows.detach().cpu().numpy() if isinstance(rows, Tensor) else rows
    rows = rows.toarray() if scipy.sparse.issparse(rows) else rows
    if (table := _as_arrow(rows)) is not None:
        frame = table.to_pandas(types_mapper=pandas.ArrowDtype, ignore_metadata=True)
    elif is_hub_dataset(rows):
        frame = pandas.DataFrame(iter_items(rows))
    elif is_frame(rows):
        frame = rows if isinstance(rows, pandas.DataFrame) else rows.to_pandas()
    elif hasattr(rows, "keys") and all(np.ndim(x) == 0 for x in dict(rows).values()):
        frame = pandas.DataFrame([dict(rows)])
    elif isinstance(rows, list | np.ndarray | dict) and not (len(rows) and _is_flat(rows)):
        if isinstance(rows, list) and not has_labels(rows) and len(set(map(len, rows))) > 1:
            raise ValueError("The rows differ in length.")  # Pandas would pad them.
        frame = pandas.DataFrame(rows)
    else:
        raise TypeError(
            f"A model of tables reads a data frame, or an array of rows; got {rows!r:.60}."
        )
    if frame.empty:
        raise ValueError(NO_INPUTS)
    if frame.columns.has_duplicates:
        raise ValueError(
            f"The column {frame.columns[frame.columns.duplicated()][0]!r} is there twice."
        )
    return frame


def _is_polars(rows: object) -> bool:
    return is_frame(rows) and any(x.__module__.startswith("polars.") for x in type(rows).__mro__)


def _as_arrow(rows: Any) -> pa.Table | None:
    if _is_polars(rows):
        return rows.to_arrow()
    return pa.table(rows) if isinstance(rows, pa.Table | pa.RecordBatch) else None


def _is_flat(rows: Any) -> bool:
    if isinstance(rows, dict) or hasattr(rows[0], "keys") or isinstance(rows[0], list | tuple):
        return False
    return np.ndim(rows[0]) != 1


@dataclass
class Table:
    """How rows become numbers, and what removed cells become.

    Attributes:
        format: The type of table that the model gets.
        has_names: Whether cells are found by their columns' names.
        background: The encoded rows that fill removed cells.
        is_typical: Whether those are means and modes of data at hand.
        has_rare: Whether it holds values that only a few rows have.
        new_values: The other values of the rows that ``TableModel.encode`` was given.
    """

    columns: list[Column]
    format: TableFormat
    has_names: bool
    background: Tensor = field(default_factory=lambda: torch.empty(0))
    is_typical: bool = False
    has_rare: bool = False
    new_values: NewValues = field(default_factory=NewValues)

    @classmethod
    def of(cls, data: Any, removal: Any) -> "Table":
        """Describe the user's rows, for the ``removal`` keyword."""
        table = cls([], TableFormat.of(data), has_labels(data), is_typical=isinstance(removal, str))
        if scipy.sparse.issparse(data):  # Evenly spaced rows stand in for a large matrix.
            data = data.tocsr()[:: data.shape[0] * data.shape[1] // _MOST_DENSE_CELLS + 1]
        frame = as_frame(data)
        table.columns = [Column.of(cells) for _, cells in frame.items()]
        table.has_rare = len(frame) < _FEWEST_ROWS
        fewest = 1 if table.has_rare else FEWEST_INPUTS
        distinct = table.learn(frame, fewest).numpy()
        if table.is_typical:
            check_choice("removal", removal, ("mean", "mode"))
            pairs = zip(table.columns, table.encode(frame).numpy().T, strict=True)
            typical = [x.typical(y, distinct, fewest, by_mean=removal == "mean") for x, y in pairs]
            rows = torch.tensor(typical, dtype=torch.float64).T.unique_consecutive(dim=0)
        else:
            table.learn(removal, 1)
            rows = table.encode(table.select(removal))
        if len(rows) > _MOST_BACKGROUND_ROWS:
            raise ValueError(
                f"removal has {len(rows):,} rows, and every query runs the model on each. Pass at "
                f"most {_MOST_BACKGROUND_ROWS:,}; a sample of 20 to 100 is usual."
            )
        table.background = rows.contiguous()
        return table

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"new_values": NewValues()}

    @property
    def baselines(self) -> Tensor:
        """One encoded row, with which Captum's perturbation methods follow the rule of removal."""
        rows = self.background
        return rows.clone() if len(rows) == 1 else torch.full_like(rows[:1], REMOVED)

    @property
    def is_coded(self) -> tuple[bool, ...]:
        """Which columns hold codes of categories."""
        return tuple(column.categories is not None for column in self.columns)

    def learn(self, rows: Any, fewest: int = FEWEST_INPUTS) -> Tensor:
        """Add the categories that enough distinct rows have, and return those rows' indices."""
        frame = self.select(rows)
        distinct = distinct_rows([self.encode(frame, NewValues())], are_cells=True)
        for i, column in enumerate(self.columns):
            if column.categories is not None:
                column.learn(frame.iloc[distinct.numpy(), i], fewest)
        return distinct

    def select(self, rows: Any) -> pandas.DataFrame:
        """Return the rows as a frame of this table's columns, in order."""
        frame, names = as_frame(rows), [column.name for column in self.columns]
        if self.has_names and has_labels(rows):
            if absent := [name for name in names if name not in frame.columns]:
                raise ValueError(f"The rows lack the columns {absent!r:.300}.")
            frame = frame[names]
        if frame.shape[1] != len(names):
            raise ValueError(f"The rows have {frame.shape[1]} columns, and need {len(names)}.")
        return frame

    def encode(self, frame: pandas.DataFrame, new_values: NewValues | None = None) -> Tensor:
        """Return a selected frame as numbers. Rare and new values go into ``new_values``."""
        new_values = self.new_values if new_values is None else new_values
        if self._matrix_dtype is not None and all(map(_is_plain_number, set(frame.dtypes))):
            return torch.from_numpy(np.ascontiguousarray(encode_numbers(frame.to_numpy(float))))
        pairs = zip(self.columns, frame.items(), strict=True)
        numbers = [column.encode(cells, new_values) for column, (_, cells) in pairs]
        return torch.from_numpy(np.stack(numbers, axis=1))

    def decode(self, rows: Tensor, new_values: NewValues) -> pandas.DataFrame:
        """Return encoded rows as a frame."""
        pairs = zip(self.columns, self._as_array(rows).T, strict=True)
        return pandas.DataFrame({column.name: column.decode(x, new_values) for column, x in pairs})

    def _as_array(self, rows: Tensor) -> np.ndarray:
        if rows.dim() != 2 or rows.shape[1] != len(self.columns):
            raise ValueError(
                f"Expected rows of {len(self.columns)} columns, from encode(); got shape "
                f"{tuple(rows.shape)}."
            )
        return rows.detach().cpu().double().numpy()

    @property
    def _matrix_dtype(self) -> np.dtype[Any] | None:
        """The type of an unnamed table of plain numbers, which needs no work column by column."""
        dtypes = {"" if x.categories is not None else x.dtype for x in self.columns}
        if (
            self.has_names
            or len(dtypes) > 1
            or not (name := dtypes.pop()).startswith(("float", "int", "uint"))
        ):
            return None
        return np.dtype(name)

    def for_model(self, estimator: Estimator, rows: Tensor, new_values: NewValues) -> Any:
        """Decode rows into what the model reads."""
        if (dtype := self._matrix_dtype) is not None:
            numbers = decode_numbers(self._as_array(rows))
            fits = dtype.kind == "f" or holds_exactly(dtype, numbers)
            return self.format.from_array(numbers.astype(dtype) if fits else numbers)
        if estimator.reads_dictionaries:  # A missing cell is an absent key.
            records = self.decode(rows, new_values).to_dict("records")
            return [{k: x for k, x in row.items() if pandas.isna(x) is not True} for row in records]
        table = self.format.from_frame(self.decode(rows, new_values))
        owner = estimator.owner
        was_fitted_on_arrays = hasattr(owner, "n_features_in_") and not (
            hasattr(owner, "feature_names_in_") or hasattr(owner, "feature_name_")
        )
        if self.has_names and not was_fitted_on_arrays:
            return table
        array = (table.to_pandas() if self.format.name == "arrow" else table).to_numpy()
        return self.format.from_array(array)

    def save(self) -> dict[str, Any]:
        """Return all but the background rows, as JSON values."""
        columns, names = [column.save() for column in self.columns], self.has_names
        return {
            "columns": columns,
            "named": names,
            "format": self.format.save(),
            "has_rare": self.has_rare,
        }

    @classmethod
    def load(cls, saved: dict[str, Any], background: Tensor, own: "Table | None") -> "Table":
        """Return the saved table. The user's ``own`` must agree with it, and then serves."""
        if own is None and not all(map(is_loadable, saved["columns"])):
            raise ValueError(
                "This explainer's table has labels or categories that cannot be saved, such as "
                "intervals. Pass TableModel(model, data) as the model, with the data of the fit."
            )
        columns = list(map(Column.load, saved["columns"]))
        loaded = cls(columns, TableFormat.load(saved["format"]), saved["named"], background)
        loaded.has_rare = saved["has_rare"]
        if own is None:
            return loaded
        if len(own.columns) != len(columns):
            raise ValueError(_OTHER_TABLE.format("columns"))
        pairs = list(zip(own.columns, saved["columns"], strict=True))
        is_same = torch.equal(own.background, background)
        # An earlier version had other rules for columns and typical values, which its saves keep.
        if loaded.has_rare and not (is_same and own.save() == saved):
            loaded.columns = [_as_saved(x, y, own.new_values) for x, y in pairs]
            removal = own.decode(own.background, own.new_values)
            if own.is_typical or torch.equal(loaded.encode(removal), background):
                return loaded
        for column, theirs in pairs:
            _add_saved_categories(column, theirs)
        if not is_same:
            raise ValueError(_OTHER_TABLE.format("values for removed cells"))
        return own


def _as_saved(ours: Column, saved: dict[str, Any], rare: Iterable[Any]) -> Column:
    """Rebuild a saved column. Values that were saved only as text are found among the user's."""
    values = (*rare, *(ours.levels or ()), *(ours.categories or ()))
    column, known = Column.load(saved), {str(x): x for x in values}
    if column.name != ours.save()["name"]:
        raise ValueError(_OTHER_TABLE.format("columns"))
    parse = Decimal if ours.categories is None else known.__getitem__
    column.name = ours.name
    column.categories = column.categories and [
        parse(x["text"]) if isinstance(x, dict) else x for x in column.categories
    ]
    return column


def _add_saved_categories(column: Column, theirs: dict[str, Any]) -> None:
    """Append the saved categories that ``column`` lacks. Those that both have must agree."""
    ours = column.save()
    known, saved = ours["categories"] or [], theirs["categories"] or []
    is_alike = all(ours[key] == theirs[key] for key in ("name", "dtype", "ordered"))
    is_alike &= (ours["categories"] is None) == (theirs["categories"] is None)
    later = theirs | {"name": "", "categories": saved[len(known) :]}
    if not is_alike or known[: len(saved)] != saved[: len(known)] or not is_loadable(later):
        raise ValueError(_OTHER_TABLE.format(f"values in the column {column.name!r}"))
    if column.categories is not None and len(saved) > len(known):
        column.categories = column.categories + (Column.load(theirs).categories or [])[len(known) :]


def _is_plain_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"
