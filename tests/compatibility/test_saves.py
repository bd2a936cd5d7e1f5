"""Explainers and checkpoints that were saved by a release still open."""

import json

import numpy as np
import pytest

from captum_amortized import AmortizedAttribution
from tests.compatibility.checkpoints import INTERRUPTED, finished_fit, queries_of_fit
from tests.compatibility.models import bert
from tests.compatibility.specimens import SPECIMENS, extract, record_of

_SCORES = ("scores", "token_scores")
_TOLERANCES = {"probabilities": {"rel": 1e-3}, "value": {"abs": 1e-3}}
#: Saves that hold all their wrapper's keywords, such as the granularity or the system message.
_WRAPPED = [
    name for name in SPECIMENS[2] if name.startswith(("text-", "causal", "encoder-decoder"))
]


def _flat(values):
    return [x for part in values for x in _flat(part)] if isinstance(values, list) else [values]


def _check(name, version, tmp_path, arguments):
    folder, record = extract(name, tmp_path, version)
    assert json.loads((folder / "explainer.json").read_text())["format_version"] == version
    if version == 1:
        record = {"scores": record}
    spread = np.ptp(_flat(record["scores"]))
    assert spread > 0
    tolerances = _TOLERANCES | {
        x: {"abs": spread / (100 if version == 1 else 500)} for x in _SCORES
    }
    explainer = AmortizedAttribution.from_pretrained(folder, **arguments)
    found = record_of(explainer, SPECIMENS[version][name].inputs)
    record.pop("confidence", None)  # It was calibrated for another check.
    assert not any(found["confidence"])
    for field, expected in record.items():
        if field in tolerances and None not in expected:
            assert _flat(found[field]) == pytest.approx(_flat(expected), **tolerances[field]), field
        else:
            assert found[field] == expected, field


@pytest.mark.parametrize(("version", "name"), [(v, x) for v in SPECIMENS for x in SPECIMENS[v]])
def test_a_save_gives_the_explanations_that_it_gave(version, name, tmp_path):
    _check(name, version, tmp_path, SPECIMENS[version][name].model())


@pytest.mark.parametrize("name", _WRAPPED)
def test_a_save_gives_them_for_the_model_without_its_wrapper(name, tmp_path):
    wrapper = SPECIMENS[2][name].model()["forward_func"]
    _check(name, 2, tmp_path, {"forward_func": wrapper.model, "tokenizer": wrapper.tokenizer})


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_fit_gets_its_recorded_answers_back(name, tmp_path):
    folder, recorded = extract(name, tmp_path, 2)
    afresh, resumed = (
        sum(query in recorded for query in queries_of_fit(name, checkpoint))
        for checkpoint in (tmp_path / "empty", folder)
    )
    # Eight inputs are run again, to check that the checkpoint belongs to this model, and half of
    # them in a batch of their own.
    assert resumed <= 12 < afresh


def test_a_checkpoint_of_the_first_release_gives_back_its_answers_and_trains_again(tmp_path):
    folder, _ = extract("checkpoint", tmp_path)
    (scores, resumed), (expected, afresh) = finished_fit(folder), finished_fit(tmp_path / "empty")
    # The queries that check the model are repeated.
    assert 0 < resumed < afresh / 10
    assert scores == pytest.approx(expected, abs=1e-5)


def test_invase_and_hardkuma_of_the_first_release_keep_their_settings(tmp_path):
    invase, hardkuma = (
        AmortizedAttribution.from_pretrained(extract(name, tmp_path)[0], **bert())
        for name in ("INVASE", "HardKuma")
    )
    assert invase.debias is None
    assert hardkuma.per_example is False
