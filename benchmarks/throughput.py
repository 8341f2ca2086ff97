"""Scoring ResNet-50 from JPEG folders, against the bare runtime on ready tensors and a tuned validation loop.

The weights are random and the photos generated, at ImageNet's usual 500×375: only speed is measured.
"""

import io
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from common import WORK, export, opened, seconds, table, write_folder
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

from ncmi_audit.data.pixels import Pixels
from ncmi_audit.devices import exact_arithmetic
from ncmi_audit.scoring.scorer import score

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def photos(count):
    def photo(random):
        smooth = Image.fromarray(random.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize(
            (500, 375), Image.Resampling.BICUBIC
        )
        grainy = np.asarray(smooth) + random.normal(0, 7, (375, 500, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=92)
        return file.getvalue()

    files = [photo(np.random.default_rng(seed)) for seed in range(64)] * (count // 64)
    return write_folder(WORK / f"data/generated-{count}", files, np.arange(count) % 8, list("01234567"))


def validation_loop(run, folder, device, batch, workers):
    """As timm does it: uint8 from the workers, pinned, and normalised on the device."""
    steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, STD))
    right = 0
    for images, labels in DataLoader(
        datasets.ImageFolder(folder, steps), batch, num_workers=workers, pin_memory=device == "cuda"
    ):
        inputs = images.to(device, non_blocking=True).float().sub_(mean).div_(std)
        right += (run(inputs).argmax(1).to(device) == labels.to(device, non_blocking=True)).sum()
    return int(right)


def compare(source, run, folder, count, device):
    flags = {"data": folder, "arch": "resnet50", "mean": MEAN, "std": STD, "crop": 0.875, "size": 224, "probes": "none"}
    with opened(source, device="auto" if device == "cuda" else "cpu", **flags) as (job, subject):
        # Each turn reads, decodes and runs every image, as the loop must.
        pixels = Pixels(job.images.audited, subject.recipe.geometry)
        subject.tried = None
        batch = subject.batch_size
        ready, cores = torch.randn(batch, 3, 224, 224, device=device), os.cpu_count()
        tunings = [
            (size, workers)
            for size in (batch, 4 * batch)[: 1 if device == "cuda" else 2]
            for workers in {cores // 2, cores, 0 if device == "cpu" else cores}
        ]
        best = min(tunings, key=lambda tuning: seconds(lambda: validation_loop(run, folder, device, *tuning)))
        contenders = [
            lambda: score(subject, pixels, job.workspace.scratch, job.ranks),
            lambda: [run(ready) for _ in range(count // batch)][-1].cpu(),
            lambda: validation_loop(run, folder, device, *best),
        ]
        ours, bare, loop = map(statistics.median, zip(*(list(map(seconds, contenders)) for _ in range(3)), strict=True))
    return {
        "ran on": f"{subject.model.facts.runtime}, {subject.device}",
        "images a second": count / ours,
        "of the bare runtime": bare / ours,
        "of the tuned loop": loop / ours,
    }


def run_session(session, inputs):
    """A batch on the GPU is read where it lies."""
    inputs = inputs.contiguous()
    binding = session.io_binding()
    binding.bind_input("images", inputs.device.type, 0, np.float32, inputs.shape, inputs.data_ptr())
    binding.bind_output(session.get_outputs()[0].name)
    if inputs.is_cuda:
        torch.cuda.current_stream().synchronize()
    session.run_with_iobinding(binding)
    return torch.from_numpy(binding.copy_outputs_to_cpu()[0])


def time_in_layout(network, device, layout):
    network.to(device, memory_format=layout)
    images = torch.randn(256 if device == "cuda" else 8, 3, 224, 224, device=device).contiguous(memory_format=layout)
    return min(seconds(lambda: network(images).cpu()) for _ in range(3))


def measure(device):
    count = 8192 if device == "cuda" else 128
    network, folder = models.resnet50().eval().requires_grad_(False), photos(count)
    with tempfile.TemporaryDirectory() as scratch, exact_arithmetic():
        weights, graph = Path(scratch, "resnet50.pt"), Path(scratch, "resnet50.onnx")
        torch.save(network.state_dict(), weights)
        export(network, 224, graph)
        layout = min((torch.channels_last, torch.contiguous_format), key=partial(time_in_layout, network, device))
        network.to(device, memory_format=layout)
        results = {
            "PyTorch": compare(weights, lambda x: network(x.contiguous(memory_format=layout)), folder, count, device)
        }
        providers = [("CUDAExecutionProvider", {"use_tf32": 0})] * (device == "cuda") + ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(graph, providers=providers)
        if device == "cuda" and session.get_providers()[0] == "CPUExecutionProvider":
            return results | {"ONNX": "skipped: onnxruntime-gpu cannot use CUDA here"}
        return results | {"ONNX": compare(graph, partial(run_session, session), folder, count, device)}


if __name__ == "__main__":
    body = [[name, *(f"{value:.2f}" for value in list(result.values())[1:])] for name, result in measure("cpu").items()]
    table(
        "ResNet-50 from JPEG folders", ["Runtime", "Images a second", "Of the bare runtime", "Of the tuned loop"], body
    )
