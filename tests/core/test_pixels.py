"""Deep and float images, the channel order, and sizes that nothing states."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ncmi_audit
from ncmi_audit.analysis.probing import probe_subset
from ncmi_audit.config import combine
from ncmi_audit.contracts import Split
from ncmi_audit.data.geometry import Geometry
from ncmi_audit.data.pixels import Pixels
from tests.support.commands import job, refusal, run
from tests.support.world import NAMES, STATED, Wrapped, as_inputs, export, truth, write_folder


def colour_png(values):
    """16 bits a channel, which Pillow cannot write."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def save_each(folder, images, labels, suffix):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (path := Path(folder, NAMES[label], f"{index:04}.{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(colour_png(image)) if image.ndim == 3 else Image.fromarray(image).save(path)
    return folder


@pytest.fixture
def grey(world):
    """A grey model, its images with one that is nearly black, and what they give."""
    images = world.images[..., 0].copy()
    images[0] //= 40
    model = export(Wrapped(lambda x: x.expand(-1, 3, -1, -1)), "grey.onnx", torch.zeros(1, 1, 8, 8))
    return model, images, truth(images[..., None].repeat(3, 3), world.labels)


@pytest.mark.parametrize(
    ("white", "dtype", "suffix"),
    [(4095, "u2", "png"), (1023, "u2", "tif"), (65535, "u2", "png"), (4095, "i4", "tif"), (255, "f4", "tif")],
)
def test_one_range_serves_the_whole_dataset(world, grey, white, dtype, suffix):
    model, images, expected = grey
    levels = images / 255 * white
    save_each("val", (levels if dtype == "f4" else levels.round()).astype(dtype), world.labels, suffix)
    report = run(model, data="val", **STATED)
    report.matches(expected, 5e-3)
    assert f"use {white.bit_length()} bits" in report.findings
    assert f"--bit-depth {white.bit_length()}" in report.model["preprocessing"]["flags"]


def test_twelve_bit_colour_keeps_its_depth_and_a_written_model_remembers_it(world):
    levels = (world.images / 255 * 4095).round().astype(np.uint16)
    report = job("calibrate", world.model, data=save_each("val", levels, world.labels, "png"), **STATED)
    run(world.model, data="val", **STATED).matches(world.truth, 1e-3)
    dark = save_each("dark", levels // 4, world.labels, "png")
    assert "use 10 bits" in run(world.model, data=dark, **STATED).findings
    assert "use 12 bits" in run(report.json["output"], data=dark).findings
    assert "use 14 bits" in run(world.model, data=dark, bit_depth=14, **STATED).findings
    assert "--bit-depth 12" in refusal("run", world.model, data="val", bit_depth=10, **STATED)


def test_deep_and_ordinary_files_can_share_a_folder(world):
    write_folder(Path("val"), world.images, world.labels)
    save_each("val", world.images[:40].astype(np.uint16) * 257, world.labels[:40], "png")
    run(world.model, data="val", **STATED).matches(world.truth)


def test_the_depth_reaches_a_preprocessing_function(world):
    save_each("val", (world.images / 255 * 4095).round().astype(np.uint16), world.labels, "png")
    Path("own.py").write_text(
        "import numpy as np\n"
        "def rounded(image): return np.asarray(image, np.float32) / 127.5 - 1\n"
        "def deep(image): return image.info['pixels'] * 2 - 1 if 'pixels' in image.info else 0 * rounded(image) + "
        "np.asarray(image)[:1, :1] / 127.5 - 1\n"
    )
    for function in ("rounded", "deep"):
        run(world.model, data="val", preprocess=f"own.py:{function}").matches(world.truth, 1e-3)


@pytest.mark.parametrize("form", ["npz", "tif"])
@pytest.mark.parametrize("stray", [1.003, -0.004])
def test_floats_a_little_past_the_range_are_still_in_it(world, grey, form, stray):
    model, images, _ = grey
    floats = (images / 255).astype(np.float32)
    floats[::4, 0, 0] = stray
    np.savez("val.npz", images=floats, labels=world.labels)
    data = "val.npz" if form == "npz" else save_each("val", floats, world.labels, "tif")
    run(model, data=data, **STATED).matches(truth(255 * floats[..., None].repeat(3, 3), world.labels))


@pytest.mark.parametrize("gain", [1, 255, 4095, 7.5])
def test_the_apis_float_tensors_reach_the_model_unchanged(world, gain):
    inputs = (as_inputs(world.images) + 1) / 2 * gain
    inputs[0] /= 100
    inputs[3, 0, 0, 0] = 1.003 * gain
    seen = []
    network = Wrapped(lambda x: seen.append(x) or x / gain * 2 - 1)
    ncmi_audit.audit(network, list(zip(inputs, world.labels, strict=True)), probes="none")
    fed = torch.cat([x for x in seen if x.shape[1:] == inputs.shape[1:]])
    assert all(torch.isclose(fed, image, rtol=1e-5, atol=1e-6 * gain).flatten(1).all(1).any() for image in inputs)


def test_values_that_are_no_pixels_name_their_file(world, grey):
    model, images, _ = grey
    save_each("val", images.astype(np.int32) * 16 - 2000, world.labels, "tif")
    assert ".tif of val has values down to" in refusal("run", model, data="val", **STATED)


@pytest.mark.parametrize("mean", [(0.5, 0.5, 0.5), (0.406, 0.456, 0.485), (0.485, 0.456, 0.406)])
def test_the_channel_order_is_tried_for_the_winning_recipe(world, mean):
    std = {0.5: (0.5,) * 3, 0.406: (0.225, 0.224, 0.229), 0.485: (0.229, 0.224, 0.225)}[mean[0]]
    centre, spread = (torch.tensor(each).view(3, 1, 1) for each in (mean, std))
    model = export(Wrapped(lambda x: (x * spread + centre).flip(1) * 2 - 1), "model.onnx")
    report = run(model, data=world.val)
    assert report.model["preprocessing"]["settings"]["color"] == "bgr"
    assert report.scores["error"] <= world.truth["error"] + 0.03
    stated = run(model, data=world.val, mean=",".join(map(str, mean)), std=",".join(map(str, std)))
    assert stated.model["preprocessing"]["settings"]["color"] == "rgb" and "--color bgr" in stated.findings


@pytest.mark.parametrize("side", [48, 8])
def test_usual_sizes_are_tried_beside_the_files_own(world, side):
    """The model looks only at the first 32 pixels each way."""
    write_folder(Path("val"), world.images.repeat(side // 8, 1).repeat(side // 8, 2), world.labels)
    corner = lambda x: nn.functional.avg_pool2d(nn.functional.pad(x, (0, 32, 0, 32))[:, :, :32, :32], 4)  # noqa: E731
    axes = {"images": {0: "n", 2: "h", 3: "w"}}
    report = run(export(Wrapped(corner), "model.onnx", torch.zeros(1, 3, 32, 32), free=axes), data="val", **STATED)
    assert report.model["preprocessing"]["settings"]["size"][0] in (28, 32)
    assert report.scores["error"] <= world.truth["error"] + 0.08


@pytest.mark.parametrize("shape", [(1, 64, 1), (1, 1, 64), (1, 64, 1, 1)])
@pytest.mark.parametrize("size", [None, "8,8"])
def test_an_input_is_flat_whatever_its_axes_of_length_one(world, grey, shape, size):
    _, images, expected = grey
    np.savez("val.npz", images=images, labels=world.labels)
    model = export(Wrapped(lambda x: x.reshape(-1, 1, 8, 8).expand(-1, 3, -1, -1)), "flat.onnx", torch.zeros(shape))
    run(model, data="val.npz", size=size, **STATED).matches(expected)


def test_the_limit_on_the_inputs_side_holds(world):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 6))
    assert "4096" in refusal("run", export(network, "wide.onnx", torch.zeros(1, 3, 8, 4097)), data=world.val)


def test_probes_and_caches_budget_in_bytes():
    large = type("Large", (), {"example": torch.empty(1, 3, 2048, 2048), "macs": 1})
    assert len(probe_subset([large], np.arange(100) % 5, combine({}, {}), spread=False)) == 5
    split = Split("", list("abcd"), np.zeros(4), ["x"], lambda _: np.zeros((8, 8, 3), np.float32))
    pixels = Pixels(split, Geometry((8, 8)), keep=True, room=2500)
    assert len(pixels.batch(range(4))) == 4 and len(pixels._kept) == 2
