"""The commands on a language model, and a file of contexts and questions."""

import json

import pandas as pd
import pytest

from tests.helpers.commands import lines_of, run
from tests.helpers.language_models import (
    CHAT,
    FILLERS,
    QUESTION,
    plain_text,
    planted_prompts,
    reader,
)
from tests.helpers.pages import Page

PROMPTS = planted_prompts(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    for part in reader():
        part.save_pretrained(folder / "model")
    rows = [{"id": i, "Context": x.context, "Question": QUESTION} for i, x in enumerate(PROMPTS)]
    pd.DataFrame(rows).to_csv(folder / "train.csv", index=False)
    options = "--model", folder / "model", "--max-queries", 600, "--epochs", 40
    result = run("fit", folder / "train.csv", *options, "-o", folder / "explainer")
    assert "'Context' and 'Question'" in result.stderr
    return folder


def explain(folder, rows, *options, **keywords):
    (folder / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    places = "--model", folder / "model", "--explainer", folder / "explainer"
    return run("explain", folder / "new.jsonl", *places, *options, **keywords)


FIRST, SECOND = [*FILLERS[:1], "It was red.", *FILLERS[1:3], "I saw a cat."], PROMPTS[0]
ROWS = [
    {"context": FIRST, "question": QUESTION, "answer": "red. owl"},
    {"context": SECOND.context, "question": QUESTION},
]


def test_given_answers_are_explained_and_missing_ones_are_written(folder):
    given, written = lines_of(explain(folder, ROWS, "--to", "jsonl").stdout)
    found = [(x["text"], x["sources"][:1], x["is_supported"]) for x in given["citations"]]
    assert found == [("red.", [1], True), ("owl", [], False)]
    assert (given["features"], written["answer"]) == (FIRST, SECOND.answer)
    own = lines_of(explain(folder, ROWS, "--to", "jsonl", "--answer-column", "").stdout)
    assert own[0]["answer"] == "red. cat"


def test_the_page_shows_citations_and_filters_by_support(folder):
    explain(folder, ROWS, "--verify", "-o", folder / "page.html")
    html = (folder / "page.html").read_text()
    assert all(mark in Page(html).text for mark in ("[1] ", "[no source]"))
    assert "On 2 texts drawn from this file, removing" in html
    assert "What drives" not in html


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"context": "It was red."}, "has no 'question'"),
        ({"context": ["It was red.", 3], "question": "Why?"}, "context must be a string"),
        ({"context": "It was red.", "question": "Why?", "answer": [3]}, "answer must be a string"),
    ],
)
def test_a_bad_row_is_named(folder, row, message):
    refusal = explain(folder, [ROWS[0], row], code=3).stderr
    assert "Line 2" in refusal
    assert message in refusal


def test_an_answer_may_be_a_number(folder):
    row = {"context": "It was red.", "question": "Why?", "answer": 3}
    assert "Answer: 3" in explain(folder, [row]).stdout


def test_label_words_make_a_classifier_of_plain_texts(folder):
    (folder / "texts.txt").write_text("\n".join(x.context for x in PROMPTS[:20]))
    given = folder / "texts.txt", "--model", folder / "model"
    assert "--question-column" in run("fit", *given, "-o", folder / "labels", code=4).stderr
    options = "--template", plain_text("{context}"), "--label", "red", "--label", "blue"
    options += "--max-queries", 150, "--epochs", 1, "-o", folder / "labels"
    assert "--removal" in run("fit", *given, *options, "--removal", "mask", code=2).stderr
    run("fit", *given, *options)
    rows = lines_of(
        run("explain", *given, "--explainer", folder / "labels", "--to", "jsonl").stdout
    )
    assert {x["label"] for x in rows if "red" in x["features"]} == {"red"}
    assert {x["label"] for x in rows if "blue" in x["features"]} == {"blue"}


@pytest.fixture(scope="module")
def chat_folder(folder):
    model, tokenizer = reader()
    tokenizer.chat_template = CHAT
    for part in (model, tokenizer):
        part.save_pretrained(folder / "chat")
    return folder / "chat"


TURNS = [("system", "It was red."), ("user", QUESTION), ("assistant", "red")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHARED = [{"from": {"user": "human", "assistant": "gpt"}.get(x, x), "value": y} for x, y in TURNS]
RAGAS = {"user_input": QUESTION, "retrieved_contexts": ["It was red."], "response": "red"}
WRITERS = {
    "jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, rows))),
    "json": lambda rows, path: path.write_text(json.dumps(rows, indent=2)),
    "csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
}


@pytest.mark.parametrize(
    ("row", "suffix"),
    [
        (MESSAGES, "jsonl"),
        ({"conversations": SHARED}, "json"),
        *(({"id": 1, "messages": MESSAGES}, suffix) for suffix in WRITERS),
        *((RAGAS | {"reference": "blue"}, suffix) for suffix in WRITERS),
    ],
)
def test_logs_and_exports_need_no_flags(chat_folder, tmp_path, row, suffix):
    WRITERS[suffix]([row, row], path := tmp_path / f"log.{suffix}")
    found = lines_of(run("explain", path, "--model", chat_folder, "--to", "jsonl").stdout)
    expected = [(["It was red."], QUESTION, "red")] * 2
    assert [(x["features"], x["question"], x["answer"]) for x in found] == expected


@pytest.mark.parametrize("row", [{"run": {"inputs": MESSAGES}}, {"in": {"a": 1}, "out": {"b": 2}}])
def test_another_nested_file_is_told_the_shape(chat_folder, tmp_path, row):
    WRITERS["jsonl"]([row], path := tmp_path / "log.jsonl")
    assert '{"messages": [' in run("explain", path, "--model", chat_folder, code=3).stderr
