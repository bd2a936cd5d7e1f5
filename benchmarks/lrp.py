"""Layer-wise relevance propagation for transformers: AttnLRP and CP-LRP.

CP-LRP is by Ali et al. (2022), and AttnLRP by Achtibat et al. (2024). Both are computed as input
times gradient, in a forward pass whose values are unchanged and whose gradients follow these rules:

- A linear layer, a sum and a ReLU keep their gradients, which is LRP's basic rule.
- Another activation passes each unit's relevance on unchanged.
- A layer norm treats its standard deviation as a constant.
- In CP-LRP, attention weights are constants, so the values receive all of the relevance.
- In AttnLRP, each of attention's two matrix products gives half of its relevance to each factor.
  The softmax is linearized at its input, and the constant term of that absorbs some relevance.

LRP is patented, so it is a reference method here and no part of the package.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.classifiers import length_batches
from captum_amortized import TextClassifier

# The share of their ordinary gradient that attention's queries, keys and values receive.
_SHARES = {"AttnLRP": (1 / 4, 1 / 4, 1 / 2), "CP-LRP": (0, 0, 1)}
_ACTIVATIONS = (F.gelu, torch.tanh)


class Rules(TorchFunctionMode):
    """A context in which a BERT-like model's gradients follow ``"AttnLRP"`` or ``"CP-LRP"``."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._shares, self._met_attention = _SHARES[name], False

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.layer_norm:
            return _layer_norm(*args, **kwargs)
        if function is F.scaled_dot_product_attention:
            self._met_attention = True
            args = (*map(_with_share, args[:3], self._shares), *args[3:])
        if function in _ACTIVATIONS:
            x = args[0].detach()
            y = function(x, **kwargs)
            return _Linearized.apply(args[0], y, (y / x).nan_to_num_(0))
        return function(*args, **kwargs)

    def __exit__(self, error_type: Any, *error: Any) -> None:
        super().__exit__(error_type, *error)
        if error_type is None and not self._met_attention:
            raise ValueError("LRP needs a model that was loaded with attn_implementation='sdpa'.")


class _Linearized(torch.autograd.Function):
    """A given ``value`` whose derivative by ``x`` is taken to be ``slope``."""

    @staticmethod
    def forward(context: Any, _x: Tensor, value: Tensor, slope: Tensor | float) -> Tensor:
        context.slope = slope
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope, None, None


def _with_share(x: Tensor, share: float) -> Tensor:
    return _Linearized.apply(x, x.detach(), share) if share else x.detach()


def _layer_norm(x: Tensor, _shape: Any, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centered = x.float() - x.float().mean(dim=-1, keepdim=True)
    scale = (centered.detach().square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return torch.addcmul(bias, centered * scale, weight).to(x.dtype)


def relevance(
    classifier: TextClassifier, texts: Sequence[Any], targets: Sequence[int], *, rules: str | None
) -> list[list[float]]:
    """Return each word's relevance for its text's target log-odds, summed over its embeddings.

    Without ``rules``, this is plain input times gradient.
    """
    batch, targets = classifier.encode(texts), torch.tensor(targets)
    lengths, found = batch.attention_mask.sum(dim=1), {}
    for rows in length_batches(lengths.tolist()):
        part = (rows, slice(int(lengths[rows].max())))
        embeddings = classifier.embed(batch.input_ids[part]).requires_grad_()
        others = (x if x is None else x[part] for x in batch.additional_forward_args)
        with Rules(rules) if rules else nullcontext():
            logits = classifier(embeddings, *others).float()
        is_target = F.one_hot(targets[rows], logits.shape[1]).bool()
        log_odds = logits[is_target] - logits.masked_fill(is_target, -torch.inf).logsumexp(dim=1)
        [gradient] = torch.autograd.grad(log_odds.sum(), embeddings)
        tokens = (embeddings.detach().float() * gradient).sum(dim=2)
        for row, values, words in zip(rows, tokens, batch.feature_mask[part], strict=True):
            found[row] = words.bincount(values, len(batch.offsets[row]) + 1)[1:].tolist()
    return [found[row] for row in range(len(texts))]
