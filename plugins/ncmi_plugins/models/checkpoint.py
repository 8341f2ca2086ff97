"""PyTorch files: weights with an architecture, or, on trust, whole programs."""

import argparse
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ncmi_audit import limits
from ncmi_audit.contracts import Model
from ncmi_audit.errors import AuditError, brief, listing
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import metadata, names_in_order, say
from ncmi_plugins.models import plain_pickle
from ncmi_plugins.models.builders import TRANSFORMED, Hints, build_with, builders, lookalike, unknown_architecture
from ncmi_plugins.models.options import CheckpointOptions
from ncmi_plugins.models.stated import from_sidecars, read_json, refuse_lfs_pointer
from ncmi_plugins.models.torch_model import GRAPH_KEY, TorchModel

_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".safetensors", ".bin", ".tar", ".pt2", ".ts", ".torchscript")
_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights", "module")
_AVERAGES = ("state_dict_ema", "model_ema", "ema_state_dict", "ema")
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# Plain data that training scripts save beside their weights.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    PosixPath,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")),
]


def _needs_trust(path: Path, what: str) -> AuditError:
    return AuditError(
        f"{path} {what}, and loading that can run any code.",
        "If you trust where it came from, pass --trust. Otherwise ask for a state dict or an ONNX file.",
    )


def _weights_ignored(name: str) -> Finding:
    detail = f"{name} names pretrained weights, but training starts from fresh ones."
    action = f"To start from them, which nearly always does better, use `ncmi-audit finetune {name}`."
    say(f"{detail} {action}")
    return Finding(level="warning", title="The pretrained weights were not used", detail=detail, action=action)


def _read(path: Path, trust: bool, device: torch.device) -> Any:
    if path.suffix.lower() == ".safetensors":
        from safetensors import safe_open

        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  not a dict
            extras = {GRAPH_KEY: tensors.pop(GRAPH_KEY, None), metadata.KEY: (file.metadata() or {}).get(metadata.KEY)}
        return {"state_dict": tensors} | extras
    members = zipfile.ZipFile(path).namelist() if zipfile.is_zipfile(path) else []
    scripted = any(name.endswith("/constants.pkl") for name in members)
    if scripted or path.suffix.lower() == ".pt2":
        if not trust:
            raise _needs_trust(path, "is a TorchScript program" if scripted else "is an exported program")
        return torch.jit.load(path, device) if scripted else _program(path)
    try:
        try:
            with torch.serialization.safe_globals(_HARMLESS):
                return torch.load(path, "cpu", weights_only=not trust)
        except pickle.UnpicklingError:
            if not members:
                raise
            return torch.load(path, "cpu", pickle_module=plain_pickle, weights_only=False)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise _needs_trust(path, f"holds pickled objects ({found[1]})") from None
        raise ValueError("it is not a PyTorch file") from None


class _FixedBatch(nn.Module):
    """An exported program that takes only one number of images."""

    def __init__(self, program: nn.Module, batch: int) -> None:
        super().__init__()
        self.program = program
        self.batch = batch

    def forward(self, inputs: Tensor) -> Any:
        parts = inputs.split(self.batch)
        outputs = [self.program(part[torch.arange(self.batch) % len(part)]) for part in parts]
        return tree_map(lambda *tensors: torch.cat(tensors)[: len(inputs)], *outputs)


def _program(path: Path) -> nn.Module:
    program = torch.export.load(path)
    (image, *_) = (node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    batch = image.meta["val"].shape[0]
    return _FixedBatch(program.module(), batch) if isinstance(batch, int) else program.module()


def _averaged(saved: Any, choice: str, path: Path, findings: list[Finding]) -> Any:
    """timm, torchvision and Ultralytics all evaluate the averaged weights, where there are some."""
    key = next((key for key in _AVERAGES if isinstance(saved, Mapping) and _unnest(saved.get(key)) is not None), None)
    if key is None:
        return saved
    used, other = (f"the averaged ones, {key},", "plain") if choice == "ema" else ("the plain ones", "ema")
    if _unnest(saved) is None:
        return saved[key]
    detail = f"{path} holds two sets of weights, and {used} were used."
    findings.append(
        Finding(
            level="note",
            title="The checkpoint has averaged weights",
            detail=detail,
            action=f"--weights {other} takes the others.",
        )
    )
    return saved[key] if choice == "ema" else saved


def _listed_classes(extras: Mapping) -> dict[str, Preparation]:
    """As MMPretrain stores them."""
    meta = extras["meta"] if isinstance(extras.get("meta"), Mapping) else {}
    dataset = meta["dataset_meta"] if isinstance(meta.get("dataset_meta"), Mapping) else {}
    names = names_in_order(dataset.get("classes") or meta.get("CLASSES"))
    return {"the checkpoint's class names": Preparation(classes=names)} if names else {}


def _unnest(saved: Any) -> nn.Module | dict[str, Tensor] | None:
    if isinstance(saved, nn.Module):
        return saved.module if isinstance(saved, nn.DataParallel) else saved
    if not isinstance(saved, Mapping):
        return None
    for key in _NESTS:
        if (inner := _unnest(saved.get(key))) is not None:
            return inner
    return dict(saved) if saved and all(isinstance(value, Tensor) for value in saved.values()) else None


def _from_embedded_graph(graph: Tensor) -> nn.Module:
    import onnx

    from ncmi_plugins.onnx_graph.executor import GraphModule

    model = onnx.load_from_string(graph.numpy().tobytes())
    if any(tensor.external_data for tensor in model.graph.initializer):
        raise AuditError("The checkpoint's graph refers to other files.", "Pass --arch.")
    return GraphModule(model, model.graph.output[0].name)


class CheckpointLoader:
    """A state dict with --arch; with --trust, a pickled module, TorchScript or .pt2."""

    def __init__(self, options: CheckpointOptions | None = None) -> None:
        self._options = options or CheckpointOptions()

    def accepts(self, source: str) -> bool:
        return source.lower().endswith(_SUFFIXES) or bool(re.fullmatch(r"new:\d+", source))

    def accepts_object(self, model: object) -> bool:
        return isinstance(model, nn.Module)

    def wrap(self, model: nn.Module, options: ModelOptions, device: torch.device) -> Model:
        return TorchModel(model, options, device, borrowed=True)

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model:
        if source.startswith("new:"):
            if (builder := next(builders(options.arch or "", Hints(options.size)), None)) is None:
                raise unknown_architecture(options.arch or "")
            network = builder.make(int(source[4:]), 1 if options.color == "grey" else 3)
            findings = [_weights_ignored(builder.name or "")] if re.match(r"timm:.+\.", builder.name or "") else []
            return TorchModel(network, options, device, builder.name, usual_size=builder.size, findings=findings)
        path = Path(source)
        refuse_lfs_pointer(path)
        limits.check_size(path, limits.CHECKPOINT_BYTES, "Save the weights alone, without the optimiser's state.")
        try:
            with warnings.catch_warnings(action="ignore"):
                saved = _read(path, options.trust, device)
        except AuditError:
            raise
        except Exception as error:  # unpickling fails in any way it likes
            raise AuditError(f"{path} cannot be read: {brief(error)}", "Save or download it again.") from error
        findings = []
        if (content := _unnest(_averaged(saved, self._options.weights, path, findings))) is None:
            raise AuditError(f"{path} holds no state dict.", "Save one with torch.save(model.state_dict(), path).")
        extras = saved if isinstance(saved, Mapping) else {}
        stated = _listed_classes(extras) | from_sidecars(path.parent, findings)
        hints = Hints(foreign=not extras.get(metadata.KEY))
        if hints.foreign:
            config = read_json(path.parent / "config.json")
            saved_arch: str | None = f"timm:{config.get('architecture')}"
            hints.timm_arguments = config["model_args"] if isinstance(config.get("model_args"), dict) else {}
        else:
            preparation, saved_arch = metadata.decode(extras[metadata.KEY], source)
            stated = {"checkpoint metadata": preparation} | stated
        facts: dict[str, Any] = {"files": [path], "stated": stated, "findings": findings}
        arch = options.arch
        # A file may name a library's architecture, never code.
        named = re.fullmatch(r"(builtin|torchvision|timm):(?!None$)[\w.-]+", saved_arch or "")
        if named and (not arch or named[0].endswith(f"{arch}{TRANSFORMED}")):
            arch = named[0]
        if isinstance(content, nn.Module):
            return TorchModel(content, options, device, **facts)
        if arch:
            hints.weights = content
            hints.size = next(filter(None, (each.size for each in (options, *stated.values()))), None)
            try:
                network, left_out, builder = build_with(arch, hints)
            except AuditError as error:
                raise AuditError(f"{path}: {error.cause}", error.remedy) from None
            if left_out:
                detail = f"{listing(left_out)} in {path} are no part of {arch}."
                findings.append(Finding(level="note", title="Some keys of the checkpoint were left out", detail=detail))
            return TorchModel(network, options, device, builder.name, usual_size=builder.size, **facts)
        if isinstance(extras.get(GRAPH_KEY), Tensor):
            return TorchModel(_from_embedded_graph(extras[GRAPH_KEY]), options, device, **facts)
        hint = f" Its keys are those of --arch {name}." if (name := lookalike(content)) else ""
        raise AuditError(
            f"{path} holds weights but no architecture.",
            f"Pass --arch with a built-in, torchvision or timm name, or file.py:function.{hint}",
        )
