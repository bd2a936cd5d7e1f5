"""The command, its store of results and the table builder."""

import warnings

import pytest
import torch

from benchmarks import command, results, tables
from benchmarks.results import BOTH_SPLITS, Benchmark, Run


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """The runs that two toy benchmarks have measured. A result counts the runs up to its own."""
    runs = []

    def measure(run):
        if run.seed == 9:
            raise KeyboardInterrupt
        runs.append(run)
        return len(runs)

    toys = {
        "toy/first": Benchmark(["once", "seeded"], measure, ["seeded"], BOTH_SPLITS),
        "toy/second": Benchmark(["other"], measure),
    }
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    monkeypatch.setattr(command, "BENCHMARKS", toys)
    monkeypatch.setattr(command, "in_fresh_process", lambda function, *x: function(*x))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with warnings.catch_warnings():
        yield runs


def test_a_stopped_run_resumes_and_only_again_replaces_a_result(measured):
    with pytest.raises(KeyboardInterrupt):
        command.main(["toy/first", "--seeds", "2", "9"])
    command.main(["toy"])
    assert results.read_runs("toy/first") == {"once": [1], "seeded": [3, 4, 2]}
    command.main(["all", "--rows", "seeded", "--seeds", "0", "--again"])
    assert results.read_runs("toy/first") == {"once": [1], "seeded": [6, 4, 2]}
    assert results.read_rows("toy/second") == {"other": 5}


def test_validation_results_are_kept_apart(measured):
    command.main(["toy/first", "--rows", "once", "--split", "validation"])
    assert measured == [Run("once", 0, "validation")]
    assert results.is_recorded("toy/first", measured[0])
    assert results.read_rows("toy/first") == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a benchmark's name"),
        (["to"], "no benchmark is named 'to'"),
        (["toy/second", "--rows", "once"], "has no row 'once'; choose from ['other']"),
        (["toy", "--split", "validation"], "toy/second has no validation split"),
    ],
)
def test_wrong_arguments_measure_nothing(arguments, message, measured, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err
    assert not measured


def test_the_list_names_every_row(measured, capsys):
    command.main(["--list"])
    assert capsys.readouterr().out == "toy/first: once; seeded\ntoy/second: other\n"


def test_every_recorded_row_can_be_measured_again():
    for path in results.FOLDER.rglob("*.json"):
        name = path.relative_to(results.FOLDER).as_posix().partition(".")[0]
        assert set(results.read_rows(name)) <= set(command.BENCHMARKS[name].rows)


def test_a_table_shows_format_strings_means_and_paired_differences():
    rows = {"a": {"n": 1200, "x": [1, 3]}, "b": {"n": 5, "x": [2, 4]}}
    columns = {"N": "{n:,}", "X": tables.mean("x"), "Less": tables.difference("x", rows["a"])}
    assert tables.table("Row", rows, columns).splitlines() == [
        "| Row | N | X | Less |",
        "| --- | --: | --: | --: |",
        "| a | 1,200 | 2.00 |  |",
        "| b | 5 | 3.00 | +1.00 (+1.00 to +1.00) |",
    ]
