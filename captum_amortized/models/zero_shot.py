"""Zero-shot classifiers: models of natural language inference, asked about each label."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import Features
from captum_amortized.core.model import Costs, Layers, Rows, Sample, setting
from captum_amortized.core.modules import calling, is_pipeline
from captum_amortized.core.reference import OwnCall
from captum_amortized.core.scope import current_scope
from captum_amortized.errors import check_choice
from captum_amortized.text.callables import HuggingFaceRunner
from captum_amortized.text.encoding import TextEncoder
from captum_amortized.text.features import feature_means
from captum_amortized.text.runner import Result
from captum_amortized.text.spans import Splitter
from captum_amortized.text.token_model import (
    Arguments,
    InputEmbedding,
    TokenModel,
    TokenWrapper,
    model_and_tokenizer,
)

_TASK = "zero-shot-classification"
_DEFAULT_TEMPLATE = "This example is {}."
_N_SAMPLED_TOKENS = 1000
# The log-odds that a word is first estimated to add, for each unit of its likeness to the label.
_EFFECT_PER_COSINE = 5.0
_PREMISE = "a"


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

    labels: tuple[str, ...] = setting("labels", "The candidate labels.")
    hypothesis_template: str = setting("hypothesis_template", "The sentence that states a label.")
    multi_label: bool = setting("multi_label", "Whether each label is judged alone.")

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
        rule = {"granularity": granularity, "removal": removal, "max_length": max_length}
        task = {"hypothesis_template": hypothesis_template, "multi_label": multi_label}
        super().__init__(ZeroShotModel, model, tokenizer, **rule, **task, labels=labels)


class ZeroShotModel(TokenModel):
    """One prediction runs the model on the text with the hypothesis of each label."""

    kind = "zero_shot"
    wrapper = ZeroShotClassifier
    _reads_pairs = False

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        labels: Sequence[str] | None = None,
        hypothesis_template: str | None = None,
        multi_label: bool | None = None,
        **rule: Any,
    ) -> None:
        module, tokenizer = model_and_tokenizer(model, tokenizer, [_TASK])
        own = model._preprocess_params | model._postprocess_params if is_pipeline(model) else {}
        self._labels = labels = _checked_labels(
            own.get("candidate_labels") if labels is None else labels
        )
        if hypothesis_template is None:
            hypothesis_template = own.get("hypothesis_template", _DEFAULT_TEMPLATE)
        check_choice("multi_label", multi_label, (None, True, False))
        multi_label = own.get("multi_label", False) if multi_label is None else multi_label
        self._is_multilabel = bool(multi_label) or len(labels) == 1

        runner = HuggingFaceRunner(module, tokenizer)
        self._entailment = _entailment_index(runner.inner.config)
        self._embedding = InputEmbedding(runner.embedding)
        facts = {
            "output_kind": "multilabel" if self._is_multilabel else "logits",
            "output_names": labels,
            "n_evidence": 2,
            "has_first_estimate": True,
            "embedding": self._embedding,
            "modules": [module, self._embedding],
        }
        rule |= {"hypothesis_template": hypothesis_template, "multi_label": self._is_multilabel}
        super().__init__(model, tokenizer, runner, facts, labels=labels, **rule)
        limit = self._encoder.max_length
        pairs = TextEncoder(tokenizer, "word", "delete", None, runner.pad_id, fixed=1)
        self._hypotheses = Hypotheses(pairs, _stated(labels, hypothesis_template), limit)
        self._label_tokens = pairs.encode([(f" {label}", "") for label in labels])
        self._encoder = self._encoder_for(
            runner, limit and limit - int(self._hypotheses.n_added.min())
        )

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        return is_pipeline(model) and model.task == _TASK

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        """Add each word's likeness to the likeliest label, and how far that exceeds the mean."""
        logits, states = super().read(features, layers)
        cosines = self._label_likeness(features.inputs[0].clamp(min=0))
        likeness = _EFFECT_PER_COSINE * feature_means(features, cosines)
        best = likeness.take_along_dim(logits.argmax(dim=1).view(-1, 1, 1), dim=2)
        return logits, torch.cat([states, best, best - likeness.mean(dim=2, keepdim=True)], dim=2)

    def costs(self, features: Features) -> Costs:
        (whole, savings), count = super().costs(features), len(self._labels)
        assert savings is not None
        return Costs(count * whole + int(self._hypotheses.n_added.sum()), lambda: count * savings())

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterator[OwnCall]:
        if (pipeline := self._pipeline) is None:
            return
        settings = {x: self.settings[x] for x in ("hypothesis_template", "multi_label")}
        for text, logits in zip(*self._few_outputs(rows, 1), strict=True):
            with calling(self.modules):
                answer = pipeline(text, list(self._labels), **settings)
            found = logits.sigmoid() if self._is_multilabel else logits.softmax(dim=0)
            own = list(zip(answer["labels"], answer["scores"], strict=True))
            yield OwnCall(pipeline, text, own, list(zip(self._labels, found.tolist(), strict=True)))

    def _run(
        self, ids: Tensor, args: Arguments, layers: Layers = (), *, trim: bool = True
    ) -> Result:
        """The states are those beside the likeliest label, and then their mean over the labels."""
        attention, _, embeddings = args
        hypotheses, keep_end = self._hypotheses, self.info.tokenizer.truncation_side == "left"
        pair_ids, *pair_args = hypotheses.tokens(ids, attention, keep_end=keep_end)
        assert pair_ids is not None
        if (embeddings := self._embedding.if_hooked(ids, embeddings)) is not None:
            embeddings = hypotheses.embeddings(embeddings, self._runner.embedding)
        run, width = super()._run, pair_ids.shape[1]

        def run_pairs(rows: Tensor) -> Result:
            taken = [None if x is None else x[rows] for x in (*pair_args, embeddings)]
            return run(pair_ids[rows], taken, layers)

        parts = current_scope().map(run_pairs, torch.arange(len(pair_ids)), width)
        states = [torch.cat(x) for x in zip(*(own for _, own in parts), strict=True)]
        found = torch.cat([own for own, _ in parts]).float().unflatten(0, (len(ids), -1))
        logits = found[..., self._entailment]
        if self._is_multilabel:  # The pipeline takes the labels' other end for contradiction.
            logits = logits - found[..., -1 if self._entailment == 0 else 0]
        rows, best = torch.arange(len(ids), device=ids.device), logits.argmax(dim=1)
        own = (hypotheses.text_states(x, ids.shape[1]) for x in states)
        return logits, [y for x in own for y in (x[rows, best], x.mean(dim=1))]

    def _label_likeness(self, ids: Tensor) -> Tensor:
        """Return the ``(B, L, K)`` cosines of the tokens' input embeddings with each label's."""
        embed, labels, size = self._runner.embedding, self._label_tokens, len(self.info.tokenizer)
        # All embeddings share a direction, which is estimated from a sample and taken out.
        sample = torch.arange(0, size, max(size // _N_SAMPLED_TOKENS, 1), device=ids.device)
        center = embed(sample[None]).float().mean(dim=1)
        words, names = (
            embed(x.to(ids.device)).float() - center for x in (ids, labels.input_ids.view(1, -1))
        )
        names = (
            names.view(*labels.input_ids.shape, -1)
            * (labels.feature_mask.to(ids.device) > 0)[..., None]
        ).sum(dim=1)
        return F.normalize(words, dim=2) @ F.normalize(names, dim=1).T


class Hypotheses:
    """The tokens that stand before and after a text, in its pair with each of ``K`` hypotheses.

    Attributes:
        n_added: ``(K,)``: how many more tokens each pair has than the text alone.
    """

    def __init__(self, encoder: TextEncoder, hypotheses: Sequence[str], limit: int | None) -> None:
        """``encoder`` must have ``fixed=1`` and no limit. A pair has at most ``limit`` tokens."""
        alone = encoder.encode([_PREMISE])
        pairs = encoder.encode([(_PREMISE, hypothesis) for hypothesis in hypotheses])
        self._n_before, end = _text_span(alone.feature_mask[0])
        self._n_after = alone.input_ids.shape[1] - end
        self._start, self._end = _text_span(pairs.feature_mask[0])
        self._pairs = pairs.input_ids, pairs.attention_mask, pairs.token_type_ids
        self.n_added = pairs.attention_mask.sum(dim=1) - alone.input_ids.shape[1]
        self._limit = limit
        if limit is not None and int(pairs.attention_mask.sum(dim=1).max()) > limit:
            raise ValueError(f"max_length={limit} leaves no room for a text beside the labels.")

    def __len__(self) -> int:
        return len(self.n_added)

    def tokens(
        self, ids: Tensor, attention: Tensor, *, keep_end: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the ids, attention mask and token types of the ``B * K`` pairs of ``B`` texts.

        The texts' own special tokens and padding are left in, with no attention. A text is cut
        where a pair would be too long, at its start if ``keep_end``.
        """
        own_ids, own_attention, types = (
            None if x is None else x.to(ids.device) for x in self._pairs
        )
        assert own_ids is not None
        assert own_attention is not None
        gates, attention = attention, attention.bool().long()
        lengths = attention.sum(dim=1, keepdim=True)
        before, after = attention.cumsum(dim=1) - 1, lengths - attention.cumsum(dim=1)
        is_text = (attention.bool() & (before >= self._n_before) & (after >= self._n_after))[
            :, None
        ]
        if self._limit is not None:
            place = (after + self._n_before if keep_end else before + self._n_after)[:, None]
            is_text = is_text & (place < self._limit - self.n_added.to(ids.device)[:, None])
        if types is not None:
            types = self._around(
                types[:, self._start, None].expand(len(ids), -1, ids.shape[1]), types
            )
        return (
            self._around(ids[:, None], own_ids),
            self._around(is_text * gates[:, None], own_attention),
            types,
        )

    def embeddings(self, embeddings: Tensor, table: torch.nn.Module) -> Tensor:
        """Return the pairs' embeddings, from the texts' ``(B, L, E)`` embeddings."""
        own = table(self._pairs[0].to(embeddings.device)).to(embeddings.dtype)
        return self._around(embeddings[:, None], own)

    def text_states(self, states: Tensor, width: int) -> Tensor:
        """Return the ``(B, K, width, H)`` part of the pairs' states that belongs to the texts."""
        own = states[:, self._start : self._start + width]
        return own.reshape(-1, len(self), *own.shape[1:])

    def _around(self, texts: Tensor, pairs: Tensor) -> Tensor:
        """Put ``(B, 1 or K, L, ...)`` texts in place of the premise of ``(K, T, ...)`` pairs."""
        pairs = pairs.expand(len(texts), *pairs.shape)
        texts = texts.expand(*pairs.shape[:2], *texts.shape[2:])
        parts = [pairs[:, :, : self._start], texts, pairs[:, :, self._end :]]
        return torch.cat(parts, dim=2).flatten(0, 1)


def _text_span(feature_mask: Tensor) -> tuple[int, int]:
    places = feature_mask.nonzero()[:, 0]
    return int(places[0]), int(places[-1]) + 1


def _entailment_index(config: Any) -> int:
    for name, index in config.label2id.items():
        if name.lower().startswith("entail"):
            return int(index)
    raise ValueError(
        "A zero-shot classifier needs a model of natural language inference, with a label named "
        f"'entailment'. This one has {list(config.label2id)!r:.80}."
    )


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
