"""The audit of a classifier with many classes, whose words have known weights."""

import re

import pandas as pd
import pytest
import torch

from captum_amortized import TextFunction, explain, summarize
from captum_amortized.cli.options import ModelChoice
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import QueryRunner
from tests.helpers.commands import run
from tests.helpers.pages import Page

NAMES = [f"topic{i:02}" for i in range(30)]
# "card" speaks for the first two classes alike, and "arrive" for the second alone.
WEIGHTS = {f"w{i}": {i: 6.0} for i in range(30)} | {"card": {0: 8.0, 1: 8.0}, "arrive": {1: 2.0}}
WEIGHTS["atm"] = dict.fromkeys(range(2, 30), -3.0) | {0: 0.5}
ROWS = [(f"my w{i}", name) for i, name in enumerate(NAMES)]
ROWS += [("card w0", NAMES[0]), ("atm w5", NAMES[5])]
ROWS += [(f"card arrive {x}", NAMES[0]) for x in "abc"]
ROWS += [(f"w{i} please", NAMES[i + 1]) for i in range(3, 20)]
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))


def logits(texts):
    totals = torch.zeros(len(texts), len(NAMES))
    for row, text in enumerate(texts):
        for word in text.split():
            for column, weight in WEIGHTS.get(word, {}).items():
                totals[row, column] += weight
    return totals


MODEL = TextFunction(logits, class_names=NAMES)


@pytest.mark.parametrize("against", [None, LABELS], ids=["plain", "contrasted"])
def test_a_summary_leads_with_the_most_confused_pair_and_fits_a_screen(against):
    summary = summarize(explain(MODEL, TEXTS, against=against, output="logits"), LABELS)
    (pair, group), *others = summary.confusions.items()
    assert (pair, group.n_inputs, len(others)) == ((NAMES[0], NAMES[1]), 3, 17)
    assert group.drivers[0].feature == "arrive"
    lines = str(summary).splitlines()
    assert lines[0] == "The most confused pairs: 10 of 18"
    assert re.match(r"topic00 → topic01 +3 +arrive", lines[2])
    assert len(lines) <= 30


@pytest.fixture(scope="module")
def html():
    table = pd.DataFrame({"text": TEXTS, "truth": LABELS}).to_csv()
    flags = ["--model", "any", "--label-column", "truth", "--word", "atm", "--to", "html"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelChoice, "wrapped", lambda *_: MODEL)
        patch.setattr(QueryRunner, "declare_outputs", declare_logits)
        return run("explain", "-", "--format", "csv", *flags, input=table).stdout


def declare_logits(runner, _):
    runner.scope.outputs = OutputSpace("logits", (len(NAMES),), tuple(NAMES))
    return True


def test_a_word_shows_the_classes_that_it_helps_and_those_that_it_hurts(html):
    rows = re.findall(r">atm</td><td[^>]*>(topic\d+)</td><td[^>]*>([-+])", html)
    assert (rows[0], rows[-1][1], len(rows)) == ((NAMES[0], "+"), "-", 10)


@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_leads_with_that_pair_and_lists_its_texts(html, browser, tmp_path, width):
    assert Page(html).text.index("most confused") < Page(html).text.index("drives the mistakes")
    (tmp_path / "a.html").write_text(html, encoding="utf-8")
    page = browser.new_page(viewport={"width": width, "height": 700})
    page.goto((tmp_path / "a.html").as_uri())
    assert page.locator("summary").first.text_content() == "topic00 → topic01: 3 inputs arrive"
    page.locator("summary").first.click()
    page.get_by_role("button", name="arrive").first.click()
    assert page.locator("article p").all_text_contents() == [f"card arrive {x}" for x in "abc"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
