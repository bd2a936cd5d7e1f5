"""A kind that is written outside the package, and registered at run time, works everywhere."""

import math
import random
import re
from pathlib import Path

import pytest
import torch
from captum.attr import FeatureAblation

from captum_amortized import AmortizedAttribution, FastAblation, FastSHAP, compare, metrics
from captum_amortized.models import registry
from tests.helpers.kind_checks import CHECKS, KindExample
from tests.models.toy_kind import DnaModel, DnaScorer, random_dna

LENGTH, PLANTED = 18, "ATG"


def codons(dna, size=3):
    return [dna[x : x + size] for x in range(0, len(dna), size)]


def score(strings):
    """The planted codon adds 4 to the second class's logit, and each G adds 0.02."""
    return [[0.0, 4.0 * (PLANTED in codons(x)) - 2.0 + 0.02 * x.count("G")] for x in strings]


def planted(count, seed):
    """Return strings that hold the planted codon once, and its place in each."""
    rng, strings, places = random.Random(seed), [], []
    for dna in random_dna(count, LENGTH, seed):
        parts = [x.replace(PLANTED, "CCC") for x in codons(dna)]
        places.append(rng.randrange(len(parts)))
        parts[places[-1]] = PLANTED
        strings.append("".join(parts))
    return strings, places


def dna_example():
    inputs, calls = random_dna(30, LENGTH, seed=0), []

    def outputs_without(row, removed):
        parts = enumerate(codons(inputs[row], 2))
        return score(["".join("NN" if place in removed else x for place, x in parts)])

    return KindExample(
        kind=DnaModel,
        model=DnaScorer(lambda x: calls.append(1) or score(x), LENGTH, codon_length=2),
        inputs=inputs,
        feature_names=lambda row: codons(inputs[row], 2),
        outputs_without=outputs_without,
        calls=calls,
    )


def basket_example():
    """Return the guide's own kind, which has no optional hook."""
    guide = (Path(__file__).parents[2] / "docs" / "adding_a_kind.md").read_text(encoding="utf-8")
    blocks, names = re.findall(r"```python\n(.*?)```", guide.split("## 2.")[0], re.DOTALL), {}
    exec("\n".join(blocks), names)
    inputs, calls = [random.Random(i).sample(range(12), 2 + i % 5) for i in range(30)], []

    def totals(baskets):
        return [[0.0, sum(basket) / 10 - 2] for basket in baskets]

    def outputs_without(row, removed):
        return totals([[x for place, x in enumerate(inputs[row]) if place not in removed]])

    return KindExample(
        kind=names["BasketModel"],
        model=names["BasketScorer"](lambda x: calls.append(1) or totals(x)),
        inputs=inputs,
        feature_names=lambda row: [f"product {x}" for x in inputs[row]],
        outputs_without=outputs_without,
        calls=calls,
        has_probes=False,
        reads_tensors=False,
    )


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("make_example", [dna_example, basket_example])
def test_the_contract(make_example, check, monkeypatch):
    example = make_example()
    monkeypatch.setattr(registry, "KINDS", [example.kind, *registry.KINDS])
    check(example)


@pytest.fixture(scope="module", params=[FastAblation, FastSHAP])
def fitted(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "KINDS", [DnaModel, *registry.KINDS])
        strings = planted(200, seed=0)[0] + random_dna(200, LENGTH, seed=1)
        explainer = request.param(DnaScorer(score, LENGTH))
        return explainer.fit(strings, epochs=8, max_queries=4000, show_progress=False)


@pytest.fixture
def explainer(fitted, monkeypatch):
    monkeypatch.setattr(registry, "KINDS", [DnaModel, *registry.KINDS])
    return fitted


STRINGS, PLACES = planted(20, seed=2)


def test_the_fit_finds_the_planted_codon(explainer):
    assert [x.top(1)[0][0] for x in explainer.explain(STRINGS)] == [PLANTED] * len(STRINGS)


def test_attribute_gives_the_scores_of_explain(explainer):
    scores = explainer.attribute(explainer.forward_func.encode(STRINGS))
    expected = torch.tensor([x.scores for x in explainer.explain(STRINGS)])
    torch.testing.assert_close(scores, expected)


def drop_without(dna, place):
    """Return how far the second class's probability falls without one codon."""
    without = dna[: 3 * place] + "NNN" + dna[3 * place + 3 :]
    before, after = (1 / (1 + math.exp(-logit)) for _, logit in score([dna, without]))
    return before - after


def test_a_metric_removes_whole_codons(explainer):
    scorer = explainer.forward_func
    ids = scorer.encode(STRINGS)
    found = metrics.comprehensiveness(scorer, ids, explainer.attribute(ids), k=1)
    assert found.tolist() == pytest.approx(list(map(drop_without, STRINGS, PLACES)), abs=1e-5)


def test_compare_agrees_with_feature_ablation(explainer):
    entries = [explainer, FeatureAblation]
    found = compare(explainer.forward_func, STRINGS, entries, k=1, show_progress=False)
    for name in (type(explainer).__name__, "FeatureAblation"):
        assert [x.scores.index(max(x.scores)) for x in found.explanations(name)] == PLACES


def test_loading_restores_the_settings_and_checks_the_model(explainer, tmp_path):
    explainer.save_pretrained(tmp_path)
    loaded = AmortizedAttribution.from_pretrained(tmp_path, score)
    assert loaded.explain(STRINGS) == explainer.explain(STRINGS)
    with pytest.raises(ValueError, match="check_model"):
        AmortizedAttribution.from_pretrained(tmp_path, lambda x: [y[::-1] for y in score(x)])
    with pytest.raises(ValueError, match="codon_length"):
        AmortizedAttribution.from_pretrained(tmp_path, DnaScorer(score, LENGTH, codon_length=2))


@pytest.mark.filterwarnings("ignore::captum_amortized.FaithfulnessWarning")
def test_loading_says_that_a_kind_has_no_probes(monkeypatch, tmp_path):
    example = basket_example()
    monkeypatch.setattr(registry, "KINDS", [example.kind, *registry.KINDS])
    explainer = FastAblation(example.model)
    explainer.fit(example.inputs, epochs=1, max_queries=200, show_progress=False)
    explainer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no probes.*check_model=False"):
        AmortizedAttribution.from_pretrained(tmp_path, example.model)


def test_a_bad_input_is_named_by_its_row_and_captums_arguments_are_refused(explainer):
    with pytest.raises(ValueError, match=r"18 bases; got 'ATG'. See row 1 "):
        explainer.explain([STRINGS[0], "ATG"])
    with pytest.raises(ValueError, match="baselines does not apply"):
        explainer.explain(STRINGS, baselines=0)
