"""Only about as much of a long text is tokenized as the model reads."""

import copy
import random

import pytest
from tokenizers import Tokenizer

from captum_amortized import TextClassifier
from tests.helpers.families import TEXTS, tiny


def prose(n_sentences, seed):
    return " ".join(random.Random(seed).choices(TEXTS, k=n_sentences))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_the_tokens_are_those_of_the_whole_text(family, side):
    model, tokenizer = tiny(family)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.truncation_side = side
    classifier = TextClassifier(model, tokenizer, max_length=40)
    long, longer = prose(150, 0), prose(300, 1)
    spaced = "good" + " " * 5000 + "film"
    for text in (long, spaced, (long, "no"), ("no", long), (long, longer), (longer, long)):
        batch = classifier.encode([text])
        own = tokenizer([text], truncation=True, max_length=40, return_offsets_mapping=True)
        assert batch.input_ids.tolist() == own.input_ids
        assert batch.truncated == (bool(own.encodings[0].overflowing),)
        ends = {(own.sequence_ids()[i], end) for i, (_, end) in enumerate(own.offset_mapping[0])}
        assert {
            (x, end) for x, (_, end) in zip(*batch.segments, *batch.offsets, strict=True)
        } <= ends


def record_characters(monkeypatch):
    """Return a list that receives the size of whatever any fast tokenizer is given."""
    sizes = []

    def recording(encode):
        return lambda self, *x, **options: sizes.append(len(str(x))) or encode(self, *x, **options)

    for name in ("encode", "encode_batch", "encode_batch_fast"):
        monkeypatch.setattr(Tokenizer, name, recording(getattr(Tokenizer, name)))
    return sizes


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("unit", [".", "a film "])
def test_little_of_a_huge_text_reaches_the_tokenizer(unit, side, monkeypatch):
    model, tokenizer = tiny("bert")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.truncation_side = side
    classifier, text = TextClassifier(model, tokenizer), unit * (9_999_999 // len(unit))
    sizes = record_characters(monkeypatch)
    batch = classifier.encode([text, (text, text)])
    assert batch.attention_mask.sum(dim=1).tolist() == [66, 66]
    assert 0 < sum(sizes) < 20_000
    assert (batch.offsets[0][0][0] == 0) == (side == "right")
