"""From a stream of inputs to a stream of explanations."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from captum_amortized.display.explanation import Explanation
from captum_amortized.inference import Scored
from captum_amortized.models.batch import Batch
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.models.targets import Target, listed_targets, resolve_target
from captum_amortized.schemas.interface import Chunk
from captum_amortized.state import FittedState


def explain_chunks(
    state: FittedState,
    hook: Callable[[Batch], Tensor],
    score_kind: str,
    chunks: Iterator[Chunk],
    target: Target,
) -> Iterator[Explanation]:
    """Explain each chunk as it arrives. A list of targets runs alongside the inputs."""
    outputs, listed, done = state.oracle.outputs, listed_targets(target), 0
    for chunk in chunks:
        features = chunk.features
        start, done = done, done + len(features)
        if listed is not None and done > len(listed):
            raise ValueError(f"target has {len(listed)} entries, and there are more inputs.")
        targets = resolve_target(
            target if listed is None else listed[start:done], len(features), outputs
        )
        scored = state.score(
            hook,
            features,
            outputs.predicted if targets is None else targets,
            predict=targets is None,
        )
        if targets is None:
            assert scored.logits is not None
            targets = outputs.predicted(scored.logits)
        yield from explanations_of(chunk, scored, targets, outputs, score_kind)
    if listed is not None and done != len(listed):
        raise ValueError(f"target has {len(listed)} entries for {done} examples.")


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
