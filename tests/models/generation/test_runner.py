"""Log-probabilities and attention, against each architecture's own call on one prompt."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from captum_amortized import LanguageModel, Prompt
from captum_amortized.core.batch import TokenStates
from captum_amortized.core.runner import QueryRunner
from captum_amortized.models.generation.prefixes import plan_calls
from tests.helpers import inside
from tests.helpers.language_models import (
    FAMILIES,
    FILLERS,
    QUESTION,
    own_call,
    own_log_probability,
    plain_text,
    tiny_lm,
)

LONG = [*FILLERS * 4, "It was red."]
PROMPTS = [
    Prompt(" ".join(LONG), QUESTION, "red. owl."),
    Prompt(" ".join(LONG[:-5]), QUESTION, "Nobody came to lunch"),
    Prompt(" ".join(LONG[1:4]), QUESTION, "blue"),
    Prompt(" ".join(LONG[2:4]), QUESTION, "a dog"),
]


def encoded(model, tokenizer, prompts=PROMPTS, **keywords):
    return inside.encoded(LanguageModel(model, tokenizer, **keywords), prompts)


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: counts.append(x[0].numel()))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_deleting_sentences_gives_the_models_own_answer_to_the_shorter_text(family):
    model, tokenizer = tiny_lm(family)
    explained, features = encoded(model, tokenizer, PROMPTS[:1])
    keep = torch.rand(12, len(LONG)) < torch.linspace(0, 1, 12)[:, None]
    keep[:6, :12] = True  # Long shared prefixes, beyond any sliding window.
    keep[7] = False
    found = QueryRunner(explained).raw(features, keep, torch.zeros(12, dtype=torch.long))
    contexts = (" ".join(x for x, kept in zip(LONG, row, strict=True) if kept) for row in keep)
    expected = [own_log_probability(model, tokenizer, x, "red. owl.") for x in contexts]
    torch.testing.assert_close(found[:, 0], torch.stack(expected), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_states_are_each_heads_attention_from_each_token_to_each_sentence(family):
    model, tokenizer = tiny_lm(family)
    explained, features = encoded(model, tokenizer)
    raw, packed = explained.read(features, (0,))
    states, eager = TokenStates.of(packed, features.valid), copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    if family == "t5":
        eager.decoder.set_attn_implementation("eager")
    for row, prompt in enumerate(PROMPTS):
        answer = " " * (family != "t5") + prompt.answer
        text = plain_text(prompt.context)
        values, outputs = own_call(eager, tokenizer, text, answer, output_attentions=True)
        count, ids = len(values), tokenizer(text)["input_ids"]
        layers = outputs.cross_attentions if family == "t5" else outputs.attentions
        weights = torch.cat(layers, dim=1)[0, :, -count:]
        ends = [i + 1 for i, x in enumerate(ids) if tokenizer.decode(x) in (":", ".")][:-2]
        sums = torch.stack([weights[..., a:b].sum(dim=2).T for a, b in zip(ends, ends[1:])])  # noqa: B905, RUF007
        found = states.links[row, : len(sums), :count, : len(weights)]
        torch.testing.assert_close(found, sums, atol=2e-5, rtol=1e-3)
        torch.testing.assert_close(states.whole[row, :count], values)
        torch.testing.assert_close(raw[row, 0], values.sum())
        empty = own_call(eager, tokenizer, plain_text(""), answer)[0]
        torch.testing.assert_close(states.empty[row, :count], empty)
        assert states.present[row].sum() == count


def test_the_links_end_with_each_sentences_share_of_the_matching_words():
    prompt = Prompt("I saw a fox. It was a cat. Nobody saw a cat.", "It was?", "saw a cat")
    explained, features = encoded(*tiny_lm(), [prompt])
    links = TokenStates.of(explained.read(features, (0,))[1], features.valid).links
    expected = [[0, 0, 0, 0, 1 / 3], [0.5, 0.5, 0, 1, 1 / 3], [0.5, 0.5, 1, 0, 1 / 3]]
    torch.testing.assert_close(links[0, :, 2, -5:], torch.tensor(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "t5"])
def test_labels_of_several_tokens_get_their_whole_log_probabilities(family):
    model, tokenizer = tiny_lm(family)
    labels = ["red cat", "owl", "blue fox again", "red dog", "dog"]
    prompts = [Prompt(x.context, QUESTION) for x in PROMPTS]
    explained, features = encoded(model, tokenizer, prompts, labels=labels)
    expected = [
        [own_log_probability(model, tokenizer, x.context, y) for y in labels] for x in prompts
    ]
    torch.testing.assert_close(explained.predict(features), torch.tensor(expected))
    raw, states = explained.read(features, (1,))
    torch.testing.assert_close(raw, torch.tensor(expected))

    text = plain_text(prompts[1].context)
    outputs = own_call(model, tokenizer, text, "x", output_hidden_states=True)[1]
    hidden = (outputs.get("encoder_hidden_states") or outputs.hidden_states)[1][0]
    start = [tokenizer.decode(x) for x in tokenizer(text)["input_ids"]].index(":") + 1
    first_sentence = torch.layer_norm(hidden[start : start + 5].mean(dim=0), (16,))
    torch.testing.assert_close(states[1, 0, :16], first_sentence, atol=1e-4, rtol=1e-4)


def test_leaving_each_sentence_out_computes_about_half_of_the_tokens():
    model, tokenizer = tiny_lm()
    context = " ".join(f"{i} {' '.join(x[:-1] for x in FILLERS * 2)}." for i in range(12))
    explained, features = encoded(model, tokenizer, [Prompt(context, QUESTION, "red")])
    queries = features, ~torch.eye(12, dtype=torch.bool), torch.zeros(12).long()
    QueryRunner(explained).raw(*queries)  # The first call is compared with a plain one.
    counts, rows_of_logits = count_tokens(model), []
    model.lm_head.register_forward_hook(lambda *x: rows_of_logits.append(x[2].shape[1]))
    QueryRunner(explained).raw(*queries)
    assert sum(counts) < 0.65 * 11 * features.inputs[0].shape[1]
    assert set(rows_of_logits) == {1}


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_reading_holds_no_tensor_that_is_quadratic_in_the_context(implementation):
    model, tokenizer = tiny_lm()
    model.set_attn_implementation(implementation)
    prompt = Prompt(" ".join(FILLERS * 50), QUESTION, "red. owl.")
    explained, features = encoded(model, tokenizer, [prompt])
    explained.read(features, (0,))  # The first call is compared with a plain one.
    with LargestTensor() as largest:
        explained.read(features, (0,))
    length = features.inputs[0].shape[1]
    assert length < largest.size < length**2 / 2


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_and_the_tokenizer_are_left_as_they_were(family):
    model, tokenizer = tiny_lm(family)
    tokenizer.backend_tokenizer.enable_truncation(8)

    def state():
        modules = [
            (
                sorted(vars(x)),
                x.training,
                len(x._forward_hooks),
                vars(getattr(x, "config", x)).get("_attn_implementation_internal"),
            )
            for x in model.modules()
        ]
        settings = model.config.to_dict(), model.generation_config.to_dict()
        return (
            modules,
            settings,
            tokenizer.backend_tokenizer.to_str(),
            torch.get_rng_state().tolist(),
        )

    before = state()
    wrapper = LanguageModel(model, tokenizer, max_new_tokens=2)
    explained, features = encoded(model, tokenizer, wrapper.answer([Prompt("It was red.", "Why?")]))
    explained.read(features, (0,))
    assert features.inputs[0].shape[1] > 8
    assert state() == before
    pickle.dumps(model)


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), min_size=1, max_size=12),
    st.integers(1, 5),
)
def test_a_plan_runs_each_sequence_once_on_a_prefix_that_is_really_its_own(blocks, max_rows):
    sequences = [torch.tensor(x).repeat_interleave(7) for x in blocks]
    done = []
    for call in plan_calls(sequences, [len(x) - 2 for x in sequences], 64, max_rows):
        assert len(call.rows) <= max_rows
        for row, donor, count in zip(call.rows, call.donors, call.n_cached, strict=True):
            assert count <= len(sequences[row]) - 2
            assert count + call.n_new >= len(sequences[row])
            if count:
                assert donor in done
                assert torch.equal(sequences[donor][:count], sequences[row][:count])
        done += call.rows
    assert sorted(done) == list(range(len(sequences)))
