"""Losses: the group `ncmi_audit.losses`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from ncmi_audit.options import TrainOptions


@dataclass
class LossContext:
    settings: TrainOptions
    outputs: int
    head: nn.Linear | None
    # One pass of the starting model over training images, as (logits, labels). None when training from scratch.
    first_pass: Callable[[], Iterable[tuple[Tensor, Tensor]]] | None
    options: Any = None  # the loss's own, if it declares any


@runtime_checkable
class Loss(Protocol):
    """An `nn.Module` built from a `LossContext`. Its parameters are trained, and its state is checkpointed.

    One that aims to spread each class's outputs sets `spreads_outputs = True`. The original then does not hold it
    back as a teacher, and a higher NCMI does not count against the result.

    One that keeps all of its state in parameters and buffers sets `replayable = True`. A GPU then records the step
    and replays it, without calling `forward` again.
    """

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        """All in float32. `features` is the head's input, where there is a head."""

    def finish(self) -> None:
        """Bring the head into its test-time form. Called before the model is measured or saved."""

    def report(self) -> dict[str, Any]:
        """The constants in use and any values reached, for the record."""
