"""Classifiers and rerankers of token ids."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from captum_amortized.core.features import Features
from captum_amortized.core.model import Layers, Rows, Sample, Saved
from captum_amortized.core.modules import (
    evaluating,
    has_head,
    is_bare_transformer,
    is_graph,
    is_pipeline,
    is_stock_model,
    name_of,
    runnable,
)
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.reference import N_CHECKED, Head, OtherPredictionError, OwnCall, read_ids
from captum_amortized.files.packing import from_json
from captum_amortized.text.callables import (
    SUPPORTED,
    CallableRunner,
    FunctionModule,
    GraphRunner,
    HuggingFaceRunner,
    takes_token_ids,
)
from captum_amortized.text.encoding import DELETED, Text, TokenOptions, text_parts
from captum_amortized.text.features import TextFeatures, captum_features, split_inputs
from captum_amortized.text.runner import Result, TokenRunner
from captum_amortized.text.sentence_encoders import (
    EncoderWithHead,
    is_cross_encoder,
    is_sentence_transformer,
    is_setfit,
    own_calls,
    own_limit,
    own_result,
)
from captum_amortized.text.spans import Splitter
from captum_amortized.text.token_model import (
    Arguments,
    TokenModel,
    TokenWrapper,
    model_and_tokenizer,
)
from captum_amortized.text.word_tokenizer import WordTokenizer

_TASKS = ("text-classification", "sentiment-analysis")
# These would fail on a plain batch of texts, before their outputs could show what they are.
_UNSUPPORTED = ("MultipleChoice", "ConditionalGeneration")
_OTHER_WRAPPERS = {
    "TokenClassification": "TokenClassifier",
    "QuestionAnswering": "QuestionAnswerer",
}
_N_TOKENIZED, _MOST_CHARACTERS = 256, 2000

_LEARNED_WIDTH = 64
_LEARNED_SCALE = 0.1
_NO_LIMIT = 10**9  # Long texts are read in windows, whatever limit the tokenizer has.


class TextClassifier(TokenWrapper):
    """A classifier or reranker of texts, which takes token ids and returns logits or scores.

    It holds the one rule for what a text's features are and how they are removed, so that this
    package's explainers, its metrics and Captum's own methods all remove features alike.
    The model always runs in evaluation mode. Neither it nor the tokenizer is changed.

    Args:
        model: A text-classification pipeline, whose settings are followed; a Hugging Face sequence
            classifier, which may be wrapped by PEFT, quantized, compiled, traced or exported; a
            module or function of your own that takes some of the tokenizer's fields; a
            ``CrossEncoder``; a ``SetFitModel``; or, with ``head``, a ``SentenceTransformer``.
        tokenizer: The model's fast tokenizer, unless the model brings its own.
        granularity: ``"word"``, ``"token"``, ``"sentence"``, or a function from a text to its
            features' ``(start, end)`` character spans. Text outside all spans is never removed.
        removal: ``"delete"`` takes a feature's tokens out and closes the gap. ``"mask"`` and
            ``"pad"`` put the tokenizer's mask or pad token in their places.
        max_length: The most tokens to read of one text. The default is the pipeline's limit, or
            else the model's.
        fixed: The text of each pair (0 or 1) that has no features, such as a reranker's query. A
            Hugging Face model's single output is then explained as a score, with its sign.
        head: A scikit-learn estimator or a torch module that classifies the vectors of ``model``.

    Example:
        >>> from transformers import pipeline
        >>> from captum_amortized import TextClassifier, demo
        >>> classifier = TextClassifier(pipeline("text-classification", demo.MODEL))
        >>> classifier.encode(["Unwatchable film"]).feature_mask  # un, ##watch, ##able, film
        tensor([[0, 1, 1, 1, 2, 0]])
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
        head: Any = None,
    ) -> None:
        model = model if head is None else SimpleNamespace(model_body=model, model_head=head)
        rule = {"granularity": granularity, "removal": removal, "max_length": max_length}
        super().__init__(ClassifierModel, model, tokenizer, **rule, fixed=fixed)


class ClassifierModel(TokenModel):
    """A user's classifier. One with a Hugging Face encoder offers its states and embeddings.

    Its ``options`` and its ``head`` come from a save, or else from the user's object.
    """

    kind = "text"
    wrapper = TextClassifier
    #: Whether a save set a ``max_length`` that the user did not ask for.
    _has_saved_limit = False

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        options: Any = None,
        head: Any = None,
        **rule: Any,
    ) -> None:
        module, tokenizer, own_limit = _unpacked(runnable(model), tokenizer)
        runner = _runner_for(module, tokenizer)
        stock = (
            Head.of_config(runner.inner.config) if isinstance(runner, HuggingFaceRunner) else None
        )
        own_options = TokenOptions()
        if is_pipeline(model):
            own_options, own_limit = TokenOptions.of_pipeline(model, tokenizer)
        if options is None:
            options, head = own_options, _head_of(model, stock, rule.get("fixed"))
        self._head = from_json(Head, head) if head else stock
        self._own_limit, self._reads_pairs = own_limit, is_cross_encoder(model) or None
        facts: dict[str, Any] = (
            {} if isinstance(runner, HuggingFaceRunner) else {"name": name_of(module)}
        )
        if isinstance(module, FunctionModule):
            facts = {"name": name_of(model), "wrapped": model}
        elif isinstance(module, EncoderWithHead):
            facts = {"name": name_of(module.head), "wrapped": model}
        if self._head is not None:
            is_unnamed_score = (self._head.kind, self._head.names) == ("score", ("LABEL_0",))
            names = ("relevance",) if is_unnamed_score else self._head.names
            facts |= {"output_kind": self._head.kind, "output_names": names}
        prompt = module.encoder.prompt if isinstance(module, EncoderWithHead) else ""
        rule |= {
            "options": from_json(TokenOptions, options),
            "head": self._head if self._head != stock else None,
        }
        super().__init__(model, tokenizer, runner, facts, own_limit, prompt, **rule)

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        reads_ids = isinstance(runnable(model), nn.Module | str) or takes_token_ids(model)
        says_what_it_is = (is_pipeline, is_bare_transformer, is_cross_encoder, is_setfit)
        return (reads_ids and tokenizer is not None) or any(test(model) for test in says_what_it_is)

    @classmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> Self:
        loaded = super().load(model, tokenizer, saved)
        loaded._has_saved_limit = "max_length" not in getattr(model, "_given", ())
        return loaded

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        """A user's own call may apply a softmax or another head, so its outputs are examined."""
        runner = self._runner
        if isinstance(runner.model, EncoderWithHead):
            return runner.model.describe_outputs(raw, kind)
        is_custom = isinstance(runner, CallableRunner) and self._head is None
        if not (is_custom and has_head(runner.inner, "SequenceClassification")):
            return super().describe_outputs(raw, kind)
        head = Head.of_config(runner.inner.config)
        if head.kind != "logits" and len(head.names) == raw.shape[1]:
            kind = kind or head.kind
        return OutputSpace.infer(raw, kind).with_names(head.names)

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterator[OwnCall]:
        module = self._runner.model
        if (pipeline := self._pipeline) is not None:
            yield from self._pipeline_calls(pipeline, rows or self._probe_texts())
        elif is_cross_encoder(self.source) or isinstance(module, EncoderWithHead):
            few, found = self._few_outputs(rows)
            if few and isinstance(module, EncoderWithHead):
                own = module.classify(module.encoder.own_vectors(list(map(str, few))))
                yield from own_calls(module.encoder.model, few, own, found)
            elif few:
                yield from own_calls(
                    self.source, few, own_result(self.source, "predict", few), found
                )

    def _pipeline_calls(self, pipeline: Any, texts: Iterable[Text]) -> Iterator[OwnCall]:
        """Yield the pipeline's tokens for many texts and for long ones, and a few answers."""
        limit, max_length = self._own_limit, self._encoder.max_length
        if limit is not None and self._has_saved_limit and self._usual_limit != max_length:
            raise OtherPredictionError(
                f"The pipeline reads {limit} tokens of a text, and the explainer was fitted with "
                f"{max_length=}."
            )
        compared: list[Text] = []
        own = list(map(_shortened, islice(texts, _N_TOKENIZED)))
        size = min(max_length or _MOST_CHARACTERS, _MOST_CHARACTERS)
        long = ["so " * n + "on" for n in (size // 4, size * 7 // 8, 2 * size)]
        order = -1 if self._encoder.options.truncation == "only_second" else 1
        for text in own + [
            x if isinstance(own[0], str) else cast(Text, (x, "so")[::order]) for x in long
        ]:
            [tokens] = self._encoder.tokenize([text])
            is_cut = tokens.is_cut or len(tokens.ids) > (limit or math.inf)
            if not tokens.ids or (is_cut and limit != max_length):
                continue
            compared += [text] * (len(compared) < N_CHECKED and text in own)
            theirs = read_ids(pipeline.preprocess(_as_input(text), **pipeline._preprocess_params))
            if theirs is not None:
                yield OwnCall(pipeline, text, theirs, torch.tensor(tokens.ids))
        if compared:
            assert self._head is not None
            yield from self._head.own_calls(
                pipeline, map(_as_input, compared), self._outputs_for(compared)
            )

    def _run(
        self, ids: Tensor, args: Arguments, layers: Layers = (), *, trim: bool = True
    ) -> Result:
        logits, states = self._runner(ids, *args, layers=layers, trim=trim)
        return logits if self._head is None else self._head.outputs(logits), states


def _unpacked(model: Any, tokenizer: Any) -> tuple[nn.Module, Any, int | None]:
    """Return the module to call, its tokenizer, and any limit of the object around it."""
    if is_setfit(model):
        module = EncoderWithHead(model)
        own = module.encoder
        return module, own.tokenizer if tokenizer is None else tokenizer, own.limit
    if is_sentence_transformer(model):
        raise TypeError(
            "A SentenceTransformer gives vectors, and no classes. Pass the classifier of its "
            "vectors as head=..., or explain pairs of texts with TextSimilarity(model)."
        )
    if is_cross_encoder(model):
        return model.model, model.tokenizer if tokenizer is None else tokenizer, own_limit(model)[0]
    if callable(model) and not (isinstance(model, nn.Module) or is_pipeline(model)):
        if tokenizer is None:
            raise TypeError(
                "A function of token ids needs its Hugging Face tokenizer: pass tokenizer=..."
            )
        model = FunctionModule(model)
    return *model_and_tokenizer(model, tokenizer, _TASKS), None


def _head_of(model: Any, stock: Head | None, fixed: int | None) -> Head | None:
    """Return what the user's object makes of the logits. A reranker's only one is a score."""
    head = Head.of_pipeline(model) if is_pipeline(model) else stock
    if head is None or len(head.names) > 1 or not (fixed is not None or is_cross_encoder(model)):
        return head
    sigmoid = is_pipeline(model) and head.kind != "regression"
    if is_cross_encoder(model):
        sigmoid = isinstance(model.activation_fn, nn.Sigmoid)
    return replace(head, kind="score", sigmoid=sigmoid)


def _runner_for(model: nn.Module, tokenizer: Any) -> TokenRunner:
    if is_graph(model):
        return GraphRunner(model, tokenizer)
    if not is_stock_model(model):
        return CallableRunner(model, tokenizer)
    for head, wrapper in _OTHER_WRAPPERS.items():
        if has_head(model, head):
            raise TypeError(
                f"{name_of(model)} classifies tokens, not texts. Use {wrapper}(model, tokenizer)."
            )
    if any(has_head(model, head) for head in _UNSUPPORTED):
        raise TypeError(f"{name_of(model)} is not supported as a classifier. {SUPPORTED}")
    return HuggingFaceRunner(model, tokenizer)


def _shortened(text: Text) -> Text:
    first, *second = (part[:_MOST_CHARACTERS] for part in text_parts(text))
    return (first, second[0]) if second else first


def _as_input(text: Text) -> Any:
    return text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]}


class TrainedModel(TokenModel):
    """A method's own networks as a ``TextClassifier``, for the metrics and Captum's methods."""

    kind = "text"
    wrapper = TextClassifier

    def __init__(self, source: "TrainedRunner", tokenizer: Any = None, **rule: Any) -> None:
        runner = copy.copy(source)
        facts = {
            "name": "TrainedClassifier",
            "learns_embedding": source.learns_embedding,
            "gate_level": None,
        }
        rule |= {"options": from_json(TokenOptions, rule.get("options", {}))}
        super().__init__(source, source.words.tokenizer, runner, facts, _NO_LIMIT, **rule)

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        outputs: OutputSpace = self.source.outputs
        return OutputSpace.infer(raw, kind or outputs.kind, outputs.names)

    def call(self, inputs: Tensor, *args: Tensor | None) -> Tensor:
        """The words or tokens are rebuilt from the ids."""
        ids, attention, types, embeddings = split_inputs(self._encoder.pad_id, inputs, *args[:3])
        whole = ids if args[2] is None else args[2]
        own = (attention * (whole != DELETED), types)
        features = captum_features(self._encoder, (whole,), None, own, None)
        return self._classify(replace(features, args=(*own, embeddings)), ids)

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        assert isinstance(features, TextFeatures)
        return self._classify(features, features.remove(keep)[0])

    def _classify(self, features: TextFeatures, ids: Tensor) -> Tensor:
        with evaluating(self.modules):
            logits: Tensor = self.source.classify(features.edited(ids))
        return logits


class TrainedRunner(TokenRunner):
    """The parts of such a classifier. Its networks are attached once they have been built.

    Attributes:
        words: Its tokenizer and any word vectors.
        learns_embedding: Whether the embeddings are learned, and not given or an encoder's.
        outputs: What its outputs mean.
        classify: The call that runs the networks.
    """

    outputs: OutputSpace
    classify: Callable[[Features], Tensor]

    def __init__(self, words: WordTokenizer, embedding: nn.Module | None) -> None:
        if words.vectors is not None:
            embedding = nn.Embedding.from_pretrained(words.vectors)
        self.words, self.learns_embedding = words, embedding is None
        embedding = embedding or nn.Embedding.from_pretrained(
            _LEARNED_SCALE * torch.randn(len(words.tokenizer), _LEARNED_WIDTH), freeze=False
        )
        super().__init__(nn.ModuleDict({"embedding": embedding}).eval(), words.tokenizer)
        self.pad_id = getattr(words.tokenizer, "pad_token_id", None) or 0

    @property
    def embedding(self) -> nn.Module:
        return self.model.get_submodule("embedding")
