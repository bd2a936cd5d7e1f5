import random
import re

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


@pytest.mark.parametrize("text", [DOCUMENT, ("a superb film", DOCUMENT)], ids=["text", "pair"])
def test_a_check_removes_the_named_words_from_every_window(text_explainer, cue_model, text):
    [found] = text_explainer.explain([text], "good", windows=True, verify=True)
    check, classifier = found.check, text_explainer.forward_func
    assert "superb" in [found.features[i] for i in check.features]
    windows = classifier._explained.encode(classifier._explained.all_rows([text])).windows(0)
    removed, logits = {(found.segments[i], found.offsets[i][0]) for i in check.features}, 0
    for window in windows:
        parts = [
            " ".join(
                x[0]
                for x in re.finditer(r"\S+", part)
                if (i, x.start() + window.start * (i == window.segment)) not in removed
            )
            for i, part in enumerate([window.text] if text is DOCUMENT else window.text)
        ]
        logits += window.share * cue_model[0](**cue_model[1](*parts, return_tensors="pt")).logits
    assert check.before == pytest.approx(found.probability, abs=1e-5)
    assert check.measured == pytest.approx(logits.softmax(dim=1)[0, 1].item(), abs=1e-4)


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
