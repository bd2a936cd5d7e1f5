import random

import pytest
import torch
import transformers as hf

from captum_amortized import AIM, FastAblation
from tests.helpers import quick_fit

N_CLASSES = 40
CUES = [f"topic{i}" for i in range(N_CLASSES)]
FILLERS = [f"word{i}" for i in range(20)]


def texts_of(labels, rng):
    def text(label):
        words = rng.choices(FILLERS, k=rng.randint(4, 8))
        words.insert(rng.randint(0, len(words)), CUES[label])
        return " ".join(words)

    return list(map(text, labels))


@pytest.fixture(scope="module")
def topics():
    """A tiny BERT that names the topic whose cue it sees, and guesses without one."""
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CUES, *FILLERS]
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_attention_heads": 2}
    config = hf.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, id2label=dict(enumerate(CUES)), **sizes
    )
    torch.manual_seed(0)
    model, rng = hf.BertForSequenceClassification(config), random.Random(0)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(200):
        labels = rng.choices(range(N_CLASSES), k=48)
        texts = texts_of(labels, rng) + [" ".join(rng.choices(FILLERS, k=5)) for _ in range(8)]
        wanted = torch.cat([torch.eye(N_CLASSES)[labels], torch.ones(8, N_CLASSES) / N_CLASSES])
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, wanted, label_smoothing=0.05).backward()
        optimizer.step()
    return model.eval(), tokenizer


@pytest.mark.parametrize("method", [FastAblation, AIM])
def test_common_classes_are_explained_and_the_rest_are_named(method, topics):
    rng = random.Random(1)
    labels = rng.choices(range(N_CLASSES), [(1 + i) ** -1.5 for i in range(N_CLASSES)], k=1000)
    explainer = method(topics[0], tokenizer=topics[1])
    report = quick_fit(explainer, texts_of(labels, rng), max_queries=8000, epochs=6).report
    common = [0, 1, 2] * 20
    found = explainer.explain(texts_of(common, rng))
    assert sum(x.top(1)[0][0] == CUES[i] for x, i in zip(found, common, strict=True)) >= 57
    assert set(CUES[15:]) <= set(report.rare_classes) <= set(CUES[2:])
    assert CUES[-1] in str(report)
