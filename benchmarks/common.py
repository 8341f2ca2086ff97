"""What the benchmarks share: where the data is, running the product's commands, and printing results."""

import contextlib
import functools
import io
import json
import os
import platform
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

WORK = Path(os.environ.get("NCMI_AUDIT_BENCHMARK_WORK", Path(__file__).parent / "work")).absolute()
CIFAR100 = {"mean": "0.5071,0.4867,0.4408", "std": "0.2675,0.2565,0.2761"}
CIFAR100_TEST = "data/cifar100/test-00000-of-00001.parquet"


def shared(path: str) -> Path:
    if not (root := os.environ.get("NCMI_AUDIT_TEST_DATA")):
        sys.exit("Set NCMI_AUDIT_TEST_DATA to the folder of real data and models; docs/benchmarks.md lists them.")
    return Path(root, path).absolute()


def rows(dataset: str, split: str) -> tuple[list[bytes], np.ndarray, list[str]]:
    """A shared Parquet split's image files, labels and class names."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.concat_tables(map(pq.read_table, sorted(shared(f"data/{dataset}").glob(f"{split}-*.parquet"))))
    names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"]
    return [cell["bytes"] for cell in table["image"].to_pylist()], table["label"].to_numpy(), names


def write_folder(folder: Path, files: Sequence[bytes], labels: Iterable[int], names: list[str]) -> Path:
    """Class folders, unless they are there already."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        for index, (file, label) in enumerate(zip(files, labels, strict=True)):
            path = partial / names[label] / f"{index:05d}.{'png' if file[1:4] == b'PNG' else 'jpg'}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file)
        partial.rename(folder)
    return folder


def cifar100_part(name: str, first: int, last: int) -> Path:
    """Training images `first` to `last` of each class, as an .npz file."""
    from PIL import Image

    if not (path := WORK / "data" / f"{name}.npz").exists():
        files, labels, names = rows("cifar100", "train")
        chosen = np.concatenate([np.flatnonzero(labels == label)[first:last] for label in range(100)])
        images = np.stack([np.asarray(Image.open(io.BytesIO(files[index])).convert("RGB")) for index in chosen])
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(
            partial := path.with_name(f"{name}-{os.getpid()}.npz"), images=images, labels=labels[chosen], classes=names
        )
        partial.replace(path)
    return path


def command(*words: object, **flags: object) -> list[str]:
    line = [sys.executable, "-m", "ncmi_audit", *map(str, words)]
    for name, value in flags.items():
        line += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return line


def audit(name: str, *words: object, **flags: object) -> dict[str, Any]:
    """The record of one ncmi-audit command. A finished one is not run again, so a benchmark can be resumed."""
    folder, line = WORK / name, command(*words, **flags, out=WORK / name)
    done, same = folder / "audit.json", folder / "command.json"
    if not (same.exists() and json.loads(same.read_text()) == line[1:]):
        print(f"running {name}", file=sys.stderr, flush=True)
        process(line)
        same.write_text(json.dumps(line[1:]))
    return json.loads(done.read_text())


@contextlib.contextmanager
def opened(model: Path, **flags: object) -> Iterator[tuple[Any, Any]]:
    """A job as the product starts it, and its model, for a benchmark that looks inside."""
    from ncmi_audit.config import combine
    from ncmi_audit.jobs.job import Request, start
    from ncmi_audit.plugin_options import PluginOptions

    settings = combine({}, {"probes": "none", "out": WORK / "unused", **flags}, [str(model)])
    with start(Request("run", "", settings), PluginOptions(settings), "", has_baseline=True) as job:
        if settings.train:
            job.spare.find_training()
        job.images.fix()
        yield job, job.load(settings.entries()[0])


def context_of(job: Any, subject: Any, stage: str) -> Any:
    from ncmi_audit.jobs.stage_context import Context
    from ncmi_audit.jobs.steps import build_steps

    (step,) = build_steps(job.settings.stage_entries([stage]), job.plugins)
    return Context(job, step, subject, subject)


def int8_search(job: Any, subject: Any) -> Any:
    from ncmi_plugins.stages.int8 import Search
    from ncmi_plugins.stages.options import Int8Options

    return Search(subject, context_of(job, subject, "int8"), Int8Options())


def scores(record: dict[str, Any], model: int = -1) -> dict[str, Any]:
    return record["models"][model]["splits"][record["sign_off"]]


def spread(values: Iterable[float], digits: int = 2, scale: float = 1) -> str:
    """The mean and the standard deviation."""
    values = [scale * value for value in values]
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    return f"{name}, {os.cpu_count()} cores"


def table(title: str, headings: Sequence[str], body: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for the docs."""
    print(f"\n{title} ({hardware()})\n")
    for row in (headings, ["---"] * len(headings), *body):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def export(network: Any, side: int, path: Path) -> Path:
    import torch

    axes = {"input_names": ["images"], "output_names": ["logits"], "dynamic_axes": {"images": [0], "logits": [0]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(1, 3, side, side),), path, dynamo=False, opset_version=17, **axes)
    return path


def exported(name: str) -> Path:
    """A timm model as an ONNX file, with timm's preprocessing in a config.json beside it."""
    if not (path := WORK / "models" / name / f"{name}.onnx").exists():
        import timm

        network = timm.create_model(name, pretrained=True).eval()
        path.parent.mkdir(parents=True, exist_ok=True)
        (path.parent / "config.json").write_text(json.dumps({"pretrained_cfg": network.pretrained_cfg}))
        export(network, 224, path)
    return path


def photo_ninths(ninth: int) -> tuple[Path, Path]:
    """Every ninth photo, sorted by class, to calibrate on; and the other 480 to score."""
    files, labels, names = rows("photos", "test")
    order = np.argsort(np.array(names)[labels], kind="stable")
    parts = {"calibration": order[ninth::9], "scored": np.delete(order, slice(ninth, None, 9))}
    calibration, scored = (
        write_folder(WORK / "data" / f"photos-{ninth}-{part}", [files[i] for i in chosen], labels[chosen], names)
        for part, chosen in parts.items()
    )
    return calibration, scored


def photo_splits(draw: int) -> Path:
    """One ninth of the photos as train, another as val, and the other 420 as test, whose folder is returned."""
    files, labels, names = rows("photos", "test")
    order = np.argsort(np.array(names)[labels], kind="stable")
    ninth = np.arange(len(order)) % 9
    parts = {"train": ninth == draw, "val": ninth == draw + 4, "test": (ninth != draw) & (ninth != draw + 4)}
    for split, part in parts.items():
        chosen = order[part]
        write_folder(WORK / "data" / f"photos-{draw}" / split, [files[i] for i in chosen], labels[chosen], names)
    return WORK / "data" / f"photos-{draw}" / "test"


def divergences(original: Path | str, others: Sequence[Path | str], **flags: object) -> list[float]:
    """The KL of each from the original, on the sign-off split."""
    import torch

    from ncmi_audit.settings import ModelEntry
    from ncmi_audit.toolkit import divergence

    with opened(Path(original), **flags) as (job, first):
        pixels = job.images.pixels(job.images.sign_off, first.recipe.geometry)
        models = [first, *(job.load(ModelEntry(source=str(path), **first.preparation().given())) for path in others)]
        before, *after = (torch.cat(list(m.stream(pixels, range(len(pixels.split))))).log_softmax(1) for m in models)
    return [float(divergence(before, each)) for each in after]


def cifar100_resnet56() -> Path:
    """The shared checkpoint as ONNX, with its preprocessing and class names."""
    if not (path := WORK / "models" / "cifar100_resnet56.onnx").exists():
        import torch

        from ncmi_audit.toolkit import metadata

        stated = json.loads(shared("expected.json").read_text())["cifar100_resnet56.pt"]
        flags = {"arch": "resnet56", "mean": stated["mean"], "std": stated["std"], "limit": 200}
        with opened(shared("models/cifar100_resnet56.pt"), data=shared(CIFAR100_TEST), **flags) as (_, model):
            graph = model.model.to_onnx(torch.zeros(4, 3, 32, 32).normal_())
            metadata.stamp(graph, model.preparation())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(graph.SerializeToString())
    return path


def speedups(original: Path, others: Sequence[Path | str], folded: Path | None = None) -> list[float]:
    """For one image in stock ONNX Runtime, with the models taking turns. `folded` is dequantised on loading."""
    import onnxruntime

    from ncmi_audit.timing import latencies

    calls = []
    for path in (original, *others):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle sessions slow the busy one
        options.add_session_config_entry("session.disable_quant_qdq", str(int(path == folded)))
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        (given,) = session.get_inputs()
        image = np.random.default_rng(0).normal(size=(1, *given.shape[1:])).astype(np.float32)
        calls.append(functools.partial(session.run, None, {given.name: image}))
    first, *rest = latencies(calls, rounds=15, seconds=0.06)
    return [first / latency for latency in rest]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def process(line: Sequence[object]) -> None:
    """Exit status 3 is a verdict."""
    if (result := subprocess.run(list(map(str, line)), capture_output=True, text=True)).returncode not in (0, 3):
        sys.exit(result.stderr)


def process_seconds(line: Sequence[object]) -> float:
    return seconds(lambda: process(line))
