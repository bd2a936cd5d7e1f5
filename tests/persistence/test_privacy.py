"""A save holds nothing that fewer than five distinct inputs have, and says what it does hold."""

import json
import os
import stat
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

from captum_amortized import RNP, FastAblation, LanguageModel, Prompt, TableModel
from tests.helpers import labelled_texts, linear, quick_fit, rows
from tests.helpers.language_models import CHAT, planted_prompts, tiny_lm

TEXTS, LABELS = labelled_texts(40)


class Save:
    """Everything that can be read from an explainer's folder."""

    def __init__(self, explainer, folder):
        explainer.save_pretrained(folder)
        self.folder, self.card = folder, (folder / "README.md").read_text()
        files = [x for x in folder.rglob("*") if x.is_file()]
        self._bytes = b"".join(x.read_bytes() for x in files)
        tensors = [x for f in files if f.suffix == ".safetensors" for x in load_file(f).values()]
        found = [number for x in tensors for number in x.flatten().tolist()]

        def keep(text):
            found.append(float(text))

        for file in files:
            if file.suffix == ".json":
                json.loads(file.read_text(), parse_float=keep, parse_int=keep)
        self._numbers = np.array(found, dtype=float)

    def has_number(self, number):
        return bool(np.isin([number, float(np.float32(number))], self._numbers).any())

    def has_word(self, word):
        checksum = zlib.crc32(word.encode())
        hashes = [checksum, checksum % (2**31 - 1) + 1]
        return word.encode() in self._bytes or bool(np.isin(hashes, self._numbers).any())

    def assert_loads_with_the_same_scores(self, explainer, model, inputs, **options):
        loaded = type(explainer).from_pretrained(self.folder, model)
        for ours, theirs in zip(
            *(x.explain(inputs, **options) for x in (explainer, loaded)), strict=True
        ):
            assert theirs.scores == pytest.approx(ours.scores, abs=1e-5)
            assert theirs.probabilities == pytest.approx(ours.probabilities, abs=1e-5)


def fitted(model, inputs, **options):
    return quick_fit(FastAblation(model), inputs, epochs=1, max_queries=400, **options)


def with_secrets(texts):
    """Add a word to four texts, one to copies of a text, one often to a text, and one to most."""
    texts = [f"{x} fourfold" if i < 4 else f"{x} widespread" for i, x in enumerate(texts)]
    return [*texts, *["my copiedsecret"] * 12, "repeatedsecret " * 9]


SECRETS = ["fourfold", "copiedsecret", "repeatedsecret"]


def by_length(texts):
    return [[1 / (2 + len(x)), 1 - 1 / (2 + len(x))] for x in texts]


def test_a_function_of_strings_saves_only_common_words(tmp_path):
    texts = with_secrets(TEXTS)
    explainer = fitted(by_length, texts)
    save = Save(explainer, tmp_path)
    assert save.has_word("widespread")
    assert list(filter(save.has_word, SECRETS)) == []
    assert "common words" in save.card
    save.assert_loads_with_the_same_scores(explainer, by_length, texts[:2] + texts[-2:])


def test_a_classifier_without_a_model_saves_only_common_words(tmp_path):
    texts, labels = with_secrets(TEXTS), LABELS + LABELS[:1] * 13
    explainer = quick_fit(RNP(None), texts, labels=labels, epochs=1, max_queries=None)
    save = Save(explainer, tmp_path)
    assert save.has_word("widespread")
    assert list(filter(save.has_word, SECRETS)) == []
    save.assert_loads_with_the_same_scores(explainer, None, texts[:2] + texts[-2:])


def of_ids(ids):
    return torch.stack([(ids % 3).sum(dim=1), (ids % 2).sum(dim=1)], dim=1) / 4


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_id_tensors_save_only_common_ids(tmp_path, dtype):
    ids = torch.randint(70_001, 70_006, (60, 6)).to(dtype)
    ids[:4, 0], ids[4], ids[5, 2] = 81_234, 92_345, 13_456
    ids = torch.cat([ids, ids[5:6].expand(12, -1)])
    explainer = fitted(of_ids, ids, baselines=0)
    save = Save(explainer, tmp_path)
    assert save.has_number(70_003)
    assert list(filter(save.has_number, [81_234, 92_345, 13_456])) == []
    save.assert_loads_with_the_same_scores(explainer, of_ids, ids[3:7])


def leaked(save, cells):
    return [x for x in cells.flatten().unique().tolist() if save.has_number(x)]


@pytest.mark.parametrize("n_copies", [0, 30])
def test_float_tensors_save_none_of_their_elements(tmp_path, n_copies):
    # They are far from any weight, which could otherwise equal one by chance.
    inputs = (rows(40).double() * 30 + 500).float()
    inputs = torch.cat([inputs, inputs[:1].expand(n_copies, -1)])

    def model(x):
        return linear(x / 30 - 16)

    explainer = fitted(model, inputs)
    save = Save(explainer, tmp_path)
    assert leaked(save, inputs) == []
    save.assert_loads_with_the_same_scores(explainer, model, inputs[:3])


def test_copies_of_too_few_rows_are_refused_or_leave_no_element(tmp_path):
    inputs = (rows(3) + 50).repeat(15, 1)
    inputs[:, 0] = 51.2345
    try:
        save = Save(fitted(lambda x: linear(x - 50), inputs), tmp_path)
    except ValueError as error:
        assert "distinct" in str(error)  # noqa: PT017
    else:
        assert leaked(save, inputs) == []


def test_each_inputs_further_arguments_stay_out_and_shared_ones_are_listed(tmp_path):
    def model(x, account, weight, scale):
        return linear(x) * scale + (account % 2)[:, None] + weight / 500

    accounts, weights = torch.randperm(10**5)[:40] * 7 + 10**6, rows(40, 3, seed=1) * 30 + 500
    arguments = (accounts, weights, 1.75)
    explainer = fitted(model, rows(40), additional_forward_args=arguments)
    save = Save(explainer, tmp_path)
    assert leaked(save, accounts) + leaked(save, weights) == []
    assert "additional_forward_args" in save.card
    save.assert_loads_with_the_same_scores(
        explainer, model, rows(40), additional_forward_args=arguments
    )


def patients():
    """Forty people, of whom the last is listed thirteen times."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "name": [f"patient-{i:03}" for i in range(40)],
            "ward": ["isolation"] * 4 + ["general", "surgery"] * 18,
            "salary": rng.normal(50_000, 9_000, 40),
            "number": rng.choice(10**6, 40, replace=False) + 10**6,
            "card": rng.choice(10**6, 40, replace=False) + 2**60,
        }
    )
    return frame.iloc[[*range(40), *[39] * 12]].reset_index(drop=True)


def risk(table):
    """It reads rare cells, so they have to reach it even though they are not saved."""
    names, wards, salaries = (np.array(table[x]).tolist() for x in ("name", "ward", "salary"))
    score = [
        (name == "patient-002") + 2 * (ward == "isolation") + salary / 50_000
        for name, ward, salary in zip(names, wards, salaries, strict=True)
    ]
    return np.stack([np.zeros(len(score)), score], axis=1)


def in_polars(frame, kind):
    polars = pytest.importorskip("polars")
    dtype = {"text": polars.String, "enum": polars.Enum(sorted(set(frame["name"])))}
    return polars.from_pandas(frame).cast({"name": dtype.get(kind, polars.Categorical)})


TABLES = {
    "object": lambda x: x.astype({"name": object, "ward": object}),
    "category": lambda x: x.astype({"name": "category", "ward": "category", "number": "category"}),
    "arrow columns": lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
    "arrow dictionary": lambda x: pa.table(x.astype({"name": "category", "ward": "category"})),
    "polars": lambda x: in_polars(x, "text"),
    "polars categorical": lambda x: in_polars(x, "categorical"),
    "polars enum": lambda x: in_polars(x, "enum"),
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables_save_only_common_cells(tmp_path, kind):
    frame = patients()
    table = TABLES[kind](frame)
    explainer = fitted(TableModel(risk, table), table)
    save = Save(explainer, tmp_path)
    assert save.has_word("surgery")
    rare = {*frame["name"], "isolation", *map(str, frame["card"])}
    assert sorted(filter(save.has_word, rare)) == []
    assert sorted(filter(save.has_number, {*frame["salary"], *frame["number"]})) == []
    assert "common categories" in save.card
    expected = torch.tensor(risk(frame[:6])).softmax(dim=1)[:, 1].tolist()
    found = [x.probabilities[1] for x in explainer.explain(table[:6])]
    assert found == pytest.approx(expected, abs=1e-5)
    save.assert_loads_with_the_same_scores(explainer, risk, table[:6])


def test_background_rows_are_a_setting_that_the_card_names(tmp_path):
    frame = patients()
    save = Save(fitted(TableModel(risk, frame, removal=frame[:2]), frame), tmp_path)
    assert [x for x in frame["name"] if save.has_word(x)] == ["patient-000", "patient-001"]
    assert "`removal` rows" in save.card


def test_a_language_models_save_holds_its_settings_and_no_prompt(tmp_path):
    model, tokenizer = tiny_lm()
    tokenizer.chat_template = CHAT
    wrapper = LanguageModel(model, tokenizer, template="Memo {context} {question}", system="Hush")
    prompts = [Prompt("Zanzibar is far. It rained.", "Whither?", "Quokka"), *planted_prompts(5)]
    save = Save(quick_fit(FastAblation(wrapper), prompts, epochs=1, max_queries=100), tmp_path)
    words = ["Memo", "Hush", "Zanzibar", "Whither", "Quokka"]
    assert list(filter(save.has_word, words)) == ["Memo", "Hush"]
    assert "template" in save.card
    assert "system message" in save.card


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_checkpoint_is_readable_by_its_owner_alone_while_the_fit_runs_and_afterwards(tmp_path):
    modes = set()

    def look():
        modes.update((x.suffix, stat.S_IMODE(x.stat().st_mode)) for x in tmp_path.iterdir())

    def model(texts):
        look()
        return by_length(texts)

    previous = os.umask(0o022)
    try:
        fitted(model, TEXTS, checkpoint_dir=tmp_path)
    finally:
        os.umask(previous)
    look()
    assert {suffix for suffix, _ in modes} >= {".sqlite", ".state"}
    assert {mode for _, mode in modes} == {0o600}
