"""The stages' options."""

from typing import Literal

from ncmi_audit.options import Fraction, TrainOptions, option


class RetrainOptions(TrainOptions):
    loss: str = option("The loss plugin.", "NAME", "cmic")


class LearnOptions(RetrainOptions):
    control: bool = option("Also train with cross-entropy at equal budget and seed.", default=False)


class RecoverOptions(RetrainOptions):
    recover: Literal["auto", "never"] = option("Retrain where accuracy needs it and data allows.", default="auto")


class Int8Options(RecoverOptions):
    rank_by: Literal["kl", "ncmi", "top1"] = option("How layers are ranked for protection.", default="kl")


class PruneOptions(RecoverOptions):
    macs: Fraction = option("The share of MACs that pruning keeps.", "FRACTION", 0.5)
    importance: Literal["taylor", "magnitude"] = option("How pruning ranks channels.", default="taylor")
