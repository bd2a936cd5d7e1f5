"""Networks for tables: unordered columns of numbers and categories."""

from collections.abc import Mapping, Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.batch import Batch
from captum_amortized.core.features import Features, coarse_cells, is_special
from captum_amortized.networks.interface import (
    Backbone,
    SelectionReader,
    Standardize,
    Vocabulary,
    blend,
    column_codes,
)

_TRUNK = 128
_CATEGORY = 8
_ELEMENT = 16


class Columns(nn.Module):
    """Turns each input into ``(B, n, H)`` vectors: standardised numbers or category embeddings."""

    def __init__(self, shapes: Sequence[Sequence[int]], statistics: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.sizes = [prod(shape) for shape in shapes]
        self.readers = nn.ModuleList(
            Vocabulary(statistics[f"ids.{i}"], _CATEGORY)
            if f"ids.{i}" in statistics
            else Standardize(statistics[f"moments.{i}"])
            for i in range(len(shapes))
        )
        self.depths = [_CATEGORY if isinstance(r, Vocabulary) else 1 for r in self.readers]
        self.width = sum(n * depth for n, depth in zip(self.sizes, self.depths, strict=True))

    def forward(self, features: Features, keep: Tensor | None = None) -> list[Tensor]:
        numbers = features.inputs if keep is None else blend(features, keep)
        columns = []
        for i, reader in enumerate(self.readers):
            if isinstance(reader, Vocabulary):
                # The factor gives untrained embeddings the scale of standardised numbers.
                vectors = 10 * reader(column_codes(features.inputs[i]))
                if keep is not None:
                    vectors = vectors * features.spread(keep)[i].reshape(len(keep), -1, 1)
            else:
                vectors = reader(numbers[i]).reshape(len(features), -1, 1)
            columns.append(vectors)
        return columns


class Cells(nn.Module):
    """Turns a ``TableModel``'s rows into ``(B, n, H)`` vectors.

    A cell's vector holds its value and the embedding of its bin. A removed cell's vector is zero.
    """

    edges: Tensor

    def __init__(self, statistics: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.register_buffer("edges", statistics["edges.0"], persistent=False)
        self.standardize = Standardize(statistics["moments.0"])
        self.embed = nn.Embedding(self.edges.numel() + len(self.edges), _CATEGORY)
        self.sizes, self.depths = [len(self.edges)], [1 + _CATEGORY]
        self.width = self.sizes[0] * self.depths[0]
        with torch.no_grad():
            self.embed.weight.mul_(0.01)

    def forward(self, features: Features, keep: Tensor | None = None) -> list[Tensor]:
        cells, (n_columns, n_edges) = coarse_cells(features), self.edges.shape
        bins = torch.searchsorted(self.edges, cells.T.contiguous(), right=True).T
        firsts = torch.arange(n_columns, device=bins.device) * (n_edges + 1)
        numbers = self.standardize(cells).asinh().masked_fill(is_special(cells), 0)
        vectors = torch.cat([numbers[..., None], 10 * self.embed(firsts + bins)], dim=2)
        return [vectors if keep is None else vectors * features.spread(keep)[0][..., None]]


def _trunk(in_width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(in_width, _TRUNK), nn.GELU(), nn.Linear(_TRUNK, _TRUNK), nn.GELU()
    )


def _flat(columns: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten(1) for x in columns], dim=1)


class TableBackbone(Backbone):
    """Combines each column's value, a context vector from the whole row, and their product.

    The product is included because a column's share of an interaction is its own value times a
    function of the other columns.
    """

    width = 64

    def __init__(self, columns: Columns | Cells) -> None:
        super().__init__()
        self.columns = columns
        self.trunk = _trunk(columns.width)
        self.context = nn.Linear(_TRUNK, sum(columns.sizes) * _ELEMENT)
        self.weights = nn.ParameterList(
            torch.randn(n, depth, _ELEMENT) / depth**0.5
            for n, depth in zip(columns.sizes, columns.depths, strict=True)
        )
        self.bias = nn.Parameter(torch.randn(sum(columns.sizes), _ELEMENT))
        self.mix = nn.Linear(3 * _ELEMENT, self.width)

    def forward(self, batch: Batch) -> Tensor:
        columns = self.columns(batch.features)
        pairs = zip(columns, self.weights, strict=True)
        own = torch.cat([torch.einsum("bnh,nhe->bne", x, w) for x, w in pairs], dim=1) + self.bias
        context = self.context(self.trunk(_flat(columns))).view(own.shape)
        elements = torch.cat([own, context, own * context], dim=2)
        return F.gelu(self.mix(batch.features.pool(elements.split(self.columns.sizes, dim=1))))


class TableReader(SelectionReader):
    """A multilayer perceptron over the row, with baselines in place of the removed columns."""

    width = _TRUNK

    def __init__(self, columns: Columns | Cells) -> None:
        super().__init__()
        self.columns = columns
        self.trunk = _trunk(columns.width)

    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        summary: Tensor = self.trunk(_flat(self.columns(batch.features, keep)))
        return summary
