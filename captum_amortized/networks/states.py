"""A backbone on the layers of a model that reads no texts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.models.batch import Batch
from captum_amortized.networks.interface import Backbone
from captum_amortized.networks.sequences import FrozenVectors


class StateBackbone(Backbone):
    """The model's states under each feature, beside the explainer's own view of that feature.

    Several features may lie under the same states, as a step's channels or a row's columns do.
    """

    def __init__(self, in_width: int, own: Backbone) -> None:
        super().__init__()
        self.states, self.own = FrozenVectors(in_width, contextual=True), own
        self.width = self.states.width
        self.mix = nn.Linear(self.width + own.width, self.width)

    def forward(self, batch: Batch) -> Tensor:
        return F.gelu(self.mix(torch.cat([self.states(batch), self.own(batch)], dim=2)))
