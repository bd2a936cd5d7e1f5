"""Captum's per-input methods and the controls on text, with their scores kept on disk."""

import json
import zlib

from captum.attr import FeatureAblation, InputXGradient, KernelShap, LayerIntegratedGradients, Lime
from tqdm.auto import tqdm

from benchmarks.data import CACHE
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


def cached_explanations(name: str, classifier: TextClassifier, texts: list[str]) -> list:
    """A peer's explanations, computed once per text, so that a stopped run resumes."""
    path = CACHE / f"{classifier.model.name_or_path.replace('/', '--')}-{name}.jsonl"
    path.parent.mkdir(exist_ok=True)
    stored = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    known = {values["text"]: Explanation.from_dict(values) for values in stored}
    for text in tqdm([text for text in texts if text not in known], desc=name):
        seeds = [zlib.crc32(text.encode())]
        found = compare(
            classifier, [text], [PEERS[name]], metrics=(), seeds=seeds, show_progress=False
        )
        [known[text]] = found.explanations(name)
        with path.open("a") as file:
            file.write(json.dumps(known[text].to_dict()) + "\n")
    return [known[text] for text in texts]
