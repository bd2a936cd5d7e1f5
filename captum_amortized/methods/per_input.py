"""FI and INFD, which perturb each input afresh and need no fit."""

from collections.abc import Callable
from itertools import accumulate
from operator import mul
from typing import Any

import torch
import torch.nn.functional as F
from captum.attr import GradientAttribution, PerturbationAttribution
from torch import Tensor

from captum_amortized.core.arguments import (
    Baselines,
    Target,
    TensorOrTuple,
    check_finite,
    format_args,
    format_baselines,
    format_inputs,
    resolve_target,
)
from captum_amortized.core.features import take_args
from captum_amortized.core.outputs import OUTPUT_KINDS, OutputSpace
from captum_amortized.errors import check_choice, check_count, check_number
from captum_amortized.training.teachers import LogOdds

_ROUNDING = 1e-4

_LARGEST_SIDE = 10
_MOST_ELEMENTS = 2**27


class Vectors:
    """``N`` examples, each with its ``D`` elements from all the input tensors in one vector."""

    def __init__(
        self, forward_func: Callable[..., Any], inputs: object, args: object, batch_size: int
    ) -> None:
        self.tensors = format_inputs(inputs)
        for x in self.tensors:
            if not x.is_floating_point():
                raise TypeError(
                    f"This method needs inputs of floats; got {x.dtype}. For token ids, explain a "
                    "function of their embeddings."
                )
        self.values = self._joined(self.tensors)
        self.batch_size = check_count("internal_batch_size", batch_size)
        self._forward_func, self._is_tuple = forward_func, isinstance(inputs, tuple)
        self._args, self._per_row = format_args(args, len(self))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def baselines(self, given: Baselines) -> Tensor:
        """Return Captum's ``baselines`` as ``(N, D)`` vectors."""
        return self._joined(format_baselines(given, self.tensors, len(self)))

    def outputs(self) -> Tensor:
        """Return the model's outputs for the examples themselves."""
        with torch.no_grad():
            return self.outputs_at(self.values, torch.arange(len(self)))

    def outputs_at(self, points: Tensor, rows: Tensor | int) -> Tensor:
        """Return the outputs at ``(n, D)`` points, with the arguments of the examples ``rows``."""
        owners = torch.as_tensor(rows).expand(len(points))
        parts = zip(points.split(self.batch_size), owners.split(self.batch_size), strict=True)
        return torch.cat([self._call(*part) for part in parts])

    def columns(self, target: Target, raw: Tensor) -> Tensor:
        """Return each example's target among its flattened outputs; by default the largest."""
        columns = resolve_target(target, len(self), OutputSpace("regression", raw.shape[1:]))
        return raw.reshape(len(raw), -1).argmax(dim=1) if columns is None else columns

    def attributions(self, scores: Tensor) -> TensorOrTuple:
        """Return ``(N, D)`` scores in the form of the inputs."""
        tensors = self._split(scores.detach())
        return tensors if self._is_tuple else tensors[0]

    def _call(self, points: Tensor, rows: Tensor) -> Tensor:
        raw = self._forward_func(*self._split(points), *take_args(self._args, self._per_row, rows))
        if not isinstance(raw, Tensor) or raw.shape[:1] != (len(points),):
            found = tuple(raw.shape) if isinstance(raw, Tensor) else type(raw).__name__
            raise ValueError(
                f"The model must return a tensor with a row for each of its {len(points)} inputs; "
                f"got {found}."
            )
        if not raw.isfinite().all():
            raise ValueError("The model returned outputs that are not finite.")
        return raw

    def _joined(self, tensors: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([x.reshape(len(x), -1).expand(len(self), -1) for x in tensors], dim=1)

    def _split(self, vectors: Tensor) -> tuple[Tensor, ...]:
        parts = vectors.split([x[0].numel() for x in self.tensors], dim=1)
        return tuple(
            part.reshape(len(part), *x.shape[1:]).to(x)
            for part, x in zip(parts, self.tensors, strict=True)
        )


class FI(GradientAttribution):
    """Scores each element by its share of the functional Fisher information around the input.

    With p the target's probability, g its gradient and S the inputs' covariance, the score of
    element i is the mean of (S g)_i g_i / p over Gaussian noise around the input. Without a
    covariance, scores are non-negative: they say what matters, and not in which direction.

    Args:
        forward_func: A differentiable classifier of float tensors.
        output: What it returns: ``"logits"``, ``"probabilities"``, ``"log_probabilities"`` or
            ``"multilabel"``. By default this is inferred.

    Example:
        >>> import torch
        >>> from captum_amortized import FI
        >>> FI(lambda x: 3 * x[:, 2]).attribute(torch.ones(1, 5)).argmax(dim=1)
        tensor([2])
    """

    def __init__(self, forward_func: Callable[..., Tensor], output: str | None = None) -> None:
        check_choice("output", output, (None, *OUTPUT_KINDS))
        if isinstance(forward_func, LogOdds):  # Each of these is one class against the rest.
            output = "regression" if forward_func.outputs.is_regression else "multilabel"
        super().__init__(forward_func)
        self.output = output
        self._has_log_odds = isinstance(forward_func, LogOdds)

    def attribute(
        self,
        inputs: TensorOrTuple,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        covariance: Tensor | None = None,
        n_samples: int = 200,
        variance: float = 0.15,
        internal_batch_size: int = 256,
    ) -> TensorOrTuple:
        """Return scores in the inputs' shapes.

        Args:
            inputs: A tensor or tuple of tensors.
            target: The class to explain. ``None`` means each example's predicted class.
            additional_forward_args: Passed to the model after the inputs.
            covariance: An ``(E, E)`` matrix, or ``(C, E, E)`` for one per class. ``E`` counts all
                of an example's elements, or those of its last dimensions, such as one token's
                embedding. The default is the identity.
            n_samples: The number of noisy copies of each input.
            variance: The noise's covariance, as a multiple of ``covariance``.
            internal_batch_size: The most rows in one call of the model.
        """
        vectors = Vectors(self.forward_func, inputs, additional_forward_args, internal_batch_size)
        n_samples = check_count("n_samples", n_samples)
        spread = check_number("variance", variance) ** 0.5
        raw = vectors.outputs()
        outputs = self._meaning_of(raw)
        classes = resolve_target(target, len(vectors), outputs)
        classes = outputs.predicted(outputs.to_logits(raw)) if classes is None else classes
        roots = _square_roots(covariance, vectors, outputs.n_classes)

        scores = torch.zeros_like(vectors.values)
        for row, wanted in enumerate(classes.tolist()):
            root = roots[wanted]
            for draws in torch.arange(n_samples).split(vectors.batch_size):
                noise = torch.randn_like(vectors.values[row].expand(len(draws), -1))
                points = vectors.values[row] + spread * _times(noise, root)
                p, slopes = _log_slopes(vectors, outputs, points, row, wanted)
                # g = p * slopes. In this form a probability near zero divides nothing.
                scores[row] += p.to(slopes) @ (_times(_times(slopes, root), root) * slopes)
        return vectors.attributions(scores / n_samples)

    @classmethod
    def get_name(cls) -> str:
        """Return the method's name."""
        return cls.__name__

    def _meaning_of(self, raw: Tensor) -> OutputSpace:
        outputs = OutputSpace.infer(raw, self.output)
        if outputs.is_regression:
            raise ValueError("FI explains a probability, and this model gives regression outputs.")
        return OutputSpace(outputs.kind, outputs.shape) if self._has_log_odds else outputs


@torch.enable_grad()
def _log_slopes(
    vectors: Vectors, outputs: OutputSpace, points: Tensor, row: int, wanted: int
) -> tuple[Tensor, Tensor]:
    """Return a class's ``(n,)`` probabilities, and the ``(n, D)`` gradients of their logarithms."""
    logits = outputs.to_logits(vectors.outputs_at(points.requires_grad_(), row))
    if not logits.requires_grad:
        raise ValueError("FI needs gradients, and the model's outputs have none.")
    log_p = (logits.log_softmax(dim=1) if outputs.is_exclusive else F.logsigmoid(logits))[:, wanted]
    return log_p.detach().exp(), torch.autograd.grad(log_p.sum(), points)[0]


def _square_roots(covariance: Tensor | None, vectors: Vectors, n_classes: int) -> list[Tensor]:
    """Return the symmetric square root of each class's covariance, which may be singular."""
    if covariance is None:
        return [vectors.values.new_ones(1, 1)] * n_classes
    if not isinstance(covariance, Tensor):
        raise TypeError(f"covariance must be a tensor; got {type(covariance).__name__}.")
    trailing = (set(accumulate(reversed(x.shape[1:]), mul)) for x in vectors.tensors)
    sizes = sorted(set.intersection(*trailing) | {vectors.values.shape[1]})
    if not any(covariance.shape in ((n, n), (n_classes, n, n)) for n in sizes):
        raise ValueError(
            f"covariance must have the shape (E, E) or ({n_classes}, E, E), with E among {sizes}; "
            f"got {tuple(covariance.shape)}."
        )
    check_finite("covariance", covariance)
    matrices = covariance.detach().cpu().double()
    variances, axes = torch.linalg.eigh(matrices)
    slack = _ROUNDING * matrices.abs().max()
    if variances.min() < -slack or (matrices - matrices.mT).abs().max() > slack:
        raise ValueError("covariance must be symmetric and positive semi-definite.")
    roots = (axes * variances.clamp(min=0).sqrt()[..., None, :]) @ axes.mT
    return list(roots.to(vectors.values).expand(n_classes, -1, -1))


def _times(points: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each run of ``E`` elements of ``(n, D)`` points by an ``(E, E)`` matrix."""
    return (points.reshape(-1, len(matrix)) @ matrix).reshape(points.shape)


class INFD(PerturbationAttribution):
    """The attribution with the least infidelity, found by least squares for each input.

    For random perturbations I, the weights w minimise the mean of (w'I - (f(x) - f(x - I)))^2,
    where f is the target output. With fewer perturbations than elements, they are the shortest
    such weights.

    Args:
        forward_func: A function of float tensors. It needs no gradients.
        multiply_by_inputs: Whether scores are the weights times ``inputs - baselines``, and so
            the effects of removal. With ``False`` they are the paper's weights themselves.

    Example:
        >>> import torch
        >>> from captum_amortized import INFD
        >>> INFD(lambda x: x[:, 0] + 3 * x[:, 1]).attribute(torch.tensor([[2.0, 1.0]])).round()
        tensor([[2., 3.]])
    """

    def __init__(
        self, forward_func: Callable[..., Tensor], multiply_by_inputs: bool = True
    ) -> None:
        check_choice("multiply_by_inputs", multiply_by_inputs, (True, False))
        super().__init__(forward_func)
        self._multiply_by_inputs = multiply_by_inputs

    @torch.no_grad()
    def attribute(
        self,
        inputs: TensorOrTuple,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        perturbation: str = "noisy_baseline",
        n_samples: int = 1000,
        stdevs: float = 0.2,
        internal_batch_size: int = 256,
    ) -> TensorOrTuple:
        """Return scores in the inputs' shapes.

        Args:
            inputs: A tensor or tuple of tensors.
            baselines: The values that replace removed elements. The default is zero.
            target: The output to explain. ``None`` means each example's largest.
            additional_forward_args: Passed to the model after the inputs.
            perturbation: ``"noisy_baseline"`` replaces the whole input by its baseline plus
                Gaussian noise. ``"squares"`` removes from an image each square of 1 to 10 pixels
                a side in turn. Its weights are effects of removal already, which a pixel's
                channels share equally.
            n_samples: The number of noisy baselines for each input.
            stdevs: The standard deviation of their noise.
            internal_batch_size: The most rows in one call of the model.
        """
        check_choice("perturbation", perturbation, ("noisy_baseline", "squares"))
        n_samples = check_count("n_samples", n_samples)
        stdevs = check_number("stdevs", stdevs, positive=True)
        vectors = Vectors(self.forward_func, inputs, additional_forward_args, internal_batch_size)
        differences, raw = vectors.values - vectors.baselines(baselines), vectors.outputs()
        columns = vectors.columns(target, raw)

        def drops(row: int, steps: Tensor) -> Tensor:
            after = vectors.outputs_at(vectors.values[row] - steps, row)
            return (raw[row] - after).reshape(len(steps), -1)[:, columns[row]]

        if perturbation == "squares":
            squares = _squares(vectors)
            found = [drops(row, squares * x) for row, x in enumerate(differences)]
            return vectors.attributions(_least_squares(squares, torch.stack(found, dim=1)).T)
        _check_size(n_samples, differences.shape[1], "Lower n_samples.")
        weights = torch.zeros_like(differences)
        for row, difference in enumerate(differences):
            steps = difference - stdevs * torch.randn_like(difference.expand(n_samples, -1))
            weights[row] = _least_squares(steps, drops(row, steps)[:, None])[:, 0]
        return vectors.attributions(weights * differences if self._multiply_by_inputs else weights)

    @property
    def multiplies_by_inputs(self) -> bool:
        """The constructor's ``multiply_by_inputs``."""
        return self._multiply_by_inputs

    @classmethod
    def get_name(cls) -> str:
        """Return the method's name."""
        return cls.__name__


def _squares(vectors: Vectors) -> Tensor:
    """Return an ``(n, D)`` indicator of each square in the last two dimensions of one tensor."""
    image, *others = (x[0] for x in vectors.tensors)
    if others or image.dim() < 2:
        raise ValueError("perturbation='squares' needs one tensor of images, as (N, ..., H, W).")
    sides = range(1, min(*image.shape[-2:], _LARGEST_SIDE) + 1)
    runs = [[_runs(length, side) for length in image.shape[-2:]] for side in sides]
    count = sum(len(rows) * len(columns) for rows, columns in runs)
    _check_size(count, image.numel(), "Use perturbation='noisy_baseline'.")
    planes = torch.cat([torch.kron(rows, columns) for rows, columns in runs])
    return planes.repeat(1, image.shape[:-2].numel()).to(image)


def _runs(length: int, side: int) -> Tensor:
    """Return an indicator of each run of ``side`` neighbours among ``length`` places."""
    return torch.eye(length).unfold(0, side, 1).sum(dim=2)


def _check_size(n_perturbations: int, n_elements: int, advice: str) -> None:
    if n_perturbations * n_elements > _MOST_ELEMENTS:
        raise ValueError(
            f"{n_perturbations:,} perturbations of {n_elements:,} elements take too much memory. "
            f"{advice}"
        )


def _least_squares(steps: Tensor, drops: Tensor) -> Tensor:
    """Return the shortest ``(D, m)`` weights that best map ``(n, D)`` steps to ``(n, m)`` drops.

    The system is solved through the smaller of its two Gram matrices, in double precision.
    """
    a, b = steps.cpu().double(), drops.cpu().double()
    weights: Tensor
    if len(a) < a.shape[1]:
        weights = a.T @ (torch.linalg.pinv(a @ a.T, hermitian=True) @ b)
    else:
        weights = torch.linalg.pinv(a.T @ a, hermitian=True) @ (a.T @ b)
    return weights.to(steps)
