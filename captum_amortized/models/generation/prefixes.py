"""Planning the calls of a decoder so that sequences which begin alike share that work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# One more call of the model costs about as much as this share of a batch's tokens.
_CALL_COST = 1 / 32
# A cache needs an explicit attention mask, which is slower. It must save this share of a call.
_SMALLEST_SAVING = 1 / 16
# That mask has a row for each new token, so with more than these it would take too much memory.
_MOST_MASKED = 4096


class Call(NamedTuple):
    """One call of the model, in which all sequences end in the same column.

    Attributes:
        rows: The sequences' indices.
        n_new: How many of each one's last tokens are computed.
        donors: For each, the earlier sequence whose cache supplies the tokens before those.
        n_cached: For each, the number of those tokens.
    """

    rows: list[int]
    n_new: int
    donors: list[int]
    n_cached: list[int]


def plan_calls(
    sequences: Sequence[Tensor], reusable: Sequence[int], budget: int, max_rows: int
) -> list[Call]:
    """Batch sequences by the tokens that they have left once earlier ones have been computed.

    Args:
        sequences: Token ids.
        reusable: For each sequence, how many of its first tokens may come from a cache.
        budget: The most new tokens in one call.
        max_rows: The most sequences in one call.
    """
    shared, slack = _shared_lengths(sequences, reusable), budget * _CALL_COST
    lengths, pending = [len(x) for x in sequences], list(range(len(sequences)))
    known, donors, calls = [0] * len(lengths), [0] * len(lengths), []
    while pending:
        pending.sort(key=lambda i: known[i] - lengths[i])
        rows, n_new = pending[:1], lengths[pending[0]] - known[pending[0]]
        for i in pending[1:]:
            if len(rows) >= min(max_rows, budget // n_new) or lengths[i] - known[i] < n_new - slack:
                break
            # A sequence that has much in common with one in this call waits for that one's cache.
            if max(shared[i][j] for j in rows) - known[i] <= slack:
                rows.append(i)
        longest = max(lengths[i] for i in rows)
        if longest - n_new < _SMALLEST_SAVING * longest or n_new > _MOST_MASKED:
            n_new = longest
        n_cached = [max(lengths[i] - n_new, 0) for i in rows]
        calls.append(Call(rows, n_new, [donors[i] for i in rows], n_cached))
        pending = [i for i in pending if i not in rows]
        for i in pending:
            best = max(rows, key=shared[i].__getitem__)
            if shared[i][best] > known[i]:
                known[i], donors[i] = shared[i][best], best
    return calls


def _shared_lengths(sequences: Sequence[Tensor], reusable: Sequence[int]) -> list[list[int]]:
    """Return how many first tokens each sequence can take from each of the others."""
    padded = pad_sequence(list(sequences), batch_first=True, padding_value=-1)
    return [
        (padded[:, :count] == row[:count]).cumprod(dim=1).sum(dim=1).tolist()
        for row, count in zip(padded, reusable, strict=True)
    ]


class Prefixes:
    """The keys and values that later calls of a plan need, kept until their last use."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._needed: dict[int, list[int]] = {}
        self._kept: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for call in calls:
            for donor, count in zip(call.donors, call.n_cached, strict=True):
                if count:
                    self._needed.setdefault(donor, []).append(count)

    def cache_for(self, call: Call) -> Any:
        """Return a cache of the call's prefixes, padded on the left, or ``None`` if it needs none.

        Without a config the cache keeps every position, and masks apply any sliding window.
        """
        from transformers import DynamicCache

        pairs = enumerate(zip(call.donors, call.n_cached, strict=True))
        taken = [(row, donor, count) for row, (donor, count) in pairs if count]
        if not taken:
            return DynamicCache() if self._needed.keys() & call.rows else None
        cache, width = DynamicCache(), max(call.n_cached)
        for layer, like in enumerate(self._kept[taken[0][1]]):
            joined = [x.new_zeros(len(call.rows), len(x), width, x.shape[2]) for x in like]
            for row, donor, count in taken:
                for target, source in zip(joined, self._kept[donor][layer], strict=True):
                    target[row, :, -count:] = source[:, :count]
            cache.update(joined[0], joined[1], layer)
        for _, donor, count in taken:
            self._needed[donor].remove(count)
            if not self._needed[donor]:
                del self._needed[donor], self._kept[donor]
        return cache

    def keep(self, call: Call, cache: Any, lengths: Sequence[int]) -> None:
        """Copy what later calls need from the cache of a finished call."""
        for row, (index, length) in enumerate(zip(call.rows, lengths, strict=True)):
            if index in self._needed:
                start = max(call.n_cached) + call.n_new - length
                used = slice(start, start + max(self._needed[index]))
                self._kept[index] = [
                    (layer.keys[row, :, used].clone(), layer.values[row, :, used].clone())
                    for layer in cache.layers
                ]
