"""Scripts that measure every figure in the docs. Run them with ``python -m benchmarks.NAME``."""
