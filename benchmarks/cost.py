"""The time of ``explain`` on SST-2, in batches and for one text alone.

It does not depend on the weights, so the explainers get the shortest of fits.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import data
from benchmarks.measuring import record, seconds
from benchmarks.protocol import load_classifier, predict_plainly
from benchmarks.sst2 import OURS, sentences
from captum_amortized import AIM, FaithfulnessWarning, FastAblation, TextClassifier

WITHOUT_MODEL = {
    f"{method.__name__}, embeddings": partial(method, backbone="embeddings")
    for method in (AIM, FastAblation)
}
SHORTEST = "A warm, funny film."

_ROUNDS, _N_ALONE = 5, 40


@torch.inference_mode()
def _predict_alone(classifier: TextClassifier, text: str) -> None:
    classifier.model(**classifier.tokenizer(text, return_tensors="pt"))


def _ratio(explain: Callable, predict: Callable, inputs: list) -> float:
    """The median ratio of the two times, which take turns so that the machine's moods cancel."""
    ratios = (seconds(partial(explain, x)) / seconds(partial(predict, x)) for x in inputs)
    return round(statistics.median(ratios), 3)


def main() -> None:
    """Measure the rows asked for, and keep the others as they were."""
    methods = OURS | WITHOUT_MODEL
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=methods, default=list(methods))
    warnings.simplefilter("ignore", FaithfulnessWarning)
    classifier, texts = load_classifier(), sentences("test")
    alone = partial(_predict_alone, classifier)
    for name in parser.parse_args().rows:
        explainer = methods[name](classifier)
        explainer.fit(data.sst2("train"), max_queries=200, epochs=1, show_progress=False)
        explain = partial(explainer.explain, target=1 if name in WITHOUT_MODEL else None)
        explain(texts[:_N_ALONE])
        row = {
            "batched": _ratio(explain, partial(predict_plainly, classifier), [texts] * _ROUNDS),
            "alone": _ratio(explain, alone, texts[:_N_ALONE]),
            "shortest": _ratio(explain, alone, [SHORTEST] * _N_ALONE),
        }
        record("cost", name, row)


if __name__ == "__main__":
    main()
