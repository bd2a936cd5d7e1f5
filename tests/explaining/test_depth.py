"""A traceback from the user's model stays short."""

import traceback
from pathlib import Path

import pytest
from torch import nn

import captum_amortized
from captum_amortized import FastAblation
from tests.helpers import quick_fit, rows

PACKAGE = Path(captum_amortized.__file__).parent


@pytest.mark.parametrize("kind", ["text", "tensor"])
def test_the_model_runs_at_most_15_calls_below_explain(kind, cue_model, cue_texts):
    if kind == "text":
        (model, tokenizer), inputs = cue_model, cue_texts
    else:
        model, tokenizer, inputs = nn.Linear(5, 3), None, rows(60)
    explainer = quick_fit(FastAblation(model, tokenizer=tokenizer), inputs, epochs=1)
    explainer.explain(inputs[:1])  # The first call also checks the model.
    stacks = []

    def record(*_):
        frames = traceback.extract_stack()
        stacks.append([x.name for x in frames if Path(x.filename).is_relative_to(PACKAGE)])

    model.register_forward_pre_hook(record)
    explainer.explain(inputs[:1])
    deepest = max(stacks, key=len)
    assert deepest[0] == "explain"
    assert len(deepest) <= 15, " > ".join(deepest)
