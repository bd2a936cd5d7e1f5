"""A save that is killed, or that meets a full disk, leaves a whole explainer."""

import os
import signal

import pytest

from captum_amortized import L2X, AmortizedAttribution, FastSHAP
from tests.helpers import (
    linear,
    quick_fit,
    rows,
    same_weights,
)
from tests.helpers.interruptions import (
    after,
    in_process,
    kill,
    limit_file_size,
)

load = AmortizedAttribution.from_pretrained


def killed_in_a_save(folder, step, n_calls):
    explainer = quick_fit(L2X(linear), rows(60))
    setattr(os, step, after(n_calls, kill, getattr(os, step)))
    explainer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("step", "n_calls", "survivor"),
    [
        ("fsync", 0, FastSHAP),
        ("fsync", 2, FastSHAP),
        ("replace", 0, FastSHAP),
        ("replace", 1, FastSHAP),
        ("replace", 2, L2X),
    ],
)
def test_a_kill_during_a_save_leaves_a_whole_one(
    table_explainer, tmp_path, step, n_calls, survivor
):
    table_explainer.save_pretrained(tmp_path)
    assert in_process(killed_in_a_save, tmp_path, step, n_calls) == -signal.SIGKILL
    loaded = load(tmp_path, linear)
    assert type(loaded) is survivor
    assert survivor is L2X or same_weights(loaded, table_explainer)


def save_on_a_full_disk(folder):
    explainer = quick_fit(L2X(linear), rows(60))
    limit_file_size(2000)
    with pytest.raises(OSError, match=r"too large.*explainer-\w+\.safetensors"):
        explainer.save_pretrained(folder)


def test_a_write_that_the_system_refuses_leaves_the_previous_save(table_explainer, tmp_path):
    table_explainer.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert in_process(save_on_a_full_disk, tmp_path) == 0
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
