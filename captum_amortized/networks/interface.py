"""The base classes of networks, and the layers and heads that all layouts share."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from captum_amortized.core.batch import Batch
from captum_amortized.core.features import MISSING, Features, Tensors, is_special
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import BFLOAT16, current_path
from captum_amortized.core.privacy import FEWEST_INPUTS

_MOST_COMMON, _N_QUANTILES = 100, 16
#: Networks read no standardized value larger than this, so that their arithmetic cannot overflow.
MOST_DEVIATIONS = 1e3

# Log-odds of this size count as confident, and are scaled to about one.
_TYPICAL_LOG_ODDS = 4.0
_PROBE_WIDTH = 64


def lowered(batch: Batch) -> AbstractContextManager[object]:
    """Autocast to bfloat16 on a CUDA GPU that supports it, or on the CPU if the queries use it.

    The model must not be called inside this context, since that would change its outputs.
    """
    kind = batch.valid.device.type
    if kind == "cuda":
        is_wanted = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_used = batch.runner.model.dtype == torch.bfloat16 or current_path() == BFLOAT16
        is_wanted = kind == "cpu" and is_used
    return torch.autocast(kind, torch.bfloat16) if is_wanted else nullcontext()


class Backbone(nn.Module, ABC):
    """Reads whole inputs, and returns a vector for each feature in its context.

    Attributes:
        width: The length of each feature's vector.
    """

    width: int

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return ``(B, d, width)`` vectors."""


class SelectionReader(nn.Module, ABC):
    """Reads only the features that a mask keeps, and returns a vector for each example."""

    width: int

    @abstractmethod
    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        """Return ``(B, width)`` vectors that are differentiable in the ``(B, d)`` mask."""

    def attend(self, batch: Batch, weights: Tensor) -> Tensor:
        """Return ``(B, width)`` vectors under attention weights. This may read the whole input."""
        return self.forward(batch, weights)


def device_of(module: nn.Module, default: torch.device) -> torch.device:
    """Return the device of a module's weights, or ``default`` if it holds none in memory."""
    weights = chain(module.parameters(), module.buffers())
    return next((x.device for x in weights if not x.is_meta), default)


def masked_mean(vectors: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of ``(B, d, H)`` vectors, weighted by ``(B, d)`` weights."""
    return (vectors * weights[..., None]).sum(dim=1) / weights.sum(dim=1, keepdim=True).clamp(min=1)


def along_sequence(convolution: nn.Module, vectors: Tensor) -> Tensor:
    """Apply a channels-first module to ``(B, T, H)`` vectors."""
    result: Tensor = convolution(vectors.transpose(1, 2))
    return result.transpose(1, 2)


class Vocabulary(nn.Module):
    """Embeddings for the ids that many training inputs have, and a zero vector for all others."""

    known: Tensor

    def __init__(self, known: Tensor, width: int) -> None:
        super().__init__()
        # The last entry matches no id, and lets the list be empty.
        self.register_buffer(
            "known", torch.cat([known, known.new_tensor([2**63 - 1])]), persistent=False
        )
        self.table = nn.Embedding(len(known) + 1, width, padding_idx=0)
        with torch.no_grad():
            self.table.weight.mul_(0.1)

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids.long().contiguous()
        places = torch.searchsorted(self.known, ids)
        vectors: Tensor = self.table((places + 1) * (self.known[places] == ids))
        return vectors


class Standardize(nn.Module):
    """Shifts and scales numbers by their training mean and standard deviation."""

    moments: Tensor

    def __init__(self, moments: Tensor) -> None:
        super().__init__()
        self.register_buffer("moments", moments, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        standardized = (values.float() - self.moments[0]) / self.moments[1]
        return standardized.clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)


def moments(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Return the stacked mean and standard deviation over ``dims``. Constants get deviation 1."""
    deviation, mean = torch.std_mean(values.float(), dim=dims, correction=0, keepdim=True)
    constant = deviation <= 1e-6 * mean.abs()
    return torch.stack([mean, deviation.masked_fill(constant, 1.0)]).cpu()


def cell_statistics(cells: Tensor) -> dict[str, Tensor]:
    """Return the moments and the bin edges of each column of encoded rows.

    Missing values and each common value get their own bin, so the same code serves numeric and
    categorical columns.
    """
    described, edges = [], []
    for column in cells.cpu().double().T:
        known = column[~is_special(column)].sort().values
        known = known if len(known) >= FEWEST_INPUTS else column.new_zeros(FEWEST_INPUTS)
        values, counts = known.unique(return_counts=True)
        order = counts.argsort(descending=True, stable=True)[:_MOST_COMMON]
        common = values[order[counts[order] >= FEWEST_INPUTS]]
        # An edge is the mean of several cells, so that it is none of them.
        windows = known.unfold(0, min(FEWEST_INPUTS + 1, len(known)), 1)
        windows = windows[torch.arange(1, _N_QUANTILES) * len(windows) // _N_QUANTILES]
        quantiles = windows[:, 0] + (windows - windows[:, :1]).mean(dim=1)
        above = common.nextafter(known.new_tensor(torch.inf))
        edges.append(
            torch.cat([known.new_tensor([MISSING / 2]), quantiles, common, above]).unique()
        )
        described.append(moments(known[:, None], (0,)))
    padded = pad_sequence(edges, batch_first=True, padding_value=torch.inf)
    return {"moments.0": torch.cat(described, dim=2), "edges.0": padded}


def column_codes(ids: Tensor) -> Tensor:
    """Return ``(B, n)`` codes that differ between columns even where the ids are the same."""
    flat = ids.reshape(len(ids), -1).long()
    return flat * flat.shape[1] + torch.arange(flat.shape[1], device=flat.device)


def blend(features: Features, keep: Tensor) -> Tensors:
    """Interpolate numeric inputs between their baselines (mask 0) and their own values (mask 1)."""
    parts = zip(features.spread(keep), features.inputs, features.baselines, strict=True)
    return tuple(
        weight * x.float() + (1 - weight) * baseline.float() for weight, x, baseline in parts
    )


class Scorer(nn.Module):
    """Maps a batch to ``(B, d, n_scores)`` scores, which are zero for padding.

    A feature's scores are computed from its own vector, the mean of its example's vectors and,
    with ``use_output``, the model's prediction. With ``top_only``, that is only the predicted
    class's log-odds: a thousand similar inputs would swamp the feature's own vector.
    """

    def __init__(
        self,
        backbone: Backbone,
        n_scores: int,
        outputs: OutputSpace,
        *,
        use_output: bool,
        top_only: bool = False,
    ) -> None:
        super().__init__()
        width = backbone.width
        self.backbone, self.outputs, self.top_only = backbone, outputs, top_only
        self.own = nn.Linear(width, width)
        self.whole = nn.Linear(width, width, bias=False)
        n_read = 1 if top_only else outputs.n_classes
        self.prediction = nn.Linear(n_read, width, bias=False) if use_output else None
        self.head = nn.Linear(width, n_scores)

    def forward(self, batch: Batch) -> Tensor:
        vectors = self.backbone(batch)
        context = self.whole(masked_mean(vectors, batch.valid))
        if self.prediction is not None:
            context = context + self.prediction(self._scaled(batch.outputs))
        scores: Tensor = self.head(F.gelu(self.own(vectors) + context[:, None]))
        return scores * batch.valid[..., None]

    def _scaled(self, logits: Tensor) -> Tensor:
        if self.outputs.is_regression:
            return self.outputs.standardized(logits).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        scaled = torch.asinh(self.outputs.log_odds(logits) / _TYPICAL_LOG_ODDS)
        return scaled.amax(dim=1, keepdim=True) if self.top_only else scaled


class MaskedPredictor(nn.Module):
    """Maps a batch and a ``(B, d)`` mask to ``(B, C)`` logits.

    A feature whose mask is 0 must not affect the result. This network therefore never reads hidden
    states, which depend on the whole input.
    """

    def __init__(self, reader: SelectionReader, outputs: OutputSpace) -> None:
        super().__init__()
        self.reader, self.outputs = reader, outputs
        self.head = self.new_head()

    def new_head(self) -> nn.Module:
        """Build an untrained network that maps the reader's vectors to standardised logits."""
        width = self.reader.width
        return nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Linear(width, self.outputs.n_classes)
        )

    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        return self.outputs.unstandardized(self.head(self.reader(batch, keep.float())))


class MaskProbe(nn.Module):
    """Estimates P(y | m), the class given only the mask's positions, and the prior P(y)."""

    class_totals: Tensor

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__()
        self.n_features = n_features
        self.layers = nn.Sequential(
            nn.Linear(n_features, _PROBE_WIDTH), nn.GELU(), nn.Linear(_PROBE_WIDTH, n_classes)
        )
        self.register_buffer("class_totals", torch.ones(n_classes))

    def forward(self, keep: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``(B, C)`` logits, and the prior: the mean of all ``classes`` seen in training."""
        if self.training:
            self.class_totals += classes.sum(dim=0)
        padded = F.pad(keep, (0, self.n_features - keep.shape[1]))
        logits = self.layers(F.layer_norm(padded, padded.shape[1:]))
        return logits, self.class_totals / self.class_totals.sum()
