"""Measure how much memory explaining one answer takes, for contexts of rising length."""

from pathlib import Path

import torch

from benchmarks.language.__main__ import load, saved_folder
from benchmarks.language.prompts import prompts
from benchmarks.measuring import record
from benchmarks.protocol import peak_gb
from captum_amortized import FastAblation, Prompt
from captum_amortized.core.memory import release_freed_memory

_LENGTHS = (500, 5000)
_ANSWER = "The Broncos won the game in the last minute, after a long season without their coach."


def main() -> None:
    """Record how far each explanation raises the process's memory, after a short first one."""
    torch.set_num_threads(1)
    model = load("smollm2")
    folder = saved_folder("smollm2", FastAblation)
    explainer = FastAblation.from_pretrained(folder, model, check_model=False)
    text = " ".join(dict.fromkeys(x.context[0] for x in prompts("xquad", "test", 200)))
    ids = model.tokenizer(text)["input_ids"]
    explainer.explain([Prompt("Denver won.", "Who won?", _ANSWER)])
    for length in _LENGTHS:
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak, which loading set.
        before = peak_gb()
        context = model.tokenizer.decode(ids[:length])
        [explanation] = explainer.explain([Prompt(context, "Who won?", _ANSWER)])
        row = {"gb": round(peak_gb() - before, 2), "sentences": len(explanation.features)}
        record("language_smollm2_memory", str(length), row)


if __name__ == "__main__":
    main()
