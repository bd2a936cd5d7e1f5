"""Other ways to score a context's sentences. Each returns a list of scores for every prompt."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from captum.attr import FeatureAblation, LLMAttribution, TextTemplateInput
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from benchmarks import data
from captum_amortized import AmortizedAttribution, LanguageModel, Prompt
from captum_amortized.core.per_token import TokenStates
from captum_amortized.core.runner import run_model
from captum_amortized.methods.per_token import PerTokenSurrogate
from captum_amortized.models.generation.overlap import N_OVERLAPS
from captum_amortized.models.registry import wrap_model
from captum_amortized.training import Batch, Phase, Recipe

Scores = list[Tensor]

_N_DELETIONS, _LASSO_ALPHA = 32, 0.01


class Deletions:
    """Answered prompts, and the model's log-probabilities for subsets of their sentences."""

    def __init__(self, model: LanguageModel, prompts: Sequence[Prompt]) -> None:
        self.model = wrap_model(model)
        self.features = self.model.encode(self.model.all_rows(prompts)).features
        self.counts = self.features.valid.sum(dim=1).tolist()

    def __call__(self, keep: Tensor, rows: Tensor) -> Tensor:
        """Return the ``(Q,)`` log-probabilities for ``(Q, d)`` masks of the given rows."""
        return run_model(self.model, self.features, keep, rows)[:, 0]

    def each(self, masks: Sequence[Tensor]) -> list[Tensor]:
        """Return the log-probabilities for each prompt's own masks."""
        width, sizes = self.features.valid.shape[1], [len(x) for x in masks]
        keep = torch.cat([nn.functional.pad(x, (0, width - x.shape[1])) for x in masks])
        rows = torch.arange(len(masks)).repeat_interleave(torch.tensor(sizes))
        return list(self(keep, rows).split(sizes))

    def drops(self, sentences: Sequence[Tensor]) -> Scores:
        """Return the fall in log-probability without each of the given sentences of each prompt."""
        asked = (nn.functional.pad(x, (0, 1), value=-1)[:, None] for x in sentences)
        values = self.each([x != torch.arange(n) for x, n in zip(asked, self.counts, strict=True)])
        return [x[-1] - x[:-1] for x in values]


def leave_one_out(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """Delete each sentence in turn, reusing the cache of the sentences before it."""
    deletions = Deletions(model, prompts)
    return deletions.drops([torch.arange(n) for n in deletions.counts])


def lasso(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """ContextCite (Cohen-Wang et al., 2024): a sparse linear fit to 32 random deletions.

    Each sentence is kept with probability 1/2. The target is the answer's log-odds per token.
    """
    deletions, scores = Deletions(model, prompts), []
    # Their stream of random numbers is not that of the halves on which all methods are scored.
    draws = (np.random.default_rng([1, row]) for row in range(len(prompts)))
    masks = [
        x.random((_N_DELETIONS, n)) < 0.5 for x, n in zip(draws, deletions.counts, strict=True)
    ]
    lengths = (deletions.features.args[3] >= 0).sum(dim=1).tolist()
    answers = deletions.each([torch.from_numpy(x) for x in masks])
    for kept, values, length in zip(masks, answers, lengths, strict=True):
        scaler = StandardScaler().fit(kept)
        fitted = Lasso(_LASSO_ALPHA).fit(scaler.transform(kept), _log_odds(values) / length)
        scores.append(torch.from_numpy(length * fitted.coef_ / scaler.scale_).float())
    return scores


def captum_ablation(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """Captum's ``LLMAttribution`` with ``FeatureAblation``, at one pass for each sentence."""
    attribution = LLMAttribution(FeatureAblation(model.model), model.tokenizer)

    def explain(prompt: Prompt) -> Tensor:
        batch = model.encode([prompt])
        ids, groups = batch.input_ids[0], batch.feature_mask[0]

        def template(*sentences: str) -> Tensor:
            return ids[torch.tensor([True, *map(bool, sentences)])[groups]][None]

        inputs = TextTemplateInput(template, list(batch.features(0)))
        return attribution.attribute(inputs, batch.answer_ids[0], forward_in_tokens=False).seq_attr

    return list(map(explain, prompts))


def shared_words(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """Count the answer's distinct words, apart from stop words, that each sentence has too."""
    batch, common = model.encode(prompts), set(data.stopwords())

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower())) - common

    return [
        torch.tensor([float(len(words(x) & words(answer))) for x in batch.features(row)])
        for row, answer in enumerate(batch.answers)
    ]


def mean_attention(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """Average the attention on each sentence over all heads and the answer's tokens."""
    deletions, scores = Deletions(model, prompts), []
    for row in torch.arange(len(prompts)).split(1):
        features = deletions.features.take(row)
        states = deletions.model.read(features, deletions.model.info.hidden_layers)[1]
        scores.append(_head_attention(states, features.valid)[0].mean(dim=1))
    return scores


class LinearMap(AmortizedAttribution):
    """AT2 (Cohen-Wang et al., 2025): a learned weight for each head's attention.

    The weights maximize Pearson's correlation between the kept sentences' summed scores and the
    answer's log-odds. With the same seed and budget, it gets the same queries as FastAblation.
    The learning rate, and the use of the whole and the empty context, won a cross-validation.
    """

    score_kind = "additive"
    is_class_specific = False

    def build_networks(self, factory) -> dict[str, nn.Module]:
        count = TokenStates.n_links(self._fitted().spec.backbone_width) - N_OVERLAPS
        return {"heads": nn.ParameterList([torch.full((count,), 1 / count)])}

    def recipe(self) -> Recipe:
        ours = PerTokenSurrogate(self).recipe()
        phases = [Phase(self._loss, trains=("heads",))]
        return Recipe(phases, ours.queries, self._loss, 1e-2, effort=ours.effort, windows=True)

    def score(self, batch: Batch) -> Tensor:
        weights = self.networks["heads"][0]
        return _head_attention(batch.states, batch.valid) @ (weights / weights.abs().sum())

    def _loss(self, batch: Batch) -> Tensor:
        valid, known = (
            batch.valid[:, None],
            torch.stack([batch.outputs, batch.empty_outputs], dim=1),
        )
        masks = torch.cat([valid, torch.zeros_like(valid), batch.masks], dim=1)
        targets = _log_odds(torch.cat([known, batch.masked_outputs], dim=1))
        predicted = masks.float() @ self.score(batch)[..., None]
        centered = (x - x.mean(dim=1, keepdim=True) for x in (predicted, targets))
        return -torch.cosine_similarity(*centered, dim=1).mean()


def _head_attention(states: Tensor, valid: Tensor) -> Tensor:
    """Return ``(B, d, heads)``: the attention on each sentence, averaged over the answer."""
    links, _, _, present = TokenStates.of(states, valid)
    weights = present / present.sum(dim=1, keepdim=True)
    return torch.einsum("bdth,bt->bdh", links[..., :-N_OVERLAPS], weights)


def _log_odds(log_probabilities: Tensor) -> Tensor:
    return log_probabilities - (-log_probabilities.clamp(max=-1e-6).expm1()).log()
