"""The checks on learned explainers catch what they are for, and let a good one pass."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from captum.attr import FeatureAblation
from pytest import approx
from scipy.stats import spearmanr
from torch import nn
from torch.testing import assert_close

from captum_amortized import FaithfulnessWarning, FastSHAP, TextClassifier, diagnostics
from captum_amortized import testing as problems
from captum_amortized.metrics.faithfulness import rank_correlation
from tests.helpers import context_of, linear, quick_fit, rows
from tests.helpers.outside_method import LocalRegression

pytestmark = pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
UNSEEN = problems.planted_texts(150, seed=1)[0]
SHORT = {"epochs": 6, "max_queries": 2500}


class Coder(LocalRegression):
    """Picks the first word for one class, and the last for the other."""

    def score(self, batch):
        direction = 2.0 * batch.outputs.argmax(dim=1, keepdim=True) - 1
        return direction * batch.valid.cumsum(dim=1)


class Largest(LocalRegression):
    """An edge detector of sorts: it looks at the input and never at the model."""

    def score(self, batch):
        return batch.features.inputs[0].abs()


def test_a_code_in_the_positions_is_flagged_and_a_good_explainer_is_not(text_explainer, cue_texts):
    classifier = text_explainer.forward_func
    coder, batch = quick_fit(Coder(classifier), cue_texts), classifier.encode(UNSEEN)
    bad, good = (
        diagnostics.mask_probe(classifier, batch.input_ids, x.attribute(batch.input_ids))
        for x in (coder, text_explainer)
    )
    share = sum("lovely" in text or "superb" in text for text in UNSEEN) / len(UNSEEN)
    assert bad == (1, approx(max(share, 1 - share)), True)
    assert not good.is_flagged
    assert "may be encoding the class" in str(coder.evaluate(UNSEEN).warnings)
    assert not text_explainer.evaluate(UNSEEN).warnings
    with pytest.warns(FaithfulnessWarning) as caught:
        Coder(classifier).fit(cue_texts, epochs=1, max_queries=2000, show_progress=False)
    assert any("may be encoding the class" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("weight", "is_code"), [(1, False), (0, True)])
def test_positions_that_the_model_needs_are_no_code(weight, is_code):
    """The largest column tells the class. The model reads it, or else a small copy of it."""
    marks = F.one_hot(torch.arange(400) % 4).float()
    x = torch.cat([3 * marks, marks, torch.tensor([[1, 2]] * 400)], dim=1) + rows(400, 10) / 100

    def model(x):
        is_broken = 10 * (x[:, 8:9] == 0) * torch.eye(4)[0]
        return weight * x[:, :4] + (1 - weight) * x[:, 4:8] + is_broken

    report = quick_fit(Largest(model), x).evaluate(x)
    assert (report.mask_accuracy, report.post_hoc_accuracy) == (1, 0.25)
    assert ("may be encoding the class" in str(report.warnings)) is is_code


@pytest.mark.parametrize(("n_misread", "is_code"), [(20, False), (80, True)])
def test_positions_that_the_model_mostly_reads_are_no_code(n_misread, is_code):
    """The largest column tells the class. Left alone, it misleads the model in a few rows."""
    marks, is_odd = F.one_hot(torch.arange(400) % 2).float(), torch.arange(400) < n_misread
    x = torch.cat([marks * (3 + is_odd[:, None]), marks, torch.ones(400, 1)], dim=1)

    def model(x):
        is_misread = (x[:, :2].amax(dim=1, keepdim=True) > 3.5) & (x[:, 4:] == 0)
        return torch.where(is_misread, -x[:, :2], x[:, :2] + x[:, 2:4])

    report = quick_fit(Largest(model), x).evaluate(x)
    assert (report.mask_accuracy, report.post_hoc_accuracy) == (1, approx(1 - n_misread / 400))
    assert ("may be encoding the class" in str(report.warnings)) is is_code


def test_the_probe_does_not_read_the_class_from_the_length():
    ids = (torch.arange(20) < torch.tensor([4, 20]).repeat(150)[:, None]).long()
    for seed in range(3):
        scores = rows(300, 20, seed=seed)
        found = diagnostics.mask_probe(lambda x: x.sum(dim=1) - 10.0, ids, scores, baselines=0)
        assert not found.is_flagged


def test_a_retrained_approximator_reads_a_code_and_eval_x_does_not():
    x = rows(450, 9).abs() + 1
    x[:, 0] *= rows(450, 1, seed=1)[:, 0].sign()
    code, good = (
        torch.eye(9)[1 + (x[:, 0] > 0) + 2 * torch.randint(4, (450,))],
        torch.eye(9)[[0] * 450],
    )

    def mean(metric, scores):
        return metric(lambda x: 3 * x[:, 0], x, scores, k=1, epochs=25).mean().item()

    assert mean(diagnostics.approximator_accuracy, code) > 0.97
    assert mean(diagnostics.eval_x, code) == approx(0.5, abs=0.2)
    assert mean(diagnostics.eval_x, good) > 0.97
    assert mean(diagnostics.unselected_approximator_accuracy, good) == approx(0.5, abs=0.1)
    with pytest.raises(ValueError, match="at least 30"):
        diagnostics.eval_x(linear, rows(9), rows(9))


def test_eval_x_on_text(text_explainer):
    classifier = text_explainer.forward_func
    batch = classifier.encode(UNSEEN)
    scores, state = text_explainer.attribute(batch.input_ids), torch.get_rng_state()
    run = partial(diagnostics.eval_x, classifier, batch.input_ids, epochs=12, **context_of(batch))
    assert run(scores).mean() > 0.9 > 0.7 > run(-scores).mean()
    assert torch.equal(state, torch.get_rng_state())


def trained_on(x, labels):
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("test", ["model", "data"])
@pytest.mark.parametrize(
    ("entry", "passes"),
    [
        ((FastSHAP, SHORT), True),
        (FeatureAblation, True),
        ((Largest, SHORT), False),
        ("random", False),
    ],
    ids=["FastSHAP", "FeatureAblation", "blind", "noise"],
)
def test_sanity(test, entry, passes):
    x = rows(300, 12)
    labels = (x.sum(dim=1) > 0).long()
    model = trained_on(x, labels)
    before = copy.deepcopy(model.state_dict())
    run = diagnostics.model_randomization
    if test == "data":
        run = partial(diagnostics.data_randomization, train=partial(trained_on, x), labels=labels)
    found = run(model, rows(40, 12, seed=1), entry, training=x, show_progress=False)
    assert found.passed is passes
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_sanity_on_a_hugging_face_model(cue_model, cue_texts, text_explainer):
    classifier = TextClassifier(*cue_model, granularity="token")
    run = partial(diagnostics.model_randomization, classifier, UNSEEN[:40], show_progress=False)
    assert run((FastSHAP, {"epochs": 15, "max_queries": 4000}), training=cue_texts).passed
    seen = []
    run(lambda f: seen.append(f) or FeatureAblation(f), layers=["classifier"])
    twin = [f for f in seen if isinstance(f, TextClassifier)][-1]
    weights = classifier.model.state_dict()
    changed = [name for name, x in twin.model.state_dict().items() if not x.equal(weights[name])]
    assert (changed, twin.granularity) == (["classifier.weight", "classifier.bias"], "token")
    with pytest.raises(ValueError, match=r"no layer 'head'.*classifier"):
        run(FeatureAblation, layers=["head"])
    with pytest.raises(TypeError, match="built again for each model"):
        run(text_explainer)
    with pytest.raises(TypeError, match="torch module"):
        diagnostics.model_randomization(linear, rows(5), FeatureAblation)


def test_sanity_reads_a_stream_of_rows_for_both_models():
    found = diagnostics.model_randomization(nn.Linear(5, 2), iter(rows(4)), FeatureAblation)
    assert found.repeated.tolist() == approx([1] * 4)


def test_rank_correlation_with_ties_and_padding():
    first, second = rows(6, 9).round(), rows(6, 9, seed=1).round()
    lengths = [9, 8, 7, 6, 5, 1]
    valid = torch.arange(9) < torch.tensor(lengths)[:, None]
    found = rank_correlation(first.where(valid, math.nan), second.where(valid, math.nan))
    expected = [spearmanr(first[i, :n], second[i, :n])[0] for i, n in enumerate(lengths[:5])]
    assert found.tolist() == approx([*expected, 0], abs=1e-6)


def test_class_specificity_by_hand():
    x = torch.tensor([[3.0, 2.0, -1.0]])
    scores = {0: [[1.0, 0, 0]], 1: [[0.0, 2, 1]], 2: [[0.0, 1, 1]]}
    run = partial(
        diagnostics.class_specificity,
        lambda x: x,
        x,
        {c: torch.tensor(s) for c, s in scores.items()},
    )
    assert run(k=2).faithfulness.tolist() == [[1, 1, 0]]
    assert run(k=2).iou.item() == approx((1 / 3 + 1 / 3 + 1) / 3)
    assert run(k=1).iou.item() == approx(1 / 3)
    assert run(k=0).iou.item() == run(k=7).iou.item() == 1
