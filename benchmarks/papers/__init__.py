"""Repeat the experiments of the papers behind the methods, on similar classifiers."""
