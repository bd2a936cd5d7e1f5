"""The controls and per-input methods that the papers' tables set beside the learned explainers."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from captum.attr import IntegratedGradients, KernelShap, LayerGradientXActivation, Lime, Saliency
from torch import Tensor, nn

from benchmarks.papers.problems import Problem
from captum_amortized import FI, INFD, MAPLE

#: These are run only on the first ``accuracy.N_SAMPLED`` inputs.
SLOW = ("Lime", "KernelShap", "Integrated gradients", "FI", "INFD")
N_TRAINING = 5000

_N_QUERIES = 300
_MASK_STEPS, _MASK_BATCH = 60, 32


def gradient_sizes(problem: Problem, inputs: Tensor, _k: int) -> Tensor:
    """Return the papers' "Gradient" scores: the predicted probability's absolute gradient."""
    model, classes = problem.model, problem.predict(inputs)

    def probabilities(x: Tensor) -> Tensor:
        return model(x).double().softmax(dim=1)

    if not problem.is_text:
        return Saliency(probabilities).attribute(inputs.clone().requires_grad_(), classes)
    method = LayerGradientXActivation(probabilities, model.embedding, multiply_by_inputs=False)
    return method.attribute(inputs, classes).abs().sum(dim=2)


def fixed_masks(problem: Problem, inputs: Tensor, k: int) -> Tensor:
    """Give all the images of a predicted class the same scores, whatever they show.

    Each class's ``k`` features are those with which training images most surely get that class.
    They are found by gradient descent, with a straight-through gradient for the choice.
    """
    training, groups = problem.splits["train"][0], problem.feature_mask
    groups = torch.arange(training[0].numel()).view_as(training[0]) if groups is None else groups[0]
    classes, masks = problem.predict(inputs), []
    for wanted in range(int(problem.splits["train"][1].max()) + 1):
        scores = torch.zeros(int(groups.max()) + 1)
        for _ in range(_MASK_STEPS):
            images = training[torch.randint(len(training), (_MASK_BATCH,))]
            keep = torch.zeros_like(scores).index_fill(0, scores.topk(k).indices, 1)
            kept = keep.requires_grad_()[groups] * (images - problem.baselines) + problem.baselines
            loss = F.cross_entropy(problem.model(kept), torch.full((_MASK_BATCH,), wanted))
            scores -= F.normalize(torch.autograd.grad(loss, keep)[0], dim=0)
        masks.append(scores[groups])
    return torch.stack(masks)[classes]


def _continuous(problem: Problem) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """Return the model as a function of floats, and the function that turns inputs into those."""
    if not problem.is_text:
        return problem.model, nn.Identity()
    model = copy.deepcopy(problem.model)
    model.embedding = nn.Identity()
    return model, problem.model.embedding


def functional_information(problem: Problem, inputs: Tensor, _k: int) -> Tensor:
    """Return FI's scores of words, with the covariance of each class's mean embeddings."""
    model, embed = _continuous(problem)
    training, labels = (x[:N_TRAINING] for x in problem.splits["train"])
    means = torch.cat([embed(part).mean(dim=1) for part in training.split(64)])
    covariance = torch.stack([means[labels == c].T.cov() for c in labels.unique()])
    return FI(model, "logits").attribute(embed(inputs), covariance=covariance).sum(dim=2)


def least_infidelity(problem: Problem, inputs: Tensor, _k: int) -> Tensor:
    """Return INFD's scores for the predicted log-probability, with noisy baselines."""
    model, embed = _continuous(problem)
    method = INFD(lambda x: model(x).log_softmax(dim=1))
    baselines = embed(torch.tensor(problem.baselines)) if problem.is_text else problem.baselines
    scores = method.attribute(embed(inputs), baselines, n_samples=2000, internal_batch_size=64)
    return scores.sum(dim=2) if problem.is_text else scores


def _given(entry: Any, *_: object) -> Any:
    return entry


#: For each name, a function from the problem, inputs and ``k`` to an entry for ``compare``.
ENTRIES: dict[str, Callable[[Problem, Tensor, int], Any]] = {
    "Random": partial(_given, "random"),
    "Word list": partial(_given, ("word list", {"n_texts": N_TRAINING})),
    "Fixed masks": fixed_masks,
    "Gradient": gradient_sizes,
    "Lime": partial(_given, (Lime, {"n_samples": _N_QUERIES})),
    "KernelShap": partial(_given, (KernelShap, {"n_samples": _N_QUERIES})),
    "Integrated gradients": partial(_given, IntegratedGradients),
    "FI": functional_information,
    "INFD": least_infidelity,
    "MAPLE": partial(_given, MAPLE),
}
