"""Building a method's networks, so that the method need not know the kind of input."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from captum_amortized.core.huggingface import is_hugging_face
from captum_amortized.core.runner import QueryRunner
from captum_amortized.networks import sequences
from captum_amortized.networks.attention import AttentionClassifier
from captum_amortized.networks.custom import CustomBackbone
from captum_amortized.networks.encoders import (
    Encoder,
    EncoderOptions,
    EncodingReader,
    FeatureEncoder,
    RecurrentEncoder,
    StateEncoder,
    TokenEncoder,
)
from captum_amortized.networks.heads import MaskedPredictor, MaskProbe, Scorer
from captum_amortized.networks.input_spec import InputSpec
from captum_amortized.networks.interface import Backbone
from captum_amortized.networks.layouts import LAYOUTS
from captum_amortized.networks.pretrained import FineTunedEncoder, FrozenEncoder, encoder_of
from captum_amortized.networks.statistics import Vocabulary
from captum_amortized.networks.token_surrogate import TokenSurrogate
from captum_amortized.networks.tokens import TokenVectors

_CONTEXT_RADIUS = 6
# Beside a model with fewer hidden states than this, modelling the context would cost too much.
_FEWEST_STATES_FOR_CONTEXT = 1024
_MOST_CLASSES_READ = 100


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

    @property
    def context_radius(self) -> int:
        """How many neighbours to either side are worth modelling as a feature's context."""
        is_large = self._spec.state_width >= _FEWEST_STATES_FOR_CONTEXT
        return _CONTEXT_RADIUS if self._layout.has_tokens and is_large else 0

    @property
    def reads_first_estimate(self) -> bool:
        """Whether the last of each feature's states is an estimate of its effect."""
        return self._model.info.has_first_estimate and bool(self._spec.layers)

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

    def sized_scorer(self, n_scores: int) -> Scorer:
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

    def token_surrogate(self) -> TokenSurrogate:
        """Build a network that predicts each term of a per-token output, for any mask."""
        # The masks that a fit draws next then do not depend on the network's size.
        with torch.random.fork_rng(devices=[]):
            return TokenSurrogate(self._spec.backbone_width)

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
            table, learned=model.info.learns_embedding, is_the_models=table is model.info.embedding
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
