"""An answer's citations and spans, from scores that are written out here."""

import re
from dataclasses import replace

import pytest

from captum_amortized import Document, Explanation, summarize
from captum_amortized.display.page import explanation_ansi
from captum_amortized.files.prompts import Origin
from tests.helpers.pages import Page

pytestmark = pytest.mark.quick

EXPLANATION = Explanation(
    features=("A <i>.", "B.", "C."),
    scores=(2.5, 0.5, 9.0),
    label="log-probability",
    value=-1.0,
    text="A <i>. B. C.",
    offsets=((0, 6), (7, 9), (10, 12)),
    question="Why <b>?",
    answer="One <u>. Two. Six.",
    answer_offsets=((0, 3), (3, 8), (8, 13), (13, 18)),
    token_scores=((2.0, 0.25, 1.0), (0.0, 0.25, 4.0), (0.5, 0.0, 0.0), (0.0, 0.0, 4.0)),
    token_log_probabilities=(-0.125, -0.125, -0.25, -0.5),
    token_gains=(3.0, 4.0, 0.6, 0.8),
)


def test_a_sentence_cites_the_features_with_a_quarter_of_the_top_score():
    found = [(x.text, x.sources, x.gain, x.is_supported) for x in EXPLANATION.citations()]
    expected = [("One <u>.", (2, 0), 7, True), ("Two.", (), 0.6, False), ("Six.", (2,), 0.8, True)]
    assert found == expected


def test_citations_are_numbered_in_the_order_of_their_first_use():
    assert explanation_ansi(EXPLANATION, colour=False).splitlines()[1:] == [
        "  Question: Why <b>?",
        "  Answer: One <u>. [1][2] Two. [no source] Six. [1]",
        "  Context: [2] A <i>. B. [1] [C.]",
        "  One claim is without a source: it is at least half as likely with no context.",
    ]


def test_the_users_and_the_models_texts_stay_text():
    page = Page(EXPLANATION.to_html())
    for tag in "ibu":
        assert f"<{tag}>" in page.text
        assert tag not in page.tags


def test_a_span_has_the_sums_of_its_tokens():
    part = EXPLANATION.for_answer(5, 11)
    assert (part.answer, part.scores, part.value) == ("<u>. Two.", (0.5, 0.25, 4.0), -0.375)
    assert part.for_answer(6, 8).scores == (0.5, 0.0, 0.0)


@pytest.mark.parametrize("span", [(3, 3), (-1, 2), (0, 19)])
def test_a_span_outside_the_answer_is_refused(span):
    with pytest.raises(ValueError, match="18 characters"):
        EXPLANATION.for_answer(*span)


def test_an_explanation_without_an_answer_has_no_spans():
    with pytest.raises(ValueError, match="LanguageModel's answer"):
        replace(EXPLANATION, answer=None).for_answer(0, 1)


CONTEXT = ("The battery lasts 10 hours.", "Shipping is free.")


def answered(answer, gains=None, usual=1.0, **fields):
    """An explanation whose tokens are words, and that traces all of them to the first sentence."""
    words = list(re.finditer(r"\s*[^\s>]+>?", answer))
    own = [(gains or {}).get(x[0].strip(), usual) for x in words]
    return Explanation(
        features=CONTEXT,
        scores=(sum(own), 0.0),
        text=" ".join(CONTEXT),
        offsets=((0, 27), (28, 45)),
        answer=answer,
        answer_offsets=tuple(x.span() for x in words),
        token_scores=tuple((x, 0.0) for x in own),
        token_log_probabilities=(-1.0,) * len(own),
        token_gains=tuple(own),
        **fields,
    )


def verdicts(explanation):
    return [(x.text, x.verdict, x.sources) for x in explanation.citations()]


@pytest.mark.parametrize("word", ["25", "Bob's", "not"])
def test_a_fact_that_the_context_makes_unlikely_is_a_conflict(word):
    answer = f"The battery lasts {word} hours."
    [citation] = answered(answer, {word: -4.0}, usual=3.0).citations()
    assert [answer[a:b] for a, b in citation.conflicts] == [word]
    assert (citation.verdict, citation.is_supported, citation.sources) == ("conflict", False, (0,))


def test_another_wording_is_no_conflict():
    found = answered("The battery runs 10 hours.", {"runs": -4.0}, usual=3.0)
    assert verdicts(found) == [("The battery runs 10 hours.", "supported", (0,))]


def test_an_unrelated_claim_has_no_source_and_no_conflict():
    found = answered("We opened in 1950.", {"1950.": -4.0}, usual=0.0)
    assert verdicts(found) == [("We opened in 1950.", "no source", ())]


def test_a_copied_claim_is_supported_however_likely_it_was():
    assert verdicts(answered("Shipping is free.", usual=0.01)) == [
        ("Shipping is free.", "supported", (1,))
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Sure! Do this:\n1. Plug it in.\n2. Wait.", ["Plug it in.", "Wait."]),
        ("## Steps\n- Wait.\n```\nx = 1\n```\nLet me know if you need more.", ["Wait."]),
        ("Sure, it lasts. Anything else? I hope this helps!", ["Sure, it lasts."]),
        ("Feel free to call 555 1234.", ["Feel free to call 555 1234."]),
        ("2.", ["2."]),
        ("Thanks to its frame, it floats.", ["Thanks to its frame, it floats."]),
        ("Thank you for asking, it was approved.", ["Thank you for asking, it was approved."]),
        ("Feel free to take it with wine.", ["Feel free to take it with wine."]),
        ("**It lasts long.**\nSure, I can help with that!", ["It lasts long."]),
        (
            "I apologize for the confusion. It lasts 25 hours, because:",
            ["It lasts 25 hours, because:"],
        ),
        ("Step 1. Wait.\n| Name | Size |\n|---|---|", ["Wait."]),
        ("<think> It is ten.", []),
    ],
)
def test_only_claims_are_judged(answer, expected):
    assert [x.text for x in answered(answer).citations()] == expected


def test_a_claim_is_traced_through_the_thought_that_it_repeats():
    found = answered("<think> battery : ten </think> It is ten", usual=0.0)
    first = tuple(4.0 * (i == 3) for i in range(8))
    found = replace(found, token_gains=first, token_scores=tuple((x, 0.0) for x in first))
    assert verdicts(found) == [("It is ten", "supported", (0,))]


def test_a_source_that_its_check_refutes_is_not_cited():
    assert verdicts(answered("It lasts long.", confirmed=((),))) == [
        ("It lasts long.", "no source", ())
    ]


def test_a_summary_counts_the_documents_and_the_sentences_that_hold_a_word():
    documents = [Document(text, title=name) for text, name in zip(CONTEXT, "AB", strict=True)]
    origins = tuple(Origin(None, None, x, 0, len(x.text)) for x in documents)
    found = [answered("It lasts long.", origins=origins, value=0.0, is_score=True)] * 2
    found.append(answered("It lasts 25 hours.", {"25": -4.0}, origins=origins))
    summary = summarize([x.to_dict() for x in found], words=["battery", "ship"])
    assert summary.documents == {"A": (3, 2, 1), "B": (3, 0, 0)}
    assert "Never used: 1" in repr(summary)
    assert (summary.effects["battery"]["0"].n_texts, summary.effects["ship"]) == (1, {})


@pytest.mark.parametrize("answer", ["battery lasts 10 hours.", "The battery lasts 10."])
def test_a_part_of_a_sentence_is_judged_by_its_gains(answer):
    assert verdicts(answered(answer, usual=-0.5))[0][1] == "no source"


def test_a_thought_among_the_features_cannot_vouch_for_its_own_number():
    origins = Origin(None, "thought", None, 0, 27), Origin(None, "thought", None, 28, 45)
    found = answered("The battery lasts 10 hours.", usual=3.0, origins=origins)
    assert verdicts(found)[0][1] == "conflict"


def test_a_question_is_cited_only_if_the_context_asks_it():
    asked = "Is it red?"
    changes = {"text": asked, "features": (asked,), "offsets": ((0, 10),), "scores": (1.0,)}
    changes |= {"token_scores": None, "token_gains": (1.0, 1.0), "token_log_probabilities": None}
    changes |= {"answer": f"{asked} Is it big?", "answer_offsets": ((0, 10), (10, 21))}
    assert [(x.text, x.sources) for x in replace(EXPLANATION, **changes).citations()] == [
        (asked, (0,))
    ]
