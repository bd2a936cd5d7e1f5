"""Scikit-learn-style models of data frames or arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import Any, Self, cast

import numpy as np
import pandas
import scipy.sparse
import torch
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.containers import TensorSource, chunks, is_stream
from captum_amortized.core.estimator import Estimator, is_estimator
from captum_amortized.core.features import REMOVED, Features, TableRows, Tensors, coarse_cells
from captum_amortized.core.model import Costs, Encoded, ModelInfo, Rows, Sample, Saved, Wrapper
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.reference import OwnCall
from captum_amortized.models.table.columns import NewValues
from captum_amortized.models.table.table import Table, as_frame, is_table
from captum_amortized.models.tensor.model import TensorModel
from captum_amortized.models.tensor.spec import TensorSpec

# Estimators are quick per row and slow per call, so several background rows count as one token.
_ROWS_PER_TOKEN = 4


class TableModel(Wrapper):
    """A scikit-learn-style model as a function from a tensor of encoded rows to its outputs.

    It holds the rule for how a column is removed. The model is called with the type of table that
    ``data`` is, with the same columns and types, or with arrays if it was trained on arrays.

    Args:
        model: Anything with ``predict_proba``, ``decision_function`` or ``predict``, of which the
            first is used; or a function of a table.
        data: Rows like those to be explained: a pandas or polars frame, an Arrow table, an array or
            a sparse matrix. They give the columns, and their means and modes.
        removal: What a removed cell becomes. ``"mean"`` is the column's mean, or its mode if it
            holds categories. ``"mode"`` is always the mode. A mode must be in five rows; without
            one, numbers get their mean and texts become empty. Given rows, each fills the removed
            cells in turn, and the model's outputs are averaged.

    Example:
        >>> import pandas
        >>> from captum_amortized import FastSHAP, TableModel
        >>> views = ["sea", "yard", "yard"] * 40
        >>> flats = pandas.DataFrame({"rooms": [1, 2, 3, 4] * 30, "view": views})
        >>> def rent(frame):
        ...     return frame["rooms"] + 5.0 * (frame["view"] == "sea")
        >>> explainer = FastSHAP(TableModel(rent, flats), output="regression")
        >>> [explanation] = explainer.fit(flats, show_progress=False).explain(flats[3:4])
        >>> [name for name, _ in explanation.top(2)]
        ['view', 'rooms']
    """

    _explained: "TabularModel"

    def __init__(self, model: Any, data: Any, removal: Any = "mean") -> None:
        super().__init__(TabularModel, model, table=Table.of(data, removal))

    @property
    def model(self) -> Any:
        """The user's model."""
        return self._explained.source

    @property
    def baselines(self) -> Tensor:
        """One encoded row, with which Captum's perturbation methods follow the rule of removal."""
        return self._explained.table.baselines

    def encode(self, rows: Any) -> Tensor:
        """Return ``(B, columns)`` doubles: numbers as they are, and codes for all other cells.

        A frame's columns are found by name, and any others are ignored. A category that is rare or
        new is remembered so that its code can be decoded, but it is neither saved nor pickled.
        """
        return self._explained.table.encode(self._explained.table.select(rows))

    def decode(self, rows: Tensor) -> pandas.DataFrame:
        """Return encoded rows as a pandas frame. This is the inverse of :meth:`encode`."""
        return self._explained.table.decode(rows, self._explained.table.new_values)

    def __call__(self, rows: Tensor, _new_values: NewValues | None = None) -> Tensor:
        """Return the model's outputs for encoded rows, of which some cells may be ``baselines``."""
        return self._explained.call(rows, _new_values)


@dataclass(frozen=True)
class _TableSource(TensorSource):
    """Rows of a table, with those of their values that the fit never saw."""

    new_values: NewValues = field(default_factory=NewValues)


class TabularModel(TensorModel):
    """A model of rows, whose features are columns. Tensors are taken to be encoded rows.

    Until the training inputs show what the columns are, it has no ``table``, and ``forward_func``
    is the bare estimator. New values travel with their rows as an additional argument, so
    explaining stores nothing here. ``convert`` is that of ``Estimator``.
    """

    kind = "table"
    wrapper = TableModel

    def __init__(
        self, model: Any, tokenizer: Any = None, *, table: Table | None = None, convert: bool = True
    ) -> None:
        self._estimator = estimator = Estimator(model, convert=convert)
        info = ModelInfo(
            name=estimator.name,
            wrapped=model,
            dtype=torch.float64,
            output_kind=estimator.output_kind,
            layout="frame",
        )
        super().__init__(model, tokenizer, info, table=table, convert=convert)

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        return is_estimator(model)

    @property
    def table(self) -> Table:
        """The columns and the rule of removal."""
        if (table := self.settings["table"]) is None:
            raise TypeError(
                f"{self.info.name} reads no tensors. Pass the explainer's forward_func, or a "
                "TableModel or TextFunction, whose encode() turns inputs into tensors."
            )
        return cast(Table, table)

    def wrapped(self, wrapper: Wrapper | None = None) -> Self:
        return self if self.settings["table"] is None else super().wrapped(wrapper)

    def bind(
        self, inputs: Any, *arguments: Any, is_training: bool = False, start: Saved | None = None
    ) -> tuple[Self, Rows]:
        own = table = self.settings["table"]
        if is_streamed := is_stream(inputs):
            inputs = list(inputs)
            inputs = (
                pandas.concat(map(as_frame, inputs)) if any(map(is_table, inputs[:1])) else inputs
            )
        if start is not None and start.settings["kind"] == self.kind:
            table = Table.load(start.settings["table"], start.tensors["background"], own)
        if table is None:
            table = Table.of(inputs, "mean")
            if (table.has_rare or is_streamed) and not is_training:
                raise ValueError(
                    "A removed cell becomes its column's mean, and a stream or a few rows do not "
                    "show that. Pass TableModel(model, data) as the model, with its data."
                )
        elif is_training and any(table.is_coded) and not isinstance(inputs, Tensor):
            table.learn(inputs)
        is_same = table is own and self._estimator.convert  # A new fit needs the right scores.
        model = self if is_same else type(self)(self.source, table=table).wrapped()
        return TensorModel.bind(model, inputs, *arguments)

    def encode(self, rows: Rows) -> Encoded:
        encoded = super().encode(rows)
        features = encoded.features
        if new_values := getattr(rows.source.tensors, "new_values", None):
            features = replace(features, args=(new_values,), row_args=(False,))
            args = CaptumArgs(features.baselines, features.groups, features.args)
            encoded = replace(encoded, features=features, captum_args=args)
        groups = features.groups[0]
        if not torch.equal(groups.cpu(), torch.arange(groups.shape[1])[None]):
            return encoded  # A group of several columns has no single value to show.
        cells = cache(lambda: _as_text(self.table.decode(*self._encoded_rows(features))))
        return replace(
            encoded, describe=lambda row: encoded.describe(row) | {"values": cells()[row]}
        )

    def call(self, rows: Tensor, new_values: NewValues | None = None) -> Tensor:
        """Return the model's outputs for encoded rows, of which some cells may be ``baselines``."""
        new_values = self.table.new_values if new_values is None else new_values
        has_removed = (rows == REMOVED).any(dim=1)
        if not has_removed.any():
            return self._predict(rows, new_values)
        background, partial = self.table.background.to(rows.device), rows[has_removed, None]
        filled = torch.where(partial == REMOVED, background, partial).flatten(0, 1)
        outputs = self._predict(torch.cat([filled, rows[~has_removed]]), new_values)
        results = outputs.new_empty(len(rows), *outputs.shape[1:])
        results[has_removed] = outputs[: len(filled)].unflatten(0, (-1, len(background))).mean(1)
        results[~has_removed] = outputs[len(filled) :]
        return results

    def save(self) -> Saved:
        bound, tensors = self.spec.save()
        settings = {"table": self.table.save(), "convert": self._estimator.convert, "bound": bound}
        return Saved(
            {"kind": self.kind, **settings}, tensors | {"background": self.table.background}
        )

    @classmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> Self:
        wrapper = model if isinstance(model, TableModel) else None
        own, convert = wrapper and wrapper._explained, saved.settings["convert"]
        table = Table.load(
            saved.settings["table"], saved.tensors["background"], own.table if own else None
        )
        loaded = cls(own.source if own else model, table=table, convert=convert)
        is_alike = (
            own
            and table is own.table
            and (convert == own._estimator.convert or not own._estimator.needs_conversion)
        )
        spec = TensorSpec.load(Saved(saved.settings["bound"], saved.tensors))
        return loaded.wrapped(wrapper if is_alike else None)._with_spec(spec)

    def decide(self, features: Features) -> np.ndarray | None:
        if not self._estimator.has_decisions or (features.inputs[0] == REMOVED).any():
            return None
        return self._estimator.decide(
            self.table.for_model(self._estimator, *self._encoded_rows(features))
        )

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterable[OwnCall]:
        if sample is not None:
            self._estimator.check_scores(sample[1], self.decide(sample[0]))
        return ()

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        return self._estimator.describe_outputs(raw, kind)

    def costs(self, features: Features) -> Costs:
        return Costs(
            super().costs(features).whole * max(len(self.table.background) // _ROWS_PER_TOKEN, 1)
        )

    def probes(self, sample: Features) -> Saved | None:
        """Invent rows of common categories only."""
        [cells], background = sample.inputs, self.table.background[0].to(sample.device)
        cells = cells.where(cells == coarse_cells(sample), background)
        return super().probes(replace(sample, inputs=(cells,), args=(), row_args=()))

    def encode_probes(self, probes: Saved) -> Features:
        """Leave the rare categories out of the columns' types too, as after loading."""
        bare = NewValues()
        bare.levels = {column.name: [] for column in self.table.columns}
        return replace(super().encode_probes(probes), args=(bare,), row_args=(False,))

    @property
    def _forward(self) -> Any:
        return self.call

    def _features(
        self, inputs: Tensors, baselines: Tensors, groups: Tensors, args: object
    ) -> Features:
        rows = self.table.background
        constants = rows[0].where((rows == rows[0]).all(dim=0), REMOVED)
        features = super()._features(inputs, baselines, groups, args)
        return TableRows(**vars(features), is_coded=self.table.is_coded, constants=constants)

    def _predict(self, rows: Tensor, new_values: NewValues) -> Tensor:
        table = self.table.for_model(self._estimator, rows, new_values)
        try:
            returned = self._estimator(table)
        except ValueError as error:
            if blank := [x.name for x in self.table.columns if x.categories in ([], [""])]:
                error.add_note(
                    f"No value of {blank[0]!r} is in five rows, so a removed cell is empty. If the "
                    "model cannot read that, pass TableModel(model, data, removal=some_rows)."
                )
            raise
        return torch.tensor(self._estimator.to_scores(returned), device=rows.device)

    def _encoded_rows(self, features: Features) -> tuple[Tensor, NewValues]:
        return features.inputs[0], features.args[0] if features.args else self.table.new_values

    def _with_defaults(self, inputs: Tensors, args: CaptumArgs) -> CaptumArgs:
        default = self.table.baselines
        if not isinstance(args.baselines, Tensor | tuple | int | float | None):
            raise TypeError(
                "For tables, removal is set by TableModel(model, data, removal=...), which takes "
                f"'mean', 'mode' or background rows; got baselines={args.baselines!r:.40}."
            )
        return replace(args, baselines=default) if args.baselines is None else args

    def _open(self, inputs: Any, args: CaptumArgs) -> TensorSource:
        if args.additional_forward_args is not None:
            raise ValueError("A model of tables takes no additional_forward_args.")
        if isinstance(inputs, Tensor):
            return replace(super()._open(inputs.cpu().double(), args), column_names=self._names)
        source = self._source(inputs)
        # A sparse matrix may be too large to hold as a dense one.
        return source if scipy.sparse.issparse(inputs) else source.in_memory()

    def _stream_sources(self, stream: Any, size: int) -> Iterator[TensorSource]:
        """A stream holds rows, or whole tables, as ``read_csv(chunksize=...)`` gives them."""
        for are_tables, items in groupby(stream, is_table):
            if are_tables:
                yield from map(self._source, items)
            else:
                yield from (self._source(part, are_rows=True) for part in chunks(items, size))

    def _source(self, rows: Any, *, are_rows: bool = False) -> _TableSource:
        """Wrap a table, or a list of rows from a stream, for encoding by row."""
        table, new_values = self.table, NewValues()
        if scipy.sparse.issparse(rows):
            rows = rows.tocsr()
        elif not are_rows:
            rows = table.select(rows)

        def load(indices: Tensor) -> Tensors:
            if isinstance(rows, pandas.DataFrame):
                return (table.encode(rows.iloc[indices.numpy()], new_values),)
            part = [rows[i] for i in indices.tolist()] if are_rows else rows[indices.numpy()]
            return (table.encode(table.select(part), new_values),)

        size = len(rows) if are_rows else rows.shape[0]
        return _TableSource(size, load, self._names, new_values=new_values)

    @property
    def _names(self) -> tuple[str, ...] | None:
        table = self.table
        return tuple(str(column.name) for column in table.columns) if table.has_names else None


def _as_text(frame: pandas.DataFrame) -> list[tuple[str, ...]]:
    """Return each row's cells as they are displayed."""
    columns = (zip(cells.tolist(), cells.isna(), strict=True) for _, cells in frame.items())
    texts = (
        ["missing" if gap else f"{x:.6g}" if isinstance(x, float) else str(x) for x, gap in column]
        for column in columns
    )
    return list(zip(*texts, strict=True))
