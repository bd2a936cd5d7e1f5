"""The base class of every kind of model that reads texts."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.containers import iter_items, read_items
from captum_amortized.core.features import Features
from captum_amortized.core.model import Costs, Encoded, ExplainedModel, ModelInfo, Rows, Saved
from captum_amortized.core.modules import is_pipeline, name_of, weights_device
from captum_amortized.core.reference import private_copy
from captum_amortized.files.access import check_text
from captum_amortized.files.cells import columns_named, is_beside_texts, is_text_name
from captum_amortized.text.encoding import DELETED, Text, TextBatch
from captum_amortized.text.features import TextFeatures

# Varied and mostly ambiguous: two models for one task differ most where the answer is unclear.
PROBES = (
    "The parcel came on Tuesday, two days after the meeting.",
    "It was not as bad as I feared, though hardly good.",
    "Why would anyone paint a bridge green?",
    "Shares fell 3% as the team lost its third match.",
    "wonderful, dreadful, slow, bright",
    "Thanks. Please call me back about the form.",
    "Scientists measured the river and found nothing unusual.",
    "no",
)
# A text of more features than this is cropped for training, to a window of at least _SHORTEST.
_LONGEST_KEPT_WHOLE, _SHORTEST = 64, 12
_MOST_WINDOWS_PER_TEXT = 8


class TextLayout(NamedTuple):
    """How a fit's inputs held their texts, so that later tables are read in the same way.

    Attributes:
        n_texts: 1 if all were single texts, 2 if all were pairs, and otherwise ``None``.
        columns: The names of their columns, if they were rows of a table.
    """

    n_texts: int | None = None
    columns: Sequence[str] = ()

    def learned(self, first: object, texts: Iterable[object]) -> "TextLayout":
        """Return the layout of training texts, whose ``first`` is given as it came."""
        counts = {1 + isinstance(getattr(x, "text", x), tuple) for x in texts}
        count = counts.pop() if len(counts) == 1 else None
        columns = self._columns_of(first) if isinstance(first, Mapping) else []
        return TextLayout(count, list(map(str, columns[:count])))

    def read(self, item: object) -> Text:
        """Check a text, a pair of texts, or a table's row that holds either."""
        if isinstance(item, Mapping):
            item = [item[name] for name in self._columns_of(item)]
        parts: list[Any] = list(item) if isinstance(item, tuple | list | np.ndarray) else [item]
        if len(parts) == 2 and isinstance(parts[1], int | np.integer | Tensor):
            del parts[1]  # Data sets yield (text, label) pairs.
        if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
            raise TypeError(f"An input must be a string or a pair of strings; got {item!r:.60}.")
        first, *second = (check_text(str(part), "A text") for part in parts)
        return (first, second[0]) if second else first

    def _columns_of(self, row: Mapping[Any, Any]) -> list[Any]:
        known = [columns_named(row, name) for name in self.columns]
        if known and all(len(found) == 1 for found in known):
            return [name for [name] in known]
        names = [name for name in row if not is_beside_texts(name)] or list(row)
        likely = columns_named(names, "text") or list(filter(is_text_name, names))
        if len(names) == (self.n_texts or 1):
            return names
        # Beside further columns, one that is named like a text may be alone or half of a pair.
        if self.n_texts is None and len(names) == 2 and (len(row) == 2 or len(likely) != 1):
            return names
        if len(likely) == 1 and (self.n_texts == 1 or (self.n_texts is None and len(names) > 2)):
            return likely
        wanted = {1: "the text", 2: "the pair of texts"}.get(self.n_texts or 0, "the text or pair")
        raise ValueError(
            f"It is unclear which of the columns {list(row)!r:.300} hold {wanted}. Select them, as "
            "in frame['text'] or frame[['first', 'second']]."
        )


def read_texts(inputs: object) -> list[Text]:
    """Return all the texts or pairs in a container, or raise if it is empty."""
    return read_items(inputs, TextLayout().read)


class TextModel(ExplainedModel):
    """A model of strings or pairs of strings, whose features are spans of them.

    Once it is bound, ``from_captum`` refuses other features or removals than its own.
    """

    _is_bound = False
    _layout = TextLayout()

    def __init__(self, source: Any, facts: dict[str, Any], **settings: Any) -> None:
        if (granularity := settings["granularity"]) is None:
            raise ValueError(
                "This explainer's features came from a function, which is not saved. Pass "
                f"{name_of(self.wrapper)}(..., granularity=that_function) as the model."
            )
        name = granularity if isinstance(granularity, str) else "custom"
        shared: dict[str, Any] = {"layout": "ids", "has_fixed_shapes": False, "granularity": name}
        super().__init__(source, ModelInfo(**shared | facts), **settings)

    @abstractmethod
    def _tokenize(self, texts: Sequence[Text]) -> tuple[TextBatch, Features]:
        """Return the encoded texts, and their features."""

    def checked(self, item: Any) -> Any:
        return self._layout.read(item)

    def bind(
        self,
        inputs: Any,
        args: CaptumArgs,
        feature_names: Sequence[str] | None = None,
        **_: Any,
    ) -> tuple[Self, Rows]:
        items = list(iter_items(inputs))
        rows = super().bind(items, args, feature_names)[1]
        return self._bound(self._layout.learned(items[0], rows)), rows

    def choose_focus(self, rows: Rows, most: int | None = None) -> tuple[Rows, int]:
        if not (self.info.has_focus and any(map(self._lacks_focus, rows))):
            return rows, 0
        listed = list(islice(rows, most))
        bare = list(filter(self._lacks_focus, listed))
        chosen = iter(self._with_focus(bare))
        return Rows.of([next(chosen) if self._lacks_focus(x) else x for x in listed]), len(bare)

    def encode(self, rows: Rows) -> Encoded:
        batch, features = self._tokenize(list(rows))
        args = CaptumArgs(batch.baselines, batch.feature_mask, batch.additional_forward_args)
        return Encoded(features, batch.describe, torch.tensor(batch.truncated), captum_args=args)

    def batch_of(self, inputs: Any) -> TextBatch:
        """Return the user's inputs as tensors for Captum's methods, on the model's device."""
        rows, _ = self.choose_focus(self.all_rows(inputs))
        return self._tokenize(list(rows))[0].to(weights_device(self.modules))

    def costs(self, features: Features) -> Costs:
        def savings() -> Tensor:
            deleted = (features.baselines[0] == DELETED).float()
            return features.pool((deleted[..., None],), mean=False)[..., 0].long().cpu()

        return Costs(features.args[0].sum(dim=1).clamp(min=1).cpu(), savings)

    def crop(self, features: Features, count: int) -> tuple[Tensor, Features] | None:
        """Replace each long text by a random window. Pairs and texts with a focus are never cut.

        A window twice as long is half as likely, so that all lengths up to the whole text get a
        similar share of the tokens.
        """
        lengths, is_feature = features.valid.sum(dim=1), features.groups[0] >= 0
        n_runs = (is_feature[:, 1:] & ~is_feature[:, :-1]).sum(dim=1) + is_feature[:, 0]
        is_long = (lengths > _LONGEST_KEPT_WHOLE) & (n_runs == 1)
        if self.info.has_focus or not is_long.any():
            return None
        further = is_long.nonzero()[:, 0].repeat(_MOST_WINDOWS_PER_TEXT - 1)
        rows = torch.cat([torch.arange(len(features)), further[: max(count - len(features), 0)]])
        drawn = (_SHORTEST / (1 - torch.rand(len(rows)))).long().minimum(lengths[rows])
        sizes = drawn.where(is_long[rows], lengths[rows])
        starts = (torch.rand(len(rows)) * (lengths[rows] - sizes + 1)).long()
        return rows, self._cut(features, rows, starts, sizes)

    def save(self) -> Saved:
        return Saved(super().save().settings | {"bound": self._layout._asdict()}, {})

    @classmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> Self:
        return super().load(model, tokenizer, saved)._bound(TextLayout(**saved.settings["bound"]))

    def probes(self, sample: Features) -> Saved:
        return Saved({"texts": list(PROBES)}, {})

    def encode_probes(self, probes: Saved) -> Features:
        return self._tokenize(probes.settings["texts"])[1]

    def _bound(self, layout: TextLayout) -> Self:
        bound = copy.copy(self)
        bound._is_bound, bound._layout = True, layout
        return bound

    @property
    def _pipeline(self) -> Any:
        """A copy of the user's pipeline to call, unless the user asked for other tokens."""
        is_own = is_pipeline(self.source) and self.info.tokenizer is self.source.tokenizer
        return private_copy(self.source) if is_own else None

    def _cut(self, features: Features, rows: Tensor, starts: Tensor, sizes: Tensor) -> Features:
        """Return new texts, each made of ``sizes`` features of one of ``rows``, from ``starts``."""
        assert isinstance(features, TextFeatures)
        return features.windows(rows, starts, sizes)

    # What a kind with ``info.has_focus`` defines.

    def _lacks_focus(self, row: Any) -> bool:
        raise NotImplementedError

    def _with_focus(self, rows: list[Any]) -> Sequence[Any]:
        raise NotImplementedError
