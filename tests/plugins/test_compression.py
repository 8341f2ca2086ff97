from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import ncmi_audit
from ncmi_plugins.onnx_graph.runtime import Runner
from ncmi_plugins.stages.channels import removable, with_flatten
from ncmi_plugins.stages.float_graph import FloatGraph
from tests.support.commands import Report, refusal, run
from tests.support.compressing import candidates, compress, lopsided, time_by
from tests.support.families import build
from tests.support.world import STATED, Wrapped, as_inputs, export, trained


@pytest.fixture
def integers_are_quick(monkeypatch):
    def float_layers(graph):
        made = {name: node.op_type for node in graph.node for name in node.output}
        layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
        return 1.0 + sum(made.get(node.input[1]) != "DequantizeLinear" for node in layers)

    time_by(monkeypatch, float_layers)


@pytest.mark.parametrize(("name", "factor"), [("int8", 3), ("fp16", 1.85), ("prune", 1.5)])
def test_each_method_saves_what_it_should(world, name, factor):
    report = compress(world.model, data=world.root, method=name, max_drop=10, output="small.onnx")
    assert report.model["size_bytes"] == Path("small.onnx").stat().st_size < report.models[0]["size_bytes"] / factor
    report.matches(world.truth, model=0)
    run("small.onnx", data=world.val).matches(report.scores)


def test_a_module_that_ends_in_a_softmax_is_judged_on_its_logits(world):
    outcome = ncmi_audit.compress(
        Wrapped(after=lambda z: z.softmax(1)), world.root, max_drop=5, probes="none", **STATED
    )
    rows = candidates(Report(outcome.folder))
    assert rows["all integer"]["KL"] < 0.005 and rows["as given"]["Error"] < 0.3


def test_the_goal_picks_between_a_smaller_and_a_faster_file(world, monkeypatch):
    time_by(monkeypatch, lambda graph: 1.0 if any(t.name.startswith("w16") for t in graph.initializer) else 2.0)
    for goal, name in {"size": "half precision", "latency": "16-bit weights only"}.items():
        assert candidates(compress(world.model, data=world.root, method="fp16", goal=goal))[name]["Status"] == "chosen"


def test_int8_runs_in_integers_within_the_safe_range_and_keeps_softmax_in_float(world, integers_are_quick):
    report = compress(
        export(Wrapped(after=lambda z: z.softmax(1)), "model.onnx"),
        data=world.root,
        probes="adversarial",
        goal="latency",
    )
    graph = onnx.load(report.json["output"]).graph
    assert report.json["compression"][0]["scores"]["integer_mac_share"] == 1
    assert [node.op_type for node in graph.node[-2:]] == ["Gemm", "Softmax"]
    assert max(np.abs(numpy_helper.to_array(t)).max() for t in graph.initializer if t.data_type == t.INT8) == 64
    assert (
        report.model["parameters"] == report.models[0]["parameters"]
        and report.model["macs"] == report.models[0]["macs"]
    )
    before, after = (model["probes"]["adversarial"]["scores"]["robust_accuracy"] for model in report.models)
    assert after == pytest.approx(before, abs=0.04)
    assert "already quantised" in refusal("compress", report.json["output"], data=world.root)
    assert "quantised" in refusal("finetune", report.json["output"], data=world.root)


@pytest.mark.parametrize(("flags", "tried"), [({}, False), ({"max_size_mb": 1}, True), ({"max_drop": 1e-6}, True)])
def test_float_arithmetic_is_tried_only_where_it_could_be_chosen(world, integers_are_quick, flags, tried):
    report = compress(world.model, data=world.root, method="int8", recover="never", status=None, **flags)
    assert ("8-bit weights only" in candidates(report)) == tried


def test_int8_protects_the_sensitive_layers_and_no_others(world, integers_are_quick):
    report = compress(lopsided(1000), data=world.root, recover="never", goal="latency")
    tried, layers = candidates(report), report.json["compression"][0]["tables"][1]["rows"]
    assert tried["all integer"]["Status"] == "too lossy" and tried["all integer"]["Error"] > 0.4
    assert {row[0]: row[1] == "integer" for row in layers} == {"/0/Conv": False, "/3/Conv": False, "/6/Gemm": True}
    assert report.scores["error"] <= world.truth["error"] + 0.02


def test_int8_retrains_when_calibration_alone_misses(world):
    report = compress(lopsided(200), data=world.root, epochs=20, augment="none", max_drop=0.3, lr=0.001, status=None)
    tried = candidates(report)
    assert report.json["training"][0]["name"] == "quantisation-aware training"
    assert "30 selection images" in report.page and report.scores["samples"] == 120
    assert tried["all integer, retrained"]["Integer MACs"] == 1
    assert tried["all integer, retrained"]["KL"] < tried["all integer"]["KL"]


def test_with_no_training_data_the_search_and_the_sign_off_share_no_image(world, monkeypatch):
    seen = []
    real = FloatGraph.__init__
    monkeypatch.setattr(FloatGraph, "__init__", lambda self, *args: real(self, *args) or seen.extend(self.inputs))
    report = compress(world.model, data=world.val)
    searched = {
        path
        for path, x in zip(world.paths, as_inputs(world.images), strict=True)
        if any(torch.allclose(x, s, atol=1e-4) for s in seen)
    }
    assert len(searched) == 30 and searched == set(world.paths) - {row["file"] for row in report.rows}
    assert "set aside" in report.findings


@pytest.mark.parametrize(("out", "kept"), [("out", "out/small.onnx"), (".", "small-candidate.onnx")])
def test_a_result_that_fails_the_gate_stays_in_the_reports_folder(world, out, kept):
    Path("small.onnx").write_text("yesterday's")
    report = compress(
        world.model,
        data=world.val,
        method="prune",
        macs=0.1,
        max_drop=0,
        output="small.onnx",
        force=True,
        out=out,
        status=3,
    )
    assert Path("small.onnx").read_text() == "yesterday's" and report.json["output"] == kept
    assert onnx.load(report.json["output"]) and "Do not ship" in report.output and "not retrained" in report.findings


@pytest.mark.parametrize(
    ("times", "words"), [([1.0, 1.2], "smaller, not faster"), ([1.0, 0.5], "and 2.0 times faster")]
)
def test_the_verdict_says_whether_it_is_faster(world, monkeypatch, times, words):
    monkeypatch.setattr("ncmi_audit.jobs.sign_off.latencies", lambda _: times)
    assert words in compress(world.model, data=world.root).json["verdict"]["headline"]


def test_fp16_keeps_float_arithmetic_where_half_would_overflow(world):
    assert candidates(compress(world.model, data=world.root, method="fp16"))["half precision"]["Status"] == "chosen"
    report = compress(
        export(Wrapped(after=lambda z: (z * 1e5).clamp(min=-1e9) / 1e5), "loud.onnx"), data=world.root, method="fp16"
    )
    assert "overflow" in report.page
    report.matches(world.truth, 1e-2)


def test_prune_then_recover_then_int8(world):
    report = compress(world.model, data=world.root, method="prune,int8", macs=0.4, max_drop=10, epochs=10)
    assert [step["method"] for step in report.json["compression"]] == ["prune", "int8"]
    assert (
        report.model["macs"] <= 0.4 * report.models[0]["macs"]
        and report.model["size_bytes"] < report.models[0]["size_bytes"] / 5
    )
    assert (report.json["training"][0]["loss"], report.json["training"][0]["settings"]["teacher"]) == ("cmic", "model")


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.shuffled, self.summed, self.turned = (nn.Conv2d(n, 8, 1) for n in (3, 8, 8, 8))
        self.depthwise, self.head = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Linear(8 * 64, 6)

    def forward(self, x):
        x = self.shuffled(self.plain(x).relu()).reshape(-1, 2, 4, 8, 8).transpose(1, 2).reshape(-1, 8, 8, 8)
        x = self.summed(x)
        return self.head(self.turned(x + self.depthwise(x).relu()).permute(0, 2, 3, 1).flatten(1))


def test_only_channels_that_can_be_removed_soundly_are(world):
    torch.manual_seed(0)
    inputs = as_inputs(world.images[:4])
    runner = Runner(with_flatten(Runner(onnx.load(export(Tangled(), "model.onnx"))), inputs))
    assert [name.split("/")[1] for name in removable(runner, inputs)] in (["plain", "summed"], ["plain", "depthwise"])
    assert "of its MACs remain" in refusal(
        "compress", "model.onnx", data=world.root, method="prune", macs=0.1, **STATED
    )


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("efficientnet", "prune,int8"),
        ("densenet", "prune"),
        ("shufflenet", "int8"),
        ("convnext", "int8"),
        ("vit", "int8"),
        ("swin", "fp16"),
    ],
)
def test_other_families_come_through(world, family, method):
    np.savez("val.npz", images=world.images[:125:3], labels=world.labels[:125:3])
    model = export(build(family), "model.onnx", torch.zeros(1, 3, 64, 64), free=False)
    report = compress(
        model, data="val.npz", method=method, macs=0.7 if "prune" in method else None, max_drop=100, status=3
    )  # untrained
    assert report.model["macs"] <= report.models[0]["macs"] * (0.7 if "prune" in method else 1)
    assert report.model["size_bytes"] < report.models[0]["size_bytes"]


def test_a_bias_added_as_a_row(world, integers_are_quick):
    model = onnx.load(world.model)
    next(tensor for tensor in model.graph.initializer if tensor.name == model.graph.node[-1].input[2]).dims.insert(0, 1)
    onnx.save(model, "model.onnx")
    compress("model.onnx", data=world.root, goal="latency").matches(world.truth, 0.1)


def test_what_cannot_be_compressed_is_refused_with_the_reason(world):
    torch.manual_seed(0)
    export(nn.Sequential(nn.Flatten(), nn.Linear(192, 6)), "linear.onnx")
    assert "100% of its MACs remain" in refusal("compress", "linear.onnx", data=world.root, method="prune", **STATED)
    assert "int8" in refusal("compress", world.model, data=world.root, method="int3")


@pytest.mark.parametrize("method", ["int8,fp16", "fp16,prune"])
def test_a_chain_that_cannot_work_is_refused_before_the_model_is_opened(world, method):
    assert "Put it last" in refusal("compress", "absent.onnx", data=world.root, method=method)


def test_divergence_in_optional_retraining_keeps_the_passing_candidates(world):
    report = compress(lopsided(200), data=world.root, epochs=20, augment="none", max_drop=0.3, lr=1e6, status=None)
    assert "could not be retrained" in report.findings and "diverged" in report.findings
    assert any(row["Status"] == "chosen" and row["KL"] < 0.005 for row in candidates(report).values())


def test_a_checkpoint_is_costed_as_its_float_graph(world, monkeypatch):
    torch.save({"state_dict": trained().state_dict(), "optimizer": torch.zeros(10**6)}, "last.pt")
    monkeypatch.setattr(
        "ncmi_plugins.models.torch_model.TorchModel.bare_call", lambda *_: pytest.fail("timed in torch")
    )
    report = compress("last.pt", arch=world.arch, data=world.root, method="fp16")
    assert report.models[0]["size_bytes"] == pytest.approx(world.model.stat().st_size, rel=0.05)
    assert report.models[0]["files"][0]["bytes"] > 4e6 and "float ONNX graph" in report.page


def rare_and_bright():
    """A model, and data in which the class that it tells by a very loud channel is 3 of 1,503 training images."""
    first, second, head = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Linear(4, 3)
    with torch.no_grad():
        first.weight.zero_(), first.bias.zero_(), second.bias.zero_(), head.weight.zero_()
        first.weight[:3, :, 0, 0] = torch.eye(3)
        second.weight[:, :, 0, 0] = torch.eye(4)
        head.weight[:, :3] = torch.tensor([[60.0, -60, 0], [-60, 60, 0], [0, 0, 30]])
        head.bias.copy_(torch.tensor([0, 0, -12.0]))
    network = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    for split, counts, seed in (("train", (750, 750, 3), 0), ("val", (100, 100, 15), 1)):
        labels = np.repeat([0, 1, 2], counts)
        pixels = (
            np.random.default_rng(seed).normal(20, 3, (len(labels), 8, 8, 3))
            + np.diag([20, 20, 220])[labels, None, None]
        )
        np.savez(f"{split}.npz", images=pixels.clip(0, 255).astype(np.uint8), labels=labels)
    return export(network, "model.onnx")


@pytest.mark.parametrize("train", ["train.npz", None])
def test_calibration_sees_a_rare_class_and_int8_keeps_it(integers_are_quick, train):
    model = rare_and_bright()
    Path("train.npz").rename("other.npz")
    report = compress(
        model,
        data="val.npz",
        train=train and "other.npz",
        mean=0,
        std=1,
        max_drop=10,
        calibration_samples=40,
        goal="latency",
    )
    assert [c["recall"] for c in report.scores["classes"]] == [1, 1, 1]


def test_the_verdict_names_the_limit_that_few_images_leave_in_doubt(world):
    report = compress(world.model, data=world.root, method="fp16", max_drop=0.5, max_size_mb=1)
    assert report.json["verdict"]["detail"][-1] == "There are too few images to be sure that it meets --max-drop."
