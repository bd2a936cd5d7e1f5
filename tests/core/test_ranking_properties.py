"""The top ``k`` features, against Python's ``sorted`` and exact fractions."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from captum_amortized import Explanation
from captum_amortized.core.features import count_for, random_features, top_features

pytestmark = pytest.mark.quick

# The few fixed values make ties common.
SCORES = st.sampled_from([-1.0, -0.0, 0.0, 1.0, -math.inf]) | st.floats(width=32, allow_nan=False)
COUNTS_OR_PERCENTAGES = st.integers(0, 12) | st.integers(1, 100).map(lambda x: Fraction(x, 100))


@st.composite
def scored_rows(draw):
    """Rows of equal length, whose cells hold a score and whether the feature exists."""
    width = draw(st.integers(1, 10))
    row = st.lists(st.tuples(SCORES, st.booleans()), min_size=width, max_size=width)
    return draw(st.lists(row, min_size=1, max_size=4))


def as_k(size):
    return size if isinstance(size, int) else float(size)


def expected_count(size, available):
    return min(size, available) if isinstance(size, int) else math.ceil(size * available)


@given(COUNTS_OR_PERCENTAGES)
def test_a_count_is_capped_and_a_share_is_rounded_up(size):
    valid = torch.arange(300) < torch.arange(301)[:, None]
    assert count_for(as_k(size), valid).tolist() == [expected_count(size, n) for n in range(301)]


@given(scored_rows(), COUNTS_OR_PERCENTAGES)
@example([[(0.0, False), (-math.inf, True)]], 1)
def test_the_top_features_are_the_highest_and_ties_go_to_the_earlier(rows, size):
    scores, valid = torch.tensor(rows).unbind(dim=2)
    found = top_features(scores, valid.bool(), count_for(as_k(size), valid.bool()))
    for row, marked in zip(rows, found, strict=True):
        ranked = sorted((-score, i) for i, (score, exists) in enumerate(row) if exists)
        expected = sorted(i for _, i in ranked[: expected_count(size, len(ranked))])
        assert marked.nonzero().flatten().tolist() == expected


@given(st.lists(SCORES, max_size=10), COUNTS_OR_PERCENTAGES)
def test_an_explanation_lists_its_top_features_by_the_same_rule(scores, size):
    explanation = Explanation(features=tuple(map(str, range(len(scores)))), scores=tuple(scores))
    ranked = sorted((-score, i) for i, score in enumerate(scores))
    expected = [(str(i), -score) for score, i in ranked[: expected_count(size, len(scores))]]
    assert explanation.top(as_k(size)) == expected


@given(scored_rows(), COUNTS_OR_PERCENTAGES)
def test_a_random_choice_takes_as_many_existing_features(rows, size):
    valid = torch.tensor(rows)[..., 1].bool()
    for exists, chosen in zip(valid, random_features(valid, as_k(size)), strict=True):
        assert sum(chosen.tolist()) == expected_count(size, sum(exists.tolist()))
        assert not chosen[~exists].any()
