"""Calling a language model for the log-probabilities of given answers."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from captum_amortized.core.capture_hooks import hookable_copy
from captum_amortized.core.features import pool_groups
from captum_amortized.core.modules import calling, weights_device
from captum_amortized.core.runner import batch_budget, cut_batches
from captum_amortized.models.generation.prefixes import Call, Prefixes, plan_calls
from captum_amortized.text.attention import can_record, eager_copy, recording_copy


class Query(NamedTuple):
    """A prompt, and answers to it that differ only in their last token.

    Attributes:
        prompt: The prompt's ids.
        stem: The ids that the answers share.
        endings: Each answer's last id.
        groups: Each prompt token's feature or -1, if the model's inside is to be read.
    """

    prompt: Tensor
    stem: Tensor
    endings: Tensor
    groups: Tensor | None = None


class Result(NamedTuple):
    """What one call showed about a query with ``T - 1`` tokens in its stem and ``d`` features.

    Attributes:
        log_probabilities: Those of the stem's tokens, and then those of the endings.
        attention: ``(d, T, heads)``: the attention on each feature as each token is predicted.
        states: For each layer that was asked for, the ``(d, H)`` mean over a feature's tokens.
    """

    log_probabilities: Tensor
    attention: Tensor | None = None
    states: Sequence[Tensor] = ()


class Runner(ABC):
    """Runs queries in batches of its own choosing.

    Attributes:
        is_careful: Whether each query gets a call of its own, with no padding and no cache.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.is_careful = model, False
        self._parameters = set(inspect.signature(model.forward).parameters)

    @property
    def device(self) -> torch.device:
        """Where the model's inputs go."""
        return weights_device([self.model]) or torch.device("cpu")

    def __call__(
        self, queries: Sequence[Query], max_rows: int, layers: Sequence[int] = ()
    ) -> list[Result]:
        """Return a result for each query, from calls of at most ``max_rows`` sequences."""
        with torch.no_grad(), calling([self.model]):
            results = dict(self._run(queries, 1 if self.is_careful else max_rows, layers))
        return [results[i] for i in range(len(queries))]

    @abstractmethod
    def _run(
        self, queries: Sequence[Query], max_rows: int, layers: Sequence[int]
    ) -> Iterator[tuple[int, Result]]:
        """Yield each query's index and result, in any order."""

    def _padded(
        self, rows: Sequence[Tensor], value: int, side: Literal["left", "right"] = "right"
    ) -> Tensor:
        return pad_sequence(list(rows), True, value, padding_side=side).to(self.device)


class CausalRunner(Runner):
    """Runs a decoder. Prompts that begin alike share that prefix's keys and values."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.is_careful = "position_ids" not in self._parameters  # Padding might shift positions.
        self._can_record, self._cache_keyword = can_record(model), self._find_cache_keyword()

    def _find_cache_keyword(self) -> str | None:
        """Return how to pass a cache, unless it has states that cannot be cut to a prefix."""
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        layers = {type(x) for x in DynamicCache(config=self.model.config).layers}
        if layers - {DynamicLayer, DynamicSlidingWindowLayer}:
            return None
        return next((x for x in ("cache", "past_key_values") if x in self._parameters), None)

    def _run(
        self, queries: Sequence[Query], max_rows: int, layers: Sequence[int]
    ) -> Iterator[tuple[int, Result]]:
        sequences = [torch.cat([query.prompt, query.stem]) for query in queries]
        reuses = self._cache_keyword is not None and not self.is_careful
        reusable = [_reusable(query, layers) * reuses for query in queries]
        calls = plan_calls(sequences, reusable, batch_budget(self.device), max_rows)
        prefixes = Prefixes(calls)
        for call in calls:
            own, cache = [sequences[i] for i in call.rows], prefixes.cache_for(call)
            results = self._call(call, [queries[i] for i in call.rows], own, cache, layers)
            prefixes.keep(call, cache, list(map(len, own)))
            yield from zip(call.rows, results, strict=True)

    def _call(
        self,
        call: Call,
        queries: list[Query],
        sequences: list[Tensor],
        cache: Any,
        layers: Sequence[int],
    ) -> list[Result]:
        ids = self._padded(sequences, -1, "left")
        mask, n_rows = (ids >= 0).long(), max(len(query.stem) for query in queries) + 1
        optional = {
            "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -call.n_new :],
            "logits_to_keep": n_rows,
            "use_cache": cache is not None,
            self._cache_keyword: cache,
        }
        inputs = {name: x for name, x in optional.items() if name in self._parameters}
        inputs |= {"input_ids": ids[:, -call.n_new :].clamp(min=0), "attention_mask": mask}
        if all(query.groups is None for query in queries):
            logits = self.model(**inputs, return_dict=True).logits
            pairs = zip(queries, logits, strict=True)
            return [_result(query, x[-len(query.stem) - 1 :]) for query, x in pairs]

        groups = self._padded([_groups(query, len(query.stem)) for query in queries], -1, "left")
        attention = _AttentionSums(groups)
        inputs |= {"return_dict": True, "output_hidden_states": bool(layers)}
        if self._can_record:
            outputs = recording_copy(self.model, n_rows, attention.add)(**inputs)
        else:
            outputs = eager_copy(self.model)(**inputs, output_attentions=True)
            for weights in outputs.get("attentions") or ():
                attention.add(weights[:, :, -n_rows:])
        states = [_means(outputs.hidden_states[i], groups[:, -call.n_new :]) for i in layers]
        sums, results = attention.joined(n_rows), []
        for row, query in enumerate(queries):
            own = slice(-len(query.stem) - 1, None)
            inside = sums[row, :, own], [x[row] for x in states]
            results.append(_result(query, outputs.logits[row, own], *inside))
        return results


class EncoderDecoderRunner(Runner):
    """Runs an encoder once for each distinct prompt, and reads the decoder's cross-attention."""

    def _run(
        self, queries: Sequence[Query], max_rows: int, layers: Sequence[int]
    ) -> Iterator[tuple[int, Result]]:
        costs = torch.tensor([len(query.prompt) + len(query.stem) for query in queries])
        for rows in map(Tensor.tolist, cut_batches(costs, batch_budget(self.device), max_rows)):
            yield from zip(rows, self._call([queries[i] for i in rows], layers), strict=True)

    def _call(self, queries: list[Query], layers: Sequence[int]) -> list[Result]:
        from transformers.modeling_outputs import BaseModelOutput

        reads = any(query.groups is not None for query in queries)
        ids = self._padded([query.prompt for query in queries], -1)
        distinct, places = ids.unique(dim=0, return_inverse=True)
        encoder = self.model.get_encoder()
        encoded = (hookable_copy(encoder) if layers else encoder)(
            input_ids=distinct.clamp(min=0),
            attention_mask=(distinct >= 0).long(),
            output_hidden_states=bool(layers),
            return_dict=True,
        )
        start = torch.tensor([self._start_id])
        written = self._padded([torch.cat([start, query.stem]) for query in queries], 0)
        outputs = (eager_copy(self.model) if reads else self.model)(
            encoder_outputs=BaseModelOutput(encoded.last_hidden_state[places]),
            attention_mask=(ids >= 0).long(),
            decoder_input_ids=written,
            output_attentions=reads,
            use_cache=False,
            return_dict=True,
        )
        if not reads:
            pairs = zip(queries, outputs.logits, strict=True)
            return [_result(query, x[: len(query.stem) + 1]) for query, x in pairs]

        groups = self._padded([_groups(query, 0) for query in queries], -1)
        attention = _AttentionSums(groups)
        for weights in outputs.cross_attentions:
            attention.add(weights)
        states = [_means(encoded.hidden_states[i][places], groups) for i in layers]
        sums, results = attention.joined(written.shape[1]), []
        for row, query in enumerate(queries):
            own = slice(len(query.stem) + 1)
            inside = sums[row, :, own], [x[row] for x in states]
            results.append(_result(query, outputs.logits[row, own], *inside))
        return results

    @property
    def _start_id(self) -> int:
        start = self.model.generation_config.decoder_start_token_id
        return int(self.model.config.decoder_start_token_id if start is None else start)


class _AttentionSums:
    """Adds up each head's attention over the tokens of each feature, one layer at a time."""

    def __init__(self, groups: Tensor) -> None:
        self._slots, self._width = groups + 1, _n_features(groups)
        self._layers: list[Tensor] = []

    def add(self, weights: Tensor) -> None:
        """Take one layer's ``(B, heads, T, L)`` weights."""
        slots = self._slots.to(weights.device)[:, None, None].expand_as(weights)
        sums = torch.zeros(*weights.shape[:3], self._width + 1, device=weights.device)
        self._layers.append(sums.scatter_add_(3, slots, weights.float()).to(self._slots.device))

    def joined(self, n_rows: int) -> Tensor:
        """Return ``(B, d, T, heads)`` for all layers. A model without attention has no heads."""
        none = torch.zeros(len(self._slots), 0, n_rows, self._width + 1, device=self._slots.device)
        return torch.cat([none, *self._layers], dim=1)[..., 1:].transpose(1, 3)


def _reusable(query: Query, layers: Sequence[int]) -> int:
    """Return how many first tokens give neither logits nor hidden states that are wanted."""
    if layers and query.groups is not None:
        return int((query.groups >= 0).byte().argmax())
    return len(query.prompt) - 1


def _groups(query: Query, n_further: int) -> Tensor:
    """Return each token's feature, for the prompt and some further tokens."""
    groups = torch.full((len(query.prompt) + n_further,), -1)
    if query.groups is not None:
        groups[: len(query.prompt)] = query.groups
    return groups


def _n_features(groups: Tensor) -> int:
    return max(int(groups.max()) + 1, 1)


def _means(states: Tensor, groups: Tensor) -> Tensor:
    return pool_groups((states.float().to(groups.device),), (groups,), _n_features(groups))


def _result(
    query: Query, logits: Tensor, attention: Tensor | None = None, states: Sequence[Tensor] = ()
) -> Result:
    """Pick a query's tokens from its ``(T, V)`` logits, and cut what was read to its features."""
    table = logits.float().log_softmax(dim=1)
    picked = torch.cat([table[torch.arange(len(query.stem)), query.stem], table[-1, query.endings]])
    if query.groups is None or attention is None:
        return Result(picked)
    count = _n_features(query.groups)
    return Result(picked, attention[:count], [x[:count] for x in states])
