"""Encoding one column of a data frame as numbers, and decoding it again."""

import base64
import re
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

import numpy as np
import pandas
import pyarrow as pa

from captum_amortized.core.features import INFINITE, MISSING, OTHER_MISSING, REMOVED

_RESERVED = (REMOVED, MISSING, OTHER_MISSING, INFINITE, -INFINITE)
_STEP = 2.0**-28

_LARGEST_EXACT = 2**53
#: The ``dtype`` of a pandas column of ``Decimal`` objects.
DECIMAL = "decimal"

_EXACT = Context(prec=76)  # The digits of Arrow's longest decimals.


class NewValues:
    """Values that are not among their columns' categories, kept apart from the explainer.

    Such a cell's code is the column's number of categories plus a tiny fraction, which identifies
    the value here. So the model gets the value itself, while all new values look alike to the
    explainer's networks. Threads may share an instance.

    Attributes:
        levels: For a categorical column of which only the common values are known, all the
            categories of the type that it came in.
    """

    def __init__(self) -> None:
        self.levels: dict[Hashable, list[Any]] = {}
        self._checksum = 0
        self._numbers: dict[object, int] = {}
        self._values: dict[float, list[Any]] = {}

    def __len__(self) -> int:
        return len(self._values) + len(self.levels)

    def __repr__(self) -> str:
        return f"NewValues({self._checksum})"  # A checkpoint tells queries apart by this.

    def fraction_for(self, value: Any) -> float:
        """Return the fraction that identifies ``value``, and remember the value."""
        key = (type(value), key_of(value))
        if key not in self._numbers:
            entry, number = [value], len(self._values) + 1
            while self._values.setdefault(number, entry) is not entry:  # Another thread took it.
                number += 1
            self._numbers.setdefault(key, number)
            self._checksum = zlib.crc32(ascii(value).encode(), self._checksum)
        return self._numbers[key] * _STEP

    def value_at(self, fraction: float) -> Any:
        """Return the value that ``fraction`` identifies, or raise ``KeyError``."""
        return self._values[fraction / _STEP][0]

    def __iter__(self) -> Iterator[Any]:
        return (value for [value] in list(self._values.values()))


def key_of(value: Any) -> Hashable:
    """Return a dictionary key for a cell, which may be a list, a dictionary or an array."""
    try:
        hash(value)
    except TypeError:
        return list, repr(value.tolist() if isinstance(value, np.ndarray) else value)
    key: Hashable = value
    return key


def encode_numbers(numbers: np.ndarray) -> np.ndarray:
    """Replace NaN and infinity by their codes."""
    if (is_reserved := np.isin(numbers, _RESERVED)).any():
        raise ValueError(f"{numbers[is_reserved][0]:g} is reserved as a code.")
    codes: np.ndarray = np.nan_to_num(numbers, nan=MISSING, posinf=INFINITE, neginf=-INFINITE)
    return codes


def decode_numbers(codes: np.ndarray) -> np.ndarray:
    """Restore NaN and infinity."""
    numbers = np.where(np.abs(codes) == INFINITE, np.copysign(np.inf, codes), codes)
    return np.where((codes == MISSING) | (codes == OTHER_MISSING), np.nan, numbers)


@dataclass
class Column:
    """How one column's cells become numbers.

    Attributes:
        name: The column's label in the frame.
        dtype: The name of the type in which the model gets the column.
        categories: If floats cannot hold the cells, the values that many training rows have.
            A value's index is its code.
        ordered: For a pandas categorical, whether its categories have an order.
        arrow_type: For a column of an Arrow type, that type.
        is_partial: Whether the column's type lists rare categories too, which are not saved.
        levels: Until it is saved, all the categories that its type lists.
    """

    name: Hashable
    dtype: str
    categories: list[Any] | None = None
    ordered: bool = False
    arrow_type: pa.DataType | None = None
    is_partial: bool = False
    levels: list[Any] | None = None

    @classmethod
    def of(cls, cells: pandas.Series) -> "Column":
        """Describe a column from a sample of its cells. It has no categories until it learns."""
        arrow_type, levels = getattr(cells.dtype, "pyarrow_dtype", None), _levels(cells)
        column = cls(cells.name, str(cells.dtype), arrow_type=arrow_type, levels=levels)
        kind = cells.infer_objects().dtype.kind
        if levels is not None:
            column.categories, column.is_partial = [], True
            column.ordered = cells.dtype == "category" and cells.cat.ordered
        elif kind == "O" and _holds_short_decimals(cells):
            column.dtype = DECIMAL if column.arrow_type is None else column.dtype
        elif kind not in "fmM" and (
            cells.dtype.kind not in "iu" or (cells.abs() > _LARGEST_EXACT).any()
        ):
            column.categories = []
        return column

    def learn(self, cells: pandas.Series, fewest: int) -> None:
        """Add to the categories the values that at least ``fewest`` of the cells have.

        If no text is that common, the empty one is added, to stand for a removed cell.
        """
        if self.categories is None:
            return
        values = self._values(cells)[0]
        counts, known = Counter(map(key_of, values)), set(map(key_of, self.categories))
        listed = {key_of(x): x for x in self.levels or ()}
        others = {key: x for x in values if (key := key_of(x)) not in listed}
        found = [*listed.values(), *sorted(others.values(), key=str)]
        common = (x for x in found if counts[key_of(x)] >= (1 if x is None else fewest))
        self.categories = self.categories + [x for x in common if key_of(x) not in known]
        if all(x is None for x in self.categories) and any(isinstance(x, str) for x in values):
            self.categories = [*self.categories, ""]
        if self.levels is not None:
            self.is_partial = self.categories[: len(self.levels)] != self.levels

    def encode(self, cells: pandas.Series, new_values: NewValues) -> np.ndarray:
        """Return a float for each cell: a number as it is, a time in microseconds, or a code."""
        try:
            if self.categories is None:
                return self._encode_numbers(cells)
            return self._encode_categories(cells, self.categories, new_values)
        except (TypeError, ValueError) as error:
            kind = f"{self.dtype} values" if self.categories is None else "categories"
            raise TypeError(f"The column {self.name!r} must hold {kind}: {error}") from None

    def decode(self, numbers: np.ndarray, new_values: NewValues) -> pandas.Series:
        """Return the cells again, in the column's own type wherever that can hold them."""
        if self.categories is None:
            return self._decode_numbers(numbers)
        return self._decode_categories(numbers, self.categories, new_values)

    def typical(
        self, numbers: np.ndarray, distinct: np.ndarray, fewest: int, *, by_mean: bool
    ) -> tuple[float, float]:
        """Return two values for removed cells, which are usually both the mean or both the mode.

        If most cells are missing, or all the others are equal, then presence is what the column
        tells. One value is then missing and the other is not, so that removal changes any cell.
        Neither is a value that under ``fewest`` of the ``distinct`` rows have.
        """
        is_missing = np.isin(numbers, (MISSING, OTHER_MISSING))
        is_known = ~is_missing & (np.abs(numbers) != INFINITE)
        if self.categories is None:
            if is_known[distinct].sum() < min(fewest, len(distinct)):
                rest = _mode(numbers[~is_known]) if not is_known.all() else 0.0
                return (0.0 if is_known.any() else rest), rest
            values, counts = np.unique(numbers[distinct][is_known[distinct]], return_counts=True)
            first = _typical_number(numbers[is_known], values[counts >= fewest], by_mean)
            usual, nones = first, []
        else:
            nones = [code for code, x in enumerate(self.categories) if x is None]
            blank = {key_of(x): code for code, x in enumerate(self.categories)}.get("", MISSING)
            common = numbers[is_known & (numbers < len(self.categories))]
            first, usual = (_mode(x, blank) for x in (common, common[~np.isin(common, nones)]))
        is_missing |= np.isin(numbers, nones)
        gaps, present = numbers[is_missing], numbers[~is_missing]
        if len(gaps) and len(present) and (len(gaps) > len(present) or np.ptp(present) == 0):
            return first, usual if first in nones else _mode(gaps)
        return first, first

    def save(self) -> dict[str, Any]:
        """Return JSON values.

        A label or category that JSON lacks is saved as its text. ``"arrow"`` holds an Arrow type,
        and such categories in full if Arrow has a type for them.
        """
        categories = None if self.categories is None else list(map(_plain, self.categories))
        saved = {
            "name": _plain(self.name),
            "dtype": self.dtype,
            "categories": categories,
            "ordered": bool(self.ordered),
            "partial": self.is_partial,
        }
        values = self.categories or []
        if self.arrow_type is not None:
            array = from_codes(np.arange(len(values)), values, self.arrow_type)
            saved["arrow"] = to_text(pa.table({"typed": array}))
        elif any(isinstance(x, dict) for x in categories or ()):
            with suppress(pa.ArrowException, OverflowError):
                if repr((array := pa.array(values)).to_pylist()) == repr(values):
                    saved["arrow"] = to_text(pa.table({"objects": array}))
        return saved

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "Column":
        """Rebuild the column that ``save`` returned, which must pass ``is_loadable``."""
        column = cls(saved["name"], saved["dtype"], saved["categories"], saved["ordered"])
        column.is_partial = saved["partial"]
        if "arrow" in saved:
            table = from_text(saved["arrow"])
            column.arrow_type = table[0].type if table.column_names == ["typed"] else None
            column.categories = None if column.categories is None else table[0].to_pylist()
        return column

    def _values(self, cells: pandas.Series) -> tuple[list[Any], np.ndarray]:
        """Return the cells that get a category's code, and a mask of their rows."""
        is_arrow = hasattr(cells.dtype, "pyarrow_dtype")
        values = pa.chunked_array(cells).to_pylist() if is_arrow else cells.tolist()
        has_code = cells.notna().to_numpy()
        # To scikit-learn's encoders None is a category of its own, unlike NaN.
        if self.dtype == "object":
            has_code = has_code | np.array([x is None for x in values], dtype=bool)
        return [x for x, has in zip(values, has_code, strict=True) if has], has_code

    def _encode_categories(
        self, cells: pandas.Series, categories: list[Any], new_values: NewValues
    ) -> np.ndarray:
        codes = {key_of(value): code for code, value in enumerate(categories)}
        if self.is_partial and self.levels is None and (levels := _levels(cells)) is not None:
            new_values.levels[self.name] = levels
        (values, has_code), numbers = self._values(cells), np.full(len(cells), MISSING)
        numbers[has_code] = [
            codes[key]
            if (key := key_of(x)) in codes
            else len(categories) + new_values.fraction_for(x)
            for x in values
        ]
        return numbers

    def _decode_categories(
        self, numbers: np.ndarray, categories: list[Any], new_values: NewValues
    ) -> pandas.Series:
        codes = np.where(numbers == MISSING, -1, numbers)
        is_new = (numbers != MISSING) & ~np.isin(numbers, np.arange(len(categories)))
        fractions, places = np.unique(numbers[is_new] % 1, return_inverse=True)
        try:
            values = categories + list(map(new_values.value_at, fractions))
        except KeyError:
            raise ValueError(
                f"The column {self.name!r} holds categories, and got no code of one."
            ) from None
        codes[is_new] = len(categories) + places
        codes = codes.astype(int)
        if self.is_partial:  # The model gets the whole type, since it may read the codes.
            levels = new_values.levels.get(self.name, self.levels or [])
            listed = {key_of(x): x for x in (*levels, *values)}
            order = {key: place for place, key in enumerate(listed)}
            codes = np.array([*(order[key_of(x)] for x in values), -1])[codes]
            values = list(listed.values())
        if self.arrow_type is not None:
            return _series(from_codes(codes, values, self.arrow_type))
        if self.dtype == "category":
            kind = pandas.CategoricalDtype(values, self.ordered)
            return pandas.Series(pandas.Categorical.from_codes(codes, dtype=kind))
        cells = pandas.Series(np.fromiter([*values, np.nan], dtype=object)[codes], dtype=object)
        dtype = _dtype(self.dtype)
        if dtype.kind in "iub":
            has_no_room = (codes < 0).any() and isinstance(dtype, np.dtype)
            if has_no_room or not all(
                isinstance(x, bool if dtype.kind == "b" else int) for x in values
            ):
                return cells
        return cells.astype(dtype)

    def _encode_numbers(self, cells: pandas.Series) -> np.ndarray:
        # Some columns can hold both NaN and None. The one that is not usual there has its own code.
        is_other = np.zeros(len(cells), dtype=bool)
        if self.dtype in ("object", DECIMAL):
            is_other = np.array([x is None for x in cells], dtype=bool)
        kind, unit = self._kind, pandas.Timedelta(1, "us")
        if kind in "mM" and hasattr(cells.dtype, "pyarrow_dtype"):
            cells = pa.chunked_array(cells).to_pandas(date_as_object=False)
        if kind == "M":
            cells = (pandas.to_datetime(cells, utc=True) - pandas.Timestamp(0, tz="UTC")) / unit
        elif kind == "m":
            cells = pandas.to_timedelta(cells) / unit
        elif kind == "O":  # Python rounds a decimal to the nearest float, and Arrow may not.
            cells = cells.astype(object)
        numbers = cells.to_numpy(dtype=float, na_value=np.nan)
        if self.arrow_type is not None and hasattr(cells.dtype, "pyarrow_dtype"):
            is_other = np.isnan(numbers) & pa.chunked_array(cells).is_valid().to_numpy()
        return np.where(is_other, OTHER_MISSING, encode_numbers(numbers))

    def _decode_numbers(self, codes: np.ndarray) -> pandas.Series:
        numbers = decode_numbers(codes)
        if self.arrow_type is not None:
            return _series(from_numbers(numbers, codes == MISSING, self.arrow_type))
        if self.dtype in ("object", DECIMAL):
            values = numbers.tolist()
            if self.dtype == DECIMAL:
                values = [x if np.isnan(x) else Decimal(repr(x)) for x in values]
            objects = np.array(values, dtype=object)
            objects[codes == OTHER_MISSING] = None
            return pandas.Series(objects, dtype=object)
        cells, dtype = pandas.Series(numbers), _dtype(self.dtype)
        if dtype.kind == "m":
            cells = pandas.to_timedelta(cells.round(), unit="us")
        elif dtype.kind == "M":
            cells = pandas.to_datetime(cells.round(), unit="us", utc=hasattr(dtype, "tz"))
        elif dtype.kind in "iu":
            known = numbers if isinstance(dtype, np.dtype) else numbers[~np.isnan(numbers)]
            integers = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
            if not holds_exactly(integers, known):
                return cells
        return cells.astype(dtype)

    @property
    def _kind(self) -> str:
        """NumPy's letter for the column's type."""
        if self.arrow_type is not None:
            return str(pandas.ArrowDtype(self.arrow_type).kind)
        return "O" if self.dtype == DECIMAL else str(_dtype(self.dtype).kind)


def is_loadable(saved: dict[str, Any]) -> bool:
    """Whether a saved column can be rebuilt, because none of its values was saved only as text."""
    categories = () if "arrow" in saved else saved["categories"] or ()
    return not any(isinstance(x, dict) for x in (saved["name"], *categories))


def holds_exactly(dtype: np.dtype[Any], numbers: np.ndarray) -> bool:
    """Whether an integer type can hold all the numbers."""
    with np.errstate(invalid="ignore"):
        return bool((numbers.astype(dtype) == numbers).all())


def _holds_short_decimals(cells: pandas.Series) -> bool:
    """Whether the cells are decimals, each of which can be restored from a float."""
    if cells.dtype == object and pandas.api.types.infer_dtype(cells) != "decimal":
        return False
    values = cells.dropna().tolist()
    return bool(values) and all(
        isinstance(x, Decimal) and Decimal(repr(float(x))) == x for x in values
    )


def _dtype(name: str) -> Any:
    """Return the pandas type of that name. Pandas cannot parse a sparse type's fill value."""
    if sparse := re.fullmatch(r"Sparse\[(\w+), 0(\.0)?\]", name):
        return pandas.SparseDtype(sparse[1], 0)
    return pandas.api.types.pandas_dtype(name)


def _series(array: pa.Array) -> pandas.Series:
    return pandas.Series(pandas.arrays.ArrowExtensionArray(array))


def _levels(cells: pandas.Series) -> list[Any] | None:
    """Return the categories that a pandas categorical or an Arrow dictionary lists."""
    if cells.dtype == "category":
        return list(cells.cat.categories.tolist())
    if pa.types.is_dictionary(getattr(cells.dtype, "pyarrow_dtype", pa.null())):
        return list(pa.chunked_array(cells).combine_chunks().dictionary.to_pylist())
    return None


def _mode(numbers: np.ndarray, default: float = MISSING) -> float:
    values, counts = np.unique(numbers, return_counts=True)
    return float(values[counts.argmax()]) if len(values) else default


def _typical_number(numbers: np.ndarray, common: np.ndarray, by_mean: bool) -> float:
    """Return the mode of the ``common`` values, or the mean.

    The mean of whole numbers is rounded. If most are common they may be codes, so it is one.
    """
    if len(common) and not by_mean:
        return _mode(numbers[np.isin(numbers, common)])
    values, counts = np.unique(numbers, return_counts=True)
    mean = np.average(values, weights=counts)
    if not (values == values.round()).all():
        return float(mean)
    is_coded = np.isin(numbers, common).mean() >= 1 / 2
    return float(common[np.abs(common - mean).argmin()] if is_coded else mean.round())


def _plain(value: object) -> object:
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    return value if isinstance(value, str | int | float | None) else {"text": str(value)}


def to_text(table: pa.Table) -> str:
    """Return a table with its types as text for a JSON file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return base64.b64encode(sink.getvalue()).decode()


def from_text(text: str) -> pa.Table:
    """Rebuild the table that ``to_text`` returned."""
    table = pa.ipc.open_stream(base64.b64decode(text)).read_all()
    table.validate(full=True)
    return table


def value_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of the values in a column, which for a dictionary is not its own."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def from_codes(codes: np.ndarray, values: list[Any], kind: pa.DataType) -> pa.Array:
    """Return an array of ``values`` by their indices, with -1 for null."""
    indices, known = pa.array(codes, mask=codes < 0), pa.array(values, value_type(kind))
    if not pa.types.is_dictionary(kind):
        return known.take(indices)
    fits = len(values) <= np.iinfo(kind.index_type.to_pandas_dtype()).max + 1
    indices = indices.cast(kind.index_type) if fits else indices
    return pa.DictionaryArray.from_arrays(indices, known, ordered=kind.ordered)


def from_numbers(numbers: np.ndarray, is_null: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Return an array of numbers, or of times in microseconds, as ``kind`` if that holds them."""
    if pa.types.is_decimal(kind):
        unit = Decimal(1).scaleb(-kind.scale)
        exact = (Decimal(repr(x)) for x in np.where(is_null, 0, numbers).tolist())
        return pa.array([x.quantize(unit, context=_EXACT) for x in exact], kind, mask=is_null)
    if pa.types.is_temporal(kind):
        unit = pa.duration("us") if pa.types.is_duration(kind) else pa.timestamp("us")
        counts = np.where(is_null, 0, numbers).round().astype(np.int64)
        return pa.array(counts, unit, mask=is_null).cast(kind, safe=False)
    floats = pa.array(numbers, mask=is_null)
    try:
        return floats.cast(kind)
    except pa.ArrowInvalid:
        return floats
