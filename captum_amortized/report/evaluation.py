"""Measuring an explainer's rankings on the explained model, against random rankings."""

import time
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import Features, is_id_sequence, top_features
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import QueryRunner
from captum_amortized.distributed import ProcessGroup
from captum_amortized.metrics.removal import Experiment, Outcome
from captum_amortized.report.check import target_log_odds
from captum_amortized.report.probe import SMALLEST_GAIN, MaskProbeResult, is_clear_gain, probe_masks
from captum_amortized.report.report import Quality, Report

#: One prediction, one query for the empty input or the word list, and two each (keeping and
#: removing the top features) for the explainer's ranking and a random one.
QUERIES_PER_TEST_EXAMPLE = 6

_FEWEST_PER_CLASS = 5
_FEWEST_FOR_COLLAPSE = 10
_FEWEST_FOR_PROBE = _FEWEST_FOR_CORRELATION = 20
_COLLAPSED_SHARE = 0.95

_SMOOTHING = 3
_PRIME = 2**31 - 1


@dataclass(frozen=True)
class TopKResult:
    """The model's outputs for each example with only its top features, and without them."""

    valid: Tensor
    top: Tensor
    kept: Outcome
    removed: Outcome

    def pooled(self, processes: ProcessGroup) -> "TopKResult":
        """Return the results of all processes together, on the CPU."""
        kept, removed = self.kept, self.removed
        width = max(processes.gather(self.top.shape[1]))
        masks = (F.pad(x, (0, width - x.shape[1])) for x in (self.valid, self.top))
        own = [x.cpu() for x in (*masks, kept.before, kept.targets, kept.after, removed.after)]
        valid, top, before, targets, *after = map(
            torch.cat, zip(*processes.gather(own), strict=True)
        )
        return TopKResult(valid, top, *(Outcome(kept.outputs, before, x, targets) for x in after))

    def faithfulness(self) -> Tensor:
        """Return comprehensiveness minus sufficiency for each example. Higher is better."""
        return self.removed.drop() - self.kept.drop()

    def correlation(self, scores: Tensor, classes: Tensor, processes: ProcessGroup) -> float | None:
        """Return how the removed features' summed scores correlate with the classes' real falls."""
        outputs, answers = self.removed.outputs, (self.removed.before, self.removed.after)
        before, after = (target_log_odds(outputs, x, classes) for x in answers)
        own = torch.stack([(scores * self.top).sum(dim=1).cpu(), before - after])
        pairs = torch.cat(processes.gather(own), dim=1)
        is_known = pairs.shape[1] >= _FEWEST_FOR_CORRELATION and pairs.std(dim=1).all()
        return float(pairs.corrcoef()[0, 1]) if is_known else None

    def quality(self, rows: Tensor) -> Quality:
        """Return the mean metrics over the examples marked in ``rows``."""
        regression = self.kept.outputs.is_regression
        return Quality(
            n_examples=int(rows.sum()),
            post_hoc_accuracy=None if regression else float(self.kept.agreement()[rows].mean()),
            sufficiency=float(self.kept.drop()[rows].mean()),
            comprehensiveness=float(self.removed.drop()[rows].mean()),
        )


def evaluate_top_k(
    runner: QueryRunner,
    features: Features,
    logits: Tensor,
    scores: Tensor,
    k: int | float,
    targets: Tensor | None = None,
) -> TopKResult:
    """Keep and then remove each example's top ``k`` features. Regression ranks by magnitude."""
    targets = runner.outputs.leading(logits) if targets is None else targets.to(logits.device)
    experiment = Experiment(runner, features, runner.outputs.importance(scores), logits, targets)
    kept, removed = (experiment.outcome(k, keep_top=x) for x in (True, False))
    return TopKResult(features.valid, experiment.top(k), kept, removed)


def evaluate(
    method: str,
    runner: QueryRunner,
    features: Features,
    logits: Tensor,
    scores: Tensor,
    k: int | float,
    processes: ProcessGroup,
    targets: Tensor | None = None,
    *,
    is_through_model: bool = False,
) -> tuple[Report, TopKResult]:
    """Return a report of the scores' quality, and this process's answers for a random ranking."""
    noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(0)).to(scores)
    started = time.perf_counter()
    ours, control = (
        evaluate_top_k(runner, features, logits, x, k, targets) for x in (scores, noise)
    )
    seconds = time.perf_counter() - started
    ours, random = ours.pooled(processes), control.pooled(processes)

    def quality(rows: Tensor) -> Quality:
        return replace(ours.quality(rows), random=random.quality(rows))

    targets, labels = ours.kept.targets, runner.outputs.labels
    counts = targets.bincount(minlength=len(labels)).tolist()
    probe = None
    if len(targets) >= _FEWEST_FOR_PROBE and not runner.outputs.is_regression:
        probe = probe_masks(ours.top, ours.valid, targets)
    warnings = (
        _random_ranking_warning(ours, random),
        _encoded_class_warning(probe, ours, random, is_through_model),
        _collapse_warning(ours.top, ours.valid),
    )
    report = Report(
        **vars(quality(torch.ones_like(targets, dtype=torch.bool))),
        method=method,
        output=runner.outputs.describe(),
        k=k,
        per_class={labels[c]: quality(targets == c) for c, count in enumerate(counts) if count},
        rare_classes=tuple(
            labels[c] for c, count in enumerate(counts) if count < _FEWEST_PER_CLASS and labels[1:]
        ),
        warnings=tuple(filter(None, warnings)),
        mask_accuracy=None if probe is None else probe.accuracy,
        majority=None if probe is None else probe.majority,
        seconds_per_query=seconds / (4 * len(features)),
    )
    return report, control


def _random_ranking_warning(ours: TopKResult, random: TopKResult) -> str | None:
    gains = ours.faithfulness() - random.faithfulness()
    if is_clear_gain(gains, 0.95):
        return None
    return (
        f"The explainer does not clearly beat a random ranking on the {len(gains)} evaluation "
        "inputs. Try more inputs, a larger max_queries, coarser features, or another method."
    )


def _encoded_class_warning(
    probe: MaskProbeResult | None, ours: TopKResult, random: TopKResult, is_through_model: bool
) -> str | None:
    """Return a warning if the selected positions alone reveal the class.

    There is no warning if keeping or removing those features shows that the model really uses them.
    That shows nothing for a selector that was trained to pass those very tests.
    """
    if probe is None or not probe.is_flagged:
        return None
    if is_through_model:
        return (
            f"The selected positions alone predict the class for {probe.accuracy:.0%} of the "
            "inputs. Trained through the model, the explainer may draw each class with its mask "
            "instead of finding an input's own evidence. Compare it with FastAblation."
        )
    keeping_confirms = probe.accuracy - ours.kept.agreement().mean() <= SMALLEST_GAIN
    removing_confirms = ours.removed.agreement().mean() < random.removed.agreement().mean() / 2
    if keeping_confirms or removing_confirms:
        return None
    return (
        "The selected positions alone predict the class better than the model does from the "
        "selected features, so the explainer may be encoding the class in its choice of positions. "
        "Try debias='pretraining' if the method has it, or an additive method such as FastSHAP."
    )


def _collapse_warning(top: Tensor, valid: Tensor) -> str | None:
    """Return a warning if one fixed ranking of positions gives nearly every selection."""
    had_choice = (top != valid).any(dim=1)
    top, valid = top[had_choice], valid[had_choice]
    if len(top) < _FEWEST_FOR_COLLAPSE:
        return None
    selection_rates = (top.sum(dim=0) / valid.sum(dim=0).clamp(min=1)).expand(top.shape)
    usual = top_features(selection_rates, valid, top.sum(dim=1))
    if (usual == top).all(dim=1).float().mean() < _COLLAPSED_SHARE:
        return None
    return (
        "The explainer has collapsed: it picks the same positions for nearly every input. That is "
        "right only if the model always relies on those positions. Otherwise try a lower "
        "learning_rate, more inputs, or an additive method such as FastSHAP."
    )


def has_words(runner: QueryRunner, features: Features) -> bool:
    """Return whether a word list applies: the model is a classifier of words or tokens."""
    info = runner.model.info
    is_unsuited = info.granularity == "sentence" or info.has_focus or runner.outputs.is_regression
    return is_id_sequence(features.inputs) and not is_unsuited


class WordList:
    """The log ratio of each word's frequency in a class's texts to that in the other texts."""

    def __init__(self, features: Features, classes: Tensor, outputs: OutputSpace) -> None:
        valid = features.valid.cpu()
        self._words, indices = _keys(features)[valid].unique(return_inverse=True)
        rows, words = torch.stack([valid.nonzero()[:, 0], indices]).unique(dim=1)
        inside = torch.zeros(outputs.n_classes, len(self._words))
        inside.index_put_((classes.cpu()[rows], words), torch.ones(()), accumulate=True)
        counts = torch.stack([inside, inside.sum(dim=0) - inside]) + _SMOOTHING
        shares = counts / counts.sum(dim=2, keepdim=True)
        self._table = (shares[0] / shares[1]).log()

    def scores(self, features: Features, classes: Tensor) -> Tensor:
        """Return ``(B, d)`` scores for ``(B,)`` classes. A word that was never seen scores 0."""
        keys = _keys(features)
        places = torch.searchsorted(self._words, keys).clamp(max=len(self._words) - 1)
        found: Tensor = self._table[classes.cpu()[:, None], places] * (self._words[places] == keys)
        return found.to(features.device) * features.valid


def _keys(features: Features) -> Tensor:
    """Return a ``(B, d)`` hash of each feature's tokens."""
    ids = features.inputs[0].cpu().long()
    mixed = (ids + 1) * 1_000_003 % _PRIME
    hashes = (mixed * mixed % _PRIME * mixed % _PRIME) * 2**20 + ids
    totals = torch.zeros(len(ids), features.valid.shape[1] + 1, dtype=torch.long)
    slots = (features.groups[0].cpu() + 1).expand_as(ids)
    return totals.scatter_add(1, slots, hashes)[:, 1:].contiguous()
