"""The papers' benchmarks: their verdicts, and their peers."""

import pytest
import torch

from benchmarks.papers import peers
from benchmarks.papers.accuracy import fixed_share
from benchmarks.papers.claims import Claim
from benchmarks.papers.problems import Problem
from benchmarks.papers.settings import SETTINGS
from tests.helpers import rows


@pytest.mark.parametrize(
    ("ours", "keywords", "verdict"),
    [
        ([], {}, "Not measured"),
        ([10, 25], {}, "Reproduced"),
        ([16], {}, "Falls short"),
        ([16], {"better": -1}, "Reproduced"),
        ([24], {"better": -1}, "Falls short"),
        ([16], {"no_effect": 0}, "Weaker"),
        ([2], {"no_effect": 0}, "No effect"),
    ],
)
def test_verdicts(ours, keywords, verdict):
    assert Claim("", 20, ours, **keywords).verdict == verdict


def test_fixed_masks_keep_the_pixels_that_speak_for_the_predicted_class():
    images = rows(40, 1, 2, 2).abs()
    splits = {"train": (images, torch.arange(40) % 2)}
    problem = Problem(lambda x: x.flatten(1)[:, [3, 1]], splits)
    tops = peers.fixed_masks(problem, images, 1).flatten(1).argmax(dim=1)
    assert torch.equal(tops, torch.where(images[:, 0, 1, 1] > images[:, 0, 0, 1], 3, 1))


class _OneWord(torch.nn.Module):
    """A classifier of ids that reads only the second word."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding.from_pretrained(rows(9, 2))

    def forward(self, ids):
        return self.embedding(ids)[:, 1]


@pytest.mark.parametrize("name", ["FI", "INFD"])
def test_per_input_methods_score_words_through_their_embeddings(name):
    ids = torch.randint(1, 9, (40, 3))
    problem = Problem(_OneWord(), {"train": (ids, torch.arange(40) % 2)})
    scores = peers.ENTRIES[name](problem, ids[:5], 1)
    assert scores.abs().argmax(dim=1).tolist() == [1] * 5


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_every_published_figure_has_a_row_that_can_be_run(setting):
    assert set(setting.published) <= set(setting.names)
    assert {name.partition(",")[0] for name in setting.peers} <= set(peers.ENTRIES)


def test_the_share_of_pixels_that_are_fixed_for_their_class():
    tops = torch.tensor([[1.0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 1, 1], [0, 0, 1, 1]])
    assert fixed_share(tops, torch.tensor([0, 0, 1, 1]), 2) == 7 / 8
