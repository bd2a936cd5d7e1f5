"""Measure whether citations notice a changed fact, and find a planted one in a chat."""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import language
from benchmarks.caching import Cache, digest, model_key
from benchmarks.passages import split_rows
from benchmarks.results import BOTH_SPLITS, Benchmark, Run, read_rows
from benchmarks.tables import table
from captum_amortized import Document, Explanation, Prompt, __version__, explain
from captum_amortized.text.spans import sentence_spans

_N_ANSWERS, _LONGEST_PARAGRAPH, _LONGEST_SENTENCE = 25, 900, 200
_BE = "(is|was|are|were)"
# Questions that become a statement, in the asker's words and not the paragraph's.
_STATEMENTS = {
    rf"(?:Who|What) {_BE} the (.+)": r"The \2 \1 {}",
    r"(?:Who|What) ((?:\w+ed|won|wrote|led|made|took|had|gave|sang|became) .+)": r"{} \1",
    r"How many (\w+(?: \w+)? (?:are|were|\w+ed) (?!there).+)": r"{} \1",
    r"How many (\w+(?: \w+)?) (?:did|does|do) (.+) have(.*)": r"For \2\3, the number of \1 is {}",
    rf"(?:When|(?:In )?[Ww]hat year) {_BE} (.+) (\w+ed|born|built|held)": r"\2 \1 \3 in {}",
    r"(?:When|(?:In )?[Ww]hat year) did (.+)": r"{} saw \1",
}
_NAME = re.compile(r"[A-Z][a-z]+(?: [A-Z][a-z]+)+")


def copied(row: Any) -> str | None:
    """Return the paragraph's sentence that holds the answer."""
    spans = (x for x in sentence_spans(row.context) if x[0] <= row.answer_start < x[1])
    sentence = row.context[slice(*next(spans, (0, 0)))]
    return sentence if row.answer in sentence and len(sentence) <= _LONGEST_SENTENCE else None


def reworded(row: Any) -> str | None:
    """Return the question as a statement that holds the answer."""
    for pattern, form in _STATEMENTS.items():
        if found := re.fullmatch(pattern, row.question.strip(" ?")):
            statement = found.expand(form).replace("{}", row.answer.rstrip("."))
            return f"{statement[0].upper()}{statement[1:]}."
    return None


def other_number(true: str, row: Any, rng: random.Random, _names: list[str]) -> str | None:
    """Change the last digit of the answer's first number."""
    if not (found := re.search(r"\d(?!\d)", row.answer)):
        return None
    digit = rng.choice([x for x in "123456789" if x != found[0]])
    return true.replace(row.answer, row.answer[: found.start()] + digit + row.answer[found.end() :])


def other_name(true: str, row: Any, rng: random.Random, names: list[str]) -> str | None:
    """Replace the name in the answer by one that answers a question about another paragraph."""
    found, others = _NAME.search(row.answer), [x for x in names if x not in row.context]
    return found and true.replace(found[0], rng.choice(others))


def negated(true: str, _row: Any, _rng: random.Random, _names: list[str]) -> str | None:
    """Put "not" after the first form of "to be", in a sentence that has no negation."""
    has_negation = re.search(r"\b(not?|never)\b", true)
    return None if has_negation else re.sub(rf"\b{_BE}\b", r"\1 not", true, count=1)


FORMS = {"Copied": copied, "Reworded": reworded}
CHANGES = {"number": other_number, "name": other_name, "negation": negated}


def pairs(form: Callable, change: Callable, split: str) -> Iterator[tuple[Prompt, Prompt]]:
    """Yield prompts with a true answer and with a changed one. Tuning takes all other articles."""
    splits = ["test"] if split == "test" else ["train", "validation"]
    rows, rng = [x for name in splits for x in split_rows("xquad", name)], random.Random(0)
    names = sorted({x.answer for x in rows if _NAME.fullmatch(x.answer)})
    rng.shuffle(rows)
    seen = set()
    for row in rows:
        if len(row.context) <= _LONGEST_PARAGRAPH and (true := form(row)) and true not in seen:
            seen.add(true)
            if (changed := change(true, row, rng, names)) and changed != true:
                yield tuple(Prompt(row.context, row.question.strip(), x) for x in (true, changed))


def explained(prompts: list[Prompt]) -> list[Explanation]:
    """Return explanations from the gradient alone. They are cached, and their verdicts are not."""
    model = language.load(language.SMOLLM)
    cached = Cache("citations", model_key(model.model), __version__)

    def compute(rows: list[int]) -> list[dict]:
        found = explain(model, [prompts[i] for i in rows], queries=0, show_progress=False)
        return [x.to_dict() for x in found]

    return list(
        map(Explanation.from_dict, cached.recall([digest(repr(x)) for x in prompts], compute))
    )


def measure_changes(run: Run) -> dict[str, list[str]]:
    """Return the worst verdict on each true answer, and on each changed one."""
    form, change = run.row.split(", ")
    chosen = list(pairs(FORMS[form], CHANGES[change], run.split))[:_N_ANSWERS]

    def worst(explanation: Explanation) -> str:
        verdicts = {x.verdict for x in explanation.citations()}
        return next((x for x in ("conflict", "no source") if x in verdicts), "supported")

    sides = zip(("true", "changed"), zip(*chosen, strict=True), strict=True)
    return {name: list(map(worst, explained(list(prompts)))) for name, prompts in sides}


PLACES = ("System message", "Earlier turn", "Tool result", "One of eight documents")
_N_CHATS, _N_DOCUMENTS, _LONGEST_FILLER = 10, 8, 110
# Model-written: a fact, and the question that it answers.
_FACTS = (
    (
        "The code for the {} is {}.",
        "What is the code for the {}?",
        ("4821", "7305", "9614", "2578"),
    ),
    ("The {} is looked after by {}.", "Who looks after the {}?", ("Mia", "Tom", "Ada", "Raj")),
    (
        "The {} is closed on {}.",
        "When is the {} shut?",
        ("Mondays", "Fridays", "Sundays", "Tuesdays"),
    ),
)
_THINGS = ("library", "garage", "workshop", "pool", "archive", "kitchen")


def planted_chat(place: str, rng: random.Random, fillers: list[str]) -> tuple[dict, str]:
    """Return a chat, and the fact that answers it. Each other place has one about another thing."""
    sentence, question, values = rng.choice(_FACTS)
    things, values = rng.sample(_THINGS, len(PLACES)), rng.sample(values, len(PLACES))
    facts, asked = list(map(sentence.format, things, values)), PLACES.index(place)
    others = iter(rng.sample(fillers, 2 * _N_DOCUMENTS))
    system, earlier, result, document = (" ".join(rng.sample([x, next(others)], 2)) for x in facts)
    texts = rng.sample([document, *(next(others) for _ in range(_N_DOCUMENTS - 1))], _N_DOCUMENTS)
    call = {"type": "function", "function": {"name": "search", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": earlier},
        {"role": "assistant", "content": "I will look that up.", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "user", "content": question.format(things[asked])},
        {"role": "assistant", "content": facts[asked]},
    ]
    documents = [Document(text, id=str(i)) for i, text in enumerate(texts)]
    return {"messages": messages, "documents": documents}, facts[asked]


def measure_planted(run: Run) -> dict[str, list[bool]]:
    """Return whether the planted fact has the top score, by the gradient alone and by default."""
    paragraphs = {x.context for x in split_rows("xquad", run.split)}
    sentences = sorted(x[slice(*span)] for x in paragraphs for span in sentence_spans(x))
    fillers, rng = [x for x in sentences if len(x) <= _LONGEST_FILLER], random.Random(run.row)
    chats, facts = zip(*(planted_chat(run.row, rng, fillers) for _ in range(_N_CHATS)), strict=True)
    model, row = language.load(language.SMOLLM), {}
    for name, queries in (("gradient", 0), ("default", None)):
        found = explain(model, list(chats), queries=queries, show_progress=False)
        row[name] = [x.top(1)[0][0] == fact for x, fact in zip(found, facts, strict=True)]
    return row


BENCHMARKS = {
    "citations/changes": Benchmark(
        [f"{x}, {y}" for x in FORMS for y in CHANGES], measure_changes, splits=BOTH_SPLITS
    ),
    "citations/planted": Benchmark(PLACES, measure_planted, splits=BOTH_SPLITS),
}


def _with_total(name: str) -> dict[str, dict[str, list]]:
    rows = read_rows(name)
    keys = next(iter(rows.values()))
    return rows | {"**All**": {key: [x for row in rows.values() for x in row[key]] for key in keys}}


def _changes_table() -> str:
    def share(key: str, *verdicts: str) -> Callable[[dict], str]:
        return lambda row: f"{np.isin(row[key], verdicts).mean():.0%}"

    columns = {
        "Pairs": lambda row: len(row["true"]),
        "Changed answers flagged ↑": share("changed", "conflict", "no source"),
        "Of all, as a conflict": share("changed", "conflict"),
        "True answers flagged ↓": share("true", "conflict", "no source"),
    }
    return table("Answer, and what is changed", _with_total("citations/changes"), columns)


def _planted_table() -> str:
    def count(key: str) -> Callable[[dict], str]:
        return lambda row: f"{sum(row[key])} of {len(row[key])}"

    columns = {"`explain`": count("default"), "`explain(queries=0)`": count("gradient")}
    return table("The fact leads when it is in", _with_total("citations/planted"), columns)


TABLES = {"changed-facts": _changes_table, "planted-facts": _planted_table}
