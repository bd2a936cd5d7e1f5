"""The loop and the budget."""

import math

import pytest
import torch
from torch import nn

from captum_amortized import AIM, FaithfulnessWarning, FastSHAP, NotFittedError
from captum_amortized.training import MaskQueries, Phase, Recipe, plan
from tests.helpers import (
    METHODS,
    Counting,
    count_examples,
    linear,
    quick_fit,
    rows,
)
from tests.helpers.outside_method import LocalRegression


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("max_queries", [100, 777, 3000])
@pytest.mark.parametrize("own_baselines", [False, True])
def test_max_queries_is_kept_and_reported(method, max_queries, own_baselines):
    model, x = Counting(lambda x: linear(x[:, :5]) + x[:, 5:8]), rows(5000, 12)
    baselines = x / 3 if own_baselines else None
    report = quick_fit(method(model), x, max_queries=max_queries, baselines=baselines).report
    assert 0.4 * max_queries < model.examples <= max_queries
    assert report.queries == model.examples
    assert report.n_inputs == 5000


def test_the_default_budget_follows_from_the_tokens(cue_model, cue_texts, monkeypatch):
    monkeypatch.setattr(plan, "TOKEN_BUDGET", 8000)
    model, tokenizer = cue_model
    tokens = []
    model.register_forward_pre_hook(
        lambda _m, _a, named: tokens.append(int(named["attention_mask"].sum())), with_kwargs=True
    )
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), cue_texts * 20, max_queries=None)
    assert 6000 < sum(tokens) < 9000
    assert explainer.report.n_trained < 200


def test_the_cache_is_bounded(cue_model, cue_texts, monkeypatch):
    monkeypatch.setattr(plan, "CACHE_BYTES", 100_000)
    explainer = quick_fit(
        FastSHAP(cue_model[0], tokenizer=cue_model[1]), cue_texts, max_queries=9000
    )
    # Seven words on average, each with three layers of 32 two-byte numbers.
    assert 20 < explainer.report.n_trained < 100_000 / (7 * 3 * 32 * 2)


def test_epochs_replay_the_cache_and_no_mask_is_asked_twice(cue_model):
    sizes = count_examples(cue_model[0])
    texts = ["a lovely film", "the awful plot"] * 50
    quick_fit(AIM(cue_model[0], tokenizer=cue_model[1]), texts, max_queries=10**5, epochs=8)
    # A text of three words has six proper subsets.
    assert sum(sizes) < 100 * (1 + 6) + 60


def test_a_large_data_set_is_sampled_across_predicted_classes():
    seen = []

    class Watching(LocalRegression):
        def loss(self, batch):
            if self.networks["explainer"].training:
                seen.append(batch.outputs.argmax(dim=1))
            return super().loss(batch)

    x = rows(20000, 12)
    quick_fit(Watching(lambda x: x.sum(dim=1) - 4.5), x, max_queries=8000, epochs=1)
    assert (x.sum(dim=1) > 4.5).float().mean() < 0.11
    assert torch.cat(seen).float().mean() > 0.17


@pytest.mark.quick
def test_held_out_inputs_are_never_trained_on():
    trained, stopped = set(), set()

    class Watching(LocalRegression):
        def loss(self, batch):
            group = trained if self.networks["explainer"].training else stopped
            group.update(batch.labels.tolist())
            assert torch.equal(batch.features.inputs[0], x[batch.labels])
            return super().loss(batch)

    x = rows(200)
    report = quick_fit(Watching(linear), x, labels=range(200), max_queries=None).report
    assert stopped
    assert not trained & stopped
    assert len(trained) == report.n_trained == 200 - len(stopped) - report.n_examples


def test_given_validation_inputs_are_the_reports():
    explainer = quick_fit(
        FastSHAP(linear), rows(100), validation=rows(37, seed=1), max_queries=3000
    )
    assert explainer.report.n_examples == 37
    again = explainer.evaluate(rows(37, seed=1))
    assert explainer.report.comprehensiveness == pytest.approx(again.comprehensiveness)


def test_early_stopping_restores_the_best_weights():
    losses, biases = iter([5, 4, 3, *range(4, 99)]), []

    class Scripted(LocalRegression):
        def recipe(self):
            return Recipe(super().recipe().phases, super().recipe().queries, self.validate)

        def validate(self, _batch):
            biases.append(self.networks["explainer"].head.bias.clone())
            return torch.tensor(next(losses))

    explainer = quick_fit(Scripted(linear), rows(60), epochs=20)
    assert 3 < len(biases) < 20
    assert torch.equal(explainer.networks["explainer"].head.bias, biases[2])


@pytest.mark.quick
def test_each_phase_updates_its_own_networks_in_order():
    calls = []

    class TwoPhases(LocalRegression):
        def build_networks(self, factory):
            return super().build_networks(factory) | {"dial": nn.Linear(1, 1, bias=False)}

        def recipe(self):
            phases = [Phase(self.turn, ("dial",)), Phase(self.fight, ("explainer",))]
            return Recipe(phases, super().recipe().queries)

        def turn(self, _batch):
            calls.append(("turn", self.networks["dial"].weight.item()))
            return -self.networks["dial"].weight.sum()

        def fight(self, batch):
            calls.append(("fight", self.networks["dial"].weight.item()))
            return self.loss(batch) + 1000 * self.networks["dial"].weight.sum()

    quick_fit(TwoPhases(linear), rows(200), epochs=1, max_queries=5000)
    names, values = zip(*calls, strict=True)
    assert names[:4] == ("turn", "fight", "turn", "fight")
    assert values[0] < values[1] == values[2] < values[3]


def test_later_rounds_add_masks_and_keep_the_earlier_ones():
    counts = []

    class InRounds(LocalRegression):
        def recipe(self):
            queries = MaskQueries(super().recipe().queries.draw, rounds=2)
            return Recipe([Phase(self.watch, ("explainer",))], queries, self.loss)

        def watch(self, batch):
            counts.append(batch.masks.shape[1])
            expected = linear(batch.masks * batch.features.inputs[0][:, None])
            assert torch.allclose(batch.masked_outputs, expected, atol=1e-5)
            return self.loss(batch)

    quick_fit(InRounds(linear), rows(1000), epochs=4)
    assert counts == sorted(counts)
    assert set(counts) == {4, 8}


def test_progress_shows_the_time_remaining(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    quick_fit(FastSHAP(linear), rows(60), show_progress=True)
    printed = capsys.readouterr()
    assert printed.err.count("\n") == 1
    assert "reading inputs]" in printed.err
    assert "Fitting: 100%" in printed.err
    quick_fit(FastSHAP(linear), rows(60))
    assert capsys.readouterr() == ("", "")


def test_a_frozen_lstm_with_dropout_is_left_as_found():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 4, padding_idx=0)
            self.lstm = nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True).requires_grad_(False)
            self.head = nn.Linear(4, 2).eval()

        def forward(self, ids):
            return self.head(self.lstm(self.embed(ids))[0].mean(dim=1))

    model, ids = Recurrent(), torch.randint(9, (60, 7))
    model(ids).sum().backward()

    def snapshot():
        grads = [p.grad is not None and p.grad.tolist() for p in model.parameters()]
        return (
            [p.tolist() for p in model.parameters()],
            grads,
            [m.training for m in model.modules()],
        )

    before = snapshot()
    scores = quick_fit(AIM(lambda x: model(x)), ids, baselines=0).attribute(ids)
    assert snapshot() == before
    assert (scores[ids == 0] == 0).all()


def test_a_model_that_writes_into_its_inputs_does_no_harm():
    x = rows(100)
    first = quick_fit(FastSHAP(lambda x: linear(x.mul_(2))), x).attribute(x)
    assert torch.equal(x, rows(100))
    assert torch.equal(first, quick_fit(FastSHAP(lambda x: linear(x * 2)), x).attribute(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fit_works_where_gradients_are_off(mode):
    expected = quick_fit(FastSHAP(linear), rows(60)).attribute(rows(3))
    with mode():
        assert torch.equal(quick_fit(FastSHAP(linear), rows(60)).attribute(rows(3)), expected)


def test_a_failed_fit_leaves_the_explainer_as_it_was():
    explainer = FastSHAP(linear)
    with pytest.raises(FloatingPointError, match="lower learning_rate"):
        quick_fit(explainer, rows(100), learning_rate=1e30)
    with pytest.raises(NotFittedError):
        explainer.explain(rows(1))
    before = quick_fit(explainer, rows(100)).attribute(rows(3))
    with pytest.raises(FloatingPointError):
        quick_fit(explainer, rows(100), learning_rate=1e30)
    assert torch.equal(explainer.attribute(rows(3)), before)


def with_nan(x):
    x[17, 2] = math.nan
    return x


@pytest.mark.parametrize(
    ("model", "inputs", "options", "error", "message"),
    [
        (linear, rows(0), {}, ValueError, "inputs is empty"),
        (linear, [], {}, ValueError, "inputs is empty"),
        (linear, rows(2), {}, ValueError, "at least 3 inputs"),
        (linear, with_nan(rows(30)), {}, ValueError, "NaN or infinite values in inputs.*row 17"),
        (linear, ["some", "texts"], {}, TypeError, "To explain texts, pass"),
        (linear, (rows(30), rows(20)), {}, ValueError, "share a leading batch dimension"),
        (linear, rows(30), {"baselines": rows(2)}, ValueError, r"baselines of shape \(2, 5\)"),
        (linear, rows(30), {"baselines": (0, 0)}, ValueError, "one entry for each of the 1"),
        (linear, rows(30), {"baselines": "mean"}, TypeError, "numbers or tensors"),
        (linear, rows(30), {"feature_mask": torch.arange(4)}, ValueError, "feature_mask of shape"),
        (linear, rows(30), {"feature_mask": torch.ones(5)}, TypeError, "integer group ids"),
        (linear, rows(30), {"feature_names": ["a"]}, ValueError, "must list the 5 features"),
        (linear, rows(30), {"labels": [0, 1]}, ValueError, "for 30 inputs"),
        (linear, rows(30), {"validation": rows(9, 4)}, ValueError, r"shape \(5,\); got \(4,\)"),
        (linear, rows(30), {"epochs": 0}, ValueError, "epochs must be"),
        (linear, rows(30), {"max_queries": 5}, ValueError, "at least 100"),
        (linear, rows(30), {"epoch": 3}, TypeError, "'epoch'"),
        (linear, rows(30).long(), {"baselines": 0.5}, ValueError, "values of that type"),
        (lambda x: linear(x) * math.nan, rows(30), {}, ValueError, "returned NaN for an input as"),
        (lambda x: linear(x / x.abs()), rows(30), {}, ValueError, "NaN.*with features removed"),
        (lambda x: linear(x) * math.inf, rows(30), {}, ValueError, "infinite outputs"),
        (lambda x: linear(x).sum(dim=0), rows(30), {}, ValueError, "one row per example"),
        (lambda x: (linear(x),), rows(30), {}, TypeError, "must return one tensor; got tuple"),
        (lambda x: linear(x - x.mean(dim=0)), rows(30), {}, ValueError, "does not reproduce"),
    ],
)
def test_bad_input_is_named_before_any_training(model, inputs, options, error, message):
    class NeverTrained(LocalRegression):
        def loss(self, batch):
            pytest.fail("training began")

    with pytest.raises(error, match=message):
        quick_fit(NeverTrained(model), inputs, **options)


def test_an_explainer_that_learned_nothing_warns():
    with pytest.warns(FaithfulnessWarning, match="does not clearly beat a random ranking"):
        LocalRegression(linear).fit(rows(300), epochs=1, learning_rate=1e-9, show_progress=False)


def test_removal_matters_where_the_unusual_inputs_share_the_baselines_output():
    x = (torch.arange(60) % 4 > 0).float()[:, None].repeat(1, 3)
    report = quick_fit(LocalRegression(lambda x: torch.stack([x[:, 0], -x[:, 0]], dim=1)), x).report
    assert report.n_inputs == 60
    with pytest.raises(ValueError, match="nothing to explain"):
        quick_fit(LocalRegression(lambda x: torch.ones(len(x), 2) * torch.arange(2)), x)


def test_nan_on_a_validation_input_is_found_before_training():
    model = Counting(lambda x: linear(x) * (50 - x[:, :1]).sqrt())
    with pytest.raises(ValueError, match="NaN"):
        quick_fit(FastSHAP(model), rows(200), validation=rows(5) + 100, max_queries=5000)
    assert model.examples < 100
