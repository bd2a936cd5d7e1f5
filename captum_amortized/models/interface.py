"""What the rest of the package needs from an explained model, and the model for plain tensors."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from captum_amortized.features.arguments import Baselines, TensorOrTuple, format_baselines
from captum_amortized.features.core import Features, Tensors
from captum_amortized.features.tensors import group_elements, is_id_sequence, tensor_features
from captum_amortized.models.layers import capturing, is_convolved, states_per_feature
from captum_amortized.models.modules import calling, is_hugging_face, modules_behind
from captum_amortized.models.outputs import OutputSpace

#: Indices of a model's hidden states, or names of its submodules.
Layers = tuple[int | str, ...]

# Budgets are counted in tokens. A plain model's cost is unknown, so its input's size stands in:
# this many numbers make a vision transformer's token, and a small network reads ids cheaply.
_NUMBERS_PER_TOKEN = 768
_IDS_PER_TOKEN = 16


class ExplainedModel:
    """Any callable on tensors. Subclasses know more about their models.

    Attributes:
        forward_func: The callable.
        modules: The torch modules behind it.
        output_kind: What its outputs mean, if the model itself says so.
        output_names: Their names, if it has any.
        root: The module whose layers can be named, if there is one alone.
        hidden_layers: Those of its hidden states that an explainer reads, if it offers any.
        n_evidence: How many numbers after those states say outright what speaks for the prediction.
        offers_embeddings: Whether it has pretrained input embeddings for ``embed``.
        layout: How networks read its inputs, if their shapes do not tell.
        embedding: For a model of texts, the module that embeds token ids.
        learns_embedding: Whether that is the explainer's to train.
    """

    output_kind: str | None = None
    output_names: tuple[str, ...] | None = None
    hidden_layers: Layers = ()
    n_evidence = 0
    offers_embeddings = False
    layout: str | None = None
    embedding: nn.Module | None = None
    learns_embedding = False

    def __init__(self, forward_func: Callable[..., Any]) -> None:
        self.forward_func = forward_func
        self.modules = modules_behind(forward_func)
        self.root = self.modules[0] if len(set(self.modules)) == 1 else None
        self.has_transformer = any(is_hugging_face(m) for r in self.modules for m in r.modules())

    @property
    def name(self) -> str:
        """A name for the model card."""
        return getattr(self.forward_func, "__name__", type(self.forward_func).__name__)

    @property
    def has_weights(self) -> bool:
        """Whether any were found, so that ``dtype`` is more than a guess."""
        return self._first_weight() is not None

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of the model's weights."""
        weight = self._first_weight()
        return torch.get_default_dtype() if weight is None else weight.dtype

    def device_for(self, features: Features) -> torch.device:
        """Where the model's weights are, or else where its inputs are."""
        weight = self._first_weight()
        return features.device if weight is None else weight.device

    def n_inputs(self, n_args: int) -> int | None:
        """How many input tensors go before ``n_args`` arguments, if the signature says."""
        func = self.forward_func
        try:
            signature = inspect.signature(func.forward if isinstance(func, nn.Module) else func)
        except (TypeError, ValueError):
            return None
        kinds = [p.kind for p in signature.parameters.values() if p.default is p.empty]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return None
        return max(
            sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - n_args, 1
        )

    def describe_outputs(self, raw: Tensor, kind: str | None) -> OutputSpace:
        """What a sample of its outputs means, given the user's ``kind`` or none."""
        return OutputSpace.infer(raw, kind or self.output_kind, self.output_names)

    def with_defaults(
        self, inputs: Tensors, baselines: Baselines, mask: TensorOrTuple | None
    ) -> tuple[Baselines, TensorOrTuple | None]:
        """The model's own baselines and groups, where it has any and the user has given none."""
        return baselines, mask

    def features(
        self, inputs: Tensors, baselines: Baselines, args: object, mask: TensorOrTuple | None
    ) -> Features:
        """The features that Captum-style arguments describe."""
        size = len(inputs[0])
        baselines, mask = self.with_defaults(inputs, baselines, mask)
        return tensor_features(
            inputs,
            format_baselines(baselines, inputs, size),
            group_elements(mask, inputs, size),
            args,
        )

    def costs(self, features: Features) -> Tensor:
        """Each example's cost to the model, in tokens."""
        numbers = sum(x[0].numel() for x in features.inputs)
        per_token = _NUMBERS_PER_TOKEN
        if is_id_sequence(features.inputs):
            per_token = 1 if self.has_transformer else _IDS_PER_TOKEN
        return torch.full((len(features),), max(numbers // per_token, 1))

    def feature_costs(self, features: Features) -> Tensor | None:
        """``(B, d)``: the tokens saved by removing each feature, or ``None`` if none are."""
        return None

    @property
    def removal_rule(self) -> Tensor | None:
        """Whatever decides the outputs for masked inputs, and cannot be seen in those."""
        return None

    def empty_keys(self, features: Features) -> Sequence[Hashable] | None:
        """For each example, a key shared by all that look alike with every feature removed.

        ``None`` means that nothing is known to be shared. The caller's baselines must be the same
        from call to call wherever they have a single row.
        """
        shared = not features.args and all(len(x) == 1 for x in features.baselines)
        if not shared:
            return None
        key = tuple(x.float().cpu().numpy().tobytes() for x in features.baselines)
        return [key] * len(features)

    def run(self, features: Features, inputs: Tensors) -> Tensor:
        """The model's own outputs for ``inputs``, which stand in for ``features.inputs``."""
        with calling(self.modules):
            result = self.forward_func(*inputs, *features.args)
        if not isinstance(result, Tensor):
            raise TypeError(
                f"The model must return one tensor; got {type(result).__name__}. Wrap it in a "
                "function that picks the logits, or, for Hugging Face text models, pass tokenizer=."
            )
        if len(features) == 1 and result.shape[:1] != (1,):
            result = result[None]  # The model ends in squeeze().
        if result.shape[:1] != (len(features),):
            raise ValueError(
                f"The model must return one row per example; for {len(features)} examples it "
                f"returned shape {tuple(result.shape)}."
            )
        return result

    def run_plainly(self, features: Features) -> Tensor:
        """The outputs as the user would get them, here in two smaller batches."""
        halves = map(features.take, torch.arange(len(features)).chunk(2))
        return torch.cat([self.run(half, half.inputs).reshape(len(half), -1) for half in halves])

    def captum_arguments(
        self, features: Features, *, continuous: bool, deleting: bool
    ) -> tuple[Tensors, Tensors, tuple[Any, ...]]:
        """Inputs, baselines and additional arguments with which Captum can call ``forward_func``.

        Args:
            features: The examples.
            continuous: Whether the inputs should be floats, if the model can take any.
            deleting: Whether baselines may stand for deletion, rather than be real inputs.
        """
        return tuple(x.clone() for x in features.inputs), features.baselines, features.args

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        """The outputs, and ``(B, d, H)`` hidden states of the given layers, in one call."""
        assert self.root is not None
        with capturing(self.root, list(map(str, layers))) as states:
            raw = self.run(features, tuple(x.clone() for x in features.inputs))
        convolved = [is_convolved(self.root, str(name)) for name in layers]
        return raw, states_per_feature(features, states, convolved)

    def embed(self, features: Features) -> Tensor:
        """``(B, d, E)`` input embeddings, each of which depends on its own feature alone."""
        raise NotImplementedError("This model offers no input embeddings.")

    def _first_weight(self) -> Tensor | None:
        weights = (p for module in self.modules for p in module.parameters())
        return next((p for p in weights if p.is_floating_point()), None)
