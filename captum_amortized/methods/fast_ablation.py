"""FastAblation: predicting the effects of removing features, instead of measuring them.

It extends the softmax-weighted surrogate of Leemann et al., "Attention Mechanisms Don't Learn
Additive Models", TMLR 2025, to several heads and to pairs of neighbours, and amortizes it.

Real queries teach the surrogate one number each, in the output's units. If the model has gates,
one gradient teaches it the relative effects of all of an example's features.

For an output that is a sum over written tokens, every query gives a target for each token, and
every token gets scores of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution, ModelKeywords
from captum_amortized.core.batch import GRADIENTS, TokenEstimates, TokenStates, ValueFunction
from captum_amortized.core.features import check_k, count_for, top_features
from captum_amortized.gates import gate_gradients
from captum_amortized.networks import NetworkFactory
from captum_amortized.networks.input_spec import LAYOUTS
from captum_amortized.networks.pooling import (
    Context,
    Pooling,
    Saturation,
    TokenSurrogate,
    changes,
    single_terms,
    sums,
)
from captum_amortized.training import Batch, Distillation, MaskQueries, Phase, Recipe

_FEWEST_HEADS, _MOST_HEADS = 8, 32
# A transformer's states already say much about each word, so far fewer queries are needed.
_EFFORT, _EFFORT_WITH_WORD_STATES, _EFFORT_WITH_GRADIENTS_TOO = 2.5, 1.3, 0.55
# Users also ask why a class lost. It is then nearly always among the likeliest few.
_RUNNER_UP_SHARE, _N_RIVALS, _RIVAL_WEIGHT = 0.25, 8, 0.4
# Unless a fit relies on gradients, their weight falls to zero over this share of its training.
_GRADIENT_SPAN = 0.5
_TYPICAL_LOG_ODDS = 6.0
# A classifier's errors beyond this share of typical log-odds count linearly.
_LARGE_ERROR = 0.3
# The effects are computed again after removing the top features, up to these multiples of k.
_PATH = (0.25, 0.625, 1.0)
# The effects with every other feature half kept count as much as this many stages of the path.
# They are better known in a fit that relies on gradients.
_HALF_KEPT_WEIGHT, _TAUGHT_WEIGHT = 3.0, 10.0
# A query removes between these multiples of k top features, ranked with this much relative noise.
_REMOVED, _EXPLORATION = (0.5, 1.75), 0.7
_CONTEXT_RADIUS = 6
# Beside a model with fewer hidden states than this, modelling the context would cost too much.
_FEWEST_STATES_FOR_CONTEXT = 1024
_OPTIONAL_NETWORKS = ("context", "saturation", "first_estimate")

#: Maps the ``(B, m, 2H)`` sums of terms to the targets' ``(B, m)`` log-odds.
_Head = Callable[[Tensor], Tensor]

_N_HALVES = 16
_MOST_ESTIMATES = 2**18
# Errors beyond this many nats count less and less, or a few tokens would drown the small effects.
_SMALL_ERROR = 0.3


class PooledSurrogate:
    """The four hooks of ``method``, which holds all the state."""

    def __init__(self, method: AmortizedAttribution) -> None:
        self._method = method

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        outputs, n_classes = self._method.outputs, self._method.outputs.n_classes
        n_heads = min(max(2 * n_classes, _FEWEST_HEADS), _MOST_HEADS)
        networks: dict[str, nn.Module] = {}
        spec, n_scores = self._method._fitted().spec, 2 * n_heads
        is_large = spec.state_width >= _FEWEST_STATES_FOR_CONTEXT
        if LAYOUTS[spec.layout].has_tokens and is_large and not spec.is_plain:
            networks["context"] = context = Context(n_heads, _CONTEXT_RADIUS)
            n_scores = context.in_width
            if outputs.is_exclusive and not self._has_many_classes:
                networks["saturation"] = Saturation(n_classes)
        if self._method._fitted().model.info.has_first_estimate and spec.layers:
            networks["first_estimate"] = nn.ParameterList([torch.ones(())])
        scorer = factory.scorer if spec.is_plain else factory._sized_scorer
        explainer, pooling = scorer(n_scores), Pooling(n_heads)
        # With many classes there is too little data for each, so an extra row of the readout is
        # shared: it applies to whichever class is predicted.
        is_shared = self._has_many_classes and explainer.prediction is not None
        readout = nn.Linear(pooling.width, n_classes + is_shared, bias=False)
        if is_shared:
            nn.init.zeros_(readout.weight[:-1])
        return {"explainer": explainer, "pooling": pooling, "readout": readout} | networks

    def recipe(self) -> Recipe:
        state = self._method._state  # A fit first asks for the recipe before there are networks.
        optional = (x for x in _OPTIONAL_NETWORKS if state and x in state.networks)
        is_short = state is not None and self._relies_on_gradients
        effort = _EFFORT_WITH_GRADIENTS_TOO if is_short else _EFFORT_WITH_WORD_STATES
        return Recipe(
            phases=[Phase(self._loss, trains=("explainer", "pooling", "readout", *optional))],
            queries=MaskQueries(self._draw_masks, per_example=4, rounds=3),
            distillation=Distillation(
                _gradients, runner_up_share=_RUNNER_UP_SHARE, is_optional=True
            ),
            validation_loss=self._loss,
            effort=effort if self._reads_word_states else _EFFORT,
            windows=True,
        )

    def score(self, batch: Batch) -> Tensor:
        terms, head, valid = self._shared_terms(batch), self._head(batch), batch.valid
        terms = terms.mT.contiguous().mT  # Features lie side by side in memory, as ``head`` likes.
        # Redundant features have no effect while the others are kept. A small share of each
        # feature's effect on the empty input decides which of them to remove first.
        share, spec = 1 / valid.sum(dim=1, keepdim=True).clamp(min=1), self._method._fitted().spec
        half = (
            0
            if spec.is_plain
            else _TAUGHT_WEIGHT
            if self._relies_on_gradients
            else _HALF_KEPT_WEIGHT
        )
        effects, weight = partial(_effects, terms, head), share + 1 + half + len(_PATH)
        total: Tensor = effects(valid).addcmul(share, effects(torch.zeros_like(valid)))
        total = total + half * _half_kept_effects(terms, head, valid)
        counts, first = count_for(self._method.report_k, valid), self._first_for_targets(batch)
        total = total + (weight - len(_PATH)) * first
        for multiple in _PATH:
            top = top_features(self._method.outputs.importance(total), valid, multiple * counts)
            total = total + effects(valid ^ top) + first
        return total / weight

    def surrogate(self, batch: Batch) -> ValueFunction:
        terms, head = self._shared_terms(batch), self._head(batch)
        centers = torch.zeros_like(batch.outputs) + self._method.outputs.center(batch.outputs)
        center = centers.gather(1, batch.targets[:, None])
        first = self._first_for_targets(batch)[:, None]
        return lambda keep: head(sums(terms, keep)) + center - (first * ~keep).sum(dim=2)

    @property
    def _reads_word_states(self) -> bool:
        is_text = self._method._given_model.info.granularity is not None
        return is_text and self._method.backbone == "hidden"

    @property
    def _relies_on_gradients(self) -> bool:
        """Whether gradients replace half of the queries, as in a large text classifier.

        Otherwise they only start the training. A gradient can miss or misjudge what a removal does,
        and a small model's queries are not worth saving.
        """
        state = self._method._fitted()
        is_large = state.spec.state_width >= _FEWEST_STATES_FOR_CONTEXT and self._reads_word_states
        is_usual = not (self._has_many_classes or state.model.info.has_first_estimate)
        return state.spec.is_taught and is_large and is_usual

    @property
    def _has_many_classes(self) -> bool:
        outputs = self._method.outputs
        return outputs.is_exclusive and 2 * outputs.n_classes > _MOST_HEADS

    def _first_estimates(self, batch: Batch) -> Tensor:
        """Return ``(B, d, C)`` additive effects, to which the pooled terms add only corrections.

        A fit on a few hundred inputs cannot learn as much from hidden states alone.
        """
        gain: Tensor = self._method.networks["first_estimate"].get_parameter("0")
        is_highest = F.one_hot(batch.outputs.argmax(dim=1), self._method.outputs.n_classes)
        return (gain * batch.states[..., -1] * batch.valid)[..., None] * is_highest[:, None]

    def _first_for_targets(self, batch: Batch) -> Tensor:
        """Return the targets' ``(B, d)`` first estimates, or a zero if the model gives none."""
        if "first_estimate" not in self._method.networks:
            return torch.zeros(1, 1, device=batch.valid.device)
        targets = batch.targets.view(-1, 1, 1)
        return self._first_estimates(batch).take_along_dim(targets, dim=2)[..., 0]

    def _shared_terms(self, batch: Batch) -> Tensor:
        return batch.shared(self._method.networks, self._terms)

    def _terms(self, batch: Batch) -> Tensor:
        networks = self._method.networks
        outputs = networks["explainer"](batch)
        if "context" in networks:
            terms: Tensor = networks["context"](outputs, batch.valid)
            return terms
        return (single_terms(outputs) * batch.valid[..., None])[:, None]

    def _slopes(self) -> Tensor:
        """Return the ``(C, F)`` linear map from a pooled vector to log-odds or to values."""
        outputs = self._method.outputs
        slopes = self._method.networks["readout"].get_parameter("weight")
        if outputs.is_regression:
            return (slopes.T * outputs.scale(slopes)).T
        if outputs.is_exclusive and outputs.n_classes == 2:
            # The log-odds of two classes are each other's negative.
            return _TYPICAL_LOG_ODDS * (slopes - slopes.flip(0))
        return _TYPICAL_LOG_ODDS * slopes

    def _saturated(self, log_odds: Tensor, classes: Tensor) -> Tensor:
        if "saturation" not in (networks := self._method.networks):
            return log_odds
        bent: Tensor = networks["saturation"](log_odds / _TYPICAL_LOG_ODDS, classes)
        return _TYPICAL_LOG_ODDS * bent

    def _head(self, batch: Batch) -> _Head:
        slopes, pooling, targets = self._slopes(), self._method.networks["pooling"], batch.targets
        own = slopes[targets]
        if len(slopes) > self._method.outputs.n_classes:
            own = own + (targets == batch.outputs.argmax(dim=1))[:, None] * slopes[-1]
        assert isinstance(pooling, Pooling)
        return lambda x: self._saturated(pooling.project(x, own), targets[:, None])

    def _draw_masks(self, batch: Batch, n: int) -> Tensor:
        """Draw complementary random halves in the first round, and later remove top features."""
        method, valid = self._method, batch.valid[:, None].expand(-1, n, -1)
        if not batch.masks.shape[1]:
            half = torch.rand(valid.shape, device=valid.device) < 0.5
            return torch.stack([half, ~half], dim=2).flatten(1, 2)[:, :n] & valid
        scores = method.outputs.importance(method.score(batch) * batch.valid)[:, None]
        typical = scores.norm(dim=2, keepdim=True) * valid.sum(dim=2, keepdim=True).rsqrt()
        noisy = scores + _EXPLORATION * typical * torch.randn(valid.shape, device=valid.device)
        multiples = torch.empty(valid.shape[:2], device=valid.device).uniform_(*_REMOVED)
        counts = (multiples * count_for(method.report_k, valid)).round()
        return valid & ~top_features(noisy, valid, counts)

    def _loss(self, batch: Batch) -> Tensor:
        terms = self._terms(batch)
        loss = self._query_loss(batch, terms)
        weight = 1 if self._relies_on_gradients else 1 - batch.progress / _GRADIENT_SPAN
        is_taught = batch.is_taught and weight > 0
        return loss + weight * self._gradient_loss(batch, terms) if is_taught else loss

    def _gradient_loss(self, batch: Batch, terms: Tensor) -> Tensor:
        """Return the half-kept effects' cosine distance from the gradients, which have no unit."""
        taught = batch.for_classes(batch.teacher_classes[:, 0])
        effects = _half_kept_effects(terms, self._head(taught), batch.valid)
        effects = (effects + self._first_for_targets(taught)) * batch.valid
        return 1 - F.cosine_similarity(effects, batch.teacher_scores[:, 0]).mean()

    def _query_loss(self, batch: Batch, terms: Tensor) -> Tensor:
        """Return the error in log-odds, for the whole input, its masked queries and no input."""
        outputs, n_classes = self._method.outputs, self._method.outputs.n_classes
        masks = torch.cat([batch.valid[:, None], batch.masks], dim=1)
        logits = torch.cat([batch.outputs[:, None], batch.masked_outputs], dim=1)
        # A focus stays when all else is removed, so that input is no common point of reference.
        has_focus = self._method._given_model.info.has_focus
        if not has_focus:
            masks = F.pad(masks, (0, 0, 0, 1))
            logits = torch.cat([logits, batch.empty_outputs[:, None]], dim=1)
        pooled: Tensor = self._method.networks["pooling"](sums(terms, masks))
        predicted = pooled @ self._slopes().T + outputs.center(logits)
        if predicted.shape[2] > n_classes:
            is_predicted = F.one_hot(logits[:, :1].argmax(dim=2), n_classes)
            predicted = predicted[..., :-1] + is_predicted * predicted[..., -1:]
        classes = torch.arange(n_classes, device=logits.device)
        errors = self._saturated(predicted, classes) - outputs.log_odds(logits)
        if "first_estimate" in self._method.networks:
            errors = errors - (~masks).float() @ self._first_estimates(batch)
        if self._has_many_classes or has_focus:  # Scores need only the changes, which are easier.
            errors = errors - errors.mean(dim=1, keepdim=True)
        if outputs.is_regression:
            return (errors / outputs.scale(errors)).square().mean()
        # Among many classes, those that are likely with or without the mask matter most.
        likely = outputs.probabilities(logits)
        shares = likely + likely[:, :1] + 1 / n_classes
        if self._has_many_classes:
            is_rival = logits[:, :1] >= logits[:, :1].topk(_N_RIVALS).values[..., -1:]
            shares = shares + _RIVAL_WEIGHT * is_rival
        errors = errors / _TYPICAL_LOG_ODDS
        losses = errors.square()
        losses = losses - (errors.abs() - _LARGE_ERROR).relu().square()  # Huber's loss.
        return ((shares * losses).sum(dim=2) / shares.sum(dim=2)).mean()


def _effects(terms: Tensor, head: _Head, kept: Tensor) -> Tensor:
    """Return the log-odds with each feature minus without it, given the ``kept`` others."""
    total, signs = sums(terms, kept[:, None]), torch.where(kept, 1.0, -1.0)
    switched = total.addcmul(signs[..., None], changes(terms, kept), value=-1)
    log_odds = head(torch.cat([total.mT, switched.mT], dim=2).mT)
    return signs * (log_odds[:, :1] - log_odds[:, 1:])


def _half_kept_effects(terms: Tensor, head: _Head, valid: Tensor) -> Tensor:
    """Return each feature's effect on the mean sums of a random half of the others."""
    total, steps = sums(terms, valid[:, None] / 2), changes(terms, valid / 2) / 2
    with_each, without = head(torch.cat([total + steps, total - steps], dim=1)).chunk(2, dim=1)
    return with_each - without


def _gradients(batch: Batch, classes: Tensor) -> Tensor:
    return gate_gradients(batch.runner, batch.features, classes, strict=False).scores


class PerTokenSurrogate:
    """The four hooks of ``method``, which holds all the state."""

    def __init__(self, method: AmortizedAttribution) -> None:
        self._method = method

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        # The masks that a fit draws next then do not depend on the network's size.
        with torch.random.fork_rng(devices=[]):
            spec = self._method._fitted().spec
            has_gradient = GRADIENTS in spec.layers
            return {"tokens": TokenSurrogate(spec.backbone_width, has_gradient=has_gradient)}

    def recipe(self) -> Recipe:
        return Recipe(
            phases=[Phase(self._loss, trains=("tokens",))],
            queries=MaskQueries(draw_masks, per_example=6),
            validation_loss=self._loss,
            learning_rate=1e-2,
            effort=2.0,
            windows=True,
        )

    def score(self, batch: Batch) -> Tensor:
        """Return the mean of two estimated effects: given all other features, and random halves.

        The scores of the single tokens are left in ``batch.token_estimates``.
        """
        value, valid = self._value(batch), batch.valid
        width, device = valid.shape[1], valid.device
        # A feature's draws do not depend on the width, so padding does not change its score.
        draws = np.random.default_rng(0).random((width, _N_HALVES // 2))
        halves = torch.from_numpy(draws < 0.5).T.to(device)
        # Row 0 leaves a subset as it is, and each further row switches one feature.
        switches = torch.eye(width + 1, dtype=torch.bool, device=device)[:, 1:]
        parts = switches.split(max(_MOST_ESTIMATES // batch.states[:, 0, :, 0].numel(), 1))

        def effects(kept: Tensor) -> Tensor:
            values = torch.cat([value((kept ^ part)[None, None]) for part in parts], dim=2)
            return (values[..., :1] - values[..., 1:]) * torch.where(kept, 1, -1)

        given_half = sum(map(effects, torch.cat([halves, ~halves]))) / _N_HALVES
        given_all = effects(torch.ones_like(halves[0]))
        batch.token_estimates = TokenEstimates((given_all + given_half) / 2, value)
        return batch.token_estimates.scores.sum(dim=1)

    def surrogate(self, batch: Batch) -> ValueFunction:
        """Return a function from masks to the sum of the tokens' estimates."""
        value = self._value(batch)
        return lambda keep: value(keep[:, None]).sum(dim=1)

    def _value(self, batch: Batch) -> ValueFunction:
        """Return a function from masks to each token's estimated log-probability."""
        states = TokenStates.of(batch.states, batch.valid)
        value: ValueFunction = self._method.networks["tokens"](states)
        return value

    def _loss(self, batch: Batch) -> Tensor:
        """Return the Cauchy loss of each token's log-probability, over the batch's queries."""
        predicted = self._value(batch)(batch.masks[:, None])
        errors = predicted - batch.masked_tokens.mT[:, : predicted.shape[1]]
        return _SMALL_ERROR * (errors / _SMALL_ERROR).square().log1p().mean()


def draw_masks(batch: Batch, n: int) -> Tensor:
    """Draw complementary pairs of subsets. Halves are the most common, but every size occurs."""
    valid = batch.valid[:, None].expand(-1, (n + 1) // 2, -1)
    shares = torch.rand(*valid.shape[:2], 2, device=valid.device).mean(dim=2)
    counts = 1 + (shares * (valid.sum(dim=2) - 1)).floor()
    kept = top_features(torch.rand(valid.shape, device=valid.device), valid, counts)
    return torch.stack([kept, valid & ~kept], dim=2).flatten(1, 2)[:, :n]


class FastAblation(AmortizedAttribution):
    """Finds the features whose removal changes the prediction most, in one pass of a network.

    The network gives each feature several values and weights. Their weighted means over any subset
    of features predict the model's log-odds for that subset, so removals can be simulated without
    the model. A feature's score is the predicted effect of removing it, averaged over stages in
    which half of the others, or more and more of the top ones, are already removed. This finds
    features that matter only once stronger ones are gone. For the effect of a single removal, pass
    ``readout="ablation"`` to :meth:`explain`.

    Args:
        forward_func: The model to explain, in any form that :class:`AmortizedAttribution` takes.
        k: The count or share of top features that matters most. Training queries and the stages
            of removal concentrate on about this many features. Every feature still gets a score.
        **keywords: ``tokenizer``, ``backbone`` and ``output``, as in :class:`AmortizedAttribution`.
    """

    score_kind = "additive"
    is_class_specific = True
    has_surrogate = True
    _meaning = "the estimated effect of removing it, averaged as other features are removed too"

    def __init__(
        self,
        forward_func: Any,
        *,
        k: int | float = 0.2,
        **keywords: Unpack[ModelKeywords],
    ) -> None:
        super().__init__(forward_func, **keywords)
        self.k = check_k(k)

    @property
    def report_k(self) -> int | float:
        return self.k

    def build_networks(self, factory: NetworkFactory) -> dict[str, nn.Module]:
        return self._design.build_networks(factory)

    def recipe(self) -> Recipe:
        return self._design.recipe()

    def score(self, batch: Batch) -> Tensor:
        return self._design.score(batch)

    def surrogate(self, batch: Batch) -> ValueFunction:
        return self._design.surrogate(batch)

    @property
    def _design(self) -> PerTokenSurrogate | PooledSurrogate:
        """An output that is a sum over written tokens gets an estimate for each token."""
        return (PerTokenSurrogate if self._given_model.info.is_per_token else PooledSurrogate)(self)
