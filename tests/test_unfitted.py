"""``explain``, which needs no fit."""

import itertools
import math

import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch.utils.data import DataLoader, IterableDataset

from captum_amortized import (
    FastAblation,
    LanguageModel,
    NotFittedError,
    TableModel,
    explain,
    summarize,
)
from tests.helpers import Counting, count_examples, rows
from tests.helpers.kind_examples import EXAMPLES
from tests.helpers.language_models import planted_prompts, reader

SLOPES = torch.linspace(-1, 2, 12)


def tangled(x):
    return (x[:, 0] * x[:, 1]).tanh() + x[:, 2].abs() * x[:, 3] + x.sum(dim=1).sin()


def scores_of(*arguments, **keywords):
    return torch.tensor([x.scores for x in explain(*arguments, output="regression", **keywords)])


@pytest.mark.parametrize("make_example", EXAMPLES)
def test_every_kind_gives_exact_single_removals(make_example):
    example = make_example()
    inputs = example.inputs[:12]
    keywords = {"tokenizer": example.tokenizer, "readout": "ablation", "verify": True}
    found = explain(example.model, inputs, **keywords, **example.args)
    assert [list(x.features) for x in found] == list(map(example.feature_names, range(12)))
    for x in found:
        assert all(map(math.isfinite, x.scores))
        assert "<div" in x.to_html()
        assert x.check.expected is not None


@pytest.mark.parametrize("readout", [None, "shapley"])
def test_a_small_input_gets_exact_shapley_values(readout):
    x, expected = rows(3, 5), torch.zeros(3, 5)
    for order in itertools.permutations(range(5)):
        kept = torch.zeros(5)
        for i in order:
            before, kept[i] = tangled(x * kept), 1
            expected[:, i] += (tangled(x * kept) - before) / 120
    assert torch.allclose(scores_of(tangled, x, readout=readout), expected, atol=1e-4)


def test_single_removals_are_exact_if_each_has_a_query():
    x = rows(3, 12)
    expected = torch.stack([tangled(x) - tangled(x * (1 - row)) for row in torch.eye(12)], dim=1)
    assert torch.allclose(
        scores_of(tangled, x, readout="ablation", queries=12), expected, atol=1e-4
    )


def test_the_strongest_interaction_is_found():
    [found] = explain(
        lambda x: x.sum(dim=1) + 5 * x[:, 1] * x[:, 3],
        torch.ones(1, 5),
        output="score",
        interactions=1,
    )
    assert found.interactions == [((1, 3), pytest.approx(5, abs=1e-3))]


@pytest.mark.parametrize("queries", [0, 1, 5, 64])
def test_a_linear_model_keeps_its_effects_within_any_budget(queries):
    model, x = Counting(lambda x: x @ SLOPES), rows(100, 12)
    assert torch.allclose(scores_of(model, x, queries=queries), x * SLOPES, atol=1e-3)
    assert 100 * (2 + queries // 2) <= model.examples <= 100 * (2 + queries) + 40


def test_queries_alone_explain_a_function_without_gradients():
    x = rows(10, 12)
    found = scores_of(lambda x: torch.from_numpy(x.numpy() @ SLOPES.numpy()), x)
    assert torch.allclose(found, x * SLOPES, atol=0.02)
    with pytest.raises(ValueError, match="no gate gradients.*default number of queries"):
        explain(lambda texts: [[len(x), 0] for x in texts], ["a b"], queries=0)


def test_a_text_gets_the_same_scores_alone_and_in_a_stream(cue_model, cue_texts):
    model, tokenizer = cue_model
    texts, state = [*cue_texts[:20], "", "lovely"], torch.get_rng_state()
    together = explain(model, iter(texts), "good", tokenizer=tokenizer, queries=12, stream=True)
    for text, expected in zip(texts, together, strict=True):
        [alone] = explain(model, [text], "good", tokenizer=tokenizer, queries=12)
        assert (alone.text, alone.label) == (text, "good")
        assert alone.scores == pytest.approx(expected.scores, abs=0.02)
    assert torch.equal(state, torch.get_rng_state())


def test_an_endless_stream_is_read_as_it_is_explained(cue_model):
    texts = itertools.cycle(["the plot is awful", "a superb film"])
    found = explain(cue_model[0], texts, tokenizer=cue_model[1], queries=0, stream=True)
    classes = summarize(itertools.islice(found, 6)).classes
    assert {x: y.drivers[0].feature for x, y in classes.items()} == {
        "bad": "awful",
        "good": "superb",
    }


@pytest.mark.parametrize(("queries", "fewest"), [(0, 9), (None, 12)])
def test_the_sentences_of_an_answer_cite_their_sources(queries, fewest):
    """Gates miss what later sentences of the context have already read, and queries do not."""
    cited = []
    for found in explain(LanguageModel(*reader()), planted_prompts(6), queries=queries):
        for x, source in zip(found.citations(), ("It was", "I saw"), strict=True):
            cited += [found.features[i].startswith(source) for i in x.sources[:1]]
        sums = torch.tensor(found.token_scores).sum(dim=0)
        assert sums.tolist() == pytest.approx(found.scores, abs=1e-3)
    assert sum(cited) >= fewest


def test_a_few_rows_cannot_stand_for_a_tables_means():
    x = rows(20, 3).numpy()
    with pytest.raises(ValueError, match=r"TableModel\(model, data\)"):
        explain(LinearRegression().fit(x, x[:, 0]), x[:1])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"queries": -1}, "queries must be an integer"),
        ({"queries": 0, "interactions": 1}, "no interactions"),
        ({"readout": "lime"}, "readout must be one of"),
    ],
)
def test_bad_keywords_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        explain(tangled, rows(2, 5), **keywords)


def test_errors_about_a_missing_fit_point_here():
    with pytest.raises(NotFittedError, match=r"explain\(model, inputs\)"):
        FastAblation(tangled).explain(rows(2, 5))
    with pytest.raises(ValueError, match=r"explain\(model, inputs\)"):
        FastAblation(tangled).fit(rows(2, 5), show_progress=False)


def test_one_of_several_regression_outputs_is_explained():
    found = scores_of(lambda x: 2 * x[:, :3], torch.ones(1, 4), 1)
    assert found[0].tolist() == pytest.approx([0, 2, 0, 0], abs=1e-5)


def test_a_loader_is_read_once_and_as_it_is_needed():
    class Endless(IterableDataset):
        numbers = itertools.count(1.0)

        def __iter__(self):
            return (torch.tensor([x, 1.0]) for x in self.numbers)

    loader = DataLoader(Endless(), batch_size=3)
    found = explain(lambda x: x.sum(dim=1), loader, output="regression", stream=True)
    assert [round(x.scores[0]) for x in itertools.islice(found, 60)] == list(range(1, 61))


def test_a_stream_of_tables_is_explained():
    frame = pd.DataFrame(rows(20, 3).numpy(), columns=list("abc"))
    model = TableModel(LinearRegression().fit(frame, frame["a"]), frame)
    found = explain(model, (frame[i : i + 2] for i in (0, 2)))
    expected = frame["a"][:4] - frame["a"].mean()
    assert [x.scores[0] for x in found] == pytest.approx(expected.tolist(), abs=1e-4)


def only_flags(x):
    if ((x != 0) & (x != 1)).any():
        raise ValueError("flags must be 0 or 1")
    return x @ SLOPES


@pytest.mark.parametrize("model", [only_flags, lambda x: (x // 1) @ SLOPES])
def test_a_model_that_gates_break_is_queried_instead(model):
    assert torch.allclose(scores_of(model, torch.ones(1, 12)), SLOPES, atol=0.02)


def test_an_infinite_gradient_spoils_no_other_input():
    def model(x):
        return (x - 0.5).abs().sqrt() @ SLOPES

    x = torch.stack([rows(1, 12)[0], torch.ones(12)])
    assert torch.allclose(
        scores_of(model, x, queries=4)[0], scores_of(model, x[:1], queries=4)[0], atol=1e-4
    )
    with pytest.raises(ValueError, match="not finite.*row 1"):
        scores_of(model, x, queries=0)


@pytest.mark.parametrize("queries", [4, 12])
def test_a_few_queries_give_scores_in_the_outputs_units(queries):
    weights = torch.arange(1, 13.0)
    found = scores_of(lambda x: x.detach() @ weights, torch.ones(1, 12), queries=queries)
    assert float(found.sum()) == pytest.approx(78, rel=0.25)


def test_no_call_exceeds_the_limit(cue_model, cue_texts):
    sizes = count_examples(cue_model[0])
    explain(
        cue_model[0], cue_texts[:2], tokenizer=cue_model[1], queries=4, max_examples_per_batch=1
    )
    assert set(sizes) == {1}
