import os
import shutil
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ncmi_audit import registry
from tests.support.world import draw, export, trained, truth, write_folder

if os.environ.get("PYTEST_XDIST_WORKER"):  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
_SHARED = os.environ.get("NCMI_AUDIT_TEST_DATA") and Path(os.environ["NCMI_AUDIT_TEST_DATA"]).resolve()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared():
    if not _SHARED:
        pytest.skip("NCMI_AUDIT_TEST_DATA does not name the folder of real models and data")
    return _SHARED


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    """Read only. `val` has no `train` beside it; `root` has both."""
    folder, (images, labels) = tmp_path_factory.mktemp("world"), draw(25)
    paths = write_folder(folder / "alone" / "val", images, labels)
    write_folder(folder / "root" / "val", images, labels)
    write_folder(folder / "root" / "train", *draw(60, seed=1))
    torch.save(trained().state_dict(), folder / "weights.pt")
    (folder / "nets.py").write_text("from tests.support.world import tiny\n")
    return SimpleNamespace(
        images=images,
        labels=labels,
        paths=paths,
        val=folder / "alone" / "val",
        root=folder / "root",
        model=export(trained(), folder / "model.onnx"),
        weights=folder / "weights.pt",
        arch=f"{folder / 'nets.py'}:tiny",
        truth=truth(images, labels),
    )


@pytest.fixture
def val(world):
    """A copy to spoil."""
    return Path(shutil.copytree(world.val, "val"))


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def register(monkeypatch):
    """Installs a stranger's package: an entry point for each call, and its code as the module `strange`."""

    def add(kind, line, code=""):
        Path("site/stranger-1.dist-info").mkdir(parents=True, exist_ok=True)
        Path("site/stranger-1.dist-info/METADATA").write_text("Name: stranger\nVersion: 1\n")
        for name, text in {
            "stranger-1.dist-info/entry_points.txt": f"[ncmi_audit.{kind}]\n{line}",
            "strange.py": code,
        }.items():
            with Path("site", name).open("a") as file:
                file.write(textwrap.dedent(text) + "\n")
        monkeypatch.syspath_prepend(Path("site").absolute())
        registry.forget()

    yield add
    sys.modules.pop("strange", None)
    registry.forget()
