"""Measure how stable SEAT, vanilla attention and adversarial training are under perturbation."""

from functools import cache, partial
from statistics import fmean
from typing import Any

from sklearn.metrics import f1_score
from transformers import AutoModel, AutoTokenizer

from benchmarks import data
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_rows, read_runs
from benchmarks.tables import mean, table
from captum_amortized import SEAT, VanillaAttention
from captum_amortized.diagnostics import stability

BERT = "google/bert_uncased_L-2_H-128_A-2"
#: Each setting's data set and title.
SETTINGS = {
    "sst2": ("sst2", "SST-2"),
    "emotion": ("tweeteval_emotion", "Emotion"),
    "hate": ("tweeteval_hate", "Hate"),
    "rotten_tomatoes": ("rotten_tomatoes", "Rotten Tomatoes"),
    "sst2_bert": ("sst2", "SST-2, BERT"),
}
ADVERSARIAL = ["Word-AT", "Word-iAT", "Attention-RP", "Attention-AT", "Attention-iAT"]
_EQUATION_6 = {"consistency": 0, "sharpening": 1, "supervision": 0}
ABLATIONS = {
    "SEAT, the paper's objective": _EQUATION_6 | {"divergence": "cross_entropy", "fresh": True},
    "SEAT, from the vanilla weights": _EQUATION_6 | {"attention_only": True},
    "SEAT, no consistency": {"consistency": 0},
    "SEAT, no sharpening": {"sharpening": 1},
    "SEAT, no supervision": {"supervision": 0},
    "SEAT, no stability": {"stability": 0},
    "SEAT, no overlap": {"overlap": 0},
}
ROWS = ["Vanilla", *ADVERSARIAL, "SEAT"]
#: The only setting in which the ablations and a second seed are measured.
ABLATED = "sst2"
#: Its rows that the table of claims needs, which have several seeds.
HEADLINE = ("Vanilla", "Word-AT", "SEAT", "SEAT, the paper's objective")

_CHANGES = {
    "substitution_jsd": "Attention change, word swap ↓",
    "substitution_tvd": "Prediction change, word swap ↓",
    "noise_jsd": "Attention change, noise ↓",
    "noise_tvd": "Prediction change, noise ↓",
}


@cache
def _encoder(setting: str) -> dict[str, Any]:
    if not setting.endswith("bert"):
        return {"vectors": data.glove(), "width": 64}
    encoder, tokenizer = AutoModel.from_pretrained(BERT), AutoTokenizer.from_pretrained(BERT)
    return {"backbone": encoder, "tokenizer": tokenizer, "finetune": True}


def _fit(explainer: Any, setting: str, seed: int) -> Any:
    training, validation = (data.table(SETTINGS[setting][0], x) for x in ("train", "validation"))
    return explainer.fit(
        training["text"],
        labels=training["label"],
        # The benchmark does not use the fit's report, so a few validation texts are enough.
        validation=validation["text"][:50],
        validation_labels=validation["label"][:50],
        epochs=3
        if setting.endswith("bert") or (isinstance(explainer, SEAT) and not explainer.fresh)
        else 42_000 // len(training),
        batch_size=32 if setting.endswith("bert") else 64,
        learning_rate=None if setting.endswith("bert") else 6e-3,
        seed=seed,
        show_progress=False,
    )


@cache
def vanilla(setting: str, seed: int) -> Any:
    """Train the vanilla classifier, which SEAT starts from and every row is compared with."""
    return _fit(VanillaAttention(None, **_encoder(setting)), setting, seed)


def fitted(name: str, setting: str, seed: int) -> Any:
    """Return the trained classifier for the row ``name``."""
    if name == "Vanilla":
        return vanilla(setting, seed)
    if name in ADVERSARIAL:
        explainer = VanillaAttention(None, adversarial=name.lower(), **_encoder(setting))
    else:
        explainer = SEAT(vanilla(setting, seed), **ABLATIONS.get(name, {}))
    return _fit(explainer, setting, seed)


def measure(setting: str, run: Run) -> dict[str, float]:
    """Return one row's metrics, averaged over a whole split."""
    name, seed, split = run
    frame = data.table(SETTINGS[setting][0], split)
    frame = frame[frame["text"].str.strip() != ""]
    texts, explainer = list(frame["text"]), fitted(name, setting, seed)
    against = partial(stability, explainer, texts)
    found = {kind: against(kind) for kind in ("substitution", "noise")}
    if setting == ABLATED and name in ("Vanilla", "SEAT") and (seed, split) == (0, "test"):
        found["seed"] = against(fitted(name, setting, 1))
    row = {f"{kind}_{x}": getattr(y, x).mean() for kind, y in found.items() for x in y._fields}
    row |= {
        "overlap": against(vanilla(setting, seed)).overlap.mean(),
        "f1": f1_score(frame["label"], explainer.predict(texts), average="macro"),
        "comprehensiveness": explainer.evaluate(texts).comprehensiveness,
        "seconds": explainer.report.seconds,
    }
    return {key: float(f"{value:.4g}") for key, value in row.items()}


BENCHMARKS = {
    f"stability/{name}": Benchmark(
        [*ROWS, *ABLATIONS] if name == ABLATED else ROWS,
        partial(measure, name),
        HEADLINE if name == ABLATED else (),
        BOTH_SPLITS,
    )
    for name in SETTINGS
}


def mean_rows(setting: str) -> dict[str, dict[str, float]]:
    """Return each row's means over its seeds."""
    return {
        name: {key: fmean(run[key] for run in runs if key in run) for key in runs[0]}
        for name, runs in read_runs(f"stability/{setting}").items()
    }


def _setting_table(setting: str) -> str:
    changes = {title: mean(key, ".1f", 1000) for key, title in _CHANGES.items()}
    columns = {
        "Overlap with vanilla ↑": "{overlap:.2f}",
        "F1 ↑": mean("f1", ".1f", 100),
        "Comprehensiveness ↑": "{comprehensiveness:.3f}",
    }
    return table("Method", mean_rows(setting), changes, columns)


def _seat_table() -> str:
    targets = dict.fromkeys(_CHANGES.values(), "≤ 0.5") | {
        "Overlap with vanilla ↑": "≥ 0.8",
        "Difference in F1 ↑": "≥ -1",
        "Difference in comprehensiveness ↑": "≥ 0",
    }
    lines = {"*Our target*": targets}
    for setting, (_, title) in SETTINGS.items():
        ours, theirs = map(mean_rows(setting).get, ("SEAT", "Vanilla"))
        cells = [
            *(f"{ours[key] / theirs[key]:.2f}" for key in _CHANGES),
            f"{ours['overlap']:.2f}",
            f"{100 * (ours['f1'] - theirs['f1']):+.1f}",
            f"{ours['comprehensiveness'] - theirs['comprehensiveness']:+.3f}",
        ]
        lines[title] = dict(zip(targets, cells, strict=True))
    return table("Data", lines)


def _seeds_table() -> str:
    rows = {name: x for name, x in read_rows(f"stability/{ABLATED}").items() if "seed_jsd" in x}
    columns = {
        "Attention change ↓": mean("seed_jsd", ".1f", 1000),
        "Prediction change ↓": mean("seed_tvd", ".1f", 1000),
        "Overlap of the top words ↑": "{seed_overlap:.2f}",
    }
    return table("Method", rows, columns)


TABLES = {f"stability-{name}": partial(_setting_table, name) for name in SETTINGS}
TABLES |= {"seat": _seat_table, "stability-seeds": _seeds_table}
