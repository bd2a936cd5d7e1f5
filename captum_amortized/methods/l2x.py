"""L2X: Chen et al., "Learning to Explain", ICML 2018.

VIBI: Bang et al., "Explaining a Black-box by Using a Deep Variational Information Bottleneck
Approach", AAAI 2021.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.core.features import check_k, count_for
from captum_amortized.errors import check_choice, check_number
from captum_amortized.methods.losses import (
    GATED_EFFORT,
    REMEDIES,
    check_weighting,
    mask_neutral_loss,
    predict_from,
    pretraining_phases,
)
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.interface import masked_mean
from captum_amortized.sampling import check_k_hot, log_shares, relaxed_k_hot
from captum_amortized.training import Batch, Phase, Recipe

# The weights cancel a code only once the probe has learned it. At the probe's own learning rate,
# the selector keeps moving on to a new code.
_WEIGHTED_PEAK = 0.25
# Weighting assumes that every mask is possible, so a log barrier keeps probabilities from zero.
_BARRIER = 0.01


class L2X(AmortizedAttribution):
    """Selects the ``k`` features that are most informative about the model's prediction.

    An explainer selects features, and an approximator predicts the model's output from those
    alone. Training both on that one loss maximises a lower bound on the mutual information
    between selection and output. Only early stopping queries the model on masked inputs.

    Scores are selection probabilities, which sum to one. They do not depend on ``target``.
    For the paper's objective, pass ``use_output=False, debias=None``.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        k: How many features to select: a count, or a share of each example's.
        temperature: The temperature of the Gumbel-softmax draws. Lower values give harder masks.
        use_output: Whether the explainer sees the model's prediction.
        debias: How to stop the explainer from encoding the prediction in the mask's pattern.
            ``"pretraining"`` trains the approximator first, on random selections, and then freezes
            it. ``"weighting"`` trains it with less weight on examples whose class the mask alone
            reveals, and needs competing classes. ``None`` does nothing.
        through_model: Whether the frozen model, through its gates, takes the approximator's place.
            ``debias`` then has no effect. This is not in the paper. It needs a differentiable
            model, and each step of training queries it.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "selection"
    is_class_specific = False
    _hard_labels = False

    def __init__(
        self,
        forward_func: Any,
        *,
        k: int | float = 0.2,
        temperature: float = 0.5,
        use_output: bool = True,
        debias: str | None = "pretraining",
        through_model: bool = False,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        check_choice("use_output", use_output, (True, False))
        check_choice("debias", debias, REMEDIES)
        check_choice("through_model", through_model, (True, False))
        self.k, self.through_model = check_k(k), through_model
        self.temperature = check_number("temperature", temperature, positive=True)
        self.use_output, self.debias = use_output, debias

    @property
    def report_k(self) -> int | float:
        return self.k

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        check_k_hot(self.k, factory.n_features)
        networks: dict[str, nn.Module] = {"explainer": factory.scorer(use_output=self.use_output)}
        if self.through_model:
            return networks
        networks["approximator"] = factory.predictor()
        if self.debias == "weighting":
            check_weighting(self.outputs)
            networks["probe"] = factory.mask_probe()
        return networks

    def recipe(self) -> Recipe:
        if self.through_model:
            return Recipe([Phase(self._loss, ("explainer",))], effort=GATED_EFFORT, gated_queries=1)
        if self.debias == "pretraining":
            return Recipe(pretraining_phases(self._random_loss, self._loss))
        joint = Phase(self._loss, ("explainer", "approximator"), lagging=("explainer",))
        if self.debias == "weighting":
            joint = replace(joint, trains=(*joint.trains, "probe"), lagging_peak=_WEIGHTED_PEAK)
        return Recipe([joint])

    def score(self, batch: Batch) -> Tensor:
        return log_shares(self._logits(batch), batch.valid).exp()

    def _logits(self, batch: Batch) -> Tensor:
        logits: Tensor = self.networks["explainer"](batch)
        return logits[..., 0]

    def _loss(self, batch: Batch) -> Tensor:
        return self._selection_loss(batch, self._logits(batch))

    def _random_loss(self, batch: Batch) -> Tensor:
        return self._selection_loss(batch, torch.zeros_like(batch.valid, dtype=torch.float))

    def _selection_loss(self, batch: Batch, logits: Tensor) -> Tensor:
        """Return the approximator's loss against the model's output, on a relaxed selection."""
        selection = relaxed_k_hot(logits, batch.valid, self.k, self.temperature)
        predict = partial(predict_from, batch, self.networks, "approximator")
        if "probe" not in self.networks:
            errors = self.outputs.loss(predict(selection), batch.outputs, hard=self._hard_labels)
            return errors.mean()
        wanted = batch.outputs.softmax(dim=1)
        if self._hard_labels:
            wanted = self.outputs.from_labels(wanted.argmax(dim=1))
        loss = mask_neutral_loss(predict, selection, wanted, self.networks["probe"])
        log_p = masked_mean(log_shares(logits, batch.valid)[..., None], batch.valid)
        return loss - _BARRIER * log_p.mean()


class VIBI(L2X):
    """:class:`L2X` with an information bottleneck, which keeps selections close to uniform.

    The approximator imitates the model's decisions rather than its probabilities. For the paper's
    objective, pass ``use_output=False, debias=None``.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        temperature: The temperature of the Gumbel-softmax draws. Lower values give harder masks.
        beta: The weight of the bottleneck: the information that the ``k`` draws hold about the
            input.
        **keywords: The other keywords of :class:`L2X`.
    """

    _hard_labels = True

    def __init__(
        self, forward_func: Any, *, temperature: float = 0.7, beta: float = 0.1, **keywords: Any
    ) -> None:
        super().__init__(forward_func, temperature=temperature, **keywords)
        self.beta = check_number("beta", beta)

    def _loss(self, batch: Batch) -> Tensor:
        """Return L2X's loss plus beta k KL(p || uniform)."""
        logits = self._logits(batch)
        log_p = log_shares(logits, batch.valid)
        divergence = (log_p.exp() * log_p * batch.valid).sum(dim=1) + batch.valid.sum(dim=1).log()
        compression = (count_for(self.k, batch.valid) * divergence).mean()
        return self._selection_loss(batch, logits) + self.beta * compression
