import copy
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from captum.attr import FeatureAblation, LayerIntegratedGradients, Saliency
from torch.testing import assert_close

from captum_amortized import FastSHAP, TextClassifier
from tests.helpers import context_of, quick_fit
from tests.helpers.families import FAMILIES, TEXTS, own_logits, tiny

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
PAIRS = [("The cast is fine.", "Who wrote this?"), ("no", "this broke OAuth2")]


def run(classifier, batch, ids=None):
    with torch.no_grad():
        return classifier(batch.input_ids if ids is None else ids, *batch.additional_forward_args)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_gives_the_models_own_logits(family):
    model, tokenizer = tiny(family)
    classifier = TextClassifier(model, tokenizer)
    texts = [*TEXTS, *PAIRS, "typed </s> and [SEP] and <|endoftext|>"]
    batch = classifier.encode(texts)
    found = run(classifier, batch)
    assert model.training
    assert_close(found, own_logits(model, tokenizer, texts), **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_deleting_a_word_is_the_text_without_it(family):
    model, tokenizer = tiny(family)
    classifier = TextClassifier(model, tokenizer)
    batch = classifier.encode(["this broke OAuth2 first", "The cast is fine, the plot is not."])
    ids = torch.where(batch.feature_mask == 3, batch.baselines, batch.input_ids)
    expected = own_logits(model, tokenizer, ["this broke first", "The cast fine, the plot is not."])
    assert_close(run(classifier, batch, ids), expected, **CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_give_the_same_logits_and_carry_gradients(family):
    classifier = TextClassifier(*tiny(family))
    batch = classifier.encode(TEXTS)
    embeddings = classifier.embed(batch.input_ids)
    assert_close(run(classifier, batch, embeddings), run(classifier, batch), **CLOSE)
    gradients = Saliency(classifier).attribute(
        embeddings.requires_grad_(), target=0, additional_forward_args=batch.additional_forward_args
    )
    assert (gradients.sum(dim=2)[batch.feature_mask > 0] > 0).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_explained_and_left_unchanged(family):
    model, tokenizer = tiny(family)

    def snapshot():
        backend = tokenizer.backend_tokenizer
        return model.config.to_dict(), tokenizer.pad_token, backend.truncation, backend.padding

    before = snapshot()
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), TEXTS * 3, max_queries=200)
    together = explainer.explain([*TEXTS, ""])
    [alone] = explainer.explain(TEXTS[:1])
    assert snapshot() == before
    assert together[0].features == ("this", "broke", "OAuth2")
    assert together[-1].features == together[-1].scores == ()
    assert alone.scores == pytest.approx(together[0].scores, abs=1e-3)
    expected = own_logits(model, tokenizer, TEXTS).softmax(dim=1)
    assert_close(torch.tensor([e.probabilities for e in together[:-1]]), expected, **CLOSE)


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
def test_left_padding_and_a_missing_attention_mask_change_nothing(family):
    classifier = TextClassifier(*tiny(family))
    batch = classifier.encode(TEXTS)
    shifts = (batch.attention_mask == 0).sum(dim=1).tolist()
    ids = torch.stack([row.roll(n) for row, n in zip(batch.input_ids, shifts, strict=True)])
    assert_close(classifier(ids), run(classifier, batch), **CLOSE)


def test_a_pair_keeps_its_token_types_and_separators():
    model, tokenizer = tiny("bert")
    classifier = TextClassifier(model, tokenizer)
    batch = classifier.encode([("good film", "bad")])
    assert batch.token_type_ids.tolist() == [[0, 0, 0, 0, 1, 1]]
    assert batch.feature_mask.tolist() == [[0, 1, 2, 0, 3, 0]]
    assert batch.offsets == (((0, 4), (5, 9), (0, 3)),)
    assert batch.segments == ((0, 0, 1),)
    ids = torch.where(batch.feature_mask == 1, batch.baselines, batch.input_ids)
    assert_close(run(classifier, batch, ids), own_logits(model, tokenizer, [("film", "bad")]))
    assert len(classifier.encode(("good film", "bad")).input_ids) == 2


@pytest.mark.parametrize(("removal", "token"), [("mask", "[MASK]"), ("pad", "[PAD]")])
def test_removal_by_replacement(removal, token):
    model, tokenizer = tiny("bert")
    classifier = TextClassifier(model, tokenizer, removal=removal)
    batch = classifier.encode(["good film"])
    expected = own_logits(model, tokenizer, [f"{token} {token}"])
    assert_close(run(classifier, batch, batch.baselines), expected)


def test_captums_own_ablation_follows_the_deletion_rule():
    model, tokenizer = tiny("bert")
    classifier = TextClassifier(model, tokenizer)
    batch = classifier.encode(["very good film", "bad"])
    scores = FeatureAblation(classifier).attribute(batch.input_ids, target=1, **context_of(batch))
    whole, *rest = own_logits(
        model, tokenizer, ["very good film", "good film", "very film", "very good"]
    )[:, 1]
    assert_close(scores[0], torch.tensor([0, *(whole - x for x in rest), 0]), **CLOSE)


def test_captums_layer_methods_accept_the_deletion_baselines():
    model, tokenizer = tiny("bert")
    classifier = TextClassifier(model, tokenizer)
    batch = classifier.encode(TEXTS[:2])
    scores = LayerIntegratedGradients(classifier, model.get_input_embeddings()).attribute(
        batch.input_ids, batch.baselines, 1, batch.additional_forward_args, n_steps=2
    )
    assert scores.shape == (*batch.input_ids.shape, 16)


@pytest.mark.parametrize(("family", "limit"), [("bert", 66), ("roberta", 64), ("llama", 66)])
def test_long_texts_are_cut_to_the_models_positions_and_say_so(family, limit):
    classifier = TextClassifier(*tiny(family))
    batch = classifier.encode(["no " * 200, "no"])
    assert batch.input_ids.shape == (2, limit)
    assert batch.truncated == (True, False)
    assert run(classifier, batch).isfinite().all()


def test_one_length_rule_holds_from_fit_to_explanation():
    classifier = TextClassifier(*tiny("bert"), max_length=6)
    texts = [f"{i} {rest}" for i in range(10) for rest in ("two three four five six", "two")]
    explainer = quick_fit(FastSHAP(classifier), texts)
    [explanation] = explainer.explain(["one two three four five six"])
    assert explanation.features == ("one", "two", "three", "four")
    assert explanation.truncated
    assert "truncated" in explanation.to_html()
    assert explainer.report.n_truncated == 10
    assert "Truncated" in str(explainer.report)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False),
        peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3),
    ],
    ids=["lora", "prompt"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_models_work_as_they_are(family, config):
    base, tokenizer = tiny(family)
    model = peft.get_peft_model(base, copy.deepcopy(config))
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), TEXTS * 3, max_queries=200)
    found = torch.tensor([e.probabilities for e in explainer.explain(TEXTS)])
    assert_close(found, own_logits(model, tokenizer, TEXTS).softmax(dim=1), **CLOSE)


def test_a_pipeline_is_explained_with_its_own_labels(cue_model, cue_texts):
    pipeline = hf.pipeline("text-classification", cue_model[0], tokenizer=cue_model[1])
    [explanation] = quick_fit(FastSHAP(pipeline), cue_texts).explain(["a lovely film"])
    [expected] = pipeline("a lovely film")
    assert explanation.label == expected["label"] == "good"
    assert explanation.probability == pytest.approx(expected["score"], abs=1e-5)


def test_half_precision_and_tuple_outputs(cue_model, cue_texts):
    model, tokenizer = cue_model
    model.bfloat16().config.return_dict = False
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), cue_texts, epochs=10)
    assert explainer.explain(["the plot was awful"])[0].top(1)[0][0] == "awful"


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {"removal": "mask"}, "needs a mask token"),
        ("gpt2", {"removal": "pad"}, "needs a pad token"),
        ("bert", {"removal": "drop"}, "removal must be one of"),
        ("bert", {"granularity": "words"}, "granularity must be one of"),
        ("bert", {"max_length": 100}, "exceeds the model's 66 positions"),
        ("bert", {"max_length": 2}, "leaves no room"),
    ],
)
def test_impossible_rules_are_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        TextClassifier(*tiny(family), **options)


def test_what_is_no_classifier_is_refused():
    model, tokenizer = tiny("bert")
    with pytest.raises(ValueError, match="needs its tokenizer"):
        FastSHAP(model)
    with pytest.raises(TypeError, match="loaded Hugging Face"):
        FastSHAP("a-model-name", tokenizer=tokenizer)
    with pytest.raises(TypeError, match="fast Hugging Face tokenizer"):
        FastSHAP(model, tokenizer=str.split)
    with pytest.raises(TypeError, match="BertModel is not supported as a classifier"):
        quick_fit(FastSHAP(model.bert, tokenizer=tokenizer), TEXTS)


def test_a_closure_around_a_transformer_gets_a_warning(cue_model, cue_texts):
    model, tokenizer = cue_model
    batch = tokenizer(cue_texts, padding=True, return_tensors="pt")

    def predict(ids, attention_mask):
        return model(ids, attention_mask=attention_mask).logits

    with pytest.warns(UserWarning, match="hidden states are out of reach.*TextClassifier"):
        quick_fit(
            FastSHAP(predict),
            batch["input_ids"],
            baselines=0,
            additional_forward_args=batch["attention_mask"],
        )


def test_tensor_models_do_not_import_transformers():
    program = (
        "import sys, torch, captum_amortized as ca, captum_amortized.metrics;"
        "ca.FastSHAP(torch.nn.Linear(3, 2)).fit(torch.randn(20, 3), epochs=1);"
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
