"""Methods that predict: with a model to mimic, and as classifiers of their own."""

import copy

import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation
from torch.testing import assert_close

from captum_amortized import (
    A2R,
    RNP,
    SEAT,
    AmortizedAttribution,
    FastSHAP,
    HardKuma,
    NotFittedError,
    TextClassifier,
    ThreePlayer,
    VanillaAttention,
    metrics,
)
from captum_amortized import testing as problems
from captum_amortized.text.features import batch_features
from captum_amortized.training import Batch
from tests.helpers import Counting, context_of, labelled_texts, linear, own_fit, quick_fit, rows

UNSEEN, CUES = problems.planted_texts(50, seed=1)
TRUTH = [problems.CUES[cue] for cue in CUES]


@pytest.fixture(scope="module")
def a2r():
    return own_fit(
        A2R(None, width=16, label_names=["bad", "good"]), 300, epochs=10, learning_rate=0.01
    )


@pytest.mark.parametrize("method", [A2R, RNP, ThreePlayer, HardKuma, VanillaAttention, SEAT])
def test_a_classifier_learns_from_labels_and_comes_back_alone(method, tmp_path):
    explainer = own_fit(method(None, width=16), 300, epochs=10, learning_rate=0.01)
    assert explainer.predict(UNSEEN).tolist() == TRUTH
    found = [
        cue in dict(x.top(0.2)) for cue, x in zip(CUES, explainer.explain(UNSEEN), strict=True)
    ]
    assert np.mean(found) >= 0.8
    assert "agree with the labels: 100.0%" in str(explainer.report)

    explainer.save_pretrained(tmp_path)
    loaded = AmortizedAttribution.from_pretrained(tmp_path)
    assert type(loaded) is method
    assert loaded.explain([*UNSEEN, "", "Zebra!"]) == explainer.explain([*UNSEEN, "", "Zebra!"])
    assert loaded.report == explainer.report


def test_an_introspective_generator_reads_its_classifier_and_never_the_label(tmp_path):
    explainer = ThreePlayer(None, width=16, introspective=True)
    own_fit(explainer, 300, epochs=10, learning_rate=0.01).save_pretrained(tmp_path)
    loaded = ThreePlayer.from_pretrained(tmp_path)
    assert loaded.predict(UNSEEN).tolist() == TRUTH
    assert loaded.explain(UNSEEN) == explainer.explain(UNSEEN)
    batch = Batch(batch_features(loaded.forward_func.encode(UNSEEN)), loaded._fitted().runner, ())
    assert loaded.networks["classifier"](batch, batch.valid).argmax(dim=1).tolist() == TRUTH
    scores, batch.outputs = loaded.rank(batch), 30 * rows(50, 2)
    assert torch.equal(loaded.rank(batch), scores)
    loaded.networks["classifier"].forward = lambda *_: batch.outputs
    assert not torch.allclose(loaded.rank(batch), scores, atol=1e-3)


def test_an_introspective_generator_reads_a_given_models_prediction():
    for introspective, n_calls in [(False, 0), (True, 7)]:
        model = Counting(linear)
        explainer = quick_fit(ThreePlayer(model, introspective=introspective), rows(30), epochs=1)
        model.examples = 0
        explainer.attribute(rows(7))
        assert model.examples == n_calls


def test_explanations_carry_the_prediction_made_from_the_rationale(a2r):
    text = "the film was quite DREARY and overlong"
    [explanation] = a2r.explain([text])
    assert explanation.label == "bad"
    assert explanation.probabilities == pytest.approx(a2r.predict_proba([text])[0].tolist())
    top = dict(explanation.top(0.2))
    rationale = " ".join(word for word in explanation.features if word in top)
    whole = copy.copy(a2r)
    whole.k = 1.0
    assert_close(whole.predict_proba([rationale]), a2r.predict_proba([text]))


def test_captum_and_the_metrics_can_call_the_classifier(a2r):
    classifier = a2r.forward_func
    batch = classifier.encode(["a superb story, Zebra", "awful"])
    assert_close(classifier(batch.input_ids).softmax(dim=1), a2r.predict_proba(batch.texts))
    ablated = FeatureAblation(classifier).attribute(batch.input_ids, target=1, **context_of(batch))
    both = classifier(classifier.encode([batch.texts[0], "a story, Zebra"]).input_ids)
    assert ablated[0, 1].item() == pytest.approx((both[0, 1] - both[1, 1]).item(), abs=1e-5)

    batch = classifier.encode(UNSEEN)
    scores = a2r.attribute(batch.input_ids, **context_of(batch))
    found = metrics.comprehensiveness(classifier, batch.input_ids, scores, **context_of(batch))
    assert found.mean().item() == pytest.approx(a2r.evaluate(UNSEEN).comprehensiveness, abs=1e-5)


def test_another_method_can_explain_the_classifier(a2r, tmp_path):
    explainer = quick_fit(FastSHAP(a2r.forward_func), labelled_texts(100)[0])
    explainer.save_pretrained(tmp_path)
    loaded = FastSHAP.from_pretrained(tmp_path, a2r.forward_func)
    assert [x.target for x in loaded.explain(UNSEEN)] == TRUTH


def test_agreement_is_with_the_labels_that_are_given(a2r):
    wrong = [1 - label for label in TRUTH[:10]] + TRUTH[10:]
    assert a2r.evaluate(UNSEEN, labels=wrong).agreement == pytest.approx(0.8)
    assert a2r.evaluate(UNSEEN).agreement is None
    options = {"validation": UNSEEN, "validation_labels": wrong, "init_from": a2r}
    report = own_fit(A2R(None, width=16), learning_rate=1e-9, **options).report
    assert (report.agreement, report.agrees_with) == (pytest.approx(0.8), "labels")


@pytest.mark.parametrize("method", [A2R, SEAT])
def test_a_mimics_agreement_is_with_its_model(method):
    unseen = rows(60, seed=1)
    explainer = quick_fit(method(linear), rows(100), validation=unseen, max_queries=3000)
    agreement = (explainer.predict(unseen) == linear(unseen).argmax(dim=1)).float().mean().item()
    assert 0 < agreement < 1
    for report in (explainer.report, explainer.evaluate(unseen)):
        assert (report.agreement, report.agrees_with) == (pytest.approx(agreement), "model")


def test_given_vectors_stay_fixed_and_serve_words_that_training_never_saw(tmp_path):
    words = sorted(set(" ".join(labelled_texts(100)[0]).split()))
    vectors = dict(zip(words, rows(len(words), 8).tolist(), strict=True))
    vectors |= {"glorious": vectors["superb"], "dire": vectors["awful"]}
    own_fit(
        A2R(None, vectors=vectors, width=16), 300, epochs=10, learning_rate=0.02
    ).save_pretrained(tmp_path)
    loaded = A2R.from_pretrained(tmp_path)
    assert loaded.predict(["a Glorious film", "a dire film"]).tolist() == [1, 0]
    classifier = loaded.forward_func
    assert classifier.embed(classifier.encode("film").input_ids).tolist() == [[vectors["film"]]]


def test_a_pretrained_backbone_is_handed_back_and_checked(cue_model, tmp_path):
    encoder = cue_model[0].bert
    explainer = own_fit(RNP(None, backbone=encoder, tokenizer=cue_model[1]))
    explainer.save_pretrained(tmp_path)
    pairs = [("a lovely film", "the plot"), "overture " * 100]
    loaded = RNP.from_pretrained(tmp_path, backbone=encoder)
    assert loaded.explain(pairs) == explainer.explain(pairs)
    assert len(loaded.explain(pairs)[1].scores) == 100
    encoder.get_input_embeddings().weight.data.normal_()
    with pytest.raises(ValueError, match="different backbone"):
        RNP.from_pretrained(tmp_path, backbone=encoder)
    with pytest.raises(ValueError, match="takes no model"):
        RNP.from_pretrained(tmp_path, cue_model[0], backbone=encoder)


def test_sentences(cue_model):
    texts, labels = labelled_texts(300)
    filler = ["the plot", "a film and a story"]
    documents = ["! ".join([*filler[: i % 3], x, *filler[i % 3 :]]) for i, x in enumerate(texts)]
    explainer = A2R(None, granularity="sentence", k=1, width=16)
    quick_fit(explainer, documents, labels=labels, epochs=12, learning_rate=0.01, max_queries=None)
    [explanation] = explainer.explain(["The plot! It was superb! A film and a story!"])
    assert (explanation.top(1)[0][0], explanation.target) == ("It was superb!", 1)
    mimic = A2R(cue_model[0], tokenizer=cue_model[1], granularity="sentence")
    assert mimic.forward_func.granularity == "sentence"


@pytest.mark.parametrize("method", [A2R, SEAT])
def test_several_labels_and_numbers(method):
    texts, labels = labelled_texts(300)
    options = {"epochs": 10, "learning_rate": 0.01, "max_queries": None}
    both = quick_fit(method(None, width=16), texts, labels=[[y, 1 - y] for y in labels], **options)
    assert both.predict(UNSEEN).tolist() == [[y, 1 - y] for y in TRUTH]
    stars = quick_fit(
        method(None, width=16), texts, labels=[1.5 + 300 * y for y in labels], **options
    )
    assert stars.predict(UNSEEN)[:, 0].tolist() == pytest.approx([300 * y for y in TRUTH], abs=60)
    assert stars.report.agreement is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": None}, r"learns from fit\(labels"),
        ({"labels": [1] * 60}, "Every label is 1"),
        ({"labels": [-1, 1] * 30}, "whole number from 0 to 1"),
        ({"labels": [0, 2019] * 30}, "more classes than inputs"),
        ({"max_queries": 500}, "there is none"),
        ({"validation": UNSEEN, "validation_labels": [7] * 50}, "whole number from 0 to 1"),
    ],
)
def test_a_refused_fit_leaves_the_classifier_as_it_was(options, message):
    explainer = A2R(None)
    with pytest.raises(ValueError, match=message):
        own_fit(explainer, **options)
    with pytest.raises(NotFittedError):
        explainer.predict(["a film"])
    with pytest.raises(NotFittedError):
        explainer.forward_func(torch.zeros(1, 1))


def test_contradictory_keywords(cue_model):
    model, tokenizer = cue_model
    for forward_func, keywords, message in [
        (None, {"backbone": "hidden"}, "there is none"),
        (None, {"backbone": model}, "needs its tokenizer"),
        (None, {"finetune": True}, "needs a Hugging Face encoder"),
        (None, {"vectors": {"a": [1]}, "tokenizer": tokenizer}, "own vocabulary"),
        (None, {"label_names": ["one", "two", "three"], "output": "multilabel"}, "3 names"),
        (None, {"vectors": {"a": [1], "b": [1, 2]}}, "of one length"),
        (linear, {"vectors": {"a": [1]}}, "forward_func=None"),
        (TextClassifier(model, tokenizer), {"granularity": "token"}, "contradicts"),
    ]:
        with pytest.raises(ValueError, match=message):
            own_fit(A2R(forward_func, **keywords))


@pytest.mark.parametrize("method", [A2R, RNP, ThreePlayer, HardKuma, VanillaAttention])
def test_a_generator_on_hidden_states_never_learns_together_with_its_predictor(method, cue_model):
    def spans(**keywords):
        explainer = method(cue_model[0], tokenizer=cue_model[1], **keywords)
        return [phase.span for phase in explainer.recipe().phases]

    assert spans() == spans(backbone="embeddings", debias="pretraining") == [(0, 0.5), (0.5, 1)]
    assert spans(debias=None) == spans(backbone="embeddings") == [(0, 1)]
