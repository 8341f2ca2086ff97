"""Hugging Face image-classification models, through the optional `hf` extra."""

import json
from pathlib import Path

import torch

from ncmi_audit.contracts import Model
from ncmi_audit.errors import AuditError, brief
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.toolkit import names_in_order
from ncmi_plugins.models.stated import from_image_processor
from ncmi_plugins.models.torch_model import TorchModel


class HuggingFaceLoader:
    """hf:NAME, or a folder written by save_pretrained."""

    def accepts(self, source: str) -> bool:
        return source.startswith("hf:") or Path(source, "config.json").is_file()

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model:
        try:
            import transformers
        except ImportError:
            raise AuditError(
                f"{source} needs the transformers package.", "Install ncmi-audit with its [hf] extra."
            ) from None
        name = source.removeprefix("hf:")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            network, loading = transformers.AutoModelForImageClassification.from_pretrained(
                name, trust_remote_code=options.trust, output_loading_info=True
            )
            stated = {"config.json": Preparation(classes=names_in_order(network.config.id2label))}
            if not Path(name).is_dir() or Path(name, "preprocessor_config.json").exists():
                processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=options.trust)
                stated["preprocessor_config.json"] = from_image_processor(
                    json.loads(processor.to_json_string()), source
                )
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
        return TorchModel(network, options, device, files=files, stated=stated, usual_size=usual_size)
