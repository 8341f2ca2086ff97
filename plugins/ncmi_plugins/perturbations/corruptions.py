"""Common corruptions at three severities, made in batches on the model's device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ncmi_plugins.perturbations.jpeg import jpeg


def _scale(images: Tensor) -> float:
    """Lengths are stated for 32 pixels. They grow more slowly than the side, as the detail that models use does."""
    return (min(images.shape[2:]) / 32) ** 0.75


def _random(draw: Callable[..., Tensor], shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the host, so that every device sees the same images."""
    return draw(shape, generator=generator).to(like.device, non_blocking=True)


def noise(images: Tensor, sigma: float, generator: torch.Generator) -> Tensor:
    return images + sigma * _random(torch.randn, images.shape, images, generator)


def speckles(images: Tensor, share: float, generator: torch.Generator) -> Tensor:
    draws = _random(torch.rand, (len(images), 1, *images.shape[2:]), images, generator)
    return torch.where(draws < share, (draws < share / 2).float(), images)


def blur(images: Tensor, sigma: float, _: torch.Generator) -> Tensor:
    sigma = sigma * _scale(images)
    channels = images.shape[1]
    radius = math.ceil(3 * sigma)
    taps = (-(torch.arange(-radius, radius + 1.0, device=images.device) ** 2) / (2 * sigma**2)).softmax(0)
    images = functional.pad(images, (radius,) * 4, mode="replicate")
    for shape in ((1, -1), (-1, 1)):
        images = functional.conv2d(images, taps.view(1, 1, *shape).repeat(channels, 1, 1, 1), groups=channels)
    return images


def pixelate(images: Tensor, share: float, _: torch.Generator) -> Tensor:
    block = max(2, round(2 * _scale(images)))
    blocky = functional.interpolate(functional.avg_pool2d(images, block, ceil_mode=True), scale_factor=float(block))
    return torch.lerp(images, blocky[:, :, : images.shape[2], : images.shape[3]], share)


def contrast(images: Tensor, kept: float, _: torch.Generator) -> Tensor:
    return torch.lerp(images.mean((2, 3), keepdim=True), images, kept)


CORRUPTIONS: dict[str, tuple[Callable[[Tensor, float, torch.Generator], Tensor], tuple[float, float, float]]] = {
    "noise": (noise, (0.02, 0.05, 0.1)),
    "speckles": (speckles, (0.005, 0.02, 0.05)),
    "blur": (blur, (0.45, 0.7, 1.0)),
    "pixelation": (pixelate, (0.35, 0.7, 1.0)),
    "JPEG": (lambda images, quality, _: jpeg(images, quality), (75, 40, 15)),
    "contrast": (contrast, (0.65, 0.4, 0.2)),
    "brightness": (lambda images, added, _: images + added, (0.1, 0.25, 0.4)),
}


TRAINED_KINDS = ("noise", "blur", "contrast", "brightness")  # hardening never sees the others, so they are a fair test


def blotches(images: Tensor, generator: torch.Generator) -> Tensor:
    """Smooth coloured noise, which is none of the probe's kinds. Training on it carries over to many others."""
    grain = (0.25 + 0.5 * float(torch.rand((), generator=generator))) / _scale(images)
    coarse = [max(2, round(grain * side)) for side in images.shape[2:]]
    field = _random(torch.randn, (*images.shape[:2], *coarse), images, generator)
    strength = 0.08 * _random(torch.rand, (len(images), 1, 1, 1), images, generator)
    return (images + strength * functional.interpolate(field, images.shape[2:], mode="bicubic")).clamp(0, 1)


def corrupt(images: Tensor, name: str, severity: int, generator: torch.Generator) -> Tensor:
    """Rounded to 8 bits, as a real image would be."""
    function, amounts = CORRUPTIONS[name]
    return (function(images, amounts[severity], generator).clamp(0, 1) * 255).round() / 255
