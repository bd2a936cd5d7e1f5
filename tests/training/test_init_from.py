"""A fit may start from an earlier explainer."""

import pytest
import torch
from torch import nn

from captum_amortized import AIM, FastAblation, FastSHAP, metrics
from tests.helpers import (
    linear,
    quick_fit,
    rows,
)


def trained(model, labels, x):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels.long(), label_smoothing=0.05).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("method", [FastAblation, AIM])
def test_after_retraining_a_third_of_the_queries_restores_the_quality(method, tmp_path):
    x, tested = rows(3000, 16), rows(600, 16, seed=1)
    rule = x[:, 0] * x[:, 1] + x[:, 2] + x[:, 3].abs() - x[:, 4] * x[:, 5].sign() - 0.8
    model = trained(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2)), rule > 0, x)

    def quality(explainer):
        return metrics.comprehensiveness(model, tested, explainer.attribute(tested)).mean()

    old = quick_fit(method(model), x, max_queries=9000, epochs=12)
    old.save_pretrained(tmp_path)
    old_quality = quality(old)
    trained(model, rule + 0.5 * x[:, 2] + 0.5 * x[:, 6] > 0, x)
    warm = quick_fit(method(model), x, max_queries=3000, epochs=12, init_from=tmp_path)
    cold = quick_fit(method(model), x, max_queries=3000, epochs=12)
    assert warm.report.queries <= 3000
    assert quality(warm) >= old_quality - 0.01
    assert quality(warm) > quality(cold) + 0.01


def test_init_from_starts_where_another_explainer_ended(table_explainer, tmp_path):
    table_explainer.save_pretrained(tmp_path)
    x = rows(20, seed=1)
    for start in (tmp_path, table_explainer):
        warm = quick_fit(FastSHAP(linear), rows(30) + 1, init_from=start, learning_rate=1e-9)
        assert torch.allclose(warm.attribute(x), table_explainer.attribute(x), atol=1e-4)
    with pytest.raises(ValueError, match="weights do not fit"):
        quick_fit(AIM(linear), rows(30), init_from=tmp_path)
    with pytest.raises(ValueError, match="init_from has shapes"):
        quick_fit(FastSHAP(lambda x: x), rows(30, 3), init_from=tmp_path)
