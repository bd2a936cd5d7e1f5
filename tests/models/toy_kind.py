"""A kind of model that follows ``docs/adding_a_kind.md``: a function that scores DNA strings.

The strings have a fixed length. A feature is a codon, and a removed codon becomes ``"NNN"``.
"""

import itertools
import random

import torch

from captum_amortized.core.arguments import format_baselines
from captum_amortized.core.features import Features
from captum_amortized.core.model import Encoded, ExplainedModel, ModelInfo, Saved, Wrapper

BASES = "ACGT"
REMOVED = 0


def random_dna(count, length, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(BASES, k=length)) for _ in range(count)]


def codon_features(ids):
    baselines, groups = torch.full_like(ids[:1], REMOVED), torch.arange(ids.shape[1])[None]
    return Features((ids,), (baselines,), (groups,), torch.ones_like(ids, dtype=torch.bool))


class DnaScorer(Wrapper):
    """Holds a function from a list of DNA strings to scores. Captum calls it with codon ids."""

    def __init__(self, function, length, codon_length=3):
        super().__init__(DnaModel, function, length=length, codon_length=codon_length)

    def encode(self, strings):
        return self._explained.encode(strings).features.inputs[0]

    def __call__(self, ids):
        return self._explained.predict(codon_features(ids))


class DnaModel(ExplainedModel):
    kind = "dna"
    wrapper = DnaScorer

    def __init__(self, function, tokenizer=None, *, length, codon_length):
        info = ModelInfo(name="DnaScorer", layout="ids")
        super().__init__(function, info, length=length, codon_length=codon_length)
        self.codons = ["N" * codon_length]  # Its id is REMOVED.
        self.codons += map("".join, itertools.product(BASES, repeat=codon_length))

    def checked(self, dna):
        if not isinstance(dna, str) or len(dna) != self.settings["length"] or set(dna) - set(BASES):
            raise ValueError(f"Each input must be {self.settings['length']} bases; got {dna!r}.")
        return dna

    def encode(self, rows):
        size = self.settings["codon_length"]
        parts = [tuple(dna[i : i + size] for i in range(0, len(dna), size)) for dna in rows]
        ids = torch.tensor([list(map(self.codons.index, codons)) for codons in parts])
        return Encoded(codon_features(ids), lambda row: {"features": parts[row]})

    def predict(self, features, keep=None):
        [ids] = features.remove(keep)
        strings = ["".join(self.codons[x] for x in row) for row in ids.tolist()]
        return torch.tensor(self.source(strings))

    def from_captum(self, inputs, args):
        given = REMOVED if args.baselines is None else args.baselines
        [baselines] = format_baselines(given, inputs, len(inputs[0]))
        if (baselines != REMOVED).any() or args.feature_mask is not None:
            raise ValueError("A DnaScorer has its own baselines and feature_mask.")
        return codon_features(inputs[0])

    def probes(self, sample):
        return Saved({"inputs": random_dna(8, self.settings["length"], seed=12345)}, {})
