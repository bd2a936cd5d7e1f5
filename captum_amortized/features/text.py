"""Features of encoded text, from a ``TextBatch`` or from Captum's arguments."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.features.arguments import (
    Baselines,
    TensorOrTuple,
    format_args,
    format_baselines,
    format_feature_mask,
)
from captum_amortized.features.core import Features, Tensors, number_groups, present_features
from captum_amortized.features.encoding import DELETED, GRANULARITIES, TextBatch, TextEncoder

_FEWEST_WORDS_TO_TELL = 4
_EMBEDDING_ROUTE = (
    "To add noise to text (NoiseTunnel, or the default perturbation of sensitivity_max), go "
    "through the embeddings: pass classifier.embed(batch.input_ids) as the inputs, with "
    "feature_mask=batch.feature_mask and additional_forward_args=batch.additional_forward_args."
)


@dataclass(frozen=True)
class TextFeatures(Features):
    """Token ids, with ``args`` of attention mask, token types and stand-in embeddings."""

    @property
    def embeddings(self) -> Tensor | None:
        """The embeddings that a caller passed in place of the ids, if any."""
        given: Tensor | None = self.args[2]
        return given

    def edited(self, ids: Tensor) -> "TextFeatures":
        """The features that are left when ``ids``, some of them deleted, replace the inputs."""
        deleted, groups = ids == DELETED, self.groups[0]
        ids = ids.masked_fill(deleted, 0)
        groups = number_groups(groups, (groups >= 0) & ~deleted)
        baselines = torch.where(groups >= 0, self.baselines[0], ids)
        return _assemble(ids, baselines, groups, (self.args[0] * ~deleted, *self.args[1:]))

    def windows(self, rows: Tensor, starts: Tensor, sizes: Tensor, pad_id: int) -> "TextFeatures":
        """Texts of their own, made of ``sizes`` features of ``rows`` from ``starts`` on."""
        places = torch.arange(self.valid.shape[1])
        inside = (places >= starts[:, None]) & (places < (starts + sizes)[:, None])
        groups, attention = self.groups[0][rows], self.args[0][rows].bool()
        present = F.pad(inside, (1, 0), value=True).gather(1, groups + 1) & attention
        order = (~present).byte().argsort(dim=1, stable=True)[:, : int(present.sum(dim=1).max())]
        present, groups, types = present.gather(1, order), groups.gather(1, order), self.args[1]
        ids, baselines = (x[0][rows[:, None], order] for x in (self.inputs, self.baselines))
        ids = ids.where(present, pad_id)
        return _assemble(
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
            valid=self.valid[rows, : max(int(groups.max()) + 1, 1)],
            args=tuple(None if x is None else x[rows, :length] for x in self.args),
        )


def batch_features(batch: TextBatch) -> TextFeatures:
    """The features of freshly encoded texts."""
    args = (batch.attention_mask, batch.token_type_ids, None)
    return _assemble(batch.input_ids, batch.baselines, batch.feature_mask - 1, args)


def split_inputs(
    pad_id: int,
    inputs: Tensor,
    attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    input_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Sort ``TextClassifier``'s arguments into ids, attention mask, token types and embeddings."""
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
    """The features that Captum-style arguments describe, with the encoder's as defaults."""
    args, _ = format_args(additional_forward_args, len(inputs[0]))
    if len(inputs) != 1 or len(args) > 3 or not all(isinstance(x, Tensor | None) for x in args):
        raise ValueError(
            "A TextClassifier takes one input, batch.input_ids, and "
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
        # A "[SEP]" typed into a text is an ordinary feature, and so is a caller's own group 0.
        # Only a baseline made for these very ids can tell them from the real thing.
        unchanged = replacements == ids
        typed = ~unchanged & (mask != 0) & (unchanged & structural).any(dim=1, keepdim=True)
        fixed = torch.where(structural, ~typed, unchanged & (mask == 0))
    fixed = fixed | (attention == 0)
    groups = number_groups(mask, ~fixed)
    return _assemble(
        ids, torch.where(fixed, ids, replacements), groups, (attention, types, embeddings)
    )


def foreign_granularity(encoder: TextEncoder, features: Features) -> str | None:
    """The name of another granularity that the features evidently follow, if there is one.

    Differing from the rebuilt groups is not evidence enough, because a tokenizer may normalise
    the characters that decided a boundary.
    """
    if not isinstance(own := encoder.granularity, str):
        return None
    parts = (features.inputs[0], features.groups[0], features.args[0].bool())
    for row_ids, row_groups, attended in zip(*(x.cpu() for x in parts), strict=True):
        ids, mask = row_ids[attended].tolist(), (row_groups[attended] + 1).tolist()
        rebuilt = encoder.rebuild(ids, own)
        if rebuilt is None or rebuilt == mask:
            continue
        if own == "sentence" and max(mask) < _FEWEST_WORDS_TO_TELL:
            continue  # A few lines of one word each look like words once their breaks are lost.
        for other in GRANULARITIES:
            if encoder.rebuild(ids, other) == mask:
                return other
        if own != "token" and _one_token_each(mask) and not _one_token_each(rebuilt):
            return "token"
    return None


def _one_token_each(mask: list[int]) -> bool:
    return max(mask) == len(mask) - mask.count(0)


def _rebuild_mask(encoder: TextEncoder, ids: Tensor, attention: Tensor) -> Tensor:
    advice = "Pass feature_mask=batch.feature_mask, from TextClassifier.encode()."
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


def _assemble(
    ids: Tensor, baselines: Tensor, groups: Tensor, args: tuple[Tensor | None, ...]
) -> TextFeatures:
    valid = present_features(groups.amax(dim=1) + 1)
    row_args = tuple(x is not None for x in args)
    return TextFeatures((ids,), (baselines,), (groups,), valid, args, row_args)
