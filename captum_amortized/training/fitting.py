"""A fit from start to end: check, sample, query, train, and measure."""

import time
import warnings
from dataclasses import replace

import torch

from captum_amortized.models.oracle import Oracle, run_model
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.networks.blueprint import draw_blueprint
from captum_amortized.report.judging import QUERIES_PER_JUDGED_EXAMPLE, removal_drop
from captum_amortized.report.word_list import WordList, has_words
from captum_amortized.state import Fingerprint, FittedState
from captum_amortized.training import preflight
from captum_amortized.training.budget import Budget
from captum_amortized.training.cache import QueryCache, Reading
from captum_amortized.training.examples import Examples, read_across_classes
from captum_amortized.training.lessons import try_lesson
from captum_amortized.training.loop import Schedule
from captum_amortized.training.material import Material, Method, build_networks
from captum_amortized.training.measuring import measure_cached
from captum_amortized.training.querying import ask_masks, ask_teacher, counting
from captum_amortized.training.stages import train_stages

_SAMPLE_SIZE = 256
_N_OUTPUTS_SEEN = 32


def fit(method: Method, material: Material, schedule: Schedule, max_queries: int | None) -> None:
    """Give ``method`` a trained state, with its report."""
    started = time.perf_counter()
    state, budget, pool = _prepare(method, material, max_queries)
    if material.validation is None:
        reported, pool = pool.split(budget.n_reported(len(pool)))
    else:
        size = material.validation.size
        reported = Examples.load(
            material.validation, torch.randperm(size)[: budget.n_reported(10 * size)]
        )
    # Read before training, so that a fault on these inputs does not wait until the end.
    oracle, layers, features = state.oracle, state.blueprint.layers, reported.features
    reading_started = time.perf_counter()
    cache = QueryCache(features, Reading.of(features, oracle, layers), None, oracle, layers)
    reading_each = (time.perf_counter() - reading_started) / len(features)
    stopping, pool = pool.split(budget.n_stopping(len(pool)))
    judging = (QUERIES_PER_JUDGED_EXAMPLE - 1) * len(reported)
    limit = budget.max_queries - judging - budget.stopping_queries(len(stopping))
    trained, learned = _train(method, state, budget, schedule, pool, stopping, limit)

    with counting(oracle, "Measuring", judging, schedule):
        report = measure_cached(method, oracle, cache, schedule.batch_size)
        if has_words(oracle, features) and oracle.queries + len(features) <= budget.max_queries:
            logits, predicted = cache.reading.outputs, oracle.outputs.predicted
            words = WordList(learned.features, predicted(learned.reading.outputs), oracle.outputs)
            scores = words.scores(features, predicted(logits))
            drop = removal_drop(oracle, features, logits, scores, method.report_k)
            report = replace(report, word_list=drop)
    state.report = replace(
        report,
        queries=oracle.queries,
        seconds=time.perf_counter() - started,
        seconds_per_explanation=reading_each + report.seconds_per_explanation,
        n_inputs=material.corpus.size,
        n_trained=len(trained),
        n_truncated=sum(int(part.truncated.sum()) for part in (trained, stopping, reported)),
    )


def _prepare(
    method: Method, material: Material, max_queries: int | None
) -> tuple[FittedState, Budget, Examples]:
    """Build untrained networks, having found all that can be wrong for a few dozen queries."""
    model, schema, corpus = material.model, material.schema, material.corpus
    order = torch.randperm(corpus.size)
    examples = Examples.load(corpus, order[:_SAMPLE_SIZE], material.labels)
    sample, recipe = examples.features, method.recipe()
    if advice := schema.advice(sample):
        warnings.warn(advice, stacklevel=4)
    budget = Budget.plan(model, sample, recipe, max_queries)

    seen = sample.take(torch.arange(min(len(sample), _N_OUTPUTS_SEEN, budget.max_queries // 10)))
    raw = run_model(model, seen)
    oracle = Oracle(
        model, OutputSpace.infer(raw, method.output or model.output_kind, model.output_names)
    )
    oracle.queries = len(seen)
    preflight.check_keeping_everything(oracle, sample)
    fingerprint = Fingerprint.take(schema, oracle, sample)

    blueprint = draw_blueprint(oracle, method.backbone, sample)
    state = FittedState(schema, oracle, blueprint, fingerprint)
    if recipe.lessons is not None:
        method._state = state  # Teaching may need to know what the outputs mean.
        # A default budget grows to pay for a few dear lessons, but not without end.
        most = budget.max_queries // (1 if max_queries is None else 6)
        price = try_lesson(recipe.lessons, examples, oracle, most)
        budget = Budget.plan(model, sample, recipe, max_queries, price)
    pool_size = budget.pool_size(sample, blueprint.backbone_width if blueprint.layers else 0)
    pool = Examples.load(corpus, order[:pool_size], material.labels)
    pool.check_enough()
    state.blueprint = blueprint.with_statistics(pool.features)
    build_networks(method, state, material.start, sample)
    return state, budget, pool


def _train(
    method: Method,
    state: FittedState,
    budget: Budget,
    schedule: Schedule,
    pool: Examples,
    stopping: Examples,
    query_limit: int,
) -> tuple[Examples, QueryCache]:
    """Fill the caches and run the loop. Returns the examples trained on, and their cache."""
    oracle, layers, recipe = state.oracle, state.blueprint.layers, method.recipe()
    masks_each = budget.queries_each
    queries = query_limit - oracle.queries - preflight.N_CHECKED - len(stopping) * (1 + masks_each)
    expected = min(len(pool), queries // (1 + masks_each)) + len(stopping)
    with counting(oracle, "Reading inputs", expected, schedule):
        held = Reading.of(stopping.features, oracle, layers)
        trained, reading = read_across_classes(pool, oracle, layers, queries, masks_each)
    preflight.check_removal_matters(oracle, trained.features, reading.outputs)
    cache = QueryCache(trained.features, reading, trained.labels, oracle, layers)
    held_cache = QueryCache(stopping.features, held, stopping.labels, oracle, layers)

    if recipe.lessons is not None:
        cache, held_cache = ask_teacher(
            recipe, oracle, budget, schedule, cache, held_cache, query_limit
        )
        trained = trained.take(torch.arange(len(cache)))

    rounds = ask_masks(recipe.queries, oracle, budget, schedule, cache, held_cache, query_limit)
    train_stages(method, state, cache, held_cache, schedule, rounds)
    return trained, cache
