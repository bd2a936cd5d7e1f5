"""Every container of texts gives the same fit and explanations as a list of strings."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from captum_amortized import FastSHAP
from tests.helpers import quick_fit


@pytest.mark.parametrize(
    "make",
    [
        tuple,
        iter,
        np.array,
        pd.Series,
        lambda texts: pd.DataFrame({"text": texts}),
        lambda texts: datasets.Dataset.from_dict({"text": texts}),
        lambda texts: datasets.Dataset.from_dict({"text": texts})["text"],
        lambda texts: [(text, 1) for text in texts],
        lambda texts: DataLoader(texts, batch_size=2),
        lambda texts: DataLoader([(text, 1) for text in texts], batch_size=2),
    ],
)
def test_text_containers(make, text_explainer, cue_texts):
    texts = cue_texts[:20]
    assert text_explainer.explain(make(texts)) == text_explainer.explain(texts)
    assert (
        quick_fit(FastSHAP(text_explainer.forward_func), make(texts), epochs=1).report.n_inputs
        == 20
    )


def test_pairs_from_a_frame_or_a_loader(text_explainer):
    pairs = [("a lovely film", "the plot"), ("awful", "a story"), ("the cast", "superb")]
    expected = text_explainer.explain(pairs)
    assert expected[0].segments == (0, 0, 0, 1, 1)
    assert text_explainer.explain(DataLoader(pairs, batch_size=2)) == expected
    with pytest.raises(ValueError, match=r"unclear which of the columns \[0, 1\] hold the text"):
        text_explainer.explain(pd.DataFrame(pairs))  # It was fitted on single texts.
    of_pairs = quick_fit(FastSHAP(text_explainer.forward_func), pairs * 3, epochs=1)
    assert of_pairs.explain(pd.DataFrame(pairs)) == of_pairs.explain(pairs)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ([], {}, ValueError, "inputs is empty"),
        (["", " "] * 5, {}, ValueError, "all empty"),
        (["fine", None], {}, TypeError, "must be a string.*None. See row 1 "),
        (pd.Series(["fine", np.nan]), {}, TypeError, "must be a string.*nan. See row 1 "),
        (["bad \ud800"], {}, ValueError, "not valid Unicode.*See row 0 "),
        ([dict.fromkeys("abc", "fine")], {}, ValueError, "unclear which of the columns"),
        (torch.ones(3, 4, dtype=torch.long), {}, TypeError, "such as strings; got Tensor"),
        (["fine"] * 5, {"baselines": 0}, ValueError, "baselines does not apply"),
    ],
)
def test_bad_texts(cue_model, inputs, options, error, message):
    with pytest.raises(error, match=message):
        quick_fit(FastSHAP(cue_model[0], tokenizer=cue_model[1]), inputs, **options)


def test_empty_texts_are_left_out_of_a_fit(cue_model, cue_texts):
    explainer = quick_fit(
        FastSHAP(cue_model[0], tokenizer=cue_model[1]), cue_texts[:20] + [""] * 20
    )
    assert explainer.report.n_trained == 20 - 2 - 1


def test_a_column_of_label_names_is_no_second_text(text_explainer):
    [found] = text_explainer.explain(pd.DataFrame({"text": ["the film"], "Label": ["lovely"]}))
    assert found.features == ("the", "film")
