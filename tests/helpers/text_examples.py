"""The contract test's examples of text models that are not stock classifiers."""

import torch
import transformers as hf
from sklearn.linear_model import LogisticRegression

from captum_amortized import Entity, TextClassifier, TextSimilarity
from captum_amortized.models.classifier import ClassifierModel
from captum_amortized.models.similarity import SimilarityModel
from captum_amortized.models.span.entities import EntityModel
from captum_amortized.models.span.model import AnswerModel
from captum_amortized.models.zero_shot import ZeroShotModel
from tests.helpers import labelled_texts, text_models
from tests.helpers.kind_checks import N_INPUTS, KindExample, record_calls, without_words

TEXTS, PAIRS = text_models.texts(N_INPUTS), text_models.pairs(N_INPUTS)


def _of_texts(kind, model, module, call, tokenizer=None):
    return KindExample(
        kind=kind,
        model=model,
        tokenizer=tokenizer,
        inputs=TEXTS,
        feature_names=lambda row: TEXTS[row].split(),
        outputs_without=lambda row, removed: call(*without_words([TEXTS[row]], removed)),
        calls=record_calls(module),
    )


def _of_passages(kind, model, module, call):
    def outputs_without(row, removed):
        return call(PAIRS[row][0], *without_words(PAIRS[row][1:], removed))

    return KindExample(
        kind=kind,
        model=model,
        inputs=PAIRS,
        feature_names=lambda row: PAIRS[row][1].split(),
        outputs_without=outputs_without,
        calls=record_calls(module),
    )


def custom_head():
    encoder, tokenizer = text_models.with_head(hf.AutoModel)
    model = text_models.CustomHead(encoder).eval()

    def call(text):
        fields = tokenizer([text], return_tensors="pt")
        return model(fields["input_ids"], fields["attention_mask"])

    return _of_texts(ClassifierModel, model, model, call, tokenizer)


def encoder_with_a_head():
    encoder = text_models.sentence_encoder()
    head = LogisticRegression(C=100).fit(encoder.encode(TEXTS), labelled_texts(N_INPUTS)[1])
    model = TextClassifier(encoder, head=head)

    def call(text):
        return head.predict_proba(encoder.encode([text]))

    return _of_texts(ClassifierModel, model, encoder, call)


def reranker():
    model, tokenizer = text_models.reranker()

    def call(query, passage):
        return model(**tokenizer([query], [passage], return_tensors="pt")).logits

    return _of_passages(ClassifierModel, TextClassifier(model, tokenizer, fixed=0), model, call)


def zero_shot():
    (model, tokenizer), labels = text_models.nli(), ["art", "food and drink", "sport"]
    pipeline = hf.pipeline(
        "zero-shot-classification",
        model,
        tokenizer=tokenizer,
        candidate_labels=labels,
        device="cpu",
    )

    def call(text):
        fields = (tokenizer([text], [f"This example is {x}."], return_tensors="pt") for x in labels)
        return torch.stack([model(**x).logits[0, 1] for x in fields])

    return _of_texts(ZeroShotModel, pipeline, model, call)


def similarity():
    model = text_models.sentence_encoder()

    def call(query, passage):
        return model.similarity(model.encode(query), model.encode(passage))

    return _of_passages(SimilarityModel, TextSimilarity(model, fixed=0), model, call)


def _around_third_word(text, removed=(), offset=0):
    """Return a text without some of its other words, and the span of that word in the result."""
    first, second, word, *rest = text.split()
    kept = [x * (i + offset not in removed) for i, x in enumerate([first, second, *rest])]
    before = "".join(f"{x} " for x in kept[:2] if x)
    return " ".join([before + word, *filter(None, kept[2:])]), len(before), len(before + word)


def _other_words(text):
    return text.split()[:2] + text.split()[3:]


def entity():
    model, tokenizer = text_models.tagger()

    def outputs_without(row, removed):
        text, start, _ = _around_third_word(TEXTS[row], removed)
        fields = tokenizer([text], return_tensors="pt")
        tags = model(**fields).logits[0, fields.char_to_token(start)].double().softmax(dim=0)
        return torch.stack([tags[0], tags[1:3].max(), tags[3:].max()]).logit()

    return KindExample(
        kind=EntityModel,
        model=model,
        tokenizer=tokenizer,
        inputs=[Entity(*_around_third_word(text)) for text in TEXTS],
        feature_names=lambda row: _other_words(TEXTS[row]),
        outputs_without=outputs_without,
        calls=record_calls(model),
    )


def answer():
    model, tokenizer = text_models.answerer()

    def outputs_without(row, removed):
        question, context = PAIRS[row]
        context, *span = _around_third_word(context, removed, len(question.split()))
        pair = (*without_words([question], removed), context)
        return text_models.answer_log_odds(model, tokenizer, pair, *span)

    return KindExample(
        kind=AnswerModel,
        model=model,
        tokenizer=tokenizer,
        inputs=[Entity(pair, *_around_third_word(pair[1])[1:]) for pair in PAIRS],
        feature_names=lambda row: PAIRS[row][0].split() + _other_words(PAIRS[row][1]),
        outputs_without=outputs_without,
        calls=record_calls(model),
    )


EXAMPLES = [custom_head, encoder_with_a_head, reranker, zero_shot, similarity, entity, answer]
