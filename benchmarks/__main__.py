"""The entry point of ``python -m benchmarks``."""

from benchmarks.command import main

main()
