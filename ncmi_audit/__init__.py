"""Score, probe, fine-tune and compress an image classifier, and sign it off in one report."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ncmi_audit.errors import AuditError

if TYPE_CHECKING:
    from ncmi_audit.api import audit, compress, finetune
    from ncmi_audit.measures.accumulator import NCMIAccumulator
    from ncmi_audit.training.cmic import CMICLoss

__all__ = ["AuditError", "CMICLoss", "NCMIAccumulator", "audit", "compress", "finetune"]

# Loaded on first use, so that `--help` does not pay for torch.
_HOMES = {
    "audit": "api",
    "finetune": "api",
    "compress": "api",
    "NCMIAccumulator": "measures.accumulator",
    "CMICLoss": "training.cmic",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
