"""The state of a training run on disk."""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ncmi_audit.errors import AuditError
from ncmi_audit.files import replacing
from ncmi_audit.progress import say


@dataclass
class Checkpoint:
    path: Path  # named for the model and the settings
    images: str  # a digest of the training pixels and labels

    def save(self, state: dict[str, Any]) -> None:
        torch.save(state | {"images": self.images}, content := io.BytesIO())  # torch would garble a failed write
        try:
            with replacing(self.path) as path:
                path.write_bytes(content.getbuffer())
        except OSError as error:
            raise AuditError(
                f"The checkpoint {self.path} cannot be written: {error.strerror or error}.",
                "Free some space or choose another --out. --resume goes on from the last whole checkpoint.",
            ) from None

    def load(self, run: str) -> dict[str, Any] | None:
        """None, with the reason told, if there is nothing to go on from."""
        try:
            state: dict[str, Any] = torch.load(self.path, "cpu", weights_only=True)
        except FileNotFoundError:
            reason = f"No checkpoint of {run} matches this model and these settings"
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            reason = f"The checkpoint of {run} is damaged"
        else:
            if state.get("images") == self.images:
                return state
            reason = f"The training images or their labels have changed since the checkpoint of {run}"
        say(f"{reason}, so it starts from the beginning.")
        return None
