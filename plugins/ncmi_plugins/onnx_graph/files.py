"""Reading an ONNX file with care."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from ncmi_audit import limits
from ncmi_audit.errors import AuditError, brief
from ncmi_plugins.onnx_graph.surgery import all_nodes

_TOO_LARGE = "Audit logits saved from it, or its PyTorch weights."


def read_model(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """The model with all its weights, and every file that they came from."""
    limits.check_size(path, limits.ONNX_BYTES, _TOO_LARGE)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node:
        raise AuditError(f"{path} is not an ONNX model, or is cut short.", "Export or download it again.")
    inner = [a for node in all_nodes(model.graph) for a in node.attribute]
    tensors = [*model.graph.initializer, *(a.t for a in inner), *(t for a in inner for t in a.g.initializer)]
    places = {
        e.value
        for t in tensors
        if external_data_helper.uses_external_data(t)
        for e in t.external_data
        if e.key == "location"
    }
    # Where the model is itself a link, as in a hub's cache, its weights may be links into the same store.
    homes = (path.parent.resolve(), path.resolve().parent)
    files = {}
    for place in sorted(places):
        file = files[place] = path.parent / place
        if Path(place).is_absolute() or ".." in Path(place).parts or not any(map(file.resolve().is_relative_to, homes)):
            raise AuditError(
                f"{path} wants its weights from {place}, outside its folder.", "Export it again with them beside it."
            )
        if not file.is_file():
            raise AuditError(f"{path} keeps its weights in {place}, which is missing.", "Put that file beside it.")
    if sum(file.stat().st_size for file in [path, *files.values()]) > limits.ONNX_BYTES:
        raise AuditError(f"{path} and its weights are past the limit of 2 GiB.", _TOO_LARGE)
    held = 0
    try:
        for tensor in filter(external_data_helper.uses_external_data, tensors):
            # onnx's own reader refuses a file with several hard links, as DVC and other caches make them.
            info = external_data_helper.ExternalDataInfo(tensor)
            size = files[info.location].stat().st_size
            with files[info.location].open("rb") as stream:
                stream.seek(info.offset or 0)
                tensor.raw_data = stream.read(min(info.length or size, size))
            if len(tensor.raw_data) < (info.length or 0) or (held := held + len(tensor.raw_data)) > limits.ONNX_BYTES:
                raise ValueError(f"{info.location} is cut short, or does not fit its graph")
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    except (ValueError, onnx.checker.ValidationError) as error:
        raise AuditError(f"The weights of {path} cannot be read: {brief(error)}", "Download them again.") from None
    return model, [path, *files.values()]
