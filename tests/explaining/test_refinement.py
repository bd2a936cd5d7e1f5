"""Real queries that improve on an explainer's scores."""

import copy
import itertools

import pytest
import torch

from captum_amortized import AIM, L2X, FastAblation, FastSHAP, metrics, refine_corpus
from captum_amortized.explaining.posterior import Posterior
from tests.helpers import Counting, context_of, count_examples, quick_fit, rows

SLOPES = torch.tensor([1.0, -0.8, 0.6, 0.5, -0.4, 0.3, 0.2, -0.2, 0.1, 0.1])


def mild(x):
    """Its probabilities are never so low that a search may stop."""
    return (x * SLOPES).sum(dim=1, keepdim=True) * torch.tensor([0.0, 0.5])


def with_scores(scores, model=mild, **keywords):
    """An explainer whose scores are any function of the inputs."""
    explainer = quick_fit(FastSHAP(model, **keywords), rows(40, 10), epochs=1)
    explainer.score = lambda batch: scores(batch.features.inputs[0])
    return explainer


def rough(x):
    """The true effects on class 1, with errors of their own size."""
    return x * SLOPES + 0.5 * (37 * x).sin()


def top_two(scores):
    return scores.argsort(dim=1, descending=True, stable=True)[:, :2].sort(dim=1).values


def test_the_posterior_knows_its_answers_and_recovers_additive_weights():
    removed, valid = torch.rand(1, 30, 10) < 0.5, torch.ones(1, 10, dtype=torch.bool)
    additive, rugged = removed.float() @ SLOPES, torch.randn(1, 30) * removed.any(dim=2)
    found = Posterior(torch.zeros(1, 10), valid, removed, additive)
    assert found.weights[0].tolist() == pytest.approx(SLOPES.tolist(), abs=0.01)
    assert found.deviations(100, 0).std() < 0.01
    found = Posterior(torch.zeros(1, 10), valid, removed[:, :9], rugged[:, :9])
    assert torch.allclose(found.mean(removed[:, :9]).float(), rugged[:, :9], atol=1e-4)


@pytest.mark.parametrize("queries", [5, 16, 70])
def test_no_input_gets_more_than_its_queries_and_the_tops_improve(queries):
    model, x = Counting(mild), rows(30, 10, seed=1)
    explainer = with_scores(rough, model)
    for row in x[:4, None]:
        model.examples = 0
        explainer.attribute(row, target=1, refine=queries)
        assert 3 <= model.examples <= 1 + queries
    plain, refined = (explainer.attribute(x, target=1, refine=n) for n in (0, queries))
    before, after = (
        metrics.comprehensiveness(mild, x, s, k=0.2, target=1) for s in (plain, refined)
    )
    assert after.mean() > before.mean()


def test_refined_scores_are_better_estimates_of_the_log_odds():
    x = rows(100, 10, seed=1)
    exact = x * SLOPES / 2
    right, wrong = with_scores(lambda x: x * SLOPES / 2), with_scores(lambda x: rough(x) / 2)
    assert torch.allclose(right.attribute(x, target=1, refine=16), exact, atol=1e-4)
    errors = [(wrong.attribute(x, target=1, refine=n) - exact).norm() for n in (0, 4, 16)]
    assert errors[2] < errors[1] < errors[0]
    assert errors[2] < 0.7 * errors[0]


@pytest.mark.parametrize("readout", [None, "ablation", "shapley"])
def test_answers_correct_a_surrogate_that_was_fitted_to_another_model(readout, tmp_path):
    slopes, x = SLOPES.clone(), rows(100, 10, seed=1)
    explainer = FastAblation(lambda x: (x.detach() @ slopes)[:, None] / 2, output="logits")
    quick_fit(explainer, rows(400, 10), epochs=12, max_queries=2500)
    explainer.save_pretrained(tmp_path)
    slopes[0] = 0.2
    explainer = FastAblation.from_pretrained(tmp_path, explainer.forward_func, check_model=False)
    scores = (
        explainer.attribute(x, target="positive", readout=readout, refine=n) for n in (0, 1, 8)
    )
    errors = [(found - x * slopes / 2).norm() for found in scores]
    assert errors[2] < errors[1] < errors[0]


def test_scores_without_a_unit_are_only_reordered():
    x, explainer = rows(30, 10, seed=1), quick_fit(L2X(mild), rows(40, 10), epochs=1)
    plain, once, refined = (explainer.attribute(x, target=1, refine=n) for n in (0, 1, 16))
    assert torch.equal(once, plain)
    assert not torch.equal(refined, plain)
    assert torch.allclose(refined.sort().values, plain.sort().values)


def test_sixteen_queries_find_the_best_of_45_pairs():
    x, explainer = rows(100, 10, seed=1), with_scores(rough)
    plain, refined = (
        (top_two(explainer.attribute(x, target=1, refine=n)) == top_two(x * SLOPES)).all(dim=1)
        for n in (0, 16)
    )
    assert plain.float().mean() < 0.5
    assert refined.float().mean() > 0.8


def test_the_best_set_comes_out_on_top_of_equal_scores():
    x = rows(20, 10, seed=1)
    refined = with_scores(torch.ones_like).attribute(x, target=1, refine=200)
    assert (top_two(refined) == top_two(x * SLOPES)).all(dim=1).float().mean() >= 0.9


def test_regression_keeps_exact_effects_and_corrects_rough_ones():
    x = rows(100, 10, seed=1)
    exact, rough_one = (
        with_scores(scores, lambda x: 7 + x @ SLOPES, output="regression")
        for scores in (lambda x: x * SLOPES, rough)
    )
    assert torch.allclose(exact.attribute(x, refine=16), x * SLOPES, atol=1e-4)
    before, after = ((rough_one.attribute(x, refine=n) - x * SLOPES).norm() for n in (0, 16))
    assert after < 0.7 * before


def test_a_small_budget_goes_deep_on_a_few_inputs():
    x, explainer = rows(200, 10, seed=1), with_scores(rough)
    plain, refined = (refine_corpus(explainer, x, n, target=1) for n in (0, 100))
    assert 10 <= sum(a != b for a, b in zip(plain, refined, strict=True)) <= 33


def test_four_features_take_only_the_queries_of_their_subsets():
    model, x = Counting(mild), torch.tensor([[3.0, 0, 3, -4, 5, 0, 0, 0, 0, 0]])
    explainer = with_scores(rough, model)
    model.examples = 0
    assert torch.allclose(explainer.attribute(x, target=1, refine=64), x * SLOPES / 2, atol=1e-4)
    assert model.examples == 16


@pytest.mark.parametrize("method", [AIM, L2X])
def test_texts_are_refined_alike_alone_together_and_by_attribute(method, cue_model, cue_texts):
    explainer = quick_fit(
        method(cue_model[0], tokenizer=cue_model[1], backbone="embeddings"), cue_texts
    )
    texts, state = [*cue_texts[:6], "", "lovely"], torch.get_rng_state()
    together = explainer.explain(texts, "good", refine=6)
    assert torch.equal(state, torch.get_rng_state())
    assert [x.scores for x in together] != [x.scores for x in explainer.explain(texts, "good")]
    assert all(x.probability is not None for x in together)
    for text, expected in zip(texts, together, strict=True):
        [alone] = explainer.iter_explain([text], "good", refine=6)
        assert alone.scores == pytest.approx(expected.scores, abs=1e-4)
    batch = explainer.forward_func.encode(texts)
    scores = explainer.attribute(batch.input_ids, target=1, refine=6, **context_of(batch))
    spread = [0, *together[0].scores]
    assert scores[0].tolist() == pytest.approx([spread[i] for i in batch.feature_mask[0]], abs=1e-4)


@pytest.mark.parametrize("queries", [0, 7, 100, 10_000])
def test_a_shared_budget_is_kept(queries, text_explainer, cue_texts):
    explainer = copy.deepcopy(text_explainer)
    plain, sizes = explainer.explain(cue_texts[:30]), count_examples(explainer.forward_func.model)
    refined = refine_corpus(explainer, iter(cue_texts[:30]), queries)
    assert 30 + min(queries // 2, 30) <= sum(sizes) <= 30 + queries
    assert [x.text for x in refined] == cue_texts[:30]
    assert (refined == plain) == (queries == 0)


def test_a_shared_budget_goes_to_the_inputs_that_need_it(monkeypatch):
    monkeypatch.setattr("captum_amortized.base._EXPLAIN_CHUNK", 32)
    easy = torch.tensor([30.0, 0, 30, -40, 50, 0, 0, 0, 0, 0]).expand(36, -1)
    hard = rows(4, 10, seed=2)
    x, explainer = torch.cat([easy[:20], hard, easy[20:]]), with_scores(rough)
    shared = torch.tensor([e.scores for e in refine_corpus(explainer, x, 4 * len(x), target=1)])
    assert torch.equal(top_two(shared[20:24]), top_two(hard * SLOPES))
    assert not torch.equal(
        top_two(explainer.attribute(hard, target=1, refine=4)), top_two(hard * SLOPES)
    )


def test_bad_budgets_are_refused(table_explainer):
    calls = (table_explainer.attribute, table_explainer.explain, table_explainer.iter_explain)
    for call, bad in itertools.product(calls, (-1, 1.5, True)):
        with pytest.raises(ValueError, match="refine must be an integer"):
            call(rows(2), refine=bad)
    with pytest.raises(ValueError, match="queries must be an integer"):
        refine_corpus(table_explainer, rows(2), -1)
    with pytest.raises(TypeError, match="explainer must be"):
        refine_corpus(rows(2), table_explainer, 5)


def test_a_shared_budget_goes_first_to_the_lowest_confidence():
    explainer = quick_fit(
        FastAblation(lambda x: 6 * mild(x)), rows(600, 10), epochs=5, max_queries=3000
    )
    x = rows(60, 10, seed=1)
    plain, refined = explainer.explain(x), refine_corpus(explainer, x, 15)
    was_asked = torch.tensor([a.scores != b.scores for a, b in zip(plain, refined, strict=True)])
    chances = torch.tensor([a.confidence for a in plain])
    assert chances[was_asked].max() < chances[~was_asked].min()
