"""Whole processes. Name scoring, probes or resnet50 to run only some.

On the CIFAR-100 test folder, scoring is held against a plain loop, and a default audit against foolbox and Captum.
On 500 photos, a ResNet-50's default audit is held against its scoring alone.
"""

import statistics
import sys
from pathlib import Path

import features
from common import CIFAR100, WORK, command, exported, process_seconds, rows, shared, table, write_folder

FLOOR = """
import os, sys, numpy, onnx, onnxruntime, torch
from ncmi_plugins.onnx_graph.surgery import with_free_batch
session = onnxruntime.InferenceSession(with_free_batch(onnx.load(sys.argv[1]), 1).SerializeToString())
for _ in range(200):
    session.run(None, {session.get_inputs()[0].name: numpy.ones((50, 3, 32, 32), "float32")})
os._exit(0)
"""


def scoring():
    model = shared("models/cifar100_resnet20.onnx")
    data = write_folder(WORK / "data/cifar100/test", *rows("cifar100", "test"))
    plain = [sys.executable, Path(__file__).with_name("plain_loop.py"), model, data, *CIFAR100.values()]
    own = command("run", model, data=data, probes="none", device="cpu", out=WORK / "speed", **CIFAR100)
    lines = [*([*plain, workers] for workers in range(3)), own, [sys.executable, "-c", FLOOR, model]]
    rounds = [list(map(process_seconds, lines)) for _ in range(3)]
    *loops, ours, floor = map(statistics.median, zip(*rounds, strict=True))
    print(f"Importing torch and running the model, with no file read, takes {floor:.1f} seconds.")
    return ours, min(loops)


def probes():
    task = features.prepared("cifar100", "cifar100", (0, 0), 100, "resnet56", None, 32)
    return features.whole_processes("audit", task)


def resnet50():
    flags = {"data": shared("data/photos"), "limit": 500, "device": "cpu", "out": WORK / "speed"}
    model = exported("resnet50.tv_in1k")
    return process_seconds(command("run", model, **flags)), process_seconds(
        command("run", model, probes="none", **flags)
    )


def main(names):
    results = {run.__name__: run() for run in (scoring, probes, resnet50) if run.__name__ in names or not names}
    body = [[name, f"{ours:.1f}", f"{other:.1f}", f"{other / ours:.2f}"] for name, (ours, other) in results.items()]
    table("Whole processes", ["Run", "Seconds", "The yardstick's", "Times as fast"], body)


if __name__ == "__main__":
    main(sys.argv[1:])
