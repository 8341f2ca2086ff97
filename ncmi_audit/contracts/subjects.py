"""What probes and stages see of a model, once its preprocessing and classes are known."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts.datasets import Split
from ncmi_audit.contracts.models import Model, Trainable
from ncmi_audit.measures.accumulator import NCMIAccumulator
from ncmi_audit.measures.per_sample import PerSample
from ncmi_audit.options import Preparation
from ncmi_audit.record import ClassMap
from ncmi_audit.settings import ModelEntry


class Subject(Protocol):
    """Call it with N×C×H×W pixels, uint8 or floats in [0, 1], to get N×outputs logits from the real runtime."""

    model: Model
    entry: ModelEntry  # the options that it was loaded with
    name: str
    batch_size: int
    outputs: int
    probabilities: bool  # the model's own outputs are probabilities
    output_names: list[str]
    class_map: ClassMap
    example: Tensor  # a few real images, as the model takes them

    @property
    def device(self) -> torch.device: ...

    def __call__(self, images: Tensor) -> Tensor: ...

    def normalise(self, images: Tensor) -> Tensor:
        """From pixels to the model's own input."""

    def to_logits(self, scores: Tensor) -> Tensor:
        """From the model's own output to logits."""

    def preparation(self) -> Preparation:
        """How it is fed, in full."""

    def differentiable(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """A function from pixels to logits that has gradients. Raises `Unsupported` with the reason."""

    def trainable(self) -> Trainable:
        """A private copy to train. Raises `Unsupported` with the reason."""


class Pixels(Protocol):
    """A split's images at a model's size."""

    split: Split

    def batch(self, indices: Sequence[int] | np.ndarray) -> Tensor: ...


class Scored(Protocol):
    """A model's outputs on a whole split."""

    labels: np.ndarray  # output indices
    sums: NCMIAccumulator

    @property
    def pixels(self) -> Pixels: ...

    @property
    def samples(self) -> PerSample: ...

    @property
    def leanings(self) -> dict[int, list[tuple[str, float]]]:
        """For each class, the other outputs on which its centroid puts the most mass."""

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """All logits and labels, in order, a part at a time."""
