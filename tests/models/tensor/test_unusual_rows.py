import warnings

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from captum_amortized import AIM, Distilled, FastAblation, FastSHAP, refine_corpus
from tests.helpers import linear, quick_fit, rows

ADDITIVE = [AIM, Distilled, FastAblation, FastSHAP]


def difference(x):
    return 2 * x[:, 0] - x[:, 1]


@pytest.mark.parametrize("method", ADDITIVE)
@pytest.mark.parametrize(("model", "output"), [(linear, None), (difference, "regression")])
def test_a_feature_that_equals_its_baseline_scores_zero(method, model, output):
    explainer = quick_fit(method(model, output=output), rows(60), baselines=0.5)
    x = torch.tensor([[1, 0.5, 0.5, 0.5, 0.5], [0.5, -2, 0.5, 1, 3], [0.5] * 5])
    routes = [
        explainer.attribute(x),
        explainer.attribute(x, refine=8),
        torch.tensor([y.scores for y in explainer.explain(x)]),
        torch.tensor([y.scores for y in refine_corpus(explainer, x, 20)]),
    ]
    for scores in routes:
        assert not scores[x == 0.5].any()
        assert scores[[0, 1], [0, 1]].all()  # Exact answers give 0 to features that it ignores too.


def test_shapley_values_still_add_up_beside_features_at_their_baselines():
    explainer = quick_fit(FastSHAP(difference, output="regression"), rows(60, 4))
    found = explainer.attribute(torch.tensor([[1.0, 0, 0, 0]]))
    assert found.tolist() == [[pytest.approx(2), 0, 0, 0]]


def test_only_a_group_that_is_wholly_at_its_baseline_scores_zero():
    patches = torch.arange(2).repeat_interleave(2).view(1, 1, 1, 4)
    explainer = FastAblation(lambda x: x.mean(dim=(2, 3)))
    quick_fit(explainer, rows(40, 2, 4, 4), feature_mask=patches)
    image = torch.zeros(1, 2, 4, 4)
    image[0, 1, 2, 3] = 1
    assert [x == 0 for x in explainer.explain(image)[0].scores] == [True, False]


@pytest.mark.parametrize("method", ADDITIVE)
def test_a_value_far_outside_the_fit_is_named_and_gives_finite_scores(method):
    explainer = method(difference, output="regression")
    quick_fit(explainer, rows(60, 4), feature_names=list("abcd"))
    for name, row in [("d", [1, 1, 1, 1e4]), ("d", [1, 1, 1, -1e30]), ("a", [1e30, 1, 1, 1])]:
        for refine in (0, 4):
            with pytest.warns(UserWarning, match=f"Values of '{name}' lie far outside"):
                assert explainer.attribute(torch.tensor([row]), refine=refine).isfinite().all()


def test_outliers_that_the_fit_saw_cause_no_warning():
    x = rows(2000, 4)
    x[0, 3] = 1e4
    explainer = quick_fit(FastSHAP(difference), x, epochs=1, max_queries=12000)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert explainer.attribute(x).isfinite().all()


@pytest.fixture(scope="module")
def explainer():
    return quick_fit(FastAblation(linear), rows(40))


@pytest.mark.parametrize("bad", [torch.full((5,), torch.nan), torch.zeros(4), "five", None])
def test_an_error_in_a_stream_gives_the_row_in_the_whole_stream(explainer, bad):
    stream = iter([*rows(6), bad, *rows(3)])
    with pytest.raises((TypeError, ValueError), match="row 6") as raised:
        list(explainer.iter_explain(stream, chunk_size=4))
    assert str(raised.value).count("row ") == 1


@pytest.mark.parametrize("container", [TensorDataset, lambda x: DataLoader(x, batch_size=4)])
def test_an_error_in_a_data_set_gives_the_row_in_the_whole_set(explainer, container):
    x = rows(10)
    x[6, 1] = torch.inf
    with pytest.raises(ValueError, match=r"infinite values in inputs\. See row 6 "):
        list(explainer.iter_explain(container(x), chunk_size=4))
