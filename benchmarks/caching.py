"""Keep slow computations on disk, so that a row can be rerun alone and a stopped run can resume."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from benchmarks import data


def digest(*values: Any) -> str:
    """Return a short key for JSON values."""
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=10).hexdigest()


def model_key(model: PreTrainedModel) -> list[Any]:
    """Return what tells a model from others, from itself retrained, and in another precision."""
    return [str(model.dtype), [x.flatten()[-4:].tolist() for x in model.parameters()]]


class Cache(dict[str, Any]):
    """A dict of JSON values in a file of its own for each value of ``settings``."""

    def __init__(self, name: str, *settings: Any) -> None:
        data.CACHE.mkdir(exist_ok=True)
        self._path = data.CACHE / f"{name}-{digest(*settings)}.jsonl"
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            self.update(json.loads(line))

    def add(self, items: dict[str, Any]) -> None:
        """Add items, and write them to the file."""
        self.update(items)
        with self._path.open("a") as file:
            file.write(json.dumps(items) + "\n")

    def recall(self, keys: Sequence[str], compute: Callable[[list[int]], list]) -> list:
        """Return each key's value. ``compute`` gives the missing ones, from their indices."""
        if new := {key: index for index, key in enumerate(keys) if key not in self}:
            self.add(dict(zip(new, compute(list(new.values())), strict=True)))
        return [self[key] for key in keys]


def remember_answers(model: PreTrainedModel) -> PreTrainedModel:
    """Make a sequence classifier compute each row of token ids only once, and return it.

    Logits are kept on disk, and hidden states in memory. The model then has no gradients, and its
    time means nothing.
    """
    remembering = partial(_recall, model.forward, Cache("answers", model_key(model)), {})
    model.forward = update_wrapper(remembering, model.forward)
    return model


@torch.no_grad()
def _recall(
    forward: Callable[..., SequenceClassifierOutput],
    logits: Cache,
    states: dict[str, Tensor],
    **keywords: Any,
) -> SequenceClassifierOutput:
    inputs = {name: x for name, x in keywords.items() if isinstance(x, Tensor)}
    attended, reads = inputs["attention_mask"].bool(), keywords.get("output_hidden_states")
    keys = [
        digest({name: x[row, mask].tolist() for name, x in inputs.items()})
        for row, mask in enumerate(attended)
    ]
    known = states if reads else logits
    if new := {key: row for row, key in enumerate(keys) if key not in known}:
        rows = list(new.values())
        found = forward(**keywords | {name: x[rows] for name, x in inputs.items()})
        logits.add(
            {k: x for k, x in zip(new, found.logits.tolist(), strict=True) if k not in logits}
        )
        if reads:
            layers = zip(new, torch.stack(found.hidden_states, dim=2), attended[rows], strict=True)
            states.update({key: x[mask] for key, x, mask in layers})
    hidden = pad_sequence([states[key] for key in keys], True).unbind(dim=2) if reads else None
    answers = torch.tensor([logits[key] for key in keys], dtype=forward.__self__.dtype)
    return SequenceClassifierOutput(logits=answers, hidden_states=hidden)
