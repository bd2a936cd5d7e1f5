"""The HTML page's filters, in Chromium."""

import pandas as pd
import pytest

from captum_amortized import testing as problems
from tests.helpers.commands import run

PLANTED, CUES = problems.planted_texts(250, seed=1)
MARKUP = "</script><!-- <img src=x onerror=a()> &amp; awful"
ODD = [
    MARKUP,
    "c++ (a.b) is lovely",
    "这部电影很好 lovely",
    "😀 It’s a\nLovely  café",
    "filmé lovely",
]
TEXTS = pd.DataFrame({"text": [*PLANTED, *ODD], "<b>": "</script>"})
TEXTS["predicted"] = [("bad", "good")[problems.CUES[x]] for x in [*CUES, "awful", *["lovely"] * 4]]
TEXTS["is_wrong"] = TEXTS.index % 7 == 3
OTHER = TEXTS["predicted"].map({"bad": "good", "good": "bad"})
TEXTS["truth"] = OTHER.where(TEXTS["is_wrong"], TEXTS["predicted"])
TEXTS.index += 1


@pytest.fixture(scope="module")
def address(browser, home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    TEXTS.to_csv(folder / "a.csv", index=False)
    flags = ["--model", home / "model", "--explainer", home / "explainer", "--keep", "<b>"]
    flags += ["--label-column", "truth", "--word", "plot", "--verify", "--interactions", 1]
    run("explain", folder / "a.csv", *flags, "-o", folder / "a.html")
    return (folder / "a.html").as_uri()


@pytest.fixture(scope="module")
def tab(browser, address):
    """One tab for all tests. It must fetch nothing but the page, and report no error."""
    tab, events = browser.new_page(), []
    tab.on("request", lambda request: events.append(request.url))
    for name in ("console", "pageerror"):
        tab.on(name, lambda error: events.append(str(error)))
    yield tab
    assert set(events) == {address}


@pytest.fixture
def page(tab, address):
    tab.goto(address)
    return tab


def shown(page):
    return list(map(int, page.locator("article bdi:first-child").all_text_contents()))


def choose(page, menu, value):
    options = page.locator(f'select[name="{menu}"] option')
    label = options.filter(has_text=value).text_content()
    page.select_option(f'select[name="{menu}"]', label=label)


def holding(word):
    return TEXTS["text"].str.contains(rf"(?:^| ){word}(?: |$)")


def test_mistakes_come_first_and_the_rest_on_request(page):
    wrong, right = (TEXTS.index[TEXTS["is_wrong"] == x].tolist() for x in (True, False))
    assert page.text_content("output") == "255 of 255 texts"
    assert len(shown(page)) == 100
    page.get_by_text("Show more").click()
    assert len(shown(page)) == 200
    page.get_by_text("Show all").click()
    assert sorted(shown(page)[: len(wrong)]) == wrong
    assert shown(page)[len(wrong) :] == right
    assert page.locator(".flagged").count() == len(wrong)
    assert page.get_by_text("Show more").is_hidden()


def test_the_filters_combine(page):
    choose(page, "Outcome", "mistake")
    assert set(shown(page)) == set(TEXTS.index[wanted := TEXTS["is_wrong"]])
    choose(page, "Predicted class", "good")
    assert set(shown(page)) == set(TEXTS.index[wanted := wanted & (TEXTS["predicted"] == "good")])
    page.fill("input", "Plot")
    assert set(shown(page)) == set(TEXTS.index[wanted := wanted & holding("plot")]) != set()
    assert set(page.locator("mark").all_text_contents()) == {"plot"}
    page.press("input", "Enter")
    assert page.text_content("output") == f"{wanted.sum()} of 255 texts"
    choose(page, "True class", "good")
    assert shown(page) == []


def test_the_filter_by_check(page):
    choose(page, "Check", "passed")
    assert page.locator("footer", has_text="Check passed").count() == len(shown(page)) > 0
    assert page.locator("footer", has_text="Check failed").count() == 0


def test_a_word_is_matched_whole_and_literally(page):
    for word, numbers in {
        "over": [],
        "filmé": [255],
        "caf": [],
        "c++ (A.B)": [252],
        "a.*": [],
        "[\\": [],
        "电影": [253],
        "it's a lovely CAFÉ": [254],
    }.items():
        page.fill("input", word)
        assert shown(page) == numbers, word
    assert "".join(page.locator("mark").all_text_contents()) == "It’s a\nLovely  café"
    assert page.text_content("article p") == ODD[3]


def test_a_word_in_a_table_leads_to_its_texts(page):
    page.locator("table", has_text="Mistaken for bad").get_by_role("button", name="awful").click()
    wanted = TEXTS["is_wrong"] & (TEXTS["predicted"] == "bad") & holding("awful")
    assert set(shown(page)) == set(TEXTS.index[wanted]) != set()
    page.locator("table", has_text="chosen words").get_by_role("button").first.click()
    assert page.text_content("output") == f"{holding('plot').sum()} of 255 texts"


def test_markup_stays_text(page):
    page.fill("input", "<img")
    assert page.text_content("article p") == MARKUP
    assert page.text_content("article header").endswith("<b>: </script>")
    assert page.locator("img, b").count() == 0


def test_without_scripts_the_first_texts_look_the_same(browser, address, page):
    plain = browser.new_page(java_script_enabled=False)
    plain.goto(address)
    assert plain.inner_html("#texts").replace(">\n<", "><").strip() == page.inner_html("#texts")
    assert plain.locator("form").is_hidden()
    assert plain.get_by_text("Allow scripts").is_visible()
    assert page.get_by_text("Allow scripts").count() == 0
