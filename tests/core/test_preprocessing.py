"""How images are decoded, resized and normalised."""

import io
import json
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from ncmi_audit.data.geometry import Geometry, open_picture
from ncmi_audit.data.images import as_image
from ncmi_audit.subject.subject import Subject
from tests.support.commands import refusal, run
from tests.support.properties import seeded
from tests.support.world import STATED, Wrapped, draw, export, trained, truth, write_folder


def channels(*values):
    return torch.tensor(values).view(3, 1, 1)


TO_UNIT = {
    "[0, 1]": lambda x: x,
    "0-255": lambda x: x / 255,
    "Caffe": lambda x: (x + channels(103.939, 116.779, 123.68)).flip(1) / 255,
    "ImageNet": lambda x: x * channels(0.229, 0.224, 0.225) + channels(0.485, 0.456, 0.406),
}


def expecting(name, **options):
    return export(Wrapped(before=lambda x: 2 * TO_UNIT[name](x) - 1), "model.onnx", **options)


@pytest.mark.parametrize("name", TO_UNIT)
def test_an_unstated_recipe_is_found_and_its_flags_pin_it(world, name):
    report = run(expecting(name), data=world.val)
    report.matches(world.truth, 1e-3)
    recipe = report.model["preprocessing"]
    assert name in recipe["description"] and len(recipe["trials"]) > 4
    assert recipe["flags"] in report.output and "may not be the deployed one" in report.page
    pinned = run("model.onnx", *shlex.split(recipe["flags"]), data=world.val)
    pinned.matches(world.truth, 1e-3)
    assert set(pinned.model["preprocessing"]["origins"].values()) == {"flags"}


def test_images_that_settled_the_recipe_are_not_run_again_nor_taken_for_another_splits(world, monkeypatch):
    seen = Counter()
    call = Subject.__call__

    def counted(subject, images):
        seen[subject] += len(images)
        return call(subject, images)

    monkeypatch.setattr(Subject, "__call__", counted)
    report = run(world.model, data=world.root, **STATED)
    report.matches(world.truth)
    train = report.model["splits"]["train"]
    assert train["cross_entropy"] == pytest.approx(truth(*draw(60, seed=1))["cross_entropy"], rel=1e-4)
    assert max(seen.values()) == len(world.labels) + train["samples"]


def test_a_copy_is_fed_as_its_parent_and_another_model_as_it_needs(world):
    report = run(world.model, shutil.copy(world.model, "copy.onnx"), expecting("0-255"), data=world.val)
    first, copy, other = (model["preprocessing"] for model in report.models)
    assert copy["settings"] == first["settings"] and not copy["trials"]
    assert "0-255" in other["description"] and "differs from the first model's" in report.findings


@pytest.mark.parametrize("order", [1, -1])
def test_a_gated_comparison_asks_when_the_models_need_different_inputs(world, order):
    models = [Path(expecting("[0, 1]")).rename("unit.onnx"), expecting("0-255")][::order]
    message = refusal("run", *models, data=world.val, max_drop=1)
    assert "different preprocessing" in message and "0-255" in message and "--mean" in message


def test_no_score_depends_on_the_order_of_the_models(world):
    """Each of the two would do a little worse with the other's recipe."""
    pixels = torch.from_numpy(world.images).flatten(0, 2) / 255
    mean, std = pixels.mean(0).view(3, 1, 1), pixels.std(0).view(3, 1, 1)
    export(Wrapped(lambda x: 2 * (x * std + mean) - 1), "own.onnx")
    export(trained(steps=20), "other.onnx")
    export(trained(steps=20).half(), "half.onnx", torch.zeros(1, 3, 8, 8).half())
    alone = {name: run(f"{name}.onnx", data=world.val).model for name in ("own", "other")}
    for names in (["own", "other", "half"], ["half", "own", "other"]):
        models = {model["name"]: model for model in run(*(f"{name}.onnx" for name in names), data=world.val).models}
        for name, model in alone.items():
            assert models[name]["splits"]["val"]["cross_entropy"] == model["splits"]["val"]["cross_entropy"]
        assert models["half"]["preprocessing"]["settings"] == alone["other"]["preprocessing"]["settings"]
        assert models["half"]["preprocessing"]["origins"]["mean"] == "as for other.onnx"


def test_a_centre_crop_is_found(world):
    framed = np.random.default_rng(0).integers(2, size=(150, 8, 24, 3), dtype=np.uint8) * 255
    framed[:, :, 8:16] = world.images
    write_folder(Path("val"), framed, world.labels)
    report = run(world.model, data="val", **STATED)
    assert report.model["preprocessing"]["settings"]["resize"] == "crop"
    assert report.scores["error"] < world.truth["error"] + 0.05


def test_sources_are_trusted_in_order(world):
    def chosen(**flags):
        recipe = run("model.onnx", data=world.val, **flags).model["preprocessing"]
        return recipe["origins"]["mean"], recipe["settings"]["mean"][0]

    export(trained(), "model.onnx")
    Path("config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.51] * 3, "std": [0.5] * 3}}))
    assert chosen() == ("timm config", 0.51)
    Path("preprocessor_config.json").write_text(json.dumps({"image_mean": [0.52] * 3, "image_std": [0.5] * 3}))
    assert chosen() == ("preprocessor_config.json", pytest.approx(0.52))
    export(trained(), "model.onnx", metadata={"mean": "0.53,0.53,0.53", "std": "[0.5, 0.5, 0.5]"})
    assert chosen() == ("ONNX metadata", 0.53)
    Path("ncmi-audit.toml").write_text('[[models]]\nsource = "model.onnx"\nmean = 0.54\nstd = 0.5')
    assert chosen() == ("config file", 0.54)
    assert chosen(mean=127.5, std=127.5) == ("flags", 0.5)


def test_a_config_as_windows_saves_it_gives_each_model_its_own_settings(world):
    Path("setup/models").mkdir(parents=True)
    Path(expecting("0-255")).rename("setup/models/raw.onnx")
    lines = [
        f"data = '{world.val}'",
        "",
        "[[models]]",
        r"source = 'models\raw.onnx'",
        "mean = 0",
        "std = 0.00392156863",
    ]
    lines += [
        "[[models]]",
        f"source = '{world.weights}'",
        f"arch = '{world.arch}'",
        "name = 'torch'",
        "mean = '0.5'",
        "std = [0.5]",
    ]
    Path("setup/audit.toml").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    report = run(config="setup/audit.toml")
    assert [model["name"] for model in report.models] == ["raw", "torch"]
    report.matches(world.truth, model=0)
    report.matches(world.truth, model=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [('data = "C:\\Users"', "single quotes"), ('data = "my\\new"', "backslash"), ("meen = 1", "meen")],
)
def test_a_faulty_config_names_its_fault(world, text, message):
    Path("ncmi-audit.toml").write_text(text)
    assert message in refusal("run", world.model)


@pytest.mark.parametrize(
    ("body", "flags"),
    [("numpy.asarray(image)[::-1]", STATED), ("(numpy.asarray(image)[::-1] / 127.5 - 1).transpose(2, 0, 1)", {})],
)
def test_the_users_own_preprocessing(world, body, flags):
    write_folder(Path("val"), world.images[:, ::-1], world.labels)
    Path("mine.py").write_text(f"import numpy\ndef prepare(image):\n    return {body}")
    run(world.model, data="val", preprocess="mine.py:prepare", **flags).matches(world.truth)


def test_a_bad_stated_recipe_is_kept_with_a_finding_first(world):
    report = run(expecting("0-255"), data=world.val, mean=0, std=1)
    assert report.scores["error"] > 0.6
    assert "far worse than a usual one" in report.output and "0-255" in report.findings


@seeded
@given(st.integers(5, 90), st.integers(5, 90), st.sampled_from([7, 14, 21]), st.sampled_from(["bilinear", "bicubic"]))
def test_resizing_equals_torchvisions(height, width, side, interpolation):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    mode = transforms.InterpolationMode(interpolation)
    steps = {
        "crop": [transforms.Resize(side * 8 // 7, mode), transforms.CenterCrop(side)],
        "stretch": [transforms.Resize((side, side), mode)],
    }
    for resize, own in steps.items():
        expected = transforms.Compose(own)(image)
        found = Geometry((side, side), False, resize, 0.875, interpolation).apply(image)
        sliver = max(height, width) > 12 * min(height, width)
        assert np.abs(found.transpose(1, 2, 0).astype(int) - np.asarray(expected)).max() <= 2 * sliver


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return np.asarray(as_image(open_picture(file.getvalue(), "name")).convert("RGB")).astype(int)


def test_images_decode_as_a_viewer_shows_them(world):
    pixels = world.images[0]
    image, grey, exif = Image.fromarray(pixels), pixels[:, :, 0], Image.Exif()
    exif[0x0112] = 6
    assert (saved(image.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif) == pixels).all()
    assert (saved(image.convert("CMYK"), "TIFF") == pixels).all()
    indexed = Image.fromarray(np.arange(grey.size, dtype=np.uint8).reshape(grey.shape))
    indexed.putpalette(pixels.tobytes())
    assert (saved(indexed, "GIF") == pixels).all()
    assert (saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG") == grey[:, :, None]).all()
    assert (saved(Image.new("RGBA", (2, 2), (10, 20, 30, 0)), "PNG") == 255).all()


def test_files_are_read_by_content_not_by_name(world, val):
    for path, suffix in zip(world.paths, [".JPEG", ".PNG", ".bmp", ""], strict=False):
        (val / path).rename((val / path).with_suffix(suffix))
    run(world.model, data=val, **STATED).matches(world.truth)


def test_unreadable_images_are_all_listed_or_skipped_for_every_model(world, val):
    (val / world.paths[3]).write_bytes((val / world.paths[3]).read_bytes()[:80])
    (val / world.paths[140]).write_bytes(b"")
    message = refusal("run", world.model, data=val)
    assert world.paths[3] in message and world.paths[140] in message and "--skip-unreadable" in message
    report = run(world.model, world.model, data=val, skip_unreadable=True, **STATED)
    for model in (0, 1):
        report.matches(truth(np.delete(world.images, [3, 140], 0), np.delete(world.labels, [3, 140])), model=model)
    assert report.json["data"]["val"]["skipped"] == [world.paths[3], world.paths[140]]


@pytest.mark.parametrize("side", [9000, 20_000])
def test_an_image_past_the_pixel_limit_is_refused_by_name(world, val, side):
    Image.new("1", (side, side)).save(val / "cat" / "huge.png")
    assert "cat/huge.png is past the limit" in refusal("run", world.model, data=val, skip_unreadable=True)


def test_the_normalisation_is_found_even_where_the_usual_crop_cuts_the_subject_off(world):
    """The model reads only a strip at the left of a wide picture, which a centre crop leaves out."""
    framed = np.random.default_rng(0).integers(2, size=(150, 8, 32, 3), dtype=np.uint8) * 255
    framed[:, :, :8] = world.images
    write_folder(Path("val"), framed.repeat(4, 1).repeat(2, 2), world.labels)
    export(Wrapped(before=lambda x: 2 * x[:, :, ::4, :8] / 255 - 1), "model.onnx", torch.zeros(1, 3, 32, 32))
    assert run("model.onnx", data="val").model["preprocessing"]["description"] == "0-255, 32×32 by plain resize"


def test_recipes_that_are_far_off_see_few_images_and_only_the_best_tries_another_resize(world):
    write_folder(Path("val"), world.images.repeat(4, 1).repeat(4, 2), world.labels)
    trials = run(world.model, data="val").model["preprocessing"]["trials"]
    assert [trial["samples"] < 64 for trial in trials if "0-255" in trial["recipe"]] == [True]
    assert sum("plain resize" in trial["recipe"] and "BGR" not in trial["recipe"] for trial in trials) == 1
