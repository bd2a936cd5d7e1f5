"""Calling a Hugging Face model that gives outputs for every token."""

from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized.core.model import Layers
from captum_amortized.text.attention import averaging_copy, can_record, eager_copy
from captum_amortized.text.huggingface import HuggingFaceRunner, per_token
from captum_amortized.text.runner import Inputs, Result


class TokenOutputRunner(HuggingFaceRunner):
    """Returns the tokens' ``(B, L, C)`` logits as the first of the states.

    In that way they too are put back at the tokens' original positions. The logits of a whole text
    are their mean, which serves to compare the ways of batching. Hidden states are followed by the
    ``(B, L, L)`` mean attention, whose columns count only the tokens that the model read.
    """

    def _forward(self, model: nn.Module, arguments: dict[str, Any], layers: Layers) -> Any:
        if not layers:
            return super()._forward(model, arguments, layers)
        attention = _MeanAttention(arguments["input_ids"], self._n_prompt_tokens)
        if can_record(self.inner):
            returned = averaging_copy(model, attention.add)(**arguments)
        else:
            returned = eager_copy(model)(**arguments, output_attentions=True)
            for weights in returned.get("encoder_attentions") or returned.get("attentions") or ():
                attention.add(weights.mean(dim=1))
        return {**returned, "mean_attention": attention.mean}

    def _result(self, returned: Any, inputs: Inputs, states: list[Tensor]) -> Result:
        logits = returned.get("logits")
        if "start_logits" in returned:
            logits = torch.stack([returned["start_logits"], returned["end_logits"]], dim=2)
        attended = inputs["attention_mask"][..., None]
        logits = per_token(logits, attended.shape[1], self._n_prompt_tokens)
        read = [*states, returned["mean_attention"]] if states else []
        return (logits * attended).sum(dim=1) / attended.sum(dim=1), [logits, *read]


class _MeanAttention:
    """The running mean of the layers' attention. It is zero for a model without any."""

    def __init__(self, ids: Tensor, n_prompt_tokens: int) -> None:
        self.mean = torch.zeros(*ids.shape, ids.shape[1], device=ids.device)
        self._start, self._count = n_prompt_tokens, 0

    def add(self, weights: Tensor) -> None:
        """Take a layer's weights, unless they are in a form of its own, as Longformer's are."""
        own = weights[:, self._start :, self._start :]
        if own.shape == self.mean.shape:
            self._count += 1
            self.mean.lerp_(own.detach().to(self.mean), 1 / self._count)
