"""Dividing a fit's queries and memory among its examples."""

from dataclasses import dataclass, replace

import torch

from captum_amortized.features.core import Features
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.report.judging import QUERIES_PER_JUDGED_EXAMPLE
from captum_amortized.team import Team
from captum_amortized.training.recipe import Recipe

#: What the model reads in a default fit: under three minutes of DistilBERT on two cores.
TOKEN_BUDGET = 240_000
#: The most that the cached inputs, hidden states and masks may take.
CACHE_BYTES = 2**30
FEWEST_QUERIES = 100
#: How often early stopping may ask the model for its opinion.
JUDGED_CHECKS = 10

_MOST_HELD_OUT = 200
_MOST_MASKS = 128
_FEWEST_LESSONS = 20


@dataclass(frozen=True)
class Price:
    """What one example's lesson costs, and whether a second would come out differently."""

    queries: int
    tokens: float
    is_noisy: bool


@dataclass(frozen=True)
class Budget:
    """A fit's limits.

    Attributes:
        max_queries: The most examples that the model may be run on.
        masks_wanted: The method's masked queries per example.
        judged: Whether early stopping spends queries.
        price: What a lesson costs, if the method takes any.
        whole_cost: What a whole input costs, as a multiple of one that is trained on.
        n_shares: Among how many processes the fit is divided. The limits are those of one.
        fewest: The queries below which one process's share must not fall.
    """

    max_queries: int
    masks_wanted: int
    judged: bool
    price: Price | None = None
    whole_cost: float = 1.0
    n_shares: int = 1
    fewest: int = FEWEST_QUERIES

    @classmethod
    def plan(
        cls,
        model: ExplainedModel,
        whole: Features,
        sample: Features,
        recipe: Recipe,
        max_queries: int | None,
        price: Price | None = None,
    ) -> "Budget":
        """The user's limit, or else as many queries like the method's as fit the token budget.

        ``sample`` is what would be trained on of the inputs ``whole``.
        """
        cost, whole_cost = (float(model.costs(x).float().mean()) for x in (sample, whole))
        masks = recipe.queries.per_example if recipe.queries else 0
        queries, tokens = (0, 0.0) if price is None else (price.queries, price.tokens)
        fewest = FEWEST_QUERIES
        if max_queries is None:
            savings = model.feature_costs(sample)
            masked = cost if savings is None else cost - float(savings.sum()) / len(sample) / 2
            tokens_per_query = (cost + masks * masked + tokens) / (1 + masks + queries)
            fewest += _FEWEST_LESSONS * queries
            max_queries = max(int(recipe.effort * TOKEN_BUDGET / tokens_per_query), fewest)
        return cls(
            max_queries, masks, recipe.validation_loss is None, price, whole_cost / cost, 1, fewest
        )

    def divided(self, team: Team) -> "Budget":
        """One process's share of the first one's budget."""
        total = team.follow(self)
        share = max(total.max_queries // team.size, total.fewest)
        return replace(total, max_queries=share, n_shares=team.size)

    @property
    def queries_each(self) -> int:
        """The queries that an example takes after it has been read."""
        return self.masks_wanted + (self.price.queries if self.price else 0)

    def pool_size(self, sample: Features, state_width: int) -> int:
        """How many examples to prepare: twice as many as can be trained on, if they fit."""
        elements = sum(x[0].numel() * x.element_size() for x in sample.inputs)
        per_row = (x for x in (*sample.baselines, *sample.groups) if len(x) > 1)
        elements += sum(x[0].numel() * x.element_size() for x in per_row)
        states = 2 * state_width * float(sample.valid.sum(dim=1).float().mean())
        masks = (self.masks_wanted + 4 * bool(self.price)) * sample.valid.shape[1]
        affordable = min(2 * self.max_queries // (1 + self.queries_each), self.max_queries)
        # Windows leave half of the room to the whole texts that they are cut from and judged on.
        room = CACHE_BYTES / min(self.whole_cost, 2)
        return max(min(affordable, int(room / (elements + states + masks))), 3)

    def n_reported(self, available: int) -> int:
        """How many examples the report is measured on."""
        return self._held_out(available, round(QUERIES_PER_JUDGED_EXAMPLE * self.whole_cost))

    def n_stopping(self, available: int) -> int:
        """How many examples early stopping is measured on."""
        return self._held_out(available, 1 + self.queries_each + self.stopping_queries(1))

    def stopping_queries(self, n_stopping: int) -> int:
        """What early stopping's trials cost."""
        return 2 * JUDGED_CHECKS * n_stopping if self.judged else 0

    def masks_per_example(self, affordable: int, features: Features, n_classes: int) -> int:
        """As many masks as the queries and a quarter of the memory allow, in pairs."""
        room = CACHE_BYTES // 4 // (len(features) * (features.valid.shape[1] + 4 * n_classes))
        count = min(affordable, max(min(room, _MOST_MASKS), self.masks_wanted))
        return count - count % 2 if count > 1 else count

    def _held_out(self, available: int, queries_each: int) -> int:
        most = _MOST_HELD_OUT // self.n_shares
        return max(min(available // 10, most, self.max_queries // 6 // queries_each), 1)


def across_classes(classes: torch.Tensor, count: int) -> torch.Tensor:
    """``count`` rows, taken from each class in turn for as long as it has any."""
    order = classes.argsort(stable=True)
    sizes = classes.bincount()
    turns = torch.arange(len(classes)) - (sizes.cumsum(dim=0) - sizes)[classes[order]]
    return order[turns.argsort(stable=True)[:count]]
