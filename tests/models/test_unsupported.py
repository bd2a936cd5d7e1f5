"""A model of sounds is refused at once, with no advice that cannot work."""

import pytest
import transformers as hf

from captum_amortized import FastAblation
from tests.helpers import quick_fit, rows
from tests.helpers.language_models import tiny_tokenizer


def sound_classifier():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolutions = {"conv_dim": [4], "conv_kernel": [10], "conv_stride": [5]}
    config = hf.Wav2Vec2Config(intermediate_size=16, **sizes, **convolutions)
    return hf.Wav2Vec2ForSequenceClassification(config).eval()


def classifying_pipeline():
    extractor = hf.Wav2Vec2FeatureExtractor()
    return hf.pipeline(
        "audio-classification", sound_classifier(), feature_extractor=extractor, device="cpu"
    )


def transcribing_pipeline():
    return hf.pipeline(
        "automatic-speech-recognition",
        hf.Wav2Vec2ForCTC(sound_classifier().config).eval(),
        feature_extractor=hf.Wav2Vec2FeatureExtractor(),
        tokenizer=tiny_tokenizer(),
        device="cpu",
    )


@pytest.mark.parametrize("pipeline", [classifying_pipeline, transcribing_pipeline])
def test_a_pipeline_of_sounds_is_refused_without_advice_for_texts(pipeline):
    model, inputs = pipeline(), list(rows(8, 400).numpy())
    with pytest.raises((TypeError, ValueError), match="not supported") as caught:
        quick_fit(FastAblation(model), inputs)
    for advice in "tokenizer", "AutoModelFor", "function of strings", "TextClassifier":
        assert advice not in str(caught.value)


def test_the_advice_to_pass_a_function_of_the_tensor_works():
    model, sounds = sound_classifier(), rows(8, 40)
    with pytest.raises((TypeError, ValueError), match="function from that tensor"):
        quick_fit(FastAblation(classifying_pipeline()), sounds)
    explainer = FastAblation(lambda x: model(input_values=x).logits)
    [found] = quick_fit(explainer, sounds, epochs=1, max_queries=100).explain(sounds[:1])
    expected = model(sounds[:1]).logits.softmax(dim=1)[0].tolist()
    assert found.probabilities == pytest.approx(expected, abs=1e-5)
