"""Building a method's networks, so that the method need not know the kind of input."""

from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from captum_amortized.core.batch import Batch
from captum_amortized.core.modules import is_hugging_face
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import QueryRunner
from captum_amortized.networks import sequences
from captum_amortized.networks.encoders import (
    CustomBackbone,
    Encoder,
    EncoderOptions,
    EncodingReader,
    FeatureEncoder,
    FineTunedEncoder,
    FrozenEncoder,
    RecurrentEncoder,
    StateEncoder,
    TokenEncoder,
    TokenVectors,
    encoder_of,
)
from captum_amortized.networks.input_spec import LAYOUTS, InputSpec
from captum_amortized.networks.interface import (
    Backbone,
    MaskedPredictor,
    MaskProbe,
    Scorer,
    Vocabulary,
)
from captum_amortized.sampling import log_shares

_MOST_CLASSES_READ = 100

SIMILARITIES = ("additive", "dot")


class AttentionClassifier(nn.Module):
    """Encodes features as states h, weighs them by w = softmax(phi(h)), and predicts from sum(w h).

    Args:
        encoder: The network that computes the states.
        similarity: The form of phi, which compares a state with a learned query: ``"additive"``
            or ``"dot"``.
        outputs: The outputs to predict.
        predictor: A network that predicts from the weighted features instead of the weighted
            states. It is needed if every state reveals the prediction, as a model's hidden states
            do, because any attention weights would then predict equally well.
    """

    def __init__(
        self,
        encoder: Encoder,
        similarity: str,
        outputs: OutputSpace,
        predictor: MaskedPredictor | None,
    ) -> None:
        super().__init__()
        width = encoder.width
        self.outputs = outputs
        attention = (
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1, bias=False))
            if similarity == "additive"
            else _DotProduct(width, 1, bias=False)
        )
        decoder = predictor or nn.Linear(width, outputs.n_classes)
        #: The modules that only compute attention weights, and the modules that also predict.
        self.choosing, self.predicting = nn.ModuleDict(), nn.ModuleDict({"decoder": decoder})
        self.choosing["attention"] = attention
        (self.choosing if predictor else self.predicting)["encoder"] = encoder

    @property
    def encoder(self) -> Encoder:
        """The network that computes the states."""
        owner = self.choosing if "encoder" in self.choosing else self.predicting
        return cast(Encoder, owner["encoder"])

    def forward(self, batch: Batch, vectors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return ``(B, d)`` weights and ``(B, C)`` logits. ``vectors`` replace the embeddings."""
        states = self.encoder(batch) if vectors is None else self.encoder.encode(batch, vectors)
        weights = self.weigh(batch, self.score(states))
        return weights, self.decode(batch, states, weights)

    def attend(self, batch: Batch) -> Tensor:
        """Return the ``(B, d)`` attention weights, without predicting."""
        return self.weigh(batch, self.score(self.encoder(batch)))

    def score(self, states: Tensor) -> Tensor:
        """Return the ``(B, d)`` attention scores before the softmax."""
        scores: Tensor = self.choosing["attention"](states)
        return scores[..., 0]

    def weigh(self, batch: Batch, scores: Tensor) -> Tensor:
        """Return the softmax of ``scores`` over each example's features, ignoring padding."""
        return log_shares(scores, batch.valid).exp()

    def decode(self, batch: Batch, states: Tensor, weights: Tensor) -> Tensor:
        """Return the ``(B, C)`` logits that the given attention weights lead to."""
        decoder = self.predicting["decoder"]
        if isinstance(decoder, MaskedPredictor):
            return decoder.forward(batch, weights)
        return self.outputs.unstandardized(decoder(torch.einsum("bd,bdh->bh", weights, states)))


class NetworkFactory:
    """Builds untrained networks that suit the inputs, the model and the ``backbone`` keyword.

    Attributes:
        n_features: The largest number of features in a training example.
    """

    def __init__(
        self, spec: InputSpec, runner: QueryRunner, custom: nn.Module | None = None
    ) -> None:
        self._spec, self._outputs, self._custom = spec, runner.outputs, custom
        self._runner, self._model, self._layout = runner, runner.model, LAYOUTS[spec.layout]
        self.n_features = spec.n_features

    def scorer(
        self, n_scores: int = 1, *, use_output: bool | None = None, light: bool = False
    ) -> Scorer:
        """Build a network that gives each feature ``n_scores`` scores.

        Args:
            n_scores: The number of scores per feature.
            use_output: Whether the network also reads the model's prediction. By default it does
                if it reads hidden states, since the same model call gives both.
            light: Whether to read the inputs directly, using neither hidden states nor the
                user's own backbone.
        """
        if use_output is None:
            use_output = bool(self._spec.layers) and not light
        return Scorer(self.backbone(light=light), n_scores, self._outputs, use_output=use_output)

    def _sized_scorer(self, n_scores: int) -> Scorer:
        """Build a :meth:`scorer` that is narrower for long series, where every value is scored.

        If the model has very many classes, it reads only the predicted one's log-odds.
        """
        sized = NetworkFactory(replace(self._spec, is_sized=True), self._runner, self._custom)
        outputs, use_output = self._outputs, bool(self._spec.layers)
        top_only = outputs.is_exclusive and outputs.n_classes > _MOST_CLASSES_READ
        return Scorer(sized.backbone(), n_scores, outputs, use_output=use_output, top_only=top_only)

    def predictor(self) -> MaskedPredictor:
        """Build a network that predicts the model's output from the features that a mask keeps."""
        if self._model.info.has_focus:
            raise ValueError(
                "This method trains a predictor, which cannot see the entity or answer that "
                f"{self._model.info.name} is asked about. Use FastAblation, FastSHAP or CXPlain."
            )
        return MaskedPredictor(self._layout.reader(self._spec), self._outputs)

    def generator(self, n_scores: int, options: EncoderOptions) -> Scorer:
        """Build a :meth:`scorer` that reads tokens with a recurrent or a Hugging Face encoder."""
        use_output = bool(self._spec.layers)
        return Scorer(self._encoder(options), n_scores, self._outputs, use_output=use_output)

    def rationale_predictor(self, options: EncoderOptions) -> MaskedPredictor:
        """Build a :meth:`predictor` that encodes the kept tokens as a text of their own.

        If the explainer reads hidden states, or the inputs have no tokens, this is the same as
        :meth:`predictor`.
        """
        if is_hugging_face(self._custom) and options.finetune:
            return MaskedPredictor(EncodingReader(self._pretrained(options)), self._outputs)
        if not self._reads_tokens:
            return self.predictor()
        return MaskedPredictor(EncodingReader(self._recurrent(options)), self._outputs)

    def attention_classifier(self, similarity: str, options: EncoderOptions) -> AttentionClassifier:
        """Build an attention classifier with the same kind of encoder as a :meth:`generator`."""
        encoder = self._encoder(options)
        predictor = None if isinstance(encoder, TokenEncoder) else self.predictor()
        return AttentionClassifier(encoder, similarity, self._outputs, predictor)

    def mask_probe(self) -> MaskProbe:
        """Build a network that predicts the model's class from a mask, without seeing the input."""
        return MaskProbe(self.n_features, self._outputs.n_classes)

    def backbone(self, *, light: bool = False) -> Backbone:
        """Build a network that gives each feature a vector, for a method with its own heads.

        Args:
            light: Whether to read the inputs directly, using neither hidden states nor the
                user's own backbone. Every network must be light except the one whose scores are
                the explanation.
        """
        spec, info = self._spec, self._model.info
        if is_hugging_face(self._custom) and not light:
            return self._pretrained(EncoderOptions(finetune=not info.freezes_backbone))
        if self._custom is not None and not light:
            return CustomBackbone(self._custom, spec.backbone_width)
        if spec.layers and not light:
            n_evidence = 0 if isinstance(spec.layers[0], str) else info.n_evidence
            return self._layout.state_backbone(spec, n_evidence)
        return self._layout.backbone(spec)

    @property
    def _reads_tokens(self) -> bool:
        return self._layout.has_tokens and not self._spec.layers

    @cached_property
    def _tokens(self) -> TokenVectors:
        model, table = self._model, self._model.info.embedding
        if is_hugging_face(self._custom):
            table = encoder_of(self._custom).get_input_embeddings()
        elif table is None or (model.info.offers_embeddings and self._spec.layout == "ids"):
            known = Vocabulary(self._spec.statistics["ids.0"], sequences.LearnedVectors.width)
            return TokenVectors(known, learned=True, is_the_models=False)
        return TokenVectors(
            table,
            learned=model.info.learns_embedding,
            is_the_models=table is model.info.embedding,
            trained_ids=self._spec.statistics.get("ids.0") if model.info.learns_embedding else None,
        )

    def _encoder(self, options: EncoderOptions) -> Encoder:
        if is_hugging_face(self._custom):
            return self._pretrained(options)
        if self._reads_tokens and self._custom is None:
            return self._recurrent(options)
        return (StateEncoder if self._spec.layers else FeatureEncoder)(self.backbone())

    def _recurrent(self, options: EncoderOptions) -> RecurrentEncoder:
        sentences = self._model.info.granularity == "sentence"
        return RecurrentEncoder(self._tokens, options, sentences=sentences)

    def _pretrained(self, options: EncoderOptions) -> TokenEncoder:
        width = self._spec.backbone_width
        if options.finetune:
            return FineTunedEncoder(self._custom, self._tokens, width, options.window)
        return FrozenEncoder(self._custom, self._tokens, width, options)


class _DotProduct(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        scaled: Tensor = super().forward(states) / self.in_features**0.5
        return scaled
