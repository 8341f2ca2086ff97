"""How time and memory grow, on generated data: whole `run --probes none` processes, and the measures alone."""

import os
import subprocess
import warnings

import numpy as np
import torch
from common import WORK, command, seconds, table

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


def whole_process(samples, outputs):
    """Seconds and peak gigabytes, for a linear model of 8×8 images in 1,000 classes."""
    folder, random = WORK / "scale", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    pictures, labels = random.normal(size=(outputs, 8, 8, 3)).astype(np.float32), np.arange(samples) % 1000
    images = np.concatenate(
        [
            (128 + 8 * pictures[:1000] + random.normal(0, 28, (1000, 8, 8, 3))).clip(0, 255).astype(np.uint8)
            for _ in range(samples // 1000)
        ]
    )
    np.savez(folder / "val.npz", images=images, labels=labels)
    head = torch.nn.Linear(192, outputs, bias=False)
    head.weight.data = 1.3 * torch.from_numpy(pictures).permute(0, 3, 1, 2).flatten(1)
    with warnings.catch_warnings(action="ignore"):
        network = torch.nn.Sequential(torch.nn.Flatten(), head)
        torch.onnx.export(network, (torch.zeros(1, 3, 8, 8),), folder / "model.onnx", dynamo=False)
    line = command(
        "run", folder / "model.onnx", data=folder / "val.npz", mean=0.5, std=0.5, probes="none", out=folder / "out"
    )
    child, ended = subprocess.Popen(line, stdout=subprocess.DEVNULL), []
    time = seconds(lambda: ended.extend(os.wait4(child.pid, 0)))
    if ended[1]:
        raise SystemExit("The audit failed.")
    return time, ended[2].ru_maxrss / 2**20


def main():
    sizes = [(50_000, 1000), (500_000, 1000), (50_000, 21_843)]
    results = [whole_process(*size) for size in sizes]
    body = [
        [
            f"{samples:,}",
            f"{outputs:,}",
            f"{time:.0f} ({time / results[0][0]:.1f}×)",
            f"{peak:.2f} ({peak / results[0][1]:.2f}×)",
        ]
        for (samples, outputs), (time, peak) in zip(sizes, results, strict=True)
    ]
    table("Scale", ["Samples", "Outputs", "Seconds", "Peak GiB"], body)
    print(f"\nAt 50,000 × 1,000 all the sums are {one_pass_speedup('cpu'):.0f} times as fast as Γ alone, pair by pair.")


if __name__ == "__main__":
    main()
