"""The commands that make a model. Each only names its stages."""

from ncmi_audit.options import Names, Options, Preset, option

_FROM_THE_LATEST_RUN = "With no MODEL or --data, they come from the config, else from the latest run in this folder."
_NOT_FOR_COMPRESS = ("new-head", "finetune", "harden", "train")
_ONLY_FOR_COMPRESSION = ("goal", "calibration_samples", "unlabelled")


class CalibrateToo(Options):
    calibrate: bool = option("Also fit a temperature, and fold it into the written model.", default=False)

    def ending(self, stages: list[str]) -> list[str]:
        return stages + ["calibrate"] * self.calibrate


class FineTuneOptions(CalibrateToo):
    new_head: bool = option("Treat the classes as new, even if they could be the model's own.", default=False)
    harden: Names = option("Train against these, at some cost in clean accuracy.", "corruptions|attack,...", [])

    def stages(self) -> list[str]:
        first = ["new-head", "finetune"] if self.new_head else [] if self.harden else ["finetune"]
        return self.ending(first + ["harden"] * bool(self.harden))


class CompressOptions(CalibrateToo):
    method: Names = option(
        "Stages, applied in order. Under a limit on size or latency, the default is auto.",
        "auto|int8|int4|fp16|prune|distil,...",
        ["int8"],
    )

    def stages(self) -> list[str]:
        """Calibration follows all that retrains in float32, and precedes what leaves it."""
        last = self.method[-1:] if self.method[-1:] in (["int8"], ["int4"], ["fp16"]) else []
        return self.ending(self.method[: len(self.method) - len(last)]) + last


finetune = Preset(
    help="Fine-tune a model on its own classes or on new ones, or harden it, and audit it before and after.\n\n"
    + _FROM_THE_LATEST_RUN,
    stages=FineTuneOptions.stages,
    offers=lambda stage: stage in ("finetune", "harden"),
    options=FineTuneOptions,
    without=("stages", *_ONLY_FOR_COMPRESSION),
    mends={"corruptions": "--harden corruptions", "attack": "--harden attack"},
)
train = Preset(
    help="Train --arch from fresh weights, and audit it.",
    stages=lambda options: options.ending(["train"]),
    offers=lambda stage: stage == "train",
    options=CalibrateToo,
    takes_model=False,
    without=("stages", "classes", "layout", "outputs", *_ONLY_FOR_COMPRESSION),
)
calibrate = Preset(
    help=f"Make a model's confidence match its accuracy, with the same predictions.\n\n{_FROM_THE_LATEST_RUN}",
    stages=lambda _: ["calibrate"],
    offers=lambda stage: stage == "calibrate",
    without=("stages", "train", "holdout", "group_by", "resume", *_ONLY_FOR_COMPRESSION),
    mends={"calibration": ""},
)
compress = Preset(
    help="Make a smaller ONNX model that stays within --max-drop (1 point by default), and sign it off. With "
    "--max-size-mb or --max-latency-ms, it searches for the most accurate one that fits.\n\n" + _FROM_THE_LATEST_RUN,
    stages=CompressOptions.stages,
    offers=lambda stage: stage not in _NOT_FOR_COMPRESS,
    options=CompressOptions,
    with_a_budget={"method": ["auto"]},
    mends={"calibration": "--calibrate"},
)
