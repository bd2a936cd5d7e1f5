"""MEED with the networks of its authors' code for images, to show what each of them changes."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.papers.problems import pixel_cnn
from captum_amortized import MEED
from captum_amortized.networks import NetworkFactory
from captum_amortized.training import Batch

_SIDE, _WIDTH = 28, 16


class MapSelector(nn.Module):
    """Scores pixels by convolutions over the image and a learned map of the prediction."""

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.draw = nn.Linear(n_classes, _SIDE * _SIDE)
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, _WIDTH, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1), nn.ReLU(), nn.Conv2d(_WIDTH, 1, 1)),
        )

    def forward(self, batch: Batch) -> Tensor:
        [images] = batch.features.inputs
        drawn = self.draw(batch.outputs.softmax(dim=1)).view_as(images)
        return self.layers(torch.cat([images, drawn], dim=1)).flatten(1)[..., None]


class ClassifierLike(nn.Module):
    """An approximator with the classifier's architecture, for a baseline of 0."""

    def __init__(self, n_classes: int) -> None:
        super().__init__()
        self.layers = pixel_cnn(n_classes)

    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        [images] = batch.features.inputs
        return self.layers(images * keep.view_as(images))


def meed_with(*, map_selector: bool = False, classifier_like: bool = False) -> type[MEED]:
    """Return MEED with the authors' selector, their approximators, or both."""

    class Changed(MEED):
        def build_networks(self, factory: NetworkFactory) -> dict[str, Any]:
            networks, n_classes = super().build_networks(factory), self.outputs.n_classes
            if classifier_like:
                networks |= {x: ClassifierLike(n_classes) for x in networks if x != "explainer"}
            return networks | ({"explainer": MapSelector(n_classes)} if map_selector else {})

    return Changed
