"""FastSHAP against exact Shapley values, for nonlinear models of 12 columns."""

import math

import torch
from torch import Tensor, nn

from benchmarks.measuring import machine, write_results
from captum_amortized import FastSHAP

N_FEATURES = 12
N_TRAINING, N_TESTED = 2000, 200


def formula(x: Tensor) -> Tensor:
    """Products of two and of three columns, a maximum, saturation and one unused column."""
    a, b, c, d, e, f, g, h, i, j, k, _ = x.unbind(dim=1)
    return (
        a * b
        + 2 * (c + d).tanh()
        + torch.maximum(e, f)
        + g * h.tanh() * i.tanh()
        + j.sin()
        - k**2 / 2
    )


def trained_network(x: Tensor) -> nn.Module:
    """A ReLU network with one logit, trained to tell the sign of the formula."""
    net = nn.Sequential(
        nn.Linear(N_FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    labels = (formula(x) > 0).float()[:, None]
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(30):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(net(x[rows]), labels[rows]).backward()
            optimizer.step()
    return net


@torch.no_grad()
def exact_shapley(model: nn.Module, x: Tensor) -> Tensor:
    """From the values of all 4,096 coalitions, with absent columns set to zero."""
    members = (torch.arange(2**N_FEATURES)[:, None] >> torch.arange(N_FEATURES)) & 1
    sizes = members.sum(dim=1, keepdim=True)
    by_size = [1 / (N_FEATURES * math.comb(N_FEATURES - 1, size)) for size in range(N_FEATURES)]
    weights = torch.tensor(by_size)[sizes - members] * (2 * members - 1)
    return torch.stack([model(row * members).flatten() @ weights for row in x])


def main() -> None:
    """Fit with default settings, and compare on new rows."""
    torch.manual_seed(0)
    training, tested = torch.randn(N_TRAINING, N_FEATURES), torch.randn(N_TESTED, N_FEATURES)
    models = {"ReLU network": (trained_network(training), None), "Formula": (formula, "regression")}
    results = {"machine": machine()}
    for name, (model, output) in models.items():
        explainer = FastSHAP(model, output=output).fit(training)
        found, exact = explainer.attribute(tested, target=0), exact_shapley(model, tested)
        results[name] = {
            "correlation": round(
                float(torch.stack([found.flatten(), exact.flatten()]).corrcoef()[0, 1]), 4
            ),
            "relative_error": round(float((found - exact).norm() / exact.norm()), 4),
            "queries": explainer.report.queries,
            "seconds": round(explainer.report.seconds),
        }
        print(name, results[name])
    write_results("shapley", results)


if __name__ == "__main__":
    main()
