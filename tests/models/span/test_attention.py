"""The first estimates of a span's words, against the attention that transformers returns."""

import copy

import pytest
import torch
import transformers as hf

from captum_amortized import Entity, FastAblation, TokenClassifier
from tests.helpers import quick_fit, text_models
from tests.helpers.inside import first_estimates

TEXTS = ["she flew to paris on a cold day", "the man from rome left", "so paris won"]
ENTITIES = [Entity(TEXTS[0], 12, 17), Entity(TEXTS[0], 0, 3), Entity(TEXTS[1], 13, 17)]


@torch.no_grad()
def shares_of_attention(model, tokenizer, entity):
    """Each other word's share of the entity's attention, over all layers and heads."""
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    tokens = tokenizer(entity.text, return_tensors="pt")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    mean = torch.cat(eager(**inputs, output_attentions=True).attentions).mean(dim=(0, 1))
    words = torch.tensor([-1 if x is None else x for x in tokens.word_ids()])
    own = tokens.char_to_word(entity.start)
    others = [word for word in range(int(words.max()) + 1) if word != own]
    amounts = torch.stack([mean[words == own][:, words == word].sum() for word in others])
    return (amounts / amounts.sum()).tolist()


def read_padding(_module, _inputs, logits):
    """Make a model's outputs depend on its padding, so that each length needs a call of its own."""
    return logits + logits.shape[1]


@pytest.mark.parametrize("reads_padding", [False, True])
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "deberta-v2", "gpt2"])
def test_first_estimates_are_in_proportion_to_the_entitys_attention(family, reads_padding):
    model, tokenizer = text_models.tagger(family)
    entities = ENTITIES[::2] if family == "gpt2" else ENTITIES  # Its first word sees no other.
    if reads_padding:
        model.classifier.register_forward_hook(read_padding)
    classifier = TokenClassifier(model, tokenizer)
    implementation = model.config._attn_implementation
    for entity, found in zip(entities, first_estimates(classifier, entities), strict=True):
        expected = shares_of_attention(model, tokenizer, entity)
        assert (found / found.sum()).tolist() == pytest.approx(expected, abs=1e-4)
    assert model.config._attn_implementation == implementation


@pytest.mark.parametrize(
    ("family", "settings"), [("fnet", {}), ("longformer", {"attention_window": 4})]
)
def test_a_model_without_plain_attention_has_first_estimates_of_zero(family, settings):
    tokenizer = text_models.tagger()[1]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes, **settings)
    model = hf.AutoModelForTokenClassification.from_config(config).eval()
    found = first_estimates(TokenClassifier(model, tokenizer), ENTITIES)
    assert [x.tolist() for x in found] == [[0.0] * 7, [0.0] * 7, [0.0] * 4]


@pytest.mark.parametrize("readout", [None, "ablation"])
def test_an_untrained_explainer_puts_the_most_attended_word_first(readout):
    model, tokenizer = text_models.tagger()
    explainer = FastAblation(model, tokenizer=tokenizer)
    quick_fit(explainer, text_models.texts(40), epochs=1, max_queries=200, learning_rate=1e-9)
    for entity, found in zip(ENTITIES, explainer.explain(ENTITIES, readout=readout), strict=True):
        shares = shares_of_attention(model, tokenizer, entity)
        assert found.scores.index(max(found.scores)) == shares.index(max(shares))
