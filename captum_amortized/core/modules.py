"""The torch modules behind a callable: finding, recognising and calling them unchanged."""

import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from captum_amortized.core.precision import autocast_resumed, path_applied

T = TypeVar("T")

_MODEL_ERROR_NOTE = "This error was raised in a call of the explained model."
_MOST_ITEMS = 16
_LOCK = threading.Lock()
_CUDNN_LOCK = threading.RLock()
# For each module whose training mode is switched off, how many calls rely on that.
_SWITCHED_OFF: Counter[nn.Module] = Counter()

_N_SAMPLED = 16
_ROUND_COUNTERS = ("current_iteration", "num_boosted_rounds", "count_changes")


def runnable(model: Any) -> Any:
    """Return the module of an exported program, which cannot be called itself; or ``model``."""
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def uncompiled(model: Any) -> Any:
    """Return the module behind ``torch.compile``, or else ``model``.

    Compiled code ignores hooks that are added later, and compiles again for new shapes.
    """
    return getattr(model, "_orig_mod", model)


def is_graph(model: object) -> bool:
    """Whether ``model`` is scripted, traced or exported, and so has lost its Python class."""
    return isinstance(model, torch.jit.ScriptModule | torch.fx.GraphModule)


def example_inputs(model: object) -> list[Any]:
    """Return the placeholders of the inputs that a model was exported with, if it was exported."""
    if not isinstance(model, torch.fx.GraphModule):
        return []
    return [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]


def fixed_size(model: object, dim: int) -> int | None:
    """Return the one size that an exported model accepts in ``dim`` of its first input, if any."""
    first = next((x for x in example_inputs(model) if isinstance(x, Tensor)), None)
    size = None if first is None or first.dim() <= dim else first.shape[dim]
    return size if isinstance(size, int) else None


def is_quantized(roots: Iterable[nn.Module]) -> bool:
    """Whether any layer holds weights that ``torch.ao.quantization`` has packed as integers."""
    names = (name for root in roots for name, _ in root.named_modules())
    return any(name.endswith(("_packed_params", "_all_weight_values")) for name in names)


def rows_per_call(roots: Sequence[nn.Module]) -> int | None:
    """Return how many rows each call of the model must have, or ``None`` if any number will do.

    Dynamic quantization takes its scale from the whole batch, so such a model gets single rows.
    """
    fixed = next(filter(None, (fixed_size(root, 0) for root in roots)), None)
    return fixed or (1 if is_quantized(roots) else None)


def call_in_batches(function: Callable[..., T], size: int | None, *arguments: Any) -> T:
    """Return ``function(*arguments)``, from calls of exactly ``size`` rows if a size is given.

    The result is a tensor or a tuple of tensors. Copies of the last row fill the last call.
    """
    n_rows = len(arguments[0])
    if size is None or size == n_rows:
        return function(*arguments)

    def take(x: Any, rows: Tensor) -> Any:
        return x[rows] if isinstance(x, Tensor) and x.shape[:1] == (n_rows,) else x

    batches = torch.arange(n_rows + -n_rows % size).clamp(max=n_rows - 1).split(size)
    results: list[Any] = [function(*(take(x, rows) for x in arguments)) for rows in batches]
    if isinstance(results[0], Tensor):
        return cast(T, torch.cat(results)[:n_rows])
    return cast(T, tuple(torch.cat(parts)[:n_rows] for parts in zip(*results, strict=True)))


def is_hugging_face(module: object) -> bool:
    """Whether ``module`` is a transformers model. If it is, transformers is imported already."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def transformer_in(module: nn.Module) -> Any:
    """Return the outermost transformers model in ``module``, or ``None`` if it has none."""
    return next(filter(is_hugging_face, module.modules()), None)


def is_pipeline(value: object) -> TypeGuard[Any]:
    """Whether ``value`` is a transformers pipeline."""
    library = sys.modules.get("transformers.pipelines.base")
    return library is not None and isinstance(value, library.Pipeline)


def is_bare_transformer(model: object) -> bool:
    """Whether ``model`` is a Hugging Face model, possibly compiled or inside PEFT's wrapper."""
    return is_hugging_face(uncompiled(model)) or hasattr(model, "peft_config")


def has_head(model: object, head: str) -> bool:
    """Whether ``model`` is or holds a transformers class such as ``BertFor<head>``."""
    inner = transformer_in(model) if isinstance(model, nn.Module) else None
    return any(cls.__name__.endswith(f"For{head}") for cls in type(inner).__mro__)


def is_stock_model(model: object) -> bool:
    """Whether ``model`` is called as transformers' models are, and not through a user's forward."""
    module = str(getattr(getattr(type(model), "forward", None), "__module__", ""))
    return module.partition(".")[0] in ("transformers", "transformers_modules", "peft")


def spread_layers(n_layers: int) -> tuple[int, ...]:
    """Return the indices of the embeddings and of four layers from the middle to the top."""
    return tuple(sorted({0, *(max(round(n_layers * sixths / 6), 1) for sixths in (3, 4, 5, 6))}))


def modules_behind(func: object) -> list[nn.Module]:
    """Return the torch modules among ``objects_behind(func)``."""
    return [x for x in objects_behind(func) if isinstance(x, nn.Module)]


def objects_behind(func: object, depth: int = 3) -> list[object]:
    """Return the modules, arrays and estimators that a callable is, or refers to.

    The callable may be a bound method, a partial, a closure or an object that wraps a model,
    which may be in a dict or a list.
    """
    found = [func] if _has_weights(func) else []
    if isinstance(func, nn.Module | Tensor | np.ndarray) or not depth:
        return found
    referents: list[object] = []
    if isinstance(func, functools.partial):
        referents = [func.func, *func.args, *func.keywords.values()]
    elif inspect.ismethod(func):
        referents = [func.__self__]
    elif inspect.isfunction(func):
        with suppress(ValueError):  # A closure cell that is not filled yet.
            names = inspect.getclosurevars(func)
            referents = [*names.nonlocals.values(), *names.globals.values()]
    elif isinstance(func, dict | list | tuple):
        referents = list(islice(func.values() if isinstance(func, dict) else func, _MOST_ITEMS))
    elif not inspect.ismodule(func) and not inspect.isclass(func):
        parts = list(getattr(func, "__dict__", {}).values())
        if found:  # An estimator's other attributes are its own affair.
            return found + list(filter(_is_model, parts))
        referents = [x for x in parts if _is_model(x) or isinstance(x, dict | list | tuple)]
    return [x for referent in referents for x in objects_behind(referent, depth - 1)]


def _is_model(value: object) -> bool:
    return isinstance(value, nn.Module) or hasattr(type(value), "fit")


def _has_weights(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or _is_model(value)


def weights_device(roots: Iterable[nn.Module]) -> torch.device | None:
    """Return the device of the first floating-point weight, or ``None`` if there is none.

    Weights that ``device_map`` offloaded are on the meta device between calls, and are skipped.
    """
    weights = (p for root in roots for p in root.parameters())
    return next((p.device for p in weights if p.is_floating_point() and not is_offloaded(p)), None)


def weights_dtype(roots: Iterable[nn.Module]) -> torch.dtype:
    """Return the type of the first floating-point weight, or torch's default if there is none."""
    weights = (p for root in roots for p in root.parameters())
    return next((p.dtype for p in weights if p.is_floating_point()), torch.get_default_dtype())


def is_offloaded(weight: Tensor) -> bool:
    """Return whether ``weight`` is only a placeholder, whose values are stored elsewhere."""
    return weight.is_meta and type(weight) in (Tensor, nn.Parameter)


def weight_of(layer: Any) -> Tensor:
    """Return the values of a layer's ``weight``, loading them if they were offloaded."""
    weight: Tensor = layer.weight
    if is_offloaded(weight):
        from accelerate.utils import align_module_device

        with align_module_device(layer):
            weight = layer.weight
    return weight


@contextmanager
def evaluating(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Switch off training mode. The last thread to leave restores each submodule's mode."""
    modules, held = modules_below(roots), []
    try:
        with _LOCK:
            for module in modules:
                if getattr(module, "training", False) or module in _SWITCHED_OFF:
                    held.append(module)
                    _SWITCHED_OFF[module] += 1
                    module.training = False
        yield
    finally:
        with _LOCK:
            for module in held:
                _SWITCHED_OFF[module] -= 1
                if _SWITCHED_OFF[module] <= 0:
                    del _SWITCHED_OFF[module]
                    module.training = True


@contextmanager
def calling(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Prepare for a call of the explained model, and add a note to any error that it raises.

    The modules are in evaluation mode, under any autocast of the user's, and on the current
    numeric path.
    """
    with evaluating(roots), autocast_resumed(), path_applied():
        try:
            yield
        except Exception as error:
            if not is_the_models(error):
                error.add_note(_MODEL_ERROR_NOTE)
            raise


def is_the_models(error: BaseException) -> bool:
    """Return whether ``error`` was raised in a call of the explained model."""
    return _MODEL_ERROR_NOTE in getattr(error, "__notes__", ())


def hooked(
    module: nn.Module, hook: Callable[[Any], Any], *, inputs: bool = False
) -> AbstractContextManager[object]:
    """Pass the module's outputs to ``hook``, which may replace them, in this thread only.

    With ``inputs``, the hook gets the first argument of each call instead.
    """
    thread = threading.get_ident()

    def call(_module: nn.Module, positional: Any, keywords: Any, output: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        return hook((*positional, *keywords.values())[0] if inputs else output)

    with _LOCK:  # torch numbers its hooks without a lock.
        return module.register_forward_hook(call, with_kwargs=True)


def modules_below(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the modules and all their submodules, once each.

    ``modules()`` also builds every name, which takes a noticeable share of a short prediction.
    """
    pending: list[nn.Module | None] = [*roots]
    found: dict[nn.Module, None] = {}
    while pending:
        if (module := pending.pop()) is not None and module not in found:
            found[module] = None
            pending += module._modules.values()
    return list(found)


def count_weights(roots: Iterable[nn.Module]) -> int:
    """Return the number of weights outside embeddings, which shows what a call costs."""
    layers = (x for x in modules_below(roots) if not isinstance(x, nn.Embedding | nn.EmbeddingBag))
    return sum(p.numel() for x in layers for p in x.parameters(recurse=False))


def differentiable(roots: list[nn.Module]) -> AbstractContextManager[object]:
    """Switch off cuDNN for recurrent layers, which have no backward pass in its evaluation mode."""
    layers = (m for root in roots for m in root.modules() if isinstance(m, nn.RNNBase))
    on_cpu = all(weight.is_cpu for layer in layers for weight in layer.parameters())
    return nullcontext() if on_cpu else _without_cudnn()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """``cudnn.flags`` would also reset the user's other settings, such as ``deterministic``."""
    with _CUDNN_LOCK:
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = was_enabled


def name_of(model: object) -> str:
    """Return a function's name, or the name of an object's class."""
    return str(getattr(model, "__name__", type(model).__name__))


@dataclass(frozen=True)
class Stamp:
    """Marks that change when a model is trained or fitted again. A cast changes them too.

    Attributes:
        marks: Tensors' version counters, a few of their values, boosters' numbers of rounds, and
            the ids of ``fitted``.
        fitted: Estimators' fitted attributes. Holding them keeps their ids from being reused.
    """

    marks: tuple[object, ...] = ()
    fitted: tuple[object, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, *models: object) -> "Stamp":
        """Return the stamp of the modules, tensors and estimators that ``models`` refer to."""
        found = [x for model in models for x in objects_behind(model)]
        tensors = [x for x in found if isinstance(x, Tensor)] + [
            x
            for module in modules_below(x for x in found if isinstance(x, nn.Module))
            for x in (*module._parameters.values(), *module._buffers.values())
            if x is not None
        ]
        versions = (x._version for x in tensors if not (x.is_meta or x.is_inference()))
        fitted = tuple(part for x in found for part in _fitted_attributes(x))
        # LightGBM's and XGBoost's native boosters add their trees in place.
        counters = (getattr(x, name, None) for x in models for name in _ROUND_COUNTERS)
        rounds = (count() for count in counters if inspect.ismethod(count))
        arrays = (x for x in found if isinstance(x, np.ndarray))
        values = (x.flat[:: x.size // _N_SAMPLED + 1].tobytes() for x in arrays)
        return cls(
            (*versions, *rounds, *values, *_sampled_values(tensors), *map(id, fitted)), fitted
        )


def _sampled_values(tensors: list[Tensor]) -> list[float]:
    """Return a few weights, since an update through ``.data`` raises no version counter."""
    plain = (x for x in tensors if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided)
    weights = [x for x in plain if x.is_floating_point() and x.numel() and not x.is_meta]
    weights = [x for x in weights if x.requires_grad] or weights
    sampled = weights[:: len(weights) // _N_SAMPLED + 1]
    return [x.detach()[(-1,) * x.dim()].item() for x in sampled]


def _fitted_attributes(value: object, depth: int = 6) -> Iterator[object]:
    """Yield what a ``fit`` replaces in an estimator and in its steps.

    By scikit-learn's convention those names end in an underscore. XGBoost has a ``_Booster``.
    """
    if not depth or isinstance(value, nn.Module | type):
        return
    if isinstance(value, list | tuple):
        for item in (*value[:_N_SAMPLED], *value[-1:]):
            yield from _fitted_attributes(item, depth - 1)
    elif hasattr(type(value), "fit"):
        for name, part in list(getattr(value, "__dict__", {}).items()):
            if name.endswith(("_", "_Booster")):
                yield part
            else:
                yield from _fitted_attributes(part, depth - 1)
