import copy
import json
import os
import re
import sys

import peft
import pytest
import torch
from torch import nn

from captum_amortized import (
    AIM,
    L2X,
    AmortizedAttribution,
    FastSHAP,
    NotFittedError,
    TextClassifier,
)
from captum_amortized.persistence.folder import read_folder, write_folder
from tests.helpers import linear, quick_fit, rows
from tests.helpers.families import TEXTS, tiny
from tests.helpers.outside_method import LocalRegression

X = rows(4, seed=1)
load = AmortizedAttribution.from_pretrained


@pytest.fixture
def folder(table_explainer, tmp_path):
    table_explainer.save_pretrained(tmp_path / "new" / "explainer")
    return tmp_path / "new" / "explainer"


def edit(folder, change):
    settings = json.loads((folder / "explainer.json").read_text())
    change(settings)
    (folder / "explainer.json").write_text(json.dumps(settings))


def test_the_saved_form(folder):
    card, weights, settings = sorted(path.name for path in folder.iterdir())
    assert (card, settings) == ("README.md", "explainer.json")
    assert re.fullmatch(r"explainer-\w+\.safetensors", weights)
    assert json.loads((folder / settings).read_text())["format_version"] == 3
    assert "comprehensiveness" in (folder / card).read_text()


def test_settings_baselines_groups_and_names_come_back(tmp_path):
    options = {
        "baselines": 0.5,
        "feature_mask": torch.tensor([0, 0, 1, 2, 3]),
        "feature_names": list("wxyz"),
    }
    explainer = quick_fit(
        L2X(linear, k=2, temperature=0.3, output="multilabel"), rows(60), **options
    )
    explainer.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    loaded = load(tmp_path, linear)
    assert torch.equal(state, torch.get_rng_state())
    assert (type(loaded), loaded.k, loaded.temperature, loaded.output) == (
        L2X,
        2,
        0.3,
        "multilabel",
    )
    assert loaded.explain(X) == explainer.explain(X)
    assert loaded.evaluate(X).sufficiency == explainer.evaluate(X).sufficiency


@pytest.mark.parametrize("backbone", ["hidden", "embeddings", "scratch"])
def test_a_text_explainer_remembers_its_rule(backbone, cue_model, cue_texts, tmp_path):
    model, tokenizer = cue_model
    classifier = TextClassifier(model, tokenizer, "token", "mask", 8)
    explainer = quick_fit(AIM(classifier, backbone=backbone), cue_texts)
    explainer.save_pretrained(tmp_path)
    assert load(tmp_path, model, tokenizer=tokenizer).explain(cue_texts[:9]) == explainer.explain(
        cue_texts[:9]
    )
    with pytest.raises(ValueError, match="fitted with granularity='token'"):
        load(tmp_path, TextClassifier(model, tokenizer, "word", "mask", 8))
    with pytest.raises(ValueError, match="fitted with removal='mask'"):
        load(tmp_path, TextClassifier(model, tokenizer, "token", "delete", 8))
    with pytest.raises(TypeError, match="Hugging Face"):
        load(tmp_path, linear)


def test_a_granularity_function_must_be_given_again(cue_model, cue_texts, tmp_path):
    classifier = TextClassifier(
        *cue_model, lambda text: [m.span() for m in re.finditer(r"\w+", text)]
    )
    quick_fit(FastSHAP(classifier), cue_texts).save_pretrained(tmp_path)
    assert load(tmp_path, classifier).forward_func is classifier
    with pytest.raises(ValueError, match="granularity=that_function"):
        load(tmp_path, cue_model[0], tokenizer=cue_model[1])


def test_a_cast_model_passes_and_a_retrained_one_does_not(text_explainer, cue_model, tmp_path):
    text_explainer.save_pretrained(tmp_path)
    model, tokenizer = cue_model
    for dtype in (torch.bfloat16, torch.float64):
        loaded = load(tmp_path, copy.deepcopy(model).to(dtype), tokenizer=tokenizer)
        assert loaded.explain(["a superb cast"])[0].top(1)[0][0] == "superb"

    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        model(**tokenizer(["a lovely film"], return_tensors="pt")).logits[0, 1].backward()
        optimizer.step()
    with pytest.raises(ValueError, match="different model.*init_from.*check_model=False"):
        load(tmp_path, model, tokenizer=tokenizer)
    assert (
        load(tmp_path, model, tokenizer=tokenizer, check_model=False).report
        == text_explainer.report
    )


def test_a_cast_tensor_model_passes(tmp_path):
    net = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))
    explainer = quick_fit(FastSHAP(net), rows(60))
    explainer.save_pretrained(tmp_path)
    loaded = load(tmp_path, copy.deepcopy(net).bfloat16())
    assert torch.allclose(loaded.attribute(X.bfloat16()), explainer.attribute(X), atol=0.02)


@pytest.mark.parametrize("other", [lambda x: 1.1 * linear(x), lambda x: x, nn.Linear(9, 3)])
def test_other_tensor_models_are_refused(folder, other):
    with pytest.raises(ValueError, match="fitted to a different model"):
        load(folder, other)


def test_a_merged_adapter_passes_and_another_adapter_does_not(tmp_path):
    def adapted(seed):
        base, _ = tiny("bert")
        torch.manual_seed(seed)
        return peft.get_peft_model(
            base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        )

    tokenizer = tiny("bert")[1]
    explainer = quick_fit(FastSHAP(adapted(1), tokenizer=tokenizer), TEXTS * 3, max_queries=200)
    explainer.save_pretrained(tmp_path)
    merged = load(tmp_path, adapted(1).merge_and_unload(), tokenizer=tokenizer)
    assert merged.explain(TEXTS[:1])[0].scores == pytest.approx(
        explainer.explain(TEXTS[:1])[0].scores, abs=1e-3
    )
    with pytest.raises(ValueError, match="different model"):
        load(tmp_path, adapted(2), tokenizer=tokenizer)


def test_models_with_additional_arguments(tmp_path):
    def scaled(x, factor, shift):
        return linear(x) * (factor["by"] if isinstance(factor, dict) else factor) + shift

    shifts = rows(60, 3)
    quick_fit(FastSHAP(scaled), rows(60), additional_forward_args=(2, shifts)).save_pretrained(
        tmp_path
    )
    assert isinstance(load(tmp_path, scaled), FastSHAP)
    explainer = quick_fit(FastSHAP(scaled), rows(60), additional_forward_args=({"by": 2}, shifts))
    explainer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot be compared.*check_model=False"):
        load(tmp_path, scaled)


def test_a_users_class_and_backbone_are_handed_over_never_imported(tmp_path):
    def backbone():
        return nn.Sequential(nn.Linear(5, 20), nn.Unflatten(1, (5, 4)))

    explainer = quick_fit(LocalRegression(linear, ridge=0.5, backbone=backbone()), rows(60))
    explainer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Load it with LocalRegression\.from_pretrained"):
        load(tmp_path, linear, backbone=backbone())
    with pytest.raises(ValueError, match="pass one like it as backbone="):
        LocalRegression.from_pretrained(tmp_path, linear)
    loaded = LocalRegression.from_pretrained(tmp_path, linear, backbone=backbone())
    assert loaded.ridge == 0.5
    assert torch.equal(loaded.attribute(X), explainer.attribute(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(format_version=4), "format version 4, which is newer.*Upgrade"),
        (lambda s: s.update(format="other"), "not written by captum_amortized"),
        (lambda s: s.update(weights="../secret.safetensors"), "damaged"),
        (
            lambda s: s["report"].update(comprehensiveness=1),
            "explainer.json is damaged or was edit",
        ),
    ],
)
def test_edited_settings_are_refused(folder, change, message):
    edit(folder, change)
    with pytest.raises(ValueError, match=message):
        load(folder, linear)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(method="antigravity.fly"), "holds a antigravity.fly"),
        (lambda s: s.pop("blueprint"), "damaged.*blueprint"),
        (lambda s: s["schema"]["bound"].pop("shapes"), "damaged.*shapes"),
    ],
)
def test_forged_settings_with_right_checksums_are_refused(folder, change, message):
    settings, tensors = read_folder(folder)
    del settings["weights"]
    change(settings)
    write_folder(folder, settings, tensors, "")
    with pytest.raises(ValueError, match=message):
        load(folder, linear)
    assert "antigravity" not in sys.modules


def test_settings_may_be_laid_out_anew(folder, table_explainer):
    path = folder / "explainer.json"
    relaid = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    path.write_text(relaid, encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(load(folder, linear).attribute(X), table_explainer.attribute(X))


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_truncated_and_missing_files_are_refused_by_name(folder, pattern):
    [path] = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=path.name):
        load(folder, linear)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        load(folder, linear)


def test_the_wrong_class_and_an_unfitted_explainer(folder):
    with pytest.raises(ValueError, match="holds a FastSHAP"):
        L2X.from_pretrained(folder, linear)
    with pytest.raises(NotFittedError):
        L2X(linear).save_pretrained(folder)


@pytest.mark.parametrize("successful_writes", [0, 1])
def test_a_failed_save_leaves_the_previous_one(
    folder, table_explainer, monkeypatch, successful_writes
):
    writes = iter(range(successful_writes))

    def full_disk(_descriptor):
        if next(writes, None) is None:
            raise OSError(28, "No space left on device")

    before = sorted(folder.iterdir())
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        quick_fit(L2X(linear), rows(60)).save_pretrained(folder)
    assert sorted(folder.iterdir()) == before
    assert torch.equal(load(folder, linear).attribute(X), table_explainer.attribute(X))


def test_saving_again_renews_the_card_unless_it_was_edited(folder):
    (folder / "explainer.json").chmod(0o600)
    quick_fit(L2X(linear), rows(60)).save_pretrained(folder)
    assert (folder / "explainer.json").stat().st_mode & 0o777 == 0o600
    card = (folder / "README.md").read_text()
    assert "L2X" in card
    (folder / "README.md").write_text(edited := card.replace("L2X", "L2X, for our shop"))
    quick_fit(FastSHAP(linear), rows(60)).save_pretrained(folder)
    assert (folder / "README.md").read_text() == edited


def test_saving_again_replaces_only_its_own_files(folder):
    for name in ("README.md", "model.safetensors"):
        (folder / name).write_text("mine")
    quick_fit(L2X(linear), rows(60)).save_pretrained(folder)
    assert isinstance(load(folder, linear), L2X)
    assert len(list(folder.iterdir())) == 4
    assert (
        (folder / "README.md").read_text() == (folder / "model.safetensors").read_text() == "mine"
    )


def test_a_keyword_without_a_default_is_saved(tmp_path):
    class Ridged(FastSHAP):
        def __init__(self, forward_func, *, ridge, **keywords):
            super().__init__(forward_func, **keywords)
            self.ridge = ridge

    quick_fit(Ridged(linear, ridge=0.25), rows(60)).save_pretrained(tmp_path)
    assert Ridged.from_pretrained(tmp_path, linear).ridge == 0.25
