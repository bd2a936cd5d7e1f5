"""The interface that every kind of model implements."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.batch_limit import BatchLimit
from captum_amortized.core.features import Features, Tensors
from captum_amortized.core.modules import modules_behind, weights_device
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.query_log import QueryLog
from captum_amortized.core.rows import Encoded, Rows, Window
from captum_amortized.errors import check_count
from captum_amortized.files.packing import checksum

#: Indices of a model's hidden states, or names of its submodules.
Layers = tuple[int | str, ...]

_REFERENCE_BATCHES = 2


class Saved(NamedTuple):
    """Something to save, as JSON values and named tensors."""

    settings: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Plain facts about a model. Code that treats models differently reads these, not the kind.

    Attributes:
        name: The model's name, for messages and the model card.
        wrapped: The user's own object, which ``with_model`` can replace.
        output_kind: What the outputs mean, as in the ``output`` keyword, if the model says so.
        output_names: The names of the outputs, if the model has any.
        layout: Which networks read the inputs; a key of ``networks.layouts.LAYOUTS``. ``None``
            leaves the choice to the inputs' shapes.
        has_fixed_shapes: Whether all inputs have the same shape.
        granularity: For texts, what a feature is: ``"word"``, ``"token"``, ``"sentence"`` or
            ``"custom"``.
        tokenizer: The Hugging Face tokenizer that the token ids come from, if any.
        root: The module whose layers ``backbone`` may name, if there is exactly one.
        hidden_layers: The hidden states that ``read`` returns for ``backbone="hidden"``.
        n_evidence: How many numbers ``read`` appends to those states that directly measure a
            feature's support for the prediction, such as a class activation map.
        has_first_estimate: Whether the last of those numbers already estimates the feature's effect
            on the highest output, in that output's units.
        embedding: The module that embeds token ids, if the model has one.
        offers_embeddings: Whether that module is pretrained, and ``embed`` returns its vectors.
        learns_embedding: Whether that module is trained and saved with the explainer.
        freezes_backbone: Whether a Hugging Face ``backbone`` stays frozen. Otherwise a copy of it
            is fine-tuned.
        has_focus: Whether each row names the entity or answer that the model is asked about. The
            explainer learns of it only through ``read``.
        is_per_token: Whether the one output is a sum over the tokens that the model writes. The
            kind then has ``predict_tokens``, and ``read`` returns packed ``TokenStates``.
        shares_prefixes: Whether queries that begin alike share work. ``predict`` then gets many of
            each example's queries at once, and batches them itself.
    """

    name: str
    wrapped: Any = None
    output_kind: str | None = None
    output_names: tuple[str, ...] | None = None
    layout: str | None = None
    has_fixed_shapes: bool = True
    granularity: str | None = None
    tokenizer: Any = None
    root: nn.Module | None = None
    hidden_layers: Layers = ()
    n_evidence: int = 0
    has_first_estimate: bool = False
    embedding: nn.Module | None = None
    offers_embeddings: bool = False
    learns_embedding: bool = False
    freezes_backbone: bool = False
    has_focus: bool = False
    is_per_token: bool = False
    shares_prefixes: bool = False


class ExplainedModel(ABC):
    """A user's model, together with the rule for what its features are and how to remove them.

    A kind of model implements the six abstract methods. The others have defaults. Shapes are
    written with ``B`` rows, ``d`` features and ``C`` outputs.

    Attributes:
        kind: The kind's name in ``explainer.json``.
        wrapper: The kind's public class, if it has one. Its instances go to no other kind.
        forward_func: The model in the form that Captum's methods call.
        info: Plain facts about it.
        modules: The torch modules behind it.
        batch_limit: The most examples that one ``predict`` or ``read`` is given.
    """

    kind: ClassVar[str]
    wrapper: ClassVar[type | None] = None

    def __init__(self, forward_func: Any, info: ModelInfo) -> None:
        self.forward_func, self.info = forward_func, info
        self.modules = modules_behind(forward_func)
        self.batch_limit = BatchLimit()

    # Required.

    @classmethod
    @abstractmethod
    def wrap(cls, model: Any, tokenizer: Any = None, sample: Any = None) -> "ExplainedModel | None":
        """Wrap the user's object, or return ``None`` if it is not of this kind.

        Args:
            model: The user's object, or the ``forward_func`` of an earlier result.
            tokenizer: The ``tokenizer`` keyword.
            sample: Some or all of the inputs, once they are known. They tell apart models that
                look alike, such as a function of strings and a function of tensors.
        """

    @abstractmethod
    def rows(self, inputs: Any, args: CaptumArgs, size: int | None = None) -> Iterator[Rows]:
        """Check the user's inputs, and yield them about ``size`` at a time or all at once."""

    @abstractmethod
    def encode(self, rows: Rows) -> Encoded:
        """Turn rows into features, without calling the model."""

    @abstractmethod
    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        """Return the model's raw ``(B, C)`` outputs, with only the ``(B, d)`` kept features."""

    @abstractmethod
    def save(self) -> Saved:
        """Return the rule for features and removal. Its settings must include ``"kind"``.

        They also include ``"format_version": 2`` if version 0.1.0 would misread them.
        """

    @classmethod
    @abstractmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> "ExplainedModel":
        """Wrap the user's object with a saved rule. Raise if it brings a conflicting rule."""

    # Optional: what a fit learns about the inputs.

    def learn_values(self, inputs: Any) -> None:  # noqa: B027
        """Extend a vocabulary, such as a table's categories, with the training inputs' values.

        Only ``fit`` calls this, before ``bind``, so that nothing that is explained is ever stored.
        """

    def bind(
        self, inputs: Any, args: CaptumArgs, feature_names: Sequence[str] | None = None
    ) -> tuple[Self, Rows]:
        """Return a model that is fixed to the training inputs' features, and their rows.

        A bound model refuses inputs with other shapes, baselines or groups. The rows are returned
        with it because a stream can be read only once.
        """
        if feature_names is not None:
            raise ValueError(f"feature_names does not apply to {self.info.name}.")
        return self, self.all_rows(inputs, args)

    def continue_from(self, saved: Saved) -> "ExplainedModel":
        """Return a model that encodes inputs as the explainer given as ``init_from`` did."""
        return self

    def advice(self, sample: Features, backbone: object) -> str | None:
        """Return a warning if a fit on ``sample`` would work better with other settings."""
        return None

    def decide(self, features: Features) -> np.ndarray | None:
        """Return the answers of a model that decides by a rule of its own, such as a threshold.

        They are ``(B,)`` class indices with -1 for an unknown label, ``(B,)`` strings if the model
        lists no classes, or ``(B, C)`` booleans for a multi-label model. ``None`` means that the
        highest output decides. These calls are not counted as queries.
        """
        return None

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        """Work out what a sample of raw outputs means. ``kind`` is the ``output`` keyword."""
        return OutputSpace.infer(raw, kind or self.info.output_kind, self.info.output_names)

    # Optional: the focus, for a kind with ``info.has_focus``. See ``core.focus``.

    def lacks_focus(self, row: Any) -> bool:
        """Whether a row leaves its entity or answer to the model. ``encode`` gets no such row."""
        return False

    def choose_focus(self, rows: Rows) -> Rows:
        """Return rows that lack a focus, each with the one that the model gives it unmasked.

        A fit counts one query for each. With a checkpoint, this is called on the result of
        ``with_log``, and should record its answers there.
        """
        return rows

    # Optional: facts about single features.

    def removable(self, features: Features) -> Tensor:
        """Return ``(B, d)``: true where removing the feature changes the model's input.

        Every other feature gets an additive score of exactly 0.
        """
        return features.valid

    def feature_name(self, features: Features, index: int) -> str:
        """Return the name of a feature, for messages."""
        return f"feature {index}"

    # Optional: the model's inside.

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        """Return the raw outputs and the layers' ``(B, d, H)`` hidden states, from one call."""
        raise NotImplementedError(f"{self.info.name} offers no hidden states.")

    def predict_tokens(self, features: Features, keep: Tensor | None = None) -> Tensor:
        """Return the ``(B, T)`` terms that ``predict`` sums, if ``info.is_per_token``."""
        raise NotImplementedError(f"{self.info.name} writes no tokens.")

    def embed(self, features: Features) -> Tensor:
        """Return ``(B, d, E)`` input embeddings. Each depends on its own feature alone."""
        raise NotImplementedError(f"{self.info.name} offers no input embeddings.")

    def with_model(self, other: Any) -> "ExplainedModel":
        """Return the same rule around another model, such as a copy with random weights."""
        return self.load(other, self.info.tokenizer, self.save())

    # Optional: Captum's tensors, for ``attribute``, the metrics and Captum's own methods.

    def from_captum(self, inputs: Tensors, args: CaptumArgs) -> Features:
        """Return the features that Captum-style inputs and arguments describe."""
        raise TypeError(
            f"{self.info.name} does not read tensors, which attribute, compare and the metrics "
            "need. Call explain() or evaluate() instead."
        )

    def to_captum(
        self, features: Features, *, continuous: bool, deleting: bool
    ) -> tuple[Tensors, Tensors, tuple[Any, ...]]:
        """Return the inputs, baselines and additional arguments for a call of ``forward_func``.

        Args:
            features: The examples.
            continuous: Whether the inputs should be floats, if the model can take any.
            deleting: Whether a baseline may mean "delete this", rather than be a real input.
        """
        return tuple(x.clone() for x in features.inputs), features.baselines, features.args

    def check_same_encoding(self, other: "ExplainedModel", name: str) -> None:
        """Raise if ``other``, the model of the explainer ``name``, encodes inputs differently."""
        ours, theirs = self.info.tokenizer, other.info.tokenizer
        if ours is not theirs and _vocabulary(ours) != _vocabulary(theirs):
            raise ValueError(f"{name} reads other tokens than this model. Pass its forward_func.")

    # Optional: the cost of queries.

    def costs(self, features: Features) -> Tensor:
        """Return each example's cost in tokens, which sizes batches and the default budget."""
        return features.valid.sum(dim=1).clamp(min=1).cpu()

    def feature_costs(self, features: Features) -> Tensor | None:
        """Return the ``(B, d)`` tokens that removing each feature saves; ``None`` if it is none."""
        return None

    def empty_keys(self, features: Features) -> Sequence[Hashable] | None:
        """Return keys that are equal for examples that look alike with every feature removed.

        Such examples share one query. ``None`` means that each example needs its own.
        """
        return None

    def shorten(self, rows: Rows) -> Rows:
        """Return the training rows, with any cut short that would make ``encode`` too large.

        A fit encodes thousands of rows at once, padded to the longest.
        """
        return rows

    def crop(self, features: Features, count: int) -> tuple[Tensor, Features] | None:
        """Cut long inputs into short parts for training, or return ``None`` to keep them whole.

        Returns:
            The row that each part comes from, and the parts. The first ``B`` parts come from the
            ``B`` rows in order. Long rows give further parts, until there are ``count``.
        """
        return None

    def windows(self, text: Any) -> list[Window]:
        """Split an input that ``encode`` would truncate into parts that the model reads whole."""
        raise NotImplementedError(f"{self.info.name} truncates no inputs.")

    # Optional: checks and checkpoints.

    def predict_reference(self, features: Features) -> Tensor:
        """Return the outputs that the user's own call gives. By default, from smaller batches."""
        parts = map(features.take, torch.arange(len(features)).chunk(_REFERENCE_BATCHES))
        return torch.cat([self.predict(part).reshape(len(part), -1) for part in parts])

    def adapt(self) -> bool:
        """Switch to a more careful way of calling the model, or return ``False`` if none is left.

        This is called while ``predict`` differs from ``predict_reference``. Change the wrapper
        itself, so that the metrics and Captum's methods call the model in the new way too.
        """
        return False

    def find_mismatch(self, features: Features, raw: Tensor, rows: Rows | None) -> str | None:
        """Say how the user's own object disagrees with this model's labels or scores, if it does.

        That object is the one whose answers the user sees, such as a pipeline or an estimator's
        ``predict``. The result is the message with which a fit or a load is refused. Calls made
        here are not counted as queries, so keep them few, and draw no random numbers.

        Args:
            features: Up to 32 training examples, or the saved probes.
            raw: What ``predict`` returned for them.
            rows: Some of the training inputs, not aligned with ``features``. ``None`` at loading.
        """
        return None

    def probes(self, sample: Features) -> Saved | None:
        """Invent a few inputs like ``sample``, on which a saved explainer recognises its model.

        They are saved, so they must not reveal a training input. ``None`` means that the model
        cannot be checked, and loading then needs ``check_model=False``.
        """
        return None

    def encode_probes(self, probes: Saved) -> Features:
        """Return the features of inputs that ``probes`` invented."""
        return self.encode(self.all_rows(probes.settings["inputs"])).features

    def checksum(self, rows: Rows, most: int) -> int:
        """Return a number that is equal in processes with equal rows, by encoding ``most``."""
        places = torch.linspace(0, len(rows) - 1, min(most, len(rows)), dtype=torch.double)
        features = self.encode(rows.take(places.round().long())).features
        return checksum(*features.inputs, *features.baselines, *features.groups)

    @property
    def removal_values(self) -> Tensor | None:
        """Values that decide masked outputs but are not in the features, like background rows."""
        return None

    def resume(self, log: QueryLog) -> "ExplainedModel":
        """Return a model that follows the rules with which the fit in this checkpoint began."""
        return self

    def with_log(self, log: QueryLog) -> Self:
        """Return a model that also records in ``log`` any answers that ``predict`` could lose.

        The result of each ``predict`` is recorded anyway. This serves a kind that makes several
        costly calls within one.
        """
        return self

    # Shared by all kinds.

    def all_rows(self, inputs: Any, args: CaptumArgs | None = None) -> Rows:
        """Return all of the user's inputs as one set of rows."""
        [rows] = self.rows(inputs, args or CaptumArgs())
        return rows

    def with_batch_limit(self, max_examples_per_batch: int | None) -> Self:
        """Return a copy with a ``batch_limit`` of its own. ``None`` keeps the current cap."""
        model = copy.copy(self)
        model.batch_limit = limit = replace(self.batch_limit)
        if max_examples_per_batch is not None:
            limit.max_examples = check_count("max_examples_per_batch", max_examples_per_batch)
        return model

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of the model's weights, or torch's default if it has none."""
        weight = self._first_weight()
        return torch.get_default_dtype() if weight is None else weight.dtype

    def device_for(self, features: Features) -> torch.device:
        """Return the device of the model's weights, or that of ``features`` if it has none."""
        return weights_device(self.modules) or features.device

    def _first_weight(self) -> Tensor | None:
        weights = (p for module in self.modules for p in module.parameters())
        return next((p for p in weights if p.is_floating_point()), None)


def _vocabulary(tokenizer: Any) -> object:
    return None if tokenizer is None else tokenizer.get_vocab()
