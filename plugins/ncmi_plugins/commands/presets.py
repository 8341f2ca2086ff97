"""The commands that make a model. Each only names its stages."""

from ncmi_audit.options import Names, Options, Preset, option

_FROM_THE_LATEST_RUN = "With no MODEL or --data, they come from the config, else from the latest run in this folder."
_LEARNING = ("finetune", "train")
_ONLY_FOR_COMPRESSION = ("goal", "calibration_samples")


class CompressOptions(Options):
    method: Names = option("Stages, applied in order.", "int8|fp16|prune,...", ["int8"])


finetune = Preset(
    help=f"Fine-tune a model, with the CMIC loss by default, and audit it before and after.\n\n{_FROM_THE_LATEST_RUN}",
    stages=lambda _: ["finetune"],
    offers=lambda stage: stage == "finetune",
    without=("stages", *_ONLY_FOR_COMPRESSION),
)
train = Preset(
    help="Train --arch from fresh weights, and audit it.",
    stages=lambda _: ["train"],
    offers=lambda stage: stage == "train",
    takes_model=False,
    without=("stages", "classes", "layout", "outputs", *_ONLY_FOR_COMPRESSION),
)
compress = Preset(
    help="Make a smaller ONNX model that stays within --max-drop (1 point by default), and sign it off.\n\n"
    + _FROM_THE_LATEST_RUN,
    stages=lambda options: options.method,
    offers=lambda stage: stage not in _LEARNING,
    options=CompressOptions,
)
