"""Explanations as HTML, and as coloured terminal text."""

from html import escape
from typing import TYPE_CHECKING

from captum_amortized.display.figures import bars_html, map_html
from captum_amortized.display.layout import Piece, caption, lines, strongest
from captum_amortized.display.tables import printable

if TYPE_CHECKING:
    from captum_amortized.display.explanation import Explanation

# Shading is translucent and the text keeps the page's colour, so any theme stays readable.
_STRONGEST_OPACITY = 0.65


def explanation_html(explanation: "Explanation") -> str:
    """A fragment with inline styles only. Its classes stop notebooks reading ``$`` as maths."""
    if explanation.heat_map:
        body = map_html(explanation.heat_map, explanation.picture)
    elif explanation.text is None:
        body = bars_html(strongest(explanation))
    else:
        body = "".join(
            f'<div dir="auto" style="white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.8">'
            f"{''.join(map(_piece_html, line))}</div>"
            for line in lines(explanation)
        )
    title = escape(caption(explanation, as_map=True))
    return (
        '<div class="captum-amortized tex2jax_ignore mathjax_ignore" style="margin:0.8em 0">'
        f'<div style="font-size:0.8em;opacity:0.75">{title}</div>'
        f"{body}</div>"
    )


def explanation_ansi(explanation: "Explanation", *, colour: bool = True) -> str:
    """Terminal text. Without ``colour``, the strongest features stand in brackets."""
    body = ("".join(_piece_ansi(piece, colour) for piece in line) for line in lines(explanation))
    return "\n".join([printable(caption(explanation)), *(f"  {line}" for line in body)])


def shade(colour: tuple[int, int, int], strength: float) -> str:
    """The CSS colour behind a feature."""
    red, green, blue = colour
    return f"rgba({red},{green},{blue},{strength * _STRONGEST_OPACITY:.2f})"


def _piece_html(piece: Piece) -> str:
    if piece.score is None:
        return escape(piece.text)
    colour = shade(piece.colour, piece.strength)
    return (
        f'<span title="{piece.score:.3g}" style="background:{colour};border-radius:3px;'
        f'padding:2px 1px">{escape(piece.text)}</span>'
    )


def _piece_ansi(piece: Piece, colour: bool) -> str:
    text = printable(piece.text)
    if not colour:
        return f"[{text}]" if piece.strength >= 0.5 and (piece.score or 0) > 0 else text
    if piece.strength < 0.15:
        return text
    red, green, blue = (round(255 + (x - 255) * piece.strength * 0.8) for x in piece.colour)
    return f"\x1b[38;2;0;0;0;48;2;{red};{green};{blue}m{text}\x1b[0m"
