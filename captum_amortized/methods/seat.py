"""SEAT: Hu et al., "SEAT: Stable and Explainable Attention", AAAI 2023."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from captum_amortized.core.features import count_for, top_features
from captum_amortized.core.modules import evaluating
from captum_amortized.errors import check_choice, check_count, check_number
from captum_amortized.methods.losses import (
    EPSILONS,
    REMEDIES,
    adversarial_loss,
    between,
    check_weighting,
    mask_neutral_loss,
    pretraining_phases,
    spread,
    worst_within,
)
from captum_amortized.metrics.agreement import jensen_shannon, total_variation
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.encoders import TokenEncoder
from captum_amortized.networks.factory import SIMILARITIES, AttentionClassifier
from captum_amortized.networks.input_spec import reads_states
from captum_amortized.persistence.saved import keywords_of
from captum_amortized.self_explaining import SelfExplaining, labelled_by
from captum_amortized.state import SavedState
from captum_amortized.training import Batch, Phase, Recipe
from captum_amortized.training.data import FitData
from captum_amortized.training.plan import FitConfig


class VanillaAttention(SelfExplaining):
    """A classifier that predicts from an attention-weighted sum. :class:`SEAT` starts from it.

    Scores are the attention weights, which sum to one.

    Args:
        forward_func: The model to imitate and explain, or ``None`` to learn from labels.
        attention: ``"additive"``, or ``"dot"`` for the scaled dot product.
        adversarial: Adds the loss under a perturbation. ``"word-at"`` moves the embeddings along
            the loss's gradient, and ``"word-iat"`` only towards neighbouring words.
            ``"attention-at"`` and ``"attention-iat"`` move the attention scores before the softmax
            along the gradient, and ``"attention-rp"`` moves these scores at random.
        epsilon: The L2 norm of an example's perturbation; for embeddings, in their standard
            deviations. The default depends on ``adversarial``.
        cell: The recurrent layer: ``"lstm"``, ``"gru"`` or ``"rnn"``.
        **keywords: The keywords of :class:`SelfExplaining`. ``debias`` may also be ``"weighting"``,
            which gives less weight to examples whose class the attention alone reveals.
    """

    _remedies = ("auto", *REMEDIES)

    def __init__(
        self,
        forward_func: Any,
        *,
        attention: str = "additive",
        adversarial: str | None = None,
        epsilon: float | None = None,
        cell: str = "lstm",
        **keywords: Any,
    ) -> None:
        super().__init__(forward_func, cell=cell, **keywords)
        check_choice("attention", attention, SIMILARITIES)
        check_choice("adversarial", adversarial, (None, *EPSILONS))
        self.attention, self.adversarial = attention, adversarial
        self.epsilon = None if epsilon is None else check_number("epsilon", epsilon, positive=True)

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        vanilla = factory.attention_classifier(self.attention, self._options)
        if self.adversarial == "word-iat" and not isinstance(vanilla.encoder, TokenEncoder):
            raise ValueError(
                "adversarial='word-iat' moves tokens towards other tokens, so it needs texts and "
                "a backbone that reads their embeddings, such as 'embeddings'."
            )
        if self.debias != "weighting":
            return {"vanilla": vanilla}
        check_weighting(self.outputs)
        return {"vanilla": vanilla, "probe": factory.mask_probe()}

    def recipe(self) -> Recipe:
        if self._is_pretrained:
            parts = (("vanilla.predicting",), "vanilla.choosing")
            return self._recipe(pretraining_phases(self._random_loss, self._loss, *parts))
        probe = ("probe",) if self.debias == "weighting" else ()
        return self._recipe([Phase(self._loss, ("vanilla", *probe))])

    def rank(self, batch: Batch) -> Tensor:
        return self._vanilla.attend(batch)

    def infer(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._vanilla.forward(batch)

    @property
    def _vanilla(self) -> AttentionClassifier:
        return cast(AttentionClassifier, self.networks["vanilla"])

    def _loss(self, batch: Batch) -> Tensor:
        def error(logits: Tensor) -> Tensor:
            return self.outputs.loss(logits, batch.outputs)

        vanilla, is_weighted = self._vanilla, self.debias == "weighting"
        if self.adversarial is None:
            return self._weighted_loss(batch) if is_weighted else error(vanilla(batch)[1]).mean()
        epsilon = self.epsilon or EPSILONS[self.adversarial]
        _, logits, perturbed = adversarial_loss(self.adversarial, epsilon, vanilla, batch, error)
        clean = self._weighted_loss(batch) if is_weighted else error(logits).mean()
        return clean + perturbed.mean()

    def _weighted_loss(self, batch: Batch) -> Tensor:
        vanilla, wanted = self._vanilla, batch.outputs.softmax(dim=1)
        states = vanilla.encoder(batch)
        weights = vanilla.weigh(batch, vanilla.score(states))
        predict = partial(vanilla.decode, batch, states)
        return mask_neutral_loss(predict, weights, wanted, self.networks["probe"])

    def _random_loss(self, batch: Batch) -> Tensor:
        weights = self._random_attention(batch)
        logits = self._vanilla.decode(batch, self._vanilla.encoder(batch), weights)
        return self.outputs.loss(logits, batch.outputs).mean()


class SEAT(VanillaAttention):
    """An attention classifier that stays close to a vanilla one, and is stable under perturbation.

    It first trains a :class:`VanillaAttention`, unless it is given a fitted one. A copy of that
    classifier then learns to keep the same predictions and top ``k`` weights, even under the worst
    perturbations that projected gradient ascent finds. If both are trained, ``init_from``
    initialises the vanilla classifier, and the copy is made afterwards.

    Scores are the attention weights, which sum to one. For the paper's objective, pass
    ``consistency=0, sharpening=1, supervision=0, divergence="cross_entropy", fresh=True``.

    Args:
        forward_func: The model to imitate and explain, ``None`` to learn from labels, or a fitted
            :class:`VanillaAttention`, whose model and keywords are then used.
        stability: The paper's lambda 1: the weight of the prediction's change when the attention
            is perturbed.
        overlap: The paper's lambda 2: the weight of the top-``k`` surrogate loss.
        radius: The most by which each attention weight is perturbed.
        steps: The number of gradient steps in the search for the attention's perturbation.
        consistency: The weight of the change in attention and prediction when the embeddings are
            perturbed.
        embedding_radius: The length of a token's perturbation, in standard deviations of the
            embeddings' elements. With ``backbone="hidden"`` the hidden states are perturbed.
        embedding_steps: The number of gradient steps in the search for the embeddings'
            perturbation. With 0 the perturbation is random.
        sharpening: A factor on the vanilla logits that the predictions must stay close to. Above 1,
            it stops the classifier from becoming stable by making unconfident predictions.
        supervision: The share of the closeness loss that is measured against the labels, or the
            model, instead of the vanilla predictions. It keeps rare classes from disappearing.
        attention_only: Whether to train only the attention, keeping the vanilla encoder and
            decoder.
        divergence: The paper's D2, which measures the prediction's change when the attention is
            perturbed: ``"total_variation"`` or ``"cross_entropy"``.
        fresh: Whether the trained parts start untrained, instead of from the vanilla weights.
        **keywords: The keywords of :class:`VanillaAttention`.
    """

    def __init__(
        self,
        forward_func: Any,
        *,
        stability: float = 1.0,
        overlap: float = 1.3,
        radius: float = 0.005,
        steps: int = 10,
        consistency: float = 5.0,
        embedding_radius: float = 0.5,
        embedding_steps: int = 1,
        sharpening: float = 4.0,
        supervision: float = 0.5,
        attention_only: bool = False,
        divergence: str = "total_variation",
        fresh: bool = False,
        **keywords: Any,
    ) -> None:
        self._teacher: VanillaAttention | None = None
        if isinstance(forward_func, VanillaAttention):
            forward_func._fitted()
            self._teacher = copy.copy(forward_func)
            forward_func, keywords = _arguments_from(forward_func, keywords)
        super().__init__(forward_func, **keywords)
        check_choice("attention_only", attention_only, (True, False))
        check_choice("divergence", divergence, ("total_variation", "cross_entropy"))
        check_choice("fresh", fresh, (True, False))
        self.stability = check_number("stability", stability)
        self.overlap = check_number("overlap", overlap)
        self.radius = check_number("radius", radius, positive=True)
        self.steps = check_count("steps", steps)
        self.consistency = check_number("consistency", consistency)
        self.embedding_radius = check_number("embedding_radius", embedding_radius, positive=True)
        self.embedding_steps = check_count("embedding_steps", embedding_steps, 0)
        self.sharpening = check_number("sharpening", sharpening, positive=True)
        self.supervision = check_number("supervision", supervision, maximum=1)
        self.attention_only, self.divergence, self.fresh = attention_only, divergence, fresh

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        networks = super().build_networks(factory)
        return networks | {"stable": factory.attention_classifier(self.attention, self._options)}

    def recipe(self) -> Recipe:
        if self._teacher is not None:
            return self._stable_recipe()
        # The stable copy is untrained in the first stage, so validation uses the vanilla loss.
        first = super().recipe()
        return replace(first, validation_loss=self._vanilla_error, then=self._stabilize)

    def rank(self, batch: Batch) -> Tensor:
        return self._stable.attend(batch)

    def infer(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._stable.forward(batch)

    @property
    def _stable(self) -> AttentionClassifier:
        return cast(AttentionClassifier, self.networks["stable"])

    def _saved_state(self, source: object) -> SavedState | None:
        if source is None and self._teacher is not None:
            start = SavedState.of(self._teacher._fitted())
            weights = {**start.weights, **self._copies(start.weights)}
            return replace(start, weights=weights, is_partial=self.fresh)
        return super()._saved_state(source)

    def _train(self, data: FitData, config: FitConfig) -> None:
        """Train. Without labels, a given vanilla classifier's predictions serve as the labels."""
        if not self._has_no_model or self._teacher is None or data.labels is not None:
            return super()._train(data, config)
        labelled = labelled_by(self._teacher._fitted().runner, data)
        super()._train(labelled, config)
        if self.report.agrees_with is not None:
            self._fitted().report = replace(self.report, agrees_with="model")
        return None

    def _vanilla_error(self, batch: Batch) -> Tensor:
        return self.outputs.loss(self._vanilla(batch)[1], batch.outputs).mean()

    def _stabilize(self) -> Recipe:
        self.networks.load_state_dict(self._copies(self.networks.state_dict()), strict=False)
        return self._stable_recipe()

    def _copies(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the vanilla weights that the stable classifier starts from, under its names."""
        vanilla = (name for name in weights if name.startswith("vanilla."))
        copies = {name.replace("vanilla", "stable", 1): weights[name] for name in vanilla}
        untrained = self._trained if self.fresh else ()
        return {name: x for name, x in copies.items() if not name.startswith(untrained)}

    @property
    def _trained(self) -> str:
        keeps_predictor = self._is_pretrained and reads_states(self.backbone)
        return "stable.choosing" if self.attention_only or keeps_predictor else "stable"

    def _stable_recipe(self) -> Recipe:
        recipe = self._recipe([Phase(self._stable_loss, (self._trained,))])
        return replace(recipe, validation_loss=self._stable_loss)

    def _stable_loss(self, batch: Batch) -> Tensor:
        """Return Equation 6, with cross-entropy for closeness, plus the consistency term."""
        stable = self._stable
        with torch.no_grad():
            vanilla_weights, wanted = self._vanilla(batch)
        if not self.outputs.is_regression:
            wanted = self.sharpening * wanted
        # The vanilla outputs were computed without dropout, so the copy's are too.
        with evaluating([stable]):
            vectors = stable.encoder.embed(batch)
            if isinstance(stable.encoder, TokenEncoder):
                vectors = vectors.detach()  # The vanilla classifier shares the embeddings.
            states = stable.encoder.encode(batch, vectors)
            weights = stable.weigh(batch, stable.score(states))
            logits = stable.decode(batch, states, weights)
            to_vanilla, to_labels = (self.outputs.loss(logits, x) for x in (wanted, batch.outputs))
            loss = to_vanilla.lerp(to_labels, self.supervision)
            loss = loss + self.overlap * top_k_loss(weights, vanilla_weights, batch.valid, self.k)
            if self.stability:
                loss = loss + self.stability * self._instability(batch, states, weights, logits)
            if self.consistency:
                loss = loss + self.consistency * self._inconsistency(
                    batch, vectors, weights, logits
                )
        return loss.mean()

    def _instability(self, batch: Batch, states: Tensor, weights: Tensor, logits: Tensor) -> Tensor:
        def divergence(delta: Tensor) -> Tensor:
            moved = self._stable.decode(batch, states, weights + delta)
            if self.divergence == "cross_entropy":
                return self.outputs.loss(moved, logits)
            return between(total_variation, self.outputs, logits, moved)

        return divergence(worst_within(self.radius * batch.valid, self.steps, divergence))

    def _inconsistency(
        self, batch: Batch, vectors: Tensor, weights: Tensor, logits: Tensor
    ) -> Tensor:
        def divergence(delta: Tensor) -> Tensor:
            moved_weights, moved_logits = self._stable(batch, vectors + delta)
            change = between(jensen_shannon, self.outputs, logits, moved_logits)
            return jensen_shannon(weights, moved_weights) + change

        present = self._stable.encoder.present(batch)
        unit = spread(vectors, present) / vectors.shape[2] ** 0.5
        radius = self.embedding_radius * unit * present[..., None]
        return divergence(worst_within(radius.expand_as(vectors), self.embedding_steps, divergence))


def top_k_loss(first: Tensor, second: Tensor, valid: Tensor, k: int | float) -> Tensor:
    """Return Equation 5: the mean absolute gap of two attentions, over the top ``k`` of each."""
    counts = count_for(k, valid)
    tops = sum(top_features(x, valid, counts).float() for x in (first, second))
    return ((first - second).abs() * tops).sum(dim=1) / (2 * counts)


def _arguments_from(vanilla: VanillaAttention, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if isinstance(vanilla, SEAT):
        raise TypeError(
            "SEAT starts from a VanillaAttention. To train a SEAT further, call "
            "SEAT(vanilla).fit(inputs, init_from=seat)."
        )
    if clashing := sorted(set(given) - {"k"}):
        raise ValueError(f"SEAT takes {clashing[0]} from the VanillaAttention that it is given.")
    keywords = keywords_of(vanilla) | {"backbone": vanilla.backbone} | given
    if vanilla._has_no_model:
        return None, keywords | {"tokenizer": vanilla._tokenizer}
    return vanilla.forward_func, keywords
