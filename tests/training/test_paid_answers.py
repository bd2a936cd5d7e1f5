"""A failed fit loses no answer, and no answer outlives the model that gave it."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from captum_amortized import FastAblation, FastSHAP, LanguageModel, TableModel
from tests.helpers import labelled_texts, linear, quick_fit, rows, same_weights
from tests.helpers.language_models import planted_prompts, tiny_lm

TEXTS = labelled_texts(30)[0]
FRAME = pd.DataFrame(rows(40).numpy(), columns=list("abcde"))


class Meter:
    """Counts what a model has answered, and fails once when that passes a limit."""

    def __init__(self, limit=None, error=None):
        self.answered, self.limit, self.error = Counter(), limit, error

    def __call__(self, queries):
        if self.limit is not None and self.answered.total() > self.limit:
            self.limit = None
            raise self.error
        self.answered.update(queries)


def of_strings(meter):
    def service(texts):
        meter(texts)
        return [[1 / (2 + len(x)), 1 - 1 / (2 + len(x))] for x in texts]

    return service, TEXTS


def of_tensors(meter):
    model = torch.nn.Linear(5, 3)
    model.load_state_dict({"weight": rows(3), "bias": torch.zeros(3)})
    model.register_forward_pre_hook(lambda _, x: meter(map(tuple, x[0].tolist())))
    return model, rows(40)


def of_tables(meter):
    def model(frame):
        meter(frame.itertuples(index=False))
        return linear(torch.tensor(frame.to_numpy(), dtype=torch.float32)).numpy()

    return TableModel(model, FRAME), FRAME


def of_prompts(meter):
    model, tokenizer = tiny_lm()
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, x: meter(map(tuple, x[0].tolist())))
    return LanguageModel(model, tokenizer, max_new_tokens=3), planted_prompts(20, answered=False)


OPTIONS = {"epochs": 1, "max_queries": 400, "max_examples_per_batch": 8}


@pytest.mark.parametrize(
    ("problem", "method", "error"),
    [
        (of_strings, FastAblation, KeyboardInterrupt),
        (of_strings, FastSHAP, TimeoutError),
        (of_tensors, FastAblation, OSError),
        (of_tensors, FastSHAP, KeyboardInterrupt),
        (of_tables, FastAblation, ConnectionError),
        (of_prompts, FastAblation, KeyboardInterrupt),
    ],
)
def test_fitting_again_goes_on_where_the_failed_fit_stopped(problem, method, error):
    whole = Meter()
    model, inputs = problem(whole)
    undisturbed = quick_fit(method(model), inputs, **OPTIONS)
    total = whole.answered.total()
    meter = Meter(0.7 * total, error("the line went dead"))
    explainer = method(problem(meter)[0])
    with suppress(error):
        assert quick_fit(explainer, inputs, **OPTIONS).report.unfinished
    assert meter.limit is None
    quick_fit(explainer, inputs, **OPTIONS)
    # A few rows are sent again, which shows that the model is still the same.
    assert meter.answered.total() < 1.2 * total
    assert same_weights(explainer, undisturbed)


@pytest.mark.parametrize("kind", ["strings", "tensors"])
def test_a_failed_fits_answers_are_dropped_if_the_model_has_changed(kind):
    def problem(meter, sign):
        def of_texts(texts):
            meter(texts)
            return [[0.0, next(iter(sign)) * len(x) / 20] for x in texts]

        def of_rows(x):
            meter(range(len(x)))
            return next(iter(sign)) * linear(x)

        return FastAblation(of_texts if kind == "strings" else of_rows)

    inputs, sign = TEXTS if kind == "strings" else rows(40), {1}
    explainer = problem(Meter(120, ConnectionError()), sign)
    with pytest.raises(ConnectionError):
        quick_fit(explainer, inputs, **OPTIONS)
    sign ^= {1, -1}
    quick_fit(explainer, inputs, **OPTIONS)
    assert same_weights(explainer, quick_fit(problem(Meter(), {-1}), inputs, **OPTIONS))


def test_a_service_is_asked_again_by_each_call_of_explain():
    replies = {}

    def service(texts):
        return [replies.get(x, [0.3, 0.7] if len(x) % 2 else [0.6, 0.4]) for x in texts]

    explainer = quick_fit(FastAblation(service), TEXTS, **OPTIONS)
    for reply in ([0.9, 0.1], [0.2, 0.8]):
        replies["a new text"] = reply
        assert explainer.explain(["a new text"])[0].probabilities == pytest.approx(reply, abs=1e-5)


def trained_module():
    model = torch.nn.Linear(5, 3)
    return model, rows(40), lambda: model.weight.data.neg_()


def refitted_estimator():
    model = LogisticRegression().fit(FRAME, FRAME["a"] > 0)
    return model, FRAME, lambda: model.fit(FRAME, FRAME["b"] > 0)


def array_in_a_closure():
    weights = np.array([0.05, -0.05])
    return lambda texts: [weights * len(x) for x in texts], TEXTS, lambda: weights.put(0, -0.3)


def trained_language_model():
    model, tokenizer = tiny_lm()
    weight = model.lm_head.weight
    return LanguageModel(model, tokenizer), planted_prompts(6), lambda: weight.detach().neg_()


@pytest.mark.parametrize(
    "problem", [trained_module, refitted_estimator, array_in_a_closure, trained_language_model]
)
def test_a_changed_model_is_refused_until_the_explainer_is_fitted_again(problem):
    model, inputs, change = problem()
    explainer = quick_fit(FastAblation(model), inputs, epochs=1, max_queries=150)
    before = explainer.explain(inputs[:1])[0]
    change()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"(?is)changed.*\bfit"):
            explainer.explain(inputs[:1])
    after = quick_fit(explainer, inputs, epochs=1, max_queries=150).explain(inputs[:1])[0]
    assert (after.value, after.probabilities) != (before.value, before.probabilities)
