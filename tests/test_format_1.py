import json
import zipfile

import pytest

from captum_amortized import AmortizedAttribution
from tests.specimens import ARCHIVE, SPECIMENS, scores_of


@pytest.mark.parametrize("name", SPECIMENS)
def test_a_save_of_format_1_gives_the_scores_that_it_gave(name, tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path, [x for x in archive.namelist() if x.startswith(f"{name}/")])
    folder, (_, model, inputs) = tmp_path / name, SPECIMENS[name]
    assert json.loads((folder / "explainer.json").read_text())["format_version"] == 1
    expected = json.loads((folder / "scores.json").read_text())
    spread = max(expected) - min(expected)
    assert spread > 0
    explainer = AmortizedAttribution.from_pretrained(folder, **model())
    assert scores_of(explainer, inputs) == pytest.approx(expected, abs=spread / 100)
