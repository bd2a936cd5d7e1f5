"""A retrieval model reads each pair as its ``encode_query`` and ``encode_document`` do."""

import tempfile

import pytest
import torch
import transformers as hf

from captum_amortized import FastAblation, TextSimilarity
from tests.helpers import quick_fit, text_models

library = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

PAIRS = [("who wrote it", "a warm and funny film"), ("why " * 20, "slow at first, then " * 8)]


def encoder(seed=0, *, include_prompt=True, **options):
    model, tokenizer = text_models.with_head(hf.AutoModel)
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        hf.AutoModel.from_config(model.config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        first = modules.Transformer(folder, **options)
    return [first, modules.Pooling(16, include_prompt=include_prompt)]


def separate_heads():
    return modules.Router.for_query_document([modules.Dense(16, 8)], [modules.Dense(16, 8)])


MODELS = {
    "a query's prompt alone": lambda: (encoder(), {"query": "find a review of: "}),
    "a corpus prompt": lambda: (encoder(), {"query": "ask: ", "corpus": "the text: "}),
    "prompts left out of the pooling": lambda: (
        encoder(include_prompt=False),
        {"query": "find a review of: ", "document": "text: "},
    ),
    "a length for each role": lambda: (encoder(query_length=8, document_length=20), None),
    "two encoders and prompts": lambda: (
        [modules.Router.for_query_document(encoder(1), encoder(2))],
        {"query": "ask: ", "document": "text: "},
    ),
    "a head for each role": lambda: ([*encoder(), separate_heads()], None),
}


def own(model, query, document):
    return float(model.similarity(model.encode_query(query), model.encode_document(document)))


@pytest.mark.parametrize(("name", "fixed"), list(zip(MODELS, [0, None, 1] * 2, strict=True)))
def test_the_value_is_the_retrieval_score_also_after_loading(name, fixed, tmp_path):
    parts, prompts = MODELS[name]()
    model = library.SentenceTransformer(modules=parts, prompts=prompts, device="cpu")
    expected = [own(model, *x) for x in PAIRS]
    assert abs(own(model, *PAIRS[1][::-1]) - expected[1]) > 1e-4
    explainer = FastAblation(TextSimilarity(model, fixed=fixed))
    quick_fit(explainer, text_models.pairs(8), epochs=1, max_queries=100).save_pretrained(tmp_path)
    for each in explainer, FastAblation.from_pretrained(tmp_path, model):
        found = each.explain(PAIRS)
        assert [x.value for x in found] == pytest.approx(expected, abs=1e-5)
    words = [x for side in (0, 1) if side != fixed for x in PAIRS[0][side].split()]
    assert list(found[0].features) == words
