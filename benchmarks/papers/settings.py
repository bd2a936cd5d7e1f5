"""The settings of each experiment, and the figures that the papers report for it.

Budgets, epochs and learning rates were chosen on validation rows. A row that has a published figure
uses that paper's objective.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from captum.attr import InputXGradient, IntegratedGradients, LayerGradientXActivation
from torch import Tensor

from benchmarks.papers import problems
from benchmarks.papers.authors_networks import meed_with
from benchmarks.papers.problems import Problem
from captum_amortized import AIM, INVASE, L2X, MEED, VIBI, AmortizedAttribution, CXPlain, Distilled
from captum_amortized.training import Batch

Builder = Callable[[Problem, int], AmortizedAttribution]


@dataclass(frozen=True)
class Row:
    """The settings of one fit. ``mean_fill`` sets removed pixels to their training mean, not 0."""

    build: Builder
    max_queries: int
    epochs: int
    mean_fill: bool = False
    learning_rate: float | None = None
    batch_size: int = 32
    most_examples: int | None = None

    def fit(self, problem: Problem, k: int, seed: int = 0) -> AmortizedAttribution:
        """Build the explainer, and fit it on the problem's training rows."""
        training, labels = (x[: self.most_examples] for x in problem.splits["train"])
        return self.build(problem, k).fit(
            training,
            labels=labels,  # Only CXPlain reads them.
            baselines=problem.baselines,
            feature_mask=problem.feature_mask,
            max_queries=self.max_queries,
            epochs=self.epochs,
            learning_rate=self.learning_rate,
            batch_size=self.batch_size,
            seed=seed,
            show_progress=False,
        )


@dataclass(frozen=True)
class Setting:
    """One experiment, which gives one table in ``docs/papers``.

    Attributes:
        problem: Loads the model and the data.
        k: How many features are selected.
        peers: The controls and per-input methods, by their names in ``peers.ENTRIES``.
        rows: The fits of this package's methods, by the name of their row.
        published: The papers' post-hoc accuracy, in per cent, by the name of the row.
        packed: Whether to also evaluate the top words moved to the front, in order of score.
        curve: Other values of ``k`` at which to evaluate AIM.
        fixed_pixels: Whether to record how many selected pixels are fixed for each class.
    """

    problem: Callable[[], Problem]
    k: int
    peers: tuple[str, ...]
    rows: dict[str, Row]
    published: dict[str, float] = field(default_factory=dict)
    packed: bool = False
    curve: tuple[int, ...] = ()
    fixed_pixels: bool = False

    @property
    def names(self) -> list[str]:
        """The table's rows, in order."""
        return [*self.peers, *self.rows]


class _RankedBySelector(AIM):
    """AIM, with its selector's logits in place of its weights."""

    def score(self, batch: Batch) -> Tensor:
        return self.networks["selector"](batch)[..., 0]


def _selector(method: type[AmortizedAttribution], **keywords: Any) -> Builder:
    return lambda problem, k: method(problem.model, k=k, **keywords)


def _ranker(method: type[AmortizedAttribution], **keywords: Any) -> Builder:
    return lambda problem, _k: method(problem.model, **keywords)


def _meed(method: type[MEED] = MEED, **keywords: Any) -> Builder:
    def build(problem: Problem, k: int) -> MEED:
        prior = InputXGradient
        if problem.is_text:
            prior = partial(LayerGradientXActivation, layer=problem.model.embedding)
        return method(problem.model, k=k, **{"prior": prior, "adversary_weight": 1} | keywords)

    return build


def _aim(method: type[AIM] = AIM, **keywords: Any) -> Builder:
    return _ranker(
        method, **{"random_share": 0, "hard_labels": True, "intercept": False} | keywords
    )


L2X_ORIGINAL = _selector(L2X, use_output=False, debias=None)
VIBI_ORIGINAL = _selector(VIBI, use_output=False, debias=None)
_GIVEN_PREDICTION = _selector(L2X, use_output=True, debias=None)
_PRETRAINING = _selector(L2X, use_output=True, debias="pretraining")
_COLD_PRETRAINING = _selector(L2X, use_output=True, debias="pretraining", temperature=0.2)
_WEIGHTING = _selector(L2X, use_output=True, debias="weighting")
_CXPLAIN = _ranker(CXPlain)
_DEFAULT_AIM = _ranker(AIM)
_INVASE = _ranker(INVASE, n_draws=1, debias=None)
# As many passes over examples as the paper's twelve epochs of 12,000 images, in its batches.
_PAPERS_BUDGET = partial(Row, max_queries=28_000, epochs=14, batch_size=128)
# A sixth of that, in which to compare the authors' networks with ours.
_SHORT = partial(Row, max_queries=16_000, epochs=4)

_PEERS = ("Gradient", "Lime", "KernelShap")
_ON_TEXT = ("Random", "Word list", *_PEERS)
_ON_IMAGES = ("Random", "Fixed masks", *_PEERS)
_WITH_MEAN_FILL = ("Random", "Random, mean fill", "Fixed masks", "Fixed masks, mean fill", *_PEERS)

_IMDB = partial(problems.text, "imdb", length=400)

SETTINGS = {
    "imdb": Setting(
        partial(_IMDB, problems.TextCNN),
        10,
        (*_ON_TEXT, "INFD"),
        {
            "L2X": Row(L2X_ORIGINAL, 24_000, 2),
            "VIBI": Row(VIBI_ORIGINAL, 24_000, 2),
            "CXPlain": Row(_CXPLAIN, 80_000, 20),
            "MEED": Row(_meed(), 24_000, 2),
            "L2X given the prediction": Row(_GIVEN_PREDICTION, 24_000, 2),
            "Pretraining": Row(_COLD_PRETRAINING, 28_000, 5),
            "Pretraining on as few reviews as Yelp's": Row(
                _COLD_PRETRAINING, 10_000, 8, most_examples=3484
            ),
            "Weighting": Row(_WEIGHTING, 24_000, 2, learning_rate=8e-3),
            "AIM": Row(_DEFAULT_AIM, 30_000, 3),
            "MEED without the output": Row(_meed(use_output=False), 24_000, 2),
            "MEED without the adversary": Row(_meed(adversary=None), 24_000, 2),
            "MEED without the prior": Row(_meed(prior=None), 14_000, 2),
        },
        {"Gradient": 85.6, "Lime": 89.8, "KernelShap": 50.2, "L2X": 89.2, "VIBI": 90.8}
        | {"CXPlain": 90.6, "MEED": 98.5, "Pretraining": 97.1, "Weighting": 94.3}
        | {"MEED without the output": 92.5, "MEED without the adversary": 78.3}
        | {"MEED without the prior": 98.4, "L2X given the prediction": 48.8, "INFD": 40.5},
    ),
    "yelp": Setting(
        partial(problems.text, "yelp_reviews", problems.TextCNN, length=200, epochs=6),
        5,
        _ON_TEXT,
        {
            "L2X": Row(L2X_ORIGINAL, 10_000, 8),
            "VIBI": Row(VIBI_ORIGINAL, 10_000, 8),
            "CXPlain": Row(_CXPLAIN, 50_000, 20),
            "MEED": Row(_meed(), 14_000, 6),
            "L2X given the prediction": Row(_GIVEN_PREDICTION, 10_000, 8),
            "Pretraining": Row(_PRETRAINING, 10_000, 8),
            "Pretraining on half the reviews": Row(_PRETRAINING, 10_000, 16, most_examples=1742),
            "Pretraining on a quarter of them": Row(_PRETRAINING, 10_000, 32, most_examples=871),
            "Weighting": Row(_WEIGHTING, 10_000, 8, learning_rate=8e-3),
            "AIM": Row(_DEFAULT_AIM, 20_000, 5),
        },
        {"Gradient": 82.3, "Lime": 87.4, "L2X": 88.2, "VIBI": 94.4, "CXPlain": 97.7}
        | {"MEED": 99.3, "Pretraining": 99.0, "Weighting": 87.7, "L2X given the prediction": 77.8},
    ),
    "mnist": Setting(
        partial(problems.image, "mnist", problems.pixel_cnn, (3, 8), epochs=2),
        25,
        (*_WITH_MEAN_FILL, "INFD"),
        {
            "L2X": Row(L2X_ORIGINAL, 9000, 2),
            "VIBI": Row(VIBI_ORIGINAL, 9000, 2),
            "CXPlain": Row(_CXPLAIN, 80_000, 20),
            "MEED": Row(_meed(adversary_weight=1e-3), 12_000, 2),
            "L2X given the prediction": Row(_GIVEN_PREDICTION, 9000, 2, mean_fill=True),
            "Weighting": Row(_WEIGHTING, 14_000, 2, mean_fill=True, learning_rate=2.4e-3),
            "Distilled integrated gradients": Row(
                _ranker(Distilled, teacher=IntegratedGradients), 20_000, 6
            ),
        },
        {"Gradient": 98.2, "Lime": 80.4, "KernelShap": 92.7, "L2X": 91.4, "VIBI": 98.3}
        | {"CXPlain": 99.4, "MEED": 99.0, "Weighting": 99.8, "L2X given the prediction": 94.9}
        | {"INFD": 89.6},
    ),
    "fashion": Setting(
        partial(problems.image, "fashion_mnist", problems.pixel_cnn, (2, 6), epochs=5),
        64,
        (*_WITH_MEAN_FILL, "INFD"),
        {
            "L2X": _PAPERS_BUDGET(L2X_ORIGINAL),
            "VIBI": _PAPERS_BUDGET(VIBI_ORIGINAL),
            "MEED": _PAPERS_BUDGET(_meed()),
            "MEED, short": _SHORT(_meed()),
            "MEED, short, with the prediction as a map": _SHORT(
                _meed(meed_with(map_selector=True))
            ),
            "MEED, short, with that map and the classifier's architecture": _SHORT(
                _meed(meed_with(map_selector=True, classifier_like=True))
            ),
            "MEED with the Wasserstein adversary": _PAPERS_BUDGET(_meed(adversary="wasserstein")),
            "L2X given the prediction": Row(_GIVEN_PREDICTION, 9000, 2, mean_fill=True),
            "Pretraining": Row(_COLD_PRETRAINING, 14_000, 3, mean_fill=True, learning_rate=4e-3),
            "Weighting": Row(_WEIGHTING, 9000, 2, mean_fill=True, learning_rate=2.4e-3),
            "L2X through the model": Row(
                _selector(L2X, through_model=True), 20_000, 2, mean_fill=True
            ),
            "VIBI through the model": Row(
                _selector(VIBI, use_output=False, through_model=True, beta=0.003, temperature=0.2),
                30_000,
                2,
                learning_rate=5e-3,
            ),
            "MEED through the model": Row(_meed(through_model=True, prior=None), 50_000, 2),
            "MEED through the model, with the prediction as a map": Row(
                _meed(
                    meed_with(map_selector=True),
                    through_model=True,
                    prior=None,
                    adversary_weight=0.1,
                ),
                30_000,
                2,
                learning_rate=5e-3,
            ),
            "Distilled integrated gradients": Row(
                _ranker(Distilled, teacher=IntegratedGradients), 20_000, 6
            ),
        },
        {"Gradient": 58.6, "Lime": 75.6, "KernelShap": 63.3, "L2X": 77.3, "VIBI": 84.1}
        | {"MEED": 97.8, "Pretraining": 89.4, "Weighting": 95.4, "L2X given the prediction": 85.3}
        | {"INFD": 100.0},
        fixed_pixels=True,
    ),
    "imdb-gru": Setting(
        partial(_IMDB, problems.BiGRU, rate=5e-3),
        10,
        (*_ON_TEXT, "FI"),
        {
            "AIM": Row(_aim(alpha=1.8), 30_000, 3),
            "AIM, ranked by its selector": Row(_aim(_RankedBySelector, alpha=1.8), 30_000, 3),
            "AIM on random masks": Row(_aim(random_share=1, alpha=0), 30_000, 3),
        },
        {"AIM": 99.6, "AIM, ranked by its selector": 80.2, "AIM on random masks": 61.7, "FI": 71.7},
        packed=True,
        curve=(1, 2, 5, 10, 20, 50),
    ),
    "hatexplain": Setting(
        partial(
            problems.text,
            "hatexplain",
            problems.TransformerOverLSTM,
            length=50,
            classes=(1, 0, 1),
        ),
        10,
        _ON_TEXT,
        {"AIM": Row(_aim(), 60_000, 3)},
        {"AIM": 93.0},
        packed=True,
        curve=(1, 2, 5, 10, 20, 50),
    ),
    "ag-news": Setting(
        partial(problems.text, "ag_news", problems.TextCNN, length=64, n_words=10_000),
        10,
        _ON_TEXT,
        {"AIM": Row(_aim(beta=1e-4), 80_000, 3)},
        {"AIM": 97.9},
        packed=True,
        curve=(1, 2, 5, 10, 20, 50),
    ),
    "mnist-patches": Setting(
        partial(problems.image, "mnist", problems.patch_cnn, (0, 1, 2), epochs=1, patch=7),
        5,
        _ON_IMAGES,
        {"AIM": Row(_aim(alpha=0.5), 20_000, 3)},
        {"AIM": 92.7},
    ),
    "mnist-pixels": Setting(
        partial(problems.image, "mnist", problems.patch_cnn, (0, 1, 2), epochs=1),
        200,
        ("Random", "Fixed masks", "Integrated gradients", "KernelShap"),
        {"AIM": Row(_aim(alpha=0.5), 20_000, 3)},
        {"Integrated gradients": 99.1, "KernelShap": 67.3, "AIM": 96.2},
    ),
    "fashion-pixels": Setting(
        partial(problems.image, "fashion_mnist", problems.patch_cnn, (0, 1, 2), epochs=1),
        200,
        ("Random", "Fixed masks", "Integrated gradients", "KernelShap"),
        {"AIM": Row(_aim(alpha=0.5), 100_000, 3)},
        {"Integrated gradients": 92.9, "KernelShap": 52.3, "AIM": 90.7},
    ),
    "adult": Setting(
        problems.adult,
        3,
        ("Random", *_PEERS, "MAPLE"),
        {"AIM": Row(_aim(), 50_000, 4), "INVASE": Row(_INVASE, 10_000, 4)},
        {"Lime": 86.6, "MAPLE": 91.7, "AIM": 99.0, "INVASE": 81.9},
    ),
    "admission": Setting(
        problems.admission,
        6,
        ("Random", "Lime", "MAPLE"),
        {"AIM": Row(_aim(), 10_000, 20), "INVASE": Row(_INVASE, 2000, 20)},
        {"Lime": 93.0, "MAPLE": 94.0, "AIM": 94.0, "INVASE": 91.0},
    ),
}
