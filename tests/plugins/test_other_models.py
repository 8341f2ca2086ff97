"""PyTorch files, hubs, saved logits, and the contract that every model loader keeps."""

import argparse
import json
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

from ncmi_audit import registry
from ncmi_audit.options import ModelOptions
from ncmi_audit.testing import check_model_loader
from ncmi_plugins.models.architectures import BUILT_IN
from tests.support.commands import refusal, run
from tests.support.world import NAMES, STATED, Wrapped, as_inputs, logits_of, trained, truth

CPU = torch.device("cpu")


def hugging_face_folder():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(NAMES)))
    torch.manual_seed(0)
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained("hf")
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": 8, "width": 8},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    Path("hf/preprocessor_config.json").write_text(json.dumps(processor))
    return lambda x: network(x).logits


@pytest.fixture
def hub(monkeypatch):
    """Both hubs hand out the tiny network."""
    network = trained()
    network.pretrained_cfg = {"architecture": "tiny", "mean": [0.5] * 3, "std": [0.5] * 3, "input_size": [3, 8, 8]}
    network.pretrained_cfg["crop_pct"] = 1
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: network)
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, **_: network)


@pytest.mark.parametrize("name", registry.installed("models"))
def test_contract(world, hub, name):
    np.savez("logits.npz", files=world.paths, logits=logits_of(world.images))
    network = hugging_face_folder() if name == "huggingface" else trained()
    sources = {
        "onnx": world.model,
        "pytorch": world.weights,
        "hub": "timm:tiny",
        "logits": "logits.npz",
        "huggingface": "hf",
    }
    inputs = as_inputs(world.images[:5])
    check_model_loader(name, str(sources[name]), inputs, network(inputs), world.paths[:5], arch=world.arch)
    if name != "logits":
        model = registry.load("models", name)().load(str(sources[name]), ModelOptions(arch=world.arch), CPU)
        assert model.differentiable(inputs, CPU) and model.trainable(inputs).head


def prefixed(prefix):
    return {prefix + key: value for key, value in trained().state_dict().items()}


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        (
            "a.pth",
            lambda: {"state_dict": prefixed("module."), "args": argparse.Namespace(lr=0.1), "best": np.float64(1)},
        ),
        ("a.th", lambda: {"model": prefixed("_orig_mod."), "epoch": 3}),
        ("a.ckpt", lambda: {"state_dict": prefixed("model.")}),
        ("a.safetensors", lambda: prefixed("")),
    ],
)
def test_checkpoints_as_scripts_save_them(world, name, contents):
    (save_file if name.endswith("safetensors") else torch.save)(contents(), name)
    run(name, arch=world.arch, data=world.val, **STATED).matches(world.truth)


def test_weights_saved_on_a_gpu(world):
    with zipfile.ZipFile(world.weights) as source, zipfile.ZipFile("gpu.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0"))
    assert b"cuda:0" in Path("gpu.pt").read_bytes()
    run("gpu.pt", arch=world.arch, data=world.val, **STATED).matches(world.truth)


@pytest.mark.parametrize(
    ("arch", "build", "millions"),
    [
        ("ResNet-20", lambda: BUILT_IN["resnet20"](10), 0.27),
        ("resnet32", lambda: BUILT_IN["resnet32"](10), 0.47),
        ("resnet56", lambda: BUILT_IN["resnet56"](10), 0.86),
        ("resnet110", lambda: BUILT_IN["resnet110"](10), 1.73),
        ("vgg13", lambda: BUILT_IN["vgg13"](10), 9.41),
        ("wrn-28-10", lambda: BUILT_IN["wrn-28-10"](10), 36.48),
        ("squeezenet1_1", lambda: torchvision.models.squeezenet1_1(num_classes=10), 0.73),
        ("lcnet_035", lambda: timm.create_model("lcnet_035", num_classes=10), 0.38),
    ],
)
def test_architectures_by_name_with_the_class_count_from_the_head(arch, build, millions):
    network, inputs = build().eval(), torch.randn(1, 3, 32, 32)
    torch.save(network.state_dict(), "weights.pt")
    model = registry.load("models", "pytorch")().load("weights.pt", ModelOptions(arch=arch), CPU)
    assert model.facts.parameters / 1e6 == pytest.approx(millions, abs=0.02)
    assert torch.allclose(model(inputs), network(inputs), rtol=1e-3, atol=1e-3)


def test_weights_that_do_not_fit(world):
    assert "--arch" in refusal("run", world.weights, data=world.val)
    assert "No architecture" in refusal("run", world.weights, arch="resnet21", data=world.val)
    message = refusal("run", world.weights, arch="resnet20", data=world.val)
    assert "missing: conv1.weight" in message and "unexpected: 0.weight" in message


def exported(path):
    shapes = ({0: torch.export.Dim.AUTO},)
    torch.export.save(torch.export.export(trained(), (torch.zeros(2, 3, 8, 8),), dynamic_shapes=shapes), path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("whole.pt", lambda path: torch.save(trained().train(), path)),
        ("script.pt", lambda path: torch.jit.script(trained()).save(path)),
        ("a.pt2", exported),
    ],
)
def test_files_that_can_run_code_need_trust(world, name, save):
    with warnings.catch_warnings(action="ignore"):
        save(name)
    assert "--trust" in refusal("run", name, data=world.val)
    run(name, data=world.val, trust=True, **STATED).matches(world.truth)


def test_an_untrusted_pickle_does_not_run(world):
    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    torch.save({"state_dict": trained().state_dict(), "extra": Trap()}, "trap.pt")
    assert "--trust" in refusal("run", "trap.pt", arch=world.arch, data=world.val)
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    "wrap", [lambda z: (z.repeat(1, 3), z), lambda z: {"aux": -z, "logits": z}, lambda z: SimpleNamespace(logits=z)]
)
def test_logits_are_found_in_what_a_module_returns(world, wrap):
    model = registry.load("models", "pytorch")().wrap(Wrapped(after=wrap).train(), ModelOptions(), CPU)
    assert model(as_inputs(world.images)).detach().numpy() == pytest.approx(logits_of(world.images), abs=1e-4)


def test_a_module_that_views_its_feature_maps(world):
    Path("old.py").write_text(
        "from tests.support.world import tiny\n"
        "def build():\n"
        "    network = tiny()\n"
        "    network[5].forward = lambda x: x.view(len(x), -1)\n"
        "    return network"
    )
    run(world.weights, arch="old.py:build", data=world.val, probes=None, probe_samples=12, **STATED).matches(
        world.truth
    )


def test_hub_models_bring_their_preprocessing(world, hub):
    report = run("timm:tiny", data=world.val)
    report.matches(world.truth)
    assert report.model["preprocessing"]["origins"]["mean"] == "timm config"
    stated = (
        registry.load("models", "hub")()
        .load("torchvision:resnet50", ModelOptions(), CPU)
        .facts.stated["torchvision weights"]
    )
    assert (stated.size, stated.crop, stated.classes[1]) == ((224, 224), 224 / 232, "goldfish")


def test_a_hugging_face_folder(world):
    network = hugging_face_folder()
    run("hf", data=world.val).matches(truth(world.images, world.labels, network), 2e-2)


@pytest.mark.parametrize("form", ["npz", "csv", "spreadsheet", "probabilities", "data frame"])
def test_saved_logits_stand_in_for_a_model(world, form):
    logits, paths, name = (
        logits_of(world.images)[::-1],
        world.paths[::-1],
        "saved.npz" if form == "npz" else "saved.csv",
    )
    values = torch.tensor(logits.copy()).double().softmax(1).numpy() if form == "probabilities" else logits
    lines = [",".join([path, *map(str, row)]) for path, row in zip(paths, values, strict=True)]
    if form == "spreadsheet":
        cells = (
            [path.replace("/", "\\"), *(str(v).replace(".", ",") for v in row[::-1])]
            for path, row in zip(paths, values, strict=True)
        )
        lines = ["\ufeffOn-device run", ";".join(["file", *NAMES[::-1]]), "", *map(";".join, cells)]
    if form == "data frame":
        lines = [
            f",{','.join(NAMES)},note,file",
            *(f"{i},{line.partition(',')[2]},fine,{paths[i]}" for i, line in enumerate(lines)),
        ]
    Path("saved.csv").write_bytes("\r\n".join(lines).encode())
    np.savez("saved.npz", files=paths, logits=logits)
    report = run(world.model, name, data=world.val, probes="corruptions", probe_samples=12, max_drop=0, **STATED)
    report.matches(world.truth)
    assert report.model["comparison"]["changed"] == 0 and "not probed" in report.findings


def test_saved_logits_that_lack_an_image_name_it(world):
    np.savez("saved.npz", files=world.paths[1:], logits=logits_of(world.images)[1:])
    assert world.paths[0] in refusal("run", "saved.npz", data=world.val)
