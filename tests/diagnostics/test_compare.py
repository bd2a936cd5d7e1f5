import io
import itertools
import math
import re
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from captum import attr
from pytest import approx
from torch.testing import assert_close

from captum_amortized import A2R, L2X, FastSHAP, TextClassifier, metrics
from captum_amortized import compare as loud_compare
from captum_amortized import testing as problems
from tests.helpers import Counting, context_of, count_examples, linear, own_fit, quick_fit, rows

compare = partial(loud_compare, show_progress=False)
pytestmark = [
    pytest.mark.quick,
    pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning"),
]
TEXTS, CUES = problems.planted_texts(6, seed=1)
HOSTILE = "_<script>$x^$\x1b[2J"


def total(x):
    return x.sum(dim=1)


def test_captums_methods_need_no_plumbing_for_a_hugging_face_model(cue_model, cue_texts):
    model, tokenizer = cue_model
    methods = [
        *(attr.Lime, attr.KernelShap, attr.FeatureAblation, attr.ShapleyValueSampling),
        *(attr.IntegratedGradients, attr.LayerIntegratedGradients, "word list", "beam search"),
        *(attr.InputXGradient, attr.Saliency, attr.GradientShap, "random"),
    ]
    state, texts = torch.get_rng_state(), [*TEXTS, "", "lovely"]
    found = compare(model, texts, methods, tokenizer=tokenizer, training=cue_texts, queries=40, k=1)
    assert torch.equal(state, torch.get_rng_state())
    for name in found.methods[:8]:
        tops = [x.top(1)[0][0] for x in found.explanations(name) if x.features]
        assert tops == [*CUES, "lovely"], name
    assert found.interval("Lime", "comprehensiveness", less="Random").low > 0


def test_values_are_those_of_the_metrics_and_calls_are_the_models(text_explainer, cue_model):
    classifier = TextClassifier(*cue_model)
    batch, sizes = classifier.encode(TEXTS), count_examples(classifier.model)
    scores = text_explainer.attribute(batch.input_ids, target="good", **context_of(batch))
    stored = text_explainer.explain(TEXTS, "good")
    entries = {"fitted": text_explainer, "tensor": scores, "stored": stored}
    chosen = [metrics.aopc_sufficiency, partial(metrics.sufficiency, k=3), metrics.sufficiency]
    found = compare(classifier, TEXTS, entries, metrics=chosen, k=1, target="good")
    assert found.metrics == ("aopc_sufficiency", "sufficiency", "sufficiency 2")
    for name, metric, k in zip(found.metrics, chosen, [{}, {}, {"k": 1}], strict=True):
        expected = metric(classifier, batch.input_ids, scores, target=1, **k, **context_of(batch))
        for method in entries:
            assert found.values(method, name)[0] == approx(expected.numpy(), abs=1e-5)
    assert math.isnan(found.cost("tensor")["queries"])
    assert found.cost("fitted")["fit_queries"] == text_explainer.report.queries

    sizes.clear()
    found = compare(classifier, TEXTS, [attr.Lime, attr.IntegratedGradients], metrics=[], queries=7)
    assert [found.cost(name)["queries"] for name in found.methods] == [7, 7]
    assert sum(sizes) == 1 + len(TEXTS) * (1 + 7 + 7)


def test_a_budget_binds_the_fit_and_seeds_repeat_only_what_is_random():
    unfitted = L2X(linear, k=1)
    entries = [(unfitted, {"epochs": 1}), (FastSHAP, {"epochs": 1}), attr.FeatureAblation, "random"]
    run = partial(compare, linear, rows(10), entries, training=rows(900, seed=1), queries=30)
    found = run(seeds=2)
    assert found.to_frame()["seeds"].tolist() == [2, 2, 1, 2]
    assert 150 < found.cost("FastSHAP")["fit_queries"] <= 300
    assert unfitted._state is None
    for name in ("FastSHAP", "Random"):
        first, second = found.values(name, "sufficiency")
        assert not np.array_equal(first, second)
        assert np.array_equal(second, run(seeds=[1]).values(name, "sufficiency")[0])


def test_intervals_are_paired_and_have_the_normal_width():
    def first_score(_model, _inputs, attributions, **_):
        return attributions[:, 0]

    x = rows(400)
    found = compare(linear, x, {"a": x, "b": x + 0.5}, metrics=[first_score])
    mean, reach = x[:, 0].mean().item(), 1.96 * x[:, 0].std().item() / 20
    assert found.interval("a", "first_score") == approx(
        (mean, mean - reach, mean + reach), abs=0.01
    )
    assert found.interval("b", "first_score", less="a") == approx((0.5, 0.5, 0.5))
    assert found.to_frame().loc["b", "first_score_difference_low"] == approx(0.5)
    cells = re.findall(r"\*?[\d.]+ ±[\d.]+", str(found))
    assert cells == [f"{mean:.2f} ±0.10", f"*{mean + 0.5:.2f} ±0.10"]


def test_intervals_count_the_spread_of_seeds():
    def of_the_run(_model, inputs, attributions, **_):
        return attributions[0, 0].expand(len(inputs))

    found = compare(linear, rows(50), ["random"], metrics=[of_the_run], seeds=2)
    lowest, highest = sorted(found.values("Random", "of_the_run")[:, 0])
    assert found.interval("Random", "of_the_run")[1:] == approx((lowest, highest))


def test_a_wide_beam_finds_the_best_removal_where_a_greedy_one_does_not():
    def model(x):
        """Columns 0 and 1 can stand in for each other."""
        return 3 * x[:, :2].amax(dim=1) + x[:, 2:].sum(dim=1) - 0.1 * x[:, :2].amin(dim=1)

    x = torch.rand(8, 5) * 0.2 + 0.8
    pairs = [torch.tensor(pair) for pair in itertools.combinations(range(5), 2)]
    lowest = torch.stack([model(x.index_fill(1, pair, 0)) for pair in pairs]).amin(dim=0)
    best = (model(x).sigmoid() - lowest.sigmoid()).numpy()
    entries = {w: ("beam search", {"width": w}) for w in (1, 5)}
    found = compare(model, x, entries, k=2, output="logits")
    assert found.values("5", "comprehensiveness")[0] == approx(best, abs=1e-6)
    assert (found.values("1", "comprehensiveness")[0] < best - 1e-3).all()


def test_the_beam_stops_when_nothing_is_left_to_gain():
    x = torch.tensor([[30.0, -10, 1, 1, 1, 1]])
    found = compare(total, x, ["beam search"], k=3, output="logits")
    assert found.values("Beam search", "comprehensiveness").item() == approx(1, abs=0.01)
    assert found.cost("Beam search")["queries"] == 6 + 1


def test_groups_tuples_arguments_and_regression():
    def model(a, b, factor):
        return factor * (a.sum(dim=1) - 5 * b.sum(dim=1))

    inputs, mask = (
        (torch.ones(3, 2), torch.ones(3, 1)),
        (torch.tensor([[0, 0]]), torch.tensor([[1]])),
    )
    found = compare(
        model,
        inputs,
        [attr.IntegratedGradients, attr.FeatureAblation, "beam search"],
        feature_mask=mask,
        feature_names=["a", "b"],
        additional_forward_args=2,
        output="regression",
        k=1,
    )
    assert found.to_frame()["comprehensiveness"].tolist() == approx([10, 10, 10])
    assert dict(found.explanations("IntegratedGradients")[0].top()) == approx({"a": 4, "b": -10})


def test_tables_and_plots_keep_names_as_text():
    x = torch.tensor([[2.0, 1.0]])
    found = compare(total, x, {HOSTILE: attr.FeatureAblation, "given": -x}, output="logits")
    assert "\x1b" not in str(found)
    assert max(map(len, str(found).splitlines())) <= 100
    assert "<script>" not in found._repr_html_()
    assert "&lt;script&gt;" in found._repr_html_()
    deletion, insertion = found.plot_curves()
    expected = torch.tensor([3.0] + [1] * 5 + [0] * 5).sigmoid()
    assert_close(torch.as_tensor(deletion.lines[0].get_ydata()), expected)
    assert insertion.get_legend().get_texts()[0].get_text().startswith("_<script>$x^$")
    cost = found.plot_cost()
    assert [line.get_ydata()[0] for line in cost.lines] == approx([0.2215], abs=1e-4)
    for ax in (deletion, cost):
        ax.figure.savefig(io.BytesIO())
        plt.close(ax.figure)


@pytest.mark.parametrize(
    ("entry", "keywords", "message"),
    [
        (FastSHAP, {}, "pass training="),
        ((FastSHAP, {"epoch": 1}), {"training": rows(50)}, "epoch"),
        ("lime", {}, "one of 'random'"),
        ("word list", {"training": rows(50)}, "words or tokens"),
        (("beam search", {"widht": 2}), {}, "only width"),
        ((attr.Lime, {"n_steps": 2}), {}, "takes no 'n_steps'"),
        (attr.LayerIntegratedGradients, {}, "Give a layer"),
        (rows(3), {}, "inputs' shapes"),
        (attr.FeaturePermutation, {}, "mixes examples"),
        (A2R(None), {"training": rows(50)}, "explains itself"),
        (FastSHAP, {"training": rows(50, 4)}, "shape"),
        ("random", {"metrics": [metrics.token_f1]}, "comprehensiveness's arguments"),
        (7, {}, "must be a Captum attribution"),
        ("random", {"reference": "Lime"}, "reference must be"),
        ("random", {"metrics": ["sufficiency"]}, "must be functions"),
        ("random", {"seeds": []}, "at least one"),
    ],
)
def test_a_bad_entry_is_refused_before_any_long_run(entry, keywords, message):
    model = Counting(linear)
    with pytest.raises((TypeError, ValueError), match=message):
        compare(model, rows(20), [attr.KernelShap, entry], **keywords)
    assert model.examples < 300


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("feature_mask", torch.arange(5).flip(0)[None]), ("baselines", 3.0), ("output", "multilabel")],
)
def test_an_explainer_that_was_asked_another_question_is_refused(keyword, value):
    at_fit = {} if keyword == "output" else {keyword: value}
    explainer = FastSHAP(linear, output=None if at_fit else value)
    quick_fit(explainer, rows(40), epochs=1, **at_fit)
    with pytest.raises(ValueError, match=f"another {keyword}"):
        compare(linear, rows(4), [explainer])
    found = compare(linear, rows(4), [explainer], **{keyword: value})
    assert_close(found.attributions("FastSHAP"), explainer.attribute(rows(4)))


def test_other_columns_and_other_tokens_are_refused(cue_model):
    frame = pd.DataFrame(rows(40).numpy(), columns=list("abcde"))
    with pytest.raises(ValueError, match="order of columns"):
        compare(linear, frame[list("edcba")], [quick_fit(FastSHAP(linear), frame, epochs=1)])
    own = own_fit(A2R(None, width=8))
    of_own = quick_fit(FastSHAP(own.forward_func), problems.planted_texts(40, seed=0)[0], epochs=1)
    with pytest.raises(ValueError, match="other tokens"):
        compare(TextClassifier(*cue_model), TEXTS, [of_own])
    found = compare(own.forward_func, TEXTS, [own, attr.FeatureAblation])
    assert found.explanations("A2R")[0].scores == approx(own.explain(TEXTS)[0].scores, abs=1e-6)


def test_noise_suits_the_embeddings_and_the_budget_also_in_inference_mode(cue_model):
    entries = {"plain": attr.IntegratedGradients}
    entries["smooth"] = lambda f: attr.NoiseTunnel(attr.IntegratedGradients(f))
    with torch.inference_mode():
        found = compare(TextClassifier(*cue_model), TEXTS, entries, queries=40)
    assert [x.top(1)[0][0] for x in found.explanations("smooth")] == CUES
    assert found.cost("smooth")["queries"] == 40


def test_a_layer_method_that_cannot_read_ids_is_refused(cue_model):
    with pytest.raises(ValueError, match="cannot read ids"):
        compare(TextClassifier(*cue_model), TEXTS, [attr.LayerConductance])


def test_small_figures_keep_their_digits_and_streams_serve_twice():
    streams = (iter(x) for x in (torch.full((3, 1), 0.0012), rows(40, 1)))
    entries = [(FastSHAP, {"epochs": 1, "max_queries": 300})]
    found = compare(
        total, next(streams), entries, training=next(streams), seeds=2, output="regression"
    )
    assert "0.0012 ±0.0000" in str(found)
