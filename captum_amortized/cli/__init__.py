"""The ``captum-amortized`` command."""
