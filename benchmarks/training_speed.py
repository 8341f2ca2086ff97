"""`train` against the loop that people write, for a ResNet-32 at batch 64 with the usual crop and flip.

On a CPU it trains on CIFAR-100 and compares accuracy too. On a GPU the images are generated, and only time counts.
"""

import os
import statistics

import numpy as np
import torch
from common import CIFAR100, WORK, audit, cifar100_part, scores, seconds, spread, table
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ncmi_audit.devices import has_bfloat16
from ncmi_plugins.models.architectures import BUILT_IN

RECIPE = {"lr": 0.05, "weight_decay": 5e-4, "train_batch_size": 64, "augment": "shift,flip", "loss": "ce", **CIFAR100}
TO_INPUT = [transforms.ToTensor(), transforms.Normalize(*(np.fromstring(v, sep=",") for v in CIFAR100.values()))]
AUGMENT = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]


class Arrays(Dataset):
    """As torchvision's CIFAR100 holds them."""

    def __init__(self, path, steps):
        with np.load(path) as file:
            self.images, self.labels = file["images"], file["labels"].tolist()
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def plain_loop(train, test, epochs, device, seed=0, tuned=False):
    """Seconds for a step, and top-1. `tuned` adds channels-last memory, and bfloat16 if the device has it."""
    torch.manual_seed(seed)
    layout = torch.channels_last if tuned else torch.contiguous_format
    network = BUILT_IN["resnet32"](100).to(device, memory_format=layout)
    workers = {"num_workers": os.cpu_count() // 2, "pin_memory": True, "persistent_workers": True}
    loader = DataLoader(
        Arrays(train, AUGMENT + TO_INPUT), 64, True, drop_last=True, **workers if device == "cuda" else {}
    )
    optimizer = torch.optim.SGD(network.parameters(), 0.05, 0.9, nesterov=True, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.05, epochs * len(loader), pct_start=0.15, cycle_momentum=False
    )

    def epoch():
        for images, labels in loader:
            with torch.autocast(device, torch.bfloat16, enabled=tuned and has_bfloat16(torch.device(device))):
                logits = network(images.to(device, non_blocking=True, memory_format=layout))
                loss = torch.nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        loss.item()

    step = min(seconds(epoch) for _ in range(epochs)) / len(loader)
    with torch.no_grad():
        batches = DataLoader(Arrays(test, TO_INPUT), 100)
        right = [network.eval()(images.to(device)).argmax(1).cpu() == labels for images, labels in batches]
    return step, torch.cat(right).float().mean().item()


def ours(train, test, epochs, device, seed=0):
    """The whole of its training, with the measures and checkpoints along the way, against the loop's best epoch."""
    flags = {"arch": "resnet32", "size": 32, "train": train, "data": test, "probes": "none", **RECIPE}
    record = audit(f"training-speed/{device}-{seed}", "train", epochs=epochs, device=device, seed=seed, **flags)
    (training,) = record["training"]
    return training["seconds"] / training["steps"], 1 - scores(record)["error"]


def generated(name, count):
    random = np.random.default_rng(count)
    WORK.mkdir(parents=True, exist_ok=True)
    images = random.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    np.savez(path := WORK / f"{name}.npz", images=images, labels=np.arange(count) % 100)
    return path


def measure(device):
    count, epochs = (12_800, 40) if device == "cuda" else (640, 1)
    train, test = generated("train", count), generated("test", 1000)
    own, _ = ours(train, test, epochs, device)
    plain, tuned = (plain_loop(train, test, 2, device, tuned=tuned)[0] for tuned in (False, True))
    return {"ms a step": 1000 * own, "times the plain loop": plain / own, "times the tuned loop": tuned / own}


def main():
    task = (cifar100_part("train-100", 0, 100), cifar100_part("held-50", 100, 150), 3, "cpu")
    runs = [(plain_loop(*task, seed), plain_loop(*task, seed, tuned=True), ours(*task, seed)) for seed in range(3)]
    names = ("Plain loop", "The same, channels last and in bfloat16 if the CPU has it", "`train`")
    body = [
        [name, f"{64 / statistics.median(step for step, _ in results):.0f}", spread([a for _, a in results], 1, 100)]
        for name, results in zip(names, zip(*runs, strict=True), strict=True)
    ]
    table("ResNet-32, three epochs of 10,000 images", ["Loop", "Images a second", "Top-1 %"], body)


if __name__ == "__main__":
    main()
