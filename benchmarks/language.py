"""Attribute the answers of language models to the sentences of their contexts."""

import copy
import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import data
from benchmarks import language_peers as peers
from benchmarks.caching import Cache, digest, model_key
from benchmarks.passages import prompts
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_rows
from benchmarks.tables import DEFAULT, difference, mean, table
from benchmarks.timing import beside_p, peak_gb
from captum_amortized import AmortizedAttribution, FastAblation, LanguageModel, Prompt, metrics
from captum_amortized.core.batch import ATTENTION

SMOLLM, FLAN = "SmolLM2-135M", "Flan-T5-base"
MODELS = {SMOLLM: "HuggingFaceTB/SmolLM2-135M-Instruct", FLAN: "google/flan-t5-base"}

_PEERS = {
    "Mean attention": peers.mean_attention,
    "Shared words": peers.shared_words,
    "Leave one out": peers.leave_one_out,
    "LLMAttribution": peers.captum_ablation,
    "Lasso": peers.lasso,
}
_FITTED = {DEFAULT: FastAblation, "Linear map": peers.LinearMap}
# For the rows that are timed, on how many of XQuAD's prompts.
_N_TIMED = {
    "Leave one out": 3,
    "LLMAttribution": 2,
    "Lasso": 2,
    DEFAULT: 12,
}
_NAMES = {
    "Mean attention": "Mean attention",
    "Shared words": "Words shared with the answer",
    "Linear map": "A linear map on heads (AT2)",
    "Leave one out": "Leaving each sentence out",
    "LLMAttribution": "The same with Captum's `LLMAttribution`",
    "Lasso": "32 deletions and a Lasso (ContextCite)",
    "FastAblation": "**FastAblation**",
}
_CHEAP = ("Mean attention", "Shared words", "Linear map")
_COMPARED = (*_CHEAP, "Leave one out", DEFAULT)
_LONGEST_ANSWER, _N_HALVES, _N_REPORTED, _TIMED_TOGETHER = 20, 16, 6, 6
# Each training prompt is answered, read with and without its context, and queried six times.
_N_TRAINING, _MAX_QUERIES, _FIT_SECONDS = 180, 1800, 285
_TOKENS_PER_BATCH = 1024
_ANSWER = "The Broncos won the game in the last minute, after a long season without their coach."


class Setting(NamedTuple):
    """One of ``MODELS``, on the first ``count`` prompts of a data set."""

    title: str
    model: str
    data_set: str
    count: int
    rows: Sequence[str]


SETTINGS = {
    "xquad": Setting("XQuAD", SMOLLM, "xquad", 60, list(_NAMES)),
    "natural-questions": Setting("Natural Questions", SMOLLM, "natural_questions", 30, _COMPARED),
    "hotpotqa": Setting("HotpotQA", SMOLLM, "hotpotqa", 15, (*_CHEAP, DEFAULT)),
    "flan-t5": Setting("XQuAD, Flan-T5", FLAN, "xquad", 30, _COMPARED),
}


class Remembering(LanguageModel):
    """A model that keeps its answers and log-probabilities on disk, so its time means nothing.

    It wraps a shallow copy of ``model``, which shares the weights and has its own ``generate``.
    """

    def __init__(self, model: hf.PreTrainedModel, tokenizer: Any) -> None:
        cached, twin = Cache("language", model_key(model)), copy.copy(model)

        def generate(**options: Any) -> Tensor:
            listed = {k: x.tolist() if isinstance(x, Tensor) else x for k, x in options.items()}
            [ids] = cached.recall([digest(listed)], lambda _: [model.generate(**options).tolist()])
            return torch.tensor(ids)

        twin.generate = generate
        super().__init__(twin, tokenizer, max_new_tokens=_LONGEST_ANSWER)
        call = self._explained.call

        def recall(*arguments: Tensor) -> Tensor:
            keys = [
                digest(ids[(mask > 0) & (ids >= 0)].tolist(), answer[answer >= 0].tolist())
                for ids, mask, answer in zip(*arguments, strict=True)
            ]
            found = cached.recall(keys, lambda new: call(*(x[new] for x in arguments)).tolist())
            width = arguments[2].shape[1]
            return torch.tensor([(x + [0.0] * width)[:width] for x in found])

        self._explained.call = recall


@cache
def load(name: str) -> LanguageModel:
    """Load one of ``MODELS`` in float32, which every processor runs at full speed."""
    is_causal = not hf.AutoConfig.from_pretrained(MODELS[name]).is_encoder_decoder
    auto = hf.AutoModelForCausalLM if is_causal else hf.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(MODELS[name], dtype=torch.float32).requires_grad_(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODELS[name])
    return LanguageModel(model, tokenizer, max_new_tokens=_LONGEST_ANSWER)


@torch.inference_mode()
def predict_plainly(model: LanguageModel, answered: Sequence[Prompt]) -> None:
    """Pass over each prompt and answer once, keeping only the answer's logits. This defines P."""
    batch = model.encode(answered)
    read = [x[kept > 0] for x, kept in zip(batch.input_ids, batch.attention_mask, strict=True)]
    written = [x[x >= 0] for x in batch.answer_ids]
    costs = torch.tensor([len(x) + len(y) for x, y in zip(read, written, strict=True)])
    order = costs.argsort(descending=True, stable=True).tolist()
    while order:
        size = max(_TOKENS_PER_BATCH // int(costs[order[0]]), 1)
        rows, order = order[:size], order[size:]
        answers = pad_sequence([written[i] for i in rows], batch_first=True)
        if model.model.config.is_encoder_decoder:
            ids, options = pad_sequence([read[i] for i in rows], True, -1), {"labels": answers}
        else:
            joined = [torch.cat([read[i], written[i]]) for i in rows]
            ids, options = (
                pad_sequence(joined, True, -1, "left"),
                {"logits_to_keep": answers.shape[1]},
            )
        model.model(ids.clamp(min=0), attention_mask=(ids >= 0).long(), use_cache=False, **options)


def _folder(name: str, method: str) -> Path:
    return data.CACHE / f"language-{name}-{method}"


def fit(name: str, method: str) -> dict[str, int]:
    """Fit on XQuAD's training prompts, save the explainer, and return the cost.

    The linear map reads attention alone, and has all the time that its queries take.
    """
    model, limit = load(name), {"max_seconds": _FIT_SECONDS}
    if method != DEFAULT:
        model, limit = copy.copy(model), {"max_queries": _MAX_QUERIES}
        model._explained = copy.copy(model._explained)
        model._explained.info = replace(model._explained.info, hidden_layers=(ATTENTION,))
    explainer = _FITTED[method](model).fit(
        prompts("xquad", "train", _N_TRAINING),
        validation=prompts("xquad", "validation", _N_REPORTED),
        show_progress=False,
        **limit,
    )
    seconds = explainer.report.seconds
    explainer.save_pretrained(_folder(name, method))
    report = explainer.report
    return {"seconds": round(seconds), "queries": report.queries, "prompts": report.n_trained}


def _last_fit(name: str, method: str, **options: Any) -> AmortizedAttribution:
    if not _folder(name, method).exists():
        fit(name, method)
    return _FITTED[method].from_pretrained(_folder(name, method), load(name), **options)


def _scorer(name: str, row: str) -> Callable[[LanguageModel, Sequence[Prompt]], peers.Scores]:
    if row in _PEERS:
        return _PEERS[row]
    explain = _last_fit(name, row).explain
    return lambda _, part: [torch.tensor(x.scores) for x in explain(part)]


def quality(model: LanguageModel, answered: list[Prompt], scores: peers.Scores) -> dict[str, Any]:
    """Return each prompt's LDS and its top sentence's drop, and the prompts' mean size."""
    batch = model.encode(answered)
    by_feature = torch.nn.functional.pad(pad_sequence(scores, batch_first=True), (1, 0))
    lds = metrics.lds(
        model,
        batch.input_ids,
        by_feature.gather(1, batch.feature_mask),
        n_samples=_N_HALVES,
        baselines=batch.baselines,
        feature_mask=batch.feature_mask,
        additional_forward_args=batch.additional_forward_args,
    )
    pairs = zip(answered, scores, strict=True)
    drops = (peers.Deletions(model, prompt).drops([int(x.argmax())]) for prompt, x in pairs)
    n_tokens = int(batch.attention_mask.sum() + (batch.answer_ids >= 0).sum())
    return {
        "lds": [round(float(x), 3) for x in lds],
        "drop": [round(float(x), 2) for x in drops],
        "sentences": round(sum(map(len, scores)) / len(scores), 1),
        "tokens": round(n_tokens / len(scores)),
    }


def measure(setting: Setting, run: Run) -> dict[str, Any]:
    """Return a row's quality, and on XQuAD its time."""
    plain, score, row = load(setting.model), _scorer(setting.model, run.row), {}
    remembering = Remembering(plain.model, plain.tokenizer)
    answered = remembering.answer(prompts(setting.data_set, run.split, setting.count))
    if setting.data_set == "xquad" and (count := _N_TIMED.get(run.row)):
        predict_plainly(plain, [Prompt("A first call is slow.", "Why?", "Loading.")])
        timed = answered[:count]
        parts = [timed[i : i + _TIMED_TOGETHER] for i in range(0, len(timed), _TIMED_TOGETHER)]
        _, times = beside_p(partial(score, plain), partial(predict_plainly, plain), parts)
        row = times | {"timed": len(timed)}
    if run.row == "LLMAttribution":  # Its scores are those of leaving each sentence out.
        return row
    return row | quality(remembering, answered, score(remembering, answered))


def measure_memory(run: Run) -> dict[str, float]:
    """Return how far a context of this many tokens raises the peak memory, on Linux."""
    tokenizer, explainer = load(SMOLLM).tokenizer, _last_fit(SMOLLM, DEFAULT, check_model=False)
    text = " ".join(dict.fromkeys(x.context[0] for x in prompts("xquad", "test", 200)))
    context = tokenizer.decode(tokenizer(text)["input_ids"][: int(run.row)])
    explainer.explain([Prompt("Denver won.", "Who won?", _ANSWER)])
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak, which loading set.
    before = peak_gb()
    [explanation] = explainer.explain([Prompt(context, "Who won?", _ANSWER)])
    return {"gb": round(peak_gb() - before, 2), "sentences": len(explanation.features)}


BENCHMARKS = {
    "language/fit": Benchmark(
        [f"{name}, {x}" for name in MODELS for x in _FITTED],
        lambda run: fit(*run.row.split(", ")),
        threads=2,
    ),
    **{
        f"language/{name}": Benchmark(x.rows, partial(measure, x), splits=BOTH_SPLITS)
        for name, x in SETTINGS.items()
    },
    "language/memory": Benchmark(["500", "5000"], measure_memory),
}


def _xquad_table() -> str:
    def time(row: dict) -> str:
        return f"{row['time_in_p']:.{1 + (row['time_in_p'] < 2)}f}" if "time_in_p" in row else ""

    def drop(row: dict) -> str:
        if "drop" not in row:
            return ""
        own, best = np.mean(row["drop"]), np.mean(rows["Leave one out"]["drop"])
        return f"{own:.1f} ({own / best:.0%})"

    rows = read_rows("language/xquad")
    columns = {
        "Time (P)": time,
        "LDS": mean("lds"),
        "Difference from FastAblation": difference("lds", rows[DEFAULT]),
        "Top sentence's drop": drop,
    }
    return table("Method", {title: rows[name] for name, title in _NAMES.items()}, columns)


def _elsewhere_table() -> str:
    """Build the table of the other settings, which has a column for each."""

    def column(name: str) -> dict[str, object]:
        rows = read_rows(f"language/{name}")
        ours = rows[DEFAULT]
        return {
            "Prompts": len(ours["lds"]),
            "Sentences; tokens": f"{ours['sentences']:.0f}; {ours['tokens']:,}",
        } | {
            _NAMES[x]: f"{np.mean(y['lds']):.2f} ({np.mean(y['drop']):.1f})"
            for x, y in rows.items()
        }

    columns = {x.title: column(name) for name, x in SETTINGS.items() if name != "xquad"}
    lines = ["Prompts", "Sentences; tokens", *map(_NAMES.get, _COMPARED)]
    cells = {title: lambda line, x=x: x.get(line, "") for title, x in columns.items()}
    return table("LDS (top sentence's drop)", {line: line for line in lines}, cells)


def _fit_table() -> str:
    rows = {SMOLLM: read_rows("language/fit")[f"{SMOLLM}, {DEFAULT}"]}
    counts = {"Training prompts": "{prompts}", "Queries": "{queries:,}"}
    return table("Fit", rows, counts, {"Seconds on two cores": "{seconds}"})


def _memory_table() -> str:
    rows = {f"{int(length):,}": row for length, row in read_rows("language/memory").items()}
    columns = {"Sentences": "{sentences}", "Added peak memory (GB)": "{gb:.2f}"}
    return table("Tokens of context", rows, columns)


TABLES = {
    "language_xquad": _xquad_table,
    "language_elsewhere": _elsewhere_table,
    "language_fit": _fit_table,
    "language_memory": _memory_table,
}
