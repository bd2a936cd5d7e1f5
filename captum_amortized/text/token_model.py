"""What the kinds of model that are called with token ids share."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.features import Features, Tensors
from captum_amortized.core.model import Encoded, Layers, Rows, Saved, Window, Wrapper, setting
from captum_amortized.core.modules import is_pipeline, name_of, runnable, transformer_in, uncompiled
from captum_amortized.core.reference import N_CHECKED, Shortcuts
from captum_amortized.errors import check_count
from captum_amortized.text.attention import SMALLEST_GATE
from captum_amortized.text.callables import SUPPORTED
from captum_amortized.text.encoding import (
    DELETED,
    Text,
    TextBatch,
    TextEncoder,
    TokenOptions,
    text_parts,
)
from captum_amortized.text.features import (
    batch_features,
    captum_features,
    check_fitted_rule,
    per_feature,
    split_inputs,
)
from captum_amortized.text.model import PROBES, TextLayout, TextModel
from captum_amortized.text.runner import SINGLY, TRIAL_TEXTS, Result, TokenRunner
from captum_amortized.text.spans import WORD_RULE, Splitter, find_spans, group_tokens

#: The ``args`` of ``TextFeatures``: the attention mask, token types, embeddings and any focus.
Arguments = Sequence[Any]

_RULE = ("granularity", "removal", "fixed", "word_rule")
PAIR_PROBES = tuple(zip(PROBES, (*PROBES[3:], *PROBES[:3]), strict=True))
# A tokenizer that does not know its model's limit reports about 1e30.
_LONGEST_REAL_LIMIT = 10**8

# A window's first word may take more tokens than it did in the middle of the text.
_SPARE_TOKENS = 2


class TokenWrapper(Wrapper, nn.Module):
    """A model of token ids, with the one rule for what a text's features are and how they go.

    Attributes:
        model: The user's model.
    """

    _explained: "TokenModel"
    granularity: str | Splitter = setting("granularity", "What a feature is.")
    removal: str = setting("removal", "How a feature is removed.")
    max_length: int | None = setting("max_length", "The most tokens read of one input, if any.")
    fixed: int | None = setting("fixed", "The text of each pair that has no features, if any.")

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self._explained.info.tokenizer

    def encode(self, texts: Iterable[Any]) -> TextBatch:
        """Tokenize texts and group their tokens into features, on the model's device.

        As with a tokenizer, ``("a", "b")`` is two texts and ``[("a", "b")]`` is one pair. For a
        text that names no entity or answer, a model that needs one is asked.
        """
        return self._explained.batch_of(texts)

    def embed(self, input_ids: Tensor) -> Tensor:
        """Return the ``(B, L, E)`` input embeddings, which can be passed in place of the ids.

        Use them with methods that add noise to their inputs or differentiate them.
        """
        with torch.no_grad():
            embeddings: Tensor = self._explained.embedding(input_ids)
        return embeddings

    def forward(
        self,
        inputs: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        input_ids: Tensor | None = None,
        focus: Tensor | None = None,
    ) -> Tensor:
        """Return the model's ``(B, C)`` logits or scores.

        Args:
            inputs: Token ids, some of which may come from ``batch.baselines``; or embeddings.
            attention_mask: Without it, pad tokens at either end of a row are taken for padding.
            token_type_ids: The tokenizer's token types, if it gives any.
            input_ids: The ids that embeddings were made from. Ignored when ``inputs`` are ids.
            focus: The tokens of each row's entity or answer, for a model that is asked about one.
        """
        return self._explained.call(inputs, attention_mask, token_type_ids, input_ids, focus)


class TokenModel(TextModel):
    """A model of token ids. Its ``TextEncoder`` holds the rule for features.

    Args:
        facts: Fields of ``ModelInfo`` beside the runner's.
        own_limit: The most tokens that the user's pipeline or encoder reads, if it says.
        prompt: What that encoder reads before each text.
        options: How that pipeline tokenizes.
        granularity: What a feature is. This and the rest are saved settings.
        max_length: The most tokens to read, if not the model's limit.
        fixed: The text of each pair that has no features.
        word_rule: The version of the rule for features.
        **settings: The kind's further settings.
    """

    _encoder_type: ClassVar[type[TextEncoder]] = TextEncoder
    _options: ClassVar[TokenOptions] = TokenOptions()
    #: Whether the inputs must be pairs, or single texts. ``None`` allows both.
    _reads_pairs: bool | None = None

    def __init__(
        self,
        source: Any,
        tokenizer: Any,
        runner: TokenRunner,
        facts: dict[str, Any],
        own_limit: int | None = None,
        prompt: str = "",
        *,
        options: TokenOptions | None = None,
        granularity: str | Splitter = "word",
        removal: str = "delete",
        max_length: int | None = None,
        fixed: int | None = None,
        word_rule: int = WORD_RULE,
        **settings: Any,
    ) -> None:
        positions, usual = runner.position_limit(), getattr(tokenizer, "model_max_length", None)
        limits = (int(n) for n in (positions, own_limit or usual) if n and n < _LONGEST_REAL_LIMIT)
        self._usual_limit = limit = min(limits, default=None)
        limit = limit if max_length is None else check_count("max_length", max_length)
        if limit and positions and limit > positions:
            raise ValueError(f"max_length={limit} exceeds the model's {positions} positions.")
        shared = {"name": name_of(runner.inner), "wrapped": runner.model, "modules": [runner.model]}
        super().__init__(
            source,
            shared | runner.facts() | {"tokenizer": tokenizer} | facts,
            granularity=granularity,
            removal=removal,
            max_length=limit,
            fixed=fixed,
            word_rule=word_rule,
            **settings | ({} if options is None else {"options": options}),
        )
        self._runner, self._encoder = runner, self._encoder_for(runner, limit, prompt)
        self._reads_pairs = True if fixed is not None else self._reads_pairs
        self._layout = TextLayout(None if self._reads_pairs is None else 1 + self._reads_pairs)

    @property
    def embedding(self) -> nn.Module:
        """The module that embeds the inputs' ids."""
        return self.info.embedding or self._runner.embedding

    def checked(self, item: Any) -> Any:
        if isinstance(text := self._layout.read(item), str) == self._reads_pairs:
            form = (
                "pairs of texts, as in [(first, second)]" if self._reads_pairs else "single texts"
            )
            raise ValueError(f"This {name_of(self.wrapper)} reads {form}; got {text!r:.60}.")
        return text

    def encode(self, rows: Rows) -> Encoded:
        def windows(row: int) -> list[Window]:
            return cut_into_windows(self._encoder, rows.source[int(rows.indices[row])])

        return replace(super().encode(rows), windows=None if self.info.has_focus else windows)

    def call(self, inputs: Tensor, *args: Tensor | None) -> Tensor:
        """Return the outputs for the arguments of the wrapper's ``forward``."""
        ids, *own = split_inputs(self._encoder.pad_id, inputs, *args[:3])
        return self._run(ids, own, trim=False)[0]

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        return self._run(*self._with_only(features, keep))[0]

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        outputs, states = self._run(features.inputs[0], features.args, layers)
        return outputs, per_feature(features, states)

    def embed(self, features: Features) -> Tensor:
        embeddings = features.args[2]
        if embeddings is None:
            embeddings = self.embedding(features.inputs[0])
        return per_feature(features, [embeddings])

    def from_captum(self, inputs: Tensors, args: CaptumArgs) -> Features:
        features = captum_features(
            self._encoder, inputs, args.baselines, args.additional_forward_args, args.feature_mask
        )
        if self._is_bound:
            check_fitted_rule(self._encoder, features, args.feature_mask)
        return features

    def to_captum(
        self, features: Features, *, continuous: bool, deleting: bool
    ) -> tuple[Tensors, Tensors, tuple[Any, ...]]:
        [ids], [baselines] = features.inputs, features.baselines
        attention, types, _, *rest = features.args
        if continuous or not deleting:
            baselines = baselines.masked_fill(baselines == DELETED, self._encoder.pad_id)
        args = (attention, types, ids, *rest)
        if not continuous:
            return (ids,), (baselines,), args if rest else args[:2]
        embed = self.embedding
        return (embed(ids).detach(),), (embed(baselines).detach(),), args

    def probes(self, sample: Features) -> Saved:
        return Saved({"texts": list(self._probe_texts())}, {})

    def _encoder_for(self, runner: TokenRunner, limit: int | None, prompt: str = "") -> Any:
        """Return an encoder with this model's settings, and set up a runner for its tokens."""
        granularity, removal, fixed, rule = (self.settings[x] for x in _RULE)
        options = self.settings.get("options") or self._options
        encoder = self._encoder_type(
            self.info.tokenizer,
            granularity,
            removal,
            limit,
            runner.pad_id,
            options,
            fixed,
            rule,
            prompt,
        )
        runner.options, runner.trial = options, TextEncoder.encode(encoder, TRIAL_TEXTS)
        runner.shortcuts = Shortcuts(SINGLY, getattr(runner.inner, "config", None))
        return encoder

    def _run(
        self, ids: Tensor, args: Arguments, layers: Layers = (), *, trim: bool = True
    ) -> Result:
        """Return the outputs and the states of ``layers``."""
        return self._runner(ids, *args, layers=layers, trim=trim)

    def _with_only(self, features: Features, keep: Tensor | None) -> tuple[Tensor, Arguments]:
        """Return the ids and ``args`` without some features. Gates become the attention mask."""
        attention, types, embeddings, *rest = features.args
        if keep is not None and keep.is_floating_point():
            gates = attention * features.spread(keep + SMALLEST_GATE, fill=1)[0]
            return features.inputs[0], (gates, types, embeddings, *rest)
        [ids] = features.remove(keep)
        if embeddings is not None:
            is_replaced = (ids != features.inputs[0])[..., None]
            embeddings = torch.where(is_replaced, self.embedding(ids.clamp(min=0)), embeddings)
        return ids, (attention, types, embeddings, *rest)

    def _probe_texts(self) -> Sequence[Text]:
        return PAIR_PROBES if self._reads_pairs else PROBES

    def _tokenize(self, texts: Sequence[Text]) -> tuple[TextBatch, Features]:
        batch = self._encoder.encode(texts)
        return batch, batch_features(batch)

    def _few_outputs(self, rows: Rows | None, count: int = N_CHECKED) -> tuple[list[Text], Tensor]:
        """Return a few texts that the user's own object would cut alike, and their outputs."""
        batch = self._encoder.encode(list(islice(rows or self._probe_texts(), count)))
        lengths = batch.attention_mask.sum(dim=1).tolist()
        texts = [
            text
            for text, is_cut, length in zip(batch.texts, batch.truncated, lengths, strict=True)
            if self.settings["max_length"] == self._usual_limit
            or not (is_cut or length > (self._usual_limit or length))
        ]
        return texts, self._outputs_for(texts) if texts else torch.empty(0)

    def _outputs_for(self, inputs: Sequence[Any]) -> Tensor:
        batch = self.batch_of(inputs)
        return self.call(batch.input_ids, *batch.additional_forward_args)


class InputEmbedding(nn.Module):
    """The embedding of a wrapper's own ids, where the model is called on other sequences.

    Captum's layer methods hook this module, and so see one call in the shape of their inputs.
    """

    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table, self.training = table, False

    def forward(self, ids: Tensor) -> Any:
        return self.table(ids)

    def if_hooked(self, ids: Tensor, embeddings: Tensor | None) -> Tensor | None:
        """Return the embeddings to give the model, or ``None`` if it can look up the ids itself."""
        is_hooked = self._forward_hooks or self._forward_pre_hooks
        return self(ids.clamp(min=0)) if embeddings is None and is_hooked else embeddings


def model_and_tokenizer(model: Any, tokenizer: Any, tasks: Sequence[str]) -> tuple[nn.Module, Any]:
    """Return the model and tokenizer of a pipeline for one of ``tasks``, or check the given two."""
    module = model.model if is_pipeline(model) else model
    inner = transformer_in(module) if isinstance(module, nn.Module) else None
    if inner is not None and inner.main_input_name != "input_ids":
        raise TypeError(
            f"{name_of(inner)} is not supported: it reads {inner.main_input_name}, and is neither "
            "a model of texts nor a classifier of images. Pass a function from that tensor to a "
            "row of scores for each input."
        )
    if is_pipeline(model):
        if model.task not in (*tasks, ""):
            raise ValueError(f"Expected a {tasks[0]} pipeline; got {model.task!r}. {SUPPORTED}")
        model, tokenizer = model.model, model.tokenizer if tokenizer is None else tokenizer
    model = uncompiled(runnable(model))
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a loaded Hugging Face model or pipeline; got {type(model).__name__}."
        )
    if tokenizer is None:
        raise ValueError("A Hugging Face model needs its tokenizer: pass tokenizer=...")
    return model, tokenizer


def cut_into_windows(encoder: TextEncoder, text: Text) -> list[Window]:
    """Cut a text into the fewest windows of similar length, between features where possible.

    A pair stays whole if its shorter or fixed text would fill over three quarters of a window.
    """
    parts = text_parts(text)
    spans = [encoder.token_spans(part) for part in parts]
    segment = int(len(spans[-1]) > len(spans[0])) if encoder.fixed is None else 1 - encoder.fixed
    part, tokens = parts[segment], spans[segment]
    whole_room = encoder.room(is_pair=len(parts) == 2)
    room = whole_room - (sum(map(len, spans)) - len(tokens)) - _SPARE_TOKENS
    if room < max(whole_room // 4, 1):
        return [Window(text, segment, 0, 1.0)]

    found = find_spans(part, tokens, encoder.granularity, encoder.rule)
    groups, _ = group_tokens(part, tokens, found)
    edges = [0, *(i for i, (a, b) in enumerate(pairwise(groups), start=1) if a != b or b < 0)]
    cuts = [0]
    while (left := len(tokens) - cuts[-1]) > room:
        n_windows = -(-left // room)
        wanted = cuts[-1] - (-left // n_windows)
        edge = edges[bisect_right(edges, wanted) - 1]
        cuts.append(edge if edge > cuts[-1] else cuts[-1] + room)
    starts = [0, *(min(tokens[cut - 1][1], tokens[cut][0]) for cut in cuts[1:]), len(part)]
    sizes = (b - a for a, b in pairwise([*cuts, len(tokens)]))
    return [
        Window(_with_part(text, segment, part[start:end]), segment, start, size / len(tokens))
        for (start, end), size in zip(pairwise(starts), sizes, strict=True)
    ]


def _with_part(text: Text, segment: int, part: str) -> Text:
    if isinstance(text, str):
        return part
    return (text[0], part) if segment else (part, text[1])
