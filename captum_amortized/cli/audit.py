"""The HTML page that ``explain`` writes: mistakes, driving words, trust and every text."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from captum_amortized.base import AmortizedAttribution
from captum_amortized.cli.records import Records
from captum_amortized.cli.rows import PartialOutput, Result, predicted_classes, results_in
from captum_amortized.core.features import describe_k
from captum_amortized.diagnostics.feature_votes import GIVEN, document_uses, summary_of, word_scores
from captum_amortized.diagnostics.summary import (
    Effect,
    Group,
    documents_tables,
    drivers_table,
    effects_table,
)
from captum_amortized.display.check import legend, question
from captum_amortized.display.citations import CONFLICT, NO_SOURCE, SUPPORTED, VERDICTS
from captum_amortized.display.explanation import Explanation
from captum_amortized.display.page import Article, document
from captum_amortized.files.prompts import PromptCells
from captum_amortized.text.encoding import Text

# The options that change the scores, and that ``evaluate`` does not follow.
_NOT_MEASURED = ("target", "readout", "refine", "windows")

# The page's menus.
_PREDICTED, _TRUE, _OUTCOME, _CHECK = "Predicted class", "True class", "Outcome", "Check"
_ANSWER, _DOCUMENT = "Answer", "Cited document"
_NO_CLAIM = "no claim"
_DOCUMENTS_SHOWN = 30

_EXCERPT = 52
_TEXTS_DRAWN_AT_ONCE = 100
_TEXTS_PER_WORD = 200


@dataclass(frozen=True)
class Audit:
    """The explanations of one file, from which to write a page.

    Attributes:
        rows: The explanations. They are read anew for each section, instead of held in memory.
        options: The keywords with which it did.
        words: The words whose effects on each class to show.
        n_evaluated: On how many of the texts to measure the explainer.
    """

    rows: PartialOutput
    records: Records
    explainer: AmortizedAttribution
    options: Mapping[str, Any]
    words: Sequence[str]
    n_evaluated: int
    warnings: Sequence[str]

    def to_html(self, file_name: str, model_name: str) -> Iterator[str]:
        """Return the parts of the page."""
        summary = summary_of((x.explanation, self._is_false_alarm(x)) for x in self._results())
        counts = Counter(chain.from_iterable(map(self._tags, self._results())))
        first, explainer, sample = next(self._results()).explanation, self.explainer, self._sample()
        rows = self._articles({tag: i for i, tag in enumerate(counts)})
        first_rows = list(islice(rows, _TEXTS_DRAWN_AT_ONCE))
        is_value = explainer.outputs.is_regression
        return document(
            "audit.html",
            f"Explanations of {file_name}",
            script="filters.js",
            method=explainer.get_name(),
            model=model_name,
            warnings=self.warnings,
            question=question(first),
            legend=legend(first),
            n_texts=self.rows.size,
            n_wrong=counts[_OUTCOME, "mistake"],
            n_labelled=counts[_OUTCOME, "mistake"] + counts[_OUTCOME, "correct"],
            n_passed=counts[_CHECK, "passed"],
            n_checked=counts[_CHECK, "passed"] + counts[_CHECK, "failed"],
            verdicts={
                x: (counts[_ANSWER, x], y) for x, y in VERDICTS.items() if first.answer is not None
            },
            documents=documents_tables(summary.documents, _DOCUMENTS_SHOWN),
            mistakes=self._drivers(summary.mistakes, are_mistakes=True),
            classes=first.answer is None and self._drivers(summary.classes, are_mistakes=False),
            effects=self.words and effects_table(self._effects(), _EXCERPT),
            fit=explainer.report,
            report=explainer.report and sample and explainer.evaluate(sample),
            top=describe_k(explainer.report_k),
            effect="changes the output" if is_value else "lowers the predicted class's probability",
            unmeasured=[f"--{name}" for name in _NOT_MEASURED if self.options.get(name)],
            first_rows=first_rows,
            rows=chain(first_rows, rows),
            tags=list(counts),
            step=_TEXTS_DRAWN_AT_ONCE,
        )

    def _results(self) -> Iterator[Result]:
        return (result for _, result in results_in(self.rows))

    def _with_inputs(self) -> Iterator[tuple[Explanation, Any]]:
        """Yield each explanation with its input, to which the model's own answer is added."""
        for row, record in zip(self.rows, self.records, strict=True):
            for _, (explanation, *_) in results_in([row]):
                given, is_written = record.text, explanation.is_generated
                if isinstance(given, PromptCells) and is_written:
                    given = given._replace(answer=explanation.answer)
                yield explanation, given

    def _is_false_alarm(self, result: Result) -> bool:
        """Whether the explained class is predicted, and is not among the true ones."""
        label, predicted = result.explanation.label, self._predicted(result)
        return result.truth is not None and label in predicted and label not in result.truth

    def _predicted(self, result: Result) -> list[str]:
        return predicted_classes(result.explanation, self.explainer.outputs)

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

    def _articles(self, tags: Mapping[tuple[str, str], int]) -> Iterator[tuple[Article, list[int]]]:
        """Yield mistakes and doubtful answers from the worst, then the rest in their order."""
        flagged = [(number, x) for number, x in results_in(self.rows) if _concern(x)]
        flagged.sort(key=lambda pair: -_concern(pair[1]))
        numbers = {number for number, _ in flagged}
        others = ((number, x) for number, x in results_in(self.rows) if number not in numbers)
        for number, x in chain(flagged, others):
            article = Article.of(
                number + 1, x.explanation, *x.notes(), is_flagged=number in numbers
            )
            yield article, [tags[tag] for tag in self._tags(x)]

    def _drivers(self, groups: Mapping[str, Group], *, are_mistakes: bool) -> list[object]:
        """Return a table for each group, largest first, with the tags of the texts behind it."""
        tables: list[object] = []
        for label, group in sorted(groups.items(), key=lambda item: -item[1].n_inputs):
            # With a target, the group of that class holds every text, whatever its prediction.
            tags = {_PREDICTED: label} if are_mistakes or self.options["target"] is None else {}
            tags |= {_OUTCOME: "mistake"} if are_mistakes else {}
            tables.append((drivers_table(label, are_mistakes, group, _EXCERPT), tags))
        return tables

    def _effects(self) -> dict[str, dict[str, Effect]]:
        """Return the words' effects. With over two classes, that takes further explanations."""
        outputs = self.explainer.outputs
        explanations: Iterable[Explanation] = (x.explanation for x in self._results())
        if outputs.n_classes > (2 if outputs.is_exclusive else 1):
            if not (texts := self._texts_with_words()):
                return {word: {} for word in self.words}
            keywords = {name: self.options[name] for name in ("readout", "windows")}
            explanations = chain.from_iterable(
                self.explainer.iter_explain(texts, target, **keywords) for target in outputs.labels
            )
        return summary_of(((x, False) for x in explanations), words=self.words).effects

    def _texts_with_words(self) -> list[Text]:
        """Return a random sample of the texts that hold each word."""
        found: dict[str, list[Text]] = {word: [] for word in self.words}
        for explanation, given in self._with_inputs():
            for word, _score in word_scores(explanation, found):
                found[word].append(given)
        rng = random.Random(0)
        samples = (rng.sample(x, min(len(x), _TEXTS_PER_WORD)) for x in found.values())
        return list(dict.fromkeys(chain.from_iterable(samples)))

    def _sample(self) -> list[Text]:
        """Return a random sample of the texts, without those that have no features."""
        size = self.rows.size
        drawn = set(random.Random(0).sample(range(size), min(self.n_evaluated, size)))
        return [
            given for i, (x, given) in enumerate(self._with_inputs()) if i in drawn and x.features
        ]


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
