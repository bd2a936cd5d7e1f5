"""The download code of questions and entities, run on local files in the sources' formats."""

import gzip
import json

import pytest

from benchmarks import data, passages

ROWS = [(f"Title {i // 2}", f"Question {i}?", f"Passage {i // 2}.") for i in range(40)]


@pytest.fixture(autouse=True)
def downloads(monkeypatch, tmp_path):
    monkeypatch.delenv("CAPTUM_AMORTIZED_DATA", raising=False)
    monkeypatch.setattr(data, "CACHE", tmp_path)
    lines = (json.dumps({"question": q, "ctxs": [{"title": t, "text": c}]}) for t, q, c in ROWS)
    (tmp_path / "nq-open-oracle.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    qa = {"answers": [{"text": "a", "answer_start": 0}]}
    articles = [
        {"title": t, "paragraphs": [{"context": c, "qas": [qa | {"question": q}]}]}
        for t, q, c in ROWS
    ]
    (tmp_path / "xquad.en.json").write_text(json.dumps({"data": articles}))
    (tmp_path / "en_ewt-ud-dev.iob2").write_text("# sent_id = 1\n# text = Hi Al\n1\tHi\tO\n")


@pytest.mark.parametrize("name", ["natural_questions", "xquad"])
def test_each_article_is_in_one_split(name):
    train, test = (passages.questions(name, split) for split in ("train", "test"))
    assert sorted(train + test) == sorted(row[1:] for row in ROWS)
    assert test
    assert not {passage for _, passage in train} & {passage for _, passage in test}


def test_the_dev_sentences_train():
    assert passages.web_sentences("train") == ["Hi Al"]
