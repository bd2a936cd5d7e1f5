"""The state that a fit produces, and scoring examples with it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from captum_amortized.core.batch import Batch, Scored, Targets
from captum_amortized.core.features import Features
from captum_amortized.core.model import ExplainedModel, Saved
from captum_amortized.core.modules import (
    Stamp,
    is_quantized,
    modules_below,
    weights_device,
)
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import autocast_suspended, is_half_precision, logits_differ
from captum_amortized.core.runner import QueryRunner, scoring_batches
from captum_amortized.networks.input_spec import InputSpec
from captum_amortized.report.confidence import Calibration
from captum_amortized.report.report import Report
from captum_amortized.text.word_tokenizer import WordTokenizer


@dataclass(frozen=True)
class Fingerprint:
    """A model's logits on invented inputs, the probes, and whether it ran in half precision."""

    probes: Saved
    logits: Tensor
    half: bool
    #: Whether the fit compared the model with the user's own object, as ``check_own_calls`` does.
    matched: bool = True
    quantized: bool = False

    @classmethod
    def take(cls, runner: QueryRunner, sample: Features) -> "Fingerprint | None":
        """Run the model on invented inputs like ``sample``, if it can invent any."""
        if (probes := runner.model.probes(sample)) is None:
            return None
        logits = runner.predict(runner.model.encode_probes(probes))
        half, quantized = is_half_precision(runner.model.dtype), is_quantized(runner.model.modules)
        return cls(probes, logits, half, quantized=quantized)

    def differs_from(self, logits: Tensor, runner: QueryRunner) -> bool:
        """Return whether these logits on the probes belong to another model, beyond rounding."""
        half = self.half or is_half_precision(runner.model.dtype)
        quantized = self.quantized != is_quantized(runner.model.modules)
        return logits_differ(self.logits, logits, runner.outputs, half=half, quantized=quantized)


@dataclass(frozen=True)
class SavedState:
    """The parts of a fitted state that do not need the model, as ``init_from`` uses them."""

    spec: InputSpec
    outputs: OutputSpace
    weights: Mapping[str, Tensor]
    word_tokenizer: WordTokenizer | None
    model: Saved
    #: Whether ``weights`` may leave some of the networks' weights untrained.
    is_partial: bool = False

    @classmethod
    def of(cls, state: "FittedState") -> "SavedState":
        """Return those parts of a fitted state."""
        weights, model = state.networks.state_dict(), state.model.save()
        return cls(state.spec, state.runner.outputs, weights, state.word_tokenizer, model)


@dataclass
class _Memo:
    """Work that later calls need not repeat. It affects no score, and is left out of a pickle.

    Attributes:
        comparison: The model's last stamp, and whether it then differed from the fingerprint.
        networks: Copies of the networks on other devices than their own.
    """

    comparison: tuple[Stamp, bool] = (Stamp(), False)
    networks: dict[torch.device, nn.ModuleDict] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Memo, ()


@dataclass
class FittedState:
    """A fitted explainer, apart from its method's settings.

    Attributes:
        spec: The description of the inputs from which the networks are built.
        fingerprint: What identifies the model, unless no probes could be made for it.
        calibration: What the fit learned from its held-out inputs about when to trust a score.
        word_tokenizer: The tokenizer of a classifier that was trained without a model.
        error: The error that ended the fit early, until ``fit`` has raised it.
        checks_model: Whether to look for changes of the model.
        borrowed: The user's modules, which the networks may call but do not own.
    """

    runner: QueryRunner
    spec: InputSpec
    fingerprint: Fingerprint | None
    networks: nn.ModuleDict = field(default_factory=nn.ModuleDict)
    report: Report | None = None
    calibration: Calibration = field(default_factory=Calibration)
    word_tokenizer: WordTokenizer | None = None
    error: BaseException | None = None
    checks_model: bool = True
    borrowed: Sequence[nn.Module] = ()
    _memo: _Memo = field(default_factory=_Memo)

    @property
    def model(self) -> ExplainedModel:
        """The explained model, bound to the features of the fit."""
        return self.runner.model

    def for_call(self, max_examples_per_batch: int | None = None) -> "FittedState":
        """Return a state whose use leaves this one unchanged. It shares the weights."""
        return replace(self, runner=self.runner.for_call(max_examples_per_batch))

    def accept_model(self) -> None:
        """Record that the model, as it is now, matches the fingerprint."""
        self._memo.comparison = self._stamp(), False

    def refuse_changed_model(self) -> None:
        """Raise if the model no longer matches the fingerprint.

        The model is called only if its stamp has changed since the last comparison.
        """
        if self._model_has_changed():
            raise ValueError(
                "The model has changed since this explainer was fitted, so its scores would "
                "describe the earlier model. To update it, call explainer.fit(inputs, "
                "init_from=explainer). To use it regardless, save it and load it with "
                "check_model=False; evaluate(inputs) then shows how well it still works."
            )

    def _model_has_changed(self) -> bool:
        if self.fingerprint is None or not self.checks_model:
            return False
        known, has_changed = self._memo.comparison
        if self._stamp() != known:
            runner = self.runner.for_call()  # These queries are not part of an explanation's cost.
            try:
                logits = runner.predict(self.model.encode_probes(self.fingerprint.probes))
                has_changed = self.fingerprint.differs_from(logits, runner)
            except (ValueError, RuntimeError, IndexError, TypeError):
                return True  # It answered these probes when the explainer was fitted.
            self._memo.comparison = self._stamp(), has_changed
        return has_changed

    def query_empty_input(self) -> None:
        """Remember the model's output for an empty input, as a fit does, if examples share one."""
        assert self.fingerprint is not None
        probes = self.model.encode_probes(self.fingerprint.probes)
        if probes.empty_keys() is not None:
            self.runner.predict_empty(probes)

    def _stamp(self) -> Stamp:
        return Stamp.of(self.model.info.wrapped, *self.model.info.watched, *self.model.modules)

    @torch.no_grad()
    @autocast_suspended()
    def score(
        self,
        hook: Callable[[Batch], Tensor],
        features: Features,
        targets: Targets | None,
        *,
        predict: bool = False,
        observe: Callable[[Batch, Tensor], None] | None = None,
    ) -> Scored:
        """Score examples in batches of similar length, for ``targets`` or the predicted classes.

        ``predict`` also returns the model's logits. ``observe`` is called with each scored batch
        for which those are known, and with its rows.
        """
        self._follow_model(features)
        runner, layers = self.runner, self.spec.layers
        # The model goes first, unless its output may be needless or the method itself predicts.
        reads_first = layers or (predict and self.word_tokenizer is None)
        model, device = runner.model, runner.model.device_for(features)
        scores = torch.zeros(features.valid.shape, device=features.device)
        classes = torch.zeros(len(features), dtype=torch.long, device=features.device)
        logits = torch.zeros(len(features), runner.outputs.n_classes, device=features.device)

        def score_batch(rows: Tensor) -> bool:
            batch = Batch(features.take(rows).to(device), runner, layers)
            if reads_first:
                batch.outputs, batch.states = runner.read(batch.features, layers)
            if targets is None:
                batch.wanted = partial(runner.predicted, batch.features)
            else:
                batch.wanted = targets if callable(targets) else targets[rows]
            found = target_scores(hook, batch)
            scores[rows, : found.shape[1]] = found.to(scores)
            if not (predict or batch.was_predicted):
                return False
            logits[rows] = batch.outputs.to(logits)
            if targets is None:
                classes[rows] = batch.targets.to(classes)
            if observe is not None:
                observe(batch, rows)
            return True

        costs, were_predicted = model.costs(features).whole, []
        for rows in scoring_batches(model, features, costs, device):
            were_predicted += runner.scope.map(score_batch, rows, int(costs[rows[0]]))
        if not all(were_predicted):
            return Scored(scores, None)
        return Scored(scores, logits, classes if targets is None else None)

    def _follow_model(self, features: Features) -> None:
        """Use a copy of the networks if the model is on another device than they are."""
        device, copies = self.model.device_for(features), self._memo.networks
        if weights_device([self.networks]) in (None, device):
            return
        if device not in copies:
            shared = set(modules_below(self.borrowed)) - set(modules_below([self.networks]))
            copies[device] = copy.deepcopy(self.networks, {id(x): x for x in shared}).to(device)
        self.networks = copies[device]

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load weights that were trained elsewhere into the networks."""
        try:
            self.networks.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(
                f"The saved weights do not fit this explainer's networks, so its method, settings "
                f"or backbone must differ. {error}"
            ) from None


def target_scores(score: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """Call a method's ``score``, check its shape, and return the targets' ``(B, d)`` scores."""
    scores = score(batch)
    if scores.shape[:2] != batch.valid.shape or scores.dim() > 3:
        raise ValueError(
            f"score() must return a tensor shaped {tuple(batch.valid.shape)}, with a further "
            f"dimension for classes if it is class-specific; got {tuple(scores.shape)}."
        )
    if scores.dim() == 3:
        scores = scores.take_along_dim(batch.targets[:, None, None], dim=2)[..., 0]
    return scores.masked_fill(~batch.valid, 0)
