"""Training queries may take a faster numeric path. Nothing else does."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from captum.attr import InputXGradient
from torch import nn

from captum_amortized import FastAblation, FastSHAP
from captum_amortized.core.batch import Batch
from captum_amortized.core.modules import calling
from captum_amortized.core.precision import current_path, faster_paths, numeric_path
from captum_amortized.gates import gate_gradients
from captum_amortized.training import plan
from captum_amortized.training.teachers import Teacher
from tests.helpers import WEIGHTS, quick_fit, rows, same_weights

needs_onednn = pytest.mark.skipif(not faster_paths(torch.device("cpu")), reason="needs oneDNN")


class Timed(nn.Module):
    """A linear model, whose calls move a clock by the time set for their numeric path."""

    def __init__(self, finish=lambda logits: logits):
        super().__init__()
        self.linear, self.finish, self.calls = nn.Linear(5, 3), finish, []
        self.linear.load_state_dict({"weight": WEIGHTS.T, "bias": torch.zeros(3)})
        self.seconds = {"model": 3.0, "onednn": 2.0, "bfloat16": 1.0}

    def forward(self, x):
        logits = self.linear(x)
        self.calls.append((current_path(), len(x), logits.dtype))
        return self.finish(logits)

    def clock(self):
        return sum(self.seconds[path] for path, _, _ in self.calls)

    def count(self, dtype):
        return sum(size for _, size, found in self.calls if found == dtype)


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.setattr(plan, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(plan, "faster_paths", lambda _: ["bfloat16", "onednn"])

    def run(model, method=FastSHAP, output=None, **options):
        monkeypatch.setattr(time, "process_time", model.clock)
        return quick_fit(method(model, output=output), rows(200), max_queries=1500, **options)

    return run


def test_only_training_queries_use_the_faster_path(fit, tmp_path):
    model = Timed()
    explainer = fit(model)
    assert "Training queries used bfloat16" in str(explainer.report)
    assert model.count(torch.bfloat16) > 2 * model.count(torch.float32)
    assert explainer.report.queries == sum(size for _, size, _ in model.calls) <= 1500
    assert model.calls[-1][2] == torch.float32
    model.calls.clear()
    scores = explainer.attribute(rows(4), target=0)
    explainer.save_pretrained(tmp_path)
    loaded = FastSHAP.from_pretrained(tmp_path, model)
    assert loaded.report.precision == "bfloat16"
    assert torch.equal(loaded.attribute(rows(4), target=0), scores)
    assert not model.count(torch.bfloat16)


@needs_onednn
@pytest.mark.parametrize(
    ("bfloat16", "onednn", "expected"), [(9.0, 2.0, "onednn"), (2.5, 2.5, "model")]
)
def test_a_path_must_be_clearly_faster(fit, bfloat16, onednn, expected):
    model = Timed()
    model.seconds |= {"bfloat16": bfloat16, "onednn": onednn}
    assert fit(model).report.precision == expected


@needs_onednn
@pytest.mark.parametrize(
    "finish", [lambda x: x + 1000, lambda x: torch.from_numpy(x.detach().numpy())]
)
def test_a_path_that_rounds_effects_away_or_fails_is_passed_over(fit, finish):
    assert fit(Timed(finish), output="regression").report.precision == "onednn"


def test_a_small_model_gets_the_same_fit_without_a_trial():
    model = Timed()
    fits = [quick_fit(FastAblation(model), rows(60), precision=x) for x in ("auto", "model")]
    assert same_weights(*fits)
    assert {path for path, _, _ in model.calls} == {"model"}


def test_the_model_as_given_can_be_demanded(fit):
    model = Timed()
    assert fit(model, precision="model").report.precision == "model"
    assert not model.count(torch.bfloat16)
    with pytest.raises(ValueError, match=r"precision.*'auto'"):
        fit(model, precision="fast")


def test_a_checkpoint_keeps_its_path_and_never_mixes_answers(fit, tmp_path):
    model, slow = Timed(), Timed()
    slow.seconds["bfloat16"] = 9.0
    unbroken, as_given = fit(model), fit(model, precision="model")
    assert same_weights(fit(model, checkpoint_dir=tmp_path), unbroken)
    resumed = fit(slow, checkpoint_dir=tmp_path)
    assert same_weights(resumed, unbroken)
    assert resumed.report.queries == unbroken.report.queries
    assert not slow.count(torch.bfloat16)
    assert same_weights(fit(model, checkpoint_dir=tmp_path, precision="model"), as_given)


@needs_onednn
@pytest.mark.parametrize("shape", [(5,), (0, 5), (4, 5), (2, 4, 5)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_onednn_gives_the_same_products(shape, has_bias):
    layer, x = nn.Linear(5, 3, has_bias), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    exact = copy.deepcopy(layer).double()(x.double()).float()
    with torch.no_grad(), numeric_path("onednn"), calling([layer]):
        assert torch.allclose(layer(x), exact, atol=1e-5)
        assert torch.allclose(F.linear(x, layer.weight.T.clone().T, layer.bias), exact, atol=1e-5)


def test_a_captum_teachers_gradients_are_taken_through_the_model_as_given():
    model, dtypes = nn.Linear(5, 3), []
    explainer = quick_fit(FastAblation(model), rows(20))
    runner = explainer._fitted().runner
    batch = Batch(runner.encode(runner.model.all_rows(rows(2))).features, runner, ())
    model.register_forward_hook(lambda _module, _inputs, found: dtypes.append(found.dtype))
    with numeric_path("bfloat16"):
        Teacher("teacher", InputXGradient, None)(batch, torch.zeros(2).long())
        gate_gradients(runner, batch.features, torch.zeros(2).long())
    assert dtypes == [torch.float32, torch.bfloat16]
