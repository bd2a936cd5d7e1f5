"""Saved explainers and checkpoints of each format version, for each method and kind of input.

``python -m tests.compatibility.specimens`` adds those that are missing to the newest format. It
never changes one.
"""

import json
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import captum_amortized
from captum_amortized import A2R, SEAT, AmortizedAttribution, FastAblation
from captum_amortized.persistence.migrate import FORMAT_VERSION
from tests.compatibility import format_2
from tests.compatibility.checkpoints import INTERRUPTED, interrupt_fit
from tests.compatibility.models import (
    FRAME,
    LABELS,
    TEXTS,
    Regressor,
    Specimen,
    bert,
    given,
    linear,
    short_fit,
    vit,
    waves,
)

_ARCHIVES = {x: Path(__file__).with_name(f"format_{x}.zip") for x in (1, 2)}
_METHODS = {
    value.__name__: Specimen(value, bert, TEXTS)
    for value in map(partial(getattr, captum_amortized), captum_amortized.__all__)
    if isinstance(value, type) and AmortizedAttribution in value.__mro__[1:]
}
_FIELDS = (
    *("features", "scores", "confidence", "target", "label", "predicted_label", "probabilities"),
    *("value", "values", "offsets", "segments", "focus", "answer", "token_scores"),
)
_OWN = {"labels": LABELS, "max_queries": None}


def _names_in(path):
    return {x.name for x in zipfile.Path(path).iterdir()} if path.exists() else set()


_IN_FORMAT_1 = _names_in(_ARCHIVES[1])
#: For each format version, its specimens by name.
SPECIMENS = {
    1: {
        **{name: x for name, x in _METHODS.items() if name in _IN_FORMAT_1},
        "own-A2R": Specimen(partial(A2R, width=4), given(None), TEXTS, _OWN),
        "own-SEAT": Specimen(partial(SEAT, width=4), given(None), TEXTS, _OWN),
        "tensor": Specimen(FastAblation, given(linear), waves(40, 5)),
        "series": Specimen(FastAblation, given(lambda x: x.mean(dim=1)), waves(40, 4, 20)),
        "pixels": Specimen(FastAblation, given(lambda x: x.mean(dim=(2, 3))), waves(40, 2, 4, 4)),
        "frame": Specimen(FastAblation, given(Regressor()), FRAME),
        "image": Specimen(FastAblation, vit, waves(40, 3, 8, 8)),
    },
    2: {name: x for name, x in _METHODS.items() if name not in _IN_FORMAT_1} | format_2.SPECIMENS,
}


def extract(name, folder, version=1):
    """Unpack a specimen into ``folder``, and return its path and its record.

    In format 1 that is a list of scores. In format 2 it is a save's ``record_of``, or the inputs
    whose answers a checkpoint holds.
    """
    with zipfile.ZipFile(_ARCHIVES[version]) as archive:
        archive.extractall(folder, [x for x in archive.namelist() if x.startswith(f"{name}/")])
    record = folder / name / ("scores.json" if version == 1 else "record.json")
    return folder / name, json.loads(record.read_text())


def record_of(explainer, inputs):
    """For each of the main fields, its JSON values in the first three inputs' explanations."""
    found = explainer.explain(inputs[:3])
    return json.loads(json.dumps({name: [getattr(x, name) for x in found] for name in _FIELDS}))


def _save_explainer(name, folder):
    method, model, inputs, options = SPECIMENS[2][name]
    arguments = model()
    explainer = short_fit(method(**arguments), inputs, **{"epochs": 1} | (options or {}))
    # Large weights are cut to two values, which compress well. A classifier that was trained
    # without a model keeps its weights, since loading checks them against its saved outputs.
    if arguments["forward_func"] is not None:
        for weights in explainer.networks.state_dict().values():
            if weights.is_floating_point() and weights.numel() > 1000:
                weights.copy_(weights.sign() * weights.abs().mean())
    explainer.save_pretrained(folder)
    return record_of(explainer, inputs)


def _add(path, name, write):
    with tempfile.TemporaryDirectory() as folder:
        record = write(name, folder)
        with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
            for file in sorted(Path(folder).iterdir()):
                archive.write(file, f"{name}/{file.name}")
            archive.writestr(f"{name}/record.json", json.dumps(record))


def main():
    if FORMAT_VERSION not in _ARCHIVES:
        raise SystemExit(f"Format {FORMAT_VERSION} gets its archive when it is released.")
    path = _ARCHIVES[FORMAT_VERSION]
    for names, write in ((SPECIMENS[2], _save_explainer), (INTERRUPTED, interrupt_fit)):
        for name in sorted(names.keys() - _names_in(path)):
            _add(path, name, write)


if __name__ == "__main__":
    main()
