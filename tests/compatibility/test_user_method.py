"""A user's method that is written with the documented names trains."""

import torch

from tests.compatibility.models import linear, short_fit, waves
from tests.compatibility.user_method import LearnedAblation


def test_a_method_with_a_teacher_learns_a_linear_models_effects():
    explainer = LearnedAblation(lambda x, scale: linear(scale * x), output="regression")
    context = {"baselines": 0.25, "additional_forward_args": (2.0,)}
    short_fit(explainer, waves(200, 5), epochs=30, max_queries=5000, **context)
    x, weights = waves(7, 5), linear(torch.eye(5))
    for target in range(3):
        found = explainer.attribute(x, target=target, **context)
        expected = 2 * (x - 0.25) * weights[:, target]
        # Weight decay shrinks the slopes a little.
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.05)
