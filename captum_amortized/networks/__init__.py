"""The networks that methods are made of, sized for the inputs at hand."""

from captum_amortized.networks.encoders import EncoderOptions
from captum_amortized.networks.factory import NetworkFactory
from captum_amortized.networks.heads import MaskedPredictor, MaskProbe, Scorer
from captum_amortized.networks.interface import Backbone

__all__ = ["Backbone", "EncoderOptions", "MaskProbe", "MaskedPredictor", "NetworkFactory", "Scorer"]
