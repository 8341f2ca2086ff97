"""Facts about a network that decide how it is trained."""

from torch import nn


def has_grouped_convolutions(network: nn.Module) -> bool:
    """As mobile networks have."""
    return any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules())
