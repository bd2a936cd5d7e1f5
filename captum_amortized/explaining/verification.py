"""Asking the model whether explanations hold: their top features, and an answer's sources."""

from dataclasses import replace
from math import isnan

import torch
from torch import Tensor

from captum_amortized.core.batch import Scored
from captum_amortized.core.features import Features
from captum_amortized.core.runner import QueryRunner
from captum_amortized.display.check import Check
from captum_amortized.display.citations import SMALLEST_GAIN, claims
from captum_amortized.display.explanation import Explanation
from captum_amortized.report.check import Claim, target_log_odds, without_and_with


def verify(
    runner: QueryRunner, features: Features, scored: Scored, targets: Tensor, k: int | float | None
) -> list[Check]:
    """Return a check of each example's claim, for two queries each. Selectors give their ``k``."""
    claim = Claim.of(runner.outputs, scored, features.valid, targets, k)
    answers = without_and_with(runner, features, claim.top)
    return _checks(claim, features.valid.cpu(), answers)


def verify_windows(
    runner: QueryRunner,
    features: Features,
    places: Tensor,
    shares: Tensor,
    joined: Scored,
    target: Tensor,
    k: int | float | None,
) -> Check:
    """Check a long text, for two queries a window. Its logits are the windows' weighted mean.

    ``joined`` has the whole text's scores, and ``places`` the index in them of each window's
    ``features``.
    """
    valid = torch.ones_like(joined.scores, dtype=torch.bool)
    claim = Claim.of(runner.outputs, joined, valid, target, k)
    answers = shares[None] @ without_and_with(runner, features, claim.top[0, places])
    return _checks(claim, valid, answers)[0]


def _checks(claim: Claim, valid: Tensor, answers: Tensor) -> list[Check]:
    removed, kept = (target_log_odds(claim.outputs, x, claim.targets) for x in answers)
    values = torch.stack([claim.before, claim.expected, removed, kept], dim=1)
    values = values if claim.outputs.is_regression else values.sigmoid()
    has_no_claim = (claim.expected + claim.threshold).isnan().tolist()
    expects_change, passed = claim.expects_change, claim.is_confirmed(answers)
    return [
        Check(
            features=tuple(torch.where(claim.top[row, valid[row]])[0].tolist()),
            before=before,
            expected=None if isnan(expected) else expected,
            measured=measured,
            kept=alone,
            passed=bool(passed[row]),
            expects_change=None if has_no_claim[row] else bool(expects_change[row]),
        )
        for row, (before, expected, measured, alone) in enumerate(values.tolist())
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
