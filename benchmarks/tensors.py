"""Compare FastAblation with its peers on images, a table and time series.

The measures are the areas under the deletion and the insertion curve. A peer on images maps a
classifier and ``(B, 3, H, W)`` pixel values to scores of that shape, for the predicted classes.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from captum.attr import FeatureAblation, IntegratedGradients, KernelShap, Occlusion
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from torch import Tensor, nn
from transformers import pipeline

from benchmarks import data
from benchmarks.classifiers import has_bfloat16
from benchmarks.results import Benchmark, Run, read_rows
from benchmarks.tables import (
    DEFAULT,
    difference,
    mean,
    measured_with,
    ours_in_bold,
    table,
    time_in_p,
)
from benchmarks.timing import beside_p, cpu_timed, median_time_in_p
from captum_amortized import FastAblation, GateGradients, ImageClassifier, compare, metrics

_TENTHS = tuple(i / 10 for i in range(11))
PATCH, BATCH_SIZE = 32, 5
_IMAGE_QUERIES = 1500
_N_TESTED, _N_TIMINGS = 200, 7


def _area(curve: Callable[..., Tensor], *arguments: Any, k: Any = _TENTHS, **others: Any) -> Tensor:
    return torch.trapezoid(curve(*arguments, k=k, **others), dx=0.1)


AREAS = {
    "deletion": partial(_area, metrics.deletion_curve),
    "insertion": partial(_area, metrics.insertion_curve),
}


def _fitted(model: Any, training: Any, **options: Any) -> tuple[FastAblation, dict]:
    explainer, seconds = cpu_timed(FastAblation(model).fit, training, **options)
    return explainer, {"fit": {"seconds": round(seconds), "queries": explainer.report.queries}}


def _log_odds(classifier: ImageClassifier, target: Tensor, pixels: Tensor) -> Tensor:
    logits = classifier(pixels).float()
    return logits[:, target] - logits.index_fill(1, target, -torch.inf).logsumexp(dim=1)


def _one_by_one(method: type, classifier: ImageClassifier, pixels: Tensor, **keywords) -> Tensor:
    with torch.no_grad():
        targets = classifier(pixels).argmax(dim=1)
    return torch.cat(
        [
            method(partial(_log_odds, classifier, target)).attribute(image[None], **keywords)
            for image, target in zip(pixels, targets, strict=True)
        ]
    )


def _occlusion(side: int) -> Callable[[ImageClassifier, Tensor], Tensor]:
    shapes = {"sliding_window_shapes": (3, side, side), "strides": (3, PATCH, PATCH)}
    return partial(_one_by_one, Occlusion, perturbations_per_eval=BATCH_SIZE, **shapes)


def _enlarged(cells: Tensor, pixels: Tensor) -> Tensor:
    return F.interpolate(cells[:, None].float(), pixels.shape[2:]).expand_as(pixels)


def _as_grid(tokens: Tensor) -> Tensor:
    side = round((tokens.shape[1] - 1) ** 0.5)
    return tokens[:, 1:].unflatten(1, (side, side))


def grad_cam(classifier: ImageClassifier, pixels: Tensor) -> Tensor:
    """Grad-CAM (Selvaraju et al., 2017), without the ReLU that would tie half of the patches.

    It reads a ResNet's last stage, or the normalized input of a ViT's last block.
    """
    base, seen = classifier.model.base_model, []
    is_vit = classifier.config.model_type == "vit"
    if is_vit:
        *_, layer = (x for name, x in base.named_modules() if name.endswith("layernorm_before"))
    else:
        layer = base.encoder.stages[-1]
    with layer.register_forward_hook(lambda _, __, x: seen.append(x.requires_grad_())):
        [gradients] = torch.autograd.grad(classifier(pixels).amax(dim=1).sum(), seen)
    maps, gradients = (_as_grid(x) if is_vit else x.movedim(1, 3) for x in (seen[0], gradients))
    weights = gradients.float().mean(dim=(1, 2), keepdim=True)
    return _enlarged((maps.detach() * weights).sum(dim=3), pixels)


@torch.no_grad()
def rollout(classifier: ImageClassifier, pixels: Tensor) -> Tensor:
    """Attention rollout (Abnar and Zuidema, 2020): mean heads, half of each layer skipped."""
    model, usual = classifier.model, classifier.config._attn_implementation
    model.set_attn_implementation("eager")
    layers = model(pixels, output_attentions=True).attentions
    model.set_attn_implementation(usual)
    flow = torch.eye(layers[0].shape[2])[:1].expand(len(pixels), 1, -1)
    for attention in reversed(layers):
        flow = (flow + flow @ attention.float().mean(dim=1)) / 2
    return _enlarged(_as_grid(flow[:, 0]), pixels)


def random(_classifier: ImageClassifier, pixels: Tensor) -> Tensor:
    """A control that ranks the patches at random."""
    return _enlarged(torch.rand(len(pixels), *(x // PATCH for x in pixels.shape[2:])), pixels)


IMAGE_PEERS = {
    "Random": random,
    "IntegratedGradients": partial(
        _one_by_one, IntegratedGradients, internal_batch_size=BATCH_SIZE
    ),
    "Occlusion, 32 pixels": _occlusion(PATCH),
    "Occlusion, 64 pixels": _occlusion(2 * PATCH),
    "Attention rollout": rollout,
    "Grad-CAM": grad_cam,
}


class ImageTask(NamedTuple):
    """A model with its settings, and the number of Imagenette's test images that are scored."""

    model: str
    dtype: torch.dtype
    removal: str
    n_tested: int


VIT = ImageTask("google/vit-base-patch16-224", torch.bfloat16, "drop", 20)


def measure_images(task: ImageTask, run: Run) -> dict[str, Any]:
    """Return one method's areas and time. Both it and P include the image processor."""
    dtype = task.dtype if has_bfloat16() else torch.float32
    given = pipeline("image-classification", task.model, dtype=dtype)
    classifier, row = ImageClassifier(given, removal=task.removal).requires_grad_(False), {}
    pictures = np.random.default_rng(0).permutation(data.imagenette("test"))[: task.n_tested]

    @torch.inference_mode()
    def predict(part: np.ndarray) -> None:
        classifier.model(**classifier.processor(list(part), return_tensors="pt"))

    predict(pictures[:BATCH_SIZE])  # A first call is slower.
    torch.manual_seed(0)
    if run.row == DEFAULT:
        explainer, row = _fitted(classifier, data.imagenette("train"), max_queries=_IMAGE_QUERIES)
    score = explainer.attribute if run.row == DEFAULT else partial(IMAGE_PEERS[run.row], classifier)
    parts = np.array_split(pictures, -(-len(pictures) // BATCH_SIZE))
    scores, times = beside_p(lambda part: score(classifier.encode(part)), predict, parts)
    for name, area in AREAS.items():
        values = area(classifier, classifier.encode(pictures), torch.stack(scores))
        row[name] = [round(x, 3) for x in values.tolist()]
    return row | times


def adult_forest(n_trees: int = 100) -> Any:
    """Train a forest pipeline that accepts the raw table, with its strings and missing values."""
    frame = data.table("adult", "train")
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    words = encoder, make_column_selector(dtype_exclude="number")
    forest = RandomForestClassifier(n_trees, min_samples_leaf=3, random_state=0)
    steps = make_pipeline(make_column_transformer(words, remainder="passthrough"), forest)
    return steps.fit(frame.drop(columns="label"), frame["label"].map({0: "<=50K", 1: ">50K"}))


class SpeakerModel(nn.Module):
    """An LSTM that classifies a series as one of nine speakers, from its last state."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(12, 64, batch_first=True), nn.Linear(64, 9)

    def forward(self, series: Tensor, lengths: Tensor) -> Tensor:
        """Return the logits. Padding after a series' length does not affect them."""
        return self.head(self.lstm(series)[0][torch.arange(len(series)), lengths - 1])


def vowels(split: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return a split's series, lengths and speakers as tensors."""
    series, lengths, labels = map(torch.tensor, data.vowels(split))
    return series.float(), lengths.long(), labels.long()


def speaker_model() -> SpeakerModel:
    """Train the LSTM on the training split."""
    torch.manual_seed(0)
    model, (series, lengths, labels) = SpeakerModel(), vowels("train")
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for rows in torch.randint(len(series), (500, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(series[rows], lengths[rows]), labels[rows]).backward()
        optimizer.step()
    return model.eval()


class RowTask(NamedTuple):
    """A default fit on rows of a table or on series.

    Attributes:
        explainer: The fitted explainer.
        cost: The cost of its fit.
        predict: Calls the model on inputs, and so defines P.
        inputs: The inputs to score.
        keywords: What ``explain`` needs beside them.
    """

    explainer: FastAblation
    cost: dict
    predict: Callable[[Any], object]
    inputs: Any
    keywords: dict[str, Any]


@cache
def _forest() -> RowTask:
    training, tested = (data.table("adult", x).drop(columns="label") for x in ("train", "test"))
    model = adult_forest()
    return RowTask(*_fitted(model, training), model.predict_proba, tested[:_N_TESTED], {})


@cache
def _speakers() -> RowTask:
    (series, lengths, _), (new, new_lengths, _) = vowels("train"), vowels("test")
    model = speaker_model()
    fit = _fitted(model, series, additional_forward_args=lengths)
    predict = torch.no_grad()(lambda x: model(x, new_lengths))
    return RowTask(*fit, predict, new, {"additional_forward_args": new_lengths})


_ENTRIES = {"Random": "random"} | {
    x.__name__: x for x in (FeatureAblation, KernelShap, IntegratedGradients, GateGradients)
}


def measure_rows(load: Callable[[], RowTask], run: Run) -> dict[str, Any]:
    """Return one method's areas for each input, and its time."""
    explainer, cost, predict, inputs, keywords = load()
    model, entries = explainer.forward_func, {"": _ENTRIES.get(run.row, explainer)}
    with mock.patch("time.perf_counter", time.process_time):  # Other jobs then affect it little.
        found = compare(model, inputs, entries, metrics=AREAS, show_progress=False, **keywords)
    areas = {name: found.values("", name)[0].round(3).tolist() for name in AREAS}
    if run.row != DEFAULT:
        return areas | {"time_in_p": round(found.cost("")["predictions"], 2)}
    explain = partial(explainer.explain, **keywords)
    return areas | cost | {"time_in_p": median_time_in_p(explain, predict, [inputs] * _N_TIMINGS)}


BENCHMARKS = {
    "images/vit": Benchmark(
        ["Occlusion, 64 pixels", "Attention rollout", "Grad-CAM", DEFAULT],
        partial(measure_images, VIT),
    ),
    "images/resnet": Benchmark(
        [x for x in (*IMAGE_PEERS, DEFAULT) if x != "Attention rollout"],
        partial(measure_images, ImageTask("microsoft/resnet-50", torch.float32, "zero", 50)),
    ),
    "tabular/forest": Benchmark(
        ["Random", "FeatureAblation", "KernelShap", DEFAULT], partial(measure_rows, _forest)
    ),
    "tabular/vowels": Benchmark(
        ["Random", "FeatureAblation", "IntegratedGradients", "GateGradients", DEFAULT],
        partial(measure_rows, _speakers),
    ),
}


def _table(name: str) -> str:
    rows = read_rows(name)
    areas = (
        {title: mean(key), f"Difference from {DEFAULT}": difference(key, rows[DEFAULT], "+.2f")}
        for key, title in {"deletion": "Deletion area ↓", "insertion": "Insertion area ↑"}.items()
    )
    built = table("Method", ours_in_bold(rows), *areas, {"Time (P)": time_in_p})
    fit = "The fit took {queries:,} queries and {seconds} seconds.\n".format(**rows[DEFAULT]["fit"])
    return built + measured_with(name) + fit


TABLES = {
    "vit": partial(_table, "images/vit"),
    "imagenette": partial(_table, "images/resnet"),
    "forest": partial(_table, "tabular/forest"),
    "vowels": partial(_table, "tabular/vowels"),
}
