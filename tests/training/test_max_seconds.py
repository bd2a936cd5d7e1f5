"""A fit plans its work from measured speed. These tests move its clock, and never wait."""

import re

import pytest
import torch
import tqdm.std
from captum.attr import FeatureAblation
from torch.optim.optimizer import register_optimizer_step_pre_hook

from captum_amortized import L2X, RNP, Distilled, FastAblation, FastSHAP
from captum_amortized.training import clock
from tests.helpers import labelled_texts, quick_fit, rows, same_weights

WEIGHTS = rows(24, 3)


class Machine:
    """A model, and a clock that moves only with that model's queries and with updates."""

    def __init__(self):
        self.seconds, self.per_query, self.per_update = 0.0, 0.02, 0.2
        self.queries = self.updates = 0
        self.slowdown = lambda _seconds: 1

    def __call__(self, x):
        self.queries += len(x)
        passes = len(x) * (1 + x.requires_grad)  # A backward pass takes as long again.
        self.seconds += passes * self.per_query * self.slowdown(self.seconds)
        return x @ WEIGHTS

    def update(self, *_):
        self.updates += 1
        self.seconds += self.per_update * self.slowdown(self.seconds)

    def fit(self, method=FastAblation, **options):
        self.seconds = self.queries = self.updates = 0
        options = {"max_queries": None, "epochs": 10} | options
        return quick_fit(method(self), rows(4000, 24), **options)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(clock, "now", lambda: machine.seconds)
    monkeypatch.setattr(tqdm.std, "time", lambda: machine.seconds)
    with register_optimizer_step_pre_hook(machine.update):
        yield machine


@pytest.mark.parametrize("per_update", [0.01, 0.2])
@pytest.mark.parametrize("seconds", [60, 150])
def test_a_fit_ends_within_a_tenth_of_its_time(machine, seconds, per_update):
    machine.per_update = per_update
    report = machine.fit(max_seconds=seconds).report
    assert 0.9 * seconds <= machine.seconds <= 1.03 * seconds
    assert (report.seconds, report.queries) == (machine.seconds, machine.queries)
    assert report.comprehensiveness > 2 * report.random.comprehensiveness


@pytest.mark.parametrize("change", [2, 0.7])
def test_the_plan_follows_a_change_of_speed(machine, change):
    machine.slowdown = lambda seconds: change if seconds > 8 else 1
    machine.fit(max_seconds=60)
    assert 54 <= machine.seconds <= 66


@pytest.mark.parametrize(
    "method", [FastSHAP, L2X, lambda model: Distilled(model, teacher=FeatureAblation)]
)
def test_other_methods_keep_to_the_time(machine, method):
    machine.fit(method, max_seconds=60, epochs=30)
    assert 45 <= machine.seconds <= 66


def test_a_classifier_without_a_model_keeps_to_the_time(machine):
    texts, labels = labelled_texts(100)
    options = {"labels": labels, "max_queries": None, "epochs": 50}
    quick_fit(RNP(None, width=8), texts, max_seconds=15, **options)
    assert 13.5 <= machine.seconds <= 16.5


def test_max_queries_also_holds_and_ample_time_cuts_nothing(machine):
    machine.fit(max_queries=1000, epochs=3, batch_size=8)
    n_updates = machine.updates
    machine.fit(max_queries=1000, epochs=3, batch_size=8, max_seconds=3600)
    assert 900 < machine.queries <= 1000
    assert machine.updates >= 0.8 * n_updates


def test_too_short_a_time_gives_an_explainer_and_a_warning(machine):
    with pytest.warns(UserWarning, match="despite max_seconds=0.1"):
        explainer = machine.fit(max_seconds=0.1)
    assert explainer.attribute(rows(2, 24)).isfinite().all()
    assert machine.queries <= 100


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), torch.inf, "60", True])
def test_a_bad_time_is_refused(machine, seconds):
    with pytest.raises(ValueError, match="max_seconds must be a number above 0"):
        machine.fit(max_seconds=seconds)


def test_a_checkpoint_keeps_its_plan_on_a_faster_machine(machine, tmp_path):
    first = machine.fit(max_seconds=30, checkpoint_dir=tmp_path)
    machine.per_query /= 5
    assert same_weights(machine.fit(max_seconds=30, checkpoint_dir=tmp_path), first)
    assert machine.updates == 0


def test_a_long_fit_says_so_first_and_knows_the_time_left(machine, capsys):
    machine.per_query, machine.per_update = 0.2, 0.5
    machine.fit(max_queries=3000, show_progress=True)
    notice, *lines, last = capsys.readouterr().err.splitlines()
    minutes = int(re.match(r"This fit will take about (\d+) minutes.*max_seconds", notice)[1])
    assert 60 * minutes == pytest.approx(machine.seconds, rel=0.2)
    assert last.startswith("Fitting: 100%")
    assert lines
    for line in lines:
        gone, left = (60 * int(m) + int(s) for m, s in re.findall(r"(\d\d):(\d\d)", line))
        assert gone + left == pytest.approx(machine.seconds, rel=0.2)


def test_a_short_fit_has_no_notice(machine, capsys):
    machine.fit(max_queries=1000, epochs=2, show_progress=True)
    assert "minutes" not in capsys.readouterr().err
