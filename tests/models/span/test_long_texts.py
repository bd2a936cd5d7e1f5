"""Taggers on texts with many entities, and on texts that need several windows."""

import pytest
import transformers as hf

from captum_amortized import FastAblation, TokenClassifier
from tests.helpers import count_examples, quick_fit, text_models
from tests.helpers.families import TEXTS

LONG = " ".join(TEXTS * 2)


def fitted(model):
    return quick_fit(FastAblation(model), text_models.texts(8), epochs=1, max_queries=100)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize(
    ("family", "strategy", "stride"),
    [("bert", "simple", 0), ("bert", "max", 5), ("bert", "average", 20), ("roberta", "simple", 9)],
)
def test_entities_in_windows_have_the_pipelines_spans_and_scores(
    family, strategy, stride, tmp_path, monkeypatch
):
    model, tokenizer = text_models.tagger(family)
    monkeypatch.setattr(tokenizer, "model_max_length", 32)
    pipeline = hf.pipeline(
        "ner",
        model,
        tokenizer=tokenizer,
        aggregation_strategy=strategy,
        stride=stride,
        device="cpu",
    )
    own = pipeline(LONG)
    assert own[-1]["end"] > 0.9 * len(LONG)
    entities = TokenClassifier(pipeline).entities([LONG])
    assert [(x.start, x.end) for x in entities] == [(x["start"], x["end"]) for x in own]
    explainer = fitted(pipeline)
    explainer.save_pretrained(tmp_path)
    for each in explainer, FastAblation.from_pretrained(tmp_path, model, tokenizer=tokenizer):
        found = each.explain(entities)
        assert [x.label for x in found] == [x["entity_group"] for x in own]
        assert [x.probability for x in found] == pytest.approx([x["score"] for x in own], abs=1e-4)
        assert [x.focus for x in found] == [(x["start"], x["end"]) for x in own]


def test_the_entities_of_one_text_share_the_models_passes():
    model, tokenizer = text_models.tagger()
    tagger = TokenClassifier(model, tokenizer)
    explainer, entities = fitted(tagger), tagger.entities([" ".join(TEXTS)])
    assert len(entities) >= 10
    explainer.explain(entities[:1])  # The first call also compares the ways of calling the model.
    sizes = count_examples(model)
    explainer.explain(entities[:1])
    for_one = sum(sizes)
    explainer.explain(entities)
    assert 0 < sum(sizes) - for_one <= for_one
