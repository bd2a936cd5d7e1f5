"""The schema of an ``ImageClassifier``'s inputs: pictures, or their pixel values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from captum_amortized.features.core import Tensors
from captum_amortized.features.images import peek_at_pictures
from captum_amortized.features.sources import TensorRows, chunks, is_stream
from captum_amortized.models.image_classifier import ImageClassifier
from captum_amortized.models.interface import ExplainedModel
from captum_amortized.schemas.interface import Context
from captum_amortized.schemas.tensor import TensorSchema


@dataclass(frozen=True)
class ImageSchema(TensorSchema):
    """Pictures go through the classifier's processor when they are needed."""

    kind = "image"

    @classmethod
    def _open(cls, model: ExplainedModel, inputs: Any, context: Context) -> TensorRows:
        are_pictures, inputs = peek_at_pictures(inputs)
        if not are_pictures:
            return super()._open(model, inputs, context)
        pictures, classifier = list(inputs) if is_stream(inputs) else inputs, _classifier(model)
        return TensorRows(
            len(pictures), lambda rows: (classifier._pixels(pictures[i] for i in rows.tolist()),)
        )

    @classmethod
    def _default_names(cls, rows: TensorRows, groups: Tensors) -> list[str]:
        patches = groups[0][0, 0]
        n_columns = int(patches[0, -1]) + 1
        places = (divmod(i, n_columns) for i in range(int(patches[-1, -1]) + 1))
        return [f"row {row}, column {column}" for row, column in places]

    def _batches(self, stream: Any, size: int) -> Iterator[Tensors]:
        are_pictures, stream = peek_at_pictures(stream)
        if not are_pictures:
            return super()._batches(stream, size)
        return ((_classifier(self.model)._pixels(part),) for part in chunks(stream, size))

    def _as_seen(self, image: Tensor) -> Tensor:
        processor = _classifier(self.model).processor
        if not getattr(processor, "do_normalize", False):
            return image
        mean, deviation = (
            image.new_tensor(x).view(-1, 1, 1) for x in (processor.image_mean, processor.image_std)
        )
        return (image * deviation + mean).clamp(0, 1)


def _classifier(model: ExplainedModel) -> ImageClassifier:
    return cast(ImageClassifier, model.forward_func)
