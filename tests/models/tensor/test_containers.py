"""Every container of tensors gives the same fit and explanations as a plain tensor."""

import datasets
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from captum_amortized import FastSHAP
from tests.helpers import WEIGHTS, linear, quick_fit, rows

X, LABELS = rows(60), torch.arange(60) % 3


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, LABELS, strict=True)


def scores_of(explanations):
    return torch.tensor([score for explanation in explanations for score in explanation.scores])


@pytest.mark.parametrize(
    "make",
    [
        lambda: (X,),
        lambda: X.double().numpy(),
        lambda: X.tolist(),
        lambda: list(X),
        lambda: iter(X),
        lambda: pd.DataFrame(X.numpy()),
        lambda: TensorDataset(X),
        lambda: TensorDataset(X, LABELS),
        lambda: DataLoader(TensorDataset(X, LABELS), batch_size=7),
        lambda: DataLoader(X, batch_size=7),
        Stream,
        lambda: DataLoader(Stream(), batch_size=7),
        lambda: datasets.Dataset.from_dict({"x": X.tolist()})["x"],
    ],
)
def test_tensor_containers(make):
    expected = scores_of(quick_fit(FastSHAP(linear), X).explain(X))
    found = scores_of(quick_fit(FastSHAP(linear), make()).explain(make()))
    assert torch.allclose(found, expected, atol=1e-4)


def test_a_loaders_sampler_limits_the_fit():
    loader = DataLoader(TensorDataset(X), 8, sampler=SubsetRandomSampler(range(10, 50)))
    expected = quick_fit(FastSHAP(linear), X[10:50])
    found = quick_fit(FastSHAP(linear), loader)
    assert found.report.n_inputs == 40
    assert torch.equal(found.attribute(X), expected.attribute(X))


def test_a_data_set_of_several_inputs_and_a_label():
    explainer = quick_fit(FastSHAP(lambda a, b: linear(a - b)), TensorDataset(X, X.flip(0), LABELS))
    assert [tuple(s.shape) for s in explainer.attribute((X[:2], X[2:4]))] == [(2, 5), (2, 5)]


def test_a_frame_names_its_features_and_keeps_their_order():
    frame = pd.DataFrame(X.numpy(), columns=list("abcde"))
    explainer = quick_fit(FastSHAP(linear), frame)
    assert explainer.explain(frame[:1])[0].features == tuple("abcde")
    with pytest.raises(ValueError, match="fitted on the columns"):
        explainer.explain(frame[list("bacde")])
    with pytest.raises(TypeError, match="numbers only"):
        quick_fit(FastSHAP(linear), frame.assign(a="word"))


def test_a_function_of_doubles():
    explainer = quick_fit(FastSHAP(lambda x: x @ WEIGHTS.double()), rows(60).double())
    assert explainer.attribute(rows(2).double()).dtype == torch.float64


def test_explaining_a_loader_leaves_the_random_state(table_explainer):
    loader, before = DataLoader(rows(20), batch_size=8, shuffle=True), torch.get_rng_state()
    assert len(table_explainer.explain(loader)) == 20
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match="one row per input"):
        table_explainer.explain(loader, additional_forward_args=torch.ones(20))


def test_an_iterable_without_a_length(table_explainer):
    class Rows:
        def __iter__(self):
            return iter(rows(3))

    assert list(table_explainer.iter_explain(Rows())) == table_explainer.explain(rows(3))
