"""Checks of the features that an explainer selects: by class, by new networks, and as words."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from importlib.resources import files
from itertools import combinations
from typing import Any, NamedTuple, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.arguments import TensorOrTuple, check_finite
from captum_amortized.core.batch import Batch
from captum_amortized.core.features import random_features
from captum_amortized.core.runner import QueryRunner
from captum_amortized.diagnostics.conversion import Explanations, read_explanations
from captum_amortized.display.explanation import Explanation
from captum_amortized.errors import check_count
from captum_amortized.metrics.removal import Experiment, Keywords, Outcome, direction
from captum_amortized.networks.factory import NetworkFactory
from captum_amortized.networks.input_spec import measure_inputs, with_statistics
from captum_amortized.report.probe import MaskProbeResult, probe_masks
from captum_amortized.training.cache import ModelOutputs, QueryCache
from captum_amortized.training.fitting import held_out_loss
from captum_amortized.training.loop import train
from captum_amortized.training.plan import FitConfig, seeded
from captum_amortized.training.recipe import Phase, Recipe

_N_FOLDS, _MIN_INPUTS = 3, 30
_BATCH_SIZE, _N_STEPS, _N_CHECKS = 32, 600, 10

#: ``"wordnet"``, or a mapping or function from a word to its synonyms.
Synonyms = str | Mapping[str, Iterable[str]] | Callable[[str], Iterable[str]]


class ClassSpecificity(NamedTuple):
    """How specific the explanations of different classes are to their own class.

    Attributes:
        faithfulness: ``(B, classes)``: 1 where the model predicts a class from that class's top
            features alone. Higher is better.
        iou: ``(B,)``: the intersection over union of two classes' top features, averaged over all
            pairs of classes. Lower is better. Two empty selections count as equal.
    """

    faithfulness: Tensor
    iou: Tensor


def class_specificity(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: Mapping[Any, TensorOrTuple],
    *,
    k: int | float = 0.2,
    **keywords: Unpack[Keywords],
) -> ClassSpecificity:
    """Return AIM's class-specific faithfulness and pairwise IoU.

    ``attributions`` maps each of two or more targets to its attributions. The other arguments are
    those of :func:`~captum_amortized.metrics.comprehensiveness`, without ``target``.
    """
    if not isinstance(attributions, Mapping) or len(attributions) < 2 or "target" in keywords:
        raise ValueError(
            "attributions must be a dict from two or more targets to their attributions, and "
            "target must be left out."
        )
    experiments = [
        Experiment.of(forward_func, inputs, scores, **{**keywords, "target": target})
        for target, scores in attributions.items()
    ]
    agreements = [x.outcome(k, keep_top=True).decides_for_target() for x in experiments]
    overlaps = [
        ((a & b).sum(dim=1) / (a | b).sum(dim=1)).nan_to_num(1.0)
        for a, b in combinations([x.top(k) for x in experiments], 2)
    ]
    return ClassSpecificity(torch.stack(agreements, dim=1), torch.stack(overlaps).mean(dim=0))


def mask_probe(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    **keywords: Unpack[Keywords],
) -> MaskProbeResult:
    """Measure how well a linear probe predicts the target from the top positions alone.

    In text, positions should say little about the class, so a flagged explainer has encoded the
    class in them. In tables and images, classes may really depend on different positions; there,
    compare :func:`eval_x` with :func:`approximator_accuracy` instead. Positions are counted from
    both ends of the input. Up to 2,000 inputs are used, each predicted by a probe fitted on the
    others. The arguments are those of :func:`~captum_amortized.metrics.comprehensiveness`.
    """
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    unmasked = experiment.unchanged()
    if unmasked.outputs.is_regression:
        raise ValueError("The probe predicts classes, and a regression model has none.")
    return probe_masks(experiment.top(k), experiment.features.valid, unmasked.targets)


@direction(higher_is_better=True)
def approximator_accuracy(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    epochs: int | None = None,
    seed: int = 0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """Post-hoc accuracy of a network trained to imitate the model from the selected features.

    Higher is better. This is MEED's FS-A. It avoids running the model on inputs with removed
    features. However, the network can learn to read the class from the selection's pattern, which
    :func:`eval_x` rules out. Each third of the inputs is evaluated by a network trained on the
    other two, so pass a thousand inputs or more.

    Args:
        forward_func: The model: a callable on tensors, or a ``TextClassifier``.
        inputs: A tensor or a tuple of tensors.
        attributions: Scores in the inputs' shapes, from any method.
        k: The count or share of top features to select.
        epochs: The most passes over the inputs. The default depends on their number.
        seed: The same seed gives the same networks.
        **keywords: The other keywords of :func:`~captum_amortized.metrics.comprehensiveness`.
    """
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    return _cross_fitted(experiment, experiment.top(k), _explainer_selection, epochs, seed)


@direction(higher_is_better=False)
def unselected_approximator_accuracy(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    epochs: int | None = None,
    seed: int = 0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """:func:`approximator_accuracy` for all but the top features: MEED's FU-A. Lower is better."""
    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    unselected = ~experiment.top(k) & experiment.features.valid
    return _cross_fitted(experiment, unselected, _explainer_selection, epochs, seed)


@direction(higher_is_better=True)
def eval_x(
    forward_func: Callable[..., Any],
    inputs: TensorOrTuple,
    attributions: TensorOrTuple,
    *,
    k: int | float = 0.2,
    epochs: int | None = None,
    seed: int = 0,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """:func:`approximator_accuracy` with a network that is trained only on random selections.

    Higher is better. This is the eACC of Jethani et al. (2021), with random selections of size
    ``k``. A result far below :func:`approximator_accuracy` means that the selection's pattern
    encodes the class.
    """

    def at_random(batch: Batch) -> Tensor:
        return random_features(batch.valid, k)

    experiment = Experiment.of(forward_func, inputs, attributions, **keywords)
    return _cross_fitted(experiment, experiment.top(k), at_random, epochs, seed)


def _explainer_selection(batch: Batch) -> Tensor:
    assert batch.labels is not None
    return batch.labels[:, : batch.valid.shape[1]]


def _cross_fitted(
    experiment: Experiment,
    keep: Tensor,
    training_masks: Callable[[Batch], Tensor],
    epochs: int | None,
    seed: int,
) -> Tensor:
    """Return 1 for each input where a network trained on the other folds predicts the target."""
    features, unmasked = experiment.features, experiment.unchanged()
    unmasked.agreement()  # Raises for a regression model, before any training.
    if len(features) < _MIN_INPUTS:
        raise ValueError(
            f"This metric trains a network, so it needs at least {_MIN_INPUTS} inputs, and "
            f"preferably a thousand; got {len(features)}."
        )
    epochs = None if epochs is None else check_count("epochs", epochs)
    runner, after = experiment.runner, torch.zeros_like(unmasked.before)

    def cache(rows: Tensor) -> QueryCache:
        """Return the rows as a cache, with each row's selection stored as its label."""
        model_outputs = ModelOutputs(unmasked.before[rows], [])
        return QueryCache(features.take(rows), model_outputs, keep[rows], runner, ())

    with seeded(check_count("seed", seed, 0)), torch.inference_mode(False), torch.enable_grad():
        folds = torch.randperm(len(features)).tensor_split(_N_FOLDS)
        for fold in folds:
            others = torch.cat([x for x in folds if x is not fold])
            validation, training = map(cache, others.tensor_split([len(others) // 10]))
            network = _train_predictor(runner, training, validation, training_masks, epochs)
            test = cache(fold)
            for rows in test.plan_batches(_BATCH_SIZE):
                batch = test.batch(rows)
                after[fold[rows]] = network(batch, _explainer_selection(batch)).detach().to(after)
    return Outcome(unmasked.outputs, unmasked.before, after, unmasked.targets).agreement()


def _train_predictor(
    runner: QueryRunner,
    training: QueryCache,
    validation: QueryCache,
    masks: Callable[[Batch], Tensor],
    epochs: int | None,
) -> nn.Module:
    features = training.features
    spec = measure_inputs(
        runner, "embeddings" if runner.model.info.offers_embeddings else "scratch", features
    )
    network = NetworkFactory(with_statistics(spec, features), runner).predictor()
    network.to(runner.model.device_for(features))

    def loss(batch: Batch) -> Tensor:
        return runner.outputs.loss(network(batch, masks(batch)), batch.outputs).mean()

    train(
        nn.ModuleDict({"network": network}),
        Recipe([Phase(loss, ("network",))]),
        training,
        FitConfig(epochs=epochs, batch_size=_BATCH_SIZE),
        query_rounds=(),
        validate=lambda: held_out_loss(loss, validation, _BATCH_SIZE),
        max_checks=_N_CHECKS,
        default_steps=_N_STEPS,
    )
    return network


def related_words(synonyms: Synonyms) -> Callable[[str], frozenset[str]]:
    """Return a function from a word to the set of that word and its synonyms, in lower case."""
    if isinstance(synonyms, Mapping):
        table = {word.lower(): others for word, others in synonyms.items()}
        return related_words(lambda word: table.get(word, ()))
    if synonyms == "wordnet":
        return related_words(partial(_from_wordnet, _wordnet()))
    if not callable(synonyms):
        raise ValueError(
            f"synonyms must be 'wordnet', a mapping or a function; got {synonyms!r:.60}."
        )

    @cache
    def related(word: str) -> frozenset[str]:
        others = synonyms(word) or ()
        return frozenset(map(str.lower, [word, *([others] if isinstance(others, str) else others)]))

    return related


def _wordnet() -> Any:
    advice = "or pass your own synonyms."
    try:
        from nltk.corpus import wordnet

        wordnet.ensure_loaded()
    except ImportError:
        raise ImportError(
            f"WordNet needs NLTK: install captum_amortized[wordnet], {advice}"
        ) from None
    except LookupError:
        raise LookupError(
            f"WordNet's data is missing: run nltk.download('wordnet'), {advice}"
        ) from None
    return wordnet


def _from_wordnet(wordnet: Any, word: str) -> Iterator[str]:
    """Yield the lemmas of every sense of the word's base forms."""
    return (name for sense in wordnet.synsets(word) for name in sense.lemma_names())


@direction(higher_is_better=False)
def purity(
    explanations: Explanations, *, k: int | float = 0.2, stopwords: Collection[str] | None = None
) -> Tensor:
    """Return the share of each text's top features that are stop words or punctuation.

    Lower is better, despite the name, which comes from AIM. It is 0 where nothing is selected.

    Args:
        explanations: Explanations in any form that :func:`summarize` takes. Case is ignored.
        k: The count or share of each text's features that are its top features.
        stopwords: The stop words. The default is a list of English function words.
    """
    stop = _stop_set(stopwords)
    tops = (_top_words(x, k) for x in read_explanations(explanations))
    return torch.tensor(
        [sum(_is_stop_word(w, stop) for w in top) / max(len(top), 1) for top in tops]
    )


@direction(higher_is_better=False)
def brevity(
    explanations: Explanations, *, k: int | float = 0.2, synonyms: Synonyms = "wordnet"
) -> Tensor:
    """Count the groups of related words among each text's top features. Lower is better.

    Two words are related if they are equal, if one is a synonym of the other, or if they share a
    synonym. Words that a chain of such relations connects form one group.

    Args:
        explanations: Explanations in any form that :func:`summarize` takes. Case is ignored.
        k: The count or share of each text's features that are its top features.
        synonyms: A mapping or function from a word in lower case to its synonyms. ``"wordnet"``
            needs this package's ``wordnet`` extra, and ``nltk.download("wordnet")``.
    """
    related, counts = related_words(synonyms), []
    for explanation in read_explanations(explanations):
        groups: list[frozenset[str]] = []
        for words in map(related, _top_words(explanation, k)):
            joined = words.union(*(group for group in groups if group & words))
            groups = [*(group for group in groups if not group & words), joined]
        counts.append(float(len(groups)))
    return torch.tensor(counts)


@direction(higher_is_better=True)
def neighbour_iou(
    explanations: Explanations,
    *,
    k: int | float = 0.2,
    n_neighbours: int = 10,
    vectors: Any = None,
    stopwords: Collection[str] | None = None,
) -> Tensor:
    """Return the mean intersection over union of each text's top words with its neighbours'.

    Higher is better. A text's neighbours are the texts that are explained for the same label and
    have the most words in common with it, by the Jaccard index. Stop words and punctuation are
    dropped from the top words, and two empty sets score 0. A text without neighbours gets NaN.

    Args:
        explanations: Explanations in any form that :func:`summarize` takes. The time grows with the
            square of their number.
        k: The count or share of each text's features that are its top features.
        n_neighbours: How many neighbours to compare each text with.
        vectors: A vector for each text, such as its sentence embedding. If given, another
            ``n_neighbours`` are found by cosine similarity, as in AIM.
        stopwords: The stop words. The default is a list of English function words.
    """
    count, stop = check_count("n_neighbours", n_neighbours), _stop_set(stopwords)
    listed = list(read_explanations(explanations))
    texts = [set(map(_normalized, x.features)) for x in listed]
    tops = [{word for word in _top_words(x, k) if not _is_stop_word(word, stop)} for x in listed]
    if vectors is not None:
        vectors = torch.as_tensor(vectors).detach().cpu().double()
        if vectors.dim() != 2 or len(vectors) != len(listed):
            shape = tuple(vectors.shape)
            raise ValueError(f"vectors has shape {shape} for {len(listed)} explanations.")
        check_finite("vectors", vectors)
        vectors = F.normalize(vectors, dim=1)
    means = []
    for i, explanation in enumerate(listed):
        others = [
            j for j, other in enumerate(listed) if other.label == explanation.label and j != i
        ]
        others.sort(key=lambda j: -_jaccard(texts[i], texts[j]))
        near, far = others[:count], others[count:]
        if vectors is not None:
            order = (vectors[far] @ vectors[i]).argsort(descending=True, stable=True)
            near += [far[j] for j in order[:count]]
        means.append(torch.tensor([_jaccard(tops[i], tops[j]) for j in near]).mean())
    return torch.tensor(means)


def _normalized(feature: str) -> str:
    return feature.strip().lower().replace("\u2019", "'")


def _top_words(explanation: Explanation, k: int | float) -> list[str]:
    return [_normalized(feature) for feature, _ in explanation.top(k)]


def _is_stop_word(word: str, stop: Collection[str]) -> bool:
    return word in stop or not any(char.isalnum() for char in word)


def _jaccard(first: set[str], second: set[str]) -> float:
    shared = len(first & second)
    return shared / max(len(first) + len(second) - shared, 1)


def _stop_set(stopwords: Iterable[str] | None) -> frozenset[str]:
    if isinstance(stopwords, str):
        raise TypeError(f"stopwords must be a collection of words; got {stopwords!r:.60}.")
    return _english() if stopwords is None else frozenset(map(_normalized, stopwords))


@cache
def _english() -> frozenset[str]:
    return frozenset((files(__package__) / "stopwords.txt").read_text(encoding="utf-8").split())
