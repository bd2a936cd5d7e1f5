"""``check_explainer``: checks that any method should pass, including one of your own."""

import copy
import pickle
import random
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from captum.attr import NoiseTunnel
from torch import Tensor, nn

from captum_amortized import metrics
from captum_amortized.base import AmortizedAttribution
from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.batch import Batch
from captum_amortized.errors import FaithfulnessWarning
from captum_amortized.models.classifier import TextClassifier
from captum_amortized.networks import MaskedPredictor
from captum_amortized.networks.factory import AttentionClassifier
from captum_amortized.networks.sequences import FrozenVectors
from captum_amortized.training.plan import seeded

N_COLUMNS = 8
CUES = {"awful": 0, "dreary": 0, "lovely": 1, "superb": 1}

_FILLERS = ["the", "a", "film", "plot", "cast", "was", "is", "and", "of", "quite", "scene", "story"]
_PIECES = ["over", "##long", "##ture"]

_N_TRAINING, _N_BRIEF, _N_TESTED = 400, 128, 40

_SHARE_RECOVERED = 0.9


class SwitchedColumns(nn.Module):
    """A classifier that reads only columns 1 and 4. In ``planted_table``, one of them is zero.

    Its dropout and batch norm expose a fit that wrongly runs the model in training mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.5)
        self.norm = nn.BatchNorm1d(N_COLUMNS)
        self.weight = nn.Parameter(torch.tensor([0.0, 1.5, 0, 0, -1.5, 0, 0, 0]))

    def forward(self, x: Tensor) -> Tensor:
        margin: Tensor = self.dropout(self.norm(x)) @ self.weight
        return torch.stack([-margin, margin], dim=1)


def planted_table(size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return rows for ``SwitchedColumns``, and the column that decides each row's class."""
    with seeded(seed):
        rows = torch.randn(size, N_COLUMNS)
        deciding = torch.tensor([1, 4])[torch.randint(2, (size,))]
    rows[:, [1, 4]] = rows[:, [1, 4]] + rows[:, [1, 4]].sign()
    rows[torch.arange(size), 5 - deciding] = 0
    return rows, deciding


def planted_texts(size: int, seed: int) -> tuple[list[str], list[str]]:
    """Return texts of filler words with one word from ``CUES`` each, and those cue words."""
    rng = random.Random(seed)
    texts, cues = [], []
    for _ in range(size):
        words = rng.choices([*_FILLERS, "overlong", "overture"], k=rng.randint(3, 9))
        cues.append(rng.choice(sorted(CUES)))
        words.insert(rng.randint(0, len(words)), cues[-1])
        texts.append(" ".join(words))
    return texts, cues


@cache
def cue_classifier() -> tuple[Any, Any]:
    """Train a tiny BERT on ``planted_texts``, and return it with its tokenizer.

    It predicts the class of a text's cue word, and gives even odds to a text without one.
    """
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CUES, *_FILLERS, *_PIECES]
    tokenizer = BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    settings: dict[str, Any] = {
        "vocab_size": len(words),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 64,
        "id2label": {0: "bad", 1: "good"},
    }
    with seeded(0), torch.enable_grad():
        model = BertForSequenceClassification(BertConfig(**settings))
        optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
        for step in range(150):
            texts = [
                " ".join(word for word in text.split() if torch.rand(()) < 0.7)
                for text in planted_texts(32, seed=1000 + step)[0]
            ]
            signs = [sum(2 * CUES[w] - 1 for w in text.split() if w in CUES) for text in texts]
            logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
            optimizer.zero_grad()
            F.mse_loss(logits[:, 1] - logits[:, 0], 3.0 * torch.tensor(signs)).backward()
            optimizer.step()
    model.zero_grad()
    model.train(False)
    return model, tokenizer


@dataclass
class Case:
    """One method, and one model for which the deciding feature of each input is known.

    Attributes:
        name: The kind of input, for error messages.
        build: Takes a model and returns an unfitted explainer.
        unseen: Inputs for ``explain``, which no fit has seen.
        tensor: The unseen inputs as ``attribute`` takes them.
        planted: For each unseen input, the name of the feature that decides the prediction.
        context: The other arguments of ``attribute`` for the unseen inputs.
    """

    name: str
    build: Callable[[Any], AmortizedAttribution]
    model: nn.Module
    training: Any
    unseen: Any
    tensor: Tensor
    planted: list[str]
    context: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_table(cls, build: Callable[[Any], AmortizedAttribution]) -> "Case":
        """Return a case with rows of numbers, whose model is left in training mode."""
        rows, deciding = planted_table(_N_TESTED, seed=1)
        training, _ = planted_table(_N_TRAINING, seed=0)
        planted = [f"feature {column}" for column in deciding.tolist()]
        return cls("tensors", build, SwitchedColumns(), training, rows, rows, planted)

    @classmethod
    def of_text(cls, build: Callable[[Any], AmortizedAttribution]) -> "Case":
        """Return a case with texts of several lengths and a Hugging Face model."""
        classifier = TextClassifier(*copy.deepcopy(cue_classifier()))
        texts, cues = planted_texts(_N_TESTED, seed=1)
        batch = classifier.encode(texts)
        context = {
            "baselines": batch.baselines,
            "feature_mask": batch.feature_mask,
            "additional_forward_args": batch.additional_forward_args,
        }
        training, _ = planted_texts(_N_TRAINING, seed=0)
        return cls("text", build, classifier, training, texts, batch.input_ids, cues, context)

    @cached_property
    def explainer(self) -> AmortizedAttribution:
        """An explainer that has trained long enough to find the planted features."""
        return self._fit(self.training, epochs=25, max_queries=5000)

    @cached_property
    def short_fit(self) -> AmortizedAttribution:
        """The result of ``fit_briefly()``, for checks that can share it."""
        return self.fit_briefly()

    def fit_briefly(self, seed: int = 0) -> AmortizedAttribution:
        """Return a new explainer after a fit that is too short to give good scores."""
        return self._fit(self.training[:_N_BRIEF], epochs=2, max_queries=600, seed=seed)

    def _fit(self, inputs: Any, **options: Any) -> AmortizedAttribution:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FaithfulnessWarning)
            return self.build(self.model).fit(inputs, show_progress=False, **options)

    def scores(self, explainer: AmortizedAttribution | None = None, **options: Any) -> Tensor:
        """Return the attributions of the unseen inputs, by default from ``self.explainer``."""
        return (explainer or self.explainer).attribute(self.tensor, **self.context, **options)

    def snapshot(self) -> dict[str, object]:
        """Return the state of the user's objects, as values that can be compared with ``==``."""
        model, tokenizer = self.model, getattr(self.model, "tokenizer", None)
        return {
            "weights": {name: x.tolist() for name, x in model.state_dict().items()},
            "gradients": [(p.requires_grad, p.grad is None) for p in model.parameters()],
            "training modes": [module.training for module in model.modules()],
            "configs": [m.config.to_dict() for m in model.children() if hasattr(m, "config")],  # type: ignore[union-attr, operator]
            "tokenizer": tokenizer and tokenizer.backend_tokenizer.to_str(),
            "inputs": [np.asarray(x).tolist() for x in (self.training, self.tensor)],
            "torch's random state": torch.get_rng_state().tolist(),
            "NumPy's random state": pickle.dumps(np.random.get_state()),
            "Python's random state": random.getstate(),
        }


def check_explainer(method: type[AmortizedAttribution], **keywords: Any) -> None:
    """Check that a method behaves as an explainer must, on tensors and on Hugging Face text.

    The method is fitted to two small models whose important features are known. This downloads
    nothing and usually takes under a minute. The method must:

    - follow Captum's conventions, and give the kind of score that it declares;
    - find the feature that decides each prediction;
    - score an input the same in any batch, with the same seed, and after reloading;
    - leave the user's model, inputs and random state unchanged;
    - hide removed features from any network that predicts from a selection;
    - report the quality that the public metrics measure on the explained model;
    - refuse a model that is random or constant.

    Args:
        method: The class to check.
        **keywords: Keyword arguments for the class's constructor.

    Raises:
        AssertionError: If any check fails. The message lists all that did.
    """
    failures: list[str] = []
    cause = None
    with seeded(0):
        for make in (Case.of_table, Case.of_text):
            case = make(partial(method, **keywords))
            for check in _CHECKS:
                try:
                    check(case)
                except Exception as error:
                    failures.append(f"{check.__name__} on {case.name}: {error}")
                    cause = cause or error
    if failures:
        raise AssertionError("\n- ".join([f"{method.__name__} failed:", *failures])) from cause


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4)


def leaves_everything_as_found(case: Case) -> None:
    """Fitting, explaining and a failed fit change neither the user's objects nor random state."""
    before = case.snapshot()
    explainer = case.short_fit
    case.scores(explainer)
    explainer.explain(case.unseen)
    explainer.evaluate(case.unseen)

    calls = iter(range(6))

    def fail_later(*_: object) -> None:
        if next(calls, None) is None:
            raise ZeroDivisionError

    with (
        next(case.model.children()).register_forward_hook(fail_later),
        suppress(ZeroDivisionError),
    ):
        case.fit_briefly()
    changed = [name for name, value in case.snapshot().items() if value != before[name]]
    _require(not changed, f"changed the user's {', '.join(changed)}")


def follows_captum(case: Case) -> None:
    """``attribute`` returns scores in the form of its inputs, and works inside NoiseTunnel."""
    explainer, x, scores = case.explainer, case.tensor, case.scores()
    _require(
        scores.shape == x.shape and scores.is_floating_point(),
        "scores are not floats in the shape of the inputs",
    )
    _require(
        scores.is_contiguous() and not scores.requires_grad,
        "scores are not contiguous and detached",
    )
    _require(scores.isfinite().all(), "scores are not finite")
    _require(torch.equal(scores, case.scores()), "two calls gave different scores")
    in_tuple = explainer.attribute((x,), **case.context)
    _require(
        isinstance(in_tuple, tuple) and torch.equal(in_tuple[0], scores),
        "inputs in a tuple did not give the same scores in a tuple",
    )

    embedded = isinstance(case.model, TextClassifier)
    noisy = case.model.embed(x) if isinstance(case.model, TextClassifier) else x
    context = {name: value for name, value in case.context.items() if name != "baselines"}
    smooth = NoiseTunnel(explainer).attribute(noisy, nt_samples=2, stdevs=0.0, **context)
    _require(
        _close(smooth[..., 0] if embedded else smooth, scores), "NoiseTunnel changed the scores"
    )


def scores_are_as_declared(case: Case) -> None:
    """The scores match the method's ``score_kind`` and ``is_class_specific``."""
    explainer = case.explainer
    first, second = (case.scores(target=target) for target in (0, 1))
    differ = not torch.equal(first, second)
    _require(differ == explainer.is_class_specific, f"is_class_specific should be {differ}")
    _require(explainer.score_kind in ("additive", "selection"), "unknown score_kind")
    if explainer.score_kind == "selection":
        _require((first >= 0).all(), "selection scores are negative")
        _require(((first != 0) & (first != 1)).any(), "selection scores are a hard mask")
    else:
        _require((first < 0).any() and (first > 0).any(), "additive scores do not take both signs")


def finds_planted_features(case: Case) -> None:
    """The feature that decides a prediction is among the method's top ``report_k`` features."""
    explainer = case.explainer
    tops = [dict(found.top(explainer.report_k)) for found in explainer.explain(case.unseen)]
    share = sum(cue in top for cue, top in zip(case.planted, tops, strict=True)) / len(tops)
    _require(share >= _SHARE_RECOVERED, f"found the planted feature in only {share:.0%}")


def ignores_batch_neighbours(case: Case) -> None:
    """An input gets the same scores alone and in a padded batch, and padding scores zero."""
    together = case.explainer.explain(case.unseen)
    for row in range(8):
        [alone] = case.explainer.explain(case.unseen[row : row + 1])
        same = _close(torch.tensor(alone.scores), torch.tensor(together[row].scores))
        _require(same, "an input's scores depend on the others in its batch")
    if "feature_mask" in case.context:
        outside = case.scores()[case.context["feature_mask"] == 0]
        _require((outside == 0).all(), "special tokens or padding have scores")


def repeats_with_its_seed(case: Case) -> None:
    """Two fits give the same scores if they have the same seed, and different ones otherwise."""
    first = case.scores(case.short_fit)
    torch.rand(1)  # The global random state must not matter.
    same, other = (case.scores(case.fit_briefly(seed)) for seed in (0, 1))
    _require(torch.equal(first, same), "two fits with the same seed gave different scores")
    _require(not torch.equal(first, other), "the seed has no effect")


def survives_reloading(case: Case) -> None:
    """A saved explainer gives the same scores and keeps its report."""
    with tempfile.TemporaryDirectory() as folder:
        case.explainer.save_pretrained(folder)
        loaded = type(case.explainer).from_pretrained(folder, case.model)
    _require(torch.equal(case.scores(loaded), case.scores()), "the scores changed")
    _require(loaded.report == case.explainer.report, "the report changed")


def predictors_cannot_see_hidden_features(case: Case) -> None:
    """Changing the features that a mask removes changes no ``MaskedPredictor``'s output."""
    state, context = case.explainer._fitted(), CaptumArgs(**case.context)
    features = state.model.from_captum((case.tensor,), context)
    keep = (torch.rand(features.valid.shape) < 0.5) & features.valid
    hidden = features.spread(~keep & features.valid)[0]
    others = case.tensor[hidden].roll(1)
    changed = replace(features, inputs=(case.tensor.masked_scatter(hidden, others),))
    batches = [Batch(x, state.runner, state.spec.layers) for x in (features, changed)]
    for name, network in state.networks.named_modules():
        if isinstance(network, MaskedPredictor):
            first, second = (network(batch, keep) for batch in batches)
            _require(torch.equal(first, second), f"{name} reads features that its mask hides")


def only_the_explainer_reads_states(case: Case) -> None:
    """Only networks that compute the scores read the model's hidden states.

    Those states reveal the whole input, so a predictor that read them would see removed features.
    An attention classifier is exempt, as it reads everything by design.
    """
    networks = case.explainer.networks
    exempt = {
        m for n in networks.values() if isinstance(n, AttentionClassifier) for m in n.modules()
    }
    readers = {
        m: name
        for name, m in networks.named_modules()
        if isinstance(m, FrozenVectors) and m.contextual and m not in exempt
    }
    used: set[nn.Module] = set()
    with ExitStack() as hooks:
        for reader in readers:
            hooks.enter_context(
                reader.register_forward_pre_hook(lambda module, _: used.add(module))
            )
        case.scores()
    idle = [name for reader, name in readers.items() if reader not in used]
    _require(not idle, f"{', '.join(idle)} reads hidden states, but does not give the scores")


def report_matches_the_metrics(case: Case) -> None:
    """The report's figures equal those that the public metrics measure on the explained model."""
    report = case.explainer.evaluate(case.unseen)
    for metric in (metrics.post_hoc_accuracy, metrics.sufficiency, metrics.comprehensiveness):
        values = metric(case.model, case.tensor, case.scores(), k=report.k, **case.context)
        claimed = torch.tensor(getattr(report, metric.__name__))
        _require(
            _close(values.mean(), claimed),
            f"the report's {metric.__name__} differs from the public metric",
        )


def refuses_unexplainable_models(case: Case) -> None:
    """A fit refuses a model whose outputs are random, or do not depend on any feature."""
    bad_models: dict[str, Callable[[Tensor], Tensor]] = {
        "does not reproduce": lambda x: x[:, :2] + torch.randn(len(x), 2),
        "does not change": lambda x: 0 * x[:, :2] + torch.tensor([-2.0, 3.0]),
    }
    for message, model in bad_models.items() if isinstance(case.training, Tensor) else ():
        try:
            case.build(model).fit(case.training, epochs=1, show_progress=False)
        except ValueError as error:
            _require(message in str(error), f"expected {message!r}, got {error}")
        else:
            raise AssertionError(f"accepted a model that it should refuse with {message!r}")


_CHECKS = (
    leaves_everything_as_found,
    follows_captum,
    scores_are_as_declared,
    finds_planted_features,
    ignores_batch_neighbours,
    repeats_with_its_seed,
    survives_reloading,
    predictors_cannot_see_hidden_features,
    only_the_explainer_reads_states,
    report_matches_the_metrics,
    refuses_unexplainable_models,
)
