"""Having a slow method score the training examples, for as long as the budget lasts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.models.batch import Batch
from captum_amortized.models.oracle import Oracle, OutOfQueries
from captum_amortized.training.budget import Price
from captum_amortized.training.cache import QueryCache
from captum_amortized.training.examples import Examples
from captum_amortized.training.randomness import generator_states, random_state, restore_generators
from captum_amortized.training.recipe import Lessons

_QUERIES_PER_CALL = 64
_MOST_REPEATS = 8
_SHARE_FOR_ANY_CLASS = 0.3
_TOO_DEAR = (
    "max_queries is too small for this method, which takes {} queries for one example. Raise it, "
    "or group the features into fewer."
)


def try_lesson(lessons: Lessons, sample: Examples, oracle: Oracle, most: int) -> Price:
    """Teach one example of typical size, which also shows early whether teaching works.

    A lesson that takes more than ``most`` queries is refused.
    """
    sizes = sample.features.valid.sum(dim=1).float()
    typical = sample.take((sizes - sizes.mean()).abs().argmin()[None].cpu())
    features = typical.features.to(oracle.model.device_for(typical.features))
    batch = Batch(features, oracle, ())
    batch.labels = None if typical.labels is None else typical.labels.to(features.device)
    classes = batch.targets
    queries, tokens, state = oracle.queries, oracle.tokens, random_state()
    with _limited(oracle, queries + most):
        _teach(lessons, batch, classes)
        return Price(
            max(oracle.queries - queries, 1), oracle.tokens - tokens, random_state() != state
        )
    raise ValueError(_TOO_DEAR.format(f"over {most:,}"))


def repeats(lessons: Lessons, price: Price, n_classes: int, queries_each: int) -> int:
    """How many lessons each example gets: more than one only if they are cheap and differ."""
    if not lessons.every_class:
        return 1
    most = _MOST_REPEATS if price.is_noisy else min(n_classes, _MOST_REPEATS)
    return max(min(queries_each // price.queries, most), 1)


def give_lessons(
    lessons: Lessons, cache: QueryCache, oracle: Oracle, price: Price, count: int, limit: int
) -> QueryCache:
    """The first examples of ``cache``, with ``count`` lessons each, until ``limit`` queries."""
    outputs, width = oracle.outputs, cache.features.valid.shape[1]
    classes = outputs.leading(cache.reading.outputs).cpu()
    if lessons.every_class:
        anything = torch.randint_like(classes, outputs.n_classes)
        classes = torch.where(torch.rand(len(cache)) < _SHARE_FOR_ANY_CLASS, anything, classes)
    classes = (classes[:, None] + torch.arange(count)) % outputs.n_classes

    parts: list[Tensor] = []
    with _limited(oracle, limit):
        for rows in torch.arange(len(cache)).split(max(_QUERIES_PER_CALL // price.queries, 1)):
            batch = cache.batch(rows)
            taught = [_teach(lessons, batch, c) for c in classes[rows].T.to(batch.valid.device)]
            scores = torch.stack(taught, dim=1).to(cache.features.device)
            parts.append(F.pad(scores, (0, width - scores.shape[2])))
    if not parts:
        raise ValueError(_TOO_DEAR.format(f"about {price.queries:,}"))
    scores = torch.cat(parts)
    return cache.with_lessons(scores, classes[: len(scores)])


def _teach(lessons: Lessons, batch: Batch, classes: Tensor) -> Tensor:
    """A teacher may call the model by itself, so a journal records its lessons whole."""
    oracle, queries, tokens = batch.oracle, batch.oracle.queries, batch.oracle.tokens
    if oracle.journal is None:
        return lessons.teach(batch, classes)

    def ask() -> tuple[object, ...]:
        scores = lessons.teach(batch, classes)
        return scores, oracle.queries - queries, oracle.tokens - tokens, generator_states()

    question = (oracle.journal.method, vars(batch.features), classes, random_state())
    scores, n_queries, n_tokens, generators = oracle.journal.recall(question, ask)
    oracle.charge(queries + n_queries - oracle.queries, tokens + n_tokens - oracle.tokens)
    restore_generators(generators)
    return torch.as_tensor(scores, device=batch.valid.device)


@contextmanager
def _limited(oracle: Oracle, limit: float) -> Iterator[None]:
    """Leave the block quietly when it is about to pass ``limit`` queries."""
    oracle.limit = limit
    try:
        with suppress(OutOfQueries):
            yield
    finally:
        oracle.limit = torch.inf
