"""The papers' tables, on black boxes like theirs: ``python -m benchmarks.papers``."""
