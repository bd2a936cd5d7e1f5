"""The report of an explainer's quality and cost, and its printed form."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import accumulate, chain
from typing import Any

from markupsafe import escape

from captum_amortized.core.features import describe_k
from captum_amortized.display.layout import text_table
from captum_amortized.display.markup import fragment
from captum_amortized.errors import check_number
from captum_amortized.files.packing import from_json

_MOST_CLASSES_SHOWN = 12
_LIME_QUERIES = 200
_FIGURES = ("sufficiency", "comprehensiveness")

_LONGEST_LIST = 400


@dataclass(frozen=True, kw_only=True)
class Quality:
    """Mean faithfulness metrics over some inputs, measured on the explained model.

    Attributes:
        n_examples: The number of inputs.
        post_hoc_accuracy: How often the top features alone give the explained class, which is the
            predicted one unless ``target`` says otherwise. Higher is better. ``None`` for
            regression.
        sufficiency: The drop in probability with only the top features. Lower is better.
        comprehensiveness: The drop in probability without the top features. Higher is better.
        random: The same metrics for a random ranking of the same inputs' features.
    """

    n_examples: int
    post_hoc_accuracy: float | None
    sufficiency: float
    comprehensiveness: float
    random: "Quality | None" = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Quality):
    """An explainer's :class:`Quality` on inputs that it was not trained on. Print it to read it.

    Attributes:
        method: The method's name.
        output: How the model's outputs were interpreted.
        k: The count or share of features that was kept or removed.
        per_class: The quality for each class that was explained.
        rare_classes: Classes that were predicted too rarely for reliable figures.
        queries: How many examples the model was run on, by the fit or by ``evaluate``.
        precision: The numeric path of the fit's training queries: ``"bfloat16"``, ``"onednn"``
            (float32 in another library), or ``"model"`` for the model as given.
        seconds: How long the fit or ``evaluate`` took, training included.
        n_inputs: How many inputs were passed.
        n_trained: How many of them the explainer was trained on; 0 for ``evaluate``.
        n_truncated: How many of the inputs used were truncated to fit the model.
        warnings: Reasons not to trust the explainer.
        unfinished: Whether the fit was interrupted or failed. If its quality could not be measured
            either, ``n_examples`` is 0 and the figures are NaN.
        agreement: For a method that also predicts, the share of its predictions that are right.
        agrees_with: What those predictions were compared with: ``"model"`` or ``"labels"``.
        mask_accuracy: How often a probe predicts the model's class from the positions of the top
            features alone. If it is well above ``majority``, the positions may encode the class.
        majority: The share of the most common predicted class.
        word_list: For a fit on texts, the comprehensiveness of one fixed list of words for each
            class. An explainer that does no better has learned nothing about context.
        correlation: For signed scores, how well they foretell a real removal. ``k`` random
            features are removed from each input, and this is the Pearson correlation, over the
            inputs, between their summed scores and the fall in log-odds. It needs 20 inputs.
        runner_up_correlation: The same for the second likeliest of three or more classes.
        seconds_per_query: The model's time for one input with features removed.
        seconds_per_explanation: The explainer's time for one input, including the prediction.
    """

    method: str
    output: str
    k: int | float
    per_class: dict[str, Quality] = field(default_factory=dict)
    rare_classes: tuple[str, ...] = ()
    queries: int = 0
    precision: str = "model"
    seconds: float = 0.0
    n_inputs: int = 0
    n_trained: int = 0
    n_truncated: int = 0
    warnings: tuple[str, ...] = ()
    unfinished: bool = False
    agreement: float | None = None
    agrees_with: str | None = None
    mask_accuracy: float | None = None
    majority: float | None = None
    word_list: float | None = None
    correlation: float | None = None
    runner_up_correlation: float | None = None
    seconds_per_query: float = field(default=0.0, compare=False)
    seconds_per_explanation: float = field(default=0.0, compare=False)

    def break_even(self, queries_per_input: int = _LIME_QUERIES) -> float:
        """Return after how many explanations the fit has saved as much time as it took.

        The result is infinite if that never happens.

        Args:
            queries_per_input: The model calls per input of the method to compare with, such as
                Lime's ``n_samples``. That method's other work is not counted.
        """
        if not self.n_trained:
            raise ValueError("Only a fit has a break-even: call this on explainer.report.")
        queries = check_number("queries_per_input", queries_per_input)
        saving = queries * self.seconds_per_query - self.seconds_per_explanation
        return math.ceil(self.seconds / saving) if saving > 0 else math.inf

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self) | ({} if self.n_examples else dict.fromkeys(_FIGURES))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Report":
        """Rebuild a report from the result of :meth:`to_dict`."""
        return from_json(
            cls, values | ({} if values["n_examples"] else dict.fromkeys(_FIGURES, math.nan))
        )

    def __repr__(self) -> str:
        if not self.n_examples:
            return textwrap.fill(" ".join([f"{self.method}.", *self.warnings]), 88)
        lines, notes = self._lines()
        notes += [f"Warning: {warning}" for warning in self.warnings]
        table = text_table(self._cells())
        return "\n".join(
            [self._title, "", *table, "", *lines, *(textwrap.fill(x, 88) for x in notes)]
        )

    def _repr_html_(self, source: str = "") -> str:
        if not self.n_examples:
            return str(escape(self))
        names, notes, *rows = self._cells()
        header = [*notes[:2], *(f"{x} {'↓' if x == 'sufficiency' else '↑'}" for x in names[2:])]
        table = fragment("table", self._title, [header, *rows])
        source = source or f"input{'s' * (self.n_examples > 1)}"
        source += " held out from the fit" * bool(self.n_trained)
        lines = chain(*self._lines())
        return str(fragment("report", self, source, describe_k(self.k), table, lines))

    @property
    def _title(self) -> str:
        source = "held-out " if self.n_trained else ""
        return f"{self.method} on {self.n_examples:,} {source}inputs, {describe_k(self.k)}"

    def _lines(self) -> tuple[list[str], list[str]]:
        """Return the short lines below the table, and the notes that may need wrapping."""
        lines = [f"Model outputs: {self.output}."]
        lines += self._checks()
        cost = f"{self.queries:,} model queries in {self.seconds:.1f} s."
        trained = f"Trained on {self.n_trained:,} of {self.n_inputs:,} inputs: "
        lines.append(trained + cost if self.n_trained else cost)
        if self.precision != "model":
            lines.append(f"Training queries used {self.precision}; this report did not.")
        if self.n_trained and not self.warnings and math.isfinite(count := self.break_even()):
            lines.append(
                f"Against Lime with {_LIME_QUERIES} samples, the fit pays off after {count:,} "
                "explanations."
            )
        notes = [f"Truncated to fit the model: {self.n_truncated:,} inputs."] * bool(
            self.n_truncated
        )
        if self.rare_classes:
            lengths = accumulate(len(name) + 2 for name in self.rare_classes)
            n_shown = max(sum(length <= _LONGEST_LIST for length in lengths), 1)
            shown, n_more = "; ".join(self.rare_classes[:n_shown]), len(self.rare_classes) - n_shown
            more = f", and {n_more} more in rare_classes" * bool(n_more)
            notes.insert(0, f"Too few examples for reliable figures: {shown}{more}.")
        return lines, notes

    def _checks(self) -> Iterator[str]:
        if self.agreement is not None:
            yield f"Its own predictions agree with the {self.agrees_with}: {self.agreement:.1%}."
        if self.correlation is not None:
            rival = self.runner_up_correlation
            second = "" if rival is None else f", and for the runner-up {rival:z.2f}"
            yield f"Correlation of the scores with real removals: {self.correlation:z.2f}{second}."
        if self.word_list is not None:
            yield f"A fixed word list for each class has comprehensiveness {self.word_list:.2f}."
        if self.mask_accuracy is not None:
            yield (
                f"The top features' positions alone predict the class: {self.mask_accuracy:.0%} "
                f"(most common class: {self.majority:.0%})."
            )

    def _cells(self) -> list[list[str]]:
        rows: list[tuple[str, Quality]] = [("all", self)]
        if len(self.per_class) > 1:
            common = sorted(self.per_class.items(), key=lambda item: -item[1].n_examples)
            rows += common[:_MOST_CLASSES_SHOWN]
        columns = {
            "post_hoc_accuracy": "post-hoc accuracy",
            "sufficiency": "sufficiency",
            "comprehensiveness": "comprehensiveness",
        }
        if self.post_hoc_accuracy is None:
            del columns["post_hoc_accuracy"]
        directions = ["lower" if name == "sufficiency" else "higher" for name in columns]
        return [
            ["", "", *columns.values()],
            ["", "inputs", *(f"{direction} (random)" for direction in directions)],
            *(
                [label, f"{quality.n_examples:,}", *(_with_random(quality, x) for x in columns)]
                for label, quality in rows
            ),
        ]


def _with_random(quality: Quality, name: str) -> str:
    return f"{getattr(quality, name):z.2f} ({getattr(quality.random, name):z.2f})"
