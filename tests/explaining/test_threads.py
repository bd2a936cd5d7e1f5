"""Several threads may use one explainer and its model."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from captum_amortized import FastSHAP
from tests.helpers import (
    EXPORTED,
    linear,
    quick_fit,
    rows,
)

X = rows(50, seed=1)


@pytest.mark.parametrize("method", EXPORTED)
def test_threads_share_an_explainer_and_its_model(method, cue_model, cue_texts):
    model, tokenizer = cue_model
    explainer = quick_fit(method(model.eval(), tokenizer=tokenizer), cue_texts[:40], epochs=1)

    def explain(texts, **options):
        return torch.tensor([x for y in explainer.explain(texts, **options) for x in y.scores])

    def predict(texts):
        result = model(**tokenizer(texts, padding=True, return_tensors="pt"))
        assert result.hidden_states is None
        assert result.logits.requires_grad
        return result.logits.detach()

    jobs = [
        partial(job, cue_texts[start : start + 1 + start % 5])
        for start in range(8)
        for job in (explain, predict, partial(explain, target=0, refine=2))
    ]
    alone, interval = [job() for job in jobs], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            together = list(pool.map(lambda job: job(), jobs))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(together, alone)


def test_evaluate_does_not_rewind_what_others_draw_meanwhile():
    explainer, drawn = quick_fit(FastSHAP(linear), rows(60)), []

    def stream():
        drawn.append(torch.rand(()))  # As another thread might.
        yield from X

    torch.manual_seed(3)
    explainer.evaluate(stream())
    explainer.evaluate(DataLoader(TensorDataset(X), 8, shuffle=True))
    drawn.append(torch.rand(()))
    torch.manual_seed(3)
    assert drawn == [torch.rand(()), torch.rand(())]
