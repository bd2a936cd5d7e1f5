"""Public data sets, from the folder named by ``CAPTUM_AMORTIZED_DATA`` or else from the Hub."""

import os
from pathlib import Path

import pandas as pd
from huggingface_hub import hf_hub_download

CACHE = Path(__file__).parent / ".cache"


def sst2(split: str) -> list[str]:
    """The sentences of an official SST-2 split (Socher et al., 2013)."""
    if folder := os.environ.get("CAPTUM_AMORTIZED_DATA"):
        return list(pd.read_parquet(Path(folder, "sst2", f"{split}.parquet"))["text"])
    name = "dev" if split == "validation" else split
    path = hf_hub_download("SetFit/sst2", f"{name}.jsonl", repo_type="dataset")
    return list(pd.read_json(path, lines=True)["text"])
