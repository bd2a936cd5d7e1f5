import io
import re
import sys

import tqdm.std

from captum_amortized import FastSHAP
from captum_amortized.progress import progress_bar
from tests.helpers import linear, rows


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_fit_logs_one_plain_line(capsys):
    FastSHAP(linear).fit(rows(100), epochs=3, max_queries=500)
    lines = capsys.readouterr().err.split("\n")
    assert re.fullmatch(r"Fitting: 100% after \d\d:\d\d", lines[0])
    assert lines[1:] == [""]


def test_slow_work_logs_each_fifth(capsys, monkeypatch):
    seconds = 0
    monkeypatch.setattr(tqdm.std, "time", lambda: seconds)
    for _ in progress_bar(range(100), desc="Work", miniters=1, smoothing=0):
        seconds += 6
    assert capsys.readouterr().err.splitlines() == [
        "Work: 20/100 after 02:00, about 08:00 left",
        "Work: 40/100 after 04:00, about 06:00 left",
        "Work: 60/100 after 06:00, about 04:00 left",
        "Work: 80/100 after 08:00, about 02:00 left",
        "Work: 100/100 after 10:00",
    ]


def test_disabled_and_temporary_bars_log_nothing(capsys):
    assert list(progress_bar("ab", disable=True)) == list(progress_bar("ab", leave=False))
    assert not capsys.readouterr().err


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    list(progress_bar(range(3), desc="Work"))
    assert "\rWork: 100%|" in terminal.getvalue()
