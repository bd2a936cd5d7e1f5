"""Making sure that the explained prediction is the one that the user's own call gives.

``Shortcuts`` compares each faster way of calling a model with the plain call, before it is used.
``check_own_calls`` compares the explained model with the object around it, such as a pipeline. It
runs at every fit and every load, after ``check_reproduced``.
"""

import copy
import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from captum_amortized.core.modules import calling, is_pipeline, name_of
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import is_half_precision, values_differ
from captum_amortized.core.scope import is_out_of_memory
from captum_amortized.errors import warn

T = TypeVar("T")

#: Labels with their scores. A label may occur twice, as in ImageNet.
Scores = Sequence[tuple[str, float]]

N_CHECKED = 4

# An accelerator may multiply float32 with fewer digits.
_ROUNDING, _ACCELERATOR_ROUNDING = 2e-4, 5e-3
_SCORE_TOLERANCE, _COARSE_SCORE_TOLERANCE = 1e-3, 0.05
_LONG_INPUTS = tuple(2**n for n in range(10, 24))
_LENGTH_SETTING = re.compile("window|chunk_size|position_embeddings")
_CALL_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_STEPS = ("__call__", "preprocess", "_forward", "postprocess")

_KINDS = {"regression": "regression", "multi_label_classification": "multilabel"}
# A custom postprocess is tried on logits in which one class leads by each of these margins.
_MARGINS, _N_CLASSES_TRIED = (0.2, 1.0, 3.0, 8.0), 16


class OtherPredictionError(ValueError):
    """The user's own object gives another prediction than the one that would be explained."""


class OwnCall(NamedTuple):
    """What the user's own object makes of one input, beside what would be explained.

    Attributes:
        source: That object, such as a pipeline.
        given: The input.
        own: Its scores, for all labels or only the best; or the ids that it gives its model.
        explained: The scores for all labels, or the ids, on the explainer's side.
    """

    source: Any
    given: object
    own: Scores | Tensor
    explained: Scores | Tensor

    def difference(self, *, coarse: bool = False) -> str | None:
        """Say how the two sides differ, if they do. ``coarse`` allows for half precision."""
        if isinstance(self.own, Tensor) or isinstance(self.explained, Tensor):
            is_same = torch.equal(*(torch.as_tensor(x).cpu() for x in (self.own, self.explained)))
            return None if is_same else "reads other tokens than those to be explained"
        label, best = max(self.explained, key=lambda pair: pair[1])
        slack = _COARSE_SCORE_TOLERANCE if coarse else _SCORE_TOLERANCE
        slack *= max(1, *(abs(x) for _, x in self.explained))
        matched = [
            [x for name, x in self.explained if name == own_label and _is_near(x, score, slack)]
            for own_label, score in self.own
        ]
        if all(matched) and max(map(max, matched)) >= best - slack:
            return None
        own_label, score = max(self.own, key=lambda pair: pair[1])
        return (
            f"gives {own_label!r} with a score of {score:.4f}, and the prediction to be explained "
            f"is {label!r} with {best:.4f}"
        )


def _is_near(exact: float, shown: float, slack: float) -> bool:
    return abs(exact - shown) <= slack or round(exact, 2) == shown


def check_own_calls(calls: Iterable[OwnCall], dtype: torch.dtype) -> None:
    """Raise at the first of a model's ``check`` results whose two sides differ."""
    with torch.no_grad(), torch.random.fork_rng([]):
        for call in calls:
            if difference := call.difference(coarse=is_half_precision(dtype)):
                name = "pipeline" if is_pipeline(call.source) else name_of(call.source)
                raise OtherPredictionError(
                    f"The {name} {difference}, for {call.given!r:.60}. {_cause(call.source)} To "
                    "explain its answers as they are, pass a function that calls it and returns a "
                    "score for each class."
                )


def custom_steps(pipeline: Any) -> list[str]:
    """Return the names of the pipeline's methods that the user has replaced."""
    modules = {name: str(getattr(getattr(pipeline, name), "__module__", "")) for name in _STEPS}
    return [name for name, module in modules.items() if not module.startswith("transformers.")]


def _cause(source: Any) -> str:
    if not is_pipeline(source):
        return "Its prompt, or a step before its tokenizer or after its model, is not supported."
    settings = source._preprocess_params | source._postprocess_params
    public = {name: x for name, x in settings.items() if not name.startswith("_")}
    steps = custom_steps(source)
    cause = f"own {' and '.join(steps)}" if steps else f"settings, {public}"
    return f"The difference comes from the pipeline's {cause}."


class Shortcuts:
    """The ways of calling a model, numbered from the fastest to the plain call, which is last.

    A way is taken only after it has given the plain call's outputs: in a trial, in the first real
    call, and in the first call of each further range of lengths. The ranges end at powers of two,
    and wherever the model's config names a length, since a model may work differently beyond it.

    Args:
        plain: The number of the plain call.
        config: The model's Hugging Face config, if it has one.
        scale: Outputs that are smaller than this count as this large, for the tolerance.
    """

    def __init__(self, plain: int, config: Any = None, scale: float = 0.0) -> None:
        settings = {} if config is None else config.get_text_config().to_dict()
        settings |= settings.get("rope_parameters") or {}
        named = (x for name, x in settings.items() if _LENGTH_SETTING.search(name))
        self._edges = sorted({*_LONG_INPUTS, *(x for x in named if isinstance(x, int))})
        self._plain, self._scale = plain, scale
        self._ways: dict[Hashable, int] = {}

    def choose(
        self,
        situation: Hashable,
        trial: Callable[[int], Sequence[Tensor] | Tensor],
        *,
        half: bool,
        fastest: int = 0,
    ) -> int:
        """Return the fastest way in which ``trial`` gives the plain outputs. It is tried once."""
        if situation not in self._ways:
            with torch.no_grad(), torch.random.fork_rng([]):
                expected = _flat(trial(self._plain)) if fastest < self._plain else torch.empty(0)
                agreeing = self._agreeing(trial, _flat, expected, fastest, half)
                self._ways[situation] = next((way for way, _ in agreeing), self._plain)
        return self._ways[situation]

    def ranges(self, lengths: Sequence[int]) -> list[list[int]]:
        """Return the rows in each range of lengths."""
        found = defaultdict[int, list[int]](list)
        for row, length in enumerate(lengths):
            found[bisect_left(self._edges, length)].append(row)
        return list(found.values())

    def known(self, situation: Hashable, lengths: Sequence[int], *, half: bool) -> int | None:
        """Return the way that ``check`` has found for rows of such lengths, if it has."""
        return self._ways.get(self._key(situation, lengths, half))

    def check(
        self,
        situation: Hashable,
        run: Callable[[int, list[int]], T],
        outputs: Callable[[T], Sequence[Tensor] | Tensor],
        lengths: Sequence[int],
        *,
        half: bool,
        fastest: int = 0,
    ) -> T:
        """Return ``run(way, rows)`` for all rows, in the fastest way that is known to be right.

        For a new range of ``lengths``, the shortest and the longest row are also run plainly, and
        their ``outputs`` are compared.
        """
        rows, key = list(range(len(lengths))), self._key(situation, lengths, half)
        extremes = sorted({pick(rows, key=lengths.__getitem__) for pick in (min, max)})

        def compared(result: T) -> Tensor:
            found = outputs(result)
            return _flat([found[i] for i in extremes])

        if key not in self._ways and fastest < self._plain:
            expected = _flat(outputs(run(self._plain, extremes)))
            attempts = self._agreeing(lambda way: run(way, rows), compared, expected, fastest, half)
            for self._ways[key], result in attempts:
                return result
        return run(self._ways.setdefault(key, self._plain), rows)

    def _key(self, situation: Hashable, lengths: Sequence[int], half: bool) -> Hashable:
        return situation, half, *(bisect_left(self._edges, pick(lengths)) for pick in (min, max))

    def _agreeing(
        self,
        run: Callable[[int], T],
        compared: Callable[[T], Tensor],
        expected: Tensor,
        fastest: int,
        half: bool,
    ) -> Iterator[tuple[int, T]]:
        tolerance = _ROUNDING if expected.is_cpu else _ACCELERATOR_ROUNDING
        for way in range(fastest, self._plain):
            try:
                found = compared(result := run(way))
            except _CALL_ERRORS as error:  # Such as a decoder's refusal to pad.
                if is_out_of_memory(error):
                    raise
                continue
            if not values_differ(expected, found, half=half, tolerance=tolerance, size=self._scale):
                yield way, result


def _flat(rows: Sequence[Tensor] | Tensor) -> Tensor:
    return torch.cat([row.detach().flatten() for row in rows])


@dataclass(frozen=True)
class Head:
    """What a Hugging Face classifier's logits mean.

    Attributes:
        kind: As in the ``output`` keyword.
        names: The name of each output.
        scale: The factor by which the logits are multiplied: one over the temperature.
        sigmoid: Whether a ``"score"`` is the sigmoid of the scaled logit.
    """

    kind: str
    names: tuple[str, ...]
    scale: float = 1.0
    sigmoid: bool = False

    @classmethod
    def of_config(cls, config: Any) -> "Head":
        """Return the head that a model's config describes."""
        names = tuple(str(name) for _, name in sorted(config.id2label.items()))
        return cls(_KINDS.get(config.problem_type, "logits"), names)

    @classmethod
    def of_pipeline(cls, pipeline: Any) -> "Head":
        """Find a pipeline's activation, temperature and labels by giving it invented logits.

        If none fits, this returns the config's head, which ``check_own_calls`` then refuses.
        """
        head = cls.of_config(pipeline.model.config)
        size = len(head.names)
        if "postprocess" in custom_steps(pipeline):
            firsts = [_postprocess(pipeline, logits)[:1] for logits in torch.eye(size)]
            names = tuple(label for first in firsts for label, _ in first)
            head = replace(head, names=names) if len(set(names)) == size else head
        trials = [torch.eye(size)[0], torch.linspace(0.3, 2.1, size).flip(0) + 0.4]
        answers = [_postprocess(pipeline, logits) for logits in trials]
        if not all(answers):
            return head
        # If the first logit is 1 and the others are 0, the top score gives the temperature.
        log_odds = float(torch.tensor(answers[0][0][1]).double().logit())
        kinds = ["logits", "multilabel"] if size > 1 else ["logits", "regression"]
        candidates = [
            head,
            *(replace(head, kind=kind) for kind in kinds),
            replace(head, kind="logits", scale=log_odds + math.log(max(size - 1, 1))),
            replace(head, kind="multilabel", scale=log_odds),
        ]
        for candidate in candidates:
            pairs = zip(trials, answers, strict=True)
            calls = (candidate._beside(pipeline, x, own, candidate.scale * x) for x, own in pairs)
            if not any(call.difference() for call in calls):
                return candidate
        return head

    def outputs(self, logits: Tensor) -> Tensor:
        """Return the outputs that are explained, from the model's logits."""
        return (logits.float() * self.scale).sigmoid() if self.sigmoid else logits * self.scale

    def own_calls(self, pipeline: Any, inputs: Iterable[Any], logits: Tensor) -> Iterator[OwnCall]:
        """Yield the pipeline's answers for ``inputs``, beside those from the scaled ``logits``."""
        for item, row in zip(inputs, logits.float().cpu(), strict=True):
            with calling([pipeline.model]):
                returned = pipeline(item)
            if not (answers := _read_answers(returned)):
                warn(
                    f"The pipeline returned {returned!r:.60}, which holds no label and score to "
                    "compare with. The explanations are of its model's logits."
                )
                return
            yield self._beside(pipeline, item, answers, row)
        if "postprocess" not in custom_steps(pipeline):
            return
        # A few confident predictions do not show a rule such as a threshold.
        size = len(self.names)
        leaders = torch.eye(size)[:_N_CLASSES_TRIED] if size > 1 else torch.tensor([[1.0], [-1.0]])
        for row in (margin * leader for leader in leaders for margin in _MARGINS):
            if answers := _postprocess(pipeline, row):
                yield self._beside(pipeline, {"logits": row.tolist()}, answers, self.outputs(row))

    def _beside(self, pipeline: Any, given: object, answers: Scores, logits: Tensor) -> OwnCall:
        """Return the pipeline's answers beside the scores that ``logits`` stand for."""
        raw = OwnCall(pipeline, given, answers, list(zip(self.names, logits.tolist(), strict=True)))
        # With function_to_apply="none", the scores of several classes are the logits themselves.
        if not logits.isfinite().all() or (len(logits) > 1 and not raw.difference()):
            return raw
        outputs = OutputSpace(self.kind, (len(logits),), self.names)
        scores = outputs.probabilities(outputs.to_logits(logits[None]))[0, -len(logits) :]
        return raw._replace(explained=list(zip(self.names, scores.tolist(), strict=True)))


def private_copy(pipeline: Any) -> Any:
    """Return a pipeline with the same model, whose calls leave the user's tokenizer as it is."""
    twin = copy.copy(pipeline)
    twin.tokenizer, twin.device = copy.deepcopy(pipeline.tokenizer), pipeline.model.device
    return twin


def _postprocess(pipeline: Any, logits: Tensor) -> list[tuple[str, float]]:
    from transformers.modeling_outputs import SequenceClassifierOutput

    if "_forward" in custom_steps(pipeline):
        return []  # Its postprocess may expect anything.
    outputs = SequenceClassifierOutput(logits=logits[None].clone())
    return _read_answers(pipeline.postprocess(outputs, **pipeline._postprocess_params))


def _read_answers(returned: object) -> list[tuple[str, float]]:
    """Return the labels and scores in a pipeline's result for one input, the best first."""
    if isinstance(returned, list | tuple):
        answers = [answer for item in returned for answer in _read_answers(item)]
        return sorted(answers, key=lambda answer: -answer[1])
    if isinstance(returned, Mapping) and isinstance(returned.get("score"), Real):
        return [(str(returned["label"]), float(returned["score"]))] if "label" in returned else []
    return []


def read_ids(encoded: Any) -> Tensor | None:
    """Return the unpadded ids that a user's own object has made of one text, if it gives any."""
    if not (isinstance(encoded, Mapping) and "input_ids" in encoded):
        return None
    ids = torch.as_tensor(encoded["input_ids"])
    return ids[torch.as_tensor(encoded.get("attention_mask", torch.ones_like(ids))).bool()]
