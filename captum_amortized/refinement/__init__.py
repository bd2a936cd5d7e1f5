"""Spending real queries of the model to improve on amortized scores."""
