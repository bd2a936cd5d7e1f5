"""Two real processes under torchrun, on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from captum_amortized import MEED, AmortizedAttribution, FastSHAP
from captum_amortized import testing as problems
from tests.helpers import WEIGHTS, correlation, linear, quick_fit, ranks, rows

FITS = [
    "alternating",
    "own shards",
    "running means",
    "teacher",
    "ids",
    "no model",
    "texts",
    "costly teacher",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launch.split(), "-m", "tests.helpers.ranks", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", FITS)
def test_the_processes_end_with_the_same_weights_and_report(found, name):
    assert found[0][name] == found[1][name]


def test_only_the_first_process_writes_and_the_quality_is_that_of_one(folder):
    assert not (folder / "saved-by-1").exists()
    model = problems.SwitchedColumns()
    together = AmortizedAttribution.from_pretrained(folder / "saved-by-0", model)
    alone = quick_fit(MEED(model, k=1), ranks.table(), **ranks.ALTERNATING)
    unseen, deciding = problems.planted_table(200, seed=1)
    shares = [
        (x.attribute(unseen).argmax(dim=1) == deciding).float().mean() for x in (together, alone)
    ]
    assert shares[0] >= max(shares[1] - 0.03, 0.95)
    assert together.report.n_inputs == 401
    assert together.report.n_trained + together.report.n_examples < 401


def test_shards_of_40_and_300_rows_share_one_budget(found):
    report = found[0]["own shards"]["report"]
    assert report["queries"] == found[0]["queries"] + found[1]["queries"] <= 6000
    assert (report["n_inputs"], report["n_examples"]) == (340, 4 + 30)
    x = rows(8, seed=5)
    rivals = WEIGHTS[:, [0, 2]].mean(dim=1)
    assert correlation(torch.tensor(found[0]["shapley"]), x * (WEIGHTS[:, 1] - rivals)) > 0.9


def test_the_vocabulary_holds_every_process_s_ids(found):
    tables = [x for name, x in found[0]["ids"]["weights"].items() if ".embed." in name]
    assert [len(table) for table in tables] == [8 + 1]


def test_every_process_gets_all_explanations_in_order_for_a_share_of_the_work(found):
    assert found[0]["together"] == found[1]["together"]
    for together, alone in zip(found[0]["together"], found[0]["alone"], strict=True):
        assert (together["text"], together["target"]) == (alone["text"], alone["target"])
        assert together["scores"] == pytest.approx(alone["scores"], abs=1e-4)
    assert [(x["n_explained"], x["n_predicted"]) for x in found] == [(7, 4), (7, 3)]


def test_every_process_refuses_what_cannot_be_shared(found):
    causes = ["the same inputs", "the same inputs", "given all of them", "at least 200"]
    causes += [
        "the same inputs",
        "and targets",
        "baselines",
        "2 in this process",
        "See row 1 of the inputs",
    ]
    for own in found:
        assert all(cause in text for cause, text in zip(causes, own["refusals"], strict=True))


def test_a_lone_process_is_told_how_to_start_several(monkeypatch, table_explainer):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="torchrun"):
        FastSHAP(linear).fit(rows(50), distributed=True)
    with pytest.raises(RuntimeError, match="torchrun"):
        table_explainer.explain(rows(5), distributed=True)


def test_copies_in_different_processes_stay_on_one_side_of_the_split(found):
    train, validation, test = ({*a, *b} for a, b in zip(*(x["split"] for x in found), strict=True))
    assert min(map(len, (train, validation, test))) > 0
    assert not train & validation | train & test | validation & test
