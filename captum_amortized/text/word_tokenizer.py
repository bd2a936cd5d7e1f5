"""The tokenizer and word vectors of a classifier that is trained without a model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor

from captum_amortized.core.arguments import check_finite
from captum_amortized.core.privacy import FEWEST_INPUTS
from captum_amortized.text.encoding import Text, text_parts

_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]"}
_TOKENIZER_SETTINGS = ("model_input_names", "split_special_tokens", "truncation_side")
_MOST_WORDS = 50_000


@dataclass(frozen=True)
class WordTokenizer:
    """A tokenizer with optional word vectors.

    Attributes:
        tokenizer: A fast Hugging Face tokenizer.
        is_given: Whether the user supplied it.
        vectors: A vector for each id, if the user supplied word vectors.
    """

    tokenizer: Any
    is_given: bool
    vectors: Tensor | None = None

    @classmethod
    def of_texts(cls, texts: Iterable[Text]) -> "WordTokenizer":
        """Use the words that many distinct texts have. The rest train the unknown token."""
        backend = _backend([], lowercase=True)
        joined = (backend.normalizer.normalize_str(" ".join(text_parts(x))) for x in texts)
        split = map(backend.pre_tokenizer.pre_tokenize_str, dict.fromkeys(joined))
        counts = Counter(x for words in split for x in dict.fromkeys(word for word, _ in words))
        words = [word for word, n in counts.most_common(_MOST_WORDS) if n >= FEWEST_INPUTS]
        return cls(_tokenizer(_backend(words, lowercase=True), _SPECIAL), is_given=False)

    @classmethod
    def of_vectors(cls, vectors: Mapping[str, Any]) -> "WordTokenizer":
        """Use the given words, ignoring case if all are lower-case. Unknown words get zeros."""
        words = [word for word in vectors if word not in _SPECIAL.values()]
        problem = "vectors must map words to one-dimensional arrays of one length"
        try:
            table = torch.tensor(np.array([vectors[word] for word in words], dtype=np.float32))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{problem}: {error}") from None
        if table.dim() != 2 or not all(isinstance(word, str) for word in words):
            raise ValueError(f"{problem}; got {list(vectors.items())[:1]!r:.80}.")
        check_finite("vectors", table)
        backend = _backend(words, lowercase=all(word == word.lower() for word in words))
        return cls(_tokenizer(backend, _SPECIAL), False, F.pad(table, (0, 0, len(_SPECIAL), 0)))

    def save(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return settings and tensors. The tokenizer's JSON is large, so it becomes a tensor."""
        names = (*_SPECIAL, *_TOKENIZER_SETTINGS)
        document = bytearray(self.tokenizer.backend_tokenizer.to_str().encode())
        tensors = {"tokenizer": torch.frombuffer(document, dtype=torch.uint8)}
        settings = {name: getattr(self.tokenizer, name) for name in names}
        return (
            {"is_given": self.is_given, "tokenizer": settings},
            tensors if self.vectors is None else tensors | {"vectors": self.vectors},
        )

    @classmethod
    def load(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> "WordTokenizer":
        """Rebuild what ``save`` returned."""
        backend = Tokenizer.from_buffer(tensors["tokenizer"].numpy().tobytes())
        options = {name: settings["tokenizer"][name] for name in (*_SPECIAL, *_TOKENIZER_SETTINGS)}
        return cls(_tokenizer(backend, options), settings["is_given"], tensors.get("vectors"))


def _backend(words: list[str], *, lowercase: bool) -> Any:
    vocabulary = {word: i for i, word in enumerate([*_SPECIAL.values(), *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, _SPECIAL["unk_token"]))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return backend


def _tokenizer(backend: Any, options: Mapping[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast  # This import takes seconds.

    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)
