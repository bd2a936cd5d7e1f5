"""A token classifier, asked about one entity of each text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import itemgetter
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from captum_amortized.core.model import Rows, Sample, setting
from captum_amortized.core.modules import calling, is_pipeline
from captum_amortized.core.reference import N_CHECKED, OwnCall
from captum_amortized.errors import check_choice, check_count
from captum_amortized.models.span.focus import Entity, Row, Token, text_of
from captum_amortized.models.span.model import Read, SpanModel
from captum_amortized.text.encoding import Text
from captum_amortized.text.spans import WORD_RULE, Span, Splitter
from captum_amortized.text.token_model import TokenWrapper

_STRATEGIES = ("first", "average", "max", "simple", "none")
_NO_ENTITY = "O"
# The prefixes of the BIO, BIOES and BILOU schemes: of tags that begin or end an entity.
_BEGINNING, _ENDING = ("B-", "S-", "U-"), ("E-", "L-", "S-", "U-")
_PREFIXES = {"I-", *_BEGINNING, *_ENDING}
_LEAST_PROBABILITY = 1e-12
_MOST_CHECKED_CHARACTERS = 5000
_WORDS = re.compile(r"( ?\S+)( \S+)*")


class TokenClassifier(TokenWrapper):
    """A Hugging Face token classifier, which returns one entity's log-odds for each label.

    Its inputs are :class:`Entity` objects, whose features are the words around the entity. A bare
    text stands for its most confident entity. Tags such as ``B-LOC`` and ``I-LOC`` are one label,
    ``LOC``, whose probability is the score that the pipeline gives such an entity.

    Args:
        model: A token-classification pipeline, or its model.
        tokenizer: The model's fast tokenizer. A pipeline brings its own.
        granularity: What a feature is, as in :class:`TextClassifier`.
        removal: How a feature is removed, as in :class:`TextClassifier`.
        max_length: The most tokens to read of one text. The default is the model's limit.
        aggregation_strategy: How tokens become entities, as in the pipeline: ``"first"``,
            ``"average"``, ``"max"``, ``"simple"`` or ``"none"``. The default is the pipeline's
            own, or ``"first"`` for a model.
        stride: If given, a text that is too long is read in windows that share this many tokens,
            and an entity is explained by the words of its window. The default is the pipeline's.
    """

    _explained: "EntityModel"
    aggregation_strategy: str = setting("aggregation_strategy", "How tokens become entities.")

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        granularity: str | Splitter = "word",
        removal: str = "delete",
        max_length: int | None = None,
        *,
        aggregation_strategy: str | None = None,
        stride: int | None = None,
    ) -> None:
        rule = {"granularity": granularity, "removal": removal, "max_length": max_length}
        task = {"aggregation_strategy": aggregation_strategy, "stride": stride}
        super().__init__(EntityModel, model, tokenizer, **rule, **task)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return self._explained.labels

    def entities(self, texts: Iterable[str]) -> list[Entity]:
        """Return the entities that the model finds in all the texts, in order."""
        return list(chain.from_iterable(self._explained.entities(texts)))


class EntityModel(SpanModel):
    """A token classifier."""

    kind = "entity"
    wrapper = TokenClassifier
    _head_name, _tasks = "TokenClassification", ("token-classification", "ner")
    _reads_pairs = False

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        aggregation_strategy: str | None = None,
        stride: int | None = None,
        **rule: Any,
    ) -> None:
        own = model._preprocess_params | model._postprocess_params if is_pipeline(model) else {}
        default = own.get("aggregation_strategy", "none" if is_pipeline(model) else "first")
        strategy = default if aggregation_strategy is None else aggregation_strategy
        self._strategy: str = getattr(strategy, "value", strategy)
        check_choice("aggregation_strategy", self._strategy, _STRATEGIES)
        if stride is None and rule.get("word_rule", WORD_RULE) >= 3:
            stride = own.get("tokenizer_params", {}).get("stride")
        super().__init__(
            model, tokenizer, **rule, aggregation_strategy=self._strategy, stride=stride
        )
        if stride is not None:
            self._encoder.overlap_by(check_count("stride", stride, 0))
        self._ignored = own.get("ignore_labels", [_NO_ENTITY])
        self._tags = [str(tag) for _, tag in sorted(self._runner.inner.config.id2label.items())]
        names = [
            x[2:] if self._strategy != "none" and x[:2] in _PREFIXES else x for x in self._tags
        ]
        self.labels = tuple(dict.fromkeys(names))
        self._label_of_tag = list(map(self.labels.index, names))
        self.info = replace(self.info, output_kind="multilabel", output_names=self.labels)

    def entities(self, inputs: Any) -> list[list[Entity]]:
        """Return the entities that the model finds in each text."""
        texts = list(map(text_of, self.all_rows(inputs)))
        return list(map(list, map(self._found, texts, self._read(texts))))

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterator[OwnCall]:
        """Compare the score of the last entity that the pipeline finds in each of a few texts."""
        if (pipeline := self._pipeline) is None:
            return
        for row in islice(rows or self._probe_texts(), N_CHECKED):
            text = str(text_of(row))[:_MOST_CHECKED_CHARACTERS]
            is_cut_alike = self._encoder.max_length == self.info.tokenizer.model_max_length
            if not is_cut_alike and self._encoder.encode([text]).truncated[0]:
                continue
            with calling(self.modules):
                answers = pipeline(text, aggregation_strategy=self._strategy)
            # The pipeline also counts tokens of white space, which belong to no span here.
            plain = [x for x in answers if _WORDS.fullmatch(text[x["start"] : x["end"]])]
            for own in plain[-1:]:
                scores = self._outputs_for([Entity(text, own["start"], own["end"])])[0].sigmoid()
                label = own.get("entity_group") or own["entity"]
                # The pipeline shortens a label with a hyphen to its last part.
                names = [label if x.endswith(label) else x for x in self.labels]
                explained = list(zip(names, scores.tolist(), strict=True))
                yield OwnCall(pipeline, own["word"], [(label, float(own["score"]))], explained)

    def _found(self, text: Text, windows: list[Read]) -> dict[Entity, float]:
        """Return the entities and their scores. Of two that overlap, the longer or surer stays."""
        found = [
            (start, end, score, number)
            for number, window in enumerate(windows)
            for (start, end), label, score in self._spans(*window)
            if label not in self._ignored
        ]
        kept: list[tuple[int, int, float, int]] = []
        for span in sorted(found, key=itemgetter(0)):
            if len(windows) > 1 and kept and span[0] < kept[-1][1]:
                span = max(kept.pop(), span, key=lambda x: (x[1] - x[0], x[2]))
            kept.append(span)
        whole = Entity(text, 0, len(text)) if kept else None
        return {whole._moved(a, b, number): score for a, b, score, number in kept if whole}

    def _chooser(self, text: Text, windows: list[Read]) -> Callable[[Row], Row]:
        """A span that the model does not find is read in the window that is most around it."""
        found, nearest = self._found(text, windows), super()._chooser(text, windows)
        own = {x: x for x in found}
        reach = [(x[0].start, x[-1].end) if x else (0, 0) for _, x in windows]

        def choose(row: Row) -> Row:
            if not isinstance(row, Entity):
                return max(found, key=found.__getitem__) if found else nearest(row)
            if row in own:
                return own[row]
            margins = [min(row.start - start, end - row.end) for start, end in reach]
            return row._moved(row.start, row.end, margins.index(max(margins)))

        return choose

    def _spans(self, logits: Tensor, tokens: list[Token]) -> Iterator[tuple[Span, str, float]]:
        """Yield each run of words with one label, that label and its score."""
        if not tokens:
            return
        starts = [x is tokens[0] or not x.continues for x in tokens]
        words = torch.tensor(starts).cumsum(dim=0)[None]
        units = self._units(words)[0].tolist()
        scores, tags = self._unit_scores(logits[None, [x.position for x in tokens]], words)[0].max(
            1
        )
        runs: list[list[int]] = []
        for unit in range(len(tags)):
            if not (unit and self._continues(int(tags[unit - 1]), int(tags[unit]))):
                runs.append([])
            runs[-1].append(unit)
        for run in runs:
            first, after = bisect_left(units, run[0] + 1), bisect_right(units, run[-1] + 1)
            label = self.labels[self._label_of_tag[tags[run[0]]]]
            yield (tokens[first].start, tokens[after - 1].end), label, fmean(scores[run].tolist())

    def _continues(self, previous: int, tag: int) -> bool:
        """Whether a word with ``tag`` belongs to the same entity as the word before it."""
        is_edge = self._tags[previous].startswith(_ENDING) or self._tags[tag].startswith(_BEGINNING)
        is_alike = self._label_of_tag[previous] == self._label_of_tag[tag]
        return is_alike and not is_edge and self._strategy != "none"

    def _best_span(self, logits: Tensor, tokens: list[Token]) -> Span:
        """Return the word that comes closest to being an entity."""
        is_ignored = [self.labels[label] in self._ignored for label in self._label_of_tag]
        starts = [i for i, x in enumerate(tokens) if i == 0 or not x.continues]
        scores = logits[[tokens[i].position for i in starts]].softmax(dim=1)
        word = int(scores[:, is_ignored].sum(dim=1).argmin())
        return tokens[starts[word]].start, tokens[[*starts, len(tokens)][word + 1] - 1].end

    def _span_outputs(self, logits: Tensor, present: Tensor, focus: Tensor) -> Tensor:
        # Probabilities near 1 need float64, which some devices lack.
        words = focus.cpu()
        by_label = self._by_label(self._unit_scores(logits.cpu(), words))
        n_units = self._units(words).amax(dim=1, keepdim=True).clamp(min=1)
        return (by_label.sum(dim=1) / n_units).logit(_LEAST_PROBABILITY).float().to(logits.device)

    def _token_evidence(self, logits: Tensor, present: Tensor, outputs: Tensor) -> Tensor:
        """Return each token's probability of the entity's label, and of being any entity."""
        scores = self._by_label(logits.float().softmax(dim=2))
        same = scores.take_along_dim(outputs.argmax(dim=1).view(-1, 1, 1), dim=2)
        is_entity = scores.new_tensor([label != _NO_ENTITY for label in self.labels])
        return torch.cat([same, scores @ is_entity[:, None]], dim=2)

    def _units(self, words: Tensor) -> Tensor:
        """Number the units that get one tag each, which are words or tokens; 0 outside them."""
        if self._strategy in ("simple", "none"):
            return (words > 0).cumsum(dim=1) * (words > 0)
        return words

    def _unit_scores(self, logits: Tensor, words: Tensor) -> Tensor:
        """Return the ``(B, U, T)`` probabilities of each unit's tags, and 0 for padding."""
        scores, units = logits.double().softmax(dim=2), self._units(words)
        index, size = units[..., None].expand_as(scores), max(int(units.max()), 1) + 1
        if self._strategy != "average":  # One token speaks for each unit.
            ranks = -torch.arange(units.shape[1]).expand_as(units).double()
            ranks = scores.amax(dim=2) if self._strategy == "max" else ranks
            best = ranks.new_zeros(len(units), size).scatter_reduce(
                1, units, ranks, "amax", include_self=False
            )
            index = index * (ranks == best.gather(1, units))[..., None]
        means = scores.new_zeros(len(scores), size, scores.shape[2])
        return means.scatter_reduce(1, index, scores, "mean", include_self=False)[:, 1:]

    def _by_label(self, scores: Tensor) -> Tensor:
        """Give each label the highest score among its tags."""
        index = torch.tensor(self._label_of_tag, device=scores.device).expand_as(scores)
        zeros = scores.new_zeros(*scores.shape[:2], len(self.labels))
        return zeros.scatter_reduce(2, index, scores, "amax")
