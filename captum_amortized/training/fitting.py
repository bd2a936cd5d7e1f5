"""A fit against a model, from checked inputs to a trained explainer and its report."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captum_amortized.core.batch import Batch
from captum_amortized.core.features import Features
from captum_amortized.core.precision import numeric_path
from captum_amortized.core.runner import QueryRunner
from captum_amortized.distributed import ProcessGroup
from captum_amortized.networks.input_spec import (
    InputSpec,
    measure_inputs,
    with_statistics,
)
from captum_amortized.report.evaluation import evaluate_top_k
from captum_amortized.report.report import Report
from captum_amortized.state import Fingerprint, FittedState
from captum_amortized.training.cache import Caches, QueryCache
from captum_amortized.training.data import Examples, FitData, hold_out
from captum_amortized.training.evaluation import (
    evaluate_fit,
    leading_class_scores,
    unmeasured,
    with_total_counts,
)
from captum_amortized.training.loop import train
from captum_amortized.training.plan import (
    QUERIED_VALIDATIONS,
    Budget,
    FitConfig,
    PathChoice,
    choose_path,
    reseed,
    seeded,
    within_time,
)
from captum_amortized.training.querying import (
    check_model,
    fill_caches,
    measure_teacher,
    query_masks,
    warn_about_features,
)
from captum_amortized.training.recipe import Recipe
from captum_amortized.training.warm_start import inherit

if TYPE_CHECKING:
    from captum_amortized.base import AmortizedAttribution

# A smaller sample serves if the model has to choose its entities or answers.
_SAMPLE_SIZE, _MOST_FOCUSED_IN_SAMPLE = 256, 32

_FREE_CHECKS = 20
# A gradient that helps correlates about 0.7 with real answers, and one that misleads under 0.2.
_LEAST_AGREEMENT = 0.4
# A head on the model's own vectors needs fewer steps than a network trained from scratch.
_HEAD_STEPS, _SCRATCH_STEPS = 600, 2500
# With more classes than this it gets twice as many, since it learns the rivals last.
_MANY_CLASSES = 16
# A small query budget gives such a head less data, so it gets fewer steps again.
_QUERIES_PER_STEP, _FEWEST_STEPS = 12, 100
# A query that gives a target for each token holds more to learn from.
_TOKEN_QUERIES_PER_STEP = 5
_MOST_GATED_EPOCHS = 40


def fit(method: "AmortizedAttribution", data: FitData, config: FitConfig) -> None:
    """Give ``method`` a trained state with its report: steps 3 to 8 of a fit.

    ``AmortizedAttribution.fit`` has done the first two, which give ``config`` and ``data``.
    """
    clock, processes = config.clock, config.processes
    guard = InterruptGuard(processes)
    with processes.sharing_errors():
        # 3. Check the model on a small sample, and plan the budget.
        order, n_inputs = data.shuffled_shard(processes)
        share = (config.max_queries or sys.maxsize) // processes.size
        data, sample = data.focused(order[:_SAMPLE_SIZE], min(share // 10, _MOST_FOCUSED_IN_SAMPLE))
        state, budget, path = _check_and_plan(method, data, sample, config)
        runner = state.runner

        # 4. Encode as many inputs as the budget can use.
        data, used = data.focused(order[: budget.max_examples], budget.most_focused)
        examples = data.encode(used)
        examples.check_enough(processes)

        # 5. Build the method's networks for them.
        build_networks(method, state, examples.features, config)

        # 6. Split the examples, and cache the model's answers about them.
        train, validation, test = _split(examples, data, budget, config)
        n_distinct = len(train)
        if method.recipe().windows:
            validation = validation.cropped(data.model)
            train = train.cropped(data.model, budget.max_examples)
        # The test inputs go first, so that an error in them shows before any training.
        test_cache, seconds_per_prediction = _read_test(test, state, budget, path, config)
        limit = budget.for_training(len(validation), len(test))
        device = runner.model.device_for(train.features)
        training_path = partial(numeric_path, path.name, device.type)
        with training_path():
            train, caches = fill_caches(
                method.recipe(), state, train, validation, budget, config, limit
            )
            rounds = query_masks(method.recipe().queries, runner, caches, budget, config, limit)
        _judge_teacher(method.recipe(), state, caches.train, processes)
        if per_epoch := method.recipe().gated_queries * len(train):
            affordable = min(processes.gather(max((limit - runner.queries) // per_epoch, 1)))
            config.epochs = min(config.epochs or _MOST_GATED_EPOCHS, affordable)

    # 7. Train, with further rounds of queries and early stopping.
    with guard.deferring_errors(), training_path():
        total_queries = budget.max_queries * processes.size
        train_stages(method, state, caches, config, guard.note_progress, rounds, total_queries)

    # 8. Evaluate on the test inputs.
    report = unmeasured(method, runner)
    with guard.deferring_errors(), processes.sharing_errors():
        report, state.calibration = evaluate_fit(
            method, runner, caches.train, test_cache, budget, config
        )
    runner.scope.log = None
    truncated = (train.truncated[:n_distinct], validation.truncated, test.truncated)
    report = replace(
        report,
        queries=runner.queries,
        precision=path.name,
        seconds=clock.elapsed,
        seconds_per_explanation=seconds_per_prediction + report.seconds_per_explanation,
        n_inputs=n_inputs,
        n_trained=len(truncated[0]),
        n_truncated=int(torch.cat(truncated).sum()),
    )
    guard.finish(state, with_total_counts(report, processes))


def _check_and_plan(
    method: "AmortizedAttribution", data: FitData, rows: Tensor, config: FitConfig
) -> tuple[FittedState, Budget, PathChoice]:
    """Return an untrained state, its budget and numeric path. This finds most errors early."""
    model, recipe, whole = data.model, method.recipe(), data.encode(rows)
    warn_about_features(model, whole.features, method.backbone)
    sample = whole.cropped(model) if recipe.windows else whole
    plan = partial(Budget.plan, model, whole.features, sample.features)
    budget = plan(recipe, config)

    runner = data.runner
    check_model(runner, sample.features, data.rows.take(rows), method.output, budget, config)
    fingerprint = Fingerprint.take(runner, sample.features)
    earlier = () if config.init_from is None else config.init_from.spec.layers
    spec = measure_inputs(runner, method.backbone, sample.features, earlier)
    state = FittedState(runner, spec, fingerprint)
    if recipe.distillation is not None:
        method._state = state  # The teacher may read the method's ``outputs``.
        # A default budget grows to pay for a costly teacher, up to a limit.
        most = budget.max_queries * config.processes.size
        most = most if config.max_queries is None else budget.max_queries // 6
        cost = measure_teacher(recipe.distillation, sample, runner, most)
        state.spec = replace(spec, is_taught=cost is not None)
        budget = plan(method.recipe(), config, cost)
    path = choose_path(runner, sample.features, budget.max_queries, config)
    budget = within_time(budget, runner, sample.features, path.speedup, config)
    return state, budget.with_memory_limit(sample.features, spec.state_width), path


def _read_test(
    test: Examples, state: FittedState, budget: Budget, path: PathChoice, config: FitConfig
) -> tuple[QueryCache, float]:
    """Return the test examples' cache and the seconds per prediction, and set the clock by them."""
    clock, runner = config.clock, state.runner
    started, tokens = clock.elapsed, runner.tokens
    cache = QueryCache.read(test.features, runner, state.spec.layers)
    seconds = clock.elapsed - started
    per_token = seconds / (runner.tokens - tokens)
    clock.expect_speed(per_token / path.speedup, budget.tokens_per_query)
    per_query = per_token * budget.tokens_per_query * budget.whole_cost
    clock.expect_report(per_query * budget.report_queries(len(test)))
    return cache, seconds / len(test)


def _judge_teacher(
    recipe: Recipe, state: FittedState, cache: QueryCache, processes: ProcessGroup
) -> None:
    """Go on without an optional teacher if the first real queries do not bear its scores out."""
    if cache.teacher is None or not (recipe.distillation and recipe.distillation.is_optional):
        return
    if processes.mean(cache.teacher_agreement(), len(cache)) < _LEAST_AGREEMENT:
        cache.teacher, state.spec = None, replace(state.spec, is_taught=False)


def _split(
    examples: Examples, data: FitData, budget: Budget, config: FitConfig
) -> tuple[Examples, Examples, Examples]:
    """Return the examples for training, for early stopping and for the report."""
    if data.test is None:
        test, examples = hold_out(examples, budget.n_test(len(examples)), config)
    else:
        rows, _ = data.test.shuffled_shard(config.processes)
        given, rows = data.test.focused(rows[: budget.n_test(10 * len(rows))], budget.most_focused)
        test = given.encode(rows)
    validation, train = hold_out(examples, budget.n_validation(len(examples)), config)
    return train, validation, test


def build_networks(
    method: "AmortizedAttribution", state: FittedState, inputs: Features, config: FitConfig
) -> None:
    """Give ``method`` networks on the model's device, with any ``init_from`` weights.

    All the processes get the same networks, and from here on draw different random numbers.
    """
    processes, start = config.processes, config.init_from
    state.spec = InputSpec.merged(processes.gather(with_statistics(state.spec, inputs)))
    if start is None:
        method._build_networks(state)
    else:
        inherit(state, start, method._build_networks)
    state.networks.to(state.runner.model.device_for(inputs))
    processes.broadcast_in_place(state.networks.state_dict().values())
    if processes.size > 1:
        reseed(int(torch.randint(2**31, ())) + processes.rank)


def train_stages(
    method: "AmortizedAttribution",
    state: FittedState,
    caches: Caches,
    config: FitConfig,
    on_progress: Callable[[], None],
    query_rounds: Sequence[Callable[[], None]] = (),
    max_queries: float = math.inf,
) -> None:
    """Run each stage of the recipe, and end it with the weights that validated best."""
    recipe: Recipe | None = method.recipe()
    while recipe is not None:
        steps = _SCRATCH_STEPS
        if state.spec.reads_the_model:
            per_step = (
                _TOKEN_QUERIES_PER_STEP if state.model.info.is_per_token else _QUERIES_PER_STEP
            )
            affordable = max(max_queries / per_step, _FEWEST_STEPS)
            factor = 2 if state.runner.outputs.n_classes > _MANY_CLASSES else 1
            steps = int(min(affordable, factor * recipe.effort * _HEAD_STEPS))
        try:
            train(
                state.networks,
                recipe,
                caches.train,
                config,
                query_rounds=query_rounds,
                validate=partial(
                    _validate, method, recipe, state.runner, caches.validation, config
                ),
                max_checks=QUERIED_VALIDATIONS if recipe.validation_loss is None else _FREE_CHECKS,
                default_steps=steps,
                on_progress=on_progress,
            )
        finally:  # An interrupted stage must also pass its weights to the next.
            recipe, query_rounds = recipe.then() if recipe.then else None, ()


@torch.no_grad()
def held_out_loss(loss: Callable[[Batch], torch.Tensor], cache: QueryCache, size: int) -> float:
    """Return the mean loss per example, with the same random draws in every call."""
    with seeded(0):
        batches = map(cache.batch, cache.plan_batches(size))
        return sum(float(loss(batch)) * len(batch) for batch in batches) / len(cache)


@torch.no_grad()
def _validate(
    method: "AmortizedAttribution",
    recipe: Recipe,
    runner: QueryRunner,
    cache: QueryCache,
    config: FitConfig,
) -> float:
    size, processes = config.batch_size, config.processes
    if recipe.validation_loss is not None:
        return processes.mean(held_out_loss(recipe.validation_loss, cache, size), len(cache))
    scores = leading_class_scores(method.score, cache, size)
    result = evaluate_top_k(
        runner, cache.features, cache.model_outputs.logits, scores, method.report_k
    )
    return processes.mean(-float(result.faithfulness().mean()), len(cache))


class InterruptGuard:
    """Defers the error or Ctrl-C that ends a fit, once there are trained weights to keep.

    Several processes cannot all stop at the same step, so a distributed fit raises at once and
    relies on its checkpoint.
    """

    def __init__(self, processes: ProcessGroup) -> None:
        self._is_alone, self._has_weights = processes.size == 1, False
        self._error: BaseException | None = None

    def note_progress(self) -> None:
        """Record that the networks now hold trained weights that are worth keeping."""
        self._has_weights = True

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Catch an error or Ctrl-C in the block, and keep it for ``finish``."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if not (self._is_alone and self._has_weights):
                raise
            self._error = self._error or error

    def finish(self, state: FittedState, report: Report) -> None:
        """Store the report and any deferred error. The report says if the fit ended early."""
        state.report, state.error = report, self._error
        if self._error is not None:
            is_interrupt = isinstance(self._error, KeyboardInterrupt)
            cause = "was interrupted" if is_interrupt else f"failed ({type(self._error).__name__})"
            note = f"The fit {cause}, so the explainer has the best weights up to then."
            state.report = replace(report, unfinished=True, warnings=(note, *report.warnings))
