"""Networks for a method that does not know what it is looking at."""

from functools import cached_property

from torch import nn

from captum_amortized.models.modules import is_hugging_face
from captum_amortized.models.oracle import Oracle
from captum_amortized.models.text import TokenizedModel
from captum_amortized.networks import images, sequences, series, tables
from captum_amortized.networks.attention import AttentionClassifier
from captum_amortized.networks.blueprint import Blueprint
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
from captum_amortized.networks.interface import Backbone, SelectionReader
from captum_amortized.networks.pretrained import FineTunedEncoder, FrozenEncoder, encoder_of
from captum_amortized.networks.states import StateBackbone
from captum_amortized.networks.statistics import Vocabulary
from captum_amortized.networks.tokens import TokenVectors


class NetworkFactory:
    """Builds fresh networks that suit the inputs, the model and the ``backbone`` keyword.

    Attributes:
        n_features: The most features that a training example has.
    """

    def __init__(
        self, blueprint: Blueprint, oracle: Oracle, custom: nn.Module | None = None
    ) -> None:
        self._blueprint, self._outputs, self._custom = blueprint, oracle.outputs, custom
        self._model = oracle.model
        self.n_features = blueprint.n_features

    def scorer(
        self, n_scores: int = 1, *, use_output: bool | None = None, light: bool = False
    ) -> Scorer:
        """A network that gives each feature ``n_scores`` numbers.

        Args:
            n_scores: How many numbers.
            use_output: Whether it also sees the model's prediction. By default it does where
                that costs nothing, because it reads hidden states anyway.
            light: As for :meth:`backbone`.
        """
        if use_output is None:
            use_output = bool(self._blueprint.layers) and not light
        return Scorer(self.backbone(light=light), n_scores, self._outputs, use_output=use_output)

    def predictor(self) -> MaskedPredictor:
        """A network that predicts the model's output from the features that a mask keeps."""
        return MaskedPredictor(self._reader(), self._outputs)

    def generator(self, n_scores: int, options: EncoderOptions) -> Scorer:
        """A :meth:`scorer` that reads tokens with a recurrent or a Hugging Face encoder."""
        use_output = bool(self._blueprint.layers)
        return Scorer(self._encoder(options), n_scores, self._outputs, use_output=use_output)

    def rationale_predictor(self, options: EncoderOptions) -> MaskedPredictor:
        """A :meth:`predictor` that encodes the kept tokens as a text of their own.

        Beside hidden states, and for inputs without tokens, it is the plain one.
        """
        if is_hugging_face(self._custom) and options.finetune:
            return MaskedPredictor(EncodingReader(self._pretrained(options)), self._outputs)
        if not self._reads_tokens:
            return self.predictor()
        return MaskedPredictor(EncodingReader(self._recurrent(options)), self._outputs)

    def attention_classifier(self, similarity: str, options: EncoderOptions) -> AttentionClassifier:
        """A network that predicts through attention, on the encoder of a :meth:`generator`."""
        encoder = self._encoder(options)
        predictor = None if isinstance(encoder, TokenEncoder) else self.predictor()
        return AttentionClassifier(encoder, similarity, self._outputs, predictor)

    def mask_probe(self) -> MaskProbe:
        """A network that predicts the model's class from a mask, without seeing the input."""
        return MaskProbe(self.n_features, self._outputs.n_classes)

    def backbone(self, *, light: bool = False) -> Backbone:
        """A network that gives each feature a vector, for a method with heads of its own.

        Args:
            light: Read neither hidden states nor the user's own backbone. Only the network
                whose scores are the explanation may read those.
        """
        plan = self._blueprint
        if is_hugging_face(self._custom) and not light:
            return self._pretrained(EncoderOptions(finetune=True))
        if self._custom is not None and not light:
            return CustomBackbone(self._custom, plan.backbone_width)
        if plan.layers and not light:
            if plan.layout == "embeddings":
                states = sequences.FrozenVectors(plan.backbone_width, contextual=True)
                return sequences.SequenceBackbone(states)
            own = images.Places() if plan.layout == "image" else self.backbone(light=True)
            n_evidence = 0 if isinstance(plan.layers[0], str) else self._model.n_evidence
            return StateBackbone(plan.backbone_width, own, n_evidence)
        if plan.layout in ("table", "frame"):
            return tables.TableBackbone(self._columns())
        if plan.layout == "series":
            return series.SeriesBackbone(plan.shapes[0], plan.statistics["moments.0"])
        if plan.layout == "image":
            return images.ImageBackbone(plan.shapes[0], plan.statistics["moments.0"])
        return sequences.SequenceBackbone(self._context_free_vectors())

    @property
    def _reads_tokens(self) -> bool:
        return self._blueprint.layout in ("embeddings", "ids") and not self._blueprint.layers

    @cached_property
    def _tokens(self) -> TokenVectors:
        model, table = self._model, self._model.embedding
        if is_hugging_face(self._custom):
            table = encoder_of(self._custom).get_input_embeddings()
        elif table is None or (model.offers_embeddings and self._blueprint.layout == "ids"):
            known = Vocabulary(self._blueprint.statistics["ids.0"], sequences.LearnedVectors.width)
            return TokenVectors(known, learned=True, is_the_models=False)
        return TokenVectors(
            table, learned=model.learns_embedding, is_the_models=table is model.embedding
        )

    def _encoder(self, options: EncoderOptions) -> Encoder:
        if is_hugging_face(self._custom):
            return self._pretrained(options)
        if self._reads_tokens and self._custom is None:
            return self._recurrent(options)
        return (StateEncoder if self._blueprint.layers else FeatureEncoder)(self.backbone())

    def _recurrent(self, options: EncoderOptions) -> RecurrentEncoder:
        model = self._model
        sentences = isinstance(model, TokenizedModel) and model.encoder.granularity == "sentence"
        return RecurrentEncoder(self._tokens, options, sentences=sentences)

    def _pretrained(self, options: EncoderOptions) -> TokenEncoder:
        width = self._blueprint.backbone_width
        if options.finetune:
            return FineTunedEncoder(self._custom, self._tokens, width, options.window)
        return FrozenEncoder(self._custom, self._tokens, width, options)

    def _reader(self) -> SelectionReader:
        plan = self._blueprint
        if plan.layout in ("table", "frame"):
            return tables.TableReader(self._columns())
        if plan.layout == "series":
            return series.SeriesReader(plan.shapes[0], plan.statistics["moments.0"])
        if plan.layout == "image":
            return images.ImageReader(plan.shapes[0], plan.statistics["moments.0"])
        return sequences.SequenceReader(self._context_free_vectors())

    def _columns(self) -> tables.Columns | tables.Cells:
        plan = self._blueprint
        if plan.layout == "frame":
            return tables.Cells(plan.statistics)
        return tables.Columns(plan.shapes, plan.statistics)

    def _context_free_vectors(self) -> sequences.FrozenVectors | sequences.LearnedVectors:
        plan = self._blueprint
        if plan.layout == "embeddings":
            return sequences.FrozenVectors(plan.embedding_width, contextual=False)
        length = plan.shapes[0][0] if plan.shapes else None
        return sequences.LearnedVectors(plan.statistics["ids.0"], length)
