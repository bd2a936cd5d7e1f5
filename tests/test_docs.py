"""The README's and the docs' examples run, and their tables are those of the recorded results."""

import json
import re

import pytest
import torch
import transformers

from benchmarks import data, tables, tensors
from benchmarks.command import TABLES
from captum_amortized import FastAblation, LanguageModel
from captum_amortized.models import registry
from tests.helpers import (
    images,
    labelled_texts,
    language_models,
    quick_fit,
    rows,
    text_models,
)


def example(page):
    text = (tables.ROOT / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("page", tables.pages(), ids=lambda page: page.name)
def test_tables_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert text == tables.refreshed(text, TABLES), "run python -m benchmarks tables"


@pytest.fixture
def run_with_small_model(cue_model, cue_texts, monkeypatch, tmp_path):
    """``make package`` runs the README's example with DistilBERT itself."""
    small = transformers.pipeline("text-classification", cue_model[0], tokenizer=cue_model[1])
    monkeypatch.chdir(tmp_path)

    def run(page):
        code = re.sub(r"[\w.]*pipeline\(model=.*\)", "small", example(page))
        code = re.sub(r"[\w.]*demo.reviews\(\)", "cues", code).replace("funny", "lovely")
        code = code.replace("max_seconds=60", "max_queries=1000")
        exec(code, {"small": small, "cues": cue_texts[:150]})

    return run


def test_the_readme_example(run_with_small_model, capsys):
    run_with_small_model("README.md")
    assert "[('lovely'" in capsys.readouterr().out


def test_the_audit_examples(cue_model, capsys):
    texts, labels = labelled_texts(60)
    explainer = quick_fit(FastAblation(cue_model[0], tokenizer=cue_model[1]), texts)
    labels[:10] = [0] * 10
    exec(example("docs/audit.md"), {"explainer": explainer, "texts": texts, "labels": labels})
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("Mistaken for good", "the plot", "Check(features="))


def test_the_readout_examples(cue_model, cue_texts):
    names = {"explainer": quick_fit(FastAblation(cue_model[0], tokenizer=cue_model[1]), cue_texts)}
    exec(example("docs/readouts.md"), names)
    whole, without = names["log_odds"].tolist()
    assert whole - without == pytest.approx(names["removals"].scores[3], abs=1e-4)


def test_the_examples_without_a_fit(cue_model, cue_texts, capsys):
    classifier = transformers.pipeline("text-classification", cue_model[0], tokenizer=cue_model[1])
    names = {"classifier": classifier, "texts": cue_texts[:5]}
    exec(example("docs/routes.md"), names)
    assert "bad [('awful'" in capsys.readouterr().out
    assert [x.text for x in names["explanations"]] == cue_texts[:5]


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_the_usage_example(cue_model, cue_texts):
    classifier = transformers.pipeline("text-classification", cue_model[0], tokenizer=cue_model[1])
    names = {"classifier": classifier, "texts": cue_texts[:30]}
    exec(quickly(example("docs/usage.md")), names)
    assert {(x.label, x.against) for x in names["contrasts"]} == {("good", "bad")}
    assert names["frame"]["input"].nunique() == 30


def test_getting_started(run_with_small_model, capsys, tmp_path):
    run_with_small_model("docs/getting_started.md")
    printed = capsys.readouterr().out
    assert printed.startswith("good [('lovely'")
    assert "comprehensiveness" in printed.lower()
    assert (tmp_path / "my-explainer" / "explainer.json").exists()


@pytest.mark.parametrize(
    "path", sorted(tables.ROOT.glob("tutorials/*.ipynb")), ids=lambda x: x.stem
)
def test_notebooks_hold_no_outputs(path):
    assert not any(cell.get("outputs") for cell in json.loads(path.read_bytes())["cells"])


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_the_text_examples(cue_model, cue_texts, monkeypatch, tmp_path):
    def call_service(texts):
        return [[0.0, float("lovely" in text)] for text in texts]

    monkeypatch.chdir(tmp_path)
    names = {"model": cue_model[0], "tokenizer": cue_model[1], "texts": cue_texts[:100]}
    names["call_service"] = call_service
    exec(example("docs/text.md").replace(".fit(texts", ".fit(texts, epochs=1"), names)
    assert names["smooth"].shape[:2] == names["scores"].shape
    assert names["paid"].explain(["a lovely film"])[0].label == "positive"


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_the_self_explaining_example(cue_model):
    texts, labels = labelled_texts(40)
    names = {"model": cue_model[0], "tokenizer": cue_model[1], "texts": texts, "labels": labels}
    code = example("docs/methods/self_explaining.md")
    exec(code.replace(".fit(texts", ".fit(texts, epochs=2"), names)
    assert all(names[x].predict(texts).shape == (40,) for x in ("mimic", "classifier", "stable"))


def test_the_guide_to_adding_a_kind(monkeypatch, capsys):
    monkeypatch.setattr(registry, "KINDS", list(registry.KINDS))
    exec(example("docs/adding_a_kind.md"), {})
    assert "[('product 7'" in capsys.readouterr().out


def quickly(code):
    return re.sub(r"\.fit\((\w+)", r".fit(\1, epochs=1, max_queries=300", code)


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_the_image_examples(capsys):
    small = transformers.pipeline(
        "image-classification", images.untrained("vit"), image_processor=images.PROCESSOR
    )
    names = {"image_pipeline": small, "pictures": images.planted(30)[0]}
    names |= {"net": images.convolutions(), "tensors": rows(30, 1, 8, 8)}
    names["patches"] = torch.arange(4).view(2, 2).kron(torch.ones(4, 4).long())[None, None]
    exec(quickly(example("docs/images.md")), names)
    assert "('row " in capsys.readouterr().out
    assert len(names["explainer"].explain(rows(1, 1, 8, 8))[0].scores) == 4


def test_a_forest_and_an_lstm_take_under_ten_lines_and_beat_random(data_folder):
    series, lengths, _ = tensors.vowels("train")
    names = {"series": series, "lengths": lengths, "lstm": tensors.speaker_model()}
    frame = data.table("adult", "test").drop(columns="label")
    names |= {"frame": frame, "forest": tensors.adult_forest(n_trees=10)}
    for code in re.split(r"\n\n(?=.*lstm)", example("docs/tables.md")):
        assert len(code.splitlines()) < 10
        exec(re.sub(r"\.fit\((\w+)", r".fit(\1, epochs=10, max_queries=8000", code), names)
        report = names["explainer"].report
        assert report.comprehensiveness > 1.5 * report.random.comprehensiveness
        assert not report.warnings
    assert len(names["explanations"][0].heat_map[0]) == lengths[0]


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_the_comparison_takes_five_lines(cue_model, capsys):
    small = transformers.pipeline("text-classification", cue_model[0], tokenizer=cue_model[1])
    code = re.sub(r"pipeline\(model=.*\)", "small", example("docs/trust.md"))
    assert len(list(filter(None, code[: code.index("print(")].splitlines()))) + 1 == 5
    texts, labels = labelled_texts(50)
    names = {"labels": labels[:5], "training_labels": labels[5:], "spans": [[(0, 1)]] * 5}
    exec(code, names | {"small": small, "texts": texts[:5], "others": texts[5:]})
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("difference from RNP", "token F1", "accuracy"))
    assert all(x in printed for x in ("difference from FastSHAP", "IntegratedGradients", "Lime"))


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_the_language_model_examples(capsys):
    pairs = [(x.context, x.question) for x in language_models.planted_prompts(12)]
    names = dict(zip(("llm", "tokenizer"), language_models.reader(), strict=True))
    names |= {"pairs": pairs, "texts": [context for context, _ in pairs]}
    names |= {"context": "Nobody came. It was red. I saw a cat.", "question": pairs[0][1]}
    names["chat_model"] = LanguageModel(
        names["llm"], language_models.tiny_tokenizer(chat_template=language_models.CHAT)
    )
    code = example("docs/language_models.md").replace(" in pairs])", " in pairs], max_queries=100)")
    exec(code.replace(".fit(texts", ".fit(texts, epochs=1, max_queries=100"), names)
    assert capsys.readouterr().out.startswith("red. cat [(")
    assert names["verdict"].label in ("bad", "good")


def test_the_examples_of_supported_models():
    names = {
        "nli_model": text_models.nli()[0],
        "reranker": text_models.reranker()[0],
        "ner_model": text_models.tagger()[0],
        "qa_model": text_models.answerer()[0],
        "tokenizer": text_models.tagger()[1],
        "texts": text_models.texts(2),
        "pairs": text_models.pairs(2),
    }
    exec(example("docs/models.md"), names)
    assert names["why_sport"][0].label == "sport"
    assert "Jordan" not in names["places"][0].features
    assert names["pairs"][0][1][names["start"] : names["end"]].strip()
