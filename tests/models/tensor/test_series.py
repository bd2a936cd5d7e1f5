import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from captum_amortized import L2X, Distilled, FastAblation, FastSHAP
from captum_amortized.models.tensor.spec import reads_channels_first
from tests.helpers import correlation, quick_fit, rows


def sum_of_channel_1():
    model = nn.Sequential(nn.Conv1d(3, 1, 1, bias=False), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    model[0].weight.data = torch.tensor([[[0.0], [8.0], [0.0]]])
    return model


@pytest.mark.parametrize("backbone", [None, "0"])
def test_a_conv1d_model_reads_channels_of_steps(backbone, tmp_path):
    model, series = sum_of_channel_1(), rows(200, 3, 8)
    explainer = FastSHAP(model, backbone=backbone, output="regression")
    quick_fit(explainer, series, max_queries=8000, epochs=12)
    [found] = explainer.explain(series[:1])
    assert found.features[10] == "step 2, channel 1"
    heat = torch.tensor(found.heat_map)
    assert heat.shape == (3, 8)
    assert correlation(heat, series[0] * torch.tensor([[0], [1], [0]])) > 0.9
    explainer.save_pretrained(tmp_path)
    assert FastSHAP.from_pretrained(tmp_path, model).explain(series[:1]) == [found]


def test_lengths_cut_the_steps_of_channels_first_series():
    model, lengths = sum_of_channel_1(), torch.arange(40) % 4 + 5
    series = rows(40, 3, 8) * (torch.arange(8) < lengths[:, None, None])
    explainer = quick_fit(L2X(lambda x, _: model(x)), series, additional_forward_args=lengths)
    found = explainer.explain(series[:2], additional_forward_args=lengths[:2])
    assert [torch.tensor(x.heat_map).shape for x in found] == [(3, 5), (3, 6)]
    assert found[0].features[4:6] == ("step 4, channel 0", "step 0, channel 1")


@pytest.mark.parametrize(
    ("layers", "shape", "expected"),
    [
        ([nn.BatchNorm1d(3), nn.Conv1d(3, 200, 1), nn.Conv1d(200, 2, 1)], (3, 200), True),
        ([nn.Conv1d(64, 2, 1)], (64, 10), True),
        ([nn.Conv1d(3, 200, 1), nn.Conv1d(200, 2, 1)], (200, 3), False),
        ([nn.Linear(3, 64), nn.Conv1d(64, 2, 1)], (64, 3), False),
        ([nn.LSTM(20, 4)], (4, 20), False),
    ],
)
def test_the_first_layer_that_fits_tells_the_channels(layers, shape, expected):
    assert reads_channels_first(layers, shape) is expected


@pytest.mark.parametrize("convert", [torch.jit.trace, torch.export.export])
def test_a_traced_or_exported_conv1d_model_reads_channels_of_steps(convert):
    series = rows(40, 3, 8)
    explainer = quick_fit(FastAblation(convert(sum_of_channel_1(), (series,))), series, epochs=1)
    assert explainer.explain(series[:1])[0].features[10] == "step 2, channel 1"


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.lstm = nn.Embedding(9, 3), nn.LSTM(3, 2, batch_first=True)

    def forward(self, x, lengths=None):
        if lengths is None:
            x, lengths = self.embed(x), (x != 0).sum(dim=1).clamp(min=1)
        return 5 * self.lstm(pack_padded_sequence(x, lengths, batch_first=True))[1][0][0]


LENGTHS = torch.arange(6, 2, -1).repeat_interleave(10)
INSIDE = torch.arange(6) < LENGTHS[:, None]


@pytest.mark.parametrize(
    ("method", "backbone"), [(FastAblation, None), (FastAblation, "lstm"), (Distilled, None)]
)
def test_a_model_that_packs_sorted_rows_runs_in_any_order(method, backbone):
    model, series = Packed(), rows(40, 6, 3) * INSIDE[..., None]
    explainer = method(model, backbone=backbone)
    quick_fit(explainer, series, additional_forward_args=LENGTHS, max_queries=2000)
    in_order = explainer.explain(series, additional_forward_args=LENGTHS)
    order = torch.tensor([35, 0, 22, 11])
    found = explainer.explain(series[order], additional_forward_args=LENGTHS[order])
    expected = model(series, LENGTHS).softmax(dim=1)[order]
    torch.testing.assert_close(torch.tensor([x.probabilities for x in found]), expected)
    for one, row in zip(found, order, strict=True):
        assert one.scores == pytest.approx(in_order[row].scores, abs=1e-4)


def test_a_model_that_counts_the_lengths_itself_runs():
    model, ids = Packed(), (torch.arange(240).view(40, 6) % 8 + 1) * INSIDE
    found = quick_fit(FastAblation(model), ids, baselines=0).explain(ids.flip(0))
    expected = model(ids).softmax(dim=1).flip(0)
    torch.testing.assert_close(torch.tensor([x.probabilities for x in found]), expected)
