"""A control that explains nothing: one fixed list of words for each predicted class."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from captum_amortized import TextClassifier
from captum_amortized.models.oracle import batch_budget, cut_batches

_SMOOTHING = 3


def word_list(ids: Tensor, classes: Tensor, n_words: int) -> Tensor:
    """``(C, n_words)``: how much commoner a word is in a class's texts than in others, in logs."""
    present = torch.zeros(len(ids), n_words, dtype=torch.bool).scatter_(1, ids, True)
    inside = torch.stack([present[rows].sum(dim=0) for rows in F.one_hot(classes).T.bool()])
    counts = torch.stack([inside, inside.sum(dim=0) - inside]) + _SMOOTHING
    shares = counts / counts.sum(dim=2, keepdim=True)
    return (shares[0] / shares[1]).log()


def fit_word_list(
    classifier: TextClassifier, texts: list[str]
) -> Callable[[list[str]], list[list[float]]]:
    """From new texts to a score per word. Words that ``texts`` lack score zero."""
    words, classes = _read(classifier, texts)
    vocabulary = {word: i for i, word in enumerate(sorted(set().union(*words)), start=1)}
    ids = pad_sequence([torch.tensor([vocabulary[word] for word in row]) for row in words], True)
    table = word_list(ids, classes, len(vocabulary) + 1).index_fill(1, torch.tensor(0), 0)

    def rank(new: list[str]) -> list[list[float]]:
        pairs = zip(*_read(classifier, new), strict=True)
        return [table[c, [vocabulary.get(word, 0) for word in row]].tolist() for row, c in pairs]

    return rank


@torch.no_grad()
def _read(classifier: TextClassifier, texts: list[str]) -> tuple[list[list[str]], Tensor]:
    """Each text's words, and its predicted class."""
    batch = classifier.encode(texts)
    lengths, classes = batch.attention_mask.sum(dim=1), torch.zeros(len(texts), dtype=torch.long)
    for rows in cut_batches(lengths, batch_budget(lengths.device)):
        classes[rows] = classifier(batch.input_ids[rows, : lengths[rows].max()]).argmax(dim=1)
    pairs = zip(texts, batch.offsets, strict=True)
    return [[text[start:end] for start, end in spans] for text, spans in pairs], classes
