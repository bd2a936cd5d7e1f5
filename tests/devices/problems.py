"""A small model and its inputs, for each kind of model and each layout of inputs."""

import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map_only

from captum_amortized import ImageClassifier, TextClassifier
from captum_amortized.testing import planted_texts
from tests.helpers import context_of, quick_fit, rows
from tests.helpers.families import tiny
from tests.helpers.images import PROCESSOR, pixels_of, planted, untrained

N = 24


@dataclass
class Problem:
    """``inputs`` and ``context`` suit ``fit``. ``tensors`` and their context suit ``attribute``."""

    model: Any
    inputs: Any
    context: dict = field(default_factory=dict)
    backbone: Any = None
    tensors: Any = None
    tensor_context: dict | None = None

    def __post_init__(self):
        if self.tensors is None:
            self.tensors, self.tensor_context = self.inputs, self.context

    def on(self, device, *, with_inputs):
        """Return a copy whose model, and perhaps whose inputs, are on the device."""
        names = ("inputs", "context", "tensors", "tensor_context") if with_inputs else ()
        parts = {name: moved(getattr(self, name), device) for name in names}
        return replace(self, model=copy.deepcopy(self.model).to(device), **parts)

    def fit(self, method, **options):
        explainer = method(self.model, backbone=self.backbone)
        options = self.context | {"epochs": 1, "max_queries": 200} | options
        return quick_fit(explainer, self.inputs, **options)

    def explain(self, explainer, **options):
        return list(
            islice(explainer.iter_explain(self.inputs, **self.context, **options, chunk_size=2), 2)
        )

    def attribute(self, explainer, **options):
        return explainer.attribute(self.tensors, **self.tensor_context, **options)


def assert_same_on_the_cpu(explainer, problem, on_cpu, folder):
    """Save an explainer of ``problem``, and return it loaded for the same problem on the CPU."""
    explainer.save_pretrained(folder)
    loaded = type(explainer).from_pretrained(folder, on_cpu.model)
    found = problem.attribute(explainer)
    assert tree_leaves(found)[0].device == tree_leaves(problem.tensors)[0].device
    torch.testing.assert_close(moved(found, "cpu"), on_cpu.attribute(loaded))
    assert tree_leaves(found)[0].any()
    return loaded


def flat_scores(explanations):
    return torch.tensor([score for x in explanations for score in x.scores])


def moved(value, device):
    return tree_map_only(Tensor, lambda x: x.to(device), value)


class NumbersAndCategories(nn.Module):
    def __init__(self):
        super().__init__()
        self.numbers, self.categories = nn.Linear(4, 3), nn.Embedding(4, 3)

    def forward(self, numbers, categories, shift):
        return self.numbers(numbers) + self.categories(categories).sum(dim=1) + shift


class BagOfIds(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 2, padding_idx=0)

    def forward(self, ids):
        return self.embedding(ids).sum(dim=1)


class PackingLSTM(nn.Module):
    """Passes its lengths straight to ``pack_padded_sequence``, which needs them on the CPU."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, series, lengths):
        packed = pack_padded_sequence(series, lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][0])


def columns(size=N):
    return Problem(nn.Linear(5, 3), rows(size))


def regression():
    return Problem(nn.Sequential(nn.Linear(5, 1), nn.Flatten(0)), 10 * rows(N))


def probability():
    return Problem(nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()), rows(N))


def two_inputs():
    context = {
        "baselines": (torch.ones(1, 4), 0),
        "feature_mask": (torch.tensor([[0, 0, 1, 2]]), torch.tensor([[3, 4]])),
        "additional_forward_args": (rows(N, 3),),
    }
    return Problem(NumbersAndCategories(), (rows(N, 4), torch.randint(1, 4, (N, 2))), context)


def ids():
    padded = torch.randint(1, 9, (N, 6)) * (torch.arange(6) < torch.randint(3, 7, (N, 1)))
    return Problem(BagOfIds(), padded, {"baselines": 0})


def series(size=N):
    lengths = torch.randint(2, 5, (size,)).sort(descending=True).values
    padded = rows(size, 4, 2) * (torch.arange(4) < lengths[:, None])[..., None]
    return Problem(PackingLSTM(), padded, {"additional_forward_args": (lengths,)})


def pixels(backbone=None):
    """Its sides are no multiples of the sizes that the explainer's networks pool to."""
    model = nn.Sequential(nn.Conv2d(1, 2, 7, 7), nn.ReLU(), nn.Flatten(), nn.Linear(30, 2))
    patches = 2 * (torch.arange(35)[:, None] // 12) + torch.arange(21) // 11
    return Problem(model, rows(N, 1, 35, 21), {"feature_mask": patches[None, None]}, backbone)


def named_layers():
    return pixels(backbone=["0"])


def pictures(family="resnet"):
    classifier, images = ImageClassifier(untrained(family), PROCESSOR, patch_size=16), planted(N)[0]
    return Problem(classifier, images, tensors=pixels_of(images), tensor_context={})


def pictures_for_a_transformer():
    return pictures("vit")


def text(backbone=None, size=N):
    model, tokenizer = tiny("bert")
    classifier, texts = TextClassifier(model.eval(), tokenizer), planted_texts(size, seed=0)[0]
    batch = classifier.encode(texts)
    return Problem(classifier, texts, {}, backbone, batch.input_ids, context_of(batch))


def text_from_scratch():
    return text("scratch")


OF_TENSORS = [regression, probability, two_inputs, ids, series, pixels, named_layers]
PROBLEMS = [*OF_TENSORS, pictures, pictures_for_a_transformer, text, text_from_scratch]
