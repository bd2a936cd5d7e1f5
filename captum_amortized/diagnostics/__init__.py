"""Comparisons, summaries and checks that need many inputs or further training."""

from captum_amortized.diagnostics.comparison import Comparison
from captum_amortized.diagnostics.feature_votes import summarize
from captum_amortized.diagnostics.run_comparison import compare
from captum_amortized.diagnostics.sanity import (
    Stability,
    data_randomization,
    model_randomization,
    stability,
)
from captum_amortized.diagnostics.selections import (
    approximator_accuracy,
    brevity,
    class_specificity,
    eval_x,
    mask_probe,
    neighbour_iou,
    purity,
    unselected_approximator_accuracy,
)
from captum_amortized.diagnostics.summary import Summary

__all__ = [
    "Comparison",
    "Stability",
    "Summary",
    "approximator_accuracy",
    "brevity",
    "class_specificity",
    "compare",
    "data_randomization",
    "eval_x",
    "mask_probe",
    "model_randomization",
    "neighbour_iou",
    "purity",
    "stability",
    "summarize",
    "unselected_approximator_accuracy",
]
