"""Links and typed separators follow one rule on every route, and old saves keep theirs."""

import pytest
import torch

from captum_amortized import AmortizedAttribution, FastSHAP, TextClassifier
from captum_amortized.text.spans import word_spans
from tests.compatibility import models
from tests.compatibility.specimens import extract
from tests.helpers import context_of, quick_fit
from tests.helpers.families import TEXTS, tiny

LINKS = "see https://example.com/a?b=1 #great @bob"


@pytest.mark.parametrize(
    "words",
    [
        LINKS,
        "( |http://a.org/wiki/Up_(film)|)|. |www.a.co.uk|, |bit.ly/3xY|! |example.com|.",
        "ann.lee+news@mail.example.org|, |mailto:a@b.io |@bob_2's |@ann@host.social|:",
        "#so_good|! |#映画 |$AAPL |r/movies |#1",
        "C|# |costs |$|5 |@ |noon |and|/|or |good|.|Then |2|@|3",
    ],
)
def test_links_are_single_words(words):
    text = words.replace("|", "")
    assert [text[a:b] for a, b in word_spans(text)] == words.replace("|", " ").split()


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
@pytest.mark.filterwarnings("ignore:These token ids do not show")
def test_explain_and_attribute_agree(family):
    model, tokenizer = tiny(family)
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), TEXTS * 3, max_queries=150)
    for text, words in (
        (LINKS, LINKS.split()),
        (f"good film {tokenizer.sep_token} bad plot", ["good", "film", "bad", "plot"]),
    ):
        [found], batch = explainer.explain(text), explainer.forward_func.encode([text])
        assert list(found.features) == words
        expected = torch.tensor([0, *found.scores])[batch.feature_mask]
        context = context_of(batch)
        for given in ((), ["baselines"], ["feature_mask"], ["additional_forward_args"], context):
            scores = explainer.attribute(batch.input_ids, **{name: context[name] for name in given})
            torch.testing.assert_close(scores, expected)


def test_a_guess_from_ids_is_announced():
    classifier = TextClassifier(*tiny("bert"))
    explainer = quick_fit(FastSHAP(classifier), TEXTS * 3, max_queries=150)
    batch = classifier.encode(["meet @ noon"])
    explainer.attribute(batch.input_ids, **context_of(batch))
    with pytest.warns(UserWarning, match="guessed. Pass feature_mask"):
        explainer.attribute(batch.input_ids)


def test_a_released_save_keeps_its_words(tmp_path):
    folder, _ = extract("FastSHAP", tmp_path)
    classifier = TextClassifier(*models.bert().values())
    for _ in range(2):
        explainer = AmortizedAttribution.from_pretrained(folder, classifier)
        assert explainer.explain("#film [SEP] a")[0].features == ("#", "film", "[SEP]", "a")
        explainer.save_pretrained(folder)
    assert classifier.encode(["#film [SEP] a"]).features(0) == ("#film", "a")
