"""PyTorch to ONNX, checked for parity."""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from ncmi_audit.errors import Unsupported, brief
from ncmi_audit.toolkit import metadata
from ncmi_plugins.onnx_graph.runtime import Runner, open_session


def _export(module: nn.Module, example: Tensor, dynamo: bool) -> onnx.ModelProto:
    names = {"input_names": ["images"], "output_names": ["scores"]}
    axes = (
        {"dynamic_shapes": ({0: "batch"},)}
        if dynamo
        else {"dynamic_axes": {"images": {0: "batch"}, "scores": {0: "batch"}}}
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        path = Path(folder, "model.onnx")
        torch.onnx.export(module, (example,), path, dynamo=dynamo, opset_version=18, **names, **axes)  # type: ignore[arg-type]
        model = onnx.load(path)
    metadata.clear_traces(model)
    return model


def export(module: nn.Module, example: Tensor) -> onnx.ModelProto:
    """By the tracing exporter, which takes a tenth of the time, else by the dynamo one. `module` is on the CPU."""
    example = example.cpu().contiguous()
    failures = []
    with torch.no_grad():
        expected = module.eval()(example)
    for dynamo in (False, True):
        try:
            model = _export(module, example[:2], dynamo)
            scores = torch.from_numpy(open_session(model).run(None, {"images": example.numpy()})[0])
            if (scores - expected).norm() <= 1e-3 * expected.norm():
                Runner(model)
                return model
            failures.append("the exported graph gives other outputs")
        except Exception as error:
            failures.append(brief(error))
    raise Unsupported(f"The model cannot be exported to ONNX: {failures[0]}", "Export it yourself, and give that file.")
