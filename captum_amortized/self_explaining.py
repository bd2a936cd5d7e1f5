"""The base class of methods that predict from their own explanation."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.core.arguments import Baselines, CaptumArgs, TensorOrTuple
from captum_amortized.core.batch import Batch
from captum_amortized.core.features import Features, check_k, count_for, top_features
from captum_amortized.core.model import ExplainedModel
from captum_amortized.core.modules import is_hugging_face
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import autocast_suspended
from captum_amortized.core.runner import QueryRunner
from captum_amortized.errors import NotFittedError, check_choice, check_count
from captum_amortized.models.classifier import TextClassifier, TrainedModel, TrainedRunner
from captum_amortized.networks.encoders import CELLS, EncoderOptions, encoder_of
from captum_amortized.networks.input_spec import measure_inputs, reads_states
from captum_amortized.sampling import log_shares
from captum_amortized.state import Fingerprint, FittedState, SavedState
from captum_amortized.text.encoding import GRANULARITIES
from captum_amortized.text.model import read_texts
from captum_amortized.text.word_tokenizer import WordTokenizer
from captum_amortized.training import Phase, Recipe
from captum_amortized.training.cache import Caches, ModelOutputs, QueryCache
from captum_amortized.training.data import Examples, FitData, hold_out
from captum_amortized.training.evaluation import evaluate_examples, unmeasured, with_total_counts
from captum_amortized.training.fitting import InterruptGuard, build_networks, train_stages
from captum_amortized.training.plan import FitConfig

_PREDICT_CHUNK = 2048
# Scales the noise so that random attention peaks on one or two features, as trained attention does.
_RANDOM_SHARPNESS = 3.0
# Divided by the encoder's width, this gives 5e-5 for BERT-base and 3e-4 for the smallest BERT.
_FINE_TUNING_RATE = 0.04

_MOST_HELD_OUT, _TEXTS_AT_ONCE = 500, 2048
_REPORT_SHARE = 0.05
# The logit that stands for a label. It leaves the other classes a probability near zero.
_LABEL_LOGIT = 30.0


def _untrained(*_: object) -> NoReturn:
    raise NotFittedError("This classifier is not trained yet. Call fit(texts, labels=...) first.")


class SelfExplaining(AmortizedAttribution):
    """A classifier whose explanation is a step of its prediction.

    Given a model, it learns to imitate that model's predictions, and so explains them. Given
    ``None``, it learns from ``fit(texts, labels=...)`` and explains itself; ``forward_func`` is
    then the trained classifier, as a :class:`TextClassifier`. Labels are class indices, rows of 0
    and 1, or numbers.

    Scores are non-negative, and ``target`` cannot change them.

    Args:
        forward_func: A model, as for :class:`AmortizedAttribution`, or ``None``.
        tokenizer: The tokenizer of the model or of the backbone. Without one, texts are split into
            words.
        backbone: What the explainer reads, as for :class:`AmortizedAttribution`. ``"embeddings"``
            and ``"scratch"`` read tokens with a bidirectional recurrent layer. A Hugging Face
            encoder replaces that layer.
        output: What the model returns. Without a model, this is inferred from the labels.
        k: How many features make the explanation: a count, or a share of each example's.
        granularity: ``"word"``, ``"token"`` or ``"sentence"``. The default is words, or the rule
            of a :class:`TextClassifier`.
        vectors: Without a model, a mapping from words to vectors, which stay fixed. By default
            vectors are learned.
        finetune: Whether to train copies of a Hugging Face ``backbone``, except its embeddings.
        cell: The recurrent layer: ``"gru"``, ``"lstm"`` or ``"rnn"``.
        width: The size of the recurrent layer's states, or of the layer on a frozen encoder.
        window: The most tokens to encode at once; longer texts are read in windows. The default
            is a Hugging Face encoder's limit, or 128 for a recurrent layer.
        label_names: Without a model, the classes' names.
        debias: ``"pretraining"`` trains the predictor on random explanations, and then freezes it.
            ``"auto"`` does so only with ``backbone="hidden"``, because hidden states reveal the
            class, which the generator could then signal through the positions that it selects.
            ``None`` trains both together, as the papers do.
    """

    score_kind = "selection"
    is_class_specific = False
    unsaved_keywords = ("vectors",)
    _remedies: ClassVar[tuple[str | None, ...]] = ("auto", None, "pretraining")

    def __init__(
        self,
        forward_func: Any,
        *,
        tokenizer: Any = None,
        backbone: str | Sequence[str] | nn.Module | None = None,
        output: str | None = None,
        k: int | float = 0.2,
        granularity: str | None = None,
        vectors: Mapping[str, Any] | None = None,
        finetune: bool = False,
        cell: str = "gru",
        width: int = 100,
        window: int | None = None,
        label_names: Sequence[str] | None = None,
        debias: str | None = "auto",
    ) -> None:
        check_choice("debias", debias, self._remedies)
        check_choice("granularity", granularity, (None, *GRANULARITIES))
        check_choice("finetune", finetune, (True, False))
        check_choice("cell", cell, CELLS)
        if finetune and not is_hugging_face(backbone):
            raise ValueError("finetune=True needs a Hugging Face encoder as the backbone.")
        self._has_no_model, self._tokenizer = forward_func is None, tokenizer
        if self._has_no_model:
            _check_sources(tokenizer, backbone, vectors)
            forward_func, tokenizer = _untrained, None
        elif vectors is not None or label_names is not None:
            raise ValueError("vectors and label_names need forward_func=None: a model has its own.")
        elif granularity is not None:
            forward_func = _with_granularity(forward_func, tokenizer, granularity)
        super().__init__(forward_func, tokenizer=tokenizer, backbone=backbone, output=output)
        self.k, self.granularity, self.vectors = check_k(k), granularity, vectors
        self.finetune, self.cell, self.width = finetune, cell, check_count("width", width, 2)
        self.window = None if window is None else check_count("window", window, 3)
        self.label_names = None if label_names is None else [str(name) for name in label_names]
        self.debias = debias

    @abstractmethod
    def rank(self, batch: Batch) -> Tensor:
        """Return ``(B, d)`` scores."""

    def infer(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the scores, and ``(B, C)`` logits: by default those from the top ``k``."""
        scores = self.rank(batch)
        return scores, self.networks["predictor"](batch, self._top(batch, scores))

    @property
    def report_k(self) -> int | float:
        return self.k

    def score(self, batch: Batch) -> Tensor:
        if not self._has_no_model:
            return self.rank(batch)
        scores, batch.outputs = self.infer(batch)
        return scores

    def predict(self, inputs: Any, **context: Any) -> Tensor:
        """Return the class index that the method's own predictor gives each input.

        For a multi-label task these are rows of 0 and 1, and for regression the values.
        The arguments are those of :meth:`predict_proba`.
        """
        return self.outputs.decisions(self._logits_of(inputs, CaptumArgs(**context)))

    def predict_proba(
        self,
        inputs: Any,
        *,
        baselines: Baselines = None,
        feature_mask: TensorOrTuple | None = None,
        additional_forward_args: object = None,
    ) -> Tensor:
        """Return the ``(N, C)`` probabilities of the method's own predictor.

        The arguments are those of :meth:`explain`.
        """
        args = CaptumArgs(baselines, feature_mask, additional_forward_args)
        return self.outputs.probabilities(self._logits_of(inputs, args))

    @property
    def _options(self) -> EncoderOptions:
        return EncoderOptions(self.cell, self.width, self.window, self.finetune)

    @property
    def _is_pretrained(self) -> bool:
        return (
            reads_states(self.backbone) if self.debias == "auto" else self.debias == "pretraining"
        )

    @property
    def _draws_one(self) -> bool:
        return isinstance(self.k, int) and self.k == 1

    def _top(self, batch: Batch, scores: Tensor) -> Tensor:
        return top_features(scores, batch.valid, count_for(self.k, batch.valid))

    def _random_attention(self, batch: Batch) -> Tensor:
        gumbel = -torch.empty_like(batch.valid, dtype=torch.float).exponential_().log()
        return log_shares(_RANDOM_SHARPNESS * gumbel, batch.valid).exp()

    def _recipe(self, phases: Sequence[Phase]) -> Recipe:
        """Return a recipe that stops early by the model if there is one, or else by the labels."""
        rate = Recipe.learning_rate
        if self.finetune:
            rate = _FINE_TUNING_RATE / encoder_of(self.backbone).config.hidden_size
        return Recipe(
            phases,
            validation_loss=self._held_out_loss if self._has_no_model else None,
            learning_rate=rate,
            predict=self._own_logits,
        )

    def _own_logits(self, batch: Batch) -> Tensor:
        return self.infer(batch)[1]

    def _held_out_loss(self, batch: Batch) -> Tensor:
        return self.outputs.loss(self._own_logits(batch), batch.outputs).mean()

    def _logits_of(self, inputs: Any, args: CaptumArgs) -> Tensor:
        explainer = self._for_call()
        state, parts = explainer._fitted(), [torch.zeros(0, self.outputs.n_classes)]

        def infer(batch: Batch) -> Tensor:
            scores, batch.outputs = explainer.infer(batch)
            return scores

        for rows in state.model.rows(inputs, args, _PREDICT_CHUNK):
            features = state.model.encode(rows).features
            logits = state.score(infer, features, self.outputs.leading).logits
            parts.append(cast(Tensor, logits))
        return torch.cat(parts[1:] or parts)

    def _model_for(self, inputs: Any, start: SavedState | None) -> tuple[ExplainedModel, Any]:
        if not self._has_no_model:
            return super()._model_for(inputs, start)
        texts = [] if inputs is None and start is not None else read_texts(inputs)
        if start is not None:
            if (word_tokenizer := start.word_tokenizer) is None:
                raise ValueError("init_from explains a model, and this classifier is given none.")
        elif self._tokenizer is not None:
            word_tokenizer = WordTokenizer(self._tokenizer, is_given=True)
        else:
            word_tokenizer = (
                WordTokenizer.of_vectors(self.vectors)
                if self.vectors
                else WordTokenizer.of_texts(texts)
            )
        pretrained = is_hugging_face(self.backbone)
        embedding = encoder_of(self.backbone).get_input_embeddings() if pretrained else None
        runner = TrainedRunner(word_tokenizer, embedding)
        return TrainedModel(runner, granularity=self.granularity or "word").wrapped(), texts

    def _train(self, data: FitData, config: FitConfig) -> None:
        if not self._has_no_model:
            return super()._train(data, config)
        if data.labels is None:
            raise ValueError(f"Without a model, {self.get_name()} learns from fit(labels=...).")
        if config.max_queries is not None:
            raise ValueError("max_queries limits the calls of a model, and there is none.")
        outputs = config.init_from and config.init_from.outputs
        outputs = outputs or outputs_for(data.labels, self.output, self.label_names)
        return _fit(self, data, config, outputs, data.model.source.words)

    def _build_networks(self, state: FittedState) -> None:
        super()._build_networks(state)
        if self._has_no_model:
            # With a copy, a later fit of this explainer leaves this classifier unchanged.
            own = state.model.source
            own.outputs, own.classify = state.runner.outputs, partial(_classify, copy.copy(self))
            own.model["networks"] = state.networks
            state.networks.to(next(own.model.parameters()).device)  # A backbone's device.


def _classify(explainer: SelfExplaining, features: Features) -> Tensor:
    with autocast_suspended():
        return explainer._own_logits(Batch(features, explainer._fitted().runner, ()))


def _check_sources(tokenizer: Any, backbone: object, vectors: object) -> None:
    """Raise unless, without a model, the tokens and their vectors come from one source."""
    if backbone in ("hidden", "embeddings"):
        raise ValueError(f"backbone={backbone!r} reads a model, and there is none.")
    if is_hugging_face(backbone) and tokenizer is None:
        raise ValueError("A Hugging Face backbone needs its tokenizer: pass tokenizer=...")
    if vectors is not None and not (isinstance(vectors, Mapping) and vectors):
        raise TypeError(f"vectors must be a mapping from words to vectors; got {vectors!r:.60}.")
    if vectors is not None and tokenizer is not None:
        raise ValueError("vectors bring their own vocabulary, and cannot go with a tokenizer.")


def _with_granularity(model: Any, tokenizer: Any, granularity: str) -> Any:
    """Return the model with that granularity. A wrapper that has one must have the same."""
    if not hasattr(model, "granularity"):
        return TextClassifier(model, tokenizer, granularity)
    if model.granularity != granularity:
        raise ValueError(
            f"granularity={granularity!r} contradicts the {type(model).__name__}'s "
            f"{model.granularity!r}."
        )
    return model


def outputs_for(labels: Tensor, kind: str | None, names: Sequence[str] | None) -> OutputSpace:
    """Infer the task: classes from whole numbers, multi-label from rows, or else regression."""
    flat = labels.reshape(len(labels), -1).float()
    if kind is None and (flat != flat.round()).any():
        kind = "regression"
    if kind not in ("regression", "score", "multilabel"):
        kind = "multilabel" if flat.shape[1] > 1 else "logits"
    if (flat == flat[0]).all():
        raise ValueError(f"Every label is {labels[0].tolist()}, so there is nothing to learn.")
    width = flat.shape[1] if kind != "logits" else max(int(flat.max()) + 1, len(names or ()), 2)
    if kind == "logits" and width > max(len(labels), len(names or ())):
        raise ValueError(
            f"labels go up to {width - 1:,}, which is more classes than inputs. Number them from "
            "0, or pass output='regression'."
        )
    if names is not None and len(names) != width:
        raise ValueError(f"label_names has {len(names)} names, and the labels need {width}.")
    outputs = OutputSpace(kind, (width,), None if names is None else tuple(names))
    return OutputSpace.infer(flat, kind, outputs.names) if outputs.is_regression else outputs


def labelled_by(classifier: QueryRunner, data: FitData) -> FitData:
    """Return the data with a classifier's decisions as its labels."""
    parts = (data.rows.take(rows) for rows in torch.arange(len(data)).split(_TEXTS_AT_ONCE))
    logits = torch.cat([classifier.predict(data.model.encode(part).features) for part in parts])
    test = None if data.test is None else labelled_by(classifier, data.test)
    return replace(data, labels=classifier.outputs.decisions(logits), test=test)


def _fit(
    method: AmortizedAttribution,
    data: FitData,
    config: FitConfig,
    outputs: OutputSpace,
    word_tokenizer: WordTokenizer,
) -> None:
    """Give ``method`` a state that was trained on all the labelled inputs, with its report.

    The steps are those of ``fitting.fit``, without a budget or queries.
    """
    clock, processes = config.clock, config.processes
    for part in (data, data.test):
        if part is not None and part.labels is not None:
            outputs.from_labels(part.labels)  # Raises if they do not suit the outputs.
    order, n_inputs = data.shuffled_shard(processes)
    if n_inputs != len(data):
        raise ValueError(
            "Without a model the vocabulary comes from the texts, so with distributed=True every "
            "process must be given all of them."
        )
    train, validation, test = _split(data, order, config)

    runner = QueryRunner(data.model, data.runner.scope.max_examples, outputs)
    spec = measure_inputs(runner, method.backbone, train.features)
    state = FittedState(runner, spec, None, word_tokenizer=word_tokenizer)
    build_networks(method, state, train.features, config)

    clock.expect_report(_REPORT_SHARE * (clock.max_seconds or 0))
    guard = InterruptGuard(processes)
    # The model is the networks in training, so the log gets only their snapshots.
    runner_with_log = runner.for_call()
    runner_with_log.scope.log = data.runner.scope.log
    caches = Caches(_cache(train, runner_with_log), _cache(validation, runner))
    with guard.deferring_errors():
        train_stages(method, state, caches, config, guard.note_progress)

    state.fingerprint, report = Fingerprint.take(runner, train.features), unmeasured(method, runner)
    with guard.deferring_errors():
        report = evaluate_examples(method, state, test, processes)
    report = replace(
        report,
        seconds=clock.elapsed,
        n_inputs=n_inputs,
        n_trained=len(train),
        n_truncated=sum(int(part.truncated.sum()) for part in (train, validation, test)),
    )
    guard.finish(state, with_total_counts(report, processes))


def _split(data: FitData, order: Tensor, config: FitConfig) -> tuple[Examples, Examples, Examples]:
    """Return the examples for training, for early stopping and for the report."""
    processes = config.processes
    with processes.sharing_errors():
        examples = data.encode(order)
        examples.check_enough(processes)
    n_held_out = max(min(len(examples) // 10, _MOST_HELD_OUT // processes.size), 1)
    validation, train = hold_out(examples, n_held_out, config)
    if data.test is None:
        test, train = hold_out(train, min(n_held_out, len(train) - 1), config)
    else:
        rows = None if processes.size == 1 else data.test.shuffled_shard(processes)[0]
        with processes.sharing_errors():
            test = data.test.encode(rows)
    return train, validation, test


def _cache(examples: Examples, runner: QueryRunner) -> QueryCache:
    assert examples.labels is not None
    wanted = runner.outputs.from_labels(examples.labels)
    model_outputs = ModelOutputs(
        wanted if runner.outputs.is_regression else _LABEL_LOGIT * wanted, []
    )
    return QueryCache(examples.features, model_outputs, examples.labels, runner, ())
