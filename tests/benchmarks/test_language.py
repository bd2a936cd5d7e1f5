"""The language benchmark's peers, on a small model whose sources are known."""

import copy
import json

import pytest
import torch

from benchmarks import data, language, passages
from benchmarks import language_peers as peers
from captum_amortized import LanguageModel
from tests.helpers import quick_fit
from tests.helpers.language_models import own_log_probability, planted_prompts, reader

PROMPTS = planted_prompts(3, seed=2)


def linear_map(model, inputs):
    explainer = quick_fit(peers.LinearMap(model), planted_prompts(20), max_queries=200)
    return [torch.tensor(x.scores) for x in explainer.explain(inputs)]


@pytest.mark.parametrize("peer", [peers.leave_one_out, peers.captum_ablation])
def test_single_deletions_are_the_models_own(peer):
    model, prompt = LanguageModel(*reader()), PROMPTS[0]
    contexts = [
        prompt.context.replace(x, "").replace("  ", " ").strip()
        for x in model.encode([prompt]).features(0)
    ]
    whole, *values = (
        own_log_probability(*reader(), x, prompt.answer) for x in (prompt.context, *contexts)
    )
    torch.testing.assert_close(
        peer(model, [prompt])[0], whole - torch.stack(values), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "peer", [peers.lasso, peers.shared_words, peers.mean_attention, linear_map]
)
def test_each_peer_ranks_a_source_first(peer, monkeypatch):
    monkeypatch.setattr(data, "stopwords", list)
    model = LanguageModel(*reader())
    for row, scores in enumerate(peer(model, PROMPTS)):
        top = model.encode(PROMPTS).features(row)[scores.argmax()]
        assert top[:-1].split()[-1] in PROMPTS[row].answer


def test_a_remembering_model_computes_once_and_leaves_the_given_model_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "CACHE", tmp_path)
    (model, tokenizer), asked = copy.deepcopy(reader()), planted_prompts(2, answered=False)
    first, plain = language.Remembering(model, tokenizer), LanguageModel(model, tokenizer)
    answered = first.answer(asked)
    expected = peers.leave_one_out(plain, answered)
    torch.testing.assert_close(peers.leave_one_out(first, answered), expected)
    assert "generate" not in vars(model)

    monkeypatch.setattr(model, "generate", None)
    later = language.Remembering(model, tokenizer)
    assert later.answer(asked) == answered
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: pytest.fail("It ran."))
    torch.testing.assert_close(peers.leave_one_out(later, answered), expected)


@pytest.mark.filterwarnings("ignore::benchmarks.checksums.DifferentData")
def test_an_xquad_prompt_has_its_paragraph_and_one_from_another_article(tmp_path, monkeypatch):
    qa = {"answers": [{"text": "On", "answer_start": 0}]}
    articles = [
        {"title": x, "paragraphs": [{"context": f"On {x}.", "qas": [qa | {"question": f"{x}? "}]}]}
        for x in ("Warsaw", "Oxygen", "Kenya")
    ]
    (tmp_path / "xquad.json").write_text(json.dumps({"data": articles}))
    monkeypatch.delenv("CAPTUM_AMORTIZED_DATA", raising=False)
    monkeypatch.setattr(data, "fetch", lambda _: tmp_path / "xquad.json")
    found = {x.question: set(x.context) for x in passages.prompts("xquad", "test", 5)}
    assert found == dict.fromkeys(("Warsaw?", "Oxygen?"), frozenset({"On Warsaw.", "On Oxygen."}))


@pytest.mark.parametrize(
    ("name", "size"), [("xquad", 2), ("natural_questions", 2), ("hotpotqa", 10)]
)
def test_every_data_set_gives_prompts_of_several_documents(name, size, data_folder):
    assert [len(x.context) for x in passages.prompts(name, "test", 2)] == [size, size]
