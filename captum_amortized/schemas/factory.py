"""Choosing the schema that suits a model, for a new fit or a saved one."""

from collections.abc import Sequence
from typing import Any

from captum_amortized.errors import warn
from captum_amortized.models.images import ImageModel
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.models.table_model import TableModel, is_estimator
from captum_amortized.models.tables import Estimator, TabularModel
from captum_amortized.models.text import TextModel, TokenizedModel
from captum_amortized.models.text_classifier import TextClassifier
from captum_amortized.models.wrapping import wrap_model
from captum_amortized.schemas.image import ImageSchema
from captum_amortized.schemas.interface import Context, Corpus, Saved, Schema
from captum_amortized.schemas.table import TableSchema, restore_table
from captum_amortized.schemas.tensor import TensorSchema
from captum_amortized.schemas.text import TextSchema


def complete_model(
    model: ExplainedModel, inputs: object, earlier: Saved | None = None
) -> ExplainedModel:
    """A model of tables learns its columns from ``inputs``, unless an ``earlier`` fit has them."""
    if not isinstance(model, Estimator | TabularModel):
        return model
    source: Any = model.forward_func
    if isinstance(model, TabularModel) and model.is_implied:
        source = model.table.model
    is_implied = not isinstance(source, TableModel)
    if earlier is not None and earlier[0]["kind"] == TableSchema.kind:
        source = restore_table(source, earlier, with_removal=False)
    elif is_implied:
        source = TableModel(source, inputs)
    return TabularModel(source, is_implied=is_implied)


def learn_schema(
    model: ExplainedModel, inputs: object, context: Context, names: Sequence[str] | None
) -> tuple[Schema, Corpus]:
    """The schema of the inputs given to ``fit``, and those inputs."""
    if not isinstance(model, TokenizedModel):
        return _tensor_schema(model).learn(model, inputs, context, names)
    if names is not None:
        raise ValueError("feature_names does not apply to texts, whose features are their words.")
    schema = TextSchema(model)
    return schema, schema.corpus(inputs, context)


def warn_of_hidden_transformer(model: ExplainedModel, backbone: object) -> None:
    """Tell a user who has wrapped a Hugging Face model what that costs."""
    if type(model) is ExplainedModel and model.has_transformer and not isinstance(backbone, tuple):
        warn(
            "forward_func wraps a Hugging Face model, whose hidden states are out of reach this "
            "way, so the explainer must learn from scratch. Pass TextClassifier(model, tokenizer) "
            "or ImageClassifier(model) instead: it fits faster and explains better."
        )


def restore_model(saved: Saved, forward_func: Any, tokenizer: Any) -> ExplainedModel:
    """Wrap a model as it was wrapped for the fit that had this schema."""
    settings = saved[0]
    if settings["kind"] == TableSchema.kind and (
        callable(forward_func) or is_estimator(forward_func)
    ):
        return TabularModel(restore_table(forward_func, saved))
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
    kind = "text" if isinstance(model, TokenizedModel) else _tensor_schema(model).kind
    if settings["kind"] != kind:
        raise ValueError(f"This explainer reads {settings['kind']}s, and the model does not.")
    if not isinstance(model, TokenizedModel):
        return _tensor_schema(model).load(model, saved)
    schema = TextSchema(model)
    for key, value in schema.save()[0].items():
        if value != settings[key]:
            raise ValueError(
                f"This explainer was fitted with {key}={settings[key]!r}, and the TextClassifier "
                f"has {key}={value!r}."
            )
    return schema


def _tensor_schema(model: ExplainedModel) -> type[TensorSchema]:
    if isinstance(model, ImageModel):
        return ImageSchema
    return TableSchema if isinstance(model, Estimator | TabularModel) else TensorSchema
