"""An input's explanation does not depend on the inputs that are explained with it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from captum_amortized import FastAblation
from captum_amortized.core.runner import cut_batches
from tests.helpers import WEIGHTS, count_examples, quick_fit, text_models
from tests.helpers.families import tiny

pytestmark = pytest.mark.quick

WORDS = ["lovely", "awful", "the", "plot", "overlong", "unheard", ",", "好"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join)
TABLES = arrays(
    np.float32,
    st.tuples(st.integers(1, 6), st.just(5)),
    elements=st.floats(-4, 4, width=32),
    fill=st.nothing(),
)


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 200), st.none() | st.integers(1, 5))
def test_batches_hold_every_row_once_and_keep_their_limits(costs, budget, max_rows):
    batches = [x.tolist() for x in cut_batches(torch.tensor(costs), budget, max_rows)]
    assert sorted(row for batch in batches for row in batch) == list(range(len(costs)))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(costs[row] for row in batch) <= budget
        assert max_rows is None or len(batch) <= max_rows


@pytest.mark.parametrize(("width", "calls"), [(16, [21]), (20_000, [1, 20])])
def test_only_a_large_model_gets_a_further_call_to_save_padding(width, calls):
    model, tokenizer = tiny("bert", intermediate_size=width)
    explainer = FastAblation(model, tokenizer=tokenizer)
    quick_fit(explainer, text_models.texts(20), epochs=1, max_queries=100)
    sizes = count_examples(model)
    found = explainer.explain(["good film"] * 10 + ["the " * 30] + ["bad"] * 10)
    assert sizes == calls
    assert [len(x.scores) for x in found] == [2] * 10 + [30] + [1] * 10


@settings(max_examples=25)
@given(texts=st.lists(TEXTS, min_size=1, max_size=6), chunk_size=st.integers(2, 6))
def test_texts_score_the_same_alone_and_in_any_chunks(text_explainer, texts, chunk_size):
    together = list(text_explainer.iter_explain(iter(texts), "good", chunk_size=chunk_size))
    assert [list(x.features) for x in together] == [text.split() for text in texts]
    for text, found in zip(texts, together, strict=True):
        [alone] = text_explainer.explain([text], "good")
        assert found.scores == pytest.approx(alone.scores, abs=1e-3)
        assert found.probability == pytest.approx(alone.probability, abs=1e-5)


@settings(max_examples=25)
@given(table=TABLES, chunk_size=st.integers(2, 6), data=st.data())
def test_rows_keep_their_own_targets_and_scores(table_explainer, table, chunk_size, data):
    targets = [data.draw(st.integers(0, 2)) for _ in table]
    odds = np.exp(table @ WEIGHTS.numpy())
    together = table_explainer.iter_explain(table, targets, chunk_size=chunk_size)
    for row, (found, target) in enumerate(zip(together, targets, strict=True)):
        alone = table_explainer.attribute(torch.from_numpy(table[row : row + 1]), target=target)
        assert found.scores == pytest.approx(alone[0].tolist(), abs=1e-3)
        assert found.probability == pytest.approx(odds[row, target] / odds[row].sum(), abs=1e-5)
