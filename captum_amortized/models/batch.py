"""What a method sees of its examples."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from captum_amortized.features.core import Features
from captum_amortized.models.oracle import Oracle


class Batch:
    """``B`` examples of at most ``d`` features, and what the model makes of them.

    The model is asked only for what a method reads, and at most once. During ``fit`` the answers
    come from the query cache.

    Attributes:
        features: The inputs and their grouping, for networks to read.
        valid: ``(B, d)``, true where the example has that feature.
        masks: During ``fit``, ``(B, m, d)``: the features kept in each query of an example.
        masked_outputs: During ``fit``, ``(B, m, C)``: the model's logits for those queries.
        labels: During ``fit``, the user's labels, if any were given.
    """

    masks: Tensor
    masked_outputs: Tensor
    labels: Tensor | None = None

    def __init__(self, features: Features, oracle: Oracle, layers: Sequence[int]) -> None:
        self.features, self.valid = features, features.valid
        self._oracle, self._layers = oracle, layers

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def outputs(self) -> Tensor:
        """``(B, C)``: the model's logits for the whole inputs."""
        return self._reading[0] if self._layers else self._oracle.predict(self.features)

    @cached_property
    def empty_outputs(self) -> Tensor:
        """``(B, C)``: the model's logits with every feature removed."""
        return self._oracle.predict_empty(self.features)

    @cached_property
    def states(self) -> Tensor:
        """``(B, d, H)``: hidden states. Each depends on the whole input."""
        return self._reading[1]

    @cached_property
    def embeddings(self) -> Tensor:
        """``(B, d, E)``: the model's input embeddings. Each depends on its own feature alone."""
        with torch.no_grad():
            return self._oracle.model.embed(self.features)

    @property
    def was_predicted(self) -> bool:
        """Whether the model has been run on these inputs, so that ``outputs`` is free."""
        return "outputs" in vars(self) or "_reading" in vars(self)

    @cached_property
    def _reading(self) -> tuple[Tensor, Tensor]:
        return self._oracle.read(self.features, self._layers)
