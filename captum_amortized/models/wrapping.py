"""From whatever the user hands over to an explained model."""

from typing import Any

from captum_amortized.models.image_classifier import ImageClassifier, reads_images
from captum_amortized.models.images import ImageModel
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.modules import is_hugging_face, is_pipeline
from captum_amortized.models.own import OwnClassifier, OwnModel
from captum_amortized.models.table_model import TableModel, is_estimator
from captum_amortized.models.tables import Estimator, TabularModel
from captum_amortized.models.text import TextModel
from captum_amortized.models.text_classifier import TextClassifier


def wrap_model(forward_func: Any, tokenizer: Any = None) -> ExplainedModel:
    """Wrap a callable, an estimator, a Hugging Face model or pipeline, or one of our wrappers."""
    if (is_pipeline(forward_func) or is_bare_transformer(forward_func)) and reads_images(
        forward_func
    ):
        return ImageModel(ImageClassifier(forward_func, tokenizer))
    if isinstance(forward_func, ImageClassifier | TableModel) or is_estimator(forward_func):
        if tokenizer is not None:
            raise ValueError(f"A {type(forward_func).__name__} takes no tokenizer.")
        if isinstance(forward_func, ImageClassifier):
            return ImageModel(forward_func)
        is_complete = isinstance(forward_func, TableModel)
        return TabularModel(forward_func) if is_complete else Estimator(forward_func)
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
