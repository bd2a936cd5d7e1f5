"""Calling a language model for the log-probabilities of given answers."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from captum_amortized.core.features import pool_groups
from captum_amortized.core.layers import hookable_copy
from captum_amortized.core.modules import calling, transformer_in, weights_device, weights_dtype
from captum_amortized.core.precision import AS_GIVEN, is_half_precision, numeric_path
from captum_amortized.core.reference import Shortcuts
from captum_amortized.core.runner import batch_budget, cut_batches
from captum_amortized.core.scope import as_no_gradient, current_scope
from captum_amortized.files.packing import digest
from captum_amortized.models.generation.prefixes import Prefixes, plan_calls
from captum_amortized.text.attention import (
    ALL_AT_ONCE,
    INTERFACE,
    UNREAD,
    best_reader,
    call_reading,
    gated,
)
from captum_amortized.text.callables import position_limit

# The ways of calling the model. The last differs from the one before it by reading no attention.
SHARING, PADDED, ALONE, PLAIN = range(4)

_OF_ALL_MODELS = ("attention_mask", "use_cache", "return_dict", "output_hidden_states")
_TRIAL_LENGTH, _TYPICAL_LOG_PROBABILITY = 48, 5.0
_TOKENS_AT_ONCE = _MOST_REMEMBERED = 128
# Gates reach the whole answer, and as much of the question as fits into this many tokens with it.
_MOST_RERUN = 24
# An explainer reads the heads with the gates at this level, where attention is still near its own.
_READ_GATES = 0.3
# The latest contexts are kept for further gradients: one, or as many as have this many tokens.
_MOST_CONTEXT_TOKENS = 2048

#: Where ``gated`` leaves what each layer's heads attended to.
Seen = list[tuple[Tensor, Tensor]] | None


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
        gradients: ``(d, T, heads)``: each head's gradient in the logarithm of each feature's gate.
    """

    log_probabilities: Tensor
    attention: Tensor | None = None
    states: Sequence[Tensor] = ()
    gradients: Tensor | None = None


class Runner(ABC):
    """Runs queries in the fastest way that gives the outputs of the model's plain call.

    Attributes:
        model: The user's outermost module.
        inner: The transformers model in it.
    """

    _fastest = SHARING

    def __init__(self, model: Any) -> None:
        self.model, self.inner = model, transformer_in(model)
        own, inner = (inspect.signature(x.forward).parameters for x in (model, self.inner))
        is_open = any(x.kind is x.VAR_KEYWORD for x in own.values())
        self._parameters = {*own, *inner, *_OF_ALL_MODELS} if is_open else set(own)
        self._ways = Shortcuts(PLAIN, self.inner.config, _TYPICAL_LOG_PROBABILITY)
        self._readers = Shortcuts(UNREAD, scale=_TYPICAL_LOG_PROBABILITY)
        self._reader, self._n_heads = best_reader(self.inner), 0
        # Beyond its trained length, a model with dynamic rotations reads each length differently.
        config = self.inner.config.get_text_config()
        is_dynamic = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic"
        self._longest_batched = config.max_position_embeddings if is_dynamic else math.inf

    @property
    def device(self) -> torch.device:
        """Where the model's inputs go."""
        return weights_device([self.model]) or torch.device("cpu")

    @torch.no_grad()
    def __call__(
        self, queries: Sequence[Query], max_rows: int, layers: Sequence[int] = ()
    ) -> list[Result]:
        """Return a result for each query, from calls of at most ``max_rows`` sequences."""
        log, results = current_scope().log, dict[int, Result]()
        reads = any(query.groups is not None for query in queries)
        fastest = self._fastest_way(queries[0].prompt, max_rows > 1, reads=reads)
        latest = current_scope().memo.get("gated", {})
        for i, query in enumerate(queries if (log or latest) and not reads else ()):
            if (recorded := log.get(query) if log else latest.get(digest(query))) is not None:
                results[i] = Result(recorded.to(self.device))
        pending = [i for i in range(len(queries)) if i not in results]
        sizes = [len(queries[i].prompt) + len(queries[i].stem) for i in pending]
        budget, half = batch_budget(self.device), self._is_half
        # A call's longest row may decide how all are read, so it holds only one range of lengths.
        for group in self._ways.ranges(sizes):
            own, lengths = [queries[pending[i]] for i in group], [sizes[i] for i in group]
            slowest = ALONE if lengths[0] > self._longest_batched else 0
            situation = reads, max_rows > 1
            way = (
                PLAIN
                if len(own) == 1 and not reads
                else self._ways.known(situation, lengths, half=half)
            )
            if way is None:
                run = partial(self._results, own, max_rows, budget, layers)
                checked = self._ways.check(
                    situation, run, _outputs, lengths, half=half, fastest=max(fastest, slowest)
                )
            with calling([self.model]):
                for i, result in (
                    enumerate(checked)
                    if way is None
                    else self._run(own, way, max_rows, budget, layers)
                ):
                    results[pending[group[i]]] = result
                    if log and not reads:  # At once, since the rest may be interrupted.
                        log.put(own[i], result.log_probabilities)
        return [results[i] for i in range(len(queries))]

    def may_pad(self, prompt: Tensor) -> bool:
        """Return whether padding leaves the outputs as they are, judging by a trial."""
        return self._fastest_way(prompt, True, reads=False) <= PADDED

    @property
    def has_gates(self) -> bool:
        """Whether the model has the attention interface, and caches only keys and values."""
        return self._fastest == SHARING and best_reader(self.inner) == INTERFACE

    def with_gates(self, query: Query, gates: Tensor) -> Result:
        """Run a query with ``(T, L)`` gates on its prompt: a row for each token that it predicts.

        Only the tokens after the context see the gates, so the context is computed once and
        without a gradient. The outputs of that plain pass answer the next call for this query.
        """
        return self._gated(query, self._with_context(query)[1], gates, None)

    @torch.inference_mode(False)
    def with_gradients(self, query: Query) -> Result:
        """Return the plain outputs, with each head's attention and gate gradient from a rerun."""
        plain, context = self._with_context(query)
        with as_no_gradient():
            attention, slopes = zip(
                *(self._heads(x, context) for x in self._pieces(query)), strict=True
            )
        return Result(plain, torch.cat(attention, dim=1), gradients=torch.cat(slopes, dim=1))

    def _pieces(self, query: Query) -> Iterator[Query]:
        """Yield queries for consecutive parts of the answer, which can be rerun one at a time."""
        yield query

    def _heads(self, query: Query, context: Any) -> tuple[Tensor, Tensor]:
        assert query.groups is not None
        groups, size = query.groups.to(self.device), len(query.stem) + 1
        gates, seen = torch.where(groups >= 0, _READ_GATES, 1.0).repeat(size, 1), list[Any]()
        with torch.enable_grad():
            total = self._gated(
                query, context, gates.requires_grad_(), seen
            ).log_probabilities.sum()
        if not total.requires_grad:
            raise ValueError("its outputs are detached from its inputs")
        weights, biases = zip(*seen, strict=True)

        def per_feature(layers: Sequence[Tensor]) -> Tensor:
            heads = torch.cat([x[0, :, :, : len(groups)].to(gates) for x in layers]).transpose(0, 2)
            sums = heads.new_zeros(_n_features(groups) + 1, *heads.shape[1:])
            return sums.index_add_(0, groups + 1, heads.nan_to_num(0, 0, 0))[1:]

        attention, slopes = map(per_feature, (weights, torch.autograd.grad(total, biases)))
        # The question's tokens serve all of the answer's, which share their gradient.
        shared = slopes[:, :-size].sum(dim=1, keepdim=True) / size
        return attention[:, -size:], slopes[:, -size:] + shared

    def _gated(self, query: Query, context: Any, gates: Tensor, seen: Seen) -> Result:
        with calling([self.model]):
            outputs = self._rerun(query, context, gates.to(self.device), seen)
        return _result(query, 0, slice(-len(query.stem) - 1, None), outputs, None, [])

    @torch.no_grad()
    def _with_context(self, query: Query) -> tuple[Tensor, Any]:
        """Return the plain log-probabilities and the computed context, which are remembered."""
        key, memo = digest(query._replace(groups=None)), current_scope().memo
        contexts = memo.setdefault("contexts", LRUCache(_MOST_CONTEXT_TOKENS, itemgetter(0)))
        if key not in contexts:
            with calling([self.model]):
                outputs, context = self._context(query)
            last = slice(-len(query.stem) - 1, None)
            plain = _result(query, 0, last, outputs, None, []).log_probabilities
            contexts[key] = min(len(query.prompt), _MOST_CONTEXT_TOKENS), (plain, context)
            memo.setdefault("gated", LRUCache(_MOST_REMEMBERED))[key] = plain
        found: tuple[Tensor, Any] = contexts[key][1]
        return found

    @abstractmethod
    def _context(self, query: Query) -> tuple[Any, Any]:
        """Return the plain outputs, and what the model made of the context."""

    @abstractmethod
    def _rerun(self, query: Query, context: Any, gates: Tensor, seen: Seen) -> Any:
        """Return the outputs for the tokens after the context, with gates."""

    def _inputs(self, **inputs: Any) -> dict[str, Any]:
        return {name: x for name, x in inputs.items() if name in self._parameters}

    @property
    def _is_half(self) -> bool:
        return is_half_precision(weights_dtype([self.model]))

    def _fastest_way(self, prompt: Tensor, is_batched: bool, *, reads: bool) -> int:
        """Try the ways on parts of the prompt's end, which share prefixes and need padding."""
        size = min(_TRIAL_LENGTH, (position_limit(self.inner) or _TRIAL_LENGTH + 4) - 4)

        def trial(way: int, count: int = 4) -> list[Result]:
            ids = prompt[torch.arange(-size, 0) % len(prompt)]
            cut = torch.cat([ids[: size * 3 // 4], ids[-2:]])
            pairs = (ids, ids[:3]), (ids[size // 2 :], ids[:1]), (cut, ids[:2]), (ids, ids[3:5])
            queries = [Query(*x, ids[:1], torch.zeros_like(x[0]) if reads else None) for x in pairs]
            with numeric_path(AS_GIVEN):
                return self._results(
                    queries, 1 + is_batched, 20 * size, (), way, list(range(count))
                )

        def read(reader: int) -> list[Tensor]:
            self._reader, self._n_heads = reader, 0
            [result] = trial(ALONE, 1)
            assert result.attention is not None
            self._n_heads = result.attention.shape[2]
            return [result.log_probabilities]

        half = self._is_half
        if reads and self._readers.choose((), read, half=half, fastest=self._reader) == UNREAD:
            self._reader, self._n_heads = UNREAD, 0
        return self._ways.choose(
            (reads, is_batched), lambda way: _outputs(trial(way)), half=half, fastest=self._fastest
        )

    def _results(
        self,
        queries: list[Query],
        max_rows: int,
        budget: int,
        layers: Sequence[int],
        way: int,
        rows: list[int],
    ) -> list[Result]:
        with calling([self.model]):
            found = dict(self._run([queries[i] for i in rows], way, max_rows, budget, layers))
        return [found[i] for i in range(len(rows))]

    @abstractmethod
    def _run(
        self, queries: list[Query], way: int, max_rows: int, budget: int, layers: Sequence[int]
    ) -> Iterator[tuple[int, Result]]:
        """Yield each query's index and result, in any order. ``budget`` is a call's tokens."""

    def _call(
        self,
        queries: list[Query],
        inputs: dict[str, Any],
        way: int,
        n_rows: int,
        groups: Tensor,
        field: str,
    ) -> tuple[Any, Tensor | None]:
        """Return the model's outputs and, if any query reads them, ``(B, d, T, heads)`` sums."""
        inputs = self._inputs(**inputs)
        if all(query.groups is None for query in queries):
            return self.model(**inputs), None
        slots, width = groups + 1, _n_features(groups)

        def per_feature(weights: Tensor) -> Tensor:
            own = slots.to(weights.device)[:, None, None].expand_as(weights)
            sums = torch.zeros(*weights.shape[:3], width + 1, device=weights.device)
            return sums.scatter_add_(3, own, weights.float())[..., 1:].to(slots.device)

        reader, layers = UNREAD if way == PLAIN else self._reader, list[Tensor]()
        outputs = call_reading(
            self.model, inputs, reader, n_rows, per_feature, layers.append, field
        )
        unread = torch.zeros(len(slots), self._n_heads, n_rows, width, device=slots.device)
        return outputs, torch.cat(layers or [unread], dim=1).transpose(1, 3)

    def _padded(
        self, rows: Sequence[Tensor], value: int, side: Literal["left", "right"] = "right"
    ) -> Tensor:
        return pad_sequence(list(rows), True, value, padding_side=side).to(self.device)


class CausalRunner(Runner):
    """Runs a decoder. Prompts that begin alike share that prefix's keys and values."""

    def __init__(self, model: Any) -> None:
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        super().__init__(model)
        # In half precision a trial could miss shifted positions, or states that are no prefix's.
        layers = {type(x) for x in DynamicCache(config=self.inner.config).layers}
        self._cache_keyword = "cache" if "cache" in self._parameters else "past_key_values"
        if "position_ids" not in self._parameters:
            self._fastest = ALONE
        elif layers - {DynamicLayer, DynamicSlidingWindowLayer}:
            self._fastest = PADDED

    def _run(
        self, queries: list[Query], way: int, max_rows: int, budget: int, layers: Sequence[int]
    ) -> Iterator[tuple[int, Result]]:
        sequences = [torch.cat([query.prompt, query.stem]) for query in queries]
        reusable = [_reusable(query, layers) * (way == SHARING) for query in queries]
        calls = plan_calls(sequences, reusable, budget, max_rows if way <= PADDED else 1)
        prefixes = Prefixes(calls)
        for call in calls:
            own, cache = [queries[i] for i in call.rows], prefixes.cache_for(call)
            ids = self._padded([sequences[i] for i in call.rows], -1, "left")
            mask, n_rows = (ids >= 0).long(), max(len(query.stem) for query in own) + 1
            inputs = {
                "input_ids": ids[:, -call.n_new :].clamp(min=0),
                "attention_mask": mask,
                "logits_to_keep": n_rows,
                "use_cache": cache is not None,
                "return_dict": True,
            }
            if way <= PADDED:
                inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -call.n_new :]
            inputs |= {self._cache_keyword: cache} if cache is not None else {}
            inputs |= {"output_hidden_states": True} if layers else {}
            groups = self._padded([_groups(query, len(query.stem)) for query in own], -1, "left")
            outputs, sums = self._call(own, inputs, way, n_rows, groups, "attentions")
            prefixes.keep(call, cache, [len(sequences[i]) for i in call.rows])
            new = groups[:, -call.n_new :]
            states = [_means(outputs.hidden_states[i], new) for i in layers if sums is not None]
            for row, query in enumerate(own):
                last = slice(-len(query.stem) - 1, None)
                yield call.rows[row], _result(query, row, last, outputs, sums, states)

    def _context(self, query: Query) -> tuple[Any, Any]:
        from transformers import DynamicCache

        ids = torch.cat([query.prompt, query.stem])[None].to(self.device)
        cache: Any = DynamicCache()
        options = {self._cache_keyword: cache, "logits_to_keep": len(query.stem) + 1}
        outputs = self.model(**self._inputs(input_ids=ids, use_cache=True, **options))
        return outputs, [(layer.keys, layer.values) for layer in cache.layers]

    def _pieces(self, query: Query) -> Iterator[Query]:
        """A long answer's earlier parts join the prompt, so that memory stays linear."""
        answer = torch.cat([query.stem, query.endings])
        for start in range(0, len(answer), _TOKENS_AT_ONCE):
            own, prompt = (
                answer[start:][:_TOKENS_AT_ONCE],
                torch.cat([query.prompt, answer[:start]]),
            )
            yield Query(prompt, own[:-1], own[-1:], _groups(query, start))

    def _rerun(self, query: Query, context: Any, gates: Tensor, seen: Seen) -> Any:
        from transformers import DynamicCache

        assert query.groups is not None
        start = int((query.groups >= 0).cumsum(dim=0).argmax()) + 1
        start = max(start, len(query.prompt) + len(query.stem) - _MOST_RERUN)
        start = min(start, len(query.prompt) - 1)
        ids, cache = torch.cat([query.prompt, query.stem])[None, start:], DynamicCache()
        for layer, (keys, values) in enumerate(context):
            cache.update(keys[:, :, :start], values[:, :, :start], layer)
        # The question's tokens serve all of the answer's, so they get the mean of the rows.
        shared = gates.mean(dim=0).expand(ids.shape[1] - len(gates), -1)
        rows = F.pad(torch.cat([shared, gates]), (0, len(query.stem)), value=1)
        options = {self._cache_keyword: cache, "logits_to_keep": len(gates), "use_cache": True}
        inputs = self._inputs(input_ids=ids.to(self.device), **options)
        return gated(self.model, rows[None], seen=seen)(**inputs)


class EncoderDecoderRunner(Runner):
    """Runs an encoder once for each distinct prompt, and reads the decoder's cross-attention.

    Attributes:
        start: The ids that the decoder reads before an answer.
    """

    def __init__(self, model: Any, start: Sequence[int]) -> None:
        super().__init__(model)
        self.start, self._reader = torch.tensor(start), ALL_AT_ONCE

    def _run(
        self, queries: list[Query], way: int, max_rows: int, budget: int, layers: Sequence[int]
    ) -> Iterator[tuple[int, Result]]:
        costs = torch.tensor([len(query.prompt) + len(query.stem) for query in queries])
        for rows in map(
            Tensor.tolist, cut_batches(costs, budget, max_rows if way <= PADDED else 1)
        ):
            own = [queries[i] for i in rows]
            ids = self._padded([query.prompt for query in own], -1)
            written = self._padded([torch.cat([self.start, query.stem]) for query in own], 0)
            inputs = {
                "input_ids": ids.clamp(min=0),
                "attention_mask": (ids >= 0).long(),
                "decoder_input_ids": written,
                "use_cache": False,
                "return_dict": True,
            }
            if way == SHARING:
                inputs["encoder_outputs"] = self._encoded(ids, layers)
            inputs |= {"output_hidden_states": True} if layers else {}
            groups = self._padded([_groups(query, 0) for query in own], -1)
            outputs, sums = self._call(
                own, inputs, way, written.shape[1], groups, "cross_attentions"
            )
            read = layers if sums is not None else ()
            states = [_means(outputs.encoder_hidden_states[i], groups) for i in read]
            for row, query in enumerate(own):
                answer = slice(len(self.start) - 1, len(self.start) + len(query.stem))
                yield rows[row], _result(query, row, answer, outputs, sums, states)

    def _context(self, query: Query) -> tuple[Any, Any]:
        encoded = self._encoded(query.prompt[None].to(self.device), ())
        return self._decoded(self.model, query, encoded), encoded

    def _rerun(self, query: Query, context: Any, gates: Tensor, seen: Seen) -> Any:
        rows = torch.cat([gates[:1].expand(len(self.start) - 1, -1), gates])
        return self._decoded(
            gated(self.model, rows[None], skips_causal=True, seen=seen), query, context
        )

    def _decoded(self, model: nn.Module, query: Query, encoded: Any) -> Any:
        written = torch.cat([self.start, query.stem])[None].to(self.device)
        return model(encoder_outputs=encoded, decoder_input_ids=written, use_cache=False)

    def _encoded(self, ids: Tensor, layers: Sequence[int]) -> Any:
        distinct, places = ids.unique(dim=0, return_inverse=True)
        encoder = self.inner.get_encoder()
        encoded = (hookable_copy(encoder) if layers else encoder)(
            input_ids=distinct.clamp(min=0),
            attention_mask=(distinct >= 0).long(),
            output_hidden_states=bool(layers),
            return_dict=True,
        )
        encoded.last_hidden_state = encoded.last_hidden_state[places]
        encoded.hidden_states = tuple(x[places] for x in encoded.hidden_states) if layers else None
        return encoded


def _outputs(results: Sequence[Result]) -> list[Tensor]:
    return [result.log_probabilities for result in results]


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
    if states.dim() == 4:  # Some models have several streams of states, on the first or third axis.
        states = states.mean(dim=0 if states.shape[1:3] == groups.shape else 2)
    return pool_groups((states.float().to(groups.device),), (groups,), _n_features(groups))


def _result(
    query: Query, row: int, tokens: slice, outputs: Any, sums: Tensor | None, states: list[Tensor]
) -> Result:
    """Pick one query's ``tokens`` from a call's outputs, and cut what was read to its features."""
    logits = getattr(outputs, "logits", outputs)[row, tokens]
    totals = torch.cat([x.float().logsumexp(dim=1) for x in logits.split(_TOKENS_AT_ONCE)])
    places = torch.arange(len(query.stem) + len(query.endings)).clamp(max=len(query.stem))
    picked = logits[places, torch.cat([query.stem, query.endings])].float() - totals[places]
    if query.groups is None or sums is None:
        return Result(picked)
    count = _n_features(query.groups)
    return Result(picked, sums[row, :count, tokens], [x[row, :count] for x in states])
