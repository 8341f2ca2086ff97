"""A small world to test in: noisy copies of a picture for each class, and a tiny network trained on them."""

import copy
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
STATED: dict[str, Any] = {"mean": 0.5, "std": 0.5}
SIDE = 8


def draw(per_class: int, seed: int = 0, classes: int = 6) -> tuple[np.ndarray, np.ndarray]:
    """N×H×W×3 pixels and their labels, class by class."""
    pictures = np.random.default_rng(7).normal(size=(classes, 2, 2, 3)).repeat(SIDE // 2, 1).repeat(SIDE // 2, 2)
    labels = np.repeat(np.arange(classes), per_class)
    random = np.random.default_rng([seed, 1])
    blotches = random.normal(size=(len(labels), 2, 2, 3)).repeat(SIDE // 2, 1).repeat(SIDE // 2, 2)
    pixels = 128 + 22 * pictures[labels] + 26 * blotches + random.normal(0, 8, blotches.shape)
    return pixels.clip(0, 255).round().astype(np.uint8), labels


def as_inputs(images: np.ndarray) -> Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1


def tiny(num_classes: int = 6) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 48, 3, 2, 1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(48 * 4, num_classes),
    )


@cache
def _trained(classes: int, steps: int) -> nn.Module:
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        network = tiny(classes)
        images, truth = draw(8000 // classes, 99, classes)
        inputs = as_inputs(images)
        labels = torch.from_numpy(truth)
        optimizer = torch.optim.Adam(network.parameters())
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / steps)
            batch = torch.randint(len(labels), (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[batch]), labels[batch]).backward()
            optimizer.step()
    network.zero_grad()
    return network.eval()


def trained(classes: int = 6, steps: int = 150) -> nn.Module:
    """It takes pixels in [-1, 1]."""
    return copy.deepcopy(_trained(classes, steps))


def export(module: nn.Module, path: Path | str, example: Tensor | None = None, **options: Any) -> None:
    """With an input named `images`. `options` are those of `torch.onnx.export`."""
    example = torch.zeros(1, 3, SIDE, SIDE) if example is None else example
    with warnings.catch_warnings(action="ignore"):
        options = {"opset_version": 17, "input_names": ["images"], **options}
        torch.onnx.export(module.eval(), (example,), path, dynamo=False, **options)


def write_folder(folder: Path, images: np.ndarray, labels: np.ndarray, names: Sequence[str] = NAMES) -> list[str]:
    """Returns each file's path within the folder."""
    paths = [f"{names[label]}/{index:04d}.png" for index, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / path)
    return paths
