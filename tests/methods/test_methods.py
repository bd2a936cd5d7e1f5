import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captum_amortized import AIM, INVASE, L2X, MEED, REALX, VIBI, CXPlain, Distilled, FastSHAP
from captum_amortized import testing as problems
from tests.helpers import (
    METHODS,
    WEIGHTS,
    Counting,
    correlation,
    count_examples,
    linear,
    quick_fit,
    rows,
)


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


def test_aim_queries_the_masks_that_its_selector_prefers():
    explainer = quick_fit(AIM(linear, random_share=0), rows(30), epochs=1)
    logits = torch.tensor([20.0, -20.0, 0.0, 20.0, -20.0])
    explainer.networks["selector"].forward = lambda _: logits[None, :, None]
    batch = type("OneExample", (list,), {"valid": torch.ones(1, 5, dtype=torch.bool)})([None])
    shares = explainer.recipe().queries.draw(batch, 2000)[0].float().mean(dim=0)
    assert shares.tolist() == pytest.approx([1, 0, 0.5, 1, 0], abs=0.04)


def test_cxplains_interval_spans_the_quantiles_of_its_networks():
    explainer, x = quick_fit(CXPlain(linear, n_models=3), rows(30), epochs=1), rows(1)
    for name, first in zip(explainer.networks, (0.6, 0.2, 0.1), strict=True):
        logits = torch.tensor([first, *[(1 - first) / 4] * 4]).log()
        explainer.networks[name].forward = lambda _, logits=logits: logits[None, :, None]
    ends = explainer.attribute_interval(x, confidence=0.5)
    assert [end[0, 0].item() for end in ends] == pytest.approx([0.15, 0.4])
    [ends] = explainer.explain_interval(x, confidence=1)
    assert [end.scores[0] for end in ends] == pytest.approx([0.1, 0.6])
    assert explainer.attribute(x)[0, 0].item() == pytest.approx(0.3)
    with pytest.raises(ValueError, match="refine reorders"):
        explainer.attribute_interval(x, refine=4)
    with pytest.raises(ValueError, match="needs an ensemble"):
        CXPlain(linear).attribute_interval(x)


def test_cxplain_is_uncertain_where_it_is_wrong(tmp_path):
    quick_fit(CXPlain(linear, n_models=5), rows(100), epochs=15).save_pretrained(tmp_path)
    explainer, x = CXPlain.from_pretrained(tmp_path, linear), rows(200, seed=1)
    logits = linear(torch.cat([x[:, None], x[:, None] * (1 - torch.eye(5))], dim=1))
    losses = -logits.log_softmax(dim=2)[torch.arange(200), :, logits[:, 0].argmax(dim=1)]
    rises = (losses[:, 1:] - losses[:, :1]).clamp(min=1e-12)
    errors = (explainer.attribute(x) - rises / rises.sum(dim=1, keepdim=True)).abs()
    low, high = explainer.attribute_interval(x)
    assert correlation(high - low, errors) > 0.3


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
    assert model.examples == (0 if method in (CXPlain, INVASE, REALX) else 50)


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


@pytest.mark.parametrize("method", [AIM, FastSHAP, L2X])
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
        (L2X, {"debias": "weights"}, "debias must be one of"),
        (VIBI, {"beta": -1}, "beta must be"),
        (MEED, {"adversary": "ce"}, "adversary must be one of"),
        (INVASE, {"n_draws": 0}, "n_draws must be"),
        (INVASE, {"debias": "weighting"}, "debias must be one of"),
        (CXPlain, {"n_models": 0}, "n_models must be"),
        (REALX, {"sparsity": None}, "sparsity must be"),
        (AIM, {"random_share": 2}, "at most 1"),
        (AIM, {"alpha": math.nan}, "alpha must be"),
        (FastSHAP, {"output": "probability"}, "output must be one of"),
        (FastSHAP, {"backbone": "hiden"}, "backbone must be one of"),
        (FastSHAP, {"backbone": "hidden"}, "hidden states of a Hugging Face model"),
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


@pytest.mark.parametrize("method", [*METHODS, partial(MEED, adversary="wasserstein")])
@pytest.mark.parametrize("output", ["regression", "multilabel"])
def test_regression_and_multilabel_models(method, output):
    x, _ = problems.planted_table(400, seed=0)
    new, deciding = problems.planted_table(40, seed=1)

    def model(x):
        signal = x[:, 1] - x[:, 4]
        return torch.stack([signal, 2 * signal], dim=1) + 100 * (output == "regression")

    explainer = quick_fit(method(model, output=output), x, epochs=10, max_queries=3000)
    found = explainer.attribute(new, target=1).abs().topk(2).indices
    assert (found == deciding[:, None]).any(dim=1).float().mean() >= 0.9


@pytest.mark.parametrize("output", ["regression", "multilabel"])
def test_weighting_needs_competing_classes(output):
    with pytest.raises(ValueError, match="needs competing classes.*pretraining"):
        quick_fit(L2X(linear, output=output, debias="weighting"), rows(30))


@pytest.mark.parametrize("method", METHODS)
def test_padded_ids_without_a_tokenizer(method):
    """Ids 1 and 2 decide. Rows differ in length, and the last columns are always padding."""
    ids = torch.randint(3, 12, (440, 70)) * (torch.arange(70) < torch.randint(4, 9, (440, 1)))
    places = torch.randint(4, (440,))
    ids[torch.arange(440), places] = torch.randint(1, 3, (440,))

    def model(x):
        assert x.shape[1] == 70
        return 4.0 * torch.stack([(x == 1).sum(dim=1), (x == 2).sum(dim=1)], dim=1)

    explainer = quick_fit(method(model), ids[:400], baselines=0, epochs=20, max_queries=5000)
    scores = explainer.attribute(ids[400:])
    assert (scores.argmax(dim=1) == places[400:]).float().mean() >= 0.9
    assert not scores[ids[400:] == 0].any()


def test_the_remedies_keep_attention_off_features_that_say_nothing():
    """The class follows mostly from what the selector cannot pick, so a code would pay."""
    ids = torch.cat(
        [torch.randint(1, 3, (1500, 3)), torch.tensor([3, 4, 5]).expand(1500, 3)], dim=1
    )
    hidden = 4 * torch.randn(1500)

    def model(x, unseen):
        return 3 * (unseen + (x == 1).sum(dim=1) - (x == 2).sum(dim=1))

    def wasted(debias, seed=0):
        explainer = L2X(model, k=1, temperature=1.0, debias=debias)
        context = {"baselines": 0, "additional_forward_args": hidden}
        quick_fit(explainer, ids, epochs=12, max_queries=None, seed=seed, **context)
        return explainer.attribute(ids, **context)[:, 3:].sum(dim=1).mean()

    unremedied = (wasted(None) + wasted(None, seed=1)) / 2  # Not every seed finds the code.
    assert max(wasted("pretraining"), wasted("weighting")) < 0.25 < unremedied


def test_aims_scores_are_slopes_of_the_log_odds_among_many_classes():
    explainer = quick_fit(AIM(linear), rows(30), epochs=1)
    weights = torch.tensor([[4.0, 0, 0], [0, 2, 0], [0, 1, -9], [0, 0, 0], [0, 0, 1]])
    explainer.networks["explainer"].forward = lambda _: weights[None]
    keep = torch.ones(5, requires_grad=True)
    [slopes] = torch.autograd.grad((keep @ weights).softmax(dim=0)[0].logit(), keep)
    assert_close(explainer.attribute(rows(1), target=0)[0], slopes, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", [AIM, Distilled, FastSHAP])
def test_regression_outputs_of_very_different_sizes(method):
    explainer = method(lambda x: linear(x) * torch.tensor([1, 1e3, 1e-3]), output="regression")
    quick_fit(explainer, rows(400), epochs=20, max_queries=8000)
    x = rows(50, seed=1)
    for c in range(3):
        assert correlation(explainer.attribute(x, target=c), x * WEIGHTS[:, c]) > 0.97


def test_confident_log_probabilities_lose_nothing():
    explainer = quick_fit(FastSHAP(lambda x: (40 * x[:, :2]).log_softmax(dim=1)), rows(60))
    total = explainer.attribute(torch.tensor([[0.0, 1, 0, 0, 0]]), target=1).sum()
    assert total.item() == pytest.approx(40, abs=1e-3)
