"""Faithfulness metrics: whether removing features affects the model as the attributions say."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from captum_amortized.core.arguments import Baselines, Target, TensorOrTuple
from captum_amortized.core.features import Ks
from captum_amortized.errors import check_count
from captum_amortized.metrics.removal import Experiment, Keywords, Outcome, direction

ERASER_BINS = (0.01, 0.05, 0.1, 0.2, 0.5)
FOUR_SHARES = (0.05, 0.1, 0.2, 0.5)
TENTHS = tuple(i / 10 for i in range(11))

_N_SAMPLES = 32


@direction(higher_is_better=True)
def comprehensiveness(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    baselines: Baselines = None,
    target: Target = None,
    additional_forward_args: object = None,
    feature_mask: TensorOrTuple | None = None,
    reduce: str = "mean",
    output: str | None = None,
    max_examples_per_batch: int | None = None,
) -> Tensor:
    """How far the target's probability falls when the top features are removed.

    Higher is better. This is the definition of ERASER (DeYoung et al., 2020). For regression it
    is the absolute change of the output, so rank by magnitude: pass ``attributions.abs()``.

    Args:
        forward_func: The model: a callable on tensors, or a ``TextClassifier``.
        inputs: A tensor or a tuple of tensors.
        attributions: Scores in the inputs' shapes, from any method. A trailing embedding
            dimension is summed. Higher is more important, and ties go to the earlier feature.
        k: An int is a count of features. A float is a share of each example's, rounded up.
        baselines: The values that replace removed elements. The default is zero, or a
            ``TextClassifier``'s own rule. Other integer inputs need explicit baselines.
        target: The explained class, in any of Captum's forms. The default is the predicted one.
        additional_forward_args: Passed to the model after the inputs.
        feature_mask: Group ids. A group is ranked, counted and removed as one feature.
        reduce: How to combine a group's scores: ``"mean"`` for methods that repeat one score on
            every member, as perturbation methods do, and ``"sum"`` for gradients.
        output: What the model returns. If it is not given, it is inferred from this batch.
        max_examples_per_batch: The most examples to put in one call of the model.

    Returns:
        One value per example.

    Example:
        >>> import torch
        >>> from captum_amortized.metrics import comprehensiveness
        >>> def model(x):
        ...     return torch.stack([x.sum(dim=1), 1 - x.sum(dim=1)], dim=1)
        >>> x = torch.tensor([[0.5, 0.1, 0.3]])  # Without its first column, 0.9 falls to 0.4.
        >>> comprehensiveness(model, x, attributions=x, k=1, output="probabilities")
        tensor([0.5000])
    """
    return _outcome(**locals(), keep_top=False).drop()


@direction(higher_is_better=False)
def sufficiency(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """How far the target's probability falls when only the top features are kept.

    Lower is better, and it can be negative. This is the definition of ERASER (DeYoung et al.,
    2020). The arguments are those of :func:`comprehensiveness`.
    """
    return _outcome(forward_func, inputs, attributions, k, True, **keywords).drop()


@direction(higher_is_better=True)
def post_hoc_accuracy(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """1 where the model predicts the target from the top features alone, and otherwise 0.

    Higher is better. With the default target its mean is the measure of Chen et al. (2018),
    MEED's FS-M and AIM's faithfulness.
    For a multi-label model it is 1 where the decision on the target label is unchanged.
    Regression is refused. The arguments are those of :func:`comprehensiveness`.
    """
    return _outcome(forward_func, inputs, attributions, k, True, **keywords).agreement()


@direction(higher_is_better=False)
def unselected_accuracy(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """1 where the model still predicts the target without the top features, and otherwise 0.

    Lower is better. This is MEED's FU-M, the counterpart of :func:`post_hoc_accuracy`.
    The arguments are those of :func:`comprehensiveness`.
    """
    return _outcome(forward_func, inputs, attributions, k, False, **keywords).agreement()


@direction(higher_is_better=True)
def positive_delta_log_odds(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """:func:`comprehensiveness` in log-odds, which keep falling when a probability is near 0.

    Higher is better. A probability of exactly 0 or 1 is first moved inwards by 1e-7.
    """
    return _outcome(forward_func, inputs, attributions, k, False, **keywords).log_odds_drop()


@direction(higher_is_better=False)
def negative_delta_log_odds(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """:func:`sufficiency` in log-odds. Lower is better."""
    return _outcome(forward_func, inputs, attributions, k, True, **keywords).log_odds_drop()


def _outcome(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    k: int | float,
    keep_top: bool,
    **keywords: Unpack[Keywords],
) -> Outcome:
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    return experiment.outcome(k, keep_top=keep_top)


@direction(higher_is_better=True)
def aopc_comprehensiveness(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: Ks = ERASER_BINS,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The mean of :func:`comprehensiveness` over several ``k``, by default ERASER's five.

    Higher is better. As in ERASER's scorer, the mean does not include ``k=0``.
    """
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    outcomes = experiment.outcomes(k, keep_top=False)
    return torch.stack([outcome.drop() for outcome in outcomes]).mean(dim=0)


@direction(higher_is_better=False)
def aopc_sufficiency(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: Ks = ERASER_BINS,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The mean of :func:`sufficiency` over several ``k``. Lower is better."""
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    outcomes = experiment.outcomes(k, keep_top=True)
    return torch.stack([outcome.drop() for outcome in outcomes]).mean(dim=0)


@direction(higher_is_better=False)
def deletion_curve(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: Ks = TENTHS,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The target's probability as more of the top features are removed (Petsiuk et al., 2018).

    Lower is better. The result has a column for each ``k``. For regression it holds the model's
    output. The other arguments are those of :func:`comprehensiveness`.
    """
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    outcomes = experiment.outcomes(k, keep_top=False)
    return torch.stack([outcome.probability() for outcome in outcomes], dim=1)


@direction(higher_is_better=True)
def insertion_curve(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: Ks = TENTHS,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The target's probability as top features are added to an empty input. Higher is better.

    The arguments and the result's shape are those of :func:`deletion_curve`.
    """
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    outcomes = experiment.outcomes(k, keep_top=True)
    return torch.stack([outcome.probability() for outcome in outcomes], dim=1)


@direction(higher_is_better=True)
def lds(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    n_samples: int = _N_SAMPLES,
    seed: int = 0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The linear datamodeling score (Park et al., 2023), from -1 to 1. Higher is better.

    The model is run on random halves of an example's features. The score is Spearman's correlation
    between the target's log-odds and the summed attributions of the kept features. For a model
    without probabilities the output itself is used, so pass attributions with their signs.
    The score is 0 where either side is the same for every half, as with a single feature.

    Args:
        forward_func: The model.
        inputs: A tensor or a tuple of tensors.
        attributions: Scores in the inputs' shapes, from any method.
        n_samples: How many halves to draw for each example. An odd count of features is rounded up.
        seed: With an example's count of features, it fixes the halves. Every method is therefore
            scored on the same ones, whatever the batch.
        keywords: Those of :func:`comprehensiveness` that follow ``k``.

    Example:
        >>> import torch
        >>> from captum_amortized.metrics import lds
        >>> def model(x):
        ...     return x.sum(dim=1)
        >>> x = torch.tensor([[1.0, -2.0, 4.0, 8.0]])
        >>> lds(model, x, attributions=x, output="regression")
        tensor([1.])
    """
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    halves = Halves(experiment.log_odds, experiment.features.valid, n_samples=n_samples, seed=seed)
    return halves.correlation(experiment.scores)


class Halves:
    """Random halves of each example's features, with the model's answers to them.

    Args:
        log_odds: Maps ``(Q, d)`` masks of kept features and their ``(Q,)`` rows to the ``(Q,)``
            log-odds of those rows' targets.
        valid: ``(B, d)``, false for padding.
    """

    def __init__(
        self,
        log_odds: Callable[[Tensor, Tensor], Tensor],
        valid: Tensor,
        *,
        n_samples: int = _N_SAMPLES,
        seed: int = 0,
    ) -> None:
        n_samples, seed = check_count("n_samples", n_samples, 2), check_count("seed", seed, 0)
        # An example with few features draws some halves twice, and each is queried only once.
        self._distinct = [_draw_halves(row, n_samples, seed) for row in valid.cpu()]
        counts = [len(masks) for masks, _ in self._distinct]
        rows = torch.arange(len(valid)).repeat_interleave(torch.tensor(counts))
        keep = torch.cat([masks for masks, _ in self._distinct])
        answers = log_odds(keep.to(valid.device), rows.to(valid.device)).cpu().split(counts)
        self._answers = torch.stack(
            [x[drawn] for x, (_, drawn) in zip(answers, self._distinct, strict=True)]
        )

    def correlation(self, scores: Tensor) -> Tensor:
        """Return each example's linear datamodeling score, given ``(B, d)`` feature scores."""
        pairs = zip(scores.detach().cpu().double(), self._distinct, strict=True)
        sums = torch.stack([row.where(masks, 0).sum(dim=1)[drawn] for row, (masks, drawn) in pairs])
        return rank_correlation(sums, self._answers).to(scores.device)


def _draw_halves(valid: Tensor, n_samples: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return one example's distinct ``(m, d)`` halves, and each draw's index among them."""
    size = int(valid.sum())
    half = np.arange(size) < size / 2
    drawn = np.random.default_rng([seed, size]).permuted(np.tile(half, (n_samples, 1)), axis=1)
    distinct, index = np.unique(drawn, axis=0, return_inverse=True)
    masks = valid.repeat(len(distinct), 1)
    masks[:, valid] = torch.from_numpy(distinct)
    return masks, torch.from_numpy(index.reshape(-1))


def rank_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return Spearman's rho for each row, without any NaN in it; 0 if either row is constant."""
    ranks = (rankdata(x.cpu().double(), axis=1, nan_policy="omit") for x in (first, second))
    a, b = ((x - x.nanmean(1, keepdim=True)).nan_to_num() for x in map(torch.from_numpy, ranks))
    return torch.cosine_similarity(a, b).float().to(first.device)
