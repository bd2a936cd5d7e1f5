"""Checks that need an explainer and a corpus."""

from captum_amortized.diagnostics.stability import Stability, stability

__all__ = ["Stability", "stability"]
