"""The models and inputs of the specimens. Changing one would invalidate the recorded scores.

This folder imports only the package's public names, and none of the other tests' helpers.
"""

import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers as hf

from captum_amortized import FaithfulnessWarning, ImageClassifier

_CUES = {"awful": 0, "dreary": 0, "lovely": 1, "superb": 1}
_FILLERS = [
    *("the", "a", "film", "plot", "cast", "was", "is", "and", "of", "quite", "scene", "story"),
    *("overlong", "overture"),
]
SIZES = {
    "hidden_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 4,
}
_WEIGHTS = torch.tensor(
    [[1.0, 0.0, -1.0], [0.0, 2.0, 0.0], [-1.5, 0.0, 0.5], [0.0, 0.0, 0.0], [0.5, -1.0, 1.0]]
)


def _labelled_texts(n):
    """Texts of filler words around one word that decides the label."""
    rng, texts, labels = random.Random(0), [], []
    for _ in range(n):
        words = rng.choices(_FILLERS, k=rng.randint(3, 9))
        cue = rng.choice(sorted(_CUES))
        words.insert(rng.randint(0, len(words)), cue)
        texts.append(" ".join(words))
        labels.append(_CUES[cue])
    return texts, labels


TEXTS, LABELS = _labelled_texts(40)
FRAME = pd.DataFrame({"size": [*range(39), None], "kind": ["a", "b", None, "a"] * 10})


def waves(*shape):
    """Irregular values from -1 to 1, drawn without a random generator."""
    return torch.arange(np.prod(shape), dtype=torch.float64).square().sin().float().view(shape)


def linear(x):
    """Five features, three classes."""
    return x @ _WEIGHTS


def with_fixed_weights(model):
    """Weights that depend neither on a random generator nor on the parameters' names."""
    for parameter in model.parameters():
        values = torch.arange(1, parameter.numel() + 1, dtype=torch.float64) ** 2
        parameter.data = values.sin().float().view_as(parameter)
    return model.eval()


def bert(n_positions=16):
    """An explainer's arguments for a tiny text classifier."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]
    config = hf.BertConfig(vocab_size=len(words), max_position_embeddings=n_positions, **SIZES)
    model = with_fixed_weights(hf.BertForSequenceClassification(config))
    return {
        "forward_func": model,
        "tokenizer": hf.BertTokenizer(dict(map(reversed, enumerate(words)))),
    }


def vit():
    """An explainer's arguments for a tiny image classifier."""
    config = hf.ViTConfig(image_size=8, patch_size=4, **SIZES)
    return {
        "forward_func": ImageClassifier(with_fixed_weights(hf.ViTForImageClassification(config)))
    }


class Regressor:
    """An estimator for ``FRAME``."""

    def predict(self, frame):
        return frame["size"].fillna(0).to_numpy() * np.where(frame["kind"] == "a", 1, -2)


class Specimen(NamedTuple):
    """A method, a call that makes its model's arguments, the inputs, and keywords for the fit."""

    method: Callable
    model: Callable
    inputs: Any
    options: dict | None = None


def given(model):
    """A ``Specimen.model`` for a model that is ready."""
    return lambda: {"forward_func": model}


def short_fit(explainer, inputs, **options):
    """Fit too briefly to give good scores."""
    options = {"epochs": 2, "max_queries": 600, "show_progress": False} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FaithfulnessWarning)
        return explainer.fit(inputs, **options)


def scores_of(explainer, inputs):
    """The scores of the first three inputs, in one list."""
    return [score for found in explainer.explain(inputs[:3]) for score in found.scores]
