"""Reading users' containers: lists, arrays, data frames, data sets, loaders and streams."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import chain, islice, starmap
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from captum_amortized.core.arguments import CaptumArgs, format_inputs
from captum_amortized.core.features import Tensors
from captum_amortized.files.cells import is_beside_texts

T = TypeVar("T")

NO_INPUTS = "inputs is empty: there is nothing to read."


def is_frame(value: object) -> bool:
    """Whether ``value`` is a data frame, without importing pandas or polars."""
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def is_hub_dataset(value: object) -> bool:
    """Whether ``value`` is a Hugging Face ``Dataset`` in memory, without importing its library."""
    return (
        hasattr(value, "select_columns")
        and hasattr(value, "to_pandas")
        and isinstance(value, Sized)
    )


def is_stream(value: object) -> bool:
    """Whether ``value`` can only be iterated over, and not indexed by row."""
    is_unsized = isinstance(value, Iterable) and not isinstance(value, Sized)
    return is_unsized or isinstance(value, DataLoader | IterableDataset | Iterator)


def loader_batches(loader: DataLoader[Any]) -> Iterator[Any]:
    """Iterate over a loader, without letting the seeds that it draws change the random state."""
    with torch.random.fork_rng(devices=[]):
        batches = iter(loader)
        return chain(list(islice(batches, 1)), batches)


def rereadable(inputs: Any) -> Any:
    """Return the inputs as a list if they are an iterator, and otherwise unchanged."""
    return list(inputs) if isinstance(inputs, Iterator) else inputs


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Yield consecutive lists of ``size`` items. The last one may be shorter."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def peek(inputs: Any) -> tuple[Any, Any]:
    """Return a sample of the inputs to look at, and the inputs to use from now on.

    A container is its own sample. A stream may be readable only once, so its first item is taken
    as the sample and put back in front.
    """
    if not is_stream(inputs) or isinstance(inputs, DataLoader):
        return inputs, inputs
    stream = iter(inputs)
    first = list(islice(stream, 1))
    return first, chain(first, stream)


def split_start(inputs: Any, count: int) -> tuple[Any, Any]:
    """Return the first items or batches of a stream, and all of it. A container serves as both."""
    if not is_stream(inputs):
        return inputs, inputs
    is_loader = isinstance(inputs, DataLoader)
    items = loader_batches(inputs) if is_loader else iter(inputs)
    first = list(islice(items, count))
    both = iter(first), chain(first, items)
    return (_Resumed(inputs, first), _Resumed(inputs, both[1])) if is_loader else both


class _Resumed(DataLoader[Any]):
    """A loader whose batches have been, or are being, read from another."""

    def __init__(self, loader: DataLoader[Any], batches: Iterable[Any]) -> None:
        vars(self).update(vars(loader), _batches=batches)

    def __iter__(self) -> Any:
        return iter(vars(self)["_batches"])


def iter_items(inputs: Any) -> Iterator[Any]:
    """Iterate over the inputs in any container. A table's rows are dicts; a lone input is one."""
    if isinstance(inputs, Tensor | Mapping | bytes):
        advice = " From a data set, pass one split, and choose its rows with select()."
        if isinstance(inputs, Tensor) or (isinstance(inputs, Mapping) and "input_ids" in inputs):
            advice = " Pass the texts themselves. Only attribute() takes token ids."
        kind = type(inputs).__name__
        raise TypeError(f"Expected a list of inputs, such as strings; got {kind}.{advice}")
    if is_hub_dataset(inputs):
        inputs = _formatted(inputs, None)
    if isinstance(inputs, DataLoader):
        return (item for batch in loader_batches(inputs) for item in _unbatched(inputs, batch))
    if is_frame(inputs):
        names = list(inputs.columns)
        if len(set(names)) < len(names):
            raise ValueError(f"The columns {names!r:.200} do not all have names of their own.")
        return (dict(zip(names, row, strict=True)) for row in inputs.to_numpy())
    if isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset):
        return map(inputs.__getitem__, range(len(inputs)))  # type: ignore[arg-type]
    return iter([inputs] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else inputs)


def checked_items(inputs: Any, check: Callable[[Any], T]) -> Iterator[T]:
    """Yield ``check`` of each input as it is read. An error names the row."""

    def checked(row: int, item: Any) -> T:
        try:
            return check(item)
        except (TypeError, ValueError) as error:
            name_row(error, row)
            raise

    return starmap(checked, enumerate(iter_items(inputs)))


def read_items(inputs: Any, check: Callable[[Any], T]) -> list[T]:
    """Return all of ``checked_items``, or raise if there are none."""
    if items := list(checked_items(inputs, check)):
        return items
    raise ValueError(NO_INPUTS)


def naming_row(
    call: Callable[[Tensor], T], rows: Tensor, first_row: int, errors: tuple[type[Exception], ...]
) -> T:
    """Return ``call(rows)``. If one row causes one of ``errors``, find it by halving, and name it.

    ``first_row`` is the number of rows that came before these in a stream.
    """
    try:
        return call(rows)
    except errors as error:
        if len(rows) == 1:
            name_row(error, first_row + int(rows))
            raise
        batch_error = error
    for half in rows.chunk(2):
        naming_row(call, half, first_row, errors)
    raise batch_error


def name_row(error: Exception, row: int) -> None:
    """Add the number of the row that caused ``error`` to its message."""
    sentence = f"See row {row} of the inputs."
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f". {sentence}"
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0].removesuffix('.')}. {sentence}",)
    else:
        error.add_note(sentence)


def _unbatched(loader: DataLoader[Any], batch: Any) -> Iterable[Any]:
    is_collated = loader.batch_sampler is not None and loader.collate_fn is default_collate
    if is_collated and isinstance(batch, Mapping):
        return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
    if loader.batch_sampler is None or not isinstance(batch, list | tuple):
        return [batch]
    return zip(*batch, strict=True) if is_collated and not isinstance(batch[0], str) else batch


@dataclass(frozen=True)
class TensorSource:
    """The model's input tensors, loaded on demand by row index.

    Attributes:
        size: The number of rows.
        load: Maps row indices to those rows' tensors.
        column_names: The names of a data frame's columns.
        first_row: If the rows are part of a stream, the number of rows that came before them.
    """

    size: int
    load: Callable[[Tensor], Tensors]
    column_names: tuple[str, ...] | None = None
    first_row: int = 0

    @classmethod
    def of(cls, tensors: Tensors, column_names: tuple[str, ...] | None = None) -> "TensorSource":
        """Wrap tensors that are already in memory."""
        return cls(len(tensors[0]), lambda rows: tuple(x[rows] for x in tensors), column_names)

    @classmethod
    def lazy(cls, items: Sequence[Any], convert: Callable[[list[Any]], Tensors]) -> "TensorSource":
        """Wrap examples that ``convert`` turns into tensors when they are loaded."""
        return cls(len(items), lambda rows: convert([items[i] for i in rows.tolist()]))

    def read(self, rows: Tensor, check: Callable[[Tensors], object] = format_inputs) -> Tensors:
        """Load and check some rows. An error that one row causes gives that row's number."""

        def checked(part: Tensor) -> Tensors:
            check(tensors := self.load(part))
            return tensors

        errors = (TypeError, ValueError, RuntimeError, OSError)
        return naming_row(checked, rows, self.first_row, errors)

    def in_memory(self, check: Callable[[Tensors], object] = format_inputs) -> Self:
        """Load and check all the rows now."""
        return replace(self, load=TensorSource.of(self.read(torch.arange(self.size), check)).load)


def open_tensors(inputs: Any, n_inputs: int | None, dtype: torch.dtype) -> TensorSource:
    """Open a container of tensors.

    Args:
        inputs: The container.
        n_inputs: How many tensors the model takes, if known. A data set's further fields are
            labels. If it is not known, a last field of one number per row is taken for a label.
        dtype: The type for floats that do not arrive as tensors.
    """
    if is_hub_dataset(inputs):
        return _open_columns(inputs, n_inputs, dtype)
    if isinstance(inputs, DataLoader) and not isinstance(inputs.dataset, IterableDataset):
        if inputs.batch_sampler is not None:
            with torch.random.fork_rng(devices=[]):  # It may shuffle.
                order = sorted({index for batch in inputs.batch_sampler for index in batch})
            return _lazy_rows(inputs.dataset, order, inputs.collate_fn, n_inputs, dtype)
    elif isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset):
        size = len(inputs)  # type: ignore[arg-type]
        return _lazy_rows(inputs, range(size), default_collate, n_inputs, dtype)

    if is_stream(inputs):
        sources = read_in_turn(stream_sources(inputs, n_inputs, dtype, 256))
        batches = [source.load(torch.arange(source.size)) for source in sources]
        if not batches:
            raise ValueError(NO_INPUTS)
        tensors = tuple(map(torch.cat, zip(*batches, strict=True)))
    else:
        parts = inputs if isinstance(inputs, tuple) else (inputs,)
        tensors = tuple(_as_tensor(part, dtype) for part in parts)
    tensors = format_inputs(tensors)
    names = tuple(map(str, inputs.columns)) if is_frame(inputs) else None
    return TensorSource.of(tensors, names)


def _open_columns(dataset: Any, n_inputs: int | None, dtype: torch.dtype) -> TensorSource:
    """Open a data set with a column for each of the model's inputs, and perhaps labels or ids."""
    if not len(dataset):
        raise ValueError(NO_INPUTS)
    arrays = _formatted(dataset, "numpy")
    columns = list(arrays[0])
    names = [x for x in columns if x.endswith(("_ids", "_mask")) or not is_beside_texts(x)]
    if len(names) != (n_inputs or len(names) or 1):
        raise ValueError(
            f"The model takes {n_inputs or 'some'} tensors, and the data set has the columns "
            f"{columns!r:.200}. Choose one for each, with select_columns()."
        )

    def load(rows: Tensor) -> Tensors:
        batch = arrays[rows.tolist()]
        return tuple(_as_tensor(batch[name], dtype) for name in names)

    return TensorSource(len(arrays), load)


def _formatted(dataset: Any, kind: str | None) -> Any:
    """Return a data set in one of its formats, unless it has a transform, which would be lost."""
    own = dataset.format
    return dataset if own["type"] == "custom" else dataset.with_format(kind, own["columns"])


def stream_sources(
    stream: Any, n_inputs: int | None, dtype: torch.dtype, size: int
) -> Iterator[TensorSource]:
    """Yield a loader's own batches, or any other stream's examples ``size`` at a time."""
    if isinstance(stream, DataLoader):
        batches = (_input_fields(batch, n_inputs, dtype) for batch in loader_batches(stream))
        return map(TensorSource.of, batches)
    return (
        TensorSource.lazy(items, lambda x: _input_fields(default_collate(x), n_inputs, dtype))
        for items in chunks(stream, size)
    )


def read_in_turn(
    sources: Iterable[TensorSource], check: Callable[[Tensors], object] = format_inputs
) -> Iterator[TensorSource]:
    """Load each part of a stream into memory. Errors count rows from the start of the stream."""
    done = 0
    for source in sources:
        yield replace(source, first_row=done).in_memory(check)
        done += source.size


def _lazy_rows(
    dataset: Any,
    order: Sequence[int],
    collate: Callable[[list[Any]], Any],
    n_inputs: int | None,
    dtype: torch.dtype,
) -> TensorSource:
    if not order:
        raise ValueError(NO_INPUTS)

    return TensorSource.lazy(
        order, lambda rows: _input_fields(collate([dataset[i] for i in rows]), n_inputs, dtype)
    )


def _input_fields(batch: Any, n_inputs: int | None, dtype: torch.dtype) -> Tensors:
    fields = list(batch) if isinstance(batch, tuple | list) else [batch]
    if isinstance(fields[0], tuple | list) and isinstance(fields[0][0], Tensor):
        fields = list(fields[0])  # ((first, second), label)
    elif n_inputs is not None:
        fields = fields[:n_inputs]
    elif len(fields) > 1 and np.ndim(fields[-1]) == 1:
        del fields[-1]
    tensors = (_as_tensor(field, dtype) for field in fields)
    # Collation turns NumPy's and Python's floats into doubles, so cast them to the model's type.
    return tuple((x.to(dtype) if x.dtype == torch.float64 else x).detach() for x in tensors)


def _as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return torch.stack(value)
    array = np.asarray(value.to_numpy() if is_frame(value) else value)
    if array.dtype.kind in "US" or (array.dtype.kind == "O" and array.ndim == 1):
        raise TypeError(
            "This model reads tensors, and the inputs are not numbers. To explain texts, pass a "
            "TextFunction, a pipeline, or a Hugging Face model with tokenizer=..."
        )
    if is_frame(value) or array.dtype.kind == "O":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"inputs must hold numbers only, with none missing; got {type(value).__name__} "
                f"({error}). For a model of data frames, pass TableModel(model, frame)."
            ) from None
    tensor = torch.tensor(np.ascontiguousarray(array))
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def count_inputs(model: Any, n_args: int) -> int | None:
    """Return how many input tensors precede ``n_args`` arguments, if the signature tells."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):
        return None
    kinds = [p.kind for p in signature.parameters.values() if p.default is p.empty]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None
    return max(sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - n_args, 1)


def check_loader_args(inputs: Any, args: CaptumArgs) -> None:
    """Raise if ``inputs`` is a ``DataLoader``, and some argument holds one row per input."""
    size = 0
    if isinstance(inputs, DataLoader) and isinstance(inputs.dataset, Sized):
        size = len(inputs.dataset)
    values = (x for v in vars(args).values() for x in (v if isinstance(v, tuple) else (v,)))
    if size > 1 and any(isinstance(x, Tensor) and x.shape[:1] == (size,) for x in values):
        raise ValueError(
            "A DataLoader may give its inputs in any order, so they cannot be matched with "
            "baselines, a feature_mask or additional_forward_args that hold one row per input. "
            "Pass its dataset instead."
        )
