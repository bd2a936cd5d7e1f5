"""A zero-shot classifier as a module that Captum's methods can call."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.huggingface import is_pipeline
from captum_amortized.core.model import Layers
from captum_amortized.errors import check_choice
from captum_amortized.models.zero_shot.inputs import Hypotheses
from captum_amortized.text.encoding import TextEncoder
from captum_amortized.text.huggingface import HuggingFaceRunner
from captum_amortized.text.options import TokenOptions
from captum_amortized.text.runner import Result
from captum_amortized.text.spans import Splitter
from captum_amortized.text.wrapper import (
    Arguments,
    InputEmbedding,
    TokenWrapper,
    model_and_tokenizer,
)

TASK = "zero-shot-classification"

_DEFAULT_TEMPLATE = "This example is {}."
_N_SAMPLED_TOKENS = 1000


class ZeroShotClassifier(TokenWrapper):
    """A zero-shot classifier, which takes a text's token ids and returns a logit for each label.

    Its probabilities are the scores of the ``"zero-shot-classification"`` pipeline. Only the text's
    words are features. One prediction runs the model once for each label.

    Args:
        model: That pipeline, or a Hugging Face model of natural language inference.
        tokenizer: The model's fast tokenizer. A pipeline brings its own.
        granularity: What a feature is, as in :class:`TextClassifier`.
        removal: How a feature is removed, as in :class:`TextClassifier`.
        max_length: The most tokens in a text and one hypothesis together.
        labels: The candidate labels. This and the next two default to the pipeline's settings.
        hypothesis_template: The sentence that states a label, with ``{}`` in the label's place.
        multi_label: Whether each label is judged alone, instead of against the others.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        granularity: str | Splitter = "word",
        removal: str = "delete",
        max_length: int | None = None,
        *,
        labels: Sequence[str] | None = None,
        hypothesis_template: str | None = None,
        multi_label: bool | None = None,
    ) -> None:
        super().__init__()
        self._pipeline = model if is_pipeline(model) else None
        self.model, self.tokenizer = model_and_tokenizer(model, tokenizer, [TASK])
        own = model._preprocess_params | model._postprocess_params if is_pipeline(model) else {}
        self.labels = _checked_labels(own.get("candidate_labels") if labels is None else labels)
        if hypothesis_template is None:
            hypothesis_template = own.get("hypothesis_template", _DEFAULT_TEMPLATE)
        check_choice("multi_label", multi_label, (None, True, False))
        multi_label = own.get("multi_label", False) if multi_label is None else multi_label
        self.hypothesis_template = hypothesis_template
        self.multi_label = bool(multi_label) or len(self.labels) == 1

        self._runner = runner = HuggingFaceRunner(self.model, self.tokenizer)
        self._entailment = entailment_index(runner.inner.config)
        if self._entailment is None:
            raise ValueError(
                "A zero-shot classifier needs a model of natural language inference, with a label "
                f"named 'entailment'. This one has {list(runner.inner.config.label2id)!r:.80}."
            )
        self._input_embedding = InputEmbedding(runner.embedding)
        self._pair_limit = limit = self._length_limit(max_length)
        pairs = TextEncoder(self.tokenizer, "word", "delete", None, runner.pad_id, fixed=1)
        self._hypotheses = Hypotheses(pairs, _stated(self.labels, hypothesis_template), limit)
        self._label_tokens = pairs.encode([(f" {label}", "") for label in self.labels])
        text_limit = limit and limit - int(self._hypotheses.n_added.min())
        self._set_encoder(granularity, removal, text_limit, TokenOptions())

    @property
    def max_length(self) -> int | None:
        """The most tokens in a text and one hypothesis together."""
        return self._pair_limit

    def _run(
        self,
        ids: Tensor,
        args: Arguments,
        layers: Layers = (),
        *,
        trim: bool = True,
        singly: bool = False,
    ) -> Result:
        """The states are those beside the likeliest label, and then their mean over the labels."""
        attention, _, embeddings = args
        hypotheses, keep_end = self._hypotheses, self.tokenizer.truncation_side == "left"
        pair_ids, *pair_args = hypotheses.tokens(ids, attention, keep_end=keep_end)
        assert pair_ids is not None
        if (embeddings := self._input_embedding.if_hooked(ids, embeddings)) is not None:
            embeddings = hypotheses.embeddings(embeddings, self._runner.embedding)
        found, states = super()._run(pair_ids, (*pair_args, embeddings), layers, singly=singly)
        found = found.float().unflatten(0, (len(ids), -1))
        logits = found[..., self._entailment]
        if self.multi_label:  # The pipeline takes the opposite end of the labels for contradiction.
            logits = logits - found[..., -1 if self._entailment == 0 else 0]
        rows, best = torch.arange(len(ids), device=ids.device), logits.argmax(dim=1)
        own = (hypotheses.text_states(x, ids.shape[1]) for x in states)
        return logits, [y for x in own for y in (x[rows, best], x.mean(dim=1))]

    def _label_likeness(self, ids: Tensor) -> Tensor:
        """Return the ``(B, L, K)`` cosines of the tokens' input embeddings with each label's."""
        embed, labels, size = self._runner.embedding, self._label_tokens, len(self.tokenizer)
        # All embeddings share a direction, which is estimated from a sample and taken out.
        sample = torch.arange(0, size, max(size // _N_SAMPLED_TOKENS, 1), device=ids.device)
        center = embed(sample[None]).float().mean(dim=1)
        words, names = (embed(x.to(ids.device)).float() - center for x in (ids, labels.input_ids))
        names = (names * (labels.feature_mask.to(ids.device) > 0)[..., None]).sum(dim=1)
        return F.normalize(words, dim=2) @ F.normalize(names, dim=1).T

    def _keywords(self) -> dict[str, Any]:
        return super()._keywords() | {
            "labels": list(self.labels),
            "hypothesis_template": self.hypothesis_template,
            "multi_label": self.multi_label,
        }

    @property
    def _embedding(self) -> nn.Module:
        return self._input_embedding

    @property
    def _reads_pairs(self) -> bool:
        return False


def entailment_index(config: Any) -> int | None:
    """Return the index of the output that means entailment, if the model has one."""
    labels = config.label2id.items()
    return next((int(i) for name, i in labels if name.lower().startswith("entail")), None)


def _checked_labels(labels: Any) -> tuple[str, ...]:
    if labels is None:
        raise ValueError(
            "A zero-shot classifier needs its candidate labels: pass "
            "ZeroShotClassifier(model, labels=[...]), or give the pipeline candidate_labels."
        )
    found = () if isinstance(labels, str) or not hasattr(labels, "__iter__") else tuple(labels)
    are_names = all(isinstance(x, str) and x.strip() for x in found)
    if not found or not are_names or len(set(found)) < len(found):
        raise ValueError(
            f"labels must be a list of different, non-empty strings; got {labels!r:.80}."
        )
    return tuple(map(str, found))


def _stated(labels: Sequence[str], template: Any) -> list[str]:
    try:
        hypotheses = [template.format(label) for label in labels]
    except (AttributeError, LookupError, ValueError):
        hypotheses = [template]
    if hypotheses[0] == template:
        raise ValueError(f"hypothesis_template must hold one {{}} for the label; got {template!r}.")
    return hypotheses
