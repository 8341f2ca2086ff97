"""Pretrained models by name, with the preprocessing that they were published with."""

import torch

from ncmi_audit.contracts import Model
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_plugins.models.builders import timm_size
from ncmi_plugins.models.stated import from_timm
from ncmi_plugins.models.torch_model import TorchModel


def _timm(name: str, size: tuple[int, int] | None) -> tuple[torch.nn.Module, str, dict[str, Preparation]]:
    import timm

    network = timm.create_model(name, pretrained=True, **timm_size(name, size))
    config = network.pretrained_cfg
    return network, config["architecture"], {"timm config": from_timm(config, name)}


def _torchvision(name: str) -> tuple[torch.nn.Module, str, dict[str, Preparation]]:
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
        classes=weights.meta["categories"],
    )
    return models.get_model(arch, weights=weights, progress=False), arch, {"torchvision weights": preparation}


class HubLoader:
    """timm:NAME and torchvision:NAME, or torchvision:NAME.WEIGHTS."""

    def accepts(self, source: str) -> bool:
        return source.startswith(("timm:", "torchvision:"))

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model:
        library, _, name = source.partition(":")
        try:
            network, arch, stated = _timm(name, options.size) if library == "timm" else _torchvision(name)
        except Exception as error:
            raise AuditError(
                f"{source} cannot be fetched: {brief(error)}",
                "Check the name and the network, or give a file of weights with --arch.",
            ) from error
        # These two rescale their input only when built with published weights, so their name cannot rebuild them.
        rebuildable = not getattr(network, "transform_input", False)
        return TorchModel(network, options, device, f"{library}:{arch}" if rebuildable else None, stated=stated)
