"""L2X: Chen et al., "Learning to Explain", ICML 2018."""

from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.errors import check_choice, check_number
from captum_amortized.features.ranking import check_k
from captum_amortized.networks import NetworkFactory
from captum_amortized.sampling import check_k_hot, relaxed_k_hot
from captum_amortized.training import Batch, Phase, Recipe

_PRETRAINING = 0.5


class L2X(AmortizedAttribution):
    """The ``k`` features that say most about the model's prediction.

    An explainer selects features, and an approximator predicts the model's output from those
    alone. Training both on that one loss maximises a lower bound on the mutual information
    between selection and output. The model is never asked about masked inputs while they train.

    Scores are selection probabilities, which sum to one. ``target`` cannot change them.
    The paper's original is ``use_output=False, debias=None``.

    Args:
        forward_func: As for :class:`AmortizedAttribution`.
        tokenizer: Likewise.
        backbone: Likewise.
        output: Likewise.
        k: How many features to select: a count, or a share of each example's.
        temperature: Of the Gumbel-softmax draws.
        use_output: Whether the explainer sees the model's prediction.
        debias: ``"pretraining"`` trains the approximator first, on random selections, and then
            freezes it, so that the two cannot agree on a code that hides the prediction in the
            mask (Bai et al., "Why Attentions May Not Be Interpretable?", KDD 2021). ``None``
            trains them together.
    """

    score_kind = "selection"
    is_class_specific = False

    def __init__(
        self,
        forward_func: Any,
        *,
        tokenizer: Any = None,
        backbone: str | nn.Module | None = None,
        output: str | None = None,
        k: int | float = 0.2,
        temperature: float = 0.5,
        use_output: bool = True,
        debias: str | None = "pretraining",
    ) -> None:
        super().__init__(forward_func, tokenizer=tokenizer, backbone=backbone, output=output)
        check_choice("use_output", use_output, (True, False))
        check_choice("debias", debias, (None, "pretraining"))
        self.k = check_k(k)
        self.temperature = check_number("temperature", temperature, positive=True)
        self.use_output, self.debias = use_output, debias

    @property
    def report_k(self) -> int | float:
        return self.k

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        check_k_hot(self.k, factory.n_features)
        return {
            "explainer": factory.scorer(use_output=self.use_output),
            "approximator": factory.predictor(),
        }

    def recipe(self) -> Recipe:
        if self.debias is None:
            return Recipe([Phase(self._loss, trains=("explainer", "approximator"))])
        return Recipe(
            [
                Phase(self._random_loss, trains=("approximator",), span=(0, _PRETRAINING)),
                Phase(self._loss, trains=("explainer",), span=(_PRETRAINING, 1)),
            ]
        )

    def score(self, batch: Batch) -> Tensor:
        return self._logits(batch).masked_fill(~batch.valid, -torch.inf).softmax(dim=1)

    def _logits(self, batch: Batch) -> Tensor:
        logits: Tensor = self.networks["explainer"](batch)
        return logits[..., 0]

    def _loss(self, batch: Batch) -> Tensor:
        return self._selection_loss(batch, self._logits(batch))

    def _random_loss(self, batch: Batch) -> Tensor:
        return self._selection_loss(batch, torch.zeros_like(batch.valid, dtype=torch.float))

    def _selection_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        """The cross-entropy from the model's output to the approximator's, given a selection."""
        selection = relaxed_k_hot(logits, batch.valid, self.k, self.temperature)
        guess = self.networks["approximator"](batch, selection)
        return self.outputs.loss(guess, batch.outputs).mean()
