"""Other ways to score a context's sentences. Each returns a list of scores for every prompt."""

import inspect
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
from captum_amortized.core.batch import TokenStates
from captum_amortized.methods.fast_ablation import PerTokenSurrogate
from captum_amortized.training import Batch, Phase, Recipe

Scores = list[Tensor]

_N_DELETIONS, _LASSO_ALPHA = 32, 0.01


class Deletions:
    """An answered prompt, and the model's log-probabilities for subsets of its sentences."""

    def __init__(self, model: LanguageModel, prompt: Prompt) -> None:
        self.model, self.batch = model, model.encode([prompt])
        self.count = len(self.batch.features(0))

    def __call__(self, keep: Tensor) -> Tensor:
        """Return the ``(Q,)`` log-probabilities for ``(Q, d)`` masks of kept sentences."""
        batch, kept = self.batch, nn.functional.pad(keep, (1, 0), value=True)
        ids = batch.input_ids.where(kept[:, batch.feature_mask[0]], batch.baselines)
        others = (x.expand(len(keep), -1) for x in batch.additional_forward_args)
        return self.model(ids, *others)[:, 0]

    def drops(self, sentences: Sequence[int]) -> Tensor:
        """Return the fall in log-probability without each of the given sentences."""
        values = self(torch.tensor([*sentences, -1])[:, None] != torch.arange(self.count))
        return values[-1] - values[:-1]


def leave_one_out(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """Delete each sentence in turn, reusing the cache of the sentences before it."""
    return [x.drops(range(x.count)) for x in (Deletions(model, prompt) for prompt in prompts)]


def lasso(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """ContextCite (Cohen-Wang et al., 2024): a sparse linear fit to 32 random deletions.

    Each sentence is kept with probability 1/2. The target is the answer's log-odds per token.
    """

    def explain(row: int, prompt: Prompt) -> Tensor:
        deletions = Deletions(model, prompt)
        # This stream of random numbers is not that of the halves on which all methods are scored.
        kept = np.random.default_rng([1, row]).random((_N_DELETIONS, deletions.count)) < 0.5
        values, length = deletions(torch.from_numpy(kept)), deletions.batch.answer_ids.shape[1]
        scaler = StandardScaler().fit(kept)
        fitted = Lasso(_LASSO_ALPHA).fit(scaler.transform(kept), _log_odds(values) / length)
        return torch.from_numpy(length * fitted.coef_ / scaler.scale_).float()

    return [explain(row, prompt) for row, prompt in enumerate(prompts)]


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


@torch.no_grad()
def mean_attention(model: LanguageModel, prompts: Sequence[Prompt]) -> Scores:
    """Average the attention on each sentence over all heads and the answer's tokens."""
    inner, usual = model.model, model.model.config._attn_implementation
    is_renamed = "cache" in inspect.signature(inner.forward).parameters
    keyword = "cache" if is_renamed else "past_key_values"

    def explain(prompt: Prompt) -> Tensor:
        batch = model.encode([prompt])
        ids, answer = batch.input_ids, batch.answer_ids
        if inner.config.is_encoder_decoder:
            layers = inner(ids, labels=answer, output_attentions=True).cross_attentions
        else:  # The prompt is read first, since its own attention would take gigabytes.
            past = inner(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
            read = torch.cat([ids[:, -1:], answer[:, :-1]], dim=1)
            layers = inner(read, output_attentions=True, **{keyword: past}).attentions
        tokens = torch.cat(layers, dim=1).mean(dim=(0, 1, 2))[: ids.shape[1]]
        return batch.feature_mask[0].bincount(tokens, len(batch.features(0)) + 1)[1:]

    inner.set_attn_implementation("eager")
    scores = list(map(explain, prompts))
    inner.set_attn_implementation(usual)
    return scores


class LinearMap(AmortizedAttribution):
    """AT2 (Cohen-Wang et al., 2025): a learned weight for each head's attention.

    The weights maximize Pearson's correlation between the kept sentences' summed scores and the
    answer's log-odds. Its masks are drawn as FastAblation's are.
    The learning rate, and the use of the whole and the empty context, won a cross-validation.
    """

    score_kind = "additive"
    is_class_specific = False

    def build_networks(self, factory) -> dict[str, nn.Module]:
        config = self.forward_func.model.config
        layers = (
            config.num_decoder_layers if config.is_encoder_decoder else config.num_hidden_layers
        )
        count = layers * config.num_attention_heads
        return {"heads": nn.ParameterList([torch.full((count,), 1 / count)])}

    def recipe(self) -> Recipe:
        ours = PerTokenSurrogate(self).recipe()
        phases = [Phase(self._loss, trains=("heads",))]
        return Recipe(phases, ours.queries, self._loss, 1e-2, effort=ours.effort, windows=True)

    def score(self, batch: Batch) -> Tensor:
        weights = self.networks["heads"][0]
        links, _, _, present = TokenStates.of(batch.states, batch.valid)
        shares = present / present.sum(dim=1, keepdim=True)
        heads = torch.einsum("bdth,bt->bdh", links[..., : len(weights)], shares)
        return heads @ (weights / weights.abs().sum())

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


def _log_odds(log_probabilities: Tensor) -> Tensor:
    return log_probabilities - (-log_probabilities.clamp(max=-1e-6).expm1()).log()
