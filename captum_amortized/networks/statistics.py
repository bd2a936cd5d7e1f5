"""Input layers that are set from the training inputs."""

import torch
from torch import Tensor, nn

from captum_amortized.features.core import Features, Tensors


class Vocabulary(nn.Module):
    """Embeddings for the ids seen in training, and a zero vector for all others."""

    known: Tensor

    def __init__(self, known: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("known", known, persistent=False)
        self.table = nn.Embedding(len(known) + 1, width, padding_idx=0)
        with torch.no_grad():
            self.table.weight.mul_(0.1)

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids.long().contiguous()
        places = torch.searchsorted(self.known, ids).clamp(max=len(self.known) - 1)
        vectors: Tensor = self.table((places + 1) * (self.known[places] == ids))
        return vectors


class Standardize(nn.Module):
    """Shifts and scales numbers by their training mean and deviation."""

    moments: Tensor

    def __init__(self, moments: Tensor) -> None:
        super().__init__()
        self.register_buffer("moments", moments, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values.float() - self.moments[0]) / self.moments[1]


def moments(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The mean and the deviation over ``dims``, stacked. A constant has a deviation of one."""
    deviation, mean = torch.std_mean(values.float(), dim=dims, correction=0, keepdim=True)
    constant = deviation <= 1e-6 * mean.abs()
    return torch.stack([mean, deviation.masked_fill(constant, 1.0)]).cpu()


def column_codes(ids: Tensor) -> Tensor:
    """``(B, n)`` codes, which differ between columns even where the ids are the same."""
    flat = ids.reshape(len(ids), -1).long()
    return flat * flat.shape[1] + torch.arange(flat.shape[1], device=flat.device)


def blend(features: Features, keep: Tensor) -> Tensors:
    """Numeric inputs moved towards their baselines by a soft mask; exactly removal at 0 and 1."""
    parts = zip(features.spread(keep), features.inputs, features.baselines, strict=True)
    return tuple(
        weight * x.float() + (1 - weight) * baseline.float() for weight, x, baseline in parts
    )
