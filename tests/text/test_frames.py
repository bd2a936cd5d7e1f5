"""Columns and cells of users' tables, in Python and in the command."""

import io
import json
import os
import stat

import numpy as np
import pandas as pd
import pytest
import transformers as hf

from captum_amortized import Explanation, FastAblation, LanguageModel, Prompt, summarize
from tests.helpers import quick_fit, text_models
from tests.helpers.architectures import random_lm
from tests.helpers.commands import lines_of, run
from tests.helpers.language_models import QUESTION, planted_prompts

TEXTS, OTHERS = text_models.texts(12), text_models.texts(12, seed=1)


def fitted(model, inputs, **keywords):
    return quick_fit(FastAblation(model, **keywords), inputs, epochs=1, max_queries=100)


def saved_in(folder, explainer, *parts):
    """Return the command's options for an explainer and its model."""
    for part in parts:
        part.save_pretrained(folder / "model")
    explainer.save_pretrained(folder / "explainer")
    return "--model", folder / "model", "--explainer", folder / "explainer"


@pytest.fixture(scope="module")
def classifier():
    return text_models.nli()


@pytest.fixture(scope="module")
def of_texts(classifier):
    return fitted(classifier[0], TEXTS, tokenizer=classifier[1])


def as_dataset(columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def as_polars(columns):
    return pytest.importorskip("polars").DataFrame(columns)


def as_records(columns):
    return iter(pd.DataFrame(columns).to_dict("records"))


@pytest.mark.parametrize("container", [pd.DataFrame, as_polars, as_dataset, as_records])
@pytest.mark.parametrize("other", ["customerId", "author"])
def test_an_explainer_of_single_texts_reads_only_the_text_column(of_texts, container, other):
    found = of_texts.explain(container({other: ["ann", "bo"], "Review_Text": TEXTS[:2]}))
    assert [x.text for x in found] == TEXTS[:2]


def test_columns_that_could_each_be_the_text_are_refused(of_texts):
    with pytest.raises(ValueError, match=r"'headline', 'story'"):
        of_texts.explain(pd.DataFrame({"headline": TEXTS, "story": OTHERS}))


def test_a_frame_of_pairs_is_read_by_the_fits_column_names(classifier, tmp_path):
    model, tokenizer = classifier
    frame = pd.DataFrame({"premise": TEXTS, "hypothesis": OTHERS})
    fitted(model, frame, tokenizer=tokenizer).save_pretrained(tmp_path)
    explainer = FastAblation.from_pretrained(tmp_path, model, tokenizer=tokenizer)
    later = pd.DataFrame({"text": "unread", "HYPOTHESIS": OTHERS[:2], "Premise": TEXTS[:2]})
    assert [x.text for x in explainer.explain(later)] == list(zip(TEXTS, OTHERS, strict=True))[:2]


@pytest.mark.parametrize("cell", [None, np.nan, pd.NA, 3.5], ids=repr)
def test_a_cell_that_is_no_text_is_named_by_its_row(of_texts, cell):
    cells = [*TEXTS[:7], cell, *TEXTS[7:]]
    with pytest.raises(TypeError, match=r"row 7\b"):
        of_texts.explain(pd.DataFrame({"text": pd.Series(cells, dtype=object)}))
    with pytest.raises(TypeError, match=r"row 7\b"):
        list(of_texts.iter_explain(iter(cells), chunk_size=3))


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    """An explainer of a language model, and the command's options for it."""
    parts = random_lm(max_position_embeddings=128)
    wrapper = LanguageModel(*parts, granularity="document", max_new_tokens=2)
    explainer = fitted(wrapper, planted_prompts(6))
    return explainer, saved_in(tmp_path_factory.mktemp("prompted"), explainer, *parts)


DOCUMENTS = ["It's \"red\", isn't it?", "Back\\slash, and\na new line.", "Café ']"]


def test_python_and_the_command_read_the_same_prompts_from_a_csv_file(prompted, tmp_path):
    explainer, options = prompted
    contexts = [DOCUMENTS, np.array(DOCUMENTS), json.dumps(DOCUMENTS), "[1] A note."]
    frame = pd.DataFrame({"CONTEXT": contexts, "Question": QUESTION, "Answer": [12, None, 0.5, 0]})
    frame.to_csv(tmp_path / "log.csv", index=False)
    [written] = explainer.explain([Prompt(DOCUMENTS, QUESTION)])
    features = [DOCUMENTS] * 3 + [["[1] A note."]]
    expected = list(zip(features, ["12", written.answer, "0.5", "0"], strict=True))
    for table in frame, pd.read_csv(tmp_path / "log.csv"):
        assert [(list(x.features), x.answer) for x in explainer.explain(table)] == expected
    rows = lines_of(run("explain", tmp_path / "log.csv", *options, "--to", "jsonl").stdout)
    assert [x["features"] for x in rows] == features
    assert rows[1]["answer"] == written.answer
    assert [float(rows[i]["answer"]) for i in (0, 2, 3)] == [12, 0.5, 0]


def test_a_missing_document_in_a_csv_cell_keeps_its_place(prompted):
    frame = pd.DataFrame({"context": [["It was red.", None, "Nobody came."]], "question": QUESTION})
    for table in frame, pd.read_csv(io.StringIO(frame.to_csv(index=False))):
        assert prompted[0].explain(table)[0].features == ("It was red.", "", "Nobody came.")


def prompt_file(path, contexts):
    rows = [{"id": i, "context": x, "question": QUESTION} for i, x in enumerate(contexts)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_the_command_goes_on_after_overlong_prompts_and_keeps_their_places(prompted, tmp_path):
    contexts = ["It was red. " * 40, "It was red.", "owl " * 20_000, "Nobody came."]
    file = prompt_file(tmp_path / "log.jsonl", contexts)
    result = run("explain", file, *prompted[1], "--keep", "id", "-o", tmp_path / "out.jsonl")
    rows = lines_of((tmp_path / "out.jsonl").read_text())
    assert [x["columns"]["id"] for x in rows] == [0, 1, 2, 3]
    assert [x.get("features") for x in rows] == [None, contexts[1:2], None, contexts[3:]]
    assert all("128 positions" in x["error"] for x in rows[::2])
    assert "line 1" in result.stderr.lower()
    run("explain", file, *prompted[1], "-o", tmp_path / "out.html")
    assert "Nobody came." in (tmp_path / "out.html").read_text()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_only_its_owner_reads_a_partial_file_and_the_result_is_an_ordinary_one(
    prompted, tmp_path, monkeypatch
):
    file, modes = prompt_file(tmp_path / "log.jsonl", ["It was red."]), set()
    forward = hf.LlamaModel.forward

    def looking(*arguments, **keywords):
        modes.update(stat.S_IMODE(x.stat().st_mode) for x in tmp_path.glob("*.partial"))
        return forward(*arguments, **keywords)

    monkeypatch.setattr(hf.LlamaModel, "forward", looking)
    previous = os.umask(0o022)
    try:
        run("explain", file, *prompted[1], "-o", tmp_path / "out.jsonl")
    finally:
        os.umask(previous)
    assert modes == {0o600}
    assert stat.S_IMODE((tmp_path / "out.jsonl").stat().st_mode) == 0o644


def test_summarize_and_the_command_match_labels_alike(classifier, of_texts, tmp_path):
    options, found = saved_in(tmp_path, of_texts, *classifier), of_texts.explain(TEXTS)
    truths = [0, 1, 2, None] * 3
    names = [None if i is None else text_models.NLI[i] for i in truths]
    expected = [x is not None and x != y.label for x, y in zip(names, found, strict=True)]
    assert 0 < sum(expected) < 9
    for labels in pd.Series(truths), [x and f" {x.upper()}" for x in names]:
        pd.DataFrame({"text": TEXTS, "Gold": labels}).to_csv(tmp_path / "in.csv", index=False)
        flags = "--label-column", "gold", "--to", "jsonl"
        rows = lines_of(run("explain", tmp_path / "in.csv", *options, *flags).stdout)
        assert [x.get("mistake", False) for x in rows] == expected
        assert sum(x.n_inputs for x in summarize(found, labels).mistakes.values()) == sum(expected)


@pytest.mark.parametrize(
    "labels",
    [
        ["Hate-Speech; spam", "spam", "", None],
        ["['hate speech', 'SPAM']", "['spam']", "[]", np.nan],
        [[0, 1], [1], [], None],
        [np.array([1, 1]), np.array([0, 1]), np.array([0, 0]), pd.NA],
    ],
    ids=["names", "lists in cells", "indices", "flags"],
)
def test_summarize_reads_any_number_of_labels_for_a_text(labels):
    classes = ("hate_speech", "spam")
    prediction = {"label": classes[0], "predicted_label": classes[0], "probabilities": (0.9, 0.8)}
    found = [Explanation(features=("word",), scores=(1.0,), classes=classes, **prediction)] * 4
    mistakes = summarize(found, labels).mistakes
    assert {name: x.n_inputs for name, x in mistakes.items()} == {"hate_speech": 2}
