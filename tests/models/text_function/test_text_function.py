"""Functions of strings and scikit-learn text pipelines, from the fit to the metrics."""

import copy
import json
import pickle
from collections import Counter

import numpy as np
import pandas
import pytest
import torch
from captum.attr import FeatureAblation, IntegratedGradients, Lime
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from captum_amortized import (
    RNP,
    AmortizedAttribution,
    FastAblation,
    FastSHAP,
    TextFunction,
    compare,
    metrics,
    summarize,
)
from captum_amortized import testing as problems
from captum_amortized.models import text_function
from tests.helpers import METHODS, context_of, labelled_texts, quick_fit

TEXTS, LABELS = labelled_texts(200)
NEW_TEXTS, NEW_CUES = problems.planted_texts(20, seed=1)


def margin(text):
    return 2.0 * sum(2 * problems.CUES[x] - 1 for x in text.split() if x in problems.CUES)


def sentiment(texts):
    """Two logits, which differ by 2 for each cue."""
    return [[-margin(text) / 2, margin(text) / 2] for text in texts]


class Service:
    """Records every call, and fails in the one numbered ``fails_at``."""

    def __init__(self, fails_at=None):
        self.calls, self.fails_at = [], fails_at

    def __call__(self, texts):
        if len(self.calls) == self.fails_at:
            raise ConnectionError("quota exceeded")
        self.calls.append(texts)
        return sentiment(texts)

    def sent(self):
        return Counter(text for call in self.calls for text in call)


def top_words(explainer, **keywords):
    return [x.top(1)[0][0] for x in explainer.explain(NEW_TEXTS, **keywords)]


@pytest.fixture(scope="module")
def explainer():
    model = TextFunction(sentiment, class_names=["bad", "good"])
    return quick_fit(FastAblation(model), TEXTS, epochs=15, max_queries=2000)


def test_the_cue_leads_and_the_prediction_is_the_functions(explainer):
    assert top_words(explainer) == NEW_CUES
    [found] = explainer.explain(["The plot was awful"])
    assert found.label == "bad"
    assert found.probability == pytest.approx(1 / (1 + np.exp(-2)))


@pytest.mark.parametrize("container", [list, iter, np.array, pandas.Series])
def test_a_bare_function_is_recognised_by_its_inputs(container):
    fitted = quick_fit(FastAblation(sentiment), container(TEXTS[:40]), epochs=1)
    assert fitted.report.n_inputs == 40
    assert fitted.explain(["a fine film"])[0].features == ("a", "fine", "film")


@pytest.mark.parametrize("head", [LogisticRegression(C=30), LinearSVC()], ids=["proba", "decision"])
def test_a_scikit_learn_pipeline_brings_its_class_names(head):
    names = np.array(["negative", "positive"])
    pipeline = make_pipeline(TfidfVectorizer(), head).fit(TEXTS, names[LABELS])
    fitted = quick_fit(FastAblation(pipeline), TEXTS, epochs=15, max_queries=2000)
    assert [x.label for x in fitted.explain(NEW_TEXTS)] == list(pipeline.predict(NEW_TEXTS))
    assert top_words(fitted) == NEW_CUES


def test_a_regression_pipeline_has_values():
    pipeline = make_pipeline(TfidfVectorizer(), Ridge()).fit(TEXTS, LABELS)
    found = quick_fit(FastAblation(pipeline), TEXTS, epochs=1).explain(NEW_TEXTS)
    assert [x.value for x in found] == pytest.approx(pipeline.predict(NEW_TEXTS), abs=1e-5)


@pytest.mark.parametrize("method", [*METHODS, RNP])
def test_no_method_sends_a_shortened_string_twice(method):
    service = Service()
    fitted = quick_fit(method(TextFunction(service, batch_size=16)), TEXTS[:60], epochs=1)
    assert set(service.sent().values()) == {1}
    fitted.explain(TEXTS[:10] * 2, refine=4)
    fitted.evaluate(TEXTS[:10])
    repeated = {text: count for text, count in service.sent().items() if count > 1}
    assert repeated.keys() <= set(TEXTS[:10])
    assert max(repeated.values(), default=1) <= 3  # Each call sends its whole texts anew.
    assert max(map(len, service.calls)) <= 16
    assert all(type(call) is list and type(call[0]) is str for call in service.calls)


def test_the_oldest_answers_are_dropped_when_the_cache_is_full(monkeypatch):
    monkeypatch.setattr(text_function, "_MOST_BYTES", 1000)  # About three answers.
    service = Service()
    model = TextFunction(service)
    for number in [*range(10), 9, 8, 0]:
        batch = model.encode([f"number {number}"])
        without_first = batch.baselines.where(batch.feature_mask == 1, batch.input_ids)
        model(without_first, *batch.additional_forward_args)
    assert service.calls == [[str(number)] for number in [*range(10), 0]]


@pytest.mark.parametrize("fails_at", [9, 40, 80])
def test_a_failing_service_loses_no_answers_under_a_checkpoint(fails_at, tmp_path):
    def fit(service, **keywords):
        return quick_fit(FastAblation(TextFunction(service, batch_size=4)), TEXTS, **keywords)

    first, second, unbroken = Service(fails_at), Service(), Service()
    with pytest.raises(ConnectionError, match=r"(?s)quota exceeded.*given a list of \d, starting"):
        fit(first, checkpoint_dir=tmp_path)
    resumed, expected = fit(second, checkpoint_dir=tmp_path), fit(unbroken)
    assert resumed.explain(NEW_TEXTS) == expected.explain(NEW_TEXTS)
    # Eight strings are sent again, to check that the checkpoint belongs to this function.
    assert len(first.sent() & second.sent()) == 8
    assert set(first.sent() + second.sent()) == set(unbroken.sent())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts: [[0.5, 0.5]] * (len(texts) + 1), r"Given 8 strings.*shape \(9, 2\)"),
        (lambda texts: None, "one number, or one row of numbers.*returned None"),
        (lambda texts: [], r"Given 8 strings, it returned \[\]"),
        (lambda texts: [{"label": "a", "score": 1.0} for _ in texts], r"returned \[\{'label'"),
        (lambda texts: ["good" for _ in texts], r"returned \['good'"),
        (lambda texts: [[0.0] * len(text) for text in texts], "one row of numbers"),
        (lambda texts: np.ones((len(texts), len(texts))), "24 for each string, after returning 8"),
        (lambda texts: [np.nan for _ in texts], r"returned nan for '\w+.*must not be NaN"),
        (lambda texts: [len(text) % 3 for text in texts], "looks like a class index"),
    ],
)
def test_wrong_results_are_named(function, message):
    with pytest.raises(ValueError, match=message):
        quick_fit(FastAblation(function), TEXTS)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TextFunction(3), TypeError, "be a function"),
        (lambda: TextFunction(len, batch_size=0), ValueError, "batch_size"),
        (lambda: TextFunction(len, class_names="ab"), TypeError, "list of names"),
        (lambda: TextFunction(len, granularity="token"), ValueError, "'word', 'sentence'"),
        (lambda: TextFunction(len).encode([("a", "b")]), TypeError, "one string per input"),
        (lambda: TextFunction(len)(torch.ones(1, 2).long()), ValueError, "additional_forward_args"),
        (
            lambda: quick_fit(FastSHAP(TextFunction(sentiment, class_names=["a"])), TEXTS),
            ValueError,
            "class_names has 1 names, and the function returns 2",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("bad", [[0.0, np.inf], [-1.0, -1.0], [np.nan, 0.5]])
def test_one_bad_answer_is_named_and_does_not_spoil_the_checkpoint(bad, tmp_path):
    def fit(service, bad_call=None):
        def probabilities(texts):
            rows = torch.tensor(service(texts)).softmax(dim=1).tolist()
            return [bad, *rows[1:]] if len(service.calls) == bad_call else rows

        model = TextFunction(probabilities, batch_size=16)
        return quick_fit(FastAblation(model), TEXTS[:60], checkpoint_dir=tmp_path)

    first, second = Service(), Service()
    with pytest.raises(ValueError, match="The function returned") as caught:
        fit(first, bad_call=7)
    assert repr(first.calls[-1][0]) in str(caught.value)
    assert not fit(second).report.unfinished
    assert set(first.calls[-1]) & set(second.sent()) == {first.calls[-1][0]}


@pytest.mark.parametrize("container", [list, pandas.Series])
def test_a_missing_text_is_named_by_its_row(container):
    with pytest.raises(TypeError, match="must be a string.*See row 0 "):
        quick_fit(FastAblation(sentiment), container([None, *TEXTS]))


def test_a_function_that_refuses_the_empty_string_is_told_why_it_got_one():
    with pytest.raises(ZeroDivisionError, match="all its features are removed"):
        quick_fit(FastAblation(lambda texts: [1 / len(text) for text in texts]), TEXTS)


def test_a_pretrained_encoder_is_read_frozen_and_not_saved(cue_model, tmp_path):
    encoder, tokenizer = cue_model[0].bert, cue_model[1]
    before = copy.deepcopy(encoder.state_dict())
    fitted = FastAblation(sentiment, backbone=encoder, tokenizer=tokenizer)
    quick_fit(fitted, TEXTS, epochs=15, max_queries=2000).save_pretrained(tmp_path)
    assert top_words(fitted) == NEW_CUES
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert not any("attention" in name for name in fitted.networks.state_dict())

    loaded = FastAblation.from_pretrained(
        tmp_path, sentiment, backbone=encoder, tokenizer=tokenizer
    )
    assert loaded.explain(NEW_TEXTS) == fitted.explain(NEW_TEXTS)
    with pytest.raises(ValueError, match="Pass the same one as tokenizer="):
        FastAblation.from_pretrained(tmp_path, sentiment, backbone=encoder)
    other = type(encoder)(encoder.config)
    with pytest.raises(ValueError, match="different backbone"):
        FastAblation.from_pretrained(tmp_path, sentiment, backbone=other, tokenizer=tokenizer)
    other.resize_token_embeddings(10)
    with pytest.raises(ValueError, match="the backbone knows 10"):
        quick_fit(FastAblation(sentiment, backbone=other, tokenizer=tokenizer), TEXTS)
    with pytest.raises(ValueError, match="needs tokenizer="):
        quick_fit(FastAblation(sentiment, backbone=encoder), TEXTS)


def test_a_save_keeps_the_names_holds_no_word_and_recognises_its_function(explainer, tmp_path):
    explainer.save_pretrained(tmp_path)
    assert (
        json.loads((tmp_path / "explainer.json").read_text())["schema"]["kind"] == "text_function"
    )
    assert not any(b"dreary" in path.read_bytes() for path in tmp_path.iterdir())
    loaded = AmortizedAttribution.from_pretrained(tmp_path, sentiment)
    assert loaded.explain(NEW_TEXTS) == explainer.explain(NEW_TEXTS)
    with pytest.raises(ValueError, match="different model"):
        AmortizedAttribution.from_pretrained(tmp_path, lambda x: np.add(sentiment(x), [0, 1]))
    with pytest.raises(ValueError, match="granularity='word'"):
        FastAblation.from_pretrained(tmp_path, TextFunction(sentiment, granularity="sentence"))


def test_a_pickled_function_scores_alike(explainer):
    model = pickle.loads(pickle.dumps(explainer.forward_func))
    batch = model.encode(NEW_TEXTS)
    assert model(batch.input_ids, *batch.additional_forward_args).tolist() == sentiment(NEW_TEXTS)


def test_attribute_captum_and_the_metrics_share_one_batch(explainer):
    model = explainer.forward_func
    batch = model.encode(["the superb film", "awful"])
    ours = explainer.attribute(batch.input_ids, **context_of(batch))
    assert ours[0].tolist() == pytest.approx(explainer.explain(batch.texts)[0].scores)
    exact = FeatureAblation(model).attribute(batch.input_ids, target=1, **context_of(batch))
    assert exact.tolist() == [[0, 1, 0], [-1, 0, 0]]
    drops = metrics.comprehensiveness(model, batch.input_ids, ours, k=1, **context_of(batch))
    assert drops.tolist() == pytest.approx([1 / (1 + np.exp(-2)) - 0.5] * 2)
    with pytest.raises(TypeError, match="token embeddings"):
        metrics.word_substitution(model, batch)
    with pytest.raises(ValueError, match="other features"):
        explainer.attribute(
            batch.input_ids, **context_of(batch) | {"feature_mask": batch.feature_mask * 0}
        )


def test_compare_refine_and_summarize(explainer):
    entries = [FeatureAblation, explainer, (Lime, {"n_samples": 20}), "random", "word list"]
    found = compare(sentiment, NEW_TEXTS, entries, training=TEXTS, k=1, show_progress=False)
    best = 1 / (1 + np.exp(-2)) - 0.5
    for name in ("FeatureAblation", "FastAblation", "Word list"):
        assert found.interval(name, "comprehensiveness").mean == pytest.approx(best)
    assert found.interval("Random", "comprehensiveness").mean < best / 2
    with pytest.raises(ValueError, match="no gradients"):
        compare(sentiment, NEW_TEXTS, [IntegratedGradients], show_progress=False)

    assert top_words(explainer, refine=8) == NEW_CUES
    drivers = summarize(explainer.explain(NEW_TEXTS), k=1).classes["good"].drivers
    assert {x.feature for x in drivers} == {"lovely", "superb"}


def test_a_long_document_is_shortened_for_the_fit_and_explained_whole():
    service, document = Service(), "the plot " * 5000 + "superb"
    fitted = quick_fit(FastAblation(service), [*TEXTS[:40], document], epochs=1)
    assert max(map(len, service.sent())) <= 6000
    found = fitted.explain(["awful", document])
    assert (found[1].label, len(found[1].features), found[1].truncated) == ("1", 10_001, False)


def test_an_estimators_predict_keeps_to_the_batch_size():
    sizes = []

    class Service:
        classes_ = ("no", "yes")

        def predict_proba(self, texts):
            return [[0.3, 0.7] if margin(text) > 0 else [0.6, 0.4] for text in texts]

        def predict(self, texts):
            sizes.append(len(texts))
            return ["yes" if margin(text) > 0 else "no" for text in texts]

    explainer = quick_fit(FastAblation(TextFunction(Service(), batch_size=3)), TEXTS, epochs=1)
    found = [one.label for one in explainer.explain(NEW_TEXTS)]
    assert max(sizes) == 3
    assert found == Service().predict(NEW_TEXTS)
