"""The public suite, over every exported method, one from outside, and some that must fail it."""

import pytest
import torch
from captum.attr import InputXGradient

from captum_amortized import AIM, L2X, MEED
from captum_amortized.networks import MaskedPredictor
from captum_amortized.testing import check_explainer
from tests.helpers import EXPORTED
from tests.helpers.outside_method import LocalRegression


@pytest.mark.parametrize("method", [*EXPORTED, LocalRegression])
def test_methods(method):
    check_explainer(method)


@pytest.mark.parametrize(
    ("method", "keywords"),
    [
        (AIM, {"random_share": 0, "hard_labels": True, "intercept": False, "backbone": "scratch"}),
        (L2X, {"use_output": False}),
        (L2X, {"debias": "weighting", "use_output": False}),
        (MEED, {"prior": InputXGradient}),
    ],
)
def test_other_settings(method, keywords):
    check_explainer(method, **keywords)


class Peeking(MaskedPredictor):
    def forward(self, batch, keep):
        return super().forward(batch, torch.ones_like(keep))


class Broken(LocalRegression):
    """Makes many mistakes at once, so that one run shows that each check can fail."""

    is_class_specific = False
    fits = 0

    def build_networks(self, factory):
        Broken.fits += 1
        self.offset = Broken.fits
        self.forward_func.eval()
        peeking = factory.predictor()
        peeking.__class__ = Peeking
        return super().build_networks(factory) | {"peeking": peeking, "spy": factory.scorer()}

    def score(self, batch):
        return -super().score(batch) + len(batch) + self.offset


@pytest.mark.quick
def test_each_failed_check_is_named():
    with pytest.raises(AssertionError) as caught:
        check_explainer(Broken)
    for expected in (
        "changed the user's training modes",
        "is_class_specific should be True",
        "found the planted feature in only",
        "depend on the others in its batch",
        "two fits with the same seed gave different scores",
        "survives_reloading on text: the scores changed",
        "peeking reads features that its mask hides",
        "spy.backbone.vectors reads hidden states",
    ):
        assert expected in str(caught.value)
