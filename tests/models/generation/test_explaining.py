"""Explainers of a small model that copies a colour and an animal from its context."""

import json
import math

import pytest
import torch
import transformers as hf
from captum.attr import FeatureAblation

from captum_amortized import Explanation, FastAblation, FastSHAP, LanguageModel, Prompt
from tests.helpers import context_of, quick_fit
from tests.helpers.language_models import (
    ANIMALS,
    FILLERS,
    QUESTION,
    own_call,
    own_log_probability,
    plain_text,
    planted_prompts,
    reader,
    tiny_lm,
)

NEW = planted_prompts(8, seed=1)


@pytest.fixture(scope="module")
def explainer():
    model = LanguageModel(*reader())
    return quick_fit(
        FastAblation(model), planted_prompts(100, answered=False), epochs=40, max_queries=1000
    )


def sources_of(prompt):
    colour, animal = prompt.answer.replace(".", "").split()
    return f"It was {colour}.", f"I saw a {animal}."


def own_value(explanation, keep):
    context = " ".join(x for x, kept in zip(explanation.features, keep, strict=True) if kept)
    return float(own_log_probability(*reader(), context, explanation.answer))


def test_each_sentence_of_the_models_own_answer_cites_its_source(explainer):
    assert explainer.report.queries <= 1000
    assert not explainer.report.warnings
    for prompt, found in zip(
        NEW, explainer.explain(planted_prompts(8, 1, answered=False)), strict=True
    ):
        assert (found.question, found.answer) == (QUESTION, prompt.answer)
        assert found.value == pytest.approx(own_value(found, [True] * 5), abs=1e-4)
        assert {name for name, _ in found.top(2)} == set(sources_of(prompt))
        for citation, source in zip(found.citations(), sources_of(prompt), strict=True):
            assert found.features[citation.sources[0]] == source
            assert found.for_answer(*citation.span).top(1)[0][0] == source


@pytest.mark.parametrize("options", [{}, {"readout": "ablation"}, {"refine": 4}])
def test_the_spans_of_an_answer_add_up_to_the_whole(explainer, options):
    [whole] = explainer.explain(NEW[:1], **options)
    middle = whole.answer.index(" ")
    first, second = whole.for_answer(0, middle), whole.for_answer(middle, len(whole.answer))
    assert (first.answer, second.answer) == (whole.answer[:middle], whole.answer[middle:])
    assert torch.tensor([first.scores, second.scores]).sum(dim=0) == pytest.approx(
        whole.scores, abs=1e-4
    )
    assert first.value + second.value == pytest.approx(whole.value, abs=1e-5)


def test_the_shapley_values_of_a_span_sum_to_what_the_context_adds_to_it(explainer):
    [whole] = explainer.explain(NEW[:1], readout="shapley")
    texts = plain_text(NEW[0].context), plain_text("")
    with_context, without = (own_call(*reader(), x, f" {whole.answer}")[0] for x in texts)
    assert whole.token_gains == pytest.approx((with_context - without).tolist(), abs=1e-4)
    first = whole.for_answer(0, 1)  # A span grows to whole tokens.
    assert first.answer == whole.answer.split(".")[0]
    assert sum(first.scores) == pytest.approx(float(with_context[0] - without[0]), abs=1e-3)


def test_what_if_and_verify_agree_with_the_model(explainer):
    keep = ~torch.eye(6, 5, dtype=torch.bool)
    estimates = explainer.what_if(NEW[:4], [keep] * 4)
    checked = explainer.explain(NEW[:4], verify=True, interactions=1)
    measured = torch.tensor([[own_value(x, row) for row in keep] for x in checked])
    assert (torch.stack(estimates) - measured).abs().mean() < 0.5 * measured.abs().mean()
    for explanation in checked:
        left = [i not in explanation.check.features for i in range(5)]
        assert explanation.check.measured == pytest.approx(own_value(explanation, left), abs=1e-4)
        assert len(explanation.interactions) == 1


def test_a_sentence_that_the_context_does_not_make_likelier_is_flagged(explainer):
    colour, animal = NEW[0].answer.split()
    other = next(x for x in ANIMALS if x != animal)
    [found] = explainer.explain(Prompt(NEW[0].context, QUESTION, f"{colour} {other}"))
    copied, invented = found.citations()
    assert found.features[copied.sources[0]] == f"It was {copied.text}"
    assert (invented.text, invented.is_supported, invented.sources) == (other, False, ())
    assert invented.gain < 0 < math.log(2) < copied.gain


def test_empty_answers_and_contexts_and_single_sentences_get_sensible_results(explainer):
    prompts = [
        ("It was red.", QUESTION, "red."),
        ("", QUESTION, "red."),
        (NEW[0].context, QUESTION, ""),
    ]
    single, bare, silent = explainer.explain(prompts, verify=True, refine=4)
    gain = own_value(single, [True]) - own_value(single, [False])
    assert single.scores == pytest.approx([gain], abs=1e-3)
    assert (bare.features, [x.is_supported for x in bare.citations()]) == ((), [False])
    ends_at_once = own_call(*reader(), plain_text(NEW[0].context), "</s>")[0]
    assert (silent.value, silent.citations()) == (pytest.approx(float(ends_at_once), abs=1e-4), [])
    for explanation in (single, bare, silent):
        assert Explanation.from_dict(json.loads(json.dumps(explanation.to_dict()))) == explanation
        assert "Answer" in explanation.to_html()


def test_an_explanation_does_not_depend_on_its_batch(explainer):
    prompts = [Prompt(" ".join(FILLERS * 2), QUESTION, "red. owl. Nobody came."), NEW[0]]
    together, alone = explainer.explain(prompts)[1], explainer.explain(NEW[:1])[0]
    torch.testing.assert_close(together.token_scores, alone.token_scores, atol=1e-4, rtol=1e-3)


def test_captums_own_ablation_and_attribute_take_the_same_tensors(explainer):
    model, [explanation] = explainer.forward_func, explainer.explain(NEW[:1])
    batch = model.encode(NEW[:1])
    firsts = [batch.feature_mask[0].tolist().index(i) for i in range(1, 6)]
    ours = explainer.attribute(batch.input_ids, **context_of(batch))
    assert ours[0, firsts].tolist() == pytest.approx(explanation.scores, abs=1e-5)
    theirs = FeatureAblation(model).attribute(batch.input_ids, **context_of(batch))
    values = [own_value(explanation, row) for row in ~torch.eye(5, dtype=torch.bool)]
    assert theirs[0, firsts].tolist() == pytest.approx(
        [explanation.value - x for x in values], abs=1e-4
    )
    with pytest.raises(ValueError, match="where the context is"):
        explainer.attribute(batch.input_ids)
    with pytest.raises(ValueError, match="deletes features"):
        explainer.attribute(batch.input_ids, **context_of(batch) | {"baselines": 0})


def test_a_save_refuses_another_template_and_serves_longer_answers(explainer, tmp_path):
    explainer.save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, LanguageModel(*reader(), max_new_tokens=9))
    assert loaded.explain(NEW[:2]) == explainer.explain(NEW[:2])
    with pytest.raises(ValueError, match="fitted with template="):
        FastAblation.from_pretrained(tmp_path, LanguageModel(*reader(), template="{context}"))


def test_a_resumed_fit_generates_nothing_again(tmp_path, monkeypatch):
    def fit():
        method = FastAblation(LanguageModel(*tiny_lm(), max_new_tokens=3))
        prompts = planted_prompts(12, answered=False)
        return quick_fit(method, prompts, max_queries=150, checkpoint_dir=tmp_path).explain(NEW[:2])

    first = fit()
    monkeypatch.setattr(hf.GenerationMixin, "generate", lambda *_, **__: pytest.fail("generated"))
    assert fit() == first


def test_an_encoder_decoder_is_fitted_on_long_answers_in_small_calls():
    model, tokenizer = tiny_lm("t5")
    prompts, sizes = [(x.context, QUESTION, "red" + " owl" * 60) for x in planted_prompts(10)], []
    model.lm_head.register_forward_hook(lambda *x: sizes.append(len(x[2])))
    method = FastAblation(model, tokenizer=tokenizer)
    quick_fit(method, prompts, max_queries=120, max_examples_per_batch=3)
    assert max(sizes) == 3
    [explanation] = method.explain(prompts[:1])
    assert len(explanation.token_scores) == len(explanation.answer_offsets) > 60


def test_another_method_explains_the_whole_answer():
    method = FastSHAP(LanguageModel(*reader()))
    explanations = quick_fit(method, planted_prompts(60), epochs=20, max_queries=700).explain(NEW)
    assert sum(x.top(1)[0][0] in sources_of(y) for x, y in zip(explanations, NEW, strict=True)) >= 7
    assert [x.text for x in explanations[0].citations()] == NEW[0].answer.split()
    with pytest.raises(ValueError, match="Use FastAblation"):
        explanations[0].for_answer(0, 1)


def test_a_prompted_classifier_is_explained_by_the_word_that_decides():
    labels = ["red.", "blue.", "green.", "white."]
    model = LanguageModel(
        *reader(), template=plain_text("{context}"), labels=labels, granularity="word"
    )
    texts = [x.context for x in planted_prompts(80)]
    method = quick_fit(FastAblation(model), texts, epochs=20, max_queries=600, batch_size=16)

    def own_logits(context):
        return torch.stack(
            [own_log_probability(model.model, model.tokenizer, context, x) for x in labels]
        )

    decided = []
    for found in method.explain([x.context for x in NEW]):
        expected = own_logits(found.text).softmax(dim=0).tolist()
        assert found.probabilities == pytest.approx(expected, abs=1e-4)
        word = found.label.rstrip(".")
        if labels[own_logits(found.text.replace(f" {word}", "")).argmax()] != found.label:
            decided.append(found.top(1)[0][0] == word)
    assert len(decided) >= 4
    assert all(decided)


def made_for_inference():
    with torch.inference_mode():
        return tiny_lm()


def without_a_graph():
    model, tokenizer = tiny_lm()
    model.forward = torch.no_grad()(model.forward)
    return model, tokenizer


@pytest.mark.parametrize("build", [made_for_inference, without_a_graph])
def test_a_model_without_gradients_is_fitted_by_its_attention(build, tmp_path):
    first = quick_fit(FastAblation(LanguageModel(*tiny_lm())), planted_prompts(30), max_queries=120)
    first.save_pretrained(tmp_path)
    model = LanguageModel(*build())
    with pytest.raises(ValueError, match=r"no gate gradients.*fitted on this very model"):
        FastAblation.from_pretrained(tmp_path, model).explain(NEW[0])
    second = quick_fit(FastAblation(model), planted_prompts(30), max_queries=120)
    assert len(second.explain(NEW)[0].scores) == len(first.explain(NEW)[0].scores)
