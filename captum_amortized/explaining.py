"""From a stream of inputs to a stream of explanations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from captum_amortized.display.explanation import Explanation
from captum_amortized.features.core import Features
from captum_amortized.inference import Scored
from captum_amortized.models.batch import Batch
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.models.targets import Target, listed_targets, resolve_target
from captum_amortized.refinement.search import Search
from captum_amortized.schemas.interface import Chunk, Corpus, checksum
from captum_amortized.state import FittedState
from captum_amortized.team import Team


@dataclass(frozen=True)
class Request:
    """A fitted method, and how much it may spend on each input beyond the prediction."""

    state: FittedState
    hook: Callable[[Batch], Tensor]
    score_kind: str
    k: int | float
    refine: int = 0

    def score(self, features: Features, targets: Tensor | None, *, predict: bool = False) -> Scored:
        """The scores for ``targets``, or else for the predicted classes."""
        chosen = self.state.oracle.outputs.predicted if targets is None else targets
        scored = self.state.score(self.hook, features, chosen, predict=predict or self.refine > 0)
        if not self.refine:
            return scored
        search = self.search(features, scored, targets)
        search.spend_on_each(self.refine)
        return replace(scored, scores=search.scores())

    def search(self, features: Features, scored: Scored, targets: Tensor | None) -> Search:
        """A search for better top features than those of ``scored``, which has the prediction."""
        assert scored.logits is not None
        answers = (scored.logits, self._classes(scored, targets), scored.scores)
        is_additive = self.score_kind == "additive"
        return Search(self.state.oracle, features, *answers, self.k, is_additive=is_additive)

    def describe(self, chunk: Chunk, scored: Scored, targets: Tensor | None) -> list[Explanation]:
        """A chunk's scores as explanations."""
        classes, outputs = self._classes(scored, targets), self.state.oracle.outputs
        return list(explanations_of(chunk, scored, classes, outputs, self.score_kind))

    def stream(
        self, portions: Iterator[Corpus], target: Target, team: Team
    ) -> Iterator[Explanation]:
        """Explain each portion as it arrives. In a team, each process takes a share of its rows."""
        with team.sharing_errors():
            for portion, targets in with_targets(portions, target, self.state.oracle.outputs):
                _check_alike(portion, targets, team)
                own = self._explain(portion, team.share(torch.arange(portion.size)), targets)
                yield from filter(None, chain.from_iterable(zip_longest(*team.gather(own))))
            _check_alike(None, None, team)

    def _explain(self, portion: Corpus, rows: Tensor, targets: Tensor | None) -> list[Explanation]:
        if not len(rows):
            return []
        chunk, given = portion.load(rows), None if targets is None else targets[rows]
        return self.describe(chunk, self.score(chunk.features, given, predict=given is None), given)

    def _classes(self, scored: Scored, targets: Tensor | None) -> Tensor:
        if targets is not None:
            return targets
        assert scored.logits is not None
        return self.state.oracle.outputs.predicted(scored.logits)


def with_targets(
    portions: Iterator[Corpus], target: Target, outputs: OutputSpace
) -> Iterator[tuple[Corpus, Tensor | None]]:
    """Each portion with its classes, if any are given. A list of them runs alongside the inputs."""
    listed, done = listed_targets(target), 0
    for portion in portions:
        start, done = done, done + portion.size
        if listed is not None and done > len(listed):
            raise ValueError(f"target has {len(listed)} entries, and there are more inputs.")
        own = target if listed is None else listed[start:done]
        yield portion, resolve_target(own, portion.size, outputs)
    if listed is not None and done != len(listed):
        raise ValueError(f"target has {len(listed)} entries for {done} examples.")


def _check_alike(portion: Corpus | None, targets: Tensor | None, team: Team) -> None:
    if team.size > 1 and not team.agree(
        (portion and portion.signature(portion.size), checksum(targets))
    ):
        raise ValueError(
            "With distributed=True every process must be given the same inputs and targets, in the "
            "same order. If each has its own, leave distributed out."
        )


def explanations_of(
    chunk: Chunk, scored: Scored, targets: Tensor, outputs: OutputSpace, score_kind: str
) -> Iterator[Explanation]:
    """One chunk's scores, with its features' names and any predictions."""
    logits = None if scored.logits is None else scored.logits.cpu()
    scores, valid = scored.scores.cpu(), chunk.features.valid.cpu()
    for row, fields in enumerate(_prediction_fields(outputs, logits, targets)):
        own = tuple(scores[row, valid[row]].tolist())
        yield Explanation(scores=own, score_kind=score_kind, **chunk.describe(row), **fields)


def _prediction_fields(
    outputs: OutputSpace, logits: Tensor | None, targets: Tensor
) -> Iterator[dict[str, Any]]:
    labels = outputs.labels
    rows = None if logits is None else outputs.probabilities(logits).tolist()
    for row, target in enumerate(targets.tolist()):
        fields = {"target": 0 if outputs.is_single else target, "label": labels[target]}
        if logits is None or rows is None:
            yield fields
        elif outputs.is_regression:
            yield fields | {"value": rows[row][target]}
        else:
            yield fields | {
                "probability": rows[row][target],
                "predicted_label": labels[int(logits[row].argmax())],
                "probabilities": tuple(rows[row][1:] if outputs.is_single else rows[row]),
            }
