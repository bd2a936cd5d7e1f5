"""The user's inputs during a fit: first as rows, then as encoded examples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs, check_finite
from captum_amortized.core.features import Features
from captum_amortized.core.model import ExplainedModel, Rows, rows_digest
from captum_amortized.core.privacy import row_keys
from captum_amortized.core.runner import QueryRunner
from captum_amortized.distributed import ProcessGroup
from captum_amortized.files.packing import digest
from captum_amortized.training.plan import FitConfig

_ROWS_COMPARED = 64


@dataclass(frozen=True)
class Examples:
    """Encoded inputs, with their labels, whether each was truncated, and their places."""

    features: Features
    labels: Tensor | None
    truncated: Tensor
    indices: Tensor

    def __len__(self) -> int:
        return len(self.features)

    def take(self, rows: Tensor) -> "Examples":
        """Return the given examples."""
        return self._with_features(rows, self.features.take(rows))

    def split(self, count: int) -> tuple["Examples", "Examples"]:
        """Return the first ``count`` examples and the rest, ignoring duplicates."""
        rows = torch.arange(len(self))
        return self.take(rows[:count]), self.take(rows[count:])

    def cropped(self, model: ExplainedModel, count: int = 0) -> "Examples":
        """Cut long inputs into short parts, which cost less to query. See ``model.crop``."""
        parts = model.crop(self.features, count)
        return self if parts is None else self._with_features(*parts)

    def check_enough(self, processes: ProcessGroup) -> None:
        """Raise unless there is one example each for training, validation and the report."""
        if len(self) < 3:
            raise ValueError(
                "fit needs at least 3 inputs with features, for training, early stopping and the "
                f"report; got {len(self)}{' in this process' * (processes.size > 1)}. A useful "
                "explainer takes a few hundred. For fewer, explain(model, inputs) needs no fit."
            )

    def _with_features(self, rows: Tensor, features: Features) -> "Examples":
        labels = None if self.labels is None else self.labels[rows]
        return Examples(features, labels, self.truncated[rows], self.indices[rows])


@dataclass(frozen=True)
class FitData:
    """The user's inputs and labels, with the bound model that encodes them.

    Attributes:
        runner: What queries the explained model.
        rows: The inputs.
        labels: One label per input, if the user gave any.
        test: The inputs for the report, if the user gave some as ``validation``.
    """

    runner: QueryRunner
    rows: Rows
    labels: Tensor | None = None
    test: "FitData | None" = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def model(self) -> ExplainedModel:
        """The explained model."""
        return self.runner.model

    def focused(self, indices: Tensor, most: int) -> tuple["FitData", Tensor]:
        """Let the model choose the entities or answers of these rows: if it must, of ``most``."""
        chosen = self.runner.focused(asked := self.rows.take(indices), most)
        if chosen is asked:
            return self, indices
        found = dict(zip(indices.tolist(), chosen, strict=False))
        rows = Rows.of([found.get(i, row) for i, row in enumerate(self.rows)])
        return replace(self, rows=rows), indices[:most]

    def with_labels(self, labels: Any) -> "FitData":
        """Check the user's labels, and attach them."""
        return replace(self, labels=format_labels(labels, len(self)))

    def with_test(self, inputs: Any, labels: Any, args: CaptumArgs) -> "FitData":
        """Attach the user's inputs for the report. ``args`` are those of the training inputs."""
        if inputs is None:
            if labels is not None:
                raise ValueError("validation_labels was given without validation inputs.")
            return self
        rows = self.model.all_rows(inputs, args.for_other_rows(len(self)))
        return replace(self, test=FitData(self.runner, rows).with_labels(labels))

    def encode(self, indices: Tensor | None = None) -> Examples:
        """Encode the given rows, or all. Those without features, like empty texts, are dropped."""
        indices = torch.arange(len(self)) if indices is None else indices
        encoded = self.runner.encode(self.rows.take(indices))
        usable = encoded.features.valid.any(dim=1).nonzero()[:, 0].cpu()
        if not len(usable):
            raise ValueError(f"None of {len(indices)} inputs has any features: they are all empty.")
        labels = None if self.labels is None else self.labels[indices]
        examples = Examples(encoded.features, labels, encoded.is_truncated, indices)
        return examples if len(usable) == len(indices) else examples.take(usable)

    def shuffled_shard(self, processes: ProcessGroup) -> tuple[Tensor, int]:
        """Return this process's row indices in random order, and the inputs' total number.

        Processes that were given the same inputs divide them. Otherwise each keeps its own.
        """
        order, size = torch.randperm(len(self)), len(self)
        if processes.size == 1:
            return order, size
        signatures = processes.gather((size, rows_digest(self.model, self.rows, _ROWS_COMPARED)))
        if len(set(signatures)) > 1:
            return order, sum(count for count, _ in signatures)
        if size < processes.size:
            raise ValueError(f"{size} inputs cannot be divided among {processes.size} processes.")
        return processes.shard(processes.broadcast(order)), size

    def check_same_rule(self, processes: ProcessGroup) -> None:
        """Raise unless every process has the same features, and removes them in the same way."""
        if processes.size == 1:
            return
        settings, tensors = self.model.save()
        if not processes.all_equal(digest(settings, tensors)):
            raise ValueError(
                "With distributed=True every process must have the same features and removal, "
                "but their shapes, baselines, feature_mask or TextClassifier differ."
            )


def format_labels(labels: Any, size: int) -> Tensor | None:
    """Return the user's labels as a tensor with one row per input."""
    if labels is None:
        return None
    if not isinstance(labels, Tensor):
        array = np.asarray(labels)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"labels must be class indices or numbers; got {array.dtype} values.")
        labels = torch.tensor(array)
    if labels.shape[:1] != (size,):
        raise ValueError(f"labels has shape {tuple(labels.shape)} for {size} inputs.")
    check_finite("labels", labels)
    return torch.as_tensor(labels).detach().cpu()


def hold_out(examples: Examples, count: int, config: FitConfig) -> tuple[Examples, Examples]:
    """Return at most ``count`` held-out examples, and the examples that equal none of them.

    Without duplicates these are the first ``count`` examples and the rest. The same holds if all
    the examples are equal, because both parts must have one. Every process must make this call.
    """
    keys = row_keys(examples.features.split_key())
    held = _whole_groups(keys, count)
    everywhere = set().union(*config.processes.gather({keys[row] for row in held}))
    rest = [row for row, key in enumerate(keys) if key not in everywhere]
    # Two examples leave one for a second split.
    if len(rest) < min(len(examples) - count, 2):
        return examples.split(count)
    return examples.take(torch.tensor(held)), examples.take(torch.tensor(rest))


def _whole_groups(keys: list[bytes], count: int) -> list[int]:
    """Return up to ``count`` rows, taking groups of equal keys in order if they fit whole.

    No larger share of the groups is taken than of the rows, so that rare examples are not all
    held out. If no group fits, the result is a part of the smallest one.
    """
    groups: dict[bytes, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    rows: list[int] = []
    n_groups = max(len(groups) * count // len(keys), 1)
    for group in groups.values():
        if n_groups and len(rows) + len(group) <= count:
            rows += group
            n_groups -= 1
    return rows or min(groups.values(), key=len)[:count]
