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


# Hardening never sees the other kinds, so they are a fair test.
TRAINED_KINDS = ("noise", "speckles", "blur", "contrast", "brightness")


def _coarse_size(images: Tensor, least: float, most: float, generator: torch.Generator) -> list[int]:
    """A random resolution, between two shares of that of a 32-pixel image."""
    share = (least + (most - least) * float(torch.rand((), generator=generator))) / _scale(images)
    return [max(2, round(share * side)) for side in images.shape[2:]]


def _smooth_noise(images: Tensor, channels: int, finest: float, most: float, generator: torch.Generator) -> Tensor:
    """For each image a random field, with a random strength of up to `most`."""
    shape = (len(images), channels, *_coarse_size(images, 0.25, finest, generator))
    field = functional.interpolate(_random(torch.randn, shape, images, generator), images.shape[2:], mode="bicubic")
    return most * _random(torch.rand, (len(images), 1, 1, 1), images, generator) * field


def distort(images: Tensor, generator: torch.Generator) -> Tensor:
    """Coloured blotches, or a loss of resolution and a fine warp. These are none of the probe's kinds, and training
    on them carries over to kinds that were never seen."""
    choice = int(torch.randint(3, (), generator=generator))
    if choice == 0:
        return (images + _smooth_noise(images, images.shape[1], 0.75, 0.08, generator)).clamp(0, 1)
    small = functional.interpolate(
        images, _coarse_size(images, 0.4, 0.72 if choice == 1 else 1, generator), mode="bilinear"
    )
    images = functional.interpolate(small, images.shape[2:], mode="bicubic").clamp(0, 1)
    grid = functional.affine_grid(torch.eye(2, 3).to(images).expand(len(images), 2, 3), list(images.shape), False)
    warp = _smooth_noise(images, 2, 1, 0.05 * _scale(images) * 32 / min(images.shape[2:]), generator)
    return functional.grid_sample(images, grid + warp.permute(0, 2, 3, 1), "nearest", "border", align_corners=False)


def corrupt(images: Tensor, name: str, severity: int, generator: torch.Generator) -> Tensor:
    """Rounded to 8 bits, as a real image would be."""
    function, amounts = CORRUPTIONS[name]
    return (function(images, amounts[severity], generator).clamp(0, 1) * 255).round() / 255
