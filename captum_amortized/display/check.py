"""The model's own check of an explanation, and the sentences that displays put around scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from captum_amortized.display.answers import support_findings
from captum_amortized.display.layout import MAX_LISTED_FEATURES
from captum_amortized.text.encoding import text_parts

if TYPE_CHECKING:
    from captum_amortized.display.explanation import Explanation

_READOUTS = {
    "ablation": "the estimated effect of removing it alone",
    "shapley": "its estimated Shapley value: its share of the change from an empty input",
}
_OWN_SCORES = {
    "additive": "its estimated overall effect, which may differ from that of removing it alone",
    "selection": "how strongly the method selects it, not its effect on the prediction",
}
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
_GRANULARITIES = ("token", "word", "sentence", "paragraph", "document")
# These end a sentence in scripts that have no spaces.
_STOPS = tuple("\u3002\uff01\uff1f")
_LONGEST_NAME, _LONGEST_LIST = 30, 80


@dataclass(frozen=True, kw_only=True)
class Check:
    """What the model did without an explanation's top features, and with them alone.

    The four outputs are the target's probability or, for a model without probabilities, its value.

    Attributes:
        features: The indices of the top features.
        before: The model's output for the whole input.
        expected: What the explainer expected without those features. It is ``None`` for a method
            that does not predict the model's outputs.
        measured: The model's output without those features.
        kept: The model's output with those features alone.
        passed: Whether the model's answers bear the explanation out.
    """

    features: tuple[int, ...]
    before: float
    expected: float | None
    measured: float
    kept: float
    passed: bool


def caption(explanation: "Explanation", *, with_heat_map: bool = False) -> str:
    """Return a line that names the explained class and gives the model's prediction.

    ``with_heat_map`` says that any heat map will be drawn, in which case no feature is left out.
    """
    label, notes = explanation.label, []
    if explanation.value is not None:
        label = f"{'output ' * label.isdecimal()}{label} = {explanation.value:.4g}"
    elif explanation.probability is not None:
        label += f" ({explanation.probability:.1%})"
        if explanation.predicted_label != explanation.label:
            notes.append(f"the model predicts {explanation.predicted_label}")
    if explanation.against is not None:
        label += f" against {explanation.against}"
    if explanation.focus is not None and explanation.text is not None:
        label = f'"{text_parts(explanation.text)[-1][slice(*explanation.focus)]}": {label}'
    if explanation.truncated:
        is_read = explanation.answer is not None
        cut = "ran out of positions in its answer" if is_read else "read only part of this text"
        notes.append(f"truncated: the model {cut}")
    is_listed = explanation.text is None and not (with_heat_map and explanation.heat_map)
    if is_listed and (count := len(explanation.features)) > MAX_LISTED_FEATURES:
        notes.append(f"the strongest {MAX_LISTED_FEATURES} of {count} features")
    return "; ".join([label, *notes])


def question(explanation: "Explanation") -> str:
    """Return a line that says which question the scores answer."""
    own = explanation.meaning or _OWN_SCORES.get(explanation.score_kind, "the method's own")
    meaning = _READOUTS.get(explanation.readout or "", own)
    unit = ""
    if explanation.score_kind == "additive" and explanation.probability is not None:
        unit = ", in log-odds,"
    return f"Each {_noun(explanation)}'s score{unit} is {meaning}."


def legend(explanation: "Explanation") -> str:
    """Return a paragraph that says how to read a page of explanations like this one."""
    nouns = f"{_noun(explanation)}s"
    if explanation.score_kind != "additive":
        colours = "The deeper the blue, the higher the score."
    elif explanation.answer is not None:
        colours = (
            f"Blue {nouns} make the answer likelier, and orange {nouns} less likely. A number in "
            f"the answer links to the {_noun(explanation)} that it cites, and that one links back."
        )
    elif explanation.value is not None:
        colours = f"Blue {nouns} raise the output, and orange {nouns} lower it."
    else:
        colours = f"Blue {nouns} are evidence for the class named above the text, orange against."
    scale = "Shading is relative to each text's largest score; point at it to see the score."
    sentences = [question(explanation), colours, scale]
    if explanation.interactions is not None:
        sentences.append("Neighbours that interact share a box and a score.")
    if explanation.check is not None:
        sentences.append(f"The checked {nouns} are underlined.")
    return " ".join(sentences)


def findings(explanation: "Explanation") -> Iterator[str]:
    """Yield a line each for the interactions, the check and the confidence, if there are any."""
    yield from support_findings(explanation)
    if explanation.interactions:
        pairs = (
            f"{' with '.join(_names(explanation, pair))} ({effect:+z.3g})"
            for pair, effect in explanation.interactions
        )
        yield f"Interactions: {', '.join(pairs)}."
    if explanation.check is not None:
        yield _check_line(explanation, explanation.check)
    elif explanation.confidence is not None:
        yield f"Estimated chance of passing a check: {_percent(explanation.confidence)}."


def _check_line(explanation: "Explanation", check: Check) -> str:
    verdict, count = f"Check {'passed' if check.passed else 'failed'}", len(check.features)
    if explanation.confidence is not None:
        verdict += f" (estimated chance of passing: {_percent(explanation.confidence)})"
    if not count:
        return f"{verdict}. There was nothing to remove."
    is_value = explanation.value is not None
    output, shown = ("output", "{:z.4g}".format) if is_value else ("prediction", _percent)
    output = output if explanation.against is None else "share of the two classes"
    before, after = shown(check.before), shown(check.measured)
    change = f"{'falls' if check.measured < check.before else 'rises'} from {before} to {after}"
    expected = "" if check.expected is None else f" The explainer expected {shown(check.expected)}."
    return (
        f"{verdict}. Without {_these(explanation, check.features)} the {output} "
        f"{f'stays at {before}' if before == after else change}.{expected} "
        f"With {'it' if count == 1 else 'them'} alone the {output} is {shown(check.kept)}."
    )


def _these(explanation: "Explanation", indices: Sequence[int]) -> str:
    """Return a phrase for the top features, which names them if their names are short."""
    noun, count = _noun(explanation), len(indices)
    number = _NUMBERS[count - 2] if 2 <= count < len(_NUMBERS) + 2 else f"{count:,}"
    names = ", ".join(_names(explanation, indices))
    if len(names) > _LONGEST_LIST or explanation.heat_map:
        return f"the top {noun}" if count == 1 else f"the top {number} {noun}s"
    return f"this {noun} ({names})" if count == 1 else f"these {number} {noun}s ({names})"


def _names(explanation: "Explanation", indices: Sequence[int]) -> Iterator[str]:
    for index in indices:
        name = " ".join(explanation.features[index].split())
        yield f'"{name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"}"'


def _noun(explanation: "Explanation") -> str:
    if explanation.text is None:
        return "feature"
    if explanation.granularity in _GRANULARITIES:
        return explanation.granularity
    return "passage" if any(map(is_passage, explanation.features)) else "word"


def is_passage(feature: str) -> bool:
    """Whether a feature has several words, or is a sentence in a script without spaces."""
    return len(feature.split()) > 1 or feature.endswith(_STOPS, 1)


def _percent(probability: float) -> str:
    """Return a whole percentage, with a decimal place near 0% and 100%."""
    if not 0.001 <= probability <= 0.999:
        return "under 0.1%" if probability < 0.5 else "over 99.9%"
    return f"{probability:.0%}" if 0.01 <= probability <= 0.99 else f"{probability:.1%}"
