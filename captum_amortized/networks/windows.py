"""Long sequences as batches of short windows."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Windows:
    """``N`` runs of at most ``W`` tokens, taken from a ``(B, L)`` batch.

    Attributes:
        places: ``(N, W)`` indices into the flattened batch.
        filled: ``(N, W)``, true where a window has a token. Those come first.
        shape: ``(B, L)``.
    """

    places: Tensor
    filled: Tensor
    shape: tuple[int, int]

    @classmethod
    def cut(cls, present: Tensor, size: int) -> "Windows":
        """Close the gaps in each row, and divide it evenly into windows of at most ``size``."""
        lengths = present.sum(dim=1)
        counts = -(-lengths // size)
        rows, columns = present.nonzero(as_tuple=True)
        sizes = -(-lengths // counts.clamp(min=1))
        ranks = present.cumsum(dim=1)[rows, columns] - 1
        owners = (counts.cumsum(dim=0) - counts)[rows] + ranks // sizes[rows]
        # No network reads an empty batch, so there is always one window, though it may be unfilled.
        places = rows.new_full((max(int(counts.sum()), 1), max(int(sizes.max()), 1)), -1)
        places[owners, ranks % sizes[rows]] = rows * present.shape[1] + columns
        return cls(places.clamp(min=0), places >= 0, (len(present), present.shape[1]))

    def reversed(self) -> "Windows":
        """Each window from its last token to its first."""
        slots = torch.arange(self.places.shape[1], device=self.places.device)
        mirrored = (self.filled.sum(dim=1, keepdim=True) - 1 - slots).clamp(min=0)
        return Windows(self.places.gather(1, mirrored), self.filled, self.shape)

    def framed(self, opening: Tensor, closing: Tensor) -> "Windows":
        """Each window between the tokens of its row that two ``(B, L)`` masks mark, if any."""
        rows = self.places[:, :1] // self.shape[1]
        first, last = (
            x.byte().argmax(dim=1)[rows] + rows * self.shape[1] for x in (opening, closing)
        )
        places = torch.cat([first, self.places, last], dim=1)
        filled = torch.cat([opening.any(dim=1)[rows], self.filled, closing.any(dim=1)[rows]], dim=1)
        order = (~filled).byte().argsort(dim=1, stable=True)
        return Windows(places.gather(1, order), filled.gather(1, order), self.shape)

    def gather(self, values: Tensor) -> Tensor:
        """From ``(B, L, ...)`` to ``(N, W, ...)``, with some other token's values as padding."""
        taken = values.flatten(0, 1).index_select(0, self.places.flatten())
        return taken.view(*self.places.shape, *values.shape[2:])

    def scatter(self, vectors: Tensor) -> Tensor:
        """From ``(N, W, H)`` back to ``(B, L, H)``, with zeros for tokens that were left out."""
        size = self.shape[0] * self.shape[1]
        places = self.places.masked_fill(~self.filled, size).flatten()
        result = vectors.new_zeros(size + 1, vectors.shape[2])
        return result.index_add_(0, places, vectors.flatten(0, 1))[:size].view(*self.shape, -1)
