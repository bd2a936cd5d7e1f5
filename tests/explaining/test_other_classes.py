"""Classes that the model does not predict: contrasts, reports, and a start from other classes."""

import pandas as pd
import pytest
import torch

from captum_amortized import L2X, FastAblation, FastSHAP, TextFunction, explain
from tests.helpers import correlation, quick_fit, rows

SLOPES = torch.tensor([[2.0, 0, -1], [0, 2, 1], [-1, 1, 0], [1, -2, 0], [0, 0, 2]])


def model(x):
    return x @ SLOPES


def scores(explanations):
    return torch.tensor([x.scores for x in explanations])


@pytest.fixture(scope="module", params=[FastAblation, FastSHAP])
def explainer(request):
    return quick_fit(request.param(model), rows(600), epochs=30, max_queries=8000)


def test_a_contrast_is_the_difference_of_two_logits(explainer):
    x = rows(40, seed=1) / 2
    found = explainer.explain(x, target=0, against=1)
    exact = x * (SLOPES[:, 0] - SLOPES[:, 1])
    assert correlation(scores(found), exact) > 0.9
    assert float(scores(found).norm() / exact.norm()) == pytest.approx(1, abs=0.25)
    assert (found[0].against, found[0].confidence) == ("1", None)
    assert found[0].probability == pytest.approx(float(model(x).softmax(dim=1)[0, 0]))


@pytest.mark.parametrize("queries", [0, 64])
def test_each_input_may_have_its_own_rival(queries):
    x, rivals = rows(4, seed=1), [1, 2, 0, 1]
    found = explain(model, x, target=0, against=rivals, queries=queries, output="logits")
    assert torch.allclose(scores(found), x * (SLOPES[:, :1] - SLOPES[:, rivals]).T, atol=1e-4)


def test_queries_make_a_fitted_contrast_exact(explainer):
    x = rows(3, seed=1)
    found = explainer.explain(x, target=2, against=0, refine=31, verify=True)
    assert torch.allclose(scores(found), x * (SLOPES[:, 2] - SLOPES[:, 0]), atol=1e-3)
    assert found[0].check.before == pytest.approx(float(model(x)[0, [0, 2]].softmax(dim=0)[1]))


def test_a_contrast_that_means_nothing_is_refused(explainer):
    with pytest.raises(ValueError, match="same class"):
        explainer.explain(rows(2), target="1", against=1)
    with pytest.raises(ValueError, match="against has 1 entries"):
        explainer.explain(rows(2), against=[1])
    with pytest.raises(ValueError, match="competing classes"):
        explain(model, rows(2), 0, against=1, output="multilabel")
    with pytest.raises(ValueError, match="signed scores"):
        quick_fit(L2X(model), rows(50)).explain(rows(2), against=1)


def test_the_report_measures_the_runner_up_and_any_target(explainer):
    assert min(explainer.report.correlation, explainer.report.runner_up_correlation) > 0.6
    assert "runner-up" in repr(explainer.report)
    x = rows(30, seed=1)
    report, found = explainer.evaluate(x, target=2), explainer.attribute(x, target=2)
    without = x.scatter(1, found.argmax(dim=1, keepdim=True), 0)
    drops = (model(x).softmax(dim=1) - model(without).softmax(dim=1))[:, 2]
    assert report.comprehensiveness == pytest.approx(float(drops.mean()), abs=1e-5)
    assert list(report.per_class) == ["2"]


def counter(names):
    """A classifier that counts each class's name."""

    def call(texts):
        counts = torch.tensor([[3.0 * text.split().count(x) for x in names] for text in texts])
        return counts.softmax(dim=1)

    return TextFunction(call, class_names=list(names))


@pytest.mark.parametrize("method", [FastAblation, FastSHAP])
@pytest.mark.parametrize("names", ["cab", "cdab", "cb"])
def test_init_from_follows_the_classes_by_name(method, names):
    words = [*"abcd", "x", "y", "z"]
    texts = [" ".join(words[i] for i in row) for row in torch.randint(7, (300, 5)).tolist()]
    first = quick_fit(method(counter("abc")), texts, epochs=30, max_queries=3000)
    second = method(counter(names))
    quick_fit(second, texts, init_from=first, epochs=1, learning_rate=1e-7)
    for name in "bc":
        assert second.explain(["x b c y"], target=name)[0].top(1)[0][0] == name


def test_init_from_refuses_another_method_whatever_the_classes(explainer):
    with pytest.raises(ValueError, match="weights do not fit"):
        quick_fit(L2X(lambda x: model(x)[:, :2]), rows(60), init_from=explainer)


def test_a_column_of_a_frame_names_the_classes(explainer):
    found = explainer.explain(rows(3), target=pd.Series([2, 0, 1], index=[7, 8, 9]))
    assert [x.target for x in found] == [2, 0, 1]
