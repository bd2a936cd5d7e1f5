"""The explained model behind a ``TextClassifier``."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.features.arguments import Baselines, TensorOrTuple
from captum_amortized.features.core import Features, Tensors
from captum_amortized.features.encoding import DELETED
from captum_amortized.features.text import captum_features
from captum_amortized.models.huggingface import describe_head, spread_layers
from captum_amortized.models.interface import ExplainedModel, Layers
from captum_amortized.models.modules import calling
from captum_amortized.models.text_classifier import TextClassifier


class TokenizedModel(ExplainedModel):
    """A classifier of texts, whose rule for features and removal is ``encoder``."""

    embedding: nn.Module

    def __init__(self, classifier: TextClassifier) -> None:
        super().__init__(classifier)
        self.encoder, self.embedding = classifier._encoder, classifier._embedding

    def features(
        self, inputs: Tensors, baselines: Baselines, args: object, mask: TensorOrTuple | None
    ) -> Features:
        return captum_features(self.encoder, inputs, baselines, args, mask)

    def costs(self, features: Features) -> Tensor:
        attention: Tensor = features.args[0]
        return attention.sum(dim=1).clamp(min=1).cpu()

    def feature_costs(self, features: Features) -> Tensor | None:
        deleted = (features.baselines[0] == DELETED).float()
        return features.pool((deleted[..., None],), mean=False)[..., 0].long().cpu()

    def empty_keys(self, features: Features) -> Sequence[Hashable] | None:
        attention, types, embeddings = features.args
        if embeddings is not None:
            return None
        ids = features.baselines[0]
        marked = torch.stack([ids, torch.zeros_like(ids) if types is None else types], dim=2).cpu()
        left = (attention.bool() & (ids != DELETED)).cpu()
        return [row[kept].numpy().tobytes() for row, kept in zip(marked, left, strict=True)]

    def captum_arguments(
        self, features: Features, *, continuous: bool, deleting: bool
    ) -> tuple[Tensors, Tensors, tuple[Any, ...]]:
        (ids,), (baselines,), (attention, types, _) = (
            features.inputs,
            features.baselines,
            features.args,
        )
        if continuous or not deleting:
            baselines = baselines.masked_fill(baselines == DELETED, self.encoder.pad_id)
        if not continuous:
            return (ids,), (baselines,), (attention, types)
        embed = self.embedding
        return (embed(ids).detach(),), (embed(baselines).detach(),), (attention, types, ids)


class TextModel(TokenizedModel):
    """A Hugging Face classifier, which offers hidden states and runs faster on shorter texts."""

    offers_embeddings = True

    def __init__(self, classifier: TextClassifier) -> None:
        super().__init__(classifier)
        self._runner, self.root = classifier._runner, classifier.model
        self.output_kind, self.output_names = describe_head(self._runner.inner.config)
        self.hidden_layers = spread_layers(self._runner.config.num_hidden_layers)

    @property
    def name(self) -> str:
        return type(self._runner.inner).__name__

    def run(self, features: Features, inputs: Tensors) -> Tensor:
        attention, types, embeddings = features.args
        if embeddings is not None:
            replaced = (inputs[0] != features.inputs[0])[..., None]
            stand_ins = self._runner.embedding(inputs[0].clamp(min=0))
            embeddings = torch.where(replaced, stand_ins, embeddings)
        return self._runner(inputs[0], attention, types, embeddings, trim=True)[0]

    def run_plainly(self, features: Features) -> Tensor:
        attention, types, _ = features.args
        named = {
            "input_ids": features.inputs[0],
            "attention_mask": attention,
            "token_type_ids": types,
        }
        with calling(self.modules):
            results = [
                self._runner.model(
                    **{name: x[row, kept][None] for name, x in named.items() if x is not None},
                    return_dict=True,
                )
                for row, kept in enumerate(attention.bool())
            ]
        return torch.cat([result.logits for result in results])

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        logits, states = self._runner(features.inputs[0], *features.args, layers=layers, trim=True)
        return logits, _per_feature(features, states)

    def embed(self, features: Features) -> Tensor:
        embeddings = features.args[2]
        if embeddings is None:
            embeddings = self._runner.embedding(features.inputs[0])
        return _per_feature(features, [embeddings])


def _per_feature(features: Features, layers: list[Tensor]) -> Tensor:
    """Average over each feature's tokens, and normalise, so that half precision can hold it."""
    size, width = features.valid.shape
    first_slots = torch.arange(size, device=features.device)[:, None] * width
    groups = features.groups[0]
    slots, tokens = (
        (first_slots + groups).where(groups >= 0, size * width).flatten().sort(stable=True)
    )
    starts = torch.searchsorted(slots, torch.arange(size * width + 1, device=slots.device))
    # One pass over each layer, where ``features.pool`` would take four. The last bag is the rest.
    pooled = (F.embedding_bag(tokens, x.flatten(0, 1).float(), starts)[:-1] for x in layers)
    return torch.cat([F.layer_norm(x, x.shape[1:]) for x in pooled], dim=1).view(size, width, -1)
