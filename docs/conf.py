"""Sphinx settings."""

import os
from pathlib import Path

from captum_amortized import __version__

project = "captum_amortized"
author = "The captum_amortized developers"
release = __version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project.replace("_", "_\u200b")  # The sidebar may break the name there.
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

# A notebook runs again when its code changes, or when _build is removed.
nb_execution_mode = "cache"
nb_execution_timeout = 900
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_merge_streams = True
nb_output_stderr = "remove"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # For the notebooks, where bars become widgets.


def _copy_tutorials() -> None:
    """Sphinx reads only its own folder, from where the notebooks' links to it are shorter."""
    docs = Path(__file__).parent
    (docs / "tutorials").mkdir(exist_ok=True)
    for stale in (docs / "tutorials").glob("*.ipynb"):
        stale.unlink()
    for notebook in (docs.parent / "tutorials").glob("*.ipynb"):
        text = notebook.read_text(encoding="utf-8").replace("](../docs/", "](../")
        (docs / "tutorials" / notebook.name).write_text(text, encoding="utf-8")


_copy_tutorials()
