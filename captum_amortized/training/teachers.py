"""Running one of Captum's methods on training examples, for a score per feature."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from captum import attr
from torch import Tensor, nn

from captum_amortized.core.batch import Batch
from captum_amortized.core.features import Features, take_args
from captum_amortized.core.layers import call_sorted
from captum_amortized.core.modules import differentiable, evaluating, modules_behind
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import AS_GIVEN, autocast_resumed, numeric_path
from captum_amortized.core.runner import OutOfQueries, QueryRunner, batch_budget
from captum_amortized.gates import GateGradients, gate_gradients
from captum_amortized.metrics.removal import feature_scores

#: A Captum attribution, or a class or function that makes one from a forward function.
CaptumMethod = attr.Attribution | Callable[..., attr.Attribution]

#: Default keywords, each as the Captum classes that it applies to, its name and its value.
Settings = tuple[tuple[Any, str, float], ...]

_CHEAP_SETTINGS: Settings = (
    (attr.Lime, "n_samples", 16),
    (attr.ShapleyValueSampling | attr.GradientShap, "n_samples", 1),
    (attr.IntegratedGradients | attr.LayerIntegratedGradients, "n_steps", 8),
    (attr.Attribution, "perturbations_per_eval", 64),
)
_RESERVED_KEYWORDS = ("inputs", "target", "additional_forward_args", "feature_mask")
# Captum warns on every call with ids or hooks, and scikit-learn on Lime with few samples.
_EXPECTED_WARNINGS = r"Input Tensor \d+ |Objective did not converge|Setting (forward|backward)"
_BACKWARD_COST = 3
# Where the search for a call that fits in memory starts, since Captum chooses the true size.
_LARGE_CALL = 4096


def check_teacher(keyword: str, method: object, options: object) -> None:
    """Raise unless a method and its options have the forms that a ``Teacher`` takes."""
    is_foreign_class = inspect.isclass(method) and not issubclass(method, attr.Attribution)
    if is_foreign_class or not (isinstance(method, attr.Attribution) or callable(method)):
        raise TypeError(
            f"{keyword} must be a Captum attribution or its class, such as captum.attr.Lime; "
            f"got {method!r:.80}."
        )
    if not isinstance(options, Mapping | None):
        raise TypeError(f"{keyword}_options must be a dict of keywords; got {options!r:.80}.")
    if clash := [name for name in _RESERVED_KEYWORDS if name in (options or {})]:
        raise ValueError(
            f"{keyword}_options cannot hold {clash[0]!r}, which comes with the inputs."
        )


class Teacher:
    """A Captum method as a function from a batch and ``(B,)`` classes to ``(B, d)`` scores."""

    def __init__(
        self,
        keyword: str,
        method: CaptumMethod,
        options: Mapping[str, Any] | None,
        settings: Settings = _CHEAP_SETTINGS,
    ) -> None:
        self._settings = settings
        self._keyword, self._method, self._options = keyword, method, dict(options or {})

    def __call__(self, batch: Batch, classes: Tensor) -> Tensor:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", _EXPECTED_WARNINGS)
                scores = self._teach(batch, classes)
        except OutOfQueries:
            raise
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"The {self._keyword} failed: {error}\nIt must work on the explained model "
                "and inputs. Gradients need a differentiable model, and for ids a layer method, "
                "as in lambda f: LayerIntegratedGradients(f, model.embedding)."
            ) from error
        if not scores.isfinite().all():
            raise ValueError(f"The {self._keyword} returned scores that are not finite.")
        return scores.detach().float() * batch.valid

    def _teach(self, batch: Batch, classes: Tensor) -> Tensor:
        method, is_instance = self._method, isinstance(self._method, attr.Attribution)
        if not isinstance(method, attr.Attribution):
            make, method = method, method(LogOdds(batch.runner))
            if not isinstance(method, attr.Attribution):
                raise TypeError(f"it made a {type(method).__name__}, and no Captum attribution.")
        if isinstance(method, GateGradients):
            return gate_gradients(batch.runner, batch.features, classes, method.level).scores
        if isinstance(_inner(method), attr.FeaturePermutation):
            raise ValueError("it mixes examples, and each is explained alone. Use FeatureAblation.")
        if "feature_mask" not in _parameters(method):
            return self._on_inputs(method, batch, classes, is_instance=is_instance)
        scores = torch.zeros(batch.valid.shape, device=batch.valid.device)
        for row in range(len(batch)):
            one = Batch(batch.features.take(torch.tensor([row])), batch.runner, ())
            if isinstance(method, attr.KernelShap) and one.valid.sum() == 1:
                # KernelShap has no coalition to draw, and one removal gives the exact value.
                exact = (
                    attr.FeatureAblation(method.forward_func)
                    if is_instance
                    else attr.FeatureAblation
                )
                found = Teacher(self._keyword, exact, None)(one, classes[[row]])
            elif is_instance or isinstance(method, attr.NoiseTunnel):
                found = self._on_inputs(method, one, classes[[row]], is_instance=is_instance)
            else:
                found = self._on_switches(make(partial(_switched, one)), one, int(classes[row]))
            scores[row, : found.shape[1]] = found[0]
        return scores

    def _on_switches(self, method: attr.Attribution, one: Batch, target: int) -> Tensor:
        """Run a perturbation method on one 0-or-1 input per feature, so it uses our removal."""
        if "baselines" in self._options:
            raise ValueError(
                "it removes features as the explainer does; give baselines with the inputs."
            )
        switches = one.valid[one.valid][None].float()
        found = method.attribute(switches, target=target, **self._keywords(method))
        return torch.zeros_like(one.valid, dtype=found.dtype).masked_scatter(one.valid, found)

    def _on_inputs(
        self, method: attr.Attribution, batch: Batch, classes: Tensor, *, is_instance: bool
    ) -> Tensor:
        """Run the method on the model's own inputs, in calls that fit the model's batch limit."""
        runner, features = batch.runner, batch.features
        tokens = float(runner.model.costs(features).whole.float().mean())
        counts = runner.queries, runner.tokens

        def attempt(size: int) -> Tensor:
            runner.queries, runner.tokens = counts  # An attempt that failed is not charged.
            # DeepLift runs each input together with its baseline.
            n_inputs = max(size // 2, 1) if isinstance(_inner(method), attr.DeepLift) else size
            scores = torch.zeros(features.valid.shape, device=features.device)
            for rows in torch.arange(len(batch)).split(n_inputs):
                part = features if len(rows) == len(batch) else features.take(rows)
                found = self._attribute(
                    method, runner, part, classes[rows], size, is_instance=is_instance
                )
                scores[rows, : found.shape[1]] = found.to(scores)
            return scores

        size, cost = max(_steps_at_once(features, tokens), _LARGE_CALL), math.ceil(tokens)
        while True:
            size = min(size, runner.scope.size(cost))
            with runner.scope.shrinking(size, cost):
                return attempt(size)

    def _attribute(
        self,
        method: attr.Attribution,
        runner: QueryRunner,
        features: Features,
        classes: Tensor,
        size: int,
        *,
        is_instance: bool,
    ) -> Tensor:
        """Return the scores from one ``attribute``, with at most ``size`` rows per model call."""
        accepted = _parameters(method)
        perturbs = "perturbations_per_eval" in accepted
        continuous = isinstance(method, attr.NoiseTunnel) or not perturbs
        inputs, baselines, args = runner.model.to_captum(
            features,
            continuous=continuous and not isinstance(_inner(method), attr.LayerAttribution),
            deleting=perturbs,
        )
        masks = (g.clamp(min=0) for g in features.groups)
        tokens = float(runner.model.costs(features).whole.float().mean())
        offered = {
            "internal_batch_size": min(_steps_at_once(features, tokens), size),
            "baselines": baselines,
            "feature_mask": tuple(
                g.reshape(*g.shape, *[1] * (x.dim() - g.dim()))
                for g, x in zip(masks, inputs, strict=True)
            ),
        }
        keywords = {name: value for name, value in offered.items() if name in accepted}
        target, signs = _raw_targets(runner.outputs, classes) if is_instance else (classes, 1)
        before = runner.queries
        roots = modules_behind(method.forward_func) + runner.model.modules
        counted = _counted(method, runner, tokens * (1 if perturbs else _BACKWARD_COST), size)
        # A gradient runs as given, since only outputs are checked for agreement.
        path = nullcontext() if perturbs else numeric_path(AS_GIVEN)
        with evaluating(roots), differentiable(roots), path:
            found = counted.attribute(
                inputs,
                target=target,
                additional_forward_args=args or None,
                **keywords | self._keywords(method),
            )
        if runner.queries == before:  # DeepLift and its like call a module of their own.
            runner.charge(len(features), _BACKWARD_COST * tokens * len(features))
        found = found if isinstance(found, tuple) else (found,)
        scores = feature_scores(features, found, "mean" if perturbs else "sum")
        return scores if self._is_unsigned(method) else signs * scores

    def _is_unsigned(self, method: attr.Attribution) -> bool:
        """Return whether the scores are unsigned, and so equal for a class and its opposite."""
        is_absolute = isinstance(_inner(method), attr.Saliency) and self._options.get("abs", True)
        return bool(is_absolute or self._options.get("nt_type", "smoothgrad") != "smoothgrad")

    def _keywords(self, method: attr.Attribution) -> dict[str, Any]:
        accepted = _parameters(method)
        if unknown := sorted(set(self._options) - accepted):
            raise TypeError(f"{type(method).__name__}.attribute() takes no {unknown[0]!r}.")
        defaults = {
            name: value
            for kind, name, value in self._settings
            if isinstance(_inner(method), kind) and name in accepted
        }
        return defaults | self._options


class LogOdds(nn.Module):
    """The explained model, with each class's log-odds as its outputs."""

    def __init__(self, runner: QueryRunner) -> None:
        super().__init__()
        self.model, self.outputs = runner.model.forward_func, runner.outputs

    def forward(self, *arguments: Any) -> Tensor:
        raw = self.model(*arguments).reshape(len(arguments[0]), -1)
        return self.outputs.log_odds(self.outputs.to_logits(raw))


def _switched(one: Batch, switches: Tensor) -> Tensor:
    """Return one example's log-odds for each row of switches, where 1 keeps a feature."""
    keep = one.valid.expand(len(switches), -1)
    rows = torch.zeros(len(switches), dtype=torch.long)
    logits = one.runner.predict(one.features, keep.masked_scatter(keep, switches != 0), rows)
    return one.runner.outputs.log_odds(logits)


def _inner(method: attr.Attribution) -> attr.Attribution:
    return method.attribution_method if isinstance(method, attr.NoiseTunnel) else method


def _parameters(method: attr.Attribution) -> set[str]:
    both = (inspect.signature(x.attribute).parameters for x in (method, _inner(method)))
    return {name for parameters in both for name in parameters}


def _steps_at_once(features: Features, tokens: float) -> int:
    """Return an ``internal_batch_size``. Captum's default of all steps can take gigabytes."""
    return max(int(2 * batch_budget(features.device) / tokens), len(features))


def _counted(
    method: attr.Attribution, runner: QueryRunner, tokens_each: float, size: int
) -> attr.Attribution:
    """Return a copy of ``method`` whose model calls are counted, and have at most ``size`` rows."""
    copied, forward = copy.copy(method), partial(call_sorted, method.forward_func)

    def charged(*arguments: Any) -> Any:
        n_rows = len(arguments[0])
        runner.charge(n_rows, tokens_each * n_rows)
        with autocast_resumed():
            # A layer method's hooks expect the whole batch in one call.
            if n_rows <= size or isinstance(method, attr.LayerAttribution):
                return forward(arguments)
            per_row = tuple(isinstance(x, Tensor) and x.shape[:1] == (n_rows,) for x in arguments)
            parts = torch.arange(n_rows).tensor_split(math.ceil(n_rows / size))
            return torch.cat([forward(take_args(arguments, per_row, rows)) for rows in parts])

    copied.forward_func = charged
    if isinstance(copied, attr.NoiseTunnel):
        copied.attribution_method = _counted(copied.attribution_method, runner, tokens_each, size)
    return copied


def _raw_targets(outputs: OutputSpace, classes: Tensor) -> tuple[Any, Tensor | int]:
    """Return Captum's target in the raw outputs, and the sign that turns it into the class's."""
    if outputs.is_single:
        return (0,) * len(outputs.shape) or None, (2 * classes - 1)[:, None]
    if not outputs.shape:
        return None, 1
    return [tuple(map(int, np.unravel_index(c, outputs.shape))) for c in classes.tolist()], 1
