"""The list of the kinds of model. Only this module chooses between them."""

from collections.abc import Callable
from typing import Any, cast

from captum_amortized.core.model import ExplainedModel, Saved, Wrapper
from captum_amortized.core.modules import name_of
from captum_amortized.models.classifier import ClassifierModel
from captum_amortized.models.generation.model import GenerationModel
from captum_amortized.models.image import ImageModel
from captum_amortized.models.similarity import SimilarityModel
from captum_amortized.models.span.entities import EntityModel
from captum_amortized.models.span.model import AnswerModel
from captum_amortized.models.table.model import TabularModel
from captum_amortized.models.tensor.model import TensorModel
from captum_amortized.models.text_function import FunctionModel
from captum_amortized.models.zero_shot import ZeroShotModel

#: The first kind that accepts a model gets it, so the more specific kinds come first.
KINDS: list[type[Any]] = [
    GenerationModel,
    ImageModel,
    EntityModel,
    AnswerModel,
    ZeroShotModel,
    SimilarityModel,
    ClassifierModel,
    FunctionModel,
    TabularModel,
    TensorModel,
]


def wrap_model(model: Any, tokenizer: Any = None, sample: Any = None) -> ExplainedModel:
    """Return the kind of model behind a wrapper, or the first that accepts the user's object."""
    if isinstance(model := _with_tokenizer(model, tokenizer), Wrapper):
        return cast(ExplainedModel, model._explained.wrapped(model))
    for kind in KINDS:
        if kind.accepts(model, tokenizer, sample):
            return cast(ExplainedModel, kind(model, tokenizer).wrapped())
    raise TypeError(f"forward_func must be a model or a function; got {model!r:.60}.")


def load_model(model: Any, tokenizer: Any, saved: Saved) -> ExplainedModel:
    """Wrap the user's object in the kind that was saved, with the saved features and removal."""
    name = saved.settings["kind"]
    if name not in (kind.kind for kind in KINDS):
        raise ValueError(
            f"This explainer is for a {name!r} model, which this version of captum_amortized does "
            "not know. Upgrade the package."
        )
    is_wrapped = isinstance(model := _with_tokenizer(model, tokenizer), Wrapper)
    for kind in [type(model._explained)] if is_wrapped else KINDS:
        if kind.kind == name:
            return cast(ExplainedModel, kind.load(model, tokenizer, saved))
        if kind.accepts(model, tokenizer, None):
            break
    raise ValueError(f"This explainer reads {name.replace('_', ' ')}s, and the model does not.")


def with_model(explained: ExplainedModel, other: Any) -> ExplainedModel:
    """Return the same rule around another model, such as a copy with random weights."""
    if isinstance(other, Wrapper):
        return wrap_model(other)
    build: Callable[..., ExplainedModel] = type(explained)
    return build(other, explained.info.tokenizer, **explained.settings).wrapped()


def _with_tokenizer(model: Any, tokenizer: Any) -> Any:
    """Return the user's object. A function's wrapper may get the tokenizer of a backbone."""
    if not isinstance(model, Wrapper) or tokenizer is None:
        return model
    if tokenizer is (own := model._explained).info.tokenizer:
        return model
    if own.info.tokenizer is not None:
        raise ValueError(f"A {name_of(model)} has its own tokenizer; do not pass another.")
    return type(own)(own.source, tokenizer, **own.settings).wrapped().forward_func
