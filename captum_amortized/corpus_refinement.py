"""One budget of queries for a whole corpus."""

from dataclasses import replace
from typing import Any

import torch

from captum_amortized.base import AmortizedAttribution
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_count
from captum_amortized.explaining import with_targets
from captum_amortized.features.arguments import Baselines, TensorOrTuple
from captum_amortized.models.targets import Target
from captum_amortized.refinement.search import spend_where_in_doubt
from captum_amortized.schemas.interface import Context

_PORTION = 1024


def refine_corpus(
    explainer: AmortizedAttribution,
    inputs: Any,
    queries: int,
    target: Target = None,
    *,
    baselines: Baselines = None,
    feature_mask: TensorOrTuple | None = None,
    additional_forward_args: object = None,
) -> list[Explanation]:
    """Explain ``inputs``, and spend one budget of queries on those that are least certain.

    This is ``explain(refine=...)`` without a limit for each input. Queries go first to inputs
    whose scores are spread most thinly, and then to those whose prediction has best survived the
    removal of their top features.

    Args:
        explainer: A fitted explainer.
        inputs: Anything that its ``explain`` takes. They are all held in memory.
        queries: The most queries to spend in all, beyond one prediction for each input.
        target: As for ``explain``.
        baselines: Likewise.
        feature_mask: Likewise.
        additional_forward_args: Likewise.
    """
    if not isinstance(explainer, AmortizedAttribution):
        raise TypeError(f"explainer must be one of this package's; got {type(explainer).__name__}.")
    queries, request = check_count("queries", queries, 0), explainer._request(0)
    context = Context(baselines, feature_mask, additional_forward_args)
    portions = request.state.schema.portions(inputs, context, _PORTION)
    parts, searches = [], []
    for portion, targets in with_targets(portions, target, explainer.outputs):
        chunk = portion.load(torch.arange(portion.size))
        scored = request.score(chunk.features, targets, predict=True)
        parts.append((chunk, scored, targets))
        searches.append(request.search(chunk.features, scored, targets))
    spend_where_in_doubt(searches, queries)
    return [
        explanation
        for (chunk, scored, targets), search in zip(parts, searches, strict=True)
        for explanation in request.describe(chunk, replace(scored, scores=search.scores()), targets)
    ]
