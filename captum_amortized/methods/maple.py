"""MAPLE: Plumb et al., "Model Agnostic Supervised Local Explanations", NeurIPS 2018."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from captum.attr import Attribution
from torch import Tensor

from captum_amortized.core.arguments import (
    Baselines,
    OneTarget,
    Target,
    TensorOrTuple,
    resolve_target,
)
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.errors import NotFittedError, check_choice, check_count, check_number
from captum_amortized.methods.per_input import Vectors

_MOST_HELD_OUT, _FEWEST_INPUTS = 200, 10


class MAPLE(Attribution):
    """A local linear model, fitted to the training inputs that share an input's forest leaves.

    ``fit`` trains a random forest on each of the model's outputs. Explaining an input then takes
    one weighted ridge regression on the forest's most useful elements, and no perturbed input.
    It suits tables, whose elements have the same meaning in every example.

    Args:
        forward_func: A function of float tensors. It needs no gradients.
        multiply_by_inputs: Whether scores are the coefficients times ``inputs - baselines``, and
            so the effects of removal. With ``False`` they are the paper's coefficients themselves.
        n_trees: The number of trees in each forest.
        min_samples_leaf: The fewest training inputs in a leaf.
        alpha: The ridge penalty.

    Example:
        >>> import torch
        >>> from captum_amortized import MAPLE
        >>> maple = MAPLE(lambda x: 3 * x[:, 0] + 2 * x[:, 1], n_trees=20).fit(torch.randn(200, 2))
        >>> maple.attribute(torch.ones(1, 2)).round()
        tensor([[3., 2.]])
    """

    def __init__(
        self,
        forward_func: Callable[..., Tensor],
        multiply_by_inputs: bool = True,
        *,
        n_trees: int = 200,
        min_samples_leaf: int = 10,
        alpha: float = 1e-3,
    ) -> None:
        check_choice("multiply_by_inputs", multiply_by_inputs, (True, False))
        super().__init__(forward_func)
        self.n_trees = check_count("n_trees", n_trees)
        self.min_samples_leaf = check_count("min_samples_leaf", min_samples_leaf)
        self.alpha = check_number("alpha", alpha, positive=True)
        self._multiply_by_inputs = multiply_by_inputs
        self._models: dict[int, LocalLinearModel] = {}

    def fit(
        self,
        inputs: TensorOrTuple,
        *,
        targets: Sequence[OneTarget] | None = None,
        additional_forward_args: Any = None,
        seed: int = 0,
        internal_batch_size: int = 256,
    ) -> Self:
        """Run the model once on each training input, and train the forests.

        A fifth of the inputs, at most 200, is held out to choose how many elements to use.

        Args:
            inputs: A tensor or tuple of tensors.
            targets: The outputs that will be explained. Each takes a forest. The default is all.
            additional_forward_args: Passed to the model after the inputs.
            seed: The random seed. The same seed gives the same fit.
            internal_batch_size: The most rows in one call of the model.
        """
        from sklearn.ensemble import RandomForestRegressor

        vectors = Vectors(self.forward_func, inputs, additional_forward_args, internal_batch_size)
        if len(vectors) < _FEWEST_INPUTS:
            raise ValueError(f"MAPLE needs at least {_FEWEST_INPUTS} inputs; got {len(vectors)}.")
        order = np.random.default_rng(check_count("seed", seed, 0)).permutation(len(vectors))
        raw = vectors.outputs()
        outputs = OutputSpace("regression", raw.shape[1:])
        named = None if targets is None else resolve_target(list(targets), len(targets), outputs)
        x, y = (_as_array(values)[order] for values in (vectors.values, raw))
        models = {}
        for column in range(outputs.n_classes) if named is None else named.unique().tolist():
            forest = RandomForestRegressor(
                self.n_trees,
                max_features=0.5,
                min_samples_leaf=self.min_samples_leaf,
                random_state=seed % 2**32,
            )
            models[column] = LocalLinearModel(forest, x, y[:, column], self.alpha)
        self._models, self._shapes = models, [tuple(x.shape[1:]) for x in vectors.tensors]
        return self

    def attribute(
        self,
        inputs: TensorOrTuple,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        internal_batch_size: int = 256,
    ) -> TensorOrTuple:
        """Return scores in the inputs' shapes, at one model call for each input.

        Args:
            inputs: A tensor or tuple of tensors, shaped as in the fit.
            baselines: The values that replace removed elements. The default is zero.
            target: The output to explain. ``None`` means each example's largest.
            additional_forward_args: Passed to the model after the inputs.
            internal_batch_size: The most rows in one call of the model.
        """
        if not self.is_fitted:
            raise NotFittedError("This MAPLE is not fitted. Call fit(inputs) first.")
        vectors = Vectors(self.forward_func, inputs, additional_forward_args, internal_batch_size)
        if (shapes := [tuple(x.shape[1:]) for x in vectors.tensors]) != self._shapes:
            raise ValueError(f"MAPLE was fitted on examples of {self._shapes}; got {shapes}.")
        differences = vectors.values - vectors.baselines(baselines)
        columns = vectors.columns(target, vectors.outputs()).cpu().numpy()
        if missing := set(columns.tolist()) - set(self._models):
            raise ValueError(f"Output {min(missing)} was not among the targets of MAPLE's fit.")
        points, found = _as_array(vectors.values), np.zeros(differences.shape)
        for column in set(columns.tolist()):
            rows = columns == column
            found[rows] = self._models[column].coefficients(points[rows])
        slopes = torch.from_numpy(found).to(differences)
        return vectors.attributions(slopes * differences if self._multiply_by_inputs else slopes)

    @property
    def is_fitted(self) -> bool:
        """Whether :meth:`fit` has been called."""
        return bool(self._models)

    @property
    def multiplies_by_inputs(self) -> bool:
        """The constructor's ``multiply_by_inputs``."""
        return self._multiply_by_inputs

    @classmethod
    def get_name(cls) -> str:
        """Return the method's name."""
        return cls.__name__


class LocalLinearModel:
    """MAPLE for one output. The first of the ``(N, D)`` rows are held out.

    Attributes:
        forest: The forest, trained on the other rows.
        used: The columns of the regressions, the most useful first.
    """

    def __init__(self, forest: Any, x: np.ndarray, y: np.ndarray, alpha: float) -> None:
        held_out = min(len(x) // 5, _MOST_HELD_OUT)
        self._x, self._y, self._alpha = x[held_out:], y[held_out:], alpha
        self.forest = forest.fit(self._x, self._y)
        self._leaves = forest.apply(self._x)
        self.used = np.argsort(-_root_gains(forest), kind="stable")
        guesses = np.stack(list(map(self._guesses, x[:held_out], forest.apply(x[:held_out]))))
        errors = np.square(guesses - y[:held_out, None]).mean(axis=0)
        self.used = self.used[: errors.argmin() + 1]

    def coefficients(self, points: np.ndarray) -> np.ndarray:
        """Return the ``(n, D)`` slopes of each point's regression; 0 for the unused columns."""
        slopes = np.zeros_like(points)
        for row, leaves in zip(slopes, self.forest.apply(points), strict=True):
            row[self.used] = np.linalg.solve(*self._regression(leaves)[:2])
        return slopes

    def _regression(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Return both sides of a point's normal equations, and the means that centre them.

        A training row's weight is the sum, over the leaves that it shares with the point, of one
        over the leaf's size.
        """
        shared = self._leaves == leaves
        near = shared.any(axis=1)
        weights = shared[near] @ (1 / shared.sum(axis=0))
        x, y = self._x[near][:, self.used], self._y[near]
        mean_x, mean_y = np.average(x, axis=0, weights=weights), np.average(y, weights=weights)
        weighted = (x - mean_x).T * weights
        gram = weighted @ (x - mean_x)
        # The second term outweighs rounding errors when columns of large values are collinear.
        gram += np.diag(self._alpha + 1e-12 * gram.diagonal())
        return gram, weighted @ (y - mean_y), mean_x, mean_y

    def _guesses(self, point: np.ndarray, leaves: np.ndarray) -> np.ndarray:
        """Return the predictions from the first 1, 2, ... columns.

        The Cholesky factor of each of those regressions is a corner of the whole one's, so one
        factorization gives them all.
        """
        gram, moments, mean_x, mean_y = self._regression(leaves)
        sides = np.column_stack([moments, point[self.used] - mean_x])
        terms = np.linalg.solve(np.linalg.cholesky(gram), sides).prod(axis=1)
        return np.asarray(terms.cumsum() + mean_y)


def _root_gains(forest: Any) -> np.ndarray:
    """Return, for each column, the total fall in impurity at the roots that split on it."""
    gains = np.zeros(forest.n_features_in_)
    for tree in (x.tree_ for x in forest.estimators_ if x.tree_.node_count > 1):
        impurities = tree.impurity * tree.weighted_n_node_samples
        children = impurities[tree.children_left[0]] + impurities[tree.children_right[0]]
        gains[tree.feature[0]] += impurities[0] - children
    return gains


def _as_array(values: Tensor) -> np.ndarray:
    return values.reshape(len(values), -1).cpu().double().numpy()
