"""A model with some inputs, prepared once for any number of methods and metrics."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_choice
from captum_amortized.explaining import explanations_of
from captum_amortized.features.text import TextFeatures
from captum_amortized.inference import Scored
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.oracle import Oracle, run_model
from captum_amortized.models.outputs import OUTPUT_KINDS
from captum_amortized.models.table_model import TableModel
from captum_amortized.models.targets import Target, resolve_target
from captum_amortized.models.text_classifier import TextClassifier
from captum_amortized.schemas.factory import learn_schema
from captum_amortized.schemas.interface import Context
from captum_amortized.state import FittedState


class Case:
    """The question that every method is asked.

    Attributes:
        oracle: The model.
        features: The inputs.
        context: The same as Captum's arguments, to go with ``features.inputs``.
        logits: The model's answers.
        classes: The class to explain for each input.
        seconds: How long it took to predict them all.
    """

    def __init__(
        self,
        model: ExplainedModel,
        inputs: Any,
        given: Context,
        *,
        target: Target = None,
        output: str | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        check_choice("output", output, (None, *OUTPUT_KINDS))
        self.schema, corpus = learn_schema(model, inputs, given, feature_names)
        self._chunk = corpus.load(torch.arange(corpus.size))
        self.features = features = self._chunk.features
        self.given, self.context, self.target, self.output = given, given, target, output
        if isinstance(features, TextFeatures):
            self.context = Context(features.baselines[0], features.groups[0] + 1, features.args[:2])

        run_model(model, features, rows=torch.tensor([0]))  # A first call is slower than others.
        started = time.perf_counter()
        raw = run_model(model, features)
        self.seconds = time.perf_counter() - started
        outputs = model.describe_outputs(raw, output)
        self.oracle, self.logits = Oracle(model, outputs), outputs.to_logits(raw)
        classes = resolve_target(target, len(features), outputs)
        classes = outputs.predicted(self.logits) if classes is None else classes
        self.classes = classes.to(features.device)

    def attributions(self, scores: Tensor) -> Tensor | tuple[Tensor, ...]:
        """``(N, d)`` scores in the inputs' shapes."""
        spread = self.features.spread(scores)
        return spread[0] if len(spread) == 1 else spread

    def measure(self, metric: Callable[..., Tensor], scores: Tensor, **keywords: Any) -> Tensor:
        """A metric of ``(N, d)`` scores. For regression, features are ranked by magnitude."""
        outputs, inputs = self.oracle.outputs, self.features.inputs
        return metric(
            self.oracle.model.forward_func,
            inputs[0] if len(inputs) == 1 else inputs,
            self.attributions(outputs.importance(scores)),
            target=self.target,
            output=outputs.kind,
            **vars(self.context) | keywords,
        )

    def explanations(self, scores: Tensor, score_kind: str) -> list[Explanation]:
        """``(N, d)`` scores with the features' names and the predictions."""
        outputs, scored = self.oracle.outputs, Scored(scores, self.logits)
        return list(explanations_of(self._chunk, scored, self.classes, outputs, score_kind))

    def scores_of(self, explanations: Sequence[Explanation]) -> Tensor:
        """The inverse of ``explanations``."""
        if len(explanations) != len(self.features):
            raise ValueError(
                f"Got {len(explanations)} explanations for {len(self.features)} inputs."
            )
        for row, explanation in enumerate(explanations):
            if explanation.features != self._chunk.describe(row)["features"]:
                raise ValueError(f"Explanation {row} has other features than input {row}.")
        valid = self.features.valid
        flat = torch.tensor(
            [score for x in explanations for score in x.scores], device=valid.device
        )
        return torch.zeros_like(valid, dtype=flat.dtype).masked_scatter(valid, flat)

    def check_asked_alike(self, name: str, state: FittedState) -> None:
        """Raise unless a fitted explainer answers for these very features and this removal."""
        ours, theirs = self.oracle.model.forward_func, state.oracle.model.forward_func
        vocabularies = (
            x.tokenizer.get_vocab() if isinstance(x, TextClassifier) else None
            for x in (ours, theirs)
        )
        if ours is not theirs and next(vocabularies) != next(vocabularies):
            raise ValueError(f"{name} reads other tokens than this model. Pass its forward_func.")
        if isinstance(ours, TableModel) and ours is not theirs:
            raise ValueError(f"{name} encodes its rows in its own way. Pass its forward_func.")
        read, own = state.schema.features(self.features.inputs, self.context), self.features
        columns = {getattr(x, "columns", None) for x in (self.schema, state.schema)} - {None}
        meanings = {x.outputs.describe() for x in (self.oracle, state.oracle)}
        differences = {
            "feature_mask": any(
                (a != b).any() for a, b in zip(read.groups, own.groups, strict=True)
            ),
            "baselines": any(
                (a != b).any() for a, b in zip(read.baselines, own.baselines, strict=True)
            ),
            "order of columns": len(columns) > 1,
            "output": len(meanings) > 1,
        }
        for keyword in filter(differences.get, differences):
            raise ValueError(f"{name} was fitted with another {keyword}. Give the same one here.")

    def for_other_rows(self) -> Context:
        """The context of training inputs: what the user's says about any input."""
        shared = self.given.for_other_rows(len(self.features), "training")
        return replace(self.given, additional_forward_args=shared.additional_forward_args)
