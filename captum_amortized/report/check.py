"""What an explanation claims about its top features, and whether the model's answers bear it out.

Signed scores claim that removing the fewest top features that can do so changes the prediction, or
that no few features do. A class that is not predicted must lose half of its probability instead.
Outputs are the targets' log-odds or values.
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
# A plain sum of scores is rough, so it should pass the threshold by this share of the way there.
_MARGIN = 0.25
# Where the prediction is expected to hold, the named features have this share of the scores.
_MOST_EVIDENCE = 0.8
# Where a model is saturated, top features may lose this share of its log-odds and still suffice.
_SATURATION = 0.1
# An answer this near to the expected one confirms any claim: in probability, and as a share of the
# expected fall.
_NEAR_PROBABILITY, _NEAR_SHARE = 0.1, 0.25
_ROUNDING = 0.01
# The most counts of features to try. They start one apart, and then lie ever further apart.
_N_COUNTS = 32


class Claim(NamedTuple):
    """What ``N`` explanations claim, on the CPU.

    Attributes:
        targets: The explained classes.
        is_winner: Whether the target is the likeliest of competing classes.
        top: ``(N, d)``, true for the features that are named.
        mass: The sum of their scores' sizes.
        before: The outputs for the whole inputs.
        expected: Those that the explainer expects without the top features; NaN for scores that
            have no unit.
        threshold: The log-odds below which a change is expected; NaN for a plain value.
    """

    outputs: OutputSpace
    targets: Tensor
    is_winner: Tensor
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
        scores, logits, valid, targets = (
            x.cpu() for x in (scored.scores, scored.logits, valid, targets)
        )
        ranked, before = outputs.importance(scores), target_log_odds(outputs, logits, targets)
        is_winner = (
            (logits.argmax(dim=1) == targets) & outputs.is_exclusive & (outputs.against is None)
        )
        others = logits.scatter(1, targets[:, None], -torch.inf)
        # The target's log-odds if its logit equalled the runner-up's.
        tied = others.amax(dim=1) - others.logsumexp(dim=1)
        halved = F.logsigmoid(before) - (2 - before.sigmoid()).log()  # The log-odds of p / 2.
        threshold = tied.where(is_winner, halved.where(before <= 0, 0))
        threshold *= torch.nan if outputs.is_regression else 1
        if k is None:
            value = scored.surrogate or additive_value(scores, before)
            margin = (before - threshold) * (0 if scored.surrogate else _MARGIN)
            top, expected = _fewest(value, ranked, valid, threshold, margin)
        else:
            top, expected = top_features(ranked, valid, count_for(k, valid)), before * torch.nan
        mass = (ranked * top).sum(dim=1)
        return cls(outputs, targets, is_winner, top, mass, before, expected, threshold)

    @property
    def expects_change(self) -> Tensor:
        """Whether the prediction is claimed to change without the top features."""
        return self.expected < self.threshold

    def is_confirmed(self, answers: Tensor) -> Tensor:
        """Judge the claims by the logits that ``without_and_with`` gives.

        Where no change is claimed, the removal of any features might leave the prediction as it is.
        So the top features must also matter: their effect is within a factor of two of the expected
        one, or alone they keep nearly all of the prediction, or more than all the others do.
        """
        outputs, before, expected = self.outputs, self.before, self.expected
        removed, kept = (target_log_odds(outputs, x, self.targets) for x in answers)
        without, alone = outputs.importance(before - removed), outputs.importance(before - kept)
        size = self.mass if outputs.ranks_by_magnitude else before - expected
        error = (removed - expected).abs()
        is_as_expected, outweighs = error < size.maximum(without) / 2, alone < without
        if outputs.is_regression:
            holds = outweighs.where(expected.isnan(), is_as_expected)
        else:
            outweighs |= (alone < _SATURATION * before) & ~expected.isnan()
            has_lost = answers[0].argmax(dim=1) != self.targets
            has_changed = has_lost.where(self.is_winner, removed < self.threshold)
            holds = has_changed.where(
                self.expects_change, (is_as_expected | outweighs) & ~has_changed
            )
            holds = (has_changed | outweighs).where(expected.isnan(), holds)
            gap = (removed.sigmoid() - expected.sigmoid()).abs()
            holds |= (gap < _NEAR_PROBABILITY) & (error < _NEAR_SHARE * size)
        # If no feature is said to count, the empty input must do as well as the whole.
        return holds.where(self.top.any(dim=1), alone <= _ROUNDING * (1 + before.abs()))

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
    return runner.predict(features, keep, rows).cpu().reshape(2, len(top), -1)


def additive_value(scores: Tensor, before: Tensor) -> ValueFunction:
    """Return the value function in which each removed feature takes its score from the output."""
    return lambda keep: before[:, None] - ((~keep).to(scores) @ scores[..., None])[..., 0]


def _fewest(
    value: ValueFunction, ranked: Tensor, valid: Tensor, threshold: Tensor, margin: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the features to name, and the outputs that are expected without them."""
    helping = ranked.clamp(min=0) * valid
    most = (_FEW * valid.sum(dim=1)).ceil().minimum((helping > 0).sum(dim=1))[:, None]
    steps = torch.arange(1, min(_N_COUNTS, int(most.max().clamp(min=1))) + 1)
    counts = (most * (steps / _N_COUNTS) ** 2).ceil().maximum(steps).minimum(most)
    tops = top_features(helping[:, None], valid[:, None], counts)
    expected = value(valid[:, None] & ~tops)
    aim = (threshold - margin).maximum(expected.amin(dim=1))
    changes = (expected <= aim[:, None]) & (expected < threshold[:, None])
    held = (helping[:, None] * tops).sum(dim=2)
    suffices = (held >= _MOST_EVIDENCE * helping.sum(dim=1, keepdim=True)) | (counts == most)
    first = changes.where(changes.any(dim=1, keepdim=True), suffices).byte().argmax(dim=1)
    chosen = torch.arange(len(first)), first
    return tops[chosen], expected[chosen]
