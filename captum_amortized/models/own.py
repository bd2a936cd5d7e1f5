"""The classifier that a self-explaining method trains when it is given no model."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from captum_amortized.features.core import Features, Tensors
from captum_amortized.features.encoding import DELETED, TextEncoder
from captum_amortized.features.text import TextFeatures, captum_features, split_inputs
from captum_amortized.models.lexicon import Lexicon
from captum_amortized.models.modules import evaluating
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.models.text import TokenizedModel
from captum_amortized.models.text_classifier import TextClassifier

_LEARNED_WIDTH = 64
_LEARNED_SCALE = 0.1


class OwnClassifier(TextClassifier):
    """A ``TextClassifier`` around a method's own networks, for metrics and Captum's methods.

    Attributes:
        embedding: The token embeddings: those of the user's encoder, given ones, or learned ones.
        learns_embedding: Whether they are the last.
        outputs: What it predicts.
    """

    outputs: OutputSpace | None = None

    def __init__(self, lexicon: Lexicon, embedding: nn.Module | None, granularity: str) -> None:
        nn.Module.__init__(self)
        self.lexicon, self.tokenizer, self.training = lexicon, lexicon.tokenizer, False
        pad_id = getattr(self.tokenizer, "pad_token_id", None) or 0
        self._encoder = TextEncoder(self.tokenizer, granularity, "delete", None, pad_id)
        if lexicon.vectors is not None:
            embedding = nn.Embedding.from_pretrained(lexicon.vectors)
        self.learns_embedding = embedding is None
        self.embedding = embedding or nn.Embedding.from_pretrained(
            _LEARNED_SCALE * torch.randn(len(self.tokenizer), _LEARNED_WIDTH), freeze=False
        )

    def complete(
        self, outputs: OutputSpace, networks: nn.Module, classify: Callable[[Features], Tensor]
    ) -> None:
        """Take the networks that were built for this classifier, and the way to run them."""
        self.outputs, self.model, self.classify = outputs, networks, classify

    @property
    def _embedding(self) -> nn.Module:
        return self.embedding

    def forward(
        self,
        inputs: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        """The ``(B, C)`` logits. Its features are rebuilt from ids, so they are words or tokens."""
        ids, attention, types, embeddings = split_inputs(
            self._encoder.pad_id, inputs, attention_mask, token_type_ids, input_ids
        )
        whole = ids if input_ids is None else input_ids
        args = (attention * (whole != DELETED), types)
        features = captum_features(self._encoder, (whole,), None, args, None)
        return self.read(replace(features, args=(*args, embeddings)), ids)

    def read(self, features: TextFeatures, ids: Tensor) -> Tensor:
        """The logits for ``ids``, which are the features' own with some deleted or replaced."""
        with evaluating([self]):
            return self.classify(features.edited(ids))


class OwnModel(TokenizedModel):
    """An ``OwnClassifier`` as an explained model."""

    def __init__(self, classifier: OwnClassifier) -> None:
        super().__init__(classifier)
        self.classifier, self.learns_embedding = classifier, classifier.learns_embedding
        if classifier.outputs is not None:
            self.output_kind, self.output_names = classifier.outputs.kind, classifier.outputs.names

    def run(self, features: Features, inputs: Tensors) -> Tensor:
        assert isinstance(features, TextFeatures)
        return self.classifier.read(features, inputs[0])
