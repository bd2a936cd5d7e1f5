"""A fresh model of each kind that can be pickled, with inputs for it."""

import pandas
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from captum_amortized import ImageClassifier, TextClassifier
from captum_amortized import testing as problems
from tests.helpers import images, labelled_texts, rows
from tests.helpers.families import tiny

N_INPUTS = 40


def tensor():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)), rows(N_INPUTS)


def table():
    frame = pandas.DataFrame(rows(N_INPUTS).numpy(), columns=list("abcde"))
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(frame, frame["a"] > 0), frame


def text():
    model, tokenizer = tiny("bert")
    return TextClassifier(model.eval(), tokenizer), problems.planted_texts(N_INPUTS, seed=0)[0]


def text_pipeline():
    texts, labels = labelled_texts(N_INPUTS)
    return make_pipeline(CountVectorizer(), LogisticRegression()).fit(texts, labels), texts


def image():
    torch.manual_seed(0)
    model = ImageClassifier(images.untrained("vit"), images.PROCESSOR, patch_size=16)
    return model, images.planted(N_INPUTS)[0]


TORCH_MODELS = [tensor, text, image]
MODELS = [*TORCH_MODELS, table, text_pipeline]


def scores_of(explainer, inputs, **options):
    """Return all the inputs' scores as one list."""
    return [score for found in explainer.explain(inputs, **options) for score in found.scores]
