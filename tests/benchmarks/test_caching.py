import copy
from dataclasses import replace

import pytest
import torch
from captum.attr import Lime
from torch.testing import assert_close

from benchmarks import data
from benchmarks.caching import remember_answers
from benchmarks.texts import Slow
from captum_amortized import TextClassifier

TEXTS = ["the film was lovely", "awful", "a dreary story"]


@pytest.fixture
def counted(cue_model, tmp_path, monkeypatch):
    """Returns a new copy of the model, and the list of how many rows it computed in each call."""
    monkeypatch.setattr(data, "CACHE", tmp_path)

    def make():
        model, sizes = copy.deepcopy(cue_model[0]), []
        model.get_input_embeddings().register_forward_hook(lambda _, __, y: sizes.append(len(y)))
        return model, sizes

    return make


def test_a_remembering_model_gives_the_same_outputs_and_computes_each_row_once(counted, cue_model):
    def call(model, texts, **options):
        return model(**cue_model[1](texts, padding=True, return_tensors="pt"), **options)

    expected = call(cue_model[0], TEXTS, output_hidden_states=True)
    model, sizes = counted()
    call(remember_answers(model), ["awful", "awful"], output_hidden_states=True)
    found = call(model, TEXTS, output_hidden_states=True)
    assert sizes == [1, 2]
    assert_close(found.logits, expected.logits)
    for layer, wanted in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_close(layer[:, :3], wanted[:, :3])

    later, sizes = counted()
    assert_close(call(remember_answers(later), TEXTS[1:]).logits, expected.logits[1:])
    assert sizes == []


def test_cached_scores_serve_only_the_same_settings_model_and_target(counted, cue_model):
    (model, sizes), lime = counted(), Slow(Lime, {"n_samples": 8})

    def is_computed(method, target=1, **settings):
        sizes.clear()
        method.run(TextClassifier(model, cue_model[1], **settings), TEXTS[:1], [target])
        return bool(sizes)

    assert [is_computed(lime), is_computed(lime)] == [True, False]
    assert is_computed(replace(lime, keywords={"n_samples": 9}))
    assert is_computed(replace(lime, removal="mask"))
    assert is_computed(lime, target=0)
    assert is_computed(lime, max_length=4)
    with torch.no_grad():
        model.classifier.weight += 1
    assert is_computed(lime)
