"""Files as a release wrote them. Never regenerate these: add new ones when a format changes."""

import json
import shutil
from pathlib import Path

import pytest

from ncmi_audit.jobs.stored import read_audit
from tests.support.commands import ROOT, invoke, refusal, run
from tests.support.world import draw, export, trained, truth, write_folder

FORMATS = ROOT / "tests" / "formats"


def holds(read, stored):
    """Everything that was stored, whatever has been added since."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def test_an_audit_of_version_1_opens_whole():
    stored = json.loads(Path(shutil.copy(FORMATS / "audit-1.json", "audit.json")).read_bytes())
    assert holds(read_audit(Path()).model_dump(mode="json"), stored)
    assert [(m.role, m.parent) for m in read_audit(Path()).models] == [("original", None), ("result", "model")]
    assert [stage.method for stage in read_audit(Path()).stages] == ["prune", "int8"]
    assert invoke("report", ".").exit_code == 0
    assert stored["verdict"]["headline"] in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("kind", "roles"),
    [
        ("run", "result"),
        ("run", "original result result"),
        ("finetune", "original control result"),
        ("train", "control result"),
    ],
)
def test_version_1_gives_roles_by_place(kind, roles):
    stored = json.loads((FORMATS / "audit-1.json").read_bytes())
    models = stored["models"][:1] * len(roles.split())
    Path("audit.json").write_text(json.dumps(stored | {"kind": kind, "models": models}))
    assert [model.role for model in read_audit(Path()).models] == roles.split()


def test_model_metadata_of_version_1_is_followed():
    text, (images, labels) = (FORMATS / "metadata-1.json").read_text(), draw(10, classes=3)
    write_folder(Path("val"), images, labels)
    report = run(export(trained(3), "model.onnx", metadata={"ncmi_audit": text}), data="val")
    report.matches(truth(images, labels, trained(3)))
    assert report.model["preprocessing"]["origins"]["mean"] == "ONNX metadata"


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 2}', "Upgrade"), ("{", "damaged"), ('{"version": 1, "preprocess": "a.py:f"}', "no such setting")],
)
def test_other_metadata_is_refused(world, text, message):
    assert message in refusal("run", export(trained(), "model.onnx", metadata={"ncmi_audit": text}), data=world.val)
