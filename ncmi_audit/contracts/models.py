"""Models: the group `ncmi_audit.models`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from ncmi_audit.errors import Unsupported
from ncmi_audit.options import ModelOptions, Preparation
from ncmi_audit.record import Finding

if TYPE_CHECKING:  # only to spare the import
    from onnx import ModelProto


@dataclass
class ModelFacts:
    """What a model knows of itself. None leaves a thing to be worked out from the data."""

    format: str
    runtime: str
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    execution_provider: str | None = None
    files: list[Path] = field(default_factory=list)
    size_bytes: int | None = None  # for a model with no files
    parameters: int | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None  # the only size it takes
    usual_size: tuple[int, int] | None = None  # a size worth trying
    layouts: tuple[Literal["chw", "hwc"], ...] = ("chw",)
    input_range: tuple[int, int] | None = None  # for integer input
    stated: dict[str, Preparation] = field(default_factory=dict)  # by origin, the most trusted first
    findings: list[Finding] = field(default_factory=list)


@dataclass
class Trainable:
    """A private copy of a model. `save` writes the module's present weights, with what is needed to use them."""

    module: nn.Module
    head: nn.Linear | None  # the last linear layer, whose input some losses need
    suffixes: tuple[str, ...]  # of the files that `save` can write, the usual one first
    save: Callable[[Path, Preparation], None]
    as_model: Callable[[torch.device], Model] | None = None  # with the present weights; else it is saved and loaded
    network: nn.Module | None = None  # the same weights in the user's own class, where there is one


@runtime_checkable
class Model(Protocol):
    """Subclass this and write `__call__`. The other methods are optional; each `example` is a real input batch."""

    facts: ModelFacts

    def __call__(self, inputs: Tensor) -> Tensor:
        """N×C scores for a float32 batch that is already normalised, laid out and on `facts.device`."""
        raise NotImplementedError

    def macs(self, example: Tensor) -> int | None:
        """Multiply-accumulate operations for one image."""
        return None

    def bare_call(self, example: Tensor) -> Callable[[], object]:
        """Runs one image and waits for the result, with as little else as can be: this is what latency times."""
        image = example[:1].to(self.facts.device)
        return torch.no_grad()(lambda: self(image).cpu())

    def differentiable(self, example: Tensor, device: torch.device) -> Callable[[Tensor], Tensor]:
        raise Unsupported(f"a model in {self.facts.format} format gives no gradients")

    def trainable(self, example: Tensor) -> Trainable:
        raise Unsupported(f"a model in {self.facts.format} format has no weights to train")

    def to_onnx(self, example: Tensor) -> ModelProto:
        raise Unsupported(f"a model in {self.facts.format} format has no ONNX form")


@runtime_checkable
class SavedOutputs(Protocol):
    """A model that ran elsewhere: it is asked by sample id and never shown an image."""

    def lookup(self, ids: Sequence[str]) -> Tensor: ...


@runtime_checkable
class ModelLoader(Protocol):
    """`source` is what the user typed. Fresh weights are asked for as `new:<number of classes>`."""

    def accepts(self, source: str) -> bool: ...

    def load(self, source: str, options: ModelOptions, device: torch.device) -> Model: ...


@runtime_checkable
class ObjectLoader(Protocol):
    """A model loader that also takes a model that is in memory, from the Python API or from a stage."""

    def accepts_object(self, model: object) -> bool: ...

    def wrap(self, model: Any, options: ModelOptions, device: torch.device) -> Model: ...
