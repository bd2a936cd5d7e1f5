"""The choices of ``backbone``, including a module of the user's own."""

import pytest
import torch
from torch import nn

from captum_amortized import FastAblation, FastSHAP
from captum_amortized.networks.pooling import Pooling
from tests.helpers import Counting, linear, quick_fit, rows


@pytest.mark.quick
def test_a_users_backbone_is_copied_and_trained():
    backbone = nn.Sequential(nn.Linear(5, 40), nn.Unflatten(1, (5, 8)))
    before = backbone[0].weight.clone()
    explainer = FastSHAP(linear, backbone=backbone).fit(rows(400), epochs=20, show_progress=False)
    assert torch.equal(backbone[0].weight, before)
    assert explainer.report.post_hoc_accuracy > 0.85


@pytest.mark.parametrize(
    ("backbone", "message"),
    [(nn.Linear(5, 7), r"shaped \(2, 5, width\).*got \(2, 7\)"), (nn.Linear(4, 7), "cannot read")],
)
def test_a_backbone_of_the_wrong_shape_is_refused_early(backbone, message):
    model = Counting(linear)
    with pytest.raises(ValueError, match=message):
        quick_fit(FastSHAP(model, backbone=backbone), rows(1000), max_queries=None)
    assert model.examples < 60


@pytest.mark.parametrize("backbone", ["embeddings", "scratch", "module"])
def test_text_backbones(backbone, cue_model, cue_texts):
    if backbone == "module":  # Built here, under the seed. An unknown word's vector stays zero.
        backbone = nn.Embedding(40, 16, padding_idx=cue_model[1].unk_token_id)
    explainer = FastSHAP(cue_model[0], tokenizer=cue_model[1], backbone=backbone)
    explainer.fit(cue_texts, epochs=15, max_queries=3000, show_progress=False)
    assert explainer.explain(["the unseen plot was superb"])[0].top(1)[0][0] == "superb"


@pytest.mark.parametrize("size", range(116, 121))
def test_a_backbone_with_batch_normalisation_gets_no_lone_row(size):
    backbone = nn.Sequential(nn.Linear(5, 20), nn.BatchNorm1d(20), nn.Unflatten(1, (5, 4)))
    explainer = quick_fit(FastSHAP(linear, backbone=backbone), rows(size), max_queries=2000)
    assert explainer.attribute(rows(1)).isfinite().all()


def test_the_poolings_projection_is_its_vector_times_the_slopes():
    pooling, sums, slopes = Pooling(3), torch.rand(2, 5, 6), torch.randn(2, 35)
    pooling.empty.data.normal_()
    expected = torch.einsum("bmf,bf->bm", pooling(sums), slopes)
    assert torch.allclose(pooling.project(sums, slopes), expected, atol=1e-5)


def test_among_very_many_classes_the_explainer_reads_one_log_odds():
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Linear(8, 120))
    explainer = quick_fit(FastAblation(model, backbone=["0"]), rows(40), epochs=1)
    assert explainer.networks["explainer"].prediction.in_features == 1
    assert explainer.attribute(rows(2), target=7).isfinite().all()
