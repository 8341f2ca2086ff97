"""Pruning to an aim, and distillation."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import timm
import torch
from torch import nn

from ncmi_plugins.stages import distil
from ncmi_plugins.stages.students import KNOWN, Known
from tests.support.commands import refusal
from tests.support.compressing import compress, oversized, time_by, weights_in
from tests.support.families import build
from tests.support.world import Wrapped, draw, export, trained, write_folder


@pytest.fixture
def large():
    return export(oversized(), "large.onnx")


@pytest.mark.parametrize(
    "flags", [{"bytes": 0.3}, {"max_size_mb": 0.145}, {"max_size_mb": 0.04, "method": "prune,int8"}]
)
def test_prune_aims_at_a_size(world, large, device, flags):
    report = compress(large, data=world.root, max_drop=10, device=device, **{"method": "prune"} | flags)
    most = 1e6 * flags.get("max_size_mb", 0.3 * report.models[0]["size_bytes"] / 1e6)
    assert 0.75 * most < report.model["size_bytes"] <= most


def test_prune_aims_at_the_measured_latency(world, large, monkeypatch):
    time_by(monkeypatch, lambda graph: 60_000 + weights_in(graph))  # a third of it is overhead
    report = compress(large, data=world.root, method="prune", latency=0.5, max_drop=10)
    assert 0.18 < report.model["parameters"] / report.models[0]["parameters"] < 0.26


class Residual(nn.Module):
    def __init__(self, *branch):
        super().__init__()
        self.branch = nn.Sequential(*branch)

    def forward(self, x):
        return x + self.branch(x)


def test_prune_drops_an_idle_block_and_keeps_one_that_works(world):
    torch.manual_seed(0)
    network = trained()
    idle = Residual(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, bias=False))
    idle.branch[2].weight.data *= 1e-3
    doubling = Residual(nn.Conv2d(32, 32, 1, bias=False))
    doubling.branch[0].weight.data = torch.eye(32).view(32, 32, 1, 1)
    network[3].weight.data /= 2
    model = export(nn.Sequential(*network[:3], idle, doubling, *network[3:]), "model.onnx")
    report = compress(model, data=world.root, method="prune", macs=0.3, recover="never")
    operators = [node.op_type for node in onnx.load(report.json["output"]).graph.node]
    assert (operators.count("Add"), operators.count("Conv")) == (1, 3) and "dropped 1 residual" in report.page
    report.matches(world.truth, 0.05)


@pytest.mark.parametrize("family", ["vit", "convnext"])
def test_prune_narrows_a_transformers_mlps(world, family):
    np.savez("val.npz", images=world.images[:125:3], labels=world.labels[:125:3])
    model = export(build(family), "model.onnx", torch.zeros(1, 3, 64, 64))
    report = compress(model, data="val.npz", method="prune", macs=0.9, importance="magnitude", max_drop=100, status=3)
    narrowed = [row[0] for row in report.json["compression"][0]["tables"][1]["rows"]]
    assert narrowed and all("fc1" in name for name in narrowed)
    assert report.model["macs"] < report.models[0]["macs"]


def plain_outputs(path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {"images": image[None]})[0] for image in inputs])


def test_a_student_keeps_an_awkward_interface(world, large, device):
    """Bytes, channels last and in BGR order, one image at a time, and probabilities."""
    network = Wrapped(lambda x: x.float().flip(3).permute(0, 3, 1, 2) / 127.5 - 1, lambda z: z.softmax(1))
    network.network = oversized()
    model = export(network, "model.onnx", torch.zeros(1, 8, 8, 3, dtype=torch.uint8), free=False)
    flags = {"mean": 0, "std": 1 / 255, "color": "bgr", "epochs": 20, "augment": "none", "device": device}
    report = compress(model, data=world.root, method="distil", student=world.arch, max_drop=10, **flags)
    before, after = (onnx.load(path).graph for path in (model, report.json["output"]))
    outputs = plain_outputs(report.json["output"], world.images[..., ::-1].copy())
    assert (before.input, before.output) == (after.input, after.output) and np.allclose(outputs.sum(1), 1, atol=1e-4)
    assert np.mean(outputs.argmax(1) != world.labels) == pytest.approx(report.scores["error"])
    assert report.model["size_bytes"] < report.models[0]["size_bytes"] / 6 and "fresh weights" in report.page
    assert (report.json["training"][0]["loss"], report.json["training"][0]["settings"]["teacher"]) == ("cmic", "model")


@pytest.fixture
def hub(monkeypatch):
    """Its one network has 10 other classes, and knows these images."""

    def create(name, **_):
        if name != "known.tag":
            raise OSError("no such model")
        network = nn.Sequential(nn.AdaptiveAvgPool2d(8), trained(10))
        network.pretrained_cfg = {"architecture": "known", "mean": (0.5,) * 3, "std": (0.5,) * 3}
        return network

    monkeypatch.setattr(timm, "create_model", create)
    monkeypatch.setattr("ncmi_plugins.stages.students._SMALLEST_SIDE", 16)
    monkeypatch.setattr(
        distil, "KNOWN", [Known("huge.tag", 10**6, 9), Known("gone.tag", 1, 9), Known("known.tag", 1, 9)]
    )


def test_the_student_is_picked_and_starts_from_its_pretrained_weights(world, large, hub):
    report = compress(large, data=world.root, method="distil", epochs=0.2, lr=1e-6, max_drop=10)
    assert "known.tag, from pretrained weights" in report.page and "Resize" in str(onnx.load(report.json["output"]))
    assert "no such model" in refusal("compress", large, data=world.root, method="distil", student="gone.tag")


def test_the_known_students_are_as_large_as_the_table_says():
    for known in KNOWN:
        with torch.device("meta"):
            network = timm.create_model(known.name, num_classes=1)
        assert network.get_classifier().in_features == known.features
        assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(known.weights, rel=0.01)


@pytest.mark.parametrize("form", ["flat", "npz", "parquet"])
def test_unlabelled_images_serve_for_calibration_and_distillation(world, large, form):
    images, labels = draw(80, 5)
    images = np.concatenate([images, world.images[:10]])  # audited ones must not be trained on
    paths = write_folder(Path("loose"), images, np.zeros(len(images), int), ["."])
    np.savez("loose.npz", images=images)
    pq.write_table(pa.table({"image": [Path("loose", path).read_bytes() for path in paths]}), "loose.parquet")
    flags = {"unlabelled": "loose" if form == "flat" else f"loose.{form}", "epochs": 20, "augment": "none"}
    report = compress(large, data=world.val, method="distil,int8", student=world.arch, max_drop=10, **flags)
    assert report.json["training"][0]["samples"] == len(labels) and "model-labelled" in report.findings
    assert "set aside for calibration" not in report.findings


def test_unlabelled_images_join_the_labelled_ones_and_need_a_trained_model(world):
    np.savez("loose.npz", images=draw(10, 5)[0])
    report = compress(world.model, data=world.root, method="prune", unlabelled="loose.npz", max_drop=15)
    assert report.json["training"][0]["samples"] == 360 + 60
    flags = {"data": world.root, "stages": "train", "arch": "small-cnn", "unlabelled": "loose.npz"}
    assert "knows the classes" in refusal("run", **flags)
    assert "as unlabelled images" in refusal("compress", world.model, data=world.root, unlabelled=world.model)


@pytest.mark.parametrize(
    ("most_weights", "many", "recipe"),
    [(1e6, 50, ("muon", 3e-3)), (1e6, 200, ("muon", 1e-3)), (100, 50, ("muon", 1e-3)), (100, 200, ("sgd", 0.01))],
)
def test_muon_recovers_a_small_network_or_one_with_many_images(world, monkeypatch, most_weights, many, recipe):
    monkeypatch.setattr("ncmi_plugins.stages.prune._MANY_PER_CLASS", many)
    monkeypatch.setattr("ncmi_plugins.stages.prune._SMALL_WEIGHTS", most_weights)
    report = compress(export(oversized(), "model.onnx"), data=world.root, method="prune")
    settings = report.json["training"][0]["settings"]
    assert (settings["optimizer"], settings["lr"]) == recipe
