"""The page of a language model's answers, in Chromium."""

import json

import pytest

from tests.helpers.commands import run
from tests.helpers.language_models import FILLERS, QUESTION, reader
from tests.helpers.pages import Page

ARABIC = "السماء صافية اليوم.", "رأيت قطة في الحديقة."
COLOURS = {"id": "faq-7", "title": "<b>Colours", "text": "Nobody came [1]. It was red."}
UNUSED = {"title": "Weather", "text": "\n".join(FILLERS[:1] * 8)}
ROWS = [
    {"context": [UNUSED, COLOURS], "answer": "It was red."},
    {"context": [COLOURS], "answer": "owl"},
    {"context": ["It was red.", "I saw a cat."]},
    {"context": " ".join(ARABIC), "answer": ARABIC[1]},
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    for part in reader():
        part.save_pretrained(folder / "model")
    lines = (json.dumps(row | {"question": QUESTION}) for row in ROWS)
    (folder / "log.jsonl").write_text("\n".join(lines))
    run("explain", folder / "log.jsonl", "--model", folder / "model", "-o", folder / "a.html")
    return folder / "a.html"


@pytest.fixture(params=[True, False], ids=["scripts", "no scripts"])
def page(browser, path, request):
    size = {"width": 390, "height": 300}
    with browser.new_page(viewport=size, java_script_enabled=request.param) as tab:
        tab.goto(path.as_uri())
        yield tab


def numbers(page):
    return page.locator("article header bdi:first-child").all_text_contents()


def test_doubtful_answers_are_counted_and_come_first(page):
    assert page.inner_text("#doubtful").startswith("1 of 4 answers is doubtful")
    assert page.locator("#verdicts li").count() == 3
    assert numbers(page) == ["2", "1", "3", "4"]
    assert (
        page.locator("article:has-text('Answer, generated') header bdi").first.inner_text() == "3"
    )


def test_a_citation_leads_to_its_sentence_in_a_named_document_and_back(page):
    article = page.locator("article").nth(1)
    citation = article.locator("a").first
    citation.click()
    source = page.locator("a:target")
    assert 0 <= source.bounding_box()["y"] < 300
    assert source.locator("xpath=following-sibling::span[1]").inner_text() == "It was red."
    assert (
        source.locator("xpath=../preceding-sibling::h3[1]").inner_text().strip()
        == "<b>Colours (faq-7):"
    )
    source.click()
    assert page.locator("a:target").get_attribute("id") == citation.get_attribute("id")
    assert article.locator("a").count() == 2 * article.locator("a[href*='s']").count()


def test_a_citation_stands_before_its_sentence_from_right_to_left(page):
    line = page.locator("article").nth(3).locator("p").last
    assert line.locator("xpath=self::p").get_attribute("dir") == "auto"
    page.set_viewport_size({"width": 1000, "height": 800})
    box, mark = line.bounding_box(), line.locator("a[id$='s1']")
    sentence = mark.locator("xpath=following-sibling::span[1]")
    assert sentence.inner_text() == ARABIC[1]
    assert box["width"] / 2 < sentence.bounding_box()["x"] < mark.bounding_box()["x"]


def test_the_filters_find_verdicts_and_documents_and_skip_labels(browser, path):
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert "Never used" in page.inner_text(".documents:has-text('Weather')")
        page.click(".documents button:has-text('Colours')")
        assert "1" in numbers(page)
        assert "3" not in numbers(page)
        page.select_option("select[name='Cited document']", "")
        page.select_option("select[name='Answer']", label="supported (3)")
        assert numbers(page) == ["1", "3", "4"]
        page.fill("input", "question")
        assert numbers(page) == []


def test_a_documents_title_stays_text(path):
    assert "<b>Colours" in Page(path.read_text()).text
