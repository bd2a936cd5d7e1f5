"""Measuring a trained explainer for its report."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from captum_amortized.core.batch import Batch, Scored, Surrogate, SurrogatePart
from captum_amortized.core.features import Features
from captum_amortized.core.runner import QueryRunner
from captum_amortized.distributed import ProcessGroup
from captum_amortized.metrics.removal import Experiment
from captum_amortized.report.check import Claim, without_and_with
from captum_amortized.report.confidence import (
    Calibration,
    MeanStates,
    Novelty,
    fit_confidence,
)
from captum_amortized.report.evaluation import (
    WordList,
    evaluate,
    has_words,
)
from captum_amortized.report.report import Report
from captum_amortized.state import FittedState, target_scores
from captum_amortized.training.cache import QueryCache
from captum_amortized.training.data import Examples
from captum_amortized.training.plan import Budget, FitConfig

if TYPE_CHECKING:
    from captum_amortized.base import AmortizedAttribution

# The inputs' main directions are learned from this many of them, and their distances from this few.
_MOST_TRAINING_INPUTS, _FEWEST_HELD_OUT = 800, 30


class _Measured:
    """Scores batches for a report, and measures the rest while each batch is loaded.

    That is how often a method's own predictions match the model's or the labels, and its scores
    for the runner-up.
    """

    def __init__(self, method: "AmortizedAttribution", features: Features) -> None:
        self._method, self._outputs, self._predict = method, method.outputs, method.recipe().predict
        self._matches: list[Tensor] = []
        self._has_rivals = method._has_class_effects and self._outputs.has_rivals
        self._rival_scores = torch.zeros(features.valid.shape, device=features.device)

    def observe(self, batch: Batch, rows: Tensor) -> None:
        if self._predict is not None:
            self.add(self._predict(batch), batch.outputs)
        if self._has_rivals:
            rivals = batch.for_classes(self._outputs.runner_up(batch.outputs))
            found = self._method._target_scores(rivals).to(self._rival_scores)
            self._rival_scores[rows, : found.shape[1]] = found

    def add(self, logits: Tensor, reference: Tensor) -> None:
        if not self._outputs.is_regression:
            ours, theirs = (self._outputs.decisions(x).cpu() for x in (logits, reference))
            self._matches.append((ours == theirs).float())

    def report(
        self,
        runner: QueryRunner,
        features: Features,
        scored: Scored,
        targets: Tensor | None,
        processes: ProcessGroup,
    ) -> Report:
        """Query the model about the scores."""
        method, logits = self._method, scored.logits
        assert logits is not None
        name, k = method.get_name(), method.report_k
        report, random = evaluate(
            name,
            runner,
            features,
            logits,
            scored.scores,
            k,
            processes,
            targets,
            is_through_model=method.recipe().gated_queries > 0,
        )
        if method._has_class_effects:
            own = random.correlation(scored.scores, random.removed.targets, processes)
            report = replace(report, correlation=own)
        if self._has_rivals and targets is None:
            rivals = self._outputs.runner_up(logits)
            own = random.correlation(self._rival_scores, rivals, processes)
            report = replace(report, runner_up_correlation=own)
        if self._matches:
            matches = torch.cat(self._matches)
            share = processes.mean(float(matches.mean()), len(matches))
            reference = "model" if method._fitted().word_tokenizer is None else "labels"
            report = replace(report, agreement=share, agrees_with=reference)
        return report


def evaluate_examples(
    method: "AmortizedAttribution",
    state: FittedState,
    examples: Examples,
    processes: ProcessGroup,
    targets: Tensor | None = None,
) -> Report:
    """Explain ``examples``, and measure the scores' faithfulness by querying the model."""
    started, runner, features = time.perf_counter(), state.runner, examples.features
    queries_before, has_no_model = runner.queries, state.word_tokenizer is not None
    measured = _Measured(method, features)
    scored = state.score(
        method.score if has_no_model else method._target_scores,
        features,
        runner.outputs.leading if targets is None else targets,
        predict=True,
        observe=None if has_no_model else measured.observe,
    )
    assert scored.logits is not None
    scoring = time.perf_counter() - started
    if has_no_model and examples.labels is not None:
        measured.add(scored.logits, runner.outputs.from_labels(examples.labels))
    return replace(
        measured.report(runner, features, scored, targets, processes),
        queries=runner.queries - queries_before,
        seconds=time.perf_counter() - started,
        seconds_per_explanation=scoring / len(features),
        n_truncated=int(examples.truncated.sum()),
    )


def evaluate_fit(
    method: "AmortizedAttribution",
    runner: QueryRunner,
    train: QueryCache,
    test: QueryCache,
    budget: Budget,
    config: FitConfig,
) -> tuple[Report, Calibration]:
    """Return the quality part of a fit's report, and the calibration, from the test cache."""
    features, k, processes = test.features, method.report_k, config.processes
    measured = _Measured(method, features)
    is_checked = all(processes.gather(budget.checks(len(test))))

    def score(batch: Batch) -> Tensor:
        scores = method._target_scores(batch)
        measured.observe(batch, batch.rows)
        return scores

    with config.clock.reporting(runner, budget.report_queries(len(test))):
        started = time.perf_counter()
        scores = leading_class_scores(score, test, config.batch_size)
        seconds_each = (time.perf_counter() - started) / len(test)
        scored = Scored(scores, test.model_outputs.logits)
        report = measured.report(runner, features, scored, None, processes)
        confidence = _fit_confidence(method, runner, test, scored, config) if is_checked else None
        is_affordable = budget.is_flexible or runner.queries + len(test) <= budget.max_queries
        # A word list made from one process's share of the texts would be too easy to beat.
        if has_words(runner, features) and is_affordable and processes.size == 1:
            report = replace(report, word_list=_word_list_drop(runner, train, test, k))
    novelty = None if runner.model.info.is_per_token else _novelty(train, test)
    calibration = Calibration(confidence, processes.broadcast(novelty))
    return replace(report, seconds_per_explanation=seconds_each), calibration


def _word_list_drop(
    runner: QueryRunner, train: QueryCache, test: QueryCache, k: int | float
) -> float:
    """Return the comprehensiveness of a fixed word list per class, made from ``train``."""
    logits, predicted = test.model_outputs.logits, runner.outputs.predicted
    words = WordList(train.features, predicted(train.model_outputs.logits), runner.outputs)
    scores = words.scores(test.features, predicted(logits))
    experiment = Experiment(runner, test.features, scores, logits, predicted(logits))
    return float(experiment.outcome(k, keep_top=False).drop().mean())


def unmeasured(method: "AmortizedAttribution", runner: QueryRunner) -> Report:
    """Return a placeholder report, for a fit that is stopped before its evaluation."""
    return Report(
        n_examples=0,
        post_hoc_accuracy=None,
        sufficiency=math.nan,
        comprehensiveness=math.nan,
        method=method.get_name(),
        output=runner.outputs.describe(),
        k=method.report_k,
        warnings=("Its quality was not measured. Call evaluate(inputs) to do that.",),
    )


def with_total_counts(report: Report, processes: ProcessGroup) -> Report:
    """Return the first process's report, with queries and inputs summed over all processes."""
    reports = processes.gather(report)
    return replace(
        reports[0],
        queries=sum(x.queries for x in reports),
        n_trained=sum(x.n_trained for x in reports),
        n_truncated=sum(x.n_truncated for x in reports),
    )


def leading_class_scores(score: Callable[[Batch], Tensor], cache: QueryCache, size: int) -> Tensor:
    """Return ``(N, d)`` scores for each example's leading class, which the report measures."""
    return cache.collect(partial(target_scores, score), size)


@torch.no_grad()
def _fit_confidence(
    method: "AmortizedAttribution",
    runner: QueryRunner,
    test: QueryCache,
    scored: Scored,
    config: FitConfig,
) -> Tensor | None:
    """Check the explanations of the test examples, and learn to foretell the verdicts."""
    outputs, valid = runner.outputs, test.features.valid
    if method.has_surrogate:
        batches = ((test.batch(rows), rows) for rows in test.plan_batches(config.batch_size))
        parts = [SurrogatePart.anchored(method.surrogate(x), x, rows) for x, rows in batches]
        scored = replace(scored, surrogate=Surrogate(parts, valid.shape[1]))
    targets = outputs.leading(test.model_outputs.logits)
    k = None if method.score_kind == "additive" else method.report_k
    claim = Claim.of(outputs, scored, valid, targets, k)
    answers = without_and_with(runner, test.features, claim.top)
    own = claim.predictors(scored.scores, valid), claim.is_confirmed(answers)
    inputs, passed = map(torch.cat, zip(*config.processes.gather(own), strict=True))
    return fit_confidence(inputs, passed) if inputs.isfinite().all() else None


def _novelty(train: QueryCache, test: QueryCache) -> Novelty | None:
    parts = train.model_outputs.states[:_MOST_TRAINING_INPUTS], test.model_outputs.states
    states = [[x for x in part if len(x)] for part in parts]
    if min(map(len, states)) < _FEWEST_HELD_OUT:
        return None
    known, held_out = map(_mean_states, states)
    is_finite = known.means.isfinite().all() and held_out.means.isfinite().all()
    return Novelty.fit(known, held_out) if is_finite else None


def _mean_states(states: list[Tensor]) -> MeanStates:
    means = torch.stack([x.float().mean(dim=0) for x in states])
    return MeanStates(means, torch.tensor([float(len(x)) for x in states]))
