"""The options that several commands share, and loading the models that they name."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import Choice

import captum_amortized
from captum_amortized.cli.output import BadInput, BadModel, Failure, failing_as, is_replaceable
from captum_amortized.cli.records import FORMATS, PromptColumns, Records, Source, rereadable
from captum_amortized.files.access import printable
from captum_amortized.files.prompts import SHAPES

if TYPE_CHECKING:
    from captum_amortized.base import AmortizedAttribution
    from captum_amortized.models.generation.model import LanguageModel
    from captum_amortized.text.token_model import TokenWrapper

# Plainer causes for the errors of transformers that contain these words.
_ADVICE = {
    "trust_remote_code": "it needs code of its own. If you trust that, pass --trust-remote-code.",
    "Repo id must": "it is neither a folder nor a Hub id.",
}

_CLASSIFIER, _ENCODER = "SequenceClassification", "SentenceTransformer"
# The wrapper for each kind of head in a config's architectures, and for a sentence encoder.
_WRAPPERS = {
    _CLASSIFIER: "TextClassifier",
    "TokenClassification": "TokenClassifier",
    "QuestionAnswering": "QuestionAnswerer",
    _ENCODER: "TextSimilarity",
}
# How the names of language models' architectures end, and the heads to load them with.
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CAUSAL, _ENCODER_DECODER = "CausalLM", "Seq2SeqLM"

# The options that only one kind of model takes, with their flags.
CLASSIFYING = {"removal": "--removal", "max_length": "--max-length"}


GENERATING = {"template": "--template", "max_new_tokens": "--max-new-tokens"}


Command = Callable[..., None]
Decorator = Callable[[Command], Command]

#: The type of an option that names a file to write.
OUTPUT_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
#: The lowest ``--max-queries`` that a fit accepts.
MIN_QUERIES = 100


@dataclass(frozen=True)
class ModelChoice:
    """The user's options for the model, which is loaded only when a command asks for it.

    Attributes:
        task: The keywords of its wrapper that say what it is asked: ``labels`` or ``fixed``.
    """

    name: str
    device: str = "cpu"
    trust_remote_code: bool = False
    task: Mapping[str, Any] = field(default_factory=dict)

    def classifier(self, **settings: Any) -> "TokenWrapper":
        """Load the model, and wrap it as its config calls for, with these settings."""
        head = self._find_head()
        if head not in _WRAPPERS:
            raise BadModel(
                f"{self.name} is a language model. It needs --question-column, --template, or rows "
                f"that are each {SHAPES}."
            )
        if "labels" in self.task and head != _CLASSIFIER:
            raise BadModel(f"--label needs a model of natural language inference, not {self.name}.")
        if "fixed" in self.task and head == "TokenClassification":
            raise BadModel(f"--fixed-column is for pairs, and {self.name} tags single texts.")
        name = "ZeroShotClassifier" if "labels" in self.task else _WRAPPERS[head]
        model, tokenizer = self._load(head)
        with failing_as(BadModel):
            wrapper: TokenWrapper = getattr(captum_amortized, name)(
                model, tokenizer, **settings, **self.task
            )
        return wrapper

    def generates(self) -> bool:
        """Whether this is a language model."""
        return self._find_head() not in _WRAPPERS

    def language_model(self, **settings: Any) -> "LanguageModel":
        """Load the model, and wrap it with the given options of ``LanguageModel``."""
        from captum_amortized.models.generation.model import LanguageModel

        if not self.generates():
            raise BadModel(
                f"The file holds prompts, and {self.name} is no language model. Name the columns "
                "that it reads with --text-column and --pair-column."
            )
        if "fixed" in self.task or any(map(self.task.get, ("multi_label", "hypothesis_template"))):
            raise BadModel(f"{self.name} is a language model, whose task --template states.")
        model, tokenizer = self._load(self._find_head())
        with failing_as(BadModel):
            return LanguageModel(model, tokenizer, labels=self.task.get("labels"), **settings)

    def wrapped(self, records: Records, **settings: Any) -> Any:
        """Load the model with the settings that were given, and refuse those of the other kind."""
        given = {
            name: x for name, x in settings.items() if x and (name, x) != ("removal", "delete")
        }
        generates = self.generates()
        kind, others = ("language model", CLASSIFYING) if generates else ("classifier", GENERATING)
        if flags := [flag for name, flag in others.items() if name in given]:
            raise click.UsageError(f"{flags[0]} does not apply to {self.name}, which is a {kind}.")
        if not (records.has_prompts or "template" in given):
            return self.classifier(**given)
        if not records.has_prompts and "labels" in self.task:
            given.setdefault("granularity", "word")
        return self.language_model(**given)

    def explainer(self, source: str) -> "AmortizedAttribution":
        """Load the model, and a saved explainer of it."""
        return load_explainer(source, *self._load(self._find_head()))

    def find_device(self) -> str:
        """Return the device's name. ``"auto"`` gives a GPU if torch can use one, or the CPU."""
        import torch

        if self.device != "auto":
            return self.device
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() else "cpu"

    def _find_head(self) -> str:
        """Return the head that the model's config and files point to."""
        from transformers import PreTrainedConfig, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        with self._loading():
            if self._has_file("adapter_config.json") and not self._has_file("config.json"):
                return _CLASSIFIER
            config = PreTrainedConfig.get_config_dict(self.name)[0]
            names = config.get("architectures") or ()
            if head := next((x for x in _WRAPPERS for name in names if name.endswith(x)), None):
                return head
            if not self._has_file("modules.json"):
                if not any(name.endswith(_GENERATORS) for name in names):
                    return _CLASSIFIER
                return _ENCODER_DECODER if config.get("is_encoder_decoder") else _CAUSAL
            if self._has_file("config_setfit.json"):
                raise ValueError(
                    "a SetFit model is supported only in Python. Its head is a pickle."
                )
            if find_spec("sentence_transformers") is None:
                raise ValueError("it is a sentence encoder. Install sentence-transformers.")
            return _ENCODER

    def _has_file(self, name: str) -> bool:
        from transformers.utils.hub import cached_file

        return bool(cached_file(self.name, name, _raise_exceptions_for_missing_entries=False))

    def _load(self, head: str) -> tuple[Any, Any]:
        import transformers

        options: dict[str, Any] = {"trust_remote_code": self.trust_remote_code}
        with self._loading():
            if head == _ENCODER:
                from sentence_transformers import SentenceTransformer

                return SentenceTransformer(self.name, device=self.find_device(), **options), None
            model, found = getattr(transformers, f"AutoModelFor{head}").from_pretrained(
                self.name, output_loading_info=True, **options
            )
            model = model.to(self.find_device())
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **options)
        if (missing := sorted(found["missing_keys"])) and not getattr(model, "peft_config", None):
            raise BadModel(
                f"{self.name} is not a trained classifier: it has no weights for {missing[0]}. The "
                "command also supports rerankers, sentence encoders, token classifiers, "
                "extractive question answerers and language models."
            )
        if Path(self.name).is_dir() and len(tokenizer) <= len(tokenizer.all_special_ids):
            raise BadModel(f"{self.name} holds no tokenizer. Save the model's tokenizer there too.")
        return model, tokenizer

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers, the Hub and torch raise many kinds of error.
            cause = next((x for sign, x in _ADVICE.items() if sign in str(error)), error)
            raise BadModel(f"Cannot load the model {self.name}: {cause}") from error


def load_explainer(source: str, model: Any, tokenizer: Any = None) -> "AmortizedAttribution":
    """Load a saved explainer of a model that is already loaded."""
    from captum_amortized.base import AmortizedAttribution
    from captum_amortized.persistence.saved import OtherModelError

    with failing_as(BadModel):
        try:
            return AmortizedAttribution.from_pretrained(source, model, tokenizer=tokenizer)
        except OtherModelError as error:
            raise ValueError(f"{error.args[0]} To adapt it, run fit with --init-from.") from error


def option(flags: str, text: str, kind: Any = None, **settings: Any) -> Decorator:
    """Declare an option by its flags and help. ``kind`` is its type, or its value's name."""
    if kind is None:
        settings["is_flag"] = True
    else:
        settings["metavar" if isinstance(kind, str) else "type"] = kind
    return click.option(*flags.split(), help=text, show_default="default" in settings, **settings)


def tell(message: str) -> None:
    """Print a message on standard error, unless the user passed ``--quiet``."""
    if not click.get_current_context().params.get("quiet"):
        click.echo(printable(message), err=True)


def with_texts(command: Command) -> Command:
    """Add FILE and the options for reading it. The command receives its rows as ``records``."""

    @functools.wraps(command)
    def reading(
        file: Path,
        file_format: str | None,
        encoding: str | None,
        text_column: str | None,
        pair_column: str | None,
        question_column: str | None,
        answer_column: str | None,
        no_header: bool,
        keep: tuple[str, ...] = (),
        **others: Any,
    ) -> None:
        output = others.get("output")
        if output is not None and output.exists() and file.exists() and output.samefile(file):
            raise click.UsageError("--output would overwrite the input.")
        prompts = PromptColumns(question_column, answer_column)
        if pair_column is not None and any(prompts):
            raise click.UsageError("--pair-column does not go with the columns of a prompt.")
        source = Source(file, str(file), file_format, encoding, text_column, not no_header)
        with failing_as(BadInput):
            source = click.get_current_context().with_resource(rereadable(source))
            records = Records(source, pair_column, keep, prompts if pair_column is None else None)
        tell(f"Read {records.size:,} texts from {records.name} ({records.description}).")
        command(records=records, **others)

    return _decorated(
        reading,
        click.argument("file", type=click.Path(allow_dash=True, readable=False, path_type=Path)),
        option("--text-column", "The column that holds the texts.", "NAME"),
        option(
            "--pair-column", "The column of second texts, for a model that reads pairs.", "NAME"
        ),
        option(
            "--question-column",
            "For a language model, the questions about the texts. By default, 'question'.",
            "NAME",
        ),
        option(
            "--answer-column",
            "The answers to explain; by default, 'answer'. With '', the model answers.",
            "NAME",
        ),
        option("--no-header", "The first row is data. Columns are named 1, 2, etc."),
        option(
            "--format file_format",
            "The format of FILE. By default, it is found from the name and contents.",
            Choice(FORMATS),
        ),
        option(
            "--encoding",
            "The encoding of FILE, such as cp1251. By default, it is detected.",
            "NAME",
            callback=_encoding,
        ),
    )


def with_model(default: str | None = None) -> Decorator:
    """Add ``--quiet``, and the model's options, which the command receives as ``model``."""
    presence: dict[str, Any] = {"default": default} if default else {"required": True}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def choosing(model: str, device: str, trust_remote_code: bool, **others: Any) -> None:
            command(model=ModelChoice(model, device, trust_remote_code), **others)

        return _decorated(
            choosing,
            option("--model", "A text model's Hub id or folder.", "ID", **presence),
            option(
                "--device",
                "Where to run the model: cpu, cuda, mps, or auto for a GPU if there is one.",
                "NAME",
                default="cpu",
            ),
            option("--trust-remote-code", "Run code that comes with the model."),
            option("--quiet -q", "Show no progress or status messages."),
        )

    return decorate


def with_task(command: Command) -> Command:
    """Add the options that say what the model is asked. They become part of ``model``."""

    @functools.wraps(command)
    def asking(
        model: ModelChoice,
        labels: tuple[str, ...],
        hypothesis_template: str | None,
        multi_label: bool,
        fixed_column: str | None,
        **others: Any,
    ) -> None:
        if not labels and (hypothesis_template is not None or multi_label):
            raise click.UsageError("--hypothesis-template and --multi-label need --label.")
        if labels and fixed_column is not None:
            raise click.UsageError("--label is for single texts, and --fixed-column for pairs.")
        task: dict[str, Any] = {}
        if labels:
            task = {"labels": labels, "multi_label": multi_label}
            task["hypothesis_template"] = hypothesis_template
        elif fixed_column is not None:
            with failing_as(BadInput):
                task = {"fixed": others["records"].place_in_pair(fixed_column, "--fixed-column")}
        if task and others.get("saved"):
            raise click.UsageError("A saved explainer has its own labels and fixed column.")
        command(model=replace(model, task=task), **others)

    return _decorated(
        asking,
        option(
            "--label labels",
            "A label for a zero-shot classifier or a language model. Repeat it for each.",
            "NAME",
            multiple=True,
        ),
        option(
            "--hypothesis-template",
            "The sentence that states a label. By default, 'This example is {}.'",
            "TEXT",
        ),
        option("--multi-label", "Judge each candidate label alone."),
        option(
            "--fixed-column",
            "The column of a pair that is never removed, such as a reranker's query.",
            "NAME",
        ),
    )


def check_output_file(output: Path) -> None:
    """Refuse, before any work is done, a file that could not be written."""
    if not output.parent.is_dir():
        raise click.BadParameter(f"there is no folder {output.parent}", param_hint="--output")
    if is_replaceable(output):
        check_can_write_in(output.resolve().parent, "--output")


def check_can_write_in(folder: Path, flag: str) -> None:
    """Refuse a folder that cannot be written, or created if it is missing. Nothing is left in it.

    This writes a file, because permission bits do not show a read-only or full disk.
    """
    try:
        existing = next(x for x in (folder, *folder.parents) if x.exists() or x.is_symlink())
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        raise Failure(f"{flag}: cannot write in {folder}: {error.strerror}.") from None


def _output_format(output: Path | None, given: str | None) -> str:
    """Return the format that ``--to`` gives, or else the one that the file's extension implies."""
    if output is None or str(output) == "-":
        return given or "text"
    check_output_file(output)
    known = {".jsonl": "jsonl", ".ndjson": "jsonl", ".html": "html", ".htm": "html", ".txt": "text"}
    if found := given or known.get(output.suffix.lower()):
        return found
    raise click.UsageError("--output must end in .jsonl, .html or .txt, or come with --to.")


def with_output(command: Command) -> Command:
    """Add ``--to`` and ``--output``. The command receives ``None`` for standard output."""

    @functools.wraps(command)
    def checking(output: Path | None, to: str | None, **others: Any) -> None:
        to = _output_format(output, to)
        command(output=None if str(output) == "-" else output, to=to, **others)

    return _decorated(
        checking,
        option(
            "--output -o",
            "The .jsonl, .html or .txt file to write. By default, standard output.",
            OUTPUT_FILE,
        ),
        option(
            "--to",
            "The output's format. By default, that of the file's extension, or text.",
            Choice(["text", "jsonl", "html"]),
        ),
    )


def _decorated(command: Command, *decorators: Decorator) -> Command:
    for decorate in reversed(decorators):
        command = decorate(command)
    return command


def _encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    try:
        "a".encode(name or "ascii")
    except (LookupError, UnicodeError):
        raise click.BadParameter(f"there is no known encoding named {name!r}.") from None
    return name
