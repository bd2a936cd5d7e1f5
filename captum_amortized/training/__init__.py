"""The training loop, and the recipe with which a method describes its training."""

from captum_amortized.core.batch import Batch
from captum_amortized.core.outputs import OutputSpace
from captum_amortized.training.recipe import Distillation, MaskQueries, Phase, Recipe

__all__ = ["Batch", "Distillation", "MaskQueries", "OutputSpace", "Phase", "Recipe"]
