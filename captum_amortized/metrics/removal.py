"""The experiment behind the faithfulness metrics: keep or remove the top features, and ask."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captum_amortized.errors import check_choice, check_count
from captum_amortized.features.arguments import Baselines, TensorOrTuple, format_inputs
from captum_amortized.features.core import Features, Tensors
from captum_amortized.features.ranking import check_k, count_for, top_features
from captum_amortized.models.oracle import run_model
from captum_amortized.models.outputs import OUTPUT_KINDS, OutputSpace
from captum_amortized.models.targets import Target, resolve_target
from captum_amortized.models.wrapping import wrap_model

_ENOUGH_TO_TELL = 32


@dataclass(frozen=True)
class Outcome:
    """The model's logits before and after some features were removed, and the classes at issue."""

    outputs: OutputSpace
    before: Tensor
    after: Tensor
    targets: Tensor

    def drop(self) -> Tensor:
        """The fall in the target's probability; for regression, the size of the output's change."""
        change = self.outputs.probabilities(self.before) - self.outputs.probabilities(self.after)
        change = self._of_target(change)
        return change.abs() if self.outputs.is_regression else change

    def agreement(self) -> Tensor:
        """1 where the model now predicts the target; per label, where its decision is unchanged."""
        if self.outputs.is_regression:
            raise ValueError(
                "Post-hoc accuracy compares predicted classes, and a regression model has none. "
                "Use sufficiency instead."
            )
        if self.outputs.is_exclusive:
            return (self.after.argmax(dim=1) == self.targets).float()
        return self._of_target((self.before > 0) == (self.after > 0)).float()

    def _of_target(self, values: Tensor) -> Tensor:
        return values.gather(1, self.targets[:, None])[:, 0]


def remove_and_ask(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    keep_top: bool,
    k: int | float,
    baselines: Baselines,
    target: Target,
    additional_forward_args: object,
    feature_mask: TensorOrTuple | None,
    reduce: str,
    output: str | None,
    max_examples_per_batch: int | None,
) -> Outcome:
    """Run the model on the inputs, and on their top ``k`` features alone or on all the others."""
    k = check_k(k, allow_zero=True)
    check_choice("reduce", reduce, ("mean", "sum"))
    check_choice("output", output, (None, *OUTPUT_KINDS))
    if max_examples_per_batch is not None:
        check_count("max_examples_per_batch", max_examples_per_batch)
    model = wrap_model(forward_func)
    features = model.features(
        format_inputs(inputs), baselines, additional_forward_args, feature_mask
    )
    scores = feature_scores(features, format_inputs(attributions, "attributions"), reduce)
    top = top_features(scores, features.valid, count_for(k, features.valid))

    before = run_model(model, features, max_rows=max_examples_per_batch)
    after = run_model(model, features, top if keep_top else ~top, max_rows=max_examples_per_batch)
    seen = torch.cat([before, after.reshape(before.shape)])
    outputs = OutputSpace.infer(seen, output or model.output_kind, model.output_names)
    is_guess = not (output or model.output_kind) and outputs.kind == "probabilities"
    if is_guess and outputs.is_single and len(seen) < _ENOUGH_TO_TELL:
        warnings.warn(
            "The model's single output lies between 0 and 1 for these few inputs, so it is taken "
            "for a probability. Pass output='probabilities' or 'logits' to say which it is.",
            stacklevel=3,
        )
    before, after = outputs.to_logits(before), outputs.to_logits(after)
    targets = resolve_target(target, len(features), outputs)
    targets = outputs.predicted(before) if targets is None else targets.to(before.device)
    return Outcome(outputs, before, after, targets)


def feature_scores(features: Features, attributions: Tensors, reduce: str) -> Tensor:
    """One score per feature from one per element. A trailing embedding dimension is summed."""
    wanted = [tuple(x.shape) for x in features.inputs]
    found = [tuple(x.shape) for x in attributions]
    if len(found) != len(wanted) or any(
        shape not in (given, given[:-1]) for shape, given in zip(wanted, found, strict=True)
    ):
        raise ValueError(f"attributions must have the inputs' shapes, {wanted}; got {found}.")
    # Averaged in double precision, copies of one score give it back exactly, so ties stay ties.
    elements = tuple(
        a.to(features.device, torch.float64).reshape(*shape, -1).sum(dim=-1, keepdim=True)
        for a, shape in zip(attributions, wanted, strict=True)
    )
    return features.pool(elements, mean=reduce == "mean")[..., 0]
