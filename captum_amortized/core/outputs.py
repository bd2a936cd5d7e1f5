"""What a model's outputs mean."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.errors import OutputError

OUTPUT_KINDS = ("logits", "probabilities", "log_probabilities", "multilabel", "regression", "score")

# A probability of exactly 0 or 1 has no finite log-odds, so it is taken to be this far from it.
_FLOOR = 1e-7
_SLACK = 0.02


@dataclass(frozen=True)
class OutputSpace:
    """What a model's outputs mean, with the conversions and losses that depend on that.

    The rest of the package works on ``(B, n_classes)`` *logits*, whatever the model returns.
    A classifier with a single output has two classes, the second being the output itself.
    For regression the "logits" are the outputs as they are. A ``"score"``, such as a similarity,
    is a regression output for which higher means more: what raises it ranks first.

    Attributes:
        kind: The ``output`` keyword, as given or inferred.
        shape: The shape of one example's output.
        names: The name of each of the model's outputs, if it has any. A single output may have a
            second name, for its negative class.
        squashed: Whether multi-label outputs are probabilities rather than logits.
        centers: Each regression output's typical value; 0 for classifiers.
        scales: Each regression output's spread; 1 for classifiers.
        against: During a call that contrasts classes, the one that log-odds are taken against.
    """

    kind: str
    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None
    squashed: bool = False
    centers: tuple[float, ...] = (0.0,)
    scales: tuple[float, ...] = (1.0,)
    against: int | None = None

    @classmethod
    def infer(
        cls, raw: Tensor, kind: str | None, names: tuple[str, ...] | None = None
    ) -> "OutputSpace":
        """Describe a sample of outputs, working out their ``kind`` if it is not given."""
        flat = raw.reshape(len(raw), -1).float()
        bounded = bool(((flat >= 0) & (flat <= 1)).all())
        space = cls(kind or _guess_kind(raw, bounded), tuple(raw.shape[1:]), names)
        if space.kind == "multilabel":
            return replace(space, squashed=bounded and names is None)
        if space.is_regression:
            spreads, means = (x.tolist() for x in torch.std_mean(flat, dim=0, correction=0))
            return replace(space, centers=tuple(means), scales=tuple(x or 1.0 for x in spreads))
        return space

    def with_names(self, names: Sequence[object]) -> "OutputSpace":
        """Return the same outputs with these names, if there is one name for each."""
        is_one_each = len(names) == prod(self.shape)
        return replace(self, names=tuple(map(str, names))) if is_one_each else self

    def named_after(self, raw: Tensor, decisions: np.ndarray | None) -> "OutputSpace":
        """Name classes that have no names after the usual answer where each scores highest."""
        if decisions is None or decisions.dtype.kind != "U" or self.names or not self.is_exclusive:
            return self
        highest, numbers = self.to_logits(raw).argmax(dim=1).cpu().numpy(), range(self.n_classes)
        answers = (decisions[highest == i].tolist() or [str(i)] for i in numbers)
        names = tuple(Counter(x).most_common(1)[0][0] for x in answers)
        if len(set(names)) < len(names):
            seen = tuple(sorted(set(decisions.tolist())))
            names = seen if len(seen) == len(names) else tuple(map(str, numbers))
        return replace(self, names=names[::-1] if self.is_single else names)

    @property
    def is_regression(self) -> bool:
        """Whether the outputs are plain values, with no probabilities. A score is one."""
        return self.kind in ("regression", "score")

    @property
    def ranks_by_magnitude(self) -> bool:
        """Whether a fall in the output matters as much as a rise."""
        return self.kind == "regression"

    @property
    def is_exclusive(self) -> bool:
        """Whether the classes compete, so that their probabilities sum to one."""
        return self.kind != "multilabel" and not self.is_regression

    @property
    def is_single(self) -> bool:
        """Whether one output stands for two classes."""
        return self.is_exclusive and prod(self.shape) == 1

    @property
    def has_rivals(self) -> bool:
        """Whether over two classes compete, so that one's scores do not imply the others'."""
        return self.is_exclusive and self.n_classes > 2

    @property
    def n_classes(self) -> int:
        """The number of classes, labels or regression outputs."""
        return 2 if self.is_single else prod(self.shape)

    @property
    def labels(self) -> tuple[str, ...]:
        """A name for each class."""
        if self.is_single:
            positive, *negative = self.names or ("positive", "negative")
            return (negative[0] if negative else f"not {positive}", positive)
        if self.kind == "score" and self.n_classes == 1:
            return self.names or ("score",)
        return self.names or tuple(map(str, range(self.n_classes)))

    def describe(self) -> str:
        """Return a phrase that says what the outputs are taken to be."""
        if self.kind == "score":
            return "a score" if self.n_classes == 1 else f"{self.n_classes} scores"
        if self.is_regression:
            return f"regression with {self.n_classes} output{'s' * (self.n_classes > 1)}"
        if not self.is_exclusive:
            unit = "probabilities" if self.squashed else "logits"
            return f"{unit} of {self.n_classes} independent labels"
        unit = self.kind.replace("_", "-")
        return f"{unit} of {'one binary output' if self.is_single else f'{self.n_classes} classes'}"

    def to_logits(self, raw: Tensor) -> Tensor:
        """Check the model's raw outputs, and convert them to ``(B, n_classes)`` logits."""
        flat = raw.reshape(len(raw), -1).float()
        if flat.shape[1] != prod(self.shape):
            raise ValueError(
                f"The model returned outputs of shape {tuple(raw.shape[1:])} per example, after "
                f"returning {self.shape}."
            )
        if self.kind == "log_probabilities":
            floored = self._from_probabilities(flat.exp())
            exact = flat - (-flat.expm1()).log() if self.is_single else flat
            flat = torch.where(exact.isfinite(), exact, floored)
        elif self.kind == "probabilities" or self.squashed:
            flat = self._from_probabilities(flat)
        if not flat.isfinite().all():
            raise OutputError("The model returned infinite outputs.")
        return torch.cat([-flat, flat], dim=1) / 2 if self.is_single else flat

    def scale(self, like: Tensor) -> Tensor | float:
        """Return each output's scale as a tensor like ``like``; 1 for classifiers."""
        return like.new_tensor(self.scales) if self.is_regression else 1.0

    def center(self, like: Tensor) -> Tensor | float:
        """Return each output's mean as a tensor like ``like``; 0 for classifiers."""
        return like.new_tensor(self.centers) if self.is_regression else 0.0

    def standardized(self, logits: Tensor) -> Tensor:
        """Center and scale regression outputs. A classifier's logits are returned unchanged."""
        return (logits - self.center(logits)) / self.scale(logits)

    def unstandardized(self, values: Tensor) -> Tensor:
        """Undo ``standardized``."""
        return values * self.scale(values) + self.center(values)

    def decisions(self, logits: Tensor) -> Tensor:
        """Return the likeliest class, 0 or 1 for each label, or a regression's outputs."""
        if self.is_regression:
            return logits
        return logits.argmax(dim=-1) if self.is_exclusive else (logits > 0).long()

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return each class's probability; for regression, the outputs themselves."""
        if self.is_regression:
            return logits
        return logits.softmax(dim=-1) if self.is_exclusive else logits.sigmoid()

    def log_odds(self, logits: Tensor) -> Tensor:
        """Return each class's log-odds against the rest; for regression, the outputs."""
        if not self.is_exclusive:
            return logits
        if self.against is not None:
            return logits - logits[..., self.against, None]
        if logits.shape[-1] == 2:
            return logits - logits.flip(-1)
        log_p = logits.log_softmax(dim=-1)
        is_top = F.one_hot(logits.argmax(dim=-1), logits.shape[-1]).bool()
        # 1 - p loses all precision for a confident top class, so its rest is summed directly.
        others = log_p.masked_fill(is_top, -torch.inf)
        rest = torch.where(is_top, others.logsumexp(dim=-1, keepdim=True), (-others.exp()).log1p())
        return log_p - rest

    def loss(self, logits: Tensor, reference: Tensor, *, hard: bool = False) -> Tensor:
        """Return each example's loss of ``logits`` against the model's ``reference`` logits.

        This is cross-entropy, per label for a multi-label model, or squared error for
        regression. With ``hard``, the targets are the model's decisions, not its probabilities.
        """
        if self.is_regression:
            return ((logits - reference) / self.scale(logits)).square().mean(dim=-1)
        if not self.is_exclusive:
            wanted = (reference > 0).to(logits) if hard else reference.sigmoid()
            return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(dim=-1)
        if hard:
            decisions = reference.argmax(dim=-1, keepdim=True)
            return -logits.log_softmax(dim=-1).gather(-1, decisions)[..., 0]
        return -(reference.softmax(dim=-1) * logits.log_softmax(dim=-1)).sum(dim=-1)

    def opposite(self, logits: Tensor) -> Tensor:
        """Return logits of probabilities proportional to 1 - p, or outputs mirrored at the mean."""
        if not self.is_exclusive:
            return 2 * self.center(logits) - logits
        return logits.log_softmax(dim=-1) - self.log_odds(logits)

    def from_labels(self, labels: Tensor) -> Tensor:
        """Convert the user's labels to logits that predict them; for regression, to values."""
        flat = labels.reshape(len(labels), -1).float()
        width, top = (1, self.n_classes - 1) if self.is_exclusive else (self.n_classes, 1)
        is_index = (flat == flat.round().clamp(0, top)).all()
        if flat.shape[1] != width or not (is_index or self.is_regression):
            unit = "number" if self.is_regression else f"whole number from 0 to {top}"
            raise ValueError(
                f"The model gives {self.describe()}, so labels must hold one {unit} for each input"
                f"{' and output' * (width > 1)}; got {labels[:4].tolist()!r:.80}."
            )
        if self.is_exclusive:
            return F.one_hot(flat[:, 0].long(), self.n_classes).float()
        return flat if self.is_regression else 2 * flat - 1

    def predicted(self, logits: Tensor) -> Tensor:
        """Return the likeliest class or label, or the only output of a regression."""
        if self.is_regression and self.n_classes > 1:
            raise ValueError(
                f"A regression model with {self.n_classes} outputs predicts no class, so target "
                "must say which output to explain."
            )
        return logits.argmax(dim=-1)

    def decided(self, logits: Tensor, decisions: np.ndarray | None) -> Tensor:
        """Return the ``(B,)`` classes that ``target=None`` explains.

        That is the model's own decision, or the likeliest of several labels that it decides for.
        Without a decision it is the likeliest class.
        """
        if decisions is None or self.is_regression:
            return self.predicted(logits)
        if decisions.ndim == 1:
            classes = self.labels if decisions.dtype.kind == "U" else range(self.n_classes)
            decisions = decisions[:, None] == np.array(classes)
        if decisions.shape != logits.shape:
            return self.predicted(logits)
        chosen = torch.from_numpy(decisions).to(logits.device)
        return logits.masked_fill(~chosen & chosen.any(dim=1, keepdim=True), -torch.inf).argmax(
            dim=1
        )

    def leading(self, logits: Tensor) -> Tensor:
        """Return the likeliest classes; for regression, the output furthest from its mean."""
        return (self.standardized(logits).abs() if self.is_regression else logits).argmax(dim=-1)

    def runner_up(self, logits: Tensor) -> Tensor:
        """Return the second likeliest classes."""
        return logits.topk(2, dim=-1).indices[..., 1]

    def importance(self, scores: Tensor) -> Tensor:
        """Return the values that features are ranked by: for regression, absolute scores."""
        return scores.abs() if self.ranks_by_magnitude else scores

    def _from_probabilities(self, flat: Tensor) -> Tensor:
        competing = self.is_exclusive and not self.is_single
        in_range = ((flat >= -_FLOOR) & (flat <= 1 + _SLACK)).all()
        if not in_range or (competing and not _is_near(flat.sum(dim=1), 1)):
            raise OutputError(
                f"The model's outputs were taken to be {self.describe()}, but some of them are "
                f"not. Pass output= with one of {', '.join(map(repr, OUTPUT_KINDS))}."
            )
        if competing:
            return flat.clamp(min=_FLOOR).log()
        # Probabilities near 1 need float64, which some devices lack.
        return flat.cpu().double().logit(_FLOOR).float().to(flat.device)


def _is_near(values: Tensor, expected: float) -> bool:
    return bool(((values - expected).abs() < _SLACK).all())


def _guess_kind(raw: Tensor, bounded: bool) -> str:
    flat = raw.reshape(len(raw), -1).float()
    if flat.shape[1] == 1:
        return "probabilities" if bounded else "logits"
    if flat.shape[1] not in raw.shape[1:]:
        return "regression"
    if bounded and _is_near(flat.sum(dim=1), 1):
        return "probabilities"
    if (flat >= 0).all() and _is_near(flat.sum(dim=1) / 100, 1):
        raise ValueError(
            "The model's outputs sum to 100, like percentages. Divide them by 100, or name their "
            "kind with output=."
        )
    if _is_near(flat.logsumexp(dim=1), 0) and (flat <= 0).all():
        return "log_probabilities"
    # A few logits can lie between 0 and 1 by chance. Many that fill the range cannot.
    if bounded and len(flat) >= 16 and flat.min() < 0.1 and flat.max() > 0.9:
        return "multilabel"
    return "logits"
