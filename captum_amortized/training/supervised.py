"""A fit without a model: the labels stand in for its outputs, and the result judges itself."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from captum_amortized.models.lexicon import Lexicon
from captum_amortized.models.oracle import Oracle
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.networks.blueprint import draw_blueprint
from captum_amortized.schemas.interface import Corpus
from captum_amortized.state import Fingerprint, FittedState
from captum_amortized.training.cache import QueryCache, Reading
from captum_amortized.training.examples import Examples, shuffled_share
from captum_amortized.training.loop import Schedule
from captum_amortized.training.material import Material, Method, build_networks
from captum_amortized.training.measuring import measure, unmeasured, with_total_counts
from captum_amortized.training.rescue import Rescue
from captum_amortized.training.stages import train_stages

_MOST_HELD_OUT, _TEXTS_AT_ONCE = 500, 2048
# As logits, labels of this size leave the other classes no probability to speak of.
_CERTAINTY = 30.0


def outputs_for(labels: Tensor, kind: str | None, names: Sequence[str] | None) -> OutputSpace:
    """Classes for whole numbers, labels for rows of 0 and 1, and otherwise regression."""
    flat = labels.reshape(len(labels), -1).float()
    if kind is None and (flat != flat.round()).any():
        kind = "regression"
    if kind not in ("regression", "multilabel"):
        kind = "multilabel" if flat.shape[1] > 1 else "logits"
    if (flat == flat[0]).all():
        raise ValueError(f"Every label is {labels[0].tolist()}, so there is nothing to learn.")
    width = flat.shape[1] if kind != "logits" else max(int(flat.max()) + 1, len(names or ()), 2)
    if kind == "logits" and width > max(len(labels), len(names or ())):
        raise ValueError(
            f"labels go up to {width - 1:,}, which is more classes than inputs. Number them from "
            "0, or pass output='regression'."
        )
    if names is not None and len(names) != width:
        raise ValueError(f"label_names has {len(names)} names, and the labels need {width}.")
    outputs = OutputSpace(kind, (width,), None if names is None else tuple(names))
    return OutputSpace.infer(flat, kind, outputs.names) if outputs.is_regression else outputs


def labelled_by(teacher: Oracle, material: Material) -> Material:
    """The material, with a classifier's decisions as its labels."""

    def decisions(corpus: Corpus) -> Tensor:
        parts = map(corpus.load, torch.arange(corpus.size).split(_TEXTS_AT_ONCE))
        return teacher.outputs.decisions(torch.cat([teacher.predict(x.features) for x in parts]))

    held = None if material.validation is None else decisions(material.validation)
    return replace(material, labels=decisions(material.corpus), validation_labels=held)


def fit(
    method: Method, material: Material, schedule: Schedule, outputs: OutputSpace, lexicon: Lexicon
) -> None:
    """Give ``method`` a state that was trained on all the labelled inputs, with its report."""
    started, corpus, schema = time.perf_counter(), material.corpus, material.schema
    for labels in (material.labels, material.validation_labels):
        if labels is not None:
            outputs.from_labels(labels)
    team = schedule.team
    rows, n_inputs = shuffled_share(corpus, team)
    if n_inputs != corpus.size:
        raise ValueError(
            "Without a model the vocabulary comes from the texts, so with distributed=True every "
            "process must be given all of them."
        )
    with team.sharing_errors():
        pool = Examples.load(corpus, rows, material.labels)
        pool.check_enough(team)
    n_held_out = max(min(len(pool) // 10, _MOST_HELD_OUT // team.size), 1)
    stopping, pool = pool.split(n_held_out)
    if (given := material.validation) is None:
        reported, pool = pool.split(n_held_out)
    else:
        rows = torch.arange(given.size) if team.size == 1 else shuffled_share(given, team)[0]
        with team.sharing_errors():
            reported = Examples.load(given, rows, material.validation_labels)

    oracle = Oracle(material.model, outputs)
    blueprint = draw_blueprint(oracle, method.backbone, pool.features)
    state = FittedState(schema, oracle, blueprint, None, lexicon=lexicon)
    build_networks(method, state, material.start, pool.features, team)
    rescue, caches = Rescue(team), (_cache(pool, oracle), _cache(stopping, oracle))
    with rescue.holding_back():
        train_stages(method, state, *caches, schedule, rescue.note_progress)
    state.fingerprint = Fingerprint.take(schema, oracle, pool.features)
    report = replace(
        rescue.report(partial(measure, method, state, reported, team), unmeasured(method, oracle)),
        seconds=time.perf_counter() - started,
        n_inputs=n_inputs,
        n_trained=len(pool),
        n_truncated=sum(int(part.truncated.sum()) for part in (pool, stopping, reported)),
    )
    rescue.conclude(state, with_total_counts(report, team))


def _cache(examples: Examples, oracle: Oracle) -> QueryCache:
    assert examples.labels is not None
    wanted = oracle.outputs.from_labels(examples.labels)
    reading = Reading(wanted if oracle.outputs.is_regression else _CERTAINTY * wanted, [])
    return QueryCache(examples.features, reading, examples.labels, oracle, ())
