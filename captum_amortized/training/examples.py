"""Choosing which of the user's inputs a fit reads, and what each of them is for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_amortized.features.arguments import check_finite
from captum_amortized.features.core import Features
from captum_amortized.models.interface import Layers
from captum_amortized.models.oracle import Oracle
from captum_amortized.schemas.interface import Corpus
from captum_amortized.team import Team
from captum_amortized.training.budget import across_classes
from captum_amortized.training.cache import Reading

_ROWS_COMPARED = 64


@dataclass(frozen=True)
class Examples:
    """Inputs that have features, with their labels and whether each was truncated."""

    features: Features
    labels: Tensor | None
    truncated: Tensor

    @classmethod
    def load(cls, corpus: Corpus, rows: Tensor, labels: Tensor | None = None) -> "Examples":
        """Prepare the given rows, and drop those without features, such as empty texts."""
        chunk = corpus.load(rows)
        usable = chunk.features.valid.any(dim=1).nonzero()[:, 0].cpu()
        if not len(usable):
            raise ValueError(f"None of {len(rows)} inputs has any features: they are all empty.")
        loaded = cls(chunk.features, None if labels is None else labels[rows], chunk.truncated)
        return loaded if len(usable) == len(rows) else loaded.take(usable)

    def __len__(self) -> int:
        return len(self.features)

    def check_enough(self, team: Team) -> None:
        """Raise unless there is one example each to train, stop and report on."""
        if len(self) < 3:
            raise ValueError(
                "fit needs at least 3 inputs with features, to train, stop and report on; got "
                f"{len(self)}{' in this process' * (team.size > 1)}. A useful explainer takes a "
                "few hundred."
            )

    def take(self, rows: Tensor) -> "Examples":
        """The given examples."""
        labels = None if self.labels is None else self.labels[rows]
        return Examples(self.features.take(rows), labels, self.truncated[rows])

    def split(self, count: int) -> tuple["Examples", "Examples"]:
        """The first ``count`` examples, and the others."""
        rows = torch.arange(len(self))
        return self.take(rows[:count]), self.take(rows[count:])


def shuffled_share(corpus: Corpus, team: Team) -> tuple[Tensor, int]:
    """This process's rows in random order, and how many inputs the whole team has.

    Processes that were given the same inputs divide them. Otherwise each keeps its own.
    """
    order = torch.randperm(corpus.size)
    if team.size == 1:
        return order, corpus.size
    signatures = team.gather(corpus.signature(_ROWS_COMPARED))
    if len(set(signatures)) > 1:
        return order, sum(size for size, _ in signatures)
    if corpus.size < team.size:
        raise ValueError(f"{corpus.size} inputs cannot be divided among {team.size} processes.")
    return team.share(team.follow(order)), corpus.size


def format_labels(labels: Any, size: int) -> Tensor | None:
    """The user's labels as a tensor with one row per input."""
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


def read_across_classes(
    pool: Examples, oracle: Oracle, layers: Layers, queries: int, masks_each: int
) -> tuple[Examples, Reading]:
    """Read as many examples as ``queries`` pays for, leaving ``masks_each`` more for each.

    If some class is predicted for less than half of its fair share of them, the rest of the pool
    is screened too, and the examples are taken from each class in turn.
    """
    count = min(len(pool), max(queries // (1 + masks_each), 1))
    first = pool.take(torch.arange(count))
    reading = Reading.of(first.features, oracle, layers)
    n_screened = min(len(pool), 2 * count)
    n_kept = (queries - n_screened) // max(masks_each, 1)
    if not masks_each or n_screened == count or n_kept < 1 or not oracle.outputs.is_exclusive:
        return first, reading
    n_classes = oracle.outputs.n_classes
    if reading.outputs.argmax(dim=1).bincount(minlength=n_classes).min() >= count / n_classes / 2:
        return first, reading
    reading += Reading.of(pool.features.take(torch.arange(count, n_screened)), oracle, layers)
    rows = across_classes(reading.outputs.argmax(dim=1).cpu(), n_kept)
    return pool.take(rows), reading.take(rows)
