"""The built-in networks, for images of about 32 pixels."""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [_conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*_unit(inputs, outputs, 1, stride)[:2] if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet(nn.Module):
    """He et al.'s CIFAR ResNet, with 1×1 convolutions on the shortcuts that shrink."""

    def __init__(self, depth: int, num_classes: int, in_chans: int = 3) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            rest = [Block(outputs, outputs, 1) for _ in range((depth - 2) // 6 - 1)]
            return nn.Sequential(Block(inputs, outputs, outputs // inputs), *rest)

        self.conv1 = _conv(in_chans, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.fc = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu_()))).mean((2, 3)))


class WideBlock(nn.Module):
    """Pre-activation."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = _conv(outputs, outputs)
        self.shortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        return self.conv2(self.bn2(self.conv1(active)).relu_()) + (self.shortcut(active) if self.shortcut else x)


class Pooled(nn.Module):
    """Features, a global mean and a linear head."""

    def __init__(self, layers: list[nn.Module], width: int, num_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers)
        self.fc = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x).mean((2, 3)))


def wrn_28_10(num_classes: int, in_chans: int = 3) -> nn.Module:
    layers: list[nn.Module] = [_conv(in_chans, 16)]
    for inputs, width, stride in ((16, 160, 1), (160, 320, 2), (320, 640, 2)):
        layers += [WideBlock(inputs, width, stride), *(WideBlock(width, width, 1) for _ in range(3))]
    return Pooled([*layers, nn.BatchNorm2d(640), nn.ReLU()], 640, num_classes)


def vgg13(num_classes: int, in_chans: int = 3) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, width in ((in_chans, 64), (64, 128), (128, 256), (256, 512), (512, 512)):
        layers += [*_unit(inputs, width), *_unit(width, width), nn.MaxPool2d(2, ceil_mode=True)]
    return Pooled(layers[:-1], 512, num_classes)


def small_cnn(num_classes: int, in_chans: int = 3) -> nn.Module:
    layers = _unit(in_chans, 32, 2, 2)
    for inputs, width in ((32, 48), (48, 96), (96, 192)):
        layers += [*_unit(inputs, width), nn.MaxPool2d(2, ceil_mode=True)]
    return Pooled(layers[:-1], 192, num_classes)


BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    **{f"resnet{depth}": partial(ResNet, depth) for depth in (20, 32, 56, 110)},
    "vgg13": vgg13,
    "wrn-28-10": wrn_28_10,
    "small-cnn": small_cnn,
}


def built_in_name(name: str) -> str | None:
    """ResNet-20, resnet_20 and cifar_resnet20 are all resnet20."""
    plain = re.sub(r"^cifar\d*[-_]|[-_]", "", name.lower())
    return next((known for known in BUILT_IN if known.replace("-", "") == plain), None)
