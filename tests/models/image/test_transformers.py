"""Dropping a vision transformer's patches, and the evidence from its class token."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from captum.attr import FeatureAblation

from captum_amortized import FastAblation, ImageClassifier
from tests.helpers import quick_fit, rows
from tests.helpers.images import CONFIGS, PATCH, PROCESSOR, SIDE, planted, untrained
from tests.helpers.inside import encoded

PIXELS = rows(6, 3, SIDE, SIDE)


def transformer(family):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, architectures=[], **CONFIGS["vit"])
    model = hf.AutoModelForImageClassification.from_config(config, attn_implementation="eager")
    torch.nn.init.normal_(model.base_model.embeddings.cls_token)  # DeiT's begins as zero.
    return model.eval()


def dropping(model, pixels=PIXELS, **options):
    return encoded(ImageClassifier(model, PROCESSOR, removal="drop", **options), pixels)


def with_unseen_patches(model, pixels, keep):
    """The logits when no token may attend to the removed patches."""
    if "attention_mask" not in inspect.signature(model.base_model.forward).parameters:
        pytest.skip("this version of transformers cannot mask patches")
    n_leading = 2 if model.config.model_type == "deit" else 1
    return model(pixels, attention_mask=F.pad(keep, (n_leading, 0), value=True)).logits


@pytest.mark.parametrize("family", ["vit", "deit"])
@torch.no_grad()
def test_a_dropped_patch_is_one_that_nothing_attends_to(family):
    model = transformer(family)
    wrapped, features = dropping(model)
    keep = rows(6, 16, seed=1) > torch.tensor([0, 0, 0.5, -0.5, 9, -9])[:, None]
    found = wrapped.predict(features, keep)
    assert torch.allclose(found, with_unseen_patches(model, PIXELS, keep), atol=1e-5)
    # Captum's methods remove a patch by setting it to zero.
    assert torch.allclose(wrapped.forward_func(features.remove(keep)[0]), found, atol=1e-5)
    assert not model.base_model.embeddings._forward_hooks


@torch.no_grad()
def test_a_large_patch_drops_all_its_tokens_and_saves_their_cost():
    model = transformer("vit")
    wrapped, features = dropping(model, patch_size=2 * PATCH)
    keep = torch.tensor([[True, False, False, True]]).expand(6, -1)
    tokens = keep.view(6, 2, 2).repeat_interleave(2, 1).repeat_interleave(2, 2).flatten(1)
    expected = with_unseen_patches(model, PIXELS, tokens)
    assert torch.allclose(wrapped.predict(features, keep), expected, atol=1e-5)
    costs = wrapped.costs(features)
    assert torch.equal(2 * costs.of(torch.arange(6), keep), costs.whole)


@torch.no_grad()
def test_a_patch_that_really_is_zero_stays_in_the_prediction():
    model, pixels = transformer("vit"), PIXELS.clone()
    pixels[..., :PATCH, :] = 0
    wrapped, features = dropping(model, pixels)
    for keep in (None, features.valid):
        assert torch.allclose(wrapped.predict(features, keep), model(pixels).logits, atol=1e-5)


def test_the_removal_is_saved_and_reaches_captums_methods(tmp_path):
    model = transformer("vit")
    classifier = ImageClassifier(model, PROCESSOR, removal="drop")
    explainer = quick_fit(FastAblation(classifier), planted(30)[0], max_queries=200, epochs=1)
    explainer.save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, model, tokenizer=PROCESSOR)
    assert torch.equal(loaded.attribute(PIXELS / 9), explainer.attribute(PIXELS / 9))
    mask = classifier.feature_mask(PIXELS)
    found = FeatureAblation(loaded.forward_func).attribute(PIXELS, target=0, feature_mask=mask)
    without_first = with_unseen_patches(model, PIXELS, torch.arange(16).expand(6, -1) > 0)
    assert torch.allclose(
        found[:, 0, 0, 0], (model(PIXELS).logits - without_first)[:, 0], atol=1e-5
    )
    with pytest.raises(ValueError, match="fitted with removal='drop'"):
        FastAblation.from_pretrained(tmp_path, ImageClassifier(model, PROCESSOR))


def test_what_cannot_be_dropped_is_refused():
    with pytest.raises(ValueError, match="needs a ViT or a DeiT; got a swin"):
        dropping(untrained("swin"))
    with pytest.raises(ValueError, match=r"multiple of the model's own .* 8; got 12"):
        dropping(untrained("vit"), patch_size=12)
    with pytest.raises(ValueError, match="removal must be"):
        ImageClassifier(untrained("vit"), removal="blur")
    with pytest.raises(ValueError, match="has no baseline"):
        FastAblation(ImageClassifier(untrained("vit"), removal="drop")).fit(PIXELS, baselines=1.0)


@pytest.mark.parametrize("family", ["vit", "deit"])
@torch.no_grad()
def test_the_evidence_has_the_models_own_attention(family):
    model = transformer(family)
    wrapped, features = dropping(model)
    n_maps = wrapped.info.n_evidence
    found = wrapped.read(features, wrapped.info.hidden_layers)[1][..., 3 - n_maps]
    logs = model(PIXELS, output_attentions=True).attentions[0][:, :, 0, -16:].mean(dim=1).log()
    assert torch.allclose(found, F.layer_norm(logs, (16,), eps=0), atol=1e-3)
