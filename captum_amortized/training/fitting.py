"""A fit from start to end: check, sample, query, train, and measure."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from captum_amortized.inference import target_scores
from captum_amortized.models.batch import Batch
from captum_amortized.models.fingerprint import is_half_precision
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.oracle import Oracle, run_model
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.networks.blueprint import Blueprint, draw_blueprint
from captum_amortized.report.judging import (
    QUERIES_PER_JUDGED_EXAMPLE,
    judge,
    judged_targets,
    run_trial,
)
from captum_amortized.report.report import Report
from captum_amortized.schemas.interface import Corpus, Schema
from captum_amortized.state import Fingerprint, FittedState
from captum_amortized.training import preflight
from captum_amortized.training.budget import JUDGED_CHECKS, Budget
from captum_amortized.training.cache import QueryCache, Reading
from captum_amortized.training.examples import Examples, read_across_classes
from captum_amortized.training.lessons import try_lesson
from captum_amortized.training.loop import Schedule, train
from captum_amortized.training.querying import ask_masks, ask_teacher, counting
from captum_amortized.training.randomness import seeded
from captum_amortized.training.recipe import Recipe

_SAMPLE_SIZE = 256
_N_OUTPUTS_SEEN = 32
_FREE_CHECKS = 20
# A head on the model's own vectors has less to learn than a network that starts from nothing.
_HEAD_STEPS, _SCRATCH_STEPS = 600, 2500


class Method(Protocol):
    """What a fit needs from an explainer."""

    backbone: str | nn.Module
    output: str | None
    _state: FittedState | None

    @property
    def report_k(self) -> int | float: ...

    def get_name(self) -> str: ...

    def recipe(self) -> Recipe: ...

    def score(self, batch: Batch) -> Tensor: ...

    def _adopt(self, state: FittedState) -> None: ...


@dataclass(frozen=True)
class Start:
    """An earlier explainer to start from."""

    blueprint: Blueprint
    outputs: OutputSpace
    weights: Mapping[str, Tensor]


@dataclass(frozen=True)
class Material:
    """What the user gave ``fit`` to work with."""

    model: ExplainedModel
    schema: Schema
    corpus: Corpus
    labels: Tensor | None
    validation: Corpus | None
    start: Start | None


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
    cache = QueryCache(features, Reading.of(features, oracle, layers), None, oracle, layers)
    stopping, pool = pool.split(budget.n_stopping(len(pool)))
    judging = (QUERIES_PER_JUDGED_EXAMPLE - 1) * len(reported)
    limit = budget.max_queries - judging - budget.stopping_queries(len(stopping))
    trained = _train(method, state, budget, schedule, pool, stopping, limit)

    with counting(oracle, "Measuring", judging, schedule):
        scores = _judged_scores(method, oracle, cache, schedule.batch_size)
        logits = cache.reading.outputs
        report = judge(method.get_name(), oracle, features, logits, scores, method.report_k)
    state.report = replace(
        report,
        queries=oracle.queries,
        seconds=time.perf_counter() - started,
        n_inputs=material.corpus.size,
        n_trained=len(trained),
        n_truncated=sum(int(part.truncated.sum()) for part in (trained, stopping, reported)),
    )


def measure(method: Method, state: FittedState, examples: Examples) -> Report:
    """Explain ``examples`` and have the model judge the result."""
    started, oracle, features = time.perf_counter(), state.oracle, examples.features
    queries_before = oracle.queries
    scored = state.score(
        method.score, features, partial(judged_targets, oracle.outputs), predict=True
    )
    assert scored.logits is not None
    report = judge(
        method.get_name(), oracle, features, scored.logits, scored.scores, method.report_k
    )
    return replace(
        report,
        queries=oracle.queries - queries_before,
        seconds=time.perf_counter() - started,
        n_truncated=int(examples.truncated.sum()),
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
    fingerprint = None
    if (probes := schema.invent_probes(sample)) is not None:
        logits = oracle.predict(schema.probe_features(probes))
        fingerprint = Fingerprint(probes, logits, is_half_precision(model.dtype))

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
    if len(pool) < 3:
        raise ValueError(
            "fit needs at least 3 inputs with features, to train, stop and report on; got "
            f"{len(pool)}. A useful explainer takes a few hundred."
        )
    state.blueprint = blueprint.with_statistics(pool.features)
    if material.start is not None:
        _inherit(state, material.start)
    method._adopt(state)
    state.networks.to(model.device_for(sample))
    if material.start is not None:
        state.load_weights(material.start.weights)
    return state, budget, pool


def _inherit(state: FittedState, start: Start) -> None:
    """Read inputs and scale outputs as the earlier explainer did, so that its weights apply."""
    for name in ("backbone", "layout", "layers", "shapes", "embedding_width", "backbone_width"):
        if (ours := getattr(state.blueprint, name)) != (theirs := getattr(start.blueprint, name)):
            raise ValueError(f"init_from has {name}={theirs!r}, and this fit has {name}={ours!r}.")
    ours, theirs = state.oracle.outputs, start.outputs
    if (ours.n_classes, ours.is_regression) != (theirs.n_classes, theirs.is_regression):
        raise ValueError(f"init_from explains {theirs.describe()}, not {ours.describe()}.")
    state.blueprint = replace(
        state.blueprint,
        statistics=start.blueprint.statistics,
        n_features=start.blueprint.n_features,
    )
    state.oracle.outputs = replace(ours, centers=theirs.centers, scales=theirs.scales)


def _train(
    method: Method,
    state: FittedState,
    budget: Budget,
    schedule: Schedule,
    pool: Examples,
    stopping: Examples,
    query_limit: int,
) -> Examples:
    """Fill the caches and run the loop. Returns the examples that were trained on."""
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
    train(
        state.networks,
        recipe,
        cache,
        schedule,
        query_rounds=rounds,
        validate=partial(_validate, method, recipe, oracle, held_cache, schedule.batch_size),
        max_checks=JUDGED_CHECKS if budget.judged else _FREE_CHECKS,
        default_steps=_HEAD_STEPS if state.blueprint.layout == "embeddings" else _SCRATCH_STEPS,
    )
    return trained


@torch.no_grad()
def _validate(
    method: Method, recipe: Recipe, oracle: Oracle, cache: QueryCache, size: int
) -> float:
    if (loss := recipe.validation_loss) is not None:
        with seeded(0):
            batches = map(cache.batch, cache.plan_batches(size))
            return sum(float(loss(batch)) * len(batch) for batch in batches) / len(cache)
    scores = _judged_scores(method, oracle, cache, size)
    trial = run_trial(oracle, cache.features, cache.reading.outputs, scores, method.report_k)
    return -float(trial.merit().mean())


def _judged_scores(method: Method, oracle: Oracle, cache: QueryCache, size: int) -> Tensor:
    targets = partial(judged_targets, oracle.outputs)
    return cache.collect(lambda batch: target_scores(method.score(batch), batch, targets), size)
