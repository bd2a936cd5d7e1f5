"""The demo's HTML page."""

from collections.abc import Iterable
from html import escape

from captum_amortized.display.explanation import Explanation
from captum_amortized.report.report import Report

_STYLE = """
:root { color-scheme: light dark; }
body { font: 17px/1.5 system-ui, sans-serif; max-width: 46em; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; }
h2 { font-size: 1.15em; margin-top: 2em; }
pre { font-size: 0.8em; overflow-x: auto; padding: 1em; background: rgba(128, 128, 128, 0.12); }
"""


def render_page(model_name: str, explanations: Iterable[Explanation], report: Report) -> str:
    """A self-contained page that follows the reader's light or dark theme."""
    body = "\n".join(explanation.to_html() for explanation in explanations)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>captum_amortized demo</title>
<style>{_STYLE}</style>
<h1>Explanations for the cost of one prediction</h1>
<p>{escape(report.method)} explains <code>{escape(model_name)}</code> on sentences that it was not
fitted on. Blue words speak for the predicted class, and orange words against it. Point at a word
for its score, in log-odds.</p>
{body}
<h2>Can they be trusted?</h2>
<p>The model is asked again, once with only the top words and once without them.</p>
<pre>{escape(str(report))}</pre>
</html>
"""
