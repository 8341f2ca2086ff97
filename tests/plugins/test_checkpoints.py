"""Checkpoints and graphs as training frameworks and exporters leave them."""

import argparse
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torchvision

from ncmi_audit.options import ModelOptions, Preparation
from ncmi_plugins.models.checkpoint import CheckpointLoader
from ncmi_plugins.onnx_graph import installation
from tests.support.commands import refusal, run
from tests.support.world import NAMES, STATED, trained

WEIGHTS = trained().state_dict()


def under(prefix, weights=WEIGHTS):
    return {prefix + key: value for key, value in weights.items()}


def audit(world, contents, protocol=2, **flags):
    torch.save(contents, "last.ckpt", pickle_protocol=protocol)
    return run("last.ckpt", arch=world.arch, data=world.val, **STATED | flags)


@pytest.mark.parametrize(
    ("prefix", "extra"),
    [
        ("model.", {"criterion.weight": torch.ones(6)}),
        ("net.backbone.", {"class_weights": torch.ones(6), "val_confmat.confmat": torch.zeros(6, 6)}),
        ("", {"loss_fn.pos_weight": torch.ones(6)}),
    ],
)
def test_what_served_only_for_training_is_left_out_and_named(world, prefix, extra):
    report = audit(world, {"state_dict": under(prefix) | extra})
    report.matches(world.truth)
    assert all(key in report.findings for key in extra)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"neck.weight": torch.ones(6, 6), "neck.bias": torch.ones(6)}, "neck.weight"),
        (under("teacher."), "model, teacher"),
    ],
)
def test_another_layer_or_another_network_is_refused(world, extra, words):
    torch.save({"state_dict": under("model.") | extra}, "last.ckpt")
    message = refusal("run", "last.ckpt", arch=world.arch, data=world.val)
    assert words in message and "last.ckpt" in message


@pytest.mark.parametrize("meta", [{"dataset_meta": {"classes": tuple(NAMES)}}, {"CLASSES": NAMES}])
def test_a_backbone_and_a_head_under_their_own_names(world, meta):
    weights = {("head." if key[0] == "6" else "backbone.") + key: value for key, value in WEIGHTS.items()}
    report = audit(world, {"meta": meta, "state_dict": weights})
    report.matches(world.truth)
    assert "checkpoint's class names" in report.model["class_map"]["method"]


@pytest.mark.parametrize(
    ("plain", "key", "averaged"),
    [
        ("state_dict", "state_dict_ema", WEIGHTS),
        ("model", "model_ema", under("module.") | {"n_averaged": torch.tensor(3)}),
    ],
)
def test_averaged_weights_are_preferred_and_a_flag_takes_the_others(world, plain, key, averaged):
    contents = {plain: WEIGHTS | {"6.weight": 2 * WEIGHTS["6.weight"]}, key: averaged}
    report = audit(world, contents)
    report.matches(world.truth)
    assert key in report.findings and "--weights plain" in report.findings
    assert audit(world, contents, weights="plain").scores["cross_entropy"] > 1.1 * world.truth["cross_entropy"]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_later_pickle_protocols_and_numpy_arrays_need_no_trust(world, protocol):
    extras = {"history": np.arange(6.0).reshape(2, 3), "args": argparse.Namespace(out=Path("x")), "seen": {1, 2}}
    audit(world, {"model": WEIGHTS, "rng": np.random.get_state()} | extras, protocol).matches(world.truth)


class Touch:
    def __reduce__(self):
        return os.mkdir, ("touched",)


@pytest.mark.parametrize("protocol", [2, 4])
def test_no_protocol_runs_code(world, protocol):
    torch.save({"model": WEIGHTS, "history": np.zeros(2), "hook": Touch()}, "last.pt", pickle_protocol=protocol)
    assert "mkdir" in refusal("run", "last.pt", arch=world.arch, data=world.val) and not Path("touched").exists()


@pytest.mark.parametrize("batch", [1, 4])
def test_an_exported_program_with_a_fixed_batch(world, batch):
    torch.export.save(torch.export.export(trained(), (torch.zeros(batch, 3, 8, 8),)), "fixed.pt2")
    run("fixed.pt2", trust=True, data=world.val, **STATED).matches(world.truth)


def loaded(path, **options):
    return CheckpointLoader().load(path, ModelOptions(**options), torch.device("cpu"))


@pytest.mark.parametrize(
    ("auxiliary", "arch", "rescales"), [(False, "googlenet", True), (True, "googlenet.plain", False)]
)
def test_googlenet_is_built_as_torchvision_builds_it_and_reloads(auxiliary, arch, rescales):
    torch.manual_seed(0)
    network = torchvision.models.googlenet(
        num_classes=3, aux_logits=auxiliary, transform_input=rescales, init_weights=False
    )
    torch.save(network.state_dict(), "weights.pth")
    model = loaded("weights.pth", arch=arch)
    model.trainable(torch.zeros(1, 3, 32, 32)).save(Path("written.pt"), Preparation())
    for each in (model, loaded("written.pt"), loaded("written.pt", arch="googlenet")):
        assert (each.module.network.transform_input, each.module.network.aux_logits) == (rescales, auxiliary)


def test_a_torchvision_vit_takes_its_size_from_its_weights(monkeypatch):
    def small(name, **options):
        return torchvision.models.VisionTransformer(options.pop("image_size", 224), 16, 1, 1, 8, 8, **options)

    monkeypatch.setattr(torchvision.models, "get_model", small)
    torch.save(small("", image_size=384, num_classes=3).state_dict(), "weights.pth")
    assert loaded("weights.pth", arch="torchvision:vit_b_16").facts.usual_size == (384, 384)


def test_hard_linked_external_weights(world):
    onnx.save(onnx.load(world.model), "model.onnx", save_as_external_data=True, location="weights.bin")
    os.link("weights.bin", "in-a-cache")
    run("model.onnx", data=world.val, **STATED).matches(world.truth)
    Path("weights.bin").write_bytes(Path("weights.bin").read_bytes()[:5000])
    assert "weights.bin is cut short" in refusal("run", "model.onnx", data=world.val)


def test_two_onnx_runtimes_in_one_folder_are_reported(world, monkeypatch):
    monkeypatch.setattr(installation, "_installed", lambda: ["onnxruntime-gpu", "onnxruntime"])
    assert "pip uninstall -y onnxruntime-gpu onnxruntime" in run(world.model, data=world.val, **STATED).findings
