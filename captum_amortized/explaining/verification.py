"""Asking the model whether explanations hold: their top features, and an answer's sources."""

from dataclasses import replace

import torch
from torch import Tensor

from captum_amortized.core.batch import Scored
from captum_amortized.core.features import Features
from captum_amortized.core.runner import QueryRunner
from captum_amortized.display.check import Check
from captum_amortized.display.citations import SMALLEST_GAIN, claims
from captum_amortized.display.explanation import Explanation
from captum_amortized.report.evaluation import evaluate_top_k


def verify(
    runner: QueryRunner, features: Features, scored: Scored, targets: Tensor, k: int | float
) -> list[Check]:
    """Return a check of each example's top ``k`` features, for two queries each."""
    assert scored.logits is not None
    outputs, valid = runner.outputs, features.valid
    result = evaluate_top_k(runner, features, scored.logits, scored.scores, k, targets)
    top, log_odds, passed = result.top, result.log_odds(), result.passed().tolist()

    def shown(values: Tensor) -> list[float]:
        return (values if outputs.is_regression else values.sigmoid()).tolist()

    before, measured, kept = map(shown, log_odds)
    expected = None if scored.surrogate is None else shown(scored.surrogate(~top[:, None])[:, 0])
    return [
        Check(
            features=tuple(torch.where(top[row, valid[row]])[0].tolist()),
            before=before[row],
            expected=None if expected is None else expected[row],
            measured=measured[row],
            kept=kept[row],
            passed=passed[row],
        )
        for row in range(len(features))
    ]


def confirm_sources(
    runner: QueryRunner, features: Features, row: int, explanation: Explanation
) -> Explanation:
    """Confirm each cited source that halves its claim's odds by its removal, or doubles them alone.

    The second finds a fact that is stated twice. Each source takes two queries.
    """
    found = list(claims(explanation))
    if not (cited := sorted({source for claim in found for source in claim.sources})):
        return replace(explanation, confirmed=((),) * len(found))
    whole = torch.tensor(explanation.token_log_probabilities)
    empty, valid = whole - torch.tensor(explanation.token_gains), features.valid[row]
    alone = torch.tensor(cited)[:, None].to(valid.device) == valid.cumsum(dim=0) - 1
    keep = torch.cat([~alone, alone]) & valid
    without, only = runner.terms(features, keep, torch.full((len(keep),), row)).cpu().chunk(2)
    effects = torch.stack([whole - without[:, : len(whole)], only[:, : len(whole)] - empty])
    confirmed = []
    for claim in found:
        strongest = (effects.numpy() @ claim.weights).max(axis=0)
        confirmed.append(
            tuple(x for x in claim.sources if strongest[cited.index(x)] >= SMALLEST_GAIN)
        )
    return replace(explanation, confirmed=tuple(confirmed))
