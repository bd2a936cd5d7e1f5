"""Whether explanations follow the model and the data, and resist small changes of the text."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from captum.attr import Attribution
from torch import Tensor, nn

from captum_amortized.base import AmortizedAttribution
from captum_amortized.core.arguments import Baselines, CaptumArgs, TensorOrTuple
from captum_amortized.core.batch import Batch
from captum_amortized.core.containers import chunks, rereadable
from captum_amortized.core.features import Features
from captum_amortized.core.model import ExplainedModel
from captum_amortized.core.modules import weights_device
from captum_amortized.diagnostics.compared_methods import compared_method
from captum_amortized.diagnostics.evaluation_set import CompareOptions, EvaluationSet
from captum_amortized.errors import FaithfulnessWarning, check_choice, check_count, check_number
from captum_amortized.methods.losses import between
from captum_amortized.metrics.agreement import jensen_shannon, top_k_overlap, total_variation
from captum_amortized.metrics.faithfulness import rank_correlation
from captum_amortized.metrics.sensitivity import Substitution
from captum_amortized.models.registry import with_model, wrap_model
from captum_amortized.report.probe import is_clear_gain
from captum_amortized.text.encoding import Text
from captum_amortized.training.data import format_labels
from captum_amortized.training.plan import seeded

_TEXTS_AT_ONCE = 128


class Sanity(NamedTuple):
    """For each input, Spearman's correlation of new scores with the original model's scores.

    The correlation is NaN for an input with fewer than two features.

    Attributes:
        randomized: With the scores for the randomized model. Lower is better.
        repeated: With a second run on the original model, using another seed. Higher is better.
        passed: Whether the mean of ``randomized`` is below half the mean of ``repeated``, and their
            difference is statistically significant. Scores that ignore the model fail, and so do
            scores that are only noise.
    """

    randomized: Tensor
    repeated: Tensor
    passed: bool


@torch.inference_mode(False)
def model_randomization(
    model: Any,
    inputs: Any,
    explainer: Any,
    *,
    layers: Sequence[str] | None = None,
    tokenizer: Any = None,
    training: Any = None,
    baselines: Baselines = None,
    feature_mask: TensorOrTuple | None = None,
    additional_forward_args: object = None,
    output: str | None = None,
    seed: int = 0,
    show_progress: bool = True,
) -> Sanity:
    """Check that explanations change when the model's weights are replaced by random ones.

    The model is copied first. An amortized explainer is fitted three times.

    Args:
        model: A torch module, a ``TextClassifier``, a pipeline or a Hugging Face classifier.
        inputs: The inputs whose explanations are compared.
        explainer: An explainer class of this package or of Captum, or a function from a model to an
            explainer. It may be paired with a dict of keywords, as in :func:`compare`.
        layers: The names of the submodules to randomize. The default is all. Each weight tensor is
            redrawn from a normal distribution with the same root mean square. Normalization layers
            are kept.
        tokenizer: The tokenizer of a Hugging Face model.
        training: Separate inputs on which to fit an amortized explainer.
        baselines: For tensors, the values that replace removed elements.
        feature_mask: For tensors, group ids. Each group is one feature.
        additional_forward_args: For tensors, passed to the model after the inputs.
        output: What the model returns, such as ``"logits"``. By default this is inferred.
        seed: The same seed gives the same result.
        show_progress: Whether to draw progress bars.
    """
    original_model = wrap_model(model, tokenizer)
    with seeded(check_count("seed", seed, 0) + 1):
        altered_model = _randomized(original_model, layers)
    args = CaptumArgs(baselines, feature_mask, additional_forward_args)
    options = CompareOptions(rereadable(training), show_progress=show_progress)
    return _compare_models(
        original_model, altered_model, rereadable(inputs), explainer, args, options, output, seed
    )


@torch.inference_mode(False)
def data_randomization(
    model: Any,
    inputs: Any,
    explainer: Any,
    *,
    train: Callable[[Tensor], Any],
    labels: Any,
    tokenizer: Any = None,
    training: Any = None,
    baselines: Baselines = None,
    feature_mask: TensorOrTuple | None = None,
    additional_forward_args: object = None,
    output: str | None = None,
    seed: int = 0,
    show_progress: bool = True,
) -> Sanity:
    """Check that explanations change when the model is retrained on shuffled labels.

    ``labels`` are the labels that ``model`` was trained on. ``train`` receives them as a tensor in
    random order, and must return a new model trained on that tensor. The other arguments are those
    of :func:`model_randomization`.
    """
    inputs, training = rereadable(inputs), rereadable(training)
    original_model = wrap_model(model, tokenizer, inputs if training is None else training)
    labels = format_labels(labels, len(labels))
    with seeded(check_count("seed", seed, 0) + 1):
        retrained = train(labels[torch.randperm(len(labels))])
    if retrained is None or retrained is model or retrained is original_model.info.wrapped:
        raise ValueError("train must return a new model, and leave the original unchanged.")
    args = CaptumArgs(baselines, feature_mask, additional_forward_args)
    options = CompareOptions(training, show_progress=show_progress)
    altered_model = with_model(original_model, retrained)
    return _compare_models(
        original_model, altered_model, inputs, explainer, args, options, output, seed
    )


def _compare_models(
    original_model: ExplainedModel,
    altered_model: ExplainedModel,
    inputs: Any,
    entry: Any,
    args: CaptumArgs,
    options: CompareOptions,
    output: str | None,
    seed: int,
) -> Sanity:
    method = entry[0] if isinstance(entry, tuple) and entry else entry
    if isinstance(method, Attribution) or not (callable(method) or isinstance(method, str)):
        raise TypeError(
            "The explainer must be built again for each model: pass its class, or a function "
            f"such as lambda model: L2X(model, k=5); got {type(method).__name__}."
        )

    def scores(data: EvaluationSet, run: int) -> Tensor:
        with seeded(seed + run):
            found = compared_method(entry, data, options, lambda _: data).run(seed + run).scores
        return found.where(valid, torch.nan)

    with seeded(seed):
        first = EvaluationSet(original_model, inputs, args, output=output)
        other = EvaluationSet(altered_model, inputs, args, output=first.runner.outputs.kind)
    other.classes, valid = first.classes, first.features.valid
    has_ranks = valid.sum(dim=1) > 1
    first_scores, second_scores = scores(first, 0), scores(first, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FaithfulnessWarning)  # Expected for a random model.
        randomized = rank_correlation(first_scores, scores(other, 1)).where(has_ranks, torch.nan)
    repeated = rank_correlation(first_scores, second_scores).where(has_ranks, torch.nan)
    gaps = (repeated - randomized)[has_ranks]
    is_significant = is_clear_gain(gaps, 0.999)
    is_halved = randomized.nanmean().clamp(min=0) < repeated.nanmean() / 2
    return Sanity(randomized, repeated, bool(is_significant and is_halved))


@torch.no_grad()
def _randomized(original_model: ExplainedModel, layers: Sequence[str] | None) -> ExplainedModel:
    if not isinstance(source := original_model.info.wrapped, nn.Module):
        raise TypeError(f"Only a torch module can be randomized; got {original_model.info.name}.")
    model_copy = copy.deepcopy(source)
    modules = dict(model_copy.named_modules())
    names = [""] if layers is None else [layers] if isinstance(layers, str) else list(layers)
    if unknown := [name for name in names if name not in modules]:
        children = [name for name, _ in model_copy.named_children()]
        raise ValueError(
            f"The model has no layer {unknown[0]!r}. Its top-level layers are {children}."
        )
    parts = nn.ModuleList(modules[name] for name in names).modules()
    weights = [p for x in parts if "Norm" not in type(x).__name__ for p in x.parameters(False)]
    if not weights:
        raise ValueError("There are no weights to randomize.")
    for weight in weights:
        weight.normal_(0, float(weight.float().square().mean().sqrt()))
    return with_model(original_model, model_copy)


class Stability(NamedTuple):
    """The result of :func:`stability`, with one value for each text.

    Attributes:
        jsd: Jensen-Shannon divergence between the normalized scores. Lower is better.
        tvd: Total variation distance between the predictions. Lower is better.
        overlap: The share of the top features that remain top features. Higher is better.
    """

    jsd: Tensor
    tvd: Tensor
    overlap: Tensor


@torch.no_grad()
def stability(
    explainer: AmortizedAttribution,
    texts: Any,
    against: str | AmortizedAttribution = "substitution",
    *,
    noise: float = 0.1,
    n_words: int = 1,
    k: int | float = 0.2,
    seed: int = 0,
) -> Stability:
    """Measure how scores and predictions change for perturbed texts, or for another explainer.

    The predictions are the explainer's own if it makes any, and otherwise the model's. Both sets of
    scores are for the class predicted before the change, and their magnitudes are normalized to sum
    to one.

    Args:
        explainer: A fitted explainer of texts.
        texts: Strings or pairs of strings.
        against: ``"substitution"`` replaces random words by their nearest neighbours among the
            token embeddings. ``"noise"`` adds Gaussian noise to those embeddings. An explainer,
            such as one fitted with another seed, is compared on the unchanged texts.
        noise: The noise's standard deviation, as a share of that of the embedding table.
        n_words: How many words to replace. Only words that are a single token are replaced.
        k: The count or share of top features, for the overlap.
        seed: The same seed gives the same perturbations.
    """
    model = _model_of(explainer)
    other = against if isinstance(against, AmortizedAttribution) else explainer
    perturb = None
    if not isinstance(against, AmortizedAttribution):
        check_choice("against", against, ("substitution", "noise"))
        if model.info.embedding is None:
            raise ValueError(
                f"against={against!r} needs the model's token embeddings, and {model.info.name} "
                "has none. Compare with another explainer instead."
            )
        perturb = (
            _Noise(model, check_number("noise", noise, positive=True))
            if against == "noise"
            else _substitution(model.forward_func, n_words)
        )
    parts = []
    with seeded(check_count("seed", seed, 0)):
        for part in chunks(model.all_rows(texts), _TEXTS_AT_ONCE):
            features = _features(model, part)
            changed = perturb(features) if perturb else _features(_model_of(other), part)
            if not torch.equal(features.valid, changed.valid):
                raise ValueError("The two explainers divide these texts into different features.")
            scores, logits = _scores_and_logits(explainer, features, None)
            new_scores, new_logits = _scores_and_logits(other, changed, logits)
            if (
                against == "noise"
                and features.valid.sum(dim=1).max() > 1
                and scores.equal(new_scores)
            ):
                raise ValueError(
                    "This explainer does not read the model's embeddings, so noise cannot reach it."
                )
            shares = (F.normalize(x.abs(), p=1, dim=1) for x in (scores, new_scores))
            tvd = between(total_variation, explainer.outputs, logits, new_logits)
            overlap = top_k_overlap(scores, new_scores, k=k, valid=features.valid)
            parts.append((jensen_shannon(*shares), tvd, overlap))
    return Stability(*map(torch.cat, zip(*parts, strict=True)))


def _model_of(explainer: AmortizedAttribution) -> ExplainedModel:
    if (model := explainer._fitted().model).info.granularity is None:
        raise TypeError("stability takes explainers of texts. For tensors, see sensitivity_max.")
    if model.info.has_focus:
        raise TypeError(
            "stability does not apply to entities or answers, which its edits may change."
        )
    return model


def _features(model: ExplainedModel, texts: list[Text]) -> Features:
    return model.encode(model.all_rows(texts)).features


def _scores_and_logits(
    explainer: AmortizedAttribution, features: Features, original_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the scores for the original classes, and the method's own logits or the model's."""
    explainer = explainer._for_call()
    state, predict = explainer._fitted(), explainer.recipe().predict
    logits = torch.zeros(len(features), explainer.outputs.n_classes, device=features.device)

    def observe(batch: Batch, rows: Tensor) -> None:
        logits[rows] = (predict(batch) if predict else batch.outputs).to(logits)

    state.score(explainer._target_scores, features, None, predict=True, observe=observe)
    targets = explainer.outputs.leading(logits if original_logits is None else original_logits)
    return state.score(explainer._target_scores, features, targets).scores, logits


class _Noise:
    """Adds Gaussian noise to the token embeddings of encoded texts."""

    def __init__(self, model: ExplainedModel, share: float) -> None:
        table: Any = model.info.embedding
        self._table = table
        self._std = share * float(table(_all_ids(table)).float().std())

    def __call__(self, features: Features) -> Features:
        vectors = self._table(features.inputs[0].to(weights_device([self._table]))).cpu()
        noisy = vectors + self._std * torch.randn_like(vectors)
        row_args = (*features.row_args[:2], True)
        return replace(features, args=(*features.args[:2], noisy), row_args=row_args)


def _substitution(classifier: Any, n_words: int) -> Callable[[Features], Features]:
    substitute = Substitution(classifier, n_words)
    return lambda features: replace(features, inputs=(substitute(features),))


def _all_ids(table: Any) -> Tensor:
    return torch.arange(len(table.weight), device=weights_device([table]))
