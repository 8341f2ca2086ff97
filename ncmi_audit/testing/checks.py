"""The contract checks."""

import itertools
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from ncmi_audit import api, registry
from ncmi_audit.config import combine
from ncmi_audit.contracts import DatasetLoader, Loss, LossContext, Model, ModelLoader, Probe, SavedOutputs, Split, Stage
from ncmi_audit.data.geometry import open_picture
from ncmi_audit.errors import Unsupported
from ncmi_audit.options import TrainOptions
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.record import Audit
from ncmi_audit.testing import world

_CPU = torch.device("cpu")
_ARCH = f"{world.__file__}:tiny"


@contextmanager
def _files() -> Iterator[Path]:
    """A folder with data/, weights.pt, and model.onnx as awkward as an old export: opset 9, one image, a Softmax."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        world.write_folder(folder / "data/val", *world.draw(25))
        world.write_folder(folder / "data/train", *world.draw(60, seed=1))
        torch.save(world.trained().state_dict(), folder / "weights.pt")
        world.export(nn.Sequential(world.trained(), nn.Softmax(1)), folder / "model.onnx", opset_version=9)
        yield folder


def _audit(folder: Path, model: Path, **options: Any) -> Audit:
    options = {"out": folder / "out", "probes": "none", "device": "cpu", **options}
    return api.audit(model, folder / "data/val", **options).audit


def _check_declaration(kind: str, name: str) -> None:
    assert registry.about(registry.load(kind, name)), "it needs a docstring, whose first line describes it"
    if declared := registry.options(kind, name):
        for key, field in declared.model_fields.items():
            assert field.description and not field.is_required(), f"the option {key} needs a help text and a default"
        code = f"import sys, {declared.__module__}; sys.exit('torch' in sys.modules)"
        assert not subprocess.run([sys.executable, "-c", code]).returncode, "its options must load without torch"


def _check_graph(path: Path, given: Path, audit: Audit) -> None:
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}, "the graph must hold only standard operators"
    if given.suffix == ".onnx":
        before = onnx.load(given).graph
        assert (graph.graph.input, graph.graph.output) == (before.input, before.output), "its interface must not change"
    if audit.data["val"].samples == 150:  # nothing was set aside
        images, labels = world.draw(25)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feeds = ({session.get_inputs()[0].name: image[None].numpy()} for image in world.as_inputs(images))
        error = np.mean(np.concatenate([session.run(None, feed)[0] for feed in feeds]).argmax(1) != labels)
        assert math.isclose(error, audit.models[-1].splits["val"].error), (
            "plain ONNX Runtime must give the reported error"
        )


def check_stage(name: str, **options: Any) -> None:
    """From PyTorch weights and from ONNX, the stage gives a working model that reloads with no flags.

    Args:
        name: The stage's entry-point name.
        **options: Its options, if the defaults do not suit a tiny model.

    Example:
        check_stage("sparsify", sparsity=0.1)
    """
    _check_declaration("stages", name)
    stage = registry.load("stages", name)
    assert issubclass(stage, Stage), "it must be a subclass of Stage"
    with _files() as folder:
        for given in [folder / "weights.pt"] + [folder / "model.onnx"] * (not stage.fresh):
            before = given.read_bytes()
            stages = [{"name": name, **options}]
            audit = _audit(folder, given, stages=stages, arch=_ARCH, train=folder / "data/train", **world.STATED)
            assert audit.output and given.read_bytes() == before, "it must write a new file, and leave the given one"
            result = audit.models[-1]
            assert not result.splits["val"].collapsed, "its result must do better than chance"
            if stage.compresses:
                assert (result.size_bytes or 0) < (audit.models[0].size_bytes or 0), "its result must be smaller"
            if audit.output.endswith(".onnx"):
                _check_graph(Path(audit.output), given, audit)
            again = _audit(folder, Path(audit.output), out=folder / "again").models[0]
            assert again.preprocessing.settings == result.preprocessing.settings, "it must reload with no flags"


def check_probe(name: str, device: str = "cpu", **options: Any) -> None:
    """The probe has something to show, repeats itself exactly, and finds much the same in PyTorch and in ONNX.

    Args:
        name: The probe's entry-point name.
        device: As for `--device`.
        **options: Its options.

    Example:
        check_probe("mirror")
    """
    _check_declaration("probes", name)
    assert isinstance(PluginOptions(combine({}, options)).build("probes", name), Probe), "it must have a run method"
    with _files() as folder:
        options |= {"arch": _ARCH, "probes": name, "probe_samples": 60, "device": device, **world.STATED}
        audits = [_audit(folder, folder / file, **options) for file in ("model.onnx", "model.onnx", "weights.pt")]
    assert all(name in audit.models[0].probes for audit in audits), "it must run on a plain convolutional network"
    first, again, in_torch = (audit.models[0].probes[name] for audit in audits)
    assert first.title and (first.summary or first.charts or first.tables or first.galleries), "it must show something"
    assert first.scores == again.scores, "its random draws must follow from the seed"
    for key, score in first.scores.items():
        assert math.isclose(score or 0, in_torch.scores[key] or 0, rel_tol=0.02, abs_tol=0.02), (
            f"{key} depends on the runtime"
        )


def check_loss(name: str, device: str = "cpu", **options: Any) -> None:
    """The loss has finite gradients on hard batches, and fine-tunes a model without spoiling it.

    Args:
        name: The loss's entry-point name.
        device: Where the gradients are checked.
        **options: Its options.

    Example:
        check_loss("my-loss", loss_options="margin=0.2")
    """
    _check_declaration("losses", name)
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(7, 4, generator=generator).to(device).requires_grad_()
    features = torch.randn(7, 5, generator=generator).to(device).requires_grad_()
    labels = torch.tensor([0, 1, 1, 3, 0, 1, 3], device=device)
    plugins = PluginOptions(combine({}, options | {"loss": name}))
    settings = plugins.parse(TrainOptions)
    assert isinstance(settings, TrainOptions)
    head = nn.Linear(5, 4).to(device)
    context = LossContext(settings, 4, head, lambda: [(logits.detach(), labels)], plugins.of("losses", name))
    loss = registry.load("losses", name)(context).to(device)
    assert isinstance(loss, Loss) and isinstance(loss.report(), dict), "it needs forward, finish and report"
    hard = itertools.product((logits, 200 * logits.sign() + 0 * logits), (labels, labels * 0), (features, features * 0))
    for batch, rows in itertools.product(hard, (slice(None), slice(1))):
        value = loss.forward(*(part[rows] for part in batch))
        found = torch.autograd.grad(value, [logits, features], retain_graph=True, allow_unused=True)
        gradients = [gradient for gradient in found if gradient is not None]
        assert value.isfinite() and gradients and all(each.isfinite().all() for each in gradients), (
            "it must stay finite"
        )
    with _files() as folder:
        options |= {"loss": name, "epochs": 1, "probes": "none", "out": folder / "out", **world.STATED}
        before, after = (
            m.splits["val"] for m in api.finetune(folder / "model.onnx", folder / "data", **options).audit.models
        )
    assert after.error < before.error + 0.1, "one gentle epoch must not spoil a model"


def check_model_loader(
    name: str, source: str, inputs: Tensor, expected: Tensor, ids: list[str] | None = None, **options: Any
) -> None:
    """Only this loader accepts `source`, and each form of the model that it offers gives the expected scores.

    Args:
        name: The loader's entry-point name.
        source: A model, as a user would name it.
        inputs: A batch as the model takes it.
        expected: The model's scores for that batch.
        ids: The images' names, for a loader of saved outputs.
        **options: Model options, and the loader's own.

    Example:
        check_model_loader("my-format", "tiny.mine", inputs, network(inputs))
    """
    _check_declaration("models", name)
    assert registry.loader_for("models", source, lambda loader: loader.accepts(source)) == name
    settings = combine({}, options, [source])
    loader = PluginOptions(settings).build("models", name)
    assert isinstance(loader, ModelLoader) and not loader.accepts("no.such-format"), "it must accept only its own"
    model = loader.load(source, settings.entries()[0], _CPU)
    assert isinstance(model, Model), "it must give a Model"
    scores = [model.lookup(ids or []) if isinstance(model, SavedOutputs) else model(inputs)]
    with suppress(Unsupported):
        scores.append(model.differentiable(inputs, _CPU)(inputs.clone().requires_grad_()))
        assert scores[-1].requires_grad, "its differentiable form must give gradients"
    with suppress(Unsupported):
        scores.append(model.trainable(inputs).module(inputs))
    assert all(torch.allclose(each, expected, atol=1e-4) for each in scores), "every form must give the same scores"


def check_dataset_loader(name: str, path: Path | str, **options: Any) -> dict[str, Split]:
    """Only this loader accepts `path`, and its splits are whole. Returns them, to be held against what you saved.

    Args:
        name: The loader's entry-point name.
        path: A small dataset.
        **options: Data options, and the loader's own.

    Example:
        assert len(check_dataset_loader("my-layout", "sample.mine")["val"]) == 150
    """
    _check_declaration("datasets", name)
    settings = combine({}, options)
    assert registry.loader_for("datasets", path, lambda loader: loader.accepts(Path(path), settings)) == name
    loader = PluginOptions(settings).build("datasets", name)
    assert isinstance(loader, DatasetLoader), "it needs accepts and load"
    splits = loader.load(Path(path), settings)
    assert splits, "it must give a split"
    for split in splits.values():
        assert len(set(split.ids)) == len(split) > 0, "each image needs a name of its own"
        assert 0 <= split.labels.min() <= split.labels.max() < len(split.classes), "labels must index the classes"
        order = [len(split) - 1, 0, len(split) // 2, len(split) - 1]
        first, *_, again = (np.asarray(open_picture(split.read(index), split.ids[index])) for index in order)
        assert np.array_equal(first, again), "images must be readable in any order, and more than once"
    return splits
