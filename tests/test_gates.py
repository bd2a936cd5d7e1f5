"""Gates, and the gradients that are taken through them."""

import pytest
import torch
from captum.attr import FeatureAblation

from captum_amortized import (
    Distilled,
    GateGradients,
    ImageClassifier,
    LanguageModel,
    QuestionAnswerer,
    TextClassifier,
    TextSimilarity,
    TokenClassifier,
    ZeroShotClassifier,
    compare,
    explain,
)
from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.models.registry import wrap_model
from tests.helpers import context_of, images, quick_fit, rows, text_models
from tests.helpers.architectures import random_lm
from tests.helpers.families import FAMILIES, TEXTS, tiny
from tests.helpers.language_models import planted_prompts, reader

SLOPES = torch.tensor([1.0, -0.8, 0.6, 0.5, -0.4])
KINDS = {
    "entities": lambda: (TokenClassifier(*text_models.tagger()), text_models.texts(3)),
    "answers": lambda: (QuestionAnswerer(*text_models.answerer()), text_models.pairs(3)),
    "similarity": lambda: (TextSimilarity(text_models.sentence_encoder()), text_models.pairs(3)),
    "zero-shot": lambda: (
        ZeroShotClassifier(*text_models.nli(), labels=["good", "bad"]),
        text_models.texts(3),
    ),
    **{
        x: lambda x=x: (LanguageModel(*random_lm(x)), planted_prompts(3)) for x in ("llama", "bart")
    },
    "labels": lambda: (
        LanguageModel(*random_lm(), labels=["red", "cat"]),
        planted_prompts(3, answered=False),
    ),
    "vit": lambda: (
        ImageClassifier(images.untrained("vit")),
        images.pixels_of(images.planted(3)[0]),
    ),
    **{x: lambda x=x: (TextClassifier(*tiny(x)), TEXTS) for x in FAMILIES},
}


def encoded(wrapper, inputs):
    model, chosen = wrap_model(wrapper).bind(inputs, CaptumArgs())
    features = model.encode(model.choose_focus(chosen)[0]).features
    tokens = (features.n_output_tokens,) * model.info.is_per_token
    return model, features, torch.ones(len(features), *tokens, features.valid.shape[1])


@pytest.mark.parametrize("kind", KINDS)
def test_gates_of_one_give_the_models_output_and_have_its_slope(kind):
    model, features, ones = encoded(*KINDS[kind]())
    assert torch.allclose(model.predict(features, ones), model.predict(features), atol=1e-4)
    gates = (0.5 * ones).requires_grad_()
    [slopes] = torch.autograd.grad(model.predict(features, gates)[:, 0].sum(), gates)
    step = 0.005 * slopes.sign()
    above, below = (model.predict(features, gates.detach() + x)[:, 0].sum() for x in (step, -step))
    assert slopes.any()
    expected = float(above - below) / 2
    assert float((slopes * step).sum()) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("family", ["bert", "distilbert", "llama"])
def test_a_gate_of_zero_is_the_attention_mask(family):
    classifier = TextClassifier(*tiny(family), granularity="token")
    model, features, gates = encoded(classifier, TEXTS[1:2])
    gates[0, 1] = 0
    mask = (features.groups[0] != 1).long()
    own = classifier.model.eval()(features.inputs[0], attention_mask=mask).logits
    assert torch.allclose(model.predict(features, gates), own, atol=1e-6)
    assert not torch.allclose(own, model.predict(features), atol=1e-6)


def test_a_closed_gate_hides_a_sentence_from_the_question_and_the_answer():
    llm, tokenizer = random_lm()
    model, features, gates = encoded(LanguageModel(llm, tokenizer), planted_prompts(1))
    gates[..., 1] = 0
    [prompt], [groups], [answer] = features.inputs[0], features.groups[0], features.args[3]
    ids = torch.cat([prompt, answer[:-1]])
    sees = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
    assert len(ids) - int((groups >= 0).nonzero().max()) <= 24  # So all of the question is gated.
    sees[int((groups >= 0).nonzero().max()) + 1 :, : len(prompt)] &= groups != 1
    logits = llm(ids[None], attention_mask=sees[None, None]).logits[0, -len(answer) :]
    own = logits.log_softmax(dim=1)[range(len(answer)), answer]
    assert torch.allclose(model.predict(features, gates)[0], own, atol=1e-4)


def test_a_language_model_reads_its_context_once():
    llm, tokenizer = reader()
    model, prompts, lengths = LanguageModel(llm, tokenizer), planted_prompts(1), []
    explain(model, prompts, queries=0)
    llm.get_input_embeddings().register_forward_hook(lambda *x: lengths.append(x[1][0].numel()))
    explain(model, prompts, queries=0)
    context = int((model.encode(prompts).feature_mask > 0).sum())
    assert sum(n > context for n in lengths) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_cue_leads_in_any_mode_and_the_model_is_left_alone(mode, cue_model):
    classifier, config = TextClassifier(*cue_model), cue_model[0].config.to_dict()
    with mode():
        batch = classifier.encode(["the film was awful", "a lovely cast"])
        scores = GateGradients(classifier).attribute(batch.input_ids, **context_of(batch))
    assert scores.argmax(dim=1).tolist() == [4, 2]
    assert not scores[batch.feature_mask == 0].any()
    assert all(x.grad is None for x in cue_model[0].parameters())
    assert cue_model[0].config.to_dict() == config


def test_a_linear_model_gets_the_effects_of_removal():
    x, keywords = rows(6, 5), {"baselines": 0.5, "feature_mask": torch.tensor([[0, 0, 1, 2, 2]])}

    def model(x):
        return x @ SLOPES

    found = GateGradients(model, output="regression").attribute(x, **keywords)
    assert torch.allclose(found, FeatureAblation(model).attribute(x, **keywords), atol=1e-5)


def test_compare_and_distilled_take_it():
    def model(x):
        return x @ SLOPES

    x = rows(30, 5, seed=1)
    found = compare(model, x, [GateGradients], output="regression", show_progress=False)
    assert torch.allclose(found.attributions("GateGradients"), x * SLOPES, atol=1e-5)
    student = Distilled(model, teacher=GateGradients, output="regression")
    quick_fit(student, rows(400, 5), epochs=10, max_queries=2000)
    assert torch.allclose(student.attribute(x), x * SLOPES, atol=0.5)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: torch.from_numpy(x.numpy().sum(axis=1)), "requires grad"),
        (lambda x: x.detach().sum(dim=1), "detached"),
    ],
)
def test_a_model_without_gradients_is_refused(model, cause):
    with pytest.raises(ValueError, match=f"no gate gradients.*{cause}"):
        GateGradients(model, output="regression").attribute(rows(2, 5))
