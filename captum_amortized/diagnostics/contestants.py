"""Any kind of method, as a function from a case to a score per feature."""

import copy
import inspect
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from captum import attr
from torch import Tensor
from tqdm.auto import tqdm

from captum_amortized.base import AmortizedAttribution
from captum_amortized.diagnostics.beam import beam_search
from captum_amortized.diagnostics.case import Case
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_choice, check_count, check_number
from captum_amortized.features.arguments import format_inputs
from captum_amortized.metrics.removal import feature_scores
from captum_amortized.models.batch import Batch
from captum_amortized.models.oracle import Oracle, batch_budget, cut_batches
from captum_amortized.report.word_list import WordList, has_words
from captum_amortized.schemas.interface import Context
from captum_amortized.training.budget import FEWEST_QUERIES
from captum_amortized.training.examples import Examples
from captum_amortized.training.teachers import Settings, Teacher, check_teacher

_N_SAMPLES, _N_STEPS = 200, 50
# NoiseTunnel's own default is a deviation of 1, whatever the scale of the inputs.
_NOISE_SHARE, _NOISY_COPIES = 0.1, 5
_NEED_FLOATS = (attr.LayerGradientShap, attr.LayerConductance, attr.InternalInfluence)
_MOST_FOR_WORD_LIST = 3000
_ENOUGH_FOR_A_TRIAL = 10


@dataclass(frozen=True)
class Terms:
    """What all contestants are given beside the case. The fields are ``compare``'s keywords."""

    training: Any = None
    k: int | float = 0.2
    queries: int | None = None
    show_progress: bool = False


@dataclass(frozen=True)
class Run:
    """``(N, d)`` scores, and what they and any fit cost in all. An unknown cost is NaN."""

    scores: Tensor
    score_kind: str = "additive"
    queries: float = math.nan
    seconds: float = math.nan
    fit_queries: float = 0.0
    fit_seconds: float = 0.0


class Contestant(ABC):
    """One entry of a comparison. What can be wrong with it is found when it is made."""

    name: str

    def __init__(self, entry: Any, options: Mapping[str, Any], case: Case, terms: Terms) -> None:
        self._entry, self._options, self._case, self._terms = entry, dict(options), case, terms
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _scores(self) -> Tensor: ...

    def run(self, seed: int) -> Run:
        """Explain the case. The global generators are seeded already."""
        return self._timed(self._case.oracle)

    def _timed(self, oracle: Oracle) -> Run:
        started, before = time.perf_counter(), oracle.queries
        scores = self._scores()
        return Run(scores, queries=oracle.queries - before, seconds=time.perf_counter() - started)

    def _allow(self, *names: str) -> None:
        if unknown := sorted(set(self._options) - set(names)):
            allowed = f"only {', '.join(names)}" if names else "no options"
            raise ValueError(f"{self.name} takes {allowed}; got {unknown[0]!r}.")

    def _need_training(self) -> None:
        if self._terms.training is None:
            raise ValueError(f"{self.name} must be fitted first: pass training=<other inputs>.")

    def _progress(self, items: Any) -> Any:
        return tqdm(items, desc=self.name, leave=False, disable=not self._terms.show_progress)


def contestant(entry: Any, case: Case, terms: Terms) -> Contestant:
    """Sort an entry of ``compare``'s ``explainers`` by its kind."""
    options: Mapping[str, Any] = {}
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Mapping):
        entry, options = entry
    if isinstance(entry, str):
        check_choice("An explainer's name", entry, _NAMED)
        return _NAMED[entry](entry, options, case, terms)
    if isinstance(entry, Tensor | tuple | list):
        return _Given(entry, options, case, terms)
    check_teacher("An explainer", entry, options)
    model = case.oracle.model
    if isinstance(entry, type) and "layer" in inspect.signature(entry).parameters:
        if model.embedding is None:
            raise ValueError(
                f"Give a layer, as in partial({entry.__name__}, layer=model.embedding)."
            )
        entry = partial(entry, layer=model.embedding)
    made = entry if isinstance(entry, attr.Attribution) else entry(model.forward_func)
    if isinstance(made, AmortizedAttribution):
        is_open = made is not entry and made.output is None
        made = copy.copy(made)
        made.output = case.output if is_open else made.output
        return _Amortized(made, options, case, terms)
    if not isinstance(made, attr.Attribution):
        raise TypeError(f"An explainer's function made a {type(made).__name__}, no attribution.")
    return _Captum((entry, made), options, case, terms)


class _Amortized(Contestant):
    def _prepare(self) -> None:
        self.name, self._is_fitted = self._entry.get_name(), self._entry._state is not None
        if self._is_fitted:
            self._allow()
            self._case.check_asked_alike(self.name, self._entry._fitted())
            return
        if getattr(self._entry, "_is_own", False):
            raise ValueError(
                f"{self.name}(None) explains itself. Fit it, and pass its forward_func."
            )
        self._need_training()
        inspect.signature(self._entry.fit).bind(None, **self._options)
        defaults = vars(self._case.for_other_rows()) | {"show_progress": self._terms.show_progress}
        if self._terms.queries is not None:
            budget = max(self._terms.queries * len(self._case.features), FEWEST_QUERIES)
            defaults["max_queries"] = budget
        self._options = defaults | self._options
        context = Context(**{name: self._options[name] for name in vars(Context())})
        self._case.schema.corpus(self._terms.training, context)

    def run(self, seed: int) -> Run:
        if not self._is_fitted:
            self._entry.fit(self._terms.training, **{"seed": seed} | self._options)
            if self._entry.report.unfinished:
                raise KeyboardInterrupt  # A fit survives Ctrl-C, but would be unfair to compare.
            self._case.check_asked_alike(self.name, self._entry._fitted())
            torch.rand(())  # Marks this run as one that depends on the seed.
        run, report = self._timed(self._entry._fitted().oracle), self._entry.report
        kind = self._entry.score_kind
        return replace(run, score_kind=kind, fit_queries=report.queries, fit_seconds=report.seconds)

    def _scores(self) -> Tensor:
        case, state = self._case, self._entry._fitted()
        # Without a target it must predict for itself, as it would for a user.
        predict = case.target is None
        scored = state.score(self._entry.score, case.features, case.classes, predict=predict)
        scores: Tensor = scored.scores
        return scores


class _Captum(Contestant):
    def _prepare(self) -> None:
        method, made = self._entry
        self.name, queries = type(made).__name__, self._terms.queries
        noise: Settings = ()
        if isinstance(made, attr.NoiseTunnel):
            noise = ((attr.Attribution, "stdevs", _NOISE_SHARE * self._spread()),)
            queries = queries and max(queries // self._options.get("nt_samples", _NOISY_COPIES), 1)
        if isinstance(made, _NEED_FLOATS) and self._case.oracle.model.embedding is not None:
            raise ValueError(
                f"{self.name} cannot read ids. Use GradientShap or IntegratedGradients."
            )
        samples, steps = queries or _N_SAMPLES, queries or _N_STEPS
        counts = self._case.features.valid.sum(dim=1)
        orders = max(round(samples / max(float(counts.float().mean()), 1)), 1)
        settings = (
            (attr.Lime, "n_samples", samples),
            (attr.ShapleyValueSampling, "n_samples", orders),
            (attr.GradientShap | attr.LayerGradientShap, "n_samples", steps),
            (attr.Attribution, "n_steps", max(steps, 2)),
            (attr.Attribution, "perturbations_per_eval", _N_SAMPLES),
            *noise,
        )
        self._teacher = Teacher(f"explainer {self.name}", method, self._options, settings)
        self._one_pass = isinstance(
            made, attr.Saliency | attr.InputXGradient | attr.LayerGradientXActivation
        )
        self._rows = counts.nonzero()[:, 0].cpu()
        if len(self._rows) >= _ENOUGH_FOR_A_TRIAL:
            self._explain(self._rows[counts[self._rows].argmin()][None])

    def _scores(self) -> Tensor:
        features, model = self._case.features, self._case.oracle.model
        budget = batch_budget(model.device_for(features)) // (1 if self._one_pass else _N_STEPS)
        scores = torch.zeros(features.valid.shape, device=features.device)
        for part in self._progress(cut_batches(model.costs(features)[self._rows], budget)):
            found = self._explain(self._rows[part])
            scores[self._rows[part], : found.shape[1]] = found.to(scores)
        return scores

    def _spread(self) -> float:
        """The standard deviation of what noise is added to, which for a text is its embeddings."""
        model, features = self._case.oracle.model, self._case.features
        few = features.take(torch.arange(len(features))[:_N_SAMPLES]).to(model.device_for(features))
        inputs, _, _ = model.captum_arguments(few, continuous=True, deleting=False)
        return float(torch.cat([x.flatten().float() for x in inputs]).std())

    def _explain(self, rows: Tensor) -> Tensor:
        case = self._case
        device = case.oracle.model.device_for(case.features)
        batch = Batch(case.features.take(rows).to(device), case.oracle, ())
        return self._teacher(batch, case.classes[rows].to(device))


class _Given(Contestant):
    name = "Given"

    def _prepare(self) -> None:
        self._allow("reduce")
        entry, case = self._entry, self._case
        if (
            not isinstance(entry, Tensor)
            and entry
            and all(isinstance(x, Explanation) for x in entry)
        ):
            self._run = Run(case.scores_of(entry), entry[0].score_kind)
        else:
            attributions = format_inputs(entry, "attributions")
            reduce = self._options.get("reduce", "mean")
            self._run = Run(feature_scores(case.features, attributions, reduce))

    def run(self, seed: int) -> Run:
        return replace(self._run, fit_queries=math.nan, fit_seconds=math.nan)

    def _scores(self) -> Tensor:
        return self._run.scores


class _Random(Contestant):
    name = "Random"

    def _prepare(self) -> None:
        self._allow()

    def _scores(self) -> Tensor:
        valid = self._case.features.valid
        return torch.rand(valid.shape).to(valid.device) * valid


class _WordList(Contestant):
    name = "Word list"

    def _prepare(self) -> None:
        self._allow("n_texts")
        self._need_training()
        if not has_words(self._case.oracle, self._case.features):
            raise ValueError("A word list needs a classifier whose features are words or tokens.")
        self._size = check_count("n_texts", self._options.get("n_texts", _MOST_FOR_WORD_LIST))
        self._corpus = self._case.schema.corpus(self._terms.training, self._case.for_other_rows())

    def run(self, seed: int) -> Run:
        oracle, size, started = self._case.oracle, self._corpus.size, time.perf_counter()
        rows = torch.arange(size) if size <= self._size else torch.randperm(size)[: self._size]
        features = Examples.load(self._corpus, rows).features
        self._words = WordList(features, oracle.predict(features).argmax(dim=1), oracle.outputs)
        seconds = time.perf_counter() - started
        return replace(super().run(seed), fit_queries=len(features), fit_seconds=seconds)

    def _scores(self) -> Tensor:
        case = self._case
        if case.target is not None:
            return self._words.scores(case.features, case.classes)
        return self._words.scores(case.features, case.oracle.predict(case.features).argmax(dim=1))


class _BeamSearch(Contestant):
    name = "Beam search"

    def _prepare(self) -> None:
        self._allow("width", "tolerance")
        check_count("width", self._options.get("width", 1))
        check_number("tolerance", self._options.get("tolerance", 0), maximum=1)

    def _scores(self) -> Tensor:
        case, features = self._case, self._case.features
        scores = torch.zeros(features.valid.shape, device=features.device)
        for row in self._progress(range(len(features))):
            example, target = features.take(torch.tensor([row])), int(case.classes[row])
            found = beam_search(
                case.oracle, example, case.logits[row], target, self._terms.k, **self._options
            )
            scores[row, : len(found)] = found
        return scores


_NAMED: dict[str, type[Contestant]] = {
    "random": _Random,
    "word list": _WordList,
    "beam search": _BeamSearch,
}
