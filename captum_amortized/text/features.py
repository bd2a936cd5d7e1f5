"""The features of tokenized texts, from an encoder or from Captum's arguments."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.arguments import (
    Baselines,
    TensorOrTuple,
    format_args,
    format_baselines,
    format_feature_mask,
)
from captum_amortized.core.features import Features, Tensors, number_groups, present_features
from captum_amortized.errors import warn
from captum_amortized.text.encoding import DELETED, GRANULARITIES, TextBatch, TextEncoder

_EXAMPLES_PER_KEY = 16

_FEWEST_WORDS_TO_DISTINGUISH = 4
_EMBEDDING_ROUTE = (
    "To add noise to text (NoiseTunnel, or the default perturbation of sensitivity_max), go "
    "through the embeddings: pass classifier.embed(batch.input_ids) as the inputs, with "
    "feature_mask=batch.feature_mask and additional_forward_args=batch.additional_forward_args."
)


@dataclass(frozen=True)
class TextFeatures(Features):
    """Token ids, whose ``args`` are the attention mask, token types and optional embeddings."""

    @property
    def embeddings(self) -> Tensor | None:
        """The embeddings that a caller passed in place of the ids, if any."""
        given: Tensor | None = self.args[2]
        return given

    def empty_keys(self) -> Sequence[Hashable] | None:
        attention, types, embeddings, *focus = self.args
        if embeddings is not None or focus:
            return None
        keys = token_keys(self.baselines[0], attention, types)
        # A fixed text stays, so that few examples are alike. Those are faster in one batch.
        return keys if len(set(keys)) <= max(len(keys) // _EXAMPLES_PER_KEY, 1) else None

    def edited(self, ids: Tensor) -> "TextFeatures":
        """Return the features that remain in ``ids``, in which some tokens are deleted."""
        deleted, groups = ids == DELETED, self.groups[0]
        ids = ids.masked_fill(deleted, 0)
        groups = number_groups(groups, (groups >= 0) & ~deleted)
        baselines = torch.where(groups >= 0, self.baselines[0], ids)
        return text_features(ids, baselines, groups, (self.args[0] * ~deleted, *self.args[1:]))

    def windows(self, rows: Tensor, starts: Tensor, sizes: Tensor) -> "TextFeatures":
        """Return new texts, each made of ``sizes`` features of a row, from ``starts`` on."""
        places = torch.arange(self.valid.shape[1])
        inside = (places >= starts[:, None]) & (places < (starts + sizes)[:, None])
        groups, attention = self.groups[0][rows], self.args[0][rows].bool()
        present = F.pad(inside, (1, 0), value=True).gather(1, groups + 1) & attention
        order = (~present).byte().argsort(dim=1, stable=True)[:, : int(present.sum(dim=1).max())]
        present, groups, types = present.gather(1, order), groups.gather(1, order), self.args[1]
        ids, baselines = (x[0][rows[:, None], order] for x in (self.inputs, self.baselines))
        ids = ids.where(present, 0)
        return text_features(
            ids,
            baselines.where(present, ids),
            number_groups(groups, present & (groups >= 0)),
            (present.long(), None if types is None else types[rows[:, None], order], None),
        )

    def take(self, rows: Tensor) -> Features:
        """Copy the given examples, without the padding that none of them needs."""
        used = self.args[0][rows].any(dim=0).nonzero()
        length = int(used[-1]) + 1 if len(used) else 1
        groups = self.groups[0][rows, :length]
        return replace(
            self,
            inputs=(self.inputs[0][rows, :length],),
            baselines=(self.baselines[0][rows, :length],),
            groups=(groups,),
            valid=self.valid[rows, : max(int(self.valid[rows].sum(dim=1).max()), 1)],
            args=tuple(None if x is None else x[rows, :length] for x in self.args),
        )


@dataclass(frozen=True)
class FocusedFeatures(TextFeatures):
    """Texts with a fourth argument: a ``(B, L)`` mask of the entity's or answer's tokens.

    As an argument, the mask reaches Captum's methods and is part of every checkpoint key. Its
    tokens belong to no feature.
    """

    @classmethod
    def of(cls, features: TextFeatures, focus: Tensor) -> "FocusedFeatures":
        """Attach a focus to features that leave its tokens alone."""
        args: dict[str, Any] = {
            "args": (*features.args, focus),
            "row_args": (*features.row_args, True),
        }
        return cls(**vars(features) | args)

    @property
    def focus(self) -> Tensor:
        """``(B, L)``: not zero at the tokens that the model is asked about."""
        mask: Tensor = self.args[3]
        return mask

    def split_key(self) -> Tensors:
        """Leave out the focus, so that all the rows of one text are held out together."""
        return super().split_key()[:-1]


def batch_features(batch: TextBatch) -> TextFeatures:
    """Return the features of encoded texts."""
    args = (batch.attention_mask, batch.token_type_ids, None)
    return text_features(batch.input_ids, batch.baselines, batch.feature_mask - 1, args)


def text_features(
    ids: Tensor, baselines: Tensor, groups: Tensor, args: tuple[Tensor | None, ...]
) -> TextFeatures:
    """Build the features of ``(B, L)`` tokens, from each token's feature index in ``groups``."""
    valid = present_features(groups.amax(dim=1) + 1)
    row_args = tuple(x is not None for x in args)
    return TextFeatures((ids,), (baselines,), (groups,), valid, args, row_args)


def token_keys(ids: Tensor, attention: Tensor, types: Tensor | None) -> list[bytes]:
    """Return a key for each row, which is equal where the model would read the same tokens."""
    marked = torch.stack([ids, torch.zeros_like(ids) if types is None else types], dim=2).cpu()
    left = (attention.bool() & (ids != DELETED)).cpu()
    return [row[kept].numpy().tobytes() for row, kept in zip(marked, left, strict=True)]


def per_feature(features: Features, layers: list[Tensor]) -> Tensor:
    """Average each layer over a feature's tokens, normalized so that it fits half precision."""
    pooled = map(_averaging(features), layers)
    return torch.cat([F.layer_norm(x, x.shape[2:]) for x in pooled], dim=2)


def feature_means(features: Features, states: Tensor) -> Tensor:
    """Average ``(B, L, H)`` states over each feature's tokens, to ``(B, d, H)``."""
    return _averaging(features)(states)


def _averaging(features: Features) -> Callable[[Tensor], Tensor]:
    size, width = features.valid.shape
    first_slots = torch.arange(size, device=features.device)[:, None] * width
    groups = features.groups[0]
    slots, tokens = (
        (first_slots + groups).where(groups >= 0, size * width).flatten().sort(stable=True)
    )
    starts = torch.searchsorted(slots, torch.arange(size * width + 1, device=slots.device))
    # One pass over the states, where ``features.pool`` would take four. The last bag is the rest.
    return lambda x: F.embedding_bag(tokens, x.flatten(0, 1).float(), starts)[:-1].view(
        size, width, -1
    )


def best_matches(vectors: Tensor, *masks: Tensor) -> list[Tensor]:
    """Return every token's ``(B, L, 1)`` highest cosine with the tokens of each mask."""
    units = F.normalize(vectors.float(), dim=2)
    cosines = units @ units.mT
    return [cosines.masked_fill(~x[:, None], -1).amax(dim=2, keepdim=True) for x in masks]


def split_inputs(
    pad_id: int,
    inputs: Tensor,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Sort a wrapper's arguments into ids, attention mask, token types and embeddings."""
    ids, embeddings = inputs, None
    if inputs.is_floating_point():
        if inputs.dim() != 3 or input_ids is None:
            raise TypeError(
                f"Token ids must be integers; got {inputs.dtype} of shape {tuple(inputs.shape)}. "
                + _EMBEDDING_ROUTE
            )
        ids, embeddings = input_ids, inputs
    for name, tensor in (
        ("Token ids", ids),
        ("attention_mask", attention_mask),
        ("token_type_ids", token_type_ids),
    ):
        if tensor is not None and (tensor.dim() != 2 or tensor.shape != inputs.shape[:2]):
            raise ValueError(
                f"{name} must have the shape (batch, tokens) of the inputs, which are "
                f"{tuple(inputs.shape)}; got {tuple(tensor.shape)}."
            )
    if attention_mask is None:
        text = ids != pad_id
        attention_mask = (text.cumsum(dim=1) > 0) & (text.flip(1).cumsum(dim=1).flip(1) > 0)
    return ids.long(), attention_mask.long(), token_type_ids, embeddings


def captum_features(
    encoder: TextEncoder,
    inputs: Tensors,
    baselines: Baselines,
    additional_forward_args: object,
    feature_mask: TensorOrTuple | None,
) -> TextFeatures:
    """Return the features that Captum's arguments describe. The encoder supplies defaults."""
    args, _ = format_args(additional_forward_args, len(inputs[0]))
    if len(inputs) != 1 or len(args) > 3 or not all(isinstance(x, Tensor | None) for x in args):
        raise ValueError(
            "A text model takes one input, batch.input_ids, and "
            "additional_forward_args=batch.additional_forward_args."
        )
    ids, attention, types, embeddings = split_inputs(encoder.pad_id, inputs[0], *args)
    size = len(ids)
    if feature_mask is None:
        mask = _rebuild_mask(encoder, ids.cpu(), attention.cpu()).to(ids.device)
    else:
        masks = feature_mask if isinstance(feature_mask, tuple) else (feature_mask,)
        if embeddings is not None:
            masks = tuple(m[..., 0] if m.dim() == 3 else m for m in masks)
        mask = format_feature_mask(masks, (ids,), size)[0].expand_as(ids)

    structural = torch.isin(ids, ids.new_tensor(sorted(encoder.structural_ids)))
    if baselines is None or embeddings is not None:
        replacements = torch.full_like(ids, encoder.replacement)
        fixed = structural | (mask == 0)
    else:
        replacements = format_baselines(baselines, (ids,), size)[0].expand_as(ids)
        # Under word rule 1 a typed "[SEP]" is a feature. Its baseline then differs from its id,
        # while those of the added special tokens do not. A caller's own group 0 is a feature too.
        unchanged = replacements == ids
        typed = ~unchanged & (mask != 0) & (unchanged & structural).any(dim=1, keepdim=True)
        typed &= encoder.rule == 1
        fixed = torch.where(structural, ~typed, unchanged & (mask == 0))
    fixed = fixed | (attention == 0)
    groups = number_groups(mask, ~fixed)
    return text_features(
        ids, torch.where(fixed, ids, replacements), groups, (attention, types, embeddings)
    )


def _other_granularity(encoder: TextEncoder, features: Features) -> str | None:
    """Return the name of another granularity that the features follow exactly, if any.

    A mere difference from the rebuilt groups proves nothing, because a tokenizer may normalize
    the characters that decided a boundary.
    """
    if not isinstance(own := encoder.granularity, str):
        return None
    parts = (features.inputs[0], features.groups[0], features.args[0].bool())
    for row_ids, row_groups, attended in zip(*(x.cpu() for x in parts), strict=True):
        ids, mask = row_ids[attended].tolist(), (row_groups[attended] + 1).tolist()
        rebuilt = encoder.rebuild(ids, own)
        if rebuilt is None or rebuilt == mask or encoder.is_ambiguous(ids):
            continue
        if own == "sentence" and max(mask) < _FEWEST_WORDS_TO_DISTINGUISH:
            continue  # Ids lose line breaks, so one-word lines look like separate words.
        for other in GRANULARITIES:
            if encoder.rebuild(ids, other) == mask:
                return other
        if own != "token" and _one_token_each(mask) and not _one_token_each(rebuilt):
            return "token"
    return None


def _one_token_each(mask: list[int]) -> bool:
    return max(mask) == len(mask) - mask.count(0)


def _rebuild_mask(encoder: TextEncoder, ids: Tensor, attention: Tensor) -> Tensor:
    advice = "Pass feature_mask=batch.feature_mask, from the wrapper's encode()."
    if not encoder.can_rebuild:
        raise ValueError(f"Token ids do not show which words are never removed. {advice}")
    if encoder.granularity not in ("word", "token"):
        raise ValueError(f"Only words and tokens can be rebuilt from token ids. {advice}")
    mask = torch.zeros_like(ids)
    for row, attended in enumerate(attention.bool()):
        rebuilt = encoder.rebuild(ids[row, attended].tolist(), str(encoder.granularity))
        if rebuilt is None:
            raise ValueError(
                f"The features of row {row} cannot be rebuilt from its token ids, because the "
                f"tokenizer gives those ids for no text. {advice}"
            )
        mask[row, attended] = ids.new_tensor(rebuilt)
    return mask


def check_fitted_rule(encoder: TextEncoder, features: Features, mask: TensorOrTuple | None) -> None:
    """Raise if the features follow another removal or granularity than the fit's ``encoder``."""
    removable = features.groups[0] >= 0
    if (features.baselines[0][removable] != encoder.replacement).any():
        raise ValueError(
            f"This explainer was fitted with removal={encoder.removal!r}, and these "
            "baselines stand for something else. Pass batch.baselines, or leave them out."
        )
    rows = zip(features.inputs[0].cpu(), features.args[0].bool().cpu(), strict=True)
    if mask is None and any(encoder.is_ambiguous(ids[kept].tolist()) for ids, kept in rows):
        warn(
            "These token ids do not show where a link, hashtag or mention begins and ends, so "
            "that was guessed. Pass feature_mask=batch.feature_mask for the exact words."
        )
    if mask is None or _are_perturbed_copies(features, mask):
        return
    if (other := _other_granularity(encoder, features)) is not None:
        raise ValueError(
            f"This explainer was fitted on {encoder.granularity}s, and feature_mask "
            f"groups by {other}. Pass the feature_mask of the classifier that it was "
            f"fitted with, or fit one on TextClassifier(..., granularity={other!r})."
        )


def _are_perturbed_copies(features: Features, mask: TensorOrTuple) -> bool:
    """Whether ``sensitivity_max`` has repeated the inputs and not their ``batch.feature_mask``.

    Perturbed ids no longer show where the words were, and its first call checked the originals.
    """
    ids = mask[0] if isinstance(mask, tuple) else mask
    if ids.dim() != 2 or len(ids) == len(features):
        return False
    repeated = ids.repeat_interleave(len(features) // len(ids), dim=0).to(features.device)
    return torch.equal(repeated.long(), features.groups[0] + 1)
