"""How time and memory grow, on generated data: whole processes, and the measures alone. Name jobs to run only some."""

import os
import subprocess
import sys

import numpy as np
import torch
from common import WORK, command, export, seconds, table

from ncmi_audit.measures.accumulator import measure


def pairwise_gamma(logits, labels):
    """Every pair, as matrix products in float32, which is as quick as that form gets."""
    log_p, total = logits.log_softmax(1), 0.0
    floored = log_p.clamp(min=-10)
    for rows in torch.arange(len(labels), device=logits.device).split(1000):
        total -= float(((log_p[rows].exp() @ floored.T) * (labels[rows, None] != labels)).sum())
    return total / len(labels) ** 2


def one_pass_speedup(device):
    labels = torch.arange(50_000, device=device) % 1000
    logits = 2 * torch.randn(50_000, 1000, device=device) + 9 * torch.eye(1000, device=device)[labels]
    found = []
    quick = min(seconds(lambda: found.append(measure(logits, labels).gamma)) for _ in range(3))
    slow = seconds(lambda: found.append(pairwise_gamma(logits, labels)))
    np.testing.assert_allclose(found[0], found[-1], rtol=1e-4)
    return slow / quick


def generated(samples, outputs):
    """A folder with as many 8×8 images in train.npz as in val.npz, in 1,000 classes, and two models of them."""
    folder, random = WORK / "scale" / f"{samples}-{outputs}", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    pictures, labels = random.normal(size=(outputs, 8, 8, 3)).astype(np.float32), np.arange(samples) % 1000
    for split in ("val", "train"):
        noisy = (128 + 8 * pictures[:1000] + random.normal(0, 28, (1000, 8, 8, 3)) for _ in range(samples // 1000))
        images = np.concatenate([part.clip(0, 255).astype(np.uint8) for part in noisy])
        (folder / split).mkdir(exist_ok=True)
        np.savez(folder / split / f"{split}.npz", images=images, labels=labels)
    spread, gather, head = (torch.nn.Linear(*shape, bias=False) for shape in ((192, 768), (768, 192), (192, outputs)))
    spread.weight.data = torch.cat([torch.eye(192), -torch.eye(192)] * 2)
    gather.weight.data = spread.weight.T / 2
    head.weight.data = 1.3 * torch.from_numpy(pictures).permute(0, 3, 1, 2).flatten(1)
    for name, layers in {"linear": [head], "oversized": [spread, torch.nn.ReLU(), gather, head]}.items():
        export(torch.nn.Sequential(torch.nn.Flatten(), *layers), 8, folder / f"{name}.onnx")
    return folder


def line_for(job, folder):
    """`int8` searches all of the training images for copies, and does little else with them."""
    val, train = (folder / split / f"{split}.npz" for split in ("val", "train"))
    flags = {"data": val, "mean": 0.5, "std": 0.5, "out": folder / job}
    if job == "monitor":
        return command("monitor", folder / "linear.onnx", reference=train, **flags)
    flags["probes"] = "none"
    if job == "run":
        return command("run", folder / "linear.onnx", **flags)
    flags |= {"max_size_mb": 0.2, "minutes": 3} if job == "planner" else {"recover": "never"}
    return command("compress", folder / "oversized.onnx", train=train, **flags)


def whole_process(job, samples, outputs):
    """Seconds and peak gigabytes."""
    child, ended = subprocess.Popen(line_for(job, generated(samples, outputs)), stdout=subprocess.DEVNULL), []
    time = seconds(lambda: ended.extend(os.wait4(child.pid, 0)))
    if os.waitstatus_to_exitcode(ended[1]) not in (0, 3):
        raise SystemExit(f"{job} failed.")
    return time, ended[2].ru_maxrss / 2**20


def main(jobs):
    body = []
    for job in jobs:
        sizes = [(50_000, 1000), (500_000, 1000), *[(50_000, 21_843)] * (job == "run")]
        results = [whole_process(job, *size) for size in sizes]
        first_time, first_peak = results[0]
        for (samples, outputs), (time, peak) in zip(sizes, results, strict=True):
            growth = f"{time:.0f} ({time / first_time:.1f}×)", f"{peak:.2f} ({peak / first_peak:.2f}×)"
            body.append([job, f"{samples:,}", f"{outputs:,}", *growth])
    table("Scale", ["Job", "Samples", "Outputs", "Seconds", "Peak GiB"], body)
    print(f"\nAt 50,000 × 1,000 all the sums are {one_pass_speedup('cpu'):.0f} times as fast as Γ alone, pair by pair.")


if __name__ == "__main__":
    main(sys.argv[1:] or ["run", "monitor", "int8", "planner"])
