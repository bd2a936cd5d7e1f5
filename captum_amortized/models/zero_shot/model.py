"""A ``ZeroShotClassifier`` as an explained model."""

from typing import Any

import torch
from torch import Tensor

from captum_amortized.core.features import Features
from captum_amortized.core.huggingface import is_pipeline
from captum_amortized.core.model import Layers
from captum_amortized.core.modules import calling, name_of
from captum_amortized.core.pipeline import describe_cause, private_copy
from captum_amortized.core.rows import Rows
from captum_amortized.core.tolerance import is_half_precision, values_differ
from captum_amortized.models.zero_shot.wrapper import TASK, ZeroShotClassifier
from captum_amortized.text.token_model import TokenModel, feature_means

# The log-odds that a word is first estimated to add, for each unit of its likeness to the label.
_EFFECT_PER_COSINE = 5.0


class ZeroShotModel(TokenModel):
    """A model of natural language inference, asked about one hypothesis for each label."""

    kind = "zero_shot"
    wrapper = ZeroShotClassifier
    forward_func: ZeroShotClassifier

    def __init__(self, classifier: ZeroShotClassifier) -> None:
        super().__init__(
            classifier,
            name=name_of(classifier._runner.inner),
            wrapped=classifier.model,
            output_kind="multilabel" if classifier.multi_label else "logits",
            output_names=classifier.labels,
            n_evidence=2,
            has_first_estimate=True,
            **classifier._runner.facts() | {"embedding": classifier._embedding},
        )

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        """Add each word's likeness to the likeliest label, and how far that exceeds the mean."""
        logits, states = super().read(features, layers)
        cosines = self.forward_func._label_likeness(features.inputs[0].clamp(min=0))
        likeness = _EFFECT_PER_COSINE * feature_means(features, cosines)
        best = likeness.take_along_dim(logits.argmax(dim=1).view(-1, 1, 1), dim=2)
        return logits, torch.cat([states, best, best - likeness.mean(dim=2, keepdim=True)], dim=2)

    def costs(self, features: Features) -> Tensor:
        hypotheses = self.forward_func._hypotheses
        return len(hypotheses) * super().costs(features) + int(hypotheses.n_added.sum())

    def feature_costs(self, features: Features) -> Tensor | None:
        costs = super().feature_costs(features)
        return None if costs is None else len(self.forward_func.labels) * costs

    def find_mismatch(self, features: Features, raw: Tensor, rows: Rows | None) -> str | None:
        classifier = self.forward_func
        if (
            classifier._pipeline is None
            or classifier.tokenizer is not classifier._pipeline.tokenizer
        ):
            return None
        if (few := self._few_outputs(self._probe_texts() if rows is None else rows, 1)) is None:
            return None
        [text], [logits] = few
        settings = {x: getattr(classifier, x) for x in ("hypothesis_template", "multi_label")}
        with calling([classifier.model]):
            answer = private_copy(classifier._pipeline)(text, list(classifier.labels), **settings)
        scores = dict(zip(answer["labels"], answer["scores"], strict=True))
        own = torch.tensor([scores.get(label, 0.0) for label in classifier.labels])
        found = logits.sigmoid() if classifier.multi_label else logits.softmax(dim=0)
        if not values_differ(own, found, half=is_half_precision(self.dtype)):
            return None
        return (
            f"For {text!r:.60} the pipeline gives {answer['labels'][0]!r} a score of "
            f"{answer['scores'][0]:.4f}, which is not the prediction to be explained. "
            f"{describe_cause(classifier._pipeline)}"
        )

    @classmethod
    def _recognises(cls, model: Any) -> bool:
        return is_pipeline(model) and model.task == TASK
