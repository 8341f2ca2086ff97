"""Suspect labels beside cleanlab's on the same logits, and how often a threshold keeps its promise."""

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from common import CIFAR100, WORK, audit, opened, shared, spread, table
from monitoring import CIFAR10
from sklearn.metrics import f1_score

from ncmi_audit.measures.thresholds import accuracy_threshold, recall_threshold
from ncmi_audit.toolkit import fit_temperature

MODELS = {"cifar10": ("cifar10_resnet32.onnx", CIFAR10), "cifar100": ("cifar100_resnet20.onnx", CIFAR100)}


def outputs(dataset):
    name, flags = MODELS[dataset]
    with opened(shared(f"models/{name}"), data=shared(f"data/{dataset}/test-00000-of-00001.parquet"), **flags) as (
        job,
        model,
    ):
        pixels = job.images.pixels(job.images.sign_off, model.recipe.geometry)
        return torch.cat(list(model.stream(pixels, range(len(pixels.split))))), model.labels(pixels.split)


def suspects(dataset, logits, labels, seed):
    """The product is given the logits as a saved file. cleanlab gets its best filter, and the better temperature."""
    random = np.random.default_rng(seed)
    flipped = random.random(len(labels)) < 0.05
    noisy = np.where(flipped, (labels + random.integers(1, logits.shape[1], len(labels))) % logits.shape[1], labels)
    (folder := WORK / "decisions" / f"{dataset}-{seed}").mkdir(parents=True, exist_ok=True)
    np.savez(folder / "val.npz", images=np.zeros((len(labels), 2, 2), np.uint8), labels=noisy)
    np.savez(folder / "logits.npz", files=np.arange(len(labels)).astype(str), logits=logits)
    audit(f"{folder}/report", "run", folder / "logits.npz", data=folder / "val.npz")
    ours = [bool(line.split(",")[-2]) for line in (folder / "report/samples.csv").read_text().splitlines()[1:]]
    fitted = fit_temperature(lambda: [(logits, torch.from_numpy(noisy))])
    theirs = [
        f1_score(flipped, find_label_issues(noisy, (logits / t).softmax(1).numpy(), filter_by=kind, n_jobs=1))
        for kind in ("prune_by_noise_rate", "prune_by_class", "both", "confident_learning", "low_self_confidence")
        for t in (1, fitted)
    ]
    return f1_score(flipped, ours), theirs[0], max(theirs)


def promises(logits, labels, size, trials=1000):
    """The real outputs are the population, from which each sample is drawn."""
    confidence = logits.double().softmax(1).amax(1).numpy()
    correct = logits.argmax(1).numpy() == labels
    scores = logits.double().softmax(1)[labels < logits.shape[1] // 2, : logits.shape[1] // 2].sum(1).numpy()
    random = np.random.default_rng(0)
    target = round(1 - (1 - correct.mean()) / 3, 2)
    drawn = (random.integers(len(labels), size=size) for _ in range(trials))
    points = [accuracy_threshold(confidence[rows], correct[rows], target) for rows in drawn]
    broken = sum(correct[confidence >= point.threshold].mean() < target for point in points if point)
    coverage = np.mean([(confidence >= point.threshold).mean() if point else 0 for point in points])
    recalls = [(scores >= recall_threshold(random.choice(scores, size // 2), 0.95)).mean() for _ in range(trials)]
    return (
        size,
        f"{target:.0%}",
        f"{1 - broken / trials:.1%}",
        f"{coverage:.0%}",
        f"{np.mean(np.array(recalls) >= 0.95):.1%}",
    )


if __name__ == "__main__":
    found = {dataset: outputs(dataset) for dataset in MODELS}
    body = [
        [name, *map(spread, zip(*(suspects(name, *each, seed) for seed in range(3)), strict=True))]
        for name, each in found.items()
    ]
    table("F1 for 5 % of labels flipped", ["Data", "Ours", "cleanlab", "cleanlab at its best"], body)
    body = [[name, *promises(*each, size)] for name, each in found.items() for size in (300, 1000, 5000)]
    table("Thresholds", ["Data", "Images", "Target", "Promise kept", "Coverage", "A recall of 95 % kept"], body)
