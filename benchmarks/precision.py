"""What the faster ways of scoring on a GPU would do to the figures: TF32, half precision and GPU JPEG decoding.

The model is the CIFAR-100 ResNet-56, on the test set saved as JPEG. Each way is held against float32 and Pillow.
"""

import io
import json
from contextlib import nullcontext

import numpy as np
import torch
from common import CIFAR100_TEST, opened, rows, seconds, shared
from PIL import Image
from torchvision.io import decode_jpeg

from ncmi_audit import toolkit


def as_jpeg(file):
    Image.open(io.BytesIO(file)).convert("RGB").save(saved := io.BytesIO(), "JPEG", quality=95)
    return saved.getvalue()


def measure(device):
    files, labels, names = rows("cifar100", "test")
    count = len(files) if device == "cuda" else 200
    files = list(map(as_jpeg, files[:count]))
    by_pillow = torch.from_numpy(np.stack([Image.open(io.BytesIO(file)) for file in files])).permute(0, 3, 1, 2)
    encoded = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
    by_device = torch.stack([i for s in range(0, count, 200) for i in decode_jpeg(encoded[s : s + 200], device=device)])
    stated = json.loads(shared("expected.json").read_text())["cifar100_resnet56.pt"]
    flags = {"arch": "resnet56", "mean": stated["mean"], "std": stated["std"], "device": device}
    with opened(shared("models/cifar100_resnet56.pt"), data=shared(CIFAR100_TEST), **flags) as (_, model):
        labels = torch.tensor([model.class_map.outputs[names[label]] for label in labels[:count]])

        def scored(images, mode):
            images = images.to(device)
            with mode:
                logits = model(images).cpu()
                return logits, min(seconds(lambda: model(images).cpu()) for _ in range(3))

        exact, exact_seconds = scored(by_pillow, nullcontext())
        ways = {
            "TF32": scored(by_pillow, toolkit.fast_arithmetic(model.device)),
            "float16": scored(by_pillow, torch.autocast(device, torch.float16)),
            "bfloat16": scored(by_pillow, torch.autocast(device, torch.bfloat16)),
            "JPEG decoded on the device": scored(by_device, nullcontext()),
        }
    before = toolkit.measure(exact, labels)
    return {
        name: {
            "flips": int((logits.argmax(1) != exact.argmax(1)).sum()),
            "top-1 change, points": round(100 * (before.error - toolkit.measure(logits, labels).error), 2),
            "NCMI change, %": round(100 * (toolkit.measure(logits, labels).ncmi / before.ncmi - 1), 4),
            "network, times as fast": round(exact_seconds / taken, 2),
        }
        for name, (logits, taken) in ways.items()
    } | {"images": count}
