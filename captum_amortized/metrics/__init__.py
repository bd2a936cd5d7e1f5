"""Metrics for the attributions of any Captum method."""

from captum_amortized.metrics.faithfulness import comprehensiveness, post_hoc_accuracy, sufficiency
from captum_amortized.metrics.plausibility import auprc, iou_f1, token_f1
from captum_amortized.metrics.stability import jensen_shannon, top_k_overlap, total_variation

__all__ = [
    "auprc",
    "comprehensiveness",
    "iou_f1",
    "jensen_shannon",
    "post_hoc_accuracy",
    "sufficiency",
    "token_f1",
    "top_k_overlap",
    "total_variation",
]
