"""Running the command line, in this process, and reading what it wrote."""

import csv
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from ncmi_audit.cli import main

ROOT = Path(__file__).parents[2]
MEASURES = ("error", "expected_error", "cross_entropy", "cmi", "gamma", "ncmi", "gamma_exact", "ncmi_exact")
_counter = itertools.count()


def words(*arguments, **flags):
    pairs = (
        [f"--{name.replace('_', '-')}", value][: 1 if value is True else 2]
        for name, value in flags.items()
        if value is not None
    )
    return [str(word) for word in (*arguments, *itertools.chain(*pairs))]


def invoke(*arguments, **flags):
    return CliRunner().invoke(main, words(*arguments, **flags), catch_exceptions=False)


def process(*arguments, env=None, **flags):
    """For what needs a process of its own."""
    line = [sys.executable, "-m", "ncmi_audit", *words(*arguments, **flags)]
    return subprocess.run(line, capture_output=True, text=True, timeout=280, env=os.environ | (env or {}))


class Report:
    def __init__(self, folder, output=""):
        self.folder, self.output = Path(folder), output
        self.json = json.loads((self.folder / "audit.json").read_bytes(), parse_constant=pytest.fail)
        self.models = self.json["models"]
        self.model = self.models[-1]
        self.scores = self.scores_of(-1)

    def scores_of(self, model):
        return self.models[model]["splits"][self.json["sign_off"]]

    @property
    def findings(self):
        found = [*self.json["findings"], *(finding for model in self.models for finding in model["findings"])]
        return "\n".join(" ".join(finding.values()) for finding in found)

    @property
    def page(self):
        return (self.folder / "report.html").read_text(encoding="utf-8")

    @property
    def rows(self):
        with (self.folder / "samples.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def matches(self, expected, tolerance=1e-4, model=-1):
        found = {name: self.scores_of(model)[name] for name in MEASURES}
        assert found == pytest.approx({name: expected[name] for name in MEASURES}, rel=tolerance)


def job(*arguments, status=0, **flags):
    """A command that writes a report; by default on the CPU and with no probes."""
    flags = {"out": f"out-{next(_counter)}", "probes": "none", "device": "cpu"} | flags
    result = invoke(*arguments, **flags)
    assert result.exit_code in ((0, 3) if status is None else (status,)), result.output
    folder = flags["out"] or result.output.rpartition("Report: ")[2].splitlines()[0].removesuffix("report.html")
    return Report(folder, result.output)


def run(*models, **flags):
    return job("run", *models, **flags)


def refusal(*arguments, **flags):
    """The message of a command that must exit 2 and leave nothing behind."""
    before = set(Path().rglob("*"))
    result = invoke(*arguments, **{"probes": "none"} | flags)
    assert result.exit_code == 2, result.output
    assert {
        path for path in set(Path().rglob("*")) - before if not {".checkpoints", "__pycache__"} & set(path.parts)
    } <= {Path("reports")}
    assert len(result.stderr[result.stderr.index("Error: ") :].strip().splitlines()) == 2, "a cause and a remedy"
    return result.stderr


def blocks(page, language):
    """The fenced code blocks of a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)
