"""The explained model behind an ``ImageClassifier``."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.features.arguments import Baselines, TensorOrTuple
from captum_amortized.features.core import Features, Tensors
from captum_amortized.models.huggingface import describe_head, spread_layers
from captum_amortized.models.image_classifier import ImageClassifier
from captum_amortized.models.interface import ExplainedModel, Layers
from captum_amortized.models.layers import evidence_per_feature, states_per_feature
from captum_amortized.models.modules import transformer_in

_LAST_STAGES = (-3, -2, -1)


class ImageModel(ExplainedModel):
    """A Hugging Face image classifier, which offers hidden states and has patches as features."""

    n_evidence = 3

    def __init__(self, classifier: ImageClassifier) -> None:
        super().__init__(classifier)
        self.classifier, self.root, config = classifier, classifier.model, classifier.config
        self.output_kind, self.output_names = describe_head(config)
        depth = getattr(getattr(config, "vision_config", config), "num_hidden_layers", None)
        has_stages = depth is None or hasattr(config, "depths")
        self.hidden_layers = _LAST_STAGES if has_stages else spread_layers(int(depth or 0))[1:]

    @property
    def name(self) -> str:
        return type(transformer_in(self.classifier)).__name__

    def with_defaults(
        self, inputs: Tensors, baselines: Baselines, mask: TensorOrTuple | None
    ) -> tuple[Baselines, TensorOrTuple | None]:
        return baselines, self.classifier.feature_mask(inputs[0]) if mask is None else mask

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        if isinstance(layers[0], str):
            return super().read(features, layers)
        result = self.classifier._call(features.inputs[0], output_hidden_states=True)
        if not (found := result.get("hidden_states")):
            raise ValueError(f"{self.name} returns no hidden states. Name its layers as backbone=.")
        states = [found[max(int(layer), -len(found))] for layer in layers]
        evidence = self._evidence(features, found[-1], result.logits)
        return result.logits, torch.cat([states_per_feature(features, states), evidence], dim=2)

    def _evidence(self, features: Features, last: Tensor, logits: Tensor) -> Tensor:
        """The class activation map of the predicted class (Zhou et al., 2016), on three scales.

        A few hundred images could not teach the explainer what each of a thousand classes is.
        """
        heads = (x for x in self.classifier.modules() if isinstance(x, nn.Linear))
        head = next((x for x in reversed(list(heads)) if x.out_features == logits.shape[1]), None)
        if head is None:
            return logits.new_zeros(*features.valid.shape, self.n_evidence, dtype=torch.float)
        weights = head.weight.float()
        directions = weights[logits.argmax(dim=1)] - weights.mean(dim=0) * (len(weights) > 1)
        found = evidence_per_feature(features, last, directions)[..., None]
        centred = found - found.mean(dim=1, keepdim=True)
        scaled = (F.normalize(x, dim=1) * found.shape[1] ** 0.5 for x in (found, centred))
        return torch.cat([*scaled, found.asinh()], dim=2)
