"""Probes: the group `ncmi_audit.probes`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from ncmi_audit.contracts.subjects import Scored, Subject
from ncmi_audit.record import Exhibits, Finding, Measures
from ncmi_audit.settings import RunOptions

# "inputs" means that the model can be run on new images, which saved logits cannot.
Need = Literal["logits", "labels", "inputs", "gradients"]
USUAL_NEEDS: frozenset[Need] = frozenset({"logits", "labels", "inputs"})


@dataclass
class ProbeContext:
    subject: Subject  # call it with floats in [0, 1] for the real runtime's logits
    images: Tensor  # the seeded subset that all models share: N×C×H×W floats in [0, 1], on the CPU
    labels: Tensor  # output indices
    logits: Tensor  # of the clean images
    scored: Scored  # the whole sign-off split
    baseline: Subject | None  # the first model, if this is a later one that takes the same images
    settings: RunOptions


@dataclass
class ProbeResult:
    """Data, never HTML. The host draws it, and relates `failures` and `conditions` to NCMI."""

    title: str
    summary: str = ""
    exhibits: Exhibits = field(default_factory=Exhibits)
    scores: dict[str, float | None] = field(default_factory=dict)  # those named *_accuracy are compared across models
    failures: dict[str, np.ndarray] = field(default_factory=dict)  # per image, the share of trials it got wrong
    conditions: dict[str, Measures] = field(default_factory=dict)
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # per image, for the CSV; NaN is left blank
    split_columns: dict[str, np.ndarray] = field(default_factory=dict)  # the same, for each image of the whole split
    findings: list[Finding] = field(default_factory=list)


@runtime_checkable
class Probe(Protocol):
    """It runs whenever what its attribute `needs` lists is there. With none, it has `USUAL_NEEDS`."""

    def run(self, context: ProbeContext) -> ProbeResult:
        """May raise `Unsupported`: the audit then goes on, and says why the probe is missing."""


@runtime_checkable
class ShiftProbe(Protocol):
    """A probe that can also spoil images as deployment might, so that `monitor` can learn what that does to error."""

    def shifts(self, subject: Subject, images: Tensor, seed: int) -> Iterator[tuple[str, Tensor]]:
        """A kind of shift and the images' logits under it, for each strength of each kind."""
