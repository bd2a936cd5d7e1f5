"""Preparing each item of ``compare``'s ``explainers``, so that errors come before any long run."""

import copy
import inspect
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from captum import attr
from torch import Tensor

from captum_amortized.base import AmortizedAttribution
from captum_amortized.core.arguments import CaptumArgs, format_inputs
from captum_amortized.core.batch import Batch
from captum_amortized.core.features import Features, count_for, top_features
from captum_amortized.core.modules import evaluating
from captum_amortized.core.runner import QueryRunner, batch_budget, cut_batches
from captum_amortized.diagnostics.evaluation_set import (
    ComparedMethod,
    CompareOptions,
    EvaluationSet,
    Run,
    check_keywords,
    timed_run,
)
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_choice, check_count, check_number
from captum_amortized.explaining.explain import ExplainJob
from captum_amortized.gates import GateGradients
from captum_amortized.methods.maple import MAPLE
from captum_amortized.methods.per_input import FI, INFD
from captum_amortized.metrics.removal import feature_scores
from captum_amortized.persistence.saved import default_of, keyword_names
from captum_amortized.report.evaluation import WordList, has_words
from captum_amortized.self_explaining import SelfExplaining
from captum_amortized.training.data import FitData
from captum_amortized.training.plan import FEWEST_QUERIES
from captum_amortized.training.teachers import LogOdds, Settings, Teacher, check_teacher

_N_SAMPLES, _N_STEPS = 200, 50
# NoiseTunnel's own default is a standard deviation of 1, whatever the scale of the inputs.
_NOISE_SHARE, _NOISY_COPIES = 0.1, 5
_NEED_FLOATS = (attr.LayerGradientShap, attr.LayerConductance, attr.InternalInfluence)
_SINGLE_PASS = (attr.Saliency, attr.InputXGradient, attr.LayerGradientXActivation, GateGradients)
# With at least this many inputs, a Captum method is first tried on the smallest to find errors.
_MIN_INPUTS_FOR_DRY_RUN = 10

_WORD_LIST_TEXTS = 3000


def compared_method(
    entry: Any,
    data: EvaluationSet | None,
    options: CompareOptions,
    data_for: Callable[[Any], EvaluationSet],
) -> ComparedMethod:
    """Check one item of ``compare``'s ``explainers``, and prepare it to run on ``data``.

    ``data_for`` gives the same inputs with another model's predictions.
    """
    settings: dict[str, Any] = {}
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Mapping):
        entry, settings = entry[0], dict(entry[1])
    keywords = settings
    if isinstance(entry, type) and issubclass(entry, AmortizedAttribution):
        own = {x: settings[x] for x in keyword_names(entry) if x in settings}
        keywords = {x: value for x, value in settings.items() if x not in own}
        settings = {x: default_of(entry, x) for x in keyword_names(entry)} | settings
        is_alone = data is None and issubclass(entry, SelfExplaining)
        entry = entry(None, **own) if is_alone else partial(entry, **own)
    elif isinstance(entry, AmortizedAttribution):
        settings = {x: getattr(entry, x, None) for x in keyword_names(type(entry))} | settings
    if isinstance(entry, SelfExplaining) and entry._has_no_model:
        method = _classifier(copy.copy(entry), keywords, options, data_for)
    elif data is None:
        raise ValueError(f"Only classifiers that explain themselves need no model: {entry!r:.60}.")
    else:
        method = _of_model(entry, keywords, data, options)
    return method._replace(settings=settings)


def _of_model(
    entry: Any, keywords: dict[str, Any], data: EvaluationSet, options: CompareOptions
) -> ComparedMethod:
    if isinstance(entry, str):
        check_choice("An explainer's name", entry, CONTROLS)
        return CONTROLS[entry](keywords, data, options)
    if isinstance(entry, Tensor | tuple | list):
        return _precomputed(entry, keywords, data)
    check_teacher("An explainer", entry, keywords)
    model = data.model
    if isinstance(entry, type) and "layer" in inspect.signature(entry).parameters:
        if model.info.embedding is None:
            raise ValueError(
                f"Give a layer, as in partial({entry.__name__}, layer=model.embedding)."
            )
        entry = partial(entry, layer=model.info.embedding)
    instance = entry if isinstance(entry, attr.Attribution) else entry(model.forward_func)
    if isinstance(instance, AmortizedAttribution):
        explainer = copy.copy(instance)  # A fit must not change the user's explainer.
        if instance is not entry and instance.output is None:
            explainer.output = data.output
        return _amortized(explainer, keywords, data, options)
    if isinstance(instance, MAPLE) and not instance.is_fitted:
        return fitted_maple(instance, keywords, data, options)
    if not isinstance(instance, attr.Attribution):
        raise TypeError(
            "A function in explainers must return a Captum attribution; got a "
            f"{type(instance).__name__}."
        )
    return _captum_method(entry, instance, keywords, data, options)


def _precomputed(entry: Any, keywords: Mapping[str, Any], data: EvaluationSet) -> ComparedMethod:
    """Prepare attributions or explanations that the user computed. Their cost is unknown."""
    name, score_kind = "Given", "additive"
    check_keywords(name, keywords, "reduce")
    if not isinstance(entry, Tensor) and entry and all(isinstance(x, Explanation) for x in entry):
        scores, score_kind = data.scores_of(entry), entry[0].score_kind
    else:
        attributions = format_inputs(entry, "attributions")
        scores = feature_scores(data.features, attributions, keywords.get("reduce", "mean"))
    run = Run(scores, score_kind, fit_queries=math.nan, fit_seconds=math.nan)
    return ComparedMethod(name, lambda _seed: run)


def _amortized(
    explainer: AmortizedAttribution,
    keywords: Mapping[str, Any],
    data: EvaluationSet,
    options: CompareOptions,
) -> ComparedMethod:
    """Prepare one of this package's explainers. An unfitted one is fitted again for each seed."""
    name = explainer.get_name()

    def score(job: ExplainJob) -> Tensor:
        # Without a target the prediction is part of the cost, as it would be for a user.
        return job.score(data.features, data.classes, predict=data.target is None).scores

    def run(_seed: int) -> Run:
        report, job = explainer.report, explainer._job(data.max_examples_per_batch)
        return replace(
            timed_run(partial(score, job), job.runner),
            score_kind=explainer.score_kind,
            fit_queries=report.queries,
            fit_seconds=report.seconds,
        )

    if explainer._state is not None:
        check_keywords(name, keywords)
        data.check_same_features(name, explainer._fitted())
        return ComparedMethod(name, run)
    fit_keywords = _fit_keywords(explainer, keywords, data, options)

    def fit_and_run(seed: int) -> Run:
        _fit(explainer, options, seed, fit_keywords)
        data.check_same_features(name, explainer._fitted())
        return run(seed)

    return ComparedMethod(name, fit_and_run)


def _classifier(
    classifier: SelfExplaining,
    keywords: Mapping[str, Any],
    options: CompareOptions,
    data_for: Callable[[Any], EvaluationSet],
) -> ComparedMethod:
    """Prepare a classifier that explains itself. An unfitted one is trained for each seed."""
    name, is_fitted = classifier.get_name(), classifier._state is not None
    if is_fitted:
        check_keywords(name, keywords)
    else:
        options.require_training(name)
        inspect.signature(classifier.fit).bind(None, **keywords)
        if "labels" not in keywords:
            raise ValueError(
                f"{name}(None) is a classifier that explains itself. Fit it first, or give the "
                f"labels of the training inputs, as in ({name}(None), {{'labels': labels}})."
            )

    def run(seed: int) -> Run:
        if not is_fitted:
            _fit(classifier, options, seed, {"show_progress": options.show_progress, **keywords})
        data = data_for(classifier.forward_func)
        return replace(_amortized(classifier, {}, data, options).run(seed), own_data=data)

    return ComparedMethod(name, run)


def _fit(
    explainer: AmortizedAttribution, options: CompareOptions, seed: int, keywords: Mapping[str, Any]
) -> None:
    seeded_keywords: dict[str, Any] = {"seed": seed, **keywords}
    explainer.fit(options.training, **seeded_keywords)
    if explainer.report.unfinished:
        # fit() returns normally after Ctrl-C, but comparing a partial fit would be unfair.
        raise KeyboardInterrupt
    torch.rand(())  # compare() repeats a method only if its run changed the random state.


def _fit_keywords(
    explainer: AmortizedAttribution,
    keywords: Mapping[str, Any],
    data: EvaluationSet,
    options: CompareOptions,
) -> dict[str, Any]:
    """Return the keywords for ``fit``, after checking them and the training inputs."""
    name = explainer.get_name()
    options.require_training(name)
    inspect.signature(explainer.fit).bind(None, **keywords)
    merged: dict[str, Any] = {**vars(data.training_args()), "show_progress": options.show_progress}
    if data.max_examples_per_batch is not None:
        merged["max_examples_per_batch"] = data.max_examples_per_batch
    if options.queries is not None:
        merged["max_queries"] = max(options.queries * len(data.features), FEWEST_QUERIES)
    merged |= keywords
    args = CaptumArgs(**{key: merged[key] for key in vars(CaptumArgs())})
    data.model.all_rows(options.training, args)
    return merged


def _captum_method(
    entry: Any,
    instance: attr.Attribution,
    keywords: Mapping[str, Any],
    data: EvaluationSet,
    options: CompareOptions,
) -> ComparedMethod:
    """Prepare one of Captum's methods. ``instance`` is ``entry`` itself, or what it builds."""
    name, features, model = type(instance).__name__, data.features, data.model
    if isinstance(instance, _NEED_FLOATS) and model.info.embedding is not None:
        raise ValueError(f"{name} cannot read ids. Use GradientShap or IntegratedGradients.")
    defaults = _captum_defaults(instance, keywords, data, options.queries)
    attribute = Teacher(f"explainer {name}", entry, keywords, defaults)
    device, counts = model.device_for(features), features.valid.sum(dim=1)
    nonempty = counts.nonzero()[:, 0].cpu()

    def explain(rows: Tensor) -> Tensor:
        batch = Batch(features.take(rows).to(device), data.runner, ())
        return attribute(batch, data.classes[rows].to(device))

    def score() -> Tensor:
        budget = batch_budget(device) // (1 if isinstance(instance, _SINGLE_PASS) else _N_STEPS)
        scores = torch.zeros(features.valid.shape, device=features.device)
        for part in options.progress(
            cut_batches(model.costs(features).whole[nonempty], budget), name
        ):
            part_scores = explain(nonempty[part])
            scores[nonempty[part], : part_scores.shape[1]] = part_scores.to(scores)
        return scores

    if len(nonempty) >= _MIN_INPUTS_FOR_DRY_RUN:
        explain(nonempty[counts[nonempty].argmin()][None])
    return ComparedMethod(name, lambda _seed: timed_run(score, data.runner))


def _captum_defaults(
    method: attr.Attribution, keywords: Mapping[str, Any], data: EvaluationSet, queries: int | None
) -> Settings:
    """Return default keywords for ``attribute`` that spend about ``queries`` calls per input."""
    noise: Settings = ()
    if isinstance(method, attr.NoiseTunnel):
        noise = ((attr.Attribution, "stdevs", _NOISE_SHARE * _input_std(data)),)
        queries = queries and max(queries // keywords.get("nt_samples", _NOISY_COPIES), 1)
    n_samples, n_steps = queries or _N_SAMPLES, queries or _N_STEPS
    n_features = max(float(data.features.valid.sum(dim=1).float().mean()), 1)
    return (
        (attr.Lime | FI | INFD, "n_samples", n_samples),
        (attr.ShapleyValueSampling, "n_samples", max(round(n_samples / n_features), 1)),
        (attr.GradientShap | attr.LayerGradientShap, "n_samples", n_steps),
        (attr.Attribution, "n_steps", max(n_steps, 2)),
        (attr.Attribution, "perturbations_per_eval", _N_SAMPLES),
        *noise,
    )


def _input_std(data: EvaluationSet) -> float:
    """Return the standard deviation of the inputs or, for texts, of their embeddings."""
    model, features = data.model, data.features
    sample = features.take(torch.arange(len(features))[:_N_SAMPLES]).to(model.device_for(features))
    inputs, _, _ = model.to_captum(sample, continuous=True, deleting=False)
    return float(torch.cat([x.flatten().float() for x in inputs]).std())


def _random(keywords: Mapping[str, Any], data: EvaluationSet, _: CompareOptions) -> ComparedMethod:
    """Rank the features at random."""
    name, valid = "Random", data.features.valid
    check_keywords(name, keywords)

    def score() -> Tensor:
        return torch.rand(valid.shape).to(valid.device) * valid

    return ComparedMethod(name, lambda _seed: timed_run(score, data.runner))


def _word_list(
    keywords: Mapping[str, Any], data: EvaluationSet, options: CompareOptions
) -> ComparedMethod:
    """Rank each word by how much more common it is in training texts of the explained class."""
    name, runner = "Word list", data.runner
    check_keywords(name, keywords, "n_texts")
    options.require_training(name)
    if not has_words(runner, data.features):
        raise ValueError("A word list needs a classifier whose features are words or tokens.")
    n_texts = check_count("n_texts", keywords.get("n_texts", _WORD_LIST_TEXTS))
    training = FitData(runner, data.model.all_rows(options.training, data.training_args()))

    def score(words: WordList) -> Tensor:
        if data.target is not None:
            return words.scores(data.features, data.classes)
        # The classes are known already, but a user would pay for this prediction.
        return words.scores(data.features, runner.predict(data.features).argmax(dim=1))

    def run(_seed: int) -> Run:
        size, started = len(training), time.perf_counter()
        rows = torch.arange(size) if size <= n_texts else torch.randperm(size)[:n_texts]
        features = training.encode(rows).features
        words = WordList(features, runner.predict(features).argmax(dim=1), runner.outputs)
        fit_seconds = time.perf_counter() - started
        scored = timed_run(lambda: score(words), runner)
        return replace(scored, fit_queries=len(features), fit_seconds=fit_seconds)

    return ComparedMethod(name, run)


def _beam_search(
    keywords: Mapping[str, Any], data: EvaluationSet, options: CompareOptions
) -> ComparedMethod:
    """Search directly for the features whose removal changes the prediction most."""
    name, features = "Beam search", data.features
    check_keywords(name, keywords, "width", "tolerance")
    check_count("width", keywords.get("width", 1))
    check_number("tolerance", keywords.get("tolerance", 0), maximum=1)

    def score() -> Tensor:
        scores = torch.zeros(features.valid.shape, device=features.device)
        for row in options.progress(range(len(features)), name):
            example, target = features.take(torch.tensor([row])), int(data.classes[row])
            best = beam_search(
                data.runner, example, data.logits[row], target, options.k, **keywords
            )
            scores[row, : len(best)] = best
        return scores

    return ComparedMethod(name, lambda _seed: timed_run(score, data.runner))


#: The functions that prepare the controls, by the names that ``compare`` accepts.
CONTROLS = {"random": _random, "word list": _word_list, "beam search": _beam_search}


def beam_search(
    runner: QueryRunner,
    example: Features,
    logits: Tensor,
    target: int,
    k: int | float,
    *,
    width: int = 3,
    tolerance: float = 0.01,
) -> Tensor:
    """Return ``(d,)`` scores for one example, whose top ``k`` are the best set found to remove.

    Each step removes one more feature from each of the ``width`` best sets so far. The search stops
    early if the best set, filled up to ``k`` with the next best features, leaves the target's
    probability below ``tolerance``. No other set can then be better by more than ``tolerance``.
    """
    outputs, valid = runner.outputs, example.valid[0]
    count, eye = int(count_for(k, valid)), torch.eye(len(valid), device=valid.device)

    def predict_without(removed: Tensor) -> Tensor:
        return runner.predict(example, ~removed, torch.zeros(len(removed), dtype=torch.long))

    def is_below_tolerance(new_logits: Tensor) -> bool:
        return not outputs.is_regression and bool(
            outputs.probabilities(new_logits)[target] < tolerance
        )

    # Each beam is a row of scores: 0 for a kept feature, and higher for one removed earlier.
    beams, scores = torch.zeros_like(eye[:1]), torch.zeros_like(eye[0])
    for step in range(count):
        parents, added = ((beams == 0) & valid).nonzero(as_tuple=True)
        candidates = beams[parents] + (count + 1 - step) * eye[added]
        sets, set_index = (candidates > 0).unique(dim=0, return_inverse=True)
        set_logits = predict_without(sets)
        drops = (outputs.log_odds(logits) - outputs.log_odds(set_logits))[:, target]
        drops = outputs.importance(drops)
        best = drops.argsort(descending=True, stable=True)[:width]
        chosen = (set_index == best[:, None]).byte().argmax(dim=1)
        beams = candidates[chosen]
        # The features outside the best set are ranked by how well they did at this step.
        siblings = parents == parents[chosen[0]]
        ranks = drops[set_index[siblings]].argsort(descending=True, stable=True).argsort()
        scores = beams[0].index_add(0, added[siblings], 1 / (2 + ranks))
        if step + 1 < count and is_below_tolerance(set_logits[best[0]]):
            filled = top_features(scores, valid, torch.tensor(count))
            if is_below_tolerance(predict_without(filled[None])[0]):
                break
    return scores


def fitted_maple(
    unfitted: MAPLE, keywords: Mapping[str, Any], data: EvaluationSet, options: CompareOptions
) -> ComparedMethod:
    """Prepare a MAPLE that is fitted to the compared classes' log-odds, once for each seed."""
    name, model, features = unfitted.get_name(), data.model, data.features
    check_keywords(name, keywords)
    options.require_training(name)
    if not all(x.is_floating_point() for x in features.inputs):
        raise ValueError(f"{name} needs inputs of floats, such as a table's rows.")
    training = FitData(data.runner, model.all_rows(options.training, data.training_args())).encode()
    device, size = model.device_for(features), data.max_examples_per_batch
    limit: dict[str, Any] = {} if size is None else {"internal_batch_size": size}
    maple = copy.copy(unfitted)  # A fit must not change the user's object.
    maple.forward_func = LogOdds(data.runner)

    def score() -> Tensor:
        x, baselines, args = model.to_captum(features.to(device), continuous=False, deleting=False)
        found = maple.attribute(x, baselines, data.classes, args or None, **limit)
        data.runner.charge(len(features), float(model.costs(features).whole.sum()))
        return feature_scores(
            features, tuple(y.to(features.device) for y in format_inputs(found)), "sum"
        )

    def run(seed: int) -> Run:
        started, classes = time.perf_counter(), data.classes.unique().tolist()
        x, _, args = model.to_captum(training.features.to(device), continuous=False, deleting=False)
        torch.rand(())  # compare() repeats a method only if its run changed the random state.
        with evaluating(model.modules):
            maple.fit(x, targets=classes, additional_forward_args=args or None, seed=seed, **limit)
            seconds = time.perf_counter() - started
            scored = timed_run(score, data.runner)
        return replace(scored, fit_queries=len(training), fit_seconds=seconds)

    return ComparedMethod(name, run)
