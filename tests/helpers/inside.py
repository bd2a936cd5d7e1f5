"""What a kind of model hands to the explainer. No public call shows it."""

import torch

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.models.registry import wrap_model


def encoded(model, inputs, tokenizer=None):
    """Return the model's kind, and the features of the inputs."""
    explained, rows = wrap_model(model, tokenizer).bind(inputs, CaptumArgs())
    return explained, explained.encode(rows).features


@torch.no_grad()
def read(model, inputs, tokenizer=None, layers=None):
    """Return the raw outputs, and the ``(B, d, H)`` states that an explainer reads."""
    explained, features = encoded(model, inputs, tokenizer)
    return explained.read(features, layers or explained.info.hidden_layers)


def first_estimates(model, inputs):
    """Return, for each input, the estimates of its features' effects before any training."""
    valid = encoded(model, inputs)[1].valid
    return [x[own] for x, own in zip(read(model, inputs)[1][..., -1], valid, strict=True)]
