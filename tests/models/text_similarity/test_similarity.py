"""The similarity of two texts, against the sentence encoder's own."""

import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients

from captum_amortized import FastAblation, TextSimilarity, compare
from tests.helpers import quick_fit, text_models
from tests.helpers.families import TEXTS
from tests.helpers.inside import first_estimates

PAIRS = text_models.pairs(30)


def short_fit(model):
    return quick_fit(FastAblation(model), PAIRS, epochs=1, max_queries=150)


def own_similarities(model, pairs):
    return [float(model.similarity(model.encode(a), model.encode(b))) for a, b in pairs]


@pytest.mark.parametrize(("measure", "fixed"), [("cosine", None), ("dot", 1), ("euclidean", 0)])
def test_the_value_is_the_models_own_and_each_text_is_cut_alone(measure, fixed):
    model = text_models.sentence_encoder()
    model.similarity_fn_name, model.max_seq_length, model.truncate_dim = measure, 12, 8
    pairs = [(TEXTS[0], TEXTS[2]), ("", TEXTS[0]), (" ".join(TEXTS), TEXTS[1] * 2)]
    found = short_fit(model if fixed is None else TextSimilarity(model, fixed=fixed)).explain(pairs)
    assert [x.value for x in found] == pytest.approx(own_similarities(model, pairs), abs=1e-4)
    assert [x.truncated for x in found] == [False, False, True]
    both = [(0, "this"), (0, "broke"), (0, "OAuth2"), (1, "no")]
    located = list(zip(found[0].segments, found[0].features, strict=True))
    assert located == [x for x in both if x[0] != fixed]


def test_a_fixed_text_is_encoded_once_for_all_its_queries():
    model, sizes = text_models.sentence_encoder(), []
    explainer = short_fit(TextSimilarity(model, fixed=0))
    model.register_forward_hook(lambda _, given, __: sizes.append(len(given[0]["input_ids"])))
    pairs = [("a query", passage) for _, passage in PAIRS[:6]]
    explainer.explain(pairs, verify=True, max_examples_per_batch=2)
    assert sum(sizes) == 1 + 3 * len(pairs)  # Each passage is predicted, and then checked twice.


def test_no_vector_outlives_a_change_of_the_weights(tmp_path):
    model = text_models.sentence_encoder()
    wrapper = TextSimilarity(model, fixed=0)
    explainer = short_fit(wrapper)
    explainer.explain(PAIRS[:4])
    explainer.save_pretrained(tmp_path)
    with torch.no_grad():
        model[0].auto_model.get_input_embeddings().weight.normal_()
    with pytest.raises(ValueError, match="model has changed"):
        explainer.explain(PAIRS[:4])
    found = FastAblation.from_pretrained(tmp_path, wrapper, check_model=False).explain(PAIRS[:4])
    assert [x.value for x in found] == pytest.approx(own_similarities(model, PAIRS[:4]), abs=1e-4)


def test_gradients_reach_both_texts_by_either_route():
    methods = {"inputs": IntegratedGradients, "layer": LayerIntegratedGradients}
    found = compare(
        text_models.sentence_encoder(), PAIRS[:1], methods, queries=4, show_progress=False
    )
    first, second = (found.explanations(name)[0].scores for name in methods)
    assert all(first)
    assert first == pytest.approx(second, abs=1e-4)


def test_what_is_not_supported_is_refused():
    model = text_models.sentence_encoder()
    with pytest.raises(ValueError, match="reads pairs"):
        FastAblation(model).fit(TEXTS)
    with pytest.raises(TypeError, match="must be a SentenceTransformer"):
        TextSimilarity(*text_models.reranker())


def test_a_default_prompt_is_read_and_is_no_feature():
    model = text_models.sentence_encoder()
    model.prompts, model.default_prompt_name = {"topic": "the plot: "}, "topic"
    found = short_fit(model).explain(PAIRS[:4])
    assert [x.value for x in found] == pytest.approx(own_similarities(model, PAIRS[:4]), abs=1e-4)
    assert list(found[0].features) == " ".join(PAIRS[0]).split()


@torch.no_grad()
def test_a_first_estimate_follows_the_cosine_without_the_words_last_state():
    encoder, pair = text_models.sentence_encoder(), ("river", "river cold stone")
    query = encoder.encode(pair[0], convert_to_tensor=True)
    tokens = encoder.encode(pair[1], output_value="token_embeddings")
    cosines = torch.cosine_similarity(tokens.sum(dim=0) - tokens[1:-1], query[None])
    falls = torch.cosine_similarity(tokens.sum(dim=0), query, dim=0) - cosines
    [found] = first_estimates(TextSimilarity(encoder, fixed=0), [pair])
    assert (found / found.norm()).tolist() == pytest.approx(
        (falls / falls.norm()).tolist(), abs=1e-3
    )
