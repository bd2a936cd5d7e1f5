"""Load the data sets of questions and of entities, from the same folder as ``benchmarks.data``."""

import json
import os
import random
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import checksums, data
from captum_amortized import Prompt

_GITHUB = "https://raw.githubusercontent.com"
_URLS = {
    "natural_questions": "nelson-liu/lost-in-the-middle/main/qa_data/nq-open-oracle.jsonl.gz",
    "xquad": "google-deepmind/xquad/master/xquad.en.json",
    "uner_english": "UniversalNER/UNER_English-EWT/master/en_ewt-ud-{}.iob2",
}
_ONE_TEST_TITLE_IN = 5
# XQuAD has one split, which is divided here by article. The other articles train.
_ARTICLES = {
    "validation": "European_Union_law Geology Huguenot Immune_system Scottish_Parliament "
    "Steam_engine",
    "test": "Apollo_program Black_Death Civil_disobedience Economic_inequality Force "
    "French_and_Indian_War Imperialism Oxygen Southern_California Super_Bowl_50 Teacher "
    "Victoria_and_Albert_Museum Warsaw Yuan_dynasty",
}
# Two such paragraphs give about ten sentences.
_LONGEST_PARAGRAPH = 800


def questions(name: str, split: str) -> list[tuple[str, str]]:
    """Return the questions and gold passages of ``"natural_questions"`` or ``"xquad"``.

    All of an article's rows are in one split: ``"train"``, or a fifth for ``"test"``.
    """
    return sorted(
        (row.question, row.context)
        for row in _whole(name).itertuples()
        if (zlib.crc32(row.title.encode()) % _ONE_TEST_TITLE_IN == 0) == (split == "test")
    )


def prompts(name: str, split: str, count: int, n_others: int = 1) -> list[Prompt]:
    """Return the first ``count`` of a split's prompts, in a fixed random order.

    A context is the question's paragraph and ``n_others`` from other articles, in any order.
    HotpotQA brings its own ten paragraphs. Only XQuAD is trained on, and so split.
    """
    rng, rows = random.Random(0), split_rows(name, split)
    if name == "hotpotqa":
        rng.shuffle(rows)
        return [Prompt(row.context, row.question) for row in rows[:count]]
    rows = [row for row in rows if len(row.context) <= _LONGEST_PARAGRAPH]
    rng.shuffle(rows)
    found = []
    for row in rows[:count]:
        others, chosen = [x.context for x in rows if x.title != row.title], [row.context]
        while len(chosen) <= n_others:
            chosen = list(dict.fromkeys([*chosen, rng.choice(others)]))
        found.append(Prompt(rng.sample(chosen, len(chosen)), row.question.strip()))
    return found


def split_rows(name: str, split: str) -> list[Any]:
    """Return the rows of the split that ``prompts`` draws from, in a fixed order."""
    frame = _whole(name).sort_values(["question", "title"])
    if name == "xquad":
        splits = {title: x for x, titles in _ARTICLES.items() for title in titles.split()}
        frame = frame[frame["title"].map(splits).fillna("train") == split]
    checksums.check(f"{name}/{split}/prompts", frame["question"], frame["context"])
    return list(frame.itertuples())


def web_sentences(split: str) -> list[str]:
    """Return the English sentences of Universal NER (Mayhew et al., 2024). Its dev set trains."""
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        return sorted(pd.read_parquet(Path(folder, "uner_english", f"{split}.parquet"))["text"])
    path = data.fetch(f"{_GITHUB}/{_URLS['uner_english'].format(split.replace('train', 'dev'))}")
    lines = path.read_text(encoding="utf-8").splitlines()
    return sorted(x.removeprefix("# text = ") for x in lines if x.startswith("# text = "))


def _whole(name: str) -> pd.DataFrame:
    """Return every row of a data set, with its ``title``, ``question`` and ``context``.

    XQuAD is by Artetxe et al. (2020) and HotpotQA by Yang et al. (2018). Natural Questions is by
    Kwiatkowski et al. (2019), as prepared by Liu et al. (2023).
    """
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        splits = ("test",) if name == "hotpotqa" else ("train", "validation", "test")
        frame = pd.concat(pd.read_parquet(Path(folder, name, f"{x}.parquet")) for x in splits)
    else:
        frame = _download(name)
    if name != "hotpotqa":
        return frame
    contexts = [["".join(x).strip() for x in paragraphs] for paragraphs in frame["paragraphs"]]
    return frame.assign(context=contexts, title="")


def _download(name: str) -> pd.DataFrame:
    if name == "hotpotqa":
        from datasets import load_dataset

        frame = load_dataset("hotpotqa/hotpot_qa", "distractor", split="validation").to_pandas()
        return frame.assign(paragraphs=frame["context"].str["sentences"])
    path = data.fetch(f"{_GITHUB}/{_URLS[name]}")
    if name == "natural_questions":
        frame = pd.read_json(path, lines=True)
        gold = frame["ctxs"].str[0]
        return frame.assign(title=gold.str["title"], context=gold.str["text"])
    return pd.DataFrame(
        {"title": article["title"], "context": part["context"], "question": x["question"]}
        | {"answer": x["answers"][0]["text"], "answer_start": x["answers"][0]["answer_start"]}
        for article in json.loads(path.read_bytes())["data"]
        for part in article["paragraphs"]
        for x in part["qas"]
    )
