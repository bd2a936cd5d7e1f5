"""The per-input methods and the controls on text, with their scores kept on disk."""

import json
import time
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from captum.attr import FeatureAblation, InputXGradient, KernelShap, LayerIntegratedGradients, Lime
from tqdm.auto import tqdm

from benchmarks.data import CACHE
from benchmarks.partition import partition_scores
from benchmarks.protocol import faithfulness, spread_over_lengths, time_beside_p
from captum_amortized import Explanation, TextClassifier, compare

#: Entries of ``compare``, whose defaults are 200 samples and 50 steps.
PEERS = {
    "Random": "random",
    "InputXGradient": InputXGradient,
    "LayerIntegratedGradients": LayerIntegratedGradients,
    "FeatureAblation": FeatureAblation,
    "KernelShap": KernelShap,
    "Lime": Lime,
    "Beam search": "beam search",
}
SHAP = "shap"

_QUICK = ("Random", "InputXGradient")


def measure_peer(
    name: str, classifier: TextClassifier, texts: list[Any], n_timed: int, **keywords: Any
) -> dict[str, Any]:
    """A peer's time on a few texts of all lengths, and its quality on them all."""
    timed = texts if name in _QUICK else spread_over_lengths(texts, n_timed)
    row = time_beside_p(classifier, texts, lambda: _explain(name, classifier, timed, 0)[1])
    explanations = cached_explanations(name, classifier, texts)
    return row | faithfulness(classifier, texts, explanations, **keywords)


def cached_explanations(name: str, classifier: TextClassifier, texts: list[Any]) -> list:
    """A peer's explanations, computed once per text, so that a stopped run resumes."""
    model = Path(classifier.model.name_or_path).name
    path = CACHE / f"{model}-{classifier.max_length}-{name}.jsonl"
    path.parent.mkdir(exist_ok=True)
    stored = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    known = {found.text: found for found in map(Explanation.from_dict, stored)}
    for text in tqdm([text for text in texts if text not in known], desc=name):
        [known[text]], _ = _explain(name, classifier, [text], zlib.crc32("".join(text).encode()))
        with path.open("a") as file:
            file.write(json.dumps(known[text].to_dict()) + "\n")
    return [known[text] for text in texts]


def _explain(
    name: str, classifier: TextClassifier, texts: list[Any], seed: int
) -> tuple[list[Explanation], float]:
    """A peer's explanations, and its seconds for each."""
    entry = PEERS.get(name, "random")
    found = compare(classifier, texts, {name: entry}, metrics=(), seeds=[seed], show_progress=False)
    if name != SHAP:
        return found.explanations(name), found.cost(name)["seconds"]
    blanks = found.explanations(name)
    partition_scores(classifier, "Its code is compiled in a first call", 0)
    started = time.perf_counter()
    explained = [replace(x, scores=partition_scores(classifier, x.text, x.target)) for x in blanks]
    return explained, (time.perf_counter() - started) / len(texts)
