"""The explainer follows the model's device and precision. The GPU's tests skip without one."""

import copy
import warnings

import pytest
import torch
from torch import nn

from captum_amortized import AIM, L2X, FastAblation, FastSHAP
from captum_amortized.networks.sequences import FrozenVectors
from tests.helpers import context_of, correlation, quick_fit, rows

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def scores_of(explainer, texts, **options):
    return torch.tensor([s for x in explainer.explain(texts, **options) for s in x.scores])


def record_dtypes(module):
    found = set()
    module.register_forward_hook(lambda _module, _inputs, result: found.add(result.dtype))
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_fitted_explainer_follows_its_model(device, dtype, text_explainer, cue_texts):
    explainer, expected = copy.deepcopy(text_explainer), scores_of(text_explainer, cue_texts[:20])
    model = explainer.forward_func.model.to(device, dtype)
    [reader] = (m for m in explainer.networks.modules() if isinstance(m, FrozenVectors))
    ours, theirs = record_dtypes(reader.project), record_dtypes(model.classifier)
    assert correlation(scores_of(explainer, cue_texts[:20]), expected) > 0.99
    on_gpu = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    is_lowered = on_gpu or (device, dtype) == ("cpu", torch.bfloat16)
    assert (ours, theirs) == ({torch.bfloat16 if is_lowered else torch.float32}, {dtype})
    assert {p.dtype for p in explainer.networks.parameters()} == {torch.float32}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [AIM, FastAblation, L2X])
def test_a_fit_in_bfloat16_finds_the_cue(device, method, cue_model, cue_texts):
    explainer = method(cue_model[0].to(device, torch.bfloat16), tokenizer=cue_model[1])
    quick_fit(explainer, cue_texts, epochs=12, max_queries=3000)
    [found] = explainer.explain("the plot was quite awful", refine=2)
    assert found.top(1)[0][0] == "awful"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", [FastSHAP, L2X])
def test_images_in_bfloat16(device, method):
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).to(device, torch.bfloat16)
    images = rows(40, 1, 8, 8).to(device, torch.bfloat16)
    scores = quick_fit(method(net), images, epochs=1).attribute(images[:3])
    assert (scores.shape, scores.dtype, scores.device.type) == ((3, 1, 8, 8), torch.float32, device)
    assert scores.isfinite().all()


@needs_gpu
def test_waiting_for_the_gpu_does_not_grow_with_examples_or_features(cue_model, cue_texts):
    explainer = FastAblation(cue_model[0].cuda(), tokenizer=cue_model[1])
    quick_fit(explainer, cue_texts)

    def count_waits(texts):
        batch = explainer.forward_func.encode(texts)
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                explainer.explain(texts)
                explainer.attribute(batch.input_ids, **context_of(batch))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(waits)

    assert (
        0 < count_waits(["the film was superb " * 10] * 100) <= count_waits(["a superb film"] * 4)
    )
