"""Datasets as Kaggle, Roboflow and the Hugging Face hub hand them out."""

import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ncmi_audit import limits
from tests.support.commands import job, refusal, run
from tests.support.world import NAMES, STATED, draw, export, logits_of, trained, truth, write_folder


@pytest.fixture
def files(world):
    """Each image's flat name, bytes and class."""
    return [(Path(path).name, (world.val / path).read_bytes(), path.partition("/")[0]) for path in world.paths]


def put(contents, root="."):
    for name, content in contents.items():
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def flat(files, folder):
    return {f"{folder}/{name}": content for name, content, _ in files}


def table(rows, separator=","):
    return "\n".join(separator.join(map(str, row)) for row in rows)


def audit(world, data, **flags):
    report = run(world.model, data=data, **STATED | flags)
    report.matches(world.truth)
    return report


def one_hot(files, one=1, zero=0):
    return [
        ["filename", *NAMES],
        *([name, *(one if label == each else zero for each in NAMES)] for name, _, label in files),
    ]


@pytest.mark.parametrize(
    ("separator", "one", "zero"), [(", ", 1, 0), (";", "1,0", "0,0"), ("\t", "TRUE", "FALSE"), (",", "1.00E+00", "")]
)
def test_one_hot_tables(world, files, separator, one, zero):
    put(flat(files, "data/valid") | {"data/valid/_classes.csv": table(one_hot(files, one, zero), separator)})
    audit(world, "data")


def test_roboflows_unlabelled_column_and_a_multi_label_row(world, files):
    rows = [[*row, "Unlabeled" if place == 0 else 0] for place, row in enumerate(one_hot(files))]
    rows.append(["extra.png", *[0] * 6, 1])
    put(flat(files, "valid") | {"valid/extra.png": files[0][1], "valid/_classes.csv": table(rows)})
    assert "extra.png" in audit(world, "valid").findings
    rows[3][5] = 1
    put({"valid/_classes.csv": table(rows)})
    assert (
        "_classes.csv is multi-label" in (message := refusal("run", world.model, data="valid"))
        and rows[3][0] in message
    )


@pytest.mark.parametrize(
    ("train", "test", "labels"), [("train", "test", "trainLabels.csv"), ("train_images", "test_images", "train.csv")]
)
@pytest.mark.parametrize("ids", [False, True])
def test_a_competitions_root_has_its_labelled_split_audited(world, files, train, test, labels, ids):
    put(flat(files, train) | {f"{test}/x{name}": content for name, content, _ in files[:5]}, "data")
    put({labels: table([["id", "label"], *([name[:-4], label] for name, _, label in files)])}, "data")
    put(
        {"sample_test_submission.csv": "id,label\nx0000,ant"} | ({"test.csv": "id\nx0000\nx0001"} if ids else {}),
        "data",
    )
    assert "test has no labels" in audit(world, "data").findings
    assert "test" in refusal("run", world.model, data="data", split="test")


def test_a_faulty_split_spoils_nothing_unless_it_signs_off(world, files):
    shutil.copytree(world.val, "data/val")
    put(flat(files[:3], "data/test") | {"data/test/labels.csv": "0000.png,ant\n0001.png,bee\ngone.png,cat"})
    assert "gone.png" in audit(world, "data").findings
    assert "gone.png" in refusal("run", world.model, data="data", split="test")


@pytest.mark.parametrize("nested", [False, True])
def test_metadata_jsonl_labels_a_folder_whatever_its_subfolders(world, files, nested):
    names = [f"batch{place % 2}/{name}" if nested else name for place, (name, _, _) in enumerate(files)]
    records = [
        {"file_name": name, "label": [NAMES.index(f[2])] if nested else f[2]}
        for name, f in zip(names, files, strict=True)
    ]
    put({name: file[1] for name, file in zip(names, files, strict=True)}, "data/test")
    put({"data/test/metadata.jsonl": "\ufeff" + "\r\n".join(map(json.dumps, records)) + "\r\n\r\n"})
    audit(world, "data")
    put({"data/test/metadata.jsonl": "\n".join(map(json.dumps, [*records[1:], records[0] | {"label": [0, 1]}]))})
    assert "multi-label" in refusal("run", world.model, data="data")
    put({"data/test/metadata.jsonl": json.dumps(records[0]) + "\n{oops"})
    assert "Line 2 of data/test/metadata.jsonl" in refusal("run", world.model, data="data")


@pytest.mark.parametrize("kind", ["names", "numbers", "one-hot"])
def test_workbooks(world, files, kind):
    rows = [
        ["File", "Label"],
        *([name, label if kind == "names" else float(NAMES.index(label))] for name, _, label in files),
    ]
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet("Labels")
    for row in [["Labels of March"], [], *(one_hot(files, True, None) if kind == "one-hot" else rows)]:
        sheet.append([None, *row])
    put(flat(files, "val") | {"val/~$labels.xlsx": "Excel's lock"})
    book.save("val/labels.xlsx")
    audit(world, "val")
    book.copy_worksheet(sheet)
    book.save("val/labels.xlsx")
    assert "labels.xlsx has several sheets" in refusal("run", world.model, data="val")
    put({"val/labels.xlsx": "no workbook"})
    assert "labels.xlsx cannot be read" in refusal("run", world.model, data="val")


@pytest.mark.parametrize("signs", [("-1", "1"), ("-1.0", "+1"), ("−1", "1,0")])
def test_labels_of_minus_and_plus_one(signs):
    images, labels = draw(30, classes=2)
    paths = write_folder(Path("val"), images, 0 * labels, ["."])
    put({"val/labels.csv": table([["file", "y"], *zip(paths, (signs[label] for label in labels), strict=True)], ";")})
    np.savez("val.npz", images=images, labels=2 * labels - 1)
    for data in ("val", "val.npz"):
        run(export(trained(2), "model.onnx"), data=data, **STATED).matches(truth(images, labels, trained(2)))


def parquet(path, files, labels=None, cell=lambda name, content: {"bytes": content, "path": name}, names=NAMES):
    labels = [NAMES.index(label) for *_, label in files] if labels is None else labels
    features = json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})
    rows = pa.table({"image": [cell(name, content) for name, content, _ in files], "label": labels})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows.replace_schema_metadata({"huggingface": features}), path)


@pytest.mark.parametrize("ending", ["-00000-of-00001-ab12", ""])
def test_shards_of_two_test_sets_are_two_splits(world, files, ending):
    parquet(f"data/test_clean{ending}.parquet", files)
    parquet(f"data/test_shifted{ending}.parquet", files[:30])
    assert "test_clean, test_shifted" in refusal("run", world.model, data="data")
    assert audit(world, "data", split="test_clean").json["data"]["test_shifted"]["samples"] == 30


@pytest.mark.parametrize("missing", [-1, None])
def test_an_unlabelled_parquet_split_is_left_out(world, files, missing):
    parquet("data/train-00000-of-00001.parquet", files)
    parquet("data/test-00000-of-00001.parquet", files[:9], [missing] * 9)
    assert "test has no labels" in audit(world, "data").findings


@pytest.mark.parametrize("path", ["plain_text/test-00000-of-00001", "data/test/0000", "default/test/part-0"])
def test_parquet_further_down_a_repository(world, files, path):
    parquet(f"repo/{path}.parquet", files)
    assert audit(world, "repo").json["sign_off"] == "test"
    parquet(f"repo/other{path}.parquet", files)
    assert "several datasets" in refusal("run", world.model, data="repo")


@pytest.mark.parametrize(
    "cell", [lambda name, _: f"images/{name}", lambda name, _: {"bytes": None, "path": f"/cache/{name}"}]
)
def test_parquet_that_gives_images_by_path(world, files, cell):
    put(flat(files, "repo/images"))
    parquet("repo/data/test.parquet", files, cell=cell)
    audit(world, "repo")
    Path("repo/images/0007.png").rename("0007.png")
    assert "0007.png, which is not within" in refusal("run", world.model, data="repo/data/test.parquet")


def test_more_shards_than_open_files(world, files):
    resource = pytest.importorskip("resource")
    for place, file in enumerate(files):
        parquet(f"data/test-{place:05}-of-00150.parquet", [file])
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (120, before[1]))
    try:
        audit(world, "data")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_name_that_stands_twice_is_matched_by_position(world, files):
    names = ["crane", "bee", "crane", "dog", "eel", "fox"]
    parquet("test.parquet", files, names=names)
    run(export(trained(), "model.onnx", metadata={"names": str(names)}), data="test.parquet", **STATED).matches(
        world.truth
    )


def pack(path, contents):
    contents = {name: content.encode() if isinstance(content, str) else content for name, content in contents.items()}
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in contents.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" if path.endswith(".tar") else "w:gz") as archive:
        for name, content in contents.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def in_classes(files, folder):
    return {f"{folder}{label}/{name}": content for name, content, label in files}


LAYOUTS = {
    "val.zip": lambda files: in_classes(files, "val/") | {"__MACOSX/val/ant/._0.png": "litter"},
    "bare.tar": lambda files: in_classes(files, "./"),
    "animals.tgz": lambda files: (
        in_classes(files, "v2/Validation/") | in_classes(files[::9], "v2/Train/") | flat(files[:2], "v2/test")
    ),
    "roboflow.zip": lambda files: (
        flat(files, "valid") | {"valid/_classes.csv": table(one_hot(files)), "README.txt": "Hello"}
    ),
    "kaggle.zip": lambda files: (
        flat(files, "train") | {"train.csv": table([["id", "label"], *(f[::2] for f in files)])}
    ),
    "val-000000.tar": lambda files: flat(files, ".") | {f"{n[:-4]}.cls": f"{NAMES.index(c)}\n" for n, _, c in files},
    "json.tar.gz": lambda files: flat(files, "a") | {f"a/{n[:-4]}.json": json.dumps({"label": c}) for n, _, c in files},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_archives_are_read_in_place(world, files, name):
    report = audit(world, pack(name, LAYOUTS[name](files)))
    assert {path.name for path in Path().iterdir()} == {name, report.folder.name, ".ncmi-audit.latest"}


def test_a_folder_of_shards_has_splits_and_trains(world, files):
    for place, part in enumerate((files[::2], files[1::2])):
        pack(f"data/val-{place:06}.tar", LAYOUTS["val-000000.tar"](part))
    train = [(path.name, path.read_bytes(), path.parent.name) for path in world.root.glob("train/*/*")]
    pack("data/train-000000.tar", LAYOUTS["val-000000.tar"](train))
    report = job("finetune", world.model, data="data", epochs=1, status=None, **STATED)
    report.matches(world.truth, model=0)
    assert report.json["training"][0]["samples"] == len(train)


@pytest.mark.parametrize("suffix", ["zip", "tar", "tgz"])
@pytest.mark.parametrize("member", ["../outside.png", "/outside.png", "ant/../../outside.png", "C:\\outside.png"])
def test_no_member_leads_outside_its_archive(world, files, suffix, member):
    archive = pack(f"in/val.{suffix}", in_classes(files[:3], "") | {member: files[0][1]})
    assert f"{archive} holds" in refusal("run", world.model, data=archive)


@pytest.mark.parametrize("suffix", ["zip", "tgz"])
def test_archives_past_the_limits_or_cut_short(world, files, monkeypatch, suffix):
    archive = pack(f"val.{suffix}", in_classes(files, "") | {"ant/huge.png": bytes(2 * 10**7)})
    for limit, value in {
        "ALWAYS_UNPACKED": 0,
        "ARCHIVE_MEMBERS": 100,
        "ARCHIVE_DEPTH": 1,
        "IMAGE_BYTES": 10**6,
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(limits, limit, value)
            assert f"{archive} is past the limit" in refusal("run", world.model, data=archive)
    Path(archive).write_bytes(Path(archive).read_bytes()[:9000])
    assert f"{archive} cannot be read" in refusal("run", world.model, data=archive)


@pytest.mark.parametrize(
    ("headings", "stray"),
    [([f"logit_{k}" for k in range(6)], "gpu"), (NAMES, "Latency (ms)"), (list("012345"), "width")],
)
def test_a_column_that_is_no_score_is_left_out(world, headings, stray):
    rows = ([path, *logits, 30] for path, logits in zip(world.paths, logits_of(world.images), strict=True))
    put({"logits.csv": table([["file", *headings, stray], *rows])})
    report = run("logits.csv", data=world.val)
    report.matches(world.truth)
    assert stray in report.findings


def test_numbered_scores_in_another_order(world):
    rows = ([path, *logits[::-1]] for path, logits in zip(world.paths, logits_of(world.images), strict=True))
    put({"logits.csv": table([["file", *(f"logit_{k}" for k in range(5, -1, -1))], *rows])})
    run("logits.csv", data=world.val).matches(world.truth)


def test_a_stray_cell_in_a_one_hot_table_is_named(world, files):
    rows = one_hot(files)
    rows[4][2] = "#N/A"
    put(flat(files, "valid") | {"valid/_classes.csv": table(rows)})
    assert "0003.png has '#N/A' under bee" in refusal("run", world.model, data="valid")


def test_an_unknown_column_that_wins_is_refused_by_name(world):
    rows = ([path, *logits, 30] for path, logits in zip(world.paths, logits_of(world.images), strict=True))
    put({"logits.csv": table([["file", *NAMES, "battery"], *rows])})
    assert "battery is no class" in refusal("run", "logits.csv", data=world.val)
