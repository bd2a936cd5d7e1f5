"""Letting the model write the answers that prompts leave open, or choose among labels."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from captum_amortized.core.modules import calling, name_of
from captum_amortized.core.runner import batch_budget, cut_batches
from captum_amortized.core.scope import current_scope
from captum_amortized.errors import UnreadError
from captum_amortized.models.generation.encoding import PromptEncoder
from captum_amortized.models.generation.features import Answered, Prompt
from captum_amortized.models.generation.runner import EncoderDecoderRunner, Query, Result, Runner

# Each step reads all the weights for one token per prompt, so small batches are slow.
_FEWEST_TOKENS_PER_BATCH = 8192
_MAX_NEW_TOKENS = 64
_IGNORES_PADDING = re.compile(
    r"_.*|.*_version|(bos|eos|pad|decoder_start)_token_id|max_(length|new_tokens)|do_sample"
    r"|temperature|top_.|repetition_penalty|use_cache|output_.*"
)

# Rounding hides a smaller chance that a label ends.
_LEAST_ENDING = 1e-6


def pipeline_settings(pipeline: Any) -> dict[str, Any]:
    """Return all the keywords of ``generate`` that a pipeline was given."""
    given: dict[str, Any] = getattr(pipeline, "_generate_kwargs", {}) | pipeline._forward_params
    if (config := given.pop("generation_config", None)) is not None:
        given = config.to_diff_dict() | given
    given.pop("transformers_version", None)
    return given | ({"tokenizer": pipeline.tokenizer} if given.get("stop_strings") else {})


def start_ids(model: Any, settings: Mapping[str, Any]) -> list[int]:
    """Return a decoder's start token, and any token that ``generate`` forces after it."""
    known = model.generation_config.to_dict() | dict(settings)
    starts = (known.get("decoder_start_token_id"), known.get("bos_token_id"))
    start = next((x for x in starts if x is not None), None)
    if start is None:
        raise ValueError("The model's generation config needs a decoder_start_token_id.")
    return [x for x in (start, known.get("forced_bos_token_id")) if x is not None]


def end_ids(model: Any, tokenizer: Any, settings: Mapping[str, Any]) -> list[int]:
    """Return the tokens that end an answer."""
    for ids in (
        settings.get("eos_token_id"),
        model.generation_config.eos_token_id,
        getattr(tokenizer, "eos_token_id", None),
    ):
        if ids is not None:
            return [int(x) for x in torch.as_tensor(ids).flatten()]
    return []


class Answerer:
    """Generates answers without sampling, so that a prompt always gets the same one."""

    def __init__(
        self, runner: Runner, encoder: PromptEncoder, ends: list[int], settings: Mapping[str, Any]
    ) -> None:
        self._runner, self._encoder, self._ends, self.settings = runner, encoder, ends, settings

    def __call__(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return the prompts with the model's answers, which a fit records as they arrive."""
        ids = [torch.tensor(self._encoder.prompt_ids(prompt)) for prompt in prompts]
        wanted = [self.most_new_tokens(len(x)) for x in ids]
        rooms = (self._encoder.room(prompt, len(x)) for prompt, x in zip(prompts, ids, strict=True))
        counts = [min(room or most, most) for room, most in zip(rooms, wanted, strict=True)]
        # A setting such as min_length would count the padding.
        settings = self._runner.inner.generation_config.to_diff_dict() | dict(self.settings)
        pads = all(map(_IGNORES_PADDING.fullmatch, settings)) and self._runner.may_pad(ids[0])
        alike: dict[tuple[int, int], list[int]] = {}
        for row, count in enumerate(counts):
            alike.setdefault((count, 0 if pads else len(ids[row])), []).append(row)
        budget = max(batch_budget(self._runner.device), _FEWEST_TOKENS_PER_BATCH)
        answered = list(prompts)
        for (count, _), group in alike.items():
            for batch in cut_batches(torch.tensor([len(ids[i]) + count for i in group]), budget):
                rows = [group[i] for i in batch.tolist()]
                own = [ids[row] for row in rows]
                found = current_scope().recall(
                    (own, count, self._key), partial(self._within, own, count)
                )
                for row, answer in zip(rows, found, strict=True):
                    text, is_cut = self._encoder.decode(answer), len(answer) == count < wanted[row]
                    asked, chat = (prompts[row].context, prompts[row].question), prompts[row].chat
                    answered[row] = Answered(*asked, text, tuple(answer), is_cut, chat=chat)
        return answered

    def most_new_tokens(self, n_prompt_tokens: int) -> int:
        """Return the longest answer that the settings allow after a prompt of this length."""
        total = self.settings.get("max_length")
        if total is None or self.settings.get("max_new_tokens"):
            return int(self.settings.get("max_new_tokens") or _MAX_NEW_TOKENS)
        if total <= n_prompt_tokens:
            raise UnreadError(
                f"A prompt has {n_prompt_tokens:,} tokens, which leaves no room for an answer "
                f"within the pipeline's max_length={total}."
            )
        return int(total - n_prompt_tokens)

    @property
    def _key(self) -> str:
        return repr(sorted(item for item in self.settings.items() if item[0] != "tokenizer"))

    def _within(self, prompts: list[Tensor], count: int) -> list[list[int]]:
        def generate(rows: Tensor) -> list[list[int]]:
            return self._generate([prompts[row] for row in rows.tolist()], count)

        parts = current_scope().map(generate, torch.arange(len(prompts)), len(prompts[0]) + count)
        return [answer for part in parts for answer in part]

    def _generate(self, prompts: list[Tensor], count: int) -> list[list[int]]:
        runner = self._runner
        if not hasattr(runner.model, "generate"):
            raise TypeError(
                f"{name_of(runner.model)} has no generate(), so it cannot answer. Give each prompt "
                "its answer."
            )
        start = runner.start if isinstance(runner, EncoderDecoderRunner) else None
        ids = pad_sequence(prompts, True, -1, padding_side="left" if start is None else "right")
        # Padding repeats a token of its own prompt, so that a repetition penalty sees no new one.
        filled = ids.where(ids >= 0, torch.stack([x[:1] for x in prompts]))
        options = {
            "input_ids": filled.to(runner.device),
            "attention_mask": (ids >= 0).long().to(runner.device),
            "max_new_tokens": count + (0 if start is None else len(start) - 1),
            "eos_token_id": self._ends or None,
            "pad_token_id": self._ends[0] if self._ends else 0,
            "do_sample": False,
            "num_return_sequences": 1,
            "return_dict_in_generate": False,
        }
        settings = {name: x for name, x in self.settings.items() if name != "max_length"}
        with torch.no_grad(), calling([runner.model]):
            written = runner.model.generate(**settings | options)
        skipped = ids.shape[1] if start is None else len(start)
        return list(map(self._until_end, written[:, skipped:].tolist()))

    def _until_end(self, ids: list[int]) -> list[int]:
        """Drop the token that ends an answer, unless it is the whole answer."""
        end = next((i for i, token in enumerate(ids) if token in self._ends), len(ids))
        return ids[: max(end, 1)]


class Labels:
    """Turns prompts into queries for every label, and their results into logits.

    Labels that differ only in their last token share a query, so single tokens need just one. A
    label with which another begins, as "10" begins with "1", counts only where it ends.

    Attributes:
        length: The most tokens in one of them.
    """

    def __init__(
        self, names: Sequence[str], tokenize: Callable[[str], tuple[int, ...]], *, ending: bool
    ) -> None:
        self.names = () if isinstance(names, str) else tuple(names)
        if len(self.names) < 2 or not all(isinstance(x, str) and x.strip() for x in self.names):
            raise ValueError(f"labels must be a list of two or more words; got {names!r:.80}.")
        ids = list(map(tokenize, self.names))
        if len(set(ids)) < len(ids):
            raise ValueError(f"Two of the labels {self.names} have the same tokens.")
        self.length = max(map(len, ids))
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for tokens in ids:
            self._endings.setdefault(tokens[:-1], []).append(tokens[-1])
        asked = [(*stem, last) for stem, endings in self._endings.items() for last in endings]
        self._order = [asked.index(tokens) for tokens in ids]
        # For each label, the longest other label that it begins with.
        shorter = (
            (i, max((x for x in ids if x != own and own[: len(x)] == x), key=len, default=None))
            for i, own in enumerate(ids)
        )
        self._continued = [(ids.index(x), i) for i, x in shorter if x is not None and ending]

    @property
    def n_queries(self) -> int:
        """The number of queries for each prompt."""
        return len(self._endings)

    def queries(self, prompts: Sequence[Tensor]) -> list[Query]:
        """Return ``n_queries`` consecutive queries for each prompt."""
        return [
            Query(prompt, torch.tensor(stem, dtype=torch.long), torch.tensor(endings))
            for prompt in prompts
            for stem, endings in self._endings.items()
        ]

    def logits(self, results: Sequence[Result]) -> Tensor:
        """Return the labels' ``(B, C)`` log-probabilities, whose softmax gives the classes'."""
        sizes = [len(stem) for stem in self._endings] * (len(results) // self.n_queries)
        values = (result.log_probabilities for result in results)
        totals = [x[:size].sum() + x[size:] for x, size in zip(values, sizes, strict=True)]
        begun = torch.cat(totals).view(-1, len(self.names))[:, self._order]
        going_on = torch.zeros_like(begun)
        for shorter, longer in self._continued:
            going_on[:, shorter] += (begun[:, longer] - begun[:, shorter]).exp()
        return begun + (-going_on.clamp(max=1 - _LEAST_ENDING)).log1p()
