"""Backbones that embed and then encode tokens: new ones, pretrained ones and the user's own."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.batch import Batch
from captum_amortized.core.features import Features, PaddedIds
from captum_amortized.core.model import ExplainedModel
from captum_amortized.core.modules import evaluating, is_hugging_face, weight_of
from captum_amortized.networks.interface import Backbone, SelectionReader, device_of, masked_mean
from captum_amortized.networks.sequences import shared_dropout
from captum_amortized.text.callables import position_limit
from captum_amortized.text.features import TextFeatures

_N_NEIGHBOURS = 10
_SIMILARITIES_AT_ONCE = 2**24

CELLS = {"gru": nn.GRU, "lstm": nn.LSTM, "rnn": nn.RNN}

_RECURRENT_WINDOW = 128

_LONGEST_WINDOW = 2048


def nearest_rows(vectors: Tensor, table: Tensor, count: int) -> Tensor:
    """For ``(n, E)`` rows of ``table``, return the indices of the nearest other rows by cosine."""
    units, count = F.normalize(table.float(), dim=1), min(count, len(table) - 1)
    parts = vectors.float().split(max(_SIMILARITIES_AT_ONCE // len(table), 1))
    return torch.cat([(part @ units.T).topk(count + 1).indices[:, 1:] for part in parts])


class TokenVectors(nn.Module):
    """Maps features to ``(B, L, width)`` vectors, one for each token.

    Args:
        table: The module that embeds ids.
        learned: Whether ``table`` is trained and saved with the explainer, or only read.
        is_the_models: Whether ``table`` belongs to the explained model. If so, embeddings that a
            caller passes instead of ids replace its output.
        trained_ids: The only ids whose vectors learn, if not all do. A trained vector would show
            that its token was among the inputs.
    """

    def __init__(
        self,
        table: nn.Module,
        *,
        learned: bool,
        is_the_models: bool,
        trained_ids: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._trained_ids = trained_ids
        self.table = table if learned else None
        self._embed, self._is_the_models = table.__call__, is_the_models
        lookup = next(m for m in table.modules() if isinstance(m, nn.Embedding))
        self._weight = partial(weight_of, lookup)
        self.width: int = lookup.weight.shape[1]
        self._neighbours: dict[int, Tensor] = {}

    def forward(self, features: Features) -> Tensor:
        given = features.embeddings if isinstance(features, TextFeatures) else None
        if given is not None and self._is_the_models:
            return given.float()
        vectors = self._vectors_of(features.inputs[0]).float().to(features.device)
        if self._trained_ids is not None and vectors.requires_grad:
            learns = torch.isin(features.inputs[0], self._trained_ids.to(features.device))
            vectors = vectors.where(learns[..., None], vectors.detach())
        return vectors.detach() if self.table is None else vectors

    @torch.no_grad()
    def neighbours(self, features: Features) -> Tensor:
        """Return the ``(B, L, 10, width)`` vectors of each token's neighbours, nearest first."""
        ids, places = features.inputs[0].unique(return_inverse=True)
        table = self._weight()
        known = self._neighbours if self.table is None else {}
        if new := [i for i in ids.tolist() if i not in known]:
            found = nearest_rows(self._vectors_of(torch.tensor(new)), table, _N_NEIGHBOURS)
            known.update(zip(new, found.cpu(), strict=True))
        nearest = torch.stack([known[i] for i in ids.tolist()])
        return table[nearest].float().to(features.device)[places]

    def _vectors_of(self, ids: Tensor) -> Tensor:
        """Embed ids where the table is. A backbone's table may not be on the model's device."""
        table = self._weight()
        vectors: Tensor = self._embed(ids if table.is_meta else ids.to(table.device))
        return vectors


@dataclass(frozen=True)
class Windows:
    """``N`` runs of at most ``W`` tokens, taken from a ``(B, L)`` batch.

    Attributes:
        places: ``(N, W)`` indices into the flattened batch.
        filled: ``(N, W)``, true where a window has a token. Padding comes last.
        shape: ``(B, L)``.
    """

    places: Tensor
    filled: Tensor
    shape: tuple[int, int]

    @classmethod
    def cut(cls, present: Tensor, size: int) -> "Windows":
        """Divide each row's present tokens evenly into windows of at most ``size`` tokens."""
        lengths = present.sum(dim=1)
        counts = -(-lengths // size)
        rows, columns = present.nonzero(as_tuple=True)
        sizes = -(-lengths // counts.clamp(min=1))
        ranks = present.cumsum(dim=1)[rows, columns] - 1
        owners = (counts.cumsum(dim=0) - counts)[rows] + ranks // sizes[rows]
        # Networks cannot read an empty batch, so there is always a window, even with no tokens.
        places = rows.new_full((max(int(counts.sum()), 1), max(int(sizes.max()), 1)), -1)
        places[owners, ranks % sizes[rows]] = rows * present.shape[1] + columns
        return cls(places.clamp(min=0), places >= 0, (len(present), present.shape[1]))

    def reversed(self) -> "Windows":
        """Return the windows with their tokens in reverse order."""
        slots = torch.arange(self.places.shape[1], device=self.places.device)
        mirrored = (self.filled.sum(dim=1, keepdim=True) - 1 - slots).clamp(min=0)
        return Windows(self.places.gather(1, mirrored), self.filled, self.shape)

    def framed(self, opening: Tensor, closing: Tensor) -> "Windows":
        """Add to each window its row's opening and closing token, marked by ``(B, L)`` masks."""
        rows = self.places[:, :1] // self.shape[1]
        first, last = (
            x.byte().argmax(dim=1)[rows] + rows * self.shape[1] for x in (opening, closing)
        )
        places = torch.cat([first, self.places, last], dim=1)
        filled = torch.cat([opening.any(dim=1)[rows], self.filled, closing.any(dim=1)[rows]], dim=1)
        order = (~filled).byte().argsort(dim=1, stable=True)
        return Windows(places.gather(1, order), filled.gather(1, order), self.shape)

    def gather(self, values: Tensor) -> Tensor:
        """Rearrange ``(B, L, ...)`` values as ``(N, W, ...)``. Padding holds arbitrary values."""
        taken = values.flatten(0, 1).index_select(0, self.places.flatten())
        return taken.view(*self.places.shape, *values.shape[2:])

    def scatter(self, vectors: Tensor) -> Tensor:
        """Rearrange ``(N, W, H)`` vectors as ``(B, L, H)``, with zeros for tokens in no window."""
        size = self.shape[0] * self.shape[1]
        places = self.places.masked_fill(~self.filled, size).flatten()
        result = vectors.new_zeros(size + 1, vectors.shape[2])
        return result.index_add_(0, places, vectors.flatten(0, 1))[:size].view(*self.shape, -1)


@dataclass(frozen=True)
class EncoderOptions:
    """Settings of an encoder of tokens. ``SelfExplaining`` documents them as its keywords."""

    cell: str = "gru"
    width: int = 100
    window: int | None = None
    finetune: bool = False


class Encoder(Backbone, ABC):
    """A backbone whose input vectors the caller can read and replace."""

    @abstractmethod
    def embed(self, batch: Batch) -> Tensor:
        """Return the ``(B, n, E)`` input vectors."""

    @abstractmethod
    def encode(self, batch: Batch, vectors: Tensor) -> Tensor:
        """Return the features' ``(B, d, width)`` vectors, computed from the input ``vectors``."""

    def present(self, batch: Batch) -> Tensor:
        """Return a ``(B, n)`` mask that is true for the input vectors that belong to features."""
        return batch.valid

    def forward(self, batch: Batch) -> Tensor:
        return self.encode(batch, self.embed(batch))


class StateEncoder(Encoder):
    """An encoder whose input vectors are the model's hidden states."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.width = backbone, backbone.width

    def embed(self, batch: Batch) -> Tensor:
        return batch.states

    def encode(self, batch: Batch, vectors: Tensor) -> Tensor:
        changed = copy.copy(batch)
        changed.states = vectors
        states: Tensor = self.backbone(changed)
        return states


class FeatureEncoder(Encoder):
    """Wraps a backbone that has no separate embedding step. Its outputs serve as input vectors."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.width = backbone, backbone.width

    def embed(self, batch: Batch) -> Tensor:
        vectors: Tensor = self.backbone(batch)
        return vectors

    def encode(self, batch: Batch, vectors: Tensor) -> Tensor:
        return vectors


class TokenEncoder(Encoder, ABC):
    """An encoder of token embeddings, which can also encode only the selected features."""

    def __init__(self, tokens: TokenVectors) -> None:
        super().__init__()
        self.tokens = tokens

    def embed(self, batch: Batch) -> Tensor:
        vectors: Tensor = self.tokens(batch.features)
        return vectors

    def present(self, batch: Batch) -> Tensor:
        return batch.features.spread(batch.valid, fill=False)[0]

    @abstractmethod
    def encode(self, batch: Batch, vectors: Tensor, keep: Tensor | None = None) -> Tensor:
        """Encode the tokens. The ``(B, d)`` mask ``keep`` scales them, and deletes them at 0."""


class RecurrentEncoder(TokenEncoder):
    """A bidirectional recurrent layer. Words average their tokens; sentences take the maximum."""

    def __init__(self, tokens: TokenVectors, options: EncoderOptions, *, sentences: bool) -> None:
        super().__init__(tokens)
        self.sentences = sentences
        half = -(-options.width // 2)
        self.width, self.window = 2 * half, options.window or _RECURRENT_WINDOW
        # A bidirectional layer would need packed sequences, which torch's fast kernels do not take.
        # So there are two one-way layers, and the second reads the tokens in reverse.
        self.directions = nn.ModuleList(
            CELLS[options.cell](tokens.width, half, batch_first=True) for _ in range(2)
        )

    def encode(self, batch: Batch, vectors: Tensor, keep: Tensor | None = None) -> Tensor:
        features = batch.features
        weights = features.spread(batch.valid.float() if keep is None else keep * batch.valid)[0]
        vectors = shared_dropout(F.layer_norm(vectors, vectors.shape[2:]), self.training)
        vectors = vectors * weights[..., None]
        windows = Windows.cut(weights > 0, self.window)
        halves = []
        for layer, order in zip(self.directions, (windows, windows.reversed()), strict=True):
            # cuDNN has no backward pass in evaluation mode. The layer has no dropout, so training
            # mode changes nothing else.
            layer.training = torch.is_grad_enabled()
            halves.append(order.scatter(layer(order.gather(vectors))[0]))
        states = torch.cat(halves, dim=2)
        if not self.sentences:
            return features.pool((states,))
        slots = (features.groups[0] + 1)[..., None].expand_as(states)
        maxima = states.new_zeros(len(batch), batch.valid.shape[1] + 1, self.width)
        return maxima.scatter_reduce(1, slots, states, "amax", include_self=False)[:, 1:]


class EncodingReader(SelectionReader):
    """Encodes the kept features as a text of their own, and takes the maximum over them."""

    def __init__(self, encoder: TokenEncoder) -> None:
        super().__init__()
        self.encoder, self.width = encoder, encoder.width

    def forward(self, batch: Batch, keep: Tensor) -> Tensor:
        states = self.encoder.encode(batch, self.encoder.embed(batch), keep)
        kept = ((keep > 0) & batch.valid)[..., None]
        return states.masked_fill(~kept, -torch.inf).max(dim=1).values.where(kept.any(dim=1), 0)

    def attend(self, batch: Batch, weights: Tensor) -> Tensor:
        return torch.einsum("bd,bdh->bh", weights, self.encoder(batch))


def encoder_of(module: Any) -> Any:
    """Return the part of a Hugging Face model that turns embeddings into hidden states."""
    return module.get_encoder() if module.config.is_encoder_decoder else module.base_model


def read_in_windows(
    encoder: Any, features: Features, vectors: Tensor, keep: Tensor | None, window: int | None
) -> Tensor:
    """Return the encoder's ``(B, d, H)`` last hidden states, reading long texts in windows.

    Every window starts and ends with the text's own special tokens, such as [CLS] and [SEP].
    """
    present = features.args[0].bool()
    special, counted = present & (features.groups[0] < 0), present.cumsum(dim=1)
    opening = special & (counted == 1)
    closing = special & (counted == counted[:, -1:]) & ~opening
    if keep is not None:
        weights = features.spread(keep, fill=1)[0]
        vectors, present = vectors * weights[..., None], present & (weights > 0)
    size = min(window or _LONGEST_WINDOW, position_limit(encoder) or _LONGEST_WINDOW)
    windows = Windows.cut(present & ~opening & ~closing, size - 2).framed(opening, closing)
    inputs = {
        "inputs_embeds": windows.gather(vectors).to(encoder.dtype),
        "attention_mask": windows.filled.long(),
    }
    if features.args[1] is not None and getattr(encoder.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = windows.gather(features.args[1])
    states = windows.scatter(encoder(**inputs, return_dict=True).last_hidden_state.float())
    return F.layer_norm(features.pool((states,)), states.shape[2:])


def _without_embeddings(encoder: Any) -> nn.Module:
    """Copy an encoder that will be given embeddings, so that it needs no table of its own."""
    copied: nn.Module = copy.deepcopy(encoder, {id(encoder.get_input_embeddings()): nn.Identity()})
    return copied


class FineTunedEncoder(TokenEncoder):
    """Trains a copy of the user's encoder, except for its token embeddings."""

    def __init__(self, module: Any, tokens: TokenVectors, width: int, window: int | None) -> None:
        super().__init__(tokens)
        self.module = _without_embeddings(encoder_of(module)).float().requires_grad_()
        self.width, self.window = width, window

    def encode(self, batch: Batch, vectors: Tensor, keep: Tensor | None = None) -> Tensor:
        return read_in_windows(self.module, batch.features, vectors, keep, self.window)


class FrozenEncoder(TokenEncoder):
    """Trains one layer on the user's frozen encoder. A fit runs the encoder once per example."""

    def __init__(
        self, module: Any, tokens: TokenVectors, in_width: int, options: EncoderOptions
    ) -> None:
        super().__init__(tokens)
        self._borrowed = (encoder_of(module),)  # In a tuple, it is neither trained nor saved.
        self._copies: dict[torch.device, nn.Module] = {}
        self.width, self.window = options.width, options.window
        self.project = nn.Linear(in_width, self.width)

    def encode(self, batch: Batch, vectors: Tensor, keep: Tensor | None = None) -> Tensor:
        return self._project(self._read(batch.features, vectors, keep))

    def forward(self, batch: Batch) -> Tensor:
        return self._project(batch.once(self._borrowed, self._read_whole))

    @torch.no_grad()
    def _read_whole(self, features: Features) -> Tensor:
        return self._read(features, self.tokens(features), None)

    def _read(self, features: Features, vectors: Tensor, keep: Tensor | None) -> Tensor:
        # If either the explainer or the encoder is on an accelerator, the encoder runs there.
        device = features.device
        if device.type == "cpu":
            device = device_of(self._borrowed[0], device)
        encoder, keep = self._encoder_on(device), None if keep is None else keep.to(device)
        with evaluating([encoder]):
            states = read_in_windows(
                encoder, features.to(device), vectors.to(device), keep, self.window
            )
        return states.to(features.device)

    def _encoder_on(self, device: torch.device) -> nn.Module:
        """Return the user's encoder if it is on ``device``, and otherwise a copy that is."""
        encoder: nn.Module = self._borrowed[0]
        if device_of(encoder, device) == device:
            return encoder
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies = {device: _without_embeddings(encoder).to(device)}
        return self._copies[device]

    def _project(self, states: Tensor) -> Tensor:
        return F.gelu(self.project(shared_dropout(states, self.training)))


def frozen_states(networks: nn.Module, features: Features) -> Tensor | None:
    """Return a frozen encoder's mean state for each input, or ``None`` if the networks have none.

    Such an encoder is not saved, so a saved explainer recognises it by these states.
    """
    encoder = next((x for x in networks.modules() if isinstance(x, FrozenEncoder)), None)
    if encoder is None:
        return None
    features = features.to(encoder.project.weight.device)
    return masked_mean(encoder._read_whole(features), features.valid).cpu()


class CustomBackbone(Backbone):
    """Trains a copy of the user's module, so that every fit starts from the same weights."""

    def __init__(self, module: nn.Module, width: int) -> None:
        super().__init__()
        self.module, self.width = copy.deepcopy(module), width

    def forward(self, batch: Batch) -> Tensor:
        return _per_feature(self.module, batch.features)


def measure_width(module: nn.Module, model: ExplainedModel, features: Features) -> int:
    """Run the module on a few examples, and return the length of its output vectors."""
    features = features.to(device_of(module, features.device))
    with torch.no_grad(), evaluating([module]):
        try:
            if is_hugging_face(module):
                if not hasattr(model.info.tokenizer, "vocab_size"):
                    raise ValueError("A Hugging Face backbone reads texts, and needs tokenizer=.")
                encoder = encoder_of(module)
                embedding = encoder.get_input_embeddings()
                if model.info.tokenizer.vocab_size > len(embedding.weight):
                    raise ValueError(
                        f"The tokenizer has {model.info.tokenizer.vocab_size:,} tokens, and the "
                        f"backbone knows {len(embedding.weight):,}. Pass a matching pair."
                    )
                vectors = embedding(features.inputs[0])
                return read_in_windows(encoder, features, vectors, None, None).shape[2]
            return _per_feature(module, features).shape[2]
        except (RuntimeError, TypeError, IndexError) as error:
            shapes = [tuple(x.shape) for x in features.inputs]
            raise ValueError(
                f"The backbone cannot read inputs of shapes {shapes}: {error}"
            ) from error


def _per_feature(module: nn.Module, features: Features) -> Tensor:
    """Return the module's output as ``(B, d, width)`` vectors, pooling elements into features."""
    vectors: Tensor = module(*features.inputs)
    shape = tuple(vectors.shape) if isinstance(vectors, Tensor) else ()
    if len(features.inputs) == 1 and shape[:-1] == features.inputs[0].shape:
        return features.pool((vectors.float(),))
    size, width = features.valid.shape
    is_long_enough = isinstance(features, PaddedIds) and len(shape) == 3 and shape[1] > width
    if shape[:-1] == features.valid.shape or is_long_enough:
        return vectors[:, :width].float()
    raise ValueError(
        f"The backbone must return one vector per feature, shaped ({size}, {width}, width), or "
        f"one per element of a single input; got {shape or type(vectors).__name__}."
    )
