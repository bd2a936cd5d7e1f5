"""The novelty of inputs: how far they lie from those of the fit."""

import random
import warnings
from statistics import fmean

import pytest
import torch

from captum_amortized import FastAblation
from captum_amortized.report.confidence import MeanStates, Novelty
from tests.helpers import quick_fit
from tests.helpers.families import tiny


def numbers(first, last, count, seed):
    draw = random.Random(seed)
    return [" ".join(map(str, draw.choices(range(first, last), k=9))) for _ in range(count)]


def test_every_request_has_its_own_novelty(tmp_path):
    model, tokenizer = tiny("bert", hidden_size=64, initializer_range=0.02)
    fitted = FastAblation(model, tokenizer=tokenizer)
    quick_fit(fitted, numbers(0, 20, 500, 0), epochs=1, max_queries=2500).save_pretrained(tmp_path)
    explainer = FastAblation.from_pretrained(tmp_path, model, tokenizer=tokenizer)
    with warnings.catch_warnings(action="error"):
        *usual, empty = explainer.explain([*numbers(0, 20, 100, 1), ""])
        others = [explainer.explain([text])[0] for text in numbers(100, 120, 10, 2)]
    assert fmean(x.novelty for x in usual) == pytest.approx(0.5, abs=0.15)
    assert [x.novelty for x in others] == [1] * 10
    assert empty.novelty is None


def test_novelty_is_a_share_and_does_not_follow_the_length():
    generator = torch.Generator().manual_seed(0)

    def drawn(lengths):
        states = torch.randn(len(lengths), 40, 200, generator=generator)
        return MeanStates.of(states, torch.arange(40) < lengths[:, None])

    lengths = torch.arange(200) % 36 + 5
    novelty = Novelty.fit(drawn(lengths), drawn(lengths))
    assert float(novelty.shares(drawn(torch.full((50,), 2))).mean()) < 0.75
    shares = novelty.shares(drawn(lengths.repeat(3)))
    assert [float((shares > x).float().mean()) for x in (0.2, 0.9)] == pytest.approx(
        [0.8, 0.1], abs=0.07
    )
