"""A model with everything settled around it: pixels in, logits out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ncmi_audit.contracts import Model, SavedOutputs, Split, Trainable
from ncmi_audit.data.pixels import Indices, Pixels, batched, unit_pixels
from ncmi_audit.data.user_code import user_preprocessing
from ncmi_audit.devices import out_of_memory
from ncmi_audit.errors import AuditError, Unsupported, brief
from ncmi_audit.options import Preparation
from ncmi_audit.record import ClassMap, Finding, Preprocessing
from ncmi_audit.settings import ModelEntry
from ncmi_audit.subject.recipe import Recipe, as_flags


class ModelFailure(AuditError):
    """The model would not run on a batch."""


@dataclass(frozen=True)
class Tried:
    """What a subject answered while its preprocessing was being settled."""

    split: Split
    logits: dict[int, Tensor]  # by the image's index


@dataclass(eq=False)
class Subject:
    """Call it with N×C×H×W pixels, uint8 or floats in [0, 1], to get N×outputs logits on its device."""

    model: Model
    recipe: Recipe
    entry: ModelEntry
    name: str = ""
    probabilities: bool = False  # the model's scores are probabilities
    batch_size: int = 0
    outputs: int = 0
    bit_depth: int | None = None  # of the images that it was given, if they are deep
    output_names: list[str] = field(default_factory=list)
    class_map: ClassMap = field(default_factory=lambda: ClassMap(method="", outputs={}))
    preprocessing: Preprocessing | None = None
    findings: list[Finding] = field(default_factory=list)
    example: Tensor = field(default_factory=lambda: torch.empty(0))  # a few real images, as the model takes them
    near_chance: bool = False  # on the sample that settled its preprocessing
    tried: Tried | None = field(default=None, init=False)  # no changed copy inherits it

    def __post_init__(self) -> None:
        self._constants: dict[torch.device, tuple[Tensor, Tensor]] = {}
        if not self.batch_size:
            # On a CPU the best batch is one whose activations stay in cache.
            area = self.recipe.geometry.size[0] * self.recipe.geometry.size[1]
            budget, most = (256 * 224**2, 1024) if self.device.type == "cuda" else (8 * 224**2, 64)
            self.batch_size = max(1, min(most, budget // area))

    @property
    def device(self) -> torch.device:
        return self.model.facts.device

    @property
    def takes_images(self) -> bool:
        return not hasattr(self.model, "lookup")

    @property
    def is_onnx(self) -> bool:
        return self.model.facts.format == "ONNX"

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.model.facts.files) or self.model.facts.size_bytes or 0

    def with_model(self, model: Model, entry: ModelEntry) -> "Subject":
        """Another form of this model, fed in the same way."""
        other = replace(self, model=model, entry=entry)
        if self.probabilities and model.facts.format != self.model.facts.format:  # its logits may now be within reach
            with torch.no_grad():
                before, after = (each.model(self.example.to(each.device)).float().cpu() for each in (self, other))
            other.probabilities = torch.allclose(before, after, atol=0.01)
        return other

    def trainable(self) -> Trainable:
        return self.model.trainable(self.example)

    @cached_property
    def macs(self) -> int | None:
        return self.model.macs(self.example) if self.takes_images else None

    def normalise(self, images: Tensor) -> Tensor:
        """The model's input, on the device that `images` is on."""
        if images.device not in self._constants:
            mean, std = (
                torch.tensor(v, device=images.device).view(-1, 1, 1) for v in (self.recipe.mean, self.recipe.std)
            )
            self._constants[images.device] = mean, std
        mean, std = self._constants[images.device]
        inputs = images.flip(1) if self.recipe.bgr else images
        inputs = (unit_pixels(inputs) - mean).div_(std)
        return inputs.permute(0, 2, 3, 1) if self.recipe.layout == "hwc" else inputs

    def to_logits(self, scores: Tensor) -> Tensor:
        """A single output stands for two classes. Probabilities that do not quite sum to 1 are mended by softmax."""
        scores = scores.float()
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if self.probabilities else torch.zeros_like(scores), scores], 1)
        if not self.probabilities:
            return scores
        if scores.requires_grad:
            return (scores + 1e-30).log()
        return (scores + (scores.sum(1, keepdim=True) == 0)).log()  # a row quantised to nothing prefers no class

    def scores(self, images: Tensor) -> Tensor:
        """The model's own outputs, in batches that halve when memory runs out."""
        parts = []
        done = 0
        while done < len(images):
            batch = images[done : done + self.batch_size]
            try:
                with torch.no_grad():
                    part = self.model(self.normalise(batch.to(self.device, non_blocking=self.device.type == "cuda")))
            except AuditError:
                raise
            except Exception as error:
                if out_of_memory(error) and len(batch) > 1:
                    self.batch_size = len(batch) // 2
                    continue
                raise ModelFailure(
                    f"{self.entry.source} fails on images of shape {tuple(batch.shape[1:])}: {brief(error)}",
                    "State its input with --size, --color and --layout.",
                ) from error
            if part.ndim != 2 or len(part) != len(batch):
                raise ModelFailure(
                    f"{self.entry.source} gives shape {tuple(part.shape)} for {len(batch)} images, not one score per "
                    "class. It may be a detector or a segmenter.",
                    "Only image classifiers can be audited. If it is one, state --size.",
                )
            parts.append(part)
            done += len(batch)
        return torch.cat(parts)

    def __call__(self, images: Tensor) -> Tensor:
        return self.to_logits(self.scores(images))

    def stream(self, pixels: Pixels, indices: Indices) -> Iterator[Tensor]:
        """The logits of some of a split's images, batch by batch."""
        batches = batched(indices, self.batch_size)
        if isinstance(self.model, SavedOutputs):
            return (self.to_logits(self.model.lookup([pixels.split.ids[i] for i in part])) for part in batches)
        return map(self, pixels.stream(batches, pinned=self.device.type == "cuda"))

    def differentiable(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """A function from pixels to logits that has gradients. Raises `Unsupported` with the reason."""
        if not self.takes_images:
            raise Unsupported("saved logits cannot be run on new images")
        network = self.model.differentiable(self.example, device)
        return lambda images: self.to_logits(network(self.normalise(images)))

    def labels(self, split: Split) -> np.ndarray:
        """A split's labels as output indices."""
        labels = np.array([self.class_map.outputs.get(name, -1) for name in split.classes])[split.labels]
        if labels.min() < 0:
            unknown = split.classes[split.labels[labels.argmin()]]
            raise AuditError(
                f"{split.source} has a class {unknown!r} that is none of the outputs of {self.entry.source}.",
                "Remove those images, or name the outputs with --classes.",
            )
        return labels

    def preparation(self) -> Preparation:
        """What a written model must carry in order to be used with no flags."""
        settings = self.recipe.settings()
        if (function := settings.pop("preprocess", None)) and user_preprocessing(function).resizes:
            for name in ("resize", "interpolation"):  # that is the function's work, and a file may not name code
                del settings[name]
        worked_out = bool(self.preprocessing and self.preprocessing.worked_out)
        return Preparation(**settings, bit_depth=self.bit_depth, classes=self.output_names).marked(worked_out)

    def with_bit_depth(self, bit_depth: int | None, origin: str) -> "Subject":
        self.bit_depth = bit_depth
        if bit_depth and self.preprocessing and self.takes_images:
            self.preprocessing.settings["bit_depth"] = bit_depth
            self.preprocessing.origins["bit_depth"] = origin
            self.preprocessing.flags = as_flags(self.preprocessing.settings)
        return self
