"""Selectors that learn from the frozen model itself, in place of an approximator."""

import pytest
import torch
from torch import nn

from captum_amortized import L2X, MEED, VIBI, AmortizedAttribution
from captum_amortized import testing as problems
from tests.helpers import Counting, linear, quick_fit, rows


def chooses(x):
    """Column 0 decides the class if it is the larger in size, and column 1 otherwise."""
    return torch.stack([torch.zeros(len(x)), 4 * (x[:, 0] ** 3 + x[:, 1] ** 3)], dim=1)


@pytest.mark.parametrize("method", [L2X, VIBI, MEED])
def test_it_selects_what_the_model_needs_and_is_saved(method, tmp_path):
    explainer = method(chooses, k=1, use_output=False, through_model=True, output="logits")
    quick_fit(explainer, rows(500), epochs=20, max_queries=25_000, learning_rate=0.01)
    x = rows(200, seed=1)
    chosen = explainer.attribute(x).argmax(dim=1)
    assert (chosen == x[:, :2].abs().argmax(dim=1)).float().mean() > 0.75
    assert list(explainer.networks) == ["explainer"]
    explainer.save_pretrained(tmp_path)
    loaded = AmortizedAttribution.from_pretrained(tmp_path, chooses)
    assert torch.equal(loaded.attribute(x), explainer.attribute(x))


@pytest.mark.parametrize("epochs", [None, 50])
@pytest.mark.parametrize("method", [L2X, MEED])
def test_every_step_counts_towards_the_budget(method, epochs):
    model = Counting(linear)
    explainer = method(model, k=2, through_model=True)
    quick_fit(explainer, rows(300), epochs=epochs, max_queries=1500)
    assert 1000 < explainer.report.queries <= 1500
    assert explainer.report.queries == pytest.approx(model.examples, abs=60)


def test_a_transformer_teaches_its_cue_and_gets_no_gradient(cue_model, cue_texts):
    model, tokenizer = cue_model
    model.zero_grad()
    explainer = L2X(model, tokenizer=tokenizer, k=1, through_model=True)
    quick_fit(explainer, cue_texts, epochs=8, max_queries=3000)
    texts, cues = problems.planted_texts(30, seed=1)
    found = [x.top(1)[0][0] == cue for x, cue in zip(explainer.explain(texts), cues, strict=True)]
    assert sum(found) >= 27
    assert all(x.grad is None for x in model.parameters())


def test_a_mask_that_draws_its_class_is_reported():
    """All columns are positive, so keeping column c makes the model predict class c."""
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = 4 * torch.tensor([[1.0, 0, 1, 0], [0, 1, 0, 1]])
    explainer = L2X(model, k=1, through_model=True)
    quick_fit(explainer, rows(900, 4).abs(), epochs=8, max_queries=12_000)
    assert any("draw each class" in x for x in explainer.report.warnings)


def test_a_model_without_gradients_is_refused():
    with pytest.raises(ValueError, match="no gate gradients"):
        quick_fit(L2X(lambda x: linear(x).detach(), k=2, through_model=True), rows(100))
