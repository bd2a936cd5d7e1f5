"""Gate gradients: how a model's output changes as each feature is let in a little more."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from captum.attr import GradientAttribution
from torch import Tensor

from captum_amortized.core.arguments import (
    Baselines,
    CaptumArgs,
    Inputs,
    Target,
    TensorOrTuple,
    format_inputs,
    in_shape_of,
    resolve_target,
)
from captum_amortized.core.features import Features
from captum_amortized.core.model import VALUE_GATES
from captum_amortized.core.modules import differentiable
from captum_amortized.core.outputs import OUTPUT_KINDS
from captum_amortized.core.precision import autocast_suspended
from captum_amortized.core.runner import QueryRunner, scoring_batches
from captum_amortized.core.scope import as_no_gradient, in_scope
from captum_amortized.errors import (
    NoGradientError,
    OutputError,
    check_choice,
    check_number,
    refuse_keywords,
    refuse_second_argument,
)
from captum_amortized.models.registry import wrap_model

#: A forward and a backward pass count as this many queries.
GRADIENT_QUERIES = 2
# A removal changes the output by about this many times the gradient in an attention gate's log.
_EFFECT_PER_SLOPE = 3.0
# If all effects add up to less than this share of the output or of 1, the model attends so sharply
# that it has not noticed the gates. They are then lowered by the second number.
_LEAST_EFFECT, _SHARPER = 0.1, 0.03


class GateGradients(GradientAttribution):
    """Scores each feature by one backward pass, with every feature mostly hidden. It needs no fit.

    In a transformer, the logarithm of a feature's *gate* is added to the attention logits of its
    tokens, so 0 hides the feature and 1 leaves the model as it is. A fine-tuned model is saturated
    at 1, so the gradient is taken at 0.1, or at 0.03 in a language model. If it is still almost
    zero, it is taken again 30 times lower. In other models a gate moves a feature, or its
    embedding, between its baseline and its value, and the gradient is taken half-way.

    Scores are first-order estimates of how far the target's log-odds fall without each feature.

    Args:
        forward_func: A differentiable model, in any form that :class:`AmortizedAttribution` takes.
        *misplaced: A layer, as Captum's layer methods take, raises an error with advice.
        tokenizer: The tokenizer or image processor of a Hugging Face model.
        output: What the model returns, such as ``"regression"``. By default it is inferred.
        level: The gates' value, if not the model's usual one.
        **unsupported: Any other keyword raises an error with advice.

    Example:
        >>> import torch
        >>> from captum_amortized import GateGradients
        >>> method = GateGradients(lambda x: 4 * x[:, 0] * x[:, 1] + x[:, 2], output="regression")
        >>> method.attribute(torch.ones(1, 3))
        tensor([[2., 2., 1.]])
    """

    def __init__(
        self,
        forward_func: Any,
        *misplaced: object,
        tokenizer: Any = None,
        output: str | None = None,
        level: float | None = None,
        **unsupported: object,
    ) -> None:
        refuse_keywords("GateGradients", unsupported, GateGradients)
        refuse_second_argument("GateGradients", (forward_func, *misplaced))
        check_choice("output", output, (None, *OUTPUT_KINDS))
        super().__init__(wrap_model(forward_func, tokenizer).forward_func)
        self.output, self.level = output, level
        if level is not None:
            self.level = check_number("level", level, positive=True, maximum=1)

    @autocast_suspended()
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: object = None,
        feature_mask: TensorOrTuple | None = None,
        *,
        max_examples_per_batch: int | None = None,
    ) -> Inputs:
        """Return scores in the inputs' shapes, as :meth:`AmortizedAttribution.attribute` does."""
        runner = QueryRunner(wrap_model(self.forward_func), max_examples_per_batch)
        tensors, args = format_inputs(inputs), (baselines, feature_mask, additional_forward_args)
        features = runner.model.from_captum(tensors, CaptumArgs(*args))
        if not runner.declare_outputs(self.output):
            runner.infer_outputs(runner.raw(features), runner.decide(features), self.output)
        targets = resolve_target(target, len(features), runner.outputs)
        scores = gate_gradients(runner, features, targets, self.level).scores
        results = tuple(map(in_shape_of, features.spread(scores), tensors))
        return results if isinstance(inputs, tuple) else results[0]

    @property
    def multiplies_by_inputs(self) -> bool:
        """True, since the scores are effects of removal."""
        return True

    @classmethod
    def get_name(cls) -> str:
        """Return the method's name."""
        return cls.__name__


class Gradients(NamedTuple):
    """``(N, T, d)`` scores for each term of the output, their ``(N,)`` levels, and any logits."""

    terms: Tensor
    levels: Tensor
    logits: Tensor

    @property
    def scores(self) -> Tensor:
        """The ``(N, d)`` scores of the whole output."""
        return self.terms.sum(dim=1)


@torch.inference_mode(False)
def gate_gradients(
    runner: QueryRunner,
    features: Features,
    targets: Tensor | None,
    level: float | Tensor | None = None,
    *,
    predict: bool = False,
    strict: bool = True,
) -> Gradients:
    """Return the gradients for ``targets`` or the predicted classes, at one level or ``(N, d)``.

    The model's logits are measured with ``predict``, or if there are no ``targets``. An input whose
    gradient is not finite is refused if ``strict``, and otherwise gets zeros.
    """
    model = runner.model
    device = runner.model.device_for(features)
    usual = runner.model.info.gate_level
    if usual is None:
        raise NoGradientError(f"{model.info.name} can only be queried")
    levels = torch.ones(features.valid.shape) * (usual if level is None else level)
    terms = torch.zeros(len(features), features.n_output_tokens, features.valid.shape[1])
    logits = torch.zeros(len(features), runner.outputs.n_classes)
    costs = model.costs(features).whole
    classes = torch.zeros(len(features), dtype=torch.long) if targets is None else targets.cpu()

    faint: list[int] = []

    def differentiate(rows: Tensor, *, is_first: bool = True) -> None:
        part = features.take(rows).to(device)  # A copy: inference mode's tensors have no graph.
        width, factor = part.valid.shape[1], 1 if is_first else _SHARPER
        gates = (factor * levels[rows, None, :width]).repeat(1, part.n_output_tokens, 1)
        with torch.enable_grad():
            log_odds = runner.outputs.log_odds(gated_logits(runner, part, gates.requires_grad_()))
        # The plain prediction comes second, since a language model has then made it already.
        if is_first and (predict or targets is None):
            logits[rows] = runner.read(part, ())[0].cpu()
        if is_first and targets is None:
            classes[rows] = runner.predicted(part, logits[rows])
        chosen = F.one_hot(classes[rows], log_odds.shape[1]).to(log_odds)
        with as_no_gradient():
            [slopes] = torch.autograd.grad(log_odds, gates, chosen)
        slopes = slopes.where(part.removable()[:, None].cpu(), 0)
        if not (is_finite := slopes.flatten(1).isfinite().all(dim=1)).all() and strict:
            raise OutputError("The model's gradient is not finite. Only queries can explain this.")
        slopes = slopes.where(is_finite[:, None, None], 0)
        if usual < VALUE_GATES:
            slopes = _EFFECT_PER_SLOPE * slopes * gates.detach()
        sizes, earlier = (x.sum(dim=1).abs().sum(dim=1) for x in (slopes, terms[rows]))
        terms[rows[sizes > earlier], :, :width] = slopes[sizes > earlier]
        levels[rows[sizes > earlier]] *= factor
        is_faint = sizes < _LEAST_EFFECT * (log_odds * chosen).sum(dim=1).abs().clamp(min=1).cpu()
        if is_first and level is None and usual < VALUE_GATES:
            faint.extend(rows[is_faint].tolist())

    batches = list(scoring_batches(model, features, costs, device))
    for rows in batches:
        runner.scope.map(differentiate, rows, GRADIENT_QUERIES * int(costs[rows[0]]))
    # A fit's budget may end here, which must not lose the first gradients.
    again = torch.tensor(faint[: int(min(runner.limit - runner.queries, len(faint)))])
    for rows in filter(len, (x[torch.isin(x, again)] for x in batches)):
        retake = partial(differentiate, is_first=False)
        runner.scope.map(retake, rows, GRADIENT_QUERIES * int(costs[rows[0]]))
    terms = terms.to(features.device) * features.valid[:, None]
    return Gradients(terms, levels[:, 0], logits.to(features.device))


def gated_logits(runner: QueryRunner, features: Features, gates: Tensor) -> Tensor:
    """Return logits that are differentiable in ``(B, 1 or output tokens, d)`` gates."""
    model = runner.model
    if model.info.gate_level is None:
        raise NoGradientError(f"{model.info.name} can only be queried")
    runner.charge(len(features), GRADIENT_QUERIES * float(model.costs(features).whole.sum()))
    is_per_token = model.info.is_per_token
    gates = gates.to(features.device).expand(-1, features.n_output_tokens, -1)
    with in_scope(runner.scope), differentiable(model.modules), as_no_gradient():
        raw = model.predict(features, gates if is_per_token else gates[:, 0])
        if not raw.requires_grad:
            raise ValueError("its outputs are detached from its inputs")
        return runner.outputs.to_logits(raw.sum(dim=1, keepdim=True) if is_per_token else raw)
