"""Which output is which class."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset

from ncmi_audit.subject.class_maps import IMAGENETS, imagenet_names
from tests.support.commands import refusal, run
from tests.support.oracle import oracle
from tests.support.world import NAMES, STATED, Wrapped, draw, export, logits_of, trained, truth, write_folder

ORDER = [3, 5, 0, 1, 2, 4]
SHUFFLED = [NAMES[index] for index in ORDER]


def shuffled(**options):
    return export(Wrapped(after=lambda z: z[:, ORDER]), "model.onnx", **options)


@pytest.mark.parametrize("where", ["metadata", "config.json", "flag"])
def test_names_match_whatever_their_case_form_and_spacing(world, where):
    write_folder(
        Path("val"), world.images, world.labels, [unicodedata.normalize("NFD", f"café_{name}") for name in NAMES]
    )
    names = [f"CAFÉ {name}" for name in SHUFFLED]
    model = shuffled(metadata={"names": str(dict(enumerate(names)))} if where == "metadata" else None)
    if where == "config.json":
        Path(where).write_text(json.dumps({"id2label": dict(enumerate(names))}))
    Path("list.txt").write_text("\n".join(names), encoding="utf-8")
    run(model, data="val", classes="list.txt" if where == "flag" else None, **STATED).matches(world.truth)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(SHUFFLED) + "\r\n\r\n",
        "class\n" + "\n\n".join(SHUFFLED),
        "Animals, 2026\n\n" + "\n".join(SHUFFLED),
        "id;name\r\n" + "".join(f"{ORDER.index(i)};{name}\r\n" for i, name in enumerate(NAMES)),
        "".join(f"{i} {name}\n" for i, name in enumerate(SHUFFLED)),
        ",".join(SHUFFLED),
    ],
)
def test_class_lists_as_people_save_them(world, text):
    Path("classes.txt").write_bytes(text.encode())
    run(shuffled(), data=world.val, classes="classes.txt", **STATED).matches(world.truth)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("\n".join(SHUFFLED).encode("utf-16"), "UTF-8"),
        (b"ant\nbee", "6 outputs"),
        (b"ant\nbee\ncat\ndog\neel\nowl", "fox"),
    ],
)
def test_unusable_class_lists_name_their_fault(world, contents, message):
    Path("classes.txt").write_bytes(contents)
    assert message in refusal("run", world.model, data=world.val, classes="classes.txt")


@pytest.mark.parametrize("background", [0, 1])
def test_wordnet_ids_take_their_imagenet_places_and_all_outputs_compete(world, background):
    places = np.array([4, 90, 207, 281, 600, 950])
    write_folder(Path("val"), world.images, world.labels, [ImageNetInfo().label_names()[place] for place in places])
    spread = torch.zeros(6, 1000 + background)
    spread[range(6), places + background] = 1
    network = Wrapped(after=lambda z: z @ spread - 3 * (1 - spread.sum(0)))
    report = run(export(network, "model.onnx"), data="val", **STATED)
    report.matches(oracle(logits_of(world.images, network), places[world.labels] + background))
    assert ("background" in report.model["class_map"]["method"]) == bool(background)
    assert "golden retriever" in report.page


@pytest.mark.parametrize("outputs", IMAGENETS)
def test_each_imagenet_has_the_names_that_timm_gives_it(outputs):
    info = ImageNetInfo(infer_imagenet_subset({"num_classes": outputs - (outputs == 1001)}))
    assert imagenet_names(outputs) == (info.label_names(), info.label_descriptions())


@pytest.mark.parametrize("key", [int, str])
def test_numbered_folders_in_either_order(key):
    images, labels = draw(15, classes=12)
    write_folder(Path("val"), images, labels, sorted(map(str, range(12)), key=key))
    report = run(export(trained(12), "model.onnx"), data="val", **STATED)
    report.matches(truth(images, labels, trained(12)))
    assert ("as text" in report.model["class_map"]["method"]) == (key is str)


@pytest.mark.parametrize("how", ["empty folder", "sibling train"])
def test_a_missing_class_does_not_shift_the_later_ones(world, val, how):
    shutil.rmtree(val / "bee")
    assert "5 classes" in refusal("run", world.model, data=val, **STATED)
    if how == "empty folder":
        (val / "bee").mkdir()
    else:
        shutil.copytree(world.root / "train", "train")
    kept = world.labels != 1
    run(world.model, data=val, **STATED).matches(truth(world.images[kept], world.labels[kept]))


@pytest.mark.parametrize("flags", [STATED, {}])
def test_predictions_that_follow_a_permutation_are_refused_with_it(world, flags):
    message = refusal("run", shuffled(), data=world.val, **flags)
    assert "dog → output 0" in message and "--classes" in message


def test_a_collapsed_model_is_audited_when_its_settings_are_known(world):
    collapsed = export(Wrapped(after=lambda z: z * 1e-4 + torch.arange(6.0)), "collapsed.onnx")
    assert "near chance" in refusal("run", collapsed, data=world.val)
    for report in (run(collapsed, data=world.val, **STATED), run(world.model, collapsed, data=world.val)):
        assert report.scores["collapsed"] and report.scores["ncmi"] < 1e-3 and "has collapsed" in report.findings
    assert report.models[0]["preprocessing"]["settings"] == report.models[1]["preprocessing"]["settings"]
