"""A model and some inputs, encoded and predicted once for any number of methods and metrics."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import ne
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs, Target, resolve_target
from captum_amortized.core.batch import Scored
from captum_amortized.core.model import ExplainedModel
from captum_amortized.core.outputs import OUTPUT_KINDS
from captum_amortized.core.runner import QueryRunner
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_choice
from captum_amortized.explaining.describing import explanations_of
from captum_amortized.metrics.faithfulness import Halves
from captum_amortized.metrics.removal import Experiment
from captum_amortized.progress import progress_bar
from captum_amortized.state import FittedState


class EvaluationSet:
    """The inputs and target classes that every compared method explains.

    Attributes:
        model: The model, bound to the inputs.
        args: The Captum arguments that go with ``features.inputs``.
        classes: The class to explain for each input.
        seconds: How long it took to predict all the inputs.
    """

    def __init__(
        self,
        model: ExplainedModel,
        inputs: Any,
        user_args: CaptumArgs,
        *,
        target: Target = None,
        output: str | None = None,
        feature_names: Sequence[str] | None = None,
        max_examples_per_batch: int | None = None,
    ) -> None:
        check_choice("output", output, (None, *OUTPUT_KINDS))
        model, rows = model.bind(inputs, user_args, feature_names)
        self.runner = runner = QueryRunner(model, max_examples_per_batch)
        self.model, self._encoded = model, runner.encode(rows)
        self.features = features = self._encoded.features
        self._user_args, self.args = user_args, self._encoded.captum_args or user_args
        self.target, self.output = target, output
        self.max_examples_per_batch = max_examples_per_batch

        runner.raw(features, rows=torch.tensor([0]))  # Warm up before timing.
        started = time.perf_counter()
        raw = runner.raw(features)
        self.seconds = time.perf_counter() - started
        runner.infer_outputs(raw, decisions := runner.decide(features), output)
        self.logits, self.decisions = runner.outputs.to_logits(raw), decisions
        classes = resolve_target(target, len(features), runner.outputs)
        classes = runner.outputs.decided(self.logits, decisions) if classes is None else classes
        self.classes = classes.to(features.device)
        self._halves: dict[frozenset[tuple[str, int]], Halves] = {}

    def attributions(self, scores: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Return ``(N, d)`` feature scores in the inputs' shapes, as Captum's methods do."""
        spread = self.features.spread(scores)
        return spread[0] if len(spread) == 1 else spread

    def measure(self, metric: Callable[..., Tensor], scores: Tensor, **keywords: Any) -> Tensor:
        """Apply a metric to ``(N, d)`` scores. For regression, features are ranked by magnitude."""
        outputs, inputs = self.runner.outputs, self.features.inputs
        if self.max_examples_per_batch is not None:  # A user's own metric need not take it.
            keywords["max_examples_per_batch"] = self.max_examples_per_batch
        return metric(
            self.model.forward_func,
            inputs[0] if len(inputs) == 1 else inputs,
            self.attributions(outputs.importance(scores)),
            target=self.target,
            output=outputs.kind,
            **vars(self.args) | keywords,
        )

    def lds(self, scores: Tensor, **settings: int) -> Tensor:
        """Return the LDS of ``(N, d)`` scores. All methods share the model's answers."""
        if (key := frozenset(settings.items())) not in self._halves:
            experiment = Experiment(self.runner, self.features, scores, self.logits, self.classes)
            self._halves[key] = Halves(experiment.log_odds, self.features.valid, **settings)
        return self._halves[key].correlation(scores)

    def explanations(self, scores: Tensor, score_kind: str) -> list[Explanation]:
        """Turn ``(N, d)`` scores into an ``Explanation`` for each input."""
        scored = Scored(scores, self.logits)
        return list(explanations_of(self._encoded, scored, self.classes, self.runner, score_kind))

    def scores_of(self, explanations: Sequence[Explanation]) -> Tensor:
        """Return the ``(N, d)`` scores in ``explanations``, which must be of these inputs."""
        if len(explanations) != len(self.features):
            raise ValueError(
                f"Got {len(explanations)} explanations for {len(self.features)} inputs."
            )
        for row, explanation in enumerate(explanations):
            if explanation.features != self._encoded.describe(row)["features"]:
                raise ValueError(f"Explanation {row} does not have the features of input {row}.")
        valid = self.features.valid
        flat = torch.tensor(
            [score for x in explanations for score in x.scores], device=valid.device
        )
        return torch.zeros_like(valid, dtype=flat.dtype).masked_scatter(valid, flat)

    def marks(self, rationales: Sequence[Any]) -> list[np.ndarray]:
        """Return 1 for each feature in an input's rationale: marks, or spans of characters."""
        if len(rationales) != len(self.features):
            raise ValueError(f"Got {len(rationales)} rationales for {len(self.features)} inputs.")
        found = []
        for row, marks in enumerate(map(np.asarray, rationales)):
            described = self._encoded.describe(row)
            is_pair, offsets = isinstance(described.get("text"), tuple), described.get("offsets")
            if offsets and marks.shape[1:] == (2 + is_pair,):
                starts, ends, segments = np.c_[offsets, described["segments"]].T[..., None]
                is_own = segments == (marks[:, 0] if is_pair else 0)
                marks = (is_own & (starts < marks[:, -1]) & (marks[:, -2] < ends)).any(axis=1)
            if marks.shape != (count := len(described["features"]),) or not marks.any():
                raise ValueError(
                    f"Rationale {row} must mark at least one of its input's {count} features, "
                    "with a 0 or 1 for each or with spans of characters: (start, end), or for a "
                    "pair of texts (0 or 1, start, end)."
                )
            found.append(marks)
        return found

    def check_same_features(self, name: str, state: FittedState) -> None:
        """Raise unless explainer ``name`` was fitted with these groups, baselines and outputs."""
        if (difference := _encoding_difference(self.model, state.model)) is not None:
            raise ValueError(f"{name} {difference}.")
        theirs, ours = state.model.from_captum(self.features.inputs, self.args), self.features
        output_kinds = {x.outputs.describe() for x in (self.runner, state.runner)}
        differences = {
            "feature_mask": any(
                (a != b).any() for a, b in zip(theirs.groups, ours.groups, strict=True)
            ),
            "baselines": any(
                (a != b).any() for a, b in zip(theirs.baselines, ours.baselines, strict=True)
            ),
            "output": len(output_kinds) > 1,
        }
        for keyword in filter(differences.get, differences):
            raise ValueError(f"{name} was fitted with another {keyword}. Give the same one here.")

    def training_args(self) -> CaptumArgs:
        """Return the user's Captum arguments for the training inputs. None may differ by row."""
        shared = self._user_args.for_other_rows(len(self.features), "training")
        return replace(self._user_args, additional_forward_args=shared.additional_forward_args)


def _encoding_difference(ours: ExplainedModel, theirs: ExplainedModel) -> str | None:
    """Say how an explainer's model turns inputs into other tensors than ours does, if so."""
    tokenizers = [x.info.tokenizer for x in (ours, theirs)]
    vocabularies: Iterable[object] = (getattr(x, "get_vocab", dict)() for x in tokenizers)
    if tokenizers[0] is not tokenizers[1] and ne(*vocabularies):
        return "reads other tokens than this model. Pass its forward_func"
    if ours.settings.get("table") is not theirs.settings.get("table"):
        return "encodes its rows in its own way. Pass its forward_func"
    if ours.info.freezes_backbone and ours.info.granularity != theirs.info.granularity:
        return "was fitted with another granularity. Pass its forward_func"
    columns = {str(x.save().settings.get("bound", {}).get("columns")) for x in (ours, theirs)}
    if ours.info.has_fixed_shapes and len(columns - {"None"}) > 1:
        return "was fitted with another order of columns. Give the same one here"
    return None


@dataclass(frozen=True)
class CompareOptions:
    """The keywords of ``compare`` that apply to every method."""

    training: Any = None
    k: int | float = 0.2
    queries: int | None = None
    show_progress: bool = False

    def require_training(self, name: str) -> None:
        """Raise if there are no training inputs for the method ``name``."""
        if self.training is None:
            raise ValueError(f"{name} must be fitted first: pass training=<other inputs>.")

    def progress(self, items: Iterable[Any], name: str) -> Any:
        """Iterate over ``items`` with a progress bar, if the user wants one."""
        return progress_bar(items, desc=name, leave=False, disable=not self.show_progress)


@dataclass(frozen=True)
class Run:
    """A method's ``(N, d)`` scores, and the total cost of scoring and fitting; NaN if unknown."""

    scores: Tensor
    score_kind: str = "additive"
    queries: float = math.nan
    seconds: float = math.nan
    fit_queries: float = 0.0
    fit_seconds: float = 0.0
    #: A classifier that explains itself is measured on its own predictions.
    own_data: EvaluationSet | None = None


class ComparedMethod(NamedTuple):
    """A method whose arguments have been checked, ready to explain the evaluation set.

    Attributes:
        run: Maps a seed to a run. The caller has already seeded the global generators with it.
        settings: The keywords that tell it from other variants of its method.
    """

    name: str
    run: Callable[[int], Run]
    settings: Mapping[str, Any] = MappingProxyType({})


def timed_run(score: Callable[[], Tensor], runner: QueryRunner) -> Run:
    """Call ``score``, and record its time and the queries that it sends through ``runner``."""
    started, before = time.perf_counter(), runner.queries
    scores = score()
    return Run(scores, queries=runner.queries - before, seconds=time.perf_counter() - started)


def check_keywords(name: str, keywords: Mapping[str, Any], *allowed: str) -> None:
    """Raise if the method ``name`` was given a keyword that is not ``allowed``."""
    if unknown := sorted(set(keywords) - set(allowed)):
        accepted = f"only {', '.join(allowed)}" if allowed else "no options"
        raise ValueError(f"{name} takes {accepted}; got {unknown[0]!r}.")
