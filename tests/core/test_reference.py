"""Every fit and every load compares the explained prediction with the user's own."""

import pytest
import torch
import transformers

from captum_amortized import FastSHAP
from tests.helpers import linear, quick_fit, rows


def test_randomness_is_blamed_only_when_identical_calls_differ():
    with pytest.raises(ValueError, match="identical calls gave different outputs"):
        quick_fit(FastSHAP(lambda x: linear(x) + torch.randn(len(x), 3)), rows(30))
    with pytest.raises(ValueError, match="depends on the other examples") as refusal:
        quick_fit(FastSHAP(lambda x: linear(x - x.mean(dim=0))), rows(30))
    assert "random" not in str(refusal.value)


def test_a_mismatch_refuses_a_fit_and_a_load(cue_model, cue_texts, tmp_path):
    class Overruling(transformers.TextClassificationPipeline):
        def preprocess(self, _text, **options):
            return super().preprocess("an awful film", **options)

    model, tokenizer = cue_model
    quick_fit(FastSHAP(model, tokenizer=tokenizer), cue_texts, epochs=1).save_pretrained(tmp_path)
    pipeline = Overruling(model=model, tokenizer=tokenizer, device="cpu")
    with pytest.raises(ValueError, match="own preprocess"):
        quick_fit(FastSHAP(pipeline), cue_texts)
    with pytest.raises(ValueError, match=r"own preprocess.*check_model=False"):
        FastSHAP.from_pretrained(tmp_path, pipeline)
