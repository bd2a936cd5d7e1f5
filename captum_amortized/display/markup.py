"""Shaded text, bars, heat maps and overlays as HTML that needs no script and no other file."""

import base64
import io
import re
from collections.abc import Sequence

import jinja2
import numpy as np
from markupsafe import Markup
from PIL import Image

from captum_amortized.display.layout import AGAINST_TARGET, FOR_TARGET, Piece

# Shading is translucent and the text keeps the page's colour, so any theme stays readable.
_STRONGEST_OPACITY = 0.65

#: The CSS of each of a piece's marks.
MARKS = {
    "joined": "outline:1px solid rgba(128,128,128,0.8)",
    "checked": "text-decoration:underline;text-underline-offset:0.2em",
    "focus": "font-weight:bold",
    "label": "font-size:0.8em;opacity:0.7",
    "faint": "opacity:0.6",
    "citation": "font-size:0.75em;font-weight:bold;white-space:nowrap;color:white;padding:0 3px;"
    "background:rgb(60,90,160);border-radius:8px;text-decoration:none",
    "verdict": "font-size:0.8em;font-weight:bold;white-space:nowrap;color:rgb(220,60,70)",
    "conflict": "font-weight:bold;text-decoration:underline wavy rgb(220,60,70)",
}

_BAR_WIDTH = 240
_WIDEST_MAP, _CELL = 640, 16
_STRONGEST_OVERLAY = 0.8
_IMAGE_DATA = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+")


def shade(colour: tuple[int, int, int], strength: float) -> str:
    """Return the CSS colour of a feature's background."""
    red, green, blue = colour
    return f"rgba({red},{green},{blue},{strength * _STRONGEST_OPACITY:.2f})"


#: The templates. Every value that they are given is escaped.
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
TEMPLATES.globals.update(shade=shade, marks=MARKS)


def fragment(name: str, *arguments: object) -> Markup:
    """Return the HTML that a macro of ``parts.html`` makes."""
    return Markup(getattr(TEMPLATES.get_template("parts.html").module, name)(*arguments))


def bars_html(pieces: Sequence[Piece]) -> str:
    """Return a bar for each feature, pointing right for a positive score and left otherwise."""
    signed = [-x.strength if (x.score or 0) < 0 else x.strength for x in pieces]
    low, high = min([0, *signed]), max([0, *signed])
    unit = _BAR_WIDTH / (high - low or 1)
    ends = [sorted((-low * unit, (x - low) * unit)) for x in signed]
    return fragment("bars", [(x, *y) for x, y in zip(pieces, ends, strict=True)], _BAR_WIDTH)


def heat_map_html(heat_map: Sequence[Sequence[float]], picture: str | None) -> str:
    """Return the picture beside a grey copy shaded by the scores, or else a plain heat map."""
    scores = np.array(heat_map, dtype=float)
    largest = float(np.abs(scores).max())
    if picture is not None and _IMAGE_DATA.fullmatch(picture):
        return fragment("overlay", _shading(scores, _STRONGEST_OVERLAY), largest, picture)
    size = min(_CELL * scores.shape[1], _WIDEST_MAP), min(_CELL * len(scores), _WIDEST_MAP / 2)
    return fragment("heat_map", _shading(scores, 1), largest, *size)


def _shading(scores: np.ndarray, strongest: float) -> str:
    """Return the data URL of a translucent PNG with one pixel for each score."""
    colours = np.where(scores[..., None] < 0, AGAINST_TARGET, FOR_TARGET)
    opacities = 255 * strongest * np.abs(scores) / (np.abs(scores).max() or 1)
    pixels = np.dstack([colours, opacities]).round().astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
