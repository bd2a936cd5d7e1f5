"""Saved explainers."""
