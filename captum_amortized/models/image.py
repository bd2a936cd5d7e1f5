"""Hugging Face image classifiers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.containers import TensorSource, chunks, is_stream, peek
from captum_amortized.core.features import Features, Tensors
from captum_amortized.core.layers import hookable_copy
from captum_amortized.core.model import (
    ATTENTION_GATES,
    VALUE_GATES,
    Costs,
    Layers,
    ModelInfo,
    Rows,
    Sample,
    Saved,
    Wrapper,
    setting,
)
from captum_amortized.core.modules import (
    call_in_batches,
    calling,
    is_bare_transformer,
    is_pipeline,
    name_of,
    spread_layers,
    transformer_in,
    uncompiled,
    weights_device,
)
from captum_amortized.core.reference import Head, OwnCall, private_copy
from captum_amortized.errors import check_choice, check_count
from captum_amortized.files.packing import from_json
from captum_amortized.models.tensor.model import TensorModel
from captum_amortized.models.tensor.states import (
    N_ACTIVATION,
    N_SMOOTHED,
    N_TRANSFORMER,
    PLAIN_TRANSFORMERS,
    activation_maps,
    attention_blocks,
    call_with_tokens,
    class_directions,
    recording,
    smoothed_map,
    states_per_feature,
    tokens_with_any,
    transformer_maps,
)
from captum_amortized.text.attention import INTERFACE, best_reader, gated

_PATCHES_PER_SIDE = 7
_LAST_STAGES = (-3, -2, -1)


class ImageClassifier(Wrapper, nn.Module):
    """A Hugging Face image classifier that takes pixel values and returns logits.

    Its features are square patches. The model always runs in evaluation mode.

    Args:
        model: An image-classification pipeline, whose settings are followed; or an image
            classifier, which may be wrapped by PEFT, quantized or compiled.
        processor: The model's image processor. Without one, the inputs must be tensors of pixel
            values. A pipeline supplies its own.
        patch_size: The side of a patch in pixels. The default gives about 7 patches a side, each
            made of whole patches of a vision transformer.
        removal: With ``"zero"``, a removed patch becomes zero, which after the usual normalisation
            is the mean colour. With ``"drop"``, a ViT or DeiT leaves it out of its sequence, which
            is faster and shows the model no artificial colour. A direct call then drops the tokens
            whose pixels are all zero, so that Captum's methods remove patches in the same way.
    """

    _explained: "ImageModel"
    patch_size: int | None = setting("patch_size", "The side of a patch, if it was given.")
    removal: str = setting("removal", "How a patch is removed.")

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        patch_size: int | None = None,
        removal: Literal["zero", "drop"] = "zero",
    ) -> None:
        super().__init__(ImageModel, model, processor, patch_size=patch_size, removal=removal)

    @property
    def processor(self) -> Any:
        """The model's image processor."""
        return self._explained.info.tokenizer

    def encode(self, images: Any) -> Tensor:
        """Return the ``(B, C, H, W)`` pixel values of PIL images, files or arrays of bytes."""
        are_pictures, images = peek_at_pictures(images)
        if not are_pictures:
            raise TypeError(f"Expected PIL images, files or arrays of bytes; got {images!r:.60}.")
        return self._explained.pixels(images).to(weights_device([self]))

    def feature_mask(self, pixel_values: Tensor) -> Tensor:
        """Return each pixel's patch id, for Captum's perturbation methods."""
        return self._explained.patches(pixel_values)

    def forward(self, pixel_values: Tensor) -> Tensor:
        """Return the model's ``(B, C)`` logits."""
        return self._explained.call(pixel_values)


class ImageModel(TensorModel):
    """Its features are patches, and it offers hidden states.

    ``evidence`` is the version of the maps that ``read`` adds to those. Version 1 has fewer.
    """

    kind = "image"
    wrapper = ImageClassifier

    def __init__(
        self,
        model: Any,
        processor: Any = None,
        *,
        patch_size: int | None = None,
        removal: str = "zero",
        head: Any = None,
        evidence: int = 2,
    ) -> None:
        if not _reads_images(model):
            kind = model.task if is_pipeline(model) else type(model).__name__
            raise TypeError(f"model must be a Hugging Face image classifier; got {kind}.")
        self._module = uncompiled(model.model if is_pipeline(model) else model)
        self._inner = transformer_in(self._module)
        self._config = config = self._inner.config
        self._patch_size = None if patch_size is None else check_count("patch_size", patch_size)
        check_choice("removal", removal, ("zero", "drop"))
        self._drops = removal == "drop"
        if self._drops:
            self._check_can_drop()
        self._head = Head.of_config(config)
        if head or (head is None and is_pipeline(model)):
            self._head = from_json(Head, head) if head else Head.of_pipeline(model)
        self._has_smoothed_map = evidence > 1
        self._blocks = attention_blocks(self._inner) if evidence > 1 else []
        depth = getattr(getattr(config, "vision_config", config), "num_hidden_layers", None)
        has_stages = depth is None or hasattr(config, "depths")
        side = getattr(config, "patch_size", None)
        has_tokens = isinstance(side, int) and not has_stages
        is_gated = has_tokens and best_reader(self._inner) == INTERFACE
        info = ModelInfo(
            gate_level=ATTENTION_GATES if is_gated else VALUE_GATES,
            name=name_of(self._inner),
            wrapped=self._module,
            output_kind=self._head.kind,
            output_names=self._head.names,
            tokenizer=processor or getattr(model, "image_processor", None),
            root=self._module,
            hidden_layers=_LAST_STAGES if has_stages else spread_layers(int(depth or 0))[1:],
            n_evidence=N_ACTIVATION
            + N_SMOOTHED * (evidence > 1)
            + N_TRANSFORMER * bool(self._blocks),
        )
        head = {} if self._head == Head.of_config(config) else self._head  # Empty: the config's.
        super().__init__(
            model, None, info, patch_size=patch_size, removal=removal, head=head, evidence=evidence
        )

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        return (is_pipeline(model) or is_bare_transformer(model)) and _reads_images(model)

    def bind(self, *arguments: Any, start: Saved | None = None, **_: Any) -> tuple[Self, Rows]:
        model, earlier = self, {} if start is None else start.settings
        if (evidence := earlier.get("evidence")) not in (None, self.settings["evidence"]):
            settings = self.settings | {"evidence": evidence}
            model = type(self)(self.source, self.info.tokenizer, **settings).wrapped()
        return TensorModel.bind(model, *arguments)

    def save(self) -> Saved:
        saved = super().save()
        del saved.settings["patch_size"]  # The saved groups are the patches.
        return saved

    def call(self, pixel_values: Tensor, kept: Tensor | None = None) -> Tensor:
        """Return the logits. Dropping leaves out the tokens of which no pixel is kept or set."""
        if not self._drops:
            return self._with_states(pixel_values)[0]
        embeddings = self._inner.base_model.embeddings
        call = partial(call_with_tokens, lambda x: self._call_once(x, {})[0], embeddings)
        present = tokens_with_any(
            pixel_values != 0 if kept is None else kept, self._config.patch_size
        )
        return call_in_batches(call, self._rows_per_call, pixel_values, present)

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        if keep is not None and keep.is_floating_point():
            if self.info.gate_level == VALUE_GATES:
                return self._with_states(features.remove(keep)[0])[0]
            side = self._config.patch_size
            gates = F.avg_pool2d(features.spread(keep, fill=1)[0], side).mean(dim=1).flatten(1)
            return self._call_once(features.inputs[0], {}, gated(self._module, gates[:, None]))[0]
        keep = features.valid if keep is None and self._drops else keep
        kept = features.spread(keep, fill=True)[0] if keep is not None and self._drops else None
        return self.call(features.remove(keep)[0], kept)

    def costs(self, features: Features) -> Costs:
        def savings() -> Tensor:
            side, width = self._config.patch_size, features.valid.shape[1]
            corners = features.groups[0][:, 0, ::side, ::side].flatten(1).cpu()
            tokens = F.one_hot(corners + 1, width + 1)[..., 1:].sum(dim=1)
            return (tokens * whole[:, None]) // corners.shape[1]

        whole = super().costs(features).whole
        return Costs(whole, savings if self._drops else None)

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        if isinstance(layers[0], str):
            return super().read(features, layers)
        with recording(self._blocks) as outputs_of:
            logits, *found = self._with_states(features.inputs[0], output_hidden_states=True)
        if not found:
            raise ValueError(
                f"{self.info.name} returns no hidden states. Name its layers as backbone=."
            )
        states = [found[max(int(layer), -len(found))] for layer in layers]
        maps = self._evidence(features, logits, found, outputs_of)
        return logits, torch.cat([states_per_feature(features, states), maps], dim=2)

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterator[OwnCall]:
        """Compare on invented pictures, since the pipeline cannot read the rows' pixel values."""
        pipeline = self.source
        if not is_pipeline(pipeline) or self.info.tokenizer is not pipeline.image_processor:
            return
        if getattr(self._config, "num_channels", 3) != 3:
            return  # A pipeline converts every picture to RGB.
        noise = np.random.default_rng(0).integers(256, size=(2, 6, 8, 3), dtype=np.uint8)
        pictures = [Image.fromarray(x).resize((64, 48)) for x in noise]
        logits = self.call(self.pixels(pictures).to(weights_device(self.modules)))
        yield from self._head.own_calls(private_copy(pipeline), pictures, logits)

    def patches(self, pixel_values: Tensor) -> Tensor:
        """Return each pixel's patch id, for Captum's perturbation methods."""
        if pixel_values.dim() != 4 or not pixel_values.is_floating_point():
            raise ValueError(
                "An image classifier reads floats of shape (batch, channels, height, width); got "
                f"{pixel_values.dtype} of shape {tuple(pixel_values.shape)}."
            )
        height, width = pixel_values.shape[2:]
        unit = getattr(self._config, "patch_size", None)
        unit = unit if isinstance(unit, int) else 1
        size = self._patch_size or unit * max(
            round(max(height, width) / _PATCHES_PER_SIDE / unit), 1
        )
        return patch_mask(height, width, size).to(pixel_values.device)

    def pixels(self, pictures: Any) -> Tensor:
        """Return the pixel values of some pictures."""
        if self.info.tokenizer is None:
            raise ValueError(
                "To read pictures, the model needs its image processor: pass a pipeline, or "
                "ImageClassifier(model, processor)."
            )
        mode = "L" if getattr(self._config, "num_channels", 3) == 1 else "RGB"
        # One at a time, since a photograph takes far more memory than its pixel values.
        parts = (self.info.tokenizer(open_picture(x, mode), return_tensors="pt") for x in pictures)
        return torch.cat([part["pixel_values"] for part in parts])

    def _check_can_drop(self) -> None:
        if self._config.model_type not in PLAIN_TRANSFORMERS:
            raise ValueError(
                f"removal='drop' needs a ViT or a DeiT; got a {self._config.model_type} model. Use "
                "removal='zero'."
            )
        side = self._config.patch_size
        if not isinstance(side, int) or (self._patch_size or side) % side:
            raise ValueError(
                f"With removal='drop', patch_size must be a multiple of the model's own square "
                f"patches, which have the size {side}; got {self._patch_size}."
            )

    def _with_states(self, pixel_values: Tensor, **options: bool) -> tuple[Tensor, ...]:
        """Return the logits, followed by any hidden states that ``options`` ask for."""
        call = partial(self._call_once, options=options)
        return call_in_batches(call, self._rows_per_call, pixel_values)

    def _call_once(
        self, pixel_values: Tensor, options: dict[str, bool], model: nn.Module | None = None
    ) -> tuple[Tensor, ...]:
        model = model or (hookable_copy(self._module) if options else self._module)
        with calling([model]):
            result = model(pixel_values=pixel_values.to(self.dtype), return_dict=True, **options)
        if result.get("logits") is None or result.logits.dim() != 2:
            raise TypeError(
                f"{type(self._module).__name__} does not give one row of logits per image. Load "
                "the model with AutoModelForImageClassification."
            )
        return result.logits * self._head.scale, *(result.get("hidden_states") or ())

    def _given_or_default(
        self, inputs: Tensors, args: CaptumArgs, size: int
    ) -> tuple[Tensors, Tensors]:
        baselines, groups = super()._given_or_default(inputs, args, size)
        if self._drops and baselines[0].any():
            raise ValueError("With removal='drop', a removed patch has no baseline. Pass none.")
        return baselines, groups

    def _with_defaults(self, inputs: Tensors, args: CaptumArgs) -> CaptumArgs:
        if args.feature_mask is not None:
            return args
        return replace(args, feature_mask=self.patches(inputs[0]))

    def _open(self, inputs: Any, args: CaptumArgs) -> TensorSource:
        """Pictures go through the image processor only when their rows are loaded."""
        are_pictures, inputs = peek_at_pictures(inputs)
        if not are_pictures:
            return super()._open(inputs, args)
        pictures = list(inputs) if is_stream(inputs) else inputs
        to_pixels = self.pixels
        return TensorSource(
            len(pictures), lambda rows: (to_pixels(pictures[i] for i in rows.tolist()),)
        )

    def _stream_sources(self, stream: Any, size: int) -> Iterator[TensorSource]:
        are_pictures, stream = peek_at_pictures(stream)
        if not are_pictures:
            return super()._stream_sources(stream, size)
        return (
            TensorSource.lazy(part, lambda x: (self.pixels(x),)) for part in chunks(stream, size)
        )

    def _default_names(self, source: TensorSource, groups: Tensors) -> list[str]:
        patches = groups[0][0, 0]
        n_columns = int(patches[0, -1]) + 1
        places = (divmod(i, n_columns) for i in range(int(patches[-1, -1]) + 1))
        return [f"row {row}, column {column}" for row, column in places]

    def _to_colours(self, image: Tensor) -> Tensor:
        processor = self.info.tokenizer
        if not getattr(processor, "do_normalize", False):
            return image
        mean, deviation = (
            image.new_tensor(x).view(-1, 1, 1) for x in (processor.image_mean, processor.image_std)
        )
        return (image * deviation + mean).clamp(0, 1)

    def _evidence(
        self,
        features: Features,
        logits: Tensor,
        states: list[Tensor],
        outputs_of: Callable[[nn.Module], Tensor],
    ) -> Tensor:
        """Return the ``info.n_evidence`` maps of each patch's support for the predicted class."""
        directions = class_directions(self._module, logits)
        if directions is None:
            return logits.new_zeros(*features.valid.shape, self.info.n_evidence, dtype=torch.float)
        maps = [activation_maps(features, states[-1], directions)]
        if self._has_smoothed_map:
            maps.insert(0, smoothed_map(features, states[-1], directions))
        if self._blocks:
            found = features, self._inner, self._blocks, outputs_of, states, directions
            maps.insert(0, transformer_maps(*found))
        return torch.cat(maps, dim=2)

    @property
    def _forward(self) -> Any:
        return self.call


def _reads_images(model: object) -> bool:
    """Whether ``model`` is a Hugging Face model of images, or a pipeline that classifies them."""
    if is_pipeline(model):
        return getattr(model, "image_processor", None) is not None and _reads_images(model.model)
    inner = transformer_in(model) if isinstance(model, nn.Module) else None
    return getattr(inner, "main_input_name", None) == "pixel_values"


def patch_mask(height: int, width: int, size: int) -> Tensor:
    """Return the ``(1, 1, height, width)`` ids of square patches, numbered row by row."""
    rows, columns = torch.arange(height) // size, torch.arange(width) // size
    return (rows[:, None] * (columns[-1] + 1) + columns)[None, None]


def peek_at_pictures(inputs: Any) -> tuple[bool, Any]:
    """Return whether the inputs are pictures rather than pixel values, and the inputs.

    Use the returned inputs afterwards, because looking at a stream consumes its first item.
    """
    if _is_picture(inputs):
        return True, [inputs]
    if isinstance(inputs, DataLoader | Mapping):
        return False, inputs
    if is_stream(inputs):
        first, inputs = peek(inputs)
        return any(map(_is_picture, map(_without_label, first))), inputs
    inputs = inputs.tolist() if hasattr(inputs, "iloc") else inputs
    has_items = hasattr(inputs, "__len__") and hasattr(inputs, "__getitem__") and len(inputs) > 0
    return has_items and _is_picture(_without_label(inputs[0])), inputs


def open_picture(item: Any, mode: str) -> Image.Image:
    """Open a PIL image, a file or an array of bytes, upright and converted to ``mode``."""
    item = _without_label(item)
    if isinstance(item, str | PathLike):
        with Image.open(item) as opened:
            return open_picture(opened, mode)
    if not _is_picture(item):
        raise TypeError(f"Expected a PIL image, a file or an array of bytes; got {item!r:.60}.")
    if not isinstance(item, Image.Image):
        array = np.asarray(item.cpu() if isinstance(item, Tensor) else item)
        if array.ndim == 3 and array.shape[2] > 4:
            array = np.moveaxis(array, 0, 2)
        item = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    upright = ImageOps.exif_transpose(item)
    if upright.mode.startswith("I;16"):  # Pillow would clip it to 255.
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return upright.convert(mode)


def _without_label(item: Any) -> Any:
    if isinstance(item, Mapping):  # A row of a Hugging Face data set.
        return next((x for x in item.values() if isinstance(x, Image.Image)), item)
    return item[0] if isinstance(item, tuple) and item else item


def _is_picture(item: Any) -> bool:
    if isinstance(item, np.ndarray | Tensor):
        is_shaped = item.ndim == 2 or (item.ndim == 3 and min(item.shape[::2]) <= 4)
        return is_shaped and item.dtype in (np.uint8, torch.uint8)
    return isinstance(item, Image.Image | str | PathLike)
