"""The rows that ``explain`` produces: their entities, true labels, JSON values and partial file."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import filelock

from captum_amortized.cli.options import tell
from captum_amortized.cli.output import BadInput, failing_as
from captum_amortized.cli.records import Record, Records
from captum_amortized.core.containers import chunks
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.runner import QueryRunner
from captum_amortized.display.check import question
from captum_amortized.display.citations import Citation
from captum_amortized.display.explanation import Explanation
from captum_amortized.display.page import explanation_ansi
from captum_amortized.files.access import make_private, printable
from captum_amortized.files.cells import LabelMatcher, Truth
from captum_amortized.files.packing import digest
from captum_amortized.models.registry import wrap_model
from captum_amortized.models.span.entities import TokenClassifier
from captum_amortized.models.span.focus import Entity
from captum_amortized.unfitted import explain

_TEXTS_AT_ONCE = 1024


class _EntityRecords(Records):
    """Repeats each row for each of its entities. Only the spans are held in memory."""

    def __init__(self, records: Records, classifier: TokenClassifier) -> None:
        vars(self).update(vars(records))
        self._spans: list[list[tuple[int, int, int | None]]] = []
        for texts in chunks((record.text for record in records), _TEXTS_AT_ONCE):
            self._spans += [
                [(x.start, x.end, x.window) for x in own]
                for own in classifier._explained.entities(texts)
            ]
        self.size = sum(map(len, self._spans))

    def __iter__(self) -> Iterator[Record]:
        for record, spans in zip(super().__iter__(), self._spans, strict=True):
            text: Any = record.text
            whole = spans and Entity(text, 0, len(text))
            entities: list[Any] = [whole._moved(*span) for span in spans if whole]
            yield from (record._replace(text=entity) for entity in entities)


class WithoutFit:
    """The function ``explain``, with those members of an explainer that the command uses."""

    score_kind, has_surrogate, report, report_k = "additive", True, None, 0.2
    _has_class_effects = True

    def __init__(self, wrapper: Any) -> None:
        runner = QueryRunner(wrap_model(wrapper))
        runner.declare_outputs(None)
        self.forward_func, self.outputs = wrapper, runner.outputs
        self.iter_explain = partial(explain, wrapper, stream=True, show_progress=False)

    def get_name(self) -> str:
        """Return what the page calls this way of explaining."""
        return "captum-amortized"


def per_entity(records: Records, model: object, *, has_labels: bool) -> Records:
    """Return a row for each entity if ``model`` is a token classifier, or else ``records``."""
    if not isinstance(model, TokenClassifier):
        return records
    if has_labels:
        raise click.UsageError("--label-column gives each text a class, and this model tags words.")
    if records.has_prompts:
        raise click.UsageError("This model tags words. Name their column with --text-column.")
    found = _EntityRecords(records, model)
    if not found.size:
        raise BadInput(f"The model finds no entity in {records.name}.")
    tell(f"Found {found.size:,} entities.")
    return found


def class_name(given: str | None, classes: Sequence[str], flag: str) -> str | None:
    """Return the class that an option gives by its name or its number."""
    if given is None or given in classes:
        return given
    if given.isdecimal() and int(given) < len(classes):
        return classes[int(given)]
    raise click.BadParameter(f"the classes are {list(classes)!r:.400}.", param_hint=flag)


def read_labels(
    cells: Sequence[tuple[str, object]], label_map: Sequence[str], outputs: OutputSpace
) -> list[Truth]:
    """Return the true classes of every text, and tell the user how any numbers were read."""
    if outputs.is_regression:
        raise click.UsageError("--label-column needs a model that predicts classes.")
    pairs = (pair.partition("=") for pair in label_map)
    renamed = {old: class_name(new or None, outputs.labels, "--label-map") for old, _, new in pairs}
    advice = "Say which class it is with --label-map LABEL=CLASS."
    reader = LabelMatcher(
        outputs.labels, is_exclusive=outputs.is_exclusive, renamed=renamed, advice=advice
    )
    # Among classes such as "1 star" and "2 stars", the label 1 could mean either.
    has_other_numbers = any(
        name.strip()[:1].isdecimal() and not re.match(rf"\s*{i}\b", name)
        for i, name in enumerate(outputs.labels)
    )
    with failing_as(BadInput):
        truths = reader.read(cells, takes_indices=not has_other_numbers)
    if reader.numbered:
        meanings = ", ".join(f"{i} is {name}" for i, name in sorted(reader.numbered.items()))
        tell(f"Read the labels as class numbers: {meanings:.400}.")
    return truths


def predicted_classes(explanation: Explanation, outputs: OutputSpace) -> list[str]:
    """Return the predicted class or, for a multi-label model, every label that it predicts."""
    if explanation.probabilities is None or explanation.predicted_label is None:
        return []
    if outputs.is_exclusive:
        return [explanation.predicted_label]
    named = zip(outputs.labels, explanation.probabilities, strict=True)
    return [name for name, probability in named if probability > 0.5]


def is_mistake(explanation: Explanation, truth: Truth, outputs: OutputSpace) -> bool:
    """Return whether the text has a label, and the model predicts other classes than that."""
    if truth is not None and explanation.probabilities is None:
        raise click.UsageError(
            "--label-column needs predictions, and with --target this explainer makes none."
        )
    return truth is not None and set(truth) != set(predicted_classes(explanation, outputs))


class Result(NamedTuple):
    """One text's explanation, with what the input file says about that text."""

    explanation: Explanation
    columns: dict[str, Any]
    truth: Truth = None
    is_mistake: bool = False

    def to_row(self, *, for_display: bool) -> dict[str, Any]:
        """Return a line of the JSON Lines output, to which a display adds its own fields."""
        row = {"text": self.explanation.text} | self.explanation.to_dict()
        if self.explanation.answer is not None:
            row["citations"] = list(map(_citation_row, self.explanation.citations()))
        if self.truth is not None:
            row |= {"true_labels": self.truth, "mistake": self.is_mistake}
        if self.columns:
            row["columns"] = self.columns
        if for_display:
            row |= {name: getattr(self.explanation, name) for name in ("meaning", "granularity")}
        return row

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Result":
        """Rebuild a result from a row, which is used up."""
        columns, truth = row.pop("columns", {}), row.pop("true_labels", None)
        row.pop("citations", None)
        is_mistake = row.pop("mistake", False)
        truth = None if truth is None else tuple(truth)
        return cls(Explanation.from_dict(row), columns, truth, is_mistake)

    def notes(self) -> list[str]:
        """Return what to show above the text: its true label if it is a mistake, and its cells."""
        truth = f"mistake: labelled {', '.join(self.truth or ['with no class'])}"
        cells = ", ".join(f"{name}: {cell}" for name, cell in self.columns.items())
        return list(filter(None, [truth * self.is_mistake, cells]))


def _citation_row(citation: Citation) -> dict[str, Any]:
    """Return a citation's fields. Its origins name their documents, without the texts."""
    origins = [
        vars(x) | {"document": x.document and {"id": x.document.id, "title": x.document.title}}
        for x in citation.origins
    ]
    return vars(citation) | {"origins": origins}


def results_in(rows: Iterable[dict[str, Any]]) -> Iterator[tuple[int, Result]]:
    """Yield the result of each row that was not skipped, after its index."""
    return ((i, Result.from_row(row)) for i, row in enumerate(rows) if "error" not in row)


def as_text(rows: Iterable[dict[str, Any]], *, colour: bool) -> Iterator[str]:
    """Yield a line that says what the scores mean, and then each explanation below its notes."""
    for index, (_, result) in enumerate(results_in(rows)):
        if index == 0:
            yield f"{question(result.explanation)}\n\n"
        if notes := result.notes():
            yield f"{printable('; '.join(notes))}\n"
        yield f"{explanation_ansi(result.explanation, colour=colour)}\n"


class PartialOutput:
    """A JSON Lines file to which results are appended.

    Attributes:
        size: How many complete lines it has. Opening it drops a last line that was cut short.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.size, end = path, 0, 0
        make_private(path)
        with path.open("a+b") as file:
            file.seek(0)
            with suppress(ValueError):
                for line in file:
                    if not line.endswith(b"\n") or not isinstance(json.loads(line), dict):
                        break
                    self.size, end = self.size + 1, end + len(line)
            file.truncate(end)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)

    def extend(self, lines: Iterable[bytes]) -> None:
        """Append lines, and flush each at once so that a kill loses none."""
        with self.path.open("ab") as file:
            for line in lines:
                file.write(line)
                file.flush()
                self.size += 1
            os.fsync(file.fileno())


@contextmanager
def partial_output(output: Path, signature: object) -> Iterator[PartialOutput]:
    """Lock and yield the partial file for ``output``, and delete it if the block succeeds.

    The file's name holds a hash of ``signature``, so a run with other inputs does not resume it.
    """
    path = output.with_name(f"{output.name}.{digest(signature)[:12]}.partial")
    lock = filelock.FileLock(path.with_suffix(".lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise OSError(f"Another run is writing {output}.") from None
    try:
        yield PartialOutput(path)
        path.unlink(missing_ok=True)
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
