"""What the model reads of a prompt, what is removed from it, and which prompts are refused."""

import pandas as pd
import pytest
import torch
import transformers as hf
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from captum_amortized import FastAblation, LanguageModel, Prompt
from tests.helpers.families import tiny
from tests.helpers.language_models import (
    CHAT,
    QUESTION,
    own_call,
    own_log_probability,
    plain_text,
    planted_prompts,
    reader,
    tiny_lm,
    tiny_tokenizer,
)

pytestmark = pytest.mark.quick


def text_without(wrapper, prompt, removed=()):
    batch = wrapper.encode([prompt])
    is_removed = torch.isin(batch.feature_mask - 1, torch.tensor(removed))
    ids = batch.baselines.where(is_removed, batch.input_ids)
    return wrapper.tokenizer.decode(ids[ids >= 0])


def test_a_chat_is_tokenized_as_the_tokenizer_would_and_only_the_context_is_removed():
    tokenizer = tiny_tokenizer(chat_template=CHAT)
    wrapper = LanguageModel(tiny_lm()[0], tokenizer, template="{context} {question}", system="Hi.")
    prompt = Prompt("  Hi. It was red.\n", "It was red.", "red")
    messages = [
        {"role": "system", "content": "Hi."},
        {"role": "user", "content": "  Hi. It was red.\n It was red."},
    ]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    batch = wrapper.encode([prompt])
    assert batch.input_ids[0].tolist() == expected
    assert batch.features(0) == ("Hi.", "It was red.")
    assert tokenizer.decode(batch.answer_ids[0]) == "red"
    left = "<s>system\nHi.</s>\n<s>user\n\n It was red.</s>\n<s>assistant\n"
    assert text_without(wrapper, prompt, [0, 1]) == left


def test_a_token_that_spans_the_context_and_the_template_leaves_the_templates_part():
    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r" ?\w+|[^\s\w]+\n*|\s+"), "isolated")  # As in Qwen.
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    backend.decoder = decoders.ByteLevel()
    texts = [plain_text("It was red. Nobody came."), "red \n\n"]
    backend.train_from_iterator([*texts, "\n\n"], trainers.BpeTrainer(show_progress=False))
    wrapper = LanguageModel(tiny_lm()[0], hf.PreTrainedTokenizerFast(tokenizer_object=backend))
    prompt = Prompt("It was red. Nobody came.", QUESTION, "red")
    assert ".\n\n" in map(wrapper.tokenizer.decode, wrapper.encode([prompt]).input_ids[0])
    assert text_without(wrapper, prompt, [1]) == plain_text("It was red.")


@pytest.mark.parametrize(
    ("granularity", "context", "features"),
    [
        ("sentence", ["No stop", "One. Two."], ("No stop", "One.", "Two.")),
        ("document", ["One.\n\nTwo.", " ", " Three. "], ("One.\n\nTwo.", "", "Three.")),
        ("document", "One. Two.\n\n\n\nThree.", ("One. Two.", "Three.")),
        ("word", "It was {question}", ("It", "was", "{", "question", "}")),
        ("sentence", "好。Yes </s> no.", ("好。", "Yes </s> no.")),
        (lambda text: [(3, 6)], "It was red.", ("was",)),
        ("sentence", [], ()),
    ],
)
def test_the_features_are_parts_of_the_context(granularity, context, features):
    wrapper = LanguageModel(*tiny_lm(), granularity=granularity)
    assert wrapper.encode([Prompt(context, QUESTION, "red")]).features(0) == features


def test_an_answer_after_a_template_that_ends_in_a_space_starts_with_that_space():
    wrapper = LanguageModel(*tiny_lm(), template='{"text": {context}}\nAnswer: ')
    batch = wrapper.encode([Prompt("It was red.", answer="red. owl")])
    assert wrapper.tokenizer.decode(batch.input_ids[0]) == '<s>{"text": It was red.}\nAnswer:'
    assert list(map(wrapper.tokenizer.decode, batch.answer_ids[0])) == [" red", ".", " owl"]
    assert batch.answer_offsets[0] == ((0, 3), (3, 4), (4, 8))


def test_a_prompt_that_is_only_its_context_gets_a_first_token_once_it_is_empty():
    model, tokenizer = tiny_lm()[0], tiny_tokenizer("$A")
    wrapper = LanguageModel(model, tokenizer, template="{context}")
    batch = wrapper.encode([Prompt("It was red.", answer="red")])
    for ids, text in ((batch.input_ids, "It was red."), (batch.baselines, "<s>")):
        expected = own_call(model, tokenizer, text, " red")[0].sum()
        torch.testing.assert_close(wrapper(ids, *batch.additional_forward_args)[0, 0], expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "bloom", "t5"])
def test_the_answers_are_those_that_the_model_gives_to_each_prompt_alone(family):
    model, tokenizer = tiny_lm(family)
    prompts = [Prompt("Nobody came.", "Who?"), *planted_prompts(2, answered=False)]
    batch = LanguageModel(model, tokenizer, max_new_tokens=4).encode(prompts)
    for row, prompt in enumerate(prompts):
        ids = tokenizer(plain_text(prompt.context, prompt.question), return_tensors="pt").input_ids
        written = model.eval().generate(ids, max_new_tokens=4, pad_token_id=1)[0, -4:]
        assert batch.answer_ids[row].tolist() == written.tolist()
        assert batch.answers[row] == tokenizer.decode(written, skip_special_tokens=True).strip()


def test_a_pipeline_brings_its_length_and_is_not_sampled():
    model, tokenizer = reader()
    prompts = planted_prompts(4, answered=False)
    pipeline = hf.pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=2)
    answers = [x.answer for x in FastAblation(pipeline).forward_func.answer(prompts)]
    assert answers == [x.answer.split()[0] for x in planted_prompts(4)]
    whole = LanguageModel(pipeline, max_new_tokens=20).answer([*prompts, Prompt("a", "b", "c")])
    assert [x.answer for x in whole] == [*(x.answer for x in planted_prompts(4)), "c"]


def test_lora_adapters_are_applied_and_virtual_tokens_refused():
    model, tokenizer = tiny_lm()
    before = own_log_probability(model, tokenizer, "It was red.", "red")
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    wrapper = FastAblation(adapted, tokenizer=tokenizer).forward_func
    batch = wrapper.encode([Prompt("It was red.", QUESTION, "red")])
    found = wrapper(batch.input_ids, *batch.additional_forward_args)[0, 0]
    torch.testing.assert_close(found, own_log_probability(adapted, tokenizer, "It was red.", "red"))
    assert abs(found - before) > 0.01
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="virtual tokens"):
        LanguageModel(get_peft_model(tiny_lm()[0], tuning), tokenizer)


def test_a_context_that_is_too_long_is_refused_and_one_that_just_fits_is_answered():
    model, tokenizer = tiny_lm("gpt2", n_positions=24)
    wrapper, fits = LanguageModel(model, tokenizer), "It was red. It was red."
    room = 24 - len(tokenizer(plain_text(fits))["input_ids"])
    assert wrapper.encode([Prompt(fits, QUESTION)]).answer_ids.shape == (1, room)
    for prompt in (Prompt(fits * 3, QUESTION), Prompt(fits, QUESTION, "red" + " red" * room)):
        with pytest.raises(ValueError, match=r"'It was red.* 24 positions.*nothing is cut"):
            wrapper.encode([prompt])


def test_prompts_are_read_from_pairs_records_and_frames():
    wrapper, prompt = LanguageModel(*tiny_lm()), Prompt(["a", "b"], "c", "d")
    records = [{"context": ["a", "b"], "question": "c", "answer": "d", "id": 1}]
    for inputs in (records, pd.DataFrame(records), [(("a", "b"), "c", "d")], prompt):
        assert wrapper.answer(inputs) == [Prompt(("a", "b"), "c", "d")]
    batch = wrapper.encode([(("a", "b"), "c")])
    assert (batch.features(0), batch.questions) == (("a", "b"), ("c",))


@pytest.mark.parametrize(
    ("keywords", "prompt", "message"),
    [
        ({"template": "{question}"}, None, "exactly once"),
        ({"chat": True}, None, "has none"),
        ({"system": "Be brief."}, None, "needs a chat template"),
        ({"granularity": "line"}, None, "granularity"),
        ({"max_new_tokens": 0}, None, "max_new_tokens"),
        ({"labels": "red"}, None, "two or more words"),
        ({"labels": ["red", " red"]}, None, "same tokens"),
        ({"labels": ["red", "blue"]}, Prompt("a", "b", "red"), "pass it as target"),
        ({"template": "{context}"}, Prompt("a", "Why?"), r"no \{question\} for 'Why\?'"),
        ({}, "It was red.", "has no question"),
        ({}, ("a", 3), "question must be a string.*See row 0 "),
        ({}, (["a", 3], "b"), "context must be a string or a list of documents"),
        ({}, {"text": "a"}, "must be a Prompt.*See row 0 "),
        ({}, ("\ud800", "b"), "not valid Unicode"),
    ],
)
def test_bad_keywords_and_prompts_are_named(keywords, prompt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LanguageModel(*tiny_lm(), **keywords).encode([prompt])


def test_a_model_that_cannot_generate_or_lacks_its_tokenizer_is_refused():
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        LanguageModel(*tiny("llama"))
    with pytest.raises(ValueError, match="needs its tokenizer"):
        FastAblation(tiny_lm()[0])
