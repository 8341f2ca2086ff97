"""What other tools' files say about a model's preprocessing and classes."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import Preparation, parse
from ncmi_audit.toolkit import names_in_order, read_text

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
CLASS_KEYS = ("classes", "class_names", "labels", "label_names", "names", "id2label", "categories", "class_to_idx")


def _preparation(values: dict[str, Any], origin: str) -> Preparation:
    return parse(Preparation, {name: value for name, value in values.items() if value is not None}, origin)


def refuse_lfs_pointer(path: Path) -> None:
    if not path.is_file():
        raise AuditError(f"There is no file {path}.", "Check the path to the model.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise AuditError(f"{path} is a Git LFS pointer, not the model itself.", "Run `git lfs pull`.")


def from_properties(properties: dict[str, str], origin: str) -> Preparation:
    """ONNX metadata has no standard for these, but exporters agree on a few names."""
    values = {}
    for key, text in properties.items():
        try:
            values[key.lower()] = ast.literal_eval(text[:10_000_000])
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            values[key.lower()] = [part.strip() for part in re.split("\n" if "\n" in text else ",", text.strip())]
    lists = (names_in_order(values.get(key)) for key in CLASS_KEYS)
    mean, std = (values.get(name, values.get(f"image_{name}")) for name in ("mean", "std"))
    normalisation = {"mean": mean, "std": std} if mean is not None and std is not None else {}
    return _preparation(
        {"classes": next((names for names in lists if names and len(names) > 1), None), **normalisation}, origin
    )


def from_timm(config: dict[str, Any], origin: str) -> Preparation:
    squash = config.get("crop_mode") == "squash"
    values = {name: config.get(name) for name in ("mean", "std", "interpolation")} | {
        "size": config.get("input_size", [None])[1:] or None,
        "resize": "stretch" if squash else "crop",
        "crop": None if squash else min(1.0, config.get("crop_pct") or 0.875),
        "classes": names_in_order(config.get("label_names")),
    }
    return _preparation(values, origin)


def from_image_processor(config: dict[str, Any], origin: str) -> Preparation:
    def sides(size: Any) -> tuple[int, int] | None:
        if isinstance(size, dict):
            return (size["height"], size["width"]) if size.get("height") else sides(size.get("shortest_edge"))
        return (size, size) if size else None

    normalise = config.get("do_normalize", True) and config.get("image_mean") is not None
    mean, std = (config["image_mean"], config["image_std"]) if normalise else ([0.0], [1.0])
    mean, std = (value if isinstance(value, list) else [value] for value in (mean, std))
    gain = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    scaled = sides(config.get("size"))
    cropped = sides(config.get("crop_size")) if config.get("do_center_crop", True) else None
    values: dict[str, Any] = {"size": cropped or scaled}
    if scaled and cropped:
        values |= {"resize": "crop", "crop": min(1.0, cropped[0] / scaled[0])}
    elif scaled and config.get("crop_pct") and scaled[0] < 384:  # ConvNeXt's processor, which ResNet uses too
        values |= {"resize": "crop", "crop": config["crop_pct"]}
    elif scaled:
        values["resize"] = "stretch"
    values |= {
        "mean": [value / gain for value in mean],
        "std": [value / gain for value in std],
        "interpolation": _PILLOW_FILTERS.get(config.get("resample", -1)),
        "color": "bgr" if config.get("do_flip_channel_order") else None,
    }
    return _preparation(values, origin)


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise AuditError(
            f"{path}, beside the model, is not valid JSON: {brief(error)}", "Mend it or move it."
        ) from None
    return value if isinstance(value, dict) else {}


def from_sidecars(folder: Path) -> dict[str, Preparation]:
    """The files that Hugging Face and timm save beside a model, the most trusted first."""
    if folder.name == "onnx" and not (folder / "config.json").exists():  # a hub repository's layout
        folder = folder.parent
    stated = {}
    config = read_json(folder / "config.json")
    if processor := read_json(folder / "preprocessor_config.json"):
        stated["preprocessor_config.json"] = from_image_processor(processor, "preprocessor_config.json")
    if names := names_in_order(config.get("id2label")):
        stated["config.json"] = Preparation(classes=names)
    if isinstance(config.get("pretrained_cfg"), dict):
        stated["timm config"] = from_timm(config | config["pretrained_cfg"], "config.json")
    return stated
