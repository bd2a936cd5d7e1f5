import json
import shutil
import signal
import subprocess
import sys
import tempfile

import huggingface_hub
import pandas as pd
import pytest
import torch

from captum_amortized import AmortizedAttribution
from captum_amortized import testing as problems
from captum_amortized.cli import explain as explain_command
from captum_amortized.cli.options import ModelChoice
from captum_amortized.demo import NEW_SENTENCES, reviews
from tests.helpers.commands import lines_of, listed_numbers, run
from tests.helpers.interruptions import (
    after,
    after_updates,
    in_process,
    kill,
    limit_file_size,
    press_ctrl_c,
)
from tests.helpers.pages import Page

HOSTILE = ["<script>alert(1)</script> awful", "</p><img src=x onerror=a()>", "فيلم lovely 😀", ""]


def test_each_line_holds_a_text_and_its_explanation(home, saved, cue_texts, tmp_path):
    result = run("explain", home / "reviews.csv", *saved, "--keep", "*", "-o", tmp_path / "a.jsonl")
    assert not result.stdout
    assert "300/300" in result.stderr
    assert "\r" not in result.stderr
    assert [x.name for x in tmp_path.iterdir()] == ["a.jsonl"]
    rows = lines_of((tmp_path / "a.jsonl").read_text())
    assert [(x["text"], x["columns"]) for x in rows] == [
        (text, {"id": str(i)}) for i, text in enumerate(cue_texts)
    ]
    tops = [max(zip(x["scores"], x["features"], strict=True))[1] for x in rows]
    assert sum(top in problems.CUES for top in tops) >= 295


def test_standard_input_and_output_stay_aligned(saved):
    result = run("explain", "-", *saved, "--to", "jsonl", "-q", input="\n".join(HOSTILE) + "\n")
    assert [x["text"] for x in lines_of(result.stdout)] == HOSTILE
    assert all("inputs are unlike" in line for line in result.stderr.splitlines())


@pytest.mark.parametrize(
    ("encoding", "flags"), [("utf-8", []), ("cp1251", []), ("koi8-r", ["--encoding", "koi8-r"])]
)
def test_the_first_line_names_the_encoding(saved, encoding, flags):
    text = "Очень хороший фильм"
    result = run("explain", "-", *saved, *flags, "--to", "jsonl", input=text.encode(encoding))
    assert encoding in result.stderr.splitlines()[0]
    assert lines_of(result.stdout)[0]["text"] == text


def test_colour_is_for_terminals_and_a_text_cannot_control_them(saved):
    text = "a superb\x1b]0;title\x07 film"
    assert "\x1b" not in run("explain", "-", *saved, input=text, env={"FORCE_COLOR": None}).stdout
    coloured = run("explain", "-", *saved, input=text, env={"FORCE_COLOR": "1", "NO_COLOR": None})
    assert "\x1b[" in coloured.stdout
    assert "\x1b]" not in coloured.stdout


def test_the_page_keeps_texts_as_text(saved, tmp_path):
    pd.DataFrame({"text": HOSTILE, "<img>": "<a>"}).to_csv(file := tmp_path / "a.csv", index=False)
    run("explain", file, *saved, "--keep", "*", "-o", tmp_path / "a.html")
    page = Page((tmp_path / "a.html").read_text(encoding="utf-8"))
    assert page.tags.count("article") == len(HOSTILE)
    assert [page.tags.count(x) for x in ("script", "img", "a", "link")] == [2, 0, 3, 0]
    assert all(text in page.text for text in [*HOSTILE, "<img>: <a>", "What drives each class"])


def test_targets_and_windows(saved):
    text, options = "the plot " * 60 + "superb", ["--to", "jsonl", "--target", "bad"]
    cut = run("explain", "-", *saved, *options, input=text)
    assert "--windows" in cut.stderr
    [whole] = lines_of(run("explain", "-", *saved, *options, "--windows", input=text).stdout)
    assert (whole["label"], whole["features"]) == ("bad", text.split())


@pytest.mark.parametrize("to", ["text", "jsonl", "html"])
def test_compare(home, saved, to):
    peers = ["--against", "random", "--against", "featureablation", "--sample", 20, "--to", to]
    printed = run("compare", home / "reviews.csv", *saved, *peers).stdout
    assert all(name in printed for name in ("FastAblation", "Random", "FeatureAblation"))
    if to == "jsonl":
        ours, random, _ = (x["comprehensiveness"] for x in lines_of(printed))
        assert ours > random + 0.1


def killed_run(arguments):
    explain_command.json_line = after(200, kill, explain_command.json_line)
    run(*arguments)


def run_on_a_full_disk(arguments):
    limit_file_size(50_000)
    assert "too large" in run(*arguments, code=1).stderr


@pytest.mark.parametrize("suffix", ["jsonl", "html"])
@pytest.mark.parametrize("interruption", [killed_run, run_on_a_full_disk])
def test_a_stopped_run_resumes_with_every_row_once(
    home, saved, cue_texts, tmp_path, interruption, suffix
):
    (output := tmp_path / f"a.{suffix}").write_text("earlier")
    arguments = ["explain", home / "reviews.csv", *saved, "-o", output]
    assert in_process(interruption, arguments) == -signal.SIGKILL * (interruption is killed_run)
    assert output.read_text() == "earlier"
    assert "Going on after" in run(*arguments).stderr
    assert list(tmp_path.iterdir()) == [output]
    if suffix == "jsonl":
        assert [x["text"] for x in lines_of(output.read_text())] == cue_texts
    else:
        assert listed_numbers(output.read_text()) == list(range(1, len(cue_texts) + 1))


def test_a_run_with_other_options_starts_anew(home, saved, tmp_path):
    arguments = ["explain", home / "reviews.csv", *saved, "-o", tmp_path / "a.jsonl"]
    in_process(killed_run, arguments)
    run(*arguments, "--target", "good")
    assert {x["label"] for x in lines_of((tmp_path / "a.jsonl").read_text())} == {"good"}


def test_ctrl_c_saves_the_unfinished_fit_beside_a_finished_one(home, cue_model, tmp_path):
    folder = shutil.copytree(home / "explainer", tmp_path / "explainer")
    with after_updates(30, press_ctrl_c):
        run("fit", home / "reviews.csv", "--model", home / "model", "-o", folder, code=130)
    for place, is_unfinished in [(folder, False), (folder / "unfinished", True)]:
        loaded = AmortizedAttribution.from_pretrained(place, cue_model[0], tokenizer=cue_model[1])
        assert loaded.report.unfinished == is_unfinished


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (["fit", "-", "-o", "."], "--output"),
        (["fit", "-", "-o", "new/explainer"], "--output"),
        (["fit", "-", "-o", "{folder}/file/explainer"], "--output"),
        (["fit", "-", "-o", "{folder}/explainer", "--checkpoint-dir", "."], "--checkpoint-dir"),
    ],
)
def test_an_unwritable_folder_is_refused_before_the_model_is_loaded(
    tmp_path, monkeypatch, arguments, flag
):
    """Not even root can write in a working directory that has been deleted."""
    (tmp_path / "file").touch()
    (tmp_path / "deleted").mkdir()
    monkeypatch.chdir(tmp_path / "deleted")
    (tmp_path / "deleted").rmdir()
    arguments = [x.format(folder=tmp_path) for x in arguments]
    result = run(*arguments, "--model", tmp_path / "file", input="a film", code=1)
    assert f"{flag}: cannot write" in result.stderr
    assert [x.name for x in tmp_path.iterdir()] == ["file"]


def run_all_without_space(file, folder):
    limit_file_size(0)
    for arguments in (
        ["fit", file, "-o", folder],
        ["explain", file, "--explainer", folder, "-o", folder / "a.jsonl"],
        ["compare", file, "-o", folder / "a.html"],
        ["demo", "-o", folder / "a.html"],
    ):
        assert "--output: cannot write" in run(*arguments, "--model", folder, code=1).stderr


def test_a_full_disk_is_noticed_before_the_model_is_loaded(home, tmp_path):
    assert in_process(run_all_without_space, home / "reviews.csv", tmp_path) == 0


def test_a_fit_outlives_its_output_folder(home, cue_model, tmp_path, monkeypatch):
    def replace_folder_by_file():
        shutil.rmtree(tmp_path / "output")
        (tmp_path / "output").touch()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fit = ["fit", home / "reviews.csv", "--model", home / "model", "-o", tmp_path / "output"]
    with after_updates(0, replace_folder_by_file):
        result = run(*fit, "--max-queries", 300, "--epochs", 1, code=1)
    [spare] = tmp_path.glob("captum-amortized-*")
    assert str(spare) in result.stderr
    loaded = AmortizedAttribution.from_pretrained(spare, cue_model[0], tokenizer=cue_model[1])
    assert not loaded.report.unfinished


@pytest.mark.parametrize(
    ("asked", "has_cuda", "has_mps", "device"),
    [
        ("auto", True, False, "cuda"),
        ("auto", False, True, "mps"),
        ("auto", False, False, "cpu"),
        ("cpu", True, True, "cpu"),
    ],
)
def test_auto_chooses_a_gpu_if_there_is_one(monkeypatch, asked, has_cuda, has_mps, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert ModelChoice("any", asked).find_device() == device


def test_an_explainer_by_its_hub_id(home, monkeypatch):
    folders = {"someone/sentiment": str(home / "explainer")}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: folders[name])
    options = ["--model", home / "model", "--explainer", "someone/sentiment"]
    assert "good" in run("explain", "-", *options, input="a superb film").stdout


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["absent.csv"], 3, "absent.csv"),
        (["reviews.csv", "--text-column", "body"], 3, "no column named 'body'"),
        (["reviews.csv", "--encoding", "klingon"], 2, "no known encoding"),
        (["reviews.csv", "--target", "ugly"], 2, "['bad', 'good']"),
        (["reviews.csv", "-o", "absent/a.html"], 2, "there is no folder"),
        (["reviews.csv", "-o", "a.pdf"], 2, "--to"),
        (["reviews.csv", "-o", "reviews.csv", "--to", "text"], 2, "overwrite the input"),
        (["reviews.csv", "--explainer", "model"], 4, "not a saved explainer"),
        (["reviews.csv", "--model", "explainer"], 4, "Cannot load the model explainer"),
        (["reviews.csv", "--device", "abacus"], 4, "abacus"),
    ],
)
def test_expected_errors_have_a_message_and_a_code(
    home, saved, monkeypatch, arguments, code, message
):
    monkeypatch.chdir(home)
    assert message in run("explain", *saved, *arguments, code=code).stderr


def test_another_model_is_refused(home, saved, cue_model, tmp_path):
    cue_model[0].classifier.weight.data *= -1
    for part in cue_model:
        part.save_pretrained(tmp_path)
    result = run("explain", home / "reviews.csv", *saved, "--model", tmp_path, code=4)
    assert "--init-from" in result.stderr


def test_an_error_in_the_model_is_blamed_on_the_model(home, cue_model, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(type(cue_model[0].classifier), "forward", fail)
    result = run("fit", home / "reviews.csv", "--model", home / "model", "-o", tmp_path, code=4)
    assert "The model failed: RuntimeError: no kernel" in result.stderr


def test_a_models_own_code_is_not_run(home, saved, tmp_path):
    folder = shutil.copytree(home / "model", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    own = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "x", "auto_map": own}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = run("explain", home / "reviews.csv", *saved, "--model", folder, code=4, input="y\n")
    assert "--trust-remote-code" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_the_installed_command_shows_no_traceback(saved):
    command = [sys.executable, "-m", "captum_amortized", "explain", "-", *saved]
    result = subprocess.run(command, input='{"a": 1, "b": 2}', capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, "")
    assert result.stderr.startswith("Error: It is unclear which column")


def test_the_demo_prints_and_writes_its_page(home, tmp_path):
    model = shutil.copytree(home / "model", tmp_path / "<model>")
    result = run("demo", "--model", model, "-o", tmp_path / "a.html", "--max-queries", 400)
    assert "comprehensiveness" in result.stdout
    page = Page((tmp_path / "a.html").read_text(encoding="utf-8"))
    assert page.tags.count("article") == len(NEW_SENTENCES)
    assert "<model>" in page.text


def test_the_demos_corpus_is_varied_and_lacks_the_sentences_shown():
    assert len(set(reviews())) == len(reviews()) == 620
    assert not set(reviews()) & set(NEW_SENTENCES)


def test_explain_needs_no_explainer(home, tmp_path):
    command, texts = (
        ["explain", "-", "--model", home / "model"],
        "the plot is awful\na superb film\n",
    )
    for options in ([], ["--queries", 0]):
        rows = lines_of(run(*command, "--to", "jsonl", *options, input=texts).stdout)
        tops = [x["features"][x["scores"].index(max(x["scores"]))] for x in rows]
        assert tops == ["awful", "superb"]
    run(*command, "-o", tmp_path / "page.html", input=texts)
    assert "Too few inputs to tell." in (tmp_path / "page.html").read_text()
