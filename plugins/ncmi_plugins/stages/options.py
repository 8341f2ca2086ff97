"""The stages' options."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from ncmi_audit.options import Fraction, Names, TrainOptions, option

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


class Int8Options(RecoverOptions):
    rank_by: Literal["kl", "ncmi", "top1"] = option("How layers are ranked for protection.", default="kl")


class PruneOptions(RecoverOptions):
    macs: Fraction = option("The share of MACs that pruning keeps.", "FRACTION", 0.5)
    importance: Literal["taylor", "magnitude"] = option("How pruning ranks channels.", default="taylor")
