"""The main job, on the real model and real sentences."""

import copy

import pandas as pd
import pytest
import torch
from transformers import pipeline

from captum_amortized import AmortizedAttribution, FastSHAP, explain
from captum_amortized.demo import MODEL


@pytest.fixture(scope="module")
def explainer(data_folder):
    texts = pd.read_parquet(data_folder / "sst2" / "train.parquet")["text"]
    short = texts[texts.str.len() < 60]
    classifier = pipeline("text-classification", MODEL)
    return FastSHAP(classifier).fit(short, max_queries=2500, show_progress=False)


def test_a_small_fit_beats_random_and_finds_sentiment(explainer):
    report = explainer.report
    assert report.comprehensiveness > report.random.comprehensiveness + 0.2
    good, bad = explainer.explain(["The cast is wonderful.", "The plot is dull."])
    assert (good.label, good.top(1)[0][0]) == ("POSITIVE", "wonderful")
    assert (bad.label, bad.top(1)[0][0]) == ("NEGATIVE", "dull")


def test_a_cast_model_is_recognised_and_a_changed_one_is_not(explainer, tmp_path):
    explainer.save_pretrained(tmp_path)
    model, tokenizer = explainer.forward_func.model, explainer.forward_func.tokenizer
    cast = copy.deepcopy(model).bfloat16()
    loaded = AmortizedAttribution.from_pretrained(tmp_path, cast, tokenizer=tokenizer)
    assert loaded.explain(["The plot is dull."])[0].top(1)[0][0] == "dull"

    changed = copy.deepcopy(model)
    with torch.no_grad():
        for weight in changed.distilbert.transformer.layer.parameters():
            weight += 0.1 * weight.std() * torch.randn_like(weight)
    with pytest.raises(ValueError, match="different model"):
        AmortizedAttribution.from_pretrained(tmp_path, changed, tokenizer=tokenizer)


def test_sentences_with_several_words_of_praise_or_blame_pass_their_checks(explainer):
    texts = [
        "A warm, funny film with a wonderful cast.",
        "Brilliant acting, a clever script and gorgeous music.",
        "Charming, moving and beautifully made.",
        "The food was cold, bland and horribly overpriced.",
        "An ugly, boring and pointless sequel.",
    ]
    found = explain(explainer.forward_func, texts, verify=True)
    assert [x.check.passed for x in found] == [True] * 5
