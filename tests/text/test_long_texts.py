import random

import pytest

from captum_amortized import Explanation, FastAblation, TextClassifier
from tests.helpers import quick_fit
from tests.helpers.families import tiny

FILLER = "the plot was quite overlong and "
DOCUMENT = FILLER * 30 + "superb  " + FILLER * 10


def test_truncation_is_the_default_and_is_reported(text_explainer):
    [found] = text_explainer.explain([DOCUMENT])
    assert found.truncated
    assert "superb" not in found.features
    assert "truncated" in found.to_html()


@pytest.mark.parametrize("refine", [0, 2])
def test_windows_explain_the_whole_document(text_explainer, refine):
    texts = ["a lovely film", DOCUMENT, ""]
    short, found, empty = text_explainer.explain(texts, "good", windows=True, refine=refine)
    assert not found.truncated
    assert found.text == DOCUMENT
    assert [DOCUMENT[a:b] for a, b in found.offsets] == list(found.features) == DOCUMENT.split()
    assert found.top(1)[0][0] == "superb"
    assert Explanation.from_dict(found.to_dict()) == found
    plain = text_explainer.explain(texts[:1], "good", refine=refine)[0]
    assert short.scores == pytest.approx(plain.scores, abs=1e-3)
    assert empty.features == ()


def test_a_pairs_shorter_text_is_in_every_window_and_scored_once(text_explainer):
    [found] = text_explainer.explain([("a film", DOCUMENT)], windows=True)
    assert list(found.features) == ["a", "film", *DOCUMENT.split()]
    assert found.segments == (0, 0, *[1] * len(DOCUMENT.split()))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
def test_windows_lose_no_word(family, side):
    model, tokenizer = tiny(family)
    tokenizer.truncation_side, earlier = side, tokenizer.truncation_side
    rng, words = random.Random(0), ["naïve", "film", "unquestionably", "a", "Zoë", "1984"]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 90))) for _ in range(24)]
    try:
        classifier = TextClassifier(model, tokenizer, max_length=24)
        explainer = quick_fit(FastAblation(classifier), texts, epochs=1, max_queries=200)
        found = explainer.explain(texts, windows=True)
    finally:
        tokenizer.truncation_side = earlier
    assert [x.features for x in found] == [tuple(text.split()) for text in texts]
    assert not any(x.truncated for x in found)


def test_a_text_beyond_the_limit_is_refused(text_explainer):
    with pytest.raises(ValueError, match="10,000,001 characters.*limit.*10,000,000"):
        text_explainer.explain(["fine", "a" * 10_000_001])
