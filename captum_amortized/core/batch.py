"""A batch of examples as a method sees it, and what a method estimates for it."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import Features
from captum_amortized.core.model import Layers
from captum_amortized.core.precision import autocast_suspended
from captum_amortized.core.runner import QueryRunner

# Links are stored as logarithms, since a fit caches states in half precision.
_SMALLEST_LINK = 1e-6
_N_VALUES = 3
#: A per-token model's two "layers" of links. Its gate gradients end with two links, which hold the
#: positive and the negative part of the sum over all heads.
ATTENTION, GRADIENTS = range(2)

#: The classes to explain, or a function that picks them from the model's logits.
Targets = Tensor | Callable[[Tensor], Tensor]

T = TypeVar("T")

_ABLATIONS_AT_ONCE = 1024

#: Maps ``(B, m, d)`` masks of kept features to the ``(B, m)`` log-odds of each example's target.
#: For an output without probabilities, it gives the output itself.
ValueFunction = Callable[[Tensor], Tensor]


class TokenStates(NamedTuple):
    """What ``read`` learns about ``T`` output tokens, if ``ModelInfo.is_per_token``.

    Attributes:
        links: ``(B, d, T, H)`` positive amounts that tie each token to each feature, such as the
            attention of each head.
        whole: ``(B, T)``: each token's term of the output.
        empty: ``(B, T)``: the same with every feature removed.
        present: ``(B, T)``, false for padding.
    """

    links: Tensor
    whole: Tensor
    empty: Tensor
    present: Tensor

    def packed(self) -> Tensor:
        """Return the ``(B, d, T, H + 3)`` states that ``read`` gives."""
        values = torch.stack([self.whole, self.empty, self.present.float()], dim=2)
        repeated = values[:, None].expand(-1, self.links.shape[1], -1, -1)
        return torch.cat([self.links.clamp(min=_SMALLEST_LINK).log(), repeated], dim=3)

    @classmethod
    def of(cls, states: Tensor, valid: Tensor) -> "TokenStates":
        """Unpack ``batch.states``, without the last tokens if they are padding in every row."""
        count = int(states[:, 0, :, -1].sum(dim=1).max())
        whole, empty, present = states[:, 0, :count, -_N_VALUES:].unbind(dim=2)
        links = states[:, :, :count, :-_N_VALUES].exp() * valid[..., None, None]
        return cls(links, whole, empty, present > 0)

    @staticmethod
    def n_links(state_width: int) -> int:
        """Return ``H`` for packed states of this width."""
        return state_width - _N_VALUES


class TokenEstimates(NamedTuple):
    """A method's estimates for each of ``T`` output tokens.

    Attributes:
        scores: ``(B, T, d)``: each token's scores, which sum to those of the output.
        surrogate: Maps ``(B, T, m, d)`` masks of kept features to each token's ``(B, T, m)`` terms.
    """

    scores: Tensor
    surrogate: Callable[[Tensor], Tensor]


class TokenResult(NamedTuple):
    """One example's ``(T, d)`` scores if it has any, and its terms with all features and none."""

    scores: Tensor | None
    whole: Tensor
    empty: Tensor


def known_terms(states: Tensor) -> Tensor:
    """Return ``(..., 2, T)`` from packed states: the terms with all features, and with none."""
    return states[..., 0, :, -_N_VALUES:-1].mT.float()


class _once(cached_property[T]):
    """A ``cached_property`` without Python 3.11's lock, which all instances and threads share."""

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        self.lock = nullcontext()


class Batch:
    """``B`` examples of at most ``d`` features, with the model's outputs for them.

    Each property calls the model when it is first read, and never again. During ``fit`` the values
    come from the query cache.

    Attributes:
        features: The inputs and their grouping, for networks to read.
        valid: ``(B, d)``, true where the example has that feature.
        masks: During ``fit``, ``(B, m, d)``: the features kept in each query of an example.
        masked_outputs: During ``fit``, ``(B, m, C)``: the model's logits for ``masks``.
        masked_tokens: During ``fit``, if the output is a sum over tokens that the model writes,
            ``(B, m, T)``: the terms of ``masked_outputs``.
        token_estimates: For such an output, where ``score`` may leave its result for each token.
        teacher_scores: During ``fit``, ``(B, n, d)``: the scores from the recipe's teacher.
        teacher_classes: During ``fit``, ``(B, n)``: the class of each row of ``teacher_scores``.
        is_taught: Whether there are such scores.
        rows: During ``fit``, ``(B,)``: each example's index, which is the same in every epoch.
        progress: During ``fit``, the share of training that is done.
        labels: During ``fit``, the user's labels, if any were given.
    """

    masks: Tensor
    masked_outputs: Tensor
    masked_tokens: Tensor
    token_estimates: TokenEstimates | None = None
    teacher_scores: Tensor
    teacher_classes: Tensor
    is_taught: bool = False
    rows: Tensor
    progress: float = 1.0
    labels: Tensor | None = None
    wanted: Targets | None = None
    recall: Callable[[Hashable, Callable[[Features], Tensor]], Tensor] | None = None

    def __init__(self, features: Features, runner: QueryRunner, layers: Layers) -> None:
        self.features, self.valid = features, features.valid
        self.runner, self._layers = runner, layers
        self._shared: dict[Hashable, Tensor] = {}

    def __len__(self) -> int:
        return len(self.features)

    @_once
    def outputs(self) -> Tensor:
        """``(B, C)``: the model's logits for the whole inputs."""
        return self._reading[0] if self._layers else self.runner.predict(self.features)

    @_once
    def targets(self) -> Tensor:
        """``(B,)``: the classes to explain; by default the predicted ones."""
        if self.wanted is None:
            return self.runner.outputs.leading(self.outputs)
        return (
            self.wanted(self.outputs)
            if callable(self.wanted)
            else self.wanted.to(self.valid.device)
        )

    @_once
    def empty_outputs(self) -> Tensor:
        """``(B, C)``: the model's logits with every feature removed."""
        return self.runner.predict_empty(self.features)

    @_once
    def ablated_outputs(self) -> Tensor:
        """``(B, d, C)``: the logits without each feature. Each real removal costs one query."""
        features, places = self.features, torch.arange(self.valid.shape[1]).to(self.valid.device)
        changed = features.differ_from(features.baselines) & self.valid
        results = self.outputs[:, None].repeat(1, len(places), 1)
        for part in changed.nonzero().split(_ABLATIONS_AT_ONCE) if changed.any() else ():
            rows, removed = part.T
            results[rows, removed] = self.runner.predict(features, places != removed[:, None], rows)
        return results

    @_once
    def removable(self) -> Tensor:
        """``(B, d)``: ``valid``, without the features that already equal their baselines."""
        return self.features.removable()

    @_once
    def states(self) -> Tensor:
        """``(B, d, H)``: hidden states. Each depends on the whole input."""
        return self._reading[1]

    @_once
    def embeddings(self) -> Tensor:
        """``(B, d, E)``: the model's input embeddings. Each depends on its own feature alone."""
        with torch.no_grad():
            return self.runner.model.embed(self.features)

    def once(self, key: Hashable, compute: Callable[[Features], Tensor]) -> Tensor:
        """Return a frozen network's ``(B, d, H)`` vectors. A fit caches them under ``key``."""
        return compute(self.features) if self.recall is None else self.recall(key, compute)

    def shared(self, key: Hashable, compute: Callable[["Batch"], Tensor]) -> Tensor:
        """Return ``compute(self)``, kept under ``key`` so that two hooks can share one pass."""
        if key not in self._shared:
            self._shared[key] = compute(self)
        return self._shared[key]

    def for_classes(self, classes: Tensor) -> "Batch":
        """Return this batch with other ``(B,)`` targets. All that is known of it is shared."""
        other = copy.copy(self)
        other.targets = classes
        return other

    @property
    def was_predicted(self) -> bool:
        """Whether the model has already run on these inputs, so that ``outputs`` costs nothing."""
        return "outputs" in vars(self) or "_reading" in vars(self)

    @_once
    def _reading(self) -> tuple[Tensor, Tensor]:
        return self.runner.read(self.features, self._layers)


@dataclass(frozen=True)
class SurrogatePart:
    """The value function of one batch.

    Attributes:
        rows: The ``(B,)`` positions of its examples among all that were scored.
        removable: ``(B, d)``, true for the features whose removal changes the model's input.
        value: The value function, which is exact for the whole input.
    """

    rows: Tensor
    removable: Tensor
    value: ValueFunction

    @classmethod
    def anchored(cls, estimate: ValueFunction, batch: Batch, rows: Tensor) -> "SurrogatePart":
        """Correct a method's ``estimate`` with the model's known output for the whole input."""
        log_odds = batch.runner.outputs.log_odds(batch.outputs).gather(1, batch.targets[:, None])
        valid, removable = batch.valid[:, None], batch.removable[:, None]
        error = log_odds - estimate(valid)
        return cls(rows, batch.removable, partial(_corrected, estimate, valid, removable, error))


def _corrected(
    estimate: ValueFunction, valid: Tensor, removable: Tensor, error: Tensor, keep: Tensor
) -> Tensor:
    """Return the estimate plus its ``error`` for the whole input, times the share that is kept."""
    removed = removable & ~keep
    share = 1 - removed.sum(dim=2) / removable.sum(dim=2).clamp(min=1)
    return estimate(valid & ~removed) + share * error


@dataclass(frozen=True)
class Surrogate:
    """The value function of ``N`` examples of up to ``width`` features, scored in batches."""

    parts: Sequence[SurrogatePart]
    width: int

    @torch.no_grad()
    @autocast_suspended()
    def __call__(self, keep: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return the values of ``(n, m, width)`` masks, for ``n`` distinct ``rows`` or for all."""
        values = torch.zeros(keep.shape[:2], device=keep.device)
        for part, places in self._parts_with(torch.arange(len(keep)) if rows is None else rows):
            own = keep[places.clamp(min=0), :, : part.removable.shape[1]]
            found = part.value(own.to(part.removable.device)).to(values)
            values[places[places >= 0]] = found[places >= 0]
        return values

    @torch.no_grad()
    @autocast_suspended()
    def map(self, compute: Callable[[ValueFunction, Tensor], T]) -> list[tuple[Tensor, T]]:
        """Return each batch's rows, and the result of ``compute(value, removable)`` for it."""
        return [(part.rows, compute(part.value, part.removable)) for part in self.parts]

    def per_feature(self, compute: Callable[[ValueFunction, Tensor], Tensor]) -> Tensor:
        """Join the ``(B, d)`` results of :meth:`map` into ``(N, width)``, on the CPU."""
        found = (x.cpu() for _, x in self.map(compute))
        joined = torch.cat([F.pad(x, (0, self.width - x.shape[1])) for x in found])
        return joined[torch.cat([part.rows for part in self.parts]).argsort()]

    def _parts_with(self, rows: Tensor) -> Iterator[tuple[SurrogatePart, Tensor]]:
        """Yield the parts that hold any of ``rows``, with each example's index in them, or -1."""
        index = torch.full((sum(len(part.rows) for part in self.parts),), -1)
        index[rows.cpu()] = torch.arange(len(rows))
        for part in self.parts:
            if ((places := index[part.rows]) >= 0).any():
                yield part, places


@dataclass(frozen=True)
class Scored:
    """The ``(N, d)`` scores of some examples, and their ``(N, C)`` logits if the model was run."""

    scores: Tensor
    logits: Tensor | None
    #: The ``(N,)`` classes that the model predicts, if those were the targets.
    predicted: Tensor | None = None
    #: The method's estimate of the model on subsets of the features, if it was asked for.
    surrogate: Surrogate | None = None
    #: The ``(N,)`` chances of passing verification, with NaN where they are unknown.
    confidence: Tensor | None = None
    #: The ``(N,)`` shares of held-out inputs that are nearer to the fit's, or NaN.
    novelty: Tensor | None = None
    #: For an output that is a sum over written tokens, each example's values for those.
    tokens: Sequence[TokenResult] | None = None
    #: If the scores are gate gradients, the ``(N,)`` levels at which they were taken.
    levels: Tensor | None = None

    def classes(self, targets: Tensor | None) -> Tensor:
        """Return the explained classes: the given ``targets``, or else the predicted ones."""
        if targets is not None:
            return targets
        assert self.predicted is not None
        return self.predicted
