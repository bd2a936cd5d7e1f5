"""FastAblation's scores and masks, and the windows that it trains on."""

import pytest
import torch

from captum_amortized import FastAblation, TextClassifier
from captum_amortized import testing as problems
from captum_amortized.models.registry import wrap_model
from captum_amortized.text.features import batch_features
from captum_amortized.training.data import Examples
from tests.helpers import correlation, count_examples, linear, quick_fit, rows
from tests.helpers.families import own_logits, tiny


def test_the_scores_of_a_sum_are_its_terms():
    slopes = torch.tensor([3.0, -2.0, 1.0, 0.0, 0.5])
    explainer = FastAblation(lambda x: 100 + 10 * x @ slopes, output="regression")
    quick_fit(explainer, rows(600), epochs=40, max_queries=10_000)
    x = rows(50, seed=1)
    found, exact = explainer.attribute(x), 10 * x * slopes
    assert correlation(found, exact) > 0.97
    assert float(found.norm() / exact.norm()) == pytest.approx(1, abs=0.15)


def test_it_finds_features_that_stand_in_for_each_other():
    """Removing any one feature alone changes nothing, so ablation could not find the pair."""

    def either(x):
        return 8 * (x.amax(dim=1, keepdim=True) > 2).float() - 4

    x = rows(800, 10).clamp(max=1)
    pairs = torch.rand(800, 10).argsort(dim=1)[:, :2]
    x.scatter_(1, pairs, 3.0)
    explainer = quick_fit(FastAblation(either, k=2), x[:700], epochs=20, max_queries=6000)
    found = explainer.attribute(x[700:]).topk(2).indices
    assert (found.sort().values == pairs[700:].sort().values).all(dim=1).float().mean() > 0.95


def test_later_queries_remove_the_features_that_it_has_found(cue_model):
    model, tokenizer = cue_model
    cues, asked = torch.tensor(tokenizer.convert_tokens_to_ids(list(problems.CUES))), []
    model.register_forward_pre_hook(
        lambda _, __, named: asked.extend(torch.isin(named["input_ids"], cues).any(dim=1)),
        with_kwargs=True,
    )
    texts = [text for text in problems.planted_texts(900, seed=0)[0] if len(text.split()) > 7]
    explainer = quick_fit(
        FastAblation(model, tokenizer=tokenizer), texts, epochs=20, max_queries=2500
    )
    last_round = torch.stack(asked[: -5 * explainer.report.n_examples][-300:])
    assert last_round.float().mean() < 0.2  # Of random halves, one in two would keep the cue.


def test_a_given_target_needs_no_model_call_without_hidden_states(cue_model, cue_texts):
    explainer = FastAblation(cue_model[0], tokenizer=cue_model[1], backbone="embeddings")
    quick_fit(explainer, cue_texts)
    sizes = count_examples(cue_model[0])
    good, bad = (explainer.explain("a lovely film", label)[0].scores for label in ("good", "bad"))
    assert not sizes
    assert good != bad


def examples_of(classifier, texts):
    labels = torch.arange(len(texts))
    return Examples(batch_features(classifier.encode(texts)), labels, labels < 0, labels)


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
def test_a_window_is_a_run_of_its_text_as_the_model_would_read_it(family):
    model, tokenizer = tiny(family, max_position_embeddings=400)
    classifier = TextClassifier(model, tokenizer)
    long = "".join(f" {n}" for n in range(1000, 1090))
    texts = [long, " a short one", *[(long, "and its pair")] * (family != "gpt2")]
    wrapped = wrap_model(classifier)
    found = examples_of(classifier, texts).cropped(wrapped, count=8)
    assert found.labels.tolist() == [*range(len(texts)), *[0] * (8 - len(texts))]

    features, sizes = found.features, found.features.valid.sum(dim=1).tolist()
    assert sizes[1 : len(texts)] == [3, 93][: len(texts) - 1]
    logits = wrapped.predict(features).detach()
    assert 12 <= min(sizes[len(texts) :]) < 40
    for row in (found.labels == 0).nonzero()[:, 0].tolist():
        ids = features.inputs[0][row, features.args[0][row].bool()].tolist()
        first = int(tokenizer.decode(ids, skip_special_tokens=True).split()[0])
        text = "".join(f" {n}" for n in range(first, first + sizes[row]))
        expected = batch_features(classifier.encode([text]))
        assert torch.allclose(logits[row], own_logits(model, tokenizer, [text])[0], atol=1e-4)
        window = features.take(torch.tensor([row]))
        for part in ("inputs", "baselines", "groups"):
            assert torch.equal(getattr(window, part)[0], getattr(expected, part)[0])


def test_long_texts_are_learned_in_windows_and_evaluated_whole():
    model, tokenizer = tiny("bert", max_position_embeddings=400)
    texts = [" ".join(map(str, range(start, start + 150))) for start in range(40)]
    lengths = []
    model.register_forward_pre_hook(
        lambda _, __, named: lengths.extend(named["attention_mask"].sum(dim=1).tolist()),
        with_kwargs=True,
    )
    report = quick_fit(FastAblation(model, tokenizer=tokenizer), texts, max_queries=1500).report
    assert sum(lengths) / len(lengths) < 40
    assert lengths.count(120 + 2) >= 2 * report.n_examples
    assert report.n_trained + report.n_examples < 40


@pytest.mark.parametrize("has_own_baselines", [False, True])
def test_a_budget_of_any_size_is_used(has_own_baselines):
    """With so many features no mask is repeated, which would cost no query."""
    baselines = rows(300, 15, seed=1) if has_own_baselines else None
    for budget in range(500, 506):
        options = {"baselines": baselines, "max_queries": budget, "epochs": 3}
        report = quick_fit(
            FastAblation(lambda x: linear(x[:, ::3])), rows(300, 15), **options
        ).report
        assert 0.9 * budget < report.queries <= budget


def test_with_context_it_is_saved_whole_and_ignores_padding(
    cue_model, cue_texts, monkeypatch, tmp_path
):
    monkeypatch.setattr("captum_amortized.methods.fast_ablation._FEWEST_STATES_FOR_CONTEXT", 1)
    model, tokenizer = cue_model
    explainer = quick_fit(FastAblation(model, tokenizer=tokenizer), cue_texts, epochs=10)
    assert {"context", "saturation"} < set(explainer.networks)
    explainer.save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, model, tokenizer=tokenizer)
    texts = [*cue_texts[:10], "lovely", ""]
    together = explainer.explain(texts)
    assert sum(x.top(1)[0][0] in problems.CUES for x in together[:10]) >= 9
    for text, expected in zip(texts, together, strict=True):
        assert loaded.explain(text)[0].scores == pytest.approx(expected.scores, abs=1e-3)


def test_one_gradient_teaches_more_than_its_cost_in_queries():
    slopes = torch.linspace(-1, 1, 120)

    def error(model):
        explainer = FastAblation(model, output="regression")
        quick_fit(explainer, rows(200, 120), epochs=60, max_queries=600)
        return 1 - correlation(explainer.attribute(x := rows(20, 120, seed=1)), x * slopes)

    assert error(lambda x: x @ slopes) < error(lambda x: (x @ slopes).detach()) / 2


def test_real_queries_overrule_a_gradient_that_misses_a_step():
    def model(x):
        return 3 * (x[:, 0] > 0.5) + x[:, 1]

    explainer = FastAblation(model, output="regression")
    quick_fit(explainer, rows(600), epochs=60, max_queries=5000)
    found = explainer.attribute(torch.full((1, 5), 1.2))[0]
    assert found.tolist() == pytest.approx([3, 1.2, 0, 0, 0], abs=0.4)


def test_a_model_that_refuses_some_gates_is_learned_from_queries():
    def model(x):
        if not ((x[:, 0] == 0) | (x[:, 0] == 1)).all():
            raise ValueError("column 0 must be 0 or 1")
        return x[:, 0] + 2 * x[:, 1]

    x = rows(300)
    x[:, 0] = (x[:, 0] > 1.3).float()
    explainer = quick_fit(FastAblation(model, output="regression"), x, epochs=30, max_queries=2000)
    assert correlation(explainer.attribute(x[:40])[:, 1], x[:40, 1]) > 0.95
