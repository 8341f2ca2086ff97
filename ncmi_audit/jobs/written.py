"""Models that a job writes: where they go, and how they come back to be audited."""

from pathlib import Path

from ncmi_audit.errors import AuditError, listing
from ncmi_audit.jobs.job import Job
from ncmi_audit.jobs.workspace import check_replaceable, protect
from ncmi_audit.settings import ModelEntry
from ncmi_audit.subject.subject import Subject


def staged_path(job: Job, stem: str, suffixes: tuple[str, ...], control: bool = False) -> Path:
    """Where to write a model for now, once it is known that its final place is safe."""
    output = job.settings.output
    if output and output.suffix not in suffixes:
        raise AuditError(
            f"This model cannot be written as {output.name}.", f"End --output with one of: {listing(suffixes)}."
        )
    name = output.name if output else stem.replace("/", "-").replace(":", "-").replace("\\", "-") + suffixes[0]
    # A model that fails its gate stays in the report's folder, and must not land on --output there.
    if control or (output and output.resolve() == (job.workspace.folder / name).resolve()):
        name = f"{Path(name).stem}-{'control' if control else 'candidate'}{Path(name).suffix}"
    protect(job.inputs, [job.workspace.folder / name, *filter(None, [output])])
    if output and job.ranks.leads:
        check_replaceable(output, job.settings.force)
    check_replaceable(job.workspace.folder / name, job.settings.force or not job.workspace.named_by_user)
    return job.workspace.staging / name


def reload(job: Job, path: Path, original: Subject, baseline: Subject | None) -> Subject:
    """Through the ordinary path and from the file's own metadata, so that the audit is of what will ship."""
    given, same_format = original.entry, (path.suffix == ".onnx") == (original.model.facts.format == "ONNX")
    entry = ModelEntry(
        source=str(path),
        name=path.stem + " (new)" * (baseline is not None and path.stem == baseline.name),
        preprocess=given.preprocess,
        arch=given.arch if same_format else None,
        output_name=given.output_name if same_format else None,
    )
    return job.load_written(entry, [baseline] if baseline else [])
