"""A fit that is killed, interrupted or meets an error loses as little as possible."""

import signal
from functools import partial

import pytest
import torch
from transformers import pipeline

from captum_amortized import A2R, AmortizedAttribution, FaithfulnessWarning, FastAblation, FastSHAP
from tests.helpers import (
    EXPORTED,
    WEIGHTS,
    Counting,
    correlation,
    count_updates,
    labelled_texts,
    linear,
    quick_fit,
    rows,
    same_weights,
)
from tests.helpers.interruptions import (
    after,
    after_updates,
    in_process,
    kill,
    press_ctrl_c,
)

X = rows(50, seed=1)
load = AmortizedAttribution.from_pretrained


def fit_table(method, model, folder=None):
    return quick_fit(method(model), rows(150), epochs=4, max_queries=2000, checkpoint_dir=folder)


def killed_in_training(fit, n_updates):
    with after_updates(n_updates, kill):
        fit()


def killed_in_a_query(folder, n_calls):
    fit_table(FastSHAP, after(n_calls, kill, linear), folder)


@pytest.mark.parametrize("method", EXPORTED)
def test_a_killed_fit_resumes_to_the_same_weights(method, tmp_path):
    first, second = Counting(linear), Counting(linear)
    unbroken, n_updates = count_updates(partial(fit_table, method, first))
    fit = partial(fit_table, method, linear, tmp_path)
    assert in_process(killed_in_training, fit, n_updates - 1) == -signal.SIGKILL
    resumed, n_left = count_updates(partial(fit_table, method, second, tmp_path))
    assert same_weights(resumed, unbroken)
    assert resumed.report.comprehensiveness == unbroken.report.comprehensiveness
    assert n_left < n_updates
    assert second.examples < first.examples


def test_a_fit_killed_in_a_query_asks_nothing_twice(tmp_path):
    sizes, model = [], Counting(linear)
    unbroken = fit_table(FastSHAP, lambda x: sizes.append(len(x)) or linear(x))
    n_calls = sizes.index(max(sizes)) + 1
    assert in_process(killed_in_a_query, tmp_path, n_calls) == -signal.SIGKILL
    assert same_weights(fit_table(FastSHAP, model, tmp_path), unbroken)
    recognising = 16  # A few inputs show that the model is still the same.
    assert model.examples <= sum(sizes[n_calls:]) + recognising < sum(sizes)


def fit_text(source, folder=None):
    explainer = FastAblation(pipeline("text-classification", source))
    return quick_fit(explainer, labelled_texts(80)[0], checkpoint_dir=folder)


def fit_own(_source, folder=None):
    texts, labels = labelled_texts(80)
    return quick_fit(A2R(None), texts, labels=labels, max_queries=None, checkpoint_dir=folder)


@pytest.mark.parametrize("fit", [fit_text, fit_own])
def test_a_killed_fit_on_texts_resumes(fit, cue_model, tmp_path):
    for part in cue_model:
        part.save_pretrained(source := str(tmp_path / "model"))
    unbroken, n_updates = count_updates(partial(fit, source))
    killed = partial(fit, source, tmp_path)
    assert in_process(killed_in_training, killed, n_updates - 1) == -signal.SIGKILL
    resumed, n_left = count_updates(killed)
    assert same_weights(resumed, unbroken)
    assert n_left < n_updates


def test_the_checkpoint_of_another_model_is_refused(tmp_path):
    fit_table(FastSHAP, linear, tmp_path)
    with pytest.raises(ValueError, match="a different model"):
        fit_table(FastSHAP, lambda x: -linear(x), tmp_path)


@pytest.mark.parametrize("pattern", ["*.sqlite", "*.state"])
def test_a_damaged_checkpoint_is_refused_by_name(pattern, tmp_path):
    fit_table(FastSHAP, linear, tmp_path)
    for path in tmp_path.glob(pattern):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=f"{pattern[1:]}.* damaged"):
        fit_table(FastSHAP, linear, tmp_path)


def follows_the_model(explainer):
    return correlation(explainer.attribute(X, target=0), X * (WEIGHTS[:, 0] - WEIGHTS.mean(dim=1)))


LONG = {"epochs": 40, "show_progress": False}


def test_ctrl_c_keeps_the_best_explainer_so_far(tmp_path):
    with after_updates(150, press_ctrl_c), pytest.warns(FaithfulnessWarning, match="interrupted"):
        explainer = FastSHAP(linear).fit(rows(400), **LONG)
    assert follows_the_model(explainer) > 0.8
    explainer.save_pretrained(tmp_path)
    assert load(tmp_path, linear).report.unfinished


def test_ctrl_c_before_any_training_leaves_the_earlier_fit():
    explainer = quick_fit(FastSHAP(linear), rows(60))
    before = explainer.attribute(X)
    with after_updates(0, press_ctrl_c), pytest.raises(KeyboardInterrupt):
        explainer.fit(rows(400), **LONG)
    assert torch.equal(explainer.attribute(X), before)


def test_a_loss_that_turns_nan_keeps_the_last_good_state():
    factor = torch.ones(())

    class Unstable(FastSHAP):
        def build_networks(self, factory):
            networks = super().build_networks(factory)
            networks["explainer"].register_forward_hook(
                lambda network, _, scores: scores * factor if network.training else scores
            )
            return networks

    explainer = Unstable(linear)
    with (
        after_updates(150, lambda: factor.fill_(torch.nan)),
        pytest.raises(FloatingPointError, match="learning_rate"),
    ):
        explainer.fit(rows(400), **LONG)
    assert explainer.report.unfinished
    assert follows_the_model(explainer) > 0.8


@pytest.mark.parametrize("has_a_fit", [False, True])
def test_a_model_that_raises_keeps_the_last_good_state(has_a_fit):
    broken = []

    def model(x):
        if broken:
            raise ConnectionError("The server went away.")
        return linear(x)

    explainer = FastAblation(model)
    before = quick_fit(explainer, rows(60)).attribute(X) if has_a_fit else None
    with (
        after_updates(150, lambda: broken.append(True)),
        pytest.raises(ConnectionError, match="went away") as raised,
    ):
        explainer.fit(rows(400), **LONG)
    broken.clear()
    unfinished = raised.value.explainer
    assert follows_the_model(unfinished) > 0.7
    assert torch.equal(explainer.attribute(X), before if has_a_fit else unfinished.attribute(X))
