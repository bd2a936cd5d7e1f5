"""Models of the sentence-transformers library, which is optional and never imported here."""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.estimator import Estimator
from captum_amortized.core.layers import hookable_copy
from captum_amortized.core.modules import calling, name_of, transformer_in
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.reference import OwnCall
from captum_amortized.text.encoding import Text

_ROLE_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


_MOST_PROBED_TOKENS = 32_768


def is_sentence_transformer(model: object) -> bool:
    """Whether ``model`` is a ``SentenceTransformer``."""
    return _is_a(model, "SentenceTransformer")


def is_cross_encoder(model: object) -> bool:
    """Whether ``model`` is a ``CrossEncoder``."""
    return _is_a(model, "CrossEncoder")


def has_roles(model: Any) -> bool:
    """Whether a ``SentenceTransformer`` reads queries and documents differently."""
    prompts = (model.prompts.get(name) for names in _ROLE_PROMPTS.values() for name in names)
    settings = ("sub_modules", "query_length", "document_length")
    return any(prompts) or any(getattr(x, name, None) for x in model for name in settings)


class SentenceEncoder(nn.Module):
    """A ``SentenceTransformer`` as a function from the tokenizer's fields to ``(B, E)`` vectors.

    Args:
        model: The ``SentenceTransformer``.
        role: ``"query"`` or ``"document"``, as in its ``encode_query`` and ``encode_document``, or
            ``None`` as in its ``encode``.

    Attributes:
        prompt: The text that it puts before each input.
        tokenizer: The tokenizer of this role.
        limit: The most tokens that it reads.
    """

    def __init__(self, model: Any, role: str | None = None) -> None:
        super().__init__()
        if not is_sentence_transformer(model):
            raise TypeError(f"The encoder must be a SentenceTransformer; got {name_of(model)}.")
        first = model[0]
        if hasattr(first, "sub_modules"):  # A Router has an encoder for each role.
            first = first.sub_modules[first._resolve_route(task=role, modality="text")][0]
        if transformer_in(first) is None:
            raise TypeError(
                "A SentenceTransformer without a Hugging Face encoder, such as one of static "
                "embeddings, is not supported. Pass a function of strings that calls it."
            )
        self.first: Any = first  # It is registered first, so that its states are the ones read.
        self.model: Any = model
        self.role, self.tokenizer, self.training = role, first.tokenizer, False
        names = (*_ROLE_PROMPTS.get(role or "", ()), model.default_prompt_name)
        self.prompt: str = next((model.prompts[x] for x in names if x in model.prompts), "")
        self._task = {} if role is None else {"task": role}
        self.limit, fields = own_limit(model, prompt=self.prompt, **self._task)
        self._fields = {name: fields[name] for name in ("prompt_length",) if name in fields}

    def forward(self, **fields: Tensor) -> Tensor:
        vectors: Tensor = self.model(fields | self._fields, **self._task)["sentence_embedding"]
        return vectors[:, : self.model.truncate_dim].float()

    def own_vectors(self, texts: list[str]) -> Tensor:
        """Return the vectors from the library's own steps."""
        name = "encode" if self.role is None else f"encode_{self.role}"
        return own_result(self.model, name, texts).float()


def own_limit(model: Any, **settings: Any) -> tuple[int | None, Mapping[str, Any]]:
    """Return the length at which a model's own steps cut a long text, and their result for it."""
    n_words = 2 * min(model.max_seq_length or _MOST_PROBED_TOKENS, _MOST_PROBED_TOKENS)
    text = "so " * n_words
    fields = _twin(model).preprocess(
        [("so", text) if is_cross_encoder(model) else text], **settings
    )
    length = fields["input_ids"].shape[-1]
    return length if length < n_words else model.max_seq_length, fields


def own_result(model: Any, method: str, inputs: Sequence[Text]) -> Tensor:
    """Return what one of the library's own methods gives for some texts."""
    with calling([model]):
        found: Tensor = getattr(_twin(model), method)(inputs, convert_to_tensor=True)
    return found


def own_calls(model: Any, inputs: Sequence[Text], own: Tensor, found: Tensor) -> Iterator[OwnCall]:
    """Pair each input's ``own`` outputs with those that were ``found`` for it."""
    for given, *sides in zip(inputs, own.reshape(found.shape), found, strict=True):
        first, second = ([(f"output {i}", x) for i, x in enumerate(y.tolist())] for y in sides)
        yield OwnCall(model, given, first, second)


def _twin(model: Any) -> Any:
    """Return a copy to call, since the library changes a model's mode and its tokenizer."""
    twin = hookable_copy(model)
    for module in twin.modules():
        for name in vars(module).keys() & {"tokenizer", "processor"}:
            vars(module)[name] = copy.deepcopy(vars(module)[name])
    return twin


def _is_a(model: object, name: str) -> bool:
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(model, getattr(library, name))


def is_setfit(model: object) -> bool:
    """Whether ``model`` has a ``SetFitModel``'s two parts."""
    return hasattr(model, "model_body") and hasattr(model, "model_head")


class EncoderWithHead(nn.Module):
    """A SetFit model as a function from the tokenizer's fields to its head's outputs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.training = SentenceEncoder(model.model_body), False
        self.head: Any = model.model_head
        self._estimator = None if isinstance(self.head, nn.Module) else Estimator(self.head)
        self._normalizes = getattr(model, "normalize_embeddings", False)
        self._labels = getattr(model, "labels", None)

    def forward(self, **fields: Tensor) -> Tensor:
        return self.classify(self.encoder(**fields))

    def classify(self, vectors: Tensor) -> Tensor:
        """Return the head's outputs for the encoder's ``(B, E)`` vectors."""
        vectors = F.normalize(vectors, dim=1) if self._normalizes else vectors
        if self._estimator is None:
            outputs: Tensor = getattr(self.head, "predict_proba", self.head)(vectors)
            return outputs
        scores = self._estimator.to_scores(self._estimator(vectors.detach().cpu().numpy()))
        return torch.from_numpy(scores).float().to(vectors.device)

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        """Work out what the head's outputs mean, and name them."""
        if self._estimator is None:
            outputs = OutputSpace.infer(raw, kind)
        else:
            outputs = self._estimator.describe_outputs(raw, kind)
        # SetFit's own labels name the classes of a head that was trained on numbers.
        is_numbered = all(name.isdecimal() for name in outputs.labels)
        return outputs.with_names(self._labels) if is_numbered and self._labels else outputs
