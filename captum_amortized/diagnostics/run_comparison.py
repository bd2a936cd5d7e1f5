"""``compare``: running several methods on the same inputs, and applying the same metrics."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.arguments import (
    Baselines,
    CaptumArgs,
    Target,
    TensorOrTuple,
    resolve_target,
)
from captum_amortized.core.containers import peek, rereadable
from captum_amortized.core.features import check_k, count_for, top_features
from captum_amortized.core.precision import autocast_suspended
from captum_amortized.diagnostics.compared_methods import compared_method
from captum_amortized.diagnostics.comparison import Comparison, MethodResult
from captum_amortized.diagnostics.evaluation_set import (
    ComparedMethod,
    CompareOptions,
    EvaluationSet,
    Run,
)
from captum_amortized.errors import check_choice, check_count
from captum_amortized.metrics import (
    aopc_comprehensiveness,
    aopc_sufficiency,
    auprc,
    comprehensiveness,
    lds,
    post_hoc_accuracy,
    sufficiency,
    token_f1,
)
from captum_amortized.metrics.faithfulness import FOUR_SHARES
from captum_amortized.models.registry import wrap_model
from captum_amortized.training.plan import random_state, seeded

Metric = Callable[..., Tensor]


@torch.inference_mode(False)
@autocast_suspended()
def compare(
    model: Any,
    inputs: Any,
    explainers: Sequence[Any] | Mapping[str, Any],
    *,
    tokenizer: Any = None,
    training: Any = None,
    metrics: Sequence[Metric] | Mapping[str, Metric] | None = None,
    rationales: Sequence[Any] | None = None,
    labels: Target = None,
    k: int | float = 0.2,
    queries: int | None = None,
    seeds: int | Iterable[int] = 1,
    reference: str | None = None,
    target: Target = None,
    baselines: Baselines = None,
    feature_mask: TensorOrTuple | None = None,
    feature_names: Sequence[str] | None = None,
    additional_forward_args: object = None,
    output: str | None = None,
    show_progress: bool = True,
    max_examples_per_batch: int | None = None,
) -> Comparison:
    """Compare this package's explainers and Captum's methods, in quality and in cost.

    All the methods explain the same features of the same inputs, and the metrics remove features in
    the same way for all of them.

    Args:
        model: Anything that an explainer's constructor takes. It may be ``None`` if all the
            methods are classifiers that explain themselves.
        inputs: The inputs to explain, in any form that ``fit`` takes. A few hundred are enough.
        explainers: The methods, as a list or as a dict by name. Each is one of these:

            - one of this package's explainers, or its class;
            - a classifier that explains itself, which is measured on its own predictions;
            - a Captum class or instance, or a function from a forward function to an instance;
            - ``"random"`` or ``"word list"``, which a useful method should beat, or ``"beam
              search"``, which shows the comprehensiveness that can be reached;
            - attributions of ``inputs``, or a list of their ``Explanation`` objects;
            - a pair of one of those and a dict of keywords, as in ``(Lime, {"n_samples": 50})``.
              The keywords go to a Captum method's ``attribute``, or to an explainer's constructor
              and ``fit``. In a list, variants are named by what differs: ``"L2X(k=3)"``.
        tokenizer: The tokenizer of a Hugging Face model.
        training: Separate inputs on which to fit the word list and any unfitted explainers.
        metrics: Functions like :func:`~captum_amortized.metrics.comprehensiveness`. The default is
            comprehensiveness, sufficiency and post-hoc accuracy at ``k``; the first two's means
            over the top 5, 10, 20 and 50%, named ``"mean_comprehensiveness"`` and
            ``"mean_sufficiency"``; and :func:`~captum_amortized.metrics.lds`. They take about 11
            queries per input and method, and 32 per input that all the methods share.
        rationales: For each input, the features that people marked: a 0 or 1 for each feature, or
            ``(start, end)`` spans of a text's characters. In a pair, a span starts with its text's
            index. They add the metrics ``"token_f1"``, of the top ``k``, and ``"auprc"``.
        labels: Each input's true class, which adds the metric ``"accuracy"``.
        k: The count or share of top features, for the metrics that take a single ``k``.
        queries: A budget of model calls per input, the same for every method. It sets Captum's
            ``n_samples`` or ``n_steps``, and a fit may spend the total for all inputs. By default
            Captum's methods take 200 samples or 50 steps, and each fit has its usual budget.
        seeds: How many times to run or fit each method that uses random numbers, or a list of
            seeds.
        reference: The name of the method that the others are compared with. The default is the
            first.
        target: The class to explain. The default is the predicted one.
        baselines: For tensors, the values that replace removed elements.
        feature_mask: For tensors, group ids. Each group is one feature.
        feature_names: For tensors, the features' names in the order of their ids.
        additional_forward_args: For tensors, passed to the model after the inputs.
        output: What the model returns, such as ``"logits"``. By default this is inferred.
        show_progress: Whether to draw progress bars.
        max_examples_per_batch: The most examples in one call of the model, by any method or metric.

    Example:
        >>> import torch
        >>> from captum.attr import FeatureAblation
        >>> from captum_amortized import compare
        >>> def model(x):  # It reads only the first of five columns.
        ...     return torch.stack([-x[:, 0], x[:, 0]], dim=1)
        >>> entries = [FeatureAblation, "random"]
        >>> found = compare(model, torch.randn(50, 5), entries, show_progress=False)
        >>> found.interval("FeatureAblation", "comprehensiveness", less="Random").low > 0
        True
    """
    queries = None if queries is None else check_count("queries", queries)
    training = rereadable(training)
    options, seeds = CompareOptions(training, check_k(k), queries, show_progress), _seeds(seeds)
    if not isinstance(explainers, list | tuple | Mapping) or not explainers:
        raise TypeError(f"explainers must be a non-empty list or dict; got {explainers!r:.60}.")
    args = CaptumArgs(baselines, feature_mask, additional_forward_args)
    sample, inputs = peek(inputs) if training is None else (training, inputs)
    inputs = rereadable(inputs)

    def data_for(explained: Any) -> EvaluationSet:
        return EvaluationSet(
            wrap_model(explained, tokenizer if explained is model else None, sample),
            inputs,
            args,
            target=target,
            output=output if explained is model else None,
            feature_names=feature_names,
            max_examples_per_batch=max_examples_per_batch,
        )

    with seeded(0):
        data = None if model is None else data_for(model)
        with_k = partial(_with_k, k=options.k)
        given = None if metrics is None else _named(metrics, with_k, _metric_names)
        prepare = partial(compared_method, data=data, options=options, data_for=data_for)
        methods = _named(explainers, prepare, _variant_names)
    check_choice("reference", reference, (None, *methods))
    truth = _Truth(rationales, labels, options.k)
    if data is not None:
        truth.measure(data, data.features.valid.float())  # To find errors before any long run.
    results = {}
    for name, method in methods.items():
        runs = _runs(method, seeds)
        sets = [cast(EvaluationSet, run.own_data or data) for run in runs]
        if given is None:
            usual = _default_metrics(has_classes=not sets[0].runner.outputs.is_regression)
            given = _named(usual, with_k, _metric_names)
        results[name] = MethodResult(runs, sets, _values(runs, sets, given, truth))
    directions = {
        name: getattr(_unwrapped(metric), "higher_is_better", None)
        for name, metric in (given or {}).items()
    }
    first = next(iter(results))
    directions |= {name: True for name in results[first].values if name not in directions}
    return Comparison(results, directions, options.k, reference or first)


class _Truth(NamedTuple):
    """What people have said about the inputs."""

    rationales: Sequence[Any] | None
    labels: Target
    k: int | float

    def measure(self, data: EvaluationSet, scores: Tensor) -> dict[str, Tensor]:
        """Return each input's agreement with it."""
        found, outputs, valid = {}, data.runner.outputs, data.features.valid
        if self.rationales is not None:
            scores, marks = outputs.importance(scores), data.marks(self.rationales)
            tops, ranks = (
                [row[own] for row, own in zip(x, valid, strict=True)]
                for x in (top_features(scores, valid, count_for(self.k, valid)), scores)
            )
            pairs = zip(tops, marks, strict=True)
            found["token_f1"] = torch.tensor([token_f1([x], [y]).f1 for x, y in pairs])
            found["auprc"] = auprc(ranks, marks)
        if (labels := resolve_target(self.labels, len(valid), outputs, "labels")) is not None:
            if not outputs.is_exclusive:
                raise ValueError(f"labels need competing classes, not {outputs.describe()}.")
            found["accuracy"] = outputs.decided(data.logits, data.decisions).cpu() == labels
        return found


def _default_metrics(*, has_classes: bool) -> dict[str, Metric]:
    at_k: list[Metric] = [comprehensiveness, sufficiency, *[post_hoc_accuracy] * has_classes]
    return {_metric_name(metric): metric for metric in at_k} | {
        "mean_comprehensiveness": partial(aopc_comprehensiveness, k=FOUR_SHARES),
        "mean_sufficiency": partial(aopc_sufficiency, k=FOUR_SHARES),
        "lds": lds,
    }


def _runs(method: ComparedMethod, seeds: list[int]) -> list[Run]:
    runs = []
    for seed in seeds:
        with seeded(seed):
            before = random_state()
            runs.append(method.run(seed))
            if random_state() == before:
                break  # The method is deterministic, so other seeds would repeat this run.
    return runs


def _values(
    runs: list[Run], sets: list[EvaluationSet], metrics: dict[str, Metric], truth: _Truth
) -> dict[str, np.ndarray]:
    """Return each metric's ``(runs, N)`` values."""
    pairs, values = [(data, run.scores) for data, run in zip(sets, runs, strict=True)], {}
    for name, metric in metrics.items():
        with seeded(0):
            values[name] = per_run = [_measure(metric, *pair) for pair in pairs]
        if per_run[0].shape != (len(sets[0].features),):
            raise ValueError(
                f"The metric {name} must return one value per input; got shape "
                f"{tuple(per_run[0].shape)}. For curves, use the result's curves()."
            )
    agreement = [truth.measure(*pair) for pair in pairs]
    values |= {name: [x[name] for x in agreement] for name in agreement[0]}
    return {name: torch.stack(x).detach().cpu().double().numpy() for name, x in values.items()}


def _measure(metric: Metric, data: EvaluationSet, scores: Tensor) -> Tensor:
    if _unwrapped(metric) is not lds:
        return torch.as_tensor(data.measure(metric, scores))
    given = getattr(metric, "keywords", {})
    return data.lds(
        scores, **{name: given[name] for name in ("n_samples", "seed") if name in given}
    )


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(check_count("seeds", seeds)))
    if listed := [check_count("A seed", seed, 0) for seed in seeds]:
        return listed
    raise ValueError("seeds must hold at least one seed.")


def _named(
    items: Any, make: Callable[[Any], Any], names: Callable[[list[Any]], Iterable[str]]
) -> dict[str, Any]:
    """Apply ``make`` to each item. A dict keeps its keys; repeated names get a number."""
    if isinstance(items, Mapping):
        return {str(key): make(item) for key, item in items.items()}
    values = [make(item) for item in ([items] if callable(items) else items)]
    named, seen = {}, Counter[str]()
    for title, value in zip(names(values), values, strict=True):
        seen[title] += 1
        named[title if seen[title] == 1 else f"{title} {seen[title]}"] = value
    return named


def _variant_names(methods: list[ComparedMethod]) -> Iterator[str]:
    """Yield each method's name, with the plain settings that another of that name lacks."""
    for method in methods:
        others = [x.settings for x in methods if x.name == method.name]
        own = [
            f"{name}={value!r}"
            for name, value in method.settings.items()
            if isinstance(value, str | float | int | None)
            and any(name not in x or repr(x[name]) != repr(value) for x in others)
        ]
        yield f"{method.name}({', '.join(own)})" if own else method.name


def _metric_names(metrics: list[Metric]) -> Iterator[str]:
    return map(_metric_name, metrics)


def _with_k(metric: Metric, k: int | float) -> Metric:
    """Check a metric's signature, and bind ``k`` unless the metric sets its own."""
    if not callable(metric):
        raise TypeError(
            f"metrics must be functions, such as comprehensiveness; got {metric!r:.60}."
        )
    if _unwrapped(metric) is lds:
        return metric
    signature = inspect.signature(metric)
    try:
        signature.bind(
            None, None, None, **dict.fromkeys(["k", "target", "output", *vars(CaptumArgs())])
        )
    except TypeError as error:
        name = _metric_name(metric)
        raise TypeError(
            f"The metric {name} must take comprehensiveness's arguments: {error}."
        ) from None
    parameter = signature.parameters.get("k")
    sets_own_k = "k" in getattr(metric, "keywords", ()) or (
        parameter is not None and isinstance(parameter.default, tuple)
    )
    return metric if sets_own_k else partial(metric, k=k)


def _unwrapped(metric: Metric) -> Metric:
    return _unwrapped(metric.func) if isinstance(metric, partial) else metric


def _metric_name(metric: Metric) -> str:
    return str(getattr(_unwrapped(metric), "__name__", type(metric).__name__))
