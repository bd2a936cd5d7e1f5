import copy

import pytest
import torch
from pytest import approx
from scipy.spatial.distance import jensenshannon
from torch.testing import assert_close

from captum_amortized import SEAT, FastSHAP, VanillaAttention
from captum_amortized import testing as problems
from captum_amortized.diagnostics import stability
from tests.helpers import images, labelled_texts, linear, own_fit, quick_fit, rows
from tests.helpers.interruptions import after_updates, press_ctrl_c

UNSEEN = problems.planted_texts(40, seed=1)[0]
TWINS = {"awful": "dreary", "lovely": "superb", "film": "plot"}


@pytest.fixture(scope="module")
def vanilla():
    explainer = VanillaAttention(None, width=16, cell="rnn", attention="dot")
    return own_fit(explainer, 300, epochs=4, learning_rate=0.01)


def test_seat_steadies_a_given_classifier_and_leaves_it_alone(vanilla, tmp_path):
    before = copy.deepcopy(vanilla.networks.state_dict())
    stable = SEAT(vanilla, embedding_radius=1.0)
    own_fit(stable, 300, labels=None, epochs=4, learning_rate=0.01)
    assert_close(vanilla.networks.state_dict(), before, rtol=0, atol=0)
    assert_close(stable.networks["vanilla"].state_dict(), vanilla.networks["vanilla"].state_dict())
    assert (stable.report.agreement, stable.report.agrees_with) == (1, "model")
    ours, theirs = (stability(x, UNSEEN, "noise", noise=0.3) for x in (stable, vanilla))
    assert ours.jsd.mean() < 0.7 * theirs.jsd.mean()
    stable.save_pretrained(tmp_path)
    assert SEAT.from_pretrained(tmp_path).explain(UNSEEN) == stable.explain(UNSEEN)
    with pytest.raises(ValueError, match="takes width from"):
        SEAT(vanilla, width=8)


def test_the_papers_seat_changes_only_the_attention(vanilla):
    stable = own_fit(SEAT(vanilla, consistency=0, attention_only=True)).networks["stable"]
    start = vanilla.networks["vanilla"].state_dict()
    changed = [name for name, x in stable.state_dict().items() if not x.equal(start[name])]
    assert changed == ["choosing.attention.weight"]


@pytest.mark.parametrize("attention_only", [False, True])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_fresh_seat_copies_only_what_it_does_not_train(vanilla, is_given, attention_only):
    keywords = {"fresh": True, "attention_only": attention_only, "steps": 1}
    explainer = SEAT(vanilla, **keywords) if is_given else SEAT(None, width=8, **keywords)
    networks = own_fit(explainer, learning_rate=1e-9).networks
    ours, theirs = (networks[name].state_dict() for name in ("stable", "vanilla"))
    copied = {name for name in ours if torch.allclose(ours[name], theirs[name], atol=1e-6)}
    assert copied == {x for x in ours if ("predicting" if attention_only else "tokens") in x}
    if is_given:
        assert_close(theirs, vanilla.networks["vanilla"].state_dict())


def test_seat_takes_a_mimic_with_its_model():
    mimic = quick_fit(VanillaAttention(linear), rows(60))
    stable = quick_fit(SEAT(mimic), rows(60), learning_rate=1e-9)
    assert stable.forward_func is linear
    assert_close(stable.attribute(rows(5)), mimic.attribute(rows(5)))


@pytest.mark.parametrize("debias", ["pretraining", "weighting"])
def test_attention_with_a_remedy_for_shortcuts_finds_the_cue(debias):
    explainer = VanillaAttention(None, debias=debias, width=16)
    own_fit(explainer, 300, epochs=16, learning_rate=0.01)
    tops = [explanation.top(1)[0][0] for explanation in explainer.explain(UNSEEN)]
    assert sum(top in problems.CUES for top in tops) >= 30
    trained = [phase.trains for phase in explainer.recipe().phases]
    assert len(trained) == 2 if debias == "pretraining" else "probe" in trained[0]


def test_word_iat_needs_tokens():
    with pytest.raises(ValueError, match="towards other tokens"):
        quick_fit(VanillaAttention(linear, adversarial="word-iat"), rows(60))


def test_substitution_is_the_nearest_word():
    vectors = dict(zip(TWINS, torch.eye(3), strict=True))
    vectors |= {twin: vectors[word] + 0.2 * vectors[word].roll(1) for word, twin in TWINS.items()}
    vectors["!"] = vectors["film"] + 0.01
    explainer = VanillaAttention(None, vectors={w: x.tolist() for w, x in vectors.items()})
    own_fit(explainer, epochs=2, learning_rate=0.005)
    first, second = explainer.explain(["lovely film ! zebra", "superb plot ! zebra"])
    found = stability(explainer, [first.text], n_words=2)
    assert found.jsd.item() == approx(jensenshannon(first.scores, second.scores) ** 2, abs=1e-6)
    assert found.tvd.item() == approx(
        abs(first.probabilities[0] - second.probabilities[0]), abs=1e-6
    )
    assert found.tvd.item() > 1e-4


def test_another_seed_is_compared_on_the_same_texts(vanilla):
    other = own_fit(VanillaAttention(None, width=16), seed=1)
    found = stability(vanilla, UNSEEN, other, k=1)
    pairs = list(zip(vanilla.explain(UNSEEN), other.explain(UNSEEN), strict=True))
    assert found.jsd.tolist() == approx(
        [jensenshannon(a.scores, b.scores) ** 2 for a, b in pairs], abs=1e-5
    )
    same = [a.scores.index(max(a.scores)) == b.scores.index(max(b.scores)) for a, b in pairs]
    assert found.overlap.tolist() == same


def test_noise_reaches_any_explainer_that_reads_the_embeddings(text_explainer, cue_model):
    state = torch.get_rng_state()
    small, large = (stability(text_explainer, UNSEEN, "noise", noise=x) for x in (0.001, 0.01))
    assert torch.equal(state, torch.get_rng_state())
    assert large.tvd.mean() / small.tvd.mean() == approx(10, rel=0.2)
    blind = VanillaAttention(cue_model[0], tokenizer=cue_model[1], backbone="scratch")
    with pytest.raises(ValueError, match="does not read the model's embeddings"):
        stability(quick_fit(blind, labelled_texts(60)[0]), UNSEEN, "noise")
    with pytest.raises(TypeError, match="explainers of texts"):
        stability(quick_fit(FastSHAP(linear), rows(40)), rows(3))


def test_a_seat_stopped_in_its_first_stage_is_the_vanilla_classifier_so_far():
    with after_updates(20, press_ctrl_c):
        stopped = own_fit(SEAT(None, width=16), 300, epochs=10, learning_rate=0.01)
    assert stopped.report.unfinished
    assert_close(stopped.networks["stable"].state_dict(), stopped.networks["vanilla"].state_dict())
    texts, labels = labelled_texts(40)
    assert stopped.predict(texts).tolist() == labels


def test_a_seat_is_trained_further_as_its_refusal_advises(vanilla):
    first = own_fit(SEAT(vanilla), learning_rate=0.01)
    with pytest.raises(TypeError, match=r"SEAT\(vanilla\).fit\(inputs, init_from=seat\)"):
        SEAT(first)
    second = own_fit(SEAT(vanilla), init_from=first, learning_rate=1e-9)
    assert_close(second.networks["stable"].state_dict(), first.networks["stable"].state_dict())


def test_seat_takes_a_mimic_that_was_given_an_image_processor():
    pictures = images.planted(30)[0]
    mimic = VanillaAttention(images.untrained("vit"), tokenizer=images.PROCESSOR)
    stable = quick_fit(SEAT(quick_fit(mimic, pictures)), pictures, learning_rate=1e-9)
    assert stable.explain(pictures[:1])[0].scores == approx(
        mimic.explain(pictures[:1])[0].scores, abs=1e-5
    )
