"""What is explained is what the user's own call of a language model gives."""

import math

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from captum_amortized import FastAblation, LanguageModel, Prompt
from tests.helpers import quick_fit
from tests.helpers.architectures import CAUSAL, plain_log_probability, random_lm
from tests.helpers.language_models import FILLERS, QUESTION, plain_text, planted_prompts

ANSWER = "red. owl"
SENTENCES = [*FILLERS * 2, "It was red."]
CONTEXTS = [" ".join(SENTENCES[:count]) for count in (13, 1, 9, 4)]


def fitted(model, inputs=None):
    return quick_fit(FastAblation(model), inputs or planted_prompts(3), epochs=1, max_queries=100)


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def own_values(model, tokenizer, contexts):
    answer = ids_of(tokenizer, f" {ANSWER}")
    return [plain_log_probability(model, tokenizer.encode(plain_text(x)), answer) for x in contexts]


def asked(contexts, answer=ANSWER):
    return [Prompt(x, QUESTION, answer) for x in contexts]


def outputs(wrapper, prompts):
    batch = wrapper.encode(prompts)
    return wrapper(batch.input_ids, *batch.additional_forward_args)


def assert_like_plain_calls(model, tokenizer):
    """Compare padded batches, removals that share a prefix, and the calls that read attention."""
    wrapper = LanguageModel(model, tokenizer)
    expected = pytest.approx(own_values(model, tokenizer, CONTEXTS), abs=2e-3)
    assert outputs(wrapper, asked(CONTEXTS))[:, 0].tolist() == expected

    starts = [13, 12, 10, 7]  # Each row loses up to three sentences, from this one on.
    batch = wrapper.encode(asked(CONTEXTS[:1] * len(starts)))
    place = batch.feature_mask - 1 - torch.tensor(starts)[:, None]
    ids = batch.baselines.where((place >= 0) & (place < 3), batch.input_ids)
    shorter = [" ".join(SENTENCES[:i] + SENTENCES[i + 3 :]) for i in starts]
    found = wrapper(ids, *batch.additional_forward_args)[:, 0].tolist()
    assert found == pytest.approx(own_values(model, tokenizer, shorter), abs=2e-3)

    explanations = fitted(wrapper).explain(asked(CONTEXTS))
    assert [x.value for x in explanations] == expected
    assert all(math.isfinite(score) for x in explanations for score in x.scores)


@pytest.mark.parametrize("family", CAUSAL)
def test_every_architecture_is_explained_by_its_plain_forward_pass(family):
    assert_like_plain_calls(*random_lm(family))


def test_rotations_that_change_with_the_length_are_those_of_each_prompt_alone():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 9.0]}
    lengths = {"max_position_embeddings": 512, "original_max_position_embeddings": 70}
    model, tokenizer = random_lm("phi3", rope_parameters=rope | {"rope_theta": 100.0}, **lengths)
    assert len(tokenizer.encode(plain_text(CONTEXTS[2]))) < 66
    assert len(tokenizer.encode(plain_text(CONTEXTS[0]))) > 70
    assert_like_plain_calls(model, tokenizer)


@pytest.mark.parametrize("kind", ["yarn", "dynamic"])
def test_scaled_rotations_let_a_prompt_be_longer_than_the_original_positions(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 64} if kind == "yarn" else {}
    settings = {"rope_parameters": rope, "max_position_embeddings": 64}
    found = outputs(LanguageModel(*random_lm(**settings)), asked(CONTEXTS))[:, 0].tolist()
    # A dynamic model remembers its longest input, so each own call gets a fresh one.
    expected = [own_values(*random_lm(**settings), [x])[0] for x in CONTEXTS]
    assert found == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("adapter", ["ia3", "activated"])
def test_adapters_are_part_of_the_explained_model(adapter):
    peft = pytest.importorskip("peft")
    model, tokenizer = random_lm()
    bare = own_values(model, tokenizer, CONTEXTS[:1])
    if adapter == "ia3":
        config = peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False)
    else:  # It starts in the context, so a removal moves the place where it starts.
        start = {"alora_invocation_tokens": ids_of(tokenizer, " plays the")}
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **start)
    model = peft.get_peft_model(model, config).eval()
    assert own_values(model, tokenizer, CONTEXTS[:1]) != pytest.approx(bare, abs=0.01)
    assert_like_plain_calls(model, tokenizer)


def test_the_outermost_module_is_the_one_that_is_called():
    class Cooled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids, **options):
            result = self.inner(input_ids=input_ids, **options)
            result.logits = result.logits * 3
            return result

    model, tokenizer = random_lm()
    assert_like_plain_calls(Cooled(model), tokenizer)


def test_a_model_that_reads_its_padding_gets_none():
    model, tokenizer = random_lm()
    model.model.embed_tokens.register_forward_hook(lambda _, __, x: x + x.roll(1, dims=1))
    found = outputs(LanguageModel(model, tokenizer), asked(CONTEXTS))[:, 0].tolist()
    assert found == pytest.approx(own_values(model, tokenizer, CONTEXTS), abs=2e-3)


def chat(before_answer, opening):
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<s>user\n{{ m.content }}</s>"
        "{% else %}" + before_answer + "{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


@pytest.mark.parametrize(
    ("before_answer", "opening"),
    [
        pytest.param("Bot: ", "Bot:", id="a space"),
        pytest.param("<s>bot<s>final:", "<s>bot", id="a channel"),
        pytest.param("<s>bot<think></think>", "<s>bot<think>", id="a thought"),
    ],
)
def test_answers_and_labels_are_scored_as_the_assistants_turn(before_answer, opening):
    model, tokenizer = random_lm()
    tokenizer.chat_template = chat(before_answer, opening)
    before = f"<s>user\n{CONTEXTS[3]}</s>{before_answer}"
    prompt, labels = ids_of(tokenizer, before.rstrip()), ["blue", "white fox"]
    expected = [
        plain_log_probability(model, prompt, ids_of(tokenizer, before + x)[len(prompt) :])
        for x in labels
    ]
    writer = LanguageModel(model, tokenizer, template="{context}")
    answers = outputs(writer, [Prompt(CONTEXTS[3], answer=x) for x in labels])
    assert answers[:, 0].tolist() == pytest.approx(expected, abs=1e-3)
    judge = LanguageModel(model, tokenizer, template="{context}", labels=labels)
    shares = outputs(judge, CONTEXTS[3:])[0].log_softmax(dim=0)
    torch.testing.assert_close(shares, torch.tensor(expected).log_softmax(dim=0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("written", ["red", "red cat", "red cat was late"])
def test_among_labels_that_begin_alike_the_one_that_the_model_writes_wins(written):
    model, tokenizer = random_lm()
    script = [ids_of(tokenizer, ":")[0], *ids_of(tokenizer, f" {written}"), 1]
    following, read = torch.ones(len(tokenizer), dtype=torch.long), []
    following[script[:-1]] = torch.tensor(script[1:])

    def follow_script(_module, _inputs, logits):
        wanted = following[read[-1][:, -logits.shape[1] :]]
        return logits + 20 * torch.nn.functional.one_hot(wanted, logits.shape[2])

    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: read.append(ids[0]))
    model.lm_head.register_forward_hook(follow_script)
    labels = ["red cat was late", "red", "owl", "red cat"]
    judge = LanguageModel(model, tokenizer, labels=labels)
    shares = outputs(judge, asked(CONTEXTS[1:], None)).softmax(dim=1)
    assert (shares[:, labels.index(written)] > 0.99).all()


def pipeline_answers(**settings):
    model, tokenizer = random_lm()
    settings = {"max_new_tokens": 6, "do_sample": False, "device": "cpu"} | settings
    pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer, **settings)
    own = (pipeline(plain_text(x), return_full_text=False) for x in CONTEXTS[1:])
    return pipeline, [x[0]["generated_text"].strip() for x in own]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"repetition_penalty": 0.2},
        {"sequence_bias": [[[40], 3.0], [[40, 41], 30.0]]},
        {"begin_suppress_tokens": list(range(2, 300))},
        {"forced_eos_token_id": 50},
        {"eos_token_id": 1, "exponential_decay_length_penalty": (1, 9.0)},
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_a_pipelines_settings_decide_the_answer(settings):
    pipeline, expected = pipeline_answers(**settings)
    assert expected != pipeline_answers()[1]
    assert [x.answer for x in LanguageModel(pipeline).answer(asked(CONTEXTS[1:], None))] == expected


def test_the_models_own_least_length_does_not_count_a_batchs_padding():
    model, tokenizer = random_lm()
    prompts = [tokenizer(plain_text(x), return_tensors="pt") for x in CONTEXTS[:2]]
    model.generation_config.min_length = prompts[1].input_ids.shape[1] + 3
    model.generation_config.sequence_bias = [[[1], 50.0]]  # It ends as early as it may.
    own = (model.generate(**x, max_new_tokens=6)[0, x.input_ids.shape[1] :] for x in prompts)
    expected = [tokenizer.decode(x, skip_special_tokens=True).strip() for x in own]
    assert expected[1]
    found = LanguageModel(model, tokenizer, max_new_tokens=6).answer(asked(CONTEXTS[:2], None))
    assert [x.answer for x in found] == expected


@pytest.mark.parametrize(
    ("family", "start"), [("bart", [1, 0]), ("pegasus", [7]), ("mt5", [9, 30])]
)
def test_a_decoder_starts_with_the_tokens_that_generate_starts_with(family, start):
    model, tokenizer = random_lm(family, decoder_start_token_id=1)
    model.generation_config.decoder_start_token_id = start[0]
    model.generation_config.forced_bos_token_id = start[1] if start[1:] else None
    answer, expected = ids_of(tokenizer, ANSWER), []
    for context in CONTEXTS:
        ids = torch.tensor([tokenizer.encode(plain_text(context))])
        assert model.generate(ids, max_new_tokens=2)[0, : len(start)].tolist() == start
        logits = model(ids, decoder_input_ids=torch.tensor([start + answer[:-1]])).logits.detach()
        values = logits[0, -len(answer) :].log_softmax(dim=1)[range(len(answer)), answer]
        expected.append(float(values.sum()))
    found = fitted(LanguageModel(model, tokenizer)).explain(asked(CONTEXTS))
    assert [x.value for x in found] == pytest.approx(expected, abs=2e-3, rel=1e-5)


def test_a_prompt_that_just_fits_is_read_and_one_more_token_is_refused():
    model, tokenizer = random_lm("gpt2")
    size = len(tokenizer.encode(f"{plain_text(CONTEXTS[0])} {ANSWER}"))
    model, _ = random_lm("gpt2", n_positions=size)
    wrapper = LanguageModel(model, tokenizer)
    found = outputs(wrapper, asked(CONTEXTS[:1]))[:, 0].tolist()
    assert found == pytest.approx(own_values(model, tokenizer, CONTEXTS[:1]), abs=1e-3)
    with pytest.raises(ValueError, match=rf"{size} positions.*row 1\b"):
        wrapper.encode(asked([CONTEXTS[1], f"{CONTEXTS[0]} red red"]))


@pytest.mark.parametrize("place", ["context", "question", "answer"])
def test_a_huge_prompt_is_refused_before_its_tokens_are_all_counted(place):
    model, tokenizer = random_lm(max_position_embeddings=128)
    parts = {"context": "It was red.", "question": QUESTION, "answer": ANSWER}
    with pytest.raises(ValueError, match=r"over 128 tokens.*128 positions"):
        LanguageModel(model, tokenizer).encode([Prompt(**parts | {place: "It was red. " * 10**5})])


def test_a_model_without_positions_whose_memory_is_quadratic_has_a_stated_limit():
    wrapper = LanguageModel(*random_lm("mt5", decoder_start_token_id=0))
    with pytest.raises(ValueError, match=r"limited to 4,096"):
        wrapper.encode(asked(["It was red. " * 1500]))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_memory_grows_linearly_with_the_answer():
    explainer, sizes = fitted(LanguageModel(*random_lm(max_position_embeddings=4096))), []
    for n_sentences in (100, 400):
        with LargestTensor() as largest:
            explainer.explain(asked(CONTEXTS[3:], " ".join(["It was red."] * n_sentences)))
        sizes.append(largest.size)
    assert sizes[1] < 5 * sizes[0]


SPLIT = {
    "initials": ["Dr. J. R. Smith paid $3.50 at 5 p.m. on Monday.", "Then he left."],
    "address": ["Write to jo@example.org or see www.example.org/a.b for more.", "It is free."],
    "quotation": ['She said "Stop. Now." and left.', "Nobody came."],
    "Bengali": ["আমি ভাত খাই।", "সে বই পড়ে।"],
    "Burmese": ["မိုးရွာတယ်။", "နေပူတယ်။"],
    "Japanese": ["雨が降った。", "電車が遅れた。"],
}


@pytest.mark.parametrize("sentences", SPLIT.values(), ids=SPLIT)
def test_a_contexts_features_are_its_sentences(sentences):
    context = " ".join(sentences)
    [offsets] = LanguageModel(*random_lm()).encode(asked([context])).offsets
    assert [context[start:end] for start, end in offsets] == sentences
