"""Starting a fit from an earlier explainer, whose model may have had other classes."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from captum_amortized.core.outputs import OutputSpace
from captum_amortized.networks.input_spec import ranges_in
from captum_amortized.state import FittedState, SavedState

Weights = Mapping[str, Tensor]


def inherit(state: FittedState, start: SavedState, build: Callable[[FittedState], None]) -> None:
    """Give ``state`` the earlier explainer's scaling, and networks from ``build`` with its weights.

    Classes are matched by name. A new one gets untrained weights.
    """
    for name in ("backbone", "layout", "layers", "shapes", "embedding_width", "backbone_width"):
        if (ours := getattr(state.spec, name)) != (theirs := getattr(start.spec, name)):
            raise ValueError(f"init_from has {name}={theirs!r}, and this fit has {name}={ours!r}.")
    state.spec = replace(
        state.spec,
        statistics=start.spec.statistics | ranges_in(state.spec.statistics),
        n_features=start.spec.n_features,
        is_private=start.spec.is_private,
        is_plain=start.spec.is_plain,
    )
    scope, ours, theirs = state.runner.scope, state.runner.outputs, start.outputs
    if ours.is_regression != theirs.is_regression:
        raise ValueError(f"init_from explains {theirs.describe()}, not {ours.describe()}.")
    sources = _matched(ours, theirs)
    if ours.is_regression:
        old, new = (list(zip(x.centers, x.scales, strict=True)) for x in (theirs, ours))
        kept = (old[sources[i]] if i in sources else x for i, x in enumerate(new))
        centers, scales = zip(*kept, strict=True)
        scope.outputs = ours = replace(ours, centers=centers, scales=scales)

    # With the earlier classes, the weights fit unless they are another method's.
    is_same = [*sources.items()] == [(i, i) for i in range(max(ours.n_classes, theirs.n_classes))]
    scope.outputs = ours if is_same else theirs
    try:
        build(state)
        untrained = state.networks.state_dict() if start.is_partial else {}
        state.load_weights({**untrained, **start.weights})
    finally:
        scope.outputs = ours
    if is_same:
        return
    # Networks for one more class show which axes of the weights run over the classes.
    scope.outputs = replace(ours, shape=(ours.n_classes + 1,), names=None)
    build(state)
    scope.outputs, wider = ours, state.networks.state_dict()
    build(state)
    weights = state.networks.state_dict()
    for name in weights.keys() & start.weights.keys() & wider.keys():
        counts = ours.n_classes, theirs.n_classes
        _copy(start.weights[name], weights[name], wider[name].shape, sources, *counts)


def _matched(ours: OutputSpace, theirs: OutputSpace) -> dict[int, int]:
    """Return each class's earlier index, if it has one. A renamed class has kept its place."""
    old, new = theirs.labels, ours.labels
    if len(set(old)) < len(old) or len(set(new)) < len(new):
        return {i: i for i in range(min(len(old), len(new)))}
    places = {name: i for i, name in enumerate(old)}
    if len(old) == len(new):
        places |= {x: i for i, x in enumerate(new) if x not in places and old[i] not in new}
    return {i: places[name] for i, name in enumerate(new) if name in places}


def _copy(
    old: Tensor, new: Tensor, wider: torch.Size, sources: dict[int, int], n_new: int, n_old: int
) -> None:
    """Copy the known classes' parts of ``old``. A tensor whose other sizes changed is left."""
    old = old.to(new)
    for dim, size in enumerate(new.shape[: old.dim()]):
        # A row may follow those of the classes, and be shared by them.
        if size != wider[dim] and {size - n_new, old.shape[dim] - n_old} <= {0, 1}:
            rows = sources | ({n_new: n_old} if size > n_new and old.shape[dim] > n_old else {})
            if old.select(dim, 0).shape == new.select(dim, 0).shape:
                new.movedim(dim, 0)[list(rows)] = old.movedim(dim, 0)[list(rows.values())]
            return
    if old.shape == new.shape:
        new.copy_(old)
