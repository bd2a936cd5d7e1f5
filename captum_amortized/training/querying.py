"""Spending a fit's queries: on whole inputs, on a teacher's scores, and on masks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.batch import Batch
from captum_amortized.core.features import Features
from captum_amortized.core.model import ExplainedModel, Layers, Rows
from captum_amortized.core.modules import name_of
from captum_amortized.core.precision import is_half_precision
from captum_amortized.core.reference import N_CHECKED
from captum_amortized.core.runner import OutOfQueries, QueryRunner
from captum_amortized.errors import NoGradientError, warn
from captum_amortized.state import FittedState
from captum_amortized.training.cache import Caches, ModelOutputs, QueryCache
from captum_amortized.training.clock import FitClock
from captum_amortized.training.data import Examples
from captum_amortized.training.plan import (
    Budget,
    FitConfig,
    TeacherCost,
    generator_states,
    random_state,
    restore_generators,
)
from captum_amortized.training.recipe import Distillation, MaskQueries, Recipe

# With max_seconds, this many further rounds of masks use up the time that the plan leaves over.
_SPARE_ROUNDS = 3

_N_OUTPUTS_SEEN, _N_ASKED_AGAIN = 32, 8
_FEWEST_TO_RANK = 1.5

_QUERIES_PER_CALL = 64
_MOST_REPEATS = 8
_SHARE_FOR_ANY_CLASS = 0.3
_TOO_EXPENSIVE = (
    "max_queries is too small for this method, which takes {} queries for one example. Raise it, "
    "or group the features into fewer."
)


def fill_caches(
    recipe: Recipe,
    state: FittedState,
    train: Examples,
    validation: Examples,
    budget: Budget,
    config: FitConfig,
    query_limit: int,
) -> tuple[Examples, Caches]:
    """Run the model, and any teacher, on as many examples as ``query_limit`` pays for.

    Returns:
        The training examples that were used, and the caches.
    """
    runner, layers, clock = state.runner, state.spec.layers, config.clock
    # Masked queries need the output for an empty input, which the examples may or may not share.
    empty_keys = train.features.empty_keys() if recipe.queries else ()
    has_own_empty = empty_keys is None or runner.model.info.is_per_token
    queries_each = budget.queries_each + has_own_empty
    queries = query_limit - runner.queries - N_CHECKED - len(set(empty_keys or ()))
    # Only real queries validate a fit whose teacher is optional.
    is_optional = recipe.distillation is not None and recipe.distillation.is_optional
    untaught = budget.teacher_cost.queries if budget.teacher_cost and is_optional else 0
    queries -= len(validation) * (1 + queries_each - untaught - budget.gated_queries)
    n_examples = len(train) + len(validation)
    clock.expect_queries(min(query_limit - runner.queries, n_examples * budget.most_queries_each))
    with clock.querying(runner, "reading inputs"):
        held_out = QueryCache.read(validation.features, runner, layers, validation.labels)
        queries -= query_limit - clock.query_limit(runner, query_limit)
        train, outputs = _read_balanced(train, runner, layers, queries, queries_each)
    check_removal_matters(runner, train.features, outputs.logits)
    caches = Caches(QueryCache(train.features, outputs, train.labels, runner, layers), held_out)
    if budget.teacher_cost is not None:
        for_masks = (budget.masks_wanted + has_own_empty) * (len(train) + len(validation))
        for_masks += budget.gated_queries * len(train)
        caches = _query_teacher(recipe, caches, budget, config, query_limit - for_masks, for_masks)
        train = train.take(torch.arange(len(caches.train)))
    return train, caches


def query_masks(
    queries: MaskQueries | None,
    runner: QueryRunner,
    caches: Caches,
    budget: Budget,
    config: FitConfig,
    query_limit: int,
) -> list[Callable[[], None]]:
    """Query the first round of masks, and return a function for each later round."""
    if queries is None:
        return []
    train, validation = caches
    train.query_empty()
    validation.query_empty()
    clock, n_examples = config.clock, len(train) + len(validation)
    affordable = (query_limit - runner.queries) // n_examples
    count = budget.masks_per_example(affordable, train.features, runner.outputs.n_classes)
    first, *later = _round_sizes(count, queries.rounds)
    in_time = (clock.query_limit(runner, query_limit) - runner.queries) // n_examples
    if in_time < first:  # The model has slowed down since the plan was made.
        count = first = max(in_time - in_time % 2, min(first, 2))
    clock.expect_queries(len(validation) * count + len(train) * (first + sum(later)))
    query_round = partial(_query_round, queries, runner, config)
    query_round(len(train) * sum(later), (validation, count), (train, first))
    sizes = later + later[-1:] * (_SPARE_ROUNDS if budget.is_flexible else 0)
    return [
        partial(query_round, len(train) * sum(later[i + 1 :]), (train, n))
        for i, n in enumerate(sizes)
    ]


def _read_balanced(
    examples: Examples, runner: QueryRunner, layers: Layers, queries: int, queries_each: int
) -> tuple[Examples, ModelOutputs]:
    """Run the model on as many examples as ``queries`` pays for, saving ``queries_each`` for each.

    If some class is predicted for less than half of its fair share of them, as many examples again
    are screened, and the result is taken from each class in turn.
    """
    count = min(len(examples), max(queries // (1 + queries_each), 1))
    first = examples.take(torch.arange(count))
    outputs = ModelOutputs.of(first.features, runner, layers)
    n_screened = min(len(examples), 2 * count)
    n_kept = (queries - n_screened) // max(queries_each, 1)
    if not queries_each or n_screened == count or n_kept < 1 or not runner.outputs.is_exclusive:
        return first, outputs
    n_classes = runner.outputs.n_classes
    if outputs.logits.argmax(dim=1).bincount(minlength=n_classes).min() >= count / n_classes / 2:
        return first, outputs
    further = examples.features.take(torch.arange(count, n_screened))
    outputs += ModelOutputs.of(further, runner, layers)
    rows = _round_robin(outputs.logits.argmax(dim=1).cpu(), n_kept)
    return examples.take(rows), outputs.take(rows)


def _round_robin(classes: Tensor, count: int) -> Tensor:
    """Return ``count`` rows, taken from each class in turn for as long as it has any."""
    order = classes.argsort(stable=True)
    sizes = classes.bincount()
    turns = torch.arange(len(classes)) - (sizes.cumsum(dim=0) - sizes)[classes[order]]
    return order[turns.argsort(stable=True)[:count]]


def _query_teacher(
    recipe: Recipe, caches: Caches, budget: Budget, config: FitConfig, limit: int, for_masks: int
) -> Caches:
    """Add the teacher's scores to the caches, until ``limit``. ``for_masks`` queries follow."""
    distillation, cost, (train, validation) = recipe.distillation, budget.teacher_cost, caches
    assert distillation is not None
    assert cost is not None
    runner, clock, size = train.runner, config.clock, len(train) + len(validation)
    affordable = (limit - runner.queries) // size
    count = runs_per_example(distillation, cost, runner.outputs.n_classes, affordable)
    n_taught = len(train) if distillation.is_optional else size
    clock.expect_queries(n_taught * count * cost.queries + for_masks)
    teach = partial(add_teacher_scores, distillation, runner, cost, count, limit, clock)
    tokens = size * count * max(cost.tokens, 1)
    seconds = clock.query_seconds * tokens / (tokens + for_masks * budget.tokens_per_query)
    deadline = clock.elapsed + seconds
    with clock.querying(runner, "running the teacher"):
        if recipe.validation_loss is not None and not distillation.is_optional:
            validation = teach(validation, clock.elapsed + seconds * len(validation) / size)
        train = teach(train, deadline)
    assert train.teacher is not None
    rows, places = train.features.valid.nonzero(as_tuple=True)
    scores, classes = train.teacher[0][rows, :, places], train.teacher[1].to(rows.device)[rows]
    if not (scores.any() or distillation.is_optional):
        raise ValueError("Every score to learn from is zero. Check the teacher and the baselines.")
    if distillation.review is not None:
        distillation.review(scores, classes)
    return Caches(train, validation)


def _round_sizes(count: int, rounds: int) -> list[int]:
    """Divide ``count`` masks among at most ``rounds`` rounds, keeping pairs together."""
    pairs = torch.arange(count // 2).tensor_split(rounds)
    return [2 * len(part) for part in pairs if len(part)] or [count]


def _query_round(
    queries: MaskQueries,
    runner: QueryRunner,
    config: FitConfig,
    n_later: int,
    *requests: tuple[QueryCache, int],
) -> None:
    """Query ``count`` further masks for each cache. ``n_later`` queries are planned afterwards."""
    clock = config.clock
    for cache, count in requests:
        known = cache.later_queries()[0]
        if known.shape[1] and not clock.affordable_tokens():
            continue
        with clock.querying(runner, "querying the model"):
            masks = cache.collect(partial(_draw, queries, count), config.batch_size)
            if known.shape[1] and clock.max_seconds is not None:
                # Examples that time does not reach repeat their first masks, which costs nothing.
                n_reached = _n_affordable(runner, cache, masks, clock.affordable_tokens())
                masks[n_reached:] = known[n_reached:, torch.arange(count) % known.shape[1]]
            cache.query_masks(masks)
    clock.expect_queries(n_later)


def _n_affordable(runner: QueryRunner, cache: QueryCache, masks: Tensor, tokens: float) -> int:
    """Return for how many examples, from the first, ``tokens`` pay for their ``masks``."""
    rows = torch.arange(len(cache)).repeat_interleave(masks.shape[1])
    costs = runner.model.costs(cache.features).of(rows, masks.flatten(0, 1))
    return int((costs.view(len(cache), -1).sum(dim=1).cumsum(dim=0) <= tokens).sum())


def _draw(queries: MaskQueries, count: int, batch: Batch) -> Tensor:
    return queries.draw(batch, count)


def check_model(
    runner: QueryRunner,
    sample: Features,
    rows: Rows,
    output: str | None,
    budget: Budget,
    config: FitConfig,
) -> None:
    """Infer what the model's outputs mean from a sample, and check that they are the user's."""
    seen = sample.take(torch.arange(min(len(sample), _N_OUTPUTS_SEEN, budget.max_queries // 10)))
    first, rest = torch.arange(len(seen)).tensor_split([_N_ASKED_AGAIN])
    # The first rows are always asked again, to check that the log belongs to this model.
    log, runner.scope.log = runner.scope.log, None
    raw, model = runner.raw(seen, rows=first).cpu(), runner.model
    if log is not None:
        asked = seen.take(first).cache_key(), model.save().tensors
        log.check_model(asked, raw, half=is_half_precision(model.dtype))
    runner.scope.log = log
    if len(rest):
        raw = torch.cat([raw, runner.raw(seen, rows=rest).cpu().reshape(-1, *raw.shape[1:])])
    if (decisions := runner.decide(seen)) is not None:
        decisions = np.concatenate(config.processes.gather(decisions))
    runner.infer_outputs(torch.cat(config.processes.gather(raw)), decisions, output)
    runner.check_reproduced(sample)
    runner.check(rows, (seen, raw))


def warn_about_features(model: ExplainedModel, sample: Features, backbone: object) -> None:
    """Warn if a fit would work better with other settings."""
    if model.info.advice and not isinstance(backbone, tuple):
        warn(model.info.advice)
    if model.info.granularity and sample.valid.sum(dim=1).float().mean() < _FEWEST_TO_RANK:
        warn(
            "These texts have about one feature each, so there is little to rank. Try a finer "
            f"rule, such as {name_of(model.wrapper)}(..., granularity='word')."
        )


def check_removal_matters(runner: QueryRunner, features: Features, logits: Tensor) -> None:
    """Raise if removing every feature leaves the outputs as they were.

    Both a typical example and the least typical ones are tried, because the empty input may get
    the same output as a common class or as a rare one.
    """
    distance = (logits - logits.median(dim=0).values).abs().sum(dim=1)
    most_typical, others = distance.argsort().tensor_split([1])
    rows = torch.cat([others[-(N_CHECKED - 1) :], most_typical])
    emptied = runner.predict(features, torch.zeros_like(features.valid[rows]), rows)
    if torch.allclose(emptied, logits[rows], rtol=1e-6, atol=1e-7 * min(runner.outputs.scales)):
        raise ValueError(
            "Removing every feature does not change the model's output, so there is nothing to "
            "explain. Check that the model uses its inputs, and that baselines differ from them."
        )


def measure_teacher(
    distillation: Distillation, sample: Examples, runner: QueryRunner, most: int
) -> TeacherCost | None:
    """Run the teacher on one example of typical size, and return its cost.

    This also finds a failing teacher early. A run that takes over ``most`` queries is refused.
    An optional teacher is left out if it fails, or if an older version's checkpoint is resumed,
    whose recorded answers belong to a plan without it.
    """
    if distillation.is_optional and runner.scope.log is not None and runner.scope.log.is_older:
        return None
    sizes = sample.features.valid.sum(dim=1).float()
    typical = sample.take((sizes - sizes.mean()).abs().argmin()[None].cpu())
    features = typical.features.to(runner.model.device_for(typical.features))
    batch = Batch(features, runner, ())
    batch.labels = None if typical.labels is None else typical.labels.to(features.device)
    classes = batch.targets
    queries, tokens, state = runner.queries, runner.tokens, random_state()
    with _limited(runner, queries + most):
        try:
            _teach(distillation, batch, classes)
        except NoGradientError:
            if distillation.is_optional:
                return None
            raise
        return TeacherCost(
            max(runner.queries - queries, 1), runner.tokens - tokens, random_state() != state
        )
    raise ValueError(_TOO_EXPENSIVE.format(f"over {most:,}"))


def runs_per_example(
    distillation: Distillation, teacher_cost: TeacherCost, n_classes: int, queries_each: int
) -> int:
    """Return how often to run the teacher per example. Repeats must be affordable and differ."""
    if not distillation.every_class:
        return 1
    most = _MOST_REPEATS if teacher_cost.is_noisy else min(n_classes, _MOST_REPEATS)
    return max(min(queries_each // teacher_cost.queries, most), 1)


def add_teacher_scores(
    distillation: Distillation,
    runner: QueryRunner,
    teacher_cost: TeacherCost,
    count: int,
    limit: int,
    clock: FitClock,
    cache: QueryCache,
    deadline: float,
) -> QueryCache:
    """Return the examples that get ``count`` teacher runs within the budget.

    That is until ``limit`` queries are spent, or until ``clock`` shows ``deadline`` seconds. For an
    optional teacher, which may also fail, the other examples stay too, with scores of zero.
    """
    outputs, width = runner.outputs, cache.features.valid.shape[1]
    classes = outputs.leading(cache.model_outputs.logits).cpu()
    if distillation.every_class:
        random_classes = torch.randint_like(classes, outputs.n_classes)
        classes = torch.where(
            torch.rand(len(cache)) < _SHARE_FOR_ANY_CLASS, random_classes, classes
        )
    if distillation.runner_up_share and outputs.has_rivals:
        rivals = outputs.runner_up(cache.model_outputs.logits).cpu()
        classes = rivals.where(torch.rand(len(cache)) < distillation.runner_up_share, classes)
    classes = (classes[:, None] + torch.arange(count)) % outputs.n_classes

    parts: list[Tensor] = []
    with _limited(runner, limit), suppress(*[NoGradientError] * distillation.is_optional):
        for rows in torch.arange(len(cache)).split(
            max(_QUERIES_PER_CALL // teacher_cost.queries, 1)
        ):
            batch = cache.batch(rows)
            per_class = [
                _teach(distillation, batch, c) for c in classes[rows].T.to(batch.valid.device)
            ]
            scores = torch.stack(per_class, dim=1).to(cache.features.device)
            parts.append(F.pad(scores, (0, width - scores.shape[2])))
            if clock.elapsed > deadline:
                break
    if distillation.is_optional:
        n_left = len(cache) - sum(map(len, parts))
        parts.append(torch.zeros(n_left, count, width, device=cache.features.device))
    if not parts:
        raise ValueError(_TOO_EXPENSIVE.format(f"about {teacher_cost.queries:,}"))
    scores = torch.cat(parts)
    return cache.with_teacher_scores(scores, classes[: len(scores)])


def _teach(distillation: Distillation, batch: Batch, classes: Tensor) -> Tensor:
    """Run the teacher. It may call the model directly, so a checkpoint records its whole result."""
    runner, queries, tokens = batch.runner, batch.runner.queries, batch.runner.tokens
    if runner.scope.log is None:
        return distillation.teach(batch, classes)

    def ask() -> tuple[object, ...]:
        scores = distillation.teach(batch, classes)
        return scores, runner.queries - queries, runner.tokens - tokens, generator_states()

    key = (runner.scope.log.method, batch.features.cache_key(), classes, random_state())
    scores, n_queries, n_tokens, generators = runner.scope.log.recall(key, ask)
    runner.charge(queries + n_queries - runner.queries, tokens + n_tokens - runner.tokens)
    restore_generators(generators)
    return torch.as_tensor(scores, device=batch.valid.device)


@contextmanager
def _limited(runner: QueryRunner, limit: float) -> Iterator[None]:
    """End the block, without an error, just before it would exceed ``limit`` queries."""
    runner.limit = limit
    try:
        with suppress(OutOfQueries):
            yield
    finally:
        runner.limit = torch.inf
