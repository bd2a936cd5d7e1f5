"""Finding the torch modules behind a callable, and using them without leaving a trace."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
from torch import nn


def modules_behind(func: object, depth: int = 3) -> list[nn.Module]:
    """The modules that a module, bound method, partial, closure or wrapper object refers to."""
    if isinstance(func, nn.Module):
        return [func]
    referents: list[object] = []
    if isinstance(func, functools.partial):
        referents = [func.func, *func.args, *func.keywords.values()]
    elif inspect.ismethod(func):
        referents = [func.__self__]
    elif inspect.isfunction(func):
        with suppress(ValueError):  # A closure cell that is not filled yet.
            names = inspect.getclosurevars(func)
            referents = [*names.nonlocals.values(), *names.globals.values()]
    elif not inspect.ismodule(func) and not inspect.isclass(func):
        referents = [x for x in getattr(func, "__dict__", {}).values() if isinstance(x, nn.Module)]
    return [m for x in referents for m in modules_behind(x, depth - 1)] if depth else []


def is_hugging_face(module: object) -> bool:
    """Whether ``module`` is a transformers model. If it is, transformers is imported already."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_pipeline(value: object) -> bool:
    """Whether ``value`` is a transformers pipeline."""
    library = sys.modules.get("transformers.pipelines.base")
    return library is not None and isinstance(value, library.Pipeline)


@contextmanager
def evaluating(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Switch off training mode for a while, then give every submodule its own mode back."""
    training = [module for module in _modules_below(roots) if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _modules_below(roots: Iterable[nn.Module]) -> set[nn.Module]:
    """``modules()`` works out every name, which takes a noticeable share of a short prediction."""
    pending: list[nn.Module | None] = [*roots]
    found = set()
    while pending:
        if (module := pending.pop()) is not None and module not in found:
            found.add(module)
            pending += module._modules.values()
    return found


def differentiable(roots: list[nn.Module]) -> AbstractContextManager[object]:
    """Recurrent layers in evaluation mode have no backward pass under cuDNN."""
    layers = (m for root in roots for m in root.modules() if isinstance(m, nn.RNNBase))
    on_gpu = any(next(layer.parameters()).is_cuda for layer in layers)
    return torch.backends.cudnn.flags(enabled=False) if on_gpu else nullcontext()
