"""Models, data and short fits that tests share. Tests import from here, never from each other."""

import warnings

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import captum_amortized
from captum_amortized import (
    AIM,
    INVASE,
    L2X,
    MEED,
    REALX,
    VIBI,
    AmortizedAttribution,
    CXPlain,
    Distilled,
    FaithfulnessWarning,
    FastAblation,
    FastSHAP,
)
from captum_amortized import testing as problems

METHODS = [AIM, CXPlain, Distilled, FastAblation, FastSHAP, INVASE, L2X, MEED, REALX, VIBI]
EXPORTED = [
    value
    for value in (getattr(captum_amortized, name) for name in captum_amortized.__all__)
    if isinstance(value, type) and AmortizedAttribution in value.__mro__[1:]
]

WEIGHTS = torch.tensor(
    [[1.0, 0.0, -1.0], [0.0, 2.0, 0.0], [-1.5, 0.0, 0.5], [0.0, 0.0, 0.0], [0.5, -1.0, 1.0]]
)


def linear(x):
    """Five features, three classes."""
    return x @ WEIGHTS


def rows(n, *shape, seed=0):
    return torch.randn(n, *(shape or (5,)), generator=torch.Generator().manual_seed(seed))


def quick_fit(explainer, inputs, **options):
    """A fit that is too short to be good, for tests of everything but quality."""
    options = {"epochs": 2, "max_queries": 600, "show_progress": False} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FaithfulnessWarning)
        return explainer.fit(inputs, **options)


def labelled_texts(n):
    texts, cues = problems.planted_texts(n, seed=0)
    return texts, [problems.CUES[cue] for cue in cues]


def own_fit(explainer, n=60, **options):
    """A short fit of a classifier that has no model."""
    texts, labels = labelled_texts(n)
    return quick_fit(
        explainer, texts, **{"labels": labels, "epochs": 1, "max_queries": None} | options
    )


def context_of(batch):
    return {
        "baselines": batch.baselines,
        "feature_mask": batch.feature_mask,
        "additional_forward_args": batch.additional_forward_args,
    }


class Counting:
    """A model that counts the examples it is run on."""

    def __init__(self, model):
        self.model, self.examples = model, 0

    def __call__(self, *inputs):
        self.examples += len(inputs[0])
        return self.model(*inputs)


def count_examples(module):
    """A list that receives the size of each batch that a Hugging Face model is run on."""
    sizes = []
    module.register_forward_hook(lambda _module, _inputs, result: sizes.append(len(result.logits)))
    return sizes


def with_fixed_networks(explainer, /, **networks):
    """The losses of an explainer with constant networks, so that they can be worked out by hand."""
    quick_fit(explainer, rows(30, 2), epochs=1)
    for name, value in networks.items():
        fixed = value if callable(value) else lambda *_, value=value: torch.tensor([value])
        explainer.networks[name].forward = fixed
    return [phase.loss for phase in explainer.recipe().phases]


def correlation(first, second):
    return float(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1])


def count_updates(run):
    updates = []
    with register_optimizer_step_pre_hook(lambda *_: updates.append(1)):
        return run(), len(updates)


def same_weights(first, second):
    ours, theirs = first.networks.state_dict(), second.networks.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[x], theirs[x]) for x in ours)
