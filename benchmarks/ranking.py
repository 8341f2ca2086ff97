"""Which measure, taken on a few calibration images, best ranks layers and candidates by the harm they really do?

The truth is the share of right answers that a quantised graph loses among images that the measures never saw.
The models here are not those that quantisation.py reports on.
"""

import numpy as np
import onnx
import torch
from common import rows, shared, table
from scipy.stats import spearmanr

from ncmi_audit.contracts import CompressionContext
from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_audit.settings import ModelOptions, Settings
from ncmi_plugins.compressors import qdq
from ncmi_plugins.compressors.int8 import RANKINGS, Search
from ncmi_plugins.onnx_graph.runtime import Runner

MODELS = {"cifar10_resnet8": (0.247, 0.2435, 0.2615), "cifar10_resnet32": (0.2023, 0.1994, 0.201)}
MEAN, CALIBRATION, DRAWS = (0.4914, 0.4822, 0.4465), 100, 5


def correlations(name, pixels, labels):
    graph = onnx.load(shared(f"models/{name}.onnx"))
    inputs = (pixels / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(MODELS[name]).view(3, 1, 1)

    def predict(model, images):
        runner = Runner(model)
        return torch.cat([runner(part) for part in images.split(64)])

    def search(draw):
        part = slice(draw * CALIBRATION, (draw + 1) * CALIBRATION)
        reference = predict(graph, inputs[part])
        return Search(
            CompressionContext(
                graph, inputs[part], labels[part], reference, lambda z: z, ModelOptions(), Settings(), 0.01, None
            )
        )

    searches, held = list(map(search, range(DRAWS))), slice(DRAWS * CALIBRATION, DRAWS * CALIBRATION + 2000)
    first, random, right = searches[0], np.random.default_rng(0), predict(graph, inputs[held]).argmax(1) == labels[held]
    # Eight bits do these networks almost no harm, so the ranges are widened until five bits are in use.
    first.statistics.ranges = {tensor: (8 * low, 8 * high) for tensor, (low, high) in first.statistics.ranges.items()}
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
        graphs = [qdq.build(first.bench.graph, first.layers, plan, first.statistics) for plan in own]
        truth = [int((right & (predict(each, inputs[held]).argmax(1) != labels[held])).sum()) for each in graphs]
        damages = [[each.bench.damage(one) for one in graphs] for each in searches]
        found = (
            np.mean([np.nan_to_num(spearmanr(list(map(rank, draw)), truth)[0]) for draw in damages])
            for rank in RANKINGS.values()
        )
        yield [name, f"{len(own)} {kind}", *(f"{value:.2f}" for value in found)]


def main():
    files, labels, _ = rows("cifar10", "test")
    order = np.random.default_rng(0).permutation(len(files))
    pixels = torch.from_numpy(np.stack([Geometry((32, 32)).apply(open_picture(files[i], "")) for i in order]))
    body = [row for name in MODELS for row in correlations(name, pixels, torch.from_numpy(labels[order]).long())]
    table(
        "Spearman with the real harm, mean of five calibration sets",
        ["Model", "Ranked", "KL", "Change in NCMI", "Top-1"],
        body,
    )


if __name__ == "__main__":
    main()
