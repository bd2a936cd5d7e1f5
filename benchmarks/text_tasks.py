"""The text benchmarks' models and data."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks import data
from benchmarks.caching import remember_answers
from benchmarks.protocol import (
    SENTIMENT_MODEL,
    faithfulness,
    has_bfloat16,
    load_classifier,
    p_seconds,
    text_batches,
)
from benchmarks.topics import topic_model
from captum_amortized import Explanation, TextClassifier, compare

_REVIEW_TOKENS = 256


@dataclass
class Task:
    """A model, the texts to fit on, and the texts to score.

    Attributes:
        name: The name of its result file.
        model: Returns the model's name or folder.
        training: Returns the texts to fit on.
        sample: Returns the texts to score, in random order. A slow method gets only the first ones.
        references: How many texts each reference method is scored on.
        n_timed: On how many texts a slow method is timed.
        dtype: The precision in which the model is given to every method, and P is measured.
        allows_bfloat16: Whether ``bulk_dtype`` is bfloat16 where the processor has it.
        max_length: The most tokens to read.
        instructions: The newest processor instructions that oneDNN may use during the fit.
    """

    name: str
    model: Callable[[], Any]
    training: Callable[[], list]
    sample: Callable[[], list]
    references: dict[str, int]
    n_timed: int
    dtype: torch.dtype = torch.float32
    allows_bfloat16: bool = True
    max_length: int | None = None
    instructions: str = "DEFAULT"

    @property
    def bulk_dtype(self) -> torch.dtype:
        """The precision of the measures' queries, and of slow methods' untimed ones."""
        return torch.bfloat16 if self.allows_bfloat16 and has_bfloat16() else torch.float32

    @cached_property
    def texts(self) -> list[Any]:
        """The texts to score."""
        return self.sample()

    @cached_property
    def given(self) -> TextClassifier:
        """The classifier as a user would load it."""
        return load_classifier(self.model(), self.max_length, self.dtype)

    @cached_property
    def bulk(self) -> TextClassifier:
        """The classifier in ``bulk_dtype``."""
        if self.bulk_dtype == self.dtype:
            return self.given
        return load_classifier(self.model(), self.max_length, self.bulk_dtype)

    @cached_property
    def remembering(self) -> TextClassifier:
        """The classifier in ``bulk_dtype``, which answers a repeated query from the cache."""
        own = load_classifier(self.model(), self.max_length, self.bulk_dtype)
        return TextClassifier(remember_answers(own.model), own.tokenizer, max_length=own.max_length)

    @cached_property
    def random(self) -> list[Explanation]:
        """Random explanations. Their targets are the classes that every method explains."""
        found = compare(self.remembering, self.texts, ["random"], metrics=(), show_progress=False)
        return found.explanations("Random")

    @property
    def targets(self) -> list[int]:
        """The predicted classes."""
        return [x.target for x in self.random]

    def p_near(self, text: Any) -> float:
        """Measure P, in seconds of CPU time, on the batch that holds one of the texts."""
        row = self.texts.index(text)
        rows = next(x for x in text_batches(self.given, self.texts) if row in x)
        return p_seconds(self.given, [self.texts[i] for i in rows])

    def measure(self, explanations: list[Explanation]) -> dict[str, list]:
        """Return ``compare``'s default metrics for explanations of the first texts."""
        return faithfulness(self.remembering, self.texts[: len(explanations)], explanations)


def reviews(split: str) -> list[str]:
    """Return IMDB's reviews (Maas et al., 2011)."""
    return list(data.table("imdb", split)["text"])


def sentences(split: str) -> list[str]:
    """Return the fixed sample of SST-2 sentences that every method is scored on."""
    return _sample(data.sst2, split, 200)


def _long_reviews() -> list[str]:
    """Return random test reviews that fill half of the limit or more, cut where the model stops."""
    tokenizer, texts = AutoTokenizer.from_pretrained(SENTIMENT_MODEL), reviews("test")
    random.Random(0).shuffle(texts)
    options = {"truncation": True, "max_length": _REVIEW_TOKENS, "return_offsets_mapping": True}
    spans = ((text, tokenizer(text, **options)["offset_mapping"]) for text in texts)
    return list(islice((x[: s[-2][1]] for x, s in spans if len(s) > _REVIEW_TOKENS // 2), 40))


def _stories(split: str) -> list[str]:
    return list(data.table("ag_news", split)["text"])


def _sample(load: Callable[[str], list], split: str, count: int) -> list[Any]:
    return random.Random(0).sample(load(split), count)


_CHEAP = ("Random", "InputXGradient", "AttnLRP", "CP-LRP")
_INTEGRATED = ("Integrated gradients, pad", "Integrated gradients, mask")
TASKS = {
    task.name: task
    for task in (
        Task(
            "sst2_test",
            lambda: SENTIMENT_MODEL,
            partial(data.sst2, "train"),
            partial(sentences, "test"),
            dict.fromkeys((*_CHEAP, "FeatureAblation", "Lime"), 200)
            | dict.fromkeys((*_INTEGRATED, "KernelShap"), 50),
            n_timed=4,
        ),
        Task(
            "imdb_256",
            lambda: SENTIMENT_MODEL,
            partial(reviews, "train"),
            _long_reviews,
            dict.fromkeys(_CHEAP, 40) | dict.fromkeys(("Lime", "Lime, 1,000 samples"), 20),
            n_timed=4,
            dtype=torch.bfloat16,
            max_length=_REVIEW_TOKENS,
        ),
        Task(
            "ag_news",
            topic_model,
            partial(_stories, "train"),
            partial(_sample, _stories, "test", 100),
            dict.fromkeys((*_CHEAP, "Integrated gradients, mask", "FeatureAblation", "Lime"), 100),
            n_timed=10,
            allows_bfloat16=False,
        ),
        Task(
            "snli",
            lambda: "cross-encoder/nli-MiniLM2-L6-H768",
            partial(data.snli, "train"),
            partial(_sample, data.snli, "test", 50),
            dict.fromkeys((*_CHEAP, "Integrated gradients, mask", "FeatureAblation", "Lime"), 50),
            n_timed=2,
        ),
    )
}
TASKS["sst2_no_bfloat16"] = replace(
    TASKS["sst2_test"], name="sst2_no_bfloat16", references={}, instructions="AVX512_CORE"
)
