"""From a stream of inputs to a stream of explanations."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from captum_amortized.display.explanation import Explanation
from captum_amortized.features.core import Features
from captum_amortized.features.documents import Window
from captum_amortized.features.encoding import Text
from captum_amortized.features.spans import Span
from captum_amortized.inference import Scored
from captum_amortized.models.batch import Batch
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.models.targets import Target, listed_targets, resolve_target
from captum_amortized.refinement.search import Search
from captum_amortized.schemas.interface import Chunk, Context, Corpus, checksum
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
    windows: bool = False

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
        self, inputs: object, target: Target, context: Context, size: int, team: Team
    ) -> Iterator[Explanation]:
        """Explain the inputs as they arrive. In a team, each process takes ``size`` at a time."""
        portions = self.state.schema.portions(inputs, context, size * team.size)
        return self._stream(portions, target, team)

    def _stream(
        self, portions: Iterator[Corpus], target: Target, team: Team
    ) -> Iterator[Explanation]:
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
        is_long = chunk.truncated & self.windows
        if not is_long.any():
            scored = self.score(chunk.features, given, predict=given is None)
            return self.describe(chunk, scored, given)
        short = iter(self._explain(portion, rows[~is_long], targets))
        return [
            self._in_windows(chunk.describe(i)["text"], None if given is None else given[i])
            if is_long[i]
            else next(short)
            for i in range(len(rows))
        ]

    def _in_windows(self, text: Text, target: Tensor | None) -> Explanation:
        """Explain the mean of the windows' logits, in which each counts by its length."""
        schema, outputs = self.state.schema, self.state.oracle.outputs
        windows = schema.windows(text)
        rows = torch.arange(len(windows))
        chunk = schema.corpus([window.text for window in windows], Context()).load(rows)
        given = None if target is None else target.expand(len(rows))
        scored = self.score(chunk.features, given, predict=True)
        assert scored.logits is not None
        shares = torch.tensor([window.share for window in windows])
        logits, scores = shares[None] @ scored.logits.cpu(), scored.scores
        classes = outputs.predicted(logits) if given is None else given[:1]
        # A window that predicts otherwise than the whole was scored for another class.
        if len(others := rows[self._classes(scored, given).cpu() != classes]):
            again = self.score(chunk.features.take(others), classes.expand(len(others))).scores
            scores[others, : again.shape[1]] = again
        if self.score_kind == "additive":
            scores = scores * shares[:, None]
        parts = self.describe(chunk, replace(scored, scores=scores), classes.expand(len(rows)))
        fields = next(_prediction_fields(outputs, logits, classes))
        return replace(_joined(parts, windows), text=text, **fields)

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


def _joined(parts: list[Explanation], windows: list[Window]) -> Explanation:
    """The windows' features in their places. The shorter text of a pair is in every window."""
    found: defaultdict[tuple[int, Span, str], list[float]] = defaultdict(list)
    for part, window in zip(parts, windows, strict=True):
        located = zip(part.segments or (), part.offsets or (), part.features, strict=True)
        for (segment, (start, end), feature), score in zip(located, part.scores, strict=True):
            shift = window.start if segment == window.segment else 0
            found[segment, (start + shift, end + shift), feature].append(score)
    places, combine = sorted(found), sum if parts[0].score_kind == "additive" else fmean
    return replace(
        parts[0],
        segments=tuple(segment for segment, _, _ in places),
        offsets=tuple(span for _, span, _ in places),
        features=tuple(feature for _, _, feature in places),
        scores=tuple(combine(found[place]) for place in places),
        truncated=any(part.truncated for part in parts),
    )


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
        fields |= chunk.describe(row) | chunk.draw(row, scores[row])
        yield Explanation(scores=own, score_kind=score_kind, **fields)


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
