"""The model's answers about a fit's examples, queried once and reused in every epoch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.batch import Batch, known_terms
from captum_amortized.core.features import Features
from captum_amortized.core.model import Layers
from captum_amortized.core.runner import QueryRunner, batch_budget, cut_batches
from captum_amortized.training.plan import CACHE_BYTES


@dataclass(frozen=True)
class ModelOutputs:
    """The logits and hidden states from one pass of the model over some examples.

    Attributes:
        logits: ``(N, C)`` logits.
        states: Each example's hidden states, unpadded and in half precision; empty if unused.
    """

    logits: Tensor
    states: list[Tensor]

    @classmethod
    def of(cls, features: Features, runner: QueryRunner, layers: Layers) -> "ModelOutputs":
        """Run the model once on every example."""
        if not layers:
            return cls(runner.predict(features), [])
        device = runner.model.device_for(features)
        batches = cut_batches(runner.model.costs(features).whole, batch_budget(device))
        order = torch.cat(batches)
        counts = features.valid.sum(dim=1).cpu()[order]
        # Results go into large blocks, since many small tensors would fragment the heap.
        outputs = torch.empty(len(features), runner.outputs.n_classes, device=features.device)
        block, filled = torch.empty(0), 0
        for rows in batches:
            part = features.take(rows).to(device)
            logits, padded = runner.read(part, layers)
            if rows is batches[0]:
                block = torch.empty(int(counts.sum()), *padded.shape[2:], dtype=torch.half)
            outputs[rows] = logits.to(outputs)
            states = padded[part.valid]
            block[filled : filled + len(states)] = states
            filled += len(states)
        parts = block.split(counts.tolist())
        return cls(outputs, [parts[place] for place in order.argsort().tolist()])

    def take(self, rows: Tensor) -> "ModelOutputs":
        """Return the given examples. Their states are shared, not copied."""
        states = [self.states[row] for row in rows.tolist()] if self.states else []
        return ModelOutputs(self.logits[rows], states)

    def __add__(self, other: "ModelOutputs") -> "ModelOutputs":
        return ModelOutputs(torch.cat([self.logits, other.logits]), self.states + other.states)


class QueryCache:
    """Examples with their logits, hidden states and masked queries."""

    def __init__(
        self,
        features: Features,
        model_outputs: ModelOutputs,
        labels: Tensor | None,
        runner: QueryRunner,
        layers: Layers,
    ) -> None:
        self.features, self.model_outputs, self._labels = features, model_outputs, labels
        self.runner, self._layers = runner, layers
        self._costs = runner.model.costs(features).whole
        # Padded ids all cost the model the same, but the networks skip the padding.
        self._lengths = None if self._costs.diff().any() else features.valid.sum(dim=1).cpu()
        self._device = runner.model.device_for(features)
        self._masks = features.valid[:, None][:, :0]
        # For a per-token model, the masked outputs are kept as each token's term.
        self._known_terms: Tensor | None = None
        if runner.model.info.is_per_token:
            terms = [known_terms(states) for states in model_outputs.states]
            self._known_terms = torch.stack(terms).to(features.device)
        like = model_outputs.logits[:, None] if self._known_terms is None else self._known_terms
        self._masked_outputs = like[:, :0]
        self._empty_outputs: Tensor | None = None
        self.teacher: tuple[Tensor, Tensor] | None = None
        self._vectors: dict[tuple[Hashable, int], Tensor] = {}
        self._room = CACHE_BYTES

    @classmethod
    def read(
        cls, features: Features, runner: QueryRunner, layers: Layers, labels: Tensor | None = None
    ) -> "QueryCache":
        """Run the model once on every example, and cache the result."""
        return cls(features, ModelOutputs.of(features, runner, layers), labels, runner, layers)

    def __len__(self) -> int:
        return len(self.features)

    @property
    def examples(self) -> tuple[object, ...]:
        """The inputs, labels and masks, which identify these examples in a snapshot's name."""
        return self.features.cache_key(), self._labels, self._masks

    def later_queries(self) -> tuple[Tensor, Tensor, int, float]:
        """Return what training can change: masks, their logits, and the query and token counts."""
        return self._masks, self._masked_outputs, self.runner.queries, self.runner.tokens

    def restore(self, masks: Tensor, answers: Tensor, queries: int, tokens: float) -> None:
        """Restore what ``later_queries`` returned."""
        self._masks, self._masked_outputs = (x.to(self.features.device) for x in (masks, answers))
        self.runner.queries, self.runner.tokens = queries, tokens

    def plan_batches(self, size: int, *, shuffle: bool = False) -> list[Tensor]:
        """Return batches of rows of similar length: ``size`` each, or fewer if they are long."""
        if not shuffle:
            return self._cut(torch.arange(len(self)), size)
        pools = torch.randperm(len(self)).split(8 * size)
        batches = [rows for pool in pools for rows in self._cut(pool, size)]
        if len(batches) > 1 and len(batches[-1]) == 1 < len(batches[-2]):
            batches[-2:] = [torch.cat(batches[-2:])]  # Batch normalisation needs two rows.
        return [batches[i] for i in torch.randperm(len(batches))]

    def _cut(self, pool: Tensor, size: int) -> list[Tensor]:
        if self._lengths is not None:
            pool = pool[self._lengths[pool].argsort(descending=True, stable=True)]
        return [pool[rows] for rows in cut_batches(self._costs[pool], max(size, 32) * 128, size)]

    def batch(self, rows: Tensor) -> Batch:
        """Return the given examples as a ``Batch``, with every cached value filled in."""
        batch = Batch(self.features.take(rows).to(self._device), self.runner, self._layers)
        model_outputs = self.model_outputs.take(rows)
        batch.outputs = model_outputs.logits.to(self._device)
        if model_outputs.states:
            batch.states = _padded(model_outputs.states, batch.valid)
        batch.masks = self._masks[rows, :, : batch.valid.shape[1]].to(self._device)
        batch.masked_outputs = self._masked_outputs[rows].to(self._device)
        if self._known_terms is not None:
            batch.masked_tokens = batch.masked_outputs
            batch.masked_outputs = batch.masked_tokens.sum(dim=2, keepdim=True)
        if self._empty_outputs is not None:
            batch.empty_outputs = self._empty_outputs[rows].to(self._device)
        if self.teacher is not None:
            batch.teacher_scores = self.teacher[0][rows, :, : batch.valid.shape[1]].to(self._device)
            batch.teacher_classes = self.teacher[1][rows].to(self._device)
            batch.is_taught = True
        if self._labels is not None:
            batch.labels = self._labels[rows].to(self._device)
        batch.rows = rows
        batch.recall = partial(self._recall, rows.tolist(), batch.features)
        return batch

    def _recall(
        self, rows: list[int], part: Features, key: Hashable, compute: Callable[[Features], Tensor]
    ) -> Tensor:
        """Return a frozen network's vectors, caching them in half precision while there is room."""
        found = {row: self._vectors.get((key, row)) for row in rows}
        if missing := [i for i, row in enumerate(rows) if found[row] is None]:
            unread = part.take(torch.tensor(missing))
            counts = unread.valid.sum(dim=1).tolist()
            fresh = compute(unread)[unread.valid].half().cpu().split(counts)
            for i, vectors in zip(missing, fresh, strict=True):
                found[rows[i]] = vectors
                self._room -= vectors.nbytes
                if self._room >= 0:
                    self._vectors[key, rows[i]] = vectors
        known = [vectors for vectors in found.values() if vectors is not None]
        return _padded(known, part.valid)

    def with_teacher_scores(self, scores: Tensor, classes: Tensor) -> "QueryCache":
        """Return the first ``n`` examples, with ``(n, m, d)`` scores for ``(n, m)`` classes."""
        rows = torch.arange(len(scores))
        labels = None if self._labels is None else self._labels[rows]
        features, model_outputs = self.features.take(rows), self.model_outputs.take(rows)
        cache = QueryCache(features, model_outputs, labels, self.runner, self._layers)
        cache.teacher = (scores[:, :, : features.valid.shape[1]], classes)
        return cache

    def teacher_agreement(self) -> float:
        """Return how the teacher's summed scores correlate with the answers to the masks."""
        assert self.teacher is not None
        scores, classes = (
            self.teacher[0][:, 0],
            self.teacher[1][:, :1, None].to(self.features.device),
        )
        expected = (self._masks * F.normalize(scores, dim=1)[:, None]).sum(dim=2)
        log_odds = self.runner.outputs.log_odds(self._masked_outputs)
        pairs = torch.stack([expected, log_odds.take_along_dim(classes, dim=2)[..., 0]])
        changes = (pairs - pairs.mean(dim=2, keepdim=True))[:, scores.any(dim=1)].flatten(1)
        return float(F.cosine_similarity(changes[0], changes[1], dim=0))

    @torch.no_grad()
    def collect(self, compute: Callable[[Batch], Tensor], size: int) -> Tensor:
        """Concatenate ``compute`` over all examples, padding its last dimension to all features."""
        batches = self.plan_batches(size)
        width = self.features.valid.shape[1]
        parts = (compute(self.batch(rows)).to(self.features.device) for rows in batches)
        padded = [F.pad(part, (0, width - part.shape[-1])) for part in parts]
        return torch.cat(padded)[torch.cat(batches).argsort()]

    def query_empty(self) -> None:
        """Query every example with all its features removed."""
        if self._known_terms is None:
            self._empty_outputs = self.runner.predict_empty(self.features)
        else:
            self._empty_outputs = self._known_terms[:, 1].sum(dim=1, keepdim=True)

    def query_masks(self, masks: Tensor) -> None:
        """Query ``(N, m, d)`` further masks, skipping any whose answers are already known."""
        assert self._empty_outputs is not None, "query_empty comes first"
        valid = self.features.valid[:, None]
        asked = torch.cat([valid, torch.zeros_like(valid), self._masks, masks & valid], dim=1)
        known, predict = self._known_terms, self.runner.terms
        if known is None:
            known = torch.stack([self.model_outputs.logits, self._empty_outputs], dim=1)
            predict = self.runner.predict
        known = torch.cat([known, self._masked_outputs], dim=1)
        answers = F.pad(known, (0, 0, 0, masks.shape[1]))

        first = _first_occurrences(asked)
        places = torch.arange(asked.shape[1])
        rows, new = ((first == places) & (places >= known.shape[1])).nonzero(as_tuple=True)
        if len(rows):
            answers[rows, new] = predict(self.features, asked[rows, new], rows)
        self._masks = asked[:, 2:]
        self._masked_outputs = answers[torch.arange(len(self))[:, None], first][:, 2:]


class Caches(NamedTuple):
    """The caches of the training examples, and of those held out for early stopping."""

    train: QueryCache
    validation: QueryCache


def _padded(vectors: list[Tensor], valid: Tensor) -> Tensor:
    """Return ``(B, d, H)`` padded vectors, from each example's vectors for its own features."""
    padded = vectors[0].new_zeros(*valid.shape, *vectors[0].shape[1:])
    padded[valid.cpu()] = torch.cat(vectors)
    return padded.to(valid.device).float()


def _first_occurrences(masks: Tensor) -> Tensor:
    """For each of ``(N, m, d)`` masks, return the index of its example's first equal mask."""
    packed = np.packbits(masks.cpu().numpy(), axis=2)
    keys = np.ascontiguousarray(packed).view(f"V{packed.shape[2]}")[..., 0]
    found = (np.unique(row, return_index=True, return_inverse=True) for row in keys)
    return torch.from_numpy(np.stack([first[inverse] for _, first, inverse in found]))
