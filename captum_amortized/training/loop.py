"""The training loop, with rounds of queries, early stopping and snapshots.

A fit is determined by its seed, so it resumes by starting again: the model's answers come from the
query log, and each stage of training jumps to its latest snapshot.
"""

import copy
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized import __version__
from captum_amortized.core.batch import Batch
from captum_amortized.core.runner import release_freed_memory
from captum_amortized.core.scope import QueryLog, path_digest
from captum_amortized.distributed import ProcessGroup
from captum_amortized.files.access import replace_files
from captum_amortized.files.packing import pack, unpack
from captum_amortized.training.cache import QueryCache
from captum_amortized.training.plan import FitConfig, generator_states, restore_generators
from captum_amortized.training.recipe import Phase, Recipe

_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 100

_WARM_UP_SHARE = 0.03
_WEIGHT_DECAY = 0.05
_GRADIENT_NORM = 1.0

# The training time between snapshots, as a multiple of the time that writing one takes.
_WORK_PER_SNAPSHOT = 20


def train(
    networks: nn.ModuleDict,
    recipe: Recipe,
    cache: QueryCache,
    config: FitConfig,
    *,
    query_rounds: Sequence[Callable[[], None]],
    validate: Callable[[], float],
    max_checks: int,
    default_steps: int,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Train ``networks``, and leave them in evaluation mode with the weights that validated best.

    This also holds after an error. If no validation has run by then, the last finite weights stay.

    Args:
        networks: What the recipe's phases train.
        recipe: The method's description.
        cache: The training examples.
        config: The user's settings.
        query_rounds: Calls that add masks to the cache, spread over the first half of training.
        validate: Returns the validation loss of the current weights, equal in every process.
        max_checks: The most calls of ``validate``.
        default_steps: How many updates to aim at, if the user has set no number of epochs.
        on_progress: Called at the end, even after an error, if the final weights are trained ones.
    """
    n_batches = max(config.processes.gather(len(cache.plan_batches(config.batch_size))))
    default_epochs = min(max(math.ceil(default_steps / n_batches), _FEWEST_EPOCHS), _MOST_EPOCHS)
    if any(phase.lagging for phase in recipe.phases):
        default_epochs += default_epochs // 2
    epochs = config.epochs or default_epochs
    starts = (sum(phase.span) / 2 if phase.lagging else phase.span[0] for phase in recipe.phases)
    skipped = int(epochs * max(starts))
    checked = {
        skipped + ((epochs - skipped) * i - 1) // max_checks for i in range(1, max_checks + 1)
    }
    training = _Training(networks, recipe, cache, config, query_rounds, epochs)
    training.start_clock(n_batches, is_last_stage=recipe.then is None)
    try:
        training.run(validate, checked)
    finally:
        if training.keep_best():
            on_progress()


@dataclass
class _Progress:
    """The state of training. Before the first validation, the latest finite weights are the best.

    The fields' names are part of the checkpoint format. ``setbacks`` counts the validations since
    the last improvement.
    """

    best_weights: dict[str, Tensor]
    best_loss: float = math.inf
    setbacks: int = 0
    n_epochs: int = 0
    n_rounds: int = 0
    is_over: bool = False


class _Training:
    def __init__(
        self,
        networks: nn.ModuleDict,
        recipe: Recipe,
        cache: QueryCache,
        config: FitConfig,
        query_rounds: Sequence[Callable[[], None]],
        epochs: int,
    ) -> None:
        self._networks, self._cache, self._config = networks, cache, config
        self._rounds, self._epochs, self._processes = query_rounds, epochs, config.processes
        rate = config.learning_rate or recipe.learning_rate
        self._updaters = [
            Updater(phase, networks, rate, self._processes) for phase in recipe.phases
        ]
        self._processes.average(_running_values(networks))
        self._progress = _Progress(self._copy_of_weights())
        self._saw_nan: Tensor | bool | None = None  # None before the first update.
        self._snapshots = snapshots(
            cache.runner.scope.log,
            self._processes,
            (epochs, config.batch_size, rate, len(query_rounds), self._processes.size),
            (cache.examples, self._progress.best_weights, generator_states()),
        )
        if self._snapshots and (latest := self._snapshots.latest()):
            self._restore(latest)

    def start_clock(self, n_batches: int, *, is_last_stage: bool) -> None:
        """Tell the clock what is left of this stage, which a snapshot may have shortened."""
        clock, n_epochs = self._config.clock, self._epochs - self._progress.n_epochs
        clock.expect_steps(max(n_epochs, 1) * n_batches, is_last_stage=is_last_stage)
        if not self._has_rounds_left():
            clock.expect_queries(0)

    def run(self, validate: Callable[[], float], checked: set[int]) -> None:
        """Train until the last epoch, or until several ``checked`` epochs bring no improvement."""
        progress, patience = self._progress, max(len(checked) // 2, 3)
        clock = self._config.clock
        while not progress.is_over:
            has_updated = self._run_epoch()
            if has_updated and progress.best_loss == math.inf:
                progress.best_weights = self._copy_of_weights()
            progress.n_epochs += 1
            is_last = progress.n_epochs == self._epochs
            if progress.n_epochs - 1 in checked and (
                is_last or (has_updated and not clock.is_overdue())
            ):
                self._record_validation(validate())
            progress.is_over = is_last or progress.setbacks >= patience
            if self._snapshots:
                self._snapshots.save(progress.n_epochs, self._state, is_last=progress.is_over)

    def keep_best(self) -> bool:
        """Load the best weights, and return whether they have had any training."""
        self._networks.eval().zero_grad()
        if self._progress.best_loss == math.inf and self._saw_nan is not None and self._is_finite():
            return True
        self._networks.load_state_dict(self._progress.best_weights)
        return self._progress.n_epochs > 0

    def _run_epoch(self) -> bool:
        """Return whether any update was made. With ``max_seconds``, all may be left out."""
        has_updated = False
        progress, spacing = self._progress, 1 / (2 * len(self._rounds) + 2)
        batches = self._cache.plan_batches(self._config.batch_size, shuffle=True)
        # A process with fewer batches than another repeats some, to keep in step.
        n_steps = max(self._processes.gather(len(batches)))
        for i, rows in enumerate(islice(cycle(batches), n_steps)):
            share = (progress.n_epochs + (i + 0.5) / n_steps) / self._epochs
            while self._has_rounds_left() and spacing * (progress.n_rounds + 1) <= share:
                self._networks.eval()
                self._rounds[progress.n_rounds]()
                progress.n_rounds += 1
            if not self._config.clock.take_step():
                continue
            batch, has_updated = self._cache.batch(rows), True
            batch.progress = share
            for updater in self._updaters:
                was_nan = updater.step(batch)
                self._saw_nan = was_nan if self._saw_nan is None else self._saw_nan | was_nan
        self._networks.eval()
        if not has_updated:
            return False
        release_freed_memory()
        self._processes.average(_running_values(self._networks))
        if not all(self._processes.gather(self._is_finite())):
            raise FloatingPointError(
                f"The loss became NaN in epoch {progress.n_epochs + 1}. Try a lower learning_rate."
            )
        return True

    def _record_validation(self, loss: float) -> None:
        progress = self._progress
        if loss < progress.best_loss:
            progress.best_weights = self._copy_of_weights()
            progress.best_loss, progress.setbacks = loss, 0
        elif not any(self._processes.gather(self._has_rounds_left())):
            progress.setbacks += 1

    def _has_rounds_left(self) -> bool:
        return self._progress.n_rounds < len(self._rounds)

    def _is_finite(self) -> bool:
        finite = torch.stack([p.isfinite().all() for p in self._networks.parameters()])
        return bool(finite.all()) and not self._saw_nan

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self._networks.state_dict())

    def _state(self) -> dict[str, Any]:
        return {
            "progress": vars(self._progress),
            "weights": self._networks.state_dict(),
            "moments": [updater.moments() for updater in self._updaters],
            "queries": self._cache.later_queries(),
            "generators": generator_states(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._progress = _Progress(**state["progress"])
        self._networks.load_state_dict(state["weights"])
        for updater, moments in zip(self._updaters, state["moments"], strict=True):
            updater.restore(moments)
        self._cache.restore(*state["queries"])
        restore_generators(state["generators"])


def _running_values(networks: nn.ModuleDict) -> list[Tensor]:
    """Return the buffers that training may change, such as batch normalization's means."""
    saved = networks.state_dict().keys()
    return [x for name, x in networks.named_buffers() if name in saved and x.is_floating_point()]


def _rate(progress: float) -> float:
    """Return the share of the peak rate: a short linear warm-up, then cosine decay."""
    return min(progress / _WARM_UP_SHARE, (1 + math.cos(math.pi * progress)) / 2)


def _lagging_rate(progress: float) -> float:
    """Return the share of the peak rate: a slow rise over the first half, then cosine decay."""
    return (2 * progress) ** 4 if progress < 0.5 else math.sin(math.pi * progress) ** 2


def _trainable(networks: nn.ModuleDict, names: Iterable[str]) -> list[nn.Parameter]:
    trained = nn.ModuleList(map(networks.get_submodule, names))
    return [p for p in trained.parameters() if p.requires_grad]


class Updater:
    """One phase with its optimizer."""

    def __init__(
        self, phase: Phase, networks: nn.ModuleDict, peak_rate: float, processes: ProcessGroup
    ) -> None:
        if unknown := set(phase.trains) - set(dict(networks.named_modules())):
            raise ValueError(
                f"A phase trains {sorted(unknown)}; the networks are {list(networks)}."
            )
        self._phase, self._networks, self._peak_rate = phase, networks, peak_rate
        self._processes = processes
        self._learning = {name.partition(".")[0] for name in phase.trains}
        self._parameters = _trainable(networks, phase.trains)
        leading = _trainable(networks, (x for x in phase.trains if x not in phase.lagging))
        known = set(leading)  # Weights that a lagging network shares with another do not lag.
        rates = {_rate: leading, _lagging_rate: [p for p in self._parameters if p not in known]}
        groups: list[dict[str, Any]] = [{"params": x, "share": f} for f, x in rates.items() if x]
        self._optimizer = torch.optim.AdamW(
            groups, peak_rate, weight_decay=_WEIGHT_DECAY, fused=True
        )

    def step(self, batch: Batch) -> Tensor | bool:
        """Update once if the phase is active, and return whether the loss was NaN."""
        start, stop = self._phase.span
        if not start <= batch.progress < stop:
            return False
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak_rate * group["share"](
                (batch.progress - start) / (stop - start)
            )
            if group["share"] is _lagging_rate:
                group["lr"] *= self._phase.lagging_peak
        for name, network in self._networks.items():
            if network.training != (name in self._learning):
                network.train(not network.training)
        loss = self._phase.loss(batch)
        loss.backward(inputs=self._parameters)
        self._processes.average_gradients(self._parameters)
        nn.utils.clip_grad_norm_(self._parameters, _GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.isnan()

    def moments(self) -> dict[int, dict[str, Tensor]]:
        """Return the optimizer's running moments, for a snapshot."""
        state: dict[int, dict[str, Tensor]] = self._optimizer.state_dict()["state"]
        return state

    def restore(self, moments: dict[int, dict[str, Tensor]]) -> None:
        """Restore what ``moments`` returned."""
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})


def open_log(folder: str | PathLike[str] | None, processes: ProcessGroup) -> QueryLog:
    """Open this process's log in a ``checkpoint_dir``, or without one a log that has no file."""
    if folder is None:
        return QueryLog(None)
    if not isinstance(folder, str | PathLike):
        raise TypeError(f"checkpoint_dir must be a folder's path; got {folder!r:.60}.")
    with processes.sharing_errors():
        Path(folder).mkdir(parents=True, exist_ok=True)
        return QueryLog(Path(folder, f"answers-{processes.rank}.sqlite"))


def snapshots(log: QueryLog | None, processes: ProcessGroup, *start: object) -> "Snapshots | None":
    """Return the snapshots of the stage that starts from these weights, data and settings."""
    if log is None or log.path is None:
        return None
    name = path_digest(__version__, log.method, start)[:16]
    return Snapshots(log.path.parent, f"training-{name}-{processes.rank}", processes)


class Snapshots:
    """The saved states of one stage of training. Only the latest epoch's is kept."""

    def __init__(self, folder: Path, stem: str, processes: ProcessGroup) -> None:
        self._folder, self._stem, self._processes = folder, stem, processes
        self._due = 0.0

    def latest(self) -> Any:
        """Return the latest snapshot that every process has, or ``None``."""
        with self._processes.sharing_errors():
            shared = set.intersection(*self._processes.gather(self._epochs()))
            path = self._path(max(shared)) if shared else None
            return path and unpack(path.read_bytes(), path)

    def save(self, epoch: int, state: Callable[[], object], *, is_last: bool) -> None:
        """Write a snapshot if this epoch is the last, or if enough time has passed."""
        started = time.perf_counter()
        if not self._processes.broadcast(is_last or started >= self._due):
            return
        with self._processes.sharing_errors():  # No process deletes until all have written.
            replace_files({self._path(epoch): pack(state())}, private=True)
        for other in self._epochs() - {epoch}:
            self._path(other).unlink()
        self._due = started + (1 + _WORK_PER_SNAPSHOT) * (time.perf_counter() - started)

    def _path(self, epoch: int) -> Path:
        return self._folder / f"{self._stem}-{epoch}.state"

    def _epochs(self) -> set[int]:
        names = (
            re.fullmatch(rf"{self._stem}-(\d+)\.state", x.name) for x in self._folder.iterdir()
        )
        return {int(found[1]) for found in names if found}
