import base64
import copy
import io
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from captum.attr import FeatureAblation
from PIL import Image
from torch import nn

from captum_amortized import (
    AmortizedAttribution,
    Explanation,
    FastAblation,
    ImageClassifier,
    compare,
)
from tests.helpers import EXPORTED, count_examples, quick_fit, rows
from tests.helpers.images import (
    CONFIGS,
    LABELS,
    PATCH,
    PROCESSOR,
    Steps,
    convolutions,
    pixels_of,
    planted,
    trained,
    untrained,
)
from tests.helpers.inside import read


@cache
def fitted(family):
    classifier = ImageClassifier(trained(family), PROCESSOR, patch_size=PATCH)
    return quick_fit(FastAblation(classifier, k=1), planted(200)[0], max_queries=2500, epochs=30)


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_the_planted_patch_is_found_in_one_prediction(family):
    explainer, (pictures, colours, places) = copy.deepcopy(fitted(family)), planted(40, seed=1)
    explainer.explain(pictures[:1])  # A copy checks once that its model is unchanged.
    sizes = count_examples(explainer.forward_func.model)
    found = explainer.explain(pictures)
    assert sum(sizes) == 40
    assert explainer.backbone == "hidden"
    assert [x.label for x in found] == [LABELS[x] for x in colours.tolist()]
    names = [f"row {x // 4}, column {x % 4}" for x in places.tolist()]
    right = sum(x.top(1)[0][0] == name for x, name in zip(found, names, strict=True))
    assert right >= 36  # Chance would give two or three.


def test_every_form_of_a_picture_gives_the_same_scores(tmp_path):
    explainer, [picture] = fitted("vit"), planted(1, seed=2)[0]
    picture.save(tmp_path / "plain.png")
    exif = Image.Exif()
    exif[0x0112] = 3  # The camera was upside down.
    picture.rotate(180).save(tmp_path / "turned.png", exif=exif)
    forms = [
        picture,
        [picture.convert("RGBA")],
        iter([(picture, 0)]),
        [{"label": 0, "image": picture}],
        [tmp_path / "plain.png"],
        str(tmp_path / "turned.png"),
        np.array(picture)[None],
        torch.tensor(np.array(picture)).permute(2, 0, 1)[None],
        pixels_of([picture]),
    ]
    expected = explainer.attribute(pixels_of([picture]))[0, 0, ::PATCH, ::PATCH].flatten().tolist()
    for form in forms:
        [found] = explainer.explain(form)
        assert found.scores == pytest.approx(expected, abs=1e-5)


def test_the_evidence_averages_to_the_predicted_logit():
    """A ResNet's head is linear in the mean of its last map."""
    model, x = trained("resnet"), pixels_of(planted(4, seed=5)[0])
    _, states = read(ImageClassifier(model, PROCESSOR, patch_size=PATCH), x)
    logits = model(x).logits
    unbiased = logits - model.classifier[1].bias
    expected = unbiased[range(4), logits.argmax(dim=1)] - unbiased.mean(dim=1)
    torch.testing.assert_close(states[..., -1].float().sinh().mean(1), expected, rtol=0.01, atol=0)


def test_a_picture_of_16_bits_is_scaled():
    grey, classifier = np.array(planted(1)[0][0].convert("L")), fitted("vit").forward_func
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    assert torch.equal(classifier.encode(deep), classifier.encode(Image.fromarray(grey)))


def test_the_overlay_shows_the_picture_and_marks_the_patch():
    [picture], _, [place] = planted(1, seed=3)
    [found] = fitted("vit").explain(picture)
    sources = [x.split('"')[0] for x in found.to_html().split("base64,")[1:]]
    shown, overlay = (Image.open(io.BytesIO(base64.b64decode(sources[i]))) for i in (0, -1))
    difference = np.array(shown.resize(picture.size), dtype=float) - np.array(picture)
    assert np.abs(difference).mean() < 20
    assert np.array(overlay.resize((4, 4), Image.NEAREST))[..., 3].argmax() == place
    assert Explanation.from_dict(found.to_dict()) == found


@pytest.mark.parametrize("family", CONFIGS)
def test_a_pipeline_is_taken_as_it_is(family, tmp_path):
    pipeline = hf.pipeline("image-classification", untrained(family), image_processor=PROCESSOR)
    pictures = planted(30)[0]
    explainer = quick_fit(FastAblation(pipeline), pictures, epochs=1, max_queries=200)
    explainer.save_pretrained(tmp_path)
    loaded = AmortizedAttribution.from_pretrained(tmp_path, pipeline.model, tokenizer=PROCESSOR)
    [found], [theirs, _] = explainer.explain(pictures[0]), pipeline(pictures[0])
    assert (found.label, found.probability) == (theirs["label"], pytest.approx(theirs["score"]))
    assert loaded.explain(pictures[0]) == [found]


@pytest.mark.parametrize("method", EXPORTED)
def test_every_method_reads_an_image_model(method):
    explainer = method(trained("vit"), tokenizer=PROCESSOR)
    [found] = quick_fit(explainer, planted(30)[0], epochs=1).explain(planted(1)[0])
    assert len(found.scores) == 16
    assert len(set(found.scores)) > 1


def test_captums_methods_call_the_classifier():
    explainer, (pictures, colours, places) = fitted("resnet"), planted(6, seed=4)
    classifier = explainer.forward_func
    x = classifier.encode(pictures)
    scores = FeatureAblation(classifier).attribute(
        x, target=colours, feature_mask=classifier.feature_mask(x)
    )
    assert torch.equal(scores[:, 0, ::PATCH, ::PATCH].flatten(1).argmax(dim=1), places)
    found = compare(classifier, pictures, [explainer, FeatureAblation], show_progress=False)
    assert (found.to_frame()["comprehensiveness"] > 0.3).all()


def test_pictures_need_a_processor():
    with pytest.raises(ValueError, match="needs its image processor"):
        FastAblation(untrained("vit")).fit(planted(30)[0])


def perceptron():
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("build", "layers", "shape"),
    [(convolutions, ["1", "2"], (1, 8, 8)), (Steps, "rnn", (6, 3)), (perceptron, ["1"], (5,))],
)
def test_any_modules_layers_can_be_the_backbone(build, layers, shape, tmp_path):
    model, x, sizes = build(), rows(40, *shape), []
    explainer = quick_fit(FastAblation(model, backbone=layers), x)
    assert not any(part._forward_hooks for part in model.modules())
    explainer.save_pretrained(tmp_path)
    loaded = AmortizedAttribution.from_pretrained(tmp_path, model)
    scores = explainer.attribute(x)
    torch.testing.assert_close(explainer.attribute(x[:3]), scores[:3], atol=1e-3, rtol=0)
    model.register_forward_hook(lambda _module, _inputs, result: sizes.append(len(result)))
    assert torch.equal(loaded.attribute(x), scores)
    assert sum(sizes) == len(x)


def test_an_unknown_layer_is_refused_with_those_like_it():
    with pytest.raises(ValueError, match=r"no layer 'rn'.*\['rnn'\]"):
        FastAblation(Steps(), backbone=["rn"])


@pytest.mark.parametrize("container", [list, iter])
def test_an_unreadable_picture_is_named_by_its_row_in_the_whole_stream(container, tmp_path):
    pictures = [*planted(6, seed=1)[0], tmp_path / "absent.png"]
    with pytest.raises(FileNotFoundError, match="See row 6 "):
        list(fitted("vit").iter_explain(container(pictures), chunk_size=4))
