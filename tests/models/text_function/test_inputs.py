"""Strings become tensors, and come back with exactly the removed spans cut out."""

import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import DataLoader

from captum_amortized import TextFunction
from captum_amortized.text.strings import holds_strings
from tests.helpers.families import tiny


def sent_without(text, removed, **keywords):
    """Return the string that the function gets when the features ``removed`` are taken out."""
    sent = []
    model = TextFunction(lambda texts: sent.extend(texts) or [0.0] * len(texts), **keywords)
    batch = model.encode([text, "a longer neighbour " * 5])
    is_removed = torch.isin(batch.feature_mask - 1, torch.tensor(removed, dtype=torch.long))
    is_removed[1] = False
    model(batch.baselines.where(is_removed, batch.input_ids), *batch.additional_forward_args)
    [own] = [x for x in sent if x != batch.texts[1]]
    return own


@pytest.mark.parametrize(
    ("text", "removed", "expected"),
    [
        ("  Keeps\tits   spaces \n", [], "  Keeps\tits   spaces \n"),
        ("It is not bad.", [2], "It is bad."),
        ("It is not bad.", [0, 1], "not bad."),
        ("It is not bad.", [4], "It is not bad"),
        ("It is not bad.", [0, 1, 2, 3, 4], ""),
        ("red,green", [1], "red green"),
        ("one two\nthree", [1], "one\nthree"),
        ("Ça coûte 5 € 🙂 net", [1, 4], "Ça 5 € net"),
        ("我不喜欢", [1], "我喜欢"),
        ("nul\x00 byte ÿ", [2], "nul\x00 ÿ"),
        ("", [], ""),
    ],
)
def test_removed_words_are_cut_from_the_string(text, removed, expected):
    assert sent_without(text, removed) == expected


def test_sentences_and_custom_spans():
    text = "Dear team. It broke! Please help."
    assert sent_without(text, [1], granularity="sentence") == "Dear team. Please help."
    assert (
        sent_without(text, [0], granularity=lambda _: [(5, 9)]) == "Dear . It broke! Please help."
    )


def test_custom_spans_may_lie_inside_a_word():
    def codons(text):
        return [(i, i + 3) for i in range(0, len(text) - 2, 3)]

    assert sent_without("AACATTCCG", [1], granularity=codons) == "AACCCG"


def test_a_backbones_tokenizer_never_changes_the_string():
    text = "The OVERLONG film, Zyzzyva!"
    assert sent_without(text, [1], tokenizer=tiny("bert")[1]) == "The film, Zyzzyva!"


def test_a_word_has_one_id_in_any_case_and_any_text():
    ids = TextFunction(len).encode(["Good film", "a good day"]).input_ids
    assert ids[0, 0] == ids[1, 1]
    assert len(ids[ids > 0].unique()) == 4


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["a", "b"], True),
        (("a", "b"), True),
        (np.array(["a", "b"]), True),
        (pandas.Series(["a", "b"], index=[7, 9]), True),
        ([("a", 0), ("b", 1)], True),
        (DataLoader(["a", "b"]), True),
        (pandas.DataFrame({"town": ["a", "b"]}), False),
        (np.array([["a"], ["b"]]), False),
        ([["a"], ["b"]], False),
        ([{"town": "a"}], False),
        (torch.zeros(3), False),
        (DataLoader(torch.zeros(3, 2)), False),
        (None, False),
    ],
)
def test_rows_of_strings_are_a_table_and_not_texts(inputs, expected):
    assert holds_strings(inputs) is expected
