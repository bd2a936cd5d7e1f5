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
    "the plot's awful",
    "lovely Plot",
]
TEXTS = pd.DataFrame({"text": [*PLANTED, *ODD], "<b>": "</script>"})
TEXTS["ticket"] = [f"T-{i}" for i in range(1, len(TEXTS) + 1)]
ODD_CUES = ["awful" if "awful" in text else "lovely" for text in ODD]
TEXTS["predicted"] = [("bad", "good")[problems.CUES[x]] for x in [*CUES, *ODD_CUES]]
TEXTS["is_wrong"] = TEXTS.index % 7 == 3
OTHER = TEXTS["predicted"].map({"bad": "good", "good": "bad"})
TEXTS["truth"] = OTHER.where(TEXTS["is_wrong"], TEXTS["predicted"])
TEXTS.index += 1


@pytest.fixture(scope="module")
def address(browser, home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    TEXTS.to_csv(folder / "a.csv", index=False)
    flags = ["--model", home / "model", "--explainer", home / "explainer", "--keep", "<b>"]
    flags += ["--keep", "ticket"]
    flags += ["--label-column", "truth", "--word", "plot", "--verify", "--interactions", 1]
    run("explain", folder / "a.csv", *flags, "-o", folder / "a.html")
    return (folder / "a.html").as_uri()


@pytest.fixture(scope="module", params=[(1200, 800), (360, 640)], ids=["desktop", "phone"])
def tab(browser, address, request):
    """One tab for all tests. It must fetch nothing but the page, and report no error."""
    tab, events = (
        browser.new_page(viewport=dict(zip(("width", "height"), request.param, strict=True))),
        [],
    )
    tab.on("request", lambda request: events.append(request.url.partition("?")[0]))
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
    if page.locator(f'select[name="{menu}"]').is_hidden():
        page.get_by_role("button", name="Filters").click()
    options = page.locator(f'select[name="{menu}"] option')
    label = options.filter(has_text=value).text_content()
    page.select_option(f'select[name="{menu}"]', label=label)


def holding(word):
    return TEXTS["text"].str.contains(rf"(?:^| ){word}(?: |$)", case=False)


def test_mistakes_come_first_and_the_rest_on_request(page):
    wrong, right = (TEXTS.index[TEXTS["is_wrong"] == x].tolist() for x in (True, False))
    assert page.text_content("output") == "257 of 257 texts"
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
    assert {x.lower() for x in page.locator("mark").all_text_contents()} == {"plot"}
    page.press("input", "Enter")
    assert page.text_content("output") == f"{wanted.sum()} of 257 texts"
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
    assert page.text_content("output") == f"{holding('plot').sum()} of 257 texts"


def test_markup_stays_text(page):
    page.fill("input", "<img")
    assert page.text_content("article p") == MARKUP
    assert "<b>: </script>" in page.text_content("article header")
    assert page.locator("img, b").count() == 0


def test_without_scripts_the_first_texts_look_the_same(browser, address, page):
    plain = browser.new_page(java_script_enabled=False)
    plain.goto(address)
    assert plain.inner_html("#texts").replace(">\n<", "><").strip() == page.inner_html("#texts")
    assert plain.locator("form").is_hidden()
    assert plain.get_by_text("Allow scripts").is_visible()
    assert page.get_by_text("Allow scripts").count() == 0


def counts(page, menu):
    return page.locator(f'select[name="{menu}"] option').all_text_contents()[1:]


def test_a_menus_counts_follow_the_other_filters(page):
    choose(page, "Predicted class", "good")
    page.fill("input", "plot")
    left = TEXTS[holding("plot")]
    truths = left[left["predicted"] == "good"]["truth"]
    assert counts(page, "True class") == [f"{x} ({(truths == x).sum()})" for x in ("bad", "good")]
    assert counts(page, "Predicted class")[0] == f"bad ({(left['predicted'] == 'bad').sum()})"


def test_every_count_in_a_table_is_the_number_of_texts_that_it_lists(page):
    found = page.evaluate(
        """() => [...document.querySelectorAll(".words tbody tr")].map((row) => {
            row.querySelector("button").click();
            const listed = document.querySelector("output").value.split(" ")[0];
            return [row.cells[row.cells.length - 2].textContent, listed];
        })"""
    )
    assert len(found) > 10
    assert [counted for counted, _ in found] == [listed for _, listed in found]


def test_the_users_cells_are_searched_and_the_pages_labels_are_not(page):
    for word, numbers in {"t-17": [17], "ticket": [], "check": [], "labelled": []}.items():
        page.fill("input", word)
        assert shown(page) == numbers


def test_filters_live_in_the_address_and_can_be_cleared(page):
    page.locator("table", has_text="Mistaken for bad").get_by_role("button", name="awful").click()
    clicked = shown(page)
    page.reload()
    assert (shown(page), page.input_value("input")) == (clicked, "awful")
    page.locator("input").first.press_sequentially(" plot")
    page.go_back()
    assert shown(page) == clicked
    page.locator("nav a").first.click()
    assert shown(page) == clicked
    page.get_by_role("button", name="Clear").click()
    assert page.text_content("output") == "257 of 257 texts"
    assert "?" not in page.url
    page.go_back()
    assert shown(page) == clicked


def test_the_keyboard_reaches_the_texts_and_their_scores(page):
    page.locator(".words button").first.press("Enter")
    assert page.evaluate("document.activeElement.name") == "count"
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    word = page.locator("article span[title]").first
    content = word.evaluate("(x) => getComputedStyle(x, '::after').content")
    assert content.strip('"') == word.get_attribute("title") != ""
    page.get_by_role("button", name="Clear").press("Enter")
    page.get_by_text("Show more").press("Enter")
    assert page.locator("article:focus bdi").first.text_content() == str(shown(page)[100])


def test_nothing_scrolls_sideways_and_the_filters_leave_room(page):
    page.evaluate("document.querySelectorAll('details').forEach((x) => (x.open = true))")
    too_wide = """() => [document.documentElement, ...document.querySelectorAll("div, pre")]
        .filter((x) => x.scrollWidth > x.clientWidth + 1 && x.clientWidth)
        .map((x) => x.outerHTML.slice(0, 99))"""
    assert page.evaluate(too_wide) == []
    assert page.locator("#filters").bounding_box()["height"] < page.viewport_size["height"] / 7


def test_trust_is_answered_in_words_with_a_chart_and_then_the_details(page):
    assert page.get_by_text("Yes, on the whole").first.is_visible()
    ours, random = (x.bounding_box()["width"] for x in page.locator(".bar").all()[:2])
    assert ours > 2 * random > 0
    assert page.get_by_text("Comprehensiveness is the fall").first.is_hidden()
    assert page.get_by_text("In a check, an explanation names").first.is_visible()
