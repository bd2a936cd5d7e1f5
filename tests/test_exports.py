"""The top-level package imports its exports on first use."""

import subprocess
import sys

import pytest

import captum_amortized

pytestmark = pytest.mark.quick

SCRIPT = """
import sys
import captum_amortized

assert "torch" not in sys.modules and "FastSHAP" in dir(captum_amortized)
captum_amortized.demo.reviews, captum_amortized.sampling.uniform_masks
from captum_amortized import AmortizedAttribution
from tests.helpers import linear

print(type(AmortizedAttribution.from_pretrained(sys.argv[1], linear)).__name__)
captum_amortized.metrics.auprc, captum_amortized.diagnostics.compare
captum_amortized.training.Recipe, captum_amortized.networks.Scorer
"""


def test_a_new_process_finds_submodules_and_the_class_of_a_save(table_explainer, tmp_path):
    table_explainer.save_pretrained(tmp_path)
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "FastSHAP\n"), result.stderr


def test_every_export_can_be_imported():
    assert {"FastAblation", "TextClassifier", "metrics"} < set(captum_amortized.__all__)
    for name in captum_amortized.__all__:
        assert getattr(captum_amortized, name).__name__.rpartition(".")[2] == name


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="FastShap"):
        _ = captum_amortized.FastShap
