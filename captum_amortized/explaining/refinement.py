"""Refining scores with real queries. ``queries`` and ``refine`` both spend them here."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.core.batch import Scored, Surrogate, SurrogatePart
from captum_amortized.core.features import Features, count_for, top_features, top_share
from captum_amortized.core.model import VALUE_GATES
from captum_amortized.core.precision import autocast_suspended
from captum_amortized.core.runner import QueryRunner
from captum_amortized.errors import NoGradientError
from captum_amortized.explaining.describing import MOST_ENUMERATED, ablation, shapley
from captum_amortized.explaining.posterior import Posterior, normal
from captum_amortized.gates import GRADIENT_QUERIES, gate_gradients
from captum_amortized.metrics.removal import Outcome
from captum_amortized.report.check import target_log_odds

# What each turn asks, in a cycle: remove the top features, keep only those, or remove a random
# half and then the other. The numbers are multiples of k.
_REMOVE, _KEEP, _HALF, _OTHER_HALF = range(4)
_HALVES = ((_HALF, 0), (_OTHER_HALF, 0))
_TURNS = (
    *((_REMOVE, 1), (_REMOVE, 0.5), *_HALVES, *_HALVES, (_REMOVE, 1), (_REMOVE, 0.25)),
    *(*_HALVES, *_HALVES, (_REMOVE, 0.5), (_KEEP, 1), *_HALVES),
)
# The sizes at which the best set found is ranked highest, in this order.
_RANKED = (1, 0.5, 0.25)
_CANDIDATES = 8
# A gradient is worth its cost from this many queries on, if the scores did not come from one.
_FEWEST_FOR_GRADIENT = 4
# In a second gradient, the gates of the top features are lower by this factor.
_LOWERING = 0.1
# After this many answers, that gradient only proposes sets, and the answers rank the features.
_FEWEST_WITHOUT_GUIDE = 8
# With more features than this for each query, whole documents are removed first.
_FEATURES_PER_QUERY = 3
# A shared budget leaves an input once a removal leaves less than this share of its probability.
_MIN_REMAINING = 0.01
_MAX_ELEMENTS = 2**20
_TINY = 1e-12


class Search:
    """Corrects scores with the model's answers, and looks for better top features.

    Random halves correct all the scores. The other queries are Thompson sampling over the top sets.

    Args:
        scored: The first scores, with the model's logits and any surrogate and confidence.
        targets: The ``(N,)`` classes to explain.
        k: The count or share of top features that matters most.
        is_additive: Whether the scores are signed effects. The answers then correct their values.
            Other scores have no unit, so they are only reordered.

    Attributes:
        spent: How many queries each example has had.
    """

    def __init__(
        self,
        runner: QueryRunner,
        features: Features,
        scored: Scored,
        targets: Tensor,
        k: int | float,
        *,
        is_additive: bool,
    ) -> None:
        assert scored.logits is not None
        self._runner, self._features, self._scored = runner, features, scored
        self._valid = (features.removable() if is_additive else features.valid).cpu()
        self._logits, self._targets = scored.logits.cpu(), targets.cpu()
        self._scores, self._is_additive = scored.scores.cpu(), is_additive
        self._before = target_log_odds(runner.outputs, scored.logits, targets)
        self._sizes, self._k = self._valid.sum(dim=1), k
        self._removed, self._drops = self._valid[:, None][:, :0], self._scores[:, :0]
        self._is_ablated = torch.zeros(len(features), dtype=torch.bool)
        self._expected, self._guide = self._drops, self._scores
        self.spent, self._n_asked, self._turn = torch.zeros(3, len(features), dtype=torch.long)
        self._remaining = (self._counts(1) < self._sizes).float()  # 0 if all are selected.
        share = top_share(self._ranked(self._scores), self._top(self._scores))
        known = scored.confidence
        self._confidence = share if known is None else share.where(known.isnan(), known)

    def uncertainty(self) -> Tensor:
        """Return each example's priority for another query; 0 if there is nothing to gain.

        The priority is the share of the target's probability that the best removal so far leaves,
        divided by the queries spent. Examples without any query rank above all others. Among them,
        those with the lowest confidence come first or, if there is none, those whose top features
        hold the smallest share of the positive scores.
        """
        has_new_sets = self._turn - self._n_asked < len(_TURNS)
        left = self._remaining * (self._remaining >= _MIN_REMAINING) * has_new_sets
        priority: Tensor = torch.where(self.spent == 0, 2 - self._confidence, 1 / self.spent)
        return priority.mul(left)

    @autocast_suspended()
    def spend_on_each(self, queries: int, readout: str | None = None) -> None:
        """Spend up to ``queries`` on each example. Where exact answers fit, ask only for those."""
        is_open = self._sizes > 0
        if self._is_additive:
            is_open &= ~self._ask_for_exact(queries, readout)
            if is_open.any():
                self._add_gradient(is_open.nonzero()[:, 0], queries)
        # A turn is lost if it finds no new set, so small inputs get more turns than queries.
        for turns in chain((1, 1, 2, 4), repeat(8, (3 * queries + 7) // 16)):
            if len(rows := (is_open & (self.spent < queries)).nonzero()[:, 0]):
                self.step(rows, turns, queries)

    @autocast_suspended()
    def step(self, rows: Tensor, turns: int, most: int) -> None:
        """Take some turns for each row, up to a total of ``most`` queries for it."""
        proposed = []
        for turn in self._turn[rows].unique().tolist():
            for part in self._batches(rows[self._turn[rows] == turn]):
                proposed.append((part, self._propose(part, range(turn, turn + turns))))
        self._turn[rows] += turns
        rows, sets = map(torch.cat, zip(*proposed, strict=True))
        self._ask(rows, sets, most)

    @autocast_suspended()
    def result(self) -> Scored:
        """Return the corrected scores and surrogate. Corrected ones have no known confidence."""
        scores, parts = self._scores.clone(), []
        for rows in self._batches(torch.arange(len(scores))):
            posterior = self._posterior(rows)
            value = partial(self._value, rows, posterior)
            parts.append(SurrogatePart(rows, self._valid[rows], value))
            scores[rows] = self._corrected(rows, posterior)
            if (is_ablated := self._is_ablated[rows, None]).any():
                scores[rows] = ablation(value, self._valid[rows]).where(is_ablated, scores[rows])
            is_exact = (self._n_asked[rows] + 1).log2() == self._sizes[rows]
            if self._is_additive and is_exact.any():
                exact = shapley(value, self._valid[rows] & is_exact[:, None])
                scores[rows] = exact.where(is_exact[:, None], scores[rows])
        if (confidence := self._scored.confidence) is not None:
            confidence = confidence.where(self.spent == 0, torch.nan)
        surrogate = self._scored.surrogate and Surrogate(parts, scores.shape[1])
        scores = scores.to(self._features.device)
        return replace(self._scored, scores=scores, confidence=confidence, surrogate=surrogate)

    def _ask_for_exact(self, queries: int, readout: str | None) -> Tensor:
        """Query all subsets if they fit, or for ablation the strongest single removals.

        Returns which examples then need no other query.
        """
        places = (self._valid.cumsum(dim=1) - 1).clamp(min=0)[:, None]
        is_small = self._sizes <= min((queries + 1).bit_length() - 1, MOST_ENUMERATED)
        if len(rows := is_small.nonzero()[:, 0]):
            numbers = torch.arange(1, 2 ** max(int(self._sizes[rows].max()), 1))[:, None]
            self._ask(rows, (numbers >> places[rows] & 1).bool(), queries)
        # With hardly a query to spare, single removals are the surest too: if nothing is known, or
        # for an answer, which follows a few of its sentences and not their number.
        is_blind = ~self._scores.any(dim=1) & (self._sizes <= queries)
        is_tight = (is_blind | self._runner.model.info.is_per_token) & (queries < 2 * self._sizes)
        self._is_ablated = is_ablated = ~is_small & (is_tight | (readout == "ablation"))
        if len(rows := is_ablated.nonzero()[:, 0]):
            leads = self._scores[rows] if readout else self._after_documents(rows, queries)
            ranks = _ranking(leads.abs(), self._valid[rows]).argsort(dim=1)[:, None]
            self._ask(rows, ranks == torch.arange(min(queries, ranks.shape[2]))[:, None], queries)
        return is_small | is_ablated

    def _after_documents(self, rows: Tensor, queries: int) -> Tensor:
        """Remove a long context's leading documents, and return leads for single removals.

        That takes up to half of the queries. A document that was removed shares its real effect
        among its features, in proportion to their scores.
        """
        scores, sections = self._scores[rows].abs() + _TINY, self._features.sections()
        if sections is None:
            return scores
        is_long = self._sizes[rows] > _FEATURES_PER_QUERY * queries
        members = F.one_hot(sections.cpu()[rows]).mT.bool() & self._valid[rows, None]
        totals = (members * scores[:, None]).sum(dim=2)
        leading = totals.topk(min(queries // 2, totals.shape[1])).indices[..., None]
        self._ask(rows, members.take_along_dim(leading, dim=1) & is_long[:, None, None], queries)
        removed = self._removed[rows] * scores[:, None]
        shares = removed / removed.sum(dim=2, keepdim=True).clamp(min=_TINY)
        measured = (shares * self._drops[rows, :, None]).sum(dim=1)
        return measured.where(removed.any(dim=1), scores)

    def _add_gradient(self, rows: Tensor, queries: int) -> None:
        """Average the scores with a gate gradient, if the model has one and the budget allows.

        If they are a gradient already, a second one hides their top, to find the features that
        stand in for it. That guides only the choice of top features.
        """
        is_second = (levels := self._scored.levels) is not None
        fewest = GRADIENT_QUERIES + 1 if is_second else _FEWEST_FOR_GRADIENT
        if (self._runner.model.info.gate_level or 1) >= VALUE_GATES or queries < fewest:
            return
        features, scores = self._features.take(rows), self._scores[rows]
        top = self._top(self._scores)[rows, : features.valid.shape[1]]
        level = None if levels is None else levels[rows, None] * _LOWERING**top
        with suppress(NoGradientError):
            found = gate_gradients(self._runner, features, self._targets[rows], level, strict=False)
            other = F.pad(found.scores.cpu(), (0, scores.shape[1] - top.shape[1]))
            other = F.normalize(other, dim=1) * scores.norm(dim=1, keepdim=True)
            self._guide = self._scores.index_put((rows,), (scores + other) / 2)
            self._scores = self._scores if is_second else self._guide
            self.spent[rows] += GRADIENT_QUERIES

    def _ask(self, rows: Tensor, sets: Tensor, most: int) -> None:
        """Query those of each row's ``(n, m, d)`` sets that are new, and record the answers."""
        sets = sets & self._valid[rows, None]
        is_new = ~(_same(sets, sets).tril(-1).any(dim=2) | self._is_known(rows, sets))
        order = is_new.cumsum(dim=1) - 1
        which, chosen = (is_new & (self.spent[rows, None] + order < most)).nonzero(as_tuple=True)
        if not len(which):
            return
        expected, sets = self._expected_drops(rows, sets)[which, chosen], sets[which, chosen]
        rows, places = rows[which], self._n_asked[rows[which]] + order[which, chosen]
        missing = max(int(places.max()) + 1 - self._drops.shape[1], 0)
        self._removed = F.pad(self._removed, (0, 0, 0, missing))
        self._drops, self._expected = (
            F.pad(x, (0, missing)) for x in (self._drops, self._expected)
        )
        after = self._runner.predict(self._features, ~sets, rows).cpu()
        outcome = Outcome(self._runner.outputs, self._logits[rows], after, self._targets[rows])
        drops = self._before[rows] - target_log_odds(outcome.outputs, after, outcome.targets)
        self._removed[rows, places], self._expected[rows, places] = sets, expected
        self._drops[rows, places] = drops if self._is_additive else outcome.log_odds_drop()
        for count in (self.spent, self._n_asked):
            count += rows.bincount(minlength=len(count))
        if not self._runner.outputs.is_regression:
            left = outcome.probability() / (outcome.probability() + outcome.drop()).clamp(min=_TINY)
            is_top = sets.sum(dim=1) <= self._counts(1, rows)
            self._remaining.scatter_reduce_(0, rows, left.where(is_top, 1), "amin")

    def _propose(self, rows: Tensor, turns: range) -> Tensor:
        """Return a set to remove for each row and turn."""
        posterior, valid, found = self._posterior(rows), self._valid[rows, None], []
        mean = self._guided(rows, posterior)[:, None]
        for turn in turns:
            move, multiple = _TURNS[turn % len(_TURNS)]
            if move in (_HALF, _OTHER_HALF):
                found.append(self._half(rows, turn))
                continue
            draws = torch.cat([mean, mean + posterior.deviations(_CANDIDATES, turn)], dim=1)
            sets = top_features(self._ranked(draws), valid, self._counts(multiple, rows)[:, None])
            sets = sets if move == _REMOVE else valid & ~sets
            drops = self._ranked(self._before[rows, None] - self._value(rows, posterior, ~sets))
            promise = drops if move == _REMOVE else -drops
            promise[:, 0] += 0 if turn else torch.inf  # The first scores' own choice comes first.
            best = promise.masked_fill(self._is_known(rows, sets), -torch.inf).argmax(dim=1)
            found.append(sets[torch.arange(len(rows)), best])
        return torch.stack(found, dim=1)

    def _half(self, rows: Tensor, turn: int) -> Tensor:
        """Return a half, or on an odd turn the other. Halves follow the rows of a Hadamard matrix.

        They then tell the features apart with fewer queries than random ones, the strongest first.
        """
        valid, width = self._valid[rows], self._valid.shape[1]
        number = sum(_TURNS[i % len(_TURNS)][0] == _HALF for i in range(turn + 1))
        signs = torch.tensor([(-1) ** (i & number).bit_count() for i in range(width)])
        keys = 10 * signs * normal(1, width, 0, 3)[0].sign() + normal(1, width, number, 4)[0]
        ranks = _ranking(self._scores[rows].abs(), valid).argsort(dim=1)
        return top_features(keys[ranks], valid, self._sizes[rows] / 2) ^ bool(turn % 2)

    def _corrected(self, rows: Tensor, posterior: Posterior) -> Tensor:
        """Return the posterior means, moved as little as it takes to rank the best sets highest.

        A set's merit is the fall that it caused, plus its share of the highest possible scores.
        """
        scores, valid, outputs = self._scores[rows], self._valid[rows], self._runner.outputs
        means = (self._unit(rows) * scores + posterior.weights).to(scores)
        is_early = self._n_asked[rows, None] < _FEWEST_WITHOUT_GUIDE
        guide = self._guided(rows, posterior).to(scores).where(is_early, means)
        before, drops = self._before[rows, None], F.pad(self._drops[rows], (0, 1))
        falls = before.sigmoid() - (before - drops).sigmoid()
        falls = F.normalize(drops, torch.inf) if outputs.is_regression else falls
        for multiple in () if self._is_additive and outputs.ranks_by_magnitude else _RANKED:
            counts = self._counts(multiple, rows)
            # The last set is the guide's own. If it was not tried, it is taken to do nothing.
            sets = torch.cat([self._removed[rows], top_features(guide, valid, counts)[:, None]], 1)
            sums = (sets * guide[:, None]).sum(dim=2)
            merits = falls + sums / sums[:, -1:].abs().clamp(min=_TINY)
            merits[:, -1] -= torch.where(_same(sets[:, -1:], sets).sum(dim=(1, 2)) > 1, 2, 0)
            best = merits.masked_fill(sets.sum(dim=2) != counts[:, None], -torch.inf).argmax(dim=1)
            means = separated(means, sets[torch.arange(len(rows)), best], valid)
        means = means if self._is_additive else reassigned(scores, means, valid)
        return means.where(self.spent[rows, None] >= 2 - self._is_additive, scores)

    def _posterior(self, rows: Tensor) -> Posterior:
        scores, count = self._scores[rows].double(), int(self._n_asked[rows].max())
        prior = F.normalize(scores, dim=1) * self._sizes[rows, None].sqrt()
        surprises = self._drops[rows] - self._unit(rows) * self._expected[rows]
        return Posterior(
            prior, self._valid[rows], self._removed[rows, :count], surprises[:, :count]
        )

    def _guided(self, rows: Tensor, posterior: Posterior) -> Tensor:
        return self._unit(rows) * self._guide[rows] + posterior.weights

    def _unit(self, rows: Tensor) -> Tensor:
        """Return the log-odds for a score of 1. Without a unit, the top adds up to the output."""
        if self._is_additive:
            return torch.ones(len(rows), 1)
        total = (self._scores[rows] * self._top(self._scores)[rows]).sum(dim=1, keepdim=True)
        return self._before[rows, None].abs() / total.clamp(min=_TINY)

    def _value(self, rows: Tensor, posterior: Posterior, keep: Tensor) -> Tensor:
        """Return the estimated log-odds with only ``(n, m, d)`` sets of features kept."""
        sets = self._valid[rows, None] & ~keep
        drops = self._unit(rows) * self._expected_drops(rows, sets) + posterior.mean(sets)
        return self._before[rows, None] - drops.float()

    def _expected_drops(self, rows: Tensor, sets: Tensor) -> Tensor:
        """Return the drops that were expected, before any query, of removing some sets."""
        first = self._scored.scores.cpu()[rows]
        drops = (sets.to(first) @ self._scores[rows, :, None])[..., 0]
        if (surrogate := self._scored.surrogate) is None:
            return drops
        added = drops - (sets.to(first) @ first[..., None])[..., 0]  # By a gradient.
        return self._before[rows, None] - surrogate(~sets, rows) + added

    def _is_known(self, rows: Tensor, sets: Tensor) -> Tensor:
        return _same(sets, self._removed[rows]).any(dim=2) | ~sets.any(dim=2)

    def _counts(self, multiple: float, rows: Tensor | slice = slice(None)) -> Tensor:
        k = self._k * multiple
        k = math.ceil(k) if isinstance(self._k, int) else min(k, 1.0)
        return count_for(k, self._features.valid.cpu()[rows]).minimum(self._sizes[rows])

    def _top(self, scores: Tensor) -> Tensor:
        return top_features(self._ranked(scores), self._valid, self._counts(1))

    def _ranked(self, scores: Tensor) -> Tensor:
        return self._runner.outputs.importance(scores) if self._is_additive else scores

    def _batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        _, n, d = self._removed.shape
        size = max(_MAX_ELEMENTS // ((n + _CANDIDATES) * (d + n + _CANDIDATES)), 1)
        return tuple(rows.split(size))


def _same(first: Tensor, second: Tensor) -> Tensor:
    """Return ``(N, m, n)``: true where one of ``m`` sets equals one of ``n`` others."""
    return (2.0 * first - 1) @ (2.0 * second - 1).mT == first.shape[2]


def separated(values: Tensor, chosen: Tensor, valid: Tensor) -> Tensor:
    """Return values in which the ``chosen`` rank highest. Those out of order meet in the middle."""
    others = valid & ~chosen
    lowest = values.masked_fill(~chosen, torch.inf).amin(dim=1, keepdim=True)
    highest = values.masked_fill(~others, -torch.inf).amax(dim=1, keepdim=True)
    middle = (lowest + highest) / 2
    gap = (
        4 * torch.finfo(values.dtype).eps * values.abs().amax(dim=1, keepdim=True).clamp(min=_TINY)
    )
    raised = torch.where(chosen, values.maximum(middle + gap), values)
    return torch.where(others, values.minimum(middle - gap), raised)


def reassigned(values: Tensor, estimates: Tensor, valid: Tensor) -> Tensor:
    """Hand the same values out again, in order of the estimates."""
    order = _ranking(estimates, valid)
    falling = _without_ties(values.gather(1, _ranking(values, valid)), valid.sum(dim=1))
    return falling.gather(1, order.argsort()) * valid


def _ranking(scores: Tensor, valid: Tensor) -> Tensor:
    return scores.masked_fill(~valid, -torch.inf).argsort(dim=1, descending=True, stable=True)


def _without_ties(values: Tensor, sizes: Tensor) -> Tensor:
    """Break ties in descending rows of ``sizes`` values, by adding tiny amounts."""
    has_next = torch.arange(1, values.shape[1] + 1) < sizes[:, None]
    is_tied = F.pad(values.diff(dim=1) == 0, (0, 1)) & has_next
    step = values.abs().amax(dim=1, keepdim=True).clamp(min=_TINY) * torch.finfo(values.dtype).eps
    return values + 2 * step * is_tied.flip(1).cumsum(dim=1).flip(1)
