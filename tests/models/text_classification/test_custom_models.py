"""Users' own modules and functions of token ids, SetFit models and rerankers."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from captum.attr import LayerIntegratedGradients
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

from captum_amortized import FastAblation, TextClassifier, compare, summarize
from tests.helpers import labelled_texts, quick_fit, text_models
from tests.helpers.families import TEXTS, own_logits, tiny
from tests.helpers.inside import read

PAIRS = text_models.pairs(30)


def short_fit(model, inputs, **keywords):
    return quick_fit(FastAblation(model, **keywords), inputs, epochs=1, max_queries=150)


def outputs_of(classifier, texts):
    batch = classifier.encode(texts)
    return classifier(batch.input_ids, *batch.additional_forward_args).detach()


def closures(model):
    def as_in_captums_tutorial(inputs, token_type_ids=None, position_ids=None, attention_mask=None):
        return model(inputs, attention_mask, token_type_ids, position_ids).logits

    return [
        as_in_captums_tutorial,
        lambda ids: model(ids).logits.squeeze(),  # It would read the padding of a batch.
        lambda **fields: model(**fields),
        lambda batch: (None, model(**batch).logits),
        lambda input_ids, /, segment_ids, *, mask: {
            "logits": model(input_ids, mask, segment_ids)[0]
        },
    ]


@pytest.mark.parametrize("index", range(5))
def test_a_closure_gives_the_models_own_logits_at_any_length(index):
    model, tokenizer = tiny("bert")
    found = outputs_of(TextClassifier(closures(model)[index], tokenizer), TEXTS)
    assert model.training
    assert_close(found, own_logits(model, tokenizer, TEXTS), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert", "deberta-v2", "gpt2", "bart"])
def test_the_inner_encoders_states_are_those_that_it_would_return(family):
    model, tokenizer = tiny(family)
    found = read(lambda input_ids, mask: model(input_ids, attention_mask=mask)[0], TEXTS, tokenizer)
    expected = read(model, TEXTS, tokenizer)
    assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_closures_probabilities_get_the_models_labels(cue_model, cue_texts):
    model, tokenizer = cue_model

    def predict(input_ids, attention_mask):
        return model(input_ids, attention_mask).logits.softmax(dim=1)

    explainer = quick_fit(FastAblation(predict, tokenizer=tokenizer), cue_texts, epochs=15)
    [found] = explainer.explain(["the plot was quite lovely"])
    assert explainer.backbone == "hidden"
    assert explainer.report.output == "probabilities of 2 classes"
    assert (found.label, found.top(1)[0][0]) == ("good", "lovely")


def test_a_module_without_a_transformer_is_explained_from_its_ids(cue_model, cue_texts):
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(len(cue_model[1]), 2)

        def forward(self, x, attention_mask):
            return (self.table(x) * attention_mask[..., None]).sum(dim=1)

    model = Bag()
    explainer = short_fit(model, cue_texts, tokenizer=cue_model[1])
    assert explainer.backbone == "scratch"
    found = compare(
        explainer.forward_func, ["the film"], [LayerIntegratedGradients], show_progress=False
    )
    assert found.explanations("LayerIntegratedGradients")[0].features == ("the", "film")


def test_what_cannot_be_called_is_refused_with_the_cause():
    model, tokenizer = tiny("bert")
    with pytest.raises(TypeError, match="needs an argument 'ages'"):
        TextClassifier(lambda input_ids, ages: None, tokenizer)
    with pytest.raises(TypeError, match=r"one row of outputs for each text.*\(1, 5, 16\)"):
        outputs_of(TextClassifier(lambda ids: model.bert(ids)[0], tokenizer), TEXTS)
    with pytest.raises(TypeError, match=r"Use TokenClassifier\(model"):
        TextClassifier(*text_models.tagger())
    with pytest.raises(TypeError, match="BertForMultipleChoice is not supported"):
        TextClassifier(*text_models.with_head(hf.AutoModelForMultipleChoice))
    with pytest.raises(TypeError, match=r"head=.*TextSimilarity"):
        TextClassifier(text_models.sentence_encoder())
    with pytest.raises(ValueError, match=r"'feature-extraction'.*Supported models"):
        FastAblation(hf.pipeline("feature-extraction", model.bert, tokenizer=tokenizer))
    with pytest.raises(AttributeError) as caught:
        short_fit(lambda inputs: model(inputs).logits, TEXTS, tokenizer=tokenizer)
    assert "TextClassifier(function, tokenizer)" in " ".join(caught.value.__notes__)


def test_a_setfit_model_gives_its_own_probabilities_and_labels():
    encoder, (texts, labels) = text_models.sentence_encoder(), labelled_texts(30)
    vectors = encoder.encode(texts, normalize_embeddings=True)
    head = LogisticRegression(C=100).fit(vectors, labels)
    model = SimpleNamespace(
        model_body=encoder, model_head=head, normalize_embeddings=True, labels=["bad", "good"]
    )
    encoder.train()
    found = short_fit(model, texts).explain(texts)
    assert encoder.training
    assert [x.label for x in found] == [model.labels[x] for x in head.predict(vectors)]
    expected = head.predict_proba(vectors)[:, 1].tolist()
    assert [x.probabilities[1] for x in found] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
def test_a_cross_encoders_score_is_its_own_also_after_loading(activation, tmp_path):
    model, tokenizer = text_models.reranker()
    own = text_models.in_library("CrossEncoder", model, tokenizer, activation_fn=activation)
    explainer = short_fit(TextClassifier(own, fixed=0), PAIRS)
    found = explainer.explain(PAIRS[:5])
    assert [x.value for x in found] == pytest.approx(own.predict(PAIRS[:5]).tolist(), abs=1e-4)
    assert {(x.label, x.is_score, *set(x.segments)) for x in found} == {("relevance", True, 1)}
    explainer.save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, model, tokenizer=tokenizer)
    assert [x.value for x in loaded.explain(PAIRS[:5])] == pytest.approx([x.value for x in found])
    with pytest.raises(ValueError, match=r"fitted with fixed=0.*fixed=1"):
        FastAblation.from_pretrained(tmp_path, TextClassifier(own, fixed=1))


def test_a_cross_encoder_with_another_activation_is_refused():
    own = text_models.in_library(
        "CrossEncoder", *text_models.reranker(), activation_fn=nn.Softplus()
    )
    with pytest.raises(ValueError, match=r"The CrossEncoder gives.*not supported"):
        short_fit(own, PAIRS)


def test_a_reranking_pipelines_score_is_its_own():
    model, tokenizer = text_models.reranker()
    pipeline = hf.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    [found] = short_fit(TextClassifier(pipeline, fixed=0), PAIRS).explain(PAIRS[:1])
    own = pipeline({"text": PAIRS[0][0], "text_pair": PAIRS[0][1]})
    assert found.value == pytest.approx(own["score"], abs=1e-4)


def test_a_score_ranks_and_summarizes_the_words_that_raise_it(cue_model):
    tokenizer, weights = cue_model[1], torch.zeros(len(cue_model[1]))
    weights[tokenizer.convert_tokens_to_ids(["film", "awful", "dreary"])] = torch.tensor(
        [1.0, -4, -4]
    )

    def relevance(input_ids, attention_mask):
        return (weights[input_ids] * attention_mask).sum(dim=1)

    explainer = FastAblation(TextClassifier(relevance, tokenizer, fixed=0), output="score")
    pairs = [("the plot", text) for text in text_models.texts(300)]
    quick_fit(explainer, pairs, epochs=15, max_queries=2000)
    found = explainer.explain([("the plot", "the awful film")])
    assert (found[0].value, found[0].top(1)[0][0]) == (-3, "film")
    assert summarize(found, k=1).classes["score"].drivers[0].feature == "film"


def test_a_fixed_text_needs_pairs_and_their_feature_mask():
    classifier = TextClassifier(*text_models.reranker(), fixed=0, max_length=16)
    explainer = short_fit(classifier, PAIRS)
    with pytest.raises(ValueError, match="reads pairs"):
        explainer.explain(["a lone text"])
    with pytest.raises(ValueError, match="never removed. Pass feature_mask"):
        explainer.attribute(classifier.encode(PAIRS[:1]).input_ids)
    with pytest.raises(ValueError, match="fixed must be 0 or 1"):
        TextClassifier(*text_models.reranker(), fixed="query")
    [long] = explainer.explain([("the plot", "a film " * 20)], windows=True)
    assert long.features == ("a", "film") * 20
