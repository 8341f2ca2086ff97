"""Two gloo processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.commands import ROOT, Report, run, words
from tests.support.world import STATED


def torchrun(patch, *arguments, **flags):
    """`patch` runs in each rank before the command does."""
    Path("rank.py").write_text(
        f"import os, torch\nRANK = os.environ['RANK']\n{patch}\nfrom ncmi_audit.cli import main\nmain()"
    )
    line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    line += ["--local-addr=127.0.0.1", "rank.py", *words(*arguments, probes="none", device="cpu", out="out", **flags)]
    return subprocess.run(line, capture_output=True, text=True, timeout=200, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_run_equals_one_process_on_an_uneven_count(world):
    result = torchrun("", "run", world.model, data=world.val, limit=77, **STATED)
    assert result.returncode == 0, result.stderr
    shared, alone = Report("out"), run(world.model, data=world.val, limit=77, **STATED)
    shared.matches(alone.scores, 1e-6)
    assert (shared.json["processes"], shared.scores["samples"], result.stdout.count("Report:")) == (2, 77, 1)
    assert [(row["file"], row["predicted"]) for row in shared.rows] == [
        (row["file"], row["predicted"]) for row in alone.rows
    ]


KEEP_STATE = """
from ncmi_audit.training import setup
real = setup.fit
def fit(module, batches, objective, *rest):
    history = real(module, batches, objective, *rest)
    torch.save(module.state_dict() | objective.state_dict(), f'state-{RANK}.pt')
    return history
setup.fit = fit
"""


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_training_leaves_both_ranks_with_the_same_weights_and_centroids(world, command):
    model = (world.model,) if command == "finetune" else ("--arch", "small-cnn", "--size", 8)
    result = torchrun(KEEP_STATE, command, *model, data=world.root, epochs=2, train_batch_size=33, **STATED)
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(f"state-{rank}.pt") for rank in (0, 1))
    assert first["loss.cmic.centroids.sums"].sum() > 300
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert Report("out").json["training"][0]["steps"] == 20


def test_a_failed_rank_ends_the_job_with_its_error(world):
    patch = """
from ncmi_audit import AuditError
from ncmi_audit.scoring.store import LogitStore
def fail(*_):
    raise AuditError('Rank one is out of luck.')
if RANK == '1':
    LogitStore.append = fail
"""
    result = torchrun(patch, "run", world.model, data=world.val, **STATED)
    assert result.returncode and "Rank one is out of luck." in result.stderr
    assert not Path("out").exists()
