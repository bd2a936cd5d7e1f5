"""Zero-shot classifiers, against the pipeline's own scores."""

import copy

import pytest
import torch
import transformers as hf
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from torch.testing import assert_close

from captum_amortized import FastAblation, ZeroShotClassifier, compare
from tests.helpers import quick_fit, text_models
from tests.helpers.families import TEXTS, tiny
from tests.helpers.inside import first_estimates

TASK = "zero-shot-classification"
LABELS = ["art", "food, drink and other things", "sport"]


def pipeline_of(family="bert", kind=hf.ZeroShotClassificationPipeline, **settings):
    model, tokenizer = text_models.nli(family)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length = 32
    return kind(model=model, tokenizer=tokenizer, device="cpu", task=TASK, **settings)


@pytest.mark.parametrize("family", ["bert", "roberta", "bart"])
@pytest.mark.parametrize(
    "settings",
    [
        {"candidate_labels": LABELS},
        {"candidate_labels": LABELS, "multi_label": True, "hypothesis_template": "About {}?"},
        {"candidate_labels": ["art"]},
    ],
)
def test_the_scores_are_the_pipelines_also_for_a_text_that_is_cut(family, settings):
    pipeline, texts = pipeline_of(family, **settings), [*TEXTS[:3], " ".join(TEXTS)]
    classifier = ZeroShotClassifier(pipeline)
    batch = classifier.encode(texts)
    logits = classifier(batch.input_ids, *batch.additional_forward_args)
    found = logits.sigmoid() if classifier.multi_label else logits.softmax(dim=1)
    own = [dict(zip(x["labels"], x["scores"], strict=True)) for x in pipeline(texts)]
    expected = torch.tensor([[x[label] for label in classifier.labels] for x in own])
    assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert batch.truncated == (False, False, False, True)


def test_a_saved_explainer_keeps_its_labels(tmp_path):
    model, tokenizer = text_models.nli()
    classifier = ZeroShotClassifier(model, tokenizer, labels=LABELS, multi_label=True)
    explainer = quick_fit(FastAblation(classifier), text_models.texts(30), max_queries=150)
    explainer.save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, model, tokenizer=tokenizer)
    assert loaded.explain(TEXTS, "sport") == explainer.explain(TEXTS, "sport")
    with pytest.raises(ValueError, match="fitted with labels="):
        FastAblation.from_pretrained(
            tmp_path, ZeroShotClassifier(model, tokenizer, labels=["a", "b"])
        )


def test_gradients_reach_the_texts_embeddings_by_either_route():
    classifier = ZeroShotClassifier(*text_models.nli(), labels=LABELS)
    methods = {"inputs": IntegratedGradients, "layer": LayerIntegratedGradients}
    found = compare(classifier, TEXTS[:2], methods, queries=4, show_progress=False)
    first, second = (found.explanations(name)[1].scores for name in methods)
    assert any(first)
    assert first == pytest.approx(second, abs=1e-4)


def test_a_pipeline_with_a_rule_of_its_own_is_refused():
    class Flattened(hf.ZeroShotClassificationPipeline):
        def postprocess(self, outputs, **settings):
            return super().postprocess(outputs, **settings) | {"scores": [1 / 3] * 3}

    with pytest.raises(ValueError, match="pipeline's own postprocess"):
        quick_fit(FastAblation(pipeline_of(kind=Flattened, candidate_labels=LABELS)), TEXTS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs its candidate labels"),
        ({"labels": "art"}, "list of different"),
        ({"labels": ["art", "art"]}, "list of different"),
        ({"labels": LABELS, "hypothesis_template": "It is {topic}."}, "must hold one {}"),
        ({"labels": LABELS, "max_length": 8}, "no room"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ZeroShotClassifier(*text_models.nli(), **settings)


def test_other_models_and_inputs_are_refused():
    with pytest.raises(ValueError, match="label named 'entailment'"):
        ZeroShotClassifier(*tiny("bert"), labels=LABELS)
    with pytest.raises(ValueError, match="reads single texts"):
        ZeroShotClassifier(*text_models.nli(), labels=LABELS).encode([("a", "b")])


@torch.no_grad()
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_the_word_that_names_the_likeliest_label_has_the_highest_first_estimate(family):
    labels = ["art", "food", "sport"]
    pipeline, text = pipeline_of(family, candidate_labels=labels), "on art food sport"
    [estimates] = first_estimates(pipeline, [text])
    assert text.split()[estimates.argmax()] == pipeline(text)["labels"][0]
