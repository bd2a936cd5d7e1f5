"""The one training loop, and the description of a method that it runs."""

from captum_amortized.models.batch import Batch
from captum_amortized.models.outputs import OutputSpace
from captum_amortized.training.recipe import Lessons, MaskQueries, Phase, Recipe

__all__ = ["Batch", "Lessons", "MaskQueries", "OutputSpace", "Phase", "Recipe"]
