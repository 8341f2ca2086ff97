"""The package as a stranger installs it, and plugins as a stranger writes them."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper

from tests.support.commands import ROOT, Report, blocks, process


def sh(*line, **options):
    result = subprocess.run(list(map(str, line)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(source, target):
    sh(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        target,
        source,
    )
    return str(Path(target).absolute())


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_demo_works_outside_the_checkout(way):
    for name in ("ncmi_audit", "plugins/ncmi_plugins"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "source")
    if way == "wheel":
        sh(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source")
        source = next(Path("dist").glob("*.whl"))
    else:
        for line in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m source"):
            sh("git", *line.split(), cwd="source")
        source = f"git+{Path('source').absolute().as_uri()}"
    # With -S no .pth file is read, so the dependencies are found and the checkout is not.
    path = os.pathsep.join([install(source, "site"), sysconfig.get_path("purelib")])
    shutil.rmtree("source")
    output = sh(
        sys.executable, "-S", "site/bin/ncmi-audit", "demo", "--out", "demo", env=os.environ | {"PYTHONPATH": path}
    )
    assert output.count("Report: ") == 3
    audit, tuned, small = (Report(Path("demo", name)) for name in ("", "finetune", "compress"))
    assert audit.scores_of(0)["error"] < 0.1 and audit.json["correlations"][0]["ncmi"]["spearman"] > 0
    assert tuned.json["training"] and small.model["size_bytes"] < small.models[0]["size_bytes"] / 3


def test_the_example_plugin_installs_and_shows_up_in_the_report_as_the_guide_says(world):
    shutil.copytree(ROOT / "plugins/example", "plugins/example")
    shutil.copytree(world.val, "val")
    shutil.copy(world.model, "model.onnx")
    (pip, listing, audit), (staged, checks) = (
        map(str.split, block.splitlines()) for block in blocks("docs/plugins.md", "sh")
    )
    env = {"PYTHONPATH": install(pip[-1], "site")}
    assert "Accuracy on images flipped left to right. [ncmi-example]" in process(*listing[1:], env=env).stdout
    assert process(*audit[1:], out="out", env=env).returncode == 0
    report = Report("out")
    assert report.model["probes"]["mirror"]["scores"]["mirrored_accuracy"] < 1 - world.truth["error"]
    assert "Mirror images" in report.page and "NCMI and mirrored error" in report.page
    assert process(*staged[1:], out="sparse", probes="none", max_drop=5, env=env).returncode == 0
    weights = [
        numpy_helper.to_array(t) for t in onnx.load(Report("sparse").json["output"]).graph.initializer if t.dims[1:]
    ]
    assert [(each == 0).mean() for each in weights] == pytest.approx([0.1] * 3, abs=0.001)
    assert "1 passed" in sh(sys.executable, "-m", *checks, env=os.environ | env)
    code = "import sys; from ncmi_audit.cli import main; main(['run', '--help'], standalone_mode=False)"
    output = sh(sys.executable, "-c", f"{code}; print('torch' in sys.modules)", env=os.environ | env)
    assert "--sparsity FRACTION" in output and output.endswith("False\n")
