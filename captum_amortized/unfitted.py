"""Explaining at once, with no fit: a gate gradient, corrected by real queries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from captum_amortized.core.arguments import Baselines, CaptumArgs, Target, TensorOrTuple
from captum_amortized.core.batch import Scored, Surrogate, SurrogatePart
from captum_amortized.core.containers import peek, split_start
from captum_amortized.core.features import Features, check_k
from captum_amortized.core.model import Rows
from captum_amortized.core.outputs import OUTPUT_KINDS
from captum_amortized.core.precision import autocast_suspended
from captum_amortized.core.runner import QueryRunner
from captum_amortized.distributed import ProcessGroup
from captum_amortized.errors import (
    NO_LAYER,
    NoGradientError,
    check_choice,
    check_count,
    refuse_keywords,
)
from captum_amortized.explaining.describing import measured_tokens
from captum_amortized.explaining.explain import ExplainJob, ExplainOptions
from captum_amortized.explaining.explain import stream as streamed
from captum_amortized.gates import Gradients, gate_gradients
from captum_amortized.models.registry import wrap_model
from captum_amortized.progress import progress_bar
from captum_amortized.report.check import additive_value, target_log_odds
from captum_amortized.training.plan import seeded

_QUERIES, _LANGUAGE_MODEL_QUERIES = 64, 8
# Progress moves after each chunk. Without queries, it takes more inputs to fill a batch.
_CHUNK, _CHUNK_WITHOUT_QUERIES = 16, 64
_N_CHECKED = 2
_MEASURED = "the estimated effect of removing it, averaged as other features are removed too"
_FIRST_ORDER = "a rough estimate, from one gradient, of the effect of removing it"


@torch.inference_mode(False)
@autocast_suspended()
def explain(
    model: Any,
    inputs: Any,
    target: Target = None,
    *,
    tokenizer: Any = None,
    queries: int | None = None,
    output: str | None = None,
    k: int | float = 0.2,
    baselines: Baselines = None,
    feature_mask: TensorOrTuple | None = None,
    feature_names: Sequence[str] | None = None,
    additional_forward_args: object = None,
    distributed: bool = False,
    max_examples_per_batch: int | None = None,
    show_progress: bool = True,
    stream: bool = False,
    **options: Any,
) -> Any:
    """Return an :class:`Explanation` for each input, with no fit.

    The scores start from :class:`GateGradients`, if the model has any, and real queries correct
    them. They are signed log-odds of the target, or units of the output. An input of up to eight
    features gets exact Shapley values if all its subsets fit into ``queries``. With
    ``readout="ablation"``, the scores are exact if there is a query for each feature.

    Args:
        model: Anything that :class:`FastAblation` takes.
        inputs: Anything that its ``explain`` takes.
        target: The class to explain, or one for each input. The default is the predicted class.
        tokenizer: The tokenizer or image processor of a Hugging Face model.
        queries: The most queries to spend on each input, beyond its prediction and one gradient.
            The default is 64, or 8 for a language model. With 0 the scores are that gradient.
        output: What the model returns, such as ``"regression"``. By default it is inferred.
        k: The count or share of top features that the queries concentrate on.
        baselines: For tensors, the values that replace removed elements. The default is zero.
        feature_mask: For tensors, group ids. Each group is one feature.
        feature_names: For tensors, the features' names in the order of their ids.
        additional_forward_args: For tensors, passed to the model after the inputs.
        distributed: Whether all the processes of ``torch.distributed`` make this call with the
            same inputs. They share the work, and each gets all the results.
        max_examples_per_batch: The most examples in one call of the model.
        show_progress: Whether to show the progress of a call that takes more than a moment.
        stream: Whether to return an iterator, which reads the inputs as it goes, and not a list.
        **options: ``against``, ``readout``, ``interactions``, ``verify`` and ``windows``, as in
            :meth:`AmortizedAttribution.explain`. Its ``refine`` is ``queries`` here.

    Example:
        >>> import torch
        >>> from captum_amortized import explain
        >>> def model(x):  # The two factors of a product share its effect equally.
        ...     return 4 * x[:, 0] * x[:, 1] + x[:, 2]
        >>> [found] = explain(model, torch.ones(1, 3), output="regression")
        >>> [round(score, 3) for score in found.scores]
        [2.0, 2.0, 1.0]
    """
    check_choice("output", output, (None, *OUTPUT_KINDS))
    args = CaptumArgs(baselines, feature_mask, additional_forward_args)
    processes = ProcessGroup.join(distributed)
    if queries is not None and "refine" in options:
        raise TypeError("queries and refine are the same budget. Pass only queries.")
    known = vars(ExplainOptions()).keys()
    refuse_keywords("explain()", options.keys() - known, explain, known)
    if isinstance(inputs, torch.nn.Module):
        raise TypeError(f"explain() takes the model and then its inputs. {NO_LAYER}")
    if isinstance(model, str) and callable(inputs):
        raise TypeError("explain() takes the model first, as in explain(function, [text]).")
    with seeded(0), processes.sharing_errors():  # A DataLoader draws random numbers.
        first, inputs = split_start(inputs, _CHUNK)
        sample, first = peek(first)
        if isinstance(sample, list) and not sample:
            raise ValueError("There are no inputs to explain. A stream can be read only once.")
        bound, rows = wrap_model(model, tokenizer, sample).bind(first, args, feature_names)
        if (queries := options.pop("refine", queries)) is None:
            queries = _LANGUAGE_MODEL_QUERIES if bound.info.shares_prefixes else _QUERIES
        checked = ExplainOptions(refine=check_count("queries", queries, 0), **options)
        if checked.interactions and not queries:
            raise ValueError("A gradient shows no interactions, so they need queries above 0.")
        _check_model(runner := QueryRunner(bound, max_examples_per_batch), rows, output)
    meaning, total = _MEASURED if queries else _FIRST_ORDER, len(rows) if first is inputs else None
    job = UnfittedJob(runner, checked, "additive", meaning, check_k(k))
    size = _CHUNK if queries else _CHUNK_WITHOUT_QUERIES
    if bound.info.shares_prefixes:  # Only the latest contexts are kept for a second gradient.
        size = 1 if queries else _CHUNK // 2
    found = streamed(job, bound.rows(inputs, args, size * processes.size), target, processes)
    is_shown = show_progress and processes.is_main
    shown = progress_bar(
        found, desc="Explaining", total=total, delay=1, leave=False, disable=not is_shown
    )
    return iter(shown) if stream else list(shown)


class UnfittedJob(ExplainJob):
    """The estimate is the gate gradient, or nothing if the model has none."""

    def estimate(
        self, features: Features, targets: Tensor | None, *, predict: bool = True
    ) -> Scored:
        runner, found = self.runner, self._gradients(features, targets)
        logits = runner.predict(features) if found is None else found.logits
        removable = features.removable()
        scores = removable * (0.0 if found is None else found.scores)
        is_asked = targets is not None and runner.outputs.is_regression
        predicted = targets if is_asked else runner.predicted(features, logits)
        classes = cast(Tensor, predicted) if targets is None else targets
        before = target_log_odds(runner.outputs, logits, classes)
        value = additive_value(scores.cpu(), before)
        part = SurrogatePart(torch.arange(len(features)), removable.cpu(), value)
        scored = Scored(scores, logits, predicted, Surrogate([part], scores.shape[1]))
        terms, levels = (None, None) if found is None else found[:2]
        tokens = (
            measured_tokens(runner, features, terms) if runner.model.info.is_per_token else None
        )
        scored = replace(scored, levels=levels, tokens=tokens)
        return scored if self.options.refine else self._read_out(features, scored, targets)

    def _gradients(self, features: Features, targets: Tensor | None) -> Gradients | None:
        """Return the gradients. A model that has none is tried only once, if there are queries."""
        if "no gradient" in self.runner.scope.memo:
            return None
        try:
            return gate_gradients(
                self.runner, features, targets, predict=True, strict=not self.options.refine
            )
        except NoGradientError:
            if not self.options.refine:
                raise
            self.runner.scope.memo["no gradient"] = True
            return None


def _check_model(runner: QueryRunner, rows: Rows, output: str | None) -> None:
    """Work out what the outputs mean, and check that they are those of the user's own object."""
    few = rows.take(torch.arange(min(len(rows), _N_CHECKED)))
    if runner.declare_outputs(output):
        runner.check(few)
        return
    features = runner.encode(rows.take(torch.arange(min(len(rows), 2 * _CHUNK)))).features
    runner.infer_outputs(raw := runner.raw(features), runner.decide(features), output)
    runner.warn_if_guessed(output, len(raw))
    runner.check_reproduced(features.take(torch.arange(len(few))))
    runner.check(few, (features, raw))
