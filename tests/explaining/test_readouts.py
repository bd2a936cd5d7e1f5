"""Read-outs, interactions and what_if, against enumeration and closed forms."""

import itertools
from functools import cache
from statistics import fmean

import pytest
import torch

from captum_amortized import FastAblation, FastSHAP
from captum_amortized.explaining import describing
from tests.helpers import context_of, correlation, count_examples, linear, quick_fit, rows


@pytest.fixture
def real(cue_model):
    """A transformer's log-odds as a value function, and the same for the words of one text."""
    model, tokenizer = cue_model
    texts = ["a lovely film", "the film is a lovely film"]
    valid = torch.arange(6) < torch.tensor([[3], [6]])

    @cache
    @torch.no_grad()
    def log_odds(text):
        return float(model(**tokenizer(text, return_tensors="pt")).logits.diff())

    def of_words(row, kept):
        return log_odds(" ".join(x for i, x in enumerate(texts[row].split()) if i in kept))

    def value(keep):
        subsets = ([x.nonzero()[:, 0].tolist() for x in masks] for masks in keep)
        return torch.tensor([[of_words(row, x) for x in kept] for row, kept in enumerate(subsets)])

    return value, valid, of_words


def test_ablation_and_interactions_equal_real_deletions(real):
    value, valid, of_words = real
    effects, pairs = describing.ablation(value, valid), describing.interactions(value, valid, 100)
    for row, size in enumerate([3, 6]):

        def without(*gone, row=row, size=size):
            return of_words(row, set(range(size)) - set(gone))

        expected = [without() - without(i) for i in range(size)] + [0] * (6 - size)
        assert effects[row].tolist() == pytest.approx(expected, abs=1e-4)
        expected = {
            (i, j): without() - without(i) - without(j) + without(i, j)
            for i, j in itertools.combinations(range(size), 2)
        }
        assert dict(pairs[row]) == pytest.approx(expected, abs=1e-4)
        assert pairs[row] == sorted(pairs[row], key=lambda x: -abs(x[1]))


def test_shapley_values_equal_the_mean_over_all_orders(real):
    value, valid, of_words = real
    found = describing.shapley(value, valid)
    for row, size in enumerate([3, 6]):
        subsets = (x for n in range(size + 1) for x in itertools.combinations(range(size), n))
        values = {frozenset(x): of_words(row, x) for x in subsets}
        for i in range(size):
            earlier = (frozenset(x[: x.index(i)]) for x in itertools.permutations(range(size)))
            expected = fmean(values[x | {i}] - values[x] for x in earlier)
            assert float(found[row, i]) == pytest.approx(expected, abs=1e-4)


def pairwise(keep):
    """Each feature adds its index, and two pairs add more. A pair's members share that equally."""
    x = keep.float()
    return x @ torch.arange(x.shape[2]).float() + 8 * x[..., 0] * x[..., 9] - x[..., 2] * x[..., 3]


def test_sampled_shapley_values_are_exact_for_pairs_whatever_the_padding():
    expected = torch.arange(40.0).index_add(
        0, torch.tensor([0, 9, 2, 3]), torch.tensor([4, 4, -0.5, -0.5])
    )
    valid = torch.arange(40) < torch.tensor([[40], [12], [4], [0]])
    valid[2, [1, 9]] = torch.tensor([False, True])
    assert torch.allclose(describing.shapley(pairwise, valid), expected * valid, atol=1e-4)

    def bent(keep):
        return (pairwise(keep) / 30).tanh()

    alone = describing.shapley(bent, valid[1:2, :12])
    assert torch.allclose(describing.shapley(bent, valid)[1, :12], alone[0], atol=1e-6)


def test_a_long_input_has_its_strong_and_its_neighbouring_pairs_tried():
    def value(keep):
        return pairwise(keep) + 100 * keep[..., 20] * keep[..., 55]

    [found] = describing.interactions(value, torch.ones(1, 60, dtype=torch.bool), 2)
    assert found == [((20, 55), 100), ((2, 3), -1)]


def product(x):
    return 3 * x[:, 0] * x[:, 1] + x[:, 2]


@pytest.fixture(scope="module")
def fitted():
    x = torch.rand(1500, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    explainer = FastAblation(product, output="regression")
    return quick_fit(explainer, x[50:], epochs=25, max_queries=8000), x[:50]


def test_one_fit_answers_each_question_about_a_product(fitted):
    explainer, x = fitted
    both, none = 3 * x[:, 0] * x[:, 1], torch.zeros(len(x))
    ablation, shapley = (explainer.attribute(x, readout=name) for name in ("ablation", "shapley"))
    assert (ablation - torch.stack([both, both, x[:, 2], none], 1)).abs().mean() < 0.15
    assert (shapley - torch.stack([both / 2, both / 2, x[:, 2], none], 1)).abs().mean() < 0.15
    assert torch.allclose(shapley.sum(dim=1), product(x), atol=1e-4)

    pairs, effects = zip(
        *(e.interactions[0] for e in explainer.explain(x, interactions=1)), strict=True
    )
    assert set(pairs) == {(0, 1)}
    assert (torch.tensor(effects) - both).abs().mean() < 0.4

    keep = torch.tensor(list(itertools.product([False, True], repeat=4)))
    found = torch.stack(explainer.what_if(x, [keep] * len(x)))
    assert correlation(found, torch.stack([product(row * keep) for row in x])) > 0.98
    assert torch.allclose(found[:, -1], product(x), atol=1e-4)


@pytest.mark.parametrize("readout", ["ablation", "shapley"])
def test_a_feature_at_its_baseline_has_no_effect(fitted, readout):
    [found] = fitted[0].explain(torch.tensor([[1.0, 1, 0, 1]]), readout=readout, interactions=9)
    assert found.scores[2] == 0
    assert {pair for pair, _ in found.interactions} == {(0, 1), (0, 3), (1, 3)}


@pytest.mark.parametrize("readout", ["ablation", "shapley"])
def test_texts_cost_one_prediction_and_do_not_depend_on_the_batch(cue_model, cue_texts, readout):
    explainer = quick_fit(FastAblation(cue_model[0], tokenizer=cue_model[1]), cue_texts)
    texts, sizes = [*cue_texts[:20], "", "lovely"], count_examples(cue_model[0])
    together = explainer.explain(texts, readout=readout, interactions=2)
    assert sum(sizes) == len(texts)
    assert [x.interactions for x in together[-2:]] == [[], []]
    for text, expected in zip(texts, together, strict=True):
        [alone] = explainer.iter_explain([text], readout=readout)
        assert alone.readout == readout
        assert alone.scores == pytest.approx(expected.scores, abs=1e-3)
    batch = explainer.forward_func.encode(texts)
    scores = explainer.attribute(batch.input_ids, readout=readout, **context_of(batch))
    spread = [0, *together[0].scores]
    assert scores[0].tolist() == pytest.approx([spread[i] for i in batch.feature_mask[0]], abs=1e-3)


def test_what_if_takes_a_different_number_of_masks_for_each_text(cue_model, cue_texts):
    explainer = quick_fit(FastAblation(cue_model[0], tokenizer=cue_model[1]), cue_texts)
    texts = ["a lovely film", "lovely"]
    first, second = explainer.what_if(texts, [[[1, 1, 1], [1, 0, 1]], [[True]]], "bad")
    ablated = explainer.explain(texts, "bad", readout="ablation")
    assert float(first[0] - first[1]) == pytest.approx(ablated[0].scores[1], abs=1e-4)
    assert second.sigmoid().tolist() == pytest.approx([ablated[1].probability], abs=1e-5)


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ([[[1, 1, 1, 1]]], "keep has 1 entries, and there are more inputs"),
        ([[[1, 1, 1, 1]]] * 3, "more entries than the 2 inputs"),
        ([[[1, 1, 1, 1]], [[1, 1]]], r"keep\[1\] must have .* 4 features.*\(1, 2\)"),
        ([[1, 1, 1, 1]] * 2, r"keep\[0\] must have a row for each subset"),
        ([[[0, 1, 2, 3]]] * 2, r"keep\[0\] must hold booleans"),
    ],
)
def test_bad_masks_are_refused(fitted, keep, message):
    with pytest.raises(ValueError, match=message):
        fitted[0].what_if(fitted[1][:2], keep)


def test_bad_requests_are_refused(fitted):
    other, x = quick_fit(FastSHAP(linear), rows(40), epochs=1), rows(2)
    for keywords in ({"readout": "shapley"}, {"interactions": 1}):
        with pytest.raises(ValueError, match="FastSHAP does not. Use FastAblation"):
            other.explain(x, **keywords)
    with pytest.raises(ValueError, match="what_if needs a method"):
        other.what_if(x, torch.ones(2, 1, 5))
    with pytest.raises(ValueError, match="readout must be one of None, 'ablation', 'shapley'"):
        fitted[0].attribute(fitted[1], readout="shap")
    with pytest.raises(ValueError, match="interactions needs .* windows=True"):
        fitted[0].iter_explain(x, interactions=1, windows=True)
