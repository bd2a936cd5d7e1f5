"""The neural networks from which methods are built, sized to fit the inputs."""

from captum_amortized.networks.encoders import EncoderOptions
from captum_amortized.networks.factory import NetworkFactory
from captum_amortized.networks.interface import Backbone, MaskedPredictor, MaskProbe, Scorer

__all__ = ["Backbone", "EncoderOptions", "MaskProbe", "MaskedPredictor", "NetworkFactory", "Scorer"]
