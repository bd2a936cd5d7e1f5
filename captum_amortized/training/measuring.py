"""A trained explainer's report."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from captum_amortized.inference import target_scores
from captum_amortized.models.batch import Batch
from captum_amortized.models.oracle import Oracle
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.report.judging import judge
from captum_amortized.report.report import Report
from captum_amortized.state import FittedState
from captum_amortized.team import Team
from captum_amortized.training.cache import QueryCache
from captum_amortized.training.examples import Examples
from captum_amortized.training.loop import Schedule
from captum_amortized.training.material import Method


class _Agreement:
    """Counts how often a method's own decisions are those of its reference."""

    def __init__(self, method: Method, outputs: OutputSpace) -> None:
        self._method, self._outputs, self._predict = method, outputs, method.recipe().predict
        self._matches: list[Tensor] = []

    def score(self, batch: Batch) -> Tensor:
        """The method's scores. Its prediction is compared while the model's answers are at hand."""
        if self._predict is not None:
            self.add(self._predict(batch), batch.outputs)
        return self._method.score(batch)

    def add(self, logits: Tensor, reference: Tensor) -> None:
        if not self._outputs.is_regression:
            ours, theirs = (self._outputs.decisions(x).cpu() for x in (logits, reference))
            self._matches.append((ours == theirs).float())

    def noted_in(self, report: Report, reference: str, team: Team) -> Report:
        if not self._matches:
            return report
        matches = torch.cat(self._matches)
        share = team.mean(float(matches.mean()), len(matches))
        return replace(report, agreement=share, agrees_with=reference)


def measure(method: Method, state: FittedState, examples: Examples, team: Team) -> Report:
    """Explain ``examples`` and have the model judge the result."""
    started, oracle, features = time.perf_counter(), state.oracle, examples.features
    queries_before, is_own = oracle.queries, state.lexicon is not None
    agreement = _Agreement(method, oracle.outputs)
    scored = state.score(
        method.score if is_own else agreement.score,
        features,
        oracle.outputs.leading,
        predict=True,
    )
    assert scored.logits is not None
    scoring = time.perf_counter() - started
    if is_own and examples.labels is not None:
        agreement.add(scored.logits, oracle.outputs.from_labels(examples.labels))
    report = judge(
        method.get_name(), oracle, features, scored.logits, scored.scores, method.report_k, team
    )
    return replace(
        agreement.noted_in(report, "labels" if is_own else "model", team),
        queries=oracle.queries - queries_before,
        seconds=time.perf_counter() - started,
        seconds_per_explanation=scoring / len(features),
        n_truncated=int(examples.truncated.sum()),
    )


def measure_cached(method: Method, oracle: Oracle, cache: QueryCache, schedule: Schedule) -> Report:
    """The quality part of a report, for examples that the model has read already."""
    agreement = _Agreement(method, oracle.outputs)
    started = time.perf_counter()
    scores = judged_scores(agreement.score, cache, schedule.batch_size)
    logits, each = cache.reading.outputs, (time.perf_counter() - started) / len(cache)
    name, team = method.get_name(), schedule.team
    report = judge(name, oracle, cache.features, logits, scores, method.report_k, team)
    return replace(agreement.noted_in(report, "model", team), seconds_per_explanation=each)


def unmeasured(method: Method, oracle: Oracle) -> Report:
    """What stands for the report of a fit that was stopped before it could be measured."""
    return Report(
        n_examples=0,
        post_hoc_accuracy=None,
        sufficiency=math.nan,
        comprehensiveness=math.nan,
        method=method.get_name(),
        output=oracle.outputs.describe(),
        k=method.report_k,
        warnings=("Its quality was not measured. Call evaluate(inputs) to do that.",),
    )


def with_total_counts(report: Report, team: Team) -> Report:
    """The first process's report, with the queries and the inputs of them all."""
    reports = team.gather(report)
    return replace(
        reports[0],
        queries=sum(x.queries for x in reports),
        n_trained=sum(x.n_trained for x in reports),
        n_truncated=sum(x.n_truncated for x in reports),
    )


def judged_scores(score: Callable[[Batch], Tensor], cache: QueryCache, size: int) -> Tensor:
    """``(N, d)`` scores for the classes that a report is about."""
    return cache.collect(partial(target_scores, score), size)
