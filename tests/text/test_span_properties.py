"""Spans and offsets of arbitrary texts, against their characters."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captum_amortized import TextClassifier
from captum_amortized.text.spans import sentence_spans, word_spans
from tests.helpers.families import tiny

pytestmark = pytest.mark.quick

PIECES = [
    *"ab Z9'.!?,-\"()\n\t",
    "Dr.",
    "n't",
    "\r\n",
    "é",
    "e\u0301",
    "好",
    "。",
    "👩‍👧",
    "\u00a0",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=20).map("".join)
WORDS = st.lists(st.text("abcXYZ019éß", min_size=1, max_size=9), min_size=1, max_size=5)
FORMS = st.sampled_from(["Then {} too.", "Then {} too!", "Then {} too?!", 'He said "{} too."'])
FAMILIES = ["bert", "roberta", "llama"]


@cache
def classifier(family, granularity="word"):
    return TextClassifier(*tiny(family, max_position_embeddings=200), granularity=granularity)


def assert_ordered_and_inside(spans, text):
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    assert edges == sorted(edges)
    assert all(start < end for start, end in spans)


def joined(data, parts, gaps):
    """Return the parts with a gap after each, and where each lies."""
    text, spans = "", []
    for part in parts:
        spans.append((len(text), len(text) + len(part)))
        text += part + data.draw(st.sampled_from(gaps))
    return text, spans


@pytest.mark.parametrize("split", [word_spans, sentence_spans])
@given(text=TEXTS)
def test_spans_are_ordered_and_hold_everything_but_white_space(split, text):
    spans = split(text)
    assert_ordered_and_inside(spans, text)
    covered = "".join(text[start:end] for start, end in spans)
    assert "".join(covered.split()) == "".join(text.split())


@given(WORDS, st.data())
def test_words_are_found_where_they_were_put(words, data):
    text, spans = joined(data, words, [" ", "  ", "\n", "\t", "\u00a0", "\r\n"])
    assert word_spans(text) == spans


@given(st.lists(st.tuples(WORDS, FORMS)), st.data())
def test_sentences_are_found_where_they_were_put(sentences, data):
    parts = [form.format(" ".join(words)) for words, form in sentences]
    text, spans = joined(data, parts, [" ", "  ", "\n", " \r\n\r\n"])
    assert sentence_spans(text) == spans


@pytest.mark.parametrize("family", FAMILIES)
@given(words=WORDS, data=st.data())
def test_a_tokenizer_does_not_move_the_words(family, words, data):
    words = [f"a{word}a" for word in words]  # Even the smallest vocabulary knows this letter.
    text, spans = joined(data, words, [" ", "  ", "\n"])
    batch = classifier(family).encode([text])
    assert batch.offsets == (tuple(spans),)
    assert batch.features(0) == tuple(words)


@pytest.mark.parametrize("granularity", ["word", "token", "sentence"])
@pytest.mark.parametrize("family", FAMILIES)
@given(first=TEXTS, second=TEXTS)
def test_each_feature_of_a_pair_has_its_own_characters_and_tokens(
    family, granularity, first, second
):
    batch = classifier(family, granularity).encode([(first, second)])
    [offsets], [segments], [mask] = batch.offsets, batch.segments, batch.feature_mask.tolist()
    assert list(segments) == sorted(segments)
    for segment, text in enumerate([first, second]):
        own = [span for span, x in zip(offsets, segments, strict=True) if x == segment]
        assert_ordered_and_inside(own, text)
    numbers = [x for x in mask if x]
    assert numbers == sorted(numbers)
    assert set(numbers) == set(range(1, len(offsets) + 1))
