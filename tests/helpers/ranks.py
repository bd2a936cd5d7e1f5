"""What each process does in ``test_distributed.py``. Each writes its findings to a file."""

import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from captum.attr import FeatureAblation

from captum_amortized import (
    MEED,
    RNP,
    CXPlain,
    Distilled,
    FastAblation,
    FastSHAP,
    HardKuma,
    TextClassifier,
)
from captum_amortized import testing as problems
from captum_amortized.training import fitting, plan
from tests.helpers import Counting, labelled_texts, linear, quick_fit, rows

ALTERNATING = {"epochs": 25, "max_queries": 5000}


def table():
    return problems.planted_table(401, seed=0)[0]


def weights(explainer):
    return {name: x.tolist() for name, x in explainer.networks.state_dict().items()}


def refusal(call):
    try:
        call()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)


def record_split(split, found, *arguments):
    parts = split(*arguments)
    found["split"] = [part.features.inputs[0][:, 0].tolist() for part in parts]
    return parts


def main(folder, rank):
    found = {}

    def fit(name, explainer, inputs, **options):
        quick_fit(explainer, inputs, distributed=True, **options)
        found[name] = {"weights": weights(explainer), "report": explainer.report.to_dict()}
        return explainer

    # Adversarial phases in turn, on 201 and 200 rows.
    meed = fit("alternating", MEED(problems.SwitchedColumns(), k=1), table(), **ALTERNATING)
    meed.save_pretrained(folder / f"saved-by-{rank}")

    model = Counting(linear)
    own = rows(300 if rank else 40, seed=rank)
    shapley = fit("own shards", FastSHAP(model), own, epochs=40, max_queries=6000, seed=rank)
    found["queries"] = model.examples
    found["shapley"] = shapley.attribute(rows(8, seed=5), target=1).tolist()

    fit("running means", HardKuma(linear), rows(101))
    fit("teacher", Distilled(linear, teacher=FeatureAblation), rows(101), validation=rows(21))
    ids = torch.randint(1, 5, (60, 6)) + 4 * rank
    fit("ids", FastSHAP(lambda x: linear(x[:, :5].float())), ids, baselines=0)
    with mock.patch.object(fitting, "_split", partial(record_split, fitting._split, found)):
        fit("duplicates", FastSHAP(linear), rows(40).repeat(5, 1), epochs=1, max_queries=2000)
    texts, labels = labelled_texts(121)
    fit("no model", RNP(None), texts, labels=labels, max_queries=None)
    classifier = TextClassifier(*problems.cue_classifier())
    words = fit("texts", FastAblation(classifier), texts, max_queries=1500)

    targets = [i % 2 for i in range(21)]
    shared = words.iter_explain(iter(texts[:21]), targets, distributed=True, chunk_size=5)
    found["together"] = [x.to_dict() for x in shared]
    found["alone"] = [x.to_dict() for x in words.explain(texts[:21], targets)]
    before = model.examples
    found["n_explained"] = len(shapley.explain(rows(7), distributed=True))
    found["n_predicted"] = model.examples - before

    found["refusals"] = [
        refusal(lambda: words.explain(texts[rank : rank + 5], distributed=True)),
        refusal(
            lambda: list(words.iter_explain(texts[: 4 + 4 * rank], distributed=True, chunk_size=2))
        ),
        refusal(lambda: RNP(None).fit(texts[rank:], labels=labels[rank:], distributed=True)),
        refusal(lambda: FastSHAP(linear).fit(rows(50), max_queries=150, distributed=True)),
        refusal(
            lambda: shapley.explain(
                rows(100).index_fill(0, torch.tensor(1), rank), distributed=True
            )
        ),
        refusal(lambda: shapley.explain(rows(4), target=rank, distributed=True)),
        refusal(lambda: FastSHAP(linear).fit(rows(50), baselines=float(rank), distributed=True)),
        refusal(lambda: FastSHAP(linear).fit(rows(5), distributed=True)),
        refusal(lambda: words.explain(["a film", "a plot" if rank else None], distributed=True)),
    ]
    with mock.patch.object(plan, "TOKEN_BUDGET", 468):
        wide = CXPlain(lambda x: linear(x[:, :5]))
        fit("costly teacher", wide, rows(60, 300), max_queries=None, epochs=1)
    (folder / f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
