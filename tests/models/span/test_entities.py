"""Token classifiers, against the pipeline's own entities and scores."""

import pytest
import torch
import transformers as hf
from captum.attr import IntegratedGradients, LayerIntegratedGradients

from captum_amortized import L2X, Entity, FastAblation, TokenClassifier, compare, refine_corpus
from tests.helpers import context_of, count_examples, quick_fit, text_models
from tests.helpers.families import TEXTS
from tests.helpers.inside import encoded


@pytest.fixture(scope="module")
def explainer():
    classifier = TokenClassifier(*text_models.tagger())
    return quick_fit(FastAblation(classifier), text_models.texts(40), epochs=1, max_queries=200)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("strategy", [None, "simple", "first", "average", "max"])
def test_the_entities_labels_and_scores_are_the_pipelines(family, strategy):
    model, tokenizer = text_models.tagger(family)
    pipeline = hf.pipeline(
        "ner", model, tokenizer=tokenizer, aggregation_strategy=strategy, device="cpu"
    )
    own = [(text, x) for text in TEXTS for x in pipeline(text)]
    classifier = TokenClassifier(pipeline)
    entities = classifier.entities(TEXTS)
    assert len(entities) > len(TEXTS)
    assert entities == [Entity(text, x["start"], x["end"]) for text, x in own]
    batch = classifier.encode(entities)
    scores, labels = (
        classifier(batch.input_ids, *batch.additional_forward_args).sigmoid().max(dim=1)
    )
    assert [classifier.labels[x] for x in labels] == [
        x.get("entity_group") or x["entity"] for _, x in own
    ]
    assert scores.tolist() == pytest.approx([float(x["score"]) for _, x in own], abs=1e-4)
    first_letters = [Entity(text, 0, 1) for text in [*TEXTS, *text_models.texts(5)]]
    quick_fit(FastAblation(pipeline), first_letters, epochs=1, max_queries=100)  # No refusal.


def test_a_pipeline_with_a_rule_of_its_own_is_refused():
    class Halved(hf.TokenClassificationPipeline):
        def postprocess(self, outputs, **settings):
            return [x | {"score": x["score"] / 2} for x in super().postprocess(outputs, **settings)]

    model, tokenizer = text_models.tagger()
    with pytest.raises(ValueError, match="pipeline's own postprocess"):
        quick_fit(
            FastAblation(Halved(model=model, tokenizer=tokenizer, task="ner", device="cpu")), TEXTS
        )


def test_tags_that_end_an_entity_are_followed():
    tags = ["O", "B-LOC", "E-LOC", "S-LOC", "I-LOC"]
    model, tokenizer = text_models.tagger(tags=tags)
    chosen = torch.eye(5)[[0, 1, 2, 3, 0, 1, 4, 2, 0]]
    model.classifier.register_forward_hook(
        lambda _, __, x: chosen[: x.shape[1]].expand_as(x) if x.shape[1] == 9 else x
    )
    found = TokenClassifier(model, tokenizer).entities(["new york paris to rio de janeiro"])
    assert [x.phrase for x in found] == ["new york", "paris", "rio de janeiro"]


def test_the_entity_is_shown_and_has_no_features(explainer):
    [found] = explainer.explain([Entity("She left <b>New York</b> today", 12, 20)])
    assert found.features == ("She", "left", "<", "b", ">", "<", "/", "b", ">", "today")
    assert found.to_dict()["focus"] == [12, 20]
    assert "New York" in found.to_html()
    assert "<b>New" not in found.to_html()


def test_a_sentence_keeps_its_words_on_both_sides_of_the_entity():
    classifier = TokenClassifier(*text_models.tagger(), granularity="sentence")
    batch = classifier.encode([Entity("It rained. She left Paris at noon.", 20, 25)])
    assert batch.features(0) == ("It rained.", "She left", "at noon.")


def test_one_pass_serves_every_entity_of_a_text_and_finds_that_of_a_bare_text(explainer):
    classifier = explainer.forward_func
    entities = classifier.entities(TEXTS[1:2])
    alone = [x for entity in entities for x in explainer.explain([entity])]
    sizes = count_examples(classifier.model)
    together, [bare] = explainer.explain(entities), explainer.explain(TEXTS[1:2])
    assert (len(entities) > 1, sizes) == (True, [1, 1])
    best = max(alone, key=lambda x: x.probability)
    for found, expected in zip([*together, bare], [*alone, best], strict=True):
        assert (found.focus, found.label) == (expected.focus, expected.label)
        assert found.scores == pytest.approx(expected.scores, abs=1e-4)


def test_one_query_serves_every_entity_of_a_text():
    model, tokenizer = text_models.tagger()
    entities = [Entity("a film was lovely", 0, 1), Entity("a film was lovely", 11, 17)]
    explained, features = encoded(model, entities, tokenizer)
    keep = ~torch.eye(3)[[0, 1]].bool()  # Both lose "film".
    classifier = TokenClassifier(model, tokenizer)
    batch = classifier.encode([Entity("a was lovely", 0, 1), Entity("a was lovely", 6, 12)])
    expected = classifier(batch.input_ids, *batch.additional_forward_args)
    with torch.no_grad():
        explained.predict(features)  # The first call tries the ways of batching.
        sizes = count_examples(model)
        torch.testing.assert_close(explained.predict(features, keep), expected)
    assert sizes == [1]
    assert all(torch.equal(*x) for x in features.split_key()), "they must be held out together"


def test_choosing_entities_is_counted_and_recorded(tmp_path):
    model, tokenizer = text_models.tagger()
    classifier, texts = TokenClassifier(model, tokenizer), text_models.texts(200)
    classifier.entities(["The first call tries the ways of batching."])
    sizes = count_examples(model)
    options = {"epochs": 1, "max_queries": 200, "checkpoint_dir": tmp_path}
    first = quick_fit(FastAblation(classifier), texts, **options)
    assert sum(sizes) <= first.report.queries <= 200
    assert first.report.word_list is None
    sizes.clear()
    again = quick_fit(FastAblation(classifier), texts, **options)
    assert sum(sizes) <= 8
    assert again.explain(TEXTS) == first.explain(TEXTS)


def test_every_call_takes_bare_texts_and_empty_ones(explainer):
    texts = [*TEXTS, ""]
    found = explainer.explain(texts, readout="shapley", verify=True, refine=2)
    assert [x.focus is None for x in found] == [False] * len(TEXTS) + [True]
    assert [x.focus for x in refine_corpus(explainer, texts, 8)] == [x.focus for x in found]
    assert explainer.evaluate(texts).n_inputs == len(texts)
    keep = torch.ones(1, len(found[1].features), dtype=torch.bool)
    [whole] = explainer.what_if(texts[1:2], [keep])
    assert float(torch.as_tensor(whole).sigmoid()) == pytest.approx(found[1].probability, abs=1e-4)


def test_captums_calls_need_the_focus(explainer):
    classifier, entities = explainer.forward_func, [Entity(TEXTS[1], 2, 6)]
    batch = classifier.encode(entities)
    scores = explainer.attribute(batch.input_ids, **context_of(batch))
    assert not scores[batch.focus > 0].any()
    assert float(scores[0, 1]) == pytest.approx(explainer.explain(entities)[0].scores[0], abs=1e-5)
    with pytest.raises(ValueError, match="which span is meant"):
        explainer.attribute(batch.input_ids)
    methods = {"inputs": IntegratedGradients, "layer": LayerIntegratedGradients}
    found = compare(classifier, entities, methods, queries=4, show_progress=False)
    first, second = (found.explanations(name)[0].scores for name in methods)
    assert all(first)
    assert first == pytest.approx(second, abs=1e-4)


def test_what_cannot_work_is_refused(explainer):
    classifier, long = explainer.forward_func, "a film " * 40
    for start, end in [(3, 3), (-1, 2), (0, 99), (0.0, 2)]:
        with pytest.raises(ValueError, match="0 <= start < end <= 6"):
            Entity("a film", start, end)
    with pytest.raises(ValueError, match="beyond max_length=66"):
        explainer.explain([Entity(long, len(long) - 5, len(long) - 1)])
    with pytest.raises(ValueError, match="windows=True is not supported"):
        explainer.explain([long], windows=True)
    with pytest.raises(ValueError, match="reads single texts"):
        explainer.explain([("a", "b")])
    with pytest.raises(ValueError, match="needs backbone='hidden'"):
        FastAblation(classifier, backbone="embeddings")
    with pytest.raises(ValueError, match="trains a predictor"):
        quick_fit(L2X(classifier), TEXTS)
    with pytest.raises(TypeError, match="BertForSequenceClassification is not supported"):
        TokenClassifier(*text_models.reranker())
