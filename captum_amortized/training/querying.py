"""Spending a fit's queries on lessons and on masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from captum_amortized.models.batch import Batch
from captum_amortized.models.oracle import Oracle
from captum_amortized.training.budget import Budget
from captum_amortized.training.cache import QueryCache
from captum_amortized.training.lessons import give_lessons, repeats
from captum_amortized.training.loop import Schedule
from captum_amortized.training.recipe import MaskQueries, Recipe


def ask_teacher(
    recipe: Recipe,
    oracle: Oracle,
    budget: Budget,
    schedule: Schedule,
    cache: QueryCache,
    held: QueryCache,
    query_limit: int,
) -> tuple[QueryCache, QueryCache]:
    """Both caches with their lessons, less the examples that the budget did not reach."""
    lessons, price, size = recipe.lessons, budget.price, len(cache) + len(held)
    assert lessons is not None
    assert price is not None
    limit = query_limit - size * (budget.masks_wanted + 1 if recipe.queries else 0)
    count = repeats(lessons, price, oracle.outputs.n_classes, (limit - oracle.queries) // size)
    with counting(oracle, "Querying the model", size * count * price.queries, schedule):
        if recipe.validation_loss is not None:
            held = give_lessons(lessons, held, oracle, price, count, limit)
        cache = give_lessons(lessons, cache, oracle, price, count, limit)
    assert cache.lessons is not None
    rows, places = cache.features.valid.nonzero(as_tuple=True)
    scores, classes = cache.lessons[0][rows, :, places], cache.lessons[1].to(rows.device)[rows]
    if not scores.any():
        raise ValueError("Every score to learn from is zero. Check the teacher and the baselines.")
    if lessons.review is not None:
        lessons.review(scores, classes)
    return cache, held


def ask_masks(
    queries: MaskQueries | None,
    oracle: Oracle,
    budget: Budget,
    schedule: Schedule,
    cache: QueryCache,
    held: QueryCache,
    query_limit: int,
) -> list[Callable[[], None]]:
    """Ask about the first round of masks, and return the calls that ask about the later ones."""
    if queries is None:
        return []
    cache.query_empty()
    held.query_empty()
    affordable = (query_limit - oracle.queries) // (len(cache) + len(held))
    count = budget.masks_per_example(affordable, cache.features, oracle.outputs.n_classes)
    ask = partial(_ask, queries, oracle, schedule)
    first, *later = _instalments(count, queries.rounds)
    ask((held, count), (cache, first))
    return [partial(ask, (cache, n)) for n in later]


def _instalments(count: int, rounds: int) -> list[int]:
    """Divide ``count`` masks among at most ``rounds`` rounds, keeping pairs together."""
    pairs = torch.arange(count // 2).tensor_split(rounds)
    return [2 * len(part) for part in pairs if len(part)] or [count]


def _ask(
    queries: MaskQueries, oracle: Oracle, schedule: Schedule, *requests: tuple[QueryCache, int]
) -> None:
    with counting(oracle, "Querying the model", sum(len(c) * n for c, n in requests), schedule):
        for cache, count in requests:
            draw = partial(_draw, queries, count)
            cache.query_masks(cache.collect(draw, schedule.batch_size))


def _draw(queries: MaskQueries, count: int, batch: Batch) -> Tensor:
    return queries.draw(batch, count)


@contextmanager
def counting(oracle: Oracle, title: str, expected: int, schedule: Schedule) -> Iterator[None]:
    """Show a bar of the oracle's queries. Long ones go first, so its estimate errs high."""
    silent = oracle.on_queries
    with tqdm(
        desc=title, total=expected, unit=" queries", leave=None, disable=not schedule.show_progress
    ) as bar:
        oracle.on_queries = bar.update
        try:
            yield
        finally:
            oracle.on_queries = silent
        bar.total = bar.n
