"""Running the command within the test's process, and reading what it writes."""

import json
import re

from click.testing import CliRunner

from captum_amortized.cli.commands import main


def run(*arguments, code=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def lines_of(text):
    return list(map(json.loads, text.splitlines()))


def listed_numbers(html):
    """The numbers of the texts that a page holds, in its order."""
    data = json.loads(re.search(r'<script id="data".*?>(.*?)</script>', html, re.DOTALL)[1])
    return [int(header[0]) for (header, *_), *_ in data["rows"]]
