"""One input's explanation."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

import torch
from captum.attr import visualization

from captum_amortized.core.features import check_k, count_for
from captum_amortized.display import answers, layout
from captum_amortized.display.answers import prompt_lines
from captum_amortized.display.check import Check, caption, findings, question
from captum_amortized.display.citations import Citation, citations
from captum_amortized.display.layout import shaded_text
from captum_amortized.display.markup import bars_html, fragment, heat_map_html
from captum_amortized.files.packing import digest
from captum_amortized.files.prompts import Document, Origin
from captum_amortized.text.encoding import Text
from captum_amortized.text.spans import Span

_OPTIONAL = (
    *("values", "heat_map", "picture", "focus", "is_score"),
    *("readout", "interactions", "confidence", "check", "against", "novelty"),
    *("question", "answer", "answer_offsets", "is_generated", "origins", "confirmed"),
    *("token_scores", "token_log_probabilities", "token_gains"),
)

#: The fields that only displays use.
DISPLAY_ONLY = ("meaning", "granularity", "classes")


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """A score for each feature of one input, with the model's prediction.

    A notebook displays it as shaded words, an overlay, a heat map or bars. The fields that describe
    the prediction are ``None`` if the explainer did not need to call the model.

    Attributes:
        features: The features, as parts of the text or as names.
        scores: Each feature's score. Higher means more important.
        score_kind: ``"additive"`` for signed effects, or ``"selection"`` for weights from 0 to 1.
            Effects are in log-odds or, for an output without probabilities, in its own units.
        target: The index of the model's output that is explained. A model with a single output
            always has 0 here, and ``label`` says which of its two classes is meant.
        label: The name of the class that is explained.
        probability: The model's probability for that class.
        predicted_label: The name of the class that the model predicts.
        probabilities: A probability for each of the model's outputs.
        value: The explained output, if it is a plain number. The probabilities are then ``None``.
        text: The text or pair of texts, if the input was one.
        offsets: Each feature's ``(start, end)`` characters in the text.
        segments: For each feature, which text of a pair (0 or 1) its offsets index.
        truncated: Whether the text was cut to fit the model. The part cut off has no features.
        values: For a row of a table, each feature's cell, as text.
        heat_map: For an image, the scores as rows of a grid over it. For a series, a row for each
            channel, with a score for each step. Large maps are shrunk by averaging.
        picture: The image that the model saw, as a data URL.
        focus: The ``(start, end)`` characters of the entity or answer whose prediction is
            explained, in the text or in the second of a pair. Its words are no features.
        is_score: ``True`` if ``value`` is a score, such as a relevance, and no regression output.
        readout: ``"ablation"`` or ``"shapley"``, or ``None`` for the method's own score.
        interactions: The strongest pairs of features as ``((i, j), effect)``, if they were asked
            for. The effect is how much more one of the two adds with the other than without it.
        confidence: The estimated probability that this explanation passes its check.
        check: With ``verify=True``, what it claims of its top features, and the model's answer.
        against: The class that the target is contrasted with, if any. Scores are then in log-odds
            of the one against the other, and a check gives the target's share of the two.
        novelty: The share of the fit's held-out inputs that lie nearer to its training inputs than
            this one does. It is 1 for a few percent of usual inputs, and for most of another
            domain. It is ``None`` unless a fitted explainer reads a classifier's hidden states.
        question: For a language model, the question about the context, which is ``text``.
        answer: The answer whose log-probability is ``value``.
        answer_offsets: The ``(start, end)`` characters of each of its tokens.
        is_generated: ``True`` if the model wrote the answer here, because the input had none.
        origins: For a language model, where each feature stands: its ``message``, ``role`` and
            ``document``, and its ``start`` and ``end`` there.
        confirmed: With ``verify=True``, for each claim the sources that real queries confirmed.
        token_scores: For each token, a score for each feature. They add up to ``scores``.
        token_log_probabilities: Each token's log-probability.
        token_gains: That log-probability, minus the one that the model gives it with no context.
        meaning: What the method's own score is, to complete "Each feature's score is".
        granularity: What a text's features are, such as ``"word"`` or ``"sentence"``.
        classes: The names of all the model's classes. :meth:`to_dict` leaves out these last three.
    """

    features: tuple[str, ...]
    scores: tuple[float, ...]
    score_kind: str = "additive"
    target: int = 0
    label: str = "0"
    probability: float | None = None
    predicted_label: str | None = None
    probabilities: tuple[float, ...] | None = None
    value: float | None = None
    text: Text | None = None
    offsets: tuple[Span, ...] | None = None
    segments: tuple[int, ...] | None = None
    truncated: bool = False
    values: tuple[str, ...] | None = None
    heat_map: tuple[tuple[float, ...], ...] | None = field(default=None, repr=False)
    picture: str | None = field(default=None, repr=False)
    focus: Span | None = None
    is_score: bool | None = None
    readout: str | None = None
    interactions: list[tuple[tuple[int, int], float]] | None = field(default=None, hash=False)
    confidence: float | None = None
    check: Check | None = None
    against: str | None = None
    novelty: float | None = None
    question: str | None = None
    answer: str | None = None
    answer_offsets: tuple[Span, ...] | None = field(default=None, repr=False)
    is_generated: bool | None = None
    origins: tuple[Origin, ...] | None = field(default=None, repr=False)
    confirmed: tuple[tuple[int, ...], ...] | None = field(default=None, repr=False)
    token_scores: tuple[tuple[float, ...], ...] | None = field(default=None, repr=False)
    token_log_probabilities: tuple[float, ...] | None = field(default=None, repr=False)
    token_gains: tuple[float, ...] | None = field(default=None, repr=False)
    meaning: str | None = field(default=None, repr=False, compare=False)
    granularity: str | None = field(default=None, repr=False, compare=False)
    classes: tuple[str, ...] | None = field(default=None, repr=False, compare=False)

    def top(self, k: int | float = 5) -> list[tuple[str, float]]:
        """Return the top ``k`` features (a count or a share) by signed score, highest first."""
        count = count_for(
            check_k(k, allow_zero=True), torch.ones(len(self.scores), dtype=torch.bool)
        )
        ranked = sorted(zip(self.features, self.scores, strict=True), key=lambda pair: -pair[1])
        return ranked[: int(count)]

    def for_answer(self, start: int, end: int) -> "Explanation":
        """Return the explanation of ``answer[start:end]``, widened to whole tokens."""
        return answers.for_answer(self, start, end)

    def citations(self) -> list[Citation]:
        """Return each claim of the answer, with its sources and whether they support it."""
        return citations(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values. Those from ``values`` on are omitted if unset.

        Each document stands once in ``"documents"``, and an origin gives its index there.
        """
        kept = ((k, x) for k, x in vars(self).items() if x is not None or k not in _OPTIONAL)
        values = {name: _nested(value, list) for name, value in kept if name not in DISPLAY_ONLY}
        if self.interactions is not None:
            values["interactions"] = [
                {"features": x, "effect": y} for x, y in values["interactions"]
            ]
        if self.origins is not None:
            known = dict.fromkeys(x.document for x in self.origins if x.document is not None)
            places = {document: i for i, document in enumerate(known)}
            values["origins"] = [
                vars(x) | {"document": x.document and places[x.document]} for x in self.origins
            ]
            values["documents"] = [dict(vars(document)) for document in known]
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Explanation":
        """Rebuild an explanation from the result of :meth:`to_dict`."""
        fields = _nested(dict(values), tuple)
        if fields.get("interactions") is not None:
            pairs = fields["interactions"]
            fields["interactions"] = [
                (x["features"], x["effect"]) if isinstance(x, dict) else x for x in pairs
            ]
        if fields.get("check") is not None:
            fields["check"] = Check(**fields["check"])
        documents = {i: Document(**x) for i, x in enumerate(fields.pop("documents", ()))}
        if fields.get("origins") is not None:
            placed = (x | {"document": documents.get(x["document"])} for x in fields["origins"])
            fields["origins"] = tuple(Origin(**x) for x in placed)
        return cls(**fields)

    def to_html(self) -> str:
        """Return a self-contained HTML fragment for a light or dark page, with all text escaped."""
        if self.heat_map:
            body = heat_map_html(self.heat_map, self.picture)
        elif self.text is None:
            body = bars_html(_listed_features(self))
        else:
            body = fragment("shaded_lines", lines(self), f"x{digest(self.text, self.answer)[:8]}")
        title = caption(self, with_heat_map=True)
        return str(fragment("captioned", title, body, findings(self), question(self)))

    def to_captum(self, true_label: object = "") -> visualization.VisualizationDataRecord:
        """Return a record for Captum's ``visualize_text``, with scaled scores and escaped text."""
        confidence = self.value
        if (known := self.probabilities) is not None:
            confidence = max(known) if len(known) > 1 else max(known[0], 1 - known[0])
        # Captum annotates the classes as integers, and formats whatever it is given.
        classes: list[Any] = [
            escape(str(x)) for x in (self.predicted_label or "", true_label, self.label)
        ]
        return visualization.VisualizationDataRecord(
            word_attributions=torch.tensor(self.scores)
            / (max(map(abs, self.scores), default=0) or 1),
            pred_prob=float("nan") if confidence is None else confidence,
            pred_class=classes[0],
            true_class=classes[1],
            attr_class=classes[2],
            attr_score=sum(self.scores),
            raw_input_ids=[escape(feature) for feature in self.features],
            convergence_score=0.0,
        )

    def _repr_html_(self) -> str:
        return self.to_html()


def lines(explanation: Explanation) -> list[list[layout.Piece]]:
    """Return a shaded line for each text. Other inputs get one line that lists their features."""
    if explanation.text is None:
        return [layout.listing_line(_listed_features(explanation))]
    has_parts = any(x.role or x.document for x in explanation.origins or ())
    if explanation.answer is not None or has_parts:
        return prompt_lines(explanation)
    asked = [layout.Piece("Question: ", marks=("label",)), layout.Piece(explanation.question or "")]
    return [asked] * bool(explanation.question) + shaded_text(explanation, explanation.text)


def _listed_features(explanation: Explanation) -> list[layout.Piece]:
    """Return the strongest features. A table's are shown with their cells, as in ``age = 31``."""
    names, values = explanation.features, explanation.values
    if values is not None:
        names = tuple(f"{name} = {value}" for name, value in zip(names, values, strict=True))
    return layout.strongest(layout.scored_pieces(names, explanation.scores))


def _nested(value: Any, container: type) -> Any:
    """Return a copy in which a check is a dict, and every sequence is a ``container``."""
    if isinstance(value, Check):
        value = vars(value)
    if isinstance(value, dict):
        return {name: _nested(item, container) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return container(_nested(item, container) for item in value)
    return value
