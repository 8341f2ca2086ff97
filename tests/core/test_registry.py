import pytest

from tests.support.commands import invoke, refusal, run
from tests.support.world import STATED


def test_every_built_in_is_listed():
    output = invoke("plugins").output
    assert "BROKEN" not in output and output.count("[ncmi-audit]") == 31


@pytest.mark.parametrize("kind", ["models", "datasets", "probes"])
def test_a_broken_plugin_is_named_and_breaks_only_what_needs_it(world, register, kind):
    register(kind, "faulty = no_such_module:Thing")
    assert "'faulty' from stranger failed to import" in invoke("plugins").output
    report = run(world.model, data=world.val, probes=None if kind == "probes" else "none", probe_samples=12, **STATED)
    report.matches(world.truth)
    if kind == "probes":
        assert "faulty probe did not run" in report.findings
        assert "no_such_module" in refusal("run", world.model, data=world.val, probes="faulty")


def test_a_name_clash_is_an_error(world, register):
    register("models", "onnx = ncmi_plugins.models.onnx_file:OnnxLoader")
    assert "Several models plugins are named 'onnx'" in refusal("run", world.model, data=world.val)
