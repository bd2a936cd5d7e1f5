"""From an entry of ``compare`` to its contestant."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from captum import attr
from torch import Tensor

from captum_amortized.base import AmortizedAttribution
from captum_amortized.diagnostics.case import Case
from captum_amortized.diagnostics.contestants.controls import NAMED
from captum_amortized.diagnostics.contestants.explainers import Amortized, Given, PerInput
from captum_amortized.diagnostics.contestants.interface import Contestant, Terms
from captum_amortized.errors import check_choice
from captum_amortized.training.teachers import check_teacher


def contestant(entry: Any, case: Case, terms: Terms) -> Contestant:
    """Sort an entry of ``compare``'s ``explainers`` by its kind."""
    options: Mapping[str, Any] = {}
    if isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Mapping):
        entry, options = entry
    if isinstance(entry, str):
        check_choice("An explainer's name", entry, NAMED)
        return NAMED[entry](entry, options, case, terms)
    if isinstance(entry, Tensor | tuple | list):
        return Given(entry, options, case, terms)
    check_teacher("An explainer", entry, options)
    model = case.oracle.model
    if isinstance(entry, type) and "layer" in inspect.signature(entry).parameters:
        if model.embedding is None:
            raise ValueError(
                f"Give a layer, as in partial({entry.__name__}, layer=model.embedding)."
            )
        entry = partial(entry, layer=model.embedding)
    made = entry if isinstance(entry, attr.Attribution) else entry(model.forward_func)
    if isinstance(made, AmortizedAttribution):
        is_open = made is not entry and made.output is None
        made = copy.copy(made)
        made.output = case.output if is_open else made.output
        return Amortized(made, options, case, terms)
    if not isinstance(made, attr.Attribution):
        raise TypeError(f"An explainer's function made a {type(made).__name__}, no attribution.")
    return PerInput((entry, made), options, case, terms)
