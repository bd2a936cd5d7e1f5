"""The interface through which the layers above read inputs without knowing their kind."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captum_amortized.features.arguments import Baselines, TensorOrTuple, format_args
from captum_amortized.features.core import Features, Tensors
from captum_amortized.features.documents import Window

#: What goes into the saved settings, and what into the saved tensors.
Saved = tuple[dict[str, Any], dict[str, Tensor]]


@dataclass(frozen=True)
class Context:
    """The Captum arguments that accompany some inputs."""

    baselines: Baselines = None
    feature_mask: TensorOrTuple | None = None
    additional_forward_args: object = None

    def for_other_rows(self, size: int, name: str = "validation") -> "Context":
        """What a context for ``size`` examples says about any others, beyond the schema."""
        args, per_row = format_args(self.additional_forward_args, size)
        if any(per_row):
            raise ValueError(
                f"{name} cannot share additional_forward_args that hold one row per input. Fit "
                "with the training inputs' own, and then pass the others' to evaluate or compare."
            )
        return Context(additional_forward_args=args or None)


@dataclass(frozen=True)
class Chunk:
    """Some of the user's inputs.

    Attributes:
        features: Their features.
        describe: From a row to the fields of its ``Explanation`` that say what was explained.
        truncated: For each row, whether the model reads only a part of it.
        draw: From a row and its ``(d,)`` scores to the fields from which it is drawn.
    """

    features: Features
    describe: Callable[[int], dict[str, Any]]
    truncated: Tensor
    draw: Callable[[int, Tensor], dict[str, Any]] = lambda _row, _scores: {}


@dataclass(frozen=True)
class Corpus:
    """All of the user's inputs, of which only the rows asked for are prepared."""

    size: int
    load: Callable[[Tensor], Chunk]
    texts: Sequence[object] | None = None

    def take(self, rows: Tensor) -> "Corpus":
        """The given rows, still unprepared."""
        return Corpus(len(rows), lambda chosen: self.load(rows[chosen]))

    def signature(self, most: int) -> tuple[int, int]:
        """Its size, and a checksum of its texts or else of ``most`` rows from all over it."""
        if self.texts is not None:
            return self.size, zlib.crc32(repr(self.texts).encode())
        places = torch.linspace(0, self.size - 1, min(most, self.size), dtype=torch.double)
        features = self.load(places.round().long()).features
        return self.size, checksum(*features.inputs, *features.baselines, *features.groups)


def checksum(*tensors: Tensor | None) -> int:
    """A number by which processes can tell that their tensors differ."""
    arrays = (x.detach().cpu().double().numpy() for x in tensors if x is not None)
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


class Schema(ABC):
    """The features and the removal rule that an explainer was fitted with."""

    @abstractmethod
    def features(self, inputs: Tensors, context: Context) -> Features:
        """The features of Captum-style inputs. A context unlike the fit's is refused."""

    @abstractmethod
    def corpus(self, inputs: object, context: Context) -> Corpus:
        """Open a container of inputs for sampling."""

    @abstractmethod
    def portions(self, inputs: object, context: Context, size: int) -> Iterator[Corpus]:
        """Read a container or stream of inputs in order, about ``size`` at a time."""

    @abstractmethod
    def invent_probes(self, sample: Features) -> Saved | None:
        """A few synthetic inputs like ``sample``, or ``None`` if they could not be saved."""

    @abstractmethod
    def probe_features(self, probes: Saved) -> Features:
        """Those inputs, ready for the model."""

    @abstractmethod
    def save(self) -> Saved:
        """All that is needed to rebuild this schema."""

    def windows(self, text: object) -> list[Window]:
        """The parts in which the model can read the whole of an input that would be truncated."""
        raise NotImplementedError("Only texts are truncated.")

    def advice(self, sample: Features) -> str | None:
        """A warning, if these inputs suggest that the features are badly chosen."""
        return None
