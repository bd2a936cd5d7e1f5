"""Explaining is refused once the model is no longer the one that the explainer was fitted to."""

import copy
import pickle

import lightgbm
import pytest
import torch
from sklearn.linear_model import SGDClassifier

from captum_amortized import FastAblation, FastSHAP
from tests.helpers import WEIGHTS, Counting, plain_models, quick_fit, rows
from tests.helpers.plain_models import MODELS, TORCH_MODELS

pytestmark = pytest.mark.filterwarnings("error::captum_amortized.FaithfulnessWarning")


def refuses_the_change():
    return pytest.raises(ValueError, match="model has changed.*init_from")


def step(model, **options):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.3, **options).step()


def fused_step(model):
    step(model, fused=True)


def through_data(model):
    for weight in model.parameters():
        weight.data -= 0.3


def new_head(model):
    model[2] = torch.nn.Linear(8, 3)


def one_weight(model):
    with torch.no_grad():
        model[2].weight[0, 0] += 5


@pytest.mark.parametrize("make", TORCH_MODELS)
def test_a_model_that_is_trained_further_is_refused_until_the_explainer_is_fitted_again(make):
    model, inputs = make()
    explainer = quick_fit(FastAblation(model), inputs, epochs=1)
    explainer.explain(inputs[:2])
    step(model)
    for _ in range(2):
        with refuses_the_change():
            explainer.explain(inputs[:2])
    quick_fit(explainer, inputs, epochs=1, init_from=explainer).explain(inputs[:2])


@pytest.mark.parametrize("change", [step, fused_step, through_data, new_head, one_weight])
def test_every_way_of_changing_weights_is_noticed_after_loading(change, tmp_path):
    model, x = plain_models.tensor()
    quick_fit(FastSHAP(model), x, epochs=1).save_pretrained(tmp_path)
    explainer = FastSHAP.from_pretrained(tmp_path, model)
    change(model)
    with refuses_the_change():
        explainer.attribute(x)
    with refuses_the_change():
        pickle.loads(pickle.dumps(explainer)).attribute(x)
    FastSHAP.from_pretrained(tmp_path, model, check_model=False).attribute(x)


def test_a_tensor_in_a_closure_is_watched():
    weights = WEIGHTS.clone()
    explainer = quick_fit(FastSHAP(lambda x: x @ weights), rows(40), epochs=1)
    weights.neg_()
    with refuses_the_change():
        explainer.attribute(rows(2))


def test_a_pipeline_that_is_fitted_again_is_refused_only_if_its_outputs_change():
    model, frame = plain_models.table()
    explainer = quick_fit(FastSHAP(model), frame, epochs=1)
    model.fit(frame, frame["a"] > 0)
    explainer.explain(frame[:2])
    model.fit(frame, frame["b"] > 0)
    with refuses_the_change():
        explainer.explain(frame[:2])


def test_remembered_answers_do_not_hide_that_a_text_pipeline_was_fitted_again(tmp_path):
    model, texts = plain_models.text_pipeline()
    explainer = quick_fit(FastSHAP(model), texts, epochs=1)
    model.fit(texts, 1 - model.predict(texts))
    with refuses_the_change():
        explainer.explain(texts[:1])
    explainer.save_pretrained(tmp_path)
    unchecked = FastSHAP.from_pretrained(tmp_path, explainer.forward_func, check_model=False)
    [found] = unchecked.explain(texts[:1])
    assert found.probabilities == pytest.approx(model.predict_proba(texts[:1])[0], abs=1e-4)


def test_partial_fit_is_noticed():
    x = rows(40).numpy()
    model = SGDClassifier(random_state=0).fit(x, x[:, 0] > 0)
    explainer = quick_fit(FastSHAP(model), x, epochs=1)
    model.partial_fit(x, x[:, 0] < 0)
    with refuses_the_change():
        explainer.explain(x[:2])


@pytest.mark.parametrize("make", MODELS)
def test_a_copy_or_a_cast_is_no_change(make):
    model, inputs = make()
    explainer = quick_fit(FastAblation(model), inputs, epochs=1)
    for copied in (copy.deepcopy(explainer), pickle.loads(pickle.dumps(explainer))):
        assert len(copied.explain(inputs[:2])) == 2
    for dtype in (torch.float64, torch.bfloat16) if make in TORCH_MODELS else ():
        model.to(dtype)
        explainer.explain(inputs[:2].to(dtype) if torch.is_tensor(inputs) else inputs[:2])


def test_the_check_costs_queries_only_in_the_first_call_after_a_change(tmp_path):
    net, x = plain_models.tensor()
    model = Counting(net)

    def cost(explainer):
        before = model.examples
        explainer.explain(x[:3])
        return model.examples - before

    fitted = quick_fit(FastSHAP(model), x, epochs=1)
    fitted.save_pretrained(tmp_path)
    loaded = FastSHAP.from_pretrained(tmp_path, model)
    assert [cost(fitted), cost(loaded)] == [3, 3]
    net.load_state_dict(net.state_dict())
    assert [cost(loaded), cost(loaded)] == [3 + 8, 3]


def test_a_model_made_in_inference_mode_is_explained():
    with torch.inference_mode():
        model, x = plain_models.tensor()
    assert quick_fit(FastSHAP(model), x.clone(), epochs=1).attribute(x).shape == x.shape


def test_more_rounds_of_a_native_booster_are_noticed():
    x = rows(80).numpy()
    settings = {"objective": "binary", "verbose": -1, "num_threads": 1}
    data = lightgbm.Dataset(x, x[:, 0] > 0)
    booster = lightgbm.train(settings, data, 1, keep_training_booster=True)
    explainer = quick_fit(FastAblation(booster), x, epochs=1)
    explainer.explain(x[:2])
    for _ in range(20):
        booster.update()
    with refuses_the_change():
        explainer.explain(x[:2])
