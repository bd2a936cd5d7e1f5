"""A text's prediction never depends on its batch, whatever the architecture or the format."""

import pytest
import torch
import transformers as hf
from captum.attr import FeatureAblation, LayerActivation
from torch.testing import assert_close

from captum_amortized import FastSHAP, TextClassifier
from tests.helpers import context_of, count_examples, quick_fit
from tests.helpers.families import TEXTS, own_logits, tiny, tokenizer_of
from tests.helpers.inside import read

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
_SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 16}
_CONFIGS = {
    "xlnet": {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 16, "d_head": 8},
    "fnet": _SMALL,
    "convbert": _SMALL | {"embedding_size": 16, "num_attention_heads": 2},
    "funnel": {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16, "block_sizes": [1, 1, 1]},
    "longformer": _SMALL | {"num_attention_heads": 2, "attention_window": 8},
}


def build(family):
    tokenizer = tokenizer_of("bert")
    settings = {"vocab_size": len(tokenizer), "pad_token_id": 0, "initializer_range": 0.5}
    config = hf.AutoConfig.for_model(family, **settings, **_CONFIGS[family])
    torch.manual_seed(0)
    return hf.AutoModelForSequenceClassification.from_config(config).eval(), tokenizer


def quantized(model):
    return torch.ao.quantization.quantize_dynamic(model.eval(), {torch.nn.Linear})


def assert_explains(explainer, model, tokenizer):
    texts = [text for text in TEXTS if text != "no"]  # Funnel cannot read that one alone.
    found = torch.tensor([x.probabilities for x in explainer.explain(texts)])
    assert_close(found, own_logits(model, tokenizer, texts).softmax(dim=1), **CLOSE)


def fitted(model, tokenizer, **options):
    explainer = FastSHAP(model, tokenizer=tokenizer)
    return quick_fit(explainer, TEXTS * 3, max_queries=150, epochs=1, **options)


@pytest.mark.parametrize("family", _CONFIGS)
def test_a_short_text_beside_a_long_one_has_its_own_outputs(family):
    model, tokenizer = build(family)
    classifier = TextClassifier(model, tokenizer)
    batch = classifier.encode(["a b c d", TEXTS[1]])
    scores = FeatureAblation(classifier).attribute(batch.input_ids, target=1, **context_of(batch))
    texts = ["a b c d", "b c d", "a c d", "a b d", "a b c"]
    whole, *rest = own_logits(model, tokenizer, texts)[:, 1]
    assert_close(scores[0, 1:5], whole - torch.stack(rest), **CLOSE)
    assert_explains(fitted(model, tokenizer), model, tokenizer)


def test_captums_layer_methods_get_one_padded_call_and_a_warning():
    model, tokenizer = build("fnet")
    classifier, layer = TextClassifier(model, tokenizer), model.get_input_embeddings()
    ids = classifier.encode(TEXTS).input_ids
    with pytest.warns(UserWarning, match="depend on padding"):
        assert_close(LayerActivation(classifier, layer).attribute(ids), layer(ids))


def test_a_model_that_ignores_padding_reads_a_batch_in_one_call():
    model, tokenizer = tiny("bert")
    classifier = TextClassifier(model, tokenizer)
    ids = classifier.encode(TEXTS).input_ids
    classifier(ids)
    sizes = count_examples(model)
    classifier(ids)
    assert sizes == [len(TEXTS)]


def test_padding_that_matters_only_for_real_texts_is_found_by_the_fit():
    model, tokenizer = tiny("bert")
    model.bert.register_forward_hook(
        lambda _, __, out: (
            out.pooler_output.add_(out.last_hidden_state.shape[1] > 30) is None or None
        )
    )
    texts = ["no", "a film", "a film " * 20, "so so"]
    explainer = quick_fit(FastSHAP(model, tokenizer=tokenizer), texts, max_queries=150, epochs=1)
    found = torch.tensor([x.probabilities for x in explainer.explain(texts)])
    assert_close(found, own_logits(model, tokenizer, texts).softmax(dim=1), **CLOSE)


@pytest.mark.parametrize(
    ("family", "layer", "places"),
    [
        ("longformer", "longformer.embeddings", [1, 2, 3, 4]),  # It pads 6 tokens to 8.
        ("funnel", "funnel.encoder.blocks.1.0", [0, 1, 1, 2]),  # It pools them to 3.
    ],
)
def test_states_of_another_length_go_to_their_own_words(family, layer, places):
    model, tokenizer = build(family)
    text, seen = "a very good film", []
    with model.get_submodule(layer).register_forward_hook(lambda *call: seen.append(call[2])):
        own_logits(model, tokenizer, [text])
    states = seen[0][0] if isinstance(seen[0], tuple) else seen[0]
    assert states.shape[1] != 6
    _, found = read(model, [text], tokenizer, (layer,))
    assert_close(found, torch.nn.functional.layer_norm(states[:, places], (16,)), **CLOSE)


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_a_quantized_model_is_fitted_resumed_and_loaded(tmp_path, cue_model):
    model, tokenizer = cue_model
    small = quantized(model)
    for _ in range(2):
        assert_explains(fitted(small, tokenizer, checkpoint_dir=tmp_path / "fit"), small, tokenizer)
    for first, second in ((model, small), (small, model)):
        fitted(first, tokenizer).save_pretrained(tmp_path)
        loaded = FastSHAP.from_pretrained(tmp_path, second, tokenizer=tokenizer)
        assert_explains(loaded, second, tokenizer)


def _traced(model, inputs):
    return torch.jit.trace(model, example_kwarg_inputs=inputs, strict=False)


def _exported(model, inputs):
    return torch.export.export(model, (), inputs)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize(
    "convert", [lambda model, _: torch.compile(model, backend="eager"), _traced, _exported]
)
def test_compiled_traced_and_exported_models_work(convert, tmp_path):
    model, tokenizer = tiny("bert")
    inputs = tokenizer(TEXTS[:2], padding="max_length", max_length=20, return_tensors="pt")
    converted = convert(model.eval(), dict(inputs))
    fitted(converted, tokenizer).save_pretrained(tmp_path)
    loaded = FastSHAP.from_pretrained(tmp_path, converted, tokenizer=tokenizer)
    assert_explains(loaded, model, tokenizer)
