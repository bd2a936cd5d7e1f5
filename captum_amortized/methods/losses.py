"""Losses and remedies that several methods share.

A selector that is trained together with its approximator can encode the prediction in the mask's
pattern, such as "the first word means positive", instead of selecting useful features. Both
remedies train the approximator as if the masks were independent of the prediction.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.outputs import OutputSpace
from captum_amortized.gates import gated_logits
from captum_amortized.networks.encoders import TokenEncoder
from captum_amortized.networks.factory import AttentionClassifier
from captum_amortized.training import Batch, Phase

#: Each kind's default epsilon: an L2 norm per example, in standard deviations for embeddings.
EPSILONS = {
    "word-at": 1.0,
    "word-iat": 2.0,
    "attention-rp": 5.0,
    "attention-at": 5.0,
    "attention-iat": 0.3,
}

#: A function from logits to each example's loss.
Error = Callable[[Tensor], Tensor]

REMEDIES = (None, "pretraining", "weighting")

#: A fit through the model asks again in every epoch, so it gets this many default budgets.
GATED_EFFORT = 4.0

_PRETRAINING_SHARE = 0.5
_LARGEST_WEIGHT = 50.0


def between(
    measure: Callable[[Tensor, Tensor], Tensor], outputs: OutputSpace, first: Tensor, second: Tensor
) -> Tensor:
    """Apply a divergence between probabilities to two ``(B, C)`` logits.

    For multi-label outputs it is averaged over the labels. For regression the squared error
    replaces it.
    """
    if outputs.is_regression:
        return outputs.loss(first, second)
    p, q = outputs.probabilities(first), outputs.probabilities(second)
    if outputs.is_exclusive:
        return measure(p, q)
    return measure(torch.stack([p, 1 - p], dim=-1), torch.stack([q, 1 - q], dim=-1)).mean(dim=-1)


def mean_of_others(costs: Tensor) -> Tensor:
    """Return, for each of ``(n, B)`` draws, the other draws' mean cost: an unbiased baseline."""
    return (costs.sum(dim=0) - costs) / (len(costs) - 1)


def spread(vectors: Tensor, present: Tensor) -> Tensor:
    """Return the standard deviation of the input vectors that belong to features."""
    return vectors.detach()[present].std(correction=0)


def adversarial_loss(
    kind: str, epsilon: float, classifier: AttentionClassifier, batch: Batch, error: Error
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the attention, the logits, and each example's loss under the perturbation ``kind``."""
    encoder, on_words = classifier.encoder, kind.startswith("word")
    if on_words:
        start = encoder.embed(batch)
        present = encoder.present(batch)[..., None]
        epsilon *= float(spread(start, present[..., 0]))
    else:
        states = encoder(batch)
        start, present = classifier.score(states), batch.valid

    def run(values: Tensor) -> tuple[Tensor, Tensor]:
        if on_words:
            results: tuple[Tensor, Tensor] = classifier(batch, values)
            return results
        weights = classifier.weigh(batch, values)
        return weights, classifier.decode(batch, states, weights)

    probe = torch.zeros_like(start, requires_grad=True)
    weights, logits = run(start + probe)
    if kind == "attention-rp":
        gradient = torch.randn_like(start)
    else:
        (gradient,) = torch.autograd.grad(error(logits).sum(), probe, retain_graph=True)
    gradient = gradient * present
    if kind == "word-iat":
        assert isinstance(encoder, TokenEncoder)
        towards = encoder.tokens.neighbours(batch.features) - start.detach()[:, :, None]
        step = along_directions(gradient, F.normalize(towards, dim=3))
    else:  # Attention-iAT too: its unit directions cancel, since each score is a single number.
        step = _unit(gradient)
    return weights, logits, error(run(start + epsilon * step)[1])


def along_directions(gradient: Tensor, directions: Tensor) -> Tensor:
    """Return the iAT step: a weighted sum of ``(B, n, m, E)`` directions.

    The weights have an L2 norm of one, and raise the loss fastest given its ``(B, n, E)`` gradient.
    """
    weights = _unit(torch.einsum("bne,bnme->bnm", gradient, directions))
    return torch.einsum("bnm,bnme->bne", weights, directions)


@torch.enable_grad()
def worst_within(radius: Tensor, steps: int, loss: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the perturbation that maximises ``loss``, with each element within ``radius``.

    It is found by projected gradient ascent from a random start, in signed steps of
    ``2 * radius / steps``. Each example gets its own perturbation.
    """
    delta = (2 * torch.rand_like(radius) - 1) * radius
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss(delta.requires_grad_()).sum(), delta)
        delta = (delta.detach() + 2 / steps * radius * gradient.sign()).clamp(-radius, radius)
    return delta


def _unit(values: Tensor) -> Tensor:
    return F.normalize(values.flatten(1), dim=1, eps=1e-20).view_as(values)


def pretraining_phases(
    random_loss: Callable[[Batch], Tensor],
    loss: Callable[[Batch], Tensor],
    approximators: tuple[str, ...] = ("approximator",),
    explainer: str = "explainer",
) -> list[Phase]:
    """Train the approximator on random masks, then freeze it and train the explainer."""
    return [
        Phase(random_loss, trains=approximators, span=(0, _PRETRAINING_SHARE)),
        Phase(loss, trains=(explainer,), span=(_PRETRAINING_SHARE, 1)),
    ]


def predict_from(batch: Batch, networks: nn.ModuleDict, name: str, kept: Tensor) -> Tensor:
    """Return the logits of the network ``name`` or, if there is none, of the model itself."""
    if name not in networks:
        return gated_logits(batch.runner, batch.features, kept[:, None])
    logits: Tensor = networks[name](batch, kept)
    return logits


def check_weighting(outputs: OutputSpace) -> None:
    """Raise unless the outputs are competing classes, whose probabilities give the weights."""
    if not outputs.is_exclusive:
        raise ValueError(
            f"debias='weighting' needs competing classes, and the model gives {outputs.describe()}."
            " Use debias='pretraining'."
        )


def mask_neutral_loss(
    predict: Callable[[Tensor], Tensor], mask: Tensor, wanted: Tensor, probe: nn.Module
) -> Tensor:
    """Return a loss that trains the approximator, the probe and the selector: Section 4.2.

    The approximator's cross-entropy is weighted by P(y) / P(y | m), clipped and scaled to a mean of
    one. The selector gets the gradient of the unweighted cross-entropy: the weights stress classes
    that a mask speaks against, and would reward it for selecting evidence for the wrong class.

    Args:
        predict: The approximator, as a function from a mask to ``(B, C)`` logits.
        mask: The selector's differentiable ``(B, d)`` mask.
        wanted: ``(B, C)`` probabilities to imitate.
        probe: A ``MaskProbe``, which estimates P(y | m) and P(y).
    """
    given = mask.detach().requires_grad_()
    errors = -wanted * predict(given).log_softmax(dim=1)
    (slopes,) = torch.autograd.grad(errors.sum(dim=1).mean(), given, retain_graph=True)
    selector_loss = (slopes * (mask - mask.detach())).sum()

    from_mask, class_shares = probe(mask.detach(), wanted)
    log_given_mask: Tensor = from_mask.log_softmax(dim=1)
    probe_loss = -(wanted * log_given_mask).sum(dim=1).mean()
    ratios: Tensor = (class_shares.log() - log_given_mask.detach()).exp()
    weights = ratios.clamp(1 / _LARGEST_WEIGHT, _LARGEST_WEIGHT)
    return (weights * errors).sum() / (weights * wanted).sum() + probe_loss + selector_loss
