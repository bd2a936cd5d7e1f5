"""Metrics for the attributions of any Captum method, with one value per example."""

from captum_amortized.metrics.faithfulness import comprehensiveness, post_hoc_accuracy, sufficiency

__all__ = ["comprehensiveness", "post_hoc_accuracy", "sufficiency"]
