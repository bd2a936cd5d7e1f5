"""The loop: phases on every batch, masks in rounds, and the best weights kept."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from captum_amortized.models.batch import Batch
from captum_amortized.models.memory import release_freed_memory
from captum_amortized.team import Team
from captum_amortized.training.cache import QueryCache
from captum_amortized.training.recipe import Phase, Recipe

_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 100
_WARM_UP_SHARE = 0.03
_WEIGHT_DECAY = 0.05
_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Schedule:
    """The user's say in training. ``None`` leaves the choice to the loop or the recipe."""

    epochs: int | None
    batch_size: int
    learning_rate: float | None
    show_progress: bool
    team: Team = field(default_factory=Team)


def batch_share(batch_size: int, team: Team) -> int:
    """One process's examples per update. Batch normalisation needs two."""
    return max(batch_size // team.size, min(batch_size, 2))


def _rate(progress: float) -> float:
    """The share of the peak rate: a brief rise, and a fall along a cosine."""
    return min(progress / _WARM_UP_SHARE, (1 + math.cos(math.pi * progress)) / 2)


def _lagging_rate(progress: float) -> float:
    """A rise that takes half of the time and starts very slowly, and the same fall."""
    return (2 * progress) ** 4 if progress < 0.5 else math.sin(math.pi * progress) ** 2


def _trainable(networks: nn.ModuleDict, names: Iterable[str]) -> list[nn.Parameter]:
    trained = nn.ModuleList(map(networks.get_submodule, names))
    return [p for p in trained.parameters() if p.requires_grad]


def _running_values(networks: nn.ModuleDict) -> list[torch.Tensor]:
    """The buffers that training may change, as batch normalisation does its means."""
    saved = networks.state_dict().keys()
    return [x for name, x in networks.named_buffers() if name in saved and x.is_floating_point()]


class _Updater:
    """One phase with its optimiser."""

    def __init__(self, phase: Phase, networks: nn.ModuleDict, peak_rate: float, team: Team) -> None:
        if unknown := set(phase.trains) - set(dict(networks.named_modules())):
            raise ValueError(
                f"A phase trains {sorted(unknown)}; the networks are {list(networks)}."
            )
        self._phase, self._networks, self._peak_rate = phase, networks, peak_rate
        self._team = team
        self._learning = {name.partition(".")[0] for name in phase.trains}
        self._parameters = _trainable(networks, phase.trains)
        leading = _trainable(networks, (x for x in phase.trains if x not in phase.lagging))
        known = set(leading)  # What a lagging network shares with another does not lag.
        rates = {_rate: leading, _lagging_rate: [p for p in self._parameters if p not in known]}
        groups: list[dict[str, Any]] = [{"params": x, "share": f} for f, x in rates.items() if x]
        self._optimizer = torch.optim.AdamW(
            groups, peak_rate, weight_decay=_WEIGHT_DECAY, fused=True
        )

    def step(self, batch: Batch) -> None:
        """Update once. Outside the phase's span, do nothing."""
        start, stop = self._phase.span
        if not start <= batch.progress < stop:
            return
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak_rate * group["share"](
                (batch.progress - start) / (stop - start)
            )
        for name, network in self._networks.items():
            if network.training != (name in self._learning):
                network.train(not network.training)
        self._phase.loss(batch).backward(inputs=self._parameters)
        self._team.average_gradients(self._parameters)
        nn.utils.clip_grad_norm_(self._parameters, _GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()


def train(
    networks: nn.ModuleDict,
    recipe: Recipe,
    cache: QueryCache,
    schedule: Schedule,
    *,
    query_rounds: Sequence[Callable[[], None]],
    validate: Callable[[], float],
    max_checks: int,
    default_steps: int,
) -> None:
    """Train ``networks``, and leave them in evaluation mode with the weights that validated best.

    Args:
        networks: What the recipe's phases train.
        recipe: The method's description.
        cache: The training examples.
        schedule: The user's settings.
        query_rounds: Calls that add masks to the cache, spread over the first half of training.
        validate: The held-out loss of the current weights, which is the same in every process.
        max_checks: How often at most to call ``validate``.
        default_steps: How many updates to aim at, if the user has set no number of epochs.
    """
    team = schedule.team
    n_batches = max(team.gather(len(cache.plan_batches(schedule.batch_size))))
    default_epochs = min(max(math.ceil(default_steps / n_batches), _FEWEST_EPOCHS), _MOST_EPOCHS)
    if any(phase.lagging for phase in recipe.phases):
        default_epochs += default_epochs // 2
    epochs = schedule.epochs or default_epochs
    rate = schedule.learning_rate or recipe.learning_rate
    updaters = [_Updater(phase, networks, rate, team) for phase in recipe.phases]
    spacing = 1 / (2 * len(query_rounds) + 2)
    rounds = [(spacing * i, call) for i, call in enumerate(query_rounds, start=1)]
    starts = (sum(phase.span) / 2 if phase.lagging else phase.span[0] for phase in recipe.phases)
    skipped = int(epochs * max(starts))
    checked = {
        skipped + ((epochs - skipped) * i - 1) // max_checks for i in range(1, max_checks + 1)
    }
    patience = max(len(checked) // 2, 3)

    best_loss, best_weights, setbacks = math.inf, None, 0
    team.average(_running_values(networks))
    layout = "{l_bar}{bar}| {n:.1f}/{total} epochs [{elapsed}<{remaining}{postfix}]"
    with tqdm(
        desc="Training", total=epochs, bar_format=layout, disable=not schedule.show_progress
    ) as bar:
        for epoch in range(epochs):
            batches = cache.plan_batches(schedule.batch_size, shuffle=True)
            # A process with fewer batches than another repeats some, to keep in step.
            n_steps = max(team.gather(len(batches)))
            for i, rows in enumerate(islice(cycle(batches), n_steps)):
                done = epoch + (i + 0.5) / n_steps
                while rounds and rounds[0][0] <= done / epochs:
                    networks.eval()
                    rounds.pop(0)[1]()
                batch = cache.batch(rows)
                batch.progress = done / epochs
                for updater in updaters:
                    updater.step(batch)
                bar.update(done - bar.n)
            networks.eval()
            release_freed_memory()
            team.average(_running_values(networks))
            if not torch.stack([p.isfinite().all() for p in networks.parameters()]).all():
                raise FloatingPointError(
                    f"The loss became NaN in epoch {epoch + 1}. Try a lower learning_rate."
                )
            if epoch not in checked:
                continue
            loss = validate()
            bar.set_postfix_str(f"held-out loss {loss:.3g}", refresh=False)
            if loss < best_loss:
                best_loss, best_weights, setbacks = loss, copy.deepcopy(networks.state_dict()), 0
            elif not any(team.gather(bool(rounds))) and (setbacks := setbacks + 1) >= patience:
                break
        bar.update(epochs - bar.n)
    if best_weights is not None:
        networks.load_state_dict(best_weights)
