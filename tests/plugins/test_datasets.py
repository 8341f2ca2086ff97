import io
import json
import mmap
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from ncmi_audit import registry
from ncmi_audit.data.geometry import open_picture
from ncmi_audit.testing import check_dataset_loader
from ncmi_audit.toolkit import archive_rows, read_archive
from tests.support.commands import job, refusal, run
from tests.support.world import NAMES, STATED, draw, truth, write_folder

SITES = ["north", "south"] * 75


def flat(world, text=None):
    Path("flat").mkdir()
    for path in world.paths:
        shutil.copy(world.val / path, "flat")
    Path("flat/labels.csv").write_bytes((text or table(world)).encode())
    return Path("flat")


def table(world, row="{file},{name}\n", top=""):
    rows = (
        row.format(file=Path(p).name, name=NAMES[y], label=y, site=s, n=n)
        for n, (p, y, s) in enumerate(zip(world.paths, world.labels, SITES, strict=True))
    )
    return top + "".join(rows)


def parquet(world, image="image", label="label", **more):
    def encoded(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = {name: {"_type": "ClassLabel", "names": NAMES} for name in (label, *more) if "label" in name}
    columns = {image: list(map(encoded, world.images)), label: world.labels, **more}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), "test-00000-of-00001.parquet", row_group_size=40)
    return Path("test-00000-of-00001.parquet")


def npz(world):
    np.savez("val.npz", images=world.images, labels=world.labels, classes=NAMES)
    return Path("val.npz")


SOURCES = {"folders": lambda world: world.val, "label-file": flat, "parquet": parquet, "npz": npz}
SOURCES["archives"] = lambda world: Path(shutil.make_archive("val", "zip", world.val))


@pytest.mark.parametrize("name", registry.installed("datasets"))
def test_contract(world, name):
    (split,) = check_dataset_loader(name, SOURCES[name](world)).values()
    assert len(set(split.ids)) == len(split) == 150
    assert [split.classes[label] for label in split.labels] == [NAMES[label] for label in world.labels]
    for index in (149, 0, 77):
        assert (np.asarray(open_picture(split.read(index), "")) == world.images[index]).all()


def test_litter_nesting_and_links_change_nothing(world, val):
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/ant/a.png", "ant/.ipynb_checkpoints/a.png"):
        (val / name).parent.mkdir(parents=True)
        shutil.copy(val / world.paths[0], val / name)
    for name in ("ant/._a.jpg", "bee/Thumbs.db", "README.md", "cat/README", ".DS_Store"):
        (val / name).write_text("litter")
    (val / "ant/deep/er").mkdir(parents=True)
    (val / world.paths[0]).rename(val / "ant/deep/er/first.png")
    (val / "dog").rename("elsewhere")
    for link, target in {
        "dog": "../elsewhere",
        "ant/up": "..",
        "bee/self": ".",
        "cat/knot": "knot",
        "again": ".",
    }.items():
        (val / link).symlink_to(target)
    run(world.model, data=val, **STATED).matches(world.truth)


@pytest.mark.parametrize(
    ("row", "top"),
    [
        ("{file},{name}\r\n", "\ufefffile,label\r\n"),
        ("{file};{name};;\r\n;;;\r\n", "Validation set;;;\r\n\r\nDatei;Klasse;;\r\n"),
        ("{name}\t{file}\n", "class\tpath\n"),
        ("{file} {label}\n", ""),
        ('C:\\data\\flat\\{file}, "{name}"\n', "sep=,\n"),
        ("{n},.\\{file},{label}.0\n", ",image,target\n"),
    ],
)
def test_label_files_as_people_save_them(world, row, top):
    run(world.model, data=flat(world, table(world, row, top)), **STATED).matches(world.truth)


@pytest.mark.parametrize(
    ("extra", "message"),
    [("gone.png,ant", "missing: gone.png"), ("0000.png,bee", "another label: 0000.png"), ("0000.png,", "no label")],
)
def test_a_faulty_label_file_names_its_rows(world, extra, message):
    assert message in refusal("run", world.model, data=flat(world, table(world) + extra))


def test_an_empty_label_column_is_not_replaced_by_another(world):
    assert "no label" in refusal(
        "run", world.model, data=flat(world, table(world, "{file},,{site}\n", "file,label,site\n"))
    )


def test_a_repeated_row_is_scored_once_and_named(world):
    report = run(world.model, data=flat(world, table(world) + "0001.png,ant"), **STATED)
    report.matches(world.truth)
    assert "0001.png more than once" in report.findings


def test_parquet_columns_are_found_by_type(world):
    run(world.model, data=parquet(world, "img", "fine_label"), **STATED).matches(world.truth)
    path = parquet(world, "img", "fine_label", coarse_label=world.labels // 2)
    assert "--label-column" in refusal("run", world.model, data=path)
    run(world.model, data=path, label_column="fine_label", **STATED).matches(world.truth)


@pytest.mark.parametrize("kind", ["label file", "parquet"])
def test_slices(world, kind):
    data = (
        parquet(world, site=SITES)
        if kind == "parquet"
        else flat(world, table(world, "{file},{name},{site}\n", "file,label,Site\n"))
    )
    report = run(world.model, data=data, slice_by="site", **STATED)
    south, expected = report.scores["slices"]["site"]["south"], truth(world.images[1::2], world.labels[1::2])
    assert (south["error"], south["ncmi"]) == pytest.approx((expected["error"], expected["ncmi"]), rel=1e-4)
    assert "By site" in report.page


@pytest.mark.parametrize("scale", [lambda x: x / 255, lambda x: x * 1.0, lambda x: x.transpose(0, 3, 1, 2) / 127.5 - 1])
def test_arrays_on_any_scale(world, scale):
    np.savez_compressed("digits.npz", x_test=scale(world.images), y_test=np.eye(6)[world.labels])
    run(world.model, data="digits.npz", **STATED).matches(world.truth)


@pytest.mark.parametrize("name", ["val.npz", "val.parquet", "val.zip"])
def test_a_damaged_file_is_refused(world, name):
    Path(name).write_text("not what it says")
    assert name in refusal("run", world.model, data=name)


def test_pickled_arrays_are_not_loaded(world):
    np.savez("val.npz", images=np.array([{}], object), labels=[0])
    assert "pickled" in refusal("run", world.model, data="val.npz")


def misspelt(values):
    """Every third in capitals with spaces around it, and every third decomposed."""
    ways = (str, lambda text: f" {text.upper()} ", lambda text: unicodedata.normalize("NFD", text))
    return [ways[place % 3](value) for place, value in enumerate(values)]


def test_spelling_splits_no_class_slice_or_group(world):
    names = ["ant", "bée", "cat", "dog", "eel", "fox"]
    patients = [f"pé{place % 10}" for place in range(150)]
    labels = misspelt([names[label] for label in world.labels])
    np.savez("val.npz", images=world.images, labels=labels, patient=misspelt(patients))
    report = run(world.model, data="val.npz", slice_by="patient", **STATED)
    report.matches(world.truth)
    assert len(report.scores["slices"]["patient"]) == 10
    flags = {"arch": world.arch, "holdout": 0.3, "group_by": "patient", "epochs": 1, "status": None}
    report = job("train", data="val.npz", **flags)
    assert report.model["outputs"] == 6 and len({patients[int(row["file"])] for row in report.rows}) == 3


def test_classes_are_matched_across_splits_and_letters_keep_their_case(world):
    write_folder(Path("data/val"), world.images, world.labels)
    write_folder(Path("data/train"), *draw(5, seed=1), [name.title() for name in NAMES])
    assert [c["name"] for c in run(world.model, data="data", **STATED).model["splits"]["train"]["classes"]] == NAMES
    write_folder(Path("letters"), world.images, world.labels, "ABCabc")
    np.savez("letters.npz", images=world.images, labels=np.array(list("ABCabc"))[world.labels])
    for data in ("letters", "letters.npz"):
        run(world.model, data=data, **STATED).matches(world.truth)


@pytest.fixture
def twins(world):
    """Flat val/ and train/ with the same file names. Gives each one's rows for a label table."""
    rows = {}
    for split, (images, labels) in {"val": (world.images, world.labels), "train": draw(25, seed=1)}.items():
        order = np.random.default_rng(len(split)).permutation(150)
        Path(split).mkdir()
        for place, image in enumerate(images[order]):
            Image.fromarray(image).save(f"{split}/{place}.png")
        rows[split] = "".join(f"{split}/{place}.png,{NAMES[label]}\n" for place, label in enumerate(labels[order]))
    return rows


def test_one_splits_labels_are_never_given_to_another(world, twins):
    Path("labels.csv").write_text(twins["val"])
    assert "labels another split" in refusal("finetune", world.model, data="val", **STATED)
    Path("labels.csv").write_text(twins["val"].replace("val/", ""))
    assert "same rows" in refusal("finetune", world.model, data="val", **STATED)
    run(world.model, data="val", **STATED).matches(world.truth)


def test_one_table_can_label_two_flat_splits(world, twins):
    Path("labels.csv").write_text(twins["train"] + twins["val"])
    report = run(world.model, data=".", out="../" + Path.cwd().name + "-out", **STATED)
    report.matches(world.truth)
    assert report.model["splits"]["train"]["error"] == pytest.approx(truth(*draw(25, seed=1))["error"])


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_images_of_an_npz_file_do_not_stay_in_memory():
    np.savez("val.npz", images=np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (200, 10**6)))
    row = archive_rows(read_archive(Path("val.npz"))["images"])
    before = resident_megabytes()
    assert [int(row(index).max()) for index in range(200)] == list(range(200))
    assert resident_megabytes() - before < 50


def test_an_npz_file_in_column_order_is_read_alike(world):
    np.savez("val.npz", images=np.asfortranarray(world.images), labels=world.labels, classes=NAMES)
    run(world.model, data="val.npz", **STATED).matches(world.truth)
