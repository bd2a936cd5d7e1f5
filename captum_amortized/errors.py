"""The package's errors and warnings, and checks of its arguments."""

import difflib
import inspect
import math
import traceback
import warnings
from collections.abc import Collection
from numbers import Integral, Real

_ATTRIBUTE_KEYWORDS = (
    "baselines",
    "target",
    "additional_forward_args",
    "feature_mask",
    "readout",
    "refine",
    "show_progress",
    "perturbations_per_eval",
)
_MORE_QUERIES = "For better scores, raise the max_queries of fit(), or pass refine=16."
_ADVICE = {
    **dict.fromkeys(("n_steps", "n_samples", "method", "internal_batch_size"), _MORE_QUERIES),
    **dict.fromkeys(
        ("sliding_window_shapes", "strides"), "Group features with fit(feature_mask=...)."
    ),
    **dict.fromkeys(
        ("stdevs", "nt_samples", "nt_type"), "Wrap the explainer in captum.attr.NoiseTunnel."
    ),
    "return_convergence_delta": "Nothing converges here; see explainer.report for its quality.",
    "return_input_shape": "Scores have the input's shape; explain() gives one per feature.",
    "against": "Pass it to explain().",
    "abs": "Call .abs() on the result.",
}


class NotFittedError(RuntimeError):
    """An explainer was used before ``fit`` or ``from_pretrained``."""


class UnreadError(ValueError):
    """An input is too long for the model to read all that is to be explained."""


class OutputError(ValueError):
    """The model's output for some input cannot be explained."""


class NoGradientError(ValueError):
    """A model's outputs cannot be differentiated in its gates."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"The model has no gate gradients: {cause}. Methods that only query it still work, "
            "such as explain(model, inputs) with its default number of queries, or a "
            "FastAblation that is fitted on this very model."
        )


class FaithfulnessWarning(UserWarning):
    """Scores may mislead: the explainer did badly, or its inputs are unusual."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points to the user's line that called this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    caller = 1 + max(i for i, name in enumerate(modules) if name.partition(".")[0] == __package__)
    caller += modules[caller : caller + 1] == ["contextlib"]  # A decorator around the call.
    warnings.warn(message, category, stacklevel=caller + 1)


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    """Raise unless ``value`` is one of ``allowed``."""
    if not any(type(value) is type(option) and value == option for option in allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` as an int, or raise unless it is a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def check_number(
    name: str, value: object, *, positive: bool = False, maximum: float = math.inf
) -> float:
    """Return ``value`` as a float, or raise unless it is finite and from 0 to ``maximum``."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and 0 <= number <= maximum and (number > 0 or not positive):
            return number
    lower = "above 0" if positive else "of at least 0"
    upper = f" and at most {maximum:g}" if math.isfinite(maximum) else ""
    raise ValueError(f"{name} must be a number {lower}{upper}; got {value!r}.")


def refuse_keywords(keywords: Collection[str]) -> None:
    """Raise a ``TypeError`` with advice for any keyword that ``attribute`` does not take."""
    for name in keywords:
        close = difflib.get_close_matches(name, _ATTRIBUTE_KEYWORDS, n=1)
        advice = _ADVICE.get(name) or (f"Did you mean {close[0]!r}?" if close else "Leave it out.")
        raise TypeError(f"An amortized explainer's attribute() takes no {name!r}. {advice}")
