"""Sharing one budget of queries among all the inputs of a corpus."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from captum_amortized.base import AmortizedAttribution
from captum_amortized.core.arguments import Baselines, CaptumArgs, Target, TensorOrTuple
from captum_amortized.core.features import top_features
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_count
from captum_amortized.explaining.explain import with_targets
from captum_amortized.explaining.refinement import Search

_CHUNK = 1024
_MIN_USEFUL_QUERIES = 3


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
    """Explain ``inputs``, and spend a shared budget of queries on the least certain ones.

    This is like ``explain(refine=...)``, but the limit is a total for all inputs. Queries go first
    to the inputs with the lowest confidence, and then to those whose prediction changed
    least when their top features were removed.

    Args:
        explainer: A fitted explainer.
        inputs: Anything that the explainer's ``explain`` takes. All inputs are held in memory.
        queries: The most queries to spend in total, beyond one prediction for each input.
        target: The class to explain. The default is each input's predicted class.
        baselines: For tensors, the baselines of the fit, which are also the default.
        feature_mask: For tensors, the group ids of the fit, which are also the default.
        additional_forward_args: For tensors, passed to the model after the inputs.
    """
    if not isinstance(explainer, AmortizedAttribution):
        raise TypeError(
            f"explainer must be an AmortizedAttribution; got {type(explainer).__name__}."
        )
    queries, job = check_count("queries", queries, 0), explainer._job()
    args = CaptumArgs(baselines, feature_mask, additional_forward_args)
    model = job.runner.model
    parts, searches = [], []
    for rows, targets in with_targets(model.rows(inputs, args, _CHUNK), target, explainer.outputs):
        encoded = job.runner.encode(rows)
        scored = job.estimate(encoded.features, targets)
        parts.append((encoded, targets))
        searches.append(job.search(encoded.features, scored, targets))
    _spend_by_uncertainty(searches, queries)
    return [
        explanation
        for (encoded, targets), search in zip(parts, searches, strict=True)
        for explanation in job.describe(encoded, search.result(), targets)
    ]


def _spend_by_uncertainty(searches: Sequence[Search], queries: int) -> None:
    """Repeatedly query the more uncertain half of the examples, until ``queries`` are spent."""
    while searches and (left := queries - sum(int(search.spent.sum()) for search in searches)):
        uncertainties = [search.uncertainty() for search in searches]
        uncertainty = torch.cat(uncertainties)
        is_new = torch.cat([search.spent == 0 for search in searches])
        # A first query only tests the explainer's own choice, so start no more examples than the
        # budget can give further queries.
        n_started = int(uncertainty[~is_new].count_nonzero())
        room = (left - (_MIN_USEFUL_QUERIES - 1) * n_started) // _MIN_USEFUL_QUERIES
        uncertainty *= ~is_new | top_features(uncertainty, is_new, torch.tensor(room))
        if not (count := min(-(-int(uncertainty.count_nonzero()) // 2), left)):
            return
        chosen = top_features(uncertainty, uncertainty > 0, torch.tensor(count)).split(
            list(map(len, uncertainties))
        )
        for search, marked in zip(searches, chosen, strict=True):
            if marked.any():
                search.step(marked.nonzero()[:, 0], 1, sys.maxsize)
