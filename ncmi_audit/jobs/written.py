"""Models that a job writes: where they go, and how they come back to be audited."""

import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ncmi_audit.contracts import Candidate, Trainable
from ncmi_audit.errors import AuditError, Unsupported, listing
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.steps import Step
from ncmi_audit.jobs.workspace import check_own, check_replaceable, protect
from ncmi_audit.record import Role
from ncmi_audit.settings import ModelEntry
from ncmi_audit.subject import metadata
from ncmi_audit.subject.subject import Subject

_ONNX = ".onnx"


def _check_round_trip(job: Job, model: Subject, copy: Trainable) -> None:
    """A module that came from memory has no name to be built from again, so it must come back from its file alone."""
    path = job.workspace.scratch / f"trial{copy.suffixes[0]}"
    copy.save(path, model.preparation())
    try:
        job.open_model(ModelEntry(source=str(path)))
    except AuditError:
        raise AuditError(
            f"A copy of {model.name} could not be loaded back to be audited, since it has no plain ONNX graph.",
            "Save its weights, and give their path with arch='file.py:function'.",
        ) from None


def _suffixes(job: Job, steps: list[Step], model: Subject) -> tuple[str, ...]:
    if any(step.stage.compresses for step in steps):
        return (_ONNX,)
    try:
        copy = model.trainable()
    except Unsupported:
        return (_ONNX,)
    if job.request.model is not None and not (job.settings.output and job.settings.output.suffix == _ONNX):
        _check_round_trip(job, model, copy)
    return copy.suffixes


def _stem(model: Subject, steps: list[Step]) -> str:
    return re.sub(r"[/:\\]", "-", "-".join([model.name, *(step.stage.label or step.name for step in steps)]))


def _save(candidate: Candidate, path: Path, model: Subject) -> None:
    if isinstance(candidate.model, Trainable):
        candidate.model.save(path, model.preparation())
    elif path.suffix == _ONNX:
        metadata.stamp(candidate.model, model.preparation())
        path.write_bytes(candidate.model.SerializeToString())
    else:
        raise AuditError(f"{candidate.name} is an ONNX graph, and cannot be {path.name}.", "End --output with .onnx.")


class Files:
    """Built before the work, so that a place that is not safe to write is refused then."""

    def __init__(self, job: Job, steps: list[Step], model: Subject) -> None:
        self._job = job
        self._given = model
        self._compresses = any(step.stage.compresses for step in steps)
        output = job.settings.output
        suffixes = _suffixes(job, steps, model)
        if output and output.suffix not in suffixes:
            raise AuditError(
                f"This model cannot be written as {output.name}.", f"End --output with one of: {listing(suffixes)}."
            )
        name = Path(output.name if output else _stem(model, steps) + suffixes[0])
        folder = job.workspace.folder
        # A model that fails its gate stays in the report's folder, and must not land on --output there.
        is_output = output and output.resolve() == (folder / name).resolve()
        self._names: dict[Role, Path] = {"result": name.with_stem(f"{name.stem}-candidate") if is_output else name}
        if any(step.stage.has_control for step in steps):
            self._names["control"] = name.with_stem(f"{name.stem}-control")
        if steps[0].makes_the_baseline and len(steps) > 1:
            first = name.with_stem(_stem(model, steps[:1]))
            self._names["original"] = name.with_stem(f"{name.stem}-original") if first == name else first
        protect(job.inputs, [*(folder / each for each in self._names.values()), *filter(None, [output])])
        if output and job.ranks.leads:
            check_replaceable(output, job.settings.force)
        for each in self._names.values():
            check_replaceable(folder / each, job.settings.force or not job.workspace.named_by_user)

    def keep(self, candidate: Candidate, model: Subject) -> str:
        """Write a graph that will not be signed off, under a name that no input and no user's file has."""
        job = self._job
        for number in count(1):
            name = f"front-{number}{_ONNX}"
            with suppress(AuditError):
                protect([*job.inputs, *filter(None, [job.settings.output])], [job.workspace.folder / name])
                check_own(job.workspace.folder / name)
                if not (job.workspace.staging / name).exists() and Path(name) not in self._names.values():
                    break
        _save(candidate, job.workspace.staging / name, model)
        return name

    def write(self, candidate: Candidate, model: Subject, role: Role, original: Subject | None) -> Subject:
        """It comes back through the ordinary path and from its own metadata, so that the audit is of what will ship."""
        if role not in self._names:
            raise AuditError(f"{candidate.name} is a control, but its stage does not set has_control.", "Mend it.")
        path = self._job.workspace.staging / self._names[role]
        _save(candidate, path, model)
        given = self._given.entry
        exported = path.suffix == _ONNX and not given.source.lower().endswith(_ONNX)
        entry = ModelEntry(
            source=str(path),
            name=path.stem + " (new)" * (original is not None and path.stem == original.name),
            preprocess=given.preprocess,
            arch=None if exported else given.arch,
            output_name=None if exported else given.output_name,
        )
        # A compressed graph was chosen and timed on the CPU. CUDA would only imitate its integer kernels.
        on_cpu = self._compresses and role == "result"
        return self._job.load_written(entry, [original] if original else [], on_cpu)

    def in_memory(self, candidate: Candidate) -> Any:
        """The result for a caller in Python: a module of their own class where there is one, else the ONNX graph."""
        if not isinstance(candidate.model, Trainable):
            return candidate.model
        if candidate.model.network is not None:
            return candidate.model.network
        made = self._job.derive(self._given, candidate.model)
        graph = made.model.to_onnx(made.example)
        metadata.stamp(graph, made.preparation())
        return graph
