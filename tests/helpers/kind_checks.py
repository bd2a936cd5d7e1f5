"""What every kind of model must do. Each check takes a new ``KindExample``.

To check a kind, build an example of it and call every function in ``CHECKS``.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import pytest
import safetensors.torch
import torch
from captum.attr import FeatureAblation

from captum_amortized import AmortizedAttribution, FastAblation, compare
from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.model import Saved
from captum_amortized.models.registry import load_model, wrap_model
from tests.helpers import quick_fit

N_INPUTS, N_CHECKED = 30, 7


def record_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def without_words(texts, removed):
    """Return the texts without some words, which are counted across all of them."""
    indices = iter(range(sum(len(text.split()) for text in texts)))
    return [" ".join(x for x in text.split() if next(indices) not in removed) for text in texts]


@dataclass(kw_only=True)
class KindExample:
    """A user's model and inputs, with results that are worked out without this package.

    Attributes:
        kind: The ``ExplainedModel`` subclass that should get the model.
        model: The user's own object.
        inputs: At least 30 inputs, in a container that can be sliced.
        feature_names: Maps a row to the names of that input's features.
        outputs_without: Maps a row and a list of feature indices to what the user's object returns
            for that input once those features have been removed by hand.
        calls: A list that grows whenever the user's object is called.
        tokenizer: The ``tokenizer`` keyword.
        args: The keywords ``baselines`` and ``feature_mask``, if the example has any.
        has_probes: Whether the kind implements ``probes``.
        reads_tensors: Whether the kind implements ``from_captum``.
    """

    kind: type
    model: Any
    inputs: Any
    feature_names: Callable[[int], list[str]]
    outputs_without: Callable[[int, list[int]], Any]
    calls: list
    tokenizer: Any = None
    args: dict = field(default_factory=dict)
    has_probes: bool = True
    reads_tensors: bool = True

    def bound(self):
        """Return the wrapped model, bound to the inputs as in a fit."""
        model = wrap_model(self.model, self.tokenizer, self.inputs)
        return model.bind(self.inputs, CaptumArgs(**self.args))[0]

    def encoded(self, model, start=0, stop=N_CHECKED):
        """Return some of the inputs as ``model`` encodes them."""
        return model.encode(model.all_rows(self.inputs[start:stop]))

    def expected(self, keep):
        """Return the outputs for the first inputs, with the ``(B, d)`` kept features."""
        outputs = []
        for row, kept in enumerate(keep.tolist()):
            removed = [i for i in range(len(self.feature_names(row))) if not kept[i]]
            outputs.append(torch.as_tensor(self.outputs_without(row, removed)).flatten())
        return torch.stack(outputs)


def outputs_of(model, features, keep=None):
    """Return ``predict``, with the terms of a per-token model summed."""
    found = model.predict(features, keep)
    return found.sum(dim=1) if model.info.is_per_token else found


def assert_same_outputs(found, expected):
    found, expected = (x.detach().double().reshape(len(x), -1) for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_same_features(found, expected):
    assert torch.equal(found.valid, expected.valid)
    for name in ("inputs", "baselines", "groups"):
        pairs = zip(getattr(found, name), getattr(expected, name), strict=True)
        for first, second in pairs:
            torch.testing.assert_close(*torch.broadcast_tensors(first, second), rtol=0, atol=0)


def some_masks(valid):
    """Return masks that keep nothing, about a third and about two thirds of the features."""
    draws = torch.rand(valid.shape, generator=torch.Generator().manual_seed(0))
    return [(draws < share) & valid for share in (0, 0.35, 0.65)]


def through_files(saved):
    """Return ``saved`` as it comes back from JSON and safetensors."""
    settings = json.loads(json.dumps(saved.settings, allow_nan=False))
    tensors = {name: x.contiguous().clone() for name, x in saved.tensors.items()}
    return Saved(settings, safetensors.torch.load(safetensors.torch.save(tensors)))


def the_kind_gets_the_model_and_its_own_forward_func(example):
    model = wrap_model(example.model, example.tokenizer, example.inputs)
    assert model.kind == example.kind.kind
    assert isinstance(model, example.kind)
    again = wrap_model(model.forward_func, sample=example.inputs)
    assert type(again) is type(model)
    assert again.forward_func is model.forward_func
    assert not example.kind.accepts(object(), None, None)


def rows_by_size_are_all_the_rows(example):
    model = example.bound()
    whole = model.encode(model.all_rows(example.inputs))
    assert len(whole.features) == len(example.inputs)
    for size in (1, 7, 1000):
        start = 0
        for rows in model.rows(example.inputs, CaptumArgs(), size):
            assert 0 < len(rows) <= size
            part, places = model.encode(rows), torch.arange(start, start + len(rows))
            found, expected = part.features.take(places - start), whole.features.take(places)
            assert torch.equal(found.valid.sum(dim=1), expected.valid.sum(dim=1))
            if not model.info.has_fixed_shapes:
                expected = _as_narrow_as(found, expected)
            assert_same_features(found, expected)
            assert part.describe(0) == whole.describe(start)
            start += len(rows)
        assert start == len(example.inputs)


def _as_narrow_as(narrow, wide):
    """Return ``wide`` without the extra padding that it got in a larger batch."""

    def cut(name):
        pairs = zip(getattr(narrow, name), getattr(wide, name), strict=True)
        return tuple(x[:, : like.shape[1]] for like, x in pairs)

    tensors = {name: cut(name) for name in ("inputs", "baselines", "groups")}
    return replace(wide, **tensors, valid=wide.valid[:, : narrow.valid.shape[1]])


def encode_names_the_features_and_calls_no_model(example):
    model = example.bound()
    encoded = example.encoded(model)
    for row in range(N_CHECKED):
        names = example.feature_names(row)
        assert list(encoded.describe(row)["features"]) == names
        assert encoded.features.valid[row].sum() == len(names)
    assert encoded.is_truncated.tolist() == [False] * N_CHECKED
    assert not example.calls
    model.predict(encoded.features)
    assert example.calls


def keeping_everything_is_the_users_own_call(example):
    model = example.bound()
    features = example.encoded(model).features
    expected = example.expected(features.valid)
    assert not torch.allclose(expected, expected[:1], atol=1e-3), "the example's model is constant"
    assert_same_outputs(outputs_of(model, features), expected)
    assert_same_outputs(outputs_of(model, features, features.valid), expected)


def removal_is_the_removal_done_by_hand(example):
    model = example.bound()
    features = example.encoded(model).features
    for keep in some_masks(features.valid):
        assert_same_outputs(outputs_of(model, features, keep), example.expected(keep))
    assert_same_features(features, example.encoded(model).features)


def a_row_is_independent_of_its_batch(example):
    model = example.bound()
    features = example.encoded(model).features
    keep = some_masks(features.valid)[-1]
    together = outputs_of(model, features, keep)
    for row in range(N_CHECKED):
        fresh = example.encoded(model, row, row + 1).features
        for alone in (fresh, features.take(torch.tensor([row]))):
            own_keep = keep[row : row + 1, : alone.valid.shape[1]]
            assert_same_outputs(outputs_of(model, alone, own_keep), together[row : row + 1])


def save_is_json_and_load_gives_the_same_features(example):
    model = example.bound()
    saved = through_files(model.save())
    assert saved.settings["kind"] == example.kind.kind
    loaded = load_model(example.model, example.tokenizer, saved)
    assert type(loaded) is type(model)
    assert through_files(loaded.save()).settings == saved.settings
    before, after = example.encoded(model), example.encoded(loaded)
    assert_same_features(after.features, before.features)
    assert after.describe(0) == before.describe(0)
    keep = some_masks(after.features.valid)[1]
    assert_same_outputs(outputs_of(loaded, after.features, keep), example.expected(keep))


def probes_survive_saving_and_are_no_training_input(example):
    model = example.bound()
    sample = example.encoded(model, stop=None).features
    probes = model.probes(sample)
    assert (probes is not None) == example.has_probes
    if probes is None:
        return
    features = model.encode_probes(probes)
    loaded = load_model(example.model, example.tokenizer, through_files(model.save()))
    found = loaded.predict(loaded.encode_probes(through_files(probes)))
    assert_same_outputs(found, model.predict(features))
    assert not _contents(features) & _contents(sample)


def _contents(features):
    rows = map(features.take, torch.arange(len(features)).split(1))
    return {repr([x.tolist() for x in row.inputs]) for row in rows}


def captums_tensors_go_there_and_back(example):
    model = example.bound()
    encoded = example.encoded(model)
    features = encoded.features
    if not example.reads_tensors:
        with pytest.raises(TypeError, match="explain"):
            model.from_captum(features.inputs, CaptumArgs())
        return
    inputs, baselines, args = model.to_captum(features, continuous=False, deleting=True)
    nothing = torch.zeros_like(features.valid)
    assert_same_outputs(model.forward_func(*inputs, *args), example.expected(features.valid))
    removed = map(torch.where, features.spread(nothing, fill=True), inputs, baselines)
    assert_same_outputs(model.forward_func(*removed, *args), example.expected(nothing))
    back = model.from_captum(inputs, encoded.captum_args or CaptumArgs(baselines, None, args))
    assert_same_features(back, features)


def an_explainer_fits_explains_reloads_and_is_compared(example):
    explainer = FastAblation(example.model, tokenizer=example.tokenizer)
    quick_fit(explainer, example.inputs, epochs=1, max_queries=300, **example.args)
    assert explainer.report.queries <= 300
    inputs = example.inputs[:N_CHECKED]
    explanations = explainer.explain(inputs)
    names = [example.feature_names(row) for row in range(N_CHECKED)]
    assert [list(x.features) for x in explanations] == names
    assert all(len(set(x.scores)) > 1 for x in explanations)
    with tempfile.TemporaryDirectory() as folder:
        explainer.save_pretrained(folder)
        loaded = AmortizedAttribution.from_pretrained(
            folder, example.model, tokenizer=example.tokenizer, check_model=example.has_probes
        )
    assert loaded.explain(inputs) == explanations

    entries = [loaded, "random", FeatureAblation]
    if not example.reads_tensors:
        with pytest.raises(TypeError, match="compare"):
            compare(loaded.forward_func, inputs, entries, show_progress=False, **example.args)
        return
    found = compare(loaded.forward_func, inputs, entries, show_progress=False, **example.args)
    for compared, own in zip(found.explanations("FastAblation"), explanations, strict=True):
        assert compared.scores == pytest.approx(own.scores, abs=1e-4)


CHECKS = [
    the_kind_gets_the_model_and_its_own_forward_func,
    rows_by_size_are_all_the_rows,
    encode_names_the_features_and_calls_no_model,
    keeping_everything_is_the_users_own_call,
    removal_is_the_removal_done_by_hand,
    a_row_is_independent_of_its_batch,
    save_is_json_and_load_gives_the_same_features,
    probes_survive_saving_and_are_no_training_input,
    captums_tensors_go_there_and_back,
    an_explainer_fits_explains_reloads_and_is_compared,
]
