"""Networks for ``(B, channels, height, width)`` inputs."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.batch import Batch
from captum_amortized.core.features import pool_groups
from captum_amortized.networks.interface import Backbone, SelectionReader, Standardize, lowered

_LARGEST_MAP = 64
_SMALLEST_MAP = 8
_SUMMARY_GRID = 4
_TEMPLATE_GRID = 32


class _Contraction(nn.Module):
    """Computes feature maps at halving resolutions. A strided layer first shrinks large images."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        stride = -(-max(shape[1:]) // _LARGEST_MAP)
        n_halvings = max((max(shape[1:]) // stride - 1) // _SMALLEST_MAP, 1).bit_length()
        self.widths = [16, 32, 64, 64][: n_halvings + 1]
        self.layers = nn.ModuleList([nn.Conv2d(shape[0], 16, 2 * stride + 1, stride, stride)])
        self.layers.extend(nn.Conv2d(a, b, 3, 2, 1) for a, b in pairwise(self.widths))

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for layer in self.layers:
            maps.append(F.gelu(layer(maps[-1])))
        return maps


class ImageBackbone(Backbone):
    """A small U-Net, whose pixel vectors are averaged over each feature."""

    width = 32

    def __init__(self, shape: tuple[int, ...], moments: Tensor) -> None:
        super().__init__()
        self.standardize, self.contraction = Standardize(moments), _Contraction(shape)
        widths = self.contraction.widths
        self.expansion = nn.ModuleList(nn.Conv2d(b, a, 3, padding=1) for a, b in pairwise(widths))
        self.positions = nn.Parameter(torch.zeros(1, widths[-1], _SMALLEST_MAP, _SMALLEST_MAP))
        self.mix = nn.Linear(widths[0] + 2 * shape[0], self.width)

    def forward(self, batch: Batch) -> Tensor:
        features = batch.features
        with lowered(batch):
            image, *maps, merged = self.contraction(self.standardize(features.inputs[0]))
            merged = merged + _resized(self.positions, merged)
            for layer, skipped in zip(reversed(self.expansion), reversed(maps), strict=True):
                merged = skipped + _resized(F.gelu(layer(merged)), skipped)
        pixels = _resized(merged.float(), image).movedim(1, -1)

        groups, width = features.groups[0], batch.valid.shape[1]
        planes = groups[:, :1] if (groups == groups[:, :1]).all() else groups
        context = pool_groups((pixels,) * planes.shape[1], planes.unbind(1), width)
        # Add each element's channel and value, so that a pixel's channels can score differently.
        channels = torch.eye(image.shape[1], device=image.device)[:, None, None].expand(
            *image.shape, -1
        )
        own = features.pool((torch.cat([channels, channels * image[..., None]], dim=-1),))
        return F.gelu(self.mix(torch.cat([context, own], dim=2)))


class Places(Backbone):
    """Encodes each feature's position in the image, for use together with hidden states."""

    width = 16

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(2, self.width)

    def forward(self, batch: Batch) -> Tensor:
        groups = batch.features.groups[0]
        step = -(-max(groups.shape[2:]) // _LARGEST_MAP)
        groups = groups[:, :, ::step, ::step]
        sides = (torch.linspace(-2, 2, n, device=groups.device) for n in groups.shape[2:])
        places = torch.stack(torch.meshgrid(*sides, indexing="ij"), dim=2).expand(*groups.shape, 2)
        centres = pool_groups((places,), (groups,), batch.valid.shape[1])
        return F.gelu(self.project(centres)).expand(len(batch), -1, -1)


class ImageReader(SelectionReader):
    """Applies convolutions and a linear layer to the kept pixels' differences from the baseline."""

    width = 128

    def __init__(self, shape: tuple[int, ...], moments: Tensor) -> None:
        super().__init__()
        self.standardize, self.contraction = Standardize(moments), _Contraction(shape)
        self.summarize = nn.Linear(self.contraction.widths[-1] * _SUMMARY_GRID**2, self.width)
        self.grid = (min(shape[1], _TEMPLATE_GRID), min(shape[2], _TEMPLATE_GRID))
        self.template = nn.Linear(shape[0] * self.grid[0] * self.grid[1], self.width, bias=False)

    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        features = batch.features
        differences = self.standardize(features.inputs[0]) - self.standardize(features.baselines[0])
        kept = features.spread(keep)[0] * differences
        with lowered(batch):
            coarsest = average_pool(self.contraction(kept)[-1], (_SUMMARY_GRID, _SUMMARY_GRID))
        small = average_pool(kept, self.grid)
        return F.gelu(self.summarize(coarsest.float().flatten(1)) + self.template(small.flatten(1)))


def average_pool(maps: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return ``adaptive_avg_pool2d(maps, grid)``, on any device.

    MPS refuses sizes that do not divide, and CUDA's backward pass is not deterministic. On
    accelerators, the same averages are therefore computed by two matrix products.
    """
    if maps.is_cpu:
        return F.adaptive_avg_pool2d(maps, grid)
    rows, columns = (
        F.adaptive_avg_pool1d(torch.eye(size), pooled).to(maps)
        for size, pooled in zip(maps.shape[2:], grid, strict=True)
    )
    return rows.T @ maps @ columns


def _resized(maps: Tensor, like: Tensor) -> Tensor:
    same = maps.shape[2:] == like.shape[2:]
    return maps if same else F.interpolate(maps, like.shape[2:], mode="bilinear")
