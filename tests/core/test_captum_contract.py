import numpy as np
import pytest
import torch
from captum.attr import Attribution, FeatureAblation, Mean, NoiseTunnel, Summarizer
from captum.metrics import infidelity, sensitivity_max
from torch import nn
from torch.testing import assert_close

from captum_amortized import AIM, Distilled, FastAblation, FastSHAP, NotFittedError
from tests.helpers import METHODS, WEIGHTS, context_of, linear, quick_fit, rows

X = rows(4, seed=1)


def fit_regression(model, inputs, **options):
    explainer = FastSHAP(model, output="regression")
    return quick_fit(explainer, inputs, epochs=40, max_queries=None, **options)


def assert_like_ablation(explainer, inputs, **arguments):
    """For an additive model, Shapley values and ablations are the same thing."""
    expected = FeatureAblation(explainer.forward_func).attribute(inputs, **arguments)
    assert_close(explainer.attribute(inputs, **arguments), expected, atol=0.15, rtol=0.05)


@pytest.fixture(scope="module")
def regression():
    return fit_regression(linear, rows(500))


@pytest.mark.parametrize(
    "target",
    [1, -1, torch.tensor(2), torch.tensor([1]), [0, 2, 1, 0], torch.tensor([2, 0, 0, 1]), (1,)],
    ids=str,
)
def test_targets_mean_what_they_mean_to_captum(regression, target):
    assert_like_ablation(regression, X, target=target)


def test_tuple_targets_index_several_dimensions():
    def grid(x):
        return torch.stack([linear(x), -2 * linear(x)], dim=1)

    explainer = quick_fit(FastSHAP(grid), rows(500), epochs=40, max_queries=None)
    assert_like_ablation(explainer, X, target=(1, 2))
    assert_like_ablation(explainer, X, target=[(0, 0), (1, 1), (0, 2), (1, 0)])


def test_no_target_means_the_predicted_class(table_explainer):
    x = rows(20, seed=2)
    predicted = linear(x).argmax(dim=1)
    assert len(predicted.unique()) == 3
    assert torch.equal(table_explainer.attribute(x), table_explainer.attribute(x, target=predicted))
    assert torch.equal(
        table_explainer.attribute(x, target=predicted.numpy()),
        table_explainer.attribute(x, target=[np.int64(c) for c in predicted]),
    )


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        (3, ValueError, r"target=3 does not index one output of shape \(3,\)"),
        (-4, ValueError, "does not index"),
        ((1, 2), ValueError, "does not index"),
        ([0, 1], ValueError, "2 entries for 4 examples"),
        (torch.zeros(4, 1, dtype=torch.long), ValueError, "one dimension"),
        (torch.zeros(4), TypeError, "must be an integer"),
        (True, TypeError, "must be an integer"),
        ("cat", ValueError, "not among the labels"),
    ],
)
def test_impossible_targets(table_explainer, target, error, message):
    with pytest.raises(error, match=message):
        table_explainer.attribute(X, target=target)


def test_tuples_groups_baselines_and_arguments_together():
    def model(left, right, scale, shift):
        return scale * (left @ WEIGHTS[:3] + right.flatten(1)[:, 2:] @ WEIGHTS[3:]) + shift

    arguments = {
        "baselines": (0.5, torch.ones(1, 2, 2)),
        "feature_mask": (torch.tensor([[7, 3, 3]]), torch.tensor([[[9, 9], [9, 7]]])),
    }
    inputs = (rows(500, 3), rows(500, 2, 2, seed=1))
    explainer = fit_regression(
        model, inputs, additional_forward_args=(2.0, rows(500, 1, seed=2)), **arguments
    )
    new = (rows(4, 3, seed=3), rows(4, 2, 2, seed=4))
    extra = {"target": 2, "additional_forward_args": (2.0, rows(4, 1, seed=5))}
    assert_like_ablation(explainer, new, **arguments, **extra)
    assert_close(explainer.attribute(new, **extra), explainer.attribute(new, **arguments, **extra))


def test_baselines_and_groups_unlike_the_fits_are_refused(table_explainer):
    same = {"baselines": torch.zeros(4, 5), "feature_mask": 10 * torch.arange(5)}
    assert torch.equal(table_explainer.attribute(X, **same), table_explainer.attribute(X))
    with pytest.raises(ValueError, match="learned the baselines"):
        table_explainer.attribute(X, baselines=1.0)
    with pytest.raises(ValueError, match="learned the feature_mask"):
        table_explainer.attribute(X, feature_mask=torch.tensor([[0, 0, 1, 1, 2]]))


def test_baselines_and_groups_may_differ_by_row():
    def masks(n):
        return torch.tensor([[0, 0, 1, 2, 3], [0, 1, 2, 2, 2]]).repeat(n // 2, 1)

    x = rows(500)
    explainer = fit_regression(linear, x, baselines=x / 2, feature_mask=masks(500))
    assert_like_ablation(explainer, X, baselines=X / 2, feature_mask=masks(4), target=0)
    with pytest.raises(ValueError, match="each example had its own baselines"):
        explainer.attribute(X, target=0, feature_mask=masks(4))


@pytest.mark.parametrize("method", METHODS)
def test_the_class_contract(method):
    explainer = method(linear)
    assert isinstance(explainer, Attribution)
    assert not isinstance(explainer, nn.Module)
    assert explainer.forward_func is linear
    assert explainer.get_name() == method.__name__
    assert explainer.multiplies_by_inputs is (method in (AIM, Distilled, FastAblation, FastSHAP))
    assert explainer.has_convergence_delta() is False
    with pytest.raises(NotImplementedError):
        explainer.attribute_future(X)
    with pytest.raises(NotFittedError, match="Call fit"):
        NoiseTunnel(explainer).attribute(X)


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("n_steps", "max_queries"),
        ("return_convergence_delta", "explainer.report"),
        ("targets", "Did you mean 'target'"),
        ("baseline", "Did you mean 'baselines'"),
    ],
)
def test_other_keywords_get_advice(table_explainer, keyword, advice):
    table_explainer.attribute(X, perturbations_per_eval=8, show_progress=True)
    with pytest.raises(TypeError, match=advice):
        table_explainer.attribute(X, **{keyword: 1})


def test_noise_tunnel_averages_out_the_noise(regression):
    smooth = NoiseTunnel(regression).attribute(
        X,
        nt_samples=300,
        nt_samples_batch_size=128,
        stdevs=0.2,
        target=[0, 1, 2, 0],
        baselines=None,
    )
    assert_close(smooth, X * WEIGHTS.T[[0, 1, 2, 0]], atol=0.2, rtol=0.05)


def test_captums_infidelity_prefers_our_scores_to_shuffled_ones(regression):
    def remove_some(x):
        removed = (torch.rand_like(x) < 0.5).float()
        return removed, x * (1 - removed)

    scores = regression.attribute(X, target=0)
    ours, shuffled = (
        infidelity(linear, remove_some, X, s, target=0) for s in (scores, scores.flip(1))
    )
    assert ours.max() < 0.02 < shuffled.mean()


def test_sensitivity_max_and_summarizer_on_channels_last_images():
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    patches = torch.arange(4).view(2, 2).repeat_interleave(4, 0).repeat_interleave(4, 1)
    images = rows(60, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    explainer = quick_fit(FastSHAP(net), images, feature_mask=patches)
    per_row = patches.expand(3, 1, 8, 8)
    change = sensitivity_max(explainer.attribute, images[:3], feature_mask=per_row, target=1)
    assert ((change > 0) & (change < 0.5)).all()
    summary = Summarizer([Mean()])
    summary.update(explainer.attribute(images[:3]))
    assert summary.summary["mean"].shape == (3, 3, 8, 8)


@pytest.fixture
def text_batch(text_explainer):
    return text_explainer.forward_func.encode(
        ["the film was lovely", "an overlong awful story plot"]
    )


def test_noise_on_token_ids_names_the_route_that_works(text_explainer, text_batch):
    arguments = {"target": 1, **context_of(text_batch)}
    with pytest.raises(TypeError, match=r"classifier\.embed"):
        NoiseTunnel(text_explainer).attribute(text_batch.input_ids, **arguments)
    with pytest.raises(TypeError, match=r"classifier\.embed"):
        sensitivity_max(text_explainer.attribute, text_batch.input_ids, **arguments)


def test_noise_on_plain_ids_is_refused():
    ids = torch.randint(1, 5, (40, 5))
    explainer = quick_fit(FastSHAP(lambda x: linear(x.float())), ids, baselines=0)
    with pytest.raises(TypeError, match="never rounded"):
        NoiseTunnel(explainer).attribute(ids[:2])


def test_noise_tunnel_on_text_goes_through_the_embeddings(text_explainer, text_batch):
    embeddings = text_explainer.forward_func.embed(text_batch.input_ids)
    arguments = {
        "target": 1,
        "feature_mask": text_batch.feature_mask,
        "additional_forward_args": text_batch.additional_forward_args,
    }
    plain = text_explainer.attribute(text_batch.input_ids, **arguments)
    smooth = NoiseTunnel(text_explainer).attribute(
        embeddings, nt_samples=20, stdevs=0.005, **arguments
    )
    assert smooth.shape == embeddings.shape
    assert 0 < (smooth[..., 0] - plain).abs().max() < 0.3 * plain.abs().max()
    assert (sensitivity_max(text_explainer.attribute, embeddings, **arguments) > 0).all()


def test_sensitivity_max_with_a_token_perturbation_and_a_mask_per_row(text_explainer, text_batch):
    vocabulary = text_explainer.forward_func.tokenizer.get_vocab()

    def swap(ids):
        return ids.masked_fill(ids == vocabulary["lovely"], vocabulary["##long"])

    change = sensitivity_max(
        text_explainer.attribute, text_batch.input_ids, swap, target=1, **context_of(text_batch)
    )
    assert change[0] > 0.5
    assert change[1] == pytest.approx(0, abs=1e-4)


def test_infidelity_on_token_ids(text_explainer, text_batch):
    def delete_some(ids, baselines):
        removed = (torch.rand(ids.shape) < 0.5) & (ids != baselines)
        return removed.float(), torch.where(removed, baselines, ids)

    scores = text_explainer.attribute(text_batch.input_ids, target=1, **context_of(text_batch))
    arguments = (text_batch.baselines, text_batch.additional_forward_args, 1, 50)
    ours, shifted = (
        infidelity(
            text_explainer.forward_func,
            delete_some,
            text_batch.input_ids,
            s,
            *arguments,
            normalize=True,
        )
        for s in (scores, scores.roll(-1, 1))
    )
    assert (ours < shifted / 5).all()
