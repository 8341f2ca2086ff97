"""The CUDA tests and benchmarks, with generated data and no network. Writes gpu-check.json.

`--device cpu` runs the same steps on the CPU, which checks this script and says nothing about a GPU.
"""

import argparse
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]


def from_checkout(folder):
    """Make the checkout importable, and its plugins findable, without installing or fetching anything."""
    import tomllib
    from importlib.metadata import entry_points

    paths = [str(ROOT), str(ROOT / "plugins")]
    if not entry_points(group="ncmi_audit.models"):
        project, info = (
            tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
            folder / "ncmi_audit-0.dist-info",
        )
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        groups = project["entry-points"].items()
        (info / "entry_points.txt").write_text(
            "".join(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()) for group, points in groups)
        )
        paths.append(str(folder))
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))


def tests(device, folder):
    importlib.import_module("pytest")
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *(["-m", "cuda"] if device == "cuda" else ["-k", "cpu"]),
        *(["-n", str(max(1, min(8, os.cpu_count() // 2)))] if importlib.util.find_spec("xdist") else []),
        "--continue-on-collection-errors",
        f"--junitxml={folder / 'tests.xml'}",
    ]
    subprocess.run(line, cwd=ROOT, check=False)
    results = {"passed": 0, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(folder / "tests.xml").iter("testcase"):
        if (trouble := next((child for child in case if child.tag in ("failure", "error", "skipped")), None)) is None:
            results["passed"] += 1
        else:
            text = f"{trouble.get('message')} {trouble.text or ''}"
            missing = next((line.lstrip("E ") for line in text.splitlines() if "No module named" in line), None)
            results["skipped" if missing or trouble.tag == "skipped" else "failed"][case.get("name")] = (
                missing or text[:500]
            )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help="only these steps, by their names in the results")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--out", type=Path, default="gpu-check.json")
    options, began = parser.parse_args(), time.monotonic()
    import torch

    results = {"torch": torch.__version__, "device": options.device, "skipped": {}, "failed": {}}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"NCMI_AUDIT_BENCHMARK_WORK": scratch, "HF_HUB_OFFLINE": "1"}
        from_checkout(Path(scratch))
        steps = {
            "tests": lambda: tests(options.device, Path(scratch)),
            "training_step": lambda: importlib.import_module("training_speed").measure(options.device),
            "throughput": lambda: importlib.import_module("throughput").measure(options.device),
            "precision": lambda: importlib.import_module("precision").measure(options.device),
            "cmic_step": lambda: importlib.import_module("steps").measure(options.device),
            "one_pass_speedup": lambda: importlib.import_module("scale").one_pass_speedup(options.device),
        }
        steps = {name: step for name, step in steps.items() if name in (options.steps or steps)}
        if "NCMI_AUDIT_TEST_DATA" not in os.environ and steps.pop("precision", None):
            results["skipped"]["precision"] = "NCMI_AUDIT_TEST_DATA is not set"
        if options.device == "cuda" and not torch.cuda.is_available():
            results["skipped"], steps = dict.fromkeys(steps, "PyTorch finds no GPU"), {}
        elif options.device == "cuda":
            results["device"] = torch.cuda.get_device_name()
        for name, step in steps.items():
            try:
                results[name] = step()
            except ModuleNotFoundError as error:
                results["skipped"][name] = f"the package {error.name} is missing"
            except (Exception, SystemExit) as error:  # the other steps still have something to say
                traceback.print_exc()
                results["failed"][name] = repr(error)
            options.out.write_text(json.dumps(results, indent=2))  # in case the next step is cut off
    options.out.write_text(text := json.dumps(results | {"seconds": round(time.monotonic() - began)}, indent=2))
    print(text)
    sys.exit(bool(results["failed"] or results.get("tests", {}).get("failed")))


if __name__ == "__main__":
    main()
