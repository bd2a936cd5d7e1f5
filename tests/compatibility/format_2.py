"""What the specimens of format 2 are: each kind of model, and the methods that have changed."""

from functools import partial

import transformers as hf
from torch import nn

from captum_amortized import (
    INVASE,
    SEAT,
    CXPlain,
    FastAblation,
    HardKuma,
    ImageClassifier,
    LanguageModel,
    QuestionAnswerer,
    TableModel,
    TextClassifier,
    TextFunction,
    TextSimilarity,
    ThreePlayer,
    TokenClassifier,
    ZeroShotClassifier,
)
from tests.compatibility import kinds
from tests.compatibility.kinds import CUSTOMERS, PAIRS, PASSAGES, encoder, llama, prompts, t5
from tests.compatibility.models import TEXTS, Specimen, bert, given, linear, vit, waves


def _wrapped(wrapper, make_parts, **keywords):
    return lambda: {"forward_func": wrapper(*make_parts(), **keywords)}


def _ablation(model, inputs, **options):
    """With this many inputs to validate on, a save also describes their hidden states."""
    fit = {"validation": inputs, "epochs": 8, "max_queries": 1500}
    return Specimen(FastAblation, model, inputs, fit | options)


def _layers():
    return {"forward_func": kinds.module(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))}


def _convolution():
    layers = nn.Conv1d(3, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    return {"forward_func": kinds.module(*layers)}


def _embedding_head():
    head = kinds.module(nn.Linear(8, 3))
    return {"forward_func": TextClassifier(kinds.sentence_encoder(), head=head)}


_text, _language = partial(_wrapped, TextClassifier), partial(_wrapped, LanguageModel)
_chat_model = partial(llama, chat=True)
_tagger = partial(encoder, hf.AutoModelForTokenClassification, ["O", "B-PER", "I-PER", "B-LOC"])
_answerer = partial(encoder, hf.AutoModelForQuestionAnswering)
_nli = partial(encoder, labels=["contradiction", "entailment", "neutral"])
_ANSWERED, _UNANSWERED = prompts(PASSAGES), prompts(PASSAGES, answered=False)
# The first label's tokens begin the second's.
_LABELS = ["lovely", "lovely film", "awful"]
_OWN = {"labels": [i % 2 for i in range(40)], "max_queries": None}

SPECIMENS = {
    "rows": _ablation(given(linear), waves(40, 5)),
    "rows-layers": Specimen(partial(FastAblation, backbone=["1"]), _layers, waves(40, 5)),
    "series": _ablation(given(lambda x: x.mean(dim=1)), waves(40, 20, 3)),
    "series-channels-first": _ablation(_convolution, waves(40, 3, 20)),
    "ids": _ablation(given(kinds.rate_ids), kinds.IDS, baselines=0),
    "table": _ablation(given(kinds.Churn()), CUSTOMERS),
    "table-background": _ablation(
        _wrapped(TableModel, lambda: (kinds.Churn(), CUSTOMERS, CUSTOMERS[-3:])), CUSTOMERS
    ),
    "image-cnn": _ablation(
        _wrapped(ImageClassifier, lambda: [kinds.resnet()], patch_size=8), waves(40, 3, 16, 16)
    ),
    "image-vit": _ablation(vit, waves(40, 3, 8, 8)),
    "text-words": _ablation(_text(encoder), PASSAGES),
    "text-sentences": _ablation(_text(encoder, granularity="sentence"), PASSAGES),
    "text-pairs": _ablation(_text(encoder), PAIRS),
    # Only beside a model this wide does FastAblation build its networks for the context.
    "text-wide": _ablation(_text(partial(encoder, hidden_size=512, num_attention_heads=64)), TEXTS),
    "embedding-head": _ablation(_embedding_head, TEXTS),
    "strings": _ablation(given(kinds.rate_strings), kinds.RARE_TEXTS),
    "strings-sentences": _ablation(
        _wrapped(TextFunction, lambda: [kinds.rate_strings], granularity="sentence"), PASSAGES
    ),
    "similarity": _ablation(_wrapped(TextSimilarity, lambda: [kinds.sentence_encoder()]), PAIRS),
    "reranker": _ablation(_text(partial(encoder, num_labels=1), fixed=0), PAIRS),
    "zero-shot": _ablation(_wrapped(ZeroShotClassifier, _nli, labels=_LABELS), TEXTS),
    "entities": _ablation(_wrapped(TokenClassifier, _tagger), kinds.ENTITIES),
    "answer-spans": _ablation(_wrapped(QuestionAnswerer, _answerer), kinds.ANSWERS),
    "causal": _ablation(_language(llama), _ANSWERED),
    "causal-chat": _ablation(_language(_chat_model), _ANSWERED),
    "causal-system": _ablation(_language(_chat_model, system="Be brief."), _ANSWERED),
    "causal-documents": _ablation(
        _language(llama, granularity="document"), prompts(kinds.DOCUMENTS)
    ),
    "causal-labels": _ablation(_language(llama, labels=_LABELS), _UNANSWERED),
    "causal-chat-labels": _ablation(_language(_chat_model, labels=_LABELS), _UNANSWERED),
    "encoder-decoder": _ablation(_language(t5), _ANSWERED),
    "encoder-decoder-labels": _ablation(_language(t5, labels=_LABELS), _UNANSWERED),
    "INVASE": Specimen(INVASE, bert, TEXTS),
    "HardKuma": Specimen(HardKuma, bert, TEXTS),
    "CXPlain": Specimen(partial(CXPlain, n_models=2), bert, TEXTS),
    "SEAT": Specimen(partial(SEAT, divergence="cross_entropy", fresh=True), bert, TEXTS),
    "ThreePlayer": Specimen(partial(ThreePlayer, introspective=True), bert, TEXTS),
    "own-HardKuma": Specimen(partial(HardKuma, width=4), given(None), kinds.RARE_TEXTS, _OWN),
}
