"""From whatever the user hands over to an explained model."""

from typing import Any

from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.modules import is_hugging_face, is_pipeline
from captum_amortized.models.own import OwnClassifier, OwnModel
from captum_amortized.models.text import TextModel
from captum_amortized.models.text_classifier import TextClassifier


def wrap_model(forward_func: Any, tokenizer: Any = None) -> ExplainedModel:
    """Wrap a callable, a module, a ``TextClassifier``, a pipeline, or a model and tokenizer."""
    if isinstance(forward_func, TextClassifier):
        if tokenizer is not None and tokenizer is not forward_func.tokenizer:
            raise ValueError("A TextClassifier has its own tokenizer; do not pass another.")
        if isinstance(forward_func, OwnClassifier):
            return OwnModel(forward_func)
        return TextModel(forward_func)
    if tokenizer is not None or is_pipeline(forward_func) or is_bare_transformer(forward_func):
        return TextModel(TextClassifier(forward_func, tokenizer))
    if not callable(forward_func):
        raise TypeError(f"forward_func must be a model or a function; got {forward_func!r:.60}.")
    return ExplainedModel(forward_func)


def is_bare_transformer(model: object) -> bool:
    """Whether ``model`` is a Hugging Face model, possibly inside PEFT's wrapper."""
    return is_hugging_face(model) or hasattr(model, "peft_config")
