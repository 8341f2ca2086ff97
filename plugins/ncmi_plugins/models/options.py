"""The model loaders' options."""

from typing import Literal

from ncmi_audit.options import Options, option


class CheckpointOptions(Options):
    weights: Literal["ema", "plain"] = option(
        "Which to take, where a checkpoint has averaged weights too.", default="ema"
    )
