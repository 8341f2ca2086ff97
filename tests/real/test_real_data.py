"""Real models and data. These skip unless NCMI_AUDIT_TEST_DATA names the folder that holds them."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from ncmi_audit.data.geometry import open_picture
from ncmi_audit.data.images import as_image
from ncmi_plugins.onnx_graph.executor import executor_for
from ncmi_plugins.onnx_graph.runtime import Runner
from tests.support.commands import ROOT, job, refusal, run
from tests.support.copies import CHANGES, called_copies
from tests.support.world import export

ONNX = [
    "cifar100_resnet20",
    "cifar10_resnet32",
    "cifar10_resnet8",
    "cifar10_resnet_2b",
    "cifar10_keras_nhwc",
    "mnist_cntk",
]


def expected(shared, name):
    values = json.loads((shared / "expected.json").read_text())[name]
    data = shared / values["data"].split()[0] / "test-00000-of-00001.parquet"
    return values, data, {key: ",".join(map(str, values[key])) for key in ("mean", "std")}


@pytest.mark.parametrize("name", ONNX)
def test_onnx_models_with_and_without_flags(shared, name):
    values, data, flags = expected(shared, f"{name}.onnx")
    if name == "cifar100_resnet20":
        subprocess.run([sys.executable, shared / "unpack.py", data.parent, "cifar100", "test"], check=True)
        data = "cifar100/test"
    run(shared / "models" / f"{name}.onnx", data=data, **flags).matches(values, 1e-3)
    assert run(shared / "models" / f"{name}.onnx", data=data).scores["error"] <= values["error"] + 0.005


def test_a_state_dict_on_parquet(shared):
    values, data, flags = expected(shared, "cifar100_resnet56.pt")
    run(shared / "models/cifar100_resnet56.pt", arch="resnet56", data=data, **flags).matches(values, 1e-3)


def test_one_config_audits_the_six_cifar10_models(shared):
    text = (ROOT / "benchmarks/cifar10.toml").read_text().replace("DATA/", f"{shared}/")
    Path("ncmi-audit.toml").write_text(
        text.replace("zero_padded_resnet.py", str(ROOT / "benchmarks/zero_padded_resnet.py"))
    )
    report = run()
    assert report.json["correlations"][0]["n"] == 6 and report.json["correlations"][0]["ncmi"]["pearson"] > 0.9
    for place, model in enumerate(report.models):
        report.matches(expected(shared, Path(model["source"]).name)[0], 1e-3, place)


def test_a_scikit_learn_pipeline_is_fed_raw_pixels_and_searched_blind(shared):
    report = run(shared / "models/mnist_sklearn.onnx", data=shared / "data/mnist", probes=None, probe_samples=50)
    assert "0-255" in report.model["preprocessing"]["description"]
    assert (report.scores["error"], round(report.scores["ncmi"], 3)) == (0.1645, 0.074)
    assert "black-box" in report.model["probes"]["adversarial"]["summary"]


def test_a_limit_does_not_pass_an_ncmi_gate_that_the_whole_split_fails(shared):
    _, data, flags = expected(shared, "cifar100_resnet20.onnx")
    report = run(shared / "models/cifar100_resnet20.onnx", data=data, limit=1000, max_ncmi=0.09, status=3, **flags)
    assert report.scores["ncmi"] < 0.09 < 0.109 < report.scores["ncmi_interval"][1]


def test_a_rare_class_is_delivered_intact(shared):
    subprocess.run([sys.executable, shared / "make_cases.py", ".", "rare_class"], check=True, capture_output=True)
    job("compress", "rare_class/model.onnx", data="rare_class/val", mean=0.16, std=0.05, output="small.onnx")
    report = run("small.onnx", data="rare_class")
    assert {c["name"]: c["recall"] for c in report.scores["classes"]}["hotspot"] == 1
    assert report.json["data"]["val"]["also_in_train"] == 0


def test_resaved_photos_are_copies_and_distinct_digits_are_not(shared):
    photos, digits = (
        [
            cell["bytes"]
            for cell in pq.read_table(shared / "data" / name / "test-00000-of-00001.parquet")["image"].to_pylist()
        ]
        for name in ("photos", "mnist")
    )
    for change in CHANGES.values():
        assert called_copies(photos, [change(Image.open(io.BytesIO(file))) for file in photos[::4]], 224).mean() >= 0.95
    assert called_copies(digits[::2], digits[1::2], 28).mean() < 1 / 200


def test_custom_operators_are_refused_by_name(shared):
    assert "Quant (onnx.brevitas)" in refusal(
        "run", shared / "models/mnist_custom_ops.onnx", data=shared / "data/mnist"
    )


@pytest.mark.parametrize("name", ONNX)
def test_the_executor_matches_onnx_runtime(shared, name):
    runner = Runner(onnx.load(shared / "models" / f"{name}.onnx"))
    inputs = torch.rand(3, *runner.input.shape[1:], generator=torch.Generator().manual_seed(0))
    assert torch.allclose(executor_for(runner, inputs, torch.device("cpu"))(inputs), runner(inputs), atol=1e-3)


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="the model hub is out of reach")
def test_a_timm_model_and_its_bare_export_on_photos(shared):
    import timm

    assert round(run("timm:resnet18.tv_in1k", data=shared / "data/photos").scores["error"], 3) == 0.183
    export(timm.create_model("resnet18.tv_in1k", pretrained=True), "bare.onnx", torch.zeros(1, 3, 224, 224))
    assert run("bare.onnx", data=shared / "data/photos").scores["error"] <= 0.188


def test_every_image_decodes_to_what_a_browser_shows(shared, browser):
    """Formats that a browser cannot show are held to a copy of the same picture that it can, where there is one."""
    page, compared = browser.new_page(viewport={"width": 600, "height": 600}), 0
    paths = [path for path in sorted((shared / "images").glob("*/*")) if path.name != "LICENSE"]
    for path in paths:
        found = as_image(open_picture(path.read_bytes(), path.name)).convert("RGB")
        assert path.name in ("multipage.tiff", "16bit.cropped.tif") or np.asarray(found).std() > 5, path.name
        if path.suffix in (".tif", ".tiff", ".ppm", ".pgm"):
            if not path.name.startswith("hopper"):
                continue
            path = path.with_name("hopper_gray.jpg" if path.suffix == ".pgm" else "hopper.png")
        elif "orientation" in path.name and path.suffix == ".webp":  # Chromium ignores a WebP's orientation
            path = path.with_name("hopper.png")
        Path("page.html").write_text(
            f'<body style="margin:0;background:white"><img src="{path.as_uri()}" style="display:block">'
        )
        page.goto(Path("page.html").absolute().as_uri())
        page.locator("img").screenshot(path="shown.png")
        shown = Image.open("shown.png").convert("RGB")
        # A browser also applies gamma and colour profiles, which no training pipeline does: compare the shapes.
        assert shown.size == found.size and np.corrcoef(np.ravel(shown), np.ravel(found))[0, 1] > 0.93, path.name
        compared += 1
    assert compared >= len(paths) - 3


CASES = {
    "custom_vision_bgr": ("model.onnx --data val", 0.08, 0.0341, ""),
    "yolo_dynamic_imgsz": ("model.onnx --data val", 0.1333, 0.0527, ""),
    "roboflow_one_hot": ("model.onnx --data data", 0.08, 0.0341, ""),
    "kaggle_root": ("model.onnx --data data", 0.08, 0.0341, "test has no labels"),
    "hf_metadata_jsonl": ("model.onnx --data data", 0.08, 0.0341, ""),
    "lightning_weighted_loss": ("last.ckpt --arch resnet20 --data val", 0.08, 0.0385, "criterion.weight"),
    "mmpretrain_keys": ("epoch_3.pth --arch resnet20 --data val", 0.08, 0.0385, ""),
    "archives/zip": ("model.onnx --data val.zip", 0.08, 0.0341, ""),
    "archives/tar": ("model.onnx --data val-000000.tar", 0.08, 0.0341, ""),
}


@pytest.fixture(scope="module")
def cases(shared, tmp_path_factory):
    names = {name.partition("/")[0] for name in CASES} | {"twelve_bit", "float_overshoot", "logits_with_latency"}
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, shared / "make_cases.py", folder, *names], check=True, capture_output=True)
    return folder


def test_the_field_cases(cases, monkeypatch):
    def case(name, line):
        monkeypatch.chdir(cases / name.partition("/")[0])
        return run(*line.split())

    for name, (line, error, ncmi, words) in CASES.items():
        report = case(name, line)
        assert (round(report.scores["error"], 4), round(report.scores["ncmi"], 4)) == (error, ncmi), name
        assert words in report.findings
    eight, twelve = (case("twelve_bit", f"model.onnx --data {data} --mean 0 --std 1") for data in ("val8", "val"))
    twelve.matches(eight.scores, 1e-2)
    assert "use 12 bits" in twelve.findings
    assert (
        case("float_overshoot", "model.onnx --data val.npz --mean 0 --std 1").scores["error"] == eight.scores["error"]
    )
    assert case("logits_with_latency", "logits.csv --data val").scores["error"] == 0
