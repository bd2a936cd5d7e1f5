"""An example of each kind of model, for the contract test. A new kind adds one to ``EXAMPLES``."""

import numpy as np
import pandas
import torch
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from torch import nn

from captum_amortized import ImageClassifier, TableModel
from captum_amortized import testing as problems
from captum_amortized.models.classifier import ClassifierModel
from captum_amortized.models.image import ImageModel
from captum_amortized.models.table.model import TabularModel
from captum_amortized.models.tensor.model import TensorModel
from captum_amortized.models.text_function import FunctionModel
from tests.helpers import images, labelled_texts, language_models, rows, text_examples
from tests.helpers.families import tiny
from tests.helpers.kind_checks import N_INPUTS, KindExample, record_calls, without_words


def _tensor_example(groups, baseline, **args):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    inputs = rows(N_INPUTS, 6)

    def outputs_without(row, removed):
        values = zip(inputs[row].tolist(), groups, strict=True)
        return model(torch.tensor([[baseline if i in removed else x for x, i in values]]))

    return KindExample(
        kind=TensorModel,
        model=model,
        inputs=inputs,
        feature_names=lambda _: [f"feature {i}" for i in range(max(groups) + 1)],
        outputs_without=outputs_without,
        calls=record_calls(model),
        args=args,
    )


def tensor():
    return _tensor_example(range(6), 0.0)


def tensor_in_groups():
    groups = [0, 1, 1, 2, 0, 3]
    return _tensor_example(groups, 0.5, baselines=0.5, feature_mask=torch.tensor([groups]))


def image():
    torch.manual_seed(0)
    model, pictures = images.untrained("vit"), images.planted(N_INPUTS)[0]

    def outputs_without(row, removed):
        pixels = images.pixels_of([pictures[row]])
        for patch in removed:
            top, left = 16 * (patch // 2), 16 * (patch % 2)
            pixels[:, :, top : top + 16, left : left + 16] = 0
        return model(pixel_values=pixels).logits

    return KindExample(
        kind=ImageModel,
        model=ImageClassifier(model, images.PROCESSOR, patch_size=16),
        inputs=pictures,
        feature_names=lambda _: [f"row {i}, column {j}" for i in (0, 1) for j in (0, 1)],
        outputs_without=outputs_without,
        calls=record_calls(model),
    )


def _table_example(choose_removal):
    """``choose_removal`` maps a pipeline and its frame to the model and the rows that fill gaps."""
    rng, calls = np.random.default_rng(0), []
    frame = pandas.DataFrame(rng.normal(size=(N_INPUTS, 4)), columns=["age", "pay", "debt", "rent"])
    frame.insert(1, "town", ["Ayr", "Ely", "Ayr"] * (N_INPUTS // 3))
    pipeline = make_pipeline(
        FunctionTransformer(lambda x: calls.append(1) or x),
        make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough"),
        LogisticRegression(),
    ).fit(frame, frame["age"] + (frame["town"] == "Ely") > 0.3)
    calls.clear()
    model, fillers = choose_removal(pipeline, frame)

    def outputs_without(row, removed):
        kept = {x: frame[x][row] for i, x in enumerate(frame.columns) if i not in removed}
        return pipeline.predict_proba(fillers.assign(**kept)).mean(axis=0)

    return KindExample(
        kind=TabularModel,
        model=model,
        inputs=frame,
        feature_names=lambda _: list(frame.columns),
        outputs_without=outputs_without,
        calls=calls,
    )


def table():
    return _table_example(
        lambda model, frame: (model, frame[:1].assign(**frame.mean(numeric_only=True), town="Ayr"))
    )


def table_with_background_rows():
    return _table_example(lambda model, frame: (TableModel(model, frame, frame[-3:]), frame[-3:]))


def _text_example(inputs, parts):
    model, tokenizer = tiny("bert")
    model.eval()

    def outputs_without(row, removed):
        texts = ([text] for text in without_words(parts(inputs[row]), removed))
        return model(**tokenizer(*texts, return_tensors="pt")).logits

    return KindExample(
        kind=ClassifierModel,
        model=model,
        tokenizer=tokenizer,
        inputs=inputs,
        feature_names=lambda row: " ".join(parts(inputs[row])).split(),
        outputs_without=outputs_without,
        calls=record_calls(model),
    )


def text():
    return _text_example(problems.planted_texts(N_INPUTS, seed=0)[0], lambda text: [text])


def text_pairs():
    first, second = (problems.planted_texts(N_INPUTS, seed)[0] for seed in (0, 1))
    return _text_example(list(zip(first, second, strict=True)), list)


def _text_function_example(tokenizer):
    (texts, labels), calls = labelled_texts(N_INPUTS), []
    pipeline = make_pipeline(
        FunctionTransformer(lambda x: calls.append(1) or x),
        TfidfVectorizer(ngram_range=(1, 2)),
        LogisticRegression(C=10),
    ).fit(texts, labels)
    calls.clear()
    return KindExample(
        kind=FunctionModel,
        model=pipeline,
        tokenizer=tokenizer,
        inputs=texts,
        feature_names=lambda row: texts[row].split(),
        outputs_without=lambda row, gone: pipeline.predict_proba(without_words([texts[row]], gone)),
        calls=calls,
    )


def text_function():
    return _text_function_example(None)


def text_function_with_a_tokenizer():
    return _text_function_example(tiny("bert")[1])


EXAMPLES = [
    tensor,
    tensor_in_groups,
    image,
    table,
    table_with_background_rows,
    text,
    text_pairs,
    text_function,
    text_function_with_a_tokenizer,
    *text_examples.EXAMPLES,
    *language_models.EXAMPLES,
]
