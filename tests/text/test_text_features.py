import random
import re
from importlib.resources import files

import pytest
import torch

from captum_amortized import SEAT, FastSHAP, TextClassifier
from tests.helpers import context_of, quick_fit
from tests.helpers.families import FAMILIES, TEXTS, tiny


def features(family, text, **rule):
    return TextClassifier(*tiny(family), **rule).encode([text]).features(0)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "gpt2"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("this broke OAuth2", ("this", "broke", "OAuth2")),
        ("  Café  naïve\n\tdoesn't ", ("Café", "naïve", "doesn't")),
        ("Well... fine, I guess", ("Well", "...", "fine", ",", "I", "guess")),
        ("good 😀 film", ("good", "😀", "film")),
        ("अच्छी फिल्म", ("अच्छी", "फिल्म")),
        ("", ()),
        (" \n ", ()),
    ],
)
def test_words_are_the_users_own_characters(family, text, expected):
    assert features(family, text) == expected


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "llama"])
@pytest.mark.parametrize("text", ["这部电影很好看。", "この映画はとても面白かった"])
def test_scripts_without_spaces_fall_back_to_tokens(family, text):
    found = features(family, text)
    assert "".join(found) == text
    assert len(found) >= 3


def test_other_granularities():
    text = "Dr. Smith was unwatchable. Really?! Yes\nthe end"
    assert features("bert", text, granularity="sentence") == (
        "Dr. Smith was unwatchable.",
        "Really?!",
        "Yes",
        "the end",
    )
    assert features("roberta", "this broke OAuth2", granularity="token") == (
        "this",
        "broke",
        "O",
        "Auth",
        "2",
    )


def test_text_outside_a_functions_spans_is_never_removed():
    def capitals(text):
        return [match.span() for match in re.finditer(r"[A-Z]\w*", text)]

    batch = TextClassifier(*tiny("bert"), granularity=capitals).encode(["see New York now"])
    assert batch.features(0) == ("New", "York")
    assert (batch.baselines != batch.input_ids).tolist() == [[0, 0, 1, 1, 0, 0]]


@pytest.mark.parametrize("spans", [[(0, 5), (3, 8)], [(0, 99)], ["ab", "cd"], [(4, 2)]])
def test_bad_spans_are_refused(spans):
    with pytest.raises(ValueError, match="granularity function must return"):
        features("bert", "some text", granularity=lambda _: spans)


@pytest.mark.parametrize("family", FAMILIES)
def test_features_of_random_texts_are_ordered_and_cover_every_token(family):
    rng = random.Random(0)
    alphabet = [
        *"ab Z9 '.,-<&\n\t",
        "é",
        "e\u0301",
        "好",
        "👩‍👧",
        "א",
        "…",
        "\u00a0",
        "[SEP]",
        "<s>",
    ]
    texts = ["x" + "".join(rng.choices(alphabet, k=rng.randint(0, 10))) for _ in range(200)]
    model, tokenizer = tiny(family)
    batch = TextClassifier(model, tokenizer).encode(texts)
    for row, text in enumerate(texts):
        edges = [edge for span in batch.offsets[row] for edge in span]
        assert edges == sorted(edges), text
        encoded = tokenizer(text)
        if not batch.truncated[row]:
            groups = batch.feature_mask[row, : len(encoded.input_ids)]
            structure = {*tokenizer("a", "a").input_ids, tokenizer.pad_token_id}
            structure &= set(tokenizer.all_special_ids)
            for group, token in zip(groups.tolist(), encoded.input_ids, strict=True):
                # White space between typed separators has no feature to join.
                assert (group == 0) == (token in structure) or not tokenizer.decode(token).strip()
            assert set(groups.tolist()) - {0} == set(range(1, len(edges) // 2 + 1)), text


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "gpt2"])
def test_words_are_rebuilt_from_ids_without_a_feature_mask(family):
    classifier = TextClassifier(*tiny(family))
    explainer = quick_fit(FastSHAP(classifier), TEXTS * 3, max_queries=200)
    reviews = files("captum_amortized.demo").joinpath("reviews.txt").read_text("utf-8")
    batch = classifier.encode(reviews.splitlines()[:100])
    given = explainer.attribute(batch.input_ids, **context_of(batch))
    assert torch.equal(explainer.attribute(batch.input_ids), given)


def test_ids_that_no_text_gives_need_a_feature_mask(text_explainer):
    tokenizer = text_explainer.forward_func.tokenizer
    ids = torch.tensor([tokenizer.convert_tokens_to_ids(["[CLS]", "##long", "film", "[SEP]"])])
    with pytest.raises(ValueError, match="cannot be rebuilt.*feature_mask"):
        text_explainer.attribute(ids)


def test_a_word_explainer_never_answers_for_tokens(text_explainer):
    classifier = text_explainer.forward_func
    texts = ["an overlong film", "a lovely overture"]
    tokens = TextClassifier(classifier.model, classifier.tokenizer, "token").encode(texts)
    with pytest.raises(ValueError, match="fitted on words, and feature_mask groups by token"):
        text_explainer.attribute(tokens.input_ids, **context_of(tokens))
    positions = torch.arange(tokens.input_ids.shape[1])[None]
    with pytest.raises(ValueError, match="groups by token"):
        text_explainer.attribute(tokens.input_ids, feature_mask=positions)
    words = classifier.encode(texts)
    scores = text_explainer.attribute(words.input_ids)
    assert scores[0, 2] == scores[0, 3] != 0


def test_another_removal_is_refused(text_explainer):
    batch = text_explainer.forward_func.encode(["a lovely film"])
    with pytest.raises(ValueError, match="removal='delete'"):
        text_explainer.attribute(batch.input_ids, baselines=0)


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
@pytest.mark.parametrize("method", [FastSHAP, SEAT])
def test_fit_warns_its_caller_when_texts_have_about_one_feature(method, cue_model, cue_texts):
    explainer = method(TextClassifier(*cue_model, granularity="sentence"))
    with pytest.warns(UserWarning, match="about one feature each") as caught:
        explainer.fit(cue_texts, epochs=2, max_queries=600, show_progress=False)
    assert {x.filename for x in caught if "about one" in str(x.message)} == {__file__}


@pytest.mark.parametrize(
    ("granularity", "text", "n_features"),
    [("word", "the over\u00adlong film", 3), ("sentence", "lovely\nsuperb", 2)],
)
def test_characters_that_the_tokenizer_drops(granularity, text, n_features, cue_model, cue_texts):
    classifier = TextClassifier(*cue_model, granularity=granularity)
    explainer, batch = quick_fit(FastSHAP(classifier), cue_texts), classifier.encode([text])
    scores = explainer.attribute(batch.input_ids, **context_of(batch))
    assert len(scores[batch.feature_mask > 0].unique()) == n_features
