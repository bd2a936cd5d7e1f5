"""Saves and loads that run at the same time, and revisions on the Hub."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import huggingface_hub
import pytest
import torch

from captum_amortized import AmortizedAttribution
from captum_amortized.persistence import folder as folders
from captum_amortized.persistence.folder import read_folder, write_folder
from tests.helpers import linear, rows


def save_number(folder, number):
    write_folder(folder, {"number": number}, {"number": torch.tensor(number)}, "A card.")


def save_and_load_repeatedly(folder, number):
    for _ in range(25):
        save_number(folder, number)
        settings, tensors = read_folder(folder)
        assert settings["number"] == int(tensors["number"])


@pytest.mark.parametrize("workers", ["threads", "processes"])
def test_a_folder_that_several_save_into_always_loads(workers, tmp_path):
    pool = ThreadPoolExecutor
    if workers == "processes":
        if "fork" not in multiprocessing.get_all_start_methods():
            pytest.skip("starting three fresh interpreters takes too long")
        pool = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("fork"))
    with pool(3) as executor:
        list(executor.map(partial(save_and_load_repeatedly, tmp_path / "new"), range(3)))
    assert sorted(x.suffix for x in (tmp_path / "new").iterdir()) == [
        ".json",
        ".md",
        ".safetensors",
    ]


def test_a_load_that_a_save_overtakes_returns_the_newer_save(tmp_path, monkeypatch):
    save_number(tmp_path, 1)
    parse = folders.parse_json

    def parse_then_save(*arguments):
        monkeypatch.undo()
        save_number(tmp_path, 2)
        return parse(*arguments)

    monkeypatch.setattr(folders, "parse_json", parse_then_save)
    settings, tensors = read_folder(tmp_path)
    assert (settings["number"], int(tensors["number"])) == (2, 2)


def test_a_revision_is_passed_to_the_hub(table_explainer, tmp_path, monkeypatch):
    table_explainer.save_pretrained(tmp_path)
    hub = {("someone/explainer", "v2"): tmp_path}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: hub[name, revision]
    )
    loaded = AmortizedAttribution.from_pretrained("someone/explainer", linear, revision="v2")
    assert torch.allclose(loaded.attribute(rows(3)), table_explainer.attribute(rows(3)), atol=1e-5)
    with pytest.raises(ValueError, match=r"revision='v2' applies to .* Hub"):
        AmortizedAttribution.from_pretrained(tmp_path, linear, revision="v2")
