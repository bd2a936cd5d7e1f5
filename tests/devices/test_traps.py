"""Where accelerators differ from the CPU: generators, lengths, backbones, cuDNN and pooling."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from captum import attr
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from captum_amortized import L2X, RNP, Distilled, FastSHAP, metrics
from captum_amortized.networks.images import average_pool
from captum_amortized.training.plan import generator_states, seeded
from tests.devices import problems
from tests.devices.pretend import plugged_in
from tests.devices.problems import N, flat_scores
from tests.helpers import count_updates, own_fit, rows
from tests.helpers.interruptions import after_updates


@pytest.mark.parametrize("like_mps", [False, True])
def test_a_fit_seeds_the_devices_generator_and_restores_it(like_mps):
    with plugged_in(like_mps=like_mps) as device:
        problem, results = problems.columns().on(device, with_inputs=False), []
        for users_seed in (1, 2):
            torch.manual_seed(users_seed)
            expected = torch.rand(3, device=device).tolist()
            torch.manual_seed(users_seed)
            results.append(problem.attribute(problem.fit(L2X)))
            assert torch.rand(3, device=device).tolist() == expected
        assert torch.equal(*results)


@pytest.mark.parametrize("like_mps", [False, True])
def test_the_generator_of_an_unused_device_is_left_alone(like_mps):
    n_states = len(generator_states())
    with plugged_in(like_mps=like_mps):
        before = torch.pretend.get_rng_state()
        with seeded(123):
            assert len(generator_states()) == n_states
        assert torch.equal(torch.pretend.get_rng_state(), before)


@pytest.mark.parametrize(
    ("method", "with_inputs"),
    [(FastSHAP, False), (partial(Distilled, teacher=attr.GradientShap), True)],
)
def test_a_checkpoint_resumes_to_the_same_scores(method, with_inputs, device, tmp_path):
    problem = problems.columns().on(device, with_inputs=with_inputs)
    fit = partial(problem.fit, method, epochs=3)
    whole, n_updates = count_updates(fit)

    def fail():
        raise MemoryError

    with after_updates(n_updates - 1, fail), pytest.raises(MemoryError):
        fit(checkpoint_dir=tmp_path)
    resumed, n_left = count_updates(partial(fit, checkpoint_dir=tmp_path))
    assert n_left < n_updates
    assert torch.equal(problem.attribute(resumed).cpu(), problem.attribute(whole).cpu())


class GroupedLSTM(problems.PackingLSTM):
    """Takes two arguments that look alike. One belongs on the device, and one on the CPU."""

    def __init__(self):
        super().__init__()
        self.groups = nn.Embedding(3, 2)

    def forward(self, series, groups, lengths):
        return super().forward(series, lengths) + self.groups(groups)


class SortedLSTM(problems.PackingLSTM):
    """Also needs its rows in order of decreasing length."""

    def forward(self, series, lengths):
        return self.head(self.lstm(pack_padded_sequence(series, lengths, True))[1][0][0])


class DividingLSTM(problems.PackingLSTM):
    """Moves its lengths to the CPU itself, and needs them on the device too."""

    def forward(self, series, lengths):
        return super().forward(series, lengths.cpu()) / lengths[:, None]


@pytest.mark.parametrize(
    ("model", "series_on_device"),
    [
        (problems.PackingLSTM, True),
        (SortedLSTM, False),
        (DividingLSTM, False),
        (GroupedLSTM, False),
    ],
)
def test_lengths_reach_the_model_where_it_needs_them(model, series_on_device, device):
    on_cpu = replace(problems.series(), model=model())
    args = on_cpu.context["additional_forward_args"]
    args = (torch.arange(N) % 3, *args) if model is GroupedLSTM else args
    whole, empty = (on_cpu.model(x, *args).detach() for x in (on_cpu.inputs, 0 * on_cpu.inputs))
    series = on_cpu.inputs.to(device if series_on_device else "cpu")
    problem = problems.Problem(on_cpu.model.to(device), series, {"additional_forward_args": args})
    scores = problem.attribute(problem.fit(FastSHAP), target=1)
    expected = (whole - empty).diff(dim=1)[:, 0]
    torch.testing.assert_close(scores.sum(dim=(1, 2)).cpu(), expected, atol=1e-5, rtol=1e-4)


def test_another_error_of_a_model_with_lengths_is_raised_as_it_is(device):
    problem = problems.series().on(device, with_inputs=False)
    problem.model.head = nn.Linear(5, 2).to(device)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        problem.fit(FastSHAP)


def devices_of(module):
    return {x.device.type for x in module.state_dict().values()}


@pytest.mark.parametrize(
    ("method", "backbone_on_device"), [(FastSHAP, False), (RNP, False), (RNP, True)]
)
def test_a_pretrained_backbone_runs_on_the_device_and_is_not_moved(
    method, backbone_on_device, device, tmp_path
):
    on_cpu = problems.text()
    encoder = copy.deepcopy(on_cpu.model.model.bert)
    backbone = copy.deepcopy(encoder).to(device if backbone_on_device else "cpu")
    problem = on_cpu if backbone_on_device else on_cpu.on(device, with_inputs=False)
    before, calls = devices_of(backbone), []
    backbone.encoder.register_forward_pre_hook(lambda _, x: calls.append(x[0].device))
    explainer = replace(problem, backbone=backbone).fit(method)
    found = problem.explain(explainer)
    assert devices_of(backbone) == before
    assert calls[-1] == device

    explainer.save_pretrained(tmp_path)
    loaded = type(explainer).from_pretrained(tmp_path, on_cpu.model, backbone=encoder)
    torch.testing.assert_close(flat_scores(found), flat_scores(on_cpu.explain(loaded)))


class Vectors(nn.Linear):
    def forward(self, x):
        return super().forward(x[..., None])


@pytest.mark.parametrize("backbone_on_device", [False, True])
def test_a_backbone_of_ones_own_stays_where_it_is(backbone_on_device, device):
    backbone = Vectors(1, 4).to(device if backbone_on_device else "cpu")
    problem = problems.columns().on("cpu" if backbone_on_device else device, with_inputs=False)
    before = devices_of(backbone)
    explainer = replace(problem, backbone=backbone).fit(FastSHAP)
    assert devices_of(backbone) == before != devices_of(problem.model)
    assert devices_of(explainer.networks) == devices_of(problem.model)


def test_a_classifier_without_a_model_runs_where_its_backbone_is(device, tmp_path):
    problem = problems.text()
    backbone = problem.model.model.bert.to(device)
    explainer = own_fit(RNP(None, backbone=backbone, tokenizer=problem.model.tokenizer), N)
    explainer.save_pretrained(tmp_path)
    loaded = RNP.from_pretrained(tmp_path, backbone=backbone)
    assert devices_of(explainer.networks) == devices_of(loaded.networks) == {device.type}
    torch.testing.assert_close(*(x.predict_proba(problem.inputs[:3]) for x in (loaded, explainer)))


def test_cudnn_is_off_for_gradients_and_its_other_settings_are_kept(device, monkeypatch):
    cudnn, seen = torch.backends.cudnn, set()
    monkeypatch.setattr(cudnn, "deterministic", True)
    monkeypatch.setattr(cudnn, "benchmark", True)
    problem = problems.series().on(device, with_inputs=False)

    def record(*_):
        if torch.is_grad_enabled():
            seen.add((cudnn.enabled, cudnn.deterministic, cudnn.benchmark))

    problem.model.lstm.register_forward_hook(record)
    arguments = (problem.model, problem.inputs, problem.inputs)
    metrics.adversarial_sensitivity(*arguments, k=1, n_steps=1, n_halvings=1, **problem.context)
    problem.fit(partial(Distilled, teacher=attr.Saliency))
    assert seen == {(False, True, True)}
    assert cudnn.enabled


@pytest.mark.parametrize("grid", [(4, 4), (32, 21), (5, 40)])
def test_pooling_to_sizes_that_do_not_divide(grid, device):
    maps = rows(2, 3, 35, 21)
    found = average_pool(maps.to(device), grid)
    torch.testing.assert_close(found.cpu(), F.adaptive_avg_pool2d(maps, grid))
