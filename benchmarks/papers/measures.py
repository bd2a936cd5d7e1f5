"""Scores from controls and from Captum, and what the black box makes of any scores."""

import torch
from captum.attr import KernelShap, LayerGradientXActivation, Lime, Saliency
from torch import Tensor

from benchmarks.papers.problems import PAD, Problem
from benchmarks.word_list import word_list
from captum_amortized.features.core import Features
from captum_amortized.features.ranking import count_for, top_features
from captum_amortized.metrics.removal import feature_scores
from captum_amortized.models.batch import Batch
from captum_amortized.models.oracle import Oracle
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.models.wrapping import wrap_model
from captum_amortized.training.teachers import Teacher

N_SAMPLED = 100
N_QUERIES_EACH = 300
SLOW_PEERS = {"Lime": Lime, "KernelShap": KernelShap}


def _features(problem: Problem, inputs: Tensor) -> Features:
    model = wrap_model(problem.model)
    return model.features((inputs,), problem.baselines, None, problem.feature_mask)


def peer_scores(name: str, problem: Problem, inputs: Tensor) -> Tensor:
    """Attributions of the predicted class by a control, or by one of Captum's methods."""
    model, classes = problem.model, problem.predict(inputs)
    torch.manual_seed(0)
    if name == "Random":
        return torch.rand(inputs.shape)
    if name == "Word list":
        ids = problem.splits["train"][0][:5000]
        table = word_list(ids, problem.predict(ids), model.embedding.num_embeddings)
        return table[classes[:, None], inputs]
    if name in SLOW_PEERS:
        features = _features(problem, inputs)
        oracle = Oracle(wrap_model(model), OutputSpace.infer(model(inputs[:2]), "logits"))
        teacher = Teacher(name, SLOW_PEERS[name], {"n_samples": N_QUERIES_EACH})
        return features.spread(teacher(Batch(features, oracle, ()), classes))[0]

    def probabilities(x: Tensor) -> Tensor:
        return model(x).double().softmax(dim=1)

    if not problem.is_text:
        return Saliency(probabilities).attribute(inputs.clone().requires_grad_(), classes)
    method = LayerGradientXActivation(probabilities, model.embedding, multiply_by_inputs=False)
    return method.attribute(inputs, classes).abs().sum(dim=2)


def agreements(
    problem: Problem, inputs: Tensor, attributions: Tensor, k: int, *, packed: bool
) -> dict[str, Tensor]:
    """For each input, whether the prediction survives on the top features, and without them."""
    features = _features(problem, inputs)
    scores = feature_scores(features, (attributions,), "mean")
    top = top_features(scores, features.valid, count_for(k, features.valid))
    variants = {"selected": features.remove(top)[0], "unselected": features.remove(~top)[0]}
    if packed:
        order = scores.masked_fill(~top, -torch.inf).argsort(dim=1, descending=True, stable=True)
        variants["packed"] = inputs.masked_fill(~top, PAD).gather(1, order)
    classes = problem.predict(inputs)
    return {name: problem.predict(x) == classes for name, x in variants.items()}
