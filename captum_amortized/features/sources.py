"""Users' containers (lists, arrays, data frames, data sets, loaders) as rows to draw from."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from captum_amortized.features.arguments import format_inputs
from captum_amortized.features.core import Tensors
from captum_amortized.features.encoding import Text
from captum_amortized.files.limits import check_text

_LABEL_COLUMN = re.compile(r"(label|target|class|category|sentiment)(s|_?name|_?text)?", re.I)
NO_INPUTS = "inputs is empty: there is nothing to read."


def is_frame(value: object) -> bool:
    """Whether ``value`` is a data frame, without importing a library of them."""
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def is_stream(value: object) -> bool:
    """Whether ``value`` is read from start to end, in an order of its own."""
    is_unsized = isinstance(value, Iterable) and not isinstance(value, Sized)
    return is_unsized or isinstance(value, DataLoader | IterableDataset | Iterator)


def iter_texts(inputs: Any) -> Iterator[Text]:
    """The checked texts or text pairs in any container, read lazily."""
    if isinstance(inputs, str):
        inputs = [inputs]
    elif isinstance(inputs, DataLoader):
        inputs = _unbatch_texts(inputs)
    elif is_frame(inputs):
        inputs = _frame_texts(inputs)
    elif isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset):
        inputs = map(inputs.__getitem__, range(len(inputs)))  # type: ignore[arg-type]
    elif isinstance(inputs, Tensor | Mapping | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"A text model reads strings or pairs of strings; got {type(inputs).__name__}."
        )
    return (_as_text(item, row) for row, item in enumerate(inputs))


def read_texts(inputs: object) -> list[Text]:
    """All the texts in a container, of which there must be some."""
    if texts := list(iter_texts(inputs)):
        return texts
    raise ValueError(NO_INPUTS)


def _as_text(item: object, row: int) -> Text:
    parts: list[Any] = list(item) if isinstance(item, tuple | list | np.ndarray) else [item]
    if len(parts) == 2 and isinstance(parts[1], int | np.integer | Tensor):
        del parts[1]  # A label, as data sets give them.
    if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
        advice = (
            " Pass its text column, as in dataset['text']." if isinstance(item, Mapping) else ""
        )
        raise TypeError(
            f"Input {row} must be a string or a pair of strings; got {item!r:.60}.{advice}"
        )
    first, *second = (check_text(str(part), f"Input {row}") for part in parts)
    return (first, second[0]) if second else first


def _unbatch_texts(loader: DataLoader[Any]) -> Iterator[object]:
    for batch in _batches(loader):
        if loader.batch_sampler is None or not isinstance(batch, list | tuple):
            yield batch
        elif loader.collate_fn is default_collate and not isinstance(batch[0], str):
            yield from zip(*batch, strict=True)
        else:
            yield from batch


def _frame_texts(frame: Any) -> Any:
    rows = frame.to_numpy()
    if rows.shape[1] == 2 and _LABEL_COLUMN.fullmatch(str(frame.columns[1])):
        return rows[:, :1]
    if rows.shape[1] > 2:
        raise ValueError(
            "A data frame of texts must have one column, or two for pairs; this one has "
            f"{list(frame.columns)}. Select the text, as in frame['text']."
        )
    return rows


@dataclass(frozen=True)
class TensorRows:
    """Rows of model inputs that are loaded when asked for."""

    size: int
    load: Callable[[Tensor], Tensors]
    column_names: tuple[str, ...] | None = None


def open_tensors(inputs: Any, n_inputs: int | None, dtype: torch.dtype) -> TensorRows:
    """Open a container of tensors.

    Args:
        inputs: The container.
        n_inputs: How many tensors the model takes, if known. A data set's further fields are
            labels. If it is not known, a last field of one number per row is taken for a label.
        dtype: The type for floats that do not arrive as tensors.
    """
    if isinstance(inputs, DataLoader) and not isinstance(inputs.dataset, IterableDataset):
        if inputs.batch_sampler is not None:
            with torch.random.fork_rng(devices=[]):  # It may shuffle.
                order = sorted({index for batch in inputs.batch_sampler for index in batch})
            return _lazy_rows(inputs.dataset, order, inputs.collate_fn, n_inputs, dtype)
    elif isinstance(inputs, Dataset) and not isinstance(inputs, IterableDataset):
        size = len(inputs)  # type: ignore[arg-type]
        return _lazy_rows(inputs, range(size), default_collate, n_inputs, dtype)

    if is_stream(inputs):
        batches = list(iter_tensor_batches(inputs, n_inputs, dtype, 256))
        if not batches:
            raise ValueError(NO_INPUTS)
        tensors = tuple(map(torch.cat, zip(*batches, strict=True)))
    else:
        parts = inputs if isinstance(inputs, tuple) else (inputs,)
        tensors = tuple(_as_tensor(part, dtype) for part in parts)
    tensors = format_inputs(tensors)
    names = tuple(map(str, inputs.columns)) if is_frame(inputs) else None
    return TensorRows(len(tensors[0]), lambda rows: tuple(x[rows] for x in tensors), names)


def iter_tensor_batches(
    stream: Any, n_inputs: int | None, dtype: torch.dtype, size: int
) -> Iterator[Tensors]:
    """A loader's own batches, or any other stream's examples in batches of ``size``."""
    is_loader = isinstance(stream, DataLoader)
    batches = _batches(stream) if is_loader else map(default_collate, chunks(stream, size))
    return (_input_fields(batch, n_inputs, dtype) for batch in batches)


def _batches(loader: DataLoader[Any]) -> Iterator[Any]:
    """A loader draws its seeds by its first batch, which must not move the user's generator."""
    with torch.random.fork_rng(devices=[]):
        batches = iter(loader)
        return chain(list(islice(batches, 1)), batches)


def rereadable(inputs: Any) -> Any:
    """The inputs as they are, or as a list if reading would use them up."""
    return list(inputs) if isinstance(inputs, Iterator) else inputs


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Consecutive lists of ``size`` items, the last one possibly shorter."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def _lazy_rows(
    dataset: Any,
    order: Sequence[int],
    collate: Callable[[list[Any]], Any],
    n_inputs: int | None,
    dtype: torch.dtype,
) -> TensorRows:
    if not order:
        raise ValueError(NO_INPUTS)

    def load(rows: Tensor) -> Tensors:
        batch = collate([dataset[order[row]] for row in rows.tolist()])
        return format_inputs(_input_fields(batch, n_inputs, dtype), "a batch from the data set")

    return TensorRows(len(order), load)


def _input_fields(batch: Any, n_inputs: int | None, dtype: torch.dtype) -> Tensors:
    fields = list(batch) if isinstance(batch, tuple | list) else [batch]
    if isinstance(fields[0], tuple | list) and isinstance(fields[0][0], Tensor):
        fields = list(fields[0])  # ((first, second), label)
    elif n_inputs is not None:
        fields = fields[:n_inputs]
    elif len(fields) > 1 and np.ndim(fields[-1]) == 1:
        del fields[-1]
    tensors = (_as_tensor(field, dtype) for field in fields)
    # Collation makes doubles of NumPy's and Python's floats, which the user never asked for.
    return tuple(x.to(dtype) if x.dtype == torch.float64 else x for x in tensors)


def _as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return torch.stack(value)
    array = np.asarray(value.to_numpy() if is_frame(value) else value)
    if array.dtype.kind in "US" or (array.dtype.kind == "O" and array.ndim == 1):
        raise TypeError(
            "This model reads tensors, and the inputs are not numbers. To explain texts, pass a "
            "Hugging Face model with tokenizer=..., a pipeline or a TextClassifier."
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
