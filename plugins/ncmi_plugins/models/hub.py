"""Pretrained models by name, with the preprocessing that they were published with."""

import torch

from ncmi_audit.contracts import Model
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.record import Finding
from ncmi_plugins.models.builders import TRANSFORMED, timm_size
from ncmi_plugins.models.torch_model import TorchModel
from ncmi_plugins.models.transforms import from_timm

Fetched = tuple[torch.nn.Module, str | None, dict[str, Preparation]]  # with a name that rebuilds it, if any does


def _timm(name: str, size: tuple[int, int] | None, findings: list[Finding]) -> Fetched:
    import timm

    network = timm.create_model(name, pretrained=True, **timm_size(name, size))
    config = network.pretrained_cfg
    # One from a repository may have been built with arguments of its own.
    arch = None if ":" in name else f"timm:{config['architecture']}"
    return network, arch, {"timm config": from_timm(config, name, findings)}


def _torchvision(name: str) -> Fetched:
    from torchvision import models

    arch, _, version = name.partition(".")
    weights = models.get_model_weights(arch)[version.upper() or "DEFAULT"]
    steps = weights.transforms()
    preparation = Preparation(
        mean=steps.mean,
        std=steps.std,
        size=steps.crop_size,
        resize="crop",
        crop=min(1.0, steps.crop_size[0] / steps.resize_size[0]),
        interpolation=steps.interpolation.value,
        color="rgb",
        classes=weights.meta["categories"],
    )
    network = models.get_model(arch, weights=weights, progress=False)
    tag = TRANSFORMED if getattr(network, "transform_input", False) else ""
    return network, f"torchvision:{arch}{tag}", {"torchvision weights": preparation}


class HubLoader:
    """timm:NAME and torchvision:NAME, or torchvision:NAME.WEIGHTS."""

    def accepts(self, source: str) -> bool:
        return source.startswith(("timm:", "torchvision:"))

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model:
        library, _, name = source.partition(":")
        findings: list[Finding] = []
        try:
            network, arch, stated = _timm(name, options.size, findings) if library == "timm" else _torchvision(name)
        except Exception as error:
            raise AuditError(
                f"{source} cannot be fetched: {brief(error)}",
                "Check the name and the network, or give a file of weights with --arch.",
            ) from error
        return TorchModel(network, options, device, arch, stated=stated, findings=findings)
