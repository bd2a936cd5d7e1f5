"""The floors and the ceiling that explainers are measured between."""

import time
from dataclasses import replace

import torch
from torch import Tensor

from captum_amortized.diagnostics.beam import beam_search
from captum_amortized.diagnostics.contestants.interface import Contestant, Run
from captum_amortized.errors import check_count, check_number
from captum_amortized.report.word_list import WordList, has_words
from captum_amortized.training.examples import Examples

_MOST_FOR_WORD_LIST = 3000


class Random(Contestant):
    """A random ranking."""

    name = "Random"

    def _prepare(self) -> None:
        self._allow()

    def _scores(self) -> Tensor:
        valid = self._case.features.valid
        return torch.rand(valid.shape).to(valid.device) * valid


class Words(Contestant):
    """A ranking by how much commoner a word is in texts of the predicted class."""

    name = "Word list"

    def _prepare(self) -> None:
        self._allow("n_texts")
        self._need_training()
        if not has_words(self._case.oracle, self._case.features):
            raise ValueError("A word list needs a classifier whose features are words or tokens.")
        self._size = check_count("n_texts", self._options.get("n_texts", _MOST_FOR_WORD_LIST))
        self._corpus = self._case.schema.corpus(self._terms.training, self._case.for_other_rows())

    def run(self, seed: int) -> Run:
        oracle, size, started = self._case.oracle, self._corpus.size, time.perf_counter()
        rows = torch.arange(size) if size <= self._size else torch.randperm(size)[: self._size]
        features = Examples.load(self._corpus, rows).features
        self._words = WordList(features, oracle.predict(features).argmax(dim=1), oracle.outputs)
        seconds = time.perf_counter() - started
        return replace(super().run(seed), fit_queries=len(features), fit_seconds=seconds)

    def _scores(self) -> Tensor:
        case = self._case
        if case.target is not None:
            return self._words.scores(case.features, case.classes)
        return self._words.scores(case.features, case.oracle.predict(case.features).argmax(dim=1))


class BeamSearch(Contestant):
    """A direct search for the features whose removal does most harm."""

    name = "Beam search"

    def _prepare(self) -> None:
        self._allow("width", "tolerance")
        check_count("width", self._options.get("width", 1))
        check_number("tolerance", self._options.get("tolerance", 0), maximum=1)

    def _scores(self) -> Tensor:
        case, features = self._case, self._case.features
        scores = torch.zeros(features.valid.shape, device=features.device)
        for row in self._progress(range(len(features))):
            example, target = features.take(torch.tensor([row])), int(case.classes[row])
            found = beam_search(
                case.oracle, example, case.logits[row], target, self._terms.k, **self._options
            )
            scores[row, : len(found)] = found
        return scores


NAMED: dict[str, type[Contestant]] = {
    "random": Random,
    "word list": Words,
    "beam search": BeamSearch,
}
