"""What other tools' files say about a model's preprocessing and classes."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import Preparation, parse
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import names_in_order, read_text
from ncmi_plugins.models.transforms import from_processor_config, from_timm

_PIXEL_FORMATS = {"gray8": "grey", "rgb8": "rgb", "bgr8": "bgr"}
_PIXEL_RANGES = {
    "nominalrange_0_255": (0, 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (-1, 1),
    "nominalrange_16_235": (16, 235),
}
CLASS_KEYS = ("classes", "class_names", "labels", "label_names", "names", "id2label", "categories", "class_to_idx")


def refuse_lfs_pointer(path: Path) -> None:
    if not path.is_file():
        raise AuditError(f"There is no file {path}.", "Check the path to the model.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise AuditError(f"{path} is a Git LFS pointer, not the model itself.", "Run `git lfs pull`.")


def _standard_image(values: dict[str, str]) -> dict[str, Any]:
    """ONNX's own Image.* keys."""
    found: dict[str, Any] = {"color": _PIXEL_FORMATS.get(values.get("image.bitmappixelformat", "").lower())}
    if bounds := _PIXEL_RANGES.get(values.get("image.nominalpixelrange", "").lower()):
        low, high = bounds
        found |= {"mean": [-low / (high - low)], "std": [1 / (high - low)]}
    return found


def _ultralytics(values: dict[str, Any]) -> dict[str, Any]:
    """It scales the shorter side to `imgsz` and crops the centre, and its classifiers take RGB in [0, 1]."""
    if "imgsz" not in values:
        return {}
    found = {"size": values["imgsz"]}
    if values.get("task") == ["classify"]:
        found |= {"mean": [0], "std": [1], "color": "rgb", "resize": "crop", "crop": 1, "interpolation": "bilinear"}
    return found


def from_properties(properties: dict[str, str], origin: str) -> Preparation:
    """ONNX has a standard for few of these, but exporters agree on some names."""
    texts = {key.lower(): text for key, text in properties.items()}
    values = {}
    for key, text in texts.items():
        try:
            values[key] = ast.literal_eval(text[:10_000_000])
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            values[key] = [part.strip() for part in re.split("\n" if "\n" in text else ",", text.strip())]
    lists = (names_in_order(values.get(key)) for key in CLASS_KEYS)
    mean, std = (values.get(name, values.get(f"image_{name}")) for name in ("mean", "std"))
    normalisation = {"mean": mean, "std": std} if mean is not None and std is not None else {}
    classes = next((names for names in lists if names and len(names) > 1), None)
    stated = _standard_image(texts) | _ultralytics(values) | normalisation | {"classes": classes}
    return parse(Preparation, {name: value for name, value in stated.items() if value is not None}, origin)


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


def from_sidecars(folder: Path, findings: list[Finding]) -> dict[str, Preparation]:
    """The files that Hugging Face and timm save beside a model, the most trusted first."""
    if folder.name == "onnx" and not (folder / "config.json").exists():  # a hub repository's layout
        folder = folder.parent
    stated = {}
    config = read_json(folder / "config.json")
    if processor := read_json(path := folder / "preprocessor_config.json"):
        stated[path.name] = from_processor_config(processor, str(path), findings)
    if names := names_in_order(config.get("id2label")):
        stated["config.json"] = Preparation(classes=names)
    if isinstance(config.get("pretrained_cfg"), dict):
        stated["timm config"] = from_timm(config | config["pretrained_cfg"], str(folder / "config.json"), findings)
    return stated
