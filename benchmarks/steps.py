"""What a training step costs with the CMIC loss, against cross-entropy."""

import statistics

import torch
from common import seconds, table
from torchvision.models import resnet18

from ncmi_audit import CMICLoss
from ncmi_plugins.models.architectures import BUILT_IN


def ratio(network, classes, side, device, pairs):
    network = network.to(device, memory_format=torch.channels_last)
    images = torch.randn(64, 3, side, side, device=device).contiguous(memory_format=torch.channels_last)
    labels, optimizer = torch.randint(classes, (64,), device=device), torch.optim.SGD(network.parameters(), 1e-3, 0.9)

    def step(loss):
        for _ in range(20 if device == "cuda" else 1):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                logits = network(images)
            loss(logits.float(), labels).backward()
            optimizer.step()
        network.fc.bias.cpu()  # waits for the device

    cmic, plain = CMICLoss(classes), torch.nn.CrossEntropyLoss()
    step(cmic)
    return statistics.median(seconds(lambda: step(cmic)) / seconds(lambda: step(plain)) for _ in range(pairs))


def measure(device):
    return {
        "ResNet-32, 100 classes": ratio(BUILT_IN["resnet32"](100), 100, 32, device, 31),
        "ResNet-18, 1,000 classes": ratio(resnet18(), 1000, 224, device, 7),
    }


if __name__ == "__main__":
    table(
        "A step of 64 images",
        ["Network", "CMIC over CE"],
        [[name, f"{value:.3f}"] for name, value in measure("cpu").items()],
    )
