"""Measure FastAblation and its peers on a language model's answers. Each row runs alone."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from benchmarks import data
from benchmarks.language import peers
from benchmarks.language.prompts import DATA_SETS, prompts
from benchmarks.language.recall import Recall
from benchmarks.measuring import record
from captum_amortized import AmortizedAttribution, FastAblation, LanguageModel, Prompt
from captum_amortized.core.runner import batch_budget, cut_batches
from captum_amortized.metrics.datamodeling import Halves

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "flan_t5": "google/flan-t5-base"}
#: For each row, on how many of XQuAD's prompts it is timed. Those with 0 are not.
ROWS = {
    "Mean attention": 0,
    "Shared words": 0,
    "Leave one out": 3,
    "LLMAttribution": 2,
    "Lasso": 2,
    "Linear map": 0,
    "FastAblation": 12,
    "FastAblation, refine=4": 6,
}

_PEERS = {
    "Mean attention": peers.mean_attention,
    "Shared words": peers.shared_words,
    "Leave one out": peers.leave_one_out,
    "LLMAttribution": peers.captum_ablation,
    "Lasso": peers.lasso,
}
_LONGEST_ANSWER, _N_HALVES, _N_REPORTED, _TIMED_TOGETHER = 20, 16, 6, 6
# Each training prompt is answered, read with and without its context, and queried six times.
_N_TRAINING, _MAX_QUERIES = 180, 1800


def load(name: str) -> LanguageModel:
    """Load one of ``MODELS`` in float32, which every processor runs at full speed."""
    is_causal = not hf.AutoConfig.from_pretrained(MODELS[name]).is_encoder_decoder
    auto = hf.AutoModelForCausalLM if is_causal else hf.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(MODELS[name], dtype=torch.float32).requires_grad_(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(MODELS[name])
    return LanguageModel(model, tokenizer, max_new_tokens=_LONGEST_ANSWER)


def saved_folder(name: str, method: type) -> Path:
    """Return where the explainer of one of ``MODELS`` is saved."""
    return data.CACHE / f"language-{name}-{method.__name__}"


@torch.inference_mode()
def predict_plainly(model: LanguageModel, answered: Sequence[Prompt]) -> None:
    """Pass over each prompt and answer once, keeping only the answer's logits. This defines P."""
    batch = model.encode(answered)
    read = [x[kept > 0] for x, kept in zip(batch.input_ids, batch.attention_mask, strict=True)]
    written = [x[x >= 0] for x in batch.answer_ids]
    costs = torch.tensor([len(x) + len(y) for x, y in zip(read, written, strict=True)])
    for rows in cut_batches(costs, batch_budget(torch.device("cpu"))):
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


class Benchmark:
    """A model with its fitted explainers, on some prompts of one data set."""

    def __init__(self, name: str, data_set: str, split: str, count: int) -> None:
        self.name, self.model = name, load(name)
        self.recall, self.results = Recall(self.model), f"language_{name}_{data_set}_{split}"
        self._prompts, self._is_timed = prompts(data_set, split, count), data_set == "xquad"

    @cached_property
    def answered(self) -> list[Prompt]:
        """The prompts, with the model's own answers."""
        return self.model.answer(self._prompts)

    @cached_property
    def deletions(self) -> peers.Deletions:
        """The model on subsets of the prompts' sentences."""
        return peers.Deletions(self.model, self.answered)

    @cached_property
    def halves(self) -> Halves:
        """The random halves of the linear datamodeling score."""
        return Halves(self.deletions, self.deletions.features.valid, n_samples=_N_HALVES)

    def fit(self, method: type[AmortizedAttribution]) -> AmortizedAttribution:
        """Fit on XQuAD's training prompts, save the explainer, and record the cost."""
        started = self.recall.seconds()
        explainer = method(self.model).fit(
            prompts("xquad", "train", _N_TRAINING),
            validation=prompts("xquad", "validation", _N_REPORTED),
            max_queries=_MAX_QUERIES,
            show_progress=False,
        )
        seconds, report = round(self.recall.seconds() - started), explainer.report
        cost = {"seconds": seconds, "queries": report.queries, "prompts": report.n_trained}
        record(f"language_{self.name}_fit", method.__name__, cost)
        explainer.save_pretrained(saved_folder(self.name, method))
        return explainer

    def explain_with(self, row: str) -> Callable[[Sequence[Prompt]], peers.Scores]:
        """Return the function that gives a row's scores. An explainer is fitted only once."""
        if row in _PEERS:
            return partial(_PEERS[row], self.model)
        method = peers.LinearMap if row == "Linear map" else FastAblation
        folder, refine = saved_folder(self.name, method), int(row.partition("refine=")[2] or 0)
        explainer = (
            method.from_pretrained(folder, self.model) if folder.exists() else self.fit(method)
        )
        return lambda part: [torch.tensor(x.scores) for x in explainer.explain(part, refine=refine)]

    def measure(self, row: str) -> dict[str, Any]:
        """Return a row's LDS and top sentence's drop for each prompt, and its time."""
        explain, measured = self.explain_with(row), {}
        if self._is_timed and (count := ROWS[row]):
            measured |= self._time(explain, self.answered[:count])
        if row == "LLMAttribution":  # Its scores are those of leaving each sentence out.
            return measured
        scores = explain(self.answered)
        lds = self.halves.correlation(pad_sequence(scores, batch_first=True))
        drops = self.deletions.drops([x.argmax()[None] for x in scores])
        tokens = self.deletions.model.costs(self.deletions.features)
        return measured | {
            "lds": [round(float(x), 3) for x in lds],
            "drop": [round(float(x), 2) for x in drops],
            "sentences": round(sum(self.deletions.counts) / len(scores), 1),
            "tokens": round(float(tokens.float().mean())),
        }

    def _time(self, explain: Callable, answered: list[Prompt]) -> dict[str, float]:
        """Time a method and P in turns, which cancels changes in the machine's speed."""
        totals = [0.0, 0.0]
        with self.recall.switched_off():
            predict_plainly(self.model, [Prompt("A first call is slow.", "Why?", "Loading.")])
            for start in range(0, len(answered), _TIMED_TOGETHER):
                for i, call in enumerate((partial(predict_plainly, self.model), explain)):
                    started = time.process_time()
                    call(answered[start : start + _TIMED_TOGETHER])
                    totals[i] += time.process_time() - started
        p_ms = round(1000 * totals[0] / len(answered))
        return {"time_in_p": round(totals[1] / totals[0], 2), "p_ms": p_ms, "timed": len(answered)}


def main() -> None:
    """Measure the requested rows. Other recorded rows stay unchanged."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    parser.add_argument("--data", choices=DATA_SETS, default="xquad")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--count", type=int, default=60, help="the number of prompts")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--refit", action="store_true", help="replace the saved FastAblation")
    options = parser.parse_args()
    torch.set_num_threads(1)
    benchmark = Benchmark(options.model, options.data, options.split, options.count)
    if options.refit:
        benchmark.fit(FastAblation)
    for row in options.rows:
        record(benchmark.results, row, benchmark.measure(row))


if __name__ == "__main__":
    main()
