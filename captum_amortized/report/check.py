"""What an explanation claims about its top features, and whether the model's answers bear it out.

Signed scores claim that removing the fewest top features that can do so changes the prediction, or
that no few features do. A prediction has changed once the explained class is below 50% or, if it
was there already, below half of its probability. Outputs are the targets' log-odds or values.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.batch import Scored, ValueFunction
from captum_amortized.core.features import Features, count_for, top_features, top_share
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import QueryRunner

#: The queries of one check: without the top features, and with them alone.
CHECK_QUERIES = 2

# No more than this share of an input's features is "few".
_FEW = 0.5
# Where the prediction is expected to hold, the named features have this share of the scores.
_MOST_EVIDENCE = 0.5
# An output this near to the expected one, as a share of the expected fall, confirms any claim.
_TOLERANCE = 0.25
# Every count of features up to this one is tried. Larger ones lie ever further apart.
_N_COUNTS = 32


class Claim(NamedTuple):
    """What ``N`` explanations claim, on the CPU.

    Attributes:
        top: ``(N, d)``, true for the features that are named.
        mass: The sum of their scores' sizes.
        before: The outputs for the whole inputs.
        expected: Those that the explainer expects without the top features; NaN for scores that
            have no unit.
        threshold: The log-odds below which a prediction has changed; NaN for a plain value.
    """

    outputs: OutputSpace
    top: Tensor
    mass: Tensor
    before: Tensor
    expected: Tensor
    threshold: Tensor

    @classmethod
    def of(
        cls,
        outputs: OutputSpace,
        scored: Scored,
        valid: Tensor,
        targets: Tensor,
        k: int | float | None,
    ) -> "Claim":
        """Return the claims of signed scores or, given its ``k``, those of a selector."""
        assert scored.logits is not None
        scores, valid = scored.scores.cpu(), valid.cpu()
        ranked, before = (
            outputs.importance(scores),
            target_log_odds(outputs, scored.logits, targets),
        )
        halved = F.logsigmoid(before) - (2 - before.sigmoid()).log()  # The log-odds of p / 2.
        threshold = halved.where(before <= 0, 0) * (torch.nan if outputs.is_regression else 1)
        if k is None:
            value = scored.surrogate or additive_value(scores, before)
            top, expected = _fewest(value, ranked, valid, threshold)
        else:
            top, expected = top_features(ranked, valid, count_for(k, valid)), before * torch.nan
        return cls(outputs, top, (ranked * top).sum(dim=1), before, expected, threshold)

    @property
    def expects_change(self) -> Tensor:
        """Whether the prediction is claimed to change without the top features."""
        return self.expected < self.threshold

    def is_confirmed(self, removed: Tensor, kept: Tensor) -> Tensor:
        """Judge the claims by the model's outputs without the top features, and with those alone.

        An output near the expected one passes, on whichever side of the threshold it lies. Where
        no change is claimed, the removal of any features might leave the prediction as it is. So
        the top features must also matter: they have half of their expected effect, or alone they
        stay nearer to the prediction than all the others do.
        """
        importance, before = self.outputs.importance, self.before
        size = self.mass if self.outputs.ranks_by_magnitude else before - self.expected
        matter = importance(removed - self.expected) < size / 2
        matter |= importance(before - kept) < importance(before - removed)
        has_changed = removed < self.threshold
        holds = torch.where(self.expected.isnan(), matter | has_changed, matter & ~has_changed)
        is_near = (removed - self.expected).abs() < _TOLERANCE * size
        return has_changed.where(self.expects_change, holds) | is_near

    def predictors(self, scores: Tensor, valid: Tensor) -> Tensor:
        """Return ``(N, F)`` numbers that foretell the verdicts, and that need no query."""
        scale = self.before.new_tensor(self.outputs.scales).mean()
        margin, change = (self.expected - self.threshold).nan_to_num(), self.expects_change
        fall = self.outputs.importance(self.before - self.expected).nan_to_num() / scale
        share = top_share(self.outputs.importance(scores.cpu()), self.top)
        counts = (x.cpu().sum(dim=1) for x in (valid, self.top))
        expectations = change, margin * change, margin * ~change, fall, share
        return torch.column_stack([self.before / scale, *counts, *expectations]).asinh()


def target_log_odds(outputs: OutputSpace, logits: Tensor, targets: Tensor) -> Tensor:
    """Return the ``(N,)`` log-odds of the targets, or their values, on the CPU."""
    return outputs.log_odds(logits.cpu()).gather(1, targets.cpu()[:, None])[:, 0]


def without_and_with(runner: QueryRunner, features: Features, top: Tensor) -> Tensor:
    """Return the model's ``(2, N, C)`` logits without the top features, and with them alone."""
    keep, rows = torch.cat([~top, top]).to(features.device), torch.arange(len(top)).repeat(2)
    return runner.predict(features, keep, rows).cpu().unflatten(0, (2, -1))


def additive_value(scores: Tensor, before: Tensor) -> ValueFunction:
    """Return the value function in which each removed feature takes its score from the output."""
    return lambda keep: before[:, None] - ((~keep).to(scores) @ scores[..., None])[..., 0]


def _fewest(
    value: ValueFunction, ranked: Tensor, valid: Tensor, threshold: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the features to name, and the outputs that are expected without them."""
    helping = ranked.clamp(min=0) * valid
    most = (_FEW * valid.sum(dim=1)).ceil().minimum((helping > 0).sum(dim=1))[:, None]
    steps = torch.arange(1, min(_N_COUNTS, int(most.max().clamp(min=1))) + 1)
    counts = (most * (steps / _N_COUNTS) ** 2).ceil().maximum(steps).minimum(most)
    places = helping.masked_fill(~valid, -1).argsort(dim=1, descending=True, stable=True).argsort()
    tops = places[:, None] < counts[..., None]
    expected = value(valid[:, None] & ~tops)
    changes = expected < threshold[:, None]
    held = (helping[:, None] * tops).sum(dim=2)
    suffices = (held >= _MOST_EVIDENCE * helping.sum(dim=1, keepdim=True)) | (counts == most)
    first = changes.where(changes.any(dim=1, keepdim=True), suffices).byte().argmax(dim=1)
    chosen = torch.arange(len(first)), first
    return tops[chosen], expected[chosen]
