"""The text classifiers that several benchmarks explain, and the definition of P for them."""

import platform
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import data
from benchmarks.timing import beside_p
from captum_amortized import TextClassifier, compare

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

_BATCH_SIZE, _BATCHES_PER_PART = 32, 2
_ENCODER = "google/bert_uncased_L-2_H-128_A-2"
_TOPICS = ("World", "Sports", "Business", "Sci/Tech")
_RATE, _LONGEST = 3e-4, 64


def sentences(split: str) -> list[str]:
    """Return the fixed sample of SST-2 sentences that every method is scored on."""
    return random.Random(0).sample(data.sst2(split), 200)


def has_bfloat16() -> bool:
    """Return whether the processor has bfloat16. After this call, oneDNN's limits are fixed."""
    is_emulated = platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported()
    is_offered = (
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    return is_offered and not is_emulated


def load_classifier(
    name: Any = SENTIMENT_MODEL, max_length: int | None = None, dtype: torch.dtype = torch.float32
) -> TextClassifier:
    """Load a classifier and warm it up. Its weights are frozen, to speed up gradient methods."""
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name)
    classifier = TextClassifier(model.requires_grad_(False), tokenizer, max_length=max_length)
    predict_plainly(classifier, ["A first call is slower than the others."])
    return classifier


def topic_model() -> Path:
    """Return the folder of a small BERT for AG News's four topics. The first call trains it."""
    folder = data.CACHE / "ag-news-bert-tiny"
    if (folder / "model.safetensors").exists():
        return folder
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(_ENCODER)
    tokenizer.save_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(
        _ENCODER, id2label=dict(enumerate(_TOPICS))
    )
    train(model, tokenizer, data.table("ag_news", "train"))
    model.save_pretrained(folder)
    return folder


def train(model: Any, tokenizer: Any, frame: pd.DataFrame) -> None:
    """Train the model for one epoch on a frame's texts and labels."""
    model.train().requires_grad_()
    batches = torch.randperm(len(frame)).split(_BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in tqdm(batches, desc="Fine-tuning"):
        part = frame.iloc[rows.tolist()]
        inputs = tokenizer(
            list(part["text"]),
            padding=True,
            truncation=True,
            max_length=_LONGEST,
            return_tensors="pt",
        )
        model(**inputs, labels=torch.tensor(list(part["label"]))).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()


def length_batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Yield rows by rising length, 32 at a time, or fewer long ones, which is faster on a CPU."""
    rows = sorted(range(len(lengths)), key=lengths.__getitem__)
    while rows:
        size = min(max(2048 // lengths[rows[0]], 1), _BATCH_SIZE)
        yield rows[:size]
        del rows[:size]


def text_batches(classifier: TextClassifier, texts: list[Any]) -> list[list[int]]:
    """Return the rows of each batch in which ``predict_plainly`` takes these texts."""
    return list(length_batches(classifier.encode(texts).attention_mask.sum(dim=1).tolist()))


@torch.inference_mode()
def predict_plainly(classifier: TextClassifier, texts: Sequence[Any]) -> None:
    """Tokenize and predict with transformers alone, in batches sorted by length. This defines P."""
    tokenizer = classifier.tokenizer
    encoded = tokenizer(list(texts), truncation=True, max_length=classifier.max_length)
    for rows in length_batches([len(ids) for ids in encoded["input_ids"]]):
        batch = {name: [values[row] for row in rows] for name, values in encoded.items()}
        classifier.model(**tokenizer.pad(batch, return_tensors="pt"))


def timed_beside_p(
    explain: Callable[..., list], classifier: TextClassifier, texts: list[Any], *columns: list
) -> tuple[list, dict[str, float]]:
    """Return ``explain(texts, *columns)``, and P and its time in P. A first call is not timed."""

    def explain_rows(rows: list[int]) -> list:
        return explain(*([x[row] for row in rows] for x in (texts, *columns)))

    def predict_rows(rows: list[int]) -> None:
        predict_plainly(classifier, [texts[row] for row in rows])

    explain_rows([0])
    batches, step = text_batches(classifier, texts), _BATCHES_PER_PART
    parts = [list(chain(*batches[i : i + step])) for i in range(0, len(batches), step)]
    found, times = beside_p(explain_rows, predict_rows, parts)
    by_row = dict(zip(chain(*parts), found, strict=True))
    return [by_row[row] for row in range(len(texts))], times


def faithfulness(model: Any, inputs: Any, entry: Any, **keywords: Any) -> dict[str, list]:
    """Return each of ``compare``'s metrics for each input."""
    found = compare(model, inputs, {"": entry}, show_progress=False, **keywords)
    return {x: found.values("", x)[0].astype(float).round(3).tolist() for x in found.metrics}
