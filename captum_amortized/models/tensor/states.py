"""What an explainer reads inside a model of tensors: inner layers, and evidence for a class.

The explainer gets them as inputs, because a few hundred images are too few to learn what each of a
thousand classes looks like.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_amortized.core.features import Features, layout_of, steps_first
from captum_amortized.core.modules import hooked, weight_of

_MOST_NUMBERS = 2**24

#: These add positions before their layers, and classify from leading tokens that are not patches.
PLAIN_TRANSFORMERS = ("vit", "deit")

# Versions of transformers differ in these names.
_PROJECTIONS = ("q_proj|query", "k_proj|key", "v_proj|value", r"o_proj|attention\.output\.dense")

#: How many maps ``activation_maps``, ``smoothed_map`` and ``transformer_maps`` return.
N_ACTIVATION, N_SMOOTHED, N_TRANSFORMER = 3, 1, 6


def is_convolved(root: nn.Module, name: str, *, channels_first: bool) -> bool:
    """Whether a layer's output has its channels before its steps.

    It does if the last convolution, linear, recurrent or embedding layer up to it is a convolution.
    Before any such layer, the order is that of the inputs.
    """
    layer, found = root.get_submodule(name), channels_first
    last = list(layer.modules())[-1]
    for module in root.modules():
        if isinstance(module, nn.Conv1d | nn.Linear | nn.RNNBase | nn.Embedding):
            found = isinstance(module, nn.Conv1d)
        if module is last:
            break
    return found


def states_per_feature(
    features: Features, states: Sequence[Tensor], convolved: Sequence[bool] = ()
) -> Tensor:
    """Return ``(B, d, H)``: the layers' means over each feature's positions, concatenated.

    A layer without positions gives all features the same vector.

    Args:
        features: The inputs.
        states: The layers' outputs.
        convolved: For each layer on a sequence, whether its channels come before its steps.
    """
    size, width = features.valid.shape
    pooled, has_positions = [], False
    for state, is_channels_first in zip_longest(states, convolved):
        if state.shape[:1] != (size,):
            raise ValueError(
                f"A layer gave shape {tuple(state.shape)} for {size} inputs. The backbone needs "
                "layers with a row for each."
            )
        vectors, positions = _by_position(
            features, state.float(), convolved=bool(is_channels_first)
        )
        if width * max(vectors.shape[1:]) > _MOST_NUMBERS:
            raise ValueError(
                f"A layer of shape {tuple(state.shape[1:])} is too large to read for {width:,} "
                "features. Group the inputs with feature_mask, or name smaller layers."
            )
        if positions is not None:
            vectors, has_positions = _shares(features, positions, vectors.shape[1]) @ vectors, True
        # Normalize, to fit half precision. A feature map is normalized as a whole, because the
        # norms of its vectors show where an object is.
        shape = vectors.shape[1:] if state.dim() == 4 else vectors.shape[2:]
        pooled.append(F.layer_norm(vectors, shape).expand(-1, width, -1))
    if not has_positions and layout_of(features.inputs) == "image":
        raise ValueError("For images, the backbone needs a layer that gives a map or patches.")
    return torch.cat(pooled, dim=2)


def evidence_per_feature(features: Features, state: Tensor, directions: Tensor) -> Tensor:
    """Return ``(B, d)``: each patch's mean state, projected on its image's ``directions`` row."""
    vectors, positions = _by_position(features, state.float(), convolved=False)
    if positions is None or vectors.shape[2] != directions.shape[1]:
        return vectors.new_zeros(features.valid.shape)
    return (_shares(features, positions, vectors.shape[1]) @ (vectors @ directions[..., None]))[
        ..., 0
    ]


def map_per_feature(features: Features, grid: Tensor) -> Tensor:
    """Return ``(B, d, k)``: the means of a ``(B, h, w, k)`` map over each feature's pixels."""
    cells = grid.flatten(1, 2)
    return _shares(features, _cells(features.inputs[0], grid), cells.shape[1]) @ cells


def _cells(images: Tensor, grid: Tensor) -> Tensor:
    """Return each pixel's index among the cells of a ``(B, h, w, k)`` map."""
    rows, columns = (_scaled(images.shape[i + 1], grid.shape[i], images) for i in (1, 2))
    return rows[:, None] * grid.shape[2] + columns


def _by_position(
    features: Features, state: Tensor, *, convolved: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the state as ``(B, n, H)`` vectors, and each input element's index among the ``n``."""
    x, layout = steps_first(features, features.inputs[0]), layout_of(features.inputs)
    if layout == "image" and state.dim() in (3, 4) and state[0].numel() > state.shape[1]:
        grid = as_map(state, *x.shape[2:])
        return grid.flatten(1, 2), _cells(x, grid)
    if layout in ("series", "ids") and state.dim() == 3:
        length = x.shape[1]
        # Drop leading special tokens, and pad steps that packing cut from the whole batch.
        steps = state.mT if convolved else state[:, -length:]
        steps = steps if convolved else F.pad(steps, (0, 0, 0, length - steps.shape[1]))
        positions = _scaled(length, steps.shape[1], x)
        return steps, steps_first(
            features, positions[None, :, None]
        ) if layout == "series" else positions
    return state.reshape(len(state), 1, -1), None


def as_map(state: Tensor, height: int, width: int) -> Tensor:
    """Return ``(B, h, w, H)`` from a feature map, or from tokens whose last ones are patches."""
    if state.dim() == 4:
        sides = (state.shape[2:], state.shape[1:3])
        first, last = (abs(math.log(h * width / w / height)) for h, w in sides)
        return state if last < first else state.movedim(1, -1)
    rows = max(math.isqrt(state.shape[1] * height // width), 1)
    columns = max(min(round(rows * width / height), state.shape[1] // rows), 1)
    return state[:, -rows * columns :].reshape(len(state), rows, columns, -1)


def _scaled(count: int, onto: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device).mul(onto).floor_divide(count)


def _shares(features: Features, positions: Tensor, n_positions: int) -> Tensor:
    """Return the share of each feature at each position: ``(B, d, n)``, or one row for all."""
    groups, width = features.groups[0], features.valid.shape[1]
    slots = ((groups + 1) * n_positions + positions).flatten(1)
    counts = torch.zeros(len(groups), (width + 1) * n_positions, device=groups.device)
    counts.scatter_add_(1, slots, counts.new_ones(()).expand(slots.shape))
    return F.normalize(counts.view(len(groups), width + 1, n_positions)[:, 1:], p=1, dim=2)


class Attention(NamedTuple):
    """The four linear layers of one attention block."""

    query: nn.Module
    key: nn.Module
    value: nn.Module
    output: nn.Module


def attention_blocks(model: Any) -> list[Attention]:
    """Return the attention blocks of a plain vision transformer, and none for any other model."""
    if model.config.model_type not in PLAIN_TRANSFORMERS:
        return []
    named = list(model.named_modules())
    found = [[x for name, x in named if re.search(rf"\.({end})$", name)] for end in _PROJECTIONS]
    is_whole = all(len(layers) == model.config.num_hidden_layers for layers in found)
    return list(map(Attention._make, zip(*found, strict=True))) if is_whole else []


@contextmanager
def recording(blocks: list[Attention]) -> Iterator[Callable[[nn.Module], Tensor]]:
    """Yield a function that, after the block, returns a query, key or value layer's outputs."""
    outputs: dict[nn.Module, list[Tensor]] = {x: [] for block in blocks for x in block[:3]}
    with ExitStack() as hooks:
        for layer, found in outputs.items():
            hooks.enter_context(hooked(layer, found.append))
        yield lambda layer: torch.cat(outputs[layer]) if outputs[layer][1:] else outputs[layer][0]


def tokens_with_any(pixels: Tensor, side: int) -> Tensor:
    """Return ``(B, n)``: whether any of a token's ``(B, C, H, W)`` pixels is true."""
    return F.max_pool2d(pixels.any(dim=1, keepdim=True).float(), side).flatten(1) > 0


def call_with_tokens(
    call: Callable[[Tensor], Tensor], embeddings: nn.Module, pixels: Tensor, present: Tensor
) -> Tensor:
    """Return ``call(pixels)`` with only the ``(B, n)`` present patches in each sequence.

    Images with equally many patches share a call, so no padding or attention mask is needed.
    """
    counts, results = present.sum(dim=1), []
    groups = [(counts == count).nonzero()[:, 0] for count in counts.unique()]
    for rows in groups:
        with hooked(embeddings, partial(_only, present[rows])):
            results.append(call(pixels[rows]))
    return torch.cat(results)[torch.cat(groups).argsort()]


def _only(present: Tensor, tokens: Tensor) -> Tensor:
    kept = F.pad(present, (tokens.shape[1] - present.shape[1], 0), value=True)
    return tokens[kept].view(len(tokens), -1, tokens.shape[2])


def class_directions(model: nn.Module, logits: Tensor) -> Tensor | None:
    """Return the linear head's ``(B, H)`` centred weights for the predicted classes, if any."""
    linear = (nn.Linear, torch.ao.nn.quantized.Linear)
    heads = [x for x in model.modules() if isinstance(x, linear)]
    head = next((x for x in reversed(heads) if x.out_features == logits.shape[1]), None)
    if head is None:
        return None
    weights = _weights(head, logits)
    return weights[logits.argmax(dim=1)] - weights.mean(dim=0) * (len(weights) > 1)


def activation_maps(features: Features, last: Tensor, directions: Tensor) -> Tensor:
    """Return the class activation map (Zhou et al., 2016), scaled in three ways."""
    found = evidence_per_feature(features, last, directions)[..., None]
    scaled = F.normalize(found, dim=1) * found.shape[1] ** 0.5
    return torch.cat([scaled, _standardized(found), found.asinh()], dim=2)


def smoothed_map(features: Features, last: Tensor, directions: Tensor) -> Tensor:
    """Return the class activation map's means over neighbourhoods, which favour whole objects."""
    grid = as_map(last.float(), *features.inputs[0].shape[2:]) if last.dim() > 2 else None
    if grid is None or grid.shape[3] != directions.shape[1]:
        return directions.new_zeros(*features.valid.shape, N_SMOOTHED)
    return _standardized(map_per_feature(features, _blurred(grid @ directions[:, None, :, None])))


def transformer_maps(
    features: Features,
    model: Any,
    blocks: list[Attention],
    outputs_of: Callable[[nn.Module], Tensor],
    states: Sequence[Tensor],
    directions: Tensor,
) -> Tensor:
    """Return maps for a model that classifies from a class token, whose last patches say little.

    They show what the class token's attention adds to the logit, in the earlier and in the later
    layers; the later patches' own logits; and the attention and the states' norms in early layers.
    """
    directions = directions * _weights(model.base_model.layernorm, directions)
    directions = directions - directions.mean(dim=1, keepdim=True)
    read = [_read_by_class_token(x, outputs_of, directions, model.config) for x in blocks]
    attention, added = (torch.stack(x, dim=2) for x in zip(*read, strict=True))
    added = F.normalize(added, p=1, dim=1)
    half = (len(blocks) + 1) // 2
    later = (F.layer_norm(x.float(), x.shape[2:]) for x in states[half:-1] or states[-1:])
    maps = [
        added[..., half - 1 :].mean(dim=2),
        added[..., :half].mean(dim=2),
        torch.stack([(x @ directions[..., None])[..., 0] for x in later]).mean(dim=0),
        attention[..., :half].clamp(min=1e-9).log().mean(dim=2),
        torch.stack([x.float().norm(dim=2) for x in states[1 : half + 1]]).log1p().mean(dim=0),
    ]
    grid = as_map(torch.stack(maps, dim=2), *features.inputs[0].shape[2:])
    grid = torch.cat([grid, _blurred(grid[..., :1])], dim=3)
    return _standardized(map_per_feature(features, grid))


def _read_by_class_token(
    block: Attention, outputs_of: Callable[[nn.Module], Tensor], directions: Tensor, config: Any
) -> tuple[Tensor, Tensor]:
    """Return the class token's ``(B, n)`` attention, and what each token adds along a direction."""
    size, heads = len(directions), config.num_attention_heads
    query, keys, values = (outputs_of(x)[:size].unflatten(2, (heads, -1)) for x in block[:3])
    logits = (keys.float() * query[:, :1].float()).sum(dim=3) / keys.shape[3] ** 0.5
    attention = logits.softmax(dim=1)
    per_head = (directions @ _weights(block.output, directions)).view(size, 1, heads, -1)
    return attention.mean(dim=2), (attention * (values.float() * per_head).sum(dim=3)).sum(dim=2)


def _blurred(grid: Tensor) -> Tensor:
    """Average a ``(B, h, w, k)`` map over squares of about 3/7 of its side."""
    reach = max(round(max(grid.shape[1:3]) / 7), 1)
    padded = F.pad(grid.movedim(3, 1), (reach,) * 4, mode="replicate")
    return F.avg_pool2d(padded, 2 * reach + 1, stride=1).movedim(1, 3)


def _standardized(maps: Tensor) -> Tensor:
    """Give each of an image's ``(B, d, k)`` maps the mean 0 and the variance 1."""
    scaled: Tensor = F.normalize(maps - maps.mean(dim=1, keepdim=True), dim=1)
    return scaled * math.sqrt(maps.shape[1])


def _weights(layer: Any, like: Tensor) -> Tensor:
    weights = layer.weight().dequantize() if callable(layer.weight) else weight_of(layer)
    return weights.to(like.device, torch.float)
