"""The fits whose checkpoints are kept as specimens.

A checkpoint names its snapshots by a hash of the inputs and the first weights. Random weights
differ in their last bits between processors, so these fits start from exact fractions instead.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from captum_amortized import FastAblation, FastSHAP
from tests.compatibility import kinds, models
from tests.compatibility.models import scores_of, short_fit, waves
from tests.helpers import Counting


class _Slopes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.zeros(5, 3))

    def forward(self, batch):
        return batch.features.inputs[0][..., None] * self.slopes


class _SmallSHAP(FastSHAP):
    def build_networks(self, factory):
        return {"explainer": _Slopes()}


class _ExactAblation(FastAblation):
    """FastAblation's networks, with repeating first weights of which only the last layer trains.

    Such snapshots compress well, and still record every weight's name and every random draw.
    """

    def build_networks(self, factory):
        networks = super().build_networks(factory)
        for weights in torch.nn.ModuleDict(networks).parameters():
            steps = (torch.arange(weights.numel()) + 1) ** 2 % 61 - 30
            weights.data = (steps / (32 if weights.dim() == 1 else 256)).view_as(weights)
        return networks

    def recipe(self):
        recipe = super().recipe()
        return replace(recipe, phases=[replace(x, trains=("readout",)) for x in recipe.phases])


#: For each name: the function, and the inputs of a fit that was interrupted during its training.
INTERRUPTED = {
    "interrupted-strings": (kinds.rate_strings, kinds.RARE_TEXTS),
    "interrupted-tensor": (models.linear, (64 * waves(40, 5)).round() / 16 + 0.0),
}


def finished_fit(folder):
    """The scores after the fit of the specimen "checkpoint", and how many rows that fit ran."""
    model, inputs = Counting(models.linear), (4 * waves(40, 5)).round()
    explainer = short_fit(_SmallSHAP(model), inputs, checkpoint_dir=folder)
    n_rows = model.examples
    return scores_of(explainer, inputs), n_rows


def queries_of_fit(name, folder):
    """Each input that a fit with this ``checkpoint_dir`` runs."""
    asked = []
    _fit_listing(name, folder, asked)
    return asked


def interrupt_fit(name, folder):
    """Stop a fit at its fourth update, and return each input that it had run."""
    asked, updates = [], iter(range(3))

    def stop(*_):
        if next(updates, None) is None:
            raise InterruptedError

    with register_optimizer_step_pre_hook(stop), suppress(InterruptedError):
        _fit_listing(name, folder, asked)
    return asked


def _fit_listing(name, folder, asked):
    function, inputs = INTERRUPTED[name]

    def listing(rows):
        asked.extend(rows.tolist() if isinstance(rows, torch.Tensor) else rows)
        return function(rows)

    short_fit(_ExactAblation(listing), inputs, epochs=6, checkpoint_dir=folder)
