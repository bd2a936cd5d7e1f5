"""The HTML page that ``explain`` writes: mistakes, driving words, trust and every text."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch

from captum_amortized.base import AmortizedAttribution
from captum_amortized.cli.output import for_command
from captum_amortized.cli.records import Records
from captum_amortized.cli.rows import PartialOutput, Result, predicted_classes, results_in
from captum_amortized.core.runner import QueryRunner
from captum_amortized.diagnostics.feature_votes import (
    GIVEN,
    document_uses,
    feature_names,
    summary_of,
    word_scores,
)
from captum_amortized.diagnostics.summary import (
    MOST_TABLES,
    Effect,
    Group,
    Summary,
    Table,
    documents_tables,
    drivers_table,
    effects_table,
    group_title,
    pair_name,
    strongest_words,
)
from captum_amortized.display.check import about_checks, legend, question
from captum_amortized.display.citations import CONFLICT, NO_SOURCE, SUPPORTED, VERDICTS
from captum_amortized.display.explanation import Explanation
from captum_amortized.display.page import Article, document
from captum_amortized.distributed import ProcessGroup
from captum_amortized.files.prompts import PromptCells
from captum_amortized.models.registry import wrap_model
from captum_amortized.report.evaluation import evaluate
from captum_amortized.report.report import Report
from captum_amortized.text.encoding import Text

# The options that change the scores of a given class.
_OF_SCORES = ("readout", "refine", "windows")

# The page's menus.
_PREDICTED, _TRUE, _OUTCOME, _CHECK = "Predicted class", "True class", "Outcome", "Check"
_ANSWER, _DOCUMENT = "Answer", "Cited document"
_EXPLAINED = "Explained class"  # It has no menu.
_NO_CLAIM = "no claim"
_DOCUMENTS_SHOWN = 30

_EXCERPT = 52
_TEXTS_DRAWN_AT_ONCE = 100
_TEXTS_PER_WORD = 200


#: A group of texts: the values that it has in the page's menus.
_Tags = tuple[tuple[str, str], ...]


class Linked(NamedTuple):
    """A table of words. Each has a number in ``links``, which the texts behind it have too."""

    table: Table
    tags: dict[str, str]
    links: list[int]
    summary: str = ""


@dataclass(frozen=True)
class Audit:
    """The explanations of one file, from which to write a page.

    Attributes:
        rows: The explanations. They are read anew for each section, instead of held in memory.
        options: The keywords with which they were made.
        words: The words whose effects on each class to show.
        n_evaluated: On how many of the texts to measure the explanations.
    """

    rows: PartialOutput
    records: Records
    explainer: AmortizedAttribution
    options: Mapping[str, Any]
    words: Sequence[str]
    n_evaluated: int
    warnings: Sequence[str]
    #: The number of each word in a table, under its group or, for a chosen word, ``None``.
    _links: defaultdict[_Tags | None, dict[str, int]] = field(
        default_factory=lambda: defaultdict(dict)
    )

    def to_html(self, file_name: str, model_name: str) -> Iterator[str]:
        """Return the parts of the page."""
        summary = summary_of((x.explanation, None) for x in self._results())
        counts = Counter(chain.from_iterable(map(self._tags, self._results())))
        first, fit = next(self._results()).explanation, self.explainer.report
        mistakes = self._mistakes() if counts[_OUTCOME, "mistake"] else Summary({}, {})
        pairs = mistakes.confusions if self.explainer.outputs.has_rivals else {}
        classes = summary.classes if first.answer is None else {}
        tables = {
            "pairs": self._drivers({(pair_name(x), _pair(*x)): y for x, y in pairs.items()}),
            "mistakes": self._drivers(
                {(f"Mistaken for {x}", _wrong(x)): y for x, y in mistakes.mistakes.items()}
            ),
            "classes": self._drivers({(x, self._class(x)): y for x, y in classes.items()}),
            "effects": self.words and self._effects(),
        }
        rows = self._articles({tag: i for i, tag in enumerate(counts)})
        first_rows = list(islice(rows, _TEXTS_DRAWN_AT_ONCE))
        return document(
            "audit.html",
            f"Explanations of {file_name}",
            script="filters.js",
            method=self.explainer.get_name(),
            model=model_name,
            warnings=self.warnings,
            question=question(first),
            legend=legend(first),
            about_checks=about_checks(first),
            n_texts=sum(group.n_inputs for group in summary.classes.values()),
            n_wrong=counts[_OUTCOME, "mistake"],
            n_labelled=counts[_OUTCOME, "mistake"] + counts[_OUTCOME, "correct"],
            n_passed=counts[_CHECK, "passed"],
            n_checked=counts[_CHECK, "passed"] + counts[_CHECK, "failed"],
            verdicts={
                x: (counts[_ANSWER, x], y) for x, y in VERDICTS.items() if first.answer is not None
            },
            documents=documents_tables(summary.documents, _DOCUMENTS_SHOWN),
            fit=fit and for_command(fit),
            report=self._report(),
            first_rows=first_rows,
            rows=chain(first_rows, rows),
            tags=list(counts),
            step=_TEXTS_DRAWN_AT_ONCE,
            most_tables=MOST_TABLES,
            is_contrast=self.explainer._has_class_effects,
            texts_per_word=_TEXTS_PER_WORD,
            **tables,
        )

    def _results(self) -> Iterator[Result]:
        return (result for _, result in results_in(self.rows))

    def _with_inputs(self) -> Iterator[tuple[Result, Any]]:
        """Yield each result with its input, to which the model's own answer is added."""
        for row, record in zip(self.rows, self.records, strict=True):
            for _, result in results_in([row]):
                given, is_written = record.text, result.explanation.is_generated
                if isinstance(given, PromptCells) and is_written:
                    given = given._replace(answer=result.explanation.answer)
                yield result, given

    def _explain_again(
        self, texts: list[Any], target: Any, **keywords: Any
    ) -> Iterator[Explanation]:
        keywords |= {name: x for name, x in self.options.items() if name in _OF_SCORES}
        return self.explainer.iter_explain(texts, target, **keywords)

    def _is_false_alarm(self, result: Result) -> bool:
        """Whether the likeliest class is predicted, and is not among the true ones."""
        label = result.explanation.predicted_label
        is_predicted = label in self._predicted(result)
        return result.truth is not None and is_predicted and label not in result.truth

    def _predicted(self, result: Result) -> list[str]:
        return predicted_classes(result.explanation, self.explainer.outputs)

    def _mistakes(self) -> Summary:
        """Summarize the wrong predictions; among several classes, each against the true one."""
        explainer, outputs = self.explainer, self.explainer.outputs
        if not (wrong := [x for x in self._with_inputs() if self._is_false_alarm(x[0])]):
            return Summary({}, {})
        truths = [x.truth or () if outputs.is_exclusive else () for x, _ in wrong]
        explanations: Iterable[Explanation] = (x.explanation for x, _ in wrong)
        is_contrast = outputs.has_rivals and explainer._has_class_effects
        if is_contrast or self.options["target"] is not None:
            explanations = self._explain_again(
                [given for _, given in wrong],
                [x.explanation.predicted_label for x, _ in wrong],
                against=[truth[0] for truth in truths] if is_contrast else None,
            )
        return summary_of(zip(explanations, truths, strict=True))

    def _class(self, label: str) -> _Tags:
        """With a target, the group of that class holds every text, whatever its prediction."""
        is_predicted = self.options["target"] is None and self.explainer.outputs.is_exclusive
        return ((_PREDICTED if is_predicted else _EXPLAINED, label),)

    def _tags(self, result: Result) -> Iterator[tuple[str, str]]:
        """Yield the menus and values under which a text is listed."""
        yield from ((_PREDICTED, name) for name in self._predicted(result))
        if result.truth is not None:
            yield from ((_TRUE, name) for name in result.truth)
            yield _OUTCOME, "mistake" if result.is_mistake else "correct"
        if result.explanation.answer is not None:
            yield _ANSWER, _verdict(result.explanation)
            used = (name for name, use in document_uses(result.explanation) if use != GIVEN)
            yield from ((_DOCUMENT, name) for name in dict.fromkeys(used))
        if (check := result.explanation.check) is not None:
            yield _CHECK, "passed" if check.passed else "failed"

    def _links_of(self, result: Result) -> Iterator[int]:
        """Yield the numbers of the tables' words that were counted in this text."""
        explanation, groups = result.explanation, [self._class(result.explanation.label)]
        if self._is_false_alarm(result):
            label = str(explanation.predicted_label)
            groups += [_wrong(label), *(_pair(x, label) for x in result.truth or ())]
        names = feature_names(explanation)
        yield from (
            x for group in groups for name, x in self._links[group].items() if name in names
        )
        yield from (self._links[None][word] for word, _ in word_scores(explanation, self.words))

    def _articles(self, tags: Mapping[tuple[str, str], int]) -> Iterator[tuple[Any, ...]]:
        """Yield mistakes and doubtful answers from the worst, then the rest in their order.

        Each comes with its tags, its links, and the user's data beside its text, to search in.
        """
        flagged = [(number, x) for number, x in results_in(self.rows) if _concern(x)]
        flagged.sort(key=lambda pair: -_concern(pair[1]))
        numbers = {number for number, _ in flagged}
        others = ((number, x) for number, x in results_in(self.rows) if number not in numbers)
        for number, x in chain(flagged, others):
            article = Article.of(
                number + 1, x.explanation, *x.notes(), is_flagged=number in numbers
            )
            documents = dict.fromkeys(y.document for y in x.explanation.origins or () if y.document)
            data = [*x.columns.values(), *(name for y in documents for name in (y.id, y.title))]
            searched = [str(cell) for cell in data if cell is not None]
            yield article, [tags[tag] for tag in self._tags(x)], list(self._links_of(x)), searched

    def _linked(self, table: Table, group: _Tags | None, summary: str = "") -> Linked:
        known, n_links = self._links[group], sum(map(len, self._links.values()))
        words = [row[0] for row in table.cells[1:]]
        known |= {word: n_links + i for i, word in enumerate(dict.fromkeys(words))}
        return Linked(table, dict(group or ()), [known[word] for word in words], summary)

    def _drivers(self, groups: Mapping[tuple[str, _Tags], Group]) -> list[Linked]:
        """Return a table for each named group, the largest first."""
        return [
            self._linked(
                drivers_table(group_title(name, False, x), x, _EXCERPT),
                tags,
                strongest_words(x, _EXCERPT),
            )
            for (name, tags), x in sorted(groups.items(), key=lambda item: -item[1].n_inputs)
        ]

    def _effects(self) -> Linked:
        """Return the words' effects. With over two classes, that takes further explanations."""
        outputs, rng = self.explainer.outputs, random.Random(0)
        holding: dict[str, list[Text]] = {word: [] for word in self.words}
        for result, given in self._with_inputs():
            for word, _score in word_scores(result.explanation, holding):
                holding[word].append(given)
        explanations: Iterable[Explanation] = (x.explanation for x in self._results())
        effects: dict[str, dict[str, Effect]] = {word: {} for word in holding}
        samples = (rng.sample(x, min(len(x), _TEXTS_PER_WORD)) for x in holding.values())
        if texts := list(dict.fromkeys(chain.from_iterable(samples))):
            if outputs.n_classes > (2 if outputs.is_exclusive else 1):
                again = (self._explain_again(texts, target) for target in outputs.labels)
                explanations = chain.from_iterable(again)
            effects = summary_of(((x, None) for x in explanations), words=self.words).effects
        counted = {
            word: {label: x._replace(n_texts=len(holding[word])) for label, x in own.items()}
            for word, own in effects.items()
        }
        return self._linked(effects_table(counted, _EXCERPT), None)

    def _report(self) -> Report | None:
        """Measure the page's own scores on a random sample of the texts that have features."""
        size = self.rows.size
        drawn = set(random.Random(0).sample(range(size), min(self.n_evaluated, size)))
        sample = (pair for i, pair in enumerate(self._with_inputs()) if i in drawn)
        if not (found := [(x.explanation, given) for x, given in sample if x.explanation.features]):
            return None
        return for_command(_measure(self.explainer, *zip(*found, strict=True)))


def _measure(
    explainer: AmortizedAttribution, explanations: Sequence[Explanation], inputs: Sequence[Any]
) -> Report:
    """Return a report of these explanations. Of a text in windows, only the start is measured."""
    started, outputs = time.perf_counter(), explainer.outputs
    runner = QueryRunner(wrap_model(explainer.forward_func))
    runner.scope.outputs = outputs
    encoded = runner.encode(runner.model.all_rows(list(inputs)))
    features, scores = encoded.features, list[float]()
    for row, x in enumerate(explanations):
        own, read = dict(zip(_places(vars(x)), x.scores, strict=True)), encoded.describe(row)
        scores += [own.get(place, 0.0) for place in _places(read)]
    padded = features.valid.float().masked_scatter(
        features.valid, torch.tensor(scores).to(features.device)
    )
    targets = torch.tensor([outputs.labels.index(x.label) for x in explanations])
    report, _ = evaluate(
        explainer.get_name(),
        runner,
        features,
        runner.predict(features),
        padded,
        explainer.report_k,
        ProcessGroup(),
        targets,
        is_through_model=getattr(explainer, "through_model", False),
    )
    if explainer.report is None:
        warnings = (x.replace("a larger max_queries", "more --queries") for x in report.warnings)
        report = replace(report, warnings=tuple(warnings))
    return replace(report, queries=runner.queries, seconds=time.perf_counter() - started)


def _places(fields: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    return zip(fields.get("segments") or repeat(0), fields["offsets"], strict=False)


def _wrong(predicted: str) -> _Tags:
    return (_PREDICTED, predicted), (_OUTCOME, "mistake")


def _pair(truth: str, predicted: str) -> _Tags:
    return (_PREDICTED, predicted), (_TRUE, truth)


def _verdict(explanation: Explanation) -> str:
    """Return the worst verdict on any of an answer's claims."""
    found = {citation.verdict for citation in explanation.citations()}
    return next((x for x in (CONFLICT, NO_SOURCE, SUPPORTED) if x in found), _NO_CLAIM)


def _concern(result: Result) -> float:
    """Return 0 for a text that needs no look. A mistake counts by the model's confidence in it."""
    if not result.is_mistake:
        return {CONFLICT: 2, NO_SOURCE: 1}.get(_verdict(result.explanation), 0)
    found = result.explanation.probabilities or (0,)
    return max(found) if len(found) > 1 else max(found[0], 1 - found[0])
