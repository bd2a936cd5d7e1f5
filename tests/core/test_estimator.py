from types import SimpleNamespace

import lightgbm
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import make_classification
from sklearn.ensemble import IsolationForest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import make_scorer
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, OneClassSVM

from captum_amortized import FastAblation, compare, summarize
from captum_amortized.core.estimator import Estimator
from tests.helpers import labelled_texts, quick_fit

NAMES = np.array(["ash", "birch", "cedar", "deal"])


def data(n_classes):
    shape = {"n_features": 5, "n_informative": 4, "n_redundant": 0, "flip_y": 0.2}
    x, y = make_classification(120, n_classes=n_classes, random_state=0, **shape)
    return x, NAMES[y]


def ovo():
    return SVC(decision_function_shape="ovo")


def strict():
    return FixedThresholdClassifier(LogisticRegression(), threshold=0.8)


def tuned():
    """A threshold at which about a fifth of the rows are birches."""
    scorer = make_scorer(lambda _, found, **__: -abs(np.mean(found == "birch") - 0.2))
    return TunedThresholdClassifierCV(SVC(), scoring=scorer, cv=2, thresholds=10)


CASES = {
    "ovo of 3": (ovo, 3),
    "ovo of 4": (ovo, 4),
    "ovo in a search": (lambda: GridSearchCV(ovo(), {"C": [1]}, cv=2), 3),
    "ovo in one-versus-rest": (lambda: OneVsRestClassifier(ovo()), 3),
    "platt": (lambda: SVC(probability=True, random_state=0), 3),
    "fixed threshold": (strict, 2),
    "tuned threshold": (tuned, 2),
    "isolation forest": (lambda: IsolationForest(n_estimators=5, random_state=0), 2),
    "one-class svm": (OneClassSVM, 2),
    "k-means": (lambda: KMeans(3, random_state=0), 2),
    "mixture": (lambda: GaussianMixture(3, random_state=0), 2),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_explained_label_is_that_of_predict(name, in_pipeline, tmp_path):
    make, n_classes = CASES[name]
    x, y = data(n_classes)
    model = (make_pipeline(StandardScaler(), make()) if in_pipeline else make()).fit(x, y)
    quick_fit(FastAblation(model), x, epochs=1).save_pretrained(tmp_path)
    found = FastAblation.from_pretrained(tmp_path, model).explain(x)
    expected = list(map(str, model.predict(x)))
    assert [one.label for one in found] == [one.predicted_label for one in found] == expected


def test_one_versus_one_margins_become_the_scores_of_one_versus_rest():
    x, y = data(4)
    estimator = Estimator(ovo().fit(x, y))
    expected = SVC().fit(x, y).decision_function(x)
    np.testing.assert_allclose(estimator.to_scores(estimator(x)), expected)


def test_a_threshold_decides_the_class_on_every_route_and_keeps_the_probabilities():
    x, y = data(2)
    model = strict().fit(x, y)
    classes, probabilities = (model.predict(x) == "birch").astype(int), model.predict_proba(x)
    assert (classes != probabilities.argmax(axis=1)).sum() > 10
    explainer = quick_fit(FastAblation(model), x)
    table, found = explainer.forward_func, explainer.explain(x)
    assert [one.probability for one in found] == pytest.approx(
        probabilities[range(120), classes], abs=1e-5
    )
    expected = explainer.attribute(table.encode(x), target=classes)
    np.testing.assert_allclose(explainer.attribute(table.encode(x)), expected)
    np.testing.assert_allclose([one.scores for one in found], expected)
    compared = compare(table, x, [explainer], show_progress=False).explanations("FastAblation")
    assert [one.label for one in compared] == list(model.predict(x))
    refined = explainer.explain(x, "ash", refine=2)
    assert [one.predicted_label for one in refined] == list(model.predict(x))


@pytest.mark.parametrize("make", [RidgeClassifier, lambda: OneVsRestClassifier(SVC())])
def test_a_multilabel_decision_function_gives_independent_labels(make):
    x = data(2)[0]
    model = make().fit(x, (x[:, :3] > 0).astype(int))
    found = quick_fit(FastAblation(model), x).explain(x)
    assert np.array_equal(np.array([one.probabilities for one in found]) > 0.5, model.predict(x))


class Unlisted:
    """A classifier without ``classes_``, whose labels start at 1."""

    def __init__(self, model):
        self.predict_proba, self._model = model.predict_proba, model

    def predict(self, x):
        return 1 + self._model.predict_proba(x).argmax(axis=1)


def test_a_model_without_classes_gets_their_names_from_predict():
    x, y = data(3)
    model = Unlisted(LogisticRegression().fit(x, y))
    found = quick_fit(FastAblation(model), x).explain(x)
    assert [one.label for one in found] == list(map(str, model.predict(x)))


@pytest.mark.parametrize("n_classes", [3, 4])
def test_scores_that_are_not_those_of_the_classes_are_refused(n_classes):
    x, y = data(n_classes)
    inner = ovo().fit(x, y)
    names = ("classes_", "predict", "decision_function")
    hidden = SimpleNamespace(**{name: getattr(inner, name) for name in names})
    with pytest.raises(ValueError, match="decision_function does not give one score for each"):
        quick_fit(FastAblation(hidden), x)


def test_a_text_pipeline_follows_its_threshold():
    texts, labels = labelled_texts(60)
    classifier = FixedThresholdClassifier(LogisticRegression(C=0.1), threshold=0.6)
    model = make_pipeline(CountVectorizer(), classifier).fit(texts, labels)
    expected = model.predict(texts)
    assert (expected != model.classes_[model.predict_proba(texts).argmax(axis=1)]).any()
    found = quick_fit(FastAblation(model), texts, epochs=1).explain(texts)
    assert [one.label for one in found] == list(map(str, expected))


@pytest.mark.parametrize(
    ("objective", "n_classes"), [("multiclass", 3), ("multiclassova", 3), ("binary", 2)]
)
def test_a_lightgbm_booster_gives_its_own_probabilities(objective, n_classes):
    x, y = data(n_classes)
    options = {"objective": objective, "verbose": -1, "num_threads": 1}
    options |= {"num_class": 3} if n_classes == 3 else {}
    booster = lightgbm.train(options, lightgbm.Dataset(x, np.searchsorted(NAMES, y)), 5)
    found = quick_fit(FastAblation(booster), x).explain(x)
    expected = booster.predict(x).reshape(len(x), -1)
    np.testing.assert_allclose([one.probabilities for one in found], expected, atol=1e-5)


def test_a_lightgbm_regression_between_0_and_1_stays_a_regression():
    x, y = data(2)
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(x, y == "ash"), 5)
    found = quick_fit(FastAblation(booster), x).explain(x)
    assert [one.value for one in found] == pytest.approx(booster.predict(x))


def test_a_text_pipeline_names_a_bad_row_by_its_place_in_the_whole_stream():
    texts, labels = labelled_texts(40)
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, labels)
    explainer = quick_fit(FastAblation(model), texts, epochs=1)
    with pytest.raises(TypeError, match="got None. See row 6 of the inputs"):
        list(explainer.iter_explain(iter([*texts[:6], None]), chunk_size=4))


def test_a_summary_counts_mistakes_by_the_threshold():
    x, y = data(2)
    model = strict().fit(x, y)
    found = quick_fit(FastAblation(model), x, epochs=1).explain(x)
    indices = (model.predict(x) == "birch").astype(int).tolist()
    assert not summarize(found, indices).mistakes


class OwnEstimator:
    classes_ = np.array([0, 1])

    def __init__(self, predict):
        self.predict = predict

    def predict_proba(self, x):
        second = 1 / (1 + np.exp(-x[:, 0]))
        return np.stack([1 - second, second], axis=1)


def explained_classes(predict, x):
    explainer = quick_fit(FastAblation(OwnEstimator(predict)), x, epochs=1)
    return [int(one.label) for one in explainer.explain(x)]


@pytest.mark.parametrize(
    "predict", [lambda x: 1 / (1 + np.exp(-x[:, 0])), lambda x, threshold: x[:, 0] > threshold]
)
def test_a_predict_that_gives_no_labels_leaves_the_class_to_the_scores(predict):
    x, _ = data(2)
    assert explained_classes(predict, x) == (x[:, 0] > 0).tolist()


def test_a_label_outside_the_classes_warns_and_the_others_are_followed():
    x, _ = data(2)
    with pytest.warns(UserWarning, match="label that is not in its classes_"):
        found = explained_classes(lambda x: np.where(x[:, 1] > 0, -1, x[:, 0] > 1), x)
    assert found == np.where(x[:, 1] > 0, x[:, 0] > 0, x[:, 0] > 1).tolist()
