"""A complete way of feeding a model, and the ones worth trying when nothing says which."""

import shlex
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from ncmi_audit.contracts import ModelFacts
from ncmi_audit.data.arrays import unit_scale
from ncmi_audit.data.geometry import Geometry, size_of
from ncmi_audit.errors import AuditError
from ncmi_audit.options import Preparation, flag

Normalisation = tuple[str, tuple[float, ...], tuple[float, ...], bool]  # name, mean, std, BGR
_RAW = (1 / 255,)
_USUAL: list[Normalisation] = [
    ("ImageNet mean and std", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), False),
    ("[0, 1]", (0.0,), (1.0,), False),
    ("[-1, 1]", (0.5,), (0.5,), False),
    ("0-255", (0.0,), _RAW, False),
    ("Caffe BGR", (103.939 / 255, 116.779 / 255, 123.68 / 255), _RAW, True),
]
# Not CIFAR-10's true std, but the one that much training code uses.
_CIFAR: Normalisation = (
    "the customary CIFAR-10 mean and std",
    (0.4914, 0.4822, 0.4465),
    (0.2023, 0.1994, 0.201),
    False,
)
_LARGEST_NATIVE_SIDE = 512
_FITS = {
    "stretch": "plain resize",
    "crop": "centre crop of {:.3g}",
    "squash": "plain resize and a centre crop of {:.3g}",
    "border": "a resize within borders and a centre crop of {:.3g}",
}


@dataclass(frozen=True)
class Recipe:
    geometry: Geometry
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    layout: str = "chw"
    name: str = field(default="", compare=False)

    def settings(self) -> dict[str, Any]:
        """The options that pin this recipe."""
        shape = self.geometry
        values = {
            "mean": list(self.mean),
            "std": list(self.std),
            "size": list(shape.size),
            "resize": shape.resize,
            "crop": shape.crop if shape.resize != "stretch" else None,
            "crop_offset": "down" if shape.crop_offset == "down" else None,
            "interpolation": shape.interpolation,
            "color": "grey" if shape.grey else "bgr" if self.bgr else "rgb",
            "layout": self.layout,
            "preprocess": shape.preprocess,
        }
        return {name: value for name, value in values.items() if value is not None}

    def describe(self) -> str:
        shape = self.geometry
        numbers = f"mean {_joined(self.mean, 4)}, std {_joined(self.std, 4)}"
        fit = shape.preprocess or _FITS[shape.resize].format(shape.crop)
        parts = [self.name or numbers, f"{shape.size[0]}×{shape.size[1]} by {fit}"]
        extras = {"grey": shape.grey, "BGR": self.bgr and "BGR" not in self.name, "channels last": self.layout == "hwc"}
        return ", ".join(parts + [word for word, holds in extras.items() if holds])


def _joined(values: Any, digits: int = 8) -> str:
    return ",".join(f"{value:.{digits}g}" for value in values)


def as_flags(settings: dict[str, Any]) -> str:
    words = [(flag(name), _joined(v) if isinstance(v, list) else str(v)) for name, v in settings.items()]
    return shlex.join(word for pair in words for word in pair)


def _border(stated: dict[str, Any]) -> tuple[int, ...]:
    """The mean colour, as timm has it."""
    mean, _ = unit_scale(stated.get("mean", [0.0]), stated.get("std", [1.0]))
    return tuple(round(255 * value) for value in (mean * 3)[:3])[:: -1 if stated.get("color") == "bgr" else 1]


def geometries(facts: ModelFacts, stated: dict[str, Any], pictures: list) -> list[Geometry]:
    seen = {size_of(picture) for picture in pictures}
    native = next(iter(seen)) if len(seen) == 1 and max(max(seen)) <= _LARGEST_NATIVE_SIDE else None
    if facts.size and stated.get("size", facts.size) != facts.size:
        raise AuditError(
            f"The model takes {facts.size[0]}×{facts.size[1]} images, but the stated size is {stated['size']}.",
            "Leave --size out, or state the model's size.",
        )
    known = facts.size or stated.get("size")
    usual = facts.usual_size or (None if native and max(native) <= 96 else (224, 224))
    sizes = [known] if known else [size for size in dict.fromkeys([native, usual]) if size]
    if "color" in stated or facts.channels:
        greys = [stated["color"] == "grey" if "color" in stated else facts.channels == 1]
    else:
        greys = [False, True]
    found = []
    for size, grey in product(sizes, greys):
        fits = [
            (stated.get("resize", "crop"), crop) for crop in ([stated["crop"]] if "crop" in stated else [0.875, 1.0])
        ]
        if stated.get("resize") == "stretch" or (seen == {size} and not {"crop", "resize"} & stated.keys()):
            fits = [("stretch", 1.0)]
        elif not {"crop", "resize"} & stated.keys():
            same_shape = all(height * size[1] == width * size[0] for height, width in seen)
            fits = [*fits[: 1 if same_shape else 2], ("stretch", 1.0)]  # a full crop would be the same picture
        interpolation = stated.get("interpolation", "bilinear")
        for resize, crop in fits:
            offset = "nearest" if resize == "stretch" else stated.get("crop_offset", "nearest")
            border = _border(stated) if resize == "border" else (0, 0, 0)
            found.append(Geometry(size, grey, resize, crop, interpolation, stated.get("preprocess"), offset, border))
    return found


def own_normalisation(geometry: Geometry, pictures: list) -> Normalisation:
    moments = []
    for picture in pictures:
        pixels = geometry.apply(picture)
        values = pixels.reshape(len(pixels), -1) / (255 if pixels.dtype == np.uint8 else 1)
        moments.append([values.mean(1), (values**2).mean(1)])
    mean, square = np.array(moments, np.float64).mean(0)
    std = np.sqrt((square - mean**2).clip(min=1e-6))
    return "the data's own mean and std", tuple(mean.round(4).tolist()), tuple(std.round(4).tolist()), False


def usual_normalisations(facts: ModelFacts, geometry: Geometry, pictures: list) -> list[Normalisation]:
    if facts.input_range:
        low = facts.input_range[0]
        return [(f"whole numbers from {low}", (-low / 255,), _RAW, False)]
    usual = [_USUAL[0], own_normalisation(geometry, pictures), *_USUAL[1:]]
    usual += [_CIFAR] if geometry.size == (32, 32) else []
    return [entry for entry in usual if len(entry[1]) == 1 or not geometry.grey]


def recipes(facts: ModelFacts, stated: dict[str, Any], pictures: list) -> list[Recipe]:
    """Every usual recipe that agrees with what is stated, the most usual first."""
    found = []
    for geometry in geometries(facts, stated, pictures):
        if "mean" in stated:
            mean, std = unit_scale(stated["mean"], stated["std"])
            if geometry.grey and (len(set(mean)) > 1 or len(set(std)) > 1):
                continue
            keep = 1 if geometry.grey else 3
            normalisations = [("", tuple(mean[:keep]), tuple(std[:keep]), False)]
        else:
            normalisations = usual_normalisations(facts, geometry, pictures)
        layouts = [stated["layout"]] if "layout" in stated else facts.layouts[: 1 if geometry.grey else None]
        for (name, means, stds, bgr), layout in product(normalisations, layouts):
            recipe = Recipe(geometry, means, stds, bgr, layout, name)
            found.append(replace(recipe, bgr=stated["color"] == "bgr") if "color" in stated else recipe)
    if not found:
        raise AuditError("The model takes grey images, but the mean and std are for colour.", "Give one number each.")
    return list(dict.fromkeys(found))


def prepared(preparation: Preparation, image: Image.Image) -> np.ndarray:
    """The C×H×W input that a model would get for an image, under a preparation that states its size, mean and std."""
    recipe = recipes(ModelFacts("", "", channels=3), preparation.given(), [image])[0]
    pixels = recipe.geometry.apply(image)[:: -1 if recipe.bgr else 1] / 255
    return (pixels - np.reshape(recipe.mean, (-1, 1, 1))) / np.reshape(recipe.std, (-1, 1, 1))
