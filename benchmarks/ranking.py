"""Which measure, taken on a few calibration images, best ranks layers and candidates by the harm they really do?

The truth is the share of right answers that a quantised graph loses among images that the measures never saw.
The models here are not those that quantisation.py reports on.
"""

import numpy as np
import torch
from common import WORK, int8_search, opened, rows, shared, table
from scipy.stats import spearmanr

from ncmi_audit.analysis.candidates import CandidateEvaluator
from ncmi_audit.contracts import Sample
from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_plugins.stages.layer_harm import RANKINGS

MODELS = {"cifar10_resnet8": (0.247, 0.2435, 0.2615), "cifar10_resnet32": (0.2023, 0.1994, 0.201)}
MEAN, CALIBRATION, DRAWS = (0.4914, 0.4822, 0.4465), 100, 5


def correlations(name, pixels, labels):
    held = slice(DRAWS * CALIBRATION, DRAWS * CALIBRATION + 2000)
    draws = [slice(draw * CALIBRATION, (draw + 1) * CALIBRATION) for draw in range(DRAWS)]
    files = {"train": WORK / "ranking-calibration.npz", "data": WORK / "ranking-held.npz"}
    WORK.mkdir(parents=True, exist_ok=True)
    for path, part in zip(files.values(), (draws[0], held), strict=True):
        np.savez(path, images=pixels[part].numpy(), labels=labels[part].numpy())
    with opened(shared(f"models/{name}.onnx"), mean=MEAN, std=MODELS[name], **files) as (job, model):
        evaluators = [CandidateEvaluator(model, Sample(pixels[part], labels[part]), 0.01, 0.1, False) for part in draws]
        yield from ranked(name, job, model, evaluators, Sample(pixels[held], labels[held]))


def ranked(name, job, model, evaluators, held):
    first = int8_search(job, model)
    random = np.random.default_rng(0)
    right = model(held.images).argmax(1) == held.labels
    # Eight bits do these networks almost no harm, so the ranges are widened until five bits are in use.
    ranges = first.quantiser.statistics.ranges
    ranges |= {tensor: (8 * low, 8 * high) for tensor, (low, high) in ranges.items()}
    plans = {
        "layers": [
            {other: "integer" if other == layer else "float" for other in first.layers} for layer in first.layers
        ],
        "candidates": [
            {layer: "integer" if random.random() < share else "float" for layer in first.layers}
            for share in np.linspace(0.15, 1, 12)
        ],
    }
    for kind, own in plans.items():
        copies = [job.derive(model, first.graph_for(plan)) for plan in own]
        truth = [int((right & (each(held.images).argmax(1) != held.labels)).sum()) for each in copies]
        damages = [list(map(evaluator.degradation, copies)) for evaluator in evaluators]
        found = (
            np.mean([np.nan_to_num(spearmanr(list(map(rank, draw)), truth)[0]) for draw in damages])
            for rank in RANKINGS.values()
        )
        estimate = f"{spearmanr(list(first.harm.values()), truth)[0]:.2f}" if kind == "layers" else ""
        yield [name, f"{len(own)} {kind}", *(f"{value:.2f}" for value in found), estimate]


def main():
    files, labels, _ = rows("cifar10", "test")
    order = np.random.default_rng(0).permutation(len(files))
    pixels = torch.from_numpy(np.stack([Geometry((32, 32)).apply(open_picture(files[i], "")) for i in order]))
    body = [row for name in MODELS for row in correlations(name, pixels, torch.from_numpy(labels[order]).long())]
    table(
        "Spearman with the real harm, mean of five calibration sets",
        ["Model", "Ranked", "KL", "Change in NCMI", "Top-1", "KL from one backward pass, on the first set"],
        body,
    )


if __name__ == "__main__":
    main()
