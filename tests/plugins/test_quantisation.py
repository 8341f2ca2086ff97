"""Four-bit weights, the estimates that rank layers, and each runtime's rules."""

import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn

from ncmi_audit.measures.divergence import divergence
from ncmi_plugins.onnx_graph import layers, surgery
from ncmi_plugins.onnx_graph.executor import GraphModule
from ncmi_plugins.onnx_graph.runtime import Runner
from ncmi_plugins.stages import int4
from ncmi_plugins.stages.calibration import Histogram
from ncmi_plugins.stages.layerwise import Regression, matrix_of, regressions, set_matrix
from ncmi_plugins.stages.qdq import integer_share
from ncmi_plugins.stages.rounding import FOUR_BITS, compensated
from ncmi_plugins.stages.sensitivity import harms
from tests.support.commands import refusal, run
from tests.support.compressing import candidates, compress, lopsided, oversized, time_by
from tests.support.families import build
from tests.support.world import as_inputs, draw, export, trained


def in_torch(network, device="cpu"):
    return GraphModule(onnx.load(export(network, "network.onnx")), "scores").to(device)


def test_compensated_rounding_lies_on_the_grid_and_beats_nearest(device):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2000, 20, generator=generator) @ torch.randn(20, 150, generator=generator)
    inputs = (inputs + 0.3 * torch.randn(2000, 150, generator=generator)).to(device)
    weights = torch.randn(8, 150, generator=generator).to(device)
    rounded, scale = compensated(weights, Regression(inputs.T @ inputs, 0 * weights.T, weights, 150), FOUR_BITS)
    levels = rounded / scale[:, None]
    nearest = (weights / scale[:, None]).round().clamp(*FOUR_BITS) * scale[:, None]
    assert torch.allclose(levels, levels.round().clamp(-8, 7), atol=1e-4)
    assert (inputs @ (rounded - weights).T).norm() < 0.6 * (inputs @ (nearest - weights).T).norm()


@pytest.mark.parametrize("window", [{"stride": 2, "padding": 1}, {"dilation": 2, "padding": (2, 0)}])
def test_a_refit_recovers_a_spoiled_layer(device, window):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3, **window), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    original, spoiled = in_torch(network, device), in_torch(network, device)
    spoiled.layers[0].weight.data += 1
    ((_, _, regression),) = regressions(spoiled, original, torch.randn(200, 3, 8, 8, device=device))
    assert torch.allclose(regression.solution(), matrix_of(original.layers[0]), atol=0.03)


@torch.no_grad()
def test_a_wide_layer_is_refitted_too(device):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 40, 1), nn.ReLU(), nn.Conv2d(40, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    original, spoiled = in_torch(network, device), in_torch(network, device)
    spoiled.layers[1].weight.data *= 2
    inputs = torch.randn(200, 3, 8, 8, device=device)
    before = (spoiled(inputs) - original(inputs)).norm()
    for _, layer, regression in regressions(spoiled, original, inputs):
        assert torch.equal(regression.gram, regression.gram.T)
        set_matrix(layer, regression.solution())
    assert (spoiled(inputs) - original(inputs)).norm() < 0.02 * before


def test_the_estimated_harm_is_the_real_one(device):
    module = in_torch(trained(), device)
    inputs = as_inputs(draw(150)[0]).to(device)
    noisy = in_torch(trained(), device)
    torch.manual_seed(0)
    real = {}
    with torch.no_grad():
        before = (module(inputs) / 2).log_softmax(1)
        for name, layer in noisy.weighted.items():
            layer.weight += 0.1 * layer.weight.std() * torch.randn_like(layer.weight)
            with module.weighted[name].register_forward_hook(lambda _, x, y, layer=layer: layer(*x)):
                real[name] = 4 * float(divergence(before, (module(inputs) / 2).log_softmax(1)))
    assert harms(module, lambda z: z, inputs, noisy.weighted) == pytest.approx(real, rel=0.5)


@pytest.mark.parametrize("method", ["int8", "int4", "prune"])
def test_the_search_runs_each_layer_no_more_often_in_a_deeper_network(world, monkeypatch, method):
    def runs_per_layer(depth):
        network = trained()
        same = nn.Conv2d(32, 32, 1)
        same.weight.data, same.bias.data = torch.eye(32).view(32, 32, 1, 1), torch.zeros(32)
        deeper = nn.Sequential(*network[:3], *[same, nn.ReLU()] * depth, *network[3:])
        calls.clear()
        flags = {"max_size_mb": 10} if method == "int4" else {"recover": "never"}
        compress(export(deeper, "deep.onnx"), data=world.root, method=method, max_drop=90, status=None, **flags)
        return sum(count or depth + 2 for count in calls) / (depth + 2)

    calls = []
    convolve, run_graph = layers.conv, Runner.__init__
    monkeypatch.setattr(layers, "conv", lambda *args, **kwargs: calls.append(1) or convolve(*args, **kwargs))
    monkeypatch.setattr(Runner, "__init__", lambda *args: calls.append(None) or run_graph(*args))
    assert runs_per_layer(24) < 1.3 * runs_per_layer(6)


def test_int8_rounds_with_compensation_after_a_near_miss(world):
    def tried(max_drop):
        return candidates(compress(world.model, data=world.root, max_drop=max_drop, recover="never", status=None))

    easy = tried(5)
    nearest = easy["all integer"]["KL"]
    assert tried(50 * nearest)["all integer, compensated rounding"]["KL"] < 0.9 * nearest
    assert not any("compensated" in name for name in easy | tried(10 * nearest))


@pytest.mark.parametrize("integer", [False, True])
def test_int4_is_standard_onnx_and_seven_times_smaller(world, monkeypatch, device, integer):
    time_by(monkeypatch, lambda graph: 2 - integer if any("Quant" in n.op_type for n in graph.node) else 1.5)
    report = compress(export(oversized(), "model.onnx"), data=world.root, method="int4", max_drop=10, device=device)
    model = onnx.load(report.json["output"])
    onnx.checker.check_model(model, full_check=True)
    assert max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data)).data_type == TensorProto.INT4
    assert report.model["size_bytes"] < report.models[0]["size_bytes"] / 7
    assert (integer_share(Runner(model), as_inputs(world.images[:4])) > 0.9) == integer
    assert max(row["KL"] for row in candidates(report).values()) < 0.02 and not report.json["training"]
    assert report.model["parameters"] == report.models[0]["parameters"]
    assert "already quantised" in refusal("compress", report.json["output"], data=world.root)


@pytest.mark.parametrize("in_float", [0.95, 2.0])
def test_int4_keeps_the_first_layer_in_float_unless_that_is_slower(world, monkeypatch, in_float):
    def first_is_integer(graph):
        made_by = surgery.producers(graph)
        first = next(node for node in graph.node if node.op_type == "Conv")
        return made_by[first.input[1]].op_type == "DequantizeLinear" if first.input[1] in made_by else False

    def latency(graph):
        integers = any(node.op_type == "QuantizeLinear" for node in graph.node)
        return 1.0 if first_is_integer(graph) else in_float if integers else 5.0

    time_by(monkeypatch, latency)
    model = export(oversized(), "model.onnx")
    compress(model, data=world.root, method="int4", max_size_mb=0.1, max_drop=10, output="small.onnx")
    assert latency(onnx.load("small.onnx").graph) == min(1.0, in_float)


def test_int4_spends_a_few_bytes_on_integer_arithmetic():
    """A float candidate passes with up to 6 layers in four bits, or 8 once refitted; an integer one with up to 7."""

    def offer(count, integer, refit=False):
        yield count, integer, refit
        return count <= (7 if integer else 8 if refit else 6)

    search = Mock(_shares=np.linspace(0, 1, 11), _offer=offer)
    assert list(int4.Search.smallest(search))[-3:] == [(9, False, True), (8, True, True), (7, True, True)]


def test_int4_spends_a_size_limit_on_the_layer_that_needs_eight_bits(world):
    network = trained()
    with torch.no_grad():  # the same function, but one of the head's inputs takes all of its levels
        network[3].weight[0] /= 40
        network[3].bias[0] /= 40
        network[6].weight[:, :4] *= 40
    report = compress(export(network, "model.onnx"), data=world.root, method="int4", max_size_mb=0.013, max_drop=10)
    bits = {row[0]: row[1] for row in report.json["compression"][0]["tables"][1]["rows"]}
    assert (bits["/3/Conv"], bits["/6/Gemm"]) == (4, 8) and report.model["size_bytes"] <= 13_000
    assert run(report.json["output"], data=world.val).scores["error"] <= world.truth["error"] + 0.03


def breaches_of_tensorrts_rules(model):
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    users = surgery.consumers(model.graph)
    for node in (node for node in model.graph.node if node.op_type.endswith("uantizeLinear")):
        zero = tensors.get([*node.input, ""][2])
        if zero is None or zero.data_type != TensorProto.INT8 or numpy_helper.to_array(zero).any():
            yield "a zero point that is not a signed 0"
        if node.input[0] in tensors and tensors[node.input[0]].data_type == TensorProto.INT32:
            yield "a dequantised bias"
    for name in (name for name, tensor in tensors.items() if tensor.data_type in (TensorProto.INT8, TensorProto.INT4)):
        if not all(user.op_type.endswith("uantizeLinear") for user in users[name]):
            yield "an integer constant that is not dequantised at once"


@pytest.mark.parametrize("kind", ["plain", "protected", "vit"])
def test_tensorrt_files_follow_its_rules(world, kind):
    flags = {"data": world.root, "recover": "never"}
    model = lopsided(1000) if kind == "protected" else world.model
    if kind == "vit":
        np.savez("val.npz", images=world.images[:125:3], labels=world.labels[:125:3])
        model = export(build("vit"), "model.onnx", torch.zeros(1, 3, 64, 64))
        flags = {"data": "val.npz", "max_drop": 100, "status": None}
    report = compress(model, target="tensorrt", **flags)
    written = onnx.load(report.json["output"])
    onnx.checker.check_model(written, full_check=True)
    assert not set(breaches_of_tensorrts_rules(written)) and "QuantizeLinear" in {n.op_type for n in written.graph.node}
    assert "TensorRT&#39;s rules" in report.page and "has not been run in TensorRT" in report.page
    assert report.json["compression"][0]["scores"]["kl"] < 0.01


def test_files_for_onnx_runtime_break_those_rules_and_int4_is_refused(world):
    written = onnx.load(compress(lopsided(1000), data=world.root, target="openvino", recover="never").json["output"])
    assert len(set(breaches_of_tensorrts_rules(written))) == 3
    assert "only 8-bit" in refusal("compress", world.model, data=world.root, method="int4", target="tensorrt")


@pytest.mark.parametrize("method", ["int8", "int4", "fp16"])
def test_openvino_gives_the_reported_accuracy(world, monkeypatch, method):
    monkeypatch.setenv("CI", "true")  # which turns its telemetry off
    openvino = pytest.importorskip("openvino")
    report = compress(world.model, data=world.root, method=method, target="openvino", max_drop=10)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    network = openvino.Core().compile_model(os.fspath(Path(report.json["output"])), "CPU", settings)
    scored = np.isin(world.paths, [row["file"] for row in report.rows])
    predictions = network(as_inputs(world.images[scored]).contiguous().numpy())[0].argmax(1)
    assert np.mean(predictions != world.labels[scored]) == pytest.approx(report.scores["error"], abs=0.01)
    assert "has not been run in OpenVINO" in report.page


def test_a_range_does_not_depend_on_the_order_in_which_values_come():
    values = torch.randn(2_000_000, generator=torch.Generator().manual_seed(0))
    values[0] = 30
    ranges = []
    for parts in ([values], values[values.abs().argsort()].split(100_000)):
        histogram = Histogram((-3.0, np.inf))
        for part in parts:
            histogram.add(part)
        assert histogram.span == (-3, 30)
        ranges.append(histogram.best_range())
    assert ranges[0] == ranges[1] and 20 < ranges[0][1] < 29
