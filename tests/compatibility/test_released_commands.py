"""The command keeps the flags in ``released_commands.json``, and its exit codes."""

import json
import runpy
import sys
from importlib.metadata import entry_points
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from torch.optim.optimizer import register_optimizer_step_pre_hook

from captum_amortized import __version__
from captum_amortized.cli.commands import main
from tests.compatibility.models import TEXTS, bert
from tests.compatibility.specimens import extract

#: For each command, its flags and, by their place, its arguments. Absent keys are false or null.
#: ``accepts`` lists the choices, or the ends of the range.
RECORD = json.loads(Path(__file__).with_name("released_commands.json").read_text())


def _parameters(name):
    command = main.commands[name] if name else main
    context = click.Context(command, parent=click.Context(main, **main.context_settings))
    parameters = command.get_params(context)
    arguments = [x for x in parameters if isinstance(x, click.Argument)]
    options = [x for x in parameters if isinstance(x, click.Option)]
    flags = {flag: x for x in options for flag in (*x.opts, *x.secondary_opts)}
    return {f"argument {i}": x for i, x in enumerate(arguments, start=1)} | flags


@pytest.mark.parametrize("command", RECORD)
def test_a_released_command_keeps_its_flags_and_defaults(command):
    parameters, record = _parameters(command), RECORD[command]
    assert not record.keys() - parameters.keys()
    for flag, old in record.items():
        new = parameters[flag].to_info_dict()
        assert new["nargs"] == old.get("nargs", 1), flag
        assert new.get("is_flag", False) == old.get("is_flag", False), flag
        assert new["multiple"] or not old.get("multiple"), flag
        if not old.get("required"):
            assert json.loads(json.dumps(new["default"])) == old.get("default"), flag
        for value in old.get("accepts", ()):
            assert parameters[flag].type.convert(str(value), parameters[flag], None) == value
    were_required = {parameters[flag] for flag, old in record.items() if old.get("required")}
    assert {x for x in parameters.values() if x.required} <= were_required


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A working directory with a model, an explainer that the release saved, and texts."""
    monkeypatch.chdir(tmp_path)
    for part in bert().values():
        part.save_pretrained("model")
    extract("FastAblation", tmp_path)
    Path("texts.txt").write_text("\n".join(TEXTS))
    Path("empty.txt").touch()


def _exit_code(command_line):
    return CliRunner().invoke(main, command_line, catch_exceptions=False).exit_code


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("command_line", "code"),
    [
        ("explain texts.txt --model model --explainer FastAblation", 0),
        ("fit texts.txt --model model -o new --epochs 1 --max-queries 600", 0),
        ("compare texts.txt --model model --explainer FastAblation --queries 2", 0),
        ("fit texts.txt --model model -o texts.txt/new", 1),
        ("explain texts.txt", 2),
        ("explain empty.txt --model model --explainer FastAblation", 3),
        ("explain texts.txt --model model --explainer model", 4),
    ],
)
def test_the_exit_codes_keep_their_meanings(command_line, code):
    assert _exit_code(command_line) == code


@pytest.mark.usefixtures("files")
def test_an_interrupted_fit_exits_with_130():
    def interrupt(*_):
        raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(interrupt):
        assert _exit_code("fit texts.txt --model model -o new --max-queries 600") == 130


def test_the_command_runs_as_a_script_and_as_a_module(monkeypatch, capsys):
    [script] = set(entry_points(group="console_scripts", name="captum-amortized"))
    assert script.load() is main
    monkeypatch.setattr(sys, "argv", ["captum_amortized", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("captum_amortized", run_name="__main__")
    assert __version__ in capsys.readouterr().out
