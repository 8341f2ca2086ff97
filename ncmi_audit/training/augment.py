"""Augmentation of whole batches on the device, and the choice of what suits the data."""

import re
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ncmi_audit.data.crops import SMALLEST_AREA
from ncmi_audit.data.pixels import unit_pixels
from ncmi_audit.errors import AuditError, listing
from ncmi_audit.measures.statistics import standard_error

_SMALL_SIDE = 96
_KEPT_ACCURACY = 0.9
_JUDGED_AT_ONCE = 64


def _draw(images: Tensor, columns: int, generator: torch.Generator) -> Tensor:
    draws = torch.rand(len(images), columns, generator=generator, pin_memory=images.is_cuda)
    return draws.to(images.device, non_blocking=True)


def flip(images: Tensor, generator: torch.Generator) -> Tensor:
    return torch.where(_draw(images, 1, generator).view(-1, 1, 1, 1) < 0.5, images.flip(3), images)


def shift(images: Tensor, generator: torch.Generator) -> Tensor:
    """Pad by an eighth and crop at random."""
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // 8)
    windows = functional.pad(images, (pad,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = (_draw(images, 2, generator) * (2 * pad + 1)).long().unbind(1)
    return windows[torch.arange(count, device=images.device), :, top, left]


def zoom(images: Tensor, generator: torch.Generator) -> Tensor:
    """A random crop of 35 to 100 % of the area, scaled back up."""
    draws = _draw(images, 4, generator)
    side = (SMALLEST_AREA + (1 - SMALLEST_AREA) * draws[:, :1]).sqrt()
    aspect = (4 / 3) ** (draws[:, 1:2] - 0.5)
    extent = torch.cat([side * aspect, side / aspect], 1).clamp(max=1)
    theta = torch.cat([extent.diag_embed(), ((2 * draws[:, 2:] - 1) * (1 - extent))[:, :, None]], 2)
    grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
    return functional.grid_sample(unit_pixels(images), grid, padding_mode="border", align_corners=False)


AUGMENTATIONS = {"shift": shift, "zoom": zoom, "flip": flip}


def augment(images: Tensor, names: list[str], generator: torch.Generator) -> Tensor:
    for name in names:
        images = AUGMENTATIONS[name](images, generator)
    return images


@torch.no_grad()
def _harmless(names: list[str], images: Tensor, labels: Tensor, model: Callable[[Tensor], Tensor]) -> list[str]:
    """Those that keep most of a model's accuracy. Each is tried on more images only while that is in doubt."""

    def right(rows: Tensor, applied: list[str]) -> np.ndarray:
        return (model(augment(images[rows], applied, generator)).argmax(1).cpu() == labels[rows]).numpy()

    generator = torch.Generator().manual_seed(0)
    leads = dict.fromkeys(names, np.empty(0))
    in_doubt = names
    for rows in torch.randperm(len(images), generator=generator).split(_JUDGED_AT_ONCE):
        needed = _KEPT_ACCURACY * right(rows, [])
        leads |= {name: np.append(leads[name], right(rows, [name]) - needed) for name in in_doubt}
        in_doubt = [name for name in in_doubt if abs(leads[name].mean()) < 2.5 * standard_error(leads[name])]
        if not in_doubt:
            break
    return [name for name in names if leads[name].mean() >= 0]


def choose(
    asked: list[str] | None,
    images: Tensor,
    labels: Tensor,
    classes: list[str],
    model: Callable[[Tensor], Tensor] | None,
    photos: bool = False,
) -> list[str]:
    """What was asked for; else what leaves the classes' meaning, and a trained `model`'s accuracy, alone.

    `photos` says that the files are larger than the model's input.
    """
    if asked is not None:
        if unknown := set(asked) - {*AUGMENTATIONS, "none"}:
            raise AuditError(f"There is no augmentation {listing(unknown)}.", "Choose from none, shift, zoom, flip.")
        return [name for name in asked if name != "none"]
    names = ["zoom" if photos or max(images.shape[2:]) > _SMALL_SIDE else "shift"]
    symbols = all(len(name) == 1 or re.fullmatch(r"(digit|letter)?[ _]?(\d+|\w)", name, re.I) for name in classes)
    sided = any(re.search(r"(?<![a-z])(left|right)", name, re.I) for name in classes)
    grey = bool((images == images[:, :1]).all())  # most often writing or a scan, where sides matter
    if not (symbols or sided or grey):
        names.append("flip")
    return _harmless(names, images, labels, model) if model else names
