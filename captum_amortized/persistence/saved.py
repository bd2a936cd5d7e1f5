"""Converting a fitted state to the saved settings and tensors, and back."""

import functools
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from os import PathLike
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, TypeVar, cast

from pydantic import ValidationError
from torch import Tensor, nn

from captum_amortized import __version__
from captum_amortized.core.model import Saved
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.core.precision import values_differ
from captum_amortized.core.reference import OtherPredictionError
from captum_amortized.core.runner import QueryRunner
from captum_amortized.errors import refuse_keywords, refuse_second_argument, warn
from captum_amortized.files.packing import from_json, to_json
from captum_amortized.models.registry import KINDS, load_model
from captum_amortized.networks.encoders import frozen_states
from captum_amortized.networks.input_spec import BackboneChoice, InputSpec
from captum_amortized.persistence.folder import SETTINGS_FILE, locate, read_folder, write_folder
from captum_amortized.persistence.migrate import migrate
from captum_amortized.report.confidence import Calibration
from captum_amortized.report.report import Report
from captum_amortized.state import Fingerprint, FittedState, SavedState
from captum_amortized.text.word_tokenizer import WordTokenizer

Function = TypeVar("Function", bound=Callable[..., Any])

_NOT_SETTINGS = ("self", "forward_func", "tokenizer", "backbone")

_METHODS_PACKAGE = "captum_amortized.methods"

# What a save may hold of the user's, by the start of its name.
_CONTENTS = {
    "schema/template": "The prompt's template",
    "schema/system": "The system message",
    "schema/labels": "The labels",
    "schema/hypothesis": "The template of the hypotheses",
    "schema/names": "The features' names",
    "schema/columns": "The names of the inputs' columns",
    "schema/table": "The table's columns, with their types and their common categories",
    "schema/background": "What fills removed cells: means and modes, or the `removal` rows",
    "schema/baselines": "The baselines",
    "schema/groups": "The feature mask",
    "statistics/ids": "The ids or hashes of the inputs' common words or categories",
    "statistics/moments": "The inputs' means, deviations and rough ranges",
    "statistics/edges": "Each column's common values and approximate quantiles",
    "calibration/moments": "The means and main directions of the inputs' hidden states",
    "lexicon/tokenizer": "The tokenizer that was given, or one of the texts' common words",
    "lexicon/vectors": "The word vectors that were given",
    "fingerprint/": "A few invented inputs, and the model's outputs for them",
    "arguments": "The `additional_forward_args` that all inputs shared",
}

T = TypeVar("T")


def keywords_of(explainer: object) -> dict[str, Any]:
    """Return an explainer's constructor keywords, each from the attribute of the same name."""
    names = list(keyword_names(type(explainer)))
    if lacking := [name for name in names if not hasattr(explainer, name)]:
        raise TypeError(
            f"{type(explainer).__name__} must keep its keyword {lacking[0]!r} in an attribute "
            "of that name, so that it can be saved."
        )
    return {name: getattr(explainer, name) for name in names}


def default_of(method: type, name: str) -> Any:
    """Return the default of a constructor keyword, which a base class may name."""
    named = (inspect.signature(base).parameters for base in method.__mro__[:-1])
    return next((x[name].default for x in named if name in x), None)


def keyword_names(method: type) -> Iterator[str]:
    """Yield the keywords of a method's constructor, including those it passes to its bases."""
    for cls in method.__mro__[:-1]:
        parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
        for parameter in parameters:
            is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.name not in _NOT_SETTINGS and not is_starred:
                yield parameter.name
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break


def refusing_wrapper_keywords(init: Function) -> Function:
    """Make an explainer's ``__init__`` say what to do instead of passing a misplaced argument.

    The signature, which ``keyword_names`` reads, stays the same.
    """
    parameters = inspect.signature(init).parameters
    passes_on = any(x.kind is x.VAR_KEYWORD for x in parameters.values())  # To its base class.
    kinds = [x.kind for x in parameters.values() if x.kind < x.KEYWORD_ONLY]
    takes_one = kinds[1:] == [inspect.Parameter.POSITIONAL_OR_KEYWORD]

    @functools.wraps(init)
    def checked(self: object, /, *arguments: Any, **keywords: Any) -> Any:
        method, unknown = type(self).__name__, sorted(keywords.keys() - parameters.keys())
        if takes_one:
            refuse_second_argument(method, arguments)
        for name in () if passes_on else unknown:
            if calls := _calls_that_take(name):
                raise TypeError(
                    f"{method} takes no {name!r}, which is a setting of the model's wrapper. "
                    f"Wrap the model first, as in {' or '.join(f'{method}({x})' for x in calls)}."
                    + " For the size of training batches, pass it to fit()."
                    * (name == "batch_size")
                )
            refuse_keywords(method, [name], init, keyword_names(type(self)))
        return init(self, *arguments, **keywords)

    return cast(Function, checked)


def _calls_that_take(name: str) -> list[str]:
    """Return calls of wrappers that take the keyword: the last two, which are the most general."""
    wrappers = (kind.wrapper for kind in KINDS if kind.wrapper is not None)
    return [
        f"{wrapper.__name__}(model, ..., {name}=...)"
        for wrapper in wrappers
        if name in list(inspect.signature(wrapper).parameters)[1:]
    ][:-3:-1]


class OtherModelError(ValueError):
    """A saved explainer was given a different model. The argument says how it differs."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} To adapt it, fit a new one with init_from=<that folder>. To load it "
            "regardless, pass check_model=False."
        )


def save(
    folder: Path,
    explainer: object,
    state: FittedState,
    unsaved: Sequence[str],
    lost: Sequence[str],
) -> None:
    """Write ``state``, with the class name and keywords of its explainer.

    The keywords in ``unsaved`` are left out. Any of them that the user gave is recorded as lost,
    together with those in ``lost``, which an earlier save dropped.
    """
    assert state.report is not None
    method, keywords = type(explainer), keywords_of(explainer)
    given = [name for name in unsaved if keywords.pop(name, None) is not default_of(method, name)]
    for name, value in keywords.items():
        try:
            json.dumps(value)
        except TypeError:
            raise TypeError(f"{name}={value!r:.60} cannot be saved: it is no JSON value.") from None
    model = state.model.save()
    # The format calls the model's rule "schema", the spec "blueprint", and the words "lexicon".
    parts = {
        "networks": state.networks.state_dict(),
        "schema": model.tensors,
        "statistics": state.spec.statistics,
        "calibration": state.calibration.save(),
    }
    fingerprint = None
    if (known := state.fingerprint) is not None:
        fingerprint = {
            "probes": known.probes.settings,
            "half_precision": known.half,
            "quantized": known.quantized,
            "matched": known.matched,
        }
        parts |= {"probes": known.probes.tensors, "fingerprint": {"logits": known.logits}}
        states = frozen_states(state.networks, state.model.encode_probes(known.probes))
        if states is not None:
            parts["fingerprint"]["backbone"] = states
    word_tokenizer = None
    if state.word_tokenizer is not None:
        word_tokenizer, parts["lexicon"] = state.word_tokenizer.save()
    settings = {
        "package_version": __version__,
        "method": type(explainer).__name__,
        "built_in": is_built_in(type(explainer)),
        "keywords": keywords,
        "lost_keywords": sorted({*lost, *given}),
        "schema": model.settings,
        "outputs": to_json(state.runner.outputs),
        "blueprint": to_json(replace(state.spec, statistics={})),
        "fingerprint": fingerprint,
        "lexicon": word_tokenizer,
        "report": state.report.to_dict(),
    }
    tensors = {f"{part}/{name}": x for part, named in parts.items() for name, x in named.items()}
    write_folder(folder, settings, tensors, _card(explainer, state) + _contents(settings, tensors))


def is_built_in(cls: type) -> bool:
    """Return whether ``cls`` is one of this package's own methods."""
    return cls.__module__.startswith(f"{_METHODS_PACKAGE}.")


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("captum_amortized.")


class SavedExplainer:
    """A saved folder's contents, before they are combined with a model."""

    def __init__(self, source: str | PathLike[str], revision: str | None = None) -> None:
        self.folder = locate(source, revision)
        self._settings, self._tensors = read_folder(self.folder)
        with self._reading():
            migrate(self._settings, self._tensors)
            self.method: str = self._settings["method"]
            self.built_in: bool = self._settings["built_in"]
            self._keywords = dict(self._settings["keywords"])
            self.lost_keywords = tuple(self._settings["lost_keywords"])
            word_tokenizer = self._settings["lexicon"]
            self.state = SavedState(
                from_json(
                    InputSpec,
                    self._settings["blueprint"] | {"statistics": self._part("statistics")},
                ),
                from_json(OutputSpace, self._settings["outputs"]),
                self._part("networks"),
                word_tokenizer and WordTokenizer.load(word_tokenizer, self._part("lexicon")),
                Saved(dict(self._settings["schema"]), self._part("schema")),
            )

    def find_class(self, asked: type[T]) -> type[T]:
        """Return ``asked``, or its built-in subclass that was saved.

        All built-in methods are imported first. No module that the save names is ever imported.
        """
        for module in iter_modules(import_module(_METHODS_PACKAGE).__path__):
            import_module(f"{_METHODS_PACKAGE}.{module.name}")
        candidates = [asked]
        for cls in candidates:
            if cls.__name__ == self.method and is_built_in(cls) == self.built_in:
                return cls
            candidates += filter(_is_ours, cls.__subclasses__())
        whose = "" if self.built_in else ", a class that is not part of this package"
        raise ValueError(
            f"{self.folder} holds a {self.method}{whose}. Load it with "
            f"{self.method}.from_pretrained(), not with {asked.__name__}'s."
        )

    def backbone(self, given: nn.Module | None) -> BackboneChoice:
        """Return the constructor's ``backbone``: the saved name or layers, or the given module."""
        name, layers = self.state.spec.backbone, self.state.spec.layers
        if (name == "custom") != isinstance(given, nn.Module):
            raise ValueError(
                f"{self.folder} was fitted with your own module; pass one like it as backbone=."
                if name == "custom"
                else f"{self.folder} was fitted with backbone={name!r}, and takes no other."
            )
        names = tuple(layer for layer in layers if isinstance(layer, str))
        return (names or name) if given is None else given

    def keywords_for(self, cls: type) -> dict[str, Any]:
        """Return the saved keywords. Raise if ``cls`` does not take them all."""
        with self._reading():
            if unknown := set(self._keywords) - set(keyword_names(cls)):
                raise KeyError(*unknown)
        return self._keywords

    def model_arguments(self, forward_func: Any, tokenizer: Any) -> dict[str, Any]:
        """Return the constructor's model arguments, with the saved features and removal."""
        word_tokenizer = self.state.word_tokenizer
        if (word_tokenizer is None) == (forward_func is None):
            raise ValueError(
                f"{self.folder} explains a model, which is not saved. Pass it as forward_func."
                if word_tokenizer is None
                else f"{self.folder} holds a classifier of its own, and takes no model."
            )
        if word_tokenizer is not None:
            given = word_tokenizer.tokenizer if word_tokenizer.is_given else None
            return {"forward_func": None, "tokenizer": given}
        with self._reading((KeyError,)):
            model = load_model(forward_func, tokenizer, self.state.model)
        return {"forward_func": model.forward_func}

    def state_for(self, forward_func: Any, max_examples_per_batch: int | None) -> FittedState:
        """Return the saved state around the model, with its networks not yet built."""
        with self._reading():
            model = load_model(forward_func, None, self.state.model)
            fingerprint = None
            if (known := self._settings["fingerprint"]) is not None:
                probes = Saved(known["probes"], self._part("probes"))
                logits = self._part("fingerprint")["logits"]
                flags = (known[name] for name in ("half_precision", "matched", "quantized"))
                fingerprint = Fingerprint(probes, logits, *flags)
            report = Report.from_dict(self._settings["report"])
            calibration = Calibration.load(self._part("calibration"))
        runner = QueryRunner(model, max_examples_per_batch, self.state.outputs)
        word_tokenizer = self.state.word_tokenizer
        return FittedState(
            runner,
            self.state.spec,
            fingerprint,
            report=report,
            calibration=calibration,
            word_tokenizer=word_tokenizer,
        )

    def check_model(self, state: FittedState) -> None:
        """Raise unless the model is the one that the explainer was fitted to."""
        if (known := state.fingerprint) is None:
            raise ValueError(
                f"The model cannot be compared with the one that {self.folder} was fitted to, "
                "because its additional_forward_args could not be saved, or its kind of model has "
                "no probes. If you are sure that it is the same, pass check_model=False."
            )
        other = (
            "to a different model" if state.word_tokenizer is None else "with a different backbone"
        )
        refusal = f"The explainer in {self.folder} was fitted {other}: this one"
        try:
            probes = state.model.encode_probes(known.probes)
            state.runner.check_reproduced(probes)
            logits = self.state.outputs.to_logits(raw := state.runner.raw(probes))
        except (ValueError, RuntimeError, IndexError, TypeError) as error:
            raise OtherModelError(f"{refusal} fails on its probes ({error}).") from error
        if known.differs_from(logits, state.runner):
            raise OtherModelError(f"{refusal} gives other outputs on its probes.")
        self._check_backbone(frozen_states(state.networks, probes))
        try:
            state.runner.check(None, (probes, raw))
        except OtherPredictionError as error:
            if known.matched:
                raise OtherModelError(str(error)) from None
            warn(f"{error} This explainer was fitted without that check, so fit it again.")

    def _check_backbone(self, states: Tensor | None) -> None:
        known = self._part("fingerprint").get("backbone")
        if known is not None and states is not None and values_differ(known, states, half=True):
            raise OtherModelError(
                f"The explainer in {self.folder} was fitted with a different backbone: this one "
                "gives other hidden states on its probes."
            )

    def _part(self, part: str) -> dict[str, Tensor]:
        split = ((name.partition("/"), x) for name, x in self._tensors.items())
        return {name: x for (owner, _, name), x in split if owner == part}

    @contextmanager
    def _reading(
        self,
        errors: tuple[type[Exception], ...] = (
            KeyError,
            TypeError,
            AttributeError,
            ValidationError,
        ),
    ) -> Iterator[None]:
        try:
            yield
        except errors as error:
            raise ValueError(
                f"{self.folder / SETTINGS_FILE} is damaged: an entry is missing or wrong ({error})."
            ) from error


def _card(explainer: object, state: FittedState) -> str:
    """Return the model card. The report is indented, so label names are not read as Markdown."""
    cls = type(explainer)
    report = textwrap.indent("\n".join(str(state.report).splitlines()), "    ")
    tokenizer = ", tokenizer=tokenizer" if state.model.info.tokenizer is not None else ""
    about = f"It explains one `{state.model.info.name}`, which is not saved here."
    arguments = f", model{tokenizer}"
    if state.word_tokenizer is not None:
        about, arguments = "It is a text classifier that explains itself.", ""
    arguments += ", backbone=backbone" * (state.spec.backbone == "custom")
    return (
        f"# A {cls.__name__} explainer\n\n{about} To load it:\n\n"
        f'    explainer = {cls.__name__}.from_pretrained("this folder"{arguments})\n\n'
        f"## Quality\n\n{report}\n"
    )


def _contents(settings: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Return the part of the model card that lists what the folder holds beside the weights."""
    schema, probes = settings["schema"], (settings["fingerprint"] or {}).get("probes", {})
    named = {
        *tensors,
        *(f"schema/{name}" for name, x in (schema | schema.get("bound", {})).items() if x),
    }
    named |= {"arguments"} if probes.get("args") else set()
    held = [text for start, text in _CONTENTS.items() if any(x.startswith(start) for x in named)]
    rule = (
        "It holds no word, token id, hash or cell that fewer than five distinct training inputs "
        "have, apart from the settings that were given to it."
        if settings["blueprint"]["is_private"] and not schema.get("table", {}).get("has_rare")
        else "**It may hold words, ids or cells of single inputs, because it began as an earlier "
        "version's explainer, or with a table of under ten rows. Fit it again, on more inputs and "
        "without `init_from`, before you share it.**"
    )
    listed = "".join(f"- {text}\n" for text in ("The names of the model's outputs", *held))
    return f"\n## What this folder holds\n\n{rule} Beside the weights and the report:\n\n{listed}"
