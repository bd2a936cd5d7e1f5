"""A fit from start to end: check, sample, query, train, and measure."""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from captum_amortized.errors import warn
from captum_amortized.models.oracle import Oracle
from captum_amortized.networks.blueprint import draw_blueprint
from captum_amortized.report.judging import QUERIES_PER_JUDGED_EXAMPLE, removal_drop
from captum_amortized.report.report import Report
from captum_amortized.report.word_list import WordList, has_words
from captum_amortized.state import Fingerprint, FittedState
from captum_amortized.training import preflight
from captum_amortized.training.budget import Budget
from captum_amortized.training.cache import QueryCache, Reading
from captum_amortized.training.examples import Examples, read_across_classes, shuffled_share
from captum_amortized.training.lessons import try_lesson
from captum_amortized.training.loop import Schedule
from captum_amortized.training.material import Material, Method, build_networks
from captum_amortized.training.measuring import measure_cached, unmeasured, with_total_counts
from captum_amortized.training.querying import ask_masks, ask_teacher, counting
from captum_amortized.training.rescue import Rescue
from captum_amortized.training.stages import train_stages
from captum_amortized.training.windows import in_windows

_SAMPLE_SIZE = 256
_N_OUTPUTS_SEEN = 32


@dataclass(frozen=True)
class _Plan:
    """A process's untrained state and limits, and its examples by what they are for.

    ``pool`` begins with one example of each of ``n_distinct`` inputs. Any others are more windows.
    """

    state: FittedState
    budget: Budget
    pool: Examples
    stopping: Examples
    reported: Examples
    n_distinct: int
    n_inputs: int


def fit(method: Method, material: Material, schedule: Schedule, max_queries: int | None) -> None:
    """Give ``method`` a trained state, with its report."""
    started, team, rescue = time.perf_counter(), schedule.team, Rescue(schedule.team)
    with team.sharing_errors():
        plan = _prepare(method, material, max_queries, schedule)
        state, budget, reported = plan.state, plan.budget, plan.reported
        # Read before training, so that a fault on these inputs does not wait until the end.
        oracle, layers, features = state.oracle, state.blueprint.layers, reported.features
        reading_started = time.perf_counter()
        exam = QueryCache(features, Reading.of(features, oracle, layers), None, oracle, layers)
        reading_each = (time.perf_counter() - reading_started) / len(features)
        judging = (QUERIES_PER_JUDGED_EXAMPLE - 1) * len(reported)
        limit = budget.max_queries - judging - budget.stopping_queries(len(plan.stopping))
        truncated, cache, held = _fill_caches(method, plan, schedule, limit)
        rounds = ask_masks(method.recipe().queries, oracle, budget, schedule, cache, held, limit)

    with rescue.holding_back():
        total = budget.max_queries * team.size
        train_stages(method, state, cache, held, schedule, rescue.note_progress, rounds, total)

    def judge() -> Report:
        with team.sharing_errors(), counting(oracle, "Measuring", judging, schedule):
            report = measure_cached(method, oracle, exam, schedule)
            is_affordable = oracle.queries + len(features) <= budget.max_queries
            # A list that is made from one process's share of the texts would be too easy to beat.
            if has_words(oracle, features) and is_affordable and team.size == 1:
                report = replace(report, word_list=_word_list_drop(oracle, cache, exam, report.k))
        return report

    report, oracle.journal = rescue.report(judge, unmeasured(method, oracle)), None
    counted = (truncated[: plan.n_distinct], plan.stopping.truncated, reported.truncated)
    report = replace(
        report,
        queries=oracle.queries,
        seconds=time.perf_counter() - started,
        seconds_per_explanation=reading_each + report.seconds_per_explanation,
        n_inputs=plan.n_inputs,
        n_trained=len(counted[0]),
        n_truncated=int(torch.cat(counted).sum()),
    )
    rescue.conclude(state, with_total_counts(report, team))


def _word_list_drop(oracle: Oracle, trained: QueryCache, exam: QueryCache, k: int | float) -> float:
    logits, predicted = exam.reading.outputs, oracle.outputs.predicted
    words = WordList(trained.features, predicted(trained.reading.outputs), oracle.outputs)
    scores = words.scores(exam.features, predicted(logits))
    return removal_drop(oracle, exam.features, logits, scores, k)


def _prepare(
    method: Method, material: Material, max_queries: int | None, schedule: Schedule
) -> _Plan:
    """Build untrained networks, having found all that can be wrong for a few dozen queries."""
    model, schema, corpus = material.model, material.schema, material.corpus
    team = schedule.team
    order, n_inputs = shuffled_share(corpus, team)
    examples = Examples.load(corpus, order[:_SAMPLE_SIZE], material.labels)
    whole, recipe = examples.features, method.recipe()
    if advice := schema.advice(whole):
        warn(advice)
    examples = in_windows(examples, model) if recipe.windows else examples
    sample = examples.features
    budget = Budget.plan(model, whole, sample, recipe, max_queries).divided(team)

    seen = sample.take(torch.arange(min(len(sample), _N_OUTPUTS_SEEN, budget.max_queries // 10)))
    journal = schedule.checkpoint.journal if schedule.checkpoint else None
    raw = torch.cat(team.gather(preflight.first_outputs(model, seen, journal)))
    oracle = Oracle(model, model.describe_outputs(raw, method.output))
    oracle.queries, oracle.journal = len(seen), journal
    preflight.check_keeping_everything(oracle, sample)
    fingerprint = Fingerprint.take(schema, oracle, sample)

    blueprint = draw_blueprint(oracle, method.backbone, sample)
    state = FittedState(schema, oracle, blueprint, fingerprint)
    if recipe.lessons is not None:
        method._state = state  # Teaching may need to know what the outputs mean.
        # A default budget grows to pay for a few dear lessons, but not without end.
        most = budget.max_queries * team.size if max_queries is None else budget.max_queries // 6
        price = try_lesson(recipe.lessons, examples, oracle, most)
        budget = Budget.plan(model, whole, sample, recipe, max_queries, price).divided(team)
    room = budget.pool_size(sample, blueprint.backbone_width if blueprint.layers else 0)
    pool = Examples.load(corpus, order[:room], material.labels)
    pool.check_enough(team)
    build_networks(method, state, material.start, pool.features, team)

    if material.validation is None:
        reported, pool = pool.split(budget.n_reported(len(pool)))
    else:
        rows, _ = shuffled_share(material.validation, team)
        reported = Examples.load(material.validation, rows[: budget.n_reported(10 * len(rows))])
    stopping, pool = pool.split(budget.n_stopping(len(pool)))
    n_distinct = len(pool)
    if recipe.windows:
        stopping, pool = in_windows(stopping, model), in_windows(pool, model, room)
    return _Plan(state, budget, pool, stopping, reported, n_distinct, n_inputs)


def _fill_caches(
    method: Method, plan: _Plan, schedule: Schedule, query_limit: int
) -> tuple[Tensor, QueryCache, QueryCache]:
    """Which training examples were truncated, their cache, and that of early stopping."""
    budget, pool, stopping = plan.budget, plan.pool, plan.stopping
    oracle, layers, recipe = plan.state.oracle, plan.state.blueprint.layers, method.recipe()
    # Masks come with the answer for an empty input, which the examples may or may not share.
    empties = oracle.model.empty_keys(pool.features) if recipe.queries else ()
    masks_each = budget.queries_each + (empties is None)
    queries = query_limit - oracle.queries - preflight.N_CHECKED - len(set(empties or ()))
    queries -= len(stopping) * (1 + masks_each)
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
    return trained.truncated[: len(cache)], cache, held_cache
