"""The base class of every explainer: fitting, explaining, saving, and Captum's contract."""

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self, TypedDict, TypeVar, cast

import torch
from captum.attr import Attribution
from captum.log import log_usage
from torch import Tensor, nn

from captum_amortized.core.arguments import (
    Baselines,
    CaptumArgs,
    Inputs,
    Target,
    TensorOrTuple,
    format_inputs,
    in_shape_of,
    resolve_target,
)
from captum_amortized.core.batch import Batch
from captum_amortized.core.containers import peek
from captum_amortized.core.layers import remove_capture_hooks
from captum_amortized.core.model import ExplainedModel
from captum_amortized.core.modules import weights_device
from captum_amortized.core.outputs import OUTPUT_KINDS, OutputSpace
from captum_amortized.core.precision import autocast_suspended
from captum_amortized.core.runner import QueryRunner
from captum_amortized.core.scope import QueryLog
from captum_amortized.display.explanation import Explanation
from captum_amortized.distributed import ProcessGroup
from captum_amortized.errors import (
    FaithfulnessWarning,
    NotFittedError,
    check_choice,
    check_count,
    refuse_keywords,
    warn,
)
from captum_amortized.explaining.explain import (
    ExplainJob,
    ExplainOptions,
    FittedJob,
    Readout,
    no_surrogate,
    stream,
    what_if,
)
from captum_amortized.files.packing import digest
from captum_amortized.models.registry import wrap_model
from captum_amortized.networks.factory import NetworkFactory
from captum_amortized.networks.input_spec import choose_backbone
from captum_amortized.persistence import saved
from captum_amortized.persistence.saved import default_of, keywords_of, refusing_wrapper_keywords
from captum_amortized.report.report import Report
from captum_amortized.state import FittedState, SavedState, target_scores
from captum_amortized.training import fitting
from captum_amortized.training.data import FitData
from captum_amortized.training.evaluation import evaluate_examples
from captum_amortized.training.loop import open_log
from captum_amortized.training.plan import FitConfig, seeded
from captum_amortized.training.recipe import Recipe

Explainer = TypeVar("Explainer", bound="AmortizedAttribution")

Function = TypeVar("Function", bound=Callable[..., Any])

_EXPLAIN_CHUNK = 2048


def _logged(function: Function) -> Function:
    """Apply Captum's ``log_usage``, keeping the function's type."""
    return cast(Function, log_usage()(function))


class ModelKeywords(TypedDict, total=False):
    """The keywords of ``AmortizedAttribution``, which every method passes on."""

    tokenizer: Any
    backbone: str | Sequence[str] | nn.Module | None
    output: str | None


class AmortizedAttribution(Attribution, ABC):
    """An explainer that is trained once, and then explains for the cost of one prediction.

    To add a method, subclass this and define :meth:`build_networks`, :meth:`recipe` and
    :meth:`score`. Keep each constructor keyword in an attribute of the same name.

    Args:
        forward_func: The model: a torch module or function on tensors, a Hugging Face classifier
            or pipeline of texts or images, a function of strings, or a scikit-learn-style
            estimator. It may be wrapped in a :class:`TextClassifier`, :class:`TextFunction`,
            :class:`ImageClassifier` or :class:`TableModel`. It is never changed.
        tokenizer: The tokenizer of a Hugging Face classifier, or its image processor.
        backbone: What the explainer reads. ``"hidden"`` is the model's hidden states, and the
            default if they are available. ``"embeddings"`` is only its input embeddings.
            ``"scratch"`` is the inputs themselves. Other strings, or a list of them, name layers
            of the model. A torch module is called on the inputs, and returns a vector for each
            feature or for each element; a copy of it is trained. Without hidden states, AIM and
            FastAblation explain a given ``target`` with no model call.
        output: What the model returns: ``"logits"``, ``"probabilities"``,
            ``"log_probabilities"``, ``"multilabel"``, ``"regression"`` or ``"score"``. By default
            this is inferred, and the report says what was assumed. The last two must be named.

    Attributes:
        score_kind: ``"additive"`` scores are signed log-odds of the target against the rest, or
            units of a regression output. ``"selection"`` scores are non-negative weights.
        is_class_specific: Whether ``target`` can change the scores.
        has_surrogate: Whether the method defines :meth:`surrogate`.
        unsaved_keywords: Keywords that only ``fit`` needs, and that may hold any object. They are
            not saved, so a loaded explainer that was given one can explain but not be refitted.

    Example:
        >>> import torch
        >>> from captum_amortized import FastAblation
        >>> def model(x):  # Two classes. It reads only the third of five columns.
        ...     return torch.stack([-x[:, 2], x[:, 2]], dim=1)
        >>> explainer = FastAblation(model).fit(torch.randn(500, 5), epochs=3, show_progress=False)
        >>> explainer.attribute(torch.ones(1, 5), target=1).argmax(dim=1)
        tensor([2])
    """

    score_kind: ClassVar[Literal["additive", "selection"]]
    is_class_specific: ClassVar[bool]
    has_surrogate: ClassVar[bool] = False
    unsaved_keywords: ClassVar[tuple[str, ...]] = ()
    #: Completes "Each feature's score is" in displays, for the method's own score.
    _meaning: ClassVar[str | None] = None
    _state: FittedState | None = None
    #: The ``unsaved_keywords`` that were given, and that saving or pickling has since dropped.
    _lost_keywords: tuple[str, ...] = ()
    #: The model's answers in a fit that did not finish, for the next one.
    _log: QueryLog | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = refusing_wrapper_keywords(cls.__init__)  # type: ignore[method-assign]

    @refusing_wrapper_keywords
    def __init__(
        self,
        forward_func: Any,
        *,
        tokenizer: Any = None,
        backbone: str | Sequence[str] | nn.Module | None = None,
        output: str | None = None,
    ) -> None:
        check_choice("output", output, (None, *OUTPUT_KINDS))
        self._given_model = wrap_model(forward_func, tokenizer)
        super().__init__(self._given_model.forward_func)
        self.backbone = choose_backbone(self._given_model, backbone)
        self.output = output
        self._is_main_process = True

    # What a method defines.

    @abstractmethod
    def build_networks(self, factory: NetworkFactory) -> Mapping[str, nn.Module]:
        """Return untrained networks by name. They become :attr:`networks`."""

    @abstractmethod
    def recipe(self) -> Recipe:
        """Return how to train the networks. This is also called before they exist."""

    @abstractmethod
    def score(self, batch: Batch) -> Tensor:
        """Return ``(B, d)`` scores for ``batch.targets``, or ``(B, d, C)`` for every class."""

    def surrogate(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        """Return a function from ``(B, m, d)`` masks of kept features to ``(B, m)`` log-odds.

        It estimates the model's output for ``batch.targets``. A method that defines it, and sets
        :attr:`has_surrogate`, offers read-outs, interactions and :meth:`what_if`.
        """
        raise no_surrogate(self.get_name(), "surrogate")

    @property
    def report_k(self) -> int | float:
        """The count or share of features at which the report measures quality."""
        return 0.2

    # The results of a fit.

    @property
    def networks(self) -> nn.ModuleDict:
        """The method's networks."""
        return self._fitted().networks

    @property
    def outputs(self) -> OutputSpace:
        """What the model's outputs mean, with the matching losses and conversions."""
        return self._fitted().runner.outputs

    @property
    def report(self) -> Report:
        """Faithfulness on held-out inputs beside a random ranking's, and the fit's cost."""
        report = self._fitted().report
        assert report is not None
        return report

    @autocast_suspended()
    def fit(
        self: Explainer,
        inputs: Any,
        *,
        labels: Any = None,
        validation: Any = None,
        validation_labels: Any = None,
        baselines: Baselines = None,
        feature_mask: TensorOrTuple | None = None,
        feature_names: Sequence[str] | None = None,
        additional_forward_args: object = None,
        epochs: int | None = None,
        max_queries: int | None = None,
        max_seconds: float | None = None,
        precision: Literal["auto", "model"] = "auto",
        batch_size: int = 32,
        learning_rate: float | None = None,
        seed: int = 0,
        show_progress: bool = True,
        checkpoint_dir: str | PathLike[str] | None = None,
        init_from: "str | PathLike[str] | AmortizedAttribution | None" = None,
        distributed: bool = False,
        max_examples_per_batch: int | None = None,
    ) -> Explainer:
        """Train the explainer against the model, and measure it on held-out inputs.

        Ctrl-C during training ends the fit early, with the best weights so far and a warning. If
        training raises an error, the error's ``explainer`` attribute has those weights. This
        explainer gets them too, unless it was already fitted, in which case it is unchanged.
        Either way, fitting it again with the same inputs repeats no query.

        Args:
            inputs: Strings, pairs of strings, images, a tensor or tuple of tensors, an array, a
                data frame, a ``Dataset``, a ``DataLoader``, or a Hugging Face data set or column.
            labels: One per input, for methods that learn from labels.
            validation: Inputs to measure the report on, instead of a share of ``inputs``. They
                affect neither training nor early stopping. If they cost queries, at most 200 are
                used; :meth:`evaluate` takes any number.
            validation_labels: The labels of ``validation``, for a classifier without a model.
            baselines: For tensors, the values that replace removed elements. The default is zero.
                Integer inputs have no default.
            feature_mask: For tensors, group ids. Each group is one feature.
            feature_names: For tensors, the features' names in the order of their ids.
            additional_forward_args: For tensors, passed to the model after the inputs.
            epochs: The most passes over the examples. The default depends on their number.
            max_queries: The most examples to run the model on, including those for the report. The
                default depends on the inputs' size. If there are too many inputs, some are sampled.
            max_seconds: The wall time for the whole fit, including its report. Queries and updates
                are planned from measured speed, so the same seed may then give another fit.
            precision: With ``"auto"``, the training queries of a large model use bfloat16 or oneDNN
                if a short trial shows that this is faster and agrees with the model as given. With
                ``"model"`` they never do. The report and all explanations use the model as given.
            batch_size: The number of examples in each update of the explainer.
            learning_rate: The peak learning rate. The default is the method's own.
            seed: The random seed. The same seed gives the same fit.
            show_progress: Whether to show progress.
            checkpoint_dir: A folder in which to record the model's answers and the progress of
                training. Repeating the call then resumes where it was stopped.
            init_from: An explainer, or its saved folder or Hub id, whose weights to start from.
            distributed: Whether all the processes of ``torch.distributed`` make this call, and
                share the work. ``max_queries`` and ``batch_size`` are then totals over them.
            max_examples_per_batch: The most examples in one call of the model, here and by default
                in later calls. Calls also shrink by themselves when memory runs out.

        Returns:
            The explainer itself.

        Warns:
            FaithfulnessWarning: If the explainer does not beat a random ranking, or selects the
                same features for nearly every input.
        """
        # 1. Check the keywords.
        config = FitConfig(
            epochs=epochs,
            max_queries=max_queries,
            max_seconds=max_seconds,
            precision=precision,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            show_progress=show_progress,
            processes=ProcessGroup.join(distributed),
            init_from=self._saved_state(init_from),
        )
        args = CaptumArgs(baselines, feature_mask, additional_forward_args)
        processes, trained = config.processes, self._for_fit()

        # 2. Bind the model to the inputs. This is seeded, since a DataLoader draws random numbers.
        with seeded(config.seed), torch.inference_mode(False), processes.sharing_errors():
            model, inputs = trained._model_for(inputs, config.init_from)
            start = None if config.init_from is None else config.init_from.model
            model, rows = model.bind(inputs, args, feature_names, is_training=True, start=start)
            trained.forward_func = model.forward_func
            data = FitData(QueryRunner(model, max_examples_per_batch), rows).with_labels(labels)
            data = data.with_test(validation, validation_labels, args)
            data.check_same_rule(processes)

        # 3 to 8. Query, train and evaluate: see ``training.fitting.fit``.
        with (
            self._recording(checkpoint_dir, processes) as log,
            seeded(config.seed),
            torch.inference_mode(False),
            torch.enable_grad(),
            config.clock.showing(config.show_progress),
        ):
            data.runner.scope.log = log
            trained._train(data, config)
        trained._is_main_process = processes.is_main
        self._commit_fit(trained)
        config.clock.warn_if_late()
        for warning in self.report.warnings:
            warn(warning, FaithfulnessWarning)
        return self

    @_logged  # NoiseTunnel calls the function inside the outermost decorator.
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: object = None,
        feature_mask: TensorOrTuple | None = None,
        *,
        readout: Readout | None = None,
        refine: int = 0,
        max_examples_per_batch: int | None = None,
        perturbations_per_eval: int = 1,
        show_progress: bool = False,
        **unsupported: object,
    ) -> Inputs:
        """Score the inputs' features in one pass. The arguments are ``FeatureAblation``'s.

        Args:
            inputs: A tensor or tuple of tensors. For text, ``batch.input_ids`` or its embeddings.
            baselines: The baselines of the fit, which are the default. Others are refused.
            target: The class to explain, in any of Captum's forms or by name. Unlike in Captum,
                ``None`` means each example's predicted class.
            additional_forward_args: Passed to the model after the inputs.
            feature_mask: The feature mask of the fit, which is the default. For text it is
                ``batch.feature_mask``; without it, words are rebuilt from the ids.
            readout: ``"ablation"`` or ``"shapley"``, as in :meth:`explain`.
            refine: The most further queries to spend on each input, as in :meth:`explain`.
            max_examples_per_batch: The most examples in one call of the model. The default is the
                value given to :meth:`fit` or :meth:`from_pretrained`.
            perturbations_per_eval: Ignored. It lets this class stand in for Captum's methods.
            show_progress: Ignored. It lets this class stand in for Captum's methods.
            **unsupported: Any other keyword raises a ``TypeError`` that suggests an alternative.

        Returns:
            Floats in the inputs' shapes. Every element of a feature has the feature's whole
            score, and special tokens and padding have 0.

        Raises:
            ValueError: If the model has changed since the fit.
        """
        refuse_keywords("An amortized explainer's attribute()", unsupported, self.attribute)
        job = self._job(max_examples_per_batch, readout=readout, refine=refine)
        tensors = format_inputs(inputs)
        features = job.runner.model.from_captum(
            tensors, CaptumArgs(baselines, feature_mask, additional_forward_args)
        )
        scored = job.score(features, resolve_target(target, len(features), self.outputs))
        results = tuple(map(in_shape_of, features.spread(scored.scores), tensors))
        return results if isinstance(inputs, tuple) else results[0]

    def explain(
        self,
        inputs: Any,
        target: Target = None,
        *,
        baselines: Baselines = None,
        feature_mask: TensorOrTuple | None = None,
        additional_forward_args: object = None,
        against: Target = None,
        readout: Readout | None = None,
        interactions: int = 0,
        verify: bool = False,
        refine: int = 0,
        windows: bool = False,
        distributed: bool = False,
        max_examples_per_batch: int | None = None,
        **unsupported: object,
    ) -> list[Explanation]:
        """Return an :class:`Explanation` for each input, with its features and prediction.

        Args:
            inputs: Anything that :meth:`fit` takes.
            target: The class to explain, or one for each input. The default is the predicted class.
            baselines: For tensors, needed only if each example had its own in the fit.
            feature_mask: For tensors, needed only if each example had its own in the fit.
            additional_forward_args: For tensors, passed to the model after the inputs.
            against: A class to contrast the target with, or one for each input. The scores then say
                why the target and not this class. They are zero where the two are the same.
            readout: The question that the scores answer. ``"ablation"`` is the effect of removing
                each feature alone. ``"shapley"`` values sum to the prediction minus that for no
                features. The default is the method's own score. The others need a surrogate.
            interactions: How many of the strongest pairs of features to list. It needs a surrogate.
            verify: Whether to test each explanation's claim with two queries. It names the fewest
                top features that change the prediction, or says that no few do. See ``check``.
            refine: The most further queries to spend on each input, in search of better top
                features. The answers correct additive scores, and only reorder other ones.
            windows: Whether to explain all of a text that is too long for the model, one window at
                a time. Otherwise the text is truncated.
            distributed: Whether all the processes of ``torch.distributed`` make this call with the
                same inputs. They share the work, and each gets all the results.
            max_examples_per_batch: The most examples in one call of the model. The default is the
                value given to :meth:`fit` or :meth:`from_pretrained`.
            **unsupported: Any other keyword raises a ``TypeError`` that suggests an alternative.

        Raises:
            ValueError: If the model has changed since the fit.
        """
        refuse_keywords("explain()", unsupported, self.explain)
        keywords = {name: x for name, x in locals().items() if name not in ("self", "unsupported")}
        return list(self.iter_explain(**keywords, chunk_size=_EXPLAIN_CHUNK))

    def iter_explain(
        self,
        inputs: Any,
        target: Target = None,
        *,
        chunk_size: int = 256,
        distributed: bool = False,
        **keywords: Any,
    ) -> Iterator[Explanation]:
        """Yield the results of :meth:`explain` lazily, for any iterable of inputs.

        It takes the same keywords. Each process reads ``chunk_size`` inputs at a time.
        """
        args = CaptumArgs(*(keywords.pop(x.name, None) for x in fields(CaptumArgs)))
        size, processes = check_count("chunk_size", chunk_size), ProcessGroup.join(distributed)
        job = self._job(**keywords)
        # The arguments are checked here, and not only when the first result is asked for.
        return stream(
            job, job.runner.model.rows(inputs, args, size * processes.size), target, processes
        )

    def what_if(
        self,
        inputs: Any,
        keep: Iterable[Any],
        target: Target = None,
        *,
        baselines: Baselines = None,
        feature_mask: TensorOrTuple | None = None,
        additional_forward_args: object = None,
        max_examples_per_batch: int | None = None,
    ) -> list[Tensor]:
        """Estimate the model's output for subsets of each input, for one prediction per input.

        ``keep[i]`` holds ``(m, d)`` booleans: a row for each subset of input ``i``, and a column
        for each of its features as :meth:`explain` lists them. The other arguments are those of
        :meth:`explain`. The method must have a surrogate.

        Returns:
            For each input, the target's ``(m,)`` log-odds, or the values of a regression or score.
        """
        if not self.has_surrogate:
            raise no_surrogate(self.get_name(), "what_if")
        args = CaptumArgs(baselines, feature_mask, additional_forward_args)
        return what_if(self._job(max_examples_per_batch), inputs, keep, target, args)

    @autocast_suspended()
    def evaluate(
        self,
        inputs: Any,
        *,
        target: Target = None,
        labels: Any = None,
        baselines: Baselines = None,
        feature_mask: TensorOrTuple | None = None,
        additional_forward_args: object = None,
        max_examples_per_batch: int | None = None,
    ) -> Report:
        """Return a report like :attr:`report` for new inputs, at five model queries each.

        ``labels`` give the accuracy of a classifier that was trained without a model, and are
        otherwise unused. ``target``, such as the true classes of mistakes, and the other arguments
        are those of :meth:`explain`.
        """
        explainer = self._for_call(max_examples_per_batch)
        state = explainer._fitted()
        args = CaptumArgs(baselines, feature_mask, additional_forward_args)
        data = FitData(state.runner, state.model.all_rows(inputs, args)).with_labels(labels)
        examples, targets = data.encode(), resolve_target(target, len(data), self.outputs)
        targets = None if targets is None else targets[examples.indices]
        report = evaluate_examples(explainer, state, examples, ProcessGroup(), targets)
        return replace(report, n_inputs=len(data))

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Save the explainer, without its model. An earlier save is replaced atomically.

        After a distributed fit only the first process writes. The others do not wait for it.
        """
        state = self._fitted()
        if self._is_main_process:
            unsaved, lost = self.unsaved_keywords, self._lost_keywords
            saved.save(Path(folder), self, state, unsaved, lost)

    @classmethod
    def from_pretrained(
        cls: type[Explainer],
        folder: str | PathLike[str],
        forward_func: Any = None,
        *,
        tokenizer: Any = None,
        backbone: nn.Module | None = None,
        check_model: bool = True,
        revision: str | None = None,
        max_examples_per_batch: int | None = None,
    ) -> Explainer:
        """Load a saved explainer. For a method of your own, call this on its class.

        Args:
            folder: The folder it was saved in, or its ``owner/name`` on the Hugging Face Hub.
            forward_func: The model that it was fitted to, in any form that the constructor takes.
                A classifier that was trained without a model needs none.
            tokenizer: The model's tokenizer.
            backbone: If the fit used a module of your own, one with the same architecture.
            check_model: Whether to refuse a model whose outputs differ from those at the fit, now
                or if they change later.
            revision: A branch, tag or commit on the Hub. The default is the main branch.
            max_examples_per_batch: The most examples in one call of the model, here and by default
                in later calls. The value given to :meth:`fit` is not saved.
        """
        contents = saved.SavedExplainer(folder, revision)
        method = contents.find_class(cls)
        explainer = method(
            **contents.model_arguments(forward_func, tokenizer),
            backbone=contents.backbone(backbone),
            **contents.keywords_for(method),
        )
        explainer._lost_keywords = contents.lost_keywords
        with seeded(0):
            model, _ = explainer._model_for(None, contents.state)
            state = contents.state_for(model.forward_func, max_examples_per_batch)
            explainer.forward_func = state.model.forward_func
            explainer._build_networks(state)
        state.load_weights(contents.state.weights)
        state.networks.to(weights_device(state.model.modules))
        state.checks_model = check_model
        if check_model:
            contents.check_model(state)
            state.accept_model()
            if explainer.recipe().queries is not None:
                state.query_empty_input()
        return explainer

    # The rest of Captum's contract.

    @property
    def multiplies_by_inputs(self) -> bool:
        """True for additive scores, which are the effects of removing features."""
        return self.score_kind == "additive"

    @classmethod
    def get_name(cls) -> str:
        """Return the method's name."""
        return cls.__name__

    def attribute_future(self, *args: object, **kwargs: object) -> NoReturn:
        """Not supported: there is a single model call to wait for."""
        raise NotImplementedError(f"{self.get_name()} has no attribute_future; call attribute.")

    def explain_instance(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise an error that names the call which replaces LIME's and shap's.

        :meta private:
        """
        raise TypeError(
            "Call explain([text]), which returns a list. to_shap() converts it for shap."
        )

    shap_values = explain_instance

    # A fit trains a copy of the explainer, and replaces the state only at its end. Every other call
    # works on a copy too, so that threads can share an explainer.

    def _fitted(self) -> FittedState:
        if self._state is None:
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted. Call fit(inputs) first, or load a "
                "saved explainer with from_pretrained(). To explain a few inputs with no fit, call "
                "captum_amortized.explain(model, inputs)."
            )
        return self._state

    def _for_fit(self) -> Self:
        """Return a copy to train. If the fit fails, this explainer keeps its earlier state."""
        if self._lost_keywords:
            raise ValueError(
                f"This explainer was saved without its {self._lost_keywords[0]}. To train it "
                f"further, build a new {type(self).__name__} with that, and fit it with init_from."
            )
        return copy.copy(self)

    def _for_call(self, max_examples_per_batch: int | None = None) -> Self:
        """Return a copy to explain with. It shares the weights, and counts its own queries."""
        explainer = copy.copy(self)
        explainer._state = self._fitted().for_call(max_examples_per_batch)
        return explainer

    @contextmanager
    def _recording(
        self, folder: str | PathLike[str] | None, processes: ProcessGroup
    ) -> Iterator[QueryLog]:
        """Yield the log for a fit. Without a ``folder``, it is kept until a fit has finished."""
        log = self._log if folder is None and self._log else open_log(folder, processes)
        log.method = digest(type(self).__name__, keywords_of(self))
        self._log = log if folder is None else self._log
        try:
            yield log
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["explainer"] = self
            interrupt.add_note("Fitting this error's .explainer again repeats no query.")
            raise
        finally:
            if folder is not None:
                log.close()

    def _saved_state(self, source: object) -> SavedState | None:
        """Return the state that ``fit(init_from=source)`` starts from."""
        if isinstance(source, AmortizedAttribution):
            return SavedState.of(source._fitted())
        if source is not None and not isinstance(source, str | PathLike):
            kind = type(source).__name__
            raise TypeError(f"init_from must be an explainer or a folder; got {kind}.")
        return None if source is None else saved.SavedExplainer(source).state

    def _model_for(self, inputs: Any, start: SavedState | None) -> tuple[ExplainedModel, Any]:
        """Wrap the user's model again, now that the inputs can show which kind it is.

        The inputs are returned too, because looking at a stream consumes its first item.
        """
        sample, inputs = peek(inputs)
        return wrap_model(self._given_model.forward_func, sample=sample), inputs

    def _commit_fit(self, trained: Self) -> None:
        """Copy the trained state into this explainer. If training failed, raise that error."""
        state = trained._fitted()
        state.accept_model()
        error, state.error = state.error, None
        trained._log = None if error is None else self._log
        if not isinstance(error, Exception):
            vars(self).update(vars(trained))
            return
        if self._state is None:
            vars(self).update(vars(trained))
            error.add_note("The explainer has kept the best weights up to this error.")
        else:
            error.add_note("The explainer has kept its earlier fit.")
        vars(error)["explainer"] = trained
        error.add_note("This error's .explainer is the unfinished one.")
        raise error

    def _user_modules(self) -> list[nn.Module]:
        """Return the user's modules that the explainer refers to."""
        backbone = [self.backbone] if isinstance(self.backbone, nn.Module) else []
        return [*self._given_model.modules, *backbone]

    def _train(self, data: FitData, config: FitConfig) -> None:
        fitting.fit(self, data, config)

    def _build_networks(self, state: FittedState) -> None:
        """Make ``state`` this explainer's state, and give it untrained networks."""
        self._state, state.borrowed = state, [*state.model.modules, *self._user_modules()]
        custom = self.backbone if isinstance(self.backbone, nn.Module) else None
        factory = NetworkFactory(state.spec, state.runner, custom)
        state.networks = nn.ModuleDict(self.build_networks(factory)).eval()

    @property
    def _has_class_effects(self) -> bool:
        return self.score_kind == "additive" and self.is_class_specific

    def _target_scores(self, batch: Batch) -> Tensor:
        """Return the ``(B, d)`` scores that users see. A feature at its baseline adds nothing."""
        scores = target_scores(self.score, batch)
        return scores.where(batch.removable, 0) if self.score_kind == "additive" else scores

    def _job(self, max_examples_per_batch: int | None = None, **keywords: Any) -> ExplainJob:
        options = ExplainOptions(**keywords)
        options.check_surrogate(self.get_name(), has_surrogate=self.has_surrogate)
        if options.against is not None and not self._has_class_effects:
            raise ValueError(
                f"against needs signed scores for each class, and {self.get_name()} has none. Use "
                "FastAblation."
            )
        explainer = self._for_call(max_examples_per_batch)
        state = explainer._fitted()
        state.refuse_changed_model()
        hooks = explainer._target_scores, explainer.surrogate if self.has_surrogate else None
        about = self.score_kind, self._meaning, self.report_k
        return FittedJob(state.runner, options, *about, state, *hooks)

    def __getstate__(self) -> dict[str, Any]:
        """Return what to pickle.

        A fitted explainer no longer needs its ``unsaved_keywords``. One that cannot be pickled,
        such as a lambda given as the teacher, is left out, as it is from a saved folder.
        """
        remove_capture_hooks(self._user_modules())
        if self._state is None:
            return vars(self)
        remove_capture_hooks([self._state.networks])  # A trained copy of a backbone has its hooks.
        lost = [name for name in self.unsaved_keywords if not _pickles(getattr(self, name, None))]
        defaults = {name: default_of(type(self), name) for name in lost}
        return vars(self) | defaults | {"_lost_keywords": (*self._lost_keywords, *lost)}

    # By default the copy module would go through ``__getstate__``, and lose keywords needlessly.

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
