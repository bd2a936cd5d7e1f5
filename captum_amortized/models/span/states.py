"""What an explainer reads about each word, given the span that is explained."""

import torch
import torch.nn.functional as F
from torch import Tensor

from captum_amortized.text.features import FocusedFeatures
from captum_amortized.text.token_model import best_matches, feature_means, per_feature

# The distances, in tokens, over which a word's nearness to the span fades.
_RANGES = (1.0, 4.0, 16.0)
# A word's effect is first estimated as its share of the span's attention times these log-odds.
_TOTAL_EFFECT = 12.0
_LEAST_RELATIVE_ATTENTION = 0.01
#: Nearness on each side, likeness to the span by logits and by states, matching tokens, attention.
N_EVIDENCE = 2 * len(_RANGES) + 2 + 2 + 3 + 2


def focused_states(
    features: FocusedFeatures,
    states: list[Tensor],
    likeness: Tensor,
    embeddings: Tensor,
    is_text: Tensor,
) -> Tensor:
    """Return ``(B, d, H)``: each word's states, the span's state, and evidence.

    Args:
        features: The texts.
        states: The ``(B, L, H)`` states of some layers.
        likeness: ``(B, L, 2)`` numbers from each token's own logits.
        embeddings: The ``(B, L, E)`` input embeddings.
        is_text: ``(B, L)``, false at special tokens and padding.
    """
    inside = features.focus > 0
    weights = F.normalize(inside.float(), p=1, dim=1)[:, None]
    middle, last = states[len(states) // 2].float(), states[-1].float()
    cosines = [F.cosine_similarity(x, weights @ x, dim=2)[..., None] for x in (middle, last)]
    matches = _matches(embeddings, is_text, inside)
    evidence = torch.cat([_nearness(inside), likeness, *cosines, matches], dim=2)
    span = F.layer_norm(weights @ middle, middle.shape[2:]).expand(-1, features.valid.shape[1], -1)
    return torch.cat(
        [per_feature(features, states), span, 2 * feature_means(features, evidence)], 2
    )


def attended(features: FocusedFeatures, attention: Tensor) -> Tensor:
    """Return the last two numbers of evidence, from the tokens' ``(B, L, L)`` attention.

    One is the logarithm of a word's attention from the span, relative to that of the mean word.
    The other is the first estimate of the word's effect.
    """
    from_span = (features.focus[:, None] > 0).float() @ attention
    shares = F.normalize(features.pool((from_span.mT,), mean=False), p=1, dim=1)
    relative = shares * features.valid.sum(dim=1).view(-1, 1, 1)
    return torch.cat([(relative + _LEAST_RELATIVE_ATTENTION).log(), _TOTAL_EFFECT * shares], dim=2)


def _nearness(inside: Tensor) -> Tensor:
    """Return each token's nearness to the span at several ranges, before it and then after it."""
    is_before = inside.cumsum(dim=1) == 0
    is_after = inside.flip(1).cumsum(dim=1).flip(1) == 0
    gaps = is_before.flip(1).cumsum(dim=1).flip(1) - 1, is_after.cumsum(dim=1) - 1
    sides = zip((is_before, is_after), gaps, strict=True)
    return torch.stack([side * (-gap / x).exp() for side, gap in sides for x in _RANGES], dim=2)


def _matches(embeddings: Tensor, is_text: Tensor, inside: Tensor) -> Tensor:
    """Return if a token is in a question, and its best matches in the span and across the pair."""
    runs = (~is_text).cumsum(dim=1)
    is_beside = runs == (runs * inside).amax(dim=1, keepdim=True)
    context, question = is_text & is_beside, is_text & ~is_beside
    in_span, in_context, in_question = best_matches(embeddings, inside, context, question)
    across = in_context.where(question[..., None], in_question)
    return torch.cat([question[..., None].float(), in_span, across.clamp(min=0)], dim=2)
