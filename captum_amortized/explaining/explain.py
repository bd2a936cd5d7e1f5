"""From a stream of inputs to a stream of explanations, with all that a call's keywords ask for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, tee, zip_longest
from math import isnan
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs, Target, listed_targets, resolve_target
from captum_amortized.core.batch import (
    Batch,
    Scored,
    Surrogate,
    SurrogatePart,
    TokenResult,
    ValueFunction,
)
from captum_amortized.core.containers import naming_row
from captum_amortized.core.features import Features, feature_names
from captum_amortized.core.model import Encoded, Rows, rows_digest
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import QueryRunner
from captum_amortized.display.explanation import Explanation
from captum_amortized.distributed import ProcessGroup
from captum_amortized.errors import (
    OutputError,
    UnreadError,
    check_choice,
    check_count,
    warn,
)
from captum_amortized.explaining.contrast import (
    check_contrast,
    contrasted_scores,
    contrasted_surrogate,
)
from captum_amortized.explaining.describing import (
    ablation,
    explanations_of,
    join_windows,
    listed_interactions,
    prediction_fields,
    shapley,
    token_results,
)
from captum_amortized.explaining.refinement import Search
from captum_amortized.explaining.verification import confirm_sources, verify, verify_windows
from captum_amortized.files.packing import digest
from captum_amortized.networks.input_spec import far_features
from captum_amortized.report.check import Claim, target_log_odds
from captum_amortized.report.confidence import (
    MeanStates,
    confidence,
)
from captum_amortized.state import FittedState

Readout = Literal["ablation", "shapley"]

_MOST_NAMED = 5
_CHUNK = 64


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """The checked keywords. ``AmortizedAttribution.explain`` documents them."""

    against: Target = None
    readout: Readout | None = None
    interactions: int = 0
    verify: bool = False
    refine: int = 0
    windows: bool = False

    def __post_init__(self) -> None:
        check_choice("readout", self.readout, (None, *get_args(Readout)))
        check_count("interactions", self.interactions, 0)
        check_choice("verify", self.verify, (True, False))
        check_count("refine", self.refine, 0)
        check_choice("windows", self.windows, (True, False))
        if self.windows and self.interactions:
            raise ValueError(
                "interactions needs the model to read each text in one call, so it cannot be "
                "combined with windows=True."
            )

    @property
    def needs_prediction(self) -> bool:
        """Whether the model must run on the whole input, even if the method does not read it."""
        is_asked = bool(self.readout or self.interactions or self.verify or self.refine)
        return is_asked or self.against is not None

    def check_surrogate(self, method: str, *, has_surrogate: bool) -> None:
        """Raise if these options need a surrogate, and the method has none."""
        if not has_surrogate and (self.readout or self.interactions):
            raise no_surrogate(method, "readout" if self.readout else "interactions")


@dataclass(frozen=True)
class ExplainJob(ABC):
    """One call that explains inputs: a first estimate of the scores, and what the options add.

    Attributes:
        meaning: What the method's own score is, if it says so.
        k: The count or share of top features that is refined, or that the method selects.
    """

    runner: QueryRunner
    options: ExplainOptions
    score_kind: str
    meaning: str | None
    k: int | float

    @abstractmethod
    def estimate(
        self, features: Features, targets: Tensor | None, *, predict: bool = True
    ) -> Scored:
        """Return the unrefined scores for ``targets``, or for the predicted classes."""

    @property
    def n_selected(self) -> int | float | None:
        """How many features scores without a unit name. Signed scores name their own number."""
        return None if self.score_kind == "additive" else self.k

    def check_model(self) -> None:  # noqa: B027
        """Raise if the answers so far show that the scores would describe another model."""

    def contrasting(self, against: int) -> Self:
        """Return a job in which every log-odds is taken against one class."""
        runner = self.runner.for_call()
        runner.scope.outputs = replace(runner.outputs, against=against)
        return replace(self, runner=runner)

    def score(self, features: Features, targets: Tensor | None, *, predict: bool = False) -> Scored:
        """Return the final scores. Only ``predict`` makes sure that the logits come with them."""
        predict |= self.options.needs_prediction
        return self.refined(features, self.estimate(features, targets, predict=predict), targets)

    def refined(self, features: Features, scored: Scored, targets: Tensor | None) -> Scored:
        """Return the result of :meth:`estimate`, refined if the options say so."""
        if not self.options.refine:
            return scored
        search = self.search(features, scored, targets)
        search.spend_on_each(self.options.refine, self.options.readout)
        return self._read_out(features, search.result(), targets)

    def search(self, features: Features, scored: Scored, targets: Tensor | None) -> Search:
        """Start a search for better top features, from the result of :meth:`estimate`."""
        classes, is_additive = scored.classes(targets), self.score_kind == "additive"
        return Search(self.runner, features, scored, classes, self.k, is_additive=is_additive)

    def describe(
        self, encoded: Encoded, scored: Scored, targets: Tensor | None
    ) -> list[Explanation]:
        """Turn the scores of encoded inputs into explanations, with all that the options add."""
        classes, runner, options = scored.classes(targets), self.runner, self.options
        columns: dict[str, list[Any]] = {
            "readout": [options.readout] * len(classes),
            "meaning": [self.meaning] * len(classes),
        }
        for name, values in (("confidence", scored.confidence), ("novelty", scored.novelty)):
            if values is not None:
                columns[name] = [None if isnan(x) else x for x in values.tolist()]
        if options.interactions:
            assert scored.surrogate is not None
            valid, count = encoded.features.valid, options.interactions
            columns["interactions"] = listed_interactions(scored.surrogate, valid, count)
        if options.verify:
            columns["check"] = verify(runner, encoded.features, scored, classes, self.n_selected)
        found = list(explanations_of(encoded, scored, classes, runner, self.score_kind, columns))
        if options.verify and runner.model.info.is_per_token:
            return [confirm_sources(runner, encoded.features, *x) for x in enumerate(found)]
        return found

    def _read_out(self, features: Features, scored: Scored, targets: Tensor | None) -> Scored:
        """Replace the scores by the surrogate's answers to the question that ``readout`` asks."""
        if (surrogate := scored.surrogate) is None or self.options.readout is None:
            return scored
        if self.options.readout == "ablation":
            return replace(scored, scores=surrogate.per_feature(ablation).to(features.device))
        # The output for an empty input is known, so the features share its estimate's error.
        runner, removable = self.runner, features.removable().cpu()
        empty = target_log_odds(
            runner.outputs, runner.predict_empty(features), scored.classes(targets)
        )
        error = surrogate(torch.zeros_like(removable[:, None])) - empty[:, None]
        shares = removable / removable.sum(dim=1, keepdim=True).clamp(min=1)
        scores = surrogate.per_feature(shapley) + error * shares
        return replace(scored, scores=scores.to(features.device))


@dataclass(frozen=True)
class FittedJob(ExplainJob):
    """The estimate comes from a fitted method's ``score`` hook, and from any ``surrogate``."""

    state: FittedState
    hook: Callable[[Batch], Tensor]
    surrogate: Callable[[Batch], ValueFunction] | None

    def check_model(self) -> None:
        if not self.runner.model.modules:  # Only its answers show that a service has changed.
            self.state.refuse_changed_model()

    def score(self, features: Features, targets: Tensor | None, *, predict: bool = False) -> Scored:
        if self.options.needs_prediction:
            return super().score(features, targets)
        scored = self.state.score(self.hook, features, targets, predict=predict)  # No surrogate.
        self._check_range(features, scored.scores)
        return scored

    def estimate(
        self, features: Features, targets: Tensor | None, *, predict: bool = True
    ) -> Scored:
        """Return the unrefined read-out. If the model was run, add the surrogate and confidence."""
        parts: list[SurrogatePart] = []
        tokens: dict[int, TokenResult] = {}
        novelty, shares = self.state.calibration.novelty, torch.full((len(features),), torch.nan)
        hook, against = self.hook, self.runner.outputs.against

        def observe(batch: Batch, rows: Tensor) -> None:
            if self.surrogate is not None:
                parts.append(
                    SurrogatePart.anchored(self.surrogate(batch), batch, rows)
                    if against is None
                    else contrasted_surrogate(self.surrogate, against, batch, rows)
                )
            if self.state.model.info.is_per_token:
                found = token_results(batch, self.options.readout)
                tokens.update(zip(rows.tolist(), found, strict=True))
            if novelty is not None:
                shares[rows] = novelty.shares(MeanStates.of(batch.states, batch.valid))

        hook = hook if against is None else partial(contrasted_scores, hook, against)
        scored = self.state.score(hook, features, targets, predict=predict, observe=observe)
        self._check_range(features, scored.scores)
        if scored.logits is None:
            return scored
        if tokens:
            scored = replace(scored, tokens=[tokens[row] for row in range(len(features))])
        if parts:
            scored = replace(scored, surrogate=Surrogate(parts, features.valid.shape[1]))
        scored = self._read_out(features, scored, targets)
        return replace(
            scored, confidence=self._confidence(features, scored, targets), novelty=shares
        )

    def _confidence(
        self, features: Features, scored: Scored, targets: Tensor | None
    ) -> Tensor | None:
        """Return the chances of passing, which the fit calibrated for the leading class alone."""
        outputs, weights = self.runner.outputs, self.state.calibration.confidence
        if weights is None or scored.logits is None or outputs.against is not None:
            return None
        classes = scored.classes(targets).cpu()
        claim = Claim.of(outputs, scored, features.valid, classes, self.n_selected)
        chances = confidence(weights, claim.predictors(scored.scores, features.valid))
        return chances.where(outputs.leading(scored.logits).cpu() == classes, torch.nan)

    def _check_range(self, features: Features, scores: Tensor) -> None:
        """Warn about values far outside the training range, and never let NaN pass as a score."""
        far = far_features(features, self.state.spec.statistics).any(dim=0).nonzero()[:, 0]
        names = [feature_names(features)[i] for i in far[:_MOST_NAMED].tolist()]
        if names:
            others = f" and {len(far) - len(names)} more" * (len(far) > len(names))
            warn(
                f"Values of {', '.join(map(repr, names))}{others} lie far outside the range that "
                "the explainer was fitted on, so the scores of those inputs are unreliable. Check "
                "the values, or fit on inputs like these."
            )
        if not scores.isfinite().all():
            raise ValueError(
                "The scores are not finite. Look for huge values in the inputs"
                f"{f', such as those of {names[0]!r}' if names else ''}."
            )


def no_surrogate(method: str, wanted: str) -> ValueError:
    """Return the error for something that only a method with a surrogate offers."""
    return ValueError(
        f"{wanted} needs a method that predicts the model's output for any subset of features, "
        f"and {method} does not. Use FastAblation."
    )


def stream(
    job: ExplainJob, parts: Iterator[Rows], target: Target, processes: ProcessGroup
) -> Iterator[Explanation]:
    """Explain the inputs as they arrive. The processes share each part."""
    n_done, outputs, against = 0, job.runner.outputs, job.options.against
    if against is not None:
        check_contrast(target, against, outputs)
    parts, again = tee(parts)
    paired = with_targets(parts, target, outputs), with_targets(again, against, outputs, "against")
    with processes.sharing_errors():
        for (rows, targets), (_, rivals) in zip(*paired, strict=True):
            _check_same_inputs(job, rows, (targets, rivals), processes)
            explain = partial(_explain, job, rows, targets=targets)
            if rivals is not None:
                explain = partial(_explain_against, job, rows, targets, rivals)
            shard = processes.shard(torch.arange(len(rows)))
            own = naming_row(explain, shard, n_done, (OutputError, UnreadError))
            job.check_model()
            yield from filter(None, chain.from_iterable(zip_longest(*processes.gather(own))))
            n_done += len(rows)
        _check_same_inputs(job, None, None, processes)


def _check_same_inputs(
    job: ExplainJob, rows: Rows | None, targets: object, processes: ProcessGroup
) -> None:
    if processes.size == 1:
        return
    signature = (
        None if rows is None else (len(rows), rows_digest(job.runner.model, rows, len(rows)))
    )
    if not processes.all_equal((signature, digest(targets))):
        raise ValueError(
            "With distributed=True every process must be given the same inputs and targets, in "
            "the same order. If each process has its own inputs, leave distributed out."
        )


def _explain_against(
    job: ExplainJob, rows: Rows, targets: Tensor | None, rivals: Tensor, indices: Tensor
) -> list[Explanation]:
    """Explain some of the rows, and together those that are contrasted with the same class."""
    found: dict[int, Explanation] = {}
    for rival in rivals[indices].unique().tolist():
        own = indices[rivals[indices] == rival]
        found |= zip(
            own.tolist(), _explain(job.contrasting(rival), rows, own, targets), strict=True
        )
    return [found[row] for row in indices.tolist()]


def _explain(
    job: ExplainJob, rows: Rows, indices: Tensor, targets: Tensor | None
) -> list[Explanation]:
    if not len(indices):
        return []
    encoded = job.runner.encode(rows.take(indices))
    given = None if targets is None else targets[indices]
    is_long = encoded.is_truncated & job.options.windows
    if not is_long.any():
        predict = given is None or job.options.needs_prediction
        scored = job.estimate(encoded.features, given, predict=predict)
        return job.describe(encoded, job.refined(encoded.features, scored, given), given)
    short = iter(_explain(job, rows, indices[~is_long], targets))
    return [
        _in_windows(job, encoded, i, None if given is None else given[i])
        if is_long[i]
        else next(short)
        for i in range(len(indices))
    ]


def _in_windows(job: ExplainJob, whole: Encoded, row: int, target: Tensor | None) -> Explanation:
    """Explain a long text, whose logits are its windows' mean, weighted by their lengths."""
    model, outputs = job.runner.model, job.runner.outputs
    if whole.windows is None:
        raise ValueError(
            "windows=True is not supported for entities and answers. Cut a text that is too long "
            "for the model into passages, and explain those."
        )
    windows, text = whole.windows(row), whole.describe(row)["text"]
    rows = torch.arange(len(windows))
    encoded = model.encode(model.all_rows([window.text for window in windows]))
    given = None if target is None else target.expand(len(rows))
    scored = job.score(encoded.features, given, predict=True)
    assert scored.logits is not None
    shares = torch.tensor([window.share for window in windows])
    logits, scores = shares[None] @ scored.logits.cpu(), scored.scores
    classes = outputs.predicted(logits) if given is None else given[:1]
    # Windows that predict another class than the whole text must be scored again.
    if len(others := rows[scored.classes(given).cpu() != classes]):
        again = job.score(encoded.features.take(others), classes.expand(len(others))).scores
        scores[others, : again.shape[1]] = again
    if job.score_kind == "additive":
        scores = scores * shares[:, None]
    scored = replace(scored, scores=scores, confidence=None, novelty=None)
    unchecked = replace(job, options=replace(job.options, verify=False))
    parts = unchecked.describe(encoded, scored, classes.expand(len(rows)))
    fields = next(prediction_fields(outputs, logits, classes, logits.argmax(dim=1)))
    joined, indices = join_windows(parts, windows)
    if job.options.verify:
        valid, total = encoded.features.valid.cpu(), Scored(torch.tensor([joined.scores]), logits)
        places = valid.long().masked_scatter(valid, torch.tensor(indices))
        fields["check"] = verify_windows(
            job.runner, encoded.features, places, shares, total, classes, job.n_selected
        )
    return replace(joined, text=text, **fields)


def with_targets(
    parts: Iterator[Rows], target: Target, outputs: OutputSpace, name: str = "target"
) -> Iterator[tuple[Rows, Tensor | None]]:
    """Pair each part with its target classes. A list of targets is consumed with the inputs."""
    listed, done = listed_targets(target), 0
    for rows in parts:
        start, done = done, done + len(rows)
        if listed is not None and done > len(listed):
            raise ValueError(f"{name} has {len(listed)} entries, and there are more inputs.")
        own = target if listed is None else listed[start:done]
        yield rows, resolve_target(own, len(rows), outputs, name)
    if listed is not None and done != len(listed):
        raise ValueError(f"{name} has {len(listed)} entries for {done} examples.")


def what_if(
    job: ExplainJob, inputs: Any, keep: Iterable[Any], target: Target, args: CaptumArgs
) -> list[Tensor]:
    """Return each input's ``(m,)`` estimated log-odds for its ``(m, d)`` masks in ``keep``."""
    model, remaining = job.runner.model, iter(keep)
    results: list[Tensor] = []
    parts = model.rows(inputs, args, _CHUNK)
    for rows, targets in with_targets(parts, target, job.runner.outputs):
        features = job.runner.encode(rows).features
        valid, given = features.valid.cpu(), list(islice(remaining, len(rows)))
        if len(given) < len(rows):
            count = len(results) + len(given)
            raise ValueError(f"keep has {count} entries, and there are more inputs.")
        masks = [_checked(x, len(results) + i, int(valid[i].sum())) for i, x in enumerate(given)]
        padded = valid.new_zeros(len(rows), max(map(len, masks)), valid.shape[1])
        for row, own in enumerate(masks):
            padded[row, : len(own)][:, valid[row]] = own
        surrogate = job.estimate(features, targets).surrogate
        assert surrogate is not None
        results += [x[: len(own)] for x, own in zip(surrogate(padded), masks, strict=True)]
    if next(remaining, None) is not None:
        raise ValueError(f"keep has more entries than the {len(results)} inputs.")
    return results


def _checked(given: Any, index: int, n_features: int) -> Tensor:
    """Return one input's masks as booleans. Zeros and ones will do too."""
    masks = given.cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    if masks.dim() != 2 or masks.shape[1] != n_features:
        raise ValueError(
            f"keep[{index}] must have a row for each subset and a column for each of that input's "
            f"{n_features} features, as explain() lists them; got the shape {tuple(masks.shape)}."
        )
    if not ((masks == 0) | (masks == 1)).all():
        raise ValueError(f"keep[{index}] must hold booleans, true for the features that are kept.")
    return masks.bool()
