"""Hugging Face image-classification models, through the optional `hf` extra."""

from pathlib import Path
from typing import Any

import torch

from ncmi_audit.contracts import Model
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.record import Finding
from ncmi_audit.toolkit import names_in_order
from ncmi_plugins.models.torch_model import TorchModel
from ncmi_plugins.models.transforms import from_processor, from_timm


def _transformers(source: str) -> Any:
    try:
        import transformers

        transformers.AutoModelForImageClassification  # noqa: B018  it loads its parts lazily
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "transformers":
            raise AuditError(
                f"{source} needs the transformers package.", "Install ncmi-audit with its [hf] extra."
            ) from None
        cause = f"{source} needs transformers, which is installed but fails to import: {brief(error)}"
        raise AuditError(cause, "Install transformers again, with the versions that it asks for.") from error
    return transformers


def _network(transformers: Any, name: str, trust: bool) -> tuple[Any, dict]:
    """In float32. A config can name an attention kernel on the hub, or a quantiser that fetches some: that is code."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    if getattr(config, "quantization_config", None) and not trust:
        raise ValueError("it is quantised by a library that may fetch code")
    attention = {} if trust else {"attn_implementation": "eager"}
    return transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=trust, output_loading_info=True, dtype=torch.float32, **attention
    )


class HuggingFaceLoader:
    """hf:NAME, or a folder written by save_pretrained."""

    def accepts(self, source: str) -> bool:
        return source.startswith("hf:") or Path(source, "config.json").is_file()

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model:
        transformers = _transformers(source)
        name = source.removeprefix("hf:")
        findings: list[Finding] = []
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            network, loading = _network(transformers, name, options.trust)
            stated = {"config.json": Preparation(classes=names_in_order(network.config.id2label))}
            if timm_config := getattr(network.config, "pretrained_cfg", None):
                stated["timm config"] = from_timm(timm_config, source, findings)
            elif not Path(name).is_dir() or Path(name, "preprocessor_config.json").exists():
                processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=options.trust)
                stated["preprocessor_config.json"] = from_processor(processor, source, findings)
        except Exception as error:
            raise AuditError(
                f"{source} cannot be loaded as an image classifier: {brief(error)}",
                "Check the name. A model with code of its own needs --trust.",
            ) from error
        if missing := [key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")]:
            raise AuditError(
                f"{source} has no trained weights for {min(missing)}.", "Give a model with a classification head."
            )
        folder = Path(name)
        files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        side = getattr(network.config, "image_size", None)
        usual_size = (side, side) if isinstance(side, int) else None
        return TorchModel(
            network, options, device, files=files, stated=stated, usual_size=usual_size, findings=findings
        )
