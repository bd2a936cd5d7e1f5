"""The help must not wait for torch, so its options repeat a few of the library's constants."""

import subprocess
import sys
from typing import get_args

import pytest

import captum_amortized
from captum_amortized.cli.commands import main
from captum_amortized.explaining.explain import Readout
from captum_amortized.persistence.saved import is_built_in
from captum_amortized.text.encoding import GRANULARITIES
from captum_amortized.training.plan import FEWEST_QUERIES

pytestmark = pytest.mark.quick

SCRIPT = """
import runpy, sys

for arguments, code in [
    (["--help"], 0),
    (["--version"], 0),
    *(([name, "--help"], 0) for name in ("demo", "fit", "explain", "compare")),
    (["fit", "--no-such-option"], 2),
    (["fit", "absent.csv", "--model", "a", "--output", "b"], 3),
]:
    sys.argv[1:] = arguments
    try:
        runpy.run_module("captum_amortized", run_name="__main__")
    except SystemExit as error:
        assert error.code == code, arguments
print({"torch", "transformers", "captum", "numpy", "pandas"} & set(sys.modules))
"""


def option(command, name):
    return next(x.type for x in main.commands[command].params if x.name == name)


def test_help_and_usage_errors_import_no_large_library():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout.count("Usage:") == 5
    assert result.stdout.splitlines()[-1] == "set()", result.stderr


def test_the_options_match_the_library():
    exports = (getattr(captum_amortized, name) for name in captum_amortized.__all__)
    methods = {x.__name__ for x in exports if isinstance(x, type) and is_built_in(x)}
    assert set(option("fit", "method").choices) == methods
    assert set(option("explain", "readout").choices) == set(get_args(Readout))
    assert set(option("fit", "granularity").choices) == {*GRANULARITIES, "document"}
    assert option("fit", "max_queries").min == option("demo", "max_queries").min == FEWEST_QUERIES
