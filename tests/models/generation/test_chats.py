"""Chats and documents: what the model reads, what the features are, and where they stand."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from captum_amortized import Document, Explanation, FastAblation, LanguageModel, Prompt, explain
from tests.helpers import quick_fit
from tests.helpers.language_models import (
    CHAT,
    FILLERS,
    QUESTION,
    own_call,
    planted_prompts,
    reader,
    tiny_lm,
)

CALL = {"type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
MESSAGES = [
    {"role": "system", "content": " Be brief. It was red."},
    {"role": "user", "content": "Nobody came."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": 'A "cat" came. The shop is shut.'},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "red. cat"},
]
FEATURES = ("Be brief.", "It was red.", "Nobody came.", 'A "cat" came.', "The shop is shut.")
# As real templates do, it escapes a tool's result, lists documents and drops earlier thoughts.
RICH = (
    "{% for d in documents or [] %}[{{ d.title }}] {{ d.text }}\n{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.role == 'tool' %}{{ m.content | tojson }}"
    "{% elif m.content is not string %}{{ m.content | map(attribute='text') | join(' + ') }}"
    "{% elif loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{{ m.content }}{% elif loop.last %}{{ m.content }}"
    "{% else %}{{ (m.content or '').split('</think>')[-1] | trim }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.at }})"
    "{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def chat_model(template=CHAT, **options):
    model, tokenizer = tiny_lm(max_position_embeddings=600)
    tokenizer.chat_template = template
    return LanguageModel(model, tokenizer, **options)


def explained(model, item, **options):
    return explain(model, [item], show_progress=False, **{"queries": 0} | options)[0]


def own_value(model, messages, answer, **options):
    tokenizer = model.tokenizer
    text = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **options
    )
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return pytest.approx(float(own_call(model.model, tokenizer, ids, answer)[0].sum()), abs=1e-3)


def as_transformers_takes_them(**contents):
    call = {"function": {"name": "look", "arguments": {"at": "sky"}}}
    messages = [*MESSAGES[:2], {"role": "assistant", "content": "", "tool_calls": [call]}]
    return [
        x | {"content": contents.get(x["role"], x["content"])} for x in messages + MESSAGES[3:5]
    ]


@pytest.mark.parametrize("template", [CHAT, RICH], ids=["plain", "rich"])
def test_the_model_reads_the_chat_template_and_loses_only_the_removed_sentence(template):
    model = chat_model(template)
    found = explained(model, MESSAGES, readout="ablation", queries=5)
    assert (found.features, found.question, found.answer) == (FEATURES, QUESTION, "red. cat")
    assert found.value == own_value(model, as_transformers_takes_them(), "red. cat")
    without = as_transformers_takes_them(tool='A "cat" came.')
    assert found.value - found.scores[4] == own_value(model, without, "red. cat")
    assert MESSAGES[2]["tool_calls"][0]["function"]["arguments"] == '{"at": "sky"}'


def test_an_origin_indexes_its_message():
    found = explained(chat_model(RICH), MESSAGES)
    assert [(x.message, x.role) for x in found.origins] == [
        *[(0, "system")] * 2,
        (1, "user"),
        *[(3, "tool")] * 2,
    ]
    assert tuple(MESSAGES[x.message]["content"][x.start : x.end] for x in found.origins) == FEATURES


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(("template", "read"), [(CHAT, "\n"), (RICH, " + ")], ids=["plain", "rich"])
def test_parts_reach_only_a_template_that_reads_them(template, read):
    model = chat_model(template)
    chat = [{"role": "user", "content": parts("It was red.", QUESTION)}, MESSAGES[-1]]
    found = explained(model, chat)
    assert (found.features, found.question) == (("It was red.",), QUESTION)
    joined = [{"role": "user", "content": f"It was red.{read}{QUESTION}"}]
    assert found.value == own_value(model, joined, "red. cat")


@pytest.mark.parametrize("form", ["{0}\n\n{1}", "{1}\n\n{0}"])
def test_documents_pasted_beside_the_question_are_features(form):
    content = form.format("It was red. Nobody came.", f"{QUESTION} Be brief.")
    found = explained(chat_model(), [{"role": "user", "content": content}, MESSAGES[-1]])
    assert found.question == f"{QUESTION} Be brief."
    assert [content[x.start : x.end] for x in found.origins] == ["It was red.", "Nobody came."]


@pytest.mark.parametrize(
    "inputs",
    [
        [{"Messages": MESSAGES, "id": 3}],
        [{"messages": MESSAGES[:-1], "response": "red. cat"}],
        [{"user_input": MESSAGES}],
        pd.DataFrame({"messages": [json.dumps(MESSAGES)]}),
        pd.DataFrame({"conversation": [MESSAGES]}),
    ],
)
def test_a_record_gives_what_its_chat_gives(inputs):
    model = chat_model()
    assert explain(model, inputs, queries=0) == [explained(model, MESSAGES)]


def test_the_model_answers_a_chat_that_has_no_answer():
    model = chat_model(max_new_tokens=3)
    ids = model.tokenizer.apply_chat_template(MESSAGES[:2], add_generation_prompt=True)["input_ids"]
    written = model.model.eval().generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)
    found = explained(model, MESSAGES[:2])
    assert found.answer == model.tokenizer.decode(written[0, len(ids) :]).strip()
    assert (found.is_generated, explained(model, MESSAGES).is_generated) == (True, None)


def test_a_last_tool_call_is_an_answer_if_the_template_writes_it():
    assert explained(chat_model(RICH), MESSAGES[:3]).answer == "look(sky)"
    with pytest.raises(ValueError, match="ends with a tool call"):
        explained(chat_model(), MESSAGES[:3])


DOCUMENTS = [
    Document("It was red. Nobody came.", id=7, title="Colours"),
    {"text": "I saw a cat.", "id": "b"},
    SimpleNamespace(page_content="The shop is shut.", id=None, metadata={"title": "Hours"}),
    "It rained all day.",
]


def test_documents_keep_their_names_and_are_read_as_their_texts():
    model = LanguageModel(*tiny_lm())
    found = explained(model, Prompt(DOCUMENTS, QUESTION, "red"))
    names = [(x.document.id, x.document.title) for x in found.origins]
    assert names == [("7", "Colours")] * 2 + [("b", None), (None, "Hours"), (None, None)]
    assert tuple(x.document.text[x.start : x.end] for x in found.origins) == found.features
    texts = ["It was red. Nobody came.", "I saw a cat.", "The shop is shut.", DOCUMENTS[3]]
    assert found.scores == explained(model, Prompt(texts, QUESTION, "red")).scores
    values = json.loads(json.dumps(found.to_dict()))
    assert [x["document"] for x in values["origins"]] == [0, 0, 1, 2, 3]
    assert Explanation.from_dict(values) == found


def test_a_chats_documents_go_where_its_template_has_a_place():
    record = {"messages": MESSAGES[-2:], "documents": DOCUMENTS[1:2]}
    rich, plain = chat_model(RICH), chat_model()
    listed = [{"title": "b", "text": "I saw a cat."}]
    turn = [{"role": "user", "content": f"Context: I saw a cat.\n\nQuestion: {QUESTION}"}]
    assert explained(rich, record).value == own_value(
        rich, [MESSAGES[-2]], "red. cat", documents=listed
    )
    assert explained(plain, record).value == own_value(plain, turn, "red. cat")
    assert [explained(x, record).origins[0].document.id for x in (rich, plain)] == ["b", "b"]


def test_an_earlier_thought_that_the_template_drops_has_no_features():
    earlier = {"role": "assistant", "content": "<think>It rained.</think>\nIt was red."}
    found = explained(chat_model(RICH), [MESSAGES[1], earlier, *MESSAGES[-2:]])
    assert found.features == ("Nobody came.", "It was red.")


def test_a_thought_is_part_of_the_answer_or_of_the_features():
    chat = [MESSAGES[0], MESSAGES[-2], MESSAGES[-1] | {"reasoning_content": "I saw a cat. So."}]
    whole = explained(chat_model(RICH), chat)
    assert whole.answer == "<think>I saw a cat. So.</think>red. cat"
    assert [x.text for x in whole.citations()] == ["red.", "cat"]
    apart = explained(chat_model(RICH, thought="features"), chat)
    assert (apart.answer, apart.features[2:]) == ("red. cat", ("I saw a cat.", "So."))
    assert [x.role for x in apart.origins[2:]] == ["thought"] * 2
    assert apart.value == pytest.approx(whole.for_answer(31, 39).value, abs=1e-3)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (MESSAGES[0], "single message"),
        ([MESSAGES[0], "Hello"], "Message 1 must be a dict"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "type 'image_url'"),
        (MESSAGES[-1:], "a message before"),
        ({"log": MESSAGES}, '"messages"'),
        ({"context": [{"body": "x"}], "question": "Why?"}, "'page_content'"),
    ],
)
def test_a_bad_chat_is_refused_with_its_row(item, message):
    with pytest.raises((TypeError, ValueError), match=f"{message}.*row 1"):
        explain(chat_model(), [MESSAGES, item])


def test_a_chat_needs_a_chat_template():
    with pytest.raises(ValueError, match="needs a tokenizer with a chat template"):
        explained(chat_model(None), MESSAGES)


def test_a_fit_on_chats_saves_none_of_their_text(tmp_path):
    model = chat_model()
    chats = [
        [{"role": "system", "content": x.context}, *MESSAGES[-2:]] for x in planted_prompts(20)
    ]
    fitted = quick_fit(FastAblation(model), chats)
    fitted.save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, model.model, tokenizer=model.tokenizer)
    assert loaded.explain([MESSAGES]) == fitted.explain([MESSAGES])
    assert not any(b"soup" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_long_context_is_asked_about_by_document_and_then_by_sentence():
    model, tokenizer = tiny_lm(max_position_embeddings=2000)
    documents = [" ".join(FILLERS[: 3 + i % 4]) for i in range(12)]
    wrapper, removed = LanguageModel(model, tokenizer), []
    call, prompt = wrapper._explained.call, Prompt(documents, QUESTION, "red")
    groups = wrapper.encode([prompt]).feature_mask[0]

    def recording(ids, *others):
        removed.extend(set((groups[row < 0] - 1).tolist()) for row in ids)
        return call(ids, *others)

    wrapper._explained.call = recording
    found = explained(wrapper, prompt, queries=8)
    starts = [x[0] - y.start for x, y in zip(found.offsets, found.origins, strict=True)]
    members = [{i for i, x in enumerate(starts) if x == start} for start in set(starts)]
    removed = [x for x in removed if 0 < len(x) < len(starts)]
    assert [x in members for x in removed] == [True] * 4 + [False] * 4
    assert all(len(x) == 1 for x in removed[4:])


def test_only_a_source_that_the_model_needs_is_confirmed():
    model = LanguageModel(*reader())
    prompt = Prompt(["Nobody came.", "It was red.", "I saw a cat."], QUESTION, "red. cat")
    found = explained(model, prompt, queries=None, verify=True).citations()
    assert [(x.sources, x.is_confirmed) for x in found] == [((1,), True), ((2,), True)]
    assert explained(model, prompt).citations()[0].is_confirmed is None


# It writes the system message only into a last turn of the user's, and knows no other role.
MERGING = (
    "{% for m in messages if m.role in ('user', 'assistant') %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n{% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}{# documents #}"
)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_given_answer_follows_the_prompt_that_the_model_answered(role):
    model, system = chat_model(MERGING), {"role": "system", "content": "It was red."}
    found = explained(model, [system | {"role": role}, *MESSAGES[-2:]])
    assert found.features == ("It was red.",)
    assert found.value == own_value(model, [system, MESSAGES[-2]], "red. cat")
    record = {"messages": MESSAGES[-2:], "documents": ["Nobody came."]}
    assert explained(model, record).features == ("Nobody came.",)


def test_blank_cells_leave_a_chat_as_it_is():
    model, blank = chat_model(), {"answer": "", "documents": "", "tools": ""}
    assert explained(model, {"messages": MESSAGES} | blank) == explained(model, MESSAGES)


def test_other_forms_of_tool_calls_and_results_are_read():
    model, call = chat_model(RICH), {"name": "look", "args": {"at": "sky"}}
    ragas = [*MESSAGES[:2], {"type": "ai", "content": "", "tool_calls": [call]}, *MESSAGES[3:]]
    assert explained(model, {"user_input": ragas}) == explained(model, MESSAGES)
    result = {"role": "tool", "content": [{"price": 3}]}
    assert explained(model, [result, *MESSAGES[-2:]]).text == '[{"price": 3}]'


def test_the_question_is_found_before_a_cue_to_answer():
    turn = {"role": "user", "content": "It was red.\nQuestion: Why?\n\nAnswer:"}
    assert explained(chat_model(), [turn, MESSAGES[-1]]).question == "Question: Why?"
