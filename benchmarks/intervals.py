"""By seeded simulation: how often NCMI's interval covers the truth, and how often the class gate errs.

Each population of logits stands for unlimited images. The real ones are a model's outputs on a whole test set, drawn
from with replacement.
"""

import numpy as np
import onnx
import torch
from common import rows, shared, table

from ncmi_audit import NCMIAccumulator
from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_audit.measures.accumulator import measure
from ncmi_audit.measures.class_drops import class_drops
from ncmi_audit.measures.per_sample import examine, ncmi_interval
from ncmi_plugins.onnx_graph.runtime import Runner

SIZES, TRIALS = (5, 10, 25, 100), 400


def gaussian(classes, lead, scale):
    """Classes × images × outputs."""
    noise = np.random.default_rng(0).normal(size=(classes, 200_000 // classes, classes))
    return scale * (noise + lead * np.eye(classes)[:, None])


def real(model, dataset, mean, std):
    files, labels, _ = rows(dataset, "test")
    pixels = torch.from_numpy(np.stack([Geometry((32, 32)).apply(open_picture(file, "")) for file in files]))
    inputs = (pixels / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    logits = torch.cat(list(map(Runner(onnx.load(shared(f"models/{model}.onnx"))), inputs.split(100)))).numpy()
    return np.stack([logits[labels == label][: np.bincount(labels).min()] for label in np.unique(labels)])


def labelled(population):
    classes, images, _ = population.shape
    return torch.from_numpy(population).flatten(0, 1), torch.arange(classes).repeat_interleave(images)


def coverage(population, size):
    truth, random, hits = measure(*labelled(population)).ncmi, np.random.default_rng(size), 0
    for _ in range(TRIALS):
        drawn = random.integers(population.shape[1], size=(len(population), size, 1))
        logits, labels = labelled(np.take_along_axis(population, drawn, 1))
        sums = NCMIAccumulator()
        sums.update(logits, labels)
        low, high = ncmi_interval(sums.compute(), examine([(logits, labels)], sums, len(labels)))
        hits += low <= truth <= high
    return hits / TRIALS


def class_gate_fails(classes, size, churn, lost=0, trials=2000):
    """Both models are right on 90 % on average, and disagree on `churn` of the images. Class 0 may be lost."""
    random, labels, failures = np.random.default_rng(0), np.repeat(np.arange(classes), size), 0
    if lost:
        labels = np.r_[np.zeros(lost, int), labels[size:]]
    for _ in range(trials):
        outcome = random.choice(4, len(labels), p=[0.9 - churn / 2, churn / 2, churn / 2, 0.1 - churn / 2])
        before, after = outcome < 2, outcome % 2 == 0
        after[:lost] = False
        failures += class_drops(labels, before, after).lost(0.1).any()
    return f"{100 * failures / trials:.1f}"


def main():
    cifar10 = real("cifar10_resnet32", "cifar10", (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201))
    populations = {
        f"{classes} classes, {kind}": gaussian(classes, lead + np.log10(classes), scale)
        for classes in (2, 10, 100)
        for kind, lead, scale in (("weak", 0.7, 1), ("good", 2, 2), ("overconfident", 2.5, 8))
    }
    populations["2 classes: CIFAR-10 cat and dog"] = cifar10[[3, 5]][:, :, [3, 5]]
    populations["10 classes: CIFAR-10"] = cifar10
    populations["100 classes: CIFAR-100"] = real(
        "cifar100_resnet20", "cifar100", (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
    )
    table(
        f"Coverage of NCMI's interval in %, {TRIALS} trials",
        ["Population", *(f"{size} a class" for size in SIZES)],
        ([name, *(f"{100 * coverage(each, size):.1f}" for size in SIZES)] for name, each in populations.items()),
    )
    table(
        "Candidates that the class gate fails, in %",
        ["Classes", "Images a class", "Harmless, 2 % differ", "Harmless, 20 % differ", "A class of 12 is lost"],
        [
            [classes, size, *(class_gate_fails(classes, size, *case) for case in ((0.02,), (0.2,), (0.02, 12)))]
            for classes, size in ((10, 12), (10, 100), (1000, 12), (1000, 50))
        ],
    )


if __name__ == "__main__":
    main()
