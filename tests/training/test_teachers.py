"""Captum's methods as Distilled's teacher and MEED's prior, and CXPlain's labels."""

from functools import partial

import numpy as np
import pytest
import torch
from captum import attr
from torch import nn
from torch.testing import assert_close

from captum_amortized import MEED, AmortizedAttribution, CXPlain, Distilled, TextClassifier
from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.batch import Batch
from captum_amortized.core.runner import QueryRunner
from captum_amortized.models.registry import wrap_model
from captum_amortized.training import OutputSpace, plan
from captum_amortized.training.teachers import Teacher
from tests.helpers import WEIGHTS, Counting, context_of, linear, quick_fit, rows

SLOPES = torch.tensor([1.0, -2.0, 0.0, 0.5, 1.5])


def batch_of(model, inputs, shape, baselines=None, additional_forward_args=None, feature_mask=None):
    wrapped = wrap_model(model)
    features = wrapped.from_captum(
        (inputs,), CaptumArgs(baselines, feature_mask, additional_forward_args)
    )
    return Batch(features, QueryRunner(wrapped, outputs=OutputSpace("logits", shape)), ())


def one_logit():
    net = nn.Sequential(nn.Dropout(), nn.Linear(5, 1))
    net[1].weight.data = SLOPES[None].clone()
    return net


@pytest.mark.parametrize("is_own", [False, True], ids=["class", "instance"])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        (attr.FeatureAblation, {}),
        (attr.ShapleyValueSampling, {}),
        (attr.KernelShap, {"n_samples": 40}),
        (attr.IntegratedGradients, {}),
        (attr.InputXGradient, {}),
        (attr.DeepLift, {}),
        (attr.GradientShap, {}),
        (lambda f: attr.NoiseTunnel(attr.InputXGradient(f)), {"stdevs": 0.0}),
    ],
)
def test_teachers_of_a_linear_model_give_its_terms_by_group(method, options, is_own):
    net, x = one_logit(), rows(2)
    batch = batch_of(net, x, (1,), feature_mask=torch.tensor([[0, 0, 1, 2, 3]]))
    scores = Teacher("teacher", method(net) if is_own else method, options)(
        batch, torch.tensor([1, 0])
    )
    terms = x * SLOPES * torch.tensor([[1], [-1]])
    expected = torch.cat([terms[:, :2].sum(dim=1, keepdim=True), terms[:, 2:]], dim=1)
    assert_close(scores, expected, atol=1e-3, rtol=1e-3)
    assert batch.runner.queries >= 2
    assert net.training
    assert net[1].weight.grad is None


def test_an_instance_explains_its_own_outputs_and_a_class_the_log_odds():
    x, classes = rows(3), torch.tensor([0, 1, 2])
    batch = batch_of(linear, x, (3,))
    own = Teacher("teacher", attr.FeatureAblation(linear), None)(batch, classes)
    assert_close(own, x * WEIGHTS.T)

    def log_odds(inputs):
        return linear(inputs).softmax(dim=1).logit()

    expected = attr.FeatureAblation(log_odds).attribute(x, target=classes)
    assert_close(Teacher("teacher", attr.FeatureAblation, None)(batch, classes), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda _: attr.Lime,
        lambda _: attr.IntegratedGradients,
        lambda c: partial(attr.LayerIntegratedGradients, layer=c.model.get_input_embeddings()),
        lambda c: attr.LayerIntegratedGradients(c, c.model.get_input_embeddings()),
        lambda c: attr.NoiseTunnel(attr.FeatureAblation(c)),
        attr.IntegratedGradients,
        attr.KernelShap,
    ],
)
def test_teachers_on_text_find_the_cue(make, cue_model):
    classifier = TextClassifier(*cue_model)
    texts = classifier.encode(["the overlong film was lovely", "awful plot"])
    batch = batch_of(classifier, texts.input_ids, (2,), **context_of(texts))
    method = make(classifier)
    options = {"stdevs": 1e-4} if isinstance(method, attr.NoiseTunnel) else None
    scores = Teacher("teacher", method, options)(batch, torch.tensor([1, 0]))
    assert scores.argmax(dim=1).tolist() == [4, 0]
    assert scores[1, 2:].tolist() == [0, 0, 0]


def test_noisy_teacher_scores_average_out_to_the_teachers_mean():
    def game(x):
        return x[:, 0] * x[:, 1] + x[:, 2]

    explainer = Distilled(game, output="regression").fit(
        rows(500, 3), show_progress=False, epochs=30
    )
    x = rows(50, 3, seed=1).clamp(-1.5, 1.5)
    half = x[:, 0] * x[:, 1] / 2
    assert (explainer.attribute(x) - torch.stack([half, half, x[:, 2]], dim=1)).abs().mean() < 0.08


def test_scores_are_in_the_teachers_units_for_every_class():
    def tiny(x):
        return 1e-4 * linear(x)

    explainer = Distilled(linear, teacher=attr.InputXGradient(tiny))
    quick_fit(explainer, rows(400), epochs=30, max_queries=None)
    x = rows(30, seed=1)
    for c in range(3):
        assert (explainer.attribute(x, target=c) * 1e4 - x * WEIGHTS[:, c]).abs().mean() < 0.1


@pytest.mark.parametrize(
    "build",
    [
        CXPlain,
        Distilled,
        partial(Distilled, teacher=attr.IntegratedGradients),
        lambda model: Distilled(model, teacher=attr.Lime(model)),
        partial(MEED, prior=attr.FeatureAblation),
    ],
)
def test_the_teachers_queries_are_counted_and_stay_within_the_budget(build):
    model = Counting(linear)
    explainer = quick_fit(build(model), rows(2000), max_queries=1000)
    assert 800 < model.examples == explainer.report.queries <= 1000


def test_a_teacher_that_draws_from_numpy_repeats_and_leaves_its_state():
    np.random.seed(3)
    fits = [
        quick_fit(Distilled(lambda x: linear(x) ** 3, teacher=attr.GradientShap), rows(40))
        for _ in range(2)
    ]
    assert torch.equal(*(fit.attribute(rows(3)) for fit in fits))
    assert np.random.rand() == np.random.RandomState(3).rand()


def test_a_loaded_explainer_does_not_train_with_another_teacher(tmp_path):
    explainer = quick_fit(Distilled(linear, teacher=attr.Saliency(linear)), rows(60))
    for _ in range(2):
        explainer.save_pretrained(tmp_path)
        loaded = AmortizedAttribution.from_pretrained(tmp_path, linear)
        assert torch.equal(loaded.attribute(rows(3)), explainer.attribute(rows(3)))
        with pytest.raises(ValueError, match="saved without its teacher.*init_from"):
            loaded.fit(rows(60))
        explainer = loaded
    again = quick_fit(Distilled(linear, teacher=attr.Saliency), rows(60), init_from=tmp_path)
    assert again.report.n_trained > 0


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"teacher": "Lime"}, TypeError, "must be a Captum attribution"),
        ({"teacher": nn.Linear}, TypeError, "must be a Captum attribution"),
        ({"teacher": lambda f: f}, ValueError, "no Captum attribution"),
        ({"teacher": attr.LayerIntegratedGradients}, ValueError, "missing.*'layer'"),
        ({"teacher_options": {"n_sample": 3}}, ValueError, "takes no 'n_sample'"),
        ({"teacher_options": {"baselines": 1.0}}, ValueError, "give baselines with the inputs"),
        ({"teacher_options": {"target": 1}}, ValueError, "cannot hold 'target'"),
        ({"teacher_options": {"n_samples": 500}}, ValueError, "max_queries is too small"),
        ({"teacher": attr.Saliency(lambda x: linear(x.detach()))}, ValueError, "differentiable"),
        ({"teacher": attr.Saliency(lambda x: 0 * linear(x))}, ValueError, "is zero"),
    ],
)
def test_bad_teachers(keywords, error, message):
    with pytest.raises(error, match=message):
        quick_fit(Distilled(linear, **keywords), rows(60))


def test_removing_a_feature_that_equals_its_baseline_costs_no_query():
    x = torch.tensor([[1.0, 0, 0, 0, 2]])
    batch = batch_of(linear, x, (3,))
    assert_close(batch.ablated_outputs[0], linear(x * (1 - torch.eye(5))))
    assert batch.runner.queries == 3


def test_cxplain_follows_labels_where_they_differ_from_the_model():
    x, new = rows(400), torch.tensor([[2.0, 1.0, 1.0, 0.0, 0.0]])
    model = partial(torch.matmul, other=SLOPES)
    for label, helpful in ((1, 0), (0, 1)):
        labels = torch.full((400,), label)
        explainer = quick_fit(CXPlain(model), x, labels=labels, epochs=20, max_queries=None)
        assert explainer.attribute(new).argmax() == helpful


@pytest.mark.parametrize(
    "labels", [torch.full((60,), 3), torch.full((60,), 0.5), torch.ones(60, 3)]
)
def test_labels_that_are_no_classes_are_refused(labels):
    with pytest.raises(ValueError, match="one whole number from 0 to 2"):
        quick_fit(CXPlain(linear), rows(60), labels=labels)


@pytest.mark.parametrize("is_own", [False, True], ids=["class", "instance"])
def test_kernelshap_on_an_example_with_one_feature(is_own):
    net, x = one_logit(), rows(1)
    batch = batch_of(net, x, (1,), feature_mask=torch.zeros(1, 5, dtype=torch.long))
    teacher = Teacher("teacher", attr.KernelShap(net) if is_own else attr.KernelShap, None)
    assert_close(teacher(batch, torch.tensor([1])), (x @ SLOPES)[None])


def test_sizes_of_gradients_are_not_negated_for_the_negative_class():
    net = one_logit()
    teacher = Teacher("teacher", attr.Saliency(net), None)
    assert_close(teacher(batch_of(net, rows(1), (1,)), torch.tensor([0]))[0], SLOPES.abs())


def test_a_teacher_that_costs_more_than_the_default_budget_is_refused(monkeypatch):
    monkeypatch.setattr(plan, "TOKEN_BUDGET", 200)
    with pytest.raises(ValueError, match="over 200 queries for one example.*group the features"):
        CXPlain(lambda x: x[:, :2] * 5).fit(rows(20, 300), show_progress=False)
