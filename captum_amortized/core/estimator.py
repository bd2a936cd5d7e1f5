"""Calling a scikit-learn-style estimator or a plain function, and reading what it returns."""

import inspect
import json
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from captum_amortized.core.modules import name_of
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.reference import OtherPredictionError
from captum_amortized.errors import warn

_SCORE_METHODS = ("predict_proba", "decision_function")
_METHODS = (*_SCORE_METHODS, "predict")
# What a LightGBM or XGBoost booster returns under each objective. All others are regression.
_BOOSTER_OUTPUTS = {
    **dict.fromkeys(("binary", "cross_entropy", "multiclass"), "probabilities"),
    **dict.fromkeys(("binary:logistic", "binary:hinge", "multi:softprob"), "probabilities"),
    **dict.fromkeys(("binary:logitraw", "multi:softmax"), "logits"),
    "multiclassova": "multilabel",
}


def is_estimator(model: object) -> bool:
    """Whether ``model`` has one of scikit-learn's prediction methods, or is such a method."""
    if inspect.ismethod(model):
        return model.__name__ in _METHODS and is_estimator(model.__self__)
    return not callable(model) and any(hasattr(model, name) for name in _METHODS)


class Estimator:
    """A model as a function from its own kind of input to an array of scores.

    Args:
        model: Anything with ``predict_proba``, ``decision_function`` or ``predict``, of which the
            first is used; or a function.
        convert: Whether to turn one-versus-one scores, cluster numbers and an outlier detector's
            labels into a score for each class.

    Attributes:
        owner: The object whose method is called, or ``None`` for a plain function.
        output_kind: What the scores mean, as in the ``output`` keyword, if the model says so.
        class_names: The names of its classes, if it has any.
        needs_conversion: Whether ``convert`` makes a difference for this model.
    """

    def __init__(self, model: Any, *, convert: bool = True) -> None:
        if method := next((name for name in _METHODS if hasattr(model, name)), None):
            self._function, self.owner = getattr(model, method), model
        elif callable(model):
            self._function, self.owner = model, getattr(model, "__self__", None)
        else:
            raise TypeError(
                f"model must have predict_proba or predict, or be a function; got {model!r:.60}."
            )
        self.name = name_of(model if self.owner is None else self.owner)
        self._method = "" if self.owner is None else getattr(self._function, "__name__", "")
        self._objective = _objective(self.owner) if self._method == "predict" else None
        self.convert, inner = convert, list(_inner_estimators(self.owner))

        classes = getattr(self.owner, "classes_", None)
        classes = classes if classes is not None and len(classes) else None
        is_pairwise = self._method == "decision_function" and any(
            getattr(x, "decision_function_shape", None) == "ovo" and len(x.classes_) > 2
            for x in inner
            if hasattr(x, "classes_")
        )
        implied = _implied_classes(inner) if classes is None else None
        self.needs_conversion = is_pairwise or (self._method == "predict" and implied is not None)
        self._is_pairwise = is_pairwise and convert
        self._is_implied = implied is not None and (convert or not self.needs_conversion)
        classes = implied if self._is_implied else classes

        # A model with several outputs has a list of classes for each.
        is_nested = classes is not None and np.ndim(classes[0]) > 0
        self._classes: Any = None if is_nested else classes
        self._classes_per_output = classes if is_nested else None
        self.class_names = None if self._classes is None else tuple(map(str, self._classes))
        is_regressor = self._method == "predict" and classes is None
        default_kind = "regression" if is_regressor else None
        self.output_kind = _BOOSTER_OUTPUTS.get(self._objective or "", default_kind)

    @property
    def reads_dictionaries(self) -> bool:
        """Whether the model is a pipeline that starts with a ``DictVectorizer``."""
        first = self.owner
        while _is_a(first, "sklearn", "Pipeline"):
            first = first.steps[0][1]
        return _is_a(first, "sklearn", "DictVectorizer")

    def __call__(self, inputs: Any) -> Any:
        """Return whatever the model returns."""
        if self._objective is None or not _is_a(self.owner, "xgboost", "Booster"):
            return self._function(inputs)
        import xgboost

        # Under multi:softmax, only the margins are scores.
        matrix = xgboost.DMatrix(inputs, enable_categorical=True)
        return self._function(matrix, output_margin=self._objective == "multi:softmax")

    def to_scores(self, returned: Any) -> np.ndarray:
        """Convert what the model returned to float64 scores, with a column for each class."""
        is_per_output = isinstance(returned, list) and np.ndim(returned[0]) == 2
        if self._method == "predict_proba" and is_per_output:
            if any(x.shape[1] != 2 for x in returned):
                raise ValueError("A model with several outputs must have two classes in each.")
            returned = np.stack([x[:, 1] for x in returned], axis=1)
        scores = _dense(returned)
        if self._is_pairwise:
            scores = _votes(scores, len(self._classes))
        elif self._classes is not None and scores.ndim == 1:
            if self._method == "predict":
                scores = scores[:, None] == np.asarray(self._classes)
            elif self._method == "decision_function" and not self._is_implied:
                scores = np.stack([-scores, scores], axis=1) / 2
        if scores.dtype.kind not in "biuf":
            raise TypeError(f"The model must return numbers; got {scores.dtype} values.")
        return np.ascontiguousarray(scores, dtype=np.float64)

    @property
    def has_decisions(self) -> bool:
        """Whether the model has, besides its scores, a ``predict`` that needs only the inputs."""
        if self._method not in _SCORE_METHODS or not hasattr(self.owner, "predict"):
            return False
        try:
            inspect.signature(self.owner.predict).bind(None)
        except TypeError:
            return False
        except ValueError:
            pass  # A compiled method may have no signature.
        return True

    def decide(self, inputs: Any) -> np.ndarray | None:
        """Return the answers of the model's ``predict``, as ``ExplainedModel.decide`` describes."""
        try:
            labels = _dense(self.owner.predict(inputs))
        except NotImplementedError:
            return None
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.ndim == 2 and self._classes_per_output is not None:
            return np.asarray(labels == np.array([x[-1] for x in self._classes_per_output]))
        are_scores = labels.dtype.kind == "f" and (labels % 1).any()
        if labels.ndim == 1 and self._classes is not None:
            matches = labels[:, None] == np.asarray(self._classes)
            if not (is_known := matches.any(axis=1)).all():
                if are_scores:
                    return None
                warn(
                    f"{self.name}.predict returns a label that is not in its classes_. For such "
                    "inputs the class with the highest score is explained."
                )
            return np.where(is_known, matches.argmax(axis=1), -1)
        if are_scores:
            return None
        return labels > 0 if labels.ndim == 2 else labels.astype(str)

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        """Work out what a sample of scores means. ``kind`` is the ``output`` keyword."""
        names, width = self.class_names, raw[0].numel()
        if kind is None and width > 1 and (self._objective or "").startswith("binary:"):
            kind = "multilabel"
        kind = kind or self.output_kind
        if kind is None and self._method == "decision_function":
            kind = "logits"
        elif kind is None and self._method in ("predict", "predict_proba") and width > 1:
            is_exclusive = bool(((raw.sum(dim=1) - 1).abs() < 1e-3).all())
            kind = "probabilities" if is_exclusive else "multilabel"
        if names is None or kind == "multilabel":
            return OutputSpace.infer(raw, kind)
        if (
            width == 1
            and len(names) == 2
            and self._method in _SCORE_METHODS
            and kind not in ("regression", "score")
        ):
            return OutputSpace.infer(raw, kind, names[::-1])
        return OutputSpace.infer(raw, kind, names if len(names) == width else None)

    def check_scores(self, raw: Tensor, decisions: np.ndarray | None) -> None:
        """Raise if the scores ``raw`` cannot be those of the classes that ``decide`` gave.

        A threshold or a vote may choose another class than the highest score. But a class's score
        must on average be higher where ``predict`` chooses that class than elsewhere.
        """
        if decisions is None or decisions.dtype.kind != "i":
            return
        if not (is_known := decisions >= 0).any():
            return
        scores, decisions = raw.reshape(len(raw), -1).cpu().numpy()[is_known], decisions[is_known]
        scores = np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores
        agrees = scores.shape[1] == len(self._classes)
        if agrees and self._method == "decision_function":
            scores = scores - scores.mean(axis=1, keepdims=True)
            for i in set(decisions[decisions != scores.argmax(axis=1)]):
                chosen, others = scores[decisions == i, i], scores[decisions != i, i]
                agrees &= not len(others) or chosen.mean() >= others.mean()
        if agrees:
            return
        raise OtherPredictionError(
            f"{self.name}.{self._method} does not give one score for each of the classes that its "
            "predict chooses from. Pass a function that returns a score for each class, or the "
            "method predict."
        )


def _inner_estimators(model: Any) -> Iterator[Any]:
    """Yield the model, and then whatever makes its predictions inside a pipeline or a search."""
    while model is not None:
        yield model
        if _is_a(model, "sklearn", "Pipeline"):
            model = model.steps[-1][1]
        elif _is_a(model, "sklearn", "FrozenEstimator"):
            model = model.estimator
        else:
            names = ("best_estimator_", "final_estimator_", "estimator_")
            model = next(
                (vars(model)[x] for x in names if x in getattr(model, "__dict__", ())), None
            )


def _implied_classes(estimators: list[Any]) -> Any:
    """Return the labels of an outlier detector or a clusterer, which have no ``classes_``."""
    for model in estimators:
        if _is_a(model, "sklearn", "OutlierMixin"):
            return np.array([-1, 1])
        for name in ("subcluster_labels_", "labels_") * _is_a(model, "sklearn", "ClusterMixin"):
            if hasattr(model, name):
                centers = np.arange(len(getattr(model, "cluster_centers_", ())))
                return np.union1d(centers, getattr(model, name))
    return None


def _is_a(model: object, package: str, name: str) -> bool:
    """``isinstance``, without importing the class's package."""
    classes = type(model).__mro__
    return any(x.__name__ == name and x.__module__.partition(".")[0] == package for x in classes)


def _objective(model: Any) -> str | None:
    """Return the objective of a native LightGBM or XGBoost booster, or else ``None``."""
    if _is_a(model, "lightgbm", "Booster"):
        return str(model.dump_model(num_iteration=1).get("objective", "")).partition(" ")[0]
    if _is_a(model, "xgboost", "Booster"):
        return str(json.loads(model.save_config())["learner"]["objective"]["name"])
    return None


def _dense(returned: Any) -> np.ndarray:
    return np.asarray(returned.toarray() if hasattr(returned, "toarray") else returned)


def _votes(margins: np.ndarray, n_classes: int) -> np.ndarray:
    """Turn one-versus-one margins into each class's wins, with its summed margins to break ties."""
    identity = np.eye(n_classes)
    first, second = identity[np.array(list(combinations(range(n_classes), 2))).T]
    wins, totals = (margins >= 0) @ first + (margins < 0) @ second, margins @ (first - second)
    return np.asarray(wins + totals / (3 * (np.abs(totals) + 1)))
