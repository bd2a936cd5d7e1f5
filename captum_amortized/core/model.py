"""The interface that every kind of model implements, and the base of their public wrappers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.containers import checked_items, chunks, read_items
from captum_amortized.core.features import Features, Tensors
from captum_amortized.core.modules import modules_behind, name_of, weights_device, weights_dtype
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.reference import OwnCall
from captum_amortized.files.packing import digest, to_json

#: Indices of a model's hidden states, or names of its submodules.
Layers = tuple[int | str, ...]
#: Some examples, and the model's raw outputs for them.
Sample = tuple[Features, Tensor]
#: The level of gates that hide tokens from attention. Near 1 a model is saturated.
ATTENTION_GATES = 0.1
#: The level of gates that move a value between its baseline and itself: the middle of that path.
VALUE_GATES = 0.5


@dataclass(frozen=True)
class Rows:
    """Some of the user's inputs, checked but not yet encoded.

    A fit may use only a sample of a large data set, so choosing rows copies no data.

    Attributes:
        source: All the inputs, in whichever form their kind of model keeps them.
        indices: The positions of these rows in ``source``.
    """

    source: Any
    indices: Tensor

    @classmethod
    def of(cls, source: Sized) -> "Rows":
        """Return all the rows of ``source``."""
        return cls(source, torch.arange(len(source)))

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Any]:
        return (self.source[i] for i in self.indices.tolist())

    def take(self, indices: Tensor) -> "Rows":
        """Return the given rows, in the given order."""
        return Rows(self.source, self.indices[indices])


class Window(NamedTuple):
    """A part of an input that is too long for the model.

    Attributes:
        text: The part. For a pair, it comes with the whole of the shorter text.
        segment: Which text of a pair (0 or 1) it was cut from.
        start: The character at which it starts in that text.
        share: Its share of that text's tokens.
    """

    text: Any
    segment: int
    start: int
    share: float


@dataclass(frozen=True)
class Encoded:
    """Inputs as features, together with what their explanations display.

    Attributes:
        features: What the model and the explainer read.
        describe: Maps a row to the ``Explanation`` fields that describe the input. ``"features"``,
            the features' names, is required.
        truncated: ``(B,)``, true where the model reads only part of the input; ``None`` for none.
        windows: Maps such a row to parts of it that the model reads whole, if it can be split.
        draw: Maps a row and its ``(d,)`` scores to any ``Explanation`` fields that depend on the
            scores, such as a heat map.
        captum_args: The Captum arguments that go with ``features.inputs``, if the encoding
            produced them. ``None`` means that the user's own arguments apply.
    """

    features: Features
    describe: Callable[[int], dict[str, Any]]
    truncated: Tensor | None = None
    windows: Callable[[int], list[Window]] | None = None
    draw: Callable[[int, Tensor], dict[str, Any]] = lambda _row, _scores: {}
    captum_args: CaptumArgs | None = None

    @property
    def is_truncated(self) -> Tensor:
        """``(B,)``, true where the model reads only part of the input."""
        none = torch.zeros(len(self.features), dtype=torch.bool)
        return none if self.truncated is None else self.truncated


class Saved(NamedTuple):
    """Something to save, as JSON values and named tensors."""

    settings: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """Plain facts about a model. Code that treats models differently reads these, not the kind.

    Attributes:
        name: The model's name, for messages and the model card.
        wrapped: The user's model, without any pipeline around it.
        modules: The torch modules behind it. By default they are searched for.
        watched: Further objects whose stamp shows that the model has changed.
        dtype: The type of the inputs, if they stay on the CPU in it whatever the model's own is.
        advice: A warning for a fit that would work better on the model in another form.
        output_kind: What the outputs mean, as in the ``output`` keyword, if the model says so.
        output_names: The names of the outputs, if the model has any.
        layout: Which networks read the inputs; a key of ``input_spec.LAYOUTS``. ``None``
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
        is_per_token: Whether the one output is a sum over the tokens that the model writes. Then
            ``predict`` returns the ``(B, T)`` terms, and ``read`` packed ``TokenStates``.
        gate_level: Where to take the gradient of its gates, if it has any. Below ``VALUE_GATES``
            they act on attention.
        shares_prefixes: Whether queries that begin alike share work. ``predict`` then gets many of
            each example's queries at once, and batches them itself.
    """

    name: str
    wrapped: Any = None
    modules: Sequence[nn.Module] | None = None
    watched: tuple[object, ...] = ()
    dtype: torch.dtype | None = None
    advice: str | None = None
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
    gate_level: float | None = None
    shares_prefixes: bool = False


class Costs(NamedTuple):
    """The cost of queries in tokens, on the CPU.

    Attributes:
        whole: ``(B,)``: that of each example.
        savings: Returns the ``(B, d)`` tokens that removing each feature saves, if it saves any.
    """

    whole: Tensor
    savings: Callable[[], Tensor] | None = None

    def of(self, rows: Tensor, keep: Tensor | None) -> Tensor:
        """Return the cost of each query of ``rows``, with only the features in ``keep``."""
        if keep is None or self.savings is None:
            return self.whole[rows]
        return (self.whole[rows] - (self.savings()[rows] * ~keep.cpu()).sum(dim=1)).clamp(min=1)


class ExplainedModel(ABC):
    """A user's model, together with the rule for what its features are and how to remove them.

    A kind of model is built as ``Kind(model, tokenizer, **settings)``. It must define ``encode``
    and ``predict``; the other hooks have defaults. Shapes are written with ``B`` rows, ``d``
    features and ``C`` outputs.

    Attributes:
        kind: The kind's name in ``explainer.json``.
        wrapper: The kind's public class, if it has one.
        source: The user's own object.
        info: Plain facts about it.
        settings: The keywords that build the same rule again, around this or another model.
        modules: The torch modules behind it.
        forward_func: The model in the form that Captum's methods call.
    """

    kind: ClassVar[str]
    wrapper: ClassVar[type["Wrapper"] | None] = None

    def __init__(self, source: Any, info: ModelInfo, **settings: Any) -> None:
        self.source, self.info, self.settings, self.forward_func = source, info, settings, source
        self.modules = list(modules_behind(source) if info.modules is None else info.modules)

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        """Return whether the user's object is of this kind, and so needs no wrapper.

        ``sample`` is some or all of the inputs, once they are known. They tell apart models that
        look alike, such as a function of strings and a function of tensors.
        """
        return False

    # From the user's inputs to the model's outputs.

    def rows(self, inputs: Any, args: CaptumArgs, size: int | None = None) -> Iterator[Rows]:
        """Check the user's inputs, and yield them about ``size`` at a time or all at once.

        By default they come in any container of items, each of which goes through ``checked``.
        """
        if given := [name for name, value in vars(args).items() if value is not None]:
            raise ValueError(
                f"{given[0]} does not apply to these inputs. Their features and removal are set by "
                f"the arguments of {name_of(self.wrapper)}."
            )
        if size is None:
            return iter([Rows.of(read_items(inputs, self.checked))])
        return map(Rows.of, chunks(checked_items(inputs, self.checked), size))

    def checked(self, item: Any) -> Any:
        """Return one of the user's inputs as a row, or raise. The error gets the row's number."""
        return item

    def bind(
        self,
        inputs: Any,
        args: CaptumArgs,
        feature_names: Sequence[str] | None = None,
        *,
        is_training: bool = False,
        start: Saved | None = None,
    ) -> tuple[Self, Rows]:
        """Return a model that is fixed to these inputs' shapes or columns, and their rows.

        The rows are returned with it because a stream can be read only once. Only training inputs
        may extend a vocabulary. ``start`` is the rule of the explainer given as ``init_from``.
        """
        if feature_names is not None:
            raise ValueError(f"feature_names does not apply to {self.info.name}, which names them.")
        return self, self.all_rows(inputs, args)

    def choose_focus(self, rows: Rows, most: int | None = None) -> tuple[Rows, int]:
        """Give the model's own entity or answer to each row that names none, and count those.

        If any row needs that query, only the first ``most`` rows are returned.
        """
        return rows, 0

    @abstractmethod
    def encode(self, rows: Rows) -> Encoded:
        """Turn rows into features, without calling the model."""

    @abstractmethod
    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        """Return the model's raw ``(B, C)`` outputs, with only the ``(B, d)`` kept features.

        With an ``info.gate_level``, ``keep`` may be gates between 0 and 1, in which the outputs
        are differentiable. A per-token model's are ``(B, T, d)``, with a row for each token.
        """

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

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterable[OwnCall]:
        """Yield what the user's own object, such as a pipeline, makes of a few inputs.

        A fit or a load is refused if that differs from what would be explained. These calls are
        not counted as queries, so keep them few.

        Args:
            rows: Some of the user's inputs. ``None`` at loading.
            sample: Up to 32 examples or the saved probes, if any have been queried.
        """
        return ()

    # The model's inside.

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        """Return the raw outputs and the layers' ``(B, d, H)`` hidden states, from one call."""
        raise NotImplementedError(f"{self.info.name} offers no hidden states.")

    def embed(self, features: Features) -> Tensor:
        """Return ``(B, d, E)`` input embeddings. Each depends on its own feature alone."""
        raise NotImplementedError(f"{self.info.name} offers no input embeddings.")

    # The cost of queries.

    def costs(self, features: Features) -> Costs:
        """Return what the examples' queries cost, which sizes batches and the default budget."""
        return Costs(features.valid.sum(dim=1).clamp(min=1).cpu())

    def crop(self, features: Features, count: int) -> tuple[Tensor, Features] | None:
        """Cut long inputs into short parts for training, or return ``None`` to keep them whole.

        Returns:
            The row that each part comes from, and the parts. The first ``B`` parts come from the
            ``B`` rows in order. Long rows give further parts, until there are ``count``.
        """
        return None

    # Captum's tensors, for ``attribute``, the metrics and Captum's own methods.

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

    # Saving.

    def save(self) -> Saved:
        """Return the rule for features and removal: the kind, settings, and any ``"bound"``."""
        return Saved({"kind": self.kind, **to_json(self.settings)}, {})

    @classmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> Self:
        """Give the user's object a saved rule. What a wrapper was told must agree with it."""
        settings = {name: x for name, x in saved.settings.items() if name not in ("kind", "bound")}
        build: Callable[..., Self] = cls
        if not isinstance(model, Wrapper):
            return build(model, tokenizer, **settings).wrapped()
        own = cast(Self, model._explained)
        known = to_json(own.settings)
        for name in model._given & settings.keys():
            if known[name] != settings[name]:
                raise ValueError(
                    f"This explainer was fitted with {name}={settings[name]!r}, and the "
                    f"{name_of(model)} has {name}={known[name]!r}."
                )
        if others := {name: x for name, x in settings.items() if x != known.get(name)}:
            return build(own.source, own.info.tokenizer, **own.settings | others).wrapped()
        return own.wrapped(model)

    def probes(self, sample: Features) -> Saved | None:
        """Invent a few inputs like ``sample``, on which a saved explainer recognises its model.

        They are saved, so they must not reveal a training input. ``None`` means that the model
        cannot be checked, and loading then needs ``check_model=False``.
        """
        return None

    def encode_probes(self, probes: Saved) -> Features:
        """Return the features of inputs that ``probes`` invented."""
        return self.encode(self.all_rows(probes.settings["inputs"])).features

    # Shared by all kinds.

    def wrapped(self, wrapper: "Wrapper | None" = None) -> Self:
        """Return a copy whose ``forward_func`` is that wrapper, or a new one around this model."""
        if wrapper is None and self.wrapper is not None:
            (wrapper := self.wrapper.__new__(self.wrapper))._attach(self)
        model = copy.copy(self)
        model.forward_func = self.source if wrapper is None else wrapper
        return model

    def all_rows(self, inputs: Any, args: CaptumArgs | None = None) -> Rows:
        """Return all of the user's inputs as one set of rows."""
        [rows] = self.rows(inputs, args or CaptumArgs())
        return rows

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type in which the model computes."""
        return self.info.dtype or weights_dtype(self.modules)

    def device_for(self, features: Features) -> torch.device:
        """Return the device of the model's weights, or that of ``features`` if it has none."""
        return (None if self.info.dtype else weights_device(self.modules)) or features.device


class Wrapper:
    """The base of the public classes that hold a model's settings, and that Captum's methods call.

    A wrapper has only a constructor, a call and its documented members. Its kind does the work.
    """

    _explained: Any
    training: bool
    #: The settings that the user chose. A saved explainer supplies the others.
    _given: AbstractSet[str] = frozenset()

    def __init__(
        self, kind: Callable[..., ExplainedModel], model: Any, tokenizer: Any = None, **given: Any
    ) -> None:
        self._attach(kind(model, tokenizer, **given))
        self._given = {name for name, value in given.items() if value is not None}

    def _attach(self, explained: ExplainedModel) -> None:
        if isinstance(self, nn.Module):
            nn.Module.__init__(self)
            self.model: Any = explained.info.wrapped
            parts = nn.ModuleList(x for x in explained.modules if x is not self.model)
            self._parts, self.training, parts.training = parts, False, False
        self._explained = explained


def setting(name: str, doc: str) -> Any:
    """Return a property of a wrapper that shows one of its settings."""
    return property(lambda self: self._explained.settings[name], doc=doc)


def rows_digest(model: ExplainedModel, rows: Rows, most: int) -> str:
    """Return a value that is equal in processes with equal rows. Of tensors, ``most`` are read."""
    if isinstance(rows.source, list):
        return digest(list(rows))
    places = torch.linspace(0, len(rows) - 1, min(most, len(rows)), dtype=torch.double)
    features = model.encode(rows.take(places.round().long())).features
    return digest(features.inputs, features.baselines, features.groups)
