"""Why one class and not another: scores for the log-odds of the target against one rival.

A method estimates each class's log-odds ``x`` against all the others. That class's log-probability
is ``logsigmoid(x)``, and the contrast is the difference of two of those.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.arguments import listed_targets, resolve_target
from captum_amortized.core.batch import Batch, SurrogatePart, ValueFunction
from captum_amortized.core.outputs import OutputSpace


def check_contrast(target: object, against: object, outputs: OutputSpace) -> None:
    """Raise unless the model has competing classes, and ``against`` is not simply the target."""
    if not outputs.is_exclusive:
        raise ValueError(f"against needs competing classes; the model gives {outputs.describe()}.")
    if target is None or not (listed_targets(target) is listed_targets(against) is None):
        return
    if resolve_target(target, 1, outputs) == resolve_target(against, 1, outputs, "against"):
        raise ValueError(f"target and against are the same class, {target!r}.")


def contrasted_scores(score: Callable[[Batch], Tensor], against: int, batch: Batch) -> Tensor:
    """Weigh each class's scores by 1 - p, the slope of its log-probability in its log-odds."""
    slopes = (-batch.runner.outputs.log_odds(batch.outputs)).sigmoid()
    own, rival = (slopes.gather(1, x.targets[:, None]) * score(x) for x in _both(batch, against))
    return own - rival


def contrasted_surrogate(
    surrogate: Callable[[Batch], ValueFunction], against: int, batch: Batch, rows: Tensor
) -> SurrogatePart:
    """Return the value function of the contrast, which is exact for the whole input."""
    own, rival = (SurrogatePart.anchored(surrogate(x), x, rows) for x in _both(batch, against))
    return replace(own, value=lambda x: F.logsigmoid(own.value(x)) - F.logsigmoid(rival.value(x)))


def _both(batch: Batch, against: int) -> Iterator[Batch]:
    """Yield the batch and then its rival, which shares all that has been computed by then."""
    yield batch
    yield batch.for_classes(torch.full_like(batch.targets, against))
