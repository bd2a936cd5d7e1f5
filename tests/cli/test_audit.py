"""``explain`` with labels, chosen words, read-outs and checks."""

import re
from statistics import fmean

import pandas as pd
import pytest
import torch
from transformers import BertForSequenceClassification

from captum_amortized import L2X, AmortizedAttribution, FastAblation
from captum_amortized import testing as problems
from captum_amortized.cli.output import with_flags
from tests.helpers import quick_fit
from tests.helpers.commands import lines_of, listed_numbers, run
from tests.helpers.families import own_logits
from tests.helpers.pages import Page

TEXTS = ["a superb film", "the plot was awful", "lovely cast", "dreary story", "a lovely scene"]
LABELLED = pd.DataFrame({"text": TEXTS, "truth": ["good", "good", "bad", "", "good"]})
WITH_LABELS = ["--label-column", "truth"]


def explain(frame, *arguments, **options):
    return run("explain", "-", "--format", "csv", *arguments, input=frame.to_csv(), **options)


def page_of(frame, *arguments):
    return explain(frame, *arguments, "--to", "html").stdout


@pytest.fixture
def loaded(home, cue_model):
    model, tokenizer = cue_model
    return AmortizedAttribution.from_pretrained(home / "explainer", model, tokenizer=tokenizer)


def test_every_output_names_the_mistakes(saved, cue_model):
    rows = lines_of(explain(LABELLED, *saved, *WITH_LABELS, "--to", "jsonl").stdout)
    assert [x.get("mistake") for x in rows] == [False, True, True, None, False]
    assert rows[1]["true_labels"] == ["good"]
    assert "mistake: labelled good\nbad (" in explain(LABELLED, *saved, *WITH_LABELS).stdout

    html = page_of(LABELLED, *saved, *WITH_LABELS)
    certainty = own_logits(*cue_model, TEXTS).softmax(dim=1).amax(dim=1)
    assert listed_numbers(html) == [*sorted([2, 3], key=lambda n: -certainty[n - 1]), 1, 4, 5]
    text = Page(html).text
    assert "wrong about 2 of the 4 that have a label (50.0%)" in text
    assert re.search(r"Mistaken for bad: 1 input\s*feature.*?example\s*awful", text, re.DOTALL)
    assert text.index("Mistaken for good") < text.index("good: 3 inputs")


def test_a_target_changes_what_is_explained_and_not_what_is_wrong(saved):
    text = Page(page_of(LABELLED, *saved, *WITH_LABELS, "--target", "good")).text
    assert "wrong about 2 of the 4" in text
    assert re.search(r"Mistaken for bad: 1 input\s*feature.*?example\s*awful", text, re.DOTALL)
    assert "Mistaken for good: 1 input" in text


def test_the_trust_section_measures_this_file(saved, loaded):
    uninformative = ["the film was a story", "a plot of the cast", "the scene is quite overlong"]
    for texts in (TEXTS, uninformative):
        text = Page(page_of(pd.DataFrame({"text": [*texts, ""]}), *saved)).text
        figure = f"{loaded.evaluate(texts).comprehensiveness:z.2f}"
        assert re.search(
            f"On {len(texts)} texts drawn from this file, removing.*? by {figure} on", text
        )
        assert (float(figure) > 0.3) == (texts is TEXTS)
        assert re.search(f"from the fit.*? by {loaded.report.comprehensiveness:.2f} on", text)
    assert "Too few inputs to tell." in text
    assert "a larger --max-queries" in text
    assert (
        "On 2 texts drawn from this file, removing"
        in Page(page_of(LABELLED, *saved, "--evaluate", 2)).text
    )
    assert "not from this file" in Page(page_of(LABELLED, *saved, "--evaluate", 0)).text


def test_read_outs_interactions_and_checks_are_the_librarys(saved, loaded):
    flags = ["--readout", "ablation", "--interactions", 2, "--verify"]
    expected = loaded.explain(TEXTS, readout="ablation", interactions=2, verify=True)
    rows = lines_of(explain(LABELLED, *saved, *flags, "--to", "jsonl").stdout)
    assert rows == [x.to_dict() for x in expected]
    page = Page(page_of(LABELLED, *saved, *flags)).text
    assert f"{sum(x.check.passed for x in expected)} of 5 (" in page
    for shown in (page, explain(LABELLED, *saved, *flags).stdout):
        assert shown.count("the estimated effect of removing it alone") == 1
        assert shown.count("Interactions: ") == shown.count(" falls from ") == 5


def test_a_file_of_text_says_what_the_methods_own_scores_mean(saved, loaded, tmp_path):
    explain(LABELLED, *saved, "-o", tmp_path / "a.txt")
    assert loaded.explain(TEXTS)[0].meaning in (tmp_path / "a.txt").read_text().splitlines()[0]


def mean_score(explainer, word, label):
    found = explainer.explain([x for x in TEXTS if word in x], target=label)
    return pytest.approx(fmean(x.scores[x.features.index(word)] for x in found), rel=0.01)


def effects_shown(html, word):
    cells = re.findall(rf">{word}</td><td[^>]*>([a-z]+)</td><td[^>]*>([-+].*?)<", html)
    return {label: float(effect) for label, effect in cells}


def test_chosen_words_with_two_classes(saved, loaded):
    effects = effects_shown(page_of(LABELLED, *saved, "--word", "lovely"), "lovely")
    assert effects["good"] == -effects["bad"] == mean_score(loaded, "lovely", "good")


def saved_with(method, folder, **settings):
    """A tiny classifier with a new head, its explainer, and the flags that load both."""
    trained, tokenizer = problems.cue_classifier()
    config = type(trained.config)(**trained.config.to_dict() | settings)
    model = BertForSequenceClassification(config).eval()
    model.bert.load_state_dict(trained.bert.state_dict())
    torch.nn.init.normal_(model.classifier.weight)
    explainer = quick_fit(method(model, tokenizer=tokenizer), problems.planted_texts(60, 0)[0])
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    explainer.save_pretrained(folder / "explainer")
    return explainer, ["--model", folder / "model", "--explainer", folder / "explainer"]


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification"])
def test_more_classes(tmp_path, problem):
    names = ["art", "law", "food", "sport", "tech"]
    settings = {"id2label": dict(enumerate(names)), "problem_type": problem}
    explainer, flags = saved_with(FastAblation, tmp_path, **settings)
    logits = own_logits(explainer.forward_func.model, explainer.forward_func.tokenizer, TEXTS)
    is_predicted = logits > 0 if "multi" in problem else logits == logits.amax(1, keepdim=True)
    is_true = is_predicted.clone()
    is_true[3] = ~is_true[3] if "multi" in problem else is_true[3].roll(1)
    labels = [";".join(name for name, x in zip(names, row, strict=True) if x) for row in is_true]
    frame = pd.DataFrame({"text": TEXTS, "truth": labels})
    html = page_of(frame, *flags, *WITH_LABELS, "--word", "lovely", "--word", "absent")
    assert listed_numbers(html) == [4, 1, 2, 3, 5]
    assert "wrong about 1 of the 5" in html
    assert effects_shown(html, "lovely") == {x: mean_score(explainer, "lovely", x) for x in names}
    assert "Warning" not in html[: html.index("<nav>")]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--label-column", "stars"], 3, "no column named 'stars'"),
        (["--label-column", "text"], 3, "Line 2 of standard input has the label 'a superb film'"),
        (["--label-map", "a=bad"], 2, "needs --label-column"),
        ([*WITH_LABELS, "--label-map", "bad"], 2, "LABEL=CLASS"),
        ([*WITH_LABELS, "--label-map", "bad=ugly"], 2, "['bad', 'good']"),
        (["--word", "film"], 2, "HTML page"),
        (["--word", " ", "--to", "html"], 2, "is empty"),
        (["--interactions", 1, "--windows"], 2, "cannot be combined"),
    ],
)
def test_bad_options(saved, flags, code, message):
    assert message in explain(LABELLED, *saved, *flags, code=code).stderr


def test_a_method_that_only_selects(tmp_path):
    _, flags = saved_with(L2X, tmp_path)
    for extra in (["--word", "film"], ["--readout", "shapley"], ["--interactions", 1]):
        assert (
            "Use FastAblation" in explain(LABELLED, *flags, *extra, "--to", "html", code=2).stderr
        )
    assert "orange" not in Page(page_of(LABELLED, *flags, "--verify")).text


def test_a_page_without_a_fit_is_measured_too(home, cue_model):
    text = Page(page_of(LABELLED, "--model", home / "model", "--queries", 0)).text
    without_cues = ["a film", "the plot was", "cast", "story", "a scene"]
    before, after = (own_logits(*cue_model, x).softmax(dim=1) for x in (TEXTS, without_cues))
    fall = (before - after).gather(1, before.argmax(dim=1, keepdim=True)).mean()
    assert re.search(f"On 5 texts drawn from this file, removing.*? by {fall:.2f} on", text)


def test_long_texts_are_marked_or_checked_in_windows(saved):
    frame = pd.DataFrame({"text": ["the plot was quite overlong and " * 30 + "superb"]})
    assert "[read up to here]" in Page(page_of(frame, *saved)).text
    whole = Page(page_of(frame, *saved, "--windows", "--verify", "--target", "good")).text
    assert "[read up to here]" not in whole
    assert re.search(r"Check \w+\. .*Without", whole)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("It took 9 s despite max_seconds=5.", "It took 9 s despite --max-seconds 5."),
        ("Try a lower learning_rate, more inputs, or X.", "Try more inputs, or X."),
        ("Use removal='delete', or init_from.", "Use --removal delete, or --init-from."),
        ("No column 'max_length' in a/max_length.", "No column 'max_length' in a/max_length."),
    ],
)
def test_advice_names_flags(message, expected):
    assert with_flags(message) == expected


def test_copies_of_one_text_give_no_interval(saved):
    html = page_of(pd.DataFrame({"text": ["a lovely film"] * 2}), *saved, "--word", "film")
    assert "nan to" not in html
    assert "good" in effects_shown(html, "film")
