"""Captum attributions for the cost of one prediction."""

import lazy_loader

__version__ = "0.3.0"

# The exports are listed in __init__.pyi. Each is imported on first use, because importing torch
# takes seconds and the command's --help does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
