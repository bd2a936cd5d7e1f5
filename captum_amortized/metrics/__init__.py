"""Metrics for the attributions of any Captum method. Each has ``higher_is_better``."""

from captum_amortized.metrics.agreement import (
    auprc,
    iou_f1,
    jensen_shannon,
    token_f1,
    top_k_overlap,
    total_variation,
)
from captum_amortized.metrics.faithfulness import (
    aopc_comprehensiveness,
    aopc_sufficiency,
    comprehensiveness,
    deletion_curve,
    insertion_curve,
    lds,
    negative_delta_log_odds,
    positive_delta_log_odds,
    post_hoc_accuracy,
    sufficiency,
    unselected_accuracy,
)
from captum_amortized.metrics.sensitivity import (
    adversarial_sensitivity,
    word_removal,
    word_substitution,
)

__all__ = [
    "adversarial_sensitivity",
    "aopc_comprehensiveness",
    "aopc_sufficiency",
    "auprc",
    "comprehensiveness",
    "deletion_curve",
    "insertion_curve",
    "iou_f1",
    "jensen_shannon",
    "lds",
    "negative_delta_log_odds",
    "positive_delta_log_odds",
    "post_hoc_accuracy",
    "sufficiency",
    "token_f1",
    "top_k_overlap",
    "total_variation",
    "unselected_accuracy",
    "word_removal",
    "word_substitution",
]
