"""The schema of texts, whose rule belongs to a ``TextClassifier``."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from captum_amortized.features.arguments import TensorOrTuple
from captum_amortized.features.core import Features, Tensors
from captum_amortized.features.documents import Window, cut_into_windows
from captum_amortized.features.encoding import Text
from captum_amortized.features.sources import chunks, iter_texts, read_texts
from captum_amortized.features.text import batch_features, foreign_granularity
from captum_amortized.models.text import TokenizedModel
from captum_amortized.schemas.interface import Chunk, Context, Corpus, Saved, Schema

# Varied and mostly ambiguous: two models for one task differ most where the answer is unclear.
_PROBES = (
    "The parcel came on Tuesday, two days after the meeting.",
    "It was not as bad as I feared, though hardly good.",
    "Why would anyone paint a bridge green?",
    "Shares fell 3% as the team lost its third match.",
    "wonderful, dreadful, slow, bright",
    "Thanks. Please call me back about the form.",
    "Scientists measured the river and found nothing unusual.",
    "no",
)


class TextSchema(Schema):
    """Strings or pairs of strings, which the classifier groups anew for every text."""

    def __init__(self, model: TokenizedModel) -> None:
        self._model, self._encoder = model, model.encoder

    def features(self, inputs: Tensors, context: Context) -> Features:
        mask = context.feature_mask
        features = self._model.features(
            inputs, context.baselines, context.additional_forward_args, mask
        )
        removable = features.groups[0] >= 0
        if (features.baselines[0][removable] != self._encoder.replacement).any():
            raise ValueError(
                f"This explainer was fitted with removal={self._encoder.removal!r}, and these "
                "baselines stand for something else. Pass batch.baselines, or leave them out."
            )
        if mask is not None and not _are_perturbed_copies(features, mask):
            other = foreign_granularity(self._encoder, features)
            if other is not None:
                raise ValueError(
                    f"This explainer was fitted on {self._encoder.granularity}s, and feature_mask "
                    f"groups by {other}. Pass the feature_mask of the classifier that it was "
                    f"fitted with, or fit one on TextClassifier(..., granularity={other!r})."
                )
        return features

    def corpus(self, inputs: object, context: Context) -> Corpus:
        _refuse(context)
        return self._corpus(read_texts(inputs))

    def portions(self, inputs: object, context: Context, size: int) -> Iterator[Corpus]:
        _refuse(context)
        return map(self._corpus, chunks(iter_texts(inputs), size))

    def invent_probes(self, sample: Features) -> Saved:
        return {"texts": list(_PROBES)}, {}

    def probe_features(self, probes: Saved) -> Features:
        return self._chunk(probes[0]["texts"]).features

    def save(self) -> Saved:
        rule = self._encoder
        granularity = rule.granularity if isinstance(rule.granularity, str) else None
        settings = {
            "granularity": granularity,
            "removal": rule.removal,
            "max_length": rule.max_length,
        }
        return {"kind": "text", **settings}, {}

    def windows(self, text: Any) -> list[Window]:
        return cut_into_windows(self._encoder, text)

    def advice(self, sample: Features) -> str | None:
        if sample.valid.sum(dim=1).float().mean() >= 1.5:
            return None
        return (
            "These texts have about one feature each, so there is little to rank. Try a finer "
            "rule, such as TextClassifier(..., granularity='word') or 'token'."
        )

    def _corpus(self, texts: Sequence[Text]) -> Corpus:
        return Corpus(
            len(texts), lambda rows: self._chunk([texts[i] for i in rows.tolist()]), texts
        )

    def _chunk(self, texts: Sequence[Text]) -> Chunk:
        batch = self._encoder.encode(texts)

        def describe(row: int) -> dict[str, Any]:
            return {
                "features": batch.features(row),
                "text": batch.texts[row],
                "offsets": batch.offsets[row],
                "segments": batch.segments[row],
                "truncated": batch.truncated[row],
            }

        return Chunk(batch_features(batch), describe, torch.tensor(batch.truncated))


def _are_perturbed_copies(features: Features, mask: TensorOrTuple) -> bool:
    """Whether ``sensitivity_max`` has repeated the inputs and not their ``batch.feature_mask``.

    The ids then no longer say where the words were. The originals were checked in the call before.
    """
    ids = mask[0] if isinstance(mask, tuple) else mask
    if ids.dim() != 2 or len(ids) == len(features):
        return False
    repeated = ids.repeat_interleave(len(features) // len(ids), dim=0).to(features.device)
    return torch.equal(repeated.long(), features.groups[0] + 1)


def _refuse(context: Context) -> None:
    if given := [name for name, value in vars(context).items() if value is not None]:
        raise ValueError(
            f"{given[0]} does not apply to plain texts. Their features and removal are set by "
            "TextClassifier(model, tokenizer, granularity=..., removal=...)."
        )
