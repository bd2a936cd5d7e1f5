"""Every removal metric against a plain reference, and the identities that they all obey."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation
from captum.metrics import infidelity, sensitivity_max
from pytest import approx
from torch.testing import assert_close

from captum_amortized import TextClassifier, metrics
from captum_amortized.metrics import adversarial_sensitivity
from tests.helpers import WEIGHTS, Counting, context_of, linear, rows

TEXTS = [
    "the overlong film was lovely",
    "awful",
    "a dreary overture and a superb cast of the story",
]
BINS, TENTHS = [0.01, 0.05, 0.1, 0.2, 0.5], [i / 10 for i in range(11)]


def log_odds(p):
    p = min(max(p, 1e-7), 1 - 1e-7)
    return math.log(p / (1 - p))


def reference(probabilities, scores, k):
    """All metrics for one example, from a function of the set of features that are kept."""
    everything = set(range(len(scores)))
    order = sorted(everything, key=lambda i: (-scores[i], i))
    c = int(np.argmax(probabilities(everything)))

    def top(k):
        return set(order[: k if isinstance(k, int) else math.ceil(Fraction(str(k)) * len(order))])

    def kept(k):
        return probabilities(top(k))[c]

    def removed(k):
        return probabilities(everything - top(k))[c]

    whole = removed(0)
    return {
        "comprehensiveness": whole - removed(k),
        "sufficiency": whole - kept(k),
        "post_hoc_accuracy": float(np.argmax(probabilities(top(k))) == c),
        "unselected_accuracy": float(np.argmax(probabilities(everything - top(k))) == c),
        "positive_delta_log_odds": log_odds(whole) - log_odds(removed(k)),
        "negative_delta_log_odds": log_odds(whole) - log_odds(kept(k)),
        "aopc_comprehensiveness": whole - np.mean([removed(x) for x in BINS]),
        "aopc_sufficiency": whole - np.mean([kept(x) for x in BINS]),
        "deletion_curve": [removed(x) for x in TENTHS],
        "insertion_curve": [kept(x) for x in TENTHS],
    }


NAMES = list(reference(lambda _: [0.5, 0.5], [1], 1))


def measure(name, *arguments, k, **keywords):
    own = {} if "aopc" in name or "curve" in name else {"k": k}
    return getattr(metrics, name)(*arguments, **own, **keywords)


def assert_all_match(expected, *arguments, **keywords):
    for name in NAMES:
        found = measure(name, *arguments, **keywords).numpy()
        assert found == approx(np.array([row[name] for row in expected]), abs=1e-4), name


@pytest.mark.parametrize("k", [0, 1, 2, 0.5, 1.0, 9])
def test_tables_with_ties_and_unequal_groups(k):
    x, groups, baseline = rows(6), [0, 0, 0, 1, 2], 0.25
    scores = np.random.default_rng(0).integers(2, size=(6, 3))

    def model_of(row):
        def probabilities(kept):
            values = np.where([g in kept for g in groups], row.numpy(), baseline)
            odds = np.exp(values @ WEIGHTS.numpy())
            return odds / odds.sum()

        return probabilities

    expected = [reference(model_of(row), s, k) for row, s in zip(x, scores, strict=True)]
    attributions = torch.tensor(scores[:, groups]).float()
    context = {"feature_mask": torch.tensor([groups]), "baselines": baseline}
    assert_all_match(expected, linear, x, attributions, k=k, **context)


@pytest.mark.parametrize("k", [0, 2, 99])
@pytest.mark.parametrize("removal", ["delete", "mask", "pad"])
def test_padded_texts_under_every_removal_rule(removal, k, cue_model):
    model, tokenizer = cue_model
    classifier = TextClassifier(model, tokenizer, removal=removal)
    batch, rng = classifier.encode(TEXTS), random.Random(0)
    scores = [[rng.randint(0, 2) for _ in text.split()] for text in TEXTS]

    def model_of(text):
        @torch.no_grad()
        def probabilities(kept):
            tokens = ["[CLS]"]
            for i, pieces in enumerate(map(tokenizer.tokenize, text.split())):
                stand_ins = [f"[{removal.upper()}]"] * len(pieces) * (removal != "delete")
                tokens += pieces if i in kept else stand_ins
            ids = torch.tensor([tokenizer.convert_tokens_to_ids([*tokens, "[SEP]"])])
            return model(ids, torch.ones_like(ids)).logits[0].double().softmax(dim=0).numpy()

        return probabilities

    expected = [reference(model_of(text), s, k) for text, s in zip(TEXTS, scores, strict=True)]
    pairs = zip(scores, batch.feature_mask, strict=True)
    attributions = torch.stack([torch.tensor([99.0, *s])[groups] for s, groups in pairs])
    assert_all_match(expected, classifier, batch.input_ids, attributions, k=k, **context_of(batch))


def test_probabilities_of_exactly_zero_and_one():
    def certain(x):
        return torch.stack([x[:, 0] <= 0, x[:, 0] > 0], dim=1).float()

    expected = [
        reference(lambda kept: [0.0, 1.0] if 0 in kept else [1.0, 0.0], s, 1)
        for s in ([1, 0], [0, 1])
    ]
    assert_all_match(expected, certain, torch.ones(2, 2), torch.eye(2), k=1)


@pytest.mark.parametrize("name", [*NAMES, "adversarial_sensitivity"])
def test_order_batching_and_increasing_transforms_change_nothing(name):
    for seed in range(4):
        x, scores = rows(12, seed=seed), rows(12, seed=100 + seed).round()
        order, k = rows(12, 1, seed=seed)[:, 0].argsort(), [0, 0.3, 2, 7][seed]
        found = measure(name, linear, x, scores, k=k)
        assert_close(measure(name, linear, x[order], scores[order], k=k), found[order])
        assert_close(measure(name, linear, x, 3 * scores.exp() - 9, k=k), found)
        assert_close(measure(name, linear, x, scores, k=k, max_examples_per_batch=5), found)


def test_removing_the_top_is_keeping_the_bottom():
    x, scores = rows(20), rows(20, seed=1)
    deletion = metrics.deletion_curve(linear, x, scores, k=range(6))
    assert_close(deletion, metrics.insertion_curve(linear, x, -scores, k=torch.arange(6)).flip(1))


def test_no_input_is_asked_about_twice():
    model = Counting(linear)
    metrics.aopc_comprehensiveness(model, rows(7), rows(7))  # Of five features: 1, 1, 1, 1 and 3.
    assert model.examples == 7 * 3


def test_every_metric_states_its_direction():
    lower = {name for name in metrics.__all__ if "word_" not in name} - {
        name for name in metrics.__all__ if getattr(getattr(metrics, name), "higher_is_better", 1)
    }
    assert lower == {
        *("sufficiency", "aopc_sufficiency", "unselected_accuracy", "negative_delta_log_odds"),
        *("deletion_curve", "adversarial_sensitivity", "jensen_shannon", "total_variation"),
    }


@pytest.mark.parametrize("k", [[], [0.2, -1], "half"])
def test_bad_bins_are_refused(k):
    with pytest.raises(ValueError, match="k must"):
        metrics.aopc_sufficiency(linear, rows(2), rows(2), k=k)


def test_sensitivity_is_the_distance_to_a_linear_boundary():
    weights, x = torch.tensor([3.0, 4.0, 1.0, 0.0]), torch.tensor([[1.0, 1, 3, 5], [-1, 0, 1, 0]])
    scores = torch.tensor([[2.0, 2, 1, 0], [0, 0, 1, 0]])  # The margins are 10 and -2.

    def radii(scores=scores, **keywords):
        with torch.no_grad():
            found = adversarial_sensitivity(lambda x: x @ weights, x, scores, **keywords)
        return found.tolist()

    assert radii(k=1) == approx([10 / 3, 2 / 1], rel=0.02)
    assert radii(k=[1, 2]) == approx([(10 / 3 + 10 / 5) / 2, (2 + 2 / 10**0.5) / 2], rel=0.02)
    assert radii(k=9, target="positive") == approx([10 / 26**0.5, 0], rel=0.02)
    assert radii(k=0) == approx([16 * 6, 16 * 2**0.5])
    grouped = radii(k=1, feature_mask=torch.tensor([[0, 0, 1, 1]]))
    assert grouped == approx([10 / 5, 2 / 1], rel=0.02)


def test_sensitivity_on_text_is_lower_for_the_cue_and_ignores_padding(cue_model):
    classifier = TextClassifier(*cue_model)

    def radius(texts, word):
        batch = classifier.encode(texts)
        scores = (batch.feature_mask == word).float()
        return adversarial_sensitivity(
            classifier, batch.input_ids, scores, k=1, **context_of(batch)
        )

    cue, filler = radius(TEXTS[:1], 5), radius(TEXTS[:1], 1)
    assert cue < 0.7 * filler
    assert radius(TEXTS, 5)[0] == approx(cue.item(), rel=0.03)
    assert all(p.grad is None for p in classifier.parameters())
    with pytest.raises(TypeError, match="needs float inputs"):
        adversarial_sensitivity(lambda x: x.float(), torch.eye(2).long(), torch.eye(2), baselines=0)


def test_infidelity_on_text_is_zero_for_exact_effects(cue_model):
    classifier = TextClassifier(*cue_model)
    batch = classifier.encode(TEXTS)
    exact = FeatureAblation(classifier).attribute(batch.input_ids, target=1, **context_of(batch))

    def error(scores):
        return infidelity(
            classifier,
            metrics.word_removal(batch, k=1),
            batch.input_ids,
            scores,
            additional_forward_args=batch.additional_forward_args,
            target=1,
            n_perturb_samples=30,
            max_examples_per_batch=21,
        )

    assert error(exact).tolist() == approx([0, 0, 0], abs=1e-8)
    assert error(exact + 1).tolist() == approx([1, 1, 1], abs=1e-4)
    with pytest.raises(ValueError, match="another batch"):
        metrics.word_removal(batch)(batch.input_ids.flip(0))


def test_sensitivity_max_on_text_replaces_one_whole_word_by_its_neighbour(text_explainer):
    classifier = text_explainer.forward_func
    batch = classifier.encode(["overlong lovely overture", "overture overlong awful overlong"])
    perturb = metrics.word_substitution(classifier, batch)
    vocabulary = classifier.tokenizer.get_vocab()
    table = classifier.model.get_input_embeddings().weight.detach()

    def neighbour(word):
        others = [x for x in vocabulary if x.isalpha() and x != word]
        return max(
            others,
            key=lambda x: torch.cosine_similarity(table[vocabulary[x]], table[vocabulary[word]], 0),
        )

    changed = classifier.encode(
        [batch.texts[i].replace(x, neighbour(x)) for i, x in enumerate(["lovely", "awful"])]
    )
    assert torch.equal(perturb(batch.input_ids), changed.input_ids)
    before, after = (text_explainer.attribute(x.input_ids, target=1) for x in (batch, changed))
    found = sensitivity_max(
        text_explainer.attribute,
        batch.input_ids,
        perturb_func=perturb,
        n_perturb_samples=3,
        target=1,
        feature_mask=batch.feature_mask,
    )
    assert_close(found, (before - after).norm(dim=1) / before.norm(dim=1), atol=1e-4, rtol=1e-3)
