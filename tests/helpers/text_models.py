"""Tiny random text models of the kinds that are not stock classifiers."""

import copy
import tempfile
from functools import cache

import torch
import transformers as hf
from torch import nn

from captum_amortized import testing as problems
from tests.helpers.families import tiny

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NLI = ["contradiction", "entailment", "neutral"]


def texts(count, seed=0):
    return problems.planted_texts(count, seed)[0]


def pairs(count):
    return list(zip(texts(count), texts(count, seed=1), strict=True))


def named(labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}


def with_head(auto_class, family="bert", **settings):
    model, tokenizer = tiny(family, **settings)
    return auto_class.from_config(model.config).eval(), tokenizer


def tagger(family="bert", tags=TAGS):
    return with_head(hf.AutoModelForTokenClassification, family, **named(tags))


def answerer(family="bert"):
    return with_head(hf.AutoModelForQuestionAnswering, family)


def nli(family="bert"):
    return with_head(hf.AutoModelForSequenceClassification, family, **named(NLI))


def reranker():
    return with_head(hf.AutoModelForSequenceClassification, num_labels=1)


def in_library(class_name, model, tokenizer, **options):
    """Return a model as sentence-transformers loads it."""
    import sentence_transformers

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return getattr(sentence_transformers, class_name)(folder, device="cpu", **options)


@cache
def _sentence_encoder():
    return in_library("SentenceTransformer", *with_head(hf.AutoModel))


def sentence_encoder():
    return copy.deepcopy(_sentence_encoder())


class CustomHead(nn.Module):
    """A classifier as tutorials write it: two of the tokenizer's fields in, and a tensor out."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.drop, self.linear = encoder, nn.Dropout(), nn.Linear(16, 3)

    def forward(self, ids, mask):
        states, *_ = self.encoder(ids, attention_mask=mask, return_dict=False)
        return self.linear(self.drop((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)))


@torch.no_grad()
def answer_log_odds(model, tokenizer, pair, start, end):
    """The log-odds of the context's characters from ``start`` to ``end`` as the answer."""
    encoding = tokenizer([pair], return_tensors="pt")
    found = model(**encoding)
    first, last = (encoding.char_to_token(0, x, sequence_index=1) for x in (start, end - 1))
    starts, ends = (x[0].double().softmax(dim=0) for x in (found.start_logits, found.end_logits))
    return (starts[first] * ends[last]).logit()
