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
_GRANULARITIES = ("token", "word", "sentence", "paragraph", "document")
# These end a sentence in scripts that have no spaces.
_STOPS = tuple("\u3002\uff01\uff1f")
_LONGEST_NAME, _LONGEST_LIST = 30, 80


@dataclass(frozen=True, kw_only=True)
class Check:
    """What an explanation claimed about its top features, and what the model did without them.

    The four outputs are the target's probability or, for a model without probabilities, its value.

    Attributes:
        features: The indices of the top features.
        before: The model's output for the whole input.
        expected: What the explainer expected without those features. It is ``None`` for a method
            that only selects features.
        measured: The model's output without those features.
        kept: The model's output with those features alone.
        passed: Whether the model's answers bear the claim out.
        expects_change: Whether the explainer expected their removal to change the prediction. If
            not, it claimed that no few features do. It is ``None`` without such a claim.
    """

    features: tuple[int, ...]
    before: float
    expected: float | None
    measured: float
    kept: float
    passed: bool
    expects_change: bool | None = None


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
    scale = "Shading is relative to each text's largest score."
    sentences = [question(explanation), colours, scale]
    if explanation.interactions is not None:
        sentences.append("Neighbours that interact share a box and a score.")
    if explanation.check is not None:
        sentences.append(f"The checked {nouns} are underlined.")
    if explanation.check is not None or explanation.confidence is not None:
        sentences.append(about_checks(explanation))
    return " ".join(sentences)


def about_checks(explanation: "Explanation") -> str:
    """Return the sentences that say what a check tests."""
    top = f"top {_noun(explanation)}s"
    claim = f"the fewest {top} whose removal should change the prediction, or says that no few do"
    if explanation.score_kind != "additive":
        claim = f"its {top}, which should matter more than all the others"
    elif explanation.value is not None:
        claim = f"the {top} that hold most of its scores, and the output to expect without them"
    return f"In a check, an explanation names {claim}. The model is then run to confirm that."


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
        chance, nouns = _percent(explanation.confidence), f"{_noun(explanation)}s"
        yield f"Estimated chance that the model confirms the effect of the top {nouns}: {chance}."


def _check_line(explanation: "Explanation", check: Check) -> str:
    verdict, count = f"Check {'passed' if check.passed else 'failed'}.", len(check.features)
    noun, is_value = _noun(explanation), explanation.value is not None
    if not count:
        return f"{verdict} No {noun} counts for this {'output' if is_value else 'class'}."
    output, shown = ("the output", "{:z.4g}".format) if is_value else (explanation.label, _percent)
    output = f"class {output}" if output.isdecimal() else output
    output += "" if explanation.against is None else f" against {explanation.against}"
    before, after = shown(check.before), shown(check.measured)
    change = f"{'falls' if check.measured < check.before else 'rises'} from {before} to {after}"
    change = f"stays at {before}" if before == after else change
    sentences = [verdict, f"Without {_these(explanation, check.features)}, {output} {change}."]
    if check.expects_change is False:
        is_predicted = explanation.predicted_label == explanation.label
        aim = "change the prediction" if is_predicted or check.before > 0.5 else "halve its chance"
        sentences.insert(1, f"Removing a few {noun}s was not expected to {aim}.")
    is_plain = check.passed and check.expects_change and check.measured < 0.5
    if check.expected is not None and not is_plain and shown(check.expected) != after:
        sentences.append(f"The explainer expected {shown(check.expected)}.")
    if check.expects_change is False and not check.passed and check.measured < check.before / 2:
        sentences.append(f"So it underrated {'that ' + noun if count == 1 else 'them'}.")
    elif not check.expects_change:
        sentences.append(f"With {'it' if count == 1 else 'them'} alone it is {shown(check.kept)}.")
    return " ".join(sentences)


def _these(explanation: "Explanation", indices: Sequence[int]) -> str:
    """Return a phrase for the top features, which names them if their names are short."""
    noun, count = _noun(explanation), len(indices)
    *first, last = _names(explanation, indices)
    names = f"{', '.join(first)} and {last}" if first else last
    if len(names) <= _LONGEST_LIST and not explanation.heat_map:
        return names
    return f"the top {noun}" if count == 1 else f"the top {count:,} {noun}s"


def _names(explanation: "Explanation", indices: Sequence[int]) -> Iterator[str]:
    for index in indices:
        name = " ".join(explanation.features[index].split())
        name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        is_plain = name.isalpha() and name.lower() != "and"
        yield name if is_plain else f'"{name}"'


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
