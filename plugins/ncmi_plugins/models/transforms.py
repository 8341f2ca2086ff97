"""The preprocessing of timm and transformers, read from their configs and checked against their own transforms.

What is not understood, or gives other pixels than the library does, states nothing.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import Preparation, parse
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import names_in_order, prepared

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_TIMM_MODES = {"center": "crop", "squash": "squash", "border": "border"}
_TOLERANCE = 0.01  # of the input's spread; two libraries' filters round a little differently
# These resize, crop the centre, rescale and normalise, with any departures handled below.
_PLAIN = {
    *("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1", "MobileNetV2", "MobileViT"),
    *("PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"),
}
_PLAIN_KEYS = {"image_mean", "image_std", "size", "crop_size", "resample", "rescale_factor"} | {
    f"do_{step}" for step in ("resize", "center_crop", "rescale", "normalize", "convert_rgb")
}
Transform = Callable[[Image.Image], Any]


def sample_photo() -> Image.Image:
    """One that comes with scikit-learn, cut to odd sides so that rounding shows."""
    spec = find_spec("sklearn")
    assert spec and spec.origin
    with Image.open(Path(spec.origin).parent / "datasets/images/china.jpg") as photo:
        return photo.crop((0, 0, 607, 427))


def _checked(
    read: Callable[[], dict], transform: Transform | None, origin: str, findings: list[Finding]
) -> Preparation:
    try:
        preparation = parse(Preparation, read(), origin)
        if transform:
            photo = sample_photo()
            ours, theirs = prepared(preparation, photo), np.asarray(transform(photo))
            if ours.shape != theirs.shape or not np.abs(ours - theirs).mean() <= _TOLERANCE * theirs.std():
                raise ValueError("as read here, it gives other pixels than the library's own transform")
    except Exception as error:  # a config can hold anything, and so make its library fail in any way
        reason = error.cause if isinstance(error, AuditError) else brief(error)
        finding = Finding(
            level="warning",
            title="The model's own preprocessing was not understood",
            detail=f"{origin} was passed over: {reason.rstrip('.')}.",
            action="Give that preprocessing with --preprocess file.py:function, or with --mean, --std and --size.",
        )
        findings.append(finding)
        return Preparation()
    return preparation


def _timm_values(config: dict[str, Any]) -> dict[str, Any]:
    if "input_size" not in config:
        return {"mean": config["mean"], "std": config["std"]}
    channels, *size = config["input_size"]
    share = config.get("crop_pct") or 0.875
    return {
        "mean": config["mean"],
        "std": config["std"],
        "size": size,
        "resize": _TIMM_MODES[config.get("crop_mode") or "center"],
        "crop": size[0] / math.floor(size[0] / share) if size[0] == size[1] else share,
        "interpolation": config.get("interpolation") or "bicubic",
        "color": {1: "grey", 3: "rgb"}[channels],
    }


def timm_transform(config: dict[str, Any]) -> Transform:
    def transform(image: Image.Image) -> Any:
        from timm.data import create_transform, resolve_data_config

        settings = resolve_data_config(pretrained_cfg=config)
        return create_transform(**settings)(image.convert("L") if settings["input_size"][0] == 1 else image)

    return transform


def from_timm(config: dict[str, Any], origin: str, findings: list[Finding]) -> Preparation:
    transform = timm_transform(config) if "input_size" in config else None
    preparation = _checked(lambda: _timm_values(config), transform, origin, findings)
    names = names_in_order(config.get("label_names"))
    return preparation.model_copy(update={"classes": names}) if names else preparation


def _sides(size: Any, square: bool) -> tuple[tuple[int, int], bool]:
    """Height and width, and whether they stand for the shorter side. Old configs give a bare number."""
    if isinstance(size, int):
        return (size, size), not square
    if size.get("longest_edge"):
        raise ValueError("it bounds the longer side")
    return ((size["height"], size["width"]), False) if size.get("height") else ((size["shortest_edge"],) * 2, True)


def _processor_geometry(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    if not config.get("do_resize", True):
        raise ValueError("it does not resize")
    scaled, shorter = _sides(config["size"], square=kind in ("Beit", "DeiT", "Pvt", "Segformer", "Siglip", "ViT"))
    crops = config.get("do_center_crop", kind not in ("Beit", "EfficientNet")) and config.get("crop_size")
    size = _sides(config["crop_size"], square=True)[0] if crops else scaled
    if kind == "ConvNext" and scaled[0] >= 384:
        shorter = False
    elif kind in ("ConvNext", "PoolFormer"):
        share = config.get("crop_pct") or (0.875 if kind == "ConvNext" else 0.9)
        if kind == "PoolFormer" and not crops:
            raise ValueError("its size depends on the image")
        scaled, shorter = (int(scaled[0] / share),) * 2, True
    elif kind == "Levit" and shorter:
        scaled = (int(256 / 224 * scaled[0]),) * 2
    elif shorter and not crops:
        raise ValueError("its size depends on the image")
    if scaled == size and not shorter:
        return {"size": size, "resize": "stretch"}
    if not math.isclose(size[0] / scaled[0], size[1] / scaled[1]):
        raise ValueError("it crops the two sides differently")
    return {"size": size, "resize": "crop" if shorter else "squash", "crop": size[0] / scaled[0], "crop_offset": "down"}


def _processor_values(config: dict[str, Any]) -> dict[str, Any]:
    if isinstance(config.get("data_config"), dict):
        return _timm_values(config["data_config"])
    name = config.get("image_processor_type") or config.get("feature_extractor_type") or "unnamed"
    kind = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if name == "unnamed" and config.keys() <= _PLAIN_KEYS:  # as people write one by hand
        kind = "ViT"
    if kind not in _PLAIN or config.get("do_pad"):
        raise ValueError(f"its type, {name}, is not a known one")
    normalises = kind != "MobileViT" and config.get("do_normalize", True)
    mean, std = (np.ravel(config["image_mean"]), np.ravel(config["image_std"])) if normalises else np.array([[0], [1]])
    rescales = config.get("do_rescale", True)
    gain = 255 * config.get("rescale_factor", 1 / 255) if rescales else 255
    if kind == "EfficientNet":
        mean = mean + bool(rescales and config.get("rescale_offset"))
        std = std * np.ravel(config["image_std"]) if config.get("include_top", True) else std
    geometry = _processor_geometry(kind, config) if "size" in config else {}
    return geometry | {
        "mean": (mean / gain).tolist(),
        "std": (std / gain).tolist(),
        "interpolation": _FILTERS[config.get("resample", 2)],
        "color": "bgr" if config.get("do_flip_channel_order", kind == "MobileViT") else "rgb",
    }


def from_processor(processor: Any, origin: str, findings: list[Finding]) -> Preparation:
    def transform(image: Image.Image) -> Any:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    return _checked(lambda: _processor_values(processor.to_dict()), transform, origin, findings)


def from_processor_config(config: dict[str, Any], origin: str, findings: list[Finding]) -> Preparation:
    """Through transformers where that can build it, which fills in its type's defaults. It can name no code."""
    if isinstance(config.get("data_config"), dict):
        return from_timm(config["data_config"], origin, findings)
    name = str(config.get("image_processor_type") or config.get("feature_extractor_type")).removesuffix("Fast")
    name = name.replace("FeatureExtractor", "ImageProcessor")
    if name.removesuffix("ImageProcessor") in _PLAIN:
        with suppress(Exception):  # not installed, or broken
            import transformers

            return from_processor(getattr(transformers, name).from_dict(dict(config)), origin, findings)
    return _checked(lambda: _processor_values(config), None, origin, findings)
