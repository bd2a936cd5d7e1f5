import itertools
import json

import pytest
from captum.attr import visualization

from captum_amortized import Explanation, FastSHAP
from captum_amortized.display.page import explanation_ansi
from tests.helpers import context_of, linear, quick_fit, rows
from tests.helpers.families import own_logits
from tests.helpers.pages import Page

pytestmark = pytest.mark.quick

HOSTILE = "a<b <!-- & &amp; <script>alert('x')</script> \"lovely\" $1 and $2"


def test_an_explanation_carries_words_offsets_and_the_prediction(text_explainer):
    classifier, text = text_explainer.forward_func, "An  overlong, awful film"
    [explanation] = text_explainer.explain([text], target="good")
    assert explanation.features == ("An", "overlong", ",", "awful", "film")
    assert explanation.offsets == ((0, 2), (4, 12), (12, 13), (14, 19), (20, 24))
    expected = own_logits(classifier.model, classifier.tokenizer, [text]).softmax(dim=1)[0].tolist()
    assert explanation.probabilities == pytest.approx(expected, abs=1e-5)
    assert explanation.probability == pytest.approx(expected[1], abs=1e-5)
    assert (explanation.target, explanation.label, explanation.predicted_label) == (
        1,
        "good",
        "bad",
    )
    assert explanation.top(1.0)[-1][0] == "awful"

    batch = classifier.encode([text])
    scores = text_explainer.attribute(batch.input_ids, target=1, **context_of(batch))
    assert scores[0, [1, 2, 4, 5, 6]].tolist() == pytest.approx(explanation.scores)


def test_top_ranks_by_signed_score_and_ties_go_to_the_earlier_feature():
    explanation = Explanation(features=tuple("abcd"), scores=(1.0, -9.0, 2.0, 1.0))
    assert explanation.top(2) == explanation.top(0.3) == [("c", 2.0), ("a", 1.0)]
    assert len(explanation.top(99)) == 4
    with pytest.raises(ValueError, match="k must be"):
        explanation.top(-1)


def test_explanations_survive_json(text_explainer, table_explainer):
    explanations = text_explainer.explain(["a lovely film", ("awful", "plot"), ""])
    for explanation in [*explanations, *table_explainer.explain(rows(1))]:
        assert Explanation.from_dict(json.loads(json.dumps(explanation.to_dict()))) == explanation


def test_an_empty_text_gives_an_empty_explanation(text_explainer):
    [explanation] = text_explainer.explain([""])
    assert explanation.top(3) == []
    assert "span" not in Page(explanation.to_html()).tags
    assert explanation.to_captum().raw_input_ids == []
    assert text_explainer.explain([]) == []


def test_iter_explain_reads_only_as_far_as_it_is_asked(text_explainer):
    counter = itertools.count()
    endless = (f"a lovely film {i}" for i in counter)
    found = list(itertools.islice(text_explainer.iter_explain(endless, chunk_size=4), 6))
    assert [explanation.text for explanation in found] == [f"a lovely film {i}" for i in range(6)]
    assert next(counter) == 8


def test_a_list_of_targets_runs_alongside_the_stream(text_explainer):
    texts, targets = ["a lovely film"] * 5, [0, "good", 1, "bad", 0]
    found = text_explainer.iter_explain(iter(texts), targets, chunk_size=2)
    assert [explanation.target for explanation in found] == [0, 1, 1, 0, 0]
    for wrong in (targets[:4], [*targets, 0]):
        with pytest.raises(ValueError, match=f"target has {len(wrong)} entries"):
            text_explainer.explain(texts, wrong)


@pytest.fixture
def hostile(cue_model, cue_texts):
    model, tokenizer = cue_model
    model.config.id2label = {0: "<neg>", 1: "<pos> & more"}
    return quick_fit(FastSHAP(model, tokenizer=tokenizer), cue_texts).explain([HOSTILE], 0)[0]


def test_html_shows_text_and_labels_literally(hostile):
    page = Page(hostile._repr_html_())
    assert page.text.lstrip().startswith("<neg>")
    assert HOSTILE in page.text
    assert set(page.tags) == {"div", "span"}


def test_captums_visualizer_shows_them_literally_too(hostile):
    record = hostile.to_captum(true_label="<b>")
    page = Page(visualization.visualize_text([record], legend=False).data)
    shown = "".join(page.text.split())
    assert shown.endswith("".join(HOSTILE.split()))
    assert "<neg>" in shown
    assert "<b>" in shown
    assert not set(page.tags) & {"script", "neg", "pos"}
    assert record.word_attributions.abs().max() == pytest.approx(1)
    assert record.pred_prob == max(hostile.probabilities)


def test_shading_is_translucent_and_follows_sign_and_size():
    explanation = Explanation(
        features=("up", "down"), scores=(4.0, -1.0), text="up down", offsets=((0, 2), (3, 7))
    )
    styles = Page(explanation.to_html()).styles
    assert "rgba(40,130,240,0.65)" in styles[-3]
    assert "rgba(240,120,20,0.16)" in styles[-2]
    assert not any("color:" in style for style in styles)


def test_named_features_are_listed_strongest_first():
    names = ["<age>", "b", "c", "d", "e"]
    explainer = quick_fit(FastSHAP(linear), rows(60), feature_names=names)
    assert explainer.explain(rows(1))[0].features == tuple(names)
    page = Page(Explanation(features=("<age>", "b"), scores=(0.5, -2.0)).to_html())
    assert "b-2<age>0.5" in "".join(page.text.split())


def test_terminal_output_cannot_be_taken_over_by_the_text():
    explanation = Explanation(features=("hi",), scores=(1.0,), text="hi\x1b[2J", offsets=((0, 2),))
    assert explanation_ansi(explanation, colour=False) == "0\n  [hi] [2J"
    assert explanation_ansi(explanation).count("\x1b") == 2


@pytest.mark.parametrize(
    ("k", "n", "count"), [(2 / 3, 3, 2), (1 / 6, 12, 2), (0.2, 15, 3), (0.21, 5, 2)]
)
def test_shares_are_exact(k, n, count):
    assert len(Explanation(features=("x",) * n, scores=(0.0,) * n).top(k)) == count
