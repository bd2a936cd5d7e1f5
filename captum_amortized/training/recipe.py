"""How a method describes its training to the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from captum_amortized.core.batch import Batch


@dataclass(frozen=True)
class Phase:
    """One update that is made on every batch, with its own optimizer.

    Attributes:
        loss: Maps a batch to the scalar to minimize.
        trains: The names of the networks that it updates, or of their parts, as in
            ``"critic.head"``.
        span: When the phase runs, as a start and an end between 0 and 1.
        lagging: The networks in ``trains`` whose learning rate stays low for the first half of the
            span. A selector that learns faster than its predictor can hide the class in the mask's
            pattern, instead of choosing useful features.
        lagging_peak: The highest learning rate of those networks, as a share of the others'.
    """

    loss: Callable[[Batch], Tensor]
    trains: tuple[str, ...]
    span: tuple[float, float] = (0.0, 1.0)
    lagging: tuple[str, ...] = ()
    lagging_peak: float = 1.0


@dataclass(frozen=True)
class MaskQueries:
    """The masked inputs to run the model on. Its outputs are cached for every epoch.

    Attributes:
        draw: Maps a batch and a count ``n`` to ``(B, n, d)`` boolean masks of features to keep.
        per_example: How many masks an example should get. If there are few examples and the budget
            allows, each gets more.
        rounds: In how many rounds the masks are drawn, so that later ones can depend on what the
            method has learned. The rounds are spread over the first half of training.
    """

    draw: Callable[[Batch, int], Tensor]
    per_example: int = 8
    rounds: int = 1


@dataclass(frozen=True)
class Distillation:
    """A slow method, the teacher, that scores the examples before training begins.

    Attributes:
        teach: Maps a batch and ``(B,)`` classes to ``(B, d)`` scores. It may query the model, and
            its cost decides how many examples are used.
        every_class: Whether to ask about other classes than the predicted one too. If there are few
            examples and the budget allows, the teacher then runs several times on each.
        review: Called once before training, with all the teacher's scores and their classes.
        runner_up_share: The share of examples for which to ask about the second likeliest class,
            if there are more than two.
        is_optional: Whether a fit goes on without it if the model has no gate gradients.
            ``batch.is_taught`` says which is the case.
    """

    teach: Callable[[Batch, Tensor], Tensor]
    every_class: bool = False
    review: Callable[[Tensor, Tensor], None] | None = None
    runner_up_share: float = 0.0
    is_optional: bool = False


@dataclass(frozen=True)
class Recipe:
    """A method's description of its training.

    Attributes:
        phases: The updates, in the order in which they are made.
        queries: The masked queries that fill ``batch.masks`` and ``batch.masked_outputs``.
        validation_loss: What early stopping minimizes on held-out inputs. It must compare the
            explainer with the explained model, never with the method's own approximator. By
            default the model is queried to measure the faithfulness of the top features.
        learning_rate: The peak rate of AdamW, unless the user gives another.
        distillation: The teacher that fills ``batch.teacher_scores`` and ``batch.teacher_classes``.
        predict: Returns the method's own ``(B, C)`` logits, if it predicts. The report then says
            how often they agree with the model.
        then: Returns the recipe of a further stage of training on the same examples. It is called
            once the best weights are loaded, also after an interruption, when its stage is skipped.
            That stage makes no queries, so it needs a ``validation_loss``.
        effort: Multiplies the default number of queries and of training steps.
        gated_queries: How many times an update runs the model on each example, through its gates.
            Such queries are not cached, so the budget also limits the epochs.
        windows: Whether to train on short windows of long texts, which are far cheaper to query.
    """

    phases: Sequence[Phase]
    queries: MaskQueries | None = None
    validation_loss: Callable[[Batch], Tensor] | None = None
    learning_rate: float = 2e-3
    distillation: Distillation | None = None
    predict: Callable[[Batch], Tensor] | None = None
    then: Callable[[], "Recipe"] | None = None
    effort: float = 1.0
    windows: bool = False
    gated_queries: int = 0
