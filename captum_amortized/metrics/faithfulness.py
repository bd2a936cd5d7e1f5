"""Does the model behave as the attributions say, when features are taken away?"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from captum_amortized.features.arguments import Baselines, TensorOrTuple
from captum_amortized.metrics.removal import remove_and_ask
from captum_amortized.models.targets import Target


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
        baselines: What removed elements become. The default is zero, or a ``TextClassifier``'s
            own rule. Other integer inputs need it to be given.
        target: The class at issue, in any of Captum's forms. The default is the predicted one.
        additional_forward_args: Passed to the model after the inputs.
        feature_mask: Group ids. A group is ranked, counted and removed as one feature.
        reduce: How a group's score follows from its members': ``"mean"`` for methods that repeat
            it on every member, as perturbation methods do, and ``"sum"`` for gradients.
        output: What the model returns. If it is not given, it is inferred from this batch.
        max_examples_per_batch: The most examples to put in one call of the model.

    Returns:
        One value per example.
    """
    return remove_and_ask(**locals(), keep_top=False).drop()


def sufficiency(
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
    """How far the target's probability falls when only the top features are kept.

    Lower is better, and it can be negative. This is the definition of ERASER (DeYoung et al.,
    2020). The arguments are those of :func:`comprehensiveness`.
    """
    return remove_and_ask(**locals(), keep_top=True).drop()


def post_hoc_accuracy(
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
    """1 where the model predicts the target from the top features alone, and otherwise 0.

    Higher is better. With the default target its mean is the measure of Chen et al. (2018).
    For a multi-label model it is 1 where the decision on the target label is unchanged.
    Regression is refused. The arguments are those of :func:`comprehensiveness`.
    """
    return remove_and_ask(**locals(), keep_top=True).agreement()
