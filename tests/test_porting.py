"""The recipes for users of Captum, shap and LIME run, and their likely mistakes get advice."""

import copy

import matplotlib.pyplot as plt
import pytest
import torch
import transformers
from captum.attr import TextTemplateInput

from captum_amortized import (
    L2X,
    FastAblation,
    GateGradients,
    LanguageModel,
    Prompt,
    explain,
)
from captum_amortized.testing import cue_classifier
from tests.helpers import language_models
from tests.helpers.families import own_logits
from tests.test_docs import example

TEXT = "the plot was quite lovely"


@pytest.fixture(scope="module")
def ran(cue_texts):
    model, tokenizer = cue_model = copy.deepcopy(cue_classifier())
    model.config.label2id = {"bad": 0, "good": 1}  # shap needs it.
    names = dict(zip(("llm", "llm_tokenizer"), language_models.reader(), strict=True))
    names |= {"model": model, "tokenizer": tokenizer, "text": TEXT, "texts": cue_texts}
    names["classifier"] = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, top_k=None
    )
    names["predict_proba"] = lambda x: own_logits(*cue_model, x).softmax(dim=1).detach().numpy()
    code = example("docs/captum.md").replace(".fit(texts", ".fit(texts, epochs=6, max_queries=3000")
    exec(code, names)
    plt.close("all")
    return names


def test_the_layer_recipe_finds_the_same_word(ran):
    assert ran["after"].shape == ran["before"].shape
    assert ran["after"].argmax() == ran["before"].argmax() == 1 + TEXT.split().index("lovely")
    assert ran["explanation"].top(1)[0][0] == "lovely"


def test_the_template_recipe_finds_the_same_value(ran):
    assert ran["traced"].features == ("came", "red")
    assert torch.tensor(ran["traced"].scores).argmax() == ran["result"].seq_attr.argmax() == 1
    own, _ = language_models.own_call(
        *language_models.reader(), ran["template"].to_model_input(), " red"
    )
    assert ran["traced"].value == pytest.approx(own.sum().item(), abs=1e-4)


def test_the_shap_recipe_finds_the_same_word_and_starts_from_an_empty_text(ran, cue_model):
    before, after = ran["shap_values"][0], ran["converted"][0]
    assert before.data[before.values.argmax()] == after.data[after.values.argmax()] == "lovely"
    whole, empty = own_logits(*cue_model, [TEXT, ""]).diff()[:, 0].tolist()
    assert after.base_values == pytest.approx(empty, abs=1e-3)
    assert after.base_values + ran["frame"]["score"].sum() == pytest.approx(whole, abs=1e-3)


def test_the_lime_recipe_finds_the_same_word(ran):
    assert ran["weights"][0][0] == ran["found"].top(1)[0][0] == "lovely"


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("FastAblation(model, layer)", "No layer is needed"),
        ("L2X(model, layer=layer)", "No layer is needed"),
        ("GateGradients(model, layer)", "No layer is needed"),
        ("explain(model, layer)", "No layer is needed"),
        ("explain(model, [text], layer=layer)", "No layer is needed"),
        ("FastAblation(model, tokenizer)", "tokenizer=... No masker"),
        ("FastAblation(model, masker=None)", "Words are deleted"),
        ("FastAblation(model, tokeniser=tokenizer)", "Did you mean 'tokenizer'"),
        ("explain(model, [text], tokenizer=tokenizer, num_samples=9)", "raise queries="),
        ("GateGradients(model, layer=layer)", "No layer is needed"),
        ("FastAblation(model, baselines=0)", "explainer's fit"),
        ("explain(model, [text], verfy=True)", "Did you mean 'verify'"),
        ("explainer.explain([text], queries=8)", "calls it refine"),
        ("explainer.attribute(ids, verify=True)", "Pass it to explain"),
        ("explain(text, len)", "the model first"),
        ("explainer.attribute(ids, baselines=0)", "leave them out"),
        ("explainer.explain(ids)", "Only attribute.. takes token ids"),
        ("explainer.explain(tokenizer([text]))", "Only attribute.. takes token ids"),
        ("explainer.explain([text], num_features=3)", r"top\(k\)"),
        ("explainer.explain_instance(text, len)", r"Call explain\(\[text\]\)"),
        ("explainer.shap_values([text])", "to_shap"),
        ("explain(llm, template)", "their spans as granularity"),
        ("explain(llm, [prompt], target='red')", r"goes into Prompt\("),
        ("explain(llm, [prompt], skip_tokens=[1])", "never removes the template"),
    ],
)
def test_a_likely_mistake_names_the_way(call, advice, cue_model, text_explainer):
    model, tokenizer = cue_model
    names = {x.__name__: x for x in (FastAblation, L2X, GateGradients, explain)}
    names |= {"model": model, "tokenizer": tokenizer, "text": TEXT, "explainer": text_explainer}
    names |= {"layer": model.get_input_embeddings(), "ids": torch.tensor([tokenizer.encode(TEXT)])}
    names |= {"template": TextTemplateInput("{}", ["a"]), "prompt": Prompt("It was red.", "what")}
    names["llm"] = LanguageModel(*language_models.reader()) if "llm" in call else None
    with pytest.raises((TypeError, ValueError), match=advice):
        eval(call, names)
