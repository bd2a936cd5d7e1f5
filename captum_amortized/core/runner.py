"""Querying the explained model: in batches of similar cost, counted, and recorded in a fit.

On a CPU, torch caches a small kernel for every shape that it has seen. Under glibc those keep the
large freed blocks around them resident, so a process that reads texts of many lengths grows by a
gigabyte.
"""

import ctypes
import math
import platform
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import Features
from captum_amortized.core.model import Costs, Encoded, ExplainedModel, Layers, Rows, Sample
from captum_amortized.core.modules import count_weights
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import AS_GIVEN, is_half_precision, logits_differ, numeric_path
from captum_amortized.core.reference import N_CHECKED, check_own_calls
from captum_amortized.core.scope import Scope, current_scope, in_scope
from captum_amortized.errors import OutputError, check_count, warn
from captum_amortized.files.packing import digest

T = TypeVar("T")

_TOKENS_PER_BATCH = {"cpu": 1024}
_TOKENS_PER_ACCELERATOR_BATCH = _TOKENS_SHARING_PREFIXES = 16384
_REMEMBERED_EMPTY_INPUTS, _MIN_ROWS_TO_INFER_OUTPUT = 4096, 32
# A further call of a larger model takes about as long as this many tokens.
_TOKENS_PER_CALL = 48
# A text model with fewer weights spends much of a usual batch's time on the call itself.
_MOST_SMALL_WEIGHTS, _SMALL_MODEL_FACTOR = 1_000_000, 4
# A small model takes large batches, for which the explainer's vectors would overflow a CPU's cache.
_FEATURES_PER_CPU_BATCH = 2**14

_TOKENS_PER_RELEASE = 32_768
_tokens_since_release = 0.0  # The heap is shared, so this counts over all models and threads.


class OutOfQueries(Exception):
    """A call of the model would exceed ``QueryRunner.limit``."""


class QueryRunner:
    """The explained model as a function from features to logits.

    Attributes:
        scope: The limit on its batches, and the log of its answers. An answer that is read from
            the log still counts as a query.
        queries: How many examples it has been run on.
        tokens: The total cost of those examples.
        limit: The number of queries beyond which ``OutOfQueries`` is raised.
        on_queries: Called with the number of examples in each batch, to show progress.
    """

    def __init__(
        self,
        model: ExplainedModel,
        max_examples_per_batch: int | None = None,
        outputs: OutputSpace | None = None,
    ) -> None:
        self.model, self.scope = model, Scope(outputs=outputs)
        if max_examples_per_batch is not None:
            self.scope.max_examples = check_count("max_examples_per_batch", max_examples_per_batch)
        self.queries, self.tokens, self.limit = 0, 0.0, math.inf
        self.on_queries: Callable[[int], object] | None = None
        self._empty_logits: dict[Hashable, Tensor] = {}
        self._state_width = 0

    @property
    def outputs(self) -> OutputSpace:
        """What the model's outputs mean."""
        assert self.scope.outputs is not None, "infer_outputs comes first"
        return self.scope.outputs

    def for_call(self, max_examples_per_batch: int | None = None) -> "QueryRunner":
        """Return a runner whose use leaves this one unchanged. It has no counts and no log."""
        cap = self.scope.max_examples if max_examples_per_batch is None else max_examples_per_batch
        runner = QueryRunner(self.model, cap, self.scope.outputs)
        runner.scope.max_tokens = self.scope.max_tokens
        runner._empty_logits = dict(self._empty_logits)
        return runner

    def infer_outputs(self, raw: Tensor, decisions: np.ndarray | None, kind: str | None) -> None:
        """Work out what the outputs mean, from ``raw`` and ``decide`` for the same rows."""
        if decisions is not None and decisions.dtype == bool and decisions.shape == raw.shape:
            kind = kind or "multilabel"
        self.scope.outputs = self.model.describe_outputs(raw, kind).named_after(raw, decisions)

    def warn_if_guessed(self, kind: str | None, n_rows: int) -> None:
        """Warn if a few outputs between 0 and 1 were taken for probabilities."""
        is_guess = (
            not (kind or self.model.info.output_kind) and self.outputs.kind == "probabilities"
        )
        if is_guess and self.outputs.is_single and n_rows < _MIN_ROWS_TO_INFER_OUTPUT:
            warn(
                "The model's single output lies between 0 and 1 for these few inputs, so it is "
                "assumed to be a probability. Pass output='probabilities' or 'logits' to say which."
            )

    def declare_outputs(self, kind: str | None) -> bool:
        """Describe the outputs without a query if a torch model names them, and say if it does."""
        info = self.model.info
        if not (info.output_kind and info.output_names and self.model.modules):
            return False
        # A value above 1 shows that these are no probabilities.
        self.infer_outputs(torch.full((1, len(info.output_names)), 2.0), None, kind)
        return True

    @torch.no_grad()
    def focused(self, rows: Rows, most: int | None = None) -> Rows:
        """Return ``model.choose_focus``, and count its queries."""
        with in_scope(self.scope):
            rows, count = self.model.choose_focus(rows, most)
        self.queries += count
        return rows

    def encode(self, rows: Rows) -> Encoded:
        """Encode rows, after the model has chosen any entities or answers that they lack."""
        return self.model.encode(self.focused(rows))

    def predict(
        self, features: Features, keep: Tensor | None = None, rows: Tensor | None = None
    ) -> Tensor:
        """Return logits for ``rows`` (all by default), with only the features in ``keep``."""
        return self.outputs.to_logits(self.raw(features, keep, rows))

    def raw(
        self, features: Features, keep: Tensor | None = None, rows: Tensor | None = None
    ) -> Tensor:
        """Return the model's own outputs, for the arguments of ``predict``."""
        terms = self.terms(features, keep, rows)
        return terms.sum(dim=1, keepdim=True) if self.model.info.is_per_token else terms

    @torch.no_grad()
    def terms(self, features: Features, keep: Tensor | None, rows: Tensor | None) -> Tensor:
        """Return what ``model.predict`` does: ``raw``, or the terms that a per-token model sums."""
        rows = torch.arange(len(features)) if rows is None else rows.cpu()
        costs, info = self.model.costs(features).of(rows, keep), self.model.info
        device, results = self.model.device_for(features), torch.empty(0)
        batches = (
            _by_example(costs, rows)
            if info.shares_prefixes
            else cut_batches(costs, batch_budget(device))
        )
        for batch in batches:
            part = features.take(rows[batch]).to(device)
            kept = None if keep is None else keep[batch, : part.valid.shape[1]].to(device)
            self.charge(len(batch), float(costs[batch].sum()))
            key = self.scope.log and (
                part.remove(kept),
                part.args,
                *["per token"] * info.is_per_token,
            )
            found = self.scope.recall(
                key, partial(self._terms, part, kept, int(costs[batch[0]]), key)
            )
            if batch is batches[0]:  # One block, since many small tensors would fragment the heap.
                results = found.new_empty(len(rows), *found.shape[1:])
            results[batch] = found.reshape(len(batch), *results.shape[1:]).to(results)
        return results.to(features.device)

    @torch.no_grad()
    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        """Return logits and any hidden states for one batch that is on the model's device."""
        costs, rows = self.model.costs(features), torch.arange(len(features))
        cost, log = int(costs.whole.max()), self.scope.log
        fits = log is None and current_scope() is self.scope and len(rows) <= self.scope.size(cost)
        if not layers and (self.model.info.is_per_token or not fits):
            return self.predict(features), torch.empty(0)
        if not fits:
            self._charge_reading(features, costs)
        if not layers:
            raw, states = self.model.predict(features), torch.empty(0)
        elif fits:
            raw, states = self.model.read(features, layers)
        elif log is None:
            raw, states = self._read(features, layers, cost, None)
        else:
            # Another version may have read other states, so its log is tried against a new one.
            key = (layers, features.cache_key())
            answer = log.get(key) if self._state_width or not log.is_older else None
            if answer is None or self._state_width not in (0, answer[1].shape[-1]):
                raw, states = self._read(features, layers, cost, key)
                log.put(key, answer := (_refuse_nan(raw, masked=False), states.half()))
            raw, states = (x.to(features.device) for x in answer)
            self._state_width = states.shape[-1]
        if fits:  # Only now, since the caller repeats a batch for which memory ran out.
            self._charge_reading(features, costs)
        return self.outputs.to_logits(_refuse_nan(raw, masked=False)), states

    def decide(self, features: Features) -> np.ndarray | None:
        """Return ``model.decide`` for the examples. These calls are not counted."""
        cost = int(self.model.costs(features).whole.max())
        parts = self._in_parts(features, lambda part, _: self.model.decide(part), cost)
        known = [part for part in parts if part is not None]
        return np.concatenate(known) if len(known) == len(parts) else None

    def predicted(self, features: Features, logits: Tensor) -> Tensor:
        """Return the classes that the model predicts for examples whose logits are known."""
        return self.outputs.decided(logits, self.decide(features))

    def predict_empty(self, features: Features) -> Tensor:
        """Return the logits with every feature removed. Equal empty inputs share one query."""
        nothing = torch.zeros_like(features.valid)
        keys = features.empty_keys()
        if keys is None:
            return self.predict(features, nothing)
        if len(self._empty_logits) > _REMEMBERED_EMPTY_INPUTS:
            self._empty_logits = {}
        known = self._empty_logits
        with numeric_path(AS_GIVEN):  # These answers outlast a fit.
            for row, key in enumerate(keys):
                if key not in known:
                    known[key] = self.predict(features, nothing[:1], torch.tensor([row]))[0].cpu()
        return torch.stack([known[key] for key in keys]).to(features.device)

    def charge(self, n_examples: int, tokens: float) -> None:
        """Count a model call that is about to be made. Raise if it would exceed ``limit``."""
        if self.queries + n_examples > self.limit:
            raise OutOfQueries
        release_when_due(tokens)
        self.queries += n_examples
        self.tokens += tokens
        if self.on_queries is not None:
            self.on_queries(n_examples)

    def check(self, rows: Rows | None, sample: Sample | None = None) -> None:
        """Raise unless the user's own object gives the prediction that would be explained."""
        with in_scope(self.scope):
            check_own_calls(self.model.check(rows, sample), self.model.dtype)

    def check_reproduced(self, features: Features) -> None:
        """Raise unless keeping every feature gives the outputs that smaller batches give."""
        rows = torch.arange(min(len(features), N_CHECKED))
        half = is_half_precision(self.model.dtype)
        kept = self.predict(features, features.valid[rows], rows)
        own = torch.cat([self.predict(features, rows=part) for part in rows.chunk(2)])
        if not logits_differ(own, kept, self.outputs, half=half):
            return
        again = self.for_call()  # A recorded answer would hide randomness.
        first, second = (again.predict(features, rows=rows) for _ in range(2))
        cause = (
            "Two identical calls gave different outputs: look for randomness, or for a module in "
            "training mode that forward_func hides."
            if logits_differ(first, second, self.outputs, half=half)
            else "Its output for an example depends on the other examples in the batch: look for "
            "statistics taken over the batch, or for padding that it reads. Pass a function that "
            "predicts each example separately."
        )
        raise ValueError(
            f"With every feature kept, the model does not reproduce its own output. {cause}"
        )

    def _charge_reading(self, features: Features, costs: Costs) -> None:
        rows = torch.arange(len(features))
        self.charge(len(rows), float(costs.whole.sum()))
        if self.model.info.is_per_token:  # Its states include the outputs for an empty input.
            self.charge(len(rows), float(costs.of(rows, torch.zeros_like(features.valid)).sum()))

    def _in_parts(
        self,
        features: Features,
        call: Callable[[Features, Tensor], T],
        cost: int,
        key: object = None,
    ) -> list[T]:
        """Call the model on parts that fit the limit. ``call`` gets each part and its rows.

        The log holds a whole batch under ``key``, which does not depend on the limit. Until all
        its parts are there, each is recorded too.
        """
        name = cache(lambda: digest(key))

        def call_on(rows: Tensor) -> T:
            if len(rows) == len(features):
                return call(features, rows)
            ask = partial(call, features.take(rows), rows)
            return ask() if key is None else self.scope.recall((name(), rows), ask)

        return self.scope.map(call_on, torch.arange(len(features)), cost)

    def _terms(self, features: Features, keep: Tensor | None, cost: int, key: object) -> Tensor:
        def predict(part: Features, rows: Tensor) -> Tensor:
            return self.model.predict(
                part, None if keep is None else keep[rows, : part.valid.shape[1]]
            )

        return _refuse_nan(
            _joined(self._in_parts(features, predict, cost, key)), masked=keep is not None
        )

    def _read(
        self, features: Features, layers: Layers, cost: int, key: object
    ) -> tuple[Tensor, Tensor]:
        parts = self._in_parts(features, lambda part, _: self.model.read(part, layers), cost, key)
        if len(parts) == 1:
            return parts[0]
        width = features.valid.shape[1]
        states = [
            F.pad(x, (0, 0) * (x.dim() - 2) + (0, width - x.shape[1])).to(features.device)
            for _, x in parts
        ]
        return _joined([raw for raw, _ in parts]), torch.cat(states)


def batch_budget(device: torch.device) -> int:
    """Return how many tokens to put in one call of a model on ``device``."""
    return _TOKENS_PER_BATCH.get(device.type, _TOKENS_PER_ACCELERATOR_BATCH)


def cut_batches(costs: Tensor, budget: int, max_rows: int | None = None) -> list[Tensor]:
    """Sort rows by falling cost, and cut them into batches that fit ``budget`` when padded."""
    ordered, order = costs.sort(descending=True, stable=True)
    batches, start = [], 0
    while start < len(order):
        size = min(max(budget // int(ordered[start]), 1), max_rows or len(order))
        batches.append(order[start : start + size])
        start += size
    return batches


def _by_example(costs: Tensor, rows: Tensor) -> list[Tensor]:
    """Cut queries into large batches that keep those of one example together, costliest first."""
    order = rows.argsort(stable=True)
    sizes = (costs[order].cumsum(dim=0) // _TOKENS_SHARING_PREFIXES).unique(return_counts=True)[1]
    return [x[costs[x].argsort(descending=True, stable=True)] for x in order.split(sizes.tolist())]


def _joined(parts: list[Tensor]) -> Tensor:
    """Concatenate raw outputs. A model that ends in ``squeeze()`` may give a lone row more axes."""
    return torch.cat([x.reshape(len(x), *parts[0].shape[1:]).to(parts[-1].device) for x in parts])


def _refuse_nan(outputs: Tensor, *, masked: bool) -> Tensor:
    if outputs.isnan().any():
        where = "with features removed; choose baselines that it can read" if masked else "as it is"
        raise OutputError(f"The model returned NaN for an input {where}.")
    return outputs


def release_freed_memory() -> None:
    """Release the heap's unused pages, if the C library can."""
    if (trim := _malloc_trim()) is not None:
        trim(0)


def release_when_due(tokens: float) -> None:
    """Count the tokens of a model call, and release memory at regular intervals."""
    global _tokens_since_release
    _tokens_since_release += tokens
    if _tokens_since_release >= _TOKENS_PER_RELEASE:
        _tokens_since_release = 0.0
        release_freed_memory()


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def scoring_batches(
    model: ExplainedModel, features: Features, costs: Tensor, device: torch.device
) -> list[Tensor]:
    """Return batches of rows whose size suits both the model and the explainer."""
    budget = batch_budget(device)
    if device.type != "cpu" or len(costs) == 1:
        return cut_batches(costs, budget)
    if model.info.has_fixed_shapes:
        return cut_batches(
            costs, budget, max(_FEATURES_PER_CPU_BATCH // features.valid.shape[1], 1)
        )
    n_weights = count_weights(model.modules)
    if 0 < n_weights < _MOST_SMALL_WEIGHTS:
        return cut_batches(costs, budget * _SMALL_MODEL_FACTOR)
    batches = cut_batches(costs, budget)
    if not n_weights or model.info.shares_prefixes:  # Neither pads the batch that it is given.
        return batches
    return [part for rows in batches for part in _with_less_padding(rows, costs)]


def _with_less_padding(rows: Tensor, costs: Tensor) -> list[Tensor]:
    """Divide rows of falling cost wherever that saves more padding than a further call costs."""
    savings = (costs[rows[0]] - costs[rows]) * torch.arange(len(rows), 0, -1)
    if savings.max() <= _TOKENS_PER_CALL:
        return [rows]
    parts = rows.tensor_split([int(savings.argmax())])
    return [x for part in parts for x in _with_less_padding(part, costs)]
