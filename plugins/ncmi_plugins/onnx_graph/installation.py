"""Importing ONNX Runtime. Its packages share one folder, so installing one over another leaves a mixture."""

from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from ncmi_audit.errors import AuditError, brief
from ncmi_audit.record import Finding

_PACKAGES = ("onnxruntime-gpu", "onnxruntime", "onnxruntime-directml", "onnxruntime-openvino", "onnxruntime-rocm")


@cache
def _installed() -> list[str]:
    found = []
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found += [name] if version(name) else []
    return found


def _remedy() -> str:
    names = _installed() or ["onnxruntime"]
    return f"Run `pip uninstall -y {' '.join(names)}`, then `pip install {names[0]}`."


def clashes() -> list[Finding]:
    if len(_installed()) < 2:
        return []
    detail = f"{' and '.join(_installed())} overwrite each other's files, which can cost the GPU or cause crashes."
    return [Finding(level="warning", title="ONNX Runtime is installed twice", detail=detail, action=_remedy())]


try:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
except (ImportError, AttributeError) as error:
    raise AuditError(f"ONNX Runtime cannot be imported: {brief(error)}", _remedy()) from error
