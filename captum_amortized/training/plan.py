"""The plan of a fit: its settings, its budget of queries and time, and its numeric precision."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from captum_amortized.core.features import Features
from captum_amortized.core.model import ExplainedModel
from captum_amortized.core.modules import (
    count_weights,
    is_graph,
    is_quantized,
    modules_below,
    uncompiled,
)
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import AS_GIVEN, faster_paths, is_half_precision, numeric_path
from captum_amortized.core.runner import QueryRunner, batch_budget
from captum_amortized.distributed import ProcessGroup
from captum_amortized.errors import check_choice, check_count, check_number
from captum_amortized.files.packing import digest
from captum_amortized.report.check import CHECK_QUERIES
from captum_amortized.report.evaluation import QUERIES_PER_TEST_EXAMPLE
from captum_amortized.state import SavedState
from captum_amortized.training import clock
from captum_amortized.training.clock import FitClock
from captum_amortized.training.recipe import Recipe

#: The smallest ``max_queries`` for one process.
FEWEST_QUERIES = 100

#: The tokens that a default fit queries.
TOKEN_BUDGET = 240_000
# A fit through the model takes as many examples as its queries pay this many epochs for.
_GATED_EPOCHS = 4
#: The most memory for cached inputs, hidden states and masks.
CACHE_BYTES = 2**30
#: The most validations in a fit whose early stopping queries the model.
QUERIED_VALIDATIONS = 10

_MOST_HELD_OUT, _FEWEST_CHECKED = 200, 20
_MOST_MASKS = 128
_FEWEST_TEACHER_RUNS = 20

# The shares of the remaining time that go to training queries, and at most to the report.
_QUERY_SHARE, _REPORT_SHARE = 0.7, 0.1
# The speed is measured on ever more rows, until one call takes this share of ``max_seconds``.
_TIMING_SHARE = 0.008
# However long the time, a fit makes at most this multiple of its default queries.
_MOST_GROWTH = 4
_FEWEST_TESTED = 10

# A smaller model spends its time outside matrix products, so noise would decide its trial.
_FEWEST_WEIGHTS = 4_000_000
# Hardware that suits a path gains 1.8 or more, and other hardware gains nothing.
_LEAST_SPEEDUP = 1.35
# The largest error, as a share of the differences between the trial's outputs.
_MOST_ERROR = 0.05
# The first run of a path compiles its kernels, so the faster of two runs counts.
_RUNS = 2
_FEWEST_INPUTS, _MOST_INPUTS, _MOST_SHARE_OF_QUERIES = 2, 32, 0.1


@dataclass(kw_only=True)
class FitConfig:
    """The checked keywords of ``fit``. ``None`` leaves a choice to the method or the loop.

    ``batch_size`` and ``show_progress`` become this process's own, and ``seed`` that of the first.
    ``max_queries`` stays a total over the ``processes``.
    """

    processes: ProcessGroup = field(default_factory=ProcessGroup)
    epochs: int | None = None
    max_queries: int | None = None
    max_seconds: float | None = None
    precision: str = "model"
    batch_size: int = 32
    learning_rate: float | None = None
    seed: int = 0
    show_progress: bool = False
    init_from: SavedState | None = None

    def __post_init__(self) -> None:
        size = self.processes.size
        check_choice("precision", self.precision, ("auto", "model"))
        for name, fewest in (("epochs", 1), ("max_queries", FEWEST_QUERIES * size)):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, check_count(name, count, fewest))
        for name in ("max_seconds", "learning_rate"):
            if (number := getattr(self, name)) is not None:
                setattr(self, name, check_number(name, number, positive=True))
        total = check_count("batch_size", self.batch_size)
        self.batch_size = max(total // size, min(total, 2))  # Batch normalization needs two.
        self.seed = self.processes.broadcast(check_count("seed", self.seed, 0))
        self.show_progress = self.show_progress and self.processes.is_main
        self.clock = FitClock(self.max_seconds, self.processes)


@dataclass(frozen=True)
class TeacherCost:
    """The cost of one run of the teacher on one example, and whether its scores are random."""

    queries: int
    tokens: float
    is_noisy: bool


@dataclass(frozen=True)
class Budget:
    """A fit's limits.

    Attributes:
        max_queries: The most examples that the model may be run on.
        masks_wanted: The method's masked queries per example.
        validation_queries: Whether early stopping spends queries.
        teacher_cost: What the method's teacher costs for one example, if it has one.
        whole_cost: The cost of a whole input, as a multiple of a cropped one's.
        tokens_per_query: The mean cost of a training query.
        n_shares: The number of processes that share the fit. All limits are per process.
        max_examples: How many inputs to encode, once ``with_memory_limit`` has set it.
        most_tested: The most examples that the report has time for.
        gated_queries: The queries that training itself makes for each example.
        is_flexible: Whether only time limits the queries, so that they may exceed ``max_queries``.
    """

    max_queries: int
    masks_wanted: int
    validation_queries: bool
    teacher_cost: TeacherCost | None = None
    whole_cost: float = 1.0
    tokens_per_query: float = 1.0
    n_shares: int = 1
    max_examples: int = 0
    most_tested: int = _MOST_HELD_OUT
    is_flexible: bool = False
    gated_queries: int = 0

    @classmethod
    def plan(
        cls,
        model: ExplainedModel,
        whole: Features,
        sample: Features,
        recipe: Recipe,
        config: FitConfig,
        teacher_cost: TeacherCost | None = None,
    ) -> "Budget":
        """Return a budget of the user's ``max_queries``, or else of what ``TOKEN_BUDGET`` buys.

        ``whole`` holds some inputs, and ``sample`` the same inputs as cropped for training.
        """
        costs, rows = model.costs(sample), torch.arange(len(sample))
        cost, whole_cost = (float(x.whole.float().mean()) for x in (costs, model.costs(whole)))
        masks = recipe.queries.per_example if recipe.queries else 0
        queries, tokens = (
            (0, 0.0) if teacher_cost is None else (teacher_cost.queries, teacher_cost.tokens)
        )
        max_queries, fewest = config.max_queries, FEWEST_QUERIES
        masked = (cost + float(costs.of(rows, torch.zeros_like(sample.valid)).float().mean())) / 2
        tokens_per_query = (cost + masks * masked + tokens) / (1 + masks + queries)
        if max_queries is None:
            fewest += _FEWEST_TEACHER_RUNS * queries
            max_queries = max(int(recipe.effort * TOKEN_BUDGET / tokens_per_query), fewest)
        processes, validation_queries = config.processes, recipe.validation_loss is None
        own = cls(
            max_queries,
            masks,
            validation_queries,
            teacher_cost,
            whole_cost / cost,
            tokens_per_query,
            gated_queries=recipe.gated_queries * (config.epochs or _GATED_EPOCHS),
        )
        # Every process takes its share of the first one's budget.
        total, fewest = processes.broadcast((own, fewest))
        share = max(total.max_queries // processes.size, fewest)
        return replace(total, max_queries=share, n_shares=processes.size)

    @property
    def queries_each(self) -> int:
        """The queries that each example needs after its prediction."""
        taught = self.teacher_cost.queries if self.teacher_cost else 0
        return self.masks_wanted + taught + self.gated_queries

    @property
    def most_focused(self) -> int:
        """For how many examples the queries can choose an entity or answer, and train on it."""
        return self.max_queries // (2 + self.queries_each)

    @property
    def most_queries_each(self) -> int:
        """The most queries that one example can get, if there are few examples."""
        return 1 + max(self.queries_each, _MOST_MASKS if self.masks_wanted else 0)

    def with_memory_limit(self, sample: Features, state_width: int) -> "Budget":
        """Set ``max_examples`` to twice what the queries pay for, or to what fits in memory."""
        elements = sum(x[0].numel() * x.element_size() for x in sample.inputs)
        per_row = (x for x in (*sample.baselines, *sample.groups) if len(x) > 1)
        elements += sum(x[0].numel() * x.element_size() for x in per_row)
        states = 2 * state_width * float(sample.valid.sum(dim=1).float().mean())
        states *= sample.n_output_tokens
        masks = (self.masks_wanted + 4 * bool(self.teacher_cost)) * sample.valid.shape[1]
        affordable = min(2 * self.max_queries // (1 + self.queries_each), self.max_queries)
        # When texts are cropped, up to half of the cache is reserved for the whole texts.
        room = CACHE_BYTES / min(self.whole_cost, 2)
        count = min(affordable, int(room / (elements + states + masks)))
        return replace(self, max_examples=max(count, 3))

    def n_test(self, available: int) -> int:
        """Return how many examples to measure the report on."""
        count = self._held_out(available, round(QUERIES_PER_TEST_EXAMPLE * self.whole_cost))
        return max(min(count, self.most_tested), 1)

    def n_validation(self, available: int) -> int:
        """Return how many examples to use for early stopping."""
        return self._held_out(available, 1 + self.queries_each + self._early_stopping_cost(1))

    def checks(self, n_test: int) -> bool:
        """Whether there are enough test examples to learn the confidence from their checks."""
        return n_test * self.n_shares >= _FEWEST_CHECKED

    def report_queries(self, n_test: int) -> int:
        """Return what the report costs once its examples have been predicted."""
        return (QUERIES_PER_TEST_EXAMPLE - 1 + CHECK_QUERIES * self.checks(n_test)) * n_test

    def for_training(self, n_validation: int, n_test: int) -> int:
        """Return the queries that are left after reserving those of validation and the report."""
        reserved = self.report_queries(n_test) + self._early_stopping_cost(n_validation)
        return self.max_queries - reserved

    def masks_per_example(self, affordable: int, features: Features, n_classes: int) -> int:
        """Return how many masks, in pairs, fit the queries and a quarter of the cache."""
        room = CACHE_BYTES // 4 // (len(features) * (features.valid.shape[1] + 4 * n_classes))
        count = min(affordable, max(min(room, _MOST_MASKS), self.masks_wanted))
        return count - count % 2 if count > 1 else count

    def _early_stopping_cost(self, n_validation: int) -> int:
        return 2 * QUERIED_VALIDATIONS * n_validation if self.validation_queries else 0

    def _held_out(self, available: int, queries_each: int) -> int:
        most = _MOST_HELD_OUT // self.n_shares
        return max(min(available // 10, most, self.max_queries // 6 // queries_each), 1)


def within_time(
    budget: Budget, runner: QueryRunner, sample: Features, speedup: float, config: FitConfig
) -> Budget:
    """Return the budget that ``max_seconds`` pays for. A checkpoint keeps the first plan.

    ``speedup`` is that of the training queries' numeric path. The report does not use it.
    """
    if (seconds := config.clock.max_seconds) is None:
        return budget
    plan = partial(_plan, budget, runner.for_call(), sample, speedup, config)
    key = ("max_seconds", seconds, budget.max_queries, speedup)
    queries, n_tested, n_timed = runner.scope.recall(key, plan)
    runner.queries += n_timed
    queries, n_tested = (min(config.processes.gather(x)) for x in (queries, n_tested))
    most = budget.max_queries * (_MOST_GROWTH if config.max_queries is None else 1)
    return replace(
        budget,
        max_queries=min(max(queries + runner.queries, FEWEST_QUERIES), most),
        most_tested=n_tested,
        is_flexible=config.max_queries is None and queries < most,
    )


def _plan(
    budget: Budget, runner: QueryRunner, sample: Features, speedup: float, config: FitConfig
) -> tuple[int, int, int]:
    """Return the affordable queries and test examples, and the queries that the timing took."""
    enough = _TIMING_SHARE * (config.clock.max_seconds or 0)
    per_token, n_timed = _time_model(runner, sample, enough, budget.max_queries // 10)
    per_query, left = per_token * budget.tokens_per_query, max(config.clock.left, 0)
    per_test = per_query * budget.whole_cost * QUERIES_PER_TEST_EXAMPLE
    n_tested = min(max(int(_REPORT_SHARE * left / per_test), _FEWEST_TESTED), budget.most_tested)
    reported = n_tested + budget.report_queries(n_tested)
    queries = _QUERY_SHARE * max(left / per_query - reported * budget.whole_cost, 0) * speedup
    return int(queries) + reported, n_tested, n_timed


def _time_model(
    runner: QueryRunner, sample: Features, enough: float, most: int
) -> tuple[float, int]:
    """Return the model's seconds per token, and how many queries it took to measure them.

    Every other feature is removed, and no row is repeated, since a model may remember its answers.
    """
    rows, size = torch.arange(min(len(sample), most)), 2
    while True:
        part, tokens, started = rows[runner.queries :][:size], runner.tokens, clock.now()
        keep = sample.valid[part].clone()
        keep[:, 1::2] = False
        runner.raw(sample, keep, part).cpu()
        seconds, size = clock.now() - started, 3 * size
        if seconds >= enough or len(rows) - runner.queries < len(part):
            return max(seconds, 1e-9) / (runner.tokens - tokens), runner.queries


class PathChoice(NamedTuple):
    """A numeric path, and how many times as fast it is as the model as given."""

    name: str = AS_GIVEN
    speedup: float = 1.0


def choose_path(
    runner: QueryRunner, sample: Features, max_queries: int, config: FitConfig
) -> PathChoice:
    """Return the first path that is clearly faster than the model as given, and agrees with it.

    The trial draws no random numbers, and its queries are counted. A checkpoint keeps its result.
    """
    if config.precision == AS_GIVEN:
        return PathChoice()
    trial = partial(_run_trial, runner.for_call(), sample, max_queries)
    path, speedup, n_queries = runner.scope.recall("precision", trial)
    runner.queries += n_queries
    return PathChoice(path, speedup) if config.processes.all_equal(path) else PathChoice()


def _run_trial(runner: QueryRunner, sample: Features, max_queries: int) -> tuple[str, float, int]:
    """Return the chosen path, its speedup, and how many queries the choice took."""
    model, outputs, device = runner.model, runner.outputs, runner.model.device_for(sample)
    paths = faster_paths(device) if _can_gain(model) else []
    affordable = int(_MOST_SHARE_OF_QUERIES * max_queries) // (2 * _RUNS * (1 + len(paths)))
    wanted = round(batch_budget(device) / 4 / float(model.costs(sample).whole.float().mean()))
    count = min(max(wanted, _FEWEST_INPUTS), _MOST_INPUTS, affordable, len(sample))
    if not paths or count < _FEWEST_INPUTS:
        return AS_GIVEN, 1.0, 0

    # Each input is asked whole, and with every other feature removed.
    features = sample.take(torch.arange(count).repeat(2))
    keep = features.valid.clone()
    keep[count:, ::2] = False

    def ask() -> Tensor:
        return outputs.standardized(runner.predict(features, keep).cpu())

    expected, seconds = _timed(ask, device)
    for path in paths:
        try:
            with numeric_path(path, device.type):
                found, own_seconds = _timed(ask, device)
        except Exception:  # The model's code may assume float32, as a call of numpy() does.
            continue
        if _LEAST_SPEEDUP * own_seconds < seconds and _agrees(found, expected, outputs):
            return path, seconds / max(own_seconds, 1e-9), runner.queries
    return AS_GIVEN, 1.0, runner.queries


def _can_gain(model: ExplainedModel) -> bool:
    """Whether the model is large, runs eagerly in float32, and has no autocast of the user's."""
    modules = modules_below(model.modules)
    if model.dtype != torch.float32 or is_half_precision(model.dtype):
        return False
    if is_quantized(model.modules) or any(map(_is_compiled, modules)):
        return False
    return count_weights(model.modules) >= _FEWEST_WEIGHTS


def _is_compiled(module: nn.Module) -> bool:
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return in_place or is_graph(module) or uncompiled(module) is not module


def _timed(ask: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    """Return the result and the seconds of ``ask``. On a CPU, other jobs' time is not counted."""
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    fastest = math.inf
    for _ in range(_RUNS):
        started = clock()
        result = ask()
        fastest = min(fastest, clock() - started)
    return result, fastest


def _agrees(found: Tensor, expected: Tensor, outputs: OutputSpace) -> bool:
    """Compare the error with the outputs' differences, since an explainer learns from those."""
    if outputs.is_exclusive:
        found, expected = (x - x.mean(dim=1, keepdim=True) for x in (found, expected))
    return bool((found - expected).norm() < _MOST_ERROR * (expected - expected.mean(dim=0)).norm())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators and NumPy's, which some Captum methods use, and restore them."""
    states = generator_states()
    reseed(seed)
    try:
        yield
    finally:
        restore_generators(states)


def reseed(seed: int) -> None:
    """Seed the global generators without restoring them. Call this inside ``seeded``."""
    # ``torch.manual_seed`` would also seed an unused accelerator, whose state is not restored.
    (torch.manual_seed if _accelerators_in_use() else torch.default_generator.manual_seed)(seed)
    np.random.seed(seed % 2**32)


def generator_states() -> list[Any]:
    """Return the states of the global generators, as tensors and plain values."""
    name, keys, *rest = np.random.get_state()
    numpy_state = [name, torch.from_numpy(np.asarray(keys, dtype=np.int64)), *rest]
    device_states = [torch.get_device_module(x).get_rng_state(x) for x in _accelerators_in_use()]
    return [numpy_state, torch.get_rng_state(), *device_states]


def restore_generators(states: list[Any]) -> None:
    """Set the global generators to the states that ``generator_states`` returned."""
    (name, keys, position, has_normal, normal), cpu_state, *device_states = states
    np.random.set_state((name, keys.numpy().astype(np.uint32), position, has_normal, normal))
    torch.set_rng_state(cpu_state)
    for device, state in zip(_accelerators_in_use(), device_states, strict=False):
        torch.get_device_module(device).set_rng_state(state, device)


def random_state() -> str:
    """Return a value that changes whenever a number is drawn from a global generator."""
    return digest(generator_states())


def _accelerators_in_use() -> list[torch.device]:
    """Return the machine's accelerators, unless this process has not used them.

    Reading an unused device's generator would initialize the device. It would also make the
    checkpoints of a fit on the CPU depend on the machine's hardware.
    """
    count = torch.accelerator.device_count()
    accelerator = torch.accelerator.current_accelerator() if count else None
    if accelerator is None:
        return []
    module = torch.get_device_module(accelerator)
    # MPS alone does not say whether it is initialized.
    is_in_use = getattr(module, "is_initialized", None) or module.current_allocated_memory
    return [torch.device(accelerator.type, i) for i in range(count)] if is_in_use() else []
