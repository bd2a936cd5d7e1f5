"""The result of ``summarize``, and its tables."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from math import isfinite
from typing import TYPE_CHECKING, NamedTuple

from captum_amortized.diagnostics import plots
from captum_amortized.display.layout import Cells, text_table
from captum_amortized.display.markup import fragment
from captum_amortized.errors import check_count
from captum_amortized.files.access import printable
from captum_amortized.text.encoding import Text, text_parts

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes

#: The confidence level of an effect's interval.
CONFIDENCE = 0.95

_N_SHOWN = 10
# With more groups than this, each gets one line instead of a table.
MOST_TABLES = 4
# The lines of a printed summary that its tables of drivers share.
_DRIVER_LINES, _WORDS_IN_A_LINE = 32, 4
_MOST_PANELS = 12
_TERMINAL_EXCERPT, _HTML_EXCERPT = 48, 120


class Driver(NamedTuple):
    """How much one feature contributed to the predictions for a group of inputs.

    Attributes:
        feature: The word, or the feature's name.
        share: Its share of the group's votes. Each input has one vote.
        on_top: The number of inputs in which it was among the top features.
        present: The number of inputs in which it occurs.
        rows: The indices of the inputs in which it scored highest.
        examples: Those inputs' texts, if they are texts.
    """

    feature: str
    share: float
    on_top: int
    present: int
    rows: tuple[int, ...]
    examples: tuple[Text, ...]


class Group(NamedTuple):
    """The size of a group of inputs, and the features behind its predictions, strongest first."""

    n_inputs: int
    drivers: tuple[Driver, ...]


class Effect(NamedTuple):
    """A chosen word's effect on one class, in the units of the scores.

    Attributes:
        mean: The word's mean score. Each distinct text counts once.
        low: The lower end of the mean's 95% confidence interval; NaN for a single text. The
            interval allows for the choice of texts, and not for errors of the explainer.
        high: The upper end.
        n_texts: The number of texts that the mean is over.
        rows: The indices of the explanations in which the word went furthest in that direction.
        examples: Their texts.
    """

    mean: float
    low: float
    high: float
    n_texts: int
    rows: tuple[int, ...]
    examples: tuple[Text, ...]


class DocumentUse(NamedTuple):
    """In how many inputs a document was given, cited as support, and contradicted by the answer."""

    given: int
    cited: int
    contradicted: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of :func:`summarize`. Print it, or display it in a notebook.

    Attributes:
        classes: For each class, the group of inputs that were explained for that class.
        mistakes: For each class, the group of inputs that were wrongly predicted as that class.
        effects: For each chosen word, its :class:`~.Effect` on each class.
        documents: For a language model's answers, the :class:`~.DocumentUse` of each document under
            its name, the most cited first.
        confusions: For each pair of a true and a predicted class, the group of those mistakes, the
            largest first. Its drivers favour the predicted class over the true one.
    """

    classes: dict[str, Group]
    mistakes: dict[str, Group]
    effects: dict[str, dict[str, Effect]] = field(default_factory=dict)
    documents: dict[str, DocumentUse] = field(default_factory=dict)
    confusions: dict[tuple[str, str], Group] = field(default_factory=dict)

    def to_frame(self) -> "pandas.DataFrame":
        """Return a data frame with a row for each driver of each group."""
        import pandas

        rows = [
            (label, is_wrong, group.n_inputs, *driver)
            for label, is_wrong, group in self._groups()
            for driver in group.drivers
        ]
        return pandas.DataFrame(rows, columns=["label", "mistakes", "n_inputs", *Driver._fields])

    def effects_frame(self) -> "pandas.DataFrame":
        """Return a data frame with a row for each chosen word's effect on each class."""
        import pandas

        rows = [(word, label, *x) for word, own in self.effects.items() for label, x in own.items()]
        return pandas.DataFrame(rows, columns=["word", "label", *Effect._fields])

    def plot(self, n_features: int = _N_SHOWN) -> "list[Axes]":
        """Draw each group's strongest features as bars; of many groups, the twelve largest."""
        count = check_count("n_features", n_features)
        if len(groups := list(self._groups())) > _MOST_PANELS:
            groups = sorted(groups, key=lambda x: -x[2].n_inputs)[:_MOST_PANELS]
        panels = [
            (group_title(*group), {x.feature: 100 * x.share for x in group[2].drivers[:count]})
            for group in groups
        ]
        return plots.bars(panels, "share of the votes (%)")

    def __repr__(self) -> str:
        tables = self._tables(_TERMINAL_EXCERPT)
        return "\n\n".join(
            "\n".join([printable(x.title), *text_table(x.cells, x.left)]) for x in tables
        )

    def _repr_html_(self) -> str:
        return "".join(fragment("table", *x) for x in self._tables(_HTML_EXCERPT))

    def _groups(self) -> Iterator[tuple[str, bool, Group]]:
        for is_wrong, groups in ((False, self.classes), (True, self.mistakes)):
            yield from ((label, is_wrong, group) for label, group in groups.items())

    def _tables(self, length: int) -> Iterator["Table"]:
        groups, classes = list(self._groups()), set(chain(self.classes, *self.confusions))
        if len(classes) > 2 and self.confusions:
            pairs = {pair_name(pair): group for pair, group in self.confusions.items()}
            yield _overview("The most confused pairs", "true → predicted", pairs, length)
        yield from documents_tables(self.documents)
        if self.effects:
            yield effects_table(self.effects, length, max(_N_SHOWN // len(self.effects), 2))
        if len(classes) <= 2 or (len(groups) <= MOST_TABLES and not self.confusions):
            count = min(_DRIVER_LINES // len(groups) - 3, _N_SHOWN)
            yield from (drivers_table(group_title(*x), x[2], length, count) for x in groups)
            return
        if self.mistakes and not self.confusions:
            yield _overview("What drives the mistakes", "mistaken for", self.mistakes, length)
        yield _overview("What drives each class", "class", self.classes, length)


class Table(NamedTuple):
    """A table's title, its cells from the header down, and the columns to align left."""

    title: str
    cells: Cells
    left: tuple[int, ...]


def drivers_table(title: str, group: Group, length: int, count: int = _N_SHOWN) -> Table:
    """Return a group's strongest features, each with ``length`` characters of an example."""
    cells = [["feature", "votes", "times in top", "times present", "example"]]
    for x in group.drivers[:count]:
        example = _excerpt(x.feature, x, length)
        cells.append([x.feature, f"{x.share:.1%}", f"{x.on_top:,}", f"{x.present:,}", example])
    return Table(title, cells, (0, 4))


def _overview(title: str, heading: str, groups: Mapping[str, Group], length: int) -> Table:
    """Return a line for each of the largest groups."""
    largest = sorted(groups.items(), key=lambda item: -item[1].n_inputs)[:_N_SHOWN]
    cells = [[name, f"{x.n_inputs:,}", strongest_words(x, length)] for name, x in largest]
    title += f": {len(largest)} of {len(groups):,}" * (len(groups) > len(largest))
    return Table(title, [[heading, "inputs", "strongest features"], *cells], (0, 2))


def strongest_words(group: Group, length: int) -> str:
    """Return a group's first few drivers, in up to ``length`` characters."""
    leading = group.drivers[:_WORDS_IN_A_LINE]
    words = ", ".join(x.feature for x in leading if x.share >= leading[0].share / 20)
    return words if len(words) <= length else f"{words[: length - 1]}…"


def pair_name(pair: tuple[str, str]) -> str:
    """Return the name of the mistakes that take the first class for the second."""
    return " → ".join(pair)


def documents_tables(documents: Mapping[str, DocumentUse], most: int = _N_SHOWN) -> list[Table]:
    """Return the documents that answers cite most, and those given most and never used."""
    tables = []
    for title, is_used in (("Documents that answers rely on", True), ("Never used", False)):
        own = [
            (name, x) for name, x in documents.items() if (x.cited + x.contradicted > 0) == is_used
        ]
        cells = [[name, *(f"{count:,}" for count in x)] for name, x in own[:most]]
        count = f"{most} of {len(own):,}" if len(own) > most else len(own)
        header = ["document", *(f"times {name}" for name in DocumentUse._fields)]
        tables += [Table(f"{title}: {count}", [header, *cells], (0,))] * bool(own)
    return tables


def effects_table(
    effects: dict[str, dict[str, Effect]], length: int, count: int = _N_SHOWN
) -> Table:
    """Return each word's effects on ``count`` classes: those that it helps most and hurts most."""
    cells = [["word", "class", "effect", f"{CONFIDENCE:.0%} interval", "texts", "example"]]
    for word, own in effects.items():
        ranked = sorted(own.items(), key=lambda item: -item[1].mean)
        del ranked[count - count // 2 : max(len(ranked) - count // 2, 0)]
        for label, x in ranked:
            interval = f"{x.low:+z.3g} to {x.high:+z.3g}" if isfinite(x.low) else ""
            example = _excerpt(word, x, length)
            cells.append([word, label, f"{x.mean:+z.3g}", interval, f"{x.n_texts:,}", example])
        if not own:
            cells.append([word, "", "", "", "0", ""])
    return Table("Effects of the chosen words", cells, (0, 1, 5))


def group_title(label: str, is_wrong: bool, group: Group) -> str:
    """Return a group's name and size."""
    count = f"{group.n_inputs:,} input{'s' * (group.n_inputs != 1)}"
    return f"Mistaken for {label}: {count}" if is_wrong else f"{label}: {count}"


def _excerpt(feature: str, source: Driver | Effect, length: int) -> str:
    """Return the text around the feature in its first example."""
    if not source.examples:
        return f"input {source.rows[0]}" if source.rows else ""
    text, word = " / ".join(text_parts(source.examples[0])), re.escape(feature)
    found = re.search(rf"(?<!\w){word}(?!\w)", text, re.I) or re.search(word, text, re.I)
    start = max(min((found.start() if found else 0) - length // 3, len(text) - length), 0)
    return "…" * (start > 0) + text[start : start + length] + "…" * (start + length < len(text))
