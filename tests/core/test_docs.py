"""The manual's commands and examples, run as they are written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from torchvision import datasets, transforms

from ncmi_audit.config import read_config
from tests.support.commands import ROOT, blocks, invoke, job
from tests.support.world import NAMES, draw, trained, write_folder

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_commands(world):
    shutil.copytree(world.root, ".", dirs_exist_ok=True)
    shutil.copy(world.model, "model.onnx")
    lines = [shlex.split(line, comments=True) for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [line[1:] for line in lines if line[:1] == ["ncmi-audit"]]
    assert {command[0] for command in commands} == {"run", "finetune", "calibrate", "compress"}
    for command in commands:
        result = invoke(*command)
        assert result.exit_code == 0, result.output
    assert all(f"\n{line[1]}:" in (ROOT / "Makefile").read_text() for line in lines if line[:1] == ["make"])


@pytest.mark.parametrize("page", ["README.md", "docs/python-api.md"])
def test_the_python_examples(world, page, capsys):
    dataset = datasets.ImageFolder(
        world.val, transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    )
    model = trained()
    names = {"model": model, "dataset": dataset, "loader": torch.utils.data.DataLoader(dataset, 50), "num_classes": 6}
    names["train_set"] = datasets.ImageFolder(world.root / "train", dataset.transform)
    names["optimizer"] = torch.optim.SGD(model.parameters(), 1e-3)
    for block in blocks(page, "python"):
        exec(block, names)
    assert f"{world.truth['ncmi']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["docs/models-and-data.md", "docs/gating.md"])
def test_the_example_configs_are_valid(page):
    (block,) = blocks(page, "toml")
    Path("example.toml").write_text(block)
    assert len(read_config(Path("example.toml"))["models"]) == 2


def test_the_plugin_guide_shows_the_example_as_it_is():
    files = [ROOT / f"plugins/example/ncmi_example{name}.py" for name in ("", "_stage", "_options")]
    assert blocks("docs/plugins.md", "python") == [path.read_text() for path in files]
    project = (ROOT / "plugins/example/pyproject.toml").read_text()
    assert all(block in project for block in blocks("docs/plugins.md", "toml"))


def test_the_pipeline_example_runs(world):
    shutil.copytree(world.root, ".", dirs_exist_ok=True)
    shutil.copy(world.model, "model.onnx")
    Path("ncmi-audit.toml").write_text(*blocks("docs/stages.md", "toml"))
    report = job("run", epochs=1, status=None)
    assert [stage["method"] for stage in report.json["compression"]] == ["prune", "int8"]
    assert report.json["training"][0]["settings"]["lr"] == 0.01


def test_the_command_reference_is_current():
    assert runpy.run_path(ROOT / "docs/reference.py")["reference"]() == (ROOT / "docs/commands.md").read_text().strip()


def test_links_and_flags_exist():
    known = set(re.findall(r"--[a-z][\w-]+", (ROOT / "docs/commands.md").read_text())) | {
        "--nproc-per-node",
        "--pyargs",
        "--sparsity",
        "--body-file",
    }
    for page in PAGES:
        text = page.read_text()
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) <= known, page.name
        assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text)), page.name


def test_the_architecture_page_names_every_part():
    text = (ROOT / "docs/architecture.md").read_text()
    parts = [path for folder in ("ncmi_audit", "plugins/ncmi_plugins") for path in (ROOT / folder).glob("[a-z]*")]
    assert [path.name for path in parts if path.name not in text and path.name != "py.typed"] == []


@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "configs").glob("*.toml")))
def test_the_published_configs_train_for_a_few_steps(config):
    write_folder(Path("data/train"), *draw(2, 1, 2))
    write_folder(Path("data/val"), *draw(2, 2, 2))
    report = job(
        "train", config=ROOT / "configs" / config, data="data", epochs=1, train_batch_size=2, lr=1e-4, status=None
    )
    assert report.json["training"][0]["steps"] == 2 and [c["name"] for c in report.scores["classes"]] == NAMES[:2]
