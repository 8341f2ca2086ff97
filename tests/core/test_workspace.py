"""Other people's files, earlier runs, and what a job that dies leaves behind."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import job, refusal, run, words
from tests.support.world import STATED, export, trained

QUICK = {"method": "fp16", "max_drop": 5}


@pytest.mark.parametrize("output", ["tuned.onnx", "tuned.pt", "tuned.safetensors"])
def test_only_a_file_that_we_wrote_is_replaced_without_force(world, output):
    flags = {"arch": world.arch, "data": world.root, "epochs": 0.2, "output": output, **STATED}
    shutil.copy(world.model, output)
    assert "--force" in refusal("finetune", world.weights, **flags | {"lr": 1e9})  # before it could diverge
    assert Path(output).read_bytes() == world.model.read_bytes()
    job("finetune", world.weights, force=True, **flags)
    job("finetune", world.weights, **flags)


@pytest.mark.parametrize("name", ["model-fp16.onnx", "samples.csv"])
def test_a_users_file_inside_an_earlier_report_needs_force(world, name):
    run(world.model, data=world.val, out="out", **STATED)
    Path("out", name).write_text("mine")
    assert "--force" in refusal("compress", world.model, data=world.root, out="out", **QUICK, **STATED)
    job("compress", world.model, data=world.root, out="out", force=True, **QUICK, **STATED)
    assert Path("out", name).read_bytes() != b"mine"


def test_the_latest_run_is_found_wherever_it_wrote(world):
    run(export(trained(steps=20), "old.onnx"), data=world.root, out=None, **STATED)
    run(world.model, data=world.root, out="audit/new", **STATED)
    assert job("compress", **QUICK).models[0]["source"] == str(world.model)
    shutil.rmtree("audit")
    assert "removed or replaced" in refusal("compress")


def test_a_named_model_keeps_what_the_latest_run_stated_of_it(world):
    run(world.model, data=world.root, out=None, mean=0.48, std=0.52)
    assert job("compress", world.model, **QUICK).models[0]["preprocessing"]["settings"]["mean"] == [0.48]
    other = job("compress", export(trained(steps=20), "other.onnx"), **QUICK)
    assert other.models[0]["preprocessing"]["settings"]["mean"] != [0.48]


@pytest.mark.parametrize("planted", [{"trust": True}, {"arch": "theirs.py:net"}, {"preprocess": "theirs.py:net"}])
def test_a_stored_audit_grants_no_trust_and_names_no_code(world, planted):
    record = run(world.weights, arch=world.arch, data=world.root, out="elsewhere", **STATED).json
    Path("theirs.py").write_text("open('ran', 'w')")
    Path("project/reports/copied").mkdir(parents=True)
    record["settings"] |= {"arch": "small-cnn"} | planted
    Path("project/reports/copied/audit.json").write_text(json.dumps(record))
    shutil.copy("theirs.py", "project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("project")
        assert f"Pass --{next(iter(planted))} again" in refusal("compress")
        assert not Path("ran").exists()


def test_code_that_is_named_again_is_used(world):
    run(world.weights, arch=world.arch, data=world.root, **STATED)
    job("compress", arch=world.arch, **QUICK).matches(world.truth, model=0)


def hidden():
    return [path for path in Path().rglob(".ncmi-audit-*") if path.is_dir()]


def training(world, before=""):
    line = words("train", arch="small-cnn", size=8, data=world.root, epochs=10_000, probes="none", device="cpu")
    code = (
        f"{before}\nimport ncmi_audit.training.loop as loop, ncmi_audit.cli as cli\nloop._SAVE_EVERY = 1\ncli.launch()"
    )
    return subprocess.Popen([sys.executable, "-c", code, *line], stderr=subprocess.PIPE, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_what_a_killed_job_leaves_is_cleared_and_a_live_jobs_is_not(world, name):
    child = training(world, "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)")
    try:
        while child.poll() is None and not list(Path("reports").glob(".checkpoints/*.pt")):
            time.sleep(0.02)
        run(world.model, data=world.val, **STATED)
        assert hidden()
    finally:
        child.send_signal(getattr(signal, name))
        child.communicate()
    assert bool(hidden()) == (name == "SIGKILL")
    run(world.model, data=world.val, out=None, **STATED)
    assert not list(Path().rglob(".ncmi-audit-*"))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a limit on file size")
def test_a_checkpoint_that_cannot_be_written_is_a_clear_error(world):
    child = training(world, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))")
    message = child.communicate(timeout=200)[1]
    assert child.returncode == 2 and "checkpoint" in message and "Traceback" not in message
    assert not [path for path in Path().rglob("*") if path.is_file()]
