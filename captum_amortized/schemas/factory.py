"""Choosing the schema that suits a model, for a new fit or a saved one."""

import warnings
from collections.abc import Sequence
from typing import Any

from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.text import TextModel, TokenizedModel
from captum_amortized.models.text_classifier import TextClassifier
from captum_amortized.models.wrapping import wrap_model
from captum_amortized.schemas.interface import Context, Corpus, Saved, Schema
from captum_amortized.schemas.tensor import TensorSchema
from captum_amortized.schemas.text import TextSchema


def learn_schema(
    model: ExplainedModel, inputs: object, context: Context, names: Sequence[str] | None
) -> tuple[Schema, Corpus]:
    """The schema of the inputs given to ``fit``, and those inputs."""
    if isinstance(model, TokenizedModel):
        if names is not None:
            raise ValueError(
                "feature_names does not apply to texts, whose features are their words."
            )
        schema = TextSchema(model)
        return schema, schema.corpus(inputs, context)
    if model.has_transformer:
        warnings.warn(
            "forward_func wraps a Hugging Face model, whose hidden states are out of reach this "
            "way, so the explainer must learn from scratch. For text, pass "
            "TextClassifier(model, tokenizer) instead: it fits faster and explains better.",
            stacklevel=3,
        )
    return TensorSchema.learn(model, inputs, context, names)


def restore_model(settings: dict[str, Any], forward_func: Any, tokenizer: Any) -> ExplainedModel:
    """Wrap a model as it was wrapped for the fit whose schema has these settings."""
    if settings["kind"] != "text" or isinstance(forward_func, TextClassifier):
        return wrap_model(forward_func, tokenizer)
    if settings["granularity"] is None:
        raise ValueError(
            "This explainer's features came from a function, which is not saved. Pass "
            "TextClassifier(model, tokenizer, granularity=that_function) as the model."
        )
    rule = {key: settings[key] for key in ("granularity", "removal", "max_length")}
    return TextModel(TextClassifier(forward_func, tokenizer, **rule))


def restore_schema(model: ExplainedModel, saved: Saved) -> Schema:
    """The saved schema, for a model that must read the same kind of input by the same rule."""
    settings = saved[0]
    if (settings["kind"] == "text") != isinstance(model, TokenizedModel):
        raise ValueError(f"This explainer reads {settings['kind']}s, and the model does not.")
    if not isinstance(model, TokenizedModel):
        return TensorSchema.load(model, saved)
    schema = TextSchema(model)
    for key, value in schema.save()[0].items():
        if value != settings[key]:
            raise ValueError(
                f"This explainer was fitted with {key}={settings[key]!r}, and the TextClassifier "
                f"has {key}={value!r}."
            )
    return schema
