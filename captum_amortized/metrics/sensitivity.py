"""How explanations and predictions respond to small changes of the input."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from captum_amortized.core.arguments import TensorOrTuple, format_inputs
from captum_amortized.core.features import Features, Ks, Tensors, check_k, check_ks, random_features
from captum_amortized.core.model import ExplainedModel
from captum_amortized.core.modules import differentiable, weights_device
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import batch_budget, cut_batches
from captum_amortized.errors import check_choice, check_count
from captum_amortized.metrics.removal import Experiment, Keywords, direction
from captum_amortized.models.classifier import TextClassifier
from captum_amortized.networks.encoders import nearest_rows
from captum_amortized.text.encoding import TextBatch
from captum_amortized.text.features import TextFeatures, batch_features

# The radii that are searched, as powers of two times the norm of the whole input.
_LOWEST, _HIGHEST = -12.0, 4.0

# What byte-level and SentencePiece tokenizers put at the start of a word.
_WORD_MARKS = "\u0120\u2581"


@direction(higher_is_better=False)
def adversarial_sensitivity(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: Ks = (0.1, 0.2, 0.5),
    n_steps: int = 5,
    n_halvings: int = 10,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """The smallest change to the top features that flips the prediction (Yin et al., 2022).

    Lower is better. The change is the Frobenius norm of a perturbation of float inputs or of a
    text's embeddings, averaged over ``k``. It is 0 where the model does not predict the target to
    begin with. Where no perturbation flips the prediction, it is the largest radius searched: 16
    times the norm of the input, and at least 16.

    Args:
        forward_func: A differentiable classifier.
        inputs: A tensor or a tuple of tensors.
        attributions: Scores in the inputs' shapes, from any method.
        k: One or more counts or shares of top features.
        n_steps: The steps of projected gradient descent for each radius that is tried.
        n_halvings: The steps of bisection on the radius. Ten find it to about 1%.
        **keywords: The other keywords of :func:`comprehensiveness`.
    """
    n_steps, n_halvings = check_count("n_steps", n_steps), check_count("n_halvings", n_halvings)
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    model, features, unmasked = experiment.runner.model, experiment.features, experiment.unchanged()
    if unmasked.outputs.is_regression:
        raise ValueError("adversarial_sensitivity needs classes, and regression has none.")
    tops, device = [experiment.top(each) for each in check_ks(k)], model.device_for(features)
    radii = torch.zeros(len(features))

    def measure(rows: Tensor) -> None:
        part = features.take(rows).to(device)
        attack = _Attack(model, unmasked.outputs, part, unmasked.targets[rows].to(device))
        chosen = (top[rows, : part.valid.shape[1]].to(device) for top in tops)
        found = [attack.smallest_radius(x, n_steps, n_halvings) for x in chosen]
        radii[rows] = torch.stack(found).sum(dim=0).to(radii)

    with torch.inference_mode(False), torch.enable_grad(), differentiable(model.modules):
        for batch in cut_batches(costs := model.costs(features).whole, batch_budget(device)):
            experiment.runner.scope.map(measure, batch, int(costs[batch[0]]))
    return (radii / len(tops)).to(features.device)


class _Attack:
    def __init__(
        self, model: ExplainedModel, outputs: OutputSpace, features: Features, targets: Tensor
    ) -> None:
        self._model, self._outputs, self._features = model, outputs, features
        self._targets, self._start = targets[:, None], features.inputs
        if isinstance(features, TextFeatures) and model.info.embedding is not None:
            given = features.embeddings
            vectors = model.info.embedding(features.inputs[0]) if given is None else given
            self._start = (vectors.detach() * features.args[0][..., None],)
        elif not all(x.is_floating_point() for x in features.inputs):
            raise TypeError(
                "adversarial_sensitivity needs float inputs. For ids, pass their embeddings and a "
                "model that takes embeddings."
            )

    def smallest_radius(self, top: Tensor, n_steps: int, n_halvings: int) -> Tensor:
        """Return the ``(B,)`` smallest radii that flip the prediction, by bisection in logs."""
        free = self._features.spread(top.float())
        free = tuple(_trailing(x, like) for x, like in zip(free, self._start, strict=True))
        unit = _norm(self._start).clamp(min=1)
        low, high = torch.full_like(unit, _LOWEST), torch.full_like(unit, _HIGHEST)
        for _ in range(n_halvings):
            middle = (low + high) / 2
            flipped = self._flips(free, unit * middle.exp2(), n_steps)
            low, high = low.where(flipped, middle), middle.where(flipped, high)
        return unit * high.exp2() * (self._margins(self._start).detach() > 0)

    def _flips(self, free: Tensors, radius: Tensor, n_steps: int) -> Tensor:
        delta = tuple(torch.zeros_like(x, dtype=torch.float) for x in self._start)
        done = torch.zeros_like(radius, dtype=torch.bool)
        for step in range(n_steps + 1):
            pairs = zip(self._start, delta, strict=True)
            margins = self._margins(tuple((x + d.requires_grad_()).to(x) for x, d in pairs))
            done |= margins <= 0
            if step == n_steps or done.all():
                break
            if not margins.requires_grad:
                raise ValueError("adversarial_sensitivity needs a differentiable model.")
            gradients = torch.autograd.grad(margins.sum(), delta, materialize_grads=True)
            downhill = tuple(
                -gradient * mask for gradient, mask in zip(gradients, free, strict=True)
            )
            length = radius * min(2.5 / n_steps, 1)
            moves = _scaled(downhill, length / _norm(downhill).clamp(min=1e-30))
            delta = tuple(d.detach() + move for d, move in zip(delta, moves, strict=True))
            delta = _scaled(delta, (radius / _norm(delta)).clamp(max=1))
        return done

    def _margins(self, values: Tensors) -> Tensor:
        """Return the target's logit minus the best other; if multi-label, the logit itself."""
        features = self._features
        if isinstance(features, TextFeatures):
            features = replace(features, args=(*features.args[:2], values[0], *features.args[3:]))
        else:
            features = replace(features, inputs=values)
        logits = self._outputs.to_logits(self._model.predict(features))
        target_logits = logits.gather(1, self._targets)[:, 0]
        if not self._outputs.is_exclusive:
            return target_logits
        return target_logits - logits.scatter(1, self._targets, -torch.inf).amax(dim=1)


def _trailing(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (like.dim() - values.dim()))


def _norm(tensors: Tensors) -> Tensor:
    flat = torch.cat([x.reshape(len(x), -1).float() for x in tensors], dim=1)
    return flat.square().sum(dim=1).sqrt()


def _scaled(tensors: Tensors, factors: Tensor) -> Tensors:
    return tuple(x * _trailing(factors, x) for x in tensors)


def word_removal(
    batch: TextBatch, *, k: int | float = 0.2, reduce: str = "mean"
) -> Callable[..., tuple[Tensor, Tensor]]:
    """A ``perturb_func`` for Captum's ``infidelity``, which removes features at random.

    ``infidelity`` compares the scores with the model's logits, so pass ``normalize=True``.

    Args:
        batch: The encoded texts. Their features are removed by their classifier's rule.
        k: How many features to remove: a count, or a share of each text's features.
        reduce: How to combine the scores of a feature's tokens, as in :func:`comprehensiveness`.
    """
    check_choice("reduce", reduce, ("mean", "sum"))
    whole, k = batch_features(batch), check_k(k)

    def perturb(inputs: TensorOrTuple, _baselines: object = None) -> tuple[Tensor, Tensor]:
        features = _repeated_like(whole, inputs)
        removed = random_features(features.valid, k)
        weights = (
            removed / _token_counts(features).clamp(min=1) if reduce == "mean" else removed.float()
        )
        return features.spread(weights)[0], features.remove(~removed)[0]

    return perturb


def word_substitution(
    classifier: TextClassifier, batch: TextBatch, *, n_words: int = 1
) -> Callable[[TensorOrTuple], Tensor]:
    """A ``perturb_func`` for Captum's ``sensitivity_max``, which replaces words at random.

    A word becomes its nearest neighbour among the token embeddings. Only words of a single token
    are replaced, so ``batch.feature_mask`` still holds.

    Args:
        classifier: The model.
        batch: The encoded texts.
        n_words: How many words to replace in each text.
    """
    whole, substitute = batch_features(batch), Substitution(classifier, n_words)
    return lambda inputs: substitute(_repeated_like(whole, inputs))


class Substitution:
    """Maps encoded texts to token ids with some words replaced by their nearest neighbours."""

    def __init__(self, classifier: TextClassifier, n_words: int) -> None:
        if not isinstance(classifier, TextClassifier):
            raise TypeError(
                "Substituting words needs the token embeddings of a TextClassifier; got "
                f"{type(classifier).__name__}."
            )
        vocabulary = classifier.tokenizer.get_vocab()
        words = sorted(i for token, i in vocabulary.items() if token.lstrip(_WORD_MARKS).isalpha())
        self._words, self._count = torch.tensor(words), check_count("n_words", n_words)
        device = weights_device([classifier])
        self._vectors = classifier.embed(self._words.to(device)).cpu()

    def __call__(self, features: Features) -> Tensor:
        ids = features.inputs[0].cpu().clone()
        whole = (features.spread(_token_counts(features))[0].cpu() == 1) & torch.isin(
            ids, self._words
        )
        chosen = random_features(whole, self._count)
        vectors = self._vectors[torch.searchsorted(self._words, ids[chosen])]
        ids[chosen] = self._words[nearest_rows(vectors, self._vectors, 1)[:, 0]]
        return ids.to(features.device)


def _token_counts(features: Features) -> Tensor:
    ones = torch.ones(*features.inputs[0].shape, 1, device=features.device)
    return features.pool((ones,), mean=False)[..., 0]


def _repeated_like(features: Features, inputs: TensorOrTuple) -> Features:
    """Repeat each row as Captum has repeated ``inputs`` before it calls ``perturb_func``."""
    ids = format_inputs(inputs)[0]
    repeated = features.take(
        torch.arange(len(features)).repeat_interleave(len(ids) // len(features))
    )
    if not torch.equal(repeated.inputs[0], ids):
        raise ValueError("This perturbation was made for another batch: pass batch.input_ids.")
    return repeated
