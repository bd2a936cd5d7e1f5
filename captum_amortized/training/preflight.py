"""Checks that the model can be explained at all, made before any time goes into training."""

import torch
from torch import Tensor

from captum_amortized.features.core import Features
from captum_amortized.models.fingerprint import is_half_precision, logits_differ
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.journal import Journal
from captum_amortized.models.oracle import Oracle, run_model

N_CHECKED = 4

_N_ASKED_AGAIN = 8


def first_outputs(model: ExplainedModel, features: Features, journal: Journal | None) -> Tensor:
    """The model's own outputs. A few are never taken from a journal, but show whose it is."""
    first, rest = torch.arange(len(features)).tensor_split([_N_ASKED_AGAIN])
    raw = run_model(model, features, rows=first).cpu()
    if journal is not None:
        asked = vars(features.take(first)), model.removal_rule
        journal.check_model(asked, raw, half=is_half_precision(model.dtype))
    if not len(rest):
        return raw
    others = run_model(model, features, rows=rest, journal=journal).cpu()
    return torch.cat([raw, others.reshape(len(rest), *raw.shape[1:])])


def check_keeping_everything(oracle: Oracle, features: Features) -> None:
    """Keeping every feature must give what the user's own call of the model gives."""
    few = features.take(torch.arange(min(len(features), N_CHECKED)))
    few = few.to(oracle.model.device_for(few))
    kept, own = oracle.predict(few, few.valid), oracle.predict_plainly(few)
    if logits_differ(own, kept, oracle.outputs, half=is_half_precision(oracle.model.dtype)):
        raise ValueError(
            "With every feature kept, the model does not reproduce its own output. It must give "
            "the same answer for an example in any batch: look for randomness, a module in "
            "training mode that forward_func hides, or statistics taken over the batch."
        )


def check_removal_matters(oracle: Oracle, features: Features, logits: Tensor) -> None:
    """Removing every feature must change the output, for the most usual or unusual examples.

    Either kind alone may share the baseline's output, as a rare class or as a common one.
    """
    oddness = (logits - logits.median(dim=0).values).abs().sum(dim=1)
    most_usual, others = oddness.argsort().tensor_split([1])
    rows = torch.cat([others[-(N_CHECKED - 1) :], most_usual])
    emptied = oracle.predict(features, torch.zeros_like(features.valid[rows]), rows)
    if torch.allclose(emptied, logits[rows], rtol=1e-6, atol=1e-7 * min(oracle.outputs.scales)):
        raise ValueError(
            "Removing every feature does not change the model's output, so there is nothing to "
            "explain. Check that the model uses its inputs, and that baselines differ from them."
        )
