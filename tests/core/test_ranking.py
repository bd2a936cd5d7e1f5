import torch

from captum_amortized.core.features import top_features


def test_a_fractional_count_is_rounded_up():
    scores, valid = torch.tensor([[1.0, 3.0, 2.0]] * 3), torch.ones(3, 3, dtype=torch.bool)
    marked = top_features(scores, valid, torch.tensor([0, 0.25, 1.25]))
    assert marked.int().tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 1]]
