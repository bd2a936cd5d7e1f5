"""The encoding of a text file."""

import codecs
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

# UTF-32's mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WESTERN, _CENTRAL = "cp1252", "cp1250"
_WESTERN_ALPHABETS = (
    *("àâçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúüºª", "àáâãçéêíóôõúºª", "àèéìòù", "àçéèíïóòúü"),
    *("åæøéô", "åäöé", "áæðéíóöúýþ"),
)
_SHARE_OF_STRAYS = 0.005
_WINDOWS = (*(f"cp{n}" for n in (1252, 1250, 1251, *range(1253, 1259), 932, 949, 950)), "gb18030")
_BLOCK = 2**16
_MOST_EVIDENCE = 2**14


def detect_encoding(path: Path, advice: str, name: object = None) -> str:
    """Unicode by its mark or its form, or else the Windows code page that plainly fits best.

    Args:
        path: The file.
        advice: How the user can settle it, if it is in doubt.
        name: What to call the file, if not by its path.
    """
    with path.open("rb") as file:
        head = file.read(_BLOCK)
    if marked := [encoding for mark, encoding in _MARKS.items() if head.startswith(mark)]:
        return marked[0]
    # In UTF-16, every other byte of most alphabets is below 8.
    is_wide = sum(map(head.count, range(8))) > len(head) / 8
    if not is_wide and _is_utf8(path):
        return "utf-8"
    if is_wide or 0 in head:
        fitting = _best_fits(head, ("utf_16_le", "utf_16_be"))
    else:
        fitting = _best_fits(_evidence(path, advice, name or path), _WINDOWS)
    if len(fitting) == 1:
        return fitting[0]
    options = f"It could be {' or '.join(fitting[:4])}." if fitting else "It may be no text at all."
    raise ValueError(
        f"{name or path} is not UTF-8, and its encoding is unclear. {options} {advice}"
    )


def _is_utf8(path: Path) -> bool:
    try:
        for _ in codecs.iterdecode(_blocks(path), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(partial(file.read, _BLOCK), b"")


def _evidence(path: Path, advice: str, name: object) -> bytes:
    """The lines that tell code pages apart, wherever in the file they are."""
    lines, size = [], 0
    with path.open("rb") as file:
        for line in iter(partial(file.readline, _BLOCK), b""):
            if not line.isascii():
                lines.append(line)
                if (size := size + len(line)) > _MOST_EVIDENCE:
                    break
    n_utf8 = sum("\ufffd" not in line.decode(errors="replace") for line in lines)
    if n_utf8 >= len(lines) / 2:
        raise ValueError(f"{name} is partly UTF-8 and partly something else. {advice}")
    return b"".join(lines)


def _best_fits(data: bytes, encodings: tuple[str, ...]) -> list[str]:
    """Western Europe's code page wins a tie, unless no language would be spelled like that."""
    from charset_normalizer import from_bytes

    matches = list(from_bytes(data, cp_isolation=list(encodings), enable_fallback=False))
    best = [x for x in matches if not matches[0] < x]
    if not any(_WESTERN in x.could_be_from_charset for x in best):
        return [x.encoding for x in best]
    if _looks_western(data.decode(_WESTERN)):
        return [_WESTERN]
    return list(dict.fromkeys([*(x.encoding for x in best), _WESTERN, _CENTRAL]))


def _looks_western(text: str) -> bool:
    """Whether its accents are those of one language, but for a few foreign names."""
    letters = Counter(filter(str.isalpha, text.lower()))
    strays = (
        sum(n for letter, n in letters.items() if not letter.isascii() and letter not in alphabet)
        for alphabet in _WESTERN_ALPHABETS
    )
    return min(strays) <= _SHARE_OF_STRAYS * letters.total()
