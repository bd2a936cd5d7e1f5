"""The code that measures every figure in the docs. ``python -m benchmarks --help`` shows its use.

Each module that ``command.py`` lists has two dicts. ``BENCHMARKS`` holds a ``results.Benchmark``
under each name that the command accepts. ``TABLES`` holds a function that builds each table, under
the name that marks its place in the docs.

A *row* is one method's results in a benchmark. A *peer* is a method that this package's explainers
are compared with: a per-input method such as Lime, or a control such as a random ranking. *P* is
the time of one plain prediction. An *entry* is anything that ``compare`` accepts as a method.
"""
