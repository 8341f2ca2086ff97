from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

from ncmi_audit.options import ModelOptions
from ncmi_plugins.models.onnx_file import OnnxModel
from ncmi_plugins.onnx_graph import runtime
from tests.support.commands import refusal, run
from tests.support.oracle import oracle
from tests.support.world import NAMES, STATED, Wrapped, as_inputs, export, logits_of, trained, truth, write_folder


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_final_softmax_gives_its_logit_twins_measures(world, last):
    """With logits so large that the probabilities hold exact zeros."""
    report = run(export(Wrapped(after=lambda z: last(20 * z)), "model.onnx"), data=world.val, **STATED)
    report.matches(oracle(20 * logits_of(world.images), world.labels))


def test_quantised_probabilities_with_no_logits_before_them(world):
    network = Wrapped(after=lambda z: (z.softmax(1) * 64).floor() / 64)
    report = run(export(network, "model.onnx"), data=world.val, **STATED)
    with np.errstate(divide="ignore"):
        expected = oracle(np.log(logits_of(world.images, network)), world.labels)
    assert report.scores["ncmi"] == pytest.approx(expected["ncmi"], rel=1e-3)
    assert report.scores["gamma_exact"] is None and "exactly zero" in report.findings


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("declared_free", [False, True])
def test_a_fixed_batch_inside_a_reshape(world, batch, declared_free):
    network = Wrapped(after=lambda z: z.reshape(batch, 2, 3).reshape(batch, -1))
    model = export(network, "model.onnx", torch.zeros(batch, 3, 8, 8), free=declared_free)
    run(model, data=world.val, batch_size=7, **STATED).matches(world.truth)


def test_a_batch_axis_is_not_freed_if_that_mixes_images(world):
    network = Wrapped(after=lambda z: z + z.sum() / 2 - z.mean(0, keepdim=True) * 0.5)
    one_by_one = np.concatenate([logits_of(image[None], network) for image in world.images])
    run(export(network, "model.onnx", free=False), data=world.val, **STATED).matches(oracle(one_by_one, world.labels))


@pytest.mark.parametrize(
    ("before", "example", "flags", "tolerance"),
    [
        (lambda x: x.permute(0, 3, 1, 2), torch.zeros(1, 8, 8, 3), STATED, 1e-4),
        (lambda x: x.reshape(-1, 3, 8, 8), torch.zeros(1, 192), STATED, 1e-4),
        (lambda x: x.float(), torch.zeros(1, 3, 8, 8).half(), STATED, 2e-3),
        (lambda x: x.permute(0, 3, 1, 2).float() / 127.5 - 1, torch.zeros(1, 8, 8, 3).byte(), {}, 1e-4),
    ],
    ids=["nhwc", "flat", "fp16", "uint8"],
)
def test_inputs_are_fed_as_declared(world, before, example, flags, tolerance):
    run(export(Wrapped(before), "model.onnx", example), data=world.val, **flags).matches(world.truth, tolerance)


def test_a_grey_model_and_symbolic_sides(world):
    grey = world.images[:, :, :, :1].repeat(3, 3)
    write_folder(Path("val"), grey, world.labels)
    free = {"images": {0: "n", 2: "height", 3: "width"}}
    model = export(Wrapped(lambda x: x.repeat(1, 3, 1, 1)), "model.onnx", torch.zeros(1, 1, 8, 8), free)
    run(model, data="val", **STATED).matches(truth(grey, world.labels))


def test_the_score_output_is_found_or_asked_for(world):
    export(Wrapped(after=lambda z: (z.argmax(1), z)), "labelled.onnx", outputs=("label", "scores"))
    run("labelled.onnx", data=world.val, **STATED).matches(world.truth)
    export(Wrapped(after=lambda z: (z.repeat(1, 2), z)), "two.onnx", outputs=("embedding", "head"))
    assert "--output-name" in refusal("run", "two.onnx", data=world.val)
    run("two.onnx", data=world.val, output_name="head", **STATED).matches(world.truth)


def test_zipmap_keys_name_the_classes(world):
    model = onnx.load(export(Wrapped(after=lambda z: z.flip(1).softmax(1)), "model.onnx"))
    model.graph.node.append(
        helper.make_node("ZipMap", ["scores"], ["map"], domain="ai.onnx.ml", classlabels_strings=NAMES[::-1])
    )
    rows = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output[0].CopyFrom(helper.make_value_info("map", helper.make_sequence_type_proto(rows)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, "model.onnx")
    run("model.onnx", data=world.val, **STATED).matches(world.truth)


def test_weights_listed_as_inputs(world):
    model = export(trained(), "model.onnx", opset_version=7, keep_initializers_as_inputs=True)
    assert len(onnx.load(model).graph.input) > 1
    run(model, data=world.val, **STATED).matches(world.truth)


def test_weights_in_a_second_file(world):
    Path("folder").mkdir()
    onnx.save(onnx.load(world.model), "folder/model.onnx", save_as_external_data=True, location="weights.data")
    report = run("folder/model.onnx", data=world.val, **STATED)
    report.matches(world.truth)
    assert report.model["size_bytes"] == sum(path.stat().st_size for path in Path("folder").iterdir())
    assert len(report.model["files"]) == 2
    Path("folder/weights.data").rename("weights.data")
    assert "weights.data, which is missing" in refusal("run", "folder/model.onnx", data=world.val)
    model = onnx.load("folder/model.onnx", load_external_data=False)
    for entry in (
        entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"
    ):
        entry.value = "../weights.data"
    Path("folder/model.onnx").write_bytes(model.SerializeToString())
    assert "outside its folder" in refusal("run", "folder/model.onnx", data=world.val)


def with_unknown_operator(world):
    model = onnx.load(world.model)
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.op_type, relu.domain = "Sparkle", "com.example"
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    onnx.save(model, "model.onnx")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_unknown_operator, "Sparkle"),
        (lambda _: Path("model.onnx").write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda world: Path("model.onnx").write_bytes(world.model.read_bytes()[:999]), "cut short"),
        (lambda _: export(Wrapped(after=lambda z: z[:, :, None].repeat(1, 1, 85)), "model.onnx"), "detector"),
        (lambda _: export(Wrapped(after=lambda z: (z - 1000).sqrt()), "model.onnx"), "NaN"),
        (
            lambda _: export(Wrapped(after=lambda z: z + (z[:, :1] + 4).sqrt()), "model.onnx"),
            "NaN or infinite outputs for",
        ),
        (lambda _: export(Wrapped(after=lambda z: z.repeat(1, 20_000)), "model.onnx"), "limit is 100,000"),
        (lambda _: None, "no file"),
    ],
)
def test_unusable_models_are_refused_with_the_cause(world, make, message):
    make(world)
    assert message in refusal("run", "model.onnx", data=world.val, **STATED)


def test_torch_stands_in_where_only_it_has_the_device(world, monkeypatch, device):
    """On a CPU, `cpu:0` plays the device that ONNX Runtime lacks."""
    monkeypatch.setattr(runtime.ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    model = OnnxModel(world.model, ModelOptions(), torch.device(device, 0))
    with torch.no_grad():
        assert model(as_inputs(world.images)).cpu().numpy() == pytest.approx(logits_of(world.images), abs=5e-3)
    assert "torch executor" in model.facts.runtime and model.facts.device.type == device


def test_cuda_fails_if_onnx_runtime_falls_back(world, monkeypatch):
    from ncmi_audit.jobs import job

    monkeypatch.setattr(job, "choose_device", lambda _: torch.device("cpu"))
    assert "could only run on the CPU" in refusal("run", world.model, data=world.val, device="cuda")
    assert run(world.model, data=world.val, device="auto").model["execution_provider"] == "CPUExecutionProvider"
