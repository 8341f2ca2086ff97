"""Facts about a network that decide how it is trained."""

import torch
from torch import nn

from ncmi_audit.devices import has_bfloat16


def has_grouped_convolutions(network: nn.Module) -> bool:
    """As mobile networks have."""
    return any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules())


def autocast_for(precision: str, device: torch.device, network: nn.Module) -> torch.dtype | None:
    if precision == "fp32":
        return None
    if device.type == "cuda":
        return torch.bfloat16 if has_bfloat16(device) else torch.float16
    # A CPU trains depthwise convolutions at half the speed in bfloat16.
    depthwise = has_grouped_convolutions(network)
    return torch.bfloat16 if precision == "mixed" or (has_bfloat16(device) and not depthwise) else None
