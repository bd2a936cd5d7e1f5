"""The package's errors and warnings, and checks of its arguments."""

import difflib
import inspect
import math
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Integral, Real

_MORE_QUERIES = (
    "For better scores, raise queries= with no fit, or else fit(max_queries=...) or refine=."
)
#: What to do instead of explaining at a layer.
NO_LAYER = (
    "No layer is needed, since whole words are removed: pass the model and tokenizer=..., and "
    "each token gets one score."
)
# What to do instead of passing these keywords of Captum, shap and LIME.
_ADVICE = {
    "n_steps n_samples method internal_batch_size num_samples max_evals num_trials": _MORE_QUERIES,
    "layer attribute_to_layer_input": NO_LAYER,
    "sliding_window_shapes strides": "Group features with fit(feature_mask=...).",
    "stdevs nt_samples nt_type": "Wrap the explainer in captum.attr.NoiseTunnel.",
    "return_convergence_delta": "Nothing converges here; see explainer.report for its quality.",
    "return_input_shape": "Scores have the input's shape; explain() gives one per feature.",
    "against verify interactions windows": "Pass it to explain().",
    "baselines feature_mask feature_names max_queries max_seconds epochs learning_rate seed": (
        "Pass it to an explainer's fit()."
    ),
    "queries": "A fitted explainer calls it refine.",
    "abs": "Call .abs() on the result.",
    "masker mask_string split_expression bow": (
        "Words are deleted. TextClassifier and TextFunction set what a feature is."
    ),
    "class_names output_names": "Name the classes with TextFunction(model, class_names=...).",
    "num_features": "Every feature gets a score, and explanation.top(k) lists the highest.",
    "labels top_labels": "Name the class to explain with target=.",
    "skip_tokens gen_args use_cached_outputs": (
        "LanguageModel(model, tokenizer) sets how to generate, and never removes the template."
    ),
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


def refuse_keywords(
    name: str, keywords: Iterable[str], function: Callable[..., object], others: Iterable[str] = ()
) -> None:
    """Refuse any ``keywords`` with advice. Those of ``function``, and ``others``, are known."""
    for keyword in keywords:
        known = [
            x.name
            for x in inspect.signature(function).parameters.values()
            if x.default is not x.empty
        ]
        close = difflib.get_close_matches(keyword, [*known, *others], n=1)
        guess = f"Did you mean {close[0]!r}?" if close else "Leave it out."
        advice = next((x for names, x in _ADVICE.items() if keyword in names.split()), guess)
        raise TypeError(f"{name} takes no {keyword!r}. {advice}")


def refuse_second_argument(name: str, arguments: Sequence[object]) -> None:
    """Raise a ``TypeError`` with advice if a constructor got more than its model by position."""
    for argument in arguments[1:]:
        advice = "Name every other setting, as in tokenizer=... No masker or background is needed."
        advice = NO_LAYER if hasattr(argument, "register_forward_hook") else advice
        kind = type(argument).__name__
        raise TypeError(f"{name} takes only the model by position; got a {kind} too. {advice}")
