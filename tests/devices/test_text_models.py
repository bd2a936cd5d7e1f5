"""The text models that are not stock classifiers, with the model on a second device."""

import pytest
import torch

from captum_amortized import (
    FastAblation,
    QuestionAnswerer,
    TextSimilarity,
    TokenClassifier,
    ZeroShotClassifier,
)
from captum_amortized.models.similarity import SimilarityModel
from tests.devices.problems import flat_scores
from tests.helpers import quick_fit, text_models

TEXTS, PAIRS = text_models.texts(20), text_models.pairs(20)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: TokenClassifier(*text_models.tagger()), TEXTS),
        (lambda: QuestionAnswerer(*text_models.answerer()), PAIRS),
        (lambda: ZeroShotClassifier(*text_models.nli(), labels=["art", "sport"]), TEXTS),
        (lambda: TextSimilarity(text_models.sentence_encoder(), fixed=0), PAIRS),
    ],
)
def test_the_scores_are_those_on_the_cpu(make, inputs, device, tmp_path, monkeypatch):
    # That check calls the library's encode, whose inference mode the pretend device lacks.
    monkeypatch.setattr(SimilarityModel, "check", lambda *_: ())
    explainer = quick_fit(FastAblation(make().to(device)), inputs, epochs=1, max_queries=100)
    explainer.save_pretrained(tmp_path)
    loaded = FastAblation.from_pretrained(tmp_path, make())
    found, expected = (flat_scores(x.explain(inputs[:4])) for x in (explainer, loaded))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
