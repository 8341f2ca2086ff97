"""What every command does before its own work: devices, the output folder, the images, and loading models."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from ncmi_audit import registry
from ncmi_audit.analysis.gates import check_possible
from ncmi_audit.analysis.probing import chosen_probes, score_gates
from ncmi_audit.contracts import Model, ObjectLoader, Probe, Split, Trainable
from ncmi_audit.data.pixels import UnreadableImage
from ncmi_audit.data.splits import load_splits, split_folders, subfolders
from ncmi_audit.devices import choose_device, exact_arithmetic
from ncmi_audit.distributed import Ranks, launched
from ncmi_audit.errors import AuditError
from ncmi_audit.jobs.images import Images
from ncmi_audit.jobs.spare_images import SpareImages
from ncmi_audit.jobs.workspace import Workspace, default_folder, open_workspace, protect
from ncmi_audit.options import ScoreGate
from ncmi_audit.plugin_options import PluginOptions
from ncmi_audit.record import Finding, StageRecord, TrainingRecord
from ncmi_audit.settings import ModelEntry, Settings
from ncmi_audit.subject.resolve import resolve
from ncmi_audit.subject.subject import Subject
from ncmi_audit.subject.together import resolve_all

if TYPE_CHECKING:
    from onnx import ModelProto

_CPU = torch.device("cpu")


@dataclass
class Request:
    """What was asked for, on the command line or from Python."""

    kind: str  # the command's name
    command: str  # a line that repeats it
    settings: Settings
    model: object = None  # the first model, if it is in memory
    splits: dict[str, Split] = field(default_factory=dict)  # those that are in memory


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
    request: Request
    plugins: PluginOptions
    device: torch.device
    ranks: Ranks
    workspace: Workspace
    images: Images
    spare: SpareImages
    probes: dict[str, Probe]
    score_gates: list[tuple[str, ScoreGate]]  # each with its probe's name
    inputs: list[Path]
    findings: list[Finding]
    training: list[TrainingRecord] = field(default_factory=list)
    tuning: list[StageRecord] = field(default_factory=list)
    compression: list[StageRecord] = field(default_factory=list)
    checkpoints: list[Path] = field(default_factory=list)
    latencies: dict[str, float] = field(default_factory=dict)  # by a graph's digest
    teachers: dict[str, Subject] = field(default_factory=dict)  # by source
    judged: WeakKeyDictionary[Subject, dict] = field(default_factory=WeakKeyDictionary)  # as a TrainingTask's
    advice: dict[str, str] = field(default_factory=dict)  # by gate, from what a search found
    new_classes: bool = False
    accuracy_spent: bool = False  # a stage that may cost accuracy has run
    may_loosen: bool = False  # a loss aimed at a higher NCMI

    @property
    def settings(self) -> Settings:
        return self.request.settings

    def wrap(self, model: object, entry: ModelEntry, device: torch.device) -> Model:
        def accepts(loader: object) -> bool:
            return isinstance(loader, ObjectLoader) and loader.accepts_object(model)

        name = registry.loader_for("models", f"an object of type {type(model).__name__}", accepts)
        return self.plugins.build("models", name).wrap(model, entry, device)

    def open_model(self, entry: ModelEntry, live: object = None, device: torch.device | None = None) -> Model:
        if live is not None:
            return self.wrap(live, entry, self.device)
        name = registry.loader_for("models", entry.source, lambda loader: loader.accepts(entry.source))
        model: Model = self.plugins.build("models", name).load(entry.source, entry, device or self.device)
        self.inputs += [*model.facts.files, *([entry.classes] if isinstance(entry.classes, Path) else [])]
        protect(self.inputs, self.workspace.targets)
        depths = (stated.bit_depth for stated in (entry, *model.facts.stated.values()))
        self.images.range.stated = self.images.range.stated or next(filter(None, depths), None)
        return model

    def with_bit_depth(self, subject: Subject) -> Subject:
        pixels = self.images.range
        return subject.with_bit_depth(pixels.bit_depth, "stated" if pixels.stated else "the brightest pixels")

    def derive(self, parent: Subject, made: Trainable | ModelProto, device: torch.device | None = None) -> Subject:
        """What a stage made of `parent`, fed as that is. A graph runs on the CPU, unless `device` says otherwise."""
        entry = parent.entry
        if not isinstance(made, Trainable):
            entry = entry if parent.is_onnx else entry.model_copy(update={"output_name": None})
            return parent.with_model(self.wrap(made, entry, device or _CPU), entry)
        if made.as_model:
            return parent.with_model(made.as_model(self.device), entry)
        path = Path(tempfile.mkdtemp(dir=self.workspace.scratch), f"model{made.suffixes[0]}")
        made.save(path, parent.preparation())
        return parent.with_model(self.open_model(entry.model_copy(update={"source": str(path)})), entry)

    def as_onnx(self, subject: Subject, device: torch.device | None = None) -> Subject:
        return self.derive(subject, subject.model.to_onnx(subject.example), device)

    def splits(self, first: Split | None = None) -> list[Split]:
        return [split for split in (first, *self.images.splits.values(), self.images.train) if split is not None]

    def agreed(self, models: list[Model], resolve: Callable[[], list[Subject]], on_cpu: bool = False) -> list[Subject]:
        """The leader resolves the models for all ranks, each of which keeps its own copies of them."""
        if self.ranks.count == 1:
            subjects = resolve()
        else:
            blanks = self.ranks.decide(lambda: [replace(subject, model=None) for subject in resolve()])  # type: ignore[arg-type]
            subjects = [replace(blank, model=model) for blank, model in zip(blanks, models, strict=False)]
        for subject in subjects:
            subject.name = model_name(subject.entry)
            if self.settings.device == "cuda" and not on_cpu and subject.takes_images and subject.device.type != "cuda":
                raise AuditError(
                    f"CUDA was asked for, but {subject.entry.source} could only run on the CPU: ONNX Runtime cannot "
                    "use the GPU.",
                    "Install the CUDA and cuDNN libraries that onnxruntime-gpu needs, or use --device auto.",
                )
        return list(map(self.with_bit_depth, subjects))

    def adopt(self, models: list[Model], entries: list[ModelEntry], on: Split | None = None) -> list[Subject]:
        """Resolve models on the sign-off split, or `on` another."""
        return self.agreed(models, lambda: resolve_all(models, entries, self.splits(on), self.settings))

    def load(self, entry: ModelEntry, on: Split | None = None, live: object = None) -> Subject:
        return self.adopt([self.open_model(entry, live)], [entry], on)[0]

    def load_written(self, entry: ModelEntry, parents: list[Subject], on_cpu: bool) -> Subject:
        def resolved() -> list[Subject]:
            return [resolve(model, entry, self.splits(), self.settings, parents, ours=True)]

        model = self.open_model(entry, device=_CPU if on_cpu else None)
        return self.agreed([model], resolved, on_cpu)[0]


def _check_outside_data(outputs: list[Path], settings: Settings) -> None:
    """A new folder among the classes would be a new class the next time."""
    for root in filter(None, (settings.data, settings.train)):
        for folder in split_folders(root) or [root]:
            inside = [path for path in outputs if path.resolve().is_relative_to(folder.resolve())]
            if inside and folder.is_dir() and len(subfolders(folder)) > 1:
                raise AuditError(f"{inside[0]} lies inside the data, {folder}.", "Choose an --out outside it.")


@contextmanager
def start(request: Request, plugins: PluginOptions, name: str, has_baseline: bool) -> Iterator[Job]:
    """Whatever can be refused cheaply is refused here. However the job ends, no partial output stays."""
    settings = request.settings
    if settings.data is None and not request.splits:
        raise AuditError("No data was given.", "Pass --data with a folder of labelled images, or set it in the config.")
    probes, findings = chosen_probes(settings, plugins)
    gates = score_gates(settings, plugins, probes)
    findings += check_possible(settings, has_baseline)
    plugins.check_all_used(still_to_choose=("models", "datasets"))
    device = choose_device(settings.device)
    with ExitStack() as stack:
        ranks = stack.enter_context(launched(device))
        folder = settings.out or default_folder(name)
        _check_outside_data([folder], settings)
        folder = folder if ranks.leads else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workspace = stack.enter_context(open_workspace(folder, bool(settings.out) or not ranks.leads, settings.force))
        inputs = [path for path in (settings.data, settings.labels, settings.train, settings.unlabelled) if path]
        protect(inputs, workspace.targets)
        splits = load_splits(settings.data, settings, plugins.build) if settings.data else {}
        images = Images(splits | request.splits, settings, plugins.build)
        stack.enter_context(exact_arithmetic())
        stack.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else []))
        torch.manual_seed(settings.seed)
        try:
            yield Job(
                request,
                plugins,
                device,
                ranks,
                workspace,
                images,
                SpareImages(images, ranks),
                probes,
                gates,
                inputs,
                findings,
            )
        except UnreadableImage as error:
            raise images.all_unreadable(error) from None
