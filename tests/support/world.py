"""A small world to test in: noisy copies of a picture for each class, and a tiny network trained on them."""

import copy
import warnings
from functools import cache

import numpy as np
import onnx
import torch
from PIL import Image
from torch import nn

from tests.support.oracle import oracle

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
STATED = {"mean": 0.5, "std": 0.5}
SIDE = 8


def draw(per_class, seed=0, classes=6):
    """N×H×W×3 pixels and their labels, class by class."""
    pictures = np.random.default_rng(7).normal(size=(classes, 2, 2, 3)).repeat(SIDE // 2, 1).repeat(SIDE // 2, 2)
    labels, random = np.repeat(np.arange(classes), per_class), np.random.default_rng([seed, 1])
    blotches = random.normal(size=(len(labels), 2, 2, 3)).repeat(SIDE // 2, 1).repeat(SIDE // 2, 2)
    pixels = 128 + 22 * pictures[labels] + 26 * blotches + random.normal(0, 8, blotches.shape)
    return pixels.clip(0, 255).round().astype(np.uint8), labels


def as_inputs(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1


def tiny(num_classes=6):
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
def _trained(classes, steps):
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        network, (images, labels) = tiny(classes), draw(8000 // classes, 99, classes)
        inputs, labels, optimizer = as_inputs(images), torch.from_numpy(labels), torch.optim.Adam(network.parameters())
        for step in range(steps):
            optimizer.param_groups[0]["lr"], batch = 4e-3 * (1 - step / steps), torch.randint(len(labels), (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[batch]), labels[batch]).backward()
            optimizer.step()
    network.zero_grad()
    return network.eval()


def trained(classes=6, steps=150):
    """It takes pixels in [-1, 1]."""
    return copy.deepcopy(_trained(classes, steps))


class Wrapped(nn.Module):
    """The trained network between two functions."""

    def __init__(self, before=None, after=None, classes=6):
        super().__init__()
        self.network, self.before, self.after = trained(classes), before or nn.Identity(), after or nn.Identity()

    def forward(self, x):
        return self.after(self.network(self.before(x)))


def logits_of(images, network=None):
    with torch.no_grad():
        return (network or trained())(as_inputs(images)).numpy()


def truth(images, labels, network=None):
    return oracle(logits_of(images, network), labels)


def export(module, path, example=None, free=True, metadata=None, outputs=("scores",), **options):
    example = torch.zeros(1, 3, SIDE, SIDE) if example is None else example
    axes = {name: {0: "n"} for name in ("images", *outputs)} if free is True else free or None
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["images"], "output_names": list(outputs), "dynamic_axes": axes}
        torch.onnx.export(module.eval(), (example,), path, dynamo=False, **{"opset_version": 17} | names | options)
    if metadata:
        model = onnx.load(path)
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, path)
    return path


def write_folder(folder, images, labels, names=NAMES):
    """Returns each file's path within the folder."""
    paths = [f"{names[label]}/{index:04d}.png" for index, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / path)
    return paths
