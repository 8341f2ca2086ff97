"""The stages' options."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from ncmi_audit.options import Fraction, Names, Options, Positive, TrainOptions, option

THREATS = ["corruptions", "attack"]


def _known(names: list[str]) -> list[str]:
    if not names or set(names) - set(THREATS):
        raise ValueError("give corruptions, attack or both")
    return names


Threats = Annotated[Names, AfterValidator(_known)]


class RetrainOptions(TrainOptions):
    loss: str = option("The loss plugin.", "NAME", "cmic")


class LearnOptions(RetrainOptions):
    control: bool = option("Also train with cross-entropy at equal budget and seed.", default=False)


class HardenOptions(LearnOptions):
    harden: Threats = option("Train against these, at some cost in clean accuracy.", "corruptions,attack,...", THREATS)


class RecoverOptions(RetrainOptions):
    recover: Literal["auto", "never"] = option("Retrain where accuracy needs it and data allows.", default="auto")


class TargetOptions(Options):
    target: Literal["onnxruntime", "tensorrt", "openvino"] = option(
        "The runtime whose rules the file must follow.", default="onnxruntime"
    )


class Int8Options(RecoverOptions, TargetOptions):
    rank_by: Literal["kl", "ncmi", "top1"] = option("How layers are ranked for protection.", default="kl")


class ThinOptions(RecoverOptions):
    importance: Literal["taylor", "magnitude"] = option("How pruning ranks channels.", default="taylor")


class PruneOptions(ThinOptions):
    macs: Fraction | None = option(
        "The share of MACs that pruning keeps. [default: 0.5, with no other aim]", "FRACTION"
    )
    bytes: Fraction | None = option("The share of the file's size that pruning keeps.", "FRACTION")
    latency: Fraction | None = option("The share of the measured latency that pruning keeps.", "FRACTION")


class DistilOptions(RetrainOptions):
    student: str | None = option(
        "The network to distil into: a name as for --arch, or a model. [default: one that fits]", "NAME"
    )


class PlanOptions(Int8Options, ThinOptions, DistilOptions):
    minutes: Positive = option("The time that the planner may take, before the sign-off.", "N", 30)
