import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captum_amortized import AIM, L2X, FastSHAP
from tests.helpers import METHODS, Counting, correlation, count_examples, linear, quick_fit, rows


def exact_shapley(game, x):
    """By the definition: each feature's weighted marginal contribution to every coalition."""
    d = x.shape[1]
    values = torch.zeros_like(x)
    for bits in itertools.product((0.0, 1.0), repeat=d):
        size, mask = int(sum(bits)), torch.tensor(bits)
        for i in (i for i in range(d) if not bits[i]):
            weight = math.factorial(size) * math.factorial(d - size - 1) / math.factorial(d)
            values[:, i] += weight * (game(x * (mask + torch.eye(d)[i])) - game(x * mask))
    return values


def test_fastshap_approaches_exact_shapley_values():
    def game(x):
        return x[:, 0] * x[:, 1] + 2 * x[:, 2].relu() + (x[:, 3] + x[:, 4]).tanh() - x[:, 5]

    explainer = FastSHAP(game, output="regression").fit(rows(400, 8), show_progress=False)
    x = rows(50, 8, seed=1)
    found, exact = explainer.attribute(x), exact_shapley(game, x)
    assert correlation(found, exact) > 0.98
    assert (found - exact).square().mean().sqrt() < 0.2 * exact.std()


def test_aim_recovers_a_linear_classifier_for_all_classes_at_once():
    weights = torch.tensor([1.0, -2.0, 0.0, 0.5, 1.5])
    explainer = AIM(lambda x: torch.stack([torch.zeros(len(x)), x @ weights + 1], dim=1))
    explainer.fit(rows(500), epochs=30, show_progress=False)
    x = rows(50, seed=1)
    assert (explainer.attribute(x, target=1) - x * weights).abs().mean() < 0.15
    assert_close(explainer.attribute(x, target=0), -explainer.attribute(x, target=1))


def with_fixed_networks(explainer, /, **networks):
    """The explainer with constant networks, so that its loss can be worked out by hand."""
    quick_fit(explainer, rows(30, 2), epochs=1)
    for name, value in networks.items():
        explainer.networks[name].forward = lambda *_, value=value: torch.tensor([value])
    return explainer.recipe().phases[0].loss


def two_features():
    """One example with masks (1, 0) and (0, 1); class 1's log-odds are 3, 1, 2 and empty 0.5."""
    return SimpleNamespace(
        valid=torch.tensor([[True, True]]),
        outputs=torch.tensor([[0.0, 3.0]]),
        empty_outputs=torch.tensor([[0.0, 0.5]]),
        masks=torch.tensor([[[True, False], [False, True]]]),
        masked_outputs=torch.tensor([[[0.0, 1.0], [0.0, 2.0]]]),
    )


def test_fastshaps_loss():
    loss = with_fixed_networks(FastSHAP(lambda x: 3 * x), explainer=[[0.0, 1.0], [0.0, 0.5]])
    # Normalised from a sum of 1.5 to 2.5, the values are 1.5 and 1. The gains are 0.5 and 1.5.
    assert loss(two_features()).item() == pytest.approx((1**2 + 0.5**2) / 2 + 0.1 * 1**2)


def test_aims_loss_is_equation_5():
    explainer = AIM(lambda x: 3 * x, alpha=2, beta=0.1, hard_labels=True, intercept=False)
    loss = with_fixed_networks(
        explainer,
        explainer=[[3.0, 4.0], [1.0, 0.0]],
        selector=[[0.3], [-1.0]],
        approximator=[0.0, 2.0],
    )
    imitation = (math.log(1 + math.exp(-1)) + math.log(1 + math.exp(1))) / 2
    information = math.log(1 + math.exp(-2))
    assert loss(two_features()).item() == pytest.approx(imitation + 2 * information + 0.1 * (5 + 1))


def test_l2xs_loss_is_the_cross_entropy_from_the_model():
    loss = with_fixed_networks(
        L2X(lambda x: 3 * x, k=1, debias=None), explainer=[[0.0], [1.0]], approximator=[1.0, 0.0]
    )
    p = 1 / (1 + math.exp(-3))
    expected = p * math.log(1 + math.e) + (1 - p) * math.log(1 + 1 / math.e)
    assert loss(two_features()).item() == pytest.approx(expected)


def test_aim_queries_the_masks_that_its_selector_prefers():
    explainer = quick_fit(AIM(linear, random_share=0), rows(30), epochs=1)
    logits = torch.tensor([20.0, -20.0, 0.0, 20.0, -20.0])
    explainer.networks["selector"].forward = lambda _: logits[None, :, None]
    batch = type("OneExample", (list,), {"valid": torch.ones(1, 5, dtype=torch.bool)})([None])
    shares = explainer.recipe().queries.draw(batch, 2000)[0].float().mean(dim=0)
    assert shares.tolist() == pytest.approx([1, 0, 0.5, 1, 0], abs=0.04)


def test_selection_scores_are_positive_even_from_negative_logits():
    explainer = quick_fit(L2X(linear), rows(60))
    explainer.networks["explainer"].head.bias.data -= 100
    scores = explainer.attribute(rows(4))
    assert (scores > 0).all()
    assert_close(scores.sum(dim=1), torch.ones(4))


@pytest.mark.parametrize("method", METHODS)
def test_an_explanation_costs_one_prediction(method, cue_model, cue_texts):
    explainer = quick_fit(method(cue_model[0], tokenizer=cue_model[1]), cue_texts)
    sizes = count_examples(cue_model[0])
    explainer.explain(cue_texts[:50])
    assert sum(sizes) == 50

    model = Counting(linear)
    explainer = quick_fit(method(model), rows(60))
    model.examples = 0
    explainer.attribute(rows(50))
    assert model.examples == 50


def test_aim_on_embeddings_needs_no_model_call_for_a_given_target(cue_model, cue_texts):
    explainer = quick_fit(
        AIM(cue_model[0], tokenizer=cue_model[1], backbone="embeddings"), cue_texts
    )
    sizes = count_examples(cue_model[0])
    [explanation] = explainer.explain(["a lovely film"], target="good")
    assert sizes == []
    assert (explanation.target, explanation.label) == (1, "good")
    assert (
        explanation.probability is explanation.predicted_label is explanation.probabilities is None
    )


def brightest_half(x):
    halves = x.flatten(1).relu().square().chunk(2, dim=1)
    return 8 * torch.stack([half.mean(dim=1) for half in halves], dim=1)


def spotted(shape):
    """Faint noise, with one strong element in each example."""
    x = 0.1 * rows(400, *shape)
    spots = torch.randint(math.prod(shape), (400,))
    x.view(400, -1)[torch.arange(400), spots] = math.prod(shape) ** 0.5 / 2
    return x, spots


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(6, 2), (1, 4, 4), (2, 3, 3)], ids=["series", "grey", "colour"])
def test_scratch_networks_find_a_planted_element(method, shape):
    x, spots = spotted(shape)
    explainer = quick_fit(method(brightest_half), x[:350], epochs=25, max_queries=10000)
    found = explainer.attribute(x[350:]).flatten(1).argmax(dim=1)
    assert (found == spots[350:]).float().mean() > 0.8


def test_large_images_are_explained_by_patch():
    net = nn.Sequential(nn.Conv2d(3, 4, 9, 8), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    patches = torch.arange(12).view(3, 4).repeat_interleave(30, 0).repeat_interleave(33, 1)
    explainer = quick_fit(L2X(net, k=3), rows(20, 3, 90, 132), feature_mask=patches, epochs=1)
    scores = explainer.attribute(rows(2, 3, 90, 132, seed=1))
    assert_close(scores[:, 0, ::30, ::33].sum(dim=(1, 2)), torch.ones(2))
    assert torch.equal(scores[:, 0, 0, 0], scores[:, 2, 29, 32])


def test_numeric_and_categorical_columns_in_a_tuple():
    effects = torch.tensor([[0.0, 2.0, -1.0], [1.0, 0.0, -2.0]])

    def model(numbers, categories):
        return numbers[:, 0] + effects[0, categories[:, 0]] + effects[1, categories[:, 1]]

    inputs = (rows(400, 2), torch.randint(3, (400, 2)))
    with pytest.raises(ValueError, match="Integer inputs need explicit baselines"):
        quick_fit(FastSHAP(model), inputs)
    baselines = (0.0, torch.tensor([[0, 1]]))
    explainer = quick_fit(FastSHAP(model), inputs, baselines=baselines, epochs=30, max_queries=None)
    new = (torch.tensor([[1.0, 1.0]]), torch.tensor([[1, 2]]))
    expected = (torch.tensor([[1.0, 0.0]]), torch.tensor([[2.0, -2.0]]))
    assert_close(explainer.attribute(new, target=0), expected, atol=0.15, rtol=0)


@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        (L2X, {"k": 0}, "k must be above 0"),
        (L2X, {"k": 2.0}, "k must be above 0"),
        (L2X, {"temperature": 0}, "temperature must be a number above 0"),
        (AIM, {"random_share": 2}, "at most 1"),
        (AIM, {"alpha": math.nan}, "alpha must be"),
        (FastSHAP, {"output": "probability"}, "output must be one of"),
        (FastSHAP, {"backbone": "hiden"}, "backbone must be one of"),
        (FastSHAP, {"backbone": "hidden"}, "inside of a Hugging Face model"),
    ],
)
def test_bad_keywords(method, keywords, message):
    with pytest.raises(ValueError, match=message):
        method(linear, **keywords)


def test_a_k_that_is_no_choice_or_too_large_is_refused():
    with pytest.raises(ValueError, match="k=5 selects every feature"):
        quick_fit(L2X(linear, k=5), rows(30))
    with pytest.raises(ValueError, match="too much memory.*feature_mask"):
        quick_fit(L2X(brightest_half), rows(8, 1, 100, 100))
