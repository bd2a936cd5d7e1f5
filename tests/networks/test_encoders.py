"""Recurrent and Hugging Face encoders, windows, and what a rationale's predictor can see."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from captum_amortized import A2R, RNP, SEAT, FastSHAP, HardKuma, ThreePlayer
from captum_amortized.networks import MaskedPredictor
from captum_amortized.networks.encoders import Windows
from captum_amortized.text.features import batch_features
from captum_amortized.training import Batch, cache
from tests.helpers import families, labelled_texts, own_fit, quick_fit, rows


def batch_of(explainer, texts):
    features = batch_features(explainer.forward_func.encode(texts))
    return Batch(features, explainer._fitted().runner, ())


@pytest.mark.quick
def test_windows_are_even_and_skip_gaps():
    present = torch.tensor([[1, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0]]).bool()
    windows = Windows.cut(present, 4)
    listed = [x[filled].tolist() for x, filled in zip(windows.places, windows.filled, strict=True)]
    assert listed == [[0, 1, 3], [4, 5], [13]]
    assert windows.reversed().places[windows.filled].tolist() == [3, 1, 0, 5, 4, 13]
    values = rows(3, 6, 2)
    assert torch.equal(windows.scatter(windows.gather(values)), values * present[..., None])


@pytest.mark.quick
def test_the_recurrent_encoder_is_torchs_bidirectional_gru():
    explainer = own_fit(A2R(None, width=6))
    encoder = explainer.networks["generator"].backbone
    reference = torch.nn.GRU(64, 3, bidirectional=True)
    for layer, suffix in zip(encoder.directions, ("", "_reverse"), strict=True):
        for name, weight in layer.named_parameters():
            getattr(reference, name + suffix).data = weight.data
    batch = batch_of(explainer, ["a lovely film", "the plot was quite dreary"])
    vectors = F.layer_norm(encoder.embed(batch)[0, :3], (64,))
    assert_close(encoder(batch)[0, :3], reference(vectors)[0])


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
@pytest.mark.parametrize("finetune", [False, True])
def test_a_long_text_is_encoded_as_its_windows_would_be_alone(family, finetune):
    model, tokenizer = families.tiny(family)
    explainer = A2R(
        None, backbone=model, tokenizer=tokenizer, granularity="token", finetune=finetune
    )
    own_fit(explainer, 20, learning_rate=1e-12)
    encoder, halves = explainer.networks["generator"].backbone, (" good film" * 20, " bad" * 40)
    encoder._project = lambda states: states
    with torch.no_grad():
        encoded = tokenizer(halves, return_tensors="pt")
        expected = model.eval().base_model(**encoded).last_hidden_state[:, 1:-1].flatten(0, 1)
        found = encoder(batch_of(explainer, ["".join(halves), "no"]))[0]
    assert_close(found, F.layer_norm(expected, (16,)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", [A2R, RNP, ThreePlayer, HardKuma])
@pytest.mark.parametrize("kind", ["words", "sentences", "frozen", "fine-tuned"])
def test_unselected_text_cannot_reach_the_predictor(method, kind, cue_model):
    keywords = {"granularity": "sentence"} if kind == "sentences" else {}
    if kind in ("frozen", "fine-tuned"):
        keywords = {
            "backbone": cue_model[0],
            "tokenizer": cue_model[1],
            "finetune": kind != "frozen",
        }
    explainer = own_fit(method(None, window=5, **keywords), 30)
    texts = ["awful\nlovely\nthe\nfilm\nplot\nwas", "overlong\nlovely\nsuperb\nfilm\noverture\nwas"]
    keep = torch.tensor([[0, 1, 0, 1, 0, 1]])
    for network in explainer.networks.values():
        if isinstance(network, MaskedPredictor):
            first, second = (network(batch_of(explainer, [x]), keep) for x in texts)
            assert torch.equal(first, second)
            assert not torch.equal(first, network(batch_of(explainer, texts[:1]), 1 - keep))


@pytest.mark.parametrize("finetune", [False, True])
def test_the_users_encoder_is_never_changed_or_saved_needlessly(finetune, cue_model):
    encoder, tokenizer = cue_model[0].bert.train(), cue_model[1]
    before = copy.deepcopy(encoder.state_dict())
    explainer = own_fit(SEAT(None, backbone=encoder, tokenizer=tokenizer, finetune=finetune), 40)
    assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert encoder.training
    assert all(p.grad is None for p in encoder.parameters())
    saved = explainer.networks["stable"].encoder.state_dict()
    assert not any("word_embeddings" in name for name in saved)
    name = "encoder.layer.0.output.dense.weight"
    assert not saved[f"module.{name}"].equal(before[name]) if finetune else len(saved) == 2


@pytest.mark.parametrize(("room", "passes"), [(2**30, 1), (0, 3)])
def test_a_frozen_encoder_reads_each_text_once_if_there_is_room(
    room, passes, cue_model, monkeypatch
):
    monkeypatch.setattr(cache, "CACHE_BYTES", room)
    encoder, texts_read = cue_model[0].bert, []
    encoder.register_forward_hook(lambda *call: texts_read.append(len(call[2].last_hidden_state)))
    totals = []
    for epochs in (1, 3):
        texts_read.clear()
        own_fit(A2R(None, backbone=encoder, tokenizer=cue_model[1]), 50, epochs=epochs)
        totals.append(sum(texts_read))
    assert totals[1] - totals[0] == (passes - 1) * 45


@pytest.mark.parametrize("method", [FastSHAP, RNP])
def test_an_encoder_can_be_the_backbone_beside_a_model(method, cue_model):
    model, tokenizer = cue_model
    explainer = method(model, tokenizer=tokenizer, backbone=copy.deepcopy(model.bert))
    quick_fit(explainer, labelled_texts(60)[0], epochs=1)
    calls = []
    explainer.networks.apply(lambda m: m.register_forward_hook(lambda m, *_: calls.append(m)))
    assert len(explainer.explain("a lovely film")[0].scores) == 3
    assert any(type(m).__name__.endswith(("FineTunedEncoder", "FrozenEncoder")) for m in calls)
    with pytest.raises(ValueError, match="reads texts"):
        quick_fit(method(lambda x: x[:, :2], backbone=model.bert), rows(40))
