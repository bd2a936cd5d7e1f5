"""The similarity of two texts under a sentence encoder."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.features import Features
from captum_amortized.core.model import Layers, Rows, Sample
from captum_amortized.core.modules import name_of, transformer_in
from captum_amortized.core.precision import current_path
from captum_amortized.core.reference import OwnCall
from captum_amortized.core.scope import current_scope
from captum_amortized.text.callables import CallableRunner
from captum_amortized.text.encoding import (
    Grouped,
    Text,
    TextBatch,
    TextEncoder,
    TokenOptions,
    Tokens,
)
from captum_amortized.text.features import (
    best_matches,
    feature_means,
    per_feature,
    token_keys,
)
from captum_amortized.text.runner import Result
from captum_amortized.text.sentence_encoders import (
    SentenceEncoder,
    has_roles,
    is_sentence_transformer,
    own_calls,
)
from captum_amortized.text.spans import WORD_RULE, Splitter
from captum_amortized.text.token_model import Arguments, InputEmbedding, TokenModel, TokenWrapper

_MOST_REMEMBERED = 4096
# A cosine between a word and a text is seldom above a third.
_COSINE_SCALE = 3.0
# Deleting a word also changes the others' states, so it does more than leaving it out of the sum.
_DELETION_SCALE = 2.0


class TextSimilarity(TokenWrapper):
    """The similarity of two texts under a ``SentenceTransformer``, as a function of token ids.

    It is the model's own measure, which is usually the cosine. Words that raise it rank first.
    If the model reads queries and documents differently, each pair is ``(query, document)``.

    Args:
        model: The ``SentenceTransformer``.
        tokenizer: A fast tokenizer to use instead of the model's own.
        granularity: What a feature is, as in :class:`TextClassifier`.
        removal: How a feature is removed, as in :class:`TextClassifier`.
        max_length: The most tokens to read of each text. The default is the model's limit.
        fixed: The text of each pair (0 or 1) that has no features, such as a query. A fit or a call
            of ``explain`` encodes each such text once.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        granularity: str | Splitter = "word",
        removal: str = "delete",
        max_length: int | None = None,
        *,
        fixed: int | None = None,
    ) -> None:
        rule = {"granularity": granularity, "removal": removal, "max_length": max_length}
        super().__init__(SimilarityModel, model, tokenizer, **rule, fixed=fixed)


class PairEncoder(TextEncoder):
    """Gives each text of a pair its own special tokens, prompt and ``max_length``.

    A row holds the first text and then the second. Its token types say which is which, and are not
    passed to the model.

    Attributes:
        sides: The encoder of each text.
    """

    sides: Sequence[TextEncoder]

    def encode(self, texts: Sequence[Text]) -> TextBatch:
        sides = [self._encode_side([pair[side] for pair in texts], side) for side in (0, 1)]
        tokens, grouped = zip(*map(_joined, *sides), strict=True)
        return self.batch(texts, tokens, grouped)

    def _encode_side(self, texts: list[str], side: int) -> list[tuple[Tokens, Grouped]]:
        """Return each text's tokens and features."""
        encoder = self.sides[side]
        return [
            (x, ([0] * len(x.ids), (), ()) if side == self.fixed else encoder.group(text, x))
            for text, x in zip(texts, encoder.tokenize(texts), strict=True)
        ]


def _joined(
    first: tuple[Tokens, Grouped], second: tuple[Tokens, Grouped]
) -> tuple[Tokens, Grouped]:
    (left, (left_mask, left_spans, _)), (right, (right_mask, right_spans, _)) = first, second
    types = [0] * len(left.ids) + [1] * len(right.ids)
    tokens = left._replace(
        ids=left.ids + right.ids, types=types, is_cut=left.is_cut or right.is_cut
    )
    mask = left_mask + [x and x + len(left_spans) for x in right_mask]
    segments = (0,) * len(left_spans) + (1,) * len(right_spans)
    return tokens, (mask, left_spans + right_spans, segments)


class SimilarityModel(TokenModel):
    """A sentence encoder, which reads each text of a pair alone.

    A word's hidden states therefore know nothing of the other text, so ``read`` adds numbers that
    compare the two. The last is a first estimate of the word's effect on their cosine.
    """

    kind = "text_similarity"
    wrapper = TextSimilarity
    _encoder_type, _options = PairEncoder, TokenOptions(return_token_type_ids=True)
    _reads_pairs = True

    def __init__(self, model: Any, tokenizer: Any = None, **rule: Any) -> None:
        """Give each text of a pair the encoder, the prompt and the limit of its role."""
        is_exact = rule.get("word_rule", WORD_RULE) >= 3 and is_sentence_transformer(model)
        roles = ("query", "document") if is_exact and has_roles(model) else (None,)
        self._sides = [SentenceEncoder(model, role) for role in roles] * (3 - len(roles))
        query, document = self._sides
        if query.first is not document.first and _shape_of(query) != _shape_of(document):
            raise TypeError(
                "This Router's encoders differ in their tokens or sizes, which is not supported. "
                "Pass a function of strings that calls it."
            )
        tokenizer = document.tokenizer if tokenizer is None else tokenizer
        runner = CallableRunner(document, tokenizer)
        self._embedding = InputEmbedding(runner.embedding)
        facts = {
            "name": name_of(model),
            "wrapped": model,
            "modules": [model, self._embedding],
            "output_kind": "score",
            "output_names": ("similarity",),
            "n_evidence": 2 + 2 * len(runner.hidden_layers),
            "has_first_estimate": True,
            "embedding": self._embedding,
        }
        super().__init__(model, tokenizer, runner, facts, document.limit, document.prompt, **rule)
        self._runners, self._encoder.sides = [runner, runner], [self._encoder] * 2
        if query is not document:
            limit = self._encoder.max_length
            limit = query.limit if limit == self._usual_limit else limit
            self._runners[0] = CallableRunner(query, tokenizer)
            self._encoder.sides[0] = self._encoder_for(self._runners[0], limit, query.prompt)

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        return is_sentence_transformer(model)

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        ids, args = self._with_only(features, keep)
        first, second = (self._encode_side(ids, args, side, ())[0][0] for side in (0, 1))
        return self._similarity(first, second)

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

        embeddings = self._embedding(ids)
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
        similarity = self._similarity(first, second)
        return similarity, torch.cat([per_feature(features, states), *evidence], dim=2)

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterable[OwnCall]:
        pairs, found = self._few_outputs(rows)
        sides = (x.own_vectors([pair[i] for pair in pairs]) for i, x in enumerate(self._sides))
        return own_calls(self.source, pairs, self._similarity(*sides), found) if pairs else ()

    def _encode_side(
        self, ids: Tensor, args: Arguments, side: int, layers: Layers
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return one text's vector and each layer's sum; and its states, unless it is fixed."""
        attention, types, embeddings = args
        own = attention * (types == side)

        def encode(rows: Any) -> tuple[list[Tensor], list[Tensor]]:
            taken = [None if x is None else x[rows] for x in args]
            vectors, states = self._run_side(ids[rows], taken, side, layers)
            sums = [(own[rows, None].float() @ x.float())[:, 0] for x in states]
            return [vectors, *sums], states

        if side != self._encoder.fixed or embeddings is not None or torch.is_grad_enabled():
            return encode(slice(None))
        known = current_scope().memo.setdefault("fixed texts", {})
        if len(known) > _MOST_REMEMBERED:
            known.clear()
        keys = [(text, layers, current_path()) for text in token_keys(ids, own, None)]
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            for key, *parts in zip(new, *encode(list(new.values()))[0], strict=True):
                known[key], known[key[0], (), key[2]] = parts, parts[:1]
        return [torch.stack(x) for x in zip(*(known[key] for key in keys), strict=True)], []

    def _run(
        self, ids: Tensor, args: Arguments, layers: Layers = (), *, trim: bool = True
    ) -> Result:
        attention, types, embeddings = args
        if types is None:
            raise ValueError(
                "Token ids do not show where the second text of a pair begins. Pass "
                "additional_forward_args=batch.additional_forward_args."
            )
        args = attention, types, self._embedding.if_hooked(ids, embeddings)
        first, second = (self._run_side(ids, args, side)[0] for side in (0, 1))
        return self._similarity(first, second), []

    def _run_side(self, ids: Tensor, args: Arguments, side: int, layers: Layers = ()) -> Result:
        """Return the ``(B, E)`` vectors of one text of each pair, and the states at its tokens."""
        attention, types, embeddings = args
        runner = self._runners[side]
        if embeddings is not None and runner.embedding is not self._runner.embedding:
            raise TypeError("This Router embeds queries apart. Use a method that removes features.")
        return runner(ids, attention * (types == side), None, embeddings, layers=layers, trim=True)

    def _similarity(self, first: Tensor, second: Tensor) -> Tensor:
        similarities: Tensor = self.source.similarity_pairwise(first, second)
        return similarities[:, None]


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


def _shape_of(encoder: Any) -> object:
    config = transformer_in(encoder.first).config
    return encoder.tokenizer.get_vocab(), config.hidden_size, config.num_hidden_layers
