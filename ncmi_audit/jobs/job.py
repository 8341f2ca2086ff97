"""What every command does before its own work: devices, the output folder, the images, and loading models."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

from ncmi_audit import registry
from ncmi_audit.analysis.gates import check_possible
from ncmi_audit.analysis.probing import chosen_probes
from ncmi_audit.contracts import Model, Probe, Split
from ncmi_audit.data.pixels import UnreadableImage
from ncmi_audit.data.splits import load_splits, split_folders, subfolders
from ncmi_audit.devices import choose_device, exact_arithmetic
from ncmi_audit.distributed import Ranks, launched
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.images import Images
from ncmi_audit.jobs.workspace import Workspace, default_folder, open_workspace, protect
from ncmi_audit.record import CompressionRecord, Finding, TrainingRecord
from ncmi_audit.settings import ModelEntry, Settings
from ncmi_audit.subject.settle import settle
from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.together import settle_all

Kind = Literal["run", "finetune", "train", "compress"]


def model_name(entry: ModelEntry) -> str:
    hub = re.match(r"\w{2,}:", entry.source)
    return entry.name or (entry.source[hub.end() :] if hub else Path(entry.source).absolute().stem)


def model_names(entries: list[ModelEntry]) -> list[str]:
    """Short names; where two would be the same, their sources; failing that, numbered."""
    short = list(map(model_name, entries))
    names = [e.source if short.count(name) > 1 and not e.name else name for name, e in zip(short, entries, strict=True)]
    return [f"{name} ({names[:i].count(name) + 1})" if name in names[:i] else name for i, name in enumerate(names)]


@dataclass
class Job:
    kind: Kind
    command: str
    settings: Settings
    device: torch.device
    ranks: Ranks
    workspace: Workspace
    images: Images
    probes: dict[str, Probe]
    inputs: list[Path]
    findings: list[Finding]
    training: list[TrainingRecord] = field(default_factory=list)
    compression: list[CompressionRecord] = field(default_factory=list)
    checkpoints: list[Path] = field(default_factory=list)
    advice: dict[str, str] = field(default_factory=dict)  # by gate

    def open_model(self, entry: ModelEntry) -> Model:
        model: Model = registry.loader_for("models", entry.source).load(entry.source, entry, self.device)
        self.inputs += [*model.facts.files, *([entry.classes] if isinstance(entry.classes, Path) else [])]
        protect(self.inputs, self.workspace.targets)
        return model

    def _splits(self, first: Split | None = None) -> list[Split]:
        return [split for split in (first, *self.images.splits.values(), self.images.train) if split is not None]

    def _agreed(self, models: list[Model], settle: Callable[[], list[Subject]]) -> list[Subject]:
        """The leader settles the models for all ranks, each of which keeps its own copies of them."""
        blanks = self.ranks.decide(lambda: [replace(subject, model=None) for subject in settle()])  # type: ignore[arg-type]
        subjects = [replace(s, model=model, name=model_name(s.entry)) for s, model in zip(blanks, models, strict=True)]
        for subject in subjects:
            if self.settings.device == "cuda" and subject.takes_images and subject.device.type != "cuda":
                raise AuditError(
                    f"CUDA was asked for, but {subject.entry.source} could only run on the CPU: ONNX Runtime cannot "
                    "use the GPU.",
                    "Install the CUDA and cuDNN libraries that onnxruntime-gpu needs, or use --device auto.",
                )
        return subjects

    def adopt(self, models: list[Model], entries: list[ModelEntry], on: Split | None = None) -> list[Subject]:
        """Settle models on the sign-off split, or `on` another."""
        return self._agreed(models, lambda: settle_all(models, entries, self._splits(on), self.settings))

    def load(self, entry: ModelEntry, on: Split | None = None) -> Subject:
        return self.adopt([self.open_model(entry)], [entry], on)[0]

    def load_written(self, entry: ModelEntry, parents: list[Subject]) -> Subject:
        model = self.open_model(entry)
        subject = self._agreed([model], lambda: [settle(model, entry, self._splits(), self.settings, parents, True)])[0]
        return replace(subject, entry=entry)


def _check_outside_data(outputs: list[Path], settings: Settings) -> None:
    """A new folder among the classes would be a new class the next time."""
    for root in filter(None, (settings.data, settings.train)):
        for folder in split_folders(root) or [root]:
            inside = [path for path in outputs if path.resolve().is_relative_to(folder.resolve())]
            if inside and folder.is_dir() and len(subfolders(folder)) > 1:
                raise AuditError(f"{inside[0]} lies inside the data, {folder}.", "Choose an --out outside it.")


@contextmanager
def start(
    kind: Kind, command: str, settings: Settings, name: str, models: int, splits: dict[str, Split] | None = None
) -> Iterator[Job]:
    """Whatever can be refused cheaply is refused here. However the job ends, no partial output stays."""
    if splits is None and settings.data is None:
        raise AuditError("No data was given.", "Pass --data with a folder of labelled images, or set it in the config.")
    probes, findings = chosen_probes(settings)
    findings += check_possible(settings, models, list(probes))
    device = choose_device(settings.device)
    with ExitStack() as stack:
        ranks = stack.enter_context(launched(device))
        folder = settings.out or default_folder(name)
        _check_outside_data([folder], settings)
        folder = folder if ranks.leads else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workspace = stack.enter_context(open_workspace(folder, bool(settings.out) or not ranks.leads, settings.force))
        inputs = [path for path in (settings.data, settings.labels, settings.train) if path]
        protect(inputs, workspace.targets)
        images = Images(splits or load_splits(settings.data or Path(), settings), settings)
        stack.enter_context(exact_arithmetic())
        stack.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else []))
        torch.manual_seed(settings.seed)
        try:
            yield Job(kind, command, settings, device, ranks, workspace, images, probes, inputs, findings)
        except UnreadableImage as error:
            raise images.all_unreadable(error) from None
