"""Finding columns by name, whatever their case and the spaces around them."""

from collections.abc import Sequence

_FIRST_CHOICE = "text"
_TEXT_NAMES = frozenset(
    name + ending
    for name in ("text", "review", "sentence", "comment", "content", "body", "message", "tweet")
    for ending in ("", "s", " text")
)


def normal(name: str) -> str:
    """The form in which names are compared."""
    return " ".join(name.replace("_", " ").replace("\ufeff", "").casefold().split())


def strength(name: str, asked: str | None) -> int:
    """How surely this is the text column: 2 for certain, 1 for likely, or 0."""
    if normal(name) == normal(asked or _FIRST_CHOICE):
        return 2
    return int(asked is None and normal(name) in _TEXT_NAMES)


def find_column(names: Sequence[str], asked: str, flag: str, place: str) -> int:
    """The place of the column that ``flag`` names."""
    exact = [i for i, name in enumerate(names) if name == asked]
    found = exact or [i for i, name in enumerate(names) if normal(name) == normal(asked)]
    if len(found) == 1:
        return found[0]
    count = "several columns" if found else "no column"
    raise ValueError(f"{flag}: {place} has {count} named {asked!r}. It has {_listed(names)}.")


def find_text_column(names: Sequence[str], asked: str | None, place: str) -> int:
    """The place of the column asked for, or of the only one that is named like a text."""
    if asked is not None:
        return find_column(names, asked, "--text-column", place)
    strengths = [strength(name, None) for name in names]
    best = [i for i, x in enumerate(strengths) if x == max(strengths)]
    if len(best) == 1:
        return best[0]
    raise ValueError(
        f"It is unclear which column of {place} holds the texts: "
        f"{_listed([names[i] for i in best])}. Name it with --text-column."
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:30]) or "none"
