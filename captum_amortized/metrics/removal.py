"""The core of the faithfulness metrics: running the model with or without the top features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar, Unpack

import torch
from torch import Tensor

from captum_amortized.core.arguments import (
    Baselines,
    CaptumArgs,
    Target,
    TensorOrTuple,
    format_inputs,
    resolve_target,
)
from captum_amortized.core.features import (
    Features,
    Ks,
    Tensors,
    check_k,
    check_ks,
    count_for,
    pool_groups,
    top_features,
)
from captum_amortized.core.outputs import OUTPUT_KINDS, OutputSpace
from captum_amortized.core.runner import QueryRunner
from captum_amortized.errors import check_choice
from captum_amortized.models.registry import wrap_model

Function = TypeVar("Function", bound=Callable[..., Any])


class Keywords(TypedDict, total=False):
    """The keywords of ``comprehensiveness`` that follow ``k``."""

    baselines: Baselines
    target: Target
    additional_forward_args: object
    feature_mask: TensorOrTuple | None
    reduce: str
    output: str | None
    max_examples_per_batch: int | None


def direction(*, higher_is_better: bool) -> Callable[[Function], Function]:
    """Give a metric the attribute ``higher_is_better``."""

    def mark(metric: Function) -> Function:
        vars(metric)["higher_is_better"] = higher_is_better
        return metric

    return mark


@dataclass(frozen=True)
class Outcome:
    """The model's logits before and after some features were removed, and the target classes."""

    outputs: OutputSpace
    before: Tensor
    after: Tensor
    targets: Tensor

    def drop(self) -> Tensor:
        """Return the drop in probability or in a score; for regression, the absolute change."""
        change = self.outputs.probabilities(self.before) - self.outputs.probabilities(self.after)
        return self._target_change(change)

    def log_odds_drop(self) -> Tensor:
        """Return the drop in the target's log-odds; for regression, the absolute change."""
        return self._target_change(
            self.outputs.log_odds(self.before) - self.outputs.log_odds(self.after)
        )

    def probability(self) -> Tensor:
        """Return the target's probability after the removal; for regression, the output."""
        return self._of_target(self.outputs.probabilities(self.after))

    def agreement(self) -> Tensor:
        """Return 1 where the target is predicted or, if multi-label, its decision is unchanged."""
        if self.outputs.is_regression:
            raise ValueError(
                "Post-hoc accuracy compares predicted classes, and a regression model has none. "
                "Use sufficiency instead."
            )
        if self.outputs.is_exclusive:
            return (self.after.argmax(dim=1) == self.targets).float()
        return self._of_target((self.before > 0) == (self.after > 0)).float()

    def decides_for_target(self) -> Tensor:
        """Return 1 where the target is predicted after the removal, whatever was before."""
        if self.outputs.kind == "multilabel":
            return self._of_target(self.after > 0).float()
        return self.agreement()

    def _target_change(self, changes: Tensor) -> Tensor:
        change = self._of_target(changes)
        return change.abs() if self.outputs.ranks_by_magnitude else change

    def _of_target(self, values: Tensor) -> Tensor:
        return values.gather(1, self.targets[:, None])[:, 0]


class Experiment:
    """Keeping or removing the top features of some inputs: for metrics, reports and checks.

    Args:
        runner: What queries the model. If it does not know what the outputs mean, they are
            examined together with those of the first removals.
        scores: ``(B, d)``: the values to rank the features by.
        logits: The model's logits for the inputs, if they are known.
        targets: The classes to follow, if those are known too.
    """

    def __init__(
        self,
        runner: QueryRunner,
        features: Features,
        scores: Tensor,
        logits: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> None:
        self.runner, self.features, self.scores = runner, features, scores
        self._logits, self._targets = logits, targets
        self._target: Target = None
        self._kind: str | None = None

    @classmethod
    def of(
        cls,
        forward_func: Callable[..., Any],
        inputs: TensorOrTuple,
        attributions: TensorOrTuple,
        **keywords: Unpack[Keywords],
    ) -> "Experiment":
        """Return the experiment that a metric's arguments describe."""
        if unknown := sorted(keywords.keys() - Keywords.__optional_keys__):
            raise TypeError(f"A metric got an unexpected keyword argument {unknown[0]!r}.")
        given: Any = keywords.get
        check_choice("output", output := given("output"), (None, *OUTPUT_KINDS))
        model, args = wrap_model(forward_func), CaptumArgs(*map(given, vars(CaptumArgs())))
        features = model.from_captum(format_inputs(inputs), args)
        elements = format_inputs(attributions, "attributions")
        scores = feature_scores(features, elements, given("reduce", "mean"))
        experiment = cls(QueryRunner(model, given("max_examples_per_batch")), features, scores)
        experiment._target, experiment._kind = given("target"), output or model.info.output_kind
        return experiment

    def top(self, k: int | float) -> Tensor:
        """Return a ``(B, d)`` mask that is true for each example's top ``k`` features."""
        valid = self.features.valid
        return top_features(self.scores, valid, count_for(check_k(k, allow_zero=True), valid))

    def unchanged(self) -> Outcome:
        """Return the outcome of removing nothing."""
        return self.outcome(0, keep_top=False)

    def outcome(self, k: int | float, *, keep_top: bool) -> Outcome:
        """Run the model with only the top ``k`` features if ``keep_top``, or else without them."""
        return self.outcomes([k], keep_top=keep_top)[0]

    def outcomes(self, ks: Ks, *, keep_top: bool) -> list[Outcome]:
        """Return an outcome for each of several ``k``. Repeated masks are queried only once."""
        valid = self.features.valid
        counts = torch.stack([count_for(k, valid) for k in check_ks(ks)])
        whole = valid.sum(dim=1) if keep_top else torch.zeros_like(counts[0])
        places = torch.arange(len(valid), device=valid.device).repeat(len(counts), 1)
        changed = counts != whole
        queries = torch.stack([places[changed], counts[changed]])
        (rows, sizes), query_index = (
            queries.unique(dim=1, return_inverse=True) if changed.any() else (queries, queries[0])
        )
        top = top_features(self.scores[rows], valid[rows], sizes)
        before, after, targets = self._ask(top if keep_top else ~top, rows)
        places[changed] = len(before) + query_index
        return [
            Outcome(self.runner.outputs, before, x, targets)
            for x in torch.cat([before, after])[places]
        ]

    def log_odds(self, keep: Tensor, rows: Tensor) -> Tensor:
        """Return the log-odds of the targets of ``rows``, with only the features in ``keep``."""
        _, after, targets = self._ask(keep, rows)
        return self.runner.outputs.log_odds(after).gather(1, targets[rows, None])[:, 0]

    def _ask(self, keep: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the whole inputs and of these queries, and the targets."""
        runner, features = self.runner, self.features
        whole = runner.raw(features) if self._logits is None else self._logits
        masked = runner.raw(features, keep, rows) if len(rows) else None
        if self._logits is None or self._targets is None:
            raw = (
                whole
                if masked is None
                else torch.cat([whole, masked.reshape(-1, *whole.shape[1:])])
            )
            decisions = runner.decide(features)
            runner.infer_outputs(raw if decisions is None else whole, decisions, self._kind)
            runner.warn_if_guessed(self._kind, len(raw))
            self._logits = runner.outputs.to_logits(whole)
            given = resolve_target(self._target, len(features), runner.outputs)
            given = runner.outputs.decided(self._logits, decisions) if given is None else given
            self._targets = given.to(self._logits.device)
        after = self._logits[:0] if masked is None else runner.outputs.to_logits(masked)
        return self._logits, after, self._targets


def feature_scores(features: Features, attributions: Tensors, reduce: str) -> Tensor:
    """Combine the elements' scores into one per feature, summing any embedding dimension."""
    check_choice("reduce", reduce, ("mean", "sum"))
    wanted = [tuple(x.shape) for x in features.inputs]
    found = [tuple(x.shape) for x in attributions]
    if len(found) != len(wanted) or any(
        shape not in (given, given[:-1]) for shape, given in zip(wanted, found, strict=True)
    ):
        raise ValueError(f"attributions must have the inputs' shapes, {wanted}; got {found}.")
    # In double precision the mean of copies of a score is exactly that score, so ties are kept.
    # Some devices have no double precision, so this happens on the CPU.
    elements = tuple(
        a.cpu().double().reshape(*shape, -1).sum(dim=-1, keepdim=True)
        for a, shape in zip(attributions, wanted, strict=True)
    )
    groups = tuple(x.cpu() for x in features.groups)
    scores = pool_groups(elements, groups, features.valid.shape[1], mean=reduce == "mean")[..., 0]
    return scores if features.valid.is_cpu else scores.float().to(features.device)
