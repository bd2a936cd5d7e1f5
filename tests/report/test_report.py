import json
import math
import warnings
from dataclasses import replace

import pytest
import torch
from pytest import approx

from captum_amortized import FaithfulnessWarning, FastSHAP, Report
from tests.helpers import Counting, linear, quick_fit, rows
from tests.helpers.outside_method import LocalRegression

pytestmark = pytest.mark.quick


class FirstFeatures(LocalRegression):
    def score(self, batch):
        return -torch.arange(batch.valid.shape[1]).float().expand(batch.valid.shape)


def test_figures_worked_out_by_hand():
    explainer = quick_fit(FirstFeatures(lambda x: x.sum(dim=1)), rows(30, 2))
    report = explainer.evaluate(torch.tensor([[2.0, -1.0], [1.0, -3.0], [2.0, 1.0]]))
    whole, kept, removed = torch.tensor([[1.0, 2, 3], [2, -1, 2], [-1, 3, 1]]).sigmoid()
    assert report.n_examples == 3
    assert report.post_hoc_accuracy == pytest.approx(2 / 3)
    assert report.sufficiency == pytest.approx((whole - kept).mean().item())
    assert report.comprehensiveness == pytest.approx((whole - removed).mean().item())
    assert {name: q.post_hoc_accuracy for name, q in report.per_class.items()} == {
        "negative": 0,
        "positive": 1,
    }


def test_evaluate_counts_its_own_queries_and_keeps_the_fits_report():
    model = Counting(linear)
    explainer = quick_fit(FastSHAP(model), rows(100))
    fitted, model.examples = explainer.report, 0
    assert explainer.evaluate(rows(20, seed=1)).queries == model.examples == 100
    assert explainer.report is fitted


def test_a_good_fit_is_silent_and_prints_well():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = FastSHAP(linear).fit(rows(500), epochs=10, show_progress=False).report
    beside = f"{report.comprehensiveness:.2f} ({report.random.comprehensiveness:.2f})"
    for expected in ("50 held-out inputs, top 20%", beside, f"{report.queries:,} model queries"):
        assert expected in str(report)
    assert Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


def test_a_collapsed_explainer_warns_and_says_what_to_try(cue_model, cue_texts):
    for explainer, inputs in [
        (FirstFeatures(linear), rows(300)),
        (FirstFeatures(cue_model[0], tokenizer=cue_model[1]), cue_texts),
    ]:
        with pytest.warns(FaithfulnessWarning) as caught:
            explainer.fit(inputs, epochs=1, max_queries=2000, show_progress=False)
        assert "same positions for nearly every input" in str(caught[-1].message)
        assert "try a lower learning_rate" in str(caught[-1].message)
        assert "collapsed" in str(explainer.report)


def test_rare_classes_are_named():
    weights, bias = rows(10, 40, seed=3), torch.linspace(0, -25, 40)
    explainer = quick_fit(
        FastSHAP(lambda x: x @ weights + bias), rows(1000, 10), max_queries=9000, epochs=10
    )
    x = rows(300, 10, seed=1)
    counts = (x @ weights + bias).argmax(dim=1).bincount(minlength=40).tolist()
    report = explainer.evaluate(x)
    assert report.rare_classes == tuple(str(c) for c, n in enumerate(counts) if n < 5)
    assert 10 < len(report.rare_classes) < 40
    assert "Too few examples for reliable figures" in str(report)
    assert report.comprehensiveness > 2 * report.random.comprehensiveness


def test_the_report_sets_a_word_list_beside_the_explainer(text_explainer):
    report = text_explainer.report  # One word decides each text, so a list is all that it takes.
    assert report.word_list == approx(report.comprehensiveness, abs=0.03)
    assert report.word_list > report.random.comprehensiveness + 0.2
    assert f"word list for each class has comprehensiveness {report.word_list:.2f}" in str(report)


def test_break_even_by_hand(table_explainer):
    times = {"seconds": 100.0, "seconds_per_query": 0.01, "seconds_per_explanation": 0.02}
    report = replace(table_explainer.report, **times)
    assert (report.break_even(), report.break_even(50), report.break_even(2)) == (51, 209, math.inf)
    assert "pays off after 51 explanations" in str(report)
    assert table_explainer.report.seconds_per_query > 0
    assert table_explainer.report.word_list is None
