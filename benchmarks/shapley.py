"""Compare FastSHAP and KernelShap with exact Shapley values, for nonlinear models of 12 columns."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from captum.attr import KernelShap
from torch import Tensor, nn

from benchmarks import data
from benchmarks.results import Benchmark, Run, read_rows
from benchmarks.tables import measured_with, table
from captum_amortized import FastSHAP

N_FEATURES = 12
N_TRAINING, N_TESTED = 60_000, 100
SAMPLES = (200, 800, 3200)
MODELS = ("ReLU network", "Formula", "Adult")
FITS = {
    "default fit": {},
    "long fit": {"max_queries": 5_000_000, "epochs": 30, "batch_size": 256, "learning_rate": 8e-3},
}


def formula(x: Tensor) -> Tensor:
    """Compute a function with products, a maximum, saturating terms and one unused column."""
    a, b, c, d, e, f, g, h, i, j, k, _ = x.unbind(dim=1)
    return (
        a * b
        + 2 * (c + d).tanh()
        + torch.maximum(e, f)
        + g * h.tanh() * i.tanh()
        + j.sin()
        - k**2 / 2
    )


def trained_network(x: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    """Train a ReLU network with one logit."""
    net = nn.Sequential(
        nn.Linear(N_FEATURES, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    labels = labels.float()[:, None]
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(net(x[rows]), labels[rows]).backward()
            optimizer.step()
    return net


@torch.no_grad()
def exact_shapley(value: Callable[[Tensor], Tensor], n: int) -> Tensor:
    """Compute Shapley values from the ``value`` of all ``(2**n, n)`` masks of kept features."""
    members = (torch.arange(2**n)[:, None] >> torch.arange(n)) & 1
    by_size = torch.tensor([1 / (n * math.comb(n - 1, size)) for size in range(n)])
    weights = by_size[members.sum(dim=1, keepdim=True) - members] * (2 * members - 1)
    return value(members.bool()).flatten() @ weights


def adult(split: str) -> tuple[Tensor, Tensor]:
    """Return 12 standardised columns of Adult (Becker and Kohavi, 1996), and the labels."""
    frames = {name: data.table("adult", name) for name in ("train", "test")}
    whole = pd.concat(frames).drop(columns=["fnlwgt", "education", "label"])
    codes = whole.apply(lambda x: x if x.dtype.kind in "iuf" else x.astype("category").cat.codes)
    scaled = (codes.loc[split] - codes.loc["train"].mean()) / codes.loc["train"].std()
    return torch.tensor(scaled.to_numpy("float32")), torch.tensor(frames[split]["label"].to_numpy())


def kernel_shap(model: Any, x: Tensor, n_samples: int) -> Tensor:
    """Return Captum's KernelShap estimates, with absent columns set to zero."""
    explainer = KernelShap(lambda rows: model(rows).flatten())
    options = {"n_samples": n_samples, "perturbations_per_eval": n_samples}
    return torch.cat([explainer.attribute(row[None], **options) for row in x])


def samples_to_match(error: float, errors: list[float]) -> int:
    """Estimate the samples that KernelShap needs to reach ``error``, from a log-log fit."""
    slope, offset = np.polyfit(np.log(errors), np.log(SAMPLES), 1)
    return int(round(math.exp(offset + slope * math.log(error)), -1))


def relative_error(found: Tensor, exact: Tensor) -> float:
    """Return the norm of the difference, divided by the norm of the exact values."""
    return round(float((found - exact).norm() / exact.norm()), 4)


@cache
def problem(name: str) -> tuple[Any, Tensor, Tensor, Tensor, list[float]]:
    """Return a model, its training and test rows, the exact values, and KernelShap's errors."""
    torch.manual_seed(0)
    model, training, tested = formula, *(torch.randn(n, N_FEATURES) for n in (N_TRAINING, N_TESTED))
    if name == "ReLU network":
        model = trained_network(training[:2000], formula(training[:2000]) > 0, 30)
    elif name == "Adult":
        (training, labels), tested = adult("train"), adult("test")[0][:N_TESTED]
        model = trained_network(training, labels, 5)
    exact = torch.stack(
        [exact_shapley(lambda keep, x=x: model(x * keep), N_FEATURES) for x in tested]
    )
    errors = [relative_error(kernel_shap(model, tested, n), exact) for n in SAMPLES]
    return model, training, tested, exact, errors


def measure(run: Run) -> dict[str, Any]:
    """Fit FastSHAP, and measure its error on new rows."""
    name, fit = run.row.split(", ")
    model, training, tested, exact, errors = problem(name)
    explainer = FastSHAP(model, output="regression" if model is formula else None)
    error = relative_error(explainer.fit(training, **FITS[fit]).attribute(tested, target=0), exact)
    return {
        "relative_error": error,
        "kernel_shap_errors": errors,
        "samples": samples_to_match(error, errors),
        "queries": explainer.report.queries,
    }


def _table() -> str:
    def errors(row: dict) -> str:
        return ", ".join(f"{error:.3f}" for error in row["kernel_shap_errors"])

    columns = {
        "FastSHAP error ↓": "{relative_error:.3f}",
        "KernelShap error with 200, 800 and 3,200 samples": errors,
        "KernelShap samples to match FastSHAP ↑": "{samples:,}",
        "Queries": "{queries:,}",
    }
    return table("Model", read_rows("shapley"), columns) + measured_with("shapley")


BENCHMARKS = {"shapley": Benchmark([f"{name}, {fit}" for name in MODELS for fit in FITS], measure)}
TABLES = {"shapley": _table}
