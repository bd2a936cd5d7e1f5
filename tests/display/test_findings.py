"""Read-outs, interactions, checks and confidence, as they are stored and shown."""

import json
from dataclasses import replace

import pytest

from captum_amortized import Explanation
from captum_amortized.display.check import Check
from captum_amortized.display.page import explanation_ansi
from tests.helpers.pages import Page

pytestmark = pytest.mark.quick

PLAIN = Explanation(
    features=("film", "is", "not", "bad"),
    scores=(1.0, 0.0, 14.0, 15.0),
    label="good",
    predicted_label="good",
    probability=0.99,
    text="film is not  bad",
    offsets=((0, 4), (5, 7), (8, 11), (13, 16)),
)
CHECK = Check(
    features=(3, 2, 0),
    before=0.99,
    expected=0.2,
    measured=0.12,
    kept=0.9996,
    passed=True,
    expects_change=True,
)
FULL = replace(
    PLAIN, readout="ablation", interactions=[((2, 3), 24.0)], confidence=0.8, check=CHECK
)


class Spans(Page):
    """Each ``span`` of a page, as its text and its attributes."""

    def __init__(self, explanation):
        self.spans = []
        super().__init__(explanation.to_html())

    def handle_starttag(self, tag, attrs):
        self._opened = len(self.text), dict(attrs)

    def handle_endtag(self, tag):
        if tag == "span":
            self.spans.append((self.text[self._opened[0] :], self._opened[1]))


def shown(explanation):
    return Page(explanation.to_html()).text


def shaded(explanation):
    """Each shaded phrase, with the score that pointing at it shows."""
    return [(text, float(x["title"])) for text, x in Spans(explanation).spans if "title" in x]


def test_the_new_fields_survive_json_and_are_absent_if_unused():
    stored = json.loads(json.dumps(FULL.to_dict()))
    assert stored == FULL.to_dict()
    assert Explanation.from_dict(stored) == FULL
    assert len({Explanation.from_dict(stored), FULL}) == 1
    unused = replace(PLAIN, meaning="its rank", granularity="word").to_dict()
    assert list(unused)[-1] == "truncated"
    assert stored.keys() - unused.keys() == {"readout", "interactions", "confidence", "check"}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({}, "Each word's score, in log-odds, is its estimated overall effect, which may differ"),
        ({"meaning": "its rank"}, "Each word's score, in log-odds, is its rank."),
        (
            {"meaning": "its rank", "readout": "ablation", "probability": None, "value": 3.0},
            "Each word's score is the estimated effect of removing it alone.",
        ),
        (
            {"readout": "shapley", "text": None},
            "Each feature's score, in log-odds, is its estimated Shapley",
        ),
        ({"granularity": "document"}, "Each document's score"),
        ({"features": ("film", "is", "not", "bad at all")}, "Each passage's score"),
        ({"features": ("film", "is", "not", "很好。")}, "Each passage's score"),
        ({"score_kind": "selection"}, "Each word's score is how strongly the method selects it"),
    ],
)
def test_a_line_says_what_the_scores_mean(fields, start):
    assert start in shown(replace(PLAIN, **fields))


def test_every_display_shows_the_check_and_the_interactions():
    expected = [
        "Interactions: not with bad (+24).",
        "Check passed. Without bad, not and film, good falls from 99% to 12%.",
    ]
    for text in (shown(FULL), explanation_ansi(FULL)):
        assert all(line in text for line in expected)
    unchecked = shown(replace(PLAIN, confidence=0.25))
    assert "chance that the model confirms the effect of the top words: 25%." in unchecked


@pytest.mark.parametrize(
    ("fields", "line"),
    [
        (
            {"passed": False, "measured": 0.9, "features": (3,)},
            "Check failed. Without bad, good falls from 99% to 90%. The explainer expected 20%.",
        ),
        (
            {"expects_change": False, "expected": 0.8, "measured": 0.85, "features": (3, 2)},
            "Check passed. Removing a few words was not expected to change the prediction. "
            "Without bad and "
            "not, good falls from 99% to 85%. The explainer expected 80%. With them alone it is "
            "over 99.9%.",
        ),
        (
            {"expects_change": False, "expected": 0.8, "passed": False},
            "good falls from 99% to 12%. The explainer expected 80%. So it underrated them.",
        ),
        ({"features": ()}, "Check passed. No word counts for this class."),
    ],
)
def test_a_check_says_what_was_claimed_and_what_happened(fields, line):
    assert line in shown(replace(PLAIN, check=replace(CHECK, **fields)))


def test_a_check_that_the_last_release_stored_still_reads():
    stored = FULL.to_dict()
    del stored["check"]["expects_change"]
    assert "good falls from 99% to 12%." in shown(Explanation.from_dict(stored))


@pytest.mark.parametrize(
    ("text", "offsets", "expected"),
    [
        ("good film, I say", ((0, 4), (5, 9)), "good film [read up to here], I say"),
        ("I say good film", ((6, 10), (11, 15)), "I say [read from here] good film"),
    ],
)
def test_a_truncated_text_shows_what_was_read(text, offsets, expected):
    cut = Explanation(features=("good", "film"), scores=(1, 0), text=text, offsets=offsets)
    assert expected in shown(replace(cut, truncated=True))
    assert "here]" not in shown(cut)


@pytest.mark.parametrize(
    ("measured", "change"), [(12.5, "rises from 3 to 12.5"), (3.00001, "stays at 3")]
)
def test_a_check_of_a_value_has_no_percentages(measured, change):
    check = Check(features=(0,), before=3.0, expected=None, measured=measured, kept=1, passed=False)
    row = Explanation(features=("age",), scores=(1.0,), value=3.0, check=check)
    assert f"Check failed. Without age, the output {change}. With it alone it is 1." in shown(row)


def test_a_plain_score_of_sentences_is_named_and_keeps_its_sign():
    sentences = ("Paris has been the capital of France since 987.", "It rains.")
    check = Check(features=(0,), before=-1.5, expected=-8, measured=-9.25, kept=-2, passed=True)
    fields = {"label": "log-probability", "value": -1.5, "granularity": "sentence", "check": check}
    fields["offsets"] = ((0, 47), (48, 57))
    answer = Explanation(features=sentences, scores=(7.0, 0.0), text=" ".join(sentences), **fields)
    assert shown(answer).lstrip().startswith("log-probability = -1.5")
    assert shown(replace(answer, label="2")).lstrip().startswith("output 2 = -1.5")
    assert (
        'Check passed. Without "Paris has been the capital of…", the output falls '
        "from -1.5 to -9.25. The explainer expected -8. With it alone it is -2."
    ) in shown(answer)


def test_neighbours_that_interact_are_one_phrase():
    assert shaded(FULL) == [("film", 1), ("is", 0), ("not  bad", 14 + 15 - 24)]
    assert shaded(replace(FULL, readout="shapley"))[-1] == ("not  bad", 14 + 15)
    overlapping = replace(FULL, interactions=[((1, 2), 8.0), ((3, 2), -9.0)])
    assert shaded(overlapping)[1:] == [("is", 0), ("not  bad", 14 + 15 + 9)]


@pytest.mark.parametrize(
    "fields",
    [
        {"interactions": [((2, 3), 1.0)]},
        {"interactions": [((0, 3), 24.0)]},
        {
            "text": ("film is not", "bad"),
            "segments": (0, 0, 0, 1),
            "offsets": (*PLAIN.offsets[:3], (0, 3)),
        },
    ],
    ids=["weak", "apart", "in two texts"],
)
def test_other_pairs_are_not_joined(fields):
    assert shaded(replace(FULL, **fields)) == list(zip(PLAIN.features, PLAIN.scores, strict=True))


def test_the_focus_is_marked_and_ends_a_phrase():
    fields = {"features": ("in", "today"), "scores": (2.0, 1.0), "interactions": [((0, 1), 9.0)]}
    place = {"offsets": ((0, 2), (9, 14)), "segments": (1, 1), "focus": (3, 8)}
    explanation = Explanation(text=("Where?", "in Paris today"), **fields, **place)
    assert all(text in shown(explanation) for text in explanation.text)
    assert shaded(explanation) == [("in", 2), ("today", 1)]
    assert [text for text, x in Spans(explanation).spans if "bold" in x["style"]] == ["Paris"]
    assert "\x1b[1mParis\x1b[0m" in explanation_ansi(explanation)
    whole = {"features": ("in Paris",), "scores": (1.0,), "offsets": ((0, 8),), "focus": (3, 8)}
    text = shown(Explanation(text="in Paris", **whole))
    assert "in Paris" in text
    assert text.count("Paris") == 2  # The caption names it too.
