"""Networks for sequences: of words, of a series' steps, or of a model's hidden states."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.batch import Batch, TokenStates
from captum_amortized.core.features import pool_groups, steps_first
from captum_amortized.networks.interface import (
    Backbone,
    SelectionReader,
    Standardize,
    Vocabulary,
    along_sequence,
    blend,
    lowered,
)

WIDTH = 128
_LEARNED_WIDTH = 64
_DROPOUT = 0.2
# Sequences up to this length get position embeddings, because they may be columns of a table.
_LONGEST_WITH_POSITIONS = 64

_WIDTH = 64
_ELEMENT = 8

_STATES_BESIDE_EVIDENCE = 0.1

_TINY = 1e-6


class FrozenVectors(nn.Module):
    """A projection of the explained model's hidden states, or of its input embeddings."""

    width = WIDTH

    def __init__(self, in_width: int, *, contextual: bool, n_evidence: int = 0) -> None:
        super().__init__()
        self.contextual = contextual
        self.project = nn.Linear(in_width, WIDTH)
        # Adam changes all weights by similar amounts, so the output of a wide layer would change
        # faster than the others. Scaling that output down evens this out.
        self.damping = min((2 * WIDTH / in_width) ** 0.5, 1.0)
        with torch.no_grad():
            self.project.weight /= self.damping
        # The last ``n_evidence`` numbers also get their own layer, or the others would drown them.
        self.evidence = nn.Linear(n_evidence, WIDTH, bias=False) if n_evidence else None

    def forward(self, batch: Batch) -> Tensor:
        vectors = batch.states if self.contextual else batch.embeddings
        with lowered(batch):
            projected = self.project(shared_dropout(vectors, self.training))
        projected = projected.float() * self.damping
        if self.evidence is not None:
            projected = projected + self.evidence(
                vectors[..., -self.evidence.in_features :].float()
            )
        return F.gelu(projected)


class LearnedVectors(nn.Module):
    """Embeddings of token ids, trained from scratch and averaged over each feature."""

    width = _LEARNED_WIDTH

    def __init__(self, ids: Tensor, length: int | None) -> None:
        super().__init__()
        self.embed = Vocabulary(ids, self.width)
        short = length is not None and length <= _LONGEST_WITH_POSITIONS
        self.positions = nn.Parameter(torch.zeros(length or 0, self.width)) if short else None

    def forward(self, batch: Batch) -> Tensor:
        (groups,), width = batch.features.groups, batch.valid.shape[1]
        length = int(groups.ge(0).any(dim=0).cumsum(dim=0).argmax()) + 1
        vectors, groups = self.embed(batch.features.inputs[0][:, :length]), groups[:, :length]
        if self.positions is not None:
            vectors = F.gelu(vectors + self.positions[:length])
        return shared_dropout(pool_groups((vectors,), (groups,), width), self.training)


def shared_dropout(vectors: Tensor, training: bool) -> Tensor:
    """Apply one dropout mask to all features of an example, which is far faster than one each."""
    return vectors * F.dropout(torch.ones_like(vectors[:, :1]), _DROPOUT) if training else vectors


class SequenceBackbone(Backbone):
    """Adds a convolution over each feature and its two neighbours to the feature's vector."""

    def __init__(self, vectors: FrozenVectors | LearnedVectors) -> None:
        super().__init__()
        self.vectors, self.width = vectors, vectors.width
        self.neighbours = nn.Conv1d(self.width, self.width, 3, padding=1)

    def forward(self, batch: Batch) -> Tensor:
        vectors: Tensor = self.vectors(batch) * batch.valid[..., None]
        return vectors + F.gelu(along_sequence(self.neighbours, vectors))


class SequenceReader(SelectionReader):
    """Sums the kept features' vectors, so the result reveals little about their positions.

    The sum is divided by the square root of their number. With a mean, one useful feature would
    count as much as ten, and a selector would learn to rank only the best one.
    """

    def __init__(self, vectors: FrozenVectors | LearnedVectors) -> None:
        super().__init__()
        self.vectors, self.width = vectors, vectors.width

    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        keep = keep * batch.valid
        total = torch.einsum("bd,bdh->bh", keep, self.vectors(batch))
        return total * keep.sum(dim=1, keepdim=True).clamp(min=1).rsqrt()


class _Steps(nn.Module):
    """Encodes each step from its position and the 15 steps around it, by dilated convolutions."""

    def __init__(self, shape: tuple[int, ...], moments: Tensor) -> None:
        super().__init__()
        self.standardize = Standardize(moments)
        self.project = nn.Linear(shape[1], _WIDTH)
        self.positions = nn.Parameter(torch.zeros(shape[0], _WIDTH))
        self.layers = nn.ModuleList(
            nn.Conv1d(_WIDTH, _WIDTH, 3, padding=step, dilation=step) for step in (1, 2, 4)
        )

    def forward(self, series: Tensor) -> Tensor:
        steps: Tensor = self.project(self.standardize(series)) + self.positions
        for layer in self.layers:
            steps = steps + F.gelu(along_sequence(layer, steps))
        return steps


class SeriesBackbone(Backbone):
    """Combines each value with a context vector for its step and channel."""

    def __init__(self, shape: tuple[int, ...], moments: Tensor, *, narrow: bool = False) -> None:
        super().__init__()
        self.width = _WIDTH // 2 if narrow else _WIDTH
        self.steps = _Steps(shape, moments)
        self.channels = nn.Linear(_WIDTH, shape[1] * _ELEMENT)
        self.mix = nn.Linear(2 * _ELEMENT, self.width)

    def forward(self, batch: Batch) -> Tensor:
        features = batch.features
        series = steps_first(features, features.inputs[0])
        context = self.channels(self.steps(series)).view(*series.shape, _ELEMENT)
        elements = torch.cat([context, context * self.steps.standardize(series)[..., None]], dim=3)
        return F.gelu(self.mix(features.pool((steps_first(features, elements),))))


class SeriesReader(SelectionReader):
    """Replaces removed values by their baselines, and takes the mean and maximum over steps."""

    width = 2 * _WIDTH

    def __init__(self, shape: tuple[int, ...], moments: Tensor) -> None:
        super().__init__()
        self.steps = _Steps(shape, moments)

    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        steps = self.steps(steps_first(batch.features, blend(batch.features, keep)[0]))
        return torch.cat([steps.mean(dim=1), steps.amax(dim=1)], dim=1)


class StateBackbone(Backbone):
    """Combines the model's hidden states at each feature with a second backbone's vector for it.

    The second backbone tells apart features that share the same states, such as the channels of
    one step or the columns of one row.
    """

    def __init__(self, in_width: int, own: Backbone, n_evidence: int) -> None:
        super().__init__()
        self.states, self.own = FrozenVectors(in_width, contextual=True), own
        self.width = self.states.width
        self.mix = nn.Linear(self.width + own.width, self.width)
        # The last ``n_evidence`` numbers get their own layer. Among thousands of other states they
        # would have almost no effect.
        self.evidence = nn.Linear(n_evidence, self.width) if n_evidence else None

    def forward(self, batch: Batch) -> Tensor:
        mixed = self.mix(torch.cat([self.states(batch), self.own(batch)], dim=2))
        if self.evidence is not None:
            direct = batch.states[..., -self.evidence.in_features :].float()
            mixed = _STATES_BESIDE_EVIDENCE * mixed + self.evidence(direct)
        return F.gelu(mixed)


class LinkBackbone(Backbone):
    """Projects each feature's share of every link, such as a head's attention.

    The shares are averaged over the output's tokens. One that the features change counts for more.
    """

    width = _WIDTH

    def __init__(self, state_width: int) -> None:
        super().__init__()
        self.project = nn.Linear(TokenStates.n_links(state_width), _WIDTH)

    def forward(self, batch: Batch) -> Tensor:
        links, whole, empty, present = TokenStates.of(batch.states, batch.valid)
        shares = links / links.sum(dim=1, keepdim=True).clamp(min=_TINY)
        weights = ((whole - empty).abs() + 0.1) * present
        means = (shares * weights[:, None, :, None]).sum(dim=2) / weights.sum(dim=1)[:, None, None]
        return F.gelu(self.project(means))
