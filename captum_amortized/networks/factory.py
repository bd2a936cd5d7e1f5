"""Networks for a method that does not know what it is looking at."""

from torch import nn

from captum_amortized.models.outputs import OutputSpace
from captum_amortized.networks import images, sequences, series, tables
from captum_amortized.networks.blueprint import Blueprint
from captum_amortized.networks.custom import CustomBackbone
from captum_amortized.networks.heads import MaskedPredictor, MaskProbe, Scorer
from captum_amortized.networks.interface import Backbone, SelectionReader


class NetworkFactory:
    """Builds fresh networks that suit the inputs, the model and the ``backbone`` keyword.

    Attributes:
        n_features: The most features that a training example has.
    """

    def __init__(
        self, blueprint: Blueprint, outputs: OutputSpace, custom: nn.Module | None = None
    ) -> None:
        self._blueprint, self._outputs, self._custom = blueprint, outputs, custom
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
        if self._custom is not None and not light:
            return CustomBackbone(self._custom, plan.backbone_width)
        if plan.layers and not light:
            states = sequences.FrozenVectors(plan.backbone_width, contextual=True)
            return sequences.SequenceBackbone(states)
        if plan.layout == "table":
            return tables.TableBackbone(tables.Columns(plan.shapes, plan.statistics))
        if plan.layout == "series":
            return series.SeriesBackbone(plan.shapes[0], plan.statistics["moments.0"])
        if plan.layout == "image":
            return images.ImageBackbone(plan.shapes[0], plan.statistics["moments.0"])
        return sequences.SequenceBackbone(self._context_free_vectors())

    def _reader(self) -> SelectionReader:
        plan = self._blueprint
        if plan.layout == "table":
            return tables.TableReader(tables.Columns(plan.shapes, plan.statistics))
        if plan.layout == "series":
            return series.SeriesReader(plan.shapes[0], plan.statistics["moments.0"])
        if plan.layout == "image":
            return images.ImageReader(plan.shapes[0], plan.statistics["moments.0"])
        return sequences.SequenceReader(self._context_free_vectors())

    def _context_free_vectors(self) -> sequences.FrozenVectors | sequences.LearnedVectors:
        plan = self._blueprint
        if plan.layout == "embeddings":
            return sequences.FrozenVectors(plan.embedding_width, contextual=False)
        length = plan.shapes[0][0] if plan.shapes else None
        return sequences.LearnedVectors(plan.statistics["ids.0"], length)
