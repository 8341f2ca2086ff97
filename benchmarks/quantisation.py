"""int8 and fp16 beside ONNX Runtime's stock quantiser and NNCF. Give model names to run only some.

Photos: each of three ninths calibrates in turn, and the other 480 are scored. CIFAR-100: 256 training images
calibrate, and the test set is scored.
"""

import logging
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from common import (
    CIFAR100,
    WORK,
    audit,
    cifar100_part,
    exported,
    int8_search,
    opened,
    photo_ninths,
    shared,
    speedups,
    table,
)
from onnxruntime import InferenceSession, quantization

from ncmi_audit.data.pixels import Pixels
from ncmi_plugins.onnx_graph import surgery

# The limit in points, and whether NNCF's accuracy-aware mode is run as a peer.
MODELS = {
    "cifar100_resnet20": (0.5, False),
    "resnet18.tv_in1k": (0.5, False),
    "mobilenetv3_small_100.lamb_in1k": (1.0, True),
    "efficientnet_b0.ra_in1k": (1.0, True),
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k": (1.0, False),
}


def calibration_inputs(model, data, flags):
    """As the product feeds them, so that the peers get the same."""
    with opened(model, data=data, limit=256, **flags) as (job, subject):
        split = job.images.audited
        images = Pixels(split, subject.recipe.geometry).batch(range(len(split)))
        return subject.normalise(images).numpy(), subject.labels(split)


def feeds(model, inputs):
    name = InferenceSession(model, providers=["CPUExecutionProvider"]).get_inputs()[0].name
    return [{name: np.ascontiguousarray(image[None])} for image in inputs]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, model, inputs):
        self.rest = iter(feeds(model, inputs))

    def get_next(self):
        return next(self.rest, None)


def stock(model, target, inputs, labels, limit):
    quantization.quantize_static(model, target, Reader(model, inputs))


def stock_per_channel(model, target, inputs, labels, limit, reduce_range=False, **extra):
    """As its own guide advises for x86: prepared first, with unsigned activations and a scale for each channel."""
    onnx.save(surgery.raise_opset(onnx.load(model), 13), target)
    quantization.quant_pre_process(target, target, skip_symbolic_shape=True)
    settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8, "extra_options": extra}
    quantization.quantize_static(target, target, Reader(model, inputs), reduce_range=reduce_range, **settings)


def stock_reduced_range(model, target, inputs, labels, limit):
    """Its guide's advice for a CPU without VNNI, where sums of full 8-bit products saturate."""
    stock_per_channel(model, target, inputs, labels, limit, reduce_range=True)


def stock_weights_only(model, target, inputs, labels, limit):
    """It has no such mode for convolutions, so the pairs around the activations are taken out again."""
    stock_per_channel(model, target, inputs, labels, limit, QDQKeepRemovableActivations=True, QuantizeBias=False)
    graph = onnx.load(target)
    constants = {tensor.name for tensor in graph.graph.initializer}
    for node in graph.graph.node:
        if node.op_type.endswith("uantizeLinear") and node.input[0] not in constants:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
    surgery.tidy(graph)
    onnx.save(graph, target)


def nncf_accuracy_aware(model, target, inputs, labels, limit):
    os.environ["NNCF_CI"] = "1"  # turns its telemetry off
    import nncf

    def validate(graph, items):
        session = InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
        hits = [float(session.run(None, feed)[0].argmax() == label) for feed, label in items]
        return float(np.mean(hits)), None

    images = nncf.Dataset(list(zip(feeds(model, inputs), labels, strict=True)), lambda item: item[0])
    settings = {"max_drop": limit / 100, "preset": nncf.QuantizationPreset.MIXED, "subset_size": len(labels)}
    onnx.save(nncf.quantize_with_accuracy_control(onnx.load(model), images, images, validate, **settings), target)


def half_integer(model, target, train, data, flags, limit):
    """The search's own candidate with half of the MACs in integers, whether or not it was chosen."""
    with opened(model, data=data, train=train, max_drop=limit, **flags) as (job, subject):
        search = int8_search(job, subject)
        enough = [each for each in search.candidates() if each.shares["Integer MACs"] >= 0.5]
        onnx.save(min(enough, key=lambda candidate: candidate.scores["kl"]).model, target)


def one_round(name, ninth):
    (limit, hard), folder = MODELS[name], WORK / "quantisation" / f"{name}-{ninth}"
    if name.startswith("cifar"):
        model, flags = shared(f"models/{name}.onnx"), CIFAR100
        train, data = (
            cifar100_part(f"calibration-{ninth}", 3 * ninth, 3 * ninth + 3),
            shared("data/cifar100/test-00000-of-00001.parquet"),
        )
    else:
        model, flags, (train, data) = exported(name), {}, photo_ninths(ninth)
    folder.mkdir(parents=True, exist_ok=True)
    if not flags:  # the peers' files say nothing of preprocessing
        shutil.copy(model.parent / "config.json", folder)
    options = {"train": train, "data": data, "limit": 20, "probes": "none", **flags}
    files = {
        "int8": Path(audit(f"{folder}/int8", "compress", model, max_drop=limit, recover="never", **options)["output"])
    }
    if hard and not (folder / "half.onnx").exists():
        half_integer(model, folder / "half.onnx", train, data, flags, limit)
    files |= {"int8, best with half the MACs in integers": folder / "half.onnx"} if hard else {}
    for label, peer in {
        "stock quantize_static": stock,
        "stock, per channel": stock_per_channel,
        "stock, per channel, reduced range": stock_reduced_range,
        "stock, weights only": stock_weights_only,
        **({"NNCF accuracy-aware, first ninth only": nncf_accuracy_aware} if hard and ninth == 0 else {}),
    }.items():
        if not (target := folder / f"{peer.__name__}.onnx").exists():
            peer(model, target, *calibration_inputs(model, train, flags), limit)
        files[label] = target
    if ninth == 0:  # it needs no calibration
        files["fp16"] = Path(
            audit(f"{folder}/fp16", "compress", model, method="fp16", max_drop=100, **options)["output"]
        )
    record = audit(f"{folder}/scored", "run", model, *files.values(), data=data, probes="none", **flags)
    sizes = [record["models"][0]["size_bytes"] / each["size_bytes"] for each in record["models"][1:]]
    paired = [(each["comparison"]["change"], *each["comparison"]["change_interval"]) for each in record["models"][1:]]
    speeds = speedups(model, list(files.values()), folded=files["stock, weights only"])
    rows = zip(files, paired, sizes, speeds, strict=True)
    return {label: (*change, size, speed) for label, change, size, speed in rows}


def main(names):
    logging.disable(logging.WARNING)
    rows = []
    for name in names:
        results = defaultdict(list)
        for ninth in range(3):
            for label, values in one_round(name, ninth).items():
                results[label].append(values)
        for label, values in results.items():
            change, low, high, smaller, faster = np.mean(values, 0)
            rows.append(
                [
                    name,
                    label,
                    f"{100 * change:+.2f} ({100 * low:+.1f} to {100 * high:+.1f})",
                    f"{smaller:.2f}",
                    f"{faster:.2f}",
                ]
            )
    table(
        "Quantisation, means over three calibration sets",
        ["Model", "Method", "Top-1 change (paired 95 %)", "Times smaller", "Times faster"],
        rows,
    )


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
