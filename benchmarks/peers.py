"""Captum's per-input methods on text, each in its best fair setting.

All explain the predicted class's logit margin over the same words. Perturbation methods remove
words by deletion, and get the length-sorted batching that this package uses for its own queries.
"""

import json
import zlib
from collections.abc import Callable
from functools import partial

import torch
from captum.attr import FeatureAblation, InputXGradient, KernelShap, LayerIntegratedGradients, Lime
from torch import Tensor
from tqdm.auto import tqdm

from benchmarks.data import CACHE
from captum_amortized import TextClassifier
from captum_amortized.features.encoding import DELETED, TextBatch
from captum_amortized.models.oracle import batch_budget, cut_batches

N_SAMPLES = 200
N_STEPS = 50

#: From texts to a score per word of each.
Peer = Callable[[TextClassifier, list[str]], list[list[float]]]


def _margins(logits: Tensor) -> Tensor:
    return logits - logits.flip(1)


def _batched_margins(classifier: TextClassifier, ids: Tensor) -> Tensor:
    lengths = (ids != DELETED).sum(dim=1)
    batches = cut_batches(lengths, batch_budget(ids.device))
    logits = []
    for rows in batches:
        kept = [row[row != DELETED] for row in ids[rows]]
        packed = torch.nn.utils.rnn.pad_sequence(kept, True, classifier.tokenizer.pad_token_id)
        logits.append(classifier(packed))
    return _margins(torch.cat(logits)[torch.cat(batches).argsort()])


def _per_word(batch: TextBatch, row: int, scores: Tensor, reduce: str) -> list[float]:
    words = scores.new_zeros(len(batch.offsets[row]) + 1)
    words.scatter_reduce_(0, batch.feature_mask[row], scores, reduce, include_self=False)
    return words[1:].tolist()


@torch.no_grad()
def _perturbation(
    method: Callable, classifier: TextClassifier, texts: list[str], **options: int
) -> list[list[float]]:
    forward = partial(_batched_margins, classifier)
    results = []
    for text in texts:
        batch = classifier.encode([text])
        scores = method(forward).attribute(
            batch.input_ids,
            baselines=batch.baselines,
            target=int(forward(batch.input_ids).argmax()),
            # Special tokens never change, so they can join the first word and waste no samples.
            feature_mask=(batch.feature_mask - 1).clamp(min=0),
            perturbations_per_eval=N_SAMPLES,
            **options,
        )
        results.append(_per_word(batch, 0, scores[0], "mean"))
    return results


def _lime(forward: Callable) -> Lime:
    """Lime with its default kernel, measured on words kept: distances between ids mean nothing."""

    def similarity(_original: Tensor, _perturbed: Tensor, kept: Tensor, **_: object) -> Tensor:
        return torch.exp(-((1 - kept.float().mean().sqrt()) ** 2) / 2)

    return Lime(forward, similarity_func=similarity)


def _integrated_gradients(classifier: TextClassifier, texts: list[str]) -> list[list[float]]:
    def forward(ids: Tensor) -> Tensor:
        return _margins(classifier(ids, torch.ones_like(ids)))

    method = LayerIntegratedGradients(forward, classifier.model.get_input_embeddings())
    results = []
    for text in texts:
        batch = classifier.encode([text])
        ids = batch.input_ids
        with torch.no_grad():
            target = int(forward(ids).argmax())
        padded = ids.masked_fill(batch.feature_mask > 0, classifier.tokenizer.pad_token_id)
        scores = method.attribute(ids, baselines=padded, target=target, n_steps=N_STEPS)
        results.append(_per_word(batch, 0, scores[0].sum(dim=1).float(), "sum"))
    return results


def _input_x_gradient(classifier: TextClassifier, texts: list[str]) -> list[list[float]]:
    def forward(*arguments: Tensor) -> Tensor:
        return _margins(classifier(*arguments)).amax(dim=1)

    results = {}
    lengths = classifier.encode(texts).attention_mask.sum(dim=1)
    for rows in cut_batches(lengths, batch_budget(lengths.device)):
        batch = classifier.encode([texts[row] for row in rows])
        scores = InputXGradient(forward).attribute(
            classifier.embed(batch.input_ids).requires_grad_(),
            additional_forward_args=batch.additional_forward_args,
        )
        for i, row in enumerate(rows.tolist()):
            results[row] = _per_word(batch, i, scores[i].detach().sum(dim=1), "sum")
    return [results[row] for row in range(len(texts))]


def _random(classifier: TextClassifier, texts: list[str]) -> list[list[float]]:
    return [torch.rand(len(words)).tolist() for words in classifier.encode(texts).offsets]


PEERS: dict[str, Peer] = {
    "Random": _random,
    "InputXGradient": _input_x_gradient,
    "LayerIntegratedGradients": _integrated_gradients,
    "FeatureAblation": partial(_perturbation, FeatureAblation),
    "KernelShap": partial(_perturbation, KernelShap, n_samples=N_SAMPLES),
    "Lime": partial(_perturbation, _lime, n_samples=N_SAMPLES),
}


def cached_scores(name: str, classifier: TextClassifier, texts: list[str]) -> list[list[float]]:
    """A peer's scores, computed once per text and kept on disk, so that a stopped run resumes."""
    path = CACHE / f"{classifier.model.name_or_path.replace('/', '--')}-{name}.jsonl"
    path.parent.mkdir(exist_ok=True)
    known = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
    for text in tqdm([text for text in texts if text not in known], desc=name):
        torch.manual_seed(zlib.crc32(text.encode()))
        [known[text]] = PEERS[name](classifier, [text])
        with path.open("a") as file:
            file.write(json.dumps([text, known[text]]) + "\n")
    return [known[text] for text in texts]
