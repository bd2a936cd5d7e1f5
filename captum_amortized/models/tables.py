"""The explained model behind a ``TableModel``."""

from typing import NoReturn

import torch
from torch import Tensor

from captum_amortized.features.arguments import Baselines, TensorOrTuple
from captum_amortized.features.core import Features, Tensors
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.models.table_model import TableModel

# Such models are quick, but take their time over a call, so several rows count as one token.
_ROWS_PER_TOKEN = 4


class Estimator(ExplainedModel):
    """A scikit-learn-style model whose columns are not known yet. They come with its inputs."""

    def with_defaults(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self.name} reads no tensors. Pass the explainer's forward_func, or a TableModel, "
            "whose encode() makes them of rows."
        )


class TabularModel(ExplainedModel):
    """A model of rows, which says what its outputs are and how its columns are removed.

    Attributes:
        table: The ``TableModel``.
        is_implied: Whether that was made from the inputs of a fit, rather than by the user.
    """

    layout = "frame"

    def __init__(self, table: TableModel, *, is_implied: bool = False) -> None:
        super().__init__(table)
        self.table, self.is_implied = table, is_implied
        self._method = (
            getattr(table._function, "__name__", "") if table._estimator is not None else ""
        )
        is_classifier = hasattr(table._estimator, "classes_")
        if self._method == "predict" and not is_classifier:
            self.output_kind = "regression"
        if table._classes is not None:
            self.output_names = tuple(map(str, table._classes))

    @property
    def name(self) -> str:
        estimator = self.table._estimator
        return super().name if estimator is None else type(estimator).__name__

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64

    @property
    def removal_rule(self) -> Tensor:
        return self.table._background

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        names, kind = self.output_names, kind or self.output_kind
        if kind is None and self._method == "decision_function":
            kind = "logits"
        elif kind is None and self._method in ("predict", "predict_proba") and raw[0].numel() > 1:
            is_exclusive = bool(((raw.sum(dim=1) - 1).abs() < 1e-3).all())
            kind = "probabilities" if is_exclusive else "multilabel"
        has_names = names is not None and len(names) == raw[0].numel() and kind != "multilabel"
        return OutputSpace.infer(raw, kind, names if has_names else None)

    def with_defaults(
        self, inputs: Tensors, baselines: Baselines, mask: TensorOrTuple | None
    ) -> tuple[Baselines, TensorOrTuple | None]:
        if not isinstance(baselines, Tensor | tuple | int | float | None):
            raise TypeError(
                "For tables, removal is set by TableModel(model, data, removal=...), which takes "
                f"'mean', 'mode' or background rows; got baselines={baselines!r:.40}."
            )
        return self.table.baselines if baselines is None else baselines, mask

    def costs(self, features: Features) -> Tensor:
        return super().costs(features) * max(len(self.table._background) // _ROWS_PER_TOKEN, 1)
