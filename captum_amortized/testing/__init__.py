"""The contract that every explainer keeps, as checks that run on any method."""

from captum_amortized.testing.checks import check_explainer

__all__ = ["check_explainer"]
