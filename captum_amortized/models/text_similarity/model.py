"""A ``TextSimilarity`` as an explained model."""

from collections.abc import Hashable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import Features
from captum_amortized.core.model import Layers
from captum_amortized.core.modules import name_of
from captum_amortized.core.precision import current_path
from captum_amortized.core.rows import Rows
from captum_amortized.models.text_similarity.wrapper import TextSimilarity
from captum_amortized.text.features import TextFeatures
from captum_amortized.text.sentence_encoders import find_own_mismatch, is_sentence_transformer
from captum_amortized.text.token_model import (
    TokenModel,
    best_matches,
    feature_means,
    per_feature,
    token_keys,
)
from captum_amortized.text.wrapper import Arguments

_MOST_REMEMBERED = 4096
# A cosine between a word and a text is seldom above a third.
_COSINE_SCALE = 3.0
# Deleting a word also changes the others' states, so it does more than leaving it out of the sum.
_DELETION_SCALE = 2.0


class _Remembered(dict[Hashable, list[Tensor]]):
    """The vectors of fixed texts, which are left out of a pickle."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Remembered, ()


class SimilarityModel(TokenModel):
    """A sentence encoder, which reads each text of a pair alone.

    A word's hidden states therefore know nothing of the other text, so ``read`` adds numbers that
    compare the two. The last is a first estimate of the word's effect on their cosine.
    """

    kind = "text_similarity"
    wrapper = TextSimilarity
    forward_func: TextSimilarity

    def __init__(self, similarity: TextSimilarity) -> None:
        runner = similarity._runner
        super().__init__(
            similarity,
            name=name_of(similarity.model),
            wrapped=similarity.model,
            output_kind="score",
            output_names=("similarity",),
            n_evidence=2 + 2 * len(runner.hidden_layers),
            has_first_estimate=True,
            **runner.facts() | {"embedding": similarity._embedding},
        )
        self._remembered = _Remembered()

    def with_batch_limit(self, max_examples_per_batch: int | None) -> Self:
        """Every fit and call starts here. Forget the vectors, since the weights may change."""
        model = super().with_batch_limit(max_examples_per_batch)
        model._remembered = _Remembered()
        return model

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        assert isinstance(features, TextFeatures)
        [ids] = features.remove(keep)
        args = self.forward_func._arguments(features, ids)
        first, second = (self._encode_side(ids, args, side, ())[0][0] for side in (0, 1))
        return self.forward_func._similarity(first, second)

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        [ids], (attention, types, _) = features.inputs, features.args
        sides = [self._encode_side(ids, features.args, side, layers) for side in (0, 1)]
        (first, *first_sums), first_states = sides[0]
        (second, *second_sums), second_states = sides[1]
        is_second, states = types[..., None] == 1, first_states or second_states
        if first_states and second_states:
            states = [
                y.where(is_second, x) for x, y in zip(first_states, second_states, strict=True)
            ]

        embeddings = self.forward_func._embedding(ids)
        matches = best_matches(embeddings, *(attention.bool() & (types == side) for side in (0, 1)))
        evidence = [
            _COSINE_SCALE * feature_means(features, matches[0].where(is_second, matches[1]))
        ]
        in_second = feature_means(features, is_second) > 0
        sizes = features.pool((torch.ones_like(matches[0]),), mean=False)
        lengths = [(attention * (types == side)).sum(dim=1).view(-1, 1, 1) for side in (0, 1)]
        for layer, *sums in zip(states, first_sums, second_sums, strict=True):
            words = feature_means(features, layer) * sizes
            found = [_compared(words, sums[i], sums[1 - i], lengths[i]) for i in (0, 1)]
            evidence.append(found[1].where(in_second, found[0]))
        length = lengths[1].where(in_second, lengths[0]).clamp(min=1)
        evidence.append(_DELETION_SCALE * evidence[-1][..., -1:] / length)
        similarity = self.forward_func._similarity(first, second)
        return similarity, torch.cat([per_feature(features, states), *evidence], dim=2)

    def find_mismatch(self, features: Features, raw: Tensor, rows: Rows | None) -> str | None:
        if (few := self._few_outputs(self._probe_texts() if rows is None else rows)) is None:
            return None
        pairs, found = few

        def own_similarities(model: Any) -> Any:
            sides = (model.encode([pair[side] for pair in pairs]) for side in (0, 1))
            return model.similarity_pairwise(*sides)

        return find_own_mismatch(self.forward_func.model, own_similarities, found)

    @classmethod
    def _recognises(cls, model: Any) -> bool:
        return is_sentence_transformer(model)

    def _encode_side(
        self, ids: Tensor, args: Arguments, side: int, layers: Layers
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return one text's vector and each layer's sum; and its states, unless it is fixed."""
        attention, types, embeddings = args
        own = attention * (types == side)

        def encode(rows: Any) -> tuple[list[Tensor], list[Tensor]]:
            taken = [None if x is None else x[rows] for x in args]
            vectors, states = self.forward_func._run_side(ids[rows], taken, side, layers)
            sums = [(own[rows, None].float() @ x.float())[:, 0] for x in states]
            return [vectors, *sums], states

        if side != self.forward_func.fixed or embeddings is not None or torch.is_grad_enabled():
            return encode(slice(None))
        if len(self._remembered) > _MOST_REMEMBERED:
            self._remembered.clear()
        known = self._remembered
        keys = [(text, layers, current_path()) for text in token_keys(ids, own, None)]
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            for key, *parts in zip(new, *encode(list(new.values()))[0], strict=True):
                known[key], known[key[0], (), key[2]] = parts, parts[:1]
        return [torch.stack(x) for x in zip(*(known[key] for key in keys), strict=True)], []


def _compared(words: Tensor, own: Tensor, other: Tensor, length: Tensor) -> Tensor:
    """Compare ``(B, d, H)`` words with the other text. All three are sums of tokens' states.

    Returns:
        ``(B, d, 2)``: each word's cosine with the other text, and how much the two texts' cosine
        falls if the word is left out of its text's sum, times that text's ``length``.
    """
    other = F.normalize(other, dim=1)[..., None]
    without = F.normalize(own[:, None] - words, dim=2) @ other
    fall = F.normalize(own, dim=1)[:, None] @ other - without
    return torch.cat([_COSINE_SCALE * F.normalize(words, dim=2) @ other, fall * length], dim=2)
