"""A pipeline's own settings decide the explained prediction, before and after saving."""

import pytest
import transformers as hf

from captum_amortized import FastSHAP
from tests.helpers import quick_fit
from tests.helpers.families import TEXTS, tiny

PAIRS = [("The cast is fine, the plot is not.", "Who wrote this?"), ("no", "Slow at first")]


class Calibrated(hf.TextClassificationPipeline):
    def postprocess(self, model_outputs, **options):
        best = super().postprocess({"logits": model_outputs["logits"] / 3}, **options)
        return best | {"label": best["label"].lower()}


class Thresholded(hf.TextClassificationPipeline):
    def postprocess(self, model_outputs, **options):
        score = float(model_outputs["logits"][0].softmax(dim=0)[1])
        return {"label": "LABEL_1" if score > 0.999 else "LABEL_0", "score": score}


class Cautious(hf.TextClassificationPipeline):
    def postprocess(self, model_outputs, **options):
        scores = model_outputs["logits"][0].softmax(dim=0)
        chosen = int(scores[1] > 0.8)
        return {"label": f"LABEL_{chosen}", "score": float(scores[chosen])}


class Anonymizing(hf.TextClassificationPipeline):
    def preprocess(self, inputs, **options):
        return super().preprocess(inputs.replace("OAuth2", "it"), **options)


class Unlabelled(hf.TextClassificationPipeline):
    def postprocess(self, model_outputs, **options):
        return model_outputs["logits"]


def pipeline_of(family="bert", cls=hf.TextClassificationPipeline, config=None, **settings):
    model, tokenizer = tiny(family, **{"num_labels": 3} | (config or {}))
    tokenizer = tokenizer.__class__.from_pretrained(tokenizer.name_or_path)
    return cls(model=model.eval(), tokenizer=tokenizer, task="text-classification", **settings)


def fitted(model, texts=TEXTS):
    return quick_fit(FastSHAP(model), texts * 6, max_queries=200, epochs=1)


def assert_same_answers(explainer, pipeline, texts):
    for text, found in zip(texts, explainer.explain(texts), strict=True):
        own = pipeline(text if isinstance(text, str) else {"text": text[0], "text_pair": text[1]})
        while isinstance(own, list):
            own = own[0]
        assert (found.label, found.probability) == (
            own["label"],
            pytest.approx(own["score"], abs=1e-4),
        )


@pytest.mark.parametrize(
    ("settings", "texts"),
    [
        ({"function_to_apply": "sigmoid", "top_k": None}, TEXTS),
        (
            {
                "function_to_apply": "softmax",
                "config": {"problem_type": "multi_label_classification"},
            },
            TEXTS,
        ),
        ({"max_length": 6, "truncation": True, "top_k": 2}, TEXTS),
        ({"max_length": 10, "truncation": "only_first"}, PAIRS),
        ({"add_special_tokens": False, "return_token_type_ids": False}, PAIRS),
        ({"padding": "max_length", "max_length": 24, "padding_side": "left"}, TEXTS),
        ({"cls": Calibrated}, TEXTS),
        ({"function_to_apply": "sigmoid", "config": {"id2label": dict(enumerate("aba"))}}, TEXTS),
    ],
)
def test_the_label_and_score_are_the_pipelines(settings, texts, tmp_path):
    pipeline = pipeline_of(**settings)
    explainer = fitted(pipeline, texts)
    assert pipeline.tokenizer.backend_tokenizer.truncation is None
    assert_same_answers(explainer, pipeline, texts)
    explainer.save_pretrained(tmp_path)
    assert_same_answers(FastSHAP.from_pretrained(tmp_path, pipeline), pipeline, texts)
    bare = FastSHAP.from_pretrained(tmp_path, pipeline.model, tokenizer=pipeline.tokenizer)
    assert_same_answers(bare, pipeline, texts)


def test_one_output_without_an_activation_is_a_value():
    pipeline = pipeline_of(config={"num_labels": 1}, function_to_apply="none")
    [found] = fitted(pipeline).explain(TEXTS[1])
    assert found.value == pytest.approx(pipeline(TEXTS[1])[0]["score"], abs=1e-4)


@pytest.mark.parametrize(
    ("cls", "step"), [(Thresholded, "postprocess"), (Anonymizing, "preprocess")]
)
def test_a_step_that_cannot_be_followed_is_named(cls, step):
    with pytest.raises(ValueError, match=f"pipeline's own {step}"):
        fitted(pipeline_of(cls=cls))


def test_a_threshold_is_found_although_no_text_of_the_fit_is_near_it():
    pipeline = pipeline_of(cls=Cautious, config={"num_labels": 2})
    pipeline.model.classifier.bias.data[1] += 20
    with pytest.raises(ValueError, match=r"pipeline gives.*for \{'logits'.*own postprocess"):
        fitted(pipeline)


def test_a_pipeline_without_labels_gets_a_warning():
    with pytest.warns(UserWarning, match="no label and score"):
        fitted(pipeline_of(cls=Unlabelled))


def test_loading_refuses_a_pipeline_with_other_settings(tmp_path):
    fitted(pipeline_of()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="(?i)settings.*sigmoid"):
        FastSHAP.from_pretrained(tmp_path, pipeline_of(function_to_apply="sigmoid"))
    with pytest.raises(ValueError, match="reads 40 tokens.*max_length=66"):
        FastSHAP.from_pretrained(tmp_path, pipeline_of(max_length=40))
